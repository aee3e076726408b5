"""A Fit or a Posterior in, tables and plots out."""

from choice_dists.diagnostics.asymptotics import skewness
from choice_dists.diagnostics.bayesian import loo, summary
from choice_dists.diagnostics.check_plots import (
    plot_calibration,
    plot_predictive_check,
    plot_residuals,
)
from choice_dists.diagnostics.checks import predictive_check
from choice_dists.diagnostics.coefficients import coefficient_table
from choice_dists.diagnostics.comparison import compare
from choice_dists.diagnostics.evidence import log_evidence
from choice_dists.diagnostics.functions import derived
from choice_dists.diagnostics.heldout import heldout_loglik
from choice_dists.diagnostics.hypotheses import wald_test
from choice_dists.diagnostics.individuals import individual_coefficients
from choice_dists.diagnostics.learners import value_trace
from choice_dists.diagnostics.likelihood_ratio import lr_test
from choice_dists.diagnostics.likelihoods import log_likelihoods
from choice_dists.diagnostics.margins import elasticities, marginal_effects, shares
from choice_dists.diagnostics.natural import natural_parameters
from choice_dists.diagnostics.profiles import plot_profile, profile
from choice_dists.diagnostics.refit_plots import plot_refits
from choice_dists.diagnostics.refits import Refits
from choice_dists.diagnostics.simulation import bootstrap, monte_carlo
from choice_dists.diagnostics.tensors import derivatives
from choice_dists.diagnostics.trace_plots import plot_value_trace
from choice_dists.diagnostics.valuation import willingness_to_pay

__all__ = [
    "Refits",
    "bootstrap",
    "coefficient_table",
    "compare",
    "derivatives",
    "derived",
    "elasticities",
    "heldout_loglik",
    "individual_coefficients",
    "log_evidence",
    "log_likelihoods",
    "loo",
    "lr_test",
    "marginal_effects",
    "monte_carlo",
    "natural_parameters",
    "plot_calibration",
    "plot_predictive_check",
    "plot_profile",
    "plot_refits",
    "plot_residuals",
    "plot_value_trace",
    "predictive_check",
    "profile",
    "shares",
    "skewness",
    "summary",
    "value_trace",
    "wald_test",
    "willingness_to_pay",
]
