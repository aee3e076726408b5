"""Small array operations that the kernels share."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Triple = tuple[Array, Array, Array]


def as_floats(*values: ArrayLike) -> list[Array]:
    """Convert to one floating-point type, in the caller's precision."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *arrays)
    return [array.astype(dtype) for array in arrays]


def batch_last(array: ArrayLike, batch: tuple[int, ...], event_dim: int) -> Array:
    """Broadcast (..., *event) to ``batch`` and lay it out as (*event, B)."""
    event = jnp.shape(array)[jnp.ndim(array) - event_dim :]
    flat = jnp.broadcast_to(array, batch + event).reshape(math.prod(batch), *event)
    return jnp.moveaxis(flat, 0, -1)


def stored[Tree](arrays: Tree) -> Tree:
    """Have XLA compute arrays once, in a vectorised loop of their own.

    It would otherwise copy their formulas into every use, and inside a sum would not vectorise.
    """
    return lax.optimization_barrier(arrays)


@jax.custom_jvp
def rsqrt(x: Array) -> Array:
    """Return 1 / √x. XLA's own rsqrt keeps a float64 loop scalar on CPUs without AVX-512."""
    return jnp.sqrt(1 / x)


rsqrt.defjvps(lambda tangent, root, x: tangent * (-0.5 * root / x))


def at(array: Array, k: Array) -> Array:
    """Return ``array[k]`` for a traced k ≥ 0, without the index arithmetic that slows compiling."""
    return lax.dynamic_index_in_dim(array, k, keepdims=False, allow_negative_indices=False)


def put(array: Array, k: Array, value: Array) -> Array:
    """Return the array with ``value`` in place of ``at(array, k)``."""
    return lax.dynamic_update_index_in_dim(array, value, k, 0, allow_negative_indices=False)


def take(array: Array, index: np.ndarray) -> Array:
    """Return ``array[index]`` for indices known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def identity(size: int) -> np.ndarray:
    """Return the mask (size, size, 1) of a batch of matrices' diagonals."""
    return np.eye(size, dtype=bool)[:, :, None]


def diagonal(matrices: Array) -> Array:
    """Return the diagonals (d, B) of matrices (d, d, B)."""
    return jnp.where(identity(len(matrices)), matrices, 0).sum(0)


def product(left: Array, right: Array) -> Array:
    """Multiply matrices (..., i, k, B) by matrices (k, j, B).

    For matrices this small, an elementwise sum is much faster than a batched ``dot``.
    """
    return (left[..., None, :] * right).sum(-3)


def combination(weights: Array, arrays: Array) -> Array:
    """Sum products along the first axis, written out so that XLA vectorises them."""
    return sum(map(jnp.multiply, weights, arrays, strict=True))  # type: ignore[return-value]


def _root_and_inverse(matrices: Array) -> tuple[Array, Array]:
    size, index = len(matrices), np.arange(len(matrices))[:, None, None]

    def eliminate(table: Array, k: Array) -> tuple[Array, None]:
        row, slack = at(table, k), at(at(matrices, k), k) * jnp.finfo(table.dtype).eps ** 0.4
        # Rounding can take a singular matrix's pivot a little below zero.
        is_noise = (at(row, k) <= 0) & (at(row, k) > -slack)
        row = jnp.where(is_noise & (np.arange(2 * size)[:, None] == k), slack, row)
        row *= rsqrt(at(row, k))
        return jnp.where(
            index == k, row, table - jnp.where(index > k, row[:size, None], 0) * row
        ), None

    table = jnp.concatenate([matrices, identity(size) + jnp.zeros_like(matrices)], axis=1)
    table = lax.scan(eliminate, table, jnp.arange(size))[0]
    return jnp.where(index >= index[:, 0], table[:, :size].swapaxes(0, 1), 0), table[:, size:]


@jax.custom_jvp
def _root(matrices: Array) -> Array:
    return _root_and_inverse(matrices)[0]


@_root.defjvp
def _root_jvp(point: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root, inverse = stored(_root_and_inverse(*point))
    whitened = product(product(inverse, *tangents), inverse.swapaxes(0, 1))
    lower = np.tri(len(root))[:, :, None] - identity(len(root)) / 2
    return root, product(root, whitened * lower.astype(root.dtype))


def cholesky(matrices: Array) -> Array:
    """Factorise positive semi-definite matrices (d, d, B).

    Unlike LAPACK, it keeps the batch last and takes singular matrices.
    """
    precision = jnp.finfo(matrices.dtype)
    ridge = 16 * precision.eps * matrices + math.sqrt(precision.tiny)
    matrices = (matrices + matrices.swapaxes(0, 1)) / 2 + jnp.where(
        identity(len(matrices)), ridge, 0
    )
    return jnp.sqrt(matrices) if len(matrices) == 1 else _root(matrices)
