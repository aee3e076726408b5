"""The functions that a formula may call, and our spelling of the R functions that it may not."""

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, C


def _compute_log(x: Any, base: float | None = None) -> Any:
    """Return the logarithm of ``x``. The second argument of ``np.log`` is its output array."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _make_factor(x: Any, levels: Any = None) -> Any:
    return C(x, levels=levels)


def _select_values(test: Any, yes: Any, no: Any) -> pd.Series:
    return pd.Series(np.where(test, yes, no))


#: Functions that formulaic lacks or defines otherwise than R. Its ``exp10(x)`` is ``x**10``.
ADDED_FUNCTIONS = {
    "log": _compute_log,
    "exp10": lambda x: 10.0**x,
    "factor": _make_factor,
    "ifelse": _select_values,
    "c": lambda *values: list(values),
    "pmin": lambda *columns: reduce(np.minimum, columns),
    "pmax": lambda *columns: reduce(np.maximum, columns),
    "ceiling": np.ceil,
    "asinh": np.arcsinh,
    **{
        name: getattr(np, name)
        for name in ("sqrt", "log1p", "expm1", "floor", "trunc", "sign", "sin", "cos", "tanh")
    },
}
FUNCTIONS = TRANSFORMS | ADDED_FUNCTIONS

_CENTERING = "write center(x) or scale(x), or compute the term as a column"
_CONVERSION = "write I(x > 1) for a comparison, or convert the column with pd.to_numeric"
#: What to do instead of using each of R's functions and operators.
R_REMEDIES = {
    "offset": "add x as a term, and fix its coefficient by its label, as in fixed={'x': 1}",
    "relevel": "write C(x, Treatment('reference'))",
    "ordered": "write C(x), or C(x, contr.poly) for polynomial contrasts",
    "as.ordered": "write C(x), or C(x, contr.poly) for polynomial contrasts",
    "as.character": "write C(x)",
    "as.numeric": _CONVERSION,
    "as.integer": _CONVERSION,
    "as.double": _CONVERSION,
    "as.logical": "write I(x != 0)",
    "is.na": "compute a column with .isna(), and fill the missing values",
    "cut": "compute a column with pd.cut",
    "interaction": "write C(a) * C(b)",
    "ns": "write cr(x, df=3, constraints='center') for a natural cubic spline",
    "s": "write bs(x, df=4) for an unpenalized spline",
    "mean": _CENTERING,
    "median": _CENTERING,
    "sd": _CENTERING,
    "%in%": "write I(x.isin([1, 2]))",
    "%%": "write I(x % 2)",
    "%/%": "write I(x // 2)",
    "!": "write I(x == 0), or I(~(x > 1)) for a comparison",
    "&&": "write I((x > 1) & (z > 1))",
    "||": "write I((x > 1) | (z > 1))",
    "$": "write the column's name alone, in backticks if it contains a $",
}
