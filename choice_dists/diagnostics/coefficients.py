"""Several results' estimates in one table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError
from choice_dists.diagnostics.inputs import named
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.fit import Fit

_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"}
)
#: A column that needs more decimals than this has not been rounded.
_MAX_DECIMALS = 8


def _choose_format(column: pd.Series, min_decimals: int) -> Callable[[float], str]:
    """Format a rounded column with its decimals, and any other with four significant digits."""
    values = column.dropna().to_numpy()
    for decimals in range(max(min_decimals, 0), _MAX_DECIMALS + 1):
        if np.allclose(values.round(decimals), values, 1e-14, 0):
            return f"{{:z.{decimals}f}}".format
    return "{:#.4g}".format


class LatexTable(pd.DataFrame):
    """A DataFrame whose ``to_latex`` writes its labels as text, and leaves gaps blank."""

    @property
    def _constructor(self) -> type:
        return LatexTable

    def round(self, decimals: Any = 0, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """Round as pandas does, and record ``decimals`` so that LaTeX keeps trailing zeros."""
        table = super().round(decimals, *args, **options)
        table.attrs["decimals"] = decimals if isinstance(decimals, int) else 0
        return table

    def to_latex(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """Render the table, with the options of ``pandas.DataFrame.to_latex``."""
        table = pd.DataFrame(self)
        if options.pop("escape", True):

            def text(label: Any) -> Any:
                return label and str(label).translate(_LATEX)

            table = table.rename(index=text, columns=text).rename_axis(index=text, columns=text)
        defaults: dict[str, Any] = {"na_rep": "", "multicolumn_format": "c"}
        if "float_format" not in options:
            defaults["float_format"] = "%#.4g"
            defaults["formatters"] = {
                label: _choose_format(column, self.attrs.get("decimals", 0))
                for label, column in table.select_dtypes("float").items()
            }
        return table.to_latex(*args, escape=False, **defaults | options)


def coefficient_table(results: Any) -> pd.DataFrame:
    """Set estimates and standard errors side by side, whatever the criteria.

    Parameters
    ----------
    results : dict or list of Fit or Posterior

    Returns
    -------
    DataFrame with a row for each label
        Each result has an ``estimate`` and an ``se``. A fixed parameter has no error, and one
        that a model lacks has neither. Its ``to_latex()`` escapes the labels, and keeps the
        decimals of ``round``.
    """
    columns = {}
    for name, result in named(results).items():
        if not isinstance(result, Fit | Posterior):
            raise ModelError(f"{name!r} is a {type(result).__name__}, not a Fit or a Posterior.")
        columns[name, "estimate"] = pd.concat([result.params, result.fixed])
        columns[name, "se"] = result.se
    # What is estimated anywhere comes before what is only ever fixed.
    order = [
        x
        for kind in ("se", "estimate")
        for (_, k), y in columns.items()
        if k == kind
        for x in y.index
    ]
    return LatexTable(columns, pd.Index(dict.fromkeys(order), name="parameter"))
