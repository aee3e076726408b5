"""The weights that ``handlers.scale`` gives to the units of a marginal likelihood.

A unit whose effects u have the scale w, and whose observations have the scales v, contributes
w log ∫ p(u) ∏ p(y | u)^(v / w) du. So one scale around a whole unit counts that unit w times.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.errors import ModelError, listing
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.dependence import analyze_dependence
from choice_dists.estimators.effects import hierarchy
from choice_dists.estimators.effects.hierarchy import Free, Plan


def validate_constant_scales(model_of: Callable, data: Any, plan: Plan, free: Free) -> None:
    """Refuse effects whose scale depends on the parameters ``free``, or on simulated ``data``."""

    def read_scales(inputs: dict[str, Any]) -> dict[str, Any]:
        trace = sites.run_at(model_of(inputs["simulated data"]), inputs["parameters"])[0]
        return {name: trace[name]["scale"] for name in plan.shapes}

    inputs = {"parameters": dict(free), "simulated data": data}
    for name, parents in analyze_dependence(read_scales, inputs).parents.items():
        if parents:
            raise ModelError(
                f"The handlers.scale of the effects {name!r} depends on the "
                f"{' and '.join(sorted(parents))}. The weights of integrated units must be "
                "constants."
            )


def compute_unit_weights(model: Callable[[], Any], plan: Plan, free: Free) -> np.ndarray | None:
    """Return the scale of each unit's effects, or None if all of those are 1.

    ``free`` holds unconstrained values of all sites, at which no unmasked term is zero.
    """

    def read_scales() -> dict[str, tuple[Array, Array, bool]]:
        term_sites = hierarchy.get_term_sites(sites.run_at(model, free)[0], plan.shapes)
        scales = {}
        for name, site in term_sites.items():
            terms = sites.log_prob(site)
            scale = jnp.broadcast_to(1.0 if site["scale"] is None else site["scale"], terms.shape)
            scales[name] = (scale.ravel(), terms.ravel() != 0, site["scale"] is not None)
        return scales

    by_site = dict(sorted(compile_closure(read_scales, quickly=True)().items()))
    ends = np.cumsum([len(scales) for scales, _, _ in by_site.values()])
    owners = np.zeros_like(plan.owners) if plan.is_single_sum else plan.owners
    site_owners = dict(zip(by_site, np.split(owners, ends[:-1]), strict=True))
    weights = np.ones(1 if plan.is_single_sum else plan.rows)
    for name in plan.shapes:
        scales, is_active, _ = by_site[name]
        weights[site_owners[name][is_active]] = scales[is_active]
    for name, (scales, is_active, is_scaled) in by_site.items():
        is_mismatched = is_active & ~np.isclose(scales, weights[site_owners[name]], 1e-12, 0)
        if name in plan.shapes and is_mismatched.any():
            raise ModelError(
                f"handlers.scale gives different scales to effects in {listing(plan.shapes)} that "
                "are integrated out together. Give all effects of a unit one scale, or scale only "
                "the observations. Crossed or dependent effects form a single unit."
            )
        if not is_scaled and is_mismatched.any():
            raise ModelError(
                f"handlers.scale encloses the effects {listing(plan.shapes)} but not the site "
                f"{name!r}, which depends on them. To weight whole units, also put {name!r} in "
                "handlers.scale, with each observation's scale equal to that of its unit."
            )
    return None if (weights == 1).all() else weights
