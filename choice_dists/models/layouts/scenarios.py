"""The alternatives that new wide data add to those of the fitted data, or withdraw."""

from collections.abc import Collection, Sequence

from choice_dists.core.errors import DataError, listing
from choice_dists.models.labels import text
from choice_dists.models.layouts.candidates import Candidate
from choice_dists.models.layouts.wide import ColumnMap, WideLayout

#: The variable of the columns that a mapping in ``available=`` names.
AVAILABILITY = "available="


def _is_relevant(candidate: Candidate, ignored: Collection[str]) -> bool:
    return not candidate.is_unrelated and any(x not in ignored for x in candidate.columns.values())


def is_complete(candidate: Candidate, attributes: Sequence[str], ignored: Collection[str]) -> bool:
    """Return whether ``candidate`` has all ``attributes``, in columns not all ``ignored``."""
    return _is_relevant(candidate, ignored) and set(attributes) <= set(candidate.columns)


def select_added(
    candidates: Sequence[Candidate], attributes: Sequence[str], ignored: Collection[str]
) -> list[Candidate]:
    """Return the ``candidates`` that are new alternatives, and refuse those that are unclear."""
    added = [
        candidate
        for candidate in candidates
        if _is_relevant(candidate, ignored)
        and (not candidate.is_ambiguous or is_complete(candidate, attributes, ignored))
    ]
    for candidate in added:
        if lacking := [name for name in attributes if name not in candidate.columns]:
            fault = f"it has no column for {listing(lacking)}. Add those columns"
        elif candidate.is_misnamed:
            fault = "they are not named like the others' columns. Rename them in that pattern"
        elif candidate.is_ambiguous:
            fault = "its label may also mean a summary. Rename it"
        elif len(candidate.columns) == 1 and not candidate.is_similar:
            fault = "its label is unlike the others. Give it a label of their form"
        else:
            continue
        raise DataError(
            f"The new data have {listing(candidate.columns.values())}, as if "
            f"{text(candidate.label)!r} were a new alternative, but {fault}. If it is no "
            "alternative, drop its columns or list them in the model's ignore=."
        )
    return added


def find_withdrawn(layout: WideLayout, fitted_columns: ColumnMap) -> list[int]:
    """Return the alternatives that have ``fitted_columns``, but none in the new ``layout``."""
    fitted = {index for columns in fitted_columns.values() for index in columns}
    present = {index for variable in fitted_columns for index in layout.match_columns(variable)}
    # Columns in another naming pattern are left for `resolve_columns` to refuse.
    present |= {
        index
        for variable, columns in fitted_columns.items()
        for index in columns
        if layout.find_names(variable, index)
    }
    present |= {j for own in fitted_columns.values() for j, x in own.items() if x in layout.names}
    # With no such column at all, the variables are missing, or shared by all alternatives.
    return sorted(fitted - present) if present else []
