"""The probability that one of several independent normal errors wins. The batch is the last axis.

Given the winner's error the others are independent, so one integral does for any number of them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from choice_dists.numerics import normal
from choice_dists.numerics.arrays import rsqrt, stored

_GRID, _SPACING = np.linspace(-5.9, 7.5, 32, retstep=True)
#: A trapezoid rule about the mode. It spreads out to the right, where only φ makes the tail fall.
_NODES = 16 * np.expm1(0.075 * _GRID)
_LOG_WEIGHTS = np.log(1.2 * _SPACING) + 0.075 * _GRID
#: The integrand's log has a convex slope, so Newton's steps from zero never overshoot.
_STEPS = 8


def _mode(upper: Array) -> tuple[Array, Array]:
    """Return the integrand's mode (B,) and its spread there."""

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        limits = upper + (z := state[0])
        ratios = stored(normal.inverse_mills(limits))
        curvature = 1 + normal.shrinkage(limits, ratios).sum(0)
        return z + (ratios.sum(0) - z) / curvature, rsqrt(curvature)

    return lax.fori_loop(0, _STEPS, step, (jnp.zeros_like(upper[0]),) * 2)


def log_cdf(upper: Array) -> Array:
    """Return log P(e[j] - z < upper[j] for all j), where z and e are standard normal.

    The limits (d, B) are finite or +inf.
    """
    upper = stored(jnp.where(upper == jnp.inf, 1 / jnp.finfo(upper.dtype).eps, upper))
    mode, spread = _mode(lax.stop_gradient(upper))
    nodes, log_weights = (x[:, None].astype(upper.dtype) for x in (_NODES, _LOG_WEIGHTS))
    z = stored(mode + spread * nodes)
    logs = stored(normal.log_cdf(upper[:, None] + z)).sum(0) + normal.log_density(z)
    return logsumexp(logs + log_weights, 0) + jnp.log(spread)
