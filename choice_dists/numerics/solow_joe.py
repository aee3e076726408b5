"""The Solow-Joe approximation to a multivariate normal CDF.

Each event is regressed linearly on the events before it, which needs only univariate and
bivariate probabilities. Arrays hold the batch in their last axis.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from choice_dists.numerics import bivariate, normal
from choice_dists.numerics.arrays import at, identity, rsqrt, stored, take

#: A factor below this share of its marginal probability is bent away from zero.
_GUARD = 0.05
#: The first two factors are exact, so their guard only has to absorb rounding.
_EXACT_GUARD = 1e-9


def log_cdf(limits: Array, correlation: Array, active: Array) -> Array:
    """Approximate log Φ_d for standardised limits (d, B) and correlations (d, d, B).

    Dimensions that are not ``active`` (d, B) must have a large limit and no correlation.
    """
    # Indicators of rarer events than this would leave the floating-point range.
    reach = min(math.sqrt(-math.log(jnp.finfo(limits.dtype).tiny) / 2), 12)
    inside = jnp.where(limits < -reach, -reach, jnp.where(limits > reach, reach, limits))
    beyond = jnp.where(limits < -reach, limits * limits - reach**2, 0)
    earlier = (np.tri(len(limits), k=-1, dtype=bool)[:, :, None] & active).sum(1)
    guard = jnp.where(earlier < 2, _EXACT_GUARD, _GUARD).astype(limits.dtype)
    return _log_product(inside, correlation, guard) - 0.5 * beyond.sum(0)


def _indicator_covariance(limits: Array, correlation: Array, rare: Array) -> Array:
    """Return the covariance (d, d, B) of the events, given each one's smaller tail ``rare``."""
    size = len(limits)
    rows, columns = np.tril_indices(size, -1)
    h, k = take(limits, rows), take(limits, columns)
    r = take(correlation.reshape(size * size, -1), rows * size + columns)
    # Complementing the likely events keeps the covariance from cancelling.
    sign_h, sign_k = jnp.where(h > 0, -1, 1), jnp.where(k > 0, -1, 1)
    joint = stored(bivariate.cdf(*stored((sign_h * h, sign_k * k, sign_h * sign_k * r))))
    pair = np.zeros((size, size), int)
    pair[rows, columns] = pair[columns, rows] = np.arange(len(rows))
    sign = jnp.where(limits > 0, -1, 1)
    joint = jnp.where(identity(size), rare, take(joint, pair))
    return (joint - rare * rare[:, None]) * (sign * sign[:, None])


def _log_factor(factor: Array, floor: Array) -> tuple[Array, Array, Array]:
    """Return the guarded log of a factor, and its slopes in the factor and in log ``floor``.

    Below the floor, a positive curve with the same first two derivatives takes over.
    """
    gap = jnp.maximum(1 - factor / floor, 0)
    bend = 1 + gap * (2 + 3 * gap)
    kept = jnp.maximum(factor, floor)
    slope = (1 + 3 * gap) / (bend * kept)
    return jnp.log(kept * rsqrt(bend)), slope, 1 - slope * factor


@jax.jit
def _value_and_slopes(limits: Array, correlation: Array, guard: Array) -> tuple[Array, ...]:
    """Return the log probability with its gradients in the limits and the correlations.

    One Gauss-Jordan sweep gives the factors and accumulates their adjoint. That compiles
    and runs several times faster than automatic differentiation of a factorisation.
    """
    size = len(limits)
    sign = jnp.where(limits > 0, -1, 1)
    rare = normal.cdf(sign * limits)
    yes, no = jnp.where(limits > 0, 1 - rare, rare), jnp.where(limits > 0, rare, 1 - rare)
    index = jnp.arange(size)[:, None]

    def sweep(
        carry: tuple[Array, ...], event: tuple[Array, Array, Array, Array]
    ) -> tuple[tuple[Array, ...], None]:
        table, fitted, solution, value, by_marginal, by_covariance = carry
        k, p, q, share = event
        row, shift = at(table, k), at(fitted, k)
        pivot = jnp.maximum(at(row, k), jnp.finfo(p.dtype).eps * p * q)
        # Left of the pivot the row holds minus the regression of this event on the earlier.
        contrast = jnp.where(index < k, row, index == k)
        gain = jnp.where(index > k, row / pivot, 0)
        log_factor, slope, anchor = _log_factor(p + shift, share * p)
        return (
            table - gain[:, None] * (row + (index == k)),
            fitted + gain * (q - shift),
            solution + contrast * ((q - shift) / pivot),
            value + log_factor,
            by_marginal + contrast * slope + (index == k) * (anchor / p),
            by_covariance + (contrast * slope)[:, None] * solution,
        ), None

    table = _indicator_covariance(limits, correlation, rare)
    zeros = jnp.zeros_like(limits)
    start: tuple[Array, ...] = (table, zeros, zeros, zeros[0], zeros, jnp.zeros_like(table))
    (*_, value, by_marginal, by_covariance), _ = lax.scan(
        sweep, start, (index[:, 0], yes, no, guard)
    )

    diagonal = identity(size)
    by_covariance = by_covariance + jnp.swapaxes(by_covariance, 0, 1)
    r = jnp.where(diagonal, 0, correlation)
    root = bivariate.spread(r)
    given = (limits[:, None] - r * limits) / root
    change = sign[:, None] * (normal.cdf(sign[:, None] * given) - rare[:, None])
    change = stored(jnp.where(diagonal, 0.5 * (no - yes), change))
    density = jnp.exp(normal.log_density(limits))
    by_limits = density * (by_marginal + (by_covariance * change).sum(0))
    joint_density = density * jnp.exp(normal.log_density(given)) / root
    return stored((value, by_limits, jnp.where(diagonal, 0, 0.5 * by_covariance * joint_density)))


@jax.custom_jvp
def _log_product(limits: Array, correlation: Array, guard: Array) -> Array:
    return _value_and_slopes(limits, correlation, guard)[0]


@_log_product.defjvp
def _log_product_jvp(point: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value, by_limits, by_correlation = _value_and_slopes(*point)
    return value, (by_limits * tangents[0]).sum(0) + (by_correlation * tangents[1]).sum((0, 1))
