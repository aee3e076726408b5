"""The bivariate normal CDF.

A quadrant is cut at its corner into two wedges, each a complement of Owen's T function.
Wedges are positive and carry their Gaussian factor apart, so the result keeps its relative
accuracy in the far tails and for correlations near ±1, with one formula throughout.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.numerics import normal
from choice_dists.numerics.arrays import Triple, stored

# The integrand is even, so half of a Gauss-Legendre rule serves.
_LEGENDRE = np.transpose(np.polynomial.legendre.leggauss(18))[9:].tolist()
_LAGUERRE = np.transpose(np.polynomial.laguerre.laggauss(8)).tolist()
_FAR = 5.0


def _wedge(side: Array, corner: Array) -> Array:
    """Return P(X > side, Y > X corner / side) exp((side² + corner²) / 2), for both ≥ 0."""
    low, high = jnp.minimum(side, corner), jnp.maximum(side, corner)
    low2, high2 = low * low, high * high
    tail = normal.scaled_tail(high)
    quadrant = normal.scaled_tail(low) * tail

    slope = low / high
    owen = sum(
        weight * jnp.exp(0.5 * (1 - x * x) * low2) / (1 + x * x * slope * slope)
        for x, weight in _LEGENDRE
    )
    near = quadrant - 0.5 * tail * jnp.exp(0.5 * low2) + slope * owen / (2 * math.pi)
    far = low * sum(
        weight / (2 * math.pi) / ((low2 + high2 + 2 * s) * jnp.sqrt(high2 + 2 * s))
        for s, weight in _LAGUERRE
    )
    narrow = jnp.where(low2 + high2 < _FAR**2, near, far)
    return jnp.where(side <= corner, narrow, quadrant - narrow)


def spread(r: Array) -> Array:
    """Return √(1 - r²), the SD of one variable given the other."""
    return jnp.sqrt((1 - r) * (1 + r))


def clip_correlation(r: Array) -> Array:
    """Move a correlation that is ±1 up to rounding just inside, where the density is finite."""
    eps = jnp.finfo(r.dtype).eps
    return jnp.where(jnp.abs(jnp.abs(r) - 1) < 8 * eps, jnp.sign(r) * (1 - eps), r)


def _is_single_precision(array: Array) -> bool:
    return jnp.finfo(array.dtype).bits < 64


def _compute_side_factors(scale: Array, exponents: Array) -> Array:
    """Return exp(scale - exponents), which is at most 1."""
    if not _is_single_precision(scale):
        return jnp.exp(scale - exponents)
    # A fused multiply-add would leave a square's rounding error where the two are equal.
    return jnp.exp(jnp.where(exponents <= scale, 0, scale - exponents))


def _both_ways(h: Array, k: Array) -> tuple[Array, Array]:
    """Stack the limits in either order, so that one formula is compiled for both."""
    return stored(jnp.stack([h, k])), stored(jnp.stack([k, h]))


@jax.jit
def _split(h: Array, k: Array, r: Array) -> tuple[Array, Array, Array, Array]:
    """Return (whole, scale, rest, corner_factor).

    Φ₂ = whole + rest exp(-scale), where whole is 0 or 1. The density at (h, k) has the Gaussian
    factor corner_factor exp(-scale).
    """
    limits, others = _both_ways(h, k)
    sign = jnp.where((h > 0) == (k > 0), 1, -1)
    # The wedges' angles are undefined at the origin itself.
    sides, across = (jnp.maximum(jnp.abs(x), jnp.finfo(r.dtype).eps ** 2) for x in (limits, others))
    corners = (across - sign * r * sides) / spread(r)

    # A wedge with a negative corner is a whole tail less a wedge. Counting the tails
    # before adding them up lets them cancel exactly.
    wedges = stored(jnp.where(corners < 0, -sign, sign) * _wedge(sides, jnp.abs(corners)))
    tails = sign * (corners < 0) + jnp.where(limits > 0, -1, 1) * (others > 0)

    whole = (h > 0) & (k > 0)
    at_corner = 0.5 * (sides[0] ** 2 + corners[0] ** 2)
    at_sides = jnp.where(tails == 0, at_corner, 0.5 * sides * sides)
    scale = stored(jnp.where(whole, 0, jnp.minimum(*at_sides)))
    corner_exponent = scale - at_corner
    if _is_single_precision(r):
        # Far out the difference of two squares is all rounding error, and this equals it.
        corner_exponent = -0.5 * jnp.where(tails == 0, 0, corners * corners).max(0)
        corner_exponent = jnp.where(whole, -at_corner, corner_exponent)
    corner_factor = jnp.exp(corner_exponent)
    side_factors = _compute_side_factors(scale, at_sides)
    parts = wedges * corner_factor + tails * normal.scaled_tail(sides) * side_factors
    return whole, scale, jnp.add(*stored(parts)), corner_factor


@jax.custom_jvp
def cdf(h: Array, k: Array, r: Array) -> Array:
    """Return Φ₂(h, k; r) for finite limits and |r| < 1."""
    whole, scale, rest, _ = _split(h, k, r)
    return whole + rest * jnp.exp(-scale)


@jax.custom_jvp
def log_cdf(h: Array, k: Array, r: Array) -> Array:
    """Return log Φ₂(h, k; r) for finite limits and |r| < 1."""
    whole, scale, rest, _ = _split(h, k, r)
    return jnp.log1p(jnp.maximum(rest - ~whole, jnp.finfo(rest.dtype).eps - 1)) - scale


def _compute_log_partials(point: Triple, log_divisor: Array | float) -> tuple[Array, Array]:
    """Return the logs of ∂Φ₂/∂(h, k) and of √(1 - r²) ∂Φ₂/∂r, less ``log_divisor``."""
    h, k, r = point
    limits, others = _both_ways(h, k)
    given, density = (others - r * limits) / spread(r), normal.log_density(limits) - log_divisor
    return density + normal.log_cdf(given), density[0] + normal.log_density(given[0])


def _compute_scaled_partials(point: Triple) -> tuple[Array, Array]:
    """Return ∂ log Φ₂/∂(h, k) and √(1 - r²) ∂ log Φ₂/∂r, with no large exponents that cancel."""
    h, k, r = point
    whole, scale, rest, corner_factor = _split(h, k, r)
    limits, others = _both_ways(h, k)
    given = (others - r * limits) / spread(r)
    tail = corner_factor * normal.scaled_tail(jnp.abs(given))
    side_factor = _compute_side_factors(scale, 0.5 * limits * limits)
    divisor = math.sqrt(2 * math.pi) * jnp.maximum(whole + rest, jnp.finfo(r.dtype).eps ** 2)
    by_limits = jnp.where(given < 0, tail, side_factor * normal.cdf(given))
    return by_limits / divisor, corner_factor / (math.sqrt(2 * math.pi) * divisor)


def _apply_partials(point: Triple, tangents: Triple, by_limits: Array, by_r: Array) -> Array:
    by_h, by_k = stored(by_limits)
    return tangents[0] * by_h + tangents[1] * by_k + tangents[2] * (by_r / spread(point[2]))


@cdf.defjvp
def _cdf_jvp(point: Triple, tangents: Triple) -> tuple[Array, Array]:
    partials = map(jnp.exp, _compute_log_partials(point, 0.0))
    return cdf(*point), _apply_partials(point, tangents, *partials)


@log_cdf.defjvp
def _log_cdf_jvp(point: Triple, tangents: Triple) -> tuple[Array, Array]:
    value = log_cdf(*point)
    log_partials = _compute_log_partials(point, value)
    if not _is_single_precision(value):
        return value, _apply_partials(point, tangents, *map(jnp.exp, log_partials))
    # With limits in the hundreds, float32 loses the logs' values. They still give the derivatives.
    scaled = _compute_scaled_partials(jax.lax.stop_gradient(point))
    pairs = zip(scaled, log_partials, strict=True)
    partials = [partial * jnp.exp(log - jax.lax.stop_gradient(log)) for partial, log in pairs]
    return value, _apply_partials(point, tangents, *partials)
