"""Models of choice for NumPyro: one definition for MLE, MAP and NUTS."""

from choice_dists import datasets, diagnostics
from choice_dists.core.errors import ChoiceDistsError, DataError, FileError, FitWarning, ModelError
from choice_dists.core.protocol import Description
from choice_dists.datasets import tasks
from choice_dists.distributions.learning import rules
from choice_dists.distributions.learning.rule import Parameter, Rule
from choice_dists.distributions.learning.sequence import LearnerSequence
from choice_dists.distributions.ordered import Ordered, OrderedLogit, OrderedProbit, cutpoints
from choice_dists.distributions.pairwise import pairwise_factor
from choice_dists.distributions.probit import MultinomialProbit, PanelProbit
from choice_dists.estimators.bayes.posterior import Posterior, prior_predictive
from choice_dists.estimators.effects.density import MarginalDensity, marginal_log_density
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.point import fit_map, fit_mle
from choice_dists.estimators.sampling.adjustment import curvature_adjusted
from choice_dists.estimators.sampling.nuts import fit_nuts
from choice_dists.models.learning.model import LearningModel
from choice_dists.models.learning.separate import fit_each
from choice_dists.models.ordered.model import OrderedModel
from choice_dists.models.probit.model import ProbitModel
from choice_dists.numerics.cdf import bvn_cdf, log_bvn_cdf, log_mvn_cdf, mvn_cdf
from choice_dists.storage import load, save

__all__ = [
    "ChoiceDistsError",
    "DataError",
    "Description",
    "FileError",
    "Fit",
    "FitWarning",
    "LearnerSequence",
    "LearningModel",
    "MarginalDensity",
    "ModelError",
    "MultinomialProbit",
    "Ordered",
    "OrderedLogit",
    "OrderedModel",
    "OrderedProbit",
    "PanelProbit",
    "Parameter",
    "Posterior",
    "ProbitModel",
    "Rule",
    "bvn_cdf",
    "curvature_adjusted",
    "cutpoints",
    "datasets",
    "diagnostics",
    "fit_each",
    "fit_map",
    "fit_mle",
    "fit_nuts",
    "load",
    "log_bvn_cdf",
    "log_mvn_cdf",
    "marginal_log_density",
    "mvn_cdf",
    "pairwise_factor",
    "prior_predictive",
    "rules",
    "save",
    "tasks",
]
