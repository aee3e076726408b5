"""Decide whether a value from ``condition``, ``substitute`` or ``do`` is a parameter or data."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from choice_dists.estimators.dependence import analyze_dependence
from choice_dists.estimators.site_handler import SUPPLIER, Message, ValueFunction, get_step_value

Trace = Mapping[str, Message]
#: Runs the model under a `SiteHandler`, and returns its trace.
TraceFunction = Callable[[ValueFunction], Trace]


def _find_parents(
    trace_model: TraceFunction, trace: Trace, inputs: Collection[str], outputs: Collection[str]
) -> dict[str, frozenset[str]]:
    """Return the sites among ``inputs`` on which the density of each of ``outputs`` depends."""

    def compute_log_probs(values: dict[str, Any]) -> dict[str, Any]:
        def get_value(site: Message) -> Any:
            return get_step_value(site, values[site["name"]]) if site["name"] in values else None

        sites = trace_model(get_value)
        return {x: sites[x]["fn"].log_prob(jnp.asarray(sites[x]["value"])) for x in outputs}

    dtype = jnp.result_type(float)
    shapes = {x: jax.ShapeDtypeStruct(jnp.shape(trace[x]["value"]), dtype) for x in inputs}
    return analyze_dependence(compute_log_probs, shapes).parents


def _get_indexing(site: Message) -> tuple[list[str], tuple[int, ...]]:
    return [plate.name for plate in site["cond_indep_stack"]], jnp.shape(site["value"])


def find_fixed_sites(trace_model: TraceFunction, trace: Trace) -> set[str]:
    """Return the sites of ``trace`` with a supplied value that are parameters, and not data.

    A sample site from ``condition`` or ``substitute`` is data in three cases:

    - Its density depends on a free parameter, about which it is therefore informative.
    - It is an outcome: no other density depends on it, and it is not an isolated scalar.
    - It is a conditioned covariate: it has the plates and the shape of an array of data.
    """
    supplied = {name for name, site in trace.items() if SUPPLIER in site}
    samples = {name for name, site in trace.items() if site["type"] == "sample"}
    params = {name for name, site in trace.items() if site["type"] == "param"}
    ambiguous = {x for x in supplied & samples if trace[x][SUPPLIER] != "do"}
    fixed = supplied - ambiguous
    if not ambiguous:
        return fixed
    free = (params | {x for x in samples if not trace[x]["is_observed"]}) - supplied
    free_parents = _find_parents(trace_model, trace, free, ambiguous)
    constants = {name for name in ambiguous if not free_parents[name]}
    if not constants:
        return fixed
    # A discrete value may index a NumPy array, which a traced value cannot.
    continuous = {name for name in constants if not trace[name]["fn"].support.is_discrete}
    parents = _find_parents(
        trace_model, trace, free | continuous | (fixed & params), samples - fixed
    )
    with_children = frozenset().union(*parents.values())
    outcomes = {
        name
        for name in constants - with_children
        if parents[name] or jnp.size(trace[name]["value"]) > 1
    }
    data = (samples - free - fixed - constants) | outcomes
    data_indexing = [_get_indexing(trace[x]) for x in data if jnp.size(trace[x]["value"]) > 1]
    covariates = {
        name
        for name in constants
        if trace[name][SUPPLIER] == "condition" and _get_indexing(trace[name]) in data_indexing
    }
    return fixed | (constants - outcomes - covariates)
