"""A learner's parameters on their natural scale."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from choice_dists.core.errors import check_level
from choice_dists.diagnostics.learners import learner_of
from choice_dists.distributions.learning.rule import Parameter
from choice_dists.estimators.bayes import intervals
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.fit import Fit

Rows = dict[Any, np.ndarray]


def _contrasts(fixed: pd.DataFrame) -> Iterator[tuple[str, int, int]]:
    """Yield the pairs of levels that the formula does not assume to be equal."""
    for first, second in combinations(range(len(fixed)), 2):
        if not np.allclose(fixed.iloc[first], fixed.iloc[second], rtol=1e-12, atol=0):
            yield f"{fixed.index[second]} - {fixed.index[first]}", first, second


def _of_fit(
    fit: Fit, parameter: Parameter, fixed: pd.DataFrame, random: np.ndarray | None, level: float
) -> Rows:
    signs, known = np.array([0, -1, 1]), pd.concat([fit.params, fit.fixed])
    critical_values = fit.compute_critical_values(fixed, level)
    columns = fixed.to_numpy()
    cov = fit.cov.reindex(index=fixed.columns, columns=fixed.columns, fill_value=0).to_numpy()
    linked, variance = (
        columns @ known[fixed.columns].to_numpy(),
        np.sum(columns @ cov * columns, axis=1),
    )
    if random is not None and fit.modes is not None and random.any():
        linked += np.sum(random * fit.modes.table["mode"].to_numpy().reshape(random.shape), axis=1)
        variance = np.einsum("ni,nij,nj->n", random, fit.modes.covariances, random)
        critical_values = np.full(len(fixed), ndtri((1 + level) / 2))
    half_widths = critical_values * np.sqrt(variance)
    values = parameter.natural(linked[:, None] + half_widths[:, None] * signs)
    rows, slopes = (
        dict(zip(fixed.index, values, strict=True)),
        columns * parameter.slope(linked)[:, None],
    )
    for name, first, second in _contrasts(fixed) if random is None else ():
        contrast = slopes[second] - slopes[first]
        gradients = pd.DataFrame([contrast], columns=fixed.columns)
        half_width = fit.compute_critical_values(gradients, level) * np.sqrt(
            contrast @ cov @ contrast
        )
        rows[name] = values[second, 0] - values[first, 0] + half_width * signs
    return rows


def _of_draws(
    post: Posterior,
    parameter: Parameter,
    fixed: pd.DataFrame,
    random: np.ndarray | None,
    level: float,
) -> Rows:
    known = post.sample.table.assign(**post.sample.program.description.fixed)
    linked = known[fixed.columns].to_numpy() @ fixed.to_numpy().T
    if random is not None and random.any():
        (effects,) = post.sample.effects.values()
        linked += np.sum(random * effects, axis=-1)
    values = parameter.natural(linked)
    draws = dict(zip(fixed.index, values.T, strict=True))
    for name, first, second in _contrasts(fixed) if random is None else ():
        draws[name] = values[:, second] - values[:, first]
    return {k: np.r_[x.mean(), *intervals.ends(x, level).values()] for k, x in draws.items()}


def natural_parameters(result: Any, by: str | None = None, *, level: float = 0.95) -> pd.DataFrame:
    """Return a learner's parameters on their natural scale, with intervals.

    Covariates are held at their means within each level of ``by``.

    Parameters
    ----------
    result : Fit, Posterior or numpyro.infer.MCMC
    by : str, optional
        The id column gives each subject's values; a fit's intervals then take the population's
        parameters as known. Any other column gives the median subject's value in each of its
        levels, and the differences that its formula allows. By default there is one level, "all".
    level : float

    Returns
    -------
    DataFrame indexed by parameter and level
        The ``estimate``, and the interval's ``lower`` and ``upper`` ends. A posterior's
        estimate is its mean.
    """
    (result, model), tables = learner_of(result), {}
    check_level(level)
    if isinstance(result, Fit):
        result.require_all_rows()
    rows_of: Any = _of_fit if isinstance(result, Fit) else _of_draws
    for name, parameter, fixed, random in model.linear_predictors(by):
        own = random.to_numpy() if by == model.trials.columns.id else None
        tables[name] = pd.DataFrame.from_dict(
            rows_of(result, parameter, fixed, own, level),
            "index",
            columns=["estimate", "lower", "upper"],
        )
    return pd.concat(tables, names=["parameter", by or "level"])
