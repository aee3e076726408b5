"""The evidence, for Bayes factors."""

import math

import numpy as np

from choice_dists.core.errors import ModelError, listing
from choice_dists.estimators import sites, units
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.point import estimate


def log_evidence(fit: Fit) -> float:
    """Return the Laplace approximation to log p(data), with every parameter integrated out.

    The difference between two models' values is their log Bayes factor. The expansion is made
    in unconstrained space, about the mode there, which is found from the fit's estimates.

    Parameters
    ----------
    fit : Fit
        From `fit_map`, of a model in which every parameter has a proper prior.

    Returns
    -------
    float
    """
    if not isinstance(fit, Fit) or fit.method != "MAP":
        raise ModelError("The evidence is expanded about the posterior's mode. Use fit_map.")
    if fit.is_pseudo:
        raise ModelError(
            "A composite or sampling-weighted likelihood has no evidence. Use fit_mle's clbic."
        )
    improper = sites.outline(fit.setting.bound(), units.improper)[1]
    if improper := improper + getattr(fit.model, "unnormalised_priors", []):
        raise ModelError(f"The evidence needs a proper prior for {listing(improper)}.")
    request = {name: getattr(fit.request, name) for name in ("integrate", "integration", "nodes")}
    start = None if fit.findings else fit.params
    mode = estimate("unconstrained", fit.model, fit.args, {**fit.kwargs, **request, "start": start})
    if mode.findings:
        raise ModelError(f"The posterior has no regular mode to expand about. {mode.findings[0]}")
    log_determinant = np.linalg.slogdet(mode.curvature.hessian)[1]
    return float(mode.point.value + (mode.n_params * math.log(2 * math.pi) - log_determinant) / 2)
