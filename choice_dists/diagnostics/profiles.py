"""Profile-likelihood intervals and plots."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator
from tqdm import tqdm

from choice_dists.core.errors import ModelError, check_level, listing
from choice_dists.diagnostics import figures
from choice_dists.diagnostics.inputs import chosen, require_fit
from choice_dists.estimators import linalg, wald
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.geometry.profile import Profile
from choice_dists.estimators.preparation import prepared


def _inflation(fit: Fit, labels: list[str]) -> pd.Series:
    """Return each variance over the Hessian's, which calibrates a deviance that needs it."""
    if (robust := fit.calibrated) is None:
        return pd.Series(1.0, labels)
    naive = np.vecdot(fit.jacobian @ linalg.inverse(fit.curvature.hessian), fit.jacobian)
    inflation = (robust.se**2 / naive)[labels]
    if inflation.hasnans:
        raise ModelError(
            f"On a boundary, sandwich errors cannot calibrate the profile of "
            f"{listing(inflation.index[inflation.isna()])}. Use bootstrap, or name others."
        )
    return inflation


def _compute_cutoffs(fit: Fit, level: float) -> pd.Series:
    """Return the root deviance (k,) at which each parameter's interval ends."""
    degrees = (fit.calibrated or fit).degrees_of_freedom
    return pd.Series(wald.compute_critical_values(level, degrees), degrees.index)


def _profiles(fit: Fit, parameters: Any, level: float) -> tuple[pd.DataFrame, list[pd.Series]]:
    """Return the intervals, and each parameter's deviances by its value."""
    check_level(level)
    require_fit(fit, "profile", mle=True)
    labels = chosen(parameters, fit.params.index, "parameters=")
    inflation, cutoffs, ends, curves = _inflation(fit, labels), _compute_cutoffs(fit, level), [], []
    with prepared(*fit.setting) as problem:
        objective = problem.objective(fit.approximation)
        checker = problem.objective(fit.checked_with or fit.approximation)
        peak, hessian = checker.evaluate(fit.point.position), fit.curvature.hessian
        for label in tqdm(labels, "Profiles", unit=" parameters", delay=10):
            row = list(problem.labels).index(label)
            walk = Profile(problem, objective, checker, peak, hessian, row, inflation[label])
            ends.append([walk.end(sign, cutoffs[label]) for sign in (-1, 1)])
            curves.append(pd.Series(walk.deviances).sort_index())
    table = fit.params.loc[labels].to_frame()
    table[["lower", "upper"]] = ends
    return table, curves


def profile(fit: Fit, parameters: Any = None, *, level: float = 0.95) -> pd.DataFrame:
    """Return profile-likelihood intervals, which stay within each parameter's range.

    With sandwich or clustered errors, the deviance is scaled to agree with them, and its cutoff
    has their degrees of freedom.

    Parameters
    ----------
    fit : Fit
        From `fit_mle`. It may lie on a boundary.
    parameters : str or sequence of str, optional
        Labels; by default all.
    level : float

    Returns
    -------
    DataFrame with a row for each parameter
        The ``estimate``, and the ``lower`` and ``upper`` ends. An end is the parameter's bound,
        or infinite, if the likelihood does not fall far enough on that side.
    """
    return _profiles(fit, parameters, level)[0]


def plot_profile(fit: Fit, parameters: Any = None, *, level: float = 0.95) -> Any:
    """Plot each parameter's profile deviance against the parabola of its Wald interval.

    Parameters
    ----------
    fit, parameters, level
        As in `profile`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    table, curves = _profiles(fit, parameters, level)
    cutoffs = _compute_cutoffs(fit, level)[table.index] ** 2
    figure, panels = figures.grid(table.index, "Deviance", sharey=True)
    for axes, curve, (label, row) in zip(panels, curves, table.iterrows(), strict=True):
        values = curve.index.to_numpy()
        x = np.linspace(values[0], values[-1], 200)
        roots = PchipInterpolator(values, np.sign(values - row["estimate"]) * np.sqrt(curve))
        axes.plot(x, roots(x) ** 2, color="C0", label="Profile")
        parabola = ((x - row["estimate"]) / fit.se[str(label)]) ** 2
        axes.plot(x, parabola, "--", color="0.4", linewidth=1, label="Wald")
        ends = np.clip([row["lower"], row["upper"]], x[0], x[-1])
        cutoff = cutoffs[str(label)]
        axes.plot(ends, [cutoff] * 2, color="C1", marker="|", label=f"{100 * level:g}% interval")
        axes.set_ylim(0, 1.5 * cutoffs.max())
    figures.legend(figure, figures.labelled(panels[0]))
    return figure
