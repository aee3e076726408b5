"""A Laplace approximation and its scores, from first derivatives at 2d + 1 points.

They need the log joint density's second and third derivatives. Differences of its gradient run
about as fast as compiled ones would, and need no compiling.
"""

from collections.abc import Callable, Sequence

import numpy as np

from choice_dists.estimators.effects.integrand import Tilt
from choice_dists.numerics.laplace import Expansion
from choice_dists.numerics.newton import Bend, Effects, find_modes
from choice_dists.numerics.normal import LOG_SQRT_2PI

#: Maps nodes (R, d, B) to the log joint (R, B), and to its slopes in the values (R, B, F) and
#: in the effects (R, B, d).
Probe = Callable[[np.ndarray], Sequence[np.ndarray]]

#: The steps for second derivatives, in the population's SDs, and for third ones, in the unit's.
#: Rounding and truncation then move an estimate by under 1e-4 standard errors.
_STEPS = (1e-5, 5e-3)
#: Across a kink short steps would see a spike, and these see the smoothed curvature.
_KINKED_STEPS = (0.2, 1.0)


def _around(probe: Probe, centre: np.ndarray, moves: np.ndarray) -> list[list[np.ndarray]]:
    """Split each of a probe's results into those at, ahead of and behind ``centre``."""
    results = probe(centre + np.concatenate([0 * moves[:1], moves, -moves]))
    return [[x[0], x[1 : len(moves) + 1], x[len(moves) + 1 :]] for x in results]


def expand(probe: Probe, guess: np.ndarray, kinked: bool) -> Expansion:
    """Search for the modes of standard normal effects from ``guess`` (d, B), and expand there."""
    (size, rows), step = guess.shape, (_KINKED_STEPS if kinked else _STEPS)[0]
    none, no_border = np.zeros(0), (np.zeros((0, size, rows)), np.zeros((0, 0)))

    def derivatives(effects: Effects) -> tuple[np.ndarray, Effects, Bend]:
        logs, _, (slopes, ahead, behind) = _around(
            probe, effects.local, step * np.eye(size)[..., None]
        )
        blocks = (behind - ahead).swapaxes(0, 1) / (2 * step)
        return logs[0], Effects(slopes.T, none), Bend((blocks + blocks.mT) / 2, *no_border)

    search = find_modes(derivatives, Effects(guess, none), 1e-3 if kinked else 1e-8)
    blocks, root = search.bend.blocks, search.spread.local
    peaked = kinked | (np.linalg.eigvalsh(np.nan_to_num(root.mT @ blocks @ root))[:, 0] > 0)
    marginal = search.values + size * LOG_SQRT_2PI + np.linalg.slogdet(root)[1]
    marginal = np.where(search.done & peaked & np.isfinite(search.size), marginal, np.nan)
    return Expansion(marginal, search.values, search.effects, blocks, search.spread)


def scores(probe: Probe, expansion: Expansion, tilt: Tilt, kinked: bool) -> np.ndarray:
    """Return the slopes (B, F) of what each unit's tilt describes."""
    root, step = expansion.spread.local, (_KINKED_STEPS if kinked else _STEPS)[1]
    # Along these axes, the result weighs each second derivative and no mixed one.
    weights, axes = np.full(root.shape[:2], tilt.laplace / 2), root
    if tilt.blocks.any():
        whitened = root.mT @ expansion.blocks
        tilts, turns = np.linalg.eigh(
            np.nan_to_num(whitened @ (tilt.blocks + tilt.blocks.mT) / 2 @ whitened.mT)
        )
        weights, axes = weights - tilts, root @ turns
    _, by_values, by_effects = _around(probe, expansion.modes.local, step * axes.T)

    def bend(centre: np.ndarray, ahead: np.ndarray, behind: np.ndarray) -> np.ndarray:
        return np.einsum("bk,kbf->bf", weights, ahead + behind - 2 * centre) / step**2

    # The mode moves with the values too, by the implicit function theorem.
    pull = np.einsum("bik,bi->kb", axes, tilt.modes.T + bend(*by_effects))
    mixed = (by_values[1] - by_values[2]) / (2 * step)
    return tilt.laplace * by_values[0] + bend(*by_values) + np.einsum("kb,kbf->bf", pull, mixed)
