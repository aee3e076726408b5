"""Averages over Sobol points, scrambled independently for every integral."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from scipy.stats import qmc

from choice_dists.numerics.arrays import stored

#: Points are used this many at a time, which bounds memory and stays in cache.
CHUNK = 32
_CHUNK_BITS = 13
MAX_POINTS = CHUNK << _CHUNK_BITS

Arrays = tuple[Array, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draws:
    """Which points a batch of integrals uses.

    Attributes
    ----------
    keys : array of shape (B,)
        Integers that choose each integral's scramble.
    points : int
        How many points, rounded up to a power of two, and at least 32.
    replicate : int
        Use the ``replicate``-th run of that many points, so that the mean over
        replicates 0 to n - 1 is the result for n times the points.
    """

    keys: Array
    points: int = field(metadata={"static": True})
    replicate: ArrayLike = 0


def chunks(points: int) -> int:
    """Return how many chunks hold ``points``, rounded up to the power of two that balances them."""
    return 1 << ((int(points) - 1) // CHUNK).bit_length()


def _reverse_bits[Bits: (np.ndarray, Array)](x: Bits) -> Bits:
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        x = ((x >> width) & mask) | ((x & mask) << width)
    return (x >> 16) | (x << 16)


def _hash(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def scramble_keys(seed: int, units: ArrayLike) -> Array:
    """Combine a seed with integer names of units."""
    offset = np.uint32((seed * 0x9E3779B9 + 1) % 2**32)
    return _hash(_hash(jnp.asarray(units).astype(np.uint32)) + offset)


def pair_names[Bits: (np.ndarray, Array)](units: Bits, first: Bits, second: Bits) -> Bits:
    """Derive an integer name for a pair of a unit's occasions."""
    return (units * 1021 + first) * 1021 + second


@lru_cache(maxsize=16)
def _generators(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first chunk and the first point of chunks 1, 2, 4, ..., with bits reversed.

    Sobol points are linear in their index under XOR, so these generate every chunk.
    """
    engine = qmc.Sobol(dimension, scramble=False, bits=32)
    first = engine.random(CHUNK)
    jumps = [
        engine.fast_forward((CHUNK << bit) - engine.num_generated).random(1)[0]
        for bit in range(_CHUNK_BITS)
    ]
    first, later = (
        _reverse_bits((np.transpose(x) * 2**32).astype(np.uint32)) for x in (first, jumps)
    )
    return first, later


def uniforms(dimension: int, keys: Array, chunk: Array, dtype: DTypeLike) -> Array:
    """Return one chunk of points (dimension, B, CHUNK) under a hashed Owen scramble."""
    first, jumps = _generators(dimension)
    used = (chunk >> np.arange(_CHUNK_BITS, dtype=np.int32)) & 1
    jump = jnp.bitwise_xor.reduce(jnp.where(used == 1, jumps, 0), axis=1, keepdims=True)
    salts = np.arange(1, dimension + 1, dtype=np.uint32)[:, None] * np.uint32(0x9E3779B9)
    x = (first ^ jump)[:, None] + _hash(keys + salts)[..., None]
    # Each product with an even number flips bits according to the less significant ones.
    for even in (0x6C50B47C, 0xB82F1E52, 0xC7AFE638, 0x8D22F6E6):
        x = x ^ (x * np.uint32(even))
    # 23 bits are exact in float32, and the half step keeps points off 0 and 1.
    return ((_reverse_bits(x) >> 9).astype(np.int32).astype(dtype) + 0.5) * 2.0**-23


def _log_sum(
    log_integrand: Callable, dimension: int, arguments: Arrays, keys: Array, chunk: Array
) -> Array:
    points = stored(uniforms(dimension, keys, chunk, arguments[0].dtype))
    return jax.nn.logsumexp(stored(log_integrand(*arguments, points)), axis=-1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _over_chunks(log_sum: Callable, arguments: Arrays, keys: Array, numbers: Array) -> Array:
    return jax.nn.logsumexp(lax.map(partial(log_sum, arguments, keys), numbers), axis=0)


@_over_chunks.defjvp
def _over_chunks_jvp(log_sum: Callable, point: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Pool each integral's slopes chunk by chunk, so that none is stored or computed twice."""
    arguments, keys, numbers = point

    def add(pool: tuple[Array, Arrays], chunk: Array) -> tuple[tuple[Array, Arrays], None]:
        logs, pullback = jax.vjp(lambda x: log_sum(x, keys, chunk), arguments)
        # These shares sum to one even where rounding swamps the logs.
        old, new = lax.logistic(pool[0] - logs), lax.logistic(logs - pool[0])
        pairs = zip(pool[1], *pullback(new), strict=True)
        return (jnp.logaddexp(pool[0], logs), tuple(old[:, None] * x + y for x, y in pairs)), None

    none = jnp.full(len(keys), jnp.finfo(dtype := arguments[0].dtype).min, dtype)
    total, slopes = lax.scan(add, (none, tuple(map(jnp.zeros_like, arguments))), numbers)[0]
    changes = map(jnp.multiply, slopes, tangents[0], strict=True)
    return total, reduce(jnp.add, (x.sum((*range(x.ndim - 2), -1)) for x in changes))


def log_mean(log_integrand: Callable, arguments: Arrays, dimension: int, draws: Draws) -> Array:
    """Return the log integral (B,) over the unit cube of exp(``log_integrand``).

    That maps ``arguments`` (..., B, 1) and then points (dimension, B, R) to values (B, R).
    """
    count, log_sum = chunks(draws.points), partial(_log_sum, log_integrand, dimension)
    first = jnp.asarray(draws.replicate, np.int32) * count
    if count == 1:
        total = log_sum(arguments, draws.keys, first)
    else:
        total = _over_chunks(
            log_sum, arguments, draws.keys, first + np.arange(count, dtype=np.int32)
        )
    return total - float(np.log(count * CHUNK))
