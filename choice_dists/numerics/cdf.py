"""The public normal CDFs."""

import math
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from choice_dists.core.errors import ModelError, check_option
from choice_dists.numerics import orthant, sobol
from choice_dists.numerics.arrays import as_floats, batch_last

Approximation = Literal["ghk", "sj"]


def check_points(points: int) -> None:
    """Refuse an impossible number of points."""
    if points != int(points) or not 1 <= points <= sobol.MAX_POINTS:
        raise ModelError(f"points must be an integer from 1 to {sobol.MAX_POINTS}, not {points}.")


def log_mvn_cdf(
    upper: ArrayLike,
    covariance: ArrayLike,
    *,
    approximation: Approximation = "ghk",
    points: int = 2048,
    seed: int = 0,
) -> Array:
    """Return log P(X < upper) for a multivariate normal X with mean zero.

    Parameters
    ----------
    upper : array of shape (..., d)
        A limit of +inf drops its dimension.
    covariance : array of shape (..., d, d)
    approximation : {"ghk", "sj"}
        GHK simulation on Sobol points, or the faster and biased Solow-Joe formula.
        Both are exact for d ≤ 2.
    points : int
        GHK's number of points, rounded up to a power of two.
    seed : int
        Chooses GHK's scramble.

    Returns
    -------
    array of shape (...)
    """
    check_option("approximation", approximation, ("ghk", "sj"))
    check_points(points)
    upper, covariance = as_floats(upper, covariance)
    if upper.ndim == 0 or covariance.shape[-2:] != upper.shape[-1:] * 2:
        raise ModelError(
            "upper must have shape (..., d) and covariance (..., d, d), "
            f"not {upper.shape} and {covariance.shape}."
        )
    return _log_mvn_cdf(upper, covariance, approximation, int(points), seed)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _log_mvn_cdf(upper: Array, covariance: Array, method: str, points: int, seed: int) -> Array:
    batch = jnp.broadcast_shapes(upper.shape[:-1], covariance.shape[:-2])
    upper, covariance = batch_last(upper, batch, 1), batch_last(covariance, batch, 2)
    keys = sobol.scramble_keys(seed, jnp.zeros(math.prod(batch), int))
    draws = sobol.Draws(keys, points) if method == "ghk" else None
    impossible = upper == -jnp.inf
    value = orthant.log_cdf(jnp.where(impossible, 0, upper), covariance, draws)
    return jnp.where(impossible.any(0), -jnp.inf, value).reshape(batch)


def mvn_cdf(
    upper: ArrayLike,
    covariance: ArrayLike,
    *,
    approximation: Approximation = "ghk",
    points: int = 2048,
    seed: int = 0,
) -> Array:
    """Return P(X < upper) for a multivariate normal X with mean zero.

    Parameters
    ----------
    upper : array of shape (..., d)
    covariance : array of shape (..., d, d)
    approximation, points, seed
        As in `log_mvn_cdf`.

    Returns
    -------
    array of shape (...)
    """
    return jnp.exp(
        log_mvn_cdf(upper, covariance, approximation=approximation, points=points, seed=seed)
    )


def log_bvn_cdf(h: ArrayLike, k: ArrayLike, r: ArrayLike) -> Array:
    """Return log P(X < h, Y < k) for standard normals with correlation r.

    Parameters
    ----------
    h, k, r : arrays that broadcast to shape (...)
        The limits may be infinite.

    Returns
    -------
    array of shape (...)
        In float64, within a relative 1e-6 however small the probability.
    """
    h, k, r = jnp.broadcast_arrays(*as_floats(h, k, r))
    correlation = jnp.where(jnp.eye(2, dtype=bool), 1, r[..., None, None])
    return log_mvn_cdf(jnp.stack([h, k], axis=-1), correlation)


def bvn_cdf(h: ArrayLike, k: ArrayLike, r: ArrayLike) -> Array:
    """Return P(X < h, Y < k) for standard normals with correlation r.

    Parameters
    ----------
    h, k, r : arrays that broadcast to shape (...)
        The limits may be infinite.

    Returns
    -------
    array of shape (...)
        In float64, within 1e-13 for correlations up to 0.9999 in size.
    """
    return jnp.exp(log_bvn_cdf(h, k, r))
