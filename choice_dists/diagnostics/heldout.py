"""The log-likelihood of data that were not fitted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from choice_dists.core.errors import ModelError, listing
from choice_dists.core.protocol import Units
from choice_dists.diagnostics.inputs import fitted
from choice_dists.diagnostics.likelihoods import effects_of
from choice_dists.estimators.bayes.marginal import marginal_points
from choice_dists.estimators.bayes.ordering import argsort_labels
from choice_dists.estimators.bayes.program import positions_of
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.maximising.refinement import levels_at
from choice_dists.estimators.objective import Point
from choice_dists.estimators.preparation import prepared
from choice_dists.models import table
from choice_dists.models.base import FormulaModel


def _at_draws(result: Any, draws: int, **other: Any) -> tuple[pd.DataFrame, pd.Series]:
    """Return each unit's log-likelihood (N, draws) in the ``other`` setting, and its weight."""
    points: list[Point]
    setting = result.setting._replace(**other)
    if isinstance(result, Fit):
        with prepared(*setting.accurate) as problem:
            if len(problem.origin) != result.n_params:
                raise ModelError("With these arguments, the model has other parameters.")
            position = result.point.position
            if not problem.description.labels:
                # A prior's support may depend on the data.
                values = {name: x[None] for name, x in result.sites.items()}
                (position,) = positions_of(setting.bound(), problem.layout, values)
            points = [levels_at(problem, position)[-1][1]]
    else:
        sample = result.sample
        with marginal_points(sample, effects_of(sample.program), setting) as (problem, point):
            points = list(map(point, sample.pick(draws).ravel()))
    if problem.description.composite:
        raise ModelError("A composite factor is no probability. Hold data out of the full model.")
    units = problem.units or Units(pd.Index(["all"]), np.ones(1))
    logliks = [x.by_unit if problem.units else [x.loglik] for x in points]
    weights = pd.Series(units.weights * (units.sampling_scale or 1), units.index)
    return pd.DataFrame(np.transpose(np.array(logliks)), units.index), weights


def _of_formula(
    result: Any, newdata: Any, conditional: bool | None, draws: int
) -> tuple[pd.DataFrame, pd.Series]:
    model = result.model
    new = model.with_data(newdata)
    if model.sequential and conditional is None:
        names = [set(x.trials.subjects.names) for x in (model, new)]
        if seen := sorted(names[0] & names[1]):
            raise ModelError(
                f"The subjects {listing(seen, 4)} were fitted too. Give conditional=True if these "
                "trials continue theirs, or False to take them for new subjects."
            )
    logliks, weights = _at_draws(result, draws, model=new)
    if not conditional or not (model.sequential or model.describe(priors=True).groups):
        return logliks, weights
    both = model.with_data(pd.concat([model.data, table.as_frame(newdata)], ignore_index=True))
    if model.sequential and (both.trials.history[1][: len(model.data)] >= len(model.data)).any():
        raise ModelError(
            "Some held-out trials come before fitted ones, which would then be predicted from "
            "them. Hold out later trials, whole sessions or whole subjects."
        )
    joint, old = (_at_draws(result, draws, model=x)[0] for x in (both, model.with_data(model.data)))
    return joint.sub(old, fill_value=0).loc[logliks.index], weights


def heldout_loglik(
    result: Any,
    /,
    *args: Any,
    conditional: bool | None = None,
    by_unit: bool = False,
    draws: int = 200,
    **kwargs: Any,
) -> float | pd.Series:
    """Return the log-likelihood of other data, with random effects integrated out accurately.

    It is the full likelihood whatever criterion was fitted, so that any fits can be compared.

    Parameters
    ----------
    result : Fit, Posterior or numpyro.infer.MCMC
        A posterior averages each unit's likelihood over its draws.
    *args, **kwargs
        A DataFrame for a formula model, or a hand-written model's new arguments.
    conditional : bool, optional
        For deciders, groups or subjects that were fitted too: whether to condition on their
        fitted data, or, by default, to take them for new ones. A learner has no default.
    by_unit : bool
        Give each unit's weighted term, in the order of the labels, instead of their sum.
    draws : int
        How many of a posterior's draws to use.

    Returns
    -------
    float, or Series of shape (N,)
    """
    result = fitted(result)
    if isinstance(result.model, FormulaModel):
        given: Mapping[Any, Any] = dict(enumerate(args)) | kwargs
        if list(given) not in ([0], ["newdata"]):
            raise ModelError("Give one DataFrame of held-out data.")
        logliks, weights = _of_formula(result, next(iter(given.values())), conditional, draws)
    elif conditional or not (args or kwargs):
        raise ModelError("Give a hand-written model its new arguments, and no conditional=.")
    else:
        logliks, weights = _at_draws(result, draws, args=args, kwargs=kwargs)
    terms = weights * (logsumexp(logliks, axis=1) - np.log(logliks.shape[1]))
    if not by_unit:
        return float(terms.sum())
    return terms.iloc[argsort_labels(terms.index)].rename("log-likelihood")
