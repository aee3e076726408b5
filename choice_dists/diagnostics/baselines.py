"""Find the fitted observations that a scenario modifies, which are its default baseline."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError
from choice_dists.core.plausibility import skip_plausibility_checks
from choice_dists.models import table
from choice_dists.models.base import CrossSection
from choice_dists.models.labels import match_labels
from choice_dists.models.probit.model import ProbitModel

#: A covariate with fewer distinct values can be changed to other fitted values in every row.
_MIN_DISTINCT_VALUES = 20
#: Columns identify observations if at least this share of their combinations is distinct.
_MIN_DISTINCT_SHARE = 0.9
#: Responses that change this often between adjacent rows do not agree with other rows by chance.
_MIN_RESPONSE_CHANGES = 20

#: One column's codes in the fitted data (n,) and in the scenario (m,), with -1 for a new value.
type Codes = tuple[np.ndarray, np.ndarray]


def _encode(fitted: pd.Series, scenario: pd.Series) -> Codes:
    (fitted_codes, known), (codes, distinct) = map(pd.factorize, (fitted, scenario))
    known, distinct = (pd.Index(np.asarray(x)) for x in (known, distinct))
    is_numeric = known.dtype.kind in "iuf" and distinct.dtype.kind in "iuf"
    indices = known.get_indexer(distinct) if is_numeric else match_labels(known, distinct)
    return fitted_codes, indices[codes]


def _encode_columns(
    fitted: CrossSection, scenario: CrossSection, names: Iterable[Any]
) -> dict[Any, Codes]:
    """Encode those of the columns ``names`` that have one value for each observation in both."""
    codes = {}
    for name in names:
        # The column is absent, has missing or unhashable values, or varies by alternative.
        with suppress(DataError, TypeError):
            pair = fitted.by_observation(name), scenario.by_observation(name)
            if not any(values.hasnans for values in pair):
                codes[name] = _encode(*pair)
    return codes


def _combine(columns: Iterable[Codes], fitted_count: int, scenario_count: int) -> Codes:
    """Return one code for each combination of ``columns``. The fitted ones run from 0."""
    keys = np.zeros(fitted_count + scenario_count, int)
    for codes in columns:
        keys = pd.factorize(keys * (fitted_count + 1) + np.concatenate(codes) + 1)[0]
    return keys[:fitted_count], keys[fitted_count:]


def _match_keys(fitted: np.ndarray, scenario: np.ndarray) -> np.ndarray | None:
    """Pair observations (m,) by key, if the scenario has all or none of those with each key."""
    fitted_counts = np.bincount(fitted, minlength=scenario.max() + 1)[scenario]
    if (fitted_counts == 1).all():
        return np.unique(fitted, return_index=True)[1][scenario]
    if (fitted_counts != np.bincount(scenario)[scenario]).any():
        return None
    selected, indices = np.flatnonzero(np.isin(fitted, scenario)), np.empty(len(scenario), int)
    indices[np.argsort(scenario, kind="stable")] = selected[
        np.argsort(fitted[selected], kind="stable")
    ]
    return indices


def _match_index(fitted: pd.Index, scenario: pd.Index) -> np.ndarray | None:
    if fitted.equals(scenario):
        return np.arange(len(fitted))
    if not fitted.is_unique or fitted.nlevels != scenario.nlevels:
        return None
    indices = fitted.get_indexer(scenario)
    return indices if (indices >= 0).all() else None


def _match_content(fitted: CrossSection, scenario: CrossSection) -> np.ndarray | None:
    """Pair observations by the columns that the scenario has left unchanged."""
    counts = len(fitted.weights), len(scenario.weights)
    columns = _encode_columns(fitted, scenario, fitted.data.columns.unique())
    id_name, occasion_name = _get_key_names(fitted)
    inputs = set(fitted.columns) - {id_name, occasion_name, *fitted.levels}
    unchanged = {
        name: (old, new)
        for name, (old, new) in columns.items()
        if new.min() >= 0
        and (name not in inputs or (old.max() >= _MIN_DISTINCT_VALUES and np.ptp(new) > 0))
    }
    old, new = _combine(unchanged.values(), *counts)
    if (indices := _match_keys(old, new)) is not None:
        return indices
    # Fitted observations that are equal in all the model's inputs are interchangeable.
    is_identifying = old.max() + 1 >= _MIN_DISTINCT_SHARE * len(old) and new.max() <= old.max()
    if is_identifying and inputs <= set(columns):
        detailed = _combine([(old, new), *(columns[name] for name in inputs)], *counts)[0]
        first = np.unique(old, return_index=True)[1]
        if not np.isin(new, old[detailed != detailed[first][old]]).any():
            return first[new]
    return None


def _get_key_names(model: CrossSection) -> tuple[str | None, str | None]:
    """Return the columns of the decider and the occasion, which only a probit has."""
    if isinstance(model, ProbitModel):
        return model.choices.columns.id, model.choices.columns.occasion
    return None, None


def _get_row_observations(model: CrossSection) -> np.ndarray:
    """Return the observation (rows,) of each input row."""
    if isinstance(model, ProbitModel):
        return model.choices.occasion
    return np.arange(len(model.weights))


def _match_observations(fitted: CrossSection, scenario: CrossSection) -> np.ndarray | None:
    """Return the fitted observation (m,) of each of the scenario's, or None if that is unclear."""
    counts = len(fitted.weights), len(scenario.weights)
    keys = _encode_columns(fitted, scenario, filter(None, _get_key_names(fitted)))
    old, new = _combine(keys.values(), *counts)
    if keys and old.max() + 1 == len(old) and new.max() < len(old):
        return new

    old_index, new_index = (
        x.data.index[table.first_rows(_get_row_observations(x))] for x in (fitted, scenario)
    )
    by_index = _match_index(old_index, new_index)
    if by_index is None and counts[0] == counts[1] and new_index.equals(pd.RangeIndex(counts[1])):
        by_index, old_index = np.arange(counts[1]), new_index
    responses = _encode_columns(fitted, scenario, fitted.levels)
    evidence = [*keys.values(), *responses.values()]
    is_consistent = by_index is not None and all((x[by_index] == y).all() for x, y in evidence)
    # An index that was reset names the first rows, whichever rows the scenario has.
    may_be_reset = new_index.nlevels == 1 and new_index.isin(range(counts[1])).all()
    is_whole = old_index.equals(new_index)
    is_confirmed = any(
        np.count_nonzero(np.diff(y)) >= _MIN_RESPONSE_CHANGES for _, y in responses.values()
    )
    if is_consistent and evidence and (is_confirmed or is_whole or not may_be_reset):
        return by_index
    if (by_content := _match_content(fitted, scenario)) is not None:
        return by_content
    return by_index if is_whole or (is_consistent and not may_be_reset) else None


def select_baseline(fitted: CrossSection, scenario: CrossSection) -> CrossSection:
    """Return the model of the ``fitted`` observations that ``scenario`` has, in its order."""
    if (indices := _match_observations(fitted, scenario)) is None:
        raise DataError(
            f"The scenario's {len(scenario.weights):,} observations cannot be matched with the "
            f"{len(fitted.weights):,} fitted ones by their ids, index or unchanged columns, so "
            "their baseline is unknown. Give the same rows before the change as baseline=. To "
            "compare with the whole sample, give baseline=fit.model.data."
        )
    # GHK's points depend on the ids, so both cases need them or neither.
    id_name, frame = _get_key_names(fitted)[0], fitted.data
    if id_name is not None and id_name in frame.columns and not table.has(scenario.data, id_name):
        frame = frame.drop(columns=id_name) if len(frame) == len(fitted.weights) else frame
    elif np.array_equal(indices, np.arange(len(fitted.weights))):
        return fitted
    rows = pd.DataFrame({"observation": _get_row_observations(fitted)}).reset_index()
    selected = pd.DataFrame({"observation": indices}).merge(rows, "left")["index"]
    with skip_plausibility_checks():
        return fitted.with_data(frame.iloc[selected.to_numpy()])
