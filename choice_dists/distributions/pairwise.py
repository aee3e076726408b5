"""Pairwise composite likelihoods."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Unit

from choice_dists.core.errors import ModelError, check_option
from choice_dists.core.protocol import COMPOSITE

CRITERIA = ("FP", "AC", "AP")


def occasion_pairs(
    criterion: str, lengths: np.ndarray | Array, longest: int
) -> tuple[Any, Any, Any]:
    """List the pairs of deciders with ``lengths`` (...) occasions, at most ``longest``.

    Returns the ranks (..., P) of each pair's first and second occasion, and a mask of the
    pairs that exist. A lone occasion is paired with itself.
    """
    xp = lengths.__array_namespace__()
    slots = np.arange(max(longest, 2))
    first, second = np.triu_indices(len(slots), 1) if criterion == "FP" else (slots[:-1], slots[1:])
    lengths = lengths[..., None]
    exists = (second < lengths) | ((second == 1) & (lengths == 1))
    first, second = xp.where(exists, first, 0), xp.where(second < lengths, second, 0)
    if criterion == "AC" and longest > 2:
        first = xp.concatenate([first, 0 * lengths], axis=-1)
        second = xp.concatenate([second, xp.where(lengths > 2, lengths - 1, 0)], axis=-1)
        exists = xp.concatenate([exists, lengths > 2], axis=-1)
    return first, second, exists


def pair_weights[Lengths: (np.ndarray, Array)](
    lengths: Lengths, first: Lengths, second: Lengths, exists: Lengths
) -> Lengths:
    """Weight the pairs (..., P) so that a decider's choices count ``lengths`` (...) in all."""
    choices = (exists * (1 + (first != second))).sum(-1)
    return exists * (lengths / (choices + (choices == 0)))[..., None]


def composite_factor(name: str, logliks: Array, criterion: str) -> None:
    """Add a factor that the estimators recognise as a composite likelihood."""
    factor = Unit(logliks)
    infer = {"is_auxiliary": True, COMPOSITE: criterion}
    numpyro.sample(name, factor, obs=factor.sample(None), infer=infer)


def _own_pairs(pairs: Any, observed: Array) -> tuple[Array, Array, Array]:
    size = observed.shape[-1]
    if np.ndim(pairs) < 2 or np.shape(pairs)[-1] != 2:
        raise ModelError(f"pairs must name a criterion or have shape (..., P, 2), not {pairs!r}.")
    if not isinstance(pairs, jax.core.Tracer) and not np.isin(pairs, range(size)).all():
        raise ModelError(f"pairs must hold occasions from 0 to {size - 1}.")
    pairs = jnp.asarray(pairs).astype(int)
    pairs = jnp.broadcast_to(pairs, observed.shape[:-1] + pairs.shape[-2:])
    first, second = pairs[..., 0], pairs[..., 1]
    exists = jnp.take_along_axis(observed, first, -1) & jnp.take_along_axis(observed, second, -1)
    return first, second, exists


def pairwise_factor(
    name: str,
    log_prob: Callable[[Array, Array], Array],
    observed: ArrayLike,
    pairs: str | ArrayLike = "FP",
    weights: ArrayLike | None = None,
) -> Array:
    """Add a pairwise composite log-likelihood to a NumPyro model, one term for each decider.

    The estimators recognise the site, and give the fit sandwich errors, CLAIC and CLBIC.

    Parameters
    ----------
    name : str
        The site's name.
    log_prob : callable
        Maps two arrays of occasions, each of shape (..., P), to the pairs' joint log
        probabilities (..., P). Where the two are equal it must return that occasion's
        marginal log probability. For a probit: ``partial(panel.pair_log_prob, choices)``.
    observed : boolean array of shape (..., T)
        The occasions that each decider has.
    pairs : {"FP", "AC", "AP"} or integer array of shape (..., P, 2)
        All pairs, the adjacent ones with (first, last), the adjacent ones, or your own.
        Pairs with an occasion that was not observed are left out.
    weights : array of shape (..., P), optional
        By default equal, and such that a decider's choices count their number in all.

    Returns
    -------
    array of shape (...)
        Each decider's composite log-likelihood.
    """
    observed = jnp.asarray(observed).astype(bool)
    if observed.ndim == 0:
        raise ModelError("observed must have shape (..., T), such as np.ones((deciders, T), bool).")
    lengths = observed.sum(-1)
    order = jnp.argsort(~observed, axis=-1, stable=True)
    if isinstance(pairs, str):
        check_option("pairs", pairs, CRITERIA)
        first, second, exists = occasion_pairs(pairs, lengths, observed.shape[-1])
        first, second = (jnp.take_along_axis(order, rank, -1) for rank in (first, second))
    else:
        first, second, exists = _own_pairs(pairs, observed)
        # Padding may hold NaN, so log_prob never sees it.
        first, second = (jnp.where(exists, x, order[..., :1]) for x in (first, second))
    if weights is None:
        weights = pair_weights(lengths, first, second, exists)
    total = (jnp.asarray(weights) * jnp.where(exists, log_prob(first, second), 0)).sum(-1)
    composite_factor(name, total, pairs if isinstance(pairs, str) else "given pairs")
    return total
