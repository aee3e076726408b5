"""Wide or long choice data, seen as a grid of occasions by alternatives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled, skip_plausibility_checks
from choice_dists.models import table
from choice_dists.models.base import Cells
from choice_dists.models.layouts import responses, scenarios
from choice_dists.models.layouts.alternatives import Alternatives, fold_label
from choice_dists.models.layouts.candidates import Candidate, find_candidates, is_corroborated
from choice_dists.models.layouts.wide import ColumnMap, WideLayout, parse_columns
from choice_dists.models.table import Levels


@dataclass(frozen=True)
class Columns:
    """The names of the columns that give the data their structure."""

    choice: str
    id: str | None
    occasion: str | None
    alternative: str | None
    available: str | Mapping[Any, str] | None


class Choices:
    """N occasions, in the order of the input, by J alternatives.

    Attributes
    ----------
    frame : pandas.DataFrame
    alternatives : Alternatives
    occasion : integer array of shape (rows,)
        The occasion of each input row.
    cells : integer array of shape (N, J)
        The input row of each alternative, or -1 if it has none.
    available : boolean array of shape (N, J)
    """

    frame: pd.DataFrame
    alternatives: Alternatives
    occasion: np.ndarray
    cells: np.ndarray
    available: np.ndarray

    def __init__(self, frame: pd.DataFrame, columns: Columns) -> None:
        self.frame, self.columns = frame, columns

    @property
    def used(self) -> list[Any]:
        """The columns that give the structure, and those found for each alternative."""
        *names, available = vars(self.columns).values()
        flags = available.values() if isinstance(available, Mapping) else [available]
        return [*names, *flags]

    def read_new(self, frame: pd.DataFrame, columns: Columns, used: Sequence[Any]) -> Choices:
        """Read new data, which may add or withdraw alternatives. The model uses ``used``."""
        raise NotImplementedError

    def validate_alternatives(self, used: Sequence[Any]) -> list[str]:
        """Refuse fitted data that misstate the alternatives. The model uses the columns ``used``.

        Returns the other columns that are named like an alternative's, which new data ignore too.
        """
        return []

    def validate_responses(self) -> None:
        """Refuse a chosen label that is most likely no alternative."""

    @property
    def layout_advice(self) -> str:
        """A sentence for an error message if the data may be in the other layout, or else ""."""
        return ""

    def attribute(self, name: str, used: np.ndarray) -> pd.Series:
        """Return a variable in the ``used`` cells (N, J), alternative by alternative."""
        raise NotImplementedError

    def trait(self, name: str) -> pd.Series:
        """Return a variable (N,) that does not vary by alternative."""
        raise NotImplementedError

    def by_alternative(self, values: np.ndarray, name: str) -> pd.DataFrame | pd.Series:
        """Lay values (N, J) out as the input is."""
        raise NotImplementedError

    def as_outcome(self, chosen: np.ndarray) -> pd.Series:
        """Write choices (N,) as the input's choice column does."""
        raise NotImplementedError

    def _holder(self, name: str, alternative: int) -> str | None:
        """Return the column of an alternative's variable, or None if all of them share it."""
        raise NotImplementedError

    def cells_of(self, name: str, having: list[int]) -> dict[str, Cells]:
        """Say where a variable stands, for each alternative ``having`` a value of its own."""
        # Alternatives that share a column of wide data can only change together.
        groups: dict[tuple[Any, int | None], list[int]] = {}
        for j in (j for j in having if self.available[:, j].any()):
            if (column := self._holder(name, j)) is not None:
                key = column, None if self.columns.alternative is None else j
                groups.setdefault(key, []).append(j)
        found = {}
        for (column, _), indices in groups.items():
            rows = self.cells[:, indices][self.available[:, indices]]
            own = np.isin(np.arange(len(self.frame)), rows)
            label = f"{name}[{','.join(self.alternatives.names[j] for j in indices)}]"
            found[label] = Cells(column, np.where(own, self.occasion, -1))
        offered = np.isin(np.arange(len(self.frame)), self.cells[self.available])
        return found or {name: Cells(name, np.where(offered, self.occasion, -1))}

    def _read_chosen(self) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The first input row (N,) of each occasion."""
        return table.first_rows(self.occasion)

    @property
    def index(self) -> pd.Index:
        """The input's index (N,) at the first row of each occasion."""
        return self.frame.index[self.first_rows]

    def cell_index(self, used: np.ndarray) -> pd.Index:
        """Return the input's index at the ``used`` cells, alternative by alternative."""
        return self.frame.index[self.cells.T[used.T]]

    def _require_an_offer(self) -> None:
        if not (offered := self.available.any(1)).all():
            raise DataError(
                f"No alternative is available in {table.rows(self.index, ~offered)}. Drop them."
            )

    @cached_property
    def chosen(self) -> np.ndarray:
        """The code (N,) of each chosen alternative."""
        chosen = self._read_chosen()
        if not (offered := self.available[np.arange(len(chosen)), chosen]).all():
            raise DataError(
                f"The chosen alternative is unavailable in {table.rows(self.index, ~offered)}. "
                f"Correct {self.columns.choice!r} or the availability."
            )
        return chosen

    @cached_property
    def deciders(self) -> tuple[np.ndarray, Levels]:
        """Each occasion's decider (N,), and their ids. Without ids, every occasion has its own."""
        if self.columns.id is None:
            return table.strangers(len(self.cells))
        return Levels.encode(table.column(self.frame, self.columns.id).iloc[self.first_rows])

    @property
    def row_deciders(self) -> np.ndarray:
        """The decider of each input row."""
        return self.deciders[0][self.occasion]

    def order(self, *, strict: bool) -> np.ndarray:
        """Sort the occasions (N,) by decider, and then by the occasion column or by row."""
        decider = self.deciders[0]
        if self.columns.occasion is None:
            return np.argsort(decider, kind="stable")
        values = table.column(self.frame, self.columns.occasion).iloc[self.first_rows]
        time = table.sequence(values, strict=strict)
        if (repeated := pd.Index(decider * len(time) + time).duplicated()).any():
            raise DataError(
                f"A decider has the same {self.columns.occasion!r} twice in "
                f"{table.rows(self.index, repeated)}. Number the occasions apart, or, if each row "
                "is one alternative, give alternative=."
            )
        return np.lexsort((time, decider))


class WideChoices(Choices):
    """One row for each occasion, with columns such as ``price_A``, ``priceA`` or ``A_PRICE``.

    Parameters
    ----------
    frame, columns, alternatives
    explicit : mapping
        Columns by variable and alternative index.
    ignored : sequence of str
        Columns that belong to no alternative.
    fitted : WideChoices, optional
        The fitted data, if these are new data.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        columns: Columns,
        alternatives: Alternatives,
        explicit: ColumnMap,
        ignored: Sequence[str],
        fitted: WideChoices | None = None,
    ) -> None:
        super().__init__(frame, columns)
        self.alternatives, self.occasion = alternatives, np.arange(len(frame))
        self.cells = np.repeat(self.occasion[:, None], len(alternatives.values), axis=1)
        self._layout = WideLayout(frame.columns, alternatives, explicit, ignored)
        self._ignored, self._is_new = list(ignored), fitted is not None
        self.available = np.ones(self.cells.shape, bool)
        if fitted is not None:
            withdrawn = scenarios.find_withdrawn(self._layout, fitted._attribute_columns)
            self.available[:, withdrawn] = False
        for j, name in self._find_availability_columns().items():
            self.available[:, j] = table.flags(table.column(frame, name))
        self._require_an_offer()

    def _find_availability_columns(self) -> dict[int, Any]:
        argument, offered = self.columns.available, np.flatnonzero(self.available[0]).tolist()
        if argument is None:
            return {}
        if not isinstance(argument, Mapping):
            remedy = "To name only some alternatives, give available={alternative: column}."
            return self._resolve(argument, offered, remedy)
        names = {self.alternatives.position(x, "available="): name for x, name in argument.items()}
        names |= self._layout.explicit.get(scenarios.AVAILABILITY, {})
        names = {j: name for j, name in names.items() if j in offered}
        self._layout.resolved[scenarios.AVAILABILITY] = names
        return names

    @property
    def _attribute_columns(self) -> ColumnMap:
        """The columns of the formula's variables, by variable and alternative index."""
        flags = (self.columns.available, scenarios.AVAILABILITY)
        return {name: x for name, x in self._layout.resolved.items() if name not in flags}

    @property
    def used(self) -> list[Any]:
        """The columns that give the structure, and those found for each alternative."""
        return [*super().used, *(x for own in self._layout.resolved.values() for x in own.values())]

    def _find_candidates(self, frame: pd.DataFrame, used: Sequence[Any]) -> list[Candidate]:
        return find_candidates(frame, self._layout.resolved, self.alternatives, used, self.frame)

    def read_new(self, frame: pd.DataFrame, columns: Columns, used: Sequence[Any]) -> Choices:
        """Read new data, which may add or withdraw alternatives. The model uses ``used``."""
        candidates = self._find_candidates(frame, used)
        added = scenarios.select_added(candidates, list(self._attribute_columns), self._ignored)
        explicit = {name: dict(x) for name, x in self._layout.explicit.items()}
        for j, candidate in enumerate(added, len(self.alternatives.values)):
            for variable, name in candidate.columns.items():
                explicit.setdefault(variable, {})[j] = name
        alternatives = self.alternatives.extend([candidate.label for candidate in added])
        return WideChoices(frame, columns, alternatives, explicit, self._ignored, self)

    def _resolve(self, name: str, required: list[int], remedy: str) -> dict[int, Any]:
        """Return a variable's column for each ``required`` alternative."""
        matches = self._layout.match_columns(name)
        if matches and not self._is_new and (lacking := set(required) - set(matches)):
            # An alternative with no column of any variable is a fault of the choice column.
            lacking -= {j for own in self._layout.resolved.values() for j in own}
            lacking = {j for j in lacking if not self._layout.has_label(j)}
            if lacking:
                message = responses.explain_missing_columns(
                    table.column(self.frame, self.columns.choice), self._layout, name, lacking
                )
                raise DataError(message)
        return self._layout.resolve_columns(name, required, remedy)

    def _is_plain(self, name: str) -> bool:
        """Return whether all alternatives share the column ``name``."""
        layout = self._layout
        if not table.has(self.frame, name) or (name in layout.explicit and layout.is_spread(name)):
            return False
        is_checked = not self._is_new and are_plausibility_checks_enabled()
        if layout.count_exact_matches(name) > 1 or (
            is_checked and len(layout.match_columns(name)) == len(self.alternatives.values)
        ):
            raise DataError(
                f"{name!r} is ambiguous: it is a column, and alternatives have their own columns "
                "of that name too. Rename or drop one or the other."
            )
        return True

    def attribute(self, name: str, used: np.ndarray) -> pd.Series:
        """Return a variable in the ``used`` cells (N, J), alternative by alternative."""
        if self._is_plain(name):
            return table.column(self.frame, name).iloc[self.cells.T[used.T]]
        remedy = f"If it does not apply, say so with absent={{{name!r}: [...]}}."
        parts = []
        for j, label in self._resolve(name, np.flatnonzero(used.any(0)).tolist(), remedy).items():
            parts.append(table.column(self.frame, label)[used[:, j]])
            if parts[-1].hasnans:
                raise DataError(
                    f"{label!r} is missing in {table.rows(parts[-1].index, parts[-1].isna())}. "
                    "Fill or drop them, or, if the alternative was not on offer, give available=."
                )
        if all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
            levels = pd.Index(dict.fromkeys(x for part in parts for x in part.cat.categories))
            parts = [part.cat.set_categories(levels) for part in parts]
        return pd.concat(parts).rename(name)

    def trait(self, name: str) -> pd.Series:
        """Return a variable (N,) that does not vary by alternative."""
        if not table.has(self.frame, name) and self._layout.is_spread(name):
            raise ModelError(
                f"{name!r} varies by alternative, so put it in part one or three of the formula."
            )
        return table.column(self.frame, name)

    def _holder(self, name: str, alternative: int) -> str | None:
        return None if self._is_plain(name) else self._resolve(name, [alternative], "")[alternative]

    @property
    def layout_advice(self) -> str:
        """A sentence for an error message if no variable has a column for each alternative."""
        return "" if self._attribute_columns else responses.LONG_DATA_ADVICE

    def validate_alternatives(self, used: Sequence[Any]) -> list[str]:
        """Refuse fitted data that misstate the alternatives. The model uses the columns ``used``.

        Returns the other columns that are named like an alternative's, which new data ignore too.
        """
        candidates, attributes = self._find_candidates(self.frame, used), self._attribute_columns
        if are_plausibility_checks_enabled() and not self.alternatives.declared:
            for candidate in candidates:
                if (
                    scenarios.is_complete(candidate, list(attributes), self._ignored)
                    and candidate.is_similar
                    and is_corroborated(candidate, self.frame.columns, self.alternatives)
                ):
                    raise DataError(
                        f"The columns {listing(candidate.columns.values())} suggest an alternative "
                        f"{table.text(candidate.label)!r} that nobody chose in "
                        f"{self.columns.choice!r}. List the alternatives in alternatives=, with it "
                        "if it was on offer, and without it if not."
                    )
        names = [name for candidate in candidates for name in candidate.columns.values()]
        names += self._layout.find_duplicates()
        self._ignored = list(dict.fromkeys([*self._ignored, *names]))
        return self._ignored

    def validate_responses(self) -> None:
        """Refuse a chosen label that is most likely no alternative."""
        # Where there are attributes, each alternative has columns or is listed in absent=.
        if not self._attribute_columns:
            choice = table.column(self.frame, self.columns.choice)
            responses.validate_labels(choice, self.chosen, self.alternatives)

    def _read_chosen(self) -> np.ndarray:
        return self.alternatives.recode(table.column(self.frame, self.columns.choice))

    def by_alternative(self, values: np.ndarray, name: str) -> pd.DataFrame:
        """Give each alternative a column."""
        return pd.DataFrame(values, self.frame.index, self.alternatives.values)

    def as_outcome(self, chosen: np.ndarray) -> pd.Series:
        """Write choices (N,) as a categorical of the alternatives' codes."""
        labels = pd.Categorical.from_codes(chosen, self.alternatives.codes.rename(None))
        return pd.Series(labels, self.frame.index, name=self.columns.choice)


class LongChoices(Choices):
    """One row for each alternative on offer, with a 0/1 column that marks the chosen one."""

    def __init__(self, frame: pd.DataFrame, columns: Columns, alternatives: Alternatives) -> None:
        super().__init__(frame, columns)
        keys = [name for name in (columns.id, columns.occasion) if name is not None]
        if not keys:
            raise ModelError("Long data need occasion= or id=, to tell which rows belong together.")
        codes = [Levels.encode(table.column(frame, name))[0] for name in keys]
        self.occasion = pd.factorize(codes[0] * len(frame) + codes[-1])[0]
        labels = table.column(frame, columns.alternative)
        self.alternatives = alternatives
        self._alternative = self.alternatives.recode(labels)
        self.cells = np.full((self.occasion.max() + 1, len(self.alternatives.values)), -1)
        self.cells[self.occasion, self._alternative] = np.arange(len(frame))
        if (
            repeated := self.cells[self.occasion, self._alternative] != np.arange(len(frame))
        ).any():
            raise DataError(
                f"An alternative appears twice for the same {' and '.join(map(repr, keys))} in "
                f"{table.rows(frame.index, repeated)}. Together, id= and occasion= must tell "
                "the choices apart."
            )
        self.available = self.cells >= 0
        if columns.available is not None:
            self.available &= table.flags(table.column(frame, columns.available))[self.cells]  # type: ignore[arg-type]
        self._require_an_offer()

    def read_new(self, frame: pd.DataFrame, columns: Columns, used: Sequence[Any]) -> Choices:
        """Read new data, in which an unknown label is a further alternative."""
        with skip_plausibility_checks():
            labels = Levels.encode(table.column(frame, columns.alternative))[1].values
        # A misspelling of a known label is left for `recode` to refuse.
        known = {fold_label(x) for names in self.alternatives.spellings for x in names}
        unknown = labels[self.alternatives.find_indices(labels) < 0]
        added = [label for label in unknown if fold_label(label) not in known]
        return LongChoices(frame, columns, self.alternatives.extend(added))

    def attribute(self, name: str, used: np.ndarray) -> pd.Series:
        """Return a variable in the ``used`` cells (N, J), alternative by alternative."""
        return table.column(self.frame, name).iloc[self.cells.T[used.T]]

    def trait(self, name: str) -> pd.Series:
        """Return a variable (N,) that does not vary by alternative."""
        offered = self.cells[self.available]
        remedy = "Put a variable of the alternatives in part one or three of the formula."
        values = table.column(self.frame, name).iloc[offered]
        return table.by_group(values, self.occasion[offered], "occasion", remedy)

    def _holder(self, name: str, alternative: int) -> str | None:
        return name

    def _read_chosen(self) -> np.ndarray:
        values = table.column(self.frame, self.columns.choice)
        table.require_complete(values)
        # The column may instead repeat the chosen label on every row of the occasion.
        codes, distinct = pd.factorize(values)
        constant = (codes == codes[self.first_rows][self.occasion]).all()
        is_known = self.alternatives.find_indices(pd.Index(list(distinct))) >= 0
        if constant and (is_known.all() or is_known.sum() > 1):
            return self.alternatives.recode(values)[self.first_rows]
        marked = table.flags(values)
        counts = np.bincount(self.occasion, marked)
        for wrong, fault in ((counts == 0, "No alternative is"), (counts > 1, "Several are")):
            if wrong.any():
                raise DataError(
                    f"{fault} chosen in the occasions that start at "
                    f"{table.rows(self.index, wrong)}. "
                    f"{self.columns.choice!r} must mark exactly one alternative in each."
                )
        return np.bincount(self.occasion, marked * self._alternative).astype(int)

    def by_alternative(self, values: np.ndarray, name: str) -> pd.Series:
        """Give each input row its alternative's value."""
        return pd.Series(values[self.occasion, self._alternative], self.frame.index, name=name)

    def as_outcome(self, chosen: np.ndarray) -> pd.Series:
        """Write choices (N,) as a 0/1 column."""
        marked = (chosen[self.occasion] == self._alternative).astype(int)
        return pd.Series(marked, self.frame.index, name=self.columns.choice)


def read_choices(
    data: Any,
    columns: Columns,
    declared: Any = None,
    layout: Any = None,
    ignored: str | Sequence[str] = (),
) -> Choices:
    """Read the fitted data, with the arguments ``alternatives=``, ``columns=`` and ``ignore=``."""
    frame, is_wide = table.as_frame(data), columns.alternative is None
    choice = table.column(frame, columns.choice)
    responses.require_responses(choice)
    labels = choice if is_wide else table.column(frame, columns.alternative)
    if declared is None:
        alternatives = Alternatives.infer(labels, keep_unused=is_wide)
    else:
        alternatives = Alternatives.parse(declared, str(labels.name))
    if not is_wide:
        if layout is not None:
            raise ModelError("columns= is for wide data, and alternative= for long data. Give one.")
        return LongChoices(frame, columns, alternatives)
    if are_plausibility_checks_enabled():
        responses.validate_not_long(frame, choice, columns.id, columns.occasion)
    explicit = {} if layout is None else parse_columns(layout, alternatives)
    ignored = [ignored] if isinstance(ignored, str) else ignored
    return WideChoices(frame, columns, alternatives, explicit, ignored)
