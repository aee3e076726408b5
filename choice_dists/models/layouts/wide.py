"""Which column of a wide table holds a variable for each alternative."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from itertools import product
from typing import Any

import pandas as pd

from choice_dists.core.errors import DataError, ModelError, listing, suggestion
from choice_dists.models.labels import normalize_label
from choice_dists.models.layouts.alternatives import Alternatives

SEPARATORS = ("_", ".", "", " ")
_VARIABLE_FIRST, _LABEL_FIRST = "{variable}{separator}{label}", "{label}{separator}{variable}"

#: For each variable, the column of each alternative by the alternative's index.
type ColumnMap = Mapping[str, Mapping[int, Any]]


def parse_columns(argument: Any, alternatives: Alternatives) -> ColumnMap:
    """Read ``columns=``, which maps each variable to a column for each alternative."""
    if not isinstance(argument, Mapping) or not all(
        isinstance(by_label, Mapping) and all(isinstance(x, Hashable) for x in by_label.values())
        for by_label in argument.values()
    ):
        raise ModelError(
            "columns= takes column names by variable and alternative, such as "
            "{'time': {'train': 'TRAIN_TT', 'car': 'CAR_TT'}}."
        )
    try:
        return {
            variable: {alternatives.position(x, "columns="): name for x, name in by_label.items()}
            for variable, by_label in argument.items()
        }
    except ModelError as error:
        raise ModelError(f"{error} Or declare the labels with alternatives=.") from None


def fold_name(name: str) -> str:
    """Return a column's ``name`` without case or Unicode variants."""
    return normalize_label(name).lower()


class WideLayout:
    """The columns of a wide table, by variable and alternative.

    Parameters
    ----------
    names : pandas.Index
        The table's column names.
    alternatives : Alternatives
    explicit : mapping
        Columns by variable and alternative index, which take precedence over matching names.
    ignored : collection of str
        Columns whose names are never matched.

    Attributes
    ----------
    resolved : dict
        The columns that `resolve_columns` has returned, by variable and alternative index.
    """

    def __init__(
        self,
        names: pd.Index,
        alternatives: Alternatives,
        explicit: ColumnMap,
        ignored: Collection[str],
    ) -> None:
        self.names, self.alternatives, self.explicit = names, alternatives, explicit
        self.resolved: dict[str, dict[int, Any]] = {}
        self._owners: dict[str, str] = {}
        self._matches: dict[str, dict[int, list[Any]]] = {}
        self._by_folded_name: dict[str, list[str]] = defaultdict(list)
        for name in names.unique():
            if isinstance(name, str) and name not in ignored:
                self._by_folded_name[fold_name(name)].append(name)

    def _match_pattern(
        self, pattern: str, variable: str, labels: list[str], *, match_case: bool
    ) -> dict[int, list[str]]:
        matches = {}
        for index, label in enumerate(labels):
            expected = [
                pattern.format(variable=variable, separator=x, label=label) for x in SEPARATORS
            ]
            names = [x for name in expected for x in self._by_folded_name.get(fold_name(name), ())]
            exact = [name for name in names if name in expected]
            if exact or (names and not match_case):
                matches[index] = exact or names
        return matches

    def _match_names(self, variable: str) -> dict[int, list[Any]]:
        """Match with the first pattern that occurs, so that two patterns are never mixed."""
        for labels, match_case, pattern in product(
            self.alternatives.spellings, (True, False), (_VARIABLE_FIRST, _LABEL_FIRST)
        ):
            if self._match_pattern(pattern, variable, labels, match_case=match_case):
                return self._match_pattern(pattern, variable, labels, match_case=False)
        return {}

    def match_columns(self, variable: str) -> dict[int, list[Any]]:
        """Return the table's candidate columns for ``variable``, by alternative index."""
        if variable not in self._matches:
            explicit = {j: [name] for j, name in self.explicit.get(variable, {}).items()}
            matches = self._match_names(variable) | explicit
            self._matches[variable] = {j: x for j, x in matches.items() if x[0] in self.names}
        return self._matches[variable]

    def is_spread(self, variable: str) -> bool:
        """Return whether ``variable`` has columns for individual alternatives."""
        return len(self.match_columns(variable)) > (0 if variable in self.explicit else 1)

    def count_exact_matches(self, variable: str) -> int:
        """Count the alternatives that have a column such as ``price_A``, in exactly that case."""
        labels = self.alternatives.names
        return len(self._match_pattern(_VARIABLE_FIRST, variable, labels, match_case=True))

    def has_label(self, index: int) -> bool:
        """Return whether the alternative ``index`` has a column for any variable of the table."""
        if any(index in columns for columns in self.explicit.values()):
            return True
        for labels in self.alternatives.spellings:
            label, *folded = map(fold_name, (labels[index], *labels))
            for name in self._by_folded_name:
                siblings = [name.removesuffix(label) + x for x in folded if name.endswith(label)]
                siblings += [x + name.removeprefix(label) for x in folded if name.startswith(label)]
                if len(self._by_folded_name.keys() & siblings) > 1:
                    return True
        return False

    def find_names(self, variable: str, index: int) -> list[str]:
        """Return the columns of ``variable`` for the alternative ``index``, in any pattern."""
        return [
            name
            for labels, pattern, separator in product(
                self.alternatives.spellings, (_VARIABLE_FIRST, _LABEL_FIRST), SEPARATORS
            )
            for name in self._by_folded_name.get(
                fold_name(
                    pattern.format(variable=variable, separator=separator, label=labels[index])
                ),
                (),
            )
        ]

    def find_duplicates(self) -> list[str]:
        """Return the unused columns that match a `resolved` variable with lower precedence."""
        used = {name for columns in self.resolved.values() for name in columns.values()}
        return [
            name
            for variable, columns in self.resolved.items()
            for index in columns
            for name in self.find_names(variable, index)
            if name not in used
        ]

    def _explain_no_columns(self, variable: str) -> str:
        labels, stem = self.alternatives.names, fold_name(variable)
        similar = [names[0] for key, names in self._by_folded_name.items() if stem in key]
        example = ", ".join(f"{label!r}: <column>" for label in labels[:2])
        return (
            f"The data have no column {variable!r}, nor one for each of the alternatives "
            f"{listing(labels)}, such as '{variable}_{labels[0]}' or '{labels[0]}_{variable}'. "
            + (f"They have {listing(similar)}." if similar else suggestion(variable, self.names))
            + f" If {self.alternatives.values.name!r} holds codes, map them to the labels in the "
            "column names with alternatives={code: label, ...}. For any other layout, give "
            f"columns={{{variable!r}: {{{example}, ...}}}}. If each row is one alternative, give "
            "alternative=."
        )

    def resolve_columns(self, variable: str, required: list[int], remedy: str) -> dict[int, Any]:
        """Return the column of ``variable`` for each of the ``required`` alternatives.

        ``remedy`` ends the message for an alternative without a column.
        """
        labels, matches = self.alternatives.names, self.match_columns(variable)
        explicit = self.explicit.get(variable, {})
        for name in (explicit[j] for j in required if j in explicit and j not in matches):
            raise DataError(
                f"The data have no column {name!r}, which holds {variable!r} for an alternative. "
                f"{suggestion(name, self.names)}"
            )
        if not matches:
            raise DataError(self._explain_no_columns(variable))
        if lacking := [labels[j] for j in required if j not in matches]:
            raise DataError(
                f"{variable!r} has no column for {listing(lacking)}, beside "
                f"{listing(names[0] for names in matches.values())}. Add it, or name it in "
                f"columns=. {remedy}"
            )
        for j in (j for j in required if j not in explicit):
            first, *others = matches[j]
            owner = self._owners.setdefault(first, variable)
            if others or owner != variable:
                rivals = listing(matches[j] if others else [variable, owner])
                raise DataError(
                    f"The column of {variable!r} for {labels[j]!r} is ambiguous: {rivals}. Rename "
                    "one, or name the column in columns=."
                )
        columns = {j: matches[j][0] for j in required}
        self.resolved.setdefault(variable, {}).update(columns)
        return columns
