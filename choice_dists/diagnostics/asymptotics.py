"""The MLE's asymptotic skewness and bias."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri
from tqdm import tqdm

from choice_dists.core.errors import ModelError, check_count, check_level
from choice_dists.diagnostics.inputs import position_for, require_fit, setting_for
from choice_dists.diagnostics.tensors import refuse_kinks
from choice_dists.estimators import linalg
from choice_dists.estimators.bounds import find_bounds
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.geometry import cumulants
from choice_dists.estimators.objective import EXACT, Objective, Problem
from choice_dists.estimators.preparation import prepared
from choice_dists.estimators.resampling import sources
from choice_dists.estimators.resampling.sources import CannotSimulateError, Simulator, Source


def _require_information_equality(fit: Fit, at: Any) -> None:
    require_fit(fit, "skewness", mle=True, converged=at is None)
    if fit.is_pseudo:
        raise ModelError(
            "The formulas do not hold for a composite or sampling-weighted likelihood. "
            "Use bootstrap."
        )
    if fit.calibrated:
        raise ModelError(
            "The formulas do not hold with clustered or robust errors. Use bootstrap, or, to take "
            "the model as true, fit.with_covariance('hessian')."
        )
    if at is None and fit.findings:
        raise ModelError("The formulas do not hold on a boundary. Use profile or monte_carlo.")


def _level(problem: Problem, fit: Any) -> int:
    """Choose an objective that integrates, since Laplace's third derivatives have spikes."""
    names = [x.name for x in problem.objectives]
    first = next((k for k, x in enumerate(problem.objectives) if x.precision.allowance), 0)
    refined = isinstance(fit, Fit) and fit.approximation in names[1:]
    return names.index(fit.checked_with or fit.approximation) if refined else first


def _frame(problem: Problem, objective: Objective, position: np.ndarray) -> cumulants.Frame:
    if not (point := objective.evaluate(position)).finite:
        raise ModelError(f"At that point, {objective.explain(position)}.")
    hessian = objective.curvature(point, None).hessian
    if not np.abs(linalg.spectrum(hessian)[1]).min() > 1e-9:
        raise ModelError("The information is singular at that point, so there is no expansion.")
    step = 0.01 if objective.precision == EXACT else 0.2
    return cumulants.Frame(problem, position, linalg.inverse_root(hessian), step)


def _simulated(
    source: Source,
    frame: cumulants.Frame,
    level: int,
    whole: bool,
    replicates: int | None,
    seed: int,
) -> cumulants.Expansion:
    """Expand over simulated data sets, each taken ``whole`` if its units may be dependent."""
    units, size = source.problem.units, len(frame.position)
    weights = np.ones(1) if units is None or whole else units.weights

    def scores_of(data: Any) -> cumulants.Scores:
        scores = source.objectives(data)[level].scores
        return (lambda x: units.weights[None] @ scores(x)) if units and whole else scores

    count, exact = np.count_nonzero(weights), source.problem.objectives[level].precision == EXACT
    # The error of a skewness falls with the units in each data set, and with those in all.
    affordable = 128 if source.problem.description.labels else 1000
    affordable = affordable if exact else int(np.clip(128 / size, 2, 32))
    most = int(np.clip(1e6 / count**2, 2, affordable))
    most = most if replicates is None else replicates // 2
    least = max(min(most, 8), math.ceil(4 * size / count))
    most = max(most, least)
    sets = source.draw(np.broadcast_to(frame.position, (2 * (most + least), size)), seed)
    with tqdm(sets, "Skewness", math.inf, unit=" data sets", delay=10) as shown:
        scores = map(scores_of, shown)
        return cumulants.simulated(frame, scores, weights, most if replicates else least, most)


def _observed(
    problem: Problem, frame: cumulants.Frame, objective: Any, reason: Exception
) -> cumulants.Expansion:
    if problem.units is None:
        raise ModelError(
            "The likelihood is a single sum, with no units from which to tell how its Hessian "
            "varies. Give simulate=, or one term for each unit, or state constant_hessian=True."
        ) from None
    if (count := np.count_nonzero(problem.units.weights)) <= 2 * len(frame.position):
        raise ModelError(
            f"{count} units are too few for observed sums, and the model cannot simulate: {reason}."
        )
    return cumulants.observed(frame, objective.scores, problem.units.weights)


def skewness(
    fit: Fit | Callable,
    at: Any = None,
    *args: Any,
    simulate: Simulator | None = None,
    constant_hessian: bool = False,
    level: float = 0.95,
    replicates: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return each MLE's asymptotic skewness and bias, and an interval corrected for them.

    Expectations come from simulated data. A model that cannot simulate uses its observed units.

    Parameters
    ----------
    fit : Fit or callable
        From `fit_mle`; or a JAX function ``loglik(point, *args)`` that returns one term for each
        independent unit, or their sum.
    at : mapping or array, optional
        The function's point; or values by label, such as the true ones, in place of estimates.
    *args
        The function's further arguments.
    simulate : callable, optional
        ``simulate(point, rng)`` returns new arguments, as in `monte_carlo`. Their terms need not
        be independent.
    constant_hessian : bool
        State that the Hessian in the given parameters does not depend on the data.
    level : float
    replicates : int, optional
        The number of data sets. By default it grows until ``noise`` is 0.005, or too costly.
    seed : int

    Returns
    -------
    DataFrame with k rows
        The ``estimate`` and its ``se``, ``skewness`` and ``bias``; the ``corrected`` estimate;
        the interval's ``lower`` and ``upper`` ends; and ``noise``, the simulation error of the
        skewness, which is NaN for observed sums.
    """
    check_level(level)
    check_count("seed", seed, 0)
    check_count("replicates", 4 if replicates is None else replicates, 4)
    setting = setting_for(fit, at, args)
    if isinstance(fit, Fit):
        _require_information_equality(fit, at)
        setting = setting.accurate
    elif (given := simulate) is not None:

        def simulate(sites: Any, rng: np.random.Generator) -> Any:
            return given(setting.model.like_point(sites), rng)

    if constant_hessian and (simulate is not None or hasattr(setting.model, "simulated")):
        raise ModelError("constant_hessian= is for a model that cannot simulate. Leave it out.")
    with prepared(*setting) as problem, ExitStack() as stack:
        position, place = position_for(problem, fit, at), _level(problem, fit)
        own = problem.objectives[place]
        refuse_kinks(own)
        frame = _frame(problem, own, position)
        if constant_hessian:
            found = cumulants.with_constant_hessian(frame, lambda x: own.evaluate(x).score)
        else:
            try:
                source = stack.enter_context(
                    sources.simulating(setting, problem, position, simulate)
                )
            except CannotSimulateError as reason:
                found = _observed(problem, frame, sources.by_unit(setting, problem)[place], reason)
            else:
                found = _simulated(source, frame, place, simulate is not None, replicates, seed)
        estimate = pd.Series(problem.labelled(position)).rename_axis("parameter")

    # The interval corrects the t-ratio, whose denominator moves with the estimate.
    se, z = fit.se if isinstance(fit, Fit) and at is None else found.se, ndtri((1 + level) / 2)
    shift = (
        found.bias / found.se - found.drift + (found.skewness - 6 * found.drift) * (z**2 - 1) / 6
    )
    lower, upper = find_bounds(setting, estimate.index).to_numpy().T
    return pd.DataFrame(
        {
            "estimate": estimate,
            "se": se,
            "skewness": found.skewness,
            "bias": found.bias,
            "corrected": estimate - found.bias,
            "lower": (estimate - se * (shift + z)).clip(lower, upper),
            "upper": (estimate - se * (shift - z)).clip(lower, upper),
            "noise": found.noise,
        }
    )
