"""The NumPyro program whose sites a model's draws belong to."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.precision import use_standard_config
from choice_dists.core.snapshot import snapshot_model
from choice_dists.estimators import sites, units
from choice_dists.estimators.compilation import map_compiled
from choice_dists.estimators.covariance import is_pseudo
from choice_dists.estimators.objective import Request
from choice_dists.estimators.outline import Outline
from choice_dists.estimators.preparation import Setting, describe, refuse_arguments

#: Larger deterministic sites would fill the memory. ``Predictive`` gives them on request.
_LARGEST_KEPT = 10_000


def _plate_dims(site: sites.Message) -> list[str]:
    """Name a site's leading axes after its plates, where those fill its batch."""
    if site.get("_control_flow_done"):
        return []
    plates = sorted(site["cond_indep_stack"], key=lambda plate: plate.dim)
    sizes = tuple(plate.size for plate in plates)
    return [x.name for x in plates] if np.shape(site["value"])[: len(sizes)] == sizes else []


class Program:
    """A model with its arguments; of one in blocks, the parameters alone.

    Every site is drawn, unless the ``request`` of a fit integrates some out.

    Attributes
    ----------
    setting : Setting
        The user's model and its arguments, with a request that prepares the same sites.
    model : callable
        It takes no arguments.
    description : Description
    layout : Layout
    outline : Outline
        Unless the model is in blocks.
    composite : bool
        Whether the likelihood needs the curvature adjustment.
    given : Request or None
    dims : dict from site to the names of its leading axes
    """

    @use_standard_config()
    def __init__(
        self,
        model: Callable,
        args: tuple,
        kwargs: Mapping[str, Any],
        request: Request | None = None,
    ) -> None:
        if request is None:  # A fit's model is a snapshot already.
            model, args, kwargs = snapshot_model(model, args, kwargs)
        self.setting, self.given = Setting(model, args, kwargs, request or Request("flat")), request
        self.description = described = describe(model, self.setting.request.prior != "none")
        if described.labels:
            refuse_arguments(args, kwargs)
        if (terms := described.terms) is not None:
            self.model: Callable = partial(sites.run_labelled, terms.parameters, described.labels)
            self.composite = is_pseudo(terms.units, described.composite)
        else:
            self.model = self.setting.bound()
            self.outline = (
                Outline.of(self.model, replace(described, groups=()), ())
                if request is None
                else Outline.of(self.model, described, request.integrate)
            )
            self.description = replace(described, fixed={**described.fixed, **self.outline.fixed})
            self.composite = is_pseudo(
                units.describe(self.outline.weights, self.outline.has_sampling_weights),
                described.composite or bool(self.outline.composite),
            )
        layout, self.dims = sites.outline(
            self.model,
            lambda trace: {k: _plate_dims(x) for k, x in trace.items() if x["type"] != "plate"},
        )
        self.layout = self.outline.layout if terms is None else layout

    def __reduce__(self) -> tuple:
        """Pickle the user's model, and not the closures made from it."""
        return Program, (*self.setting[:3], self.given)

    def values(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Return the parameters and the deterministic sites (S, ...) at positions (S, P)."""
        drawn = {site.name for site in self.layout.sites}
        marginal = self.description.terms is None and self.outline.integrated

        def is_kept(site: sites.Message) -> bool:
            if site["type"] != "deterministic":
                return site["name"] in drawn
            small = math.prod(jnp.shape(site["value"])) <= _LARGEST_KEPT
            return site["name"] in self.outline.reported if marginal else small

        def read(position: Array) -> dict[str, Array]:
            trace = sites.run(self.model, self.layout, position)[0]
            return OrderedDict((name, x["value"]) for name, x in trace.items() if is_kept(x))

        return dict(map_compiled(read, positions, quickly=self.description.terms is not None))

    def positions(self, values: Mapping[str, Any]) -> np.ndarray:
        """Undo `values`."""
        return positions_of(self.model, self.layout, values)


def positions_of(
    model: Callable[[], Any], layout: sites.Layout, values: Mapping[str, Any]
) -> np.ndarray:
    """Return the positions (S, P) of site values (S, ...)."""
    own = {x.name: np.asarray(values[x.name], float) for x in layout.sites}
    return map_compiled(partial(sites.unconstrain, model, layout), own)
