"""Plots of sampling distributions and of parameter recovery."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from choice_dists.core.errors import ModelError
from choice_dists.diagnostics import figures
from choice_dists.diagnostics.asymptotics import skewness
from choice_dists.diagnostics.inputs import chosen
from choice_dists.diagnostics.refits import Refits


def _theory(refits: Refits) -> pd.DataFrame:
    """Return the standard errors at the truth, with the skewness and bias where those apply."""
    if refits.method == "simulated data":
        with suppress(ModelError):
            return skewness(refits.fit, refits.truth.iloc[0], simulate=refits.simulate)
    return refits.errors.median().to_frame("se")


def _plot_distribution(axes: Any, estimates: pd.Series, truth: float, theory: pd.Series) -> None:
    low, high = estimates.quantile([0.001, 0.999])
    x, bins = np.linspace(low, high, 200), int(np.clip(np.sqrt(len(estimates)), 10, 50))
    axes.hist(estimates, bins, range=(low, high), density=True, color="0.8", label="Refits")
    axes.plot(x, stats.norm.pdf(x, truth, theory["se"]), "--", color="C0", label="Normal")
    if "skewness" in theory:
        corrected = stats.pearson3(theory["skewness"], truth + theory["bias"], theory["se"])
        axes.plot(x, corrected.pdf(x), color="C1", label="Corrected")
    axes.axvline(truth, color="black", linewidth=0.8, label="Truth")
    axes.set(yticks=[], xlabel="Estimate")


def plot_refits(refits: Refits, parameters: Any = None) -> Any:
    """Plot the estimates' sampling distributions, or estimates against truths that vary.

    A histogram comes with the normal curve, and, where `skewness` applies, with the gamma curve
    that has the predicted bias and skewness.

    Parameters
    ----------
    refits : Refits
    parameters : str or sequence of str, optional
        Labels; by default all.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not isinstance(refits, Refits):
        raise ModelError("This takes the result of monte_carlo or bootstrap.")
    labels = chosen(parameters, refits.estimates.columns, "parameters=")
    if refits.varies:
        figure, panels = figures.grid(labels, "Estimate")
        for axes, label in zip(panels, labels, strict=True):
            axes.plot(refits.truth[label], refits.estimates[label], ".", alpha=0.6)
            axes.axline([refits.truth[label].mean()] * 2, slope=1, color="black", linewidth=0.8)
            axes.set_xlabel("Truth")
    else:
        draws, theory, truth = refits.draws, _theory(refits), refits.truth.iloc[0]
        figure, panels = figures.grid(labels, "Density")
        for axes, label in zip(panels, labels, strict=True):
            _plot_distribution(axes, draws[label], truth[label], theory.T[label])
        figures.legend(figure, figures.labelled(panels[0]))
    counts = refits.counts
    figure.suptitle(
        f"{counts.sum()} refits to {refits.method}: {counts['boundary']} on a boundary, "
        f"{counts['failed']} failed",
        fontsize="medium",
    )
    return figure
