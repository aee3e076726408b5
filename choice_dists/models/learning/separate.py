"""Fit every subject separately."""

import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd

from choice_dists.core.errors import (
    DataError,
    FitWarning,
    ModelError,
    listing,
    suppress_fit_warnings,
)
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.point import fit_map
from choice_dists.models.learning.model import LearningModel


def fit_each(
    model: LearningModel, estimator: Callable[..., Fit] = fit_map, **options: Any
) -> pd.DataFrame:
    """Fit each subject of a learning model alone, without its random effects.

    Parameters
    ----------
    model : LearningModel
    estimator : {fit_map, fit_mle}
        One subject's likelihood often has no finite maximum, hence the default.
    **options
        For the estimator, such as ``starts=``.

    Returns
    -------
    DataFrame with one row for each subject
        The estimates by label, their errors as ``se(label)``, ``loglik`` and ``converged``.

    Warns
    -----
    FitWarning
        Once, naming the subjects whose fits have problems.
    """
    if not isinstance(model, LearningModel):
        raise ModelError("fit_each takes a LearningModel.")
    rows: dict[Any, dict[str, Any]] = {}
    with suppress_fit_warnings():
        for subject, alone in model.each_subject():
            try:
                fit = estimator(alone, **options)
            except DataError:  # This subject missed every trial.
                rows[subject] = {"converged": False}
                continue
            errors = fit.se.rename("se({})".format)
            rows[subject] = {
                **fit.params,
                **errors,
                "loglik": fit.loglik,
                "converged": not fit.problems,
            }
    table = pd.DataFrame.from_dict(rows, orient="index")
    if not table["converged"].all():
        failed = table.index[~table["converged"]]
        message = f"The fits of {len(failed)} subjects ({listing(failed)}) have no proper maximum."
        warnings.warn(message, FitWarning, stacklevel=2)
    return table
