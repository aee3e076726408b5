"""The GHK simulator, plain and with shared normal effects. The batch is the last axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from choice_dists.numerics import normal, quadrature, sobol
from choice_dists.numerics.arrays import (
    Triple,
    at,
    cholesky,
    combination,
    diagonal,
    identity,
    put,
    rsqrt,
    stored,
)


def _substitute(matrix: Array, blank: Array, solve: Callable, *, reverse: bool = False) -> Array:
    """Fill ``blank`` (n, ...) in order, with ``solve`` of k and of row k times what is there."""

    def step(found: Array, k: Array) -> tuple[Array, None]:
        return put(found, k, solve(k, combination(at(matrix, k), found))), None

    return lax.scan(step, blank, jnp.arange(len(blank)), reverse=reverse)[0]


def _paths(upper: Array, weights: Array, uniforms: Array) -> tuple[Array, Array]:
    """Return each variable's limit (d, ...) given the earlier ones, and those ones' draws."""

    def draw(k: Array, known: Array) -> Array:
        return normal.truncated_quantile(at(upper, k) - known, at(uniforms, k))

    draws = _substitute(weights, jnp.zeros_like(uniforms), draw)
    return stored(upper - combination(weights.swapaxes(0, 1), draws)), draws


@jax.custom_jvp
def _log_weights(upper: Array, weights: Array, uniforms: Array) -> Array:
    """Draw z in order, such that z + weights z < upper; return the log probabilities' sum.

    Shapes are (d, ...), (d, d - 1, ...) and (d - 1, ...), with trailing axes that broadcast.
    """
    return stored(normal.log_cdf(_paths(upper, weights, uniforms)[0])).sum(0)


@_log_weights.defjvp
def _log_weights_jvp(point: Triple, tangents: Triple) -> tuple[Array, Array]:
    """Sweep back by hand, which stores a fraction of what automatic differentiation would."""
    (_, weights, uniforms), (limits, draws) = point, _paths(*point)
    logs, ratios = stored(normal.log_cdf(limits)), stored(normal.inverse_mills(limits))

    def slope(k: Array, later: Array) -> Array:
        move = normal.quantile_slope(at(limits, k), at(uniforms, k), at(draws, k))
        return at(ratios, k) - move * (later + at(weights[-1], k) * ratios[-1])

    slopes = _substitute(weights[:-1].swapaxes(0, 1), jnp.zeros_like(draws), slope, reverse=True)
    slopes = stored(jnp.concatenate([slopes, ratios[-1:]]))
    return logs.sum(0), (slopes * (tangents[0] - (tangents[1] * draws).sum(1))).sum(0)


def _standardised(covariance: Array) -> tuple[Array, Array]:
    """Return the SDs (d, B) given earlier variables, and a root (d, d, B) in those units."""
    scales = diagonal(root := cholesky(covariance))
    return scales, root / scales[:, None]


def _earlier(root: Array) -> Array:
    """Return the weights (d, d - 1, ..., 1) of earlier variables in a root (d, d, ...)."""
    below = np.tri(len(root), len(root) - 1, -1, dtype=bool)
    return jnp.where(np.expand_dims(below, tuple(range(2, root.ndim))), root[:, :-1], 0)[..., None]


def log_cdf(upper: Array, covariance: Array, draws: sobol.Draws) -> Array:
    """Simulate log P(X < upper) for finite limits (d, B) and covariances (d, d, B)."""
    scales, root = _standardised(covariance)
    arguments = (upper / scales)[..., None], _earlier(root)
    return sobol.log_mean(_log_weights, arguments, len(upper) - 1, draws)


def _effect_moments(upper: Array, loadings: Array, root: Array) -> tuple[Array, Array]:
    """Approximate the mean (K, B) and covariance (K, K, B) of the effects, given the event.

    Conditions on one limit at a time and matches moments, as Mendell and Elston do. The state is
    the effects and the current group's errors. Shapes are (m, T, B), (m, K, T, B) and (m, m, T, B).
    """
    size, effects, groups, batch = loadings.shape
    unit, shared = identity(effects + size), np.arange(effects + size)[:, None] < effects

    def condition(state: tuple[Array, Array], event: Triple) -> tuple[tuple[Array, Array], None]:
        limit, weights, kept = event
        mean, spread = jnp.where(kept, state[0], 0), jnp.where(kept & kept[:, None], state[1], unit)
        cross = (spread * weights).sum(1)
        scale = rsqrt((cross * weights).sum(0))
        limit = (limit - (mean * weights).sum(0)) * scale
        ratio = normal.inverse_mills(limit)
        shrinkage = normal.shrinkage(limit, ratio) * scale * scale
        return (mean - cross * (ratio * scale), spread - cross[:, None] * cross * shrinkage), None

    weights = jnp.moveaxis(jnp.concatenate([loadings, root], axis=1), 2, 0)
    kept = shared | (np.arange(groups * size) % size > 0)[:, None, None]
    events = upper.swapaxes(0, 1).reshape(-1, batch), weights.reshape(len(kept), -1, batch), kept
    zeros = jnp.zeros((effects + size, batch), upper.dtype)
    # Storing each step's every intermediate would take longer to compile than redoing it.
    mean, spread = lax.scan(
        jax.checkpoint(condition, prevent_cse=False), (zeros, unit + zeros), events
    )[0]
    return mean[:effects], spread[:effects, :effects]


@jax.custom_jvp
def _log_mean_of_two(logs: Array) -> Array:
    gap = logs[0] - logs[1]
    return jnp.where(gap < 0, logs[1], logs[0]) + jnp.log(0.5 + 0.5 * jnp.exp(-jnp.abs(gap)))


_log_mean_of_two.defjvps(lambda tangent, _, x: (tangent * stored(lax.logistic(x - x[::-1]))).sum(0))


def _log_mixed_weights(
    upper: Array, loadings: Array, weights: Array, mean: Array, root: Array, uniforms: Array
) -> Array:
    """Draw the effects about their ``mean``, and then each group's errors; return log weights."""
    size, effects, groups = loadings.shape[:3]
    logistic, log_weight = quadrature.logistic_nodes(uniforms[:effects])
    drawn = stored(mean + combination(root.swapaxes(0, 1), logistic))
    room = stored(upper - combination(loadings.swapaxes(0, 1), drawn))
    if size == 1:
        logs = normal.log_cdf(room[0])
    else:
        inner = uniforms[effects:].reshape(groups, size - 1, 1, *uniforms.shape[1:])
        # Averaging each group over a mirrored pair of paths cuts the variance about five-fold.
        inner, mirror = jnp.moveaxis(inner, 0, 2), np.array([False, True])[:, None, None, None]
        paths = _log_weights(
            room[:, None], weights[:, :, None], jnp.where(mirror, 1 - inner, inner)
        )
        logs = _log_mean_of_two(stored(paths))
    return normal.log_density(drawn).sum(0) + log_weight + stored(logs).sum(0)


def log_mixed_cdf(upper: Array, covariance: Array, loadings: Array, draws: sobol.Draws) -> Array:
    """Simulate log P(loadings[t] u + e[t] < upper[t] for all t), with u standard normal.

    The groups e[t] are independent, so the effects u are drawn first, from near their
    conditional distribution, and each group is then a small GHK. Time is linear in T, and
    the variance is far below that of one GHK over all T m limits.

    Parameters
    ----------
    upper : array of shape (T, m, B)
    covariance : array of shape (T, m, m, B)
    loadings : array of shape (T, m, K, B)
    draws : Draws
    """
    groups, size, effects, batch = loadings.shape
    scales, within = _standardised(jnp.moveaxis(covariance, 0, 2).reshape(size, size, -1))
    scales, within = (x.reshape(*x.shape[:-1], groups, batch) for x in (scales, within))
    upper, loadings = upper.swapaxes(0, 1) / scales, jnp.moveaxis(loadings, 0, 2) / scales[:, None]
    mean, spread = _effect_moments(upper, loadings, within)
    root = cholesky(spread)
    upper, loadings, mean = (x[..., None] for x in (upper, loadings, mean))
    arguments = upper, loadings, _earlier(within), mean, root[..., None]
    total = sobol.log_mean(_log_mixed_weights, arguments, effects + groups * (size - 1), draws)
    return total + jnp.log(diagonal(root)).sum(0)
