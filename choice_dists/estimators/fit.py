"""The result of maximum likelihood or MAP estimation."""

from __future__ import annotations  # so that signatures can be read without xarray

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import FitWarning, ModelError, listing
from choice_dists.core.protocol import Units, is_conditional, method_of
from choice_dists.estimators import covariance, linalg, unit_information, wald
from choice_dists.estimators.bayes import sources
from choice_dists.estimators.bayes.posterior import NORMAL, Posterior
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bounds import find_bounds
from choice_dists.estimators.covariance import CovarianceEstimator, SamplingDistribution
from choice_dists.estimators.effects.modes import Modes
from choice_dists.estimators.objective import Curvature, Point, Request
from choice_dists.estimators.preparation import Setting, prepared
from choice_dists.estimators.summary import Summary

if TYPE_CHECKING:
    import xarray as xr

_COVARIANCE_NAMES = {
    "hessian": "inverse Hessian",
    "opg": "outer product of the scores",
    "robust": "robust",
    "cluster": "clustered",
    "sandwich": "sandwich",
    "cr0": "sandwich",
}


def unit_clusters(
    model: Callable, cluster: Any, units: Units | None, join: Callable = lambda x: x
) -> np.ndarray | None:
    """Turn the user's ``cluster=`` into a code for each unit. ``join`` adds other hosts' labels."""
    if cluster is None:
        return None
    covariance.require_units(units)
    labels = model.by_unit(cluster) if hasattr(model, "by_unit") else cluster
    return covariance.cluster_codes(join(labels), units)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates on the scale that people interpret, with delta-method errors.

    Attributes
    ----------
    params : pandas.Series of length k
    fixed : pandas.Series
        The parameters that were not estimated.
    sites : dict of arrays
        The estimates and any effects' modes as NumPyro site values, for ``handlers.substitute``.
    start : pandas.Series of length k
        The starting values that led to this fit.
    starts : pandas.DataFrame
        Where each start ended, under the first approximation.
    converged : bool
        Whether the gradient and the curvature confirm a maximum, perhaps on a boundary.
    approximation : str
        The likelihood that was maximised.
    checked_with : str or None
        The more accurate likelihood that checked the fit and gave ``loglik``.
    shift : float or None
        The most that it would move any estimate, in standard errors.
    covariance : str
        The kind of ``cov`` and ``se``.
    iterations : int
    seconds : float
    partial : bool
        Whether the fit spanned hosts, so that its model holds only some of the rows.
    """

    model: Callable
    args: tuple
    kwargs: Mapping[str, Any]
    request: Request
    title: str
    facts: Mapping[str, str]
    params: pd.Series
    fixed: pd.Series
    sites: Mapping[str, np.ndarray]
    modes: Modes | None
    start: pd.Series
    starts: pd.DataFrame
    converged: bool
    findings: tuple[str, ...]
    irregular: np.ndarray
    approximation: str
    checked_with: str | None
    shift: float | None
    point: Point
    gradient: np.ndarray
    jacobian: np.ndarray
    curvature: Curvature
    units: Units | None
    composite: bool
    null_loglik: float | None
    covariance: str
    clusters: np.ndarray | None
    iterations: int
    seconds: float
    partial: bool = False

    @property
    def method(self) -> str:
        """``"MLE"`` or ``"MAP"``."""
        return "MLE" if self.request.prior == "none" else "MAP"

    def require_all_rows(self) -> None:
        """Refuse what would take one host's rows for the whole sample."""
        if self.partial:
            raise ModelError(
                "This needs all the rows, but the fit spanned hosts and holds only this one's. "
                "Refit in one process, with start=fit.params."
            )

    @property
    def setting(self) -> Setting:
        """The model, its arguments, and what the estimator asked of it."""
        self.require_all_rows()
        return Setting(self.model, self.args, self.kwargs, self.request)

    @property
    def _scale(self) -> float:
        """What undoes the scaling of sampling weights to a mean of one."""
        return (self.units and self.units.sampling_scale) or 1

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimates, by the most accurate method that was used."""
        return self.point.loglik * self._scale

    @property
    def loglik_error(self) -> float | None:
        """The error of ``loglik`` from simulation or quadrature: 0 without, None if unknown."""
        return self.point.error and self.point.error * self._scale

    @property
    def unit_groups(self) -> np.ndarray | None:
        """The clusters that a sandwich covariance uses."""
        return (
            None if self.units is None else covariance.default_clusters(self.units, self.clusters)
        )

    @property
    def problems(self) -> tuple[str, ...]:
        """What is wrong with the fit, and what to do about it."""
        problems, groups = list(self.findings), self.unit_groups
        tails = None if self.modes is None else self.modes.tails
        # Nearly equal weights can have any k, and do no harm.
        if tails is not None and len(heavy := tails.query("pareto_k > 0.7 and largest > 0.01")):
            problems.append(
                f"The importance weights of {listing(heavy.index)} have a Pareto k above "
                "0.7, so their likelihood is unreliable. Use fewer random effects, or fit_nuts."
            )
        if self.covariance != "hessian" and self.units is not None:
            count = np.count_nonzero(self.units.weights)
            if groups is not None and self.covariance in covariance.CLUSTERED_KINDS:
                count = groups.max() + 1
            if count <= self.n_params and not self.is_corrected:
                problems.append(
                    f"{count} independent groups are too few for the {self.covariance!r} errors "
                    f"of {self.n_params} parameters, which will be too small. "
                    "Use covariance='auto'."
                )
        return tuple(problems)

    def _labelled(self, matrix: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame((matrix + matrix.T) / 2, self.params.index, self.params.index)

    @property
    def is_corrected(self) -> bool:
        """Whether the covariance has a small-sample correction, and the intervals a t reference."""
        return covariance.is_corrected(self.covariance, self.units, self.composite, self.clusters)

    def _factor_unit_information(self) -> np.ndarray | None:
        """Return each unit's information, where a formula model's scores cannot stand for it."""
        is_formula = hasattr(self.model, "labels")
        if not (self.is_corrected and is_formula and self.converged) or self.partial:
            return None
        units, scores = self._unit_scores
        has_few_deciders = self.composite and len(units.index) <= unit_information.MAX_UNIT_COUNT
        if not (
            has_few_deciders
            or unit_information.has_dominant_cluster(scores, units, self.unit_groups)
        ):
            return None
        with prepared(*self.setting) as problem:
            return unit_information.factor_unit_information(
                problem.objective(self.approximation),
                self.point.position,
                self.curvature.hessian,
                problem.layout.bounded,
            )

    @cached_property
    def covariance_estimator(self) -> CovarianceEstimator:
        """The kind of covariance, with the units and clusters that it applies to."""
        logliks = self.point.by_unit
        sizes = None
        # A composite log-likelihood and its information both grow with the unit's number of terms.
        if self.composite and logliks is not None and (logliks <= 0).all() and logliks.any():
            sizes = -logliks
        factors = self._factor_unit_information()
        return CovarianceEstimator(
            self.covariance, self.units, self.clusters, self.composite, sizes, factors
        )

    @cached_property
    def sampling_distribution(self) -> SamplingDistribution:
        """The normal or t approximation to the error of the unconstrained position."""
        curvature = self.curvature
        if self.covariance != "hessian":
            curvature = curvature._replace(scores=self._unit_scores[1])
        return self.covariance_estimator.estimate_distribution(curvature)

    @property
    def position_cov(self) -> np.ndarray:
        """The covariance (P, P) of the unconstrained position."""
        return self.sampling_distribution.covariance

    @cached_property
    def cov(self) -> pd.DataFrame:
        """The covariance (k, k). It is NaN for a parameter that has no standard error."""
        if self.irregular.all():
            return self._labelled(np.full((len(self.params),) * 2, np.nan))
        jacobian = np.where(self.irregular[:, None], np.nan, self.jacobian)
        return self._labelled(jacobian @ self.position_cov @ jacobian.T)

    @property
    def se(self) -> pd.Series:
        """The standard errors (k,)."""
        return pd.Series(np.sqrt(np.diag(self.cov)), self.params.index, name="se")

    def compute_degrees_of_freedom(self, gradients: pd.DataFrame) -> np.ndarray:
        """Return the degrees of freedom (m,) of functions of the parameters.

        ``gradients`` has a row for each function, and a column for each label that it depends on.
        The result is infinite unless the covariance has a small-sample correction.
        """
        if self.irregular.all() or not self.is_corrected:
            return np.full(len(gradients), np.inf)
        regular = gradients.reindex(columns=self.params.index[~self.irregular], fill_value=0)
        position_gradients = np.nan_to_num(regular.to_numpy(float)) @ self.jacobian[~self.irregular]
        return self.sampling_distribution.compute_degrees_of_freedom(position_gradients)

    def compute_critical_values(self, gradients: pd.DataFrame, level: float) -> np.ndarray:
        """Return the t or normal quantiles (m,) for intervals of those functions at ``level``."""
        return wald.compute_critical_values(level, self.compute_degrees_of_freedom(gradients))

    @cached_property
    def degrees_of_freedom(self) -> pd.Series:
        """Each parameter's t degrees of freedom (k,), which are infinite for a normal reference."""
        labels = self.params.index
        degrees = self.compute_degrees_of_freedom(pd.DataFrame(np.eye(len(labels)), labels, labels))
        return pd.Series(degrees, labels, name="df")

    @cached_property
    def bounds(self) -> pd.DataFrame:
        """Each parameter's range (k, 2), in the columns ``lower`` and ``upper``."""
        setting = Setting(self.model, self.args, self.kwargs, self.request)
        return find_bounds(setting, self.params.index)

    def with_covariance(self, kind: str = "auto", *, cluster: Any = None) -> Fit:
        """Return this fit with another kind of standard errors, without refitting.

        Parameters
        ----------
        kind : {"auto", "hessian", "opg", "robust", "cluster", "sandwich", "cr0"}
            ``"cr0"`` is ``"sandwich"`` without its small-sample correction.
        cluster : str or array of shape (N,), optional
        """
        if cluster is not None:
            self.require_all_rows()
        clusters = unit_clusters(self.model, cluster, self.units)
        kind = covariance.resolve(kind, self.units, self.composite, clusters)
        fit = replace(self, covariance=kind, clusters=clusters)
        for message in set(fit.problems) - set(self.problems):
            warnings.warn(message, FitWarning, stacklevel=2)
        return fit

    @cached_property
    def _free(self) -> tuple[pd.Index, np.ndarray]:
        """The labels that do not follow from earlier ones, and the position's slopes in them."""
        free = linalg.independent_rows(self.jacobian)
        return self.params.index[free], linalg.pseudo_inverse(self.jacobian[free])

    @cached_property
    def _unit_scores(self) -> tuple[Units, np.ndarray]:
        units = covariance.require_units(self.units)
        if self.curvature.scores is not None:
            return units, self.curvature.scores
        with prepared(*self.setting) as problem:
            (objective,) = problem.objectives
            return units, objective.scores(self.point.position)

    @property
    def score(self) -> pd.Series:
        """The gradient (P,) of the log-likelihood that was maximised, in the free parameters."""
        labels, slopes = self._free
        return pd.Series(self.gradient @ slopes, labels, name="score")

    @property
    def scores(self) -> pd.DataFrame:
        """Each unit's score (N, P), before weighting."""
        (labels, slopes), (units, scores) = self._free, self._unit_scores
        return pd.DataFrame(scores @ slopes, units.index, labels)

    @property
    def information(self) -> pd.DataFrame:
        """The observed information (P, P): the negative Hessian, with the prior's for MAP."""
        labels, slopes = self._free
        return pd.DataFrame(slopes.T @ self.curvature.hessian @ slopes, labels, labels)

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Return Wald intervals (k, 2), in the columns ``lower`` and ``upper``.

        They use `degrees_of_freedom`, and a log or logit scale for a parameter with `bounds`.
        """
        half_widths = wald.compute_critical_values(level, self.degrees_of_freedom) * self.se
        limits = wald.compute_limits(self.params, half_widths, *self.bounds.to_numpy().T)
        return pd.DataFrame(limits, self.params.index)

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return len(self.gradient)

    @property
    def n_units(self) -> float:
        """The number of units, counting frequencies: deciders in a panel, and otherwise rows."""
        return float(covariance.require_units(self.units).weights.sum())

    @property
    def effective_params(self) -> float:
        """The penalty of CLAIC and CLBIC, tr(H⁻¹J)."""
        units, scores = self._unit_scores
        variance = covariance.score_variance(scores, units, self.unit_groups)
        return float(np.trace(linalg.inverse(self.curvature.hessian) @ variance))

    @property
    def is_pseudo(self) -> bool:
        """Whether the objective is not a true likelihood, and needs its own criteria."""
        return covariance.is_pseudo(self.units, self.composite)

    @property
    def calibrated(self) -> Fit | None:
        """The fit with sandwich errors, if it has them or its likelihood needs them."""
        if self.covariance not in ("hessian", "opg"):
            return self
        return self.with_covariance("auto") if self.is_pseudo else None

    def criterion(self, name: str, price: float) -> float:
        """Return the information criterion ``name``, at a ``price`` for each parameter."""
        if self.method != "MLE":
            raise ModelError(f"{name} is defined at the maximum likelihood. Use fit_mle.")
        if name.startswith("CL"):
            return -2 * self.loglik + price * self.effective_params * self._scale
        if self.is_pseudo:
            raise ModelError(
                f"{name} does not apply to a composite or sampling-weighted likelihood. "
                f"Use cl{name.lower()}."
            )
        return -2 * self.loglik + price * self.n_params

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.criterion("AIC", 2)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with ``n_units`` as the sample size."""
        return self.criterion("BIC", math.log(self.n_units))

    @property
    def claic(self) -> float:
        """The composite-likelihood AIC. Compare it only between fits with the same pairs."""
        return self.criterion("CLAIC", 2)

    @property
    def clbic(self) -> float:
        """The composite-likelihood BIC. Compare it only between fits with the same pairs."""
        return self.criterion("CLBIC", math.log(self.n_units))

    @property
    def adjusted_rho2(self) -> float:
        """McFadden's adjusted ρ², against equal shares of the available alternatives."""
        if self.null_loglik is None:
            raise ModelError("This model has no null log-likelihood.")
        penalty = self.effective_params if self.is_pseudo else self.n_params
        return 1 - (self.loglik - penalty * self._scale) / self.null_loglik

    def _delegate(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return method_of(self.model, name)(self.params, *args, **kwargs)

    @cached_property
    def conditional_modes(self) -> Modes | None:
        """The Laplace expansion of the random effects at the estimates, if there are any."""
        if self.modes is not None or not hasattr(self.model, "describe"):
            return self.modes
        with prepared(*self.setting) as problem:
            return problem.find_modes and problem.find_modes(self.approximation, self.point)

    def random_effects(self) -> pd.DataFrame:
        """Return each random effect's ``mode`` and conditional ``sd``, by group, level and effect.

        They are deviations from the population's mean, and take the estimates as known.
        """
        if self.conditional_modes is None:
            raise ModelError("The fit has no random effects that were integrated out.")
        return self.conditional_modes.table.copy()

    def _given(self, conditional: bool | None) -> dict[str, Any]:
        modes = self.conditional_modes if is_conditional(self.model, conditional) else None
        return {} if modes is None else {"effects": modes.table["mode"]}

    def predict(
        self, newdata: Any = None, *, conditional: bool | None = None, **options: Any
    ) -> Any:
        """Return the model's predictions at the estimates, for its own or new data.

        They are the population's, or with ``conditional`` use the modes of the levels seen,
        which is the default for a learner.
        """
        return self._delegate("predict", newdata, **self._given(conditional), **options)

    def residuals(
        self, newdata: Any = None, *, conditional: bool | None = None, **options: Any
    ) -> Any:
        """Return the 0/1 outcomes minus their probabilities, shaped like `predict`."""
        return self._delegate("residuals", newdata, **self._given(conditional), **options)

    def simulate(
        self, newdata: Any = None, *, conditional: bool | None = None, **options: Any
    ) -> Any:
        """Return outcomes drawn at the estimates, with new effects unless ``conditional``.

        It takes ``seed=``.
        """
        return self._delegate("simulate", newdata, **self._given(conditional), **options)

    def to_posterior(self, draws: int = 4000, seed: int = 0) -> Posterior:
        """Return draws from the normal approximation, with this fit's kind of covariance.

        They are normal in unconstrained space, so they respect the parameters' ranges. With a
        small-sample correction they are t instead, so their SDs exceed the standard errors.
        """
        if self.irregular.any() or not self.converged:
            raise ModelError(f"The fit has no normal approximation. {self.findings[0]}")
        program = Program(*self.setting)
        distribution = replace(self.sampling_distribution, bounded=program.layout.bounded)
        sample = sources.from_normal(program, self.point.position, distribution, draws, seed)
        return Posterior(sample, NORMAL, {}, self.approximation, findings=self.problems)

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws of `to_posterior`, as ArviZ takes them."""
        return self.to_posterior().idata

    def _describe_errors(self) -> dict[str, str]:
        """Return the summary's lines on the covariance and the reference distribution."""
        text = _COVARIANCE_NAMES[self.covariance]
        if self.covariance not in covariance.CLUSTERED_KINDS or self.irregular.all():
            return {"Standard errors": text}
        if self.unit_groups is not None:
            text = f"clustered, {self.unit_groups.max() + 1} clusters"
        if (correction := self.sampling_distribution.correction) is None:
            return {"Standard errors": f"{text}, uncorrected"}
        degrees = self.degrees_of_freedom[~self.irregular]
        extremes = dict.fromkeys(f"{x:.1f}" for x in (degrees.min(), degrees.max()))
        lines = {
            "Standard errors": f"{text}, CR2 correction",
            "Intervals and p": f"t with {' to '.join(extremes)} degrees of freedom",
        }
        if count := correction.model_based_rank:
            lines["Not clustered"] = (
                f"{count} of {self.n_params} directions, which at most one cluster informs"
            )
        return lines

    def _statistics(self) -> dict[str, str]:
        noise = f" ± {self.loglik_error:.2g}" if (self.loglik_error or 0) >= 5e-4 else ""
        kind = "Composite log-likelihood" if self.composite else "Log-likelihood"
        lines = {kind: f"{self.loglik:.3f}{noise}"}
        if self.null_loglik is not None:
            lines["Null log-likelihood"] = f"{self.null_loglik:.3f}"
        if self.method == "MLE" and not self.irregular.all():
            if self.null_loglik is not None:
                lines["Adjusted ρ²"] = f"{self.adjusted_rho2:.4f}"
            if self.is_pseudo:
                lines["CLAIC, CLBIC"] = f"{self.claic:.2f}, {self.clbic:.2f}"
            elif self.units is None:
                lines["AIC"] = f"{self.aic:.2f}"
            else:
                lines["AIC, BIC"] = f"{self.aic:.2f}, {self.bic:.2f}"
        lines["Likelihood"] = self.approximation
        if self.shift is not None:
            lines["Checked with"] = f"{self.checked_with}: estimates within {self.shift:.2f} SE"
        elif self.approximation == "Laplace":
            lines["Checked with"] = "nothing: the Laplace error is unchecked"
        if self.modes is not None and self.modes.tails is not None:
            lines["Largest Pareto k"] = f"{self.modes.tails['pareto_k'].max():.2f}"
        lines |= self._describe_errors()
        verdict = "yes" if self.converged else "NO"
        lines["Converged"] = f"{verdict}, {self.iterations} iterations in {self.seconds:.2f} s"
        return lines

    def summary(self, level: float = 0.95) -> Summary:
        """Return the estimates and the fit's statistics, ready to print."""
        # The test of zero holds only in the interior of a parameter's range.
        is_testable = (self.bounds["lower"] < 0) & (self.bounds["upper"] > 0)
        z = (self.params / self.se).where(is_testable)
        p = wald.compute_p_values(z, self.degrees_of_freedom)
        table = pd.DataFrame({"estimate": self.params, "se": self.se, "z": z, "p": p})
        title = f"{self.title}, fitted by {self.method}"
        facts = {**self.facts, **self._statistics()}
        return Summary(title, facts, table.join(self.confint(level)), self.problems)

    def __repr__(self) -> str:
        """Show the summary."""
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
