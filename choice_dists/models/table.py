"""Columns as users keep them, checked and made uniform."""

import numbers
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from choice_dists.core.errors import DataError, ModelError, listing, suggestion
from choice_dists.core.plausibility import are_plausibility_checks_enabled, skip_plausibility_checks
from choice_dists.models.frames import convert_to_pandas
from choice_dists.models.labels import match_labels, normalize_label, parse_label, text
from choice_dists.models.time_order import has_plain_order, sort_time_labels

_NUMBER_AS_TEXT = re.compile(
    r"\s*[-+−(]?[$€£]?\s*[-+]?[\d.,' \u00a0]*\d\.?(e[-+]?\d+)?\s*[%$€£)]?\s*", re.I
)
#: The most categories, levels of a term or covariance entries, each of which is a parameter.
MOST_LEVELS = 1000
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def as_frame(data: Any) -> pd.DataFrame:
    """Return a pandas, polars or Arrow table as a frame that later edits do not reach."""
    frame = convert_to_pandas(data)
    if isinstance(frame, dict):
        frame = pd.DataFrame(frame)
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"The data must be a DataFrame, not a {type(data).__name__}.")
    if len(frame) == 0:
        raise DataError("The data have no rows.")
    return frame.copy(deep=False)


def has(frame: pd.DataFrame, name: Hashable) -> bool:
    """Tell whether there is a column or an index level of this name."""
    return name is not None and (name in frame.columns or name in frame.index.names)


def column(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return a column, or else a named level of the index."""
    if not isinstance(name, Hashable):
        raise ModelError(f"Columns are given by name, not as a {type(name).__name__}.")
    if name in frame.columns:
        if isinstance(values := frame[name], pd.DataFrame):
            raise DataError(f"The data have several columns named {name!r}. Keep one.")
        return values
    if name in frame.index.names:
        return frame.index.get_level_values(name).to_series(index=frame.index, name=name)  # type: ignore[arg-type]
    for other in frame.columns:
        if (
            isinstance(other, str)
            and isinstance(name, str)
            and normalize_label(other) == normalize_label(name)
        ):
            raise DataError(
                f"The data have no column {name!a}, but have {other!a} in another Unicode form. "
                "Rename it with data.rename(columns=...)."
            )
    raise DataError(f"The data have no column {name!r}. {suggestion(name, frame.columns)}")


def rows(index: pd.Index, mask: Any) -> str:
    """Name the rows that ``mask`` selects, for a message."""
    found = index[np.asarray(mask)]
    return f"row {found[0]}" if len(found) == 1 else f"{len(found)} rows ({listing(found, 5)})"


def require_complete(values: pd.Series) -> None:
    """Refuse missing values."""
    if (missing := values.isna()).any():
        raise DataError(
            f"{values.name!r} is missing in {rows(values.index, missing)}. Fill or drop them."
        )


def as_numbers(levels: pd.Index) -> np.ndarray | None:
    """Return labels as numbers, if they all are."""
    try:
        return levels.to_numpy(dtype=float)
    except TypeError, ValueError:
        return None


def _validate_unicode(levels: pd.Index, names: pd.Index, column_name: Hashable) -> None:
    """Refuse ``levels`` whose distinct ``names`` are equal after Unicode normalization."""
    if "".join(names.tolist()).isascii():
        return
    is_duplicate = names.map(normalize_label).duplicated(keep=False)
    if is_duplicate.any():
        raise DataError(
            f"{column_name!r} has labels that differ only in their Unicode form or in invisible "
            f"characters: {', '.join(ascii(x) for x in levels[is_duplicate][:6])}. Make them the "
            "same, such as with .str.normalize('NFKC'), or clearly different."
        )


@dataclass(frozen=True)
class Levels:
    """The distinct values of a column: in categorical order, else sorted, numbers as numbers."""

    values: pd.Index
    anonymous: bool = False
    declared: bool = False

    @classmethod
    def encode(cls, values: pd.Series, *, declared: bool = False) -> tuple[np.ndarray, Levels]:
        """Return each row's code and the levels. ``declared`` keeps unused categories."""
        require_complete(values)
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values if declared else values.cat.remove_unused_categories()
            codes, levels = values.cat.codes.to_numpy(int), values.cat.categories
        else:
            codes, levels = pd.factorize(values)
            sortable = levels.dtype.kind in "biufMm"
            key = levels if sortable else as_numbers(levels)
            order = np.argsort(levels.map(text) if key is None else key, kind="stable")
            codes, levels = np.argsort(order)[codes], levels[order]
        if levels.dtype.kind not in "biufMm":
            plain = pd.Index([text(level).strip().casefold() for level in levels])
            if plain.has_duplicates:
                twins = [repr(x) for x in levels[plain.duplicated(keep=False)][:6]]
                raise DataError(
                    f"{values.name!r} has labels that differ only by case, space or type: "
                    f"{', '.join(twins)}. Make them the same, or clearly different."
                )
            if are_plausibility_checks_enabled():
                _validate_unicode(levels, plain, values.name)
            if "" in plain:
                blank = rows(values.index, codes == plain.get_loc(""))
                raise DataError(f"{values.name!r} is blank in {blank}. Fill or drop them.")
        return codes, cls(
            levels.rename(values.name), declared=isinstance(values.dtype, pd.CategoricalDtype)
        )

    @property
    def names(self) -> list[str]:
        """The levels as they appear in labels and column names."""
        return [text(level) for level in self.values]

    def position(self, label: Any, argument: str) -> int:
        """Return the code of a level that the user named in ``argument``."""
        if (index := match_labels(self.values, pd.Index([label], tupleize_cols=False))[0]) < 0:
            raise ModelError(
                f"{argument} names {label!r}, which is unknown. {suggestion(label, self.names)}"
            )
        return int(index)

    def recode(self, values: pd.Series) -> np.ndarray:
        """Return the codes of new data under these levels."""
        # Each label is matched with a known one, whatever its Unicode form.
        with skip_plausibility_checks():
            codes, found = Levels.encode(values)
        positions = match_labels(self.values, found.values)
        if (positions < 0).any():
            raise DataError(
                f"{values.name!r} has {listing(found.values[positions < 0])} in "
                f"{rows(values.index, positions[codes] < 0)}, but the model knows only "
                f"{listing(self.names)}. Recode or drop them."
            )
        return positions[codes]

    def hashes(self) -> np.ndarray:
        """Name each level by a non-negative integer that depends on nothing else in the data."""
        numeric = as_numbers(self.values) if self.values.dtype.kind not in "Mm" else None
        keys = np.array(self.names, object) if numeric is None else numeric
        return (pd.util.hash_array(keys) >> 33).astype(np.int32)


def strangers(count: int) -> tuple[np.ndarray, Levels]:
    """Give each of ``count`` rows a level of its own, which matches no level of any data."""
    return np.arange(count), Levels(pd.RangeIndex(count), anonymous=True)


def sequence(values: pd.Series, *, strict: bool) -> np.ndarray:
    """Rank the values of a column that gives an order in time, with "wave2" before "wave10".

    Only an ordered categorical declares an order. Text with no evident order is refused if the
    order is ``strict``ly needed.
    """
    if isinstance(values.dtype, pd.CategoricalDtype) and not values.dtype.ordered:
        values = remove_categories(values)
    codes, levels = Levels.encode(values)
    if levels.declared or levels.values.dtype.kind in "biufMm":
        return codes
    names = levels.names
    order = (
        np.arange(len(names)) if as_numbers(levels.values) is not None else sort_time_labels(names)
    )
    if strict and (
        order is None or (are_plausibility_checks_enabled() and not has_plain_order(names))
    ):
        raise DataError(
            f"The order of {values.name!r} is unclear: {listing(names, 4)}. Make it numbers, "
            "datetimes (pd.to_datetime with format=), or an ordered categorical: "
            "pd.Categorical(values, categories=[first, ..., last], ordered=True)."
        )
    return codes if order is None else np.argsort(order)[codes]


def remove_categories(values: pd.Series) -> pd.Series:
    """Return a categorical column without missing values as plain data."""
    require_complete(values)
    return values.astype(values.cat.categories.dtype)


def flags(values: pd.Series) -> np.ndarray:
    """Read a column of 0/1, booleans or yes/no."""
    require_complete(values)
    codes, levels = pd.factorize(values)
    meanings = [_FLAGS.get(text(level).strip().casefold()) for level in levels]
    if None in meanings:
        odd = [level for level, meaning in zip(levels, meanings, strict=True) if meaning is None]
        raise DataError(f"{values.name!r} must hold 0/1 or True/False, but has {listing(odd)}.")
    return np.array(meanings)[codes]


def is_numeric(values: pd.Series) -> bool:
    """Tell whether a column holds numbers or booleans, whatever their container."""
    if values.dtype == object:
        return all(isinstance(x, numbers.Number | np.bool_) for x in values.dropna().unique())
    return types.is_numeric_dtype(values) or types.is_bool_dtype(values)


def refuse_numbers_as_text(values: pd.Series) -> None:
    """Refuse a text column that was most likely meant to hold numbers."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return
    counts = values.value_counts()
    numeric = np.array([bool(_NUMBER_AS_TEXT.fullmatch(str(x))) for x in counts.index])
    if 2 * numeric.sum() > len(counts) or 2 * counts[numeric].sum() > counts.sum():
        examples = listing([*counts.index[~numeric][:2], *counts.index[numeric][:2]])
        raise DataError(
            f"{values.name!r} holds numbers as text, such as {examples}. Convert them with "
            "pd.to_numeric, or put the column in C() if they are the labels of a term."
        )


def parse_numbers(values: pd.Series) -> pd.Series:
    """Return categories or text as numbers if all are numbers or booleans, else ``values``."""
    if is_numeric(values) or values.dtype.kind in "Mm":
        return values
    require_complete(values)
    codes, labels = pd.factorize(values)
    parsed = [parse_label(label) for label in labels]
    if not all(isinstance(x, numbers.Number) for x in parsed):
        return values.astype(object)
    return pd.Series(np.array(parsed, float)[codes], values.index, name=values.name)


def numbers_in(values: pd.Series) -> np.ndarray:
    """Read a column of finite numbers, which may be the categories of a categorical."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = remove_categories(values)
    if not is_numeric(values):
        refuse_numbers_as_text(values)
        raise DataError(f"{values.name!r} must hold numbers, but has type {values.dtype}.")
    if values.dtype.kind == "c":
        raise DataError(f"{values.name!r} must hold real numbers, not complex ones.")
    require_complete(values)
    result = values.to_numpy(dtype=float)
    if (infinite := np.isinf(result)).any():
        raise DataError(
            f"{values.name!r} is infinite in {rows(values.index, infinite)}. Fix or drop them."
        )
    return result


def first_rows(groups: np.ndarray) -> np.ndarray:
    """Return the first row of each group, for codes that run from 0 with no gaps."""
    return np.unique(groups, return_index=True)[1]


def by_group(values: pd.Series, groups: np.ndarray, noun: str, remedy: str = "") -> pd.Series:
    """Return the one value that each group has."""
    require_complete(values)
    codes, first = pd.factorize(values)[0], first_rows(groups)
    if (differs := codes != codes[first][groups]).any():
        raise DataError(
            f"{values.name!r} must be the same throughout each {noun}, but changes in "
            f"{rows(values.index, differs)}. {remedy}".strip()
        )
    return values.iloc[first]


def read_weights(
    frame: pd.DataFrame,
    groups: np.ndarray | None,
    noun: str,
    frequencies: str | None,
    sampling: str | None,
) -> tuple[np.ndarray, float | None]:
    """Return each group's or row's weight. Sampling weights average one; their mean comes too."""
    if frequencies is not None and sampling is not None:
        raise ModelError("Give weights= (frequencies) or sampling_weights=, not both.")
    if (name := sampling if frequencies is None else frequencies) is None:
        return np.ones(len(frame) if groups is None else groups.max() + 1), None
    values = column(frame, name) if groups is None else by_group(column(frame, name), groups, noun)
    weights = numbers_in(values)
    if (weights < 0).any():
        raise DataError(f"The weights {name!r} are negative in {rows(values.index, weights < 0)}.")
    if not weights.any():
        raise DataError(f"The weights {name!r} are all zero.")
    mean = float(weights[weights > 0].mean())
    return (weights, None) if sampling is None else (weights / mean, mean)


def present(frame: pd.DataFrame, names: Iterable[str | None]) -> tuple[str | None, ...]:
    """Replace the names of the columns that new data lack by None."""
    return tuple(name if has(frame, name) else None for name in names)


def weight_kind(weights: np.ndarray, sampling_scale: float | None) -> str:
    """Name the kind of weights, if there are any."""
    return "sampling" if sampling_scale else "frequencies" * bool((weights != 1).any())
