"""A plot of a learner's values."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from choice_dists.core.errors import ModelError, listing
from choice_dists.diagnostics.learners import learner_of, value_trace
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.models import table


def _select_state_columns(columns: Sequence[str], state_name: str | None) -> list[str]:
    """Return the trace's ``columns`` for ``state_name``, such as q1 and q2, or q[0] and q[1]."""
    stem = state_name or re.sub(r"(1|\[.*\])$", "", columns[0])
    selected = [x for x in columns if re.fullmatch(rf"{re.escape(stem)}(\d+|\[.*\])", x)]
    if not selected:
        raise ModelError(f"The trace has no columns for values={stem!r}: {listing(columns, 20)}.")
    return selected


def plot_value_trace(
    result: Any, subjects: Sequence[Any] | None = None, values: str | None = None
) -> Any:
    """Plot subjects' values and prediction errors, trial by trial.

    Dotted lines separate sessions.

    Parameters
    ----------
    result : Fit, Posterior or numpyro.infer.MCMC
    subjects : sequence of ids, optional
        By default the first three.
    values : str, optional
        The part of the state to show, such as ``"q"``. By default the rule's first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    from matplotlib import pyplot  # noqa: PLC0415 (slow to import)

    result, model = learner_of(result)
    trace, trials = value_trace(result), model.trials
    columns = _select_state_columns(trace.columns.drop(trials.columns.keys), values)
    labels = columns
    if len(columns) == len(model.options) and table.as_numbers(model.options) is None:
        names = trials.levels["choice"].names
        labels = [x if "[" in x else f"{x} ({y})" for x, y in zip(columns, names, strict=True)]
    chosen = trials.subjects.values[:3] if subjects is None else subjects
    codes = [trials.subjects.position(subject, "subjects=") for subject in chosen]
    figure, axes = pyplot.subplots(
        2, len(codes), figsize=(1.5 + 3.5 * len(codes), 4.5), sharex="col", sharey="row",
        squeeze=False, height_ratios=(2, 1), layout="constrained",
    )  # fmt: skip
    lines, markers = [], []
    for code, (top, bottom) in zip(codes, axes.T, strict=True):
        indices = trials.sequences.padded(np.array([code]), trials.sequences.lengths[code])[0][0]
        rows = trace.iloc[indices]
        time = np.arange(1, len(rows) + 1)
        session_starts = np.flatnonzero(trials.history[0][indices] == 1)
        # NaN between sessions breaks the lines, since the state does not carry over.
        insert_gaps = partial(np.insert, obj=session_starts[1:], values=np.nan, axis=0)
        line_time = insert_gaps(time.astype(float))
        lines = top.plot(line_time, insert_gaps(rows[columns].to_numpy(float)), linewidth=1.2)
        for name, line in zip(columns, lines, strict=True) if isinstance(result, Posterior) else ():
            band = (insert_gaps(rows[f"{name}_{end}"].to_numpy()) for end in ("lower", "upper"))
            top.fill_between(line_time, *band, color=line.get_color(), alpha=0.25, linewidth=0)
        for start, panel in product(session_starts[1:], (top, bottom)):
            markers = [panel.axvline(start + 0.5, color="black", linestyle=":", linewidth=1)]
        top.set_title(f"{trials.columns.id} {trials.subjects.names[code]}", parse_math=False)
        bottom.vlines(time, 0, rows.get("pe", np.nan), color="0.4", linewidth=0.8)
        bottom.set_xlabel("Trial")
    axes[0, 0].set_ylabel("Value before the choice")
    axes[1, 0].set_ylabel("Prediction error")
    labels = labels + [f"New {trials.columns.session}"] * len(markers)
    figure.legend(lines + markers, labels, loc="outside right upper", frameon=False)
    return figure
