"""The groups of a predictive check's ``by=`` column, in the data and in each replicate.

A column such as accuracy is a function of the response, so each replicate has its own values of
it. The function is found by searching for a key, computed from the response, that determines it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError
from choice_dists.models import table
from choice_dists.models.table import Levels

#: A key determines a column by chance with a probability of about exp(-evidence), here 0.1%.
_MIN_EVIDENCE = 7.0
#: A design column with fewer rows for each value could determine any other by chance.
_MIN_ROWS_PER_VALUE = 4


class _Role(IntEnum):
    """Of two columns that the response links, the one with the higher role follows from it."""

    DESIGN = 0
    CATEGORY_LABELS = 1
    OTHER = 2
    INDICATOR = 3


class _Key(NamedTuple):
    """Each row's key (n, J) under each response, and the ``column`` whose ``context`` it uses."""

    codes: np.ndarray
    context: np.ndarray | None = None
    column: Any = None


@dataclass(frozen=True)
class Split:
    """The groups of n observations.

    Attributes
    ----------
    observed : integer array of shape (n,)
    levels : pandas.Index, optional
    by_response : integer array of shape (n, J), optional
        Each observation's group under each response, if that depends on the response.
    is_lagged : bool
        Whether the group depends on the previous trial's response.
    """

    observed: np.ndarray
    levels: pd.Index | None = None
    by_response: np.ndarray | None = None
    is_lagged: bool = False

    def get_groups(self, responses: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the groups (n,) of the observed or of replicated ``responses``."""
        if self.by_response is None:
            return self.observed
        choices = next(iter(responses.values()))
        return np.where(choices < 0, self.observed, _select(self.by_response, choices))


def _select(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return matrix[np.arange(len(matrix)), columns]


def _encode(values: Any) -> np.ndarray:
    """Number the distinct values of an array of any shape, with one code for missing ones."""
    return pd.factorize(np.ravel(values), use_na_sentinel=False)[0].reshape(np.shape(values))


def _is_function(values: np.ndarray, keys: np.ndarray) -> bool:
    """Tell whether rows with equal ``keys`` have equal ``values``."""
    lookup = np.zeros(keys.max(initial=0) + 1, values.dtype)
    lookup[keys] = values
    return bool((lookup[keys] == values).all())


def _is_determined(groups: np.ndarray, keys: np.ndarray, context: np.ndarray) -> bool:
    """Tell whether ``keys`` determine ``groups``, beyond chance and beyond what ``context`` does.

    The evidence is the groups' entropy given the context, less that of a lookup table of the keys.
    """
    if not len(groups) or not _is_function(groups, keys):
        return False
    cells = _encode(context * (groups.max() + 1) + groups)
    shares = np.bincount(cells)[cells] / np.bincount(context)[context]
    table_entropy = len(np.unique(keys[shares < 1])) * np.log(len(np.unique(groups)))
    return bool(-np.log(shares).sum() - table_entropy > _MIN_EVIDENCE)


def _is_step_function(groups: np.ndarray, values: np.ndarray) -> bool:
    """Tell whether several ``groups`` are disjoint intervals of ``values``, beyond chance."""
    ranges = pd.Series(values).groupby(groups).agg(["min", "max"]).sort_values("min").to_numpy()
    is_disjoint = bool((ranges[1:, 0] > ranges[:-1, 1]).all())
    return is_disjoint and _is_determined(groups, groups, np.zeros_like(groups))


class _Search:
    """A model's rows or occasions, with the columns and keys that may determine a group."""

    def __init__(self, model: Any) -> None:
        self.model = model
        observations = model.observations
        name = next(iter(observations.responses))
        self.categories = [table.text(x) for x in observations.levels[name]]
        self.columns: dict[Any, pd.Series] = {}
        for column in model.data.columns.unique():
            with suppress(DataError):  # It varies by alternative, or has gaps.
                self.columns[column] = model.by_observation(column)
        self.choices = np.full(len(next(iter(self.columns.values()))), -1)
        self.choices[observations.rows] = observations.responses[name]
        self.outcomes = list(observations.responses)
        if model.sequential and model.trials.events.payoffs is None:
            self.outcomes.append(model.trials.columns.reward)
        self.design = [x for x in model.columns if x in self.columns and x not in self.outcomes]

    @cached_property
    def codes(self) -> dict[Any, np.ndarray]:
        """The codes (n,) of each column that holds scalars."""
        codes = {}
        for name, values in self.columns.items():
            with suppress(TypeError):
                codes[name] = _encode(values.to_numpy())
        return codes

    def _list_attributes(self) -> Iterator[np.ndarray]:
        """Yield the numbers (n, J) that each category has: payoffs, or alternatives' attributes."""
        if self.model.sequential:
            if (payoffs := self.model.trials.events.payoffs) is not None:
                yield np.asarray(payoffs, float)
            return
        for name, is_categorical in self.model.covariates.items():
            cells = self.model.cells(name)
            if is_categorical or len(cells) != len(self.categories):
                continue
            matrix = np.full((len(self.choices), len(cells)), np.nan)
            for index, (column, owners) in enumerate(cells.values()):
                values = table.column(self.model.data, column)[owners >= 0]
                matrix[owners[owners >= 0], index] = table.numbers_in(values)
            yield matrix

    def list_keys(self, by: Any) -> Iterator[_Key]:
        """Yield the functions of the response that a column other than ``by`` could follow from."""
        count = len(self.categories)
        responses = np.broadcast_to(np.arange(count), (len(self.choices), count))
        yield _Key(responses)
        for matrix in self._list_attributes():
            yield _Key(_encode(matrix))
            yield _Key(_encode(np.sign(matrix)))
            for extreme in (np.fmax, np.fmin):
                yield _Key(1 * (matrix == extreme.reduce(matrix, 1, keepdims=True)))
        for name, codes in self.codes.items():
            if name == by or name in self.outcomes:
                continue
            values = self.columns[name]
            if (targets := self._read_categories(name)) is not None:
                yield _Key(1 * (responses == targets[:, None]), codes, name)
            contexts = [codes]
            if values.dtype.kind in "if":
                contexts.append(_encode(np.sign(values.to_numpy(float, na_value=np.nan))))
            for context in contexts:
                yield _Key(context[:, None] * count + responses, context, name)

    def _read_categories(self, name: Any) -> np.ndarray | None:
        """Return a column as the response's codes (n,), if it holds only the response's labels."""
        codes = self.codes[name]
        if codes.max() >= len(self.categories):
            return None
        labels = self.columns[name].iloc[np.unique(codes, return_index=True)[1]]
        positions = pd.Index(self.categories).get_indexer(pd.Index(map(table.text, labels)))
        return positions[codes] if (positions >= 0).all() else None

    def rank_column(self, name: Any) -> tuple[_Role, bool]:
        """Return a column's role, and whether it is not a categorical, which breaks ties."""
        codes, values = self.codes[name], self.columns[name]
        coarse = (
            x
            for x in map(self.codes.get, self.design)
            if x is not None and _MIN_ROWS_PER_VALUE * x.max() < len(x)
        )
        if name in self.design or any(_is_function(codes, x) for x in coarse):
            role = _Role.DESIGN
        elif values.dtype.kind != "b" and self._read_categories(name) is not None:
            role = _Role.CATEGORY_LABELS
        else:
            role = _Role.INDICATOR if values.isin([0, 1]).all() else _Role.OTHER
        return role, not isinstance(values.dtype, pd.CategoricalDtype)

    def find_keys(self, by: Any, groups: np.ndarray, rows: np.ndarray) -> Iterator[_Key]:
        """Yield the keys whose values at ``rows`` determine ``groups``, which has one for each."""
        for key in self.list_keys(by):
            context = np.zeros_like(groups) if key.context is None else key.context[rows]
            if _is_determined(groups, key.codes[rows, self.choices[rows]], context) and (
                key.column is None or self.rank_column(key.column) <= self.rank_column(by)
            ):
                yield key

    def find_outcome(self, groups: np.ndarray, rows: np.ndarray) -> Any:
        """Return the response time or reward, at ``rows``, of which ``groups`` are intervals."""
        for name in self.outcomes[1:]:
            values = pd.to_numeric(self.columns[name], errors="coerce").to_numpy(float)[rows]
            is_known = ~np.isnan(values)
            if _is_step_function(groups[is_known], values[is_known]):
                return name
        return None


def _tabulate_groups(search: _Search, by: Any, groups: np.ndarray) -> np.ndarray | None:
    """Return each row's group (n, J) under each response, or None if the response is irrelevant."""
    rows = np.flatnonzero(search.choices >= 0)
    reason = None
    for key in search.find_keys(by, groups[rows], rows):
        if key.column is not None and search.rank_column(key.column) == search.rank_column(by):
            reason = (
                f"by={by!r} and the column {key.column!r} are linked by the response, so one of "
                "them follows from it. Make the one that the design fixes a categorical."
            )
            continue
        lookup = np.full(key.codes.max() + 1, -1)
        lookup[key.codes[rows, search.choices[rows]]] = groups[rows]
        if (lookup[key.codes[rows]] >= 0).all():
            return lookup[key.codes]
        reason = reason or (
            f"by={by!r} follows from the response, but the data do not show its value for every "
            "response that a replicate could make. Split by a column that the design fixes. For "
            "accuracy, add a column with the label of the correct response."
        )
    if reason is not None:
        raise ModelError(reason)
    if (outcome := search.find_outcome(groups[rows], rows)) is None:
        return None
    if outcome in search.model.observations.responses:
        raise ModelError(
            f"by={by!r} follows from the response {outcome!r}, which differs in each replicate. "
            "Split by a column that the design fixes."
        )
    if not isinstance(search.columns[by].dtype, pd.CategoricalDtype):
        raise ModelError(
            f"by={by!r} follows from the reward {outcome!r}, which is unknown for a replicate's "
            f"choices. Give the model reward= a column for each option, or, if the design fixes "
            f"{by!r}, make it a categorical."
        )
    return None


def _is_lagged(search: _Search, by: Any, groups: np.ndarray) -> bool:
    """Tell whether a learner's ``groups`` follow from the previous trial's response."""
    previous = search.model.trials.history[1]
    rows = np.flatnonzero((previous >= 0) & (search.choices[previous] >= 0))
    has_key = next(search.find_keys(by, groups[rows], previous[rows]), None) is not None
    return has_key or search.find_outcome(groups[rows], previous[rows]) is not None


def read_split(model: Any, by: Any) -> Split:
    """Return the groups that the column ``by``, or None, gives a formula model's observations."""
    rows = model.observations.rows
    if by is None:
        return Split(np.zeros(len(rows), int))
    groups, levels = Levels.encode(model.by_observation(by))
    split = Split(groups[rows], levels.values)
    search = _Search(model)
    if search.rank_column(by)[0] == _Role.DESIGN:
        return split
    if (by_response := _tabulate_groups(search, by, groups)) is not None:
        return replace(split, by_response=by_response[rows])
    return replace(split, is_lagged=model.sequential and _is_lagged(search, by, groups))
