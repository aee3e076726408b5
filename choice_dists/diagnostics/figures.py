"""What the plots share. Users' labels are never read as mathematics."""

from collections.abc import Iterable
from typing import Any

_COLUMNS = 4


def grid(titles: Iterable[object], ylabel: str, *, sharey: bool = False) -> tuple[Any, list[Any]]:
    """Return a figure, and a panel for each title."""
    from matplotlib import pyplot  # noqa: PLC0415 (slow to import)

    titles = list(titles)
    rows = -(-len(titles) // _COLUMNS)
    columns = -(-len(titles) // rows)
    figure, cells = pyplot.subplots(
        rows,
        columns,
        figsize=(3 + 2.8 * columns, 0.8 + 2.8 * rows),
        sharey=sharey,
        squeeze=False,
        layout="constrained",
    )
    for axes, title in zip(cells.flat, titles, strict=False):
        axes.set_title(str(title), parse_math=False)
        axes.locator_params("x", nbins=5)
    for axes in cells.flat[len(titles) :]:
        axes.remove()
    for axes in cells[:, 0]:
        axes.set_ylabel(ylabel)
    return figure, list(cells.flat[: len(titles)])


def legend(figure: Any, lines: dict[str, Any]) -> None:
    """Name some lines beside the panels."""
    # Matplotlib would hide a name that starts with an underscore.
    box = figure.legend(
        lines.values(), ["x"] * len(lines), loc="outside right center", frameon=False
    )
    for text, name in zip(box.get_texts(), lines, strict=True):
        text.set(text=name, parse_math=False)


def labelled(axes: Any) -> dict[str, Any]:
    """Return a panel's labelled lines, by label."""
    return dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
