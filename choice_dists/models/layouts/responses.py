"""Checks that a choice column holds choices among the alternatives, and nothing else."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, listing
from choice_dists.models import table
from choice_dists.models.layouts.alternatives import Alternatives, fold_label
from choice_dists.models.layouts.wide import WideLayout
from choice_dists.models.missing_codes import find_rating_codes

LONG_DATA_ADVICE = (
    "If each row is one alternative, give alternative=, the column that names it. If there is no "
    "such column, number each occasion's rows with groupby(...).cumcount()."
)
#: "none" and "neither" are not among these, because they are usual labels of an opt-out.
_NON_RESPONSE = re.compile(
    r"n/?a|nan|null|missing|missed|miss|skip(ped)?|refused|timeout|timed out|too slow|invalid|dk|"
    r"(no|non|not) ?(answer|response|reply|answered)|(don'?t|do not) know|prefer not to \w+|[-.?]+"
)
#: A label that is chosen once is a stray value if all the others are chosen at least this often.
_MIN_REGULAR_COUNT = 20


def require_responses(choice: pd.Series) -> None:
    """Refuse a ``choice`` column without any value."""
    if choice.isna().all():
        raise DataError(
            f"{choice.name!r} is missing in every row, so there are no choices to fit. Check that "
            "the formula names the column of the choices, and how that column was read or mapped."
        )


def validate_not_long(
    frame: pd.DataFrame, choice: pd.Series, id_name: str | None, occasion_name: str | None
) -> None:
    """Refuse wide data in which a 0/1 ``choice`` marks one of several rows of every occasion."""
    if occasion_name is None or not table.is_numeric(choice) or not choice.isin([0, 1]).all():
        return
    names = [name for name in (id_name, occasion_name) if name is not None]
    keys = [table.column(frame, name).to_numpy() for name in names]
    groups = pd.Series(choice.to_numpy(float)).groupby(keys)
    if (groups.sum() == 1).all() and 1 < groups.ngroups <= len(frame) / 2:
        raise DataError(
            f"{choice.name!r} marks one of several rows for each {' and '.join(map(repr, names))}, "
            f"as in long data. {LONG_DATA_ADVICE} If each row is a choice, leave out occasion=."
        )


def explain_missing_columns(
    choice: pd.Series, layout: WideLayout, variable: str, indices: Collection[int]
) -> str:
    """Return the message for the alternatives ``indices``, to which no column belongs."""
    alternatives = layout.alternatives
    codes = alternatives.codes[sorted(indices)]
    is_affected = np.isin(alternatives.recode(choice), list(indices))
    columns = listing(names[0] for names in layout.match_columns(variable).values())
    opt_out = (
        "Only if it is an opt-out without attributes, list it in "
        f"absent={{{variable!r}: [...], ...}}."
    )
    if not is_affected.any():
        return (
            f"{choice.name!r} declares {listing(codes)}, which nobody chose and no column belongs "
            f"to, beside {columns}. List the real alternatives in alternatives=, "
            f"or remove the unused category. {opt_out}"
        )
    return (
        f"{choice.name!r} is {listing(codes)} in {table.rows(choice.index, is_affected)}, but no "
        f"column belongs to that alternative, beside {columns}. If it is a "
        "non-response or a typing error, drop or correct those rows. If the choices are coded "
        "differently from the column names, map them with alternatives={code: label, ...}, or "
        f"name the columns in columns=. {opt_out}"
    )


def validate_labels(choice: pd.Series, chosen: np.ndarray, alternatives: Alternatives) -> None:
    """Refuse non-responses and stray values among the ``chosen`` alternatives (N,)."""
    labels = alternatives.values
    counts = np.bincount(chosen, minlength=len(labels))
    is_suspect = np.array(
        [bool(_NON_RESPONSE.fullmatch(fold_label(x).replace("_", " "))) for x in labels]
    )
    if not alternatives.declared:
        if (numbers := table.as_numbers(labels)) is not None:
            is_suspect |= np.isin(numbers, find_rating_codes(np.sort(numbers)))
        regular_counts = counts[counts > 1]
        if len(regular_counts) > 1 and regular_counts.min() >= _MIN_REGULAR_COUNT:
            is_suspect |= counts == 1
    if is_suspect.any():
        raise DataError(
            f"{choice.name!r} has {listing(labels[is_suspect])} in "
            f"{table.rows(choice.index, is_suspect[chosen])}, which looks like a non-response or a "
            "stray value, and would become an alternative. Drop those rows and any unused "
            "category. If it is an alternative, list all the alternatives in alternatives=."
        )
