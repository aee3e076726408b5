"""What the integration rules need of a block of units."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from scipy.special import logsumexp

from choice_dists.estimators.summed import Part
from choice_dists.numerics import sobol
from choice_dists.numerics.laplace import Expansion
from choice_dists.numerics.newton import Effects, inverse_root


class Weighed(NamedTuple):
    """Log values L (R, B) at nodes, and Σ exp L's slopes in the position and nodes (R, d, B)."""

    logs: np.ndarray
    scores: np.ndarray
    pulls: np.ndarray


class Tilt(NamedTuple):
    """A result's slopes in the modes (d, B), the curvature (B, d, d) and Laplace's value."""

    modes: Any
    blocks: Any
    laplace: Any = 0.0

    @classmethod
    def of_laplace(cls, size: int, rows: int) -> Tilt:
        """Those of Laplace's value itself."""
        return cls(np.zeros((size, rows)), np.zeros((rows, size, size)), 1.0)

    def of(self, expansion: Expansion) -> Any:
        """Return a function (B,), or (1,) if any effects are shared, that has these slopes."""
        placement = (self.modes * expansion.modes.local).sum(0)
        placement += (self.blocks * expansion.blocks).sum((1, 2))
        # Only Laplace applies to shared effects.
        return self.laplace * expansion.log_marginal + (
            0 if len(expansion.modes.shared) else placement
        )


class Integrand(Protocol):
    """One block's joint density of data and effects.

    Attributes
    ----------
    shape : (int, int, int)
        The effects a unit, d, the block's rows, B, and the shared effects, M.
    units : integer array of shape (n,)
        The units in the first n rows. Later rows are padding.
    chunk : int
        The most nodes that `weigh` takes, so that every rule shares one compiled function.
    by_unit : bool
        Whether slopes come unit by unit, and not as a sum.
    map : callable
        Works like ``map``, and uses threads if no other block needs them.
    """

    shape: tuple[int, int, int]
    units: np.ndarray
    chunk: int
    by_unit: bool
    map: Callable

    def expand(self, position: np.ndarray, guess: Effects | None) -> Expansion:
        """Search for the modes, and return the Laplace approximation."""
        ...

    def slopes(self, position: np.ndarray, expansion: Expansion, tilt: Tilt) -> np.ndarray:
        """Return the slopes in the position, (B, P) or summed, of what a tilt describes."""
        ...

    def weigh(self, position: np.ndarray, nodes: np.ndarray, offsets: np.ndarray) -> Weighed:
        """Evaluate the log joint density plus ``offsets`` (R, B) at nodes (R, d, B)."""
        ...


class Linearised:
    """An integrand whose modes and curvature follow their tangents at ``anchor``.

    Near there it places nodes as the integrand does, with no search. It needs scores by unit.
    """

    by_unit = True

    def __init__(self, integrand: Integrand, anchor: np.ndarray, expansion: Expansion) -> None:
        self.shape, self.units, self.chunk = integrand.shape, integrand.units, integrand.chunk
        self.weigh, self.map = integrand.weigh, integrand.map
        self._anchor, self._expansion = anchor, expansion
        (modes, blocks, _), axes = Tilt.of_laplace(*self.shape[:2]), np.eye(self.shape[0])
        slopes = partial(integrand.slopes, anchor, expansion)
        self._modes = np.array([slopes(Tilt(modes + x[:, None], blocks)) for x in axes])
        self._blocks = np.zeros((*blocks.shape, len(anchor)))
        for i, j in zip(*np.tril_indices(len(axes)), strict=True):
            found = slopes(Tilt(modes, blocks + np.outer(axes[i], axes[j])))
            self._blocks[:, i, j] = self._blocks[:, j, i] = found

    def expand(self, position: np.ndarray, guess: Effects | None) -> Expansion:
        """Move the anchor's modes and curvature. Its log densities stay as they were."""
        step, found = position - self._anchor, self._expansion
        blocks = found.blocks + self._blocks @ step
        return found._replace(
            modes=found.modes._replace(local=found.modes.local + self._modes @ step),
            blocks=blocks,
            spread=found.spread._replace(local=inverse_root(blocks)),
        )

    def slopes(self, position: np.ndarray, expansion: Expansion, tilt: Tilt) -> np.ndarray:
        """Return the slopes (B, P) through the modes and the curvature."""
        by_modes = np.einsum("ib,ibp->bp", tilt.modes, self._modes)
        return by_modes + np.einsum("bij,bijp->bp", tilt.blocks, self._blocks)


def trimmed(logliks: np.ndarray, scores: np.ndarray | None, integrand: Integrand) -> Part:
    """Leave a block's padding out."""
    count = len(integrand.units)
    scores = np.zeros((count, 0)) if scores is None else scores
    return Part(logliks[:count], scores[:count] if scores.ndim == 2 else scores)


def sweep(
    integrand: Integrand,
    position: np.ndarray,
    safe: np.ndarray,
    nodes: np.ndarray,
    offsets: np.ndarray,
) -> Weighed:
    """Weigh any number of nodes. One that overflows the model gives way to a ``safe`` one."""

    @np.errstate(all="ignore")
    def weigh(nodes: np.ndarray, offsets: np.ndarray) -> Weighed:
        part = integrand.weigh(position, nodes, offsets)
        if np.isfinite(part.scores).all() and not np.isnan(part.logs).any():
            return part
        void = ~(part.logs > -100)
        return integrand.weigh(
            position, np.where(void[:, None], safe, nodes), np.where(void, -np.inf, offsets)
        )

    ends = range(integrand.chunk, len(nodes), integrand.chunk)
    each = integrand.map if len(ends) > 1 else map
    logs, scores, pulls = zip(
        *each(weigh, np.split(nodes, ends), np.split(offsets, ends)), strict=True
    )
    return Weighed(np.concatenate(logs), np.sum(scores, 0), np.concatenate(pulls))


def integral(
    integrand: Integrand,
    position: np.ndarray,
    rough: Expansion,
    nodes: np.ndarray,
    log_weights: np.ndarray,
    slopes: bool = True,
) -> tuple[np.ndarray, Weighed]:
    """Return each unit's log integral (B,) by nodes (R, d, B), and the slopes of that log.

    Without ``slopes``, scores that come as a sum are not valid.
    """
    weigh = partial(sweep, integrand, position, rough.modes.local, nodes)
    logs, scores, pulls = weigh(log_weights - rough.log_marginal)
    correction = logsumexp(logs, axis=0)
    logliks, mass = rough.log_marginal + correction, np.exp(correction)
    if scores.ndim == 2:
        scores = scores / mass[:, None]
    elif slopes:  # A sum cannot be normalised unit by unit afterwards, so it takes a second sweep.
        scores = weigh(log_weights - logliks).scores
    return logliks, Weighed(logs, scores, pulls / mass)


@partial(jax.jit, static_argnums=0)
def _uniforms(size: int, seed: Any, units: Any, chunk: Any) -> Any:
    return sobol.uniforms(size, sobol.scramble_keys(0, units + (seed << 24)), chunk, float)


def uniforms(integrand: Integrand, size: int, seed: int, chunks: Iterable[int]) -> np.ndarray:
    """Return Sobol points (B, R, size), scrambled for each unit."""
    units = np.resize(integrand.units, integrand.shape[1])
    points = [_uniforms(size, seed, units, np.int32(k)) for k in chunks]
    return np.concatenate(points, -1).transpose(1, 2, 0)
