"""Estimates from many simulated or resampled data sets."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from choice_dists.core.errors import ModelError
from choice_dists.estimators import wald
from choice_dists.estimators.bayes import intervals
from choice_dists.estimators.covariance import cluster_copies
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.resampling.study import BOUNDARY, CONVERGED, FAILED
from choice_dists.estimators.summary import Summary

RESAMPLED = "resampled data"
#: With fewer clusters, 95% percentile intervals of even a normal mean cover under 92%.
_MIN_CLUSTER_COUNT = 15


@dataclass(frozen=True, eq=False, repr=False)
class Refits:
    """R refits of one model.

    Attributes
    ----------
    fit : Fit
        The fit whose settings they share.
    method : str
        Where the data sets came from.
    truth, estimates, errors : pandas.DataFrame of shape (R, k)
        The values that each data set came from, and its estimates and standard errors. A failed
        refit's are NaN, as is the error of an estimate on a boundary.
    degrees_of_freedom : pandas.DataFrame of shape (R, k)
        Of each estimate's t reference, or infinite.
    status : pandas.Series of length R
        "converged", "boundary" or "failed".
    reasons : pandas.Series
        What was wrong with those that did not simply converge.
    simulate : callable or None
    seconds : float
    """

    fit: Fit
    method: str
    truth: pd.DataFrame
    estimates: pd.DataFrame
    errors: pd.DataFrame
    degrees_of_freedom: pd.DataFrame
    status: pd.Series
    reasons: pd.Series
    simulate: Any
    seconds: float

    @property
    def counts(self) -> pd.Series:
        """How many refits converged, ended on a boundary, and failed."""
        return self.status.value_counts().reindex([CONVERGED, BOUNDARY, FAILED], fill_value=0)

    @property
    def problems(self) -> tuple[str, ...]:
        """What failed refits, or too few clusters, mean for the results."""
        problems = []
        if len(failed := self.reasons[self.status == FAILED]):
            problems.append(
                f"{len(failed)} of {len(self.status)} refits failed, and the statistics describe "
                f"only the others. The commonest reason: {failed.mode().iloc[0]}"
            )
        if self.method == RESAMPLED and self.fit.is_corrected and self.fit.units is not None:
            count = cluster_copies(self.fit.units, self.fit.unit_groups).sum()
            if count < _MIN_CLUSTER_COUNT:
                problems.append(
                    f"Resampling {count:g} clusters gives errors and percentile intervals that are "
                    "too small. The fit's own confint() has a small-sample correction."
                )
        return tuple(problems)

    @property
    def varies(self) -> bool:
        """Whether the truth differs between data sets, as in a recovery study."""
        return bool((self.truth.nunique() > 1).any())

    @property
    def draws(self) -> pd.DataFrame:
        """The estimates (R - failed, k), as draws from one sampling distribution."""
        if self.varies:
            raise ModelError("These refits have different true values. Use their summary.")
        if len(kept := self.estimates[self.status != FAILED]) < 2:
            raise ModelError(self.problems[0])
        return kept

    @property
    def se(self) -> pd.Series:
        """The estimates' standard deviations (k,), which are the bootstrap errors."""
        return self.draws.std().rename("se")

    @property
    def cov(self) -> pd.DataFrame:
        """The estimates' covariance (k, k)."""
        return self.draws.cov()

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Return percentile intervals (k, 2), in the columns ``lower`` and ``upper``."""
        return pd.DataFrame(intervals.ends(self.draws.to_numpy(), level), self.estimates.columns)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Describe the estimates' errors, for each label.

        Returns
        -------
        DataFrame with k rows
            The mean ``truth``; the errors' ``bias``, ``sd`` and ``skewness``; ``mean_se``, the
            mean standard error; and the shares of Wald intervals that lie wholly ``below`` and
            ``above`` the truth. If the truth varies, its ``correlation`` with the estimate too.
        """
        misses = self.estimates - self.truth
        critical_values = wald.compute_critical_values(level, self.degrees_of_freedom)
        # An estimate on a boundary has no error, so its interval is that one point.
        half_widths = (critical_values * self.errors).fillna(0)
        limits = wald.compute_limits(self.estimates, half_widths, *self.fit.bounds.to_numpy().T)
        is_at_truth = self.errors.isna() & (misses.abs() < 1e-2 * misses.std())
        is_below = (self.truth > limits["upper"]) & ~is_at_truth
        is_above = (self.truth < limits["lower"]) & ~is_at_truth
        table = pd.DataFrame(
            {
                "truth": self.truth.mean(),
                "bias": misses.mean(),
                "sd": misses.std(),
                "skewness": misses.skew(),
                "mean_se": self.errors.mean(),
                "below": is_below.sum() / misses.count(),
                "above": is_above.sum() / misses.count(),
            }
        )
        if self.varies:
            moving = self.truth.columns[self.truth.nunique() > 1]
            table["correlation"] = self.estimates[moving].corrwith(self.truth[moving])
        return table

    def _report(self) -> Summary:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        facts = {"Refits": f"{len(self.status)} in {self.seconds:.1f} s: {counts}"}
        return Summary(f"{self.fit.title}: {self.method}", facts, self.summary(), self.problems)

    def __repr__(self) -> str:
        """Show the counts and the summary."""
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()
