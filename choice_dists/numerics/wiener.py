"""The first-passage time of a diffusion with unit variance between two boundaries."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.numerics.normal import LOG_SQRT_2PI

#: Below this time, in seconds, the vanishing log density continues as a finite parabola.
_SOONEST = 1e-3
#: Either series needs five terms at this scaled time.
_SWITCH = 0.25


def _log_standard(time: Array, upper: Array, bias: Array) -> Array:
    """Return the log density with no drift and boundaries 1 apart."""
    start = jnp.where(upper, 1 - bias, bias)
    short = time < _SWITCH
    early, late = jnp.where(short, time, _SWITCH), jnp.where(short, _SWITCH, time)
    rate = 1 / early
    images = start + sum(
        (start + 2 * n) * jnp.exp(-2 * n * (start + n) * rate) for n in (-2, -1, 1, 2)
    )
    # Sines are slow, so they are taken of the bias, which seldom varies by trial.
    modes = sum(
        n
        * jnp.exp((1 - n * n) * math.pi**2 / 2 * late)
        * jnp.sin(n * math.pi * bias)
        * jnp.where(upper, (-1) ** (n + 1), 1)
        for n in range(1, 6)
    )
    series = jnp.where(short, images * rate * jnp.sqrt(rate), math.pi * modes)
    exponent = jnp.where(short, -0.5 * start**2 * rate - LOG_SQRT_2PI, -(math.pi**2) / 2 * late)
    return jnp.log(jnp.maximum(series, jnp.finfo(series.dtype).tiny)) + exponent


def log_density(time: Array, upper: Array, drift: Array, boundary: Array, start: Array) -> Array:
    """Return the log density of reaching the lower or the ``upper`` boundary at ``time``.

    ``start`` is the starting point's share of the distance. A time that is not positive gets
    a finite but immense penalty, from which a search for a mode can find its way back.
    """
    drift, near = jnp.where(upper, -drift, drift), jnp.where(upper, 1 - start, start)
    shortfall = jnp.where(time < _SOONEST, 1 - time / _SOONEST, 0)
    time = jnp.where(time < _SOONEST, _SOONEST, time)
    distance = boundary * near
    penalty = distance**2 / (2 * _SOONEST) * shortfall * (1 + shortfall)
    tilt = drift * (distance + drift * time / 2)
    return _log_standard(time / boundary**2, upper, start) - 2 * jnp.log(boundary) - tilt - penalty


def upper_probability(drift: Array, boundary: Array, start: Array) -> Array:
    """Return the probability of reaching the upper boundary first."""
    pull = jnp.maximum(2 * jnp.abs(drift) * boundary, jnp.finfo(boundary.dtype).eps)
    favoured = jnp.expm1(-pull * jnp.where(drift > 0, start, 1 - start)) / jnp.expm1(-pull)
    return jnp.where(drift > 0, favoured, 1 - favoured)


def quantile(share: Array, upper: Array, drift: Array, boundary: Array, start: Array) -> Array:
    """Return a quantile of the time to a given boundary, by inverting the density on a grid."""
    edges = np.linspace(math.log(1e-4), math.log(4), 401)
    middles = jnp.exp(edges[:-1] + np.diff(edges) / 2).reshape(-1, *[1] * share.ndim) * boundary**2
    logs = log_density(middles, upper, drift, boundary, start) + jnp.log(middles)
    masses = jnp.exp(logs - logs.max(0))
    ends = masses.cumsum(0)
    covered = jnp.clip((share * ends[-1] - (ends - masses)) / jnp.maximum(masses, 1e-30), 0, 1)
    return jnp.exp(edges[0] + (edges[1] - edges[0]) * covered.sum(0)) * boundary**2
