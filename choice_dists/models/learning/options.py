"""A task's options, and the payoff and ``offered=`` columns that belong to each."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.models import table
from choice_dists.models.labels import match_labels, normalize_label
from choice_dists.models.table import Levels

#: One column for each option, as a list or by option.
type OptionColumns = Sequence[str] | Mapping[Any, str]

#: Codes from here up are key codes (8 is backspace), and not the options' numbers with a gap.
_MIN_KEY_CODE = 8
#: Two codes up to this, such as 1 and 3, may be the only options chosen out of four.
_MAX_SMALL_CODE = 4


def list_column_names(columns: str | OptionColumns | None) -> list[str]:
    """Return the column names in a ``reward=`` or ``offered=`` argument."""
    if columns is None or isinstance(columns, str):
        return [] if columns is None else [columns]
    return list(columns.values() if isinstance(columns, Mapping) else columns)


def _split_tokens(name: object) -> list[str]:
    """Split at separators, changes to upper case and digits: payUp2 gives pay, up and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalize_label(str(name)))
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())


def _match_by_affixes(names: Sequence[str], labels: Sequence[str]) -> list[int] | None:
    """Return each name's label index, if all are one prefix, a different label and one suffix."""
    by_affixes: list[dict[tuple[str, str], int]] = [
        {
            (name[:start], name[start + len(label) :]): index
            for index, label in enumerate(labels)
            for start in range(len(name))
            if label and name.startswith(label, start)
        }
        for name in names
    ]
    shared = set.intersection(*map(set, by_affixes))
    assignments = {tuple(x[affixes] for x in by_affixes) for affixes in shared}
    distinct = [x for x in assignments if len(set(x)) == len(names)]
    return list(distinct[0]) if len(distinct) == 1 else None


def _select_unique_matches(is_match: np.ndarray) -> list[int]:
    """Return the one label that each name matches in ``is_match`` (names, labels), or else -1."""
    is_match = is_match & (is_match.sum(0) == 1)
    return np.where(is_match.sum(1) == 1, is_match.argmax(1), -1).tolist()


def _match_abbreviations(names: Sequence[list[str]], labels: Sequence[list[str]]) -> list[int]:
    """Match the tokens in which ``names`` differ with ``labels``, if one abbreviates the other."""
    shared = set.intersection(*map(set, names))
    stems = ["".join(x for x in tokens if x not in shared) for tokens in names]
    is_match = [
        [
            stem.isalpha()
            and label.isalpha()
            and (stem.startswith(label) or label.startswith(stem))
            for label in map("".join, labels)
        ]
        for stem in stems
    ]
    return _select_unique_matches(np.array(is_match))


def match_names(names: Sequence[str], labels: pd.Index) -> list[int]:
    """Return the index of the label that each of the column ``names`` is named after, or -1."""
    name_tokens = [_split_tokens(x) for x in names]
    label_tokens = [_split_tokens(table.text(x)) for x in labels]
    spellings = [(["".join(x) for x in name_tokens], ["".join(x) for x in label_tokens])]
    if (numbers := table.as_numbers(labels)) is not None:
        signed_names = [str(x).casefold() for x in names]
        if (numbers < 0).any():
            signed_names = [re.sub(r"(minus|neg|m)_?(?=\d)", "-", x) for x in signed_names]
            signed_names = [re.sub(r"(plus|pos|p|\+)_?(?=\d)", "", x) for x in signed_names]
        digits = [table.text(x) for x in numbers]
        # Only booleans have a second spelling, as in pay_true.
        spellings = [(signed_names, digits), *spellings[: labels.dtype.kind == "b"]]
        label_tokens = [[x] for x in digits]
    for spelling in spellings:
        if indices := _match_by_affixes(*spelling):
            return indices
    is_match = [
        [bool(label) and f" {' '.join(label)} " in f" {' '.join(name)} " for label in label_tokens]
        for name in name_tokens
    ]
    indices = _select_unique_matches(np.array(is_match))
    abbreviated = _match_abbreviations(name_tokens, label_tokens)
    return abbreviated if -1 in indices and -1 not in abbreviated else indices


def _read_column_numbers(names: Sequence[str]) -> list[int]:
    """Return the numbers of names that differ in one number only, as pay1 and pay2 do, or []."""
    tokens = [_split_tokens(x) for x in names]
    if len(set(map(len, tokens))) != 1:
        return []
    varying = [x for x in zip(*tokens, strict=True) if len(set(x)) > 1]
    is_numbered = len(varying) == 1 and all(x.isdecimal() for x in varying[0])
    return [int(x) for x in varying[0]] if is_numbered else []


def _is_positional(names: Sequence[str], levels: Levels, indices: Sequence[int]) -> bool:
    """Return whether ``names``, which match only ``indices``, are in the options' order."""
    is_numeric = table.as_numbers(levels.values) is not None
    if not (is_numeric or levels.declared):
        return False
    numbers = _read_column_numbers(names)
    if is_numeric and numbers in (list(range(len(names))), list(range(1, len(names) + 1))):
        return True
    matched = [(position, index) for position, index in enumerate(indices) if index >= 0]
    max_match_count = 0 if numbers else 1
    return len(matched) <= max_match_count and all(position == index for position, index in matched)


def order_columns(columns: OptionColumns, levels: Levels, argument: str) -> list[str]:
    """Return the names in ``argument``, which are ``columns``, in the order of the options."""
    names = list_column_names(columns)
    if isinstance(columns, Mapping):
        indices = [levels.position(label, argument) for label in columns]
    else:
        indices = match_names(names, levels.values)
    if sorted(indices) == list(range(len(names))):
        return [names[k] for k in np.argsort(indices)]
    if not isinstance(columns, Mapping) and _is_positional(names, levels, indices):
        return names
    example = ", ".join(f"{x!r}: ..." for x in levels.values.tolist()[:2])
    raise DataError(
        f"Which of {listing(names)} belongs to which of the options {listing(levels.names)} of "
        f"{levels.values.name!r} is unclear. Write a missed trial as NaN, and put the options in "
        f"the columns' names (pay_{levels.names[0]}) or give each one's column as "
        f"{argument}{{{example}}}."
    )


def declare_options(options: Sequence[Any], name: str) -> Levels:
    """Return the levels of the choice column ``name`` from the argument ``options=``."""
    labels = pd.Index(list(options) if pd.api.types.is_list_like(options) else [], name=name)
    if len(labels) < 2 or labels.has_duplicates or labels.hasnans:
        raise ModelError(f"options= takes a list of two or more distinct labels, not {options!r}.")
    return Levels(labels, declared=True)


def _select_categories(
    categories: Levels, used: Levels, count: int | None, names: Sequence[str]
) -> Levels | None:
    """Return the categories that are chosen or have a column, unless that is unclear."""
    if count is None:
        if len(used.values) > 1:
            return used
        return categories if len(categories.values) == 2 else None
    if len(categories.values) == count:
        return categories
    if len(names) == count and -1 not in (indices := match_names(names, categories.values)):
        named = categories.values[sorted(indices)]
        if used.values.isin(named).all():
            return Levels(named, declared=True)
    return used if len(used.values) == count else None


def _complete_codes(
    used: Levels, numbers: np.ndarray, count: int | None, names: Sequence[str]
) -> Levels | None:
    """Return the options of the numeric codes ``numbers``, unless they are unclear."""
    first = int(0 not in numbers)
    candidates = [np.arange(first, first + (count or max(len(numbers), 2)))]
    if len(numbers) and len(column_numbers := _read_column_numbers(names)) == count:
        candidates.insert(0, np.unique(column_numbers))
    for codes in candidates:
        if np.isin(numbers, codes).all():
            is_complete = len(numbers) == len(codes)
            return used if is_complete else Levels(pd.Index(codes, name=used.values.name))
    if len(numbers) < 2 or count not in (None, len(numbers)):
        return None
    is_small = numbers.min() >= 0 and numbers.max() <= _MAX_SMALL_CODE
    is_pair = len(numbers) == 2 and (count == 2 or not is_small)
    return used if is_pair or numbers.min() >= _MIN_KEY_CODE else None


def read_options(values: pd.Series, count: int | None, columns: OptionColumns = ()) -> Levels:
    """Return a response's possible labels, given their ``count`` and ``columns`` if known."""
    present = values.dropna()
    used, names = Levels.encode(present)[1], list_column_names(columns)
    levels = None
    if used.declared:
        levels = _select_categories(Levels.encode(present, declared=True)[1], used, count, names)
    if isinstance(columns, Mapping):
        keys = Levels.encode(pd.Series(list(columns), name=values.name))[1]
        levels = levels or used
        is_same = (
            len(levels.values) == count and match_labels(keys.values, levels.values).min() >= 0
        )
        return levels if is_same else keys
    if levels is None and (numbers := table.as_numbers(used.values)) is not None:
        levels = _complete_codes(used, numbers, count, names)
    elif levels is None and len(used.values) == (count or max(len(used.values), 2)):
        levels = used
    if levels is None:
        raise DataError(
            f"{values.name!r} holds {listing(used.names)}, which are not {count or 'the'} options "
            "with labels, key codes or codes from 0 or 1. Write a missed trial as NaN, or list all "
            "the task's options in options=."
        )
    return levels
