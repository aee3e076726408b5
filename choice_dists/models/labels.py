"""Comparison of labels across dtypes and Unicode forms."""

import datetime
import numbers
import re
import unicodedata
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([t ][\d:.+z-]+)?")
_BOOLEANS = {"false": 0, "true": 1}


def text(label: Any) -> str:
    """Write a label as users do, so that 1 and 1.0 are the same."""
    whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label)) if whole else str(label)


def normalize_label(label: str) -> str:
    """Return ``label`` in Unicode form NFKC, without zero-width and other format characters."""
    if label.isascii():
        return label
    characters = unicodedata.normalize("NFKC", label)
    return "".join(x for x in characters if unicodedata.category(x) != "Cf")


def parse_label(label: Any) -> Hashable:
    """Return the number or the time that ``label`` stands for, or else its normalized text."""
    name = normalize_label(text(label))
    lowercase = name.strip().casefold()
    if _NUMBER.fullmatch(lowercase):
        return Decimal(lowercase)
    if _ISO_DATE.fullmatch(lowercase):
        time = pd.to_datetime(name, errors="coerce", format="ISO8601")
        return name if pd.isna(time) else time
    return _BOOLEANS.get(lowercase, name)


def _make_keys(labels: pd.Index, *, parse_text: bool) -> list[Hashable]:
    """Return the values by which ``labels`` are compared. Text is parsed if ``parse_text``."""
    # A float32 scalar prints as 0.1, and as 0.10000000149 once it is a Python float.
    scalars = labels.to_numpy() if labels.dtype.kind == "f" else labels
    return [
        normalize_label(x) if isinstance(x, str) and not parse_text else parse_label(x)
        for x in scalars
    ]


def _has_typed_labels(labels: pd.Index) -> bool:
    return any(isinstance(x, numbers.Number | np.bool_ | datetime.date) for x in labels)


def match_labels(known: pd.Index, labels: pd.Index) -> np.ndarray:
    """Return the index of each of ``labels`` among the distinct labels ``known``, or -1.

    Equal text matches first. Other labels match by value: True is 1, and the number 7 is the text
    "7.0" or "007". Two texts match only if they are equal after Unicode normalization. A value
    that several known labels share matches none of them.
    """
    by_name = {text(label): index for index, label in enumerate(known)}
    indices = np.array([by_name.get(text(label), -1) for label in labels], int)
    if (is_unmatched := indices < 0).any():
        unmatched = labels[is_unmatched]
        parse_text = _has_typed_labels(known) or _has_typed_labels(unmatched)
        by_key: dict[Hashable, int] = {}
        for index, key in enumerate(_make_keys(known, parse_text=parse_text)):
            by_key[key] = -1 if key in by_key else index
        keys = _make_keys(unmatched, parse_text=parse_text)
        indices[is_unmatched] = [by_key.get(key, -1) for key in keys]
    return indices
