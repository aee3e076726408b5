"""Maximise many data sets' likelihoods side by side, where the maxima are plainly regular.

A step of `Optimiser` costs more Python than a small likelihood costs to evaluate. Here one step
serves a whole chunk of data sets, and any in doubt are left to `Optimiser`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from choice_dists.estimators import linalg
from choice_dists.estimators.compilation import Workers, compile_closure
from choice_dists.estimators.maximising.optimiser import LONGEST_STEP
from choice_dists.estimators.objective import Evaluation

#: The remaining step that ends a climb, and that of a finite difference, in standard errors.
_TOLERANCE, _DIFFERENCE = 1e-5, 1e-5
#: So little of the usual curvature suggests a boundary or separation.
_WEAK = 0.02


class Maxima(NamedTuple):
    """C positions, whether each is a regular maximum, and the arrays of their `Curvature`."""

    positions: np.ndarray
    regular: np.ndarray
    hessians: np.ndarray
    priors: np.ndarray
    scores: np.ndarray


def compile_loop(
    pure: Callable[[Array, Any], Evaluation], starts: np.ndarray, data: Any, workers: Workers
) -> Callable:
    """Compile the values, slopes and terms at positions (C, P) of the data sets that are active."""

    def one(position: Array, data: Any) -> tuple[Array, ...]:
        def total(position: Array) -> tuple[Array, Array]:
            logliks = pure(position, data).logliks
            return logliks.sum(), logliks

        (value, logliks), score = jax.value_and_grad(total, has_aux=True)(position)
        prior, slope = jax.value_and_grad(lambda x: pure(x, data).log_prior)(position)
        return value + prior, score + slope, slope, logliks

    def if_active(row: tuple) -> tuple[Array, ...]:
        traced = jax.jit(one)
        blank = jax.tree.map(jnp.zeros_like, traced.eval_shape(*row[1:]))
        return lax.cond(row[0], traced, lambda *_: blank, *row[1:])

    active = np.ones(len(starts), bool)
    return compile_closure(lambda *x: lax.map(if_active, x), active, starts, data, workers=workers)


def _differences(
    evaluate: Callable, active: np.ndarray, positions: np.ndarray, root: np.ndarray
) -> list[np.ndarray]:
    """Return the slopes (C, ·, P) of the gradient, the prior's gradient and the terms."""
    centre, steps = evaluate(active, positions)[1:], _DIFFERENCE * root.T
    moved = zip(*(evaluate(active, positions + step)[1:] for step in steps), strict=True)
    undo = np.linalg.inv(steps).T
    return [(np.stack(x, -1) - x0[..., None]) @ undo for x, x0 in zip(moved, centre, strict=True)]


def _climb(
    evaluate: Callable, positions: np.ndarray, root: np.ndarray, bounded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take BFGS steps along the axes ``root``; return the positions and the gradients there."""
    count, size = positions.shape
    active, length = np.ones(count, bool), np.ones(count)
    inverse = np.tile(np.eye(size), (count, 1, 1))
    value, gradient = evaluate(active, positions)[:2]
    gradient = gradient @ root
    for _ in range(40 + 2 * size):
        step = (inverse @ gradient[..., None])[..., 0]
        active = (np.vecdot(step, gradient) > _TOLERANCE**2) & (length > 1e-4)
        if not active.any():
            break
        longest = np.abs(step @ root[bounded].T).max(1, initial=LONGEST_STEP)
        step *= (length * LONGEST_STEP / longest)[:, None]
        trial = positions + step @ root.T
        new_value, new_gradient = evaluate(active, trial)[:2]
        fall = gradient - new_gradient @ root
        enough = 1e-4 * np.vecdot(step, gradient) - 1e-13 * (1 + np.abs(value))
        taken = active & (new_value - value >= enough) & np.isfinite(fall).all(1)
        curved = taken & (np.vecdot(step, fall) > 0)
        ratio = step[curved] / np.vecdot(step, fall)[curved, None]
        project = np.eye(size) - ratio[..., None] * fall[curved, None]
        inverse[curved] = project @ inverse[curved] @ project.mT
        inverse[curved] += ratio[..., None] * step[curved, None]
        positions = np.where(taken[:, None], trial, positions)
        value = np.where(taken, new_value, value)
        gradient[taken] -= fall[taken]
        length = np.where(taken, 1, length / 4)
    return positions, gradient


@np.errstate(all="ignore")
def maximise(
    evaluate: Callable, starts: np.ndarray, guess: np.ndarray, bounded: np.ndarray
) -> Maxima:
    """Climb from ``starts`` (C, P), given a `compile_loop` and a rough curvature (P, P)."""
    everyone, few = np.ones(len(starts), bool), np.arange(len(starts)) < 8
    usual = -_differences(evaluate, few, starts, linalg.inverse_root(guess))[0][few].mean(0)
    usual = (usual + usual.T) / 2
    sound = bool(np.isfinite(usual).all() and np.abs(linalg.spectrum(usual)[1]).min() > 1e-7)
    root = linalg.inverse_root(usual if sound else guess)
    positions, gradients = _climb(evaluate, starts, root, bounded)
    hessians, priors, scores = _differences(evaluate, everyone, positions, root)
    hessians, priors = (-(x + x.mT) / 2 for x in (hessians, priors))
    least = np.linalg.eigvalsh(np.nan_to_num(root.T @ hessians @ root, posinf=0, neginf=0))[:, 0]
    regular = sound & (least > _WEAK) & (np.linalg.norm(gradients, axis=1) < 10 * _TOLERANCE)
    regular &= (np.diagonal(hessians, 0, 1, 2)[:, bounded] > _WEAK).all(1)
    return Maxima(positions, regular, hessians, priors, scores)
