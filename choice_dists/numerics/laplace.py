"""The Laplace approximation, for effects that are local to N units and M that they share.

d Hessian-vector products give every unit's block of the Hessian, and M more give its border.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from choice_dists.numerics.newton import Bend, Effects, Spread, find_modes, moved, newton_step
from choice_dists.numerics.normal import LOG_SQRT_2PI

_MAX_FORWARD = 3
#: Effects are differentiated at most this many at a time, which bounds memory.
_BATCH = 16


#: Maps effects to each unit's log joint density (N,), or to their sum (1,) if any are shared.
Joint = Callable[[Effects], Array]


class Expansion(NamedTuple):
    """A Laplace approximation.

    Attributes
    ----------
    log_marginal, log_joint : arrays of shape (N,) or (1,)
        The first is NaN where no mode was found.
    modes : Effects
    blocks : array of shape (N, d, d)
        Each unit's negative Hessian.
    spread : Spread
        It carries no derivatives.
    """

    log_marginal: Any
    log_joint: Any
    modes: Effects
    blocks: Any
    spread: Spread


def _is_small(effects: Effects) -> bool:
    """Tell whether forward differentiation is the cheaper, as it is for a few effects a unit."""
    return len(effects.local) <= _MAX_FORWARD and not len(effects.shared)


def _forward(function: Callable[[Array], Any], local: Array) -> tuple[Any, Any]:
    """Differentiate every unit's results in its own effects, with the effect's axis first."""

    def along(axis: Array) -> tuple[Any, Any]:
        return jax.jvp(function, (local,), (axis[:, None] + jnp.zeros_like(local),))

    return jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(local), dtype=local.dtype))


def _slopes(joint: Joint, effects: Effects) -> tuple[Effects, Array]:
    if _is_small(effects):
        values, slopes = _forward(lambda x: joint(effects._replace(local=x)), effects.local)
        return effects._replace(local=slopes), values
    values, pullback = jax.vjp(joint, effects)
    return pullback(jnp.ones_like(values))[0], values


def _derivatives(joint: Joint, effects: Effects) -> tuple[Array, Effects, Bend]:
    local, shared = effects
    size, count = len(local), len(shared)
    if _is_small(effects):
        (slopes, values), (second, _) = _forward(
            lambda x: _slopes(joint, Effects(x, shared)), local
        )
        no_border = (local[None][:0], shared[:0].reshape(0, 0))
        return values, slopes, Bend(-jnp.moveaxis(second.local, -1, 0), *no_border)
    slopes, push, values = jax.linearize(lambda x: _slopes(joint, x), effects, has_aux=True)

    def along(axis: Array) -> Effects:
        return push(Effects(-axis[:size, None] + jnp.zeros_like(local), -axis[size:]))

    # Equal batches are compiled once.
    batches = math.ceil((size + count) / _BATCH)
    batch = math.ceil((size + count) / batches)
    axes = jnp.eye(batches * batch, size + count, dtype=local.dtype)
    found = lax.map(jax.checkpoint(jax.vmap(along)), axes.reshape(batches, batch, -1))
    by_local, by_shared = (x.reshape(len(axes), *x.shape[2:]) for x in found)
    blocks, border = jnp.moveaxis(by_local[:size], -1, 0), by_local[size : size + count]
    return values, slopes, Bend(blocks, border, by_shared[size : size + count])


def _log_determinant(matrices: Array) -> Array:
    """Return log determinants, which are NaN unless the matrices are positive definite."""
    if matrices.shape[-1] == 1:
        return jnp.log(matrices[..., 0, 0])
    if matrices.shape[-1] == 2:  # This compiles far faster than a factorisation's derivative.
        first, cross, second = matrices[..., 0, 0], matrices[..., 0, 1], matrices[..., 1, 1]
        return jnp.log(first) + jnp.log(second - cross * matrices[..., 1, 0] / first)
    return 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrices), 0, -2, -1)).sum(-1)


def laplace(joint: Joint, frozen: Joint, guess: Effects, order: int = 1) -> Expansion:
    """Integrate exp(``joint``) over the effects, starting the search for modes at ``guess``.

    ``frozen`` is the same function with no gradient in what it closes over, so that the search
    is never differentiated. Each Newton step taken afterwards gives the modes one more
    ``order`` of exact derivatives, by the implicit function theorem.
    """
    search = find_modes(partial(_derivatives, frozen), lax.stop_gradient(guess))
    # At a kink the gradient does not vanish, so the steps pass on derivatives but do not move.
    kinked = search.size > jnp.finfo(search.size.dtype).eps ** 0.25
    modes, whole = search.effects, jnp.ones_like(search.size)
    for _ in range(order):
        step = newton_step(search.spread, _slopes(joint, modes)[0])
        modes = moved(moved(modes, step, whole), search.step, -whole * kinked)

    values, _, (blocks, border, corner) = _derivatives(joint, modes)
    if not len(corner):
        # Beside a kink the density may curve upward, and then its size has to do.
        upward = kinked & jnp.isnan(_log_determinant(lax.stop_gradient(blocks)))
        sizes = jnp.eye(len(modes.local)) / (search.spread.local**2).sum(-1, keepdims=True)
        blocks = jnp.where(upward[:, None, None], sizes, blocks)
    volume = len(modes.local) * LOG_SQRT_2PI - _log_determinant(blocks) / 2
    if count := len(corner):
        coupling = jnp.linalg.solve(blocks, jnp.transpose(border))
        schur = corner - jnp.einsum("mdn,ndk->mk", border, coupling)
        volume = volume.sum() + count * LOG_SQRT_2PI - _log_determinant(schur) / 2
    found = search.done & jnp.isfinite(search.size)
    return Expansion(
        jnp.where(found, values + volume, math.nan), values, modes, blocks, search.spread
    )
