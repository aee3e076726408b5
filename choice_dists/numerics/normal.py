"""The standard normal distribution, accurate and differentiable far into both tails."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy.polynomial.chebyshev import Chebyshev, cheb2poly
from scipy.special import erfcx, ndtri_exp

from choice_dists.numerics.arrays import rsqrt

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

#: Past this limit the density underflows, so it stands in for infinity with zero derivatives.
CERTAIN = 40.0


def _series(function: Callable, degree: int, domain: tuple[float, float]) -> Callable:
    """Interpolate a smooth function by a polynomial of odd degree, which has no branches."""
    fitted = Chebyshev.interpolate(function, degree, domain)
    powers, (shift, stretch) = cheb2poly(fitted.coef).tolist(), map(float, fitted.mapparms())

    def evaluate(x: Array) -> Array:
        t = shift + stretch * x
        square = t * t
        # Two short chains keep the processor busier than one long one.
        even, odd = powers[-2:]
        for low, high in zip(powers[-4::-2], powers[-3::-2], strict=True):
            even, odd = even * square + low, odd * square + high
        return even + odd * t

    return evaluate


_PIVOT = 5
#: (x + pivot) `scaled_tail`(x), in terms of 1 / (x + pivot).
_TAIL = _series(lambda s: erfcx((1 / s - _PIVOT) / math.sqrt(2)) / (2 * s), 21, (0, 1 / _PIVOT))
#: How far the quantile at exp(-t² / 2) lies above -t, in terms of 1 / √(t + 1).
_QUANTILE = _series(lambda s: ndtri_exp(-((s**-2 - 1) ** 2) / 2) + s**-2 - 1, 19, (0.16, 0.678))


@jax.jit
def scaled_tail(x: Array) -> Array:
    """Return P(Z > x) exp(x² / 2) for x ≥ 0.

    It runs and compiles several times faster than JAX's ``log_ndtr``, and it never underflows.
    """
    # XLA would copy a final product, and so the whole polynomial, into each use.
    return _TAIL(1 / (x + _PIVOT)) / (x + _PIVOT)


def log_density(x: Any) -> Any:
    """Return log φ(x)."""
    return -0.5 * x * x - LOG_SQRT_2PI


@jax.custom_jvp
def cdf(x: Array) -> Array:
    """Return Φ(x) for finite x."""
    tail = scaled_tail(jnp.abs(x)) * jnp.exp(-0.5 * x * x)
    return jnp.where(x < 0, tail, 1 - tail)


cdf.defjvps(lambda tangent, _, x: tangent * jnp.exp(log_density(x)))


@jax.custom_jvp
def log_cdf(x: Array) -> Array:
    """Return log Φ(x) for finite x."""
    tail, exponent = scaled_tail(jnp.abs(x)), -0.5 * x * x
    below = jnp.maximum(tail, jnp.finfo(tail.dtype).eps) - 1
    logarithm = jnp.log1p(jnp.where(x < 0, below, -tail * jnp.exp(exponent)))
    return logarithm + jnp.where(x < 0, exponent, 0)


@jax.custom_jvp
def inverse_mills(x: Array) -> Array:
    """Return φ(x) / Φ(x) for finite x."""
    tail, gaussian = scaled_tail(jnp.abs(x)), jnp.exp(-0.5 * x * x)
    ratio = jnp.where(x < 0, 1, gaussian) / jnp.where(x < 0, tail, 1 - tail * gaussian)
    return ratio / math.sqrt(2 * math.pi)


def shrinkage(x: Array, ratio: Array) -> Array:
    """Return the variance that truncating below x takes away, given its `inverse_mills`."""
    # Far out the sum cancels, and from here on the series is the more accurate.
    far = x < -((50 / float(jnp.finfo(x.dtype).eps)) ** 0.125)
    small = 1 / jnp.where(far, x * x, 1)
    return jnp.where(far, 1 - small * (1 - 6 * small), ratio * (x + ratio))


log_cdf.defjvps(lambda tangent, _, x: tangent * inverse_mills(x))
inverse_mills.defjvps(lambda tangent, ratio, x: tangent * -shrinkage(x, ratio))


@jax.custom_jvp
def truncated_quantile(upper: Array, share: Array) -> Array:
    """Return the quantile at ``share`` of a standard normal truncated to below ``upper``."""
    probability = share * cdf(upper)
    tail = jnp.where(probability < 0.5, probability, 1 - probability)
    depth = jnp.sqrt(-2 * jnp.log(jnp.maximum(tail, jnp.finfo(upper.dtype).tiny)))
    below = _QUANTILE(rsqrt(depth + 1)) - depth
    # Where the probability underflows, all of the mass sits at the limit.
    return jnp.minimum(jnp.where(probability < 0.5, below, -below), upper)


def quantile_slope(upper: Array, share: Array, draw: Array) -> Array:
    """Return how fast a `truncated_quantile`, ``draw``, moves with its limit."""
    return jnp.where(draw < upper, share * jnp.exp(0.5 * (draw - upper) * (draw + upper)), 1)


truncated_quantile.defjvps(lambda tangent, z, x, share: tangent * quantile_slope(x, share, z), None)
