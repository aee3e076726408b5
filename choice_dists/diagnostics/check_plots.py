"""Plots of predictive checks."""

from typing import Any

import numpy as np
import pandas as pd

from choice_dists.diagnostics import figures
from choice_dists.diagnostics.checks import predictive_check

#: The labels of the two axes, by the last level of a check's index.
_AXES = {
    "category": ("", "Share"),
    "predicted": ("Predicted probability", "Share"),
    "trial": ("Trial", "Share"),
    "quantile": ("Quantile", "Response time (s)"),
}


def _plot_shares(axes: Any, table: pd.DataFrame) -> None:
    x = np.arange(len(table))
    axes.vlines(x, table["lower"], table["upper"], "C0", linewidth=14, alpha=0.3)
    axes.plot(x, table["mean"], "_", color="C0", markersize=14)
    axes.plot(x, table["observed"], "o", color="black", markersize=5)
    axes.set_xticks(x, map(str, table.index.get_level_values(-1)), parse_math=False)
    axes.set_xlim(-0.6, len(x) - 0.4)


def _plot_curves(axes: Any, table: pd.DataFrame) -> dict[str, Any]:
    """Draw each category's curve; return the lines by name."""
    lines, (codes, names) = {}, pd.factorize(table.index.get_level_values(-2))
    for code, name in enumerate(names):
        own, colour = table[codes == code], f"C{code}"
        x = own.index.get_level_values(-1)
        axes.fill_between(x, own["lower"], own["upper"], color=colour, alpha=0.25, linewidth=0)
        (lines[str(name)],) = axes.plot(x, own["mean"], color=colour, linewidth=1.2)
        axes.plot(x, own["observed"], "o", color=colour, markersize=4)
    return lines


def plot_predictive_check(
    result: Any,
    kind: str | None = None,
    *,
    by: str | None = None,
    level: float = 0.95,
    **options: Any,
) -> Any:
    """Plot a `predictive_check`: the data as dots, over the replicates' means and intervals.

    Parameters
    ----------
    result, kind, by, level, **options
        As in `predictive_check`. Each level of ``by`` gets a panel, as do each
        category's residuals.

    Returns
    -------
    matplotlib.figure.Figure
    """
    table = predictive_check(result, kind, by=by, level=level, **options)
    split = [0] * (by is not None) + [table.index.nlevels - 2] * (kind == "residuals")
    names, panels = [table.index.names[k] for k in split], {"": table}
    if split:
        groups = table.groupby([table.index.get_level_values(k) for k in split], sort=False)
        panels = {", ".join(map("{} = {}".format, names, key, strict=True)): x for key, x in groups}
    last, lines = str(table.index.names[-1]), {}
    xlabel, ylabel = _AXES.get(last, (options.get("against"), ""))
    ylabel = "Observed - predicted share" if kind == "residuals" else ylabel
    figure, grid = figures.grid(panels, ylabel, sharey=True)
    for axes, own in zip(grid, panels.values(), strict=True):
        if last == "category":
            _plot_shares(axes, own)
        else:
            lines = _plot_curves(axes, own)
        axes.set_xlabel(xlabel, parse_math=False)
    if lines and kind != "residuals":
        figures.legend(figure, lines)
    title = f"Dots are the data. Bands hold {level:.0%} of the replicates."
    if table.attrs["one_step_ahead"]:
        title += "\nReplicates are one step ahead: each trial follows the observed history."
    figure.suptitle(title, fontsize="medium")
    return figure


def plot_calibration(result: Any, **options: Any) -> Any:
    """Plot each category's observed share against its predicted probability.

    Parameters
    ----------
    result, **options
        As in `predictive_check`, such as ``newdata=`` or ``by=``.

    Returns
    -------
    matplotlib.figure.Figure
    """
    return plot_predictive_check(result, "calibration", **options)


def plot_residuals(result: Any, against: str | None = None, **options: Any) -> Any:
    """Plot each category's mean residual, in bins of its prediction or of a column.

    Parameters
    ----------
    result, against, **options
        As in `predictive_check`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    return plot_predictive_check(result, "residuals", against=against, **options)
