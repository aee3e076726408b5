"""Several fits' information criteria in one table."""

import math
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError
from choice_dists.diagnostics.comparable import require_comparable
from choice_dists.diagnostics.evidence import log_evidence
from choice_dists.diagnostics.inputs import named, require_fit
from choice_dists.estimators.bayes.posterior import Posterior


def compare(fits: Any) -> pd.DataFrame:
    """Tabulate the information criteria, or the evidence, of fits to the same data.

    Parameters
    ----------
    fits : dict or list of Fit
        They must share their estimator, criterion, data and weights.

    Returns
    -------
    DataFrame with a row for each fit
        ``loglik``, and ``parameters``, which is tr(H⁻¹J) for a composite or sampling-weighted
        likelihood. Then ``AIC`` and ``BIC``, or ``CLAIC`` and ``CLBIC``, or for `fit_map` the
        ``log_evidence``; each with its distance from the best, such as ``delta_AIC``.
    """
    fits = named(fits)
    for name, fit in fits.items():
        if isinstance(fit, Posterior):
            raise ModelError("Compare posteriors by their loo, with ArviZ's compare.")
        require_fit(fit, f"compare, for {name!r},")
    require_comparable(fits)
    first, each = next(iter(fits.values())), list(fits.values())
    table = pd.DataFrame(
        {
            "loglik": [x.loglik for x in each],
            "parameters": [x.effective_params if x.is_pseudo else x.n_params for x in each],
        },
        pd.Index(list(fits), name="fit", tupleize_cols=False),
    )
    if first.method == "MAP":
        table["log_evidence"] = evidence = np.array([log_evidence(x) for x in each])
        return table.assign(delta_log_evidence=evidence.max() - evidence)
    prices = {"AIC": 2.0}
    # Units are occasions in one model and deciders in another, and all must pay the same price.
    if sizes := [x.n_units for x in each if x.units is not None]:
        prices["BIC"] = math.log(min(sizes))
    for name, price in prices.items():
        values = np.array([x.criterion(own := "CL" * x.is_pseudo + name, price) for x in each])
        table[own], table[f"delta_{own}"] = values, values - values.min()
    return table
