"""ArviZ's summary, and leave-one-out cross-validation."""

from typing import Any

import pandas as pd
from numpyro.infer import MCMC

from choice_dists.core.errors import ModelError
from choice_dists.core.precision import use_standard_config
from choice_dists.diagnostics.inputs import as_posterior
from choice_dists.estimators.bayes import idata, pointwise
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.fit import Fit

#: Pareto smoothing needs a tail of draws to fit.
_FEWEST_DRAWS = 100


def summary(result: Posterior | Fit | MCMC, **options: Any) -> pd.DataFrame:
    """Return ArviZ's table, with one row for each label.

    Parameters
    ----------
    result : Posterior, Fit or numpyro.infer.MCMC
        A fit's normal approximation has no chains to diagnose, so it gets the statistics alone.
    **options
        For ``arviz_stats.summary``, such as ``ci_prob`` (0.95) and ``ci_kind``.

    Returns
    -------
    DataFrame with k rows
    """
    return as_posterior(result).summary(**options)


def loo(result: Posterior | Fit | MCMC, by: str | None = None, *, draws: int | None = 1000) -> Any:
    """Estimate predictive accuracy by Pareto-smoothed leave-one-out cross-validation.

    Parameters
    ----------
    result : Posterior, Fit or numpyro.infer.MCMC
        A fit's posterior is the normal one with the inverse Hessian as its covariance.
    by : str, optional
        What to leave out. By default the likelihood's independent units: deciders, groups or
        subjects with their random effects integrated out, and otherwise observations.
        ``"observation"`` leaves single ones out, given the sampled effects. A formula model
        also takes a column that groups its units, and a hand-written one the plate of its effects.
    draws : int, optional
        How many to use in all, or None for every one.

    Returns
    -------
    arviz_stats.utils.ELPDData
        For ArviZ's ``compare``. ``elpd_i`` and ``pareto_k`` are labelled by what was left out,
        and sorted by those labels.
    """
    import arviz_stats  # noqa: PLC0415 (slow to import)

    if isinstance(result, Fit) and not result.is_pseudo:
        # The importance ratios are relative to the posterior, whose spread is the Hessian's.
        result = result.with_covariance("hessian")
    sample = as_posterior(result).sample
    terms = pointwise.log_likelihood(sample, by, draws)
    if terms.picked.size < _FEWEST_DRAWS:
        raise ModelError(
            f"LOO needs {_FEWEST_DRAWS} draws, but has {terms.picked.size}. Give more, or, if the "
            "observations are too many to hold, group them with by=."
        )
    with use_standard_config():
        data = idata.tree(sample, terms.picked, {}, pointwise=terms.joined())
        return arviz_stats.loo(data, pointwise=True)
