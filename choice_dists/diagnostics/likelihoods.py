"""Conditional and marginal log-likelihoods."""

from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError
from choice_dists.core.precision import use_standard_config
from choice_dists.core.protocol import Units
from choice_dists.diagnostics.inputs import as_posterior
from choice_dists.estimators import sites
from choice_dists.estimators.bayes import intervals
from choice_dists.estimators.bayes.marginal import marginal_points
from choice_dists.estimators.bayes.ordering import argsort_labels
from choice_dists.estimators.bayes.pointwise import unit_plate
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.effects import modes
from choice_dists.estimators.effects.hierarchy import find_random_effects
from choice_dists.estimators.effects.modes import Modes
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.objective import Point

_NOT_MARGINAL = "A composite fit has no marginal log-likelihood. Use criterion='full'."


def _table(problem_units: Units | None, found: Modes | None, point: Point) -> pd.DataFrame:
    """Return each unit's weighted terms, or one row if there are no units."""
    if found is not None:
        table = found.terms
    elif problem_units is None or point.by_unit is None:
        table = modes.terms(pd.RangeIndex(1), *[np.array([point.loglik])] * 4)
    else:
        table = modes.terms(problem_units.index, *[point.by_unit] * 4)
    if problem_units is None:
        return table.copy()
    return table.mul(problem_units.weights * (problem_units.sampling_scale or 1), axis=0)


@use_standard_config()
def effects_of(program: Program) -> Any:
    """Return the ``integrate=`` that names a sampled model's random effects."""
    if program.description.labels:
        return None
    plate = sites.outline(program.model, unit_plate)[1]
    return program.setting.request.integrate or plate or find_random_effects(program.model)


@use_standard_config()
def _at_draws(sample: Sample, integrate: Any, draws: int) -> list[pd.DataFrame]:
    program = sample.program
    if program.description.composite and program.description.groups:
        raise ModelError(_NOT_MARGINAL)
    integrate = effects_of(program) if integrate is None else integrate
    with marginal_points(sample, integrate) as (problem, point):
        points = map(point, sample.pick(draws).ravel())
        find = problem.find_modes or (lambda *_: None)
        return [_table(problem.units, find("", x), x) for x in points]


def log_likelihoods(
    result: Any,
    *,
    by_unit: bool = False,
    integrate: Any = None,
    level: float = 0.95,
    draws: int = 100,
) -> pd.Series | pd.DataFrame:
    """Return the conditional and marginal log-likelihoods, and the terms between them.

    ``conditional + density + curvature + correction = marginal``, which is ``fit.loglik``.

    Parameters
    ----------
    result : Fit, Posterior or numpyro.infer.MCMC
    by_unit : bool
        Give each unit's terms, times its weight, instead of their totals.
    integrate : str or sequence of str, optional
        The random effects of a hand-written model's posterior, if its plates do not show them.
    level : float
    draws : int
        A posterior's terms are computed at this many draws of the population's parameters.

    Returns
    -------
    Series of shape (5,), or DataFrame of shape (N, 5)
        ``conditional`` is the log-likelihood at the modes of the random effects, ``density``
        their log density, ``curvature`` Laplace's volume term, and ``correction`` the step
        from Laplace to the accurate value. With no random effects the middle three are zero.
        For a posterior, ``"mean"``, ``"lower"`` and ``"upper"`` each select one of that shape.
    """
    if isinstance(result, Fit):
        if result.composite and result.conditional_modes is not None:
            raise ModelError(_NOT_MARGINAL)
        tables = [_table(result.units, result.conditional_modes, result.point)]
    else:
        tables = _at_draws(as_posterior(result).sample, integrate, draws)
    if by_unit and len(tables[0]) == 1 and getattr(result, "units", None) is None:
        raise ModelError("This likelihood is not a sum over independent units. Leave by_unit= out.")
    results: list[Any]
    if by_unit:
        order = argsort_labels(tables[0].index)
        results = [x.iloc[order] for x in tables]
    else:
        results = [x.sum(skipna=False).rename("log-likelihood") for x in tables]
    return (
        results[0] if isinstance(result, Fit) else pd.concat(intervals.like(results, level), axis=1)
    )
