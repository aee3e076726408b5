"""The order in time of text labels, such as "wave2", "2020-07" and "09:30"."""

import re
from collections.abc import Sequence

import numpy as np

_DIGITS = re.compile(r"(\d+)")
_DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d/.-])\d{1,2}([/.-])\d{1,2}\1\d")
_DECIMAL_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.I)
_MONTH_DOT_YEAR = re.compile(r"\s*(0?[1-9]|1[0-2])\.(19|20)\d\d\s*")
#: A 12-hour clock starts at 12, and a negative number counts backwards.
_NOT_MONOTONIC = re.compile(r"\d\s*[ap]\.?m\b|(^|[^\s\d]\s|[_=(])[-−]\d", re.I)
#: Forms whose numbers run from the largest unit to the smallest.
_LARGEST_UNIT_FIRST = re.compile(
    r"\D*(19|20)\d\d(?!\d).*"  # 2020-07-01, 2019 Q3
    r"|\D*(\d+ days?,? )?\d+(:\d\d){1,2}(\.\d+)?\D*"  # 09:30, 1 day 09:30:15.250
    r"|\D*\d+[\W_]*(trial|task|t)[\W_]*\d+",  # block2_trial10
    re.I,
)
_UTC_OFFSET = re.compile(r"(?<=:\d\d)(?:\.\d+)? ?([-+]\d\d:?\d\d)$")
#: The digits after the only decimal separator.
_FRACTION = re.compile(r"[^.,]*\d[.,](\d+)[^.,]*")


def sort_time_labels(names: Sequence[str]) -> np.ndarray | None:
    """Return the indices that sort ``names`` by their numbers, from left to right.

    The result is None if ``names`` differ in more than their numbers, or are dates that start
    with the day or the month. `has_plain_order` tells whether this is their order in time.
    """
    pieces = [_DIGITS.split(name) for name in names]
    if len({tuple(x[::2]) for x in pieces}) > 1 or _DAY_OR_MONTH_FIRST.search(names[0]):
        return None
    return np.array(sorted(range(len(pieces)), key=lambda k: [int(x) for x in pieces[k][1::2]]))


def has_plain_order(names: Sequence[str]) -> bool:
    """Return whether the numbers in the distinct labels ``names`` give their order in time."""
    if all(map(_DECIMAL_NUMBER.fullmatch, names)):
        # "1.1" beside "1.10" is a block and a trial.
        are_distinct = "." not in "".join(names) or len(set(map(float, names))) == len(names)
        return are_distinct and not all(map(_MONTH_DOT_YEAR.fullmatch, names))
    if len({_DIGITS.sub("0", name) for name in names}) > 1 or _NOT_MONOTONIC.search(names[0]):
        return False
    if _FRACTION.fullmatch(names[0]):
        digit_counts = {len(match[1]) for match in map(_FRACTION.fullmatch, names) if match}
        if len(digit_counts) > 1:  # "t1.5" follows "t1.25" as a decimal, and precedes it otherwise.
            return False
    if len({match[1] for match in map(_UTC_OFFSET.search, names) if match}) > 1:
        return False
    fields = zip(*map(_DIGITS.findall, names), strict=False)
    varying_count = sum(len(set(field)) > 1 for field in fields)
    return varying_count <= 1 or all(map(_LARGEST_UNIT_FIRST.fullmatch, names))
