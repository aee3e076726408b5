"""What a fitted learner knew on each trial."""

from typing import Any

import pandas as pd

from choice_dists.core.errors import ModelError
from choice_dists.diagnostics.inputs import as_posterior
from choice_dists.estimators.bayes import intervals
from choice_dists.estimators.fit import Fit
from choice_dists.models.learning.model import LearningModel


def learner_of(result: Any) -> tuple[Any, LearningModel]:
    """Return a fit or a posterior with its learner, and refuse anything else."""
    result = result if isinstance(result, Fit) else as_posterior(result)
    if not isinstance(result.model, LearningModel):
        raise ModelError("This takes a fit or a posterior of a LearningModel.")
    return result, result.model


def value_trace(
    result: Any, newdata: Any = None, *, level: float = 0.95, draws: int = 200
) -> pd.DataFrame:
    """Return the state on which each choice was made, at each subject's own parameters.

    Parameters
    ----------
    result : Fit, Posterior or numpyro.infer.MCMC
    newdata : DataFrame, optional
        Subjects who were not fitted get the population's typical parameters.
    level : float
    draws : int
        A posterior's intervals come from this many draws.

    Returns
    -------
    DataFrame with one row for each input row, in its order
        The subject, any session and trial, the state, the prediction error ``pe``, and ``p``,
        the probability of the observed response. Σ log p is the conditional log-likelihood.
        A posterior gives their means, and then intervals such as ``pe_lower`` and ``pe_upper``.
    """
    result, model = learner_of(result)
    if isinstance(result, Fit):
        return model.trace(
            result.params, newdata, effects=result.modes and result.modes.table["mode"]
        )
    model = model.predicting(newdata)
    trace, keys = model.trace(result.params), model.trials.columns.keys
    each = result.sample.each(result.sample.pick(draws, trace.size), conditional=True)
    found = intervals.like((model.trace(x, **own).drop(columns=keys) for x, own in each), level)
    ends = {
        f"{name}_{end}": found[end][name].array
        for name in found["mean"]
        for end in ("lower", "upper")
    }
    return trace.assign(**{name: x.array for name, x in found["mean"].items()}, **ends)
