"""A fit's summary, for a terminal or a notebook."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

import pandas as pd

from choice_dists.core.text import aligned

_FORMATS = {"z": "{:.2f}".format, "p": "{:.3f}".format, "se": "{:#.4g}".format}
_FORMATS |= {"r_hat": "{:.3f}".format, "ess_bulk": "{:.0f}".format, "ess_tail": "{:.0f}".format}
_FORMATS |= dict.fromkeys(["skewness", "below", "above", "correlation"], "{:.3f}".format)


@dataclass(frozen=True, repr=False)
class Summary:
    """A fit's statistics and estimates.

    Attributes
    ----------
    title : str
    facts : mapping from str to str
    table : pandas.DataFrame of shape (k, 6)
        The columns are estimate, se, z, p, lower and upper.
    problems : tuple of str
    """

    title: str
    facts: Mapping[str, str]
    table: pd.DataFrame
    problems: tuple[str, ...]

    def _cells(self) -> pd.DataFrame:
        cells = self.table.apply(lambda x: x.map(_FORMATS.get(str(x.name), "{:#.5g}".format)))
        return cells.where(self.table.notna(), "").rename_axis(None)

    def __repr__(self) -> str:
        """Lay the summary out as text."""
        warnings = [textwrap.fill(f"Warning: {problem}", 88) for problem in self.problems]
        with pd.option_context("display.max_colwidth", None):
            table = self._cells().to_string()
        return "\n\n".join([self.title, aligned(self.facts), table, *warnings])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{escape(name)}</th>'
            f'<td style="text-align:left">{escape(value)}</td></tr>'
            for name, value in self.facts.items()
        )
        warnings = "".join(f"<p><b>Warning:</b> {escape(text)}</p>" for text in self.problems)
        # The classes stop notebooks from typesetting labels that hold dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>'
            f"<table>{rows}</table>{self._cells().to_html()}{warnings}</div>"
        )
