"""Refuse observations that broadcast against their own distribution, as (n, 1) does with (n,)."""

from itertools import product

import jax.numpy as jnp
import numpy as np

from choice_dists.core.errors import DataError
from choice_dists.estimators import sites


def _validate_site_shapes(site: sites.Message) -> None:
    distribution = site["fn"]
    value_shape = jnp.shape(site["value"])
    scale_shape = () if site["scale"] is None else jnp.shape(site["scale"])
    try:
        full_shape = np.broadcast_shapes(
            value_shape, distribution.shape(), scale_shape + (1,) * distribution.event_dim
        )
    except ValueError:
        return  # The distribution's `log_prob` defines what such a value means, or raises.
    padded_shape = (1,) * (len(full_shape) - len(value_shape)) + value_shape
    axes = range(-len(full_shape), 0)
    own_axes = [axis for axis in axes if padded_shape[axis] > 1]
    repeated_axes = [axis for axis in axes if padded_shape[axis] < full_shape[axis]]
    plate_axes = {plate.dim - distribution.event_dim for plate in site["cond_indep_stack"]}
    for own_axis, repeated_axis in product(own_axes, repeated_axes):
        size = full_shape[own_axis]
        if size == full_shape[repeated_axis] and not {own_axis, repeated_axis} <= plate_axes:
            scale_text = f", and its scale has shape {scale_shape}" if scale_shape else ""
            raise DataError(
                f"The site {site['name']!r} observes an array of shape {value_shape}, but its "
                f"distribution has shape {distribution.shape()} with any plates and masks"
                f"{scale_text}. They broadcast to {full_shape}, so each observation would count "
                f"{size} times. Give the outcome, predictors, masks and scale one shape, for "
                f"instance with .ravel() on an array of shape ({size}, 1). If the repetition is "
                "intended, pass np.broadcast_to of the outcome."
            )


def validate_observation_shapes(trace: sites.Trace) -> None:
    """Raise `DataError` if broadcasting repeats an axis of n observations n times.

    Two axes of equal length are accepted if plates declare both of them.
    """
    for site in filter(sites.is_observed, trace.values()):
        _validate_site_shapes(site)
