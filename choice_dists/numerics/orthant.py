"""Normal orthant probabilities: dropped dimensions and the choice of method.

The batch is the last axis. Without ``draws`` the method is Solow-Joe, and with them GHK.
"""

import jax.numpy as jnp
from jax import Array

from choice_dists.numerics import bivariate, ghk, normal, solow_joe
from choice_dists.numerics.arrays import cholesky, diagonal, identity, product, rsqrt, stored
from choice_dists.numerics.sobol import Draws

#: Up to this dimension every method is exact.
EXACT_DIMENSION = 2
#: With fewer groups than this, drawing the effects that they share would only add dimensions.
FEWEST_MIXED = 3


def _drop_unbounded(upper: Array, covariance: Array) -> tuple[Array, Array, Array]:
    """Make each variable with an infinite limit an independent and certain event."""
    active = upper != jnp.inf
    both = active[..., None, :, :] & active[..., :, None, :]
    covariance = jnp.where(both, covariance, identity(upper.shape[-2]))
    return jnp.where(active, upper, normal.CERTAIN), covariance, active


def log_cdf(upper: Array, covariance: Array, draws: Draws | None) -> Array:
    """Return log P(X < upper) for limits (d, B), finite or +inf, and covariances (d, d, B)."""
    upper, covariance, active = _drop_unbounded(upper, covariance)
    size = len(upper)
    if size > EXACT_DIMENSION and draws is not None:
        return ghk.log_cdf(upper, covariance, draws)
    scale = rsqrt(diagonal(covariance))
    limits, correlation = upper * scale, covariance * scale * scale[:, None]
    if size == 1:
        return normal.log_cdf(stored(limits[0]))
    correlation = bivariate.clip_correlation(correlation)
    if size == 2:
        return bivariate.log_cdf(limits[0], limits[1], (correlation[0, 1] + correlation[1, 0]) / 2)
    return solow_joe.log_cdf(limits, correlation, active)


def log_mixed_cdf(
    upper: Array, covariance: Array, design: Array, shared: Array, draws: Draws | None
) -> Array:
    """Return log P(design[t] u + e[t] < upper[t] for all t), for independent u and e[t].

    Parameters
    ----------
    upper : array of shape (T, m, B)
        Finite or +inf.
    covariance : array of shape (T, m, m, B)
        Of each e[t].
    design : array of shape (T, m, K, B)
    shared : array of shape (K, K, B)
        The covariance of u.
    draws : Draws or None
    """
    groups, size, effects, batch = design.shape
    design = jnp.where((upper != jnp.inf)[:, :, None], design, 0)
    if draws is not None and groups >= FEWEST_MIXED:
        upper, covariance, _ = _drop_unbounded(upper, covariance)
        return ghk.log_mixed_cdf(upper, covariance, product(design, cholesky(shared)), draws)
    stacked = groups * size
    within = jnp.where(identity(groups)[:, None, :, :, None], covariance[:, :, None], 0)
    design = design.reshape(stacked, effects, batch)
    between = product(product(design, shared), design.swapaxes(0, 1))
    total = within.reshape(stacked, stacked, batch) + between
    return log_cdf(upper.reshape(stacked, batch), total, draws)
