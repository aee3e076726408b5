"""Importance sampling for effects whose posteriors are skewed, curved or have several modes.

Each unit's proposal is a mixture, fitted at one position. Elsewhere its draws move by an affine
map, so the simulated likelihood is smooth even where a unit's highest mode changes.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from choice_dists.estimators.effects.integrand import Integrand, integral, sweep, trimmed, uniforms
from choice_dists.estimators.summed import Part
from choice_dists.numerics.laplace import Expansion
from choice_dists.numerics.mixture import Mixture
from choice_dists.numerics.newton import Effects

_COMPONENTS = 12
#: Searches start this many times further out than the effects lie.
_REACH = 2
#: The mixture is refitted at most this often, each time to this many chunks of points.
_ROUNDS, _CHUNKS = 10, 32
#: A unit whose draws are this efficient needs no better mixture.
_EFFICIENT = 0.6
#: The draws from which the affine map is estimated.
_PROBES = 128
#: A map that stretches the draws more than this leaves their weights meaningless.
_FURTHEST = 10


def is_inefficient(log_weights: np.ndarray) -> np.ndarray:
    """Mark the units (B,) whose weights (R, B) call for a better proposal."""
    return (softmax(log_weights, 0) ** 2).sum(0) * _EFFICIENT * len(log_weights) > 1


def _first_mixture(
    integrand: Integrand, position: np.ndarray, found: Expansion, generator: np.random.Generator
) -> Mixture:
    """Put components on the modes that searches from all over the population reach."""
    (size, rows, _), modes, roots = integrand.shape, found.modes.local.T, found.spread.local
    gaps = modes - (centre := modes.mean(0))
    wide = np.linalg.cholesky(gaps.T @ gaps / rows + np.median(roots**2, 0).sum(1) * np.eye(size))
    components = [(modes, roots)]
    for standard in generator.normal(size=(_COMPONENTS - 1, size)):
        guess = Effects(np.tile(centre + _REACH * wide @ standard, (rows, 1)).T, found.modes.shared)
        other = integrand.expand(position, guess)
        usable = (other.log_marginal > found.log_marginal - 10)[:, None]
        components.append(
            (
                np.where(usable, other.modes.local.T, modes),
                np.where(usable[..., None], other.spread.local, roots),
            )
        )
    components.append((centre + 0 * modes, wide + 0 * roots))
    return Mixture.even(*(np.stack(x, 1) for x in zip(*components, strict=True)))


class Sampler:
    """A block's importance sampler, adapted at ``position``, where ``found`` has its modes."""

    def __init__(
        self, integrand: Integrand, position: np.ndarray, found: Expansion, bounded: np.ndarray
    ) -> None:
        self._bounded = bounded
        self._integrand, self._anchor, self._found = integrand, position, found
        generator = np.random.default_rng(0)
        mixture = _first_mixture(integrand, position, found, generator)
        for seed in range(1, _ROUNDS + 1):
            draws, log_density = self._draw(mixture, seed, range(_CHUNKS))
            log_weights = log_softmax(self._at(position, draws)[0] - log_density, 1)
            mixture = mixture.refitted(draws, log_weights)
            poor = is_inefficient(log_weights.T)
            if not poor.any():
                break
            if seed == 1:
                # Components that share a mode have to be parted before they can follow a curve.
                nudges = mixture.roots @ generator.normal(0, 0.5, (*mixture.roots.shape[1:3], 1))
                mixture.centres[poor, :-1] += nudges[poor, :-1, :, 0]
        shares = (np.arange(_PROBES) + 0.5) / _PROBES
        picked = np.array([np.searchsorted(x, shares) for x in np.exp(log_weights).cumsum(1)])
        self._motion = self._fit_motion(np.take_along_axis(draws, picked[..., None], 1))
        self._points = lru_cache(4)(lambda replicates: self._draw(mixture, 0, replicates))

    def _draw(self, mixture: Mixture, seed: int, chunks: range) -> tuple[np.ndarray, np.ndarray]:
        """Return draws (B, R, d) and their log density (B, R)."""
        size = self._integrand.shape[0] + 1
        draws = [mixture.draw(uniforms(self._integrand, size, seed, [k])) for k in chunks]
        logs = [logsumexp(mixture.log_parts(x), 1) for x in draws]
        return np.concatenate(draws, 1), np.concatenate(logs, 1)

    def _at(self, position: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log joint (B, R) at draws, less Laplace's peak, and its gradient (B, R, d)."""
        offsets = np.broadcast_to(-self._found.log_joint, draws.shape[1::-1])
        nodes, safe = draws.transpose(1, 2, 0), self._found.modes.local
        logs, _, pulls = sweep(self._integrand, position, safe, nodes, offsets)
        return logs.T, np.nan_to_num(pulls / np.exp(logs)[:, None]).transpose(2, 0, 1)

    def _extended(self, draws: np.ndarray) -> np.ndarray:
        """Return the draws' gaps from the mode, and then a 1, (B, R, d + 1)."""
        gaps = draws - self._found.modes.local.T[:, None]
        return np.concatenate([gaps, np.ones_like(gaps[..., :1])], -1)

    def _fit_motion(self, draws: np.ndarray) -> np.ndarray:
        """Find the affine velocity (B, d, d + 1, P) that best keeps draws' weights as they are.

        That is a regression of their scores on the terms of Stein's identity. A well-measured
        unit's draws then keep their meaning as the population's mean and spread change.
        """
        anchor, (rows, count, size) = self._anchor, draws.shape
        logs, gradients = self._at(anchor, draws)
        steps = 1e-7 * (1 + np.abs(anchor))
        moved = np.stack([self._at(x, draws)[0] for x in anchor + np.diag(steps)], -1)
        scores = np.nan_to_num((moved - logs[..., None]) / steps)
        terms = (gradients[..., None] * self._extended(draws)[:, :, None]).reshape(rows, count, -1)
        terms -= terms.mean(1, keepdims=True)
        gram = terms.mT @ terms
        ridge = 1e-4 * np.eye(gram.shape[1]) * gram + 1e-100 * np.eye(gram.shape[1])
        return -np.linalg.solve(gram + ridge, terms.mT @ scores).reshape(rows, size, size + 1, -1)

    def integrate(self, position: np.ndarray, replicates: range) -> tuple[np.ndarray, Part]:
        """Return the log weights (R, n) of some chunks of points, and the terms."""
        draws, log_density = self._points(replicates)
        # Toward a bound the effects' posterior stops changing, and so must the map.
        step = np.where(self._bounded, np.tanh(position - self._anchor), position - self._anchor)
        motion = self._motion * (1 - self._bounded * step**2)
        extended, shift = self._extended(draws), self._motion @ step
        stretch = np.eye(draws.shape[2]) + shift[..., :-1]
        nodes = (draws + extended @ shift.mT).transpose(1, 2, 0)
        log_weights = np.linalg.slogdet(stretch)[1] - log_density.T - math.log(len(nodes))
        logliks, (logs, scores, pulls) = integral(
            self._integrand, position, self._found, nodes, log_weights
        )
        slopes = pulls.T @ extended
        slopes[..., :-1] += np.linalg.inv(stretch).mT
        carried = np.einsum("bij,bijp->bp", slopes, motion)
        logliks[np.abs(shift[..., :-1]).max((1, 2)) > _FURTHEST] = np.nan
        scores = scores + (carried if scores.ndim == 2 else carried.sum(0))
        return logs[:, : len(self._integrand.units)], trimmed(logliks, scores, self._integrand)
