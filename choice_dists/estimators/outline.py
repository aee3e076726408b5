"""What each site of a traced model is for."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.errors import ModelError
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.core.protocol import COMPOSITE, Description
from choice_dists.estimators import sites, units
from choice_dists.estimators.broadcasting import validate_observation_shapes
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.effects import hierarchy
from choice_dists.estimators.effects.hierarchy import Latent
from choice_dists.estimators.masked_latents import has_partial_mask

#: Larger deterministic sites hold fitted values, not parameters.
_LARGEST_REPORTED = 100


@dataclass(frozen=True)
class Outline:
    """What a model's sites are for.

    Attributes
    ----------
    layout : Layout
        Of the estimated sites.
    integrated : sequence of Latent
    derived : sequence of Latent
        The deterministic sites that belong to the integrated sites' units.
    reported : dict from site to shape
        The estimated sites, and the deterministic sites that follow from them alone.
    with_priors : list of str
        The estimated sites that have priors.
    composite : str
        The criteria of any composite factors.
    origin : array of shape (P,)
    weights : array of shape (N,), optional
        Of the observed sites' units.
    scales : dict from site to array
        The ``handlers.scale`` of each sample site that has one other than 1.
    has_sampling_weights : bool
        Whether a hand-written model's observations have scales that are not whole numbers.
    fixed : dict from label to float
        The parameters that the model's own handlers hold fixed.
    masked : set of str
        The latents that have a mask other than the constant of ``.mask(False)``.
    """

    layout: sites.Layout
    integrated: Sequence[Latent]
    derived: Sequence[Latent]
    reported: dict[str, tuple[int, ...]]
    with_priors: list[str]
    composite: str
    origin: np.ndarray
    weights: np.ndarray | None
    scales: dict[str, np.ndarray]
    has_sampling_weights: bool
    fixed: dict[str, float]
    masked: frozenset[str]

    @classmethod
    def of(cls, model: Callable[[], Any], description: Description, integrate: Any) -> Outline:
        """Read a model, given the user's ``integrate=``."""
        if description.groups and (integrate is None or description.labels):
            integrate = [group.site for group in description.groups if group.site]
        everything, facts = sites.outline(model, _read)
        latents, candidates, shapes, composite, masked = facts
        dependence = hierarchy.analyze_model(model, everything)
        depends = dependence.parents
        if integrate is None and are_plausibility_checks_enabled():
            hyperparameters = hierarchy.find_hyperparameters(model, everything, latents, dependence)
            hierarchy.refuse_random_effects(latents, hyperparameters)
        integrated = hierarchy.select(latents, dependence, integrate)
        hidden, plates = (
            {x.name for x in integrated},
            {name for x in integrated for name in x.plates},
        )
        layout = everything.without(hidden)
        reported = {
            name: shape
            for name, shape in shapes.items()
            if name not in hidden
            and not depends.get(name, frozenset()) & hidden
            and (not description.labels or name in description.labels)
        }
        derived = [
            x
            for x in candidates
            if depends[x.name] & hidden and x.plates and set(x.plates) <= plates
        ]

        def constants() -> tuple[Array, Array | None, dict, dict]:
            free = sites.central_values(model, {}, [site.name for site in layout.sites])
            position = jnp.concatenate([free[site.name].ravel() for site in layout.sites])
            trace = sites.survey(model)[0]
            scales = {
                name: jnp.asarray(x["scale"], float)
                for name, x in trace.items()
                if x["type"] == "sample" and x["scale"] is not None
            }
            fixed = {
                name: jnp.asarray(x["value"], float)
                for name, x in trace.items()
                if x["type"] == sites.FIXED and not isinstance(x["value"], Mapping)
            }
            return position, units.weights(trace), scales, fixed

        with sites.faults_named():
            origin, weights, scales, fixed = compile_closure(constants, quickly=True)()
        latent_names = {x.name for x in latents}
        observed_scales = (x for name, x in scales.items() if name not in latent_names)
        return cls(
            layout=layout,
            integrated=integrated,
            derived=derived,
            reported=reported,
            with_priors=[x.name for x in latents if x.name not in hidden],
            composite=composite,
            origin=origin,
            weights=weights,
            scales={name: x for name, x in scales.items() if (x != 1).any()},
            has_sampling_weights=not description.labels and units.has_fractions(observed_scales),
            fixed={
                label: float(x)
                for name, value in fixed.items()
                for label, x in zip(
                    sites.element_labels(name, value.shape), value.flat, strict=True
                )
            },
            masked=masked,
        )

    def facts(self, prior: sites.Prior) -> dict[str, str]:
        """Say what becomes of each site."""
        lines = {
            "Estimated": [site.name for site in self.layout.sites],
            "Integrated out": [latent.name for latent in self.integrated],
            "Held fixed": list(dict.fromkeys(x.partition("[")[0] for x in self.fixed)),
            "Priors dropped": self.with_priors * (prior == "none"),
            "Criterion": [self.composite] if self.composite else [],
        }
        return {name: ", ".join(found) for name, found in lines.items() if found}


def _read(
    trace: sites.Trace,
) -> tuple[list[Latent], list[Latent], dict[str, tuple[int, ...]], str, frozenset[str]]:
    """Return the latents, deterministic sites, reported shapes, criteria and masked latents."""
    if not any(map(sites.is_observed, trace.values())):
        raise ModelError("The model observes nothing. Pass its data as arguments after it.")
    units.refuse_missing(trace)
    if are_plausibility_checks_enabled():
        validate_observation_shapes(trace)
    data_sizes = {
        x
        for site in filter(sites.is_observed, trace.values())
        for x in jnp.shape(site["value"])[:1]
    }
    derived = [
        x
        for x in trace.values()
        if x["type"] == "deterministic" and jnp.result_type(x["value"]).kind == "f"
    ]
    names = {site["name"] for site in derived}

    def is_reported(site: sites.Message) -> bool:
        if site["name"] not in names:
            return sites.is_parameter(site)
        shape = jnp.shape(site["value"])
        return not shape or (shape[0] not in data_sizes and math.prod(shape) <= _LARGEST_REPORTED)

    return (
        hierarchy.read_latents(trace),
        [Latent.of(site) for site in derived],
        {name: jnp.shape(site["value"]) for name, site in trace.items() if is_reported(site)},
        ", ".join(sorted({x.get("infer", {}).get(COMPOSITE, "") for x in trace.values()} - {""})),
        frozenset(k for k, x in trace.items() if sites.is_latent(x) and has_partial_mask(x)),
    )
