"""Log-likelihoods, at draws, of the things that can be left out one at a time."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from tqdm import tqdm

from choice_dists.core.errors import ModelError, check_option
from choice_dists.core.precision import use_standard_config
from choice_dists.core.protocol import ADJUSTED, COMPOSITE, copies
from choice_dists.estimators import sites
from choice_dists.estimators.bayes.marginal import marginal_points
from choice_dists.estimators.bayes.ordering import argsort_copies
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.compilation import map_compiled
from choice_dists.estimators.covariance import cluster_copies

OBSERVATION, _JOINT = "observation", "all sites"
_NO_LIKELIHOOD = (
    "The terms of a composite or sampling-weighted likelihood are not the probabilities of "
    "observations, so they give no pointwise log-likelihood or LOO. Use the full likelihood, or "
    "compare fit_mle's claic."
)


@dataclass(frozen=True)
class Pointwise:
    """The draws (chains, m) that were used, and each variable's log-likelihoods (chains × m, ...).

    A formula model's, and those by unit, lie along ``index``, in the order of its labels.
    """

    picked: np.ndarray
    values: dict[str, np.ndarray]
    index: pd.Index | None = None

    def joined(self) -> Pointwise:
        """Make one variable of several."""
        if len(self.values) == 1:
            return self
        flat = [x.reshape(len(x), -1) for x in self.values.values()]
        return Pointwise(self.picked, {_JOINT: np.hstack(flat)})


def _name_observations(index: pd.Index) -> pd.Index:
    return (pd.RangeIndex(len(index)) if index.nlevels > 1 else index).rename(OBSERVATION)


def _progress(draws: Any, count: int) -> Any:
    return tqdm(draws, "Log-likelihoods", count, unit=" draws", delay=10)


def _repeats(weights: np.ndarray) -> np.ndarray:
    """Return each unit as often as it occurs."""
    rows, left = copies(weights, whole=True)
    if (left != 1).any():
        raise ModelError("Leaving one out needs weights that are whole frequencies.")
    return rows


def _by_unit(sample: Sample, draws: int | None, name: str, integrate: Any, by: Any) -> Pointwise:
    """Integrate the effects out, and sum units within each level of any column ``by``."""
    with marginal_points(sample, integrate) as (problem, point):
        if (units := problem.units) is None:
            remedy = f"by={OBSERVATION!r}"
            if sample.program.given is not None:
                remedy = f"fit_nuts, and give its posterior {remedy}"
            raise ModelError(f"The likelihood is not a sum over independent units. Use {remedy}.")
        codes, index, within = np.arange(len(units.index)), units.index, np.ones(len(units.index))
        weights = units.weights
        if by is not None:
            codes, index = pd.factorize(sample.program.setting.model.by_unit(by))
            index, weights = index.rename(str(by)), cluster_copies(units, codes)
            within = units.weights / np.where(weights > 0, weights, 1)[codes]
        rows = _repeats(weights)
        rows = rows[argsort_copies(index[rows], rows)]
        picked = sample.pick(draws, len(rows))
        values = [
            np.bincount(codes, within * np.asarray(point(k).by_unit))[rows]
            for k in _progress(picked.ravel(), picked.size)
        ]
    return Pointwise(picked, {name: np.array(values)}, index[rows])


def _given_effects(sample: Sample, draws: int | None, model: Any) -> Pointwise:
    """Take each observation's probability given the sampled effects."""
    observations = model.observations
    if not sample.sampled:
        remedy = "Use fit_nuts" if len(sample.program.description.groups) > 1 else "Leave by= out"
        raise ModelError(
            "Single observations cannot be left out, since the random effects were not "
            f"sampled. {remedy}."
        )
    _repeats(observations.weights)
    ((name, codes),) = observations.responses.items()
    order = argsort_copies(observations.index, observations.rows)
    picked = sample.pick(draws, len(order))
    values = [
        np.log(model.probabilities(params, **given)[observations.rows[order], codes[order]])
        for params, given in _progress(sample.each(picked, conditional=True), picked.size)
    ]
    return Pointwise(
        picked, {name: np.array(values)}, _name_observations(observations.index[order])
    )


def _of_formula(sample: Sample, by: Any, draws: int | None) -> Pointwise:
    model: Any = sample.program.setting.model
    groups, name = sample.program.description.groups, next(iter(model.observations.responses))
    if by == OBSERVATION and model.sequential:
        raise ModelError(
            "A learner's later choices depend on the one left out, so its one-step-ahead terms "
            "are no pointwise likelihood. Leave by= out, to leave out whole subjects."
        )
    if (by == OBSERVATION and groups) or (by is None and len(groups) > 1):
        return _given_effects(sample, draws, model)
    column = None if by in (OBSERVATION, *(group.name for group in groups[:1])) else by
    found = _by_unit(sample, draws, name, None, column)
    assert found.index is not None
    rows = not groups and not model.sequential and column is None
    return replace(found, index=_name_observations(found.index)) if rows else found


def _terms(trace: sites.Trace) -> dict[str, Array]:
    """Return the unscaled log densities of the data, and of factors with a term for each unit."""
    observed = [site for site in trace.values() if sites.is_observed(site)]
    if any(site["infer"].get(key) for site in observed for key in (COMPOSITE, ADJUSTED)):
        raise ModelError(_NO_LIKELIHOOD)
    terms = {site["name"]: site["fn"].log_prob(site["value"]) for site in observed}
    return {k: jnp.atleast_1d(x) for k, x in terms.items() if sites.is_data(trace[k]) or x.size > 1}


def unit_plate(trace: sites.Trace) -> str | None:
    """Return the outermost plate of every observation, if some latents but not all lie in it."""
    outermost = {
        site["cond_indep_stack"][-1].name if site["cond_indep_stack"] else None
        for site in filter(sites.is_observed, trace.values())
    }
    if len(outermost) > 1 or (plate := outermost.pop()) is None:
        return None
    inside = {
        plate in (x.name for x in site["cond_indep_stack"])
        for site in filter(sites.is_parameter, trace.values())
    }
    return plate if len(inside) == 2 else None


@use_standard_config()
def log_likelihood(sample: Sample, by: Any, draws: int | None) -> Pointwise:
    """Return pointwise log-likelihoods; `diagnostics.loo` describes ``by``."""
    program = sample.program
    if program.composite:
        raise ModelError(_NO_LIKELIHOOD)
    if program.description.labels:
        return _of_formula(sample, by, draws)
    sizes, plate = sites.outline(
        program.model,
        lambda trace: ({k: x.size for k, x in _terms(trace).items()}, unit_plate(trace)),
    )[1]
    if not sizes:
        raise ModelError("The likelihood is a single sum. Give it one term for each unit.")
    if by is not None:
        plates = {x for site in program.dims.values() for x in site}
        check_option(
            "by", by, [OBSERVATION, *sorted(plates), *(x.name for x in program.layout.sites)]
        )
    if program.outline.integrated:
        by = program.setting.request.integrate if by is None else by
        if by == OBSERVATION:
            raise ModelError("The fit integrated its random effects out. Leave by= out.")
    if (by := plate if by is None else by) not in (None, OBSERVATION):
        return _by_unit(sample, draws, next(iter(sizes)) if len(sizes) == 1 else _JOINT, by, None)
    picked = sample.pick(draws, sum(sizes.values()))
    values = map_compiled(
        lambda x: _terms(sites.run(program.model, program.layout, x)[0]),
        sample.positions[picked.ravel()],
    )
    for name in values.keys() & program.outline.scales.keys():
        terms, frequencies = np.broadcast_arrays(values[name], program.outline.scales[name])
        values[name] = terms.reshape(len(terms), -1)[:, _repeats(frequencies[0].ravel())]
    # A masked observation has a term of zero, and must not count as one that was left out.
    kept = {name: x if (own := x.any(0)).all() else x[:, own] for name, x in values.items()}
    return Pointwise(picked, kept)
