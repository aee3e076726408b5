"""The one order of pointwise results, which ArviZ pairs by position."""

from contextlib import suppress

import numpy as np
import pandas as pd


def _get_sort_key(labels: pd.Index) -> np.ndarray:
    """Return numbers for labels that all spell numbers, times as they are, and otherwise text."""
    values = np.asarray(labels)
    if values.dtype.kind in "biufMm":
        return values
    text = values.astype(str)
    with suppress(ValueError):
        return pd.to_numeric(text)
    return text


def argsort_labels(index: pd.Index) -> np.ndarray:
    """Return the positions that sort ``index``, whatever its dtype or its categories' order.

    Repeated labels identify nothing, so such an index keeps its order.
    """
    if index.has_duplicates:
        return np.arange(len(index))
    keys: list[np.ndarray] = []
    for level in map(index.get_level_values, range(index.nlevels)):
        key = _get_sort_key(level)
        # Text such as "1" and "01" spells one number.
        keys += [key, np.asarray(level, str)] if level.dtype.kind == "O" else [key]
    return np.lexsort(keys[::-1])


def argsort_copies(index: pd.Index, rows: np.ndarray) -> np.ndarray:
    """Return the positions that sort ``index``, where equal ``rows`` are copies of one label."""
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    ranks = np.argsort(argsort_labels(index[first]))
    return np.argsort(ranks[inverse], kind="stable")
