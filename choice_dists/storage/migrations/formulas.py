"""Migrations of saved fits: the order in time of trials and occasions."""

import re
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError
from choice_dists.models import table
from choice_dists.models.time_order import has_plain_order


def _is_in_formula(name: Any, arguments: dict[str, Any]) -> bool:
    formulas = [arguments.get("formula") or "", *(arguments.get("formulas") or {}).values()]
    return any(re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", x) for x in formulas)


def _declare_order(values: pd.Series, is_term: bool) -> pd.Series | None:
    """Return ``values`` as an ordered categorical in format 1's order, unless that is implied."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.as_ordered()
    if is_term or values.dtype.kind in "biufMm":  # A term's reference level must not change.
        return None
    try:
        ranks = table.sequence(values, strict=True)
    except DataError:  # Format 1 did not need this order either.
        return None
    categories = values.iloc[np.unique(ranks, return_index=True)[1]]
    if has_plain_order([table.text(x) for x in categories]):
        return None
    return values.astype(pd.CategoricalDtype(categories, ordered=True))


def migrate_format_1(record: dict[str, Any]) -> None:
    """Change a decoded format 1 ``record`` in place to format 2.

    Format 1 ordered ``trial=`` and ``occasion=`` by the categories of any categorical, and text
    by its numbers from left to right. In format 2 an ordered categorical states that order.
    """
    model = record["model"]
    arguments = model.get("arguments", {})
    name = arguments.get("trial", arguments.get("occasion"))
    if name is None or not table.has(data := model["data"], name):
        return
    values = _declare_order(table.column(data, name), _is_in_formula(name, arguments))
    if values is not None:
        data[name] = values.array  # A column takes precedence over an index level of its name.
