"""Detection of a quantity that is stored as labels, and would get a coefficient for each value."""

import datetime
import re
from collections.abc import Sequence

import pandas as pd

from choice_dists.core.errors import DataError, listing
from choice_dists.models.labels import text

#: Designed attributes and rating scales have up to seven levels, and are often dummy-coded.
_MIN_VALUE_COUNT = 8
#: "35 min", "1 hour" and "2 hours" have three units. Labels such as "1 Agree" each have their own.
_MAX_UNIT_COUNT = 4
_NUMBER = r"[-+−]?\d+(?:[.,]\d+)*"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]\.?m\.?)?"
_DATE = (
    r"(?:19|20)\d\d[-/.](?:0?[1-9]|1[0-2])(?:[-/.]\d{1,2})?|(?:\d{1,2}[-/.]){1,2}(?:19|20)\d\d"
    r"|\d{1,2}[-/.]\d{1,2}[-/.]\d\d"
    rf"|(?:\d{{1,2}}\.?[-/ ]?)?{_MONTH}[-/ ]?(?:\d{{1,2}},? )?\d{{2,4}}"
)
_DATE_OR_TIME = re.compile(rf"(?:{_DATE})(?:,?[T ]{_TIME}.*)?|{_TIME}", re.I)
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩]|USD|EUR|GBP|CHF|JPY|CNY|INR|AUD|CAD|SEK|NOK|DKK|Rs\.?|kr\.?"
#: A number with a unit, such as "35 min", "1 h 20 min" or "CHF 12", but no ordinal such as "4th".
_MEASUREMENT = re.compile(
    rf"(?:{_CURRENCY}) ?{_NUMBER}|(?:{_NUMBER}\s?(?!(?:st|nd|rd|th)\b)[^\d\s.,+-][^\d-]*){{1,3}}"
)


def _are_measurements(names: Sequence[str]) -> bool:
    measurements = [name for name in names if _MEASUREMENT.fullmatch(name)]
    units = {re.sub(_NUMBER, "", name).strip() for name in measurements}
    numbers = {tuple(re.findall(_NUMBER, name)) for name in measurements}
    return _is_majority(len(numbers), len(names)) and len(units) <= _MAX_UNIT_COUNT


def _is_majority(count: int, level_count: int) -> bool:
    return count >= _MIN_VALUE_COUNT and 2 * count > level_count


def _find_quantity(levels: pd.Index, is_categorical: bool) -> tuple[str, str] | None:
    """Return a description of ``levels`` and a remedy, if they are values of a quantity."""
    names = [text(level).strip() for level in levels]
    words = [name for name in names if not re.fullmatch(_NUMBER, name)]
    # Stata and SPSS files give categoricals in which some of the numbers have a label.
    if words and _is_majority(len(names) - len(words), len(names)):
        return f"numbers and the labels {listing(words, 3)}", "Replace the labels by numbers"
    if is_categorical:
        return None
    examples = listing(names, 3)
    date_count = sum(bool(_DATE_OR_TIME.fullmatch(name)) for name in names)
    time_types = datetime.date | datetime.time | datetime.timedelta | pd.Period
    if _is_majority(date_count, len(names)) or all(isinstance(x, time_types) for x in levels):
        return f"dates or times, such as {examples}", "Convert them to numbers, such as days"
    if _are_measurements(names):
        return f"numbers with a unit, such as {examples}", "Convert them to numbers in one unit"
    return None


def validate_labels(name: str, levels: pd.Index, *, is_categorical: bool) -> None:
    """Refuse the column ``name`` as a categorical term if its ``levels`` look like a quantity."""
    if quantity := _find_quantity(levels, is_categorical):
        content, remedy = quantity
        quoted = name if name.isidentifier() else f"`{name}`"
        raise DataError(
            f"{name!r} holds {content}, so each of its {len(levels)} values would get a "
            f"coefficient. {remedy}, or write C({quoted}) if they are categories."
        )
