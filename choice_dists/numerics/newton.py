"""Newton's method for effects that are local to N units and M that they share.

The Hessian is block diagonal with a dense border, so the local effects are eliminated first.
The search runs in NumPy or under JAX's tracing, as its first guess does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

_MAX_ITERATIONS = 100


class Effects(NamedTuple):
    """Values of the local effects (d, N) and of the shared ones (M,)."""

    local: Any
    shared: Any


class Bend(NamedTuple):
    """The negative Hessian: blocks (N, d, d), border (M, d, N) and corner (M, M)."""

    blocks: Any
    border: Any
    corner: Any


class Spread(NamedTuple):
    """Roots of the effects' conditional covariance.

    Attributes
    ----------
    local : array of shape (N, d, d)
        Of each unit's covariance, given the shared effects.
    coupling : array of shape (M, d, N)
        How far the local effects fall for a unit rise in each shared one.
    shared : array of shape (M, M)
    """

    local: Any
    coupling: Any
    shared: Any


class Search(NamedTuple):
    """The best point so far, its Newton step, that step's size in SDs and the share to try."""

    effects: Effects
    values: Any
    bend: Bend
    spread: Spread
    step: Effects
    size: Any
    length: Any
    done: Any
    iteration: Any


def inverse_root(matrices: Any) -> Any:
    """Return F (..., d, d) such that F F' inverts a matrix whose eigenvalues are made positive."""
    xp, eps = matrices.__array_namespace__(), np.finfo(matrices.dtype).eps
    scale = 1 / xp.sqrt(abs(xp.diagonal(matrices, 0, -2, -1)) + eps**3)[..., None]
    if matrices.shape[-1] < 2:
        return scale + xp.zeros_like(matrices)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(matrices * scale * scale.mT))
    # The symmetric root does not jump when eigenvectors change sign.
    return scale * (vectors / xp.sqrt(abs(values) + eps)[..., None, :]) @ vectors.mT


def _times_square(root: Any, vectors: Any) -> Any:
    """Multiply vectors (..., d, N) by each unit's root (N, d, d) times its transpose."""
    root = root.transpose(1, 2, 0)
    return (root * (root * vectors[..., None, :]).sum(-3)[..., None, :, :]).sum(-2)


def _spread(bend: Bend) -> Spread:
    xp, local = bend.blocks.__array_namespace__(), inverse_root(bend.blocks)
    coupling = _times_square(local, bend.border)
    schur = bend.corner - xp.einsum("mdn,kdn->mk", bend.border, coupling)
    return Spread(local, coupling, inverse_root(schur))


def newton_step(spread: Spread, slopes: Effects) -> Effects:
    """Multiply a gradient by the effects' conditional covariance."""
    xp = slopes.local.__array_namespace__()
    reduced = slopes.shared - xp.einsum("mdn,dn->m", spread.coupling, slopes.local)
    shared = spread.shared @ (reduced @ spread.shared)
    local = _times_square(spread.local, slopes.local)
    return Effects(local - xp.einsum("mdn,m->dn", spread.coupling, shared), shared)


def moved(effects: Effects, step: Effects, length: Any) -> Effects:
    """Take each unit's share (N,) of a step, or one share (1,) if any effects are shared."""
    return Effects(effects.local + length * step.local, effects.shared + length[0] * step.shared)


def _while(condition: Callable, advance: Callable, state: Search) -> Search:
    while condition(state):
        state = advance(state)
    return state


def find_modes(
    derivatives: Callable[[Effects], tuple[Any, Effects, Bend]],
    guess: Effects,
    tolerance: float = 0.0,
) -> Search:
    """Climb until the step is under ``tolerance`` SDs or is lost in rounding.

    ``derivatives`` gives the log density by unit, its gradient and its negative Hessian. Each
    unit shortens its own step until the density rises.
    """
    (size, units), count = guess.local.shape, len(guess.shared)
    xp, eps = guess.local.__array_namespace__(), float(np.finfo(guess.local.dtype).eps)

    def advance(state: Search) -> Search:
        trial = moved(state.effects, state.step, state.length)
        values, slopes, bend = derivatives(trial)
        spread = _spread(bend)
        step = newton_step(spread, slopes)
        gain = (step.local * slopes.local).sum(0)
        gain = (gain.sum() + step.shared @ slopes.shared)[None] if count else gain
        new_size = xp.sqrt(abs(gain))
        rises = values >= state.values - 1e3 * eps * (1 + abs(values))
        better = rises & xp.isfinite(values + gain) & ~state.done
        length = xp.where(better, 1, state.length / 4)
        remaining = length * xp.where(better, new_size, state.size)
        at_rounding = better & (new_size < eps**0.33) & (new_size > state.size / 2)
        at_kink = better & (state.length < 1) & (values - state.values < 1e-6)
        settled = (remaining < max(tolerance, eps**0.6)) | xp.isinf(remaining)

        def choose(new: Any, old: Any, mask: Any) -> Any:
            # `Effects` has two fields, where the others have three.
            return new._make(map(xp.where, (mask, better[0], better[0]), new, old, strict=False))

        return Search(
            choose(trial, state.effects, better),
            xp.where(better, values, state.values),
            choose(bend, state.bend, better[:, None, None]),
            choose(spread, state.spread, better[:, None, None]),
            choose(step, state.step, better),
            xp.where(better, new_size, state.size),
            length,
            state.done | at_rounding | at_kink | settled,
            state.iteration + 1,
        )

    def zeros(*shape: int) -> Any:
        return xp.zeros(shape, guess.local.dtype)

    each, still = zeros(1 if count else units), Effects(zeros(size, units), zeros(count))
    flat = zeros(units, size, size), zeros(count, size, units), zeros(count, count)
    start = Search(
        guess, each - np.inf, Bend(*flat), Spread(*flat), still, each + np.inf, each, each > 0, 0
    )
    loop = _while if xp is np else lax.while_loop
    return loop(lambda x: ~x.done.all() & (x.iteration < _MAX_ITERATIONS), advance, start)
