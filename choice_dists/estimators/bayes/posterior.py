"""Posterior draws, with the methods of a fit."""

from __future__ import annotations  # so that signatures can be read without xarray

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError, check_count, warn_of_fit
from choice_dists.core.precision import use_standard_config
from choice_dists.core.protocol import is_conditional, method_of
from choice_dists.estimators import sites
from choice_dists.estimators.bayes import (
    convergence,
    idata,
    intervals,
    pointwise,
    predictive,
    sources,
)
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.effects import modes
from choice_dists.estimators.preparation import Setting
from choice_dists.estimators.sampling.adjustment import Adjusted
from choice_dists.estimators.summary import Summary

if TYPE_CHECKING:
    import xarray as xr

NORMAL = "the normal approximation"


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Posterior draws, under the same labels as a `Fit`.

    Attributes
    ----------
    method : str
        Where the draws came from.
    approximation : str
        The likelihood that was sampled.
    checked_with : str or None
        The accurate likelihood, if a cheaper one stood in for it.
    shift : float or None
        The most that it would move any mean, in SDs.
    seconds : float or None
    """

    sample: Sample
    method: str
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)
    approximation: str = "as written"
    checked_with: str | None = None
    shift: float | None = None
    seconds: float | None = None
    findings: tuple[str, ...] = ()

    @classmethod
    def from_mcmc(cls, mcmc: Any, /, *args: Any, **kwargs: Any) -> Posterior:
        """Open the package's methods and diagnostics to a run that you made with NumPyro.

        Parameters
        ----------
        mcmc : numpyro.infer.MCMC
            It must have been run, with a kernel that was given a model.
        *args, **kwargs
            The model's arguments; by default, those of the run.

        Returns
        -------
        Posterior
        """
        model = getattr(getattr(mcmc, "sampler", None), "model", None)
        if model is None or mcmc.last_state is None:
            raise ModelError("Give an MCMC that has been run, with a kernel such as NUTS(model).")
        if not args and not kwargs and not hasattr(model, "labels"):
            args, kwargs = mcmc._args, mcmc._kwargs
        adjusted = isinstance(model, Adjusted)
        if isinstance(model, Adjusted):
            args, kwargs, model = model.args, dict(model.kwargs), model.model
        program = Program(model, args, kwargs)
        sample, statistics = sources.from_mcmc(program, mcmc)
        uncalibrated = (
            "The posterior of a composite or sampling-weighted likelihood has the wrong spread. "
            "Sample cd.curvature_adjusted(model), or use fit_nuts."
        )
        findings = (uncalibrated,) * (program.composite and not adjusted)
        name = "as written" + ", curvature-adjusted" * adjusted
        return cls(
            sample, type(mcmc.sampler).__name__, statistics, name, findings=findings
        ).warned()

    @cached_property
    def problems(self) -> tuple[str, ...]:
        """What is wrong with the draws, and what to do about it."""
        complaint = self.method != NORMAL and convergence.complaint(self.sample, self.statistics)
        return (*self.findings, complaint) if complaint else self.findings

    @property
    def converged(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    def warned(self) -> Posterior:
        """Warn the caller's caller of any problems, and return this posterior."""
        if self.problems:
            warn_of_fit(" ".join(self.problems), stacklevel=3)
        return self

    @property
    def model(self) -> Callable:
        """The model that was sampled."""
        return self.setting.model

    @property
    def setting(self) -> Setting:
        """The model, its arguments, and what the estimator asked of it."""
        return self.sample.program.setting

    @property
    def params(self) -> pd.Series:
        """The posterior means (k,)."""
        return self.sample.table.mean().rename("estimate")

    @property
    def fixed(self) -> pd.Series:
        """The parameters that were not sampled."""
        return pd.Series(self.sample.program.description.fixed, dtype=float, name="fixed")

    @property
    def se(self) -> pd.Series:
        """The posterior SDs (k,)."""
        return self.sample.table.std().rename("se")

    @property
    def cov(self) -> pd.DataFrame:
        """The posterior covariance (k, k)."""
        return self.sample.table.cov()

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Return equal-tailed credible intervals (k, 2), in the columns ``lower`` and ``upper``."""
        table = self.sample.table
        return pd.DataFrame(intervals.ends(table.to_numpy(), level), table.columns)

    @property
    def draws(self) -> xr.DataArray:
        """Every scalar parameter under its label, of shape (chain, draw, parameter)."""
        import xarray as xr  # noqa: PLC0415 (slow to import)

        table = self.sample.table
        values = table.to_numpy(copy=True).reshape(self.sample.chains, -1, table.shape[1])
        return xr.DataArray(values, {"parameter": list(table)}, ("chain", "draw", "parameter"))

    @property
    def sites(self) -> dict[str, np.ndarray]:
        """The draws as site values (chain × draw, ...), for ``numpyro.infer.Predictive``."""
        sample, program = self.sample, self.sample.program
        found = {site.name: sample.values[site.name] for site in program.layout.sites}
        groups = program.description.groups if sample.sampled else ()
        return found | {x.site: sample.sampled[x.name] for x in groups if x.site}

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws, sampler statistics and observed data, as ArviZ takes them."""
        return idata.tree(self.sample, self.sample.pick(None), self.statistics)

    def to_idata(
        self,
        *,
        log_likelihood: Any = False,
        predictive: bool = False,
        draws: int | None = 1000,
        seed: int = 0,
    ) -> xr.DataTree:
        """Return `idata` for some of the draws, with further groups.

        Parameters
        ----------
        log_likelihood : bool or str
            True, or the ``by`` of `diagnostics.loo`, adds pointwise log-likelihoods.
        predictive : bool
            Adds posterior predictive draws of the observed data.
        draws : int, optional
            In all, or None for every one. Fewer are taken if a group would exceed 400 MB.
        seed : int

        Returns
        -------
        xarray.DataTree
        """
        picked, terms = (
            self.sample.pick(draws, _observed_size(self.sample) if predictive else 1),
            None,
        )
        check_count("seed", seed, 0)
        if log_likelihood:
            by = None if log_likelihood is True else log_likelihood
            terms = pointwise.log_likelihood(self.sample, by, picked.size)
            picked = terms.picked
        return idata.tree(
            self.sample, picked, self.statistics, pointwise=terms, seed=seed if predictive else None
        )

    def summary(self, **options: Any) -> pd.DataFrame:
        """Return ArviZ's table, one row for each label. Options go to ``arviz_stats.summary``."""
        import arviz_stats  # noqa: PLC0415 (slow to import)

        # Independent draws have no chains to diagnose.
        kind = "stats" if self.method == NORMAL else "all"
        options = {"round_to": "none", "ci_prob": 0.95, "kind": kind} | options
        with use_standard_config():
            if options.keys() & {"var_names", "fmt"}:
                return arviz_stats.summary(self.draws.to_dataset("parameter"), **options)
            # One variable is much faster than many.
            table = arviz_stats.summary(self.draws.to_dataset(name="draws"), **options)
        return pd.DataFrame(table).set_axis(self.sample.table.columns)

    def random_effects(self, level: float = 0.95) -> pd.DataFrame:
        """Return the ``mean``, ``sd``, ``lower`` and ``upper`` by group, level and effect.

        A formula model's are deviations from the population's mean. A hand-written model's are
        its latent and deterministic sites in the plates of its latents.
        """
        sample, program = self.sample, self.sample.program
        if program.description.groups:
            flat = np.hstack([x.reshape(len(x), -1) for x in sample.effects.values()])
            return intervals.table(flat, sample.effect_index, level)
        plates, tables = (
            {x for site in program.layout.sites for x in program.dims[site.name][:1]},
            [],
        )
        for name, x in sample.values.items():
            for plate in plates.intersection(program.dims[name][:1]):
                index = modes.index(
                    plate, range(x.shape[1]), sites.element_labels(name, x.shape[2:])
                )
                tables.append(intervals.table(x.reshape(len(x), -1), index, level))
        if not tables:
            raise ModelError("These draws have no random effects.")
        return pd.concat(tables)

    def predict(
        self,
        newdata: Any = None,
        *,
        conditional: bool | None = None,
        level: float = 0.95,
        draws: int | None = 400,
        **options: Any,
    ) -> pd.DataFrame:
        """Return the posterior mean of `Fit.predict`, with intervals from some of the draws.

        Its ``"mean"``, ``"lower"`` and ``"upper"`` are each shaped like a fit's predictions.
        """
        model = self.model
        if hasattr(model, "predicting"):
            model, newdata = model.predicting(newdata), None
        predict, given = method_of(model, "predict"), is_conditional(model, conditional)
        picked = self.sample.pick(draws, predict(self.params, newdata, **options).size)
        each = self.sample.each(picked, given)
        results = (predict(params, newdata, **effects, **options) for params, effects in each)
        return pd.concat(intervals.like(results, level), axis=1)

    def simulate(
        self, newdata: Any = None, *, conditional: bool | None = None, seed: int = 0, **options: Any
    ) -> Any:
        """Return outcomes as `Fit.simulate` does, at one draw that ``seed`` chooses."""
        simulate, given = method_of(self.model, "simulate"), is_conditional(self.model, conditional)
        check_count("seed", seed, 0)
        draw = np.random.default_rng([seed, 2]).integers(len(self.sample.table), size=1)
        ((params, effects),) = self.sample.each(draw, given)
        return simulate(params, newdata, seed=seed, **effects, **options)

    def _report(self) -> Summary:
        description, (chains, draws, _) = self.sample.program.description, self.draws.shape
        facts = {**description.facts, "Likelihood": self.approximation}
        has_deciders = (
            description.terms is not None and description.terms.units.clusters is not None
        )
        if has_deciders and self.method != NORMAL and not self.sample.program.composite:
            facts["Repeated choices"] = (
                "count as independent; fit_mle clusters its errors by id, and random= models "
                "their dependence"
            )
        if self.checked_with is not None:
            facts["Checked with"] = f"{self.checked_with}: means within {self.shift:.2f} SD"
        facts["Draws"] = f"{chains} × {draws}" + (
            f" in {self.seconds:.1f} s" if self.seconds else ""
        )
        table = self.summary().drop(columns=["mcse_mean", "mcse_sd"], errors="ignore")
        return Summary(
            f"{description.title}, sampled by {self.method}", facts, table, self.problems
        )

    def __repr__(self) -> str:
        """Show the summary."""
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def _observed_size(sample: Sample) -> int:
    return max(1, sum(x.size for x in predictive.observed(sample.program).values()))


def prior_predictive(
    model: Callable, /, *args: Any, draws: int = 500, seed: int = 0, **kwargs: Any
) -> xr.DataTree:
    """Draw parameters from a model's priors, and data from the model.

    Parameters
    ----------
    model : callable
    *args, **kwargs
        The model's arguments, with its observations, which set the shapes.
    draws : int
        Fewer are kept if the data would exceed 400 MB.
    seed : int

    Returns
    -------
    xarray.DataTree
        With the groups ``prior``, ``prior_predictive`` and ``observed_data``.
    """
    sample = sources.from_prior(model, args, kwargs, draws, seed)
    return idata.tree(
        sample, sample.pick(None, _observed_size(sample)), {}, group="prior", seed=seed
    )
