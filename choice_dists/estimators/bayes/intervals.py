"""Means and equal-tailed intervals of anything computed at draws."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import check_level


def ends(draws: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Return the ``lower`` and ``upper`` ends (...) of the central share of draws (S, ...)."""
    check_level(level)
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return {"lower": lower, "upper": upper}


def table(draws: np.ndarray, index: pd.Index, level: float) -> pd.DataFrame:
    """Tabulate draws (S, n): their ``mean``, ``sd``, ``lower`` and ``upper``."""
    return pd.DataFrame(
        {"mean": draws.mean(0), "sd": draws.std(0, ddof=1), **ends(draws, level)}, index
    )


def like(results: Iterable[Any], level: float) -> dict[str, Any]:
    """Return the ``mean``, ``lower`` and ``upper`` of Series or DataFrames, in their shape."""
    check_level(level)
    draws = []
    for result in results:
        draws.append(result.to_numpy(float))
    summaries = {"mean": np.mean(draws, 0), **ends(np.array(draws), level)}
    return {name: type(result)(x, *result.axes) for name, x in summaries.items()}
