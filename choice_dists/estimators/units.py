"""The units of a hand-written model's likelihood, read from its plates and shapes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpyro.distributions import ImproperUniform, MaskedDistribution

from choice_dists.core.errors import DataError
from choice_dists.core.protocol import Units
from choice_dists.estimators import sites


def masks(site: sites.Message) -> Iterator[tuple[Any, int]]:
    """Yield a site's masks, each with the number of its trailing axes that lie in the event."""
    for layer in sites.layers(site["fn"]):
        if isinstance(layer, MaskedDistribution):
            yield layer._mask, site["fn"].event_dim - layer.event_dim


def refuse_missing(trace: sites.Trace) -> None:
    """Name a site with NaN or infinite observations that nothing hides."""
    for site in filter(sites.is_observed, trace.values()):
        hidden = list(masks(site)) or hasattr(site["fn"], "observed")
        if isinstance(site["value"], jax.core.Tracer):
            continue
        if np.asarray(site["value"]).dtype.kind not in "biuf":
            raise DataError(f"{site['name']!r} must observe numbers, such as codes from 0.")
        if hidden:
            continue
        if count := np.sum(~np.isfinite(site["value"])):
            raise DataError(
                f"{site['name']!r} observes {count} NaN or infinite values. Drop or mask them."
            )


def _by_unit(trace: sites.Trace, read: Callable[[sites.Message], Array]) -> list[Array] | None:
    """Arrange a value for each observation as matrices with a row for each unit.

    A site's units lie along its outermost plate, which other sites may share, or else along
    its first axis. None means that a factor hides the units in one sum.
    """
    groups: dict[tuple[str, int], list[Array]] = {}
    for site in filter(sites.is_observed, trace.values()):
        values, plates = read(site), site["cond_indep_stack"]
        if values.size == 1 and not sites.is_data(site):
            return None
        plated = plates and values.ndim <= max(-plate.dim for plate in plates)
        values = jnp.moveaxis(jnp.atleast_1d(values), plates[-1].dim if plated else 0, 0)
        key = (plates[-1].name if plated else site["name"], len(values))
        groups.setdefault(key, []).append(values.reshape(len(values), -1))
    return [jnp.hstack(group) for group in groups.values()]


def logliks(trace: sites.Trace) -> Array | None:
    """Return each unit's log-likelihood (N,), with any scale."""
    groups = _by_unit(trace, sites.log_prob)
    return None if groups is None else jnp.concatenate([group.sum(1) for group in groups])


def scales(site: sites.Message) -> Array:
    """Return each observation's scale, which is zero if it is masked."""
    shape = jax.eval_shape(lambda: sites.log_prob(site)).shape
    found = jnp.ones(shape) * (1 if site["scale"] is None else site["scale"])
    for mask, depth in masks(site):
        found *= jnp.any(jnp.asarray(mask), tuple(range(-min(depth, jnp.ndim(mask)), 0)))
    return found


def weights(trace: sites.Trace) -> Array | None:
    """Return each unit's weight (N,): the scale that its observations share, or else 1."""
    groups = _by_unit(trace, scales)
    if groups is None:
        return None
    shared = [jnp.all((x == 0) | (x == x.max(1, keepdims=True)), axis=1) for x in groups]
    return jnp.where(jnp.concatenate(shared), jnp.concatenate([x.max(1) for x in groups]), 1)


def has_fractions(scales: Iterable[np.ndarray]) -> bool:
    """Return whether any of ``scales`` is not a whole number, which marks sampling weights."""
    return any((np.asarray(scale, float) % 1).any() for scale in scales)


def describe(weights: np.ndarray | None, has_sampling_weights: bool) -> Units | None:
    """Describe units with these weights, which are frequencies or else sampling weights."""
    if weights is None or len(weights) < 2:
        return None
    index = pd.RangeIndex(len(weights), name="unit")
    return Units(index, weights, None, 1.0 if has_sampling_weights else None)


def improper(trace: sites.Trace) -> list[str]:
    """Return the parameters that have no proper prior."""

    def is_improper(site: sites.Message) -> bool:
        if site["type"] == "param":
            return True
        return any(
            isinstance(x, ImproperUniform) or getattr(x, "_mask", None) is False
            for x in sites.layers(site["fn"])
        )

    return [name for name, site in trace.items() if sites.is_parameter(site) and is_improper(site)]
