"""A mixture for each of B units to draw importance samples from, and how to improve it."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit, logsumexp

from choice_dists.numerics.quadrature import LOGISTIC_SCALE

#: The last component is wide and never adapts. This share for it bounds the weights.
_DEFENSIVE = 0.06
#: A component's old shape counts as this many draws when it is refitted.
_MEMORY = 10


class Mixture(NamedTuple):
    """Shares (B, K), centres (B, K, d) and roots (B, K, d, d) of components with logistic tails."""

    shares: np.ndarray
    centres: np.ndarray
    roots: np.ndarray

    @classmethod
    def even(cls, centres: np.ndarray, roots: np.ndarray) -> Mixture:
        """Give equal shares to all but the last component."""
        shares = np.full(centres.shape[:2], (1 - _DEFENSIVE) / (centres.shape[1] - 1))
        shares[:, -1] = _DEFENSIVE
        return cls(shares, centres, roots)

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """Turn points (B, R, 1 + d) of the unit cube into draws (B, R, d)."""
        picked = (uniforms[..., :1] > self.shares.cumsum(1)[:, None, :-1]).sum(-1)
        own, standard = (np.arange(len(picked))[:, None], picked), logit(uniforms[..., 1:])
        return self.centres[own] + np.einsum(
            "brij,brj->bri", self.roots[own], LOGISTIC_SCALE * standard
        )

    def log_parts(self, draws: np.ndarray) -> np.ndarray:
        """Return each component's log density (B, K, R) times its share."""
        roots = LOGISTIC_SCALE * self.roots
        sizes = np.abs(np.linalg.inv(roots) @ (draws.mT[:, None] - self.centres[..., None]))
        standard = -sizes.sum(2) - 2 * np.log((1 + np.exp(-sizes)).prod(2))
        return standard + (np.log(self.shares) - np.linalg.slogdet(roots)[1])[..., None]

    def refitted(self, draws: np.ndarray, log_weights: np.ndarray) -> Mixture:
        """Take an EM step toward the distribution of draws with normalised weights (B, R)."""
        parts = self.log_parts(draws)
        owned = np.exp(parts - logsumexp(parts, 1, keepdims=True) + log_weights[:, None])
        mass = owned.sum(-1) + 1e-100
        owned /= mass[..., None]
        effective = mass[..., None] * np.exp(-logsumexp(2 * log_weights, 1))[:, None, None]
        trust = effective / (effective + _MEMORY / self.shares.shape[1])
        centres = self.centres + trust * (owned @ draws - self.centres)
        gaps = draws[:, None] - centres[:, :, None]
        scatter, old = (gaps * owned[..., None]).mT @ gaps, self.roots @ self.roots.mT
        roots = np.linalg.cholesky(old + trust[..., None] * (scatter - old))
        shares = mass / mass[:, :-1].sum(1, keepdims=True) + 0.01
        shares *= (1 - _DEFENSIVE) / shares[:, :-1].sum(1, keepdims=True)
        shares[:, -1], centres[:, -1], roots[:, -1] = (x[:, -1] for x in self)
        return Mixture(shares, centres, roots)
