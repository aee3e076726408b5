"""Monte Carlo checks, recovery studies and bootstraps."""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from choice_dists.core.errors import (
    FitWarning,
    ModelError,
    check_count,
    check_option,
    suppress_fit_warnings,
)
from choice_dists.diagnostics.inputs import require_fit
from choice_dists.diagnostics.refits import RESAMPLED, Refits
from choice_dists.estimators import linalg
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.point import fit_mle
from choice_dists.estimators.preparation import prepared
from choice_dists.estimators.resampling import sources
from choice_dists.estimators.resampling.sources import CannotSimulateError, Simulator, Source
from choice_dists.estimators.resampling.study import Study
from choice_dists.models.base import FormulaModel


def _refit(
    fit: Fit, source: Source, truths: np.ndarray, seed: int, method: str, simulate: Any = None
) -> Refits:
    began = time.perf_counter()
    problem = source.problem
    estimator = fit.covariance_estimator.replace_units(problem.units)
    first = starts.inside(problem, truths, fit.point.position, fit.curvature.hessian)
    guess = np.nan_to_num(fit.curvature.hessian) + np.diag(1.0 * (first != truths).any(0))
    if not fit.converged:
        first = np.tile(starts.first_position(problem, {}), (len(truths), 1))
    outcomes = Study(source, estimator, linalg.positive(guess)).run(truths, first, seed)
    estimates, errors, degrees, status, reasons = zip(
        *tqdm(outcomes, "Refits", len(truths), unit=" fits", delay=10), strict=True
    )
    distinct, places = np.unique(truths, axis=0, return_inverse=True)
    truth = np.array([problem.report(x)[0] for x in distinct])[places]
    index = pd.RangeIndex(len(truths), name="replicate")
    refits = Refits(
        fit,
        method,
        pd.DataFrame(truth, index, fit.params.index),
        pd.DataFrame(np.array(estimates), index, fit.params.index),
        pd.DataFrame(np.array(errors), index, fit.params.index),
        pd.DataFrame(np.array(degrees), index, fit.params.index),
        pd.Series(status, index, name="status"),
        pd.Series(reasons, index, name="reason").loc[lambda x: x != ""],
        simulate,
        time.perf_counter() - began,
    )
    for message in refits.problems:
        warnings.warn(message, FitWarning, stacklevel=3)
    return refits


def _cannot_simulate(reason: object, *, formula: bool, has_units: bool = True) -> ModelError:
    """Return the refusal to simulate, with the remedies that the model allows."""
    remedies = ["Give simulate=."] * (not formula)
    remedies += ["bootstrap(kind='cluster') needs no simulation."] * has_units
    return ModelError(" ".join([f"The model cannot simulate: {reason}.", *remedies]))


def _pilot(model: FormulaModel, at: Any) -> Fit:
    """Fit one simulated data set, for the settings that the refits share."""
    if at is None:
        raise ModelError("A model that has not been fitted needs at=, with its true values.")
    if reason := model.obstacle_to_simulating:
        raise _cannot_simulate(reason, formula=True)
    with suppress_fit_warnings():
        return fit_mle(model.simulated(at.iloc[0] if isinstance(at, pd.DataFrame) else at, 0))


def monte_carlo(
    fit: Fit | FormulaModel,
    replicates: int | None = None,
    *,
    at: Any = None,
    simulate: Simulator | None = None,
    seed: int = 0,
) -> Refits:
    """Simulate data sets from a model and refit each, without recompiling.

    Covariates stay as they are, and random effects are drawn anew. Each refit starts at its
    true values, and has the fit's estimator, checks and kind of standard errors.

    Parameters
    ----------
    fit : Fit or formula model
        A model needs ``at``, and is fitted by maximum likelihood.
    replicates : int, optional
        By default 1,000, or one for each row of ``at``.
    at : mapping or DataFrame, optional
        True values by label, in place of the estimates. For a recovery study, a row of them for
        each data set.
    simulate : callable, optional
        For a hand-written model with factors or lagged outcomes. ``simulate(sites, rng)`` takes a
        dict of site values and a NumPy generator. It returns a tuple of the model's positional
        arguments, or a dict of keyword ones.
    seed : int

    Returns
    -------
    Refits

    Warns
    -----
    FitWarning
        If any refit failed.
    """
    rows = at.to_dict("records") if isinstance(at, pd.DataFrame) else [at]
    count = (len(rows) if len(rows) != 1 else 1000) if replicates is None else replicates
    check_count("replicates", count, 2)
    check_count("seed", seed, 0)
    if not rows or count % len(rows):
        raise ModelError(f"replicates= must be a multiple of the {len(rows)} rows of at=.")
    fit = _pilot(fit, at) if isinstance(fit, FormulaModel) else fit
    require_fit(fit, "monte_carlo", converged=at is None)
    with prepared(*fit.setting) as problem:
        position = fit.point.position
        if at is not None:
            inner = starts.inside(problem, position, position, fit.curvature.hessian)
            given = [starts.position_at(problem, inner, x) for x in rows]
        truths = np.resize([position] if at is None else given, (count, len(position)))
        try:
            with sources.simulating(fit.setting, problem, truths[0], simulate) as source:
                return _refit(fit, source, truths, seed, "simulated data", simulate)
        except CannotSimulateError as reason:
            formula = isinstance(fit.model, FormulaModel)
            raise _cannot_simulate(reason, formula=formula, has_units=bool(fit.units)) from None


def bootstrap(
    fit: Fit,
    replicates: int = 1000,
    *,
    kind: str = "cluster",
    cluster: Any = None,
    simulate: Simulator | None = None,
    seed: int = 0,
) -> Refits:
    """Refit a model to resampled or simulated data, for errors and percentile intervals.

    Parameters
    ----------
    fit : Fit
    replicates : int
    kind : {"cluster", "parametric"}
        Draw whole clusters with replacement, or data from the model as `monte_carlo` does.
    cluster : str or array of shape (N,), optional
        As in `fit_mle`. By default the fit's clusters, else its deciders, groups or rows.
    simulate : callable, optional
        For the parametric kind, as in `monte_carlo`.
    seed : int

    Returns
    -------
    Refits

    Warns
    -----
    FitWarning
        If any refit failed, or the clusters are too few for percentile intervals.
    """
    require_fit(fit, "bootstrap")
    check_option("kind", kind, ("cluster", "parametric"))
    if (cluster if kind == "parametric" else simulate) is not None:
        raise ModelError("cluster= goes with kind='cluster', and simulate= with 'parametric'.")
    if kind == "parametric":
        return monte_carlo(fit, replicates, simulate=simulate, seed=seed)
    check_count("replicates", replicates, 2)
    check_count("seed", seed, 0)
    if fit.units is None:
        raise ModelError("The likelihood has no independent units to draw. Use kind='parametric'.")
    if cluster is not None:
        fit = fit.with_covariance("cr0" if fit.covariance == "cr0" else "cluster", cluster=cluster)
    with prepared(*fit.setting) as problem:
        source = sources.resampling(fit.setting, problem, fit.unit_groups)
        truths = np.tile(fit.point.position, (replicates, 1))
        return _refit(fit, source, truths, seed, RESAMPLED)
