"""The range of each reported parameter, from its site's support or its model's statement."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpyro.distributions import constraints

from choice_dists.core.precision import use_standard_config
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.preparation import Setting, describe
from choice_dists.estimators.range_analysis import Range, propagate_ranges
from choice_dists.estimators.site_handler import get_step_value

_UNBOUNDED = (-np.inf, np.inf)
#: The range of every element, for the supports that have no attributes to state it.
_ELEMENT_BOUNDS = (
    (constraints.simplex, (0.0, 1.0)),
    (constraints.corr_matrix, (-1.0, 1.0)),
    (constraints.corr_cholesky, (-1.0, 1.0)),
    (constraints.l1_ball, (-1.0, 1.0)),
    (constraints.positive_ordered_vector, (0.0, np.inf)),
)
_POSITIVE_DIAGONAL = (
    constraints.positive_definite,
    constraints.positive_semidefinite,
    constraints.corr_cholesky,
    constraints.lower_cholesky,
    constraints.softplus_lower_cholesky,
    constraints.scaled_unit_lower_cholesky,
)

type Shapes = dict[str, tuple[int, ...]]
type SiteBounds = dict[str, tuple[Any, Any]]


def _get_support_bounds(site: sites.Message) -> tuple[Any, Any]:
    """Return a parameter's lower and upper bounds, which broadcast to its value's shape."""
    support = sites.support(site)
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    stated = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    lower, upper = next((x for kind, x in _ELEMENT_BOUNDS if type(support) is type(kind)), stated)
    if type(support) in map(type, _POSITIVE_DIAGONAL):
        lower = np.where(np.eye(jnp.shape(site["value"])[-1]), 0.0, lower)
    return lower, upper


def _read_supports(trace: sites.Trace) -> SiteBounds:
    return {name: _get_support_bounds(x) for name, x in trace.items() if sites.is_parameter(x)}


def _evaluate_supports(model: Callable[[], Any], layout: sites.Layout) -> SiteBounds:
    """Compute bounds that are traced. One that moves with another parameter is no fixed range."""

    def read_at(position: Array) -> SiteBounds:
        return _read_supports(sites.run(model, layout, position)[0])

    origin = np.zeros(len(layout.bounded))
    compiled = compile_closure(read_at, origin, quickly=True)
    first = compiled(origin)
    second = compiled(np.random.default_rng(0).uniform(0.1, 0.5, len(origin)))
    return jax.tree.map(
        lambda x, y, infinite: np.where(x == y, x, infinite),
        first,
        second,
        dict.fromkeys(first, _UNBOUNDED),
    )


def _derive_bounds(
    model: Callable[[], Any], shapes: Shapes, supports: SiteBounds, names: list[str]
) -> SiteBounds:
    """Return the bounds of the deterministic sites ``names``, given the parameters' supports."""

    def compute_sites(values: list[Array]) -> list[Array]:
        by_name = dict(zip(supports, values, strict=True))
        trace, _ = sites.run_with(model, lambda x: get_step_value(x, by_name.get(x["name"])))
        return [trace[name]["value"] for name in names]

    jaxpr = jax.make_jaxpr(compute_sites)(
        [jax.ShapeDtypeStruct(shapes[x], float) for x in supports]
    )
    hulls = [
        Range(np.min(np.asarray(lower)), np.max(np.asarray(upper)))
        for lower, upper in supports.values()
    ]
    return {name: x[:2] for name, x in zip(names, propagate_ranges(jaxpr, hulls), strict=True)}


def _find_site_bounds(
    model: Callable[[], Any], labels: pd.Index, *, derive: bool
) -> Mapping[str, tuple[float, float]]:
    """Return the range of each element of the parameter sites, and if ``derive`` of the others."""

    def read(trace: sites.Trace) -> tuple[Shapes, list[str], SiteBounds | None]:
        supports = _read_supports(trace)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(supports))
        derived = [
            name
            for name, site in trace.items()
            if derive and site["type"] == "deterministic" and hasattr(site["value"], "shape")
        ]
        shapes = {name: jnp.shape(trace[name]["value"]) for name in (*supports, *derived)}
        return shapes, derived, None if is_traced else supports

    layout, (shapes, derived, supports) = sites.outline(model, read)
    supports = supports or _evaluate_supports(model, layout)
    # A larger site holds fitted values, and no reported parameter.
    if derived := [x for x in derived if math.prod(shapes[x]) <= len(labels) ** 2]:
        supports |= _derive_bounds(model, shapes, supports, derived)
    bounds: dict[str, tuple[float, float]] = {}
    for name, pair in supports.items():
        if any(np.isfinite(np.asarray(x)).any() for x in pair):
            lower, upper = (np.broadcast_to(np.asarray(x, float), shapes[name]).flat for x in pair)
            elements = sites.element_labels(name, shapes[name])
            bounds |= dict(zip(elements, zip(lower, upper, strict=True), strict=True))
    return bounds


@use_standard_config()
def find_bounds(setting: Setting, labels: pd.Index) -> pd.DataFrame:
    """Return the ``lower`` and ``upper`` bounds (k, 2) of ``labels``, infinite where there is none.

    A model's optional ``bounds`` attribute maps further labels to (lower, upper).
    """
    description = describe(setting.model, setting.request.prior != "none")
    terms = description.terms
    model = setting.bound() if terms is None else partial(sites.run_labelled, terms.parameters, ())
    site_bounds = _find_site_bounds(model, labels, derive=not description.labels)
    sources = site_bounds, getattr(setting.model, "bounds", {})
    ranges = np.array([[x.get(label, _UNBOUNDED) for label in labels] for x in sources])
    return pd.DataFrame({"lower": ranges[..., 0].max(0), "upper": ranges[..., 1].min(0)}, labels)
