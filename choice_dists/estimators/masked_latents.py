"""Tell the masked elements of a latent that are padding from those that have a flat prior."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.estimators import sites, units
from choice_dists.estimators.compilation import compile_closure


def has_partial_mask(site: sites.Message) -> bool:
    """Return whether a site has a mask other than the constant of ``.mask(False)``."""
    return any(mask is not False for mask, _ in units.masks(site))


def _find_masked_elements(site: sites.Message) -> Array:
    """Return which elements of a site's value are masked."""
    is_kept = jnp.ones(jnp.shape(site["value"]), bool)
    for mask, depth in units.masks(site):
        is_kept &= jnp.asarray(mask)[(..., *[None] * (site["fn"].event_dim - depth))]
    return ~is_kept


def find_flat_masked_sites(
    model: Callable[[], Any], names: Collection[str], free: Mapping[str, np.ndarray]
) -> list[str]:
    """Return the latents among ``names`` whose masked elements affect the joint density.

    The density's gradient is evaluated near ``free``, the unconstrained values of all sites.
    """
    if not names:
        return []
    generator = np.random.default_rng(0)
    jittered = {name: x + generator.uniform(1e-4, 1e-3, np.shape(x)) for name, x in free.items()}

    def compute_log_joint(values: Mapping[str, Array]) -> Array:
        trace = sites.run_at_values(model, values)
        return jnp.sum(
            jnp.array([sites.log_prob(x).sum() for x in trace.values() if x["type"] == "sample"])
        )

    def detect_dependence() -> dict[str, Array]:
        trace = sites.run_at(model, jittered)[0]
        gradient = jax.grad(compute_log_joint)({name: trace[name]["value"] for name in free})
        return {
            name: jnp.any(_find_masked_elements(trace[name]) & (jnp.abs(gradient[name]) > 0))
            for name in names
        }

    is_flat = compile_closure(detect_dependence, quickly=True)()
    return [name for name in sorted(names) if is_flat[name]]
