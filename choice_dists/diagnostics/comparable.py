"""Decide whether fits' likelihoods are of the same data, by the same criterion."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError
from choice_dists.core.precision import use_standard_config
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.resampling import observed
from choice_dists.models import table
from choice_dists.models.base import FormulaModel


def _criterion(fit: Fit) -> str:
    kind = f"composite ({fit.facts.get('Criterion', 'unnamed')})" if fit.composite else "full"
    weighted = fit.units is not None and fit.units.sampling_scale is not None
    return f"{fit.method} of the {'sampling-weighted ' * weighted}{kind} likelihood"


def _require_one_accuracy(fits: Mapping[Any, Fit]) -> None:
    """Refuse fits between which an approximation's error would count as a difference."""
    rough = {
        name: x
        for name, x in fits.items()
        if x.checked_with is None and x.approximation in ("Solow-Joe", "Laplace")
    }
    # With two factors there is nothing better than Laplace, even beside an exact likelihood.
    forced = any(
        x.approximation == "Laplace" and x.request.integration == "auto" for x in rough.values()
    )
    for name, fit in rough.items():
        for other, x in fits.items():
            exact = x.approximation in ("exact", "as written")
            if (other not in rough or x.approximation != fit.approximation) and not (
                forced and exact
            ):
                remedy = f"{other!r} with integration='laplace'" if forced else "with the defaults"
                raise ModelError(
                    f"The fit {name!r} uses {fit.approximation} unchecked and {other!r} does not, "
                    f"so its error would count as a difference in fit. Refit {remedy}."
                )


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, 1e-9, 0, equal_nan=True)


@use_standard_config()
def _outcomes(fit: Fit) -> list[np.ndarray]:
    """Return the responses that count, and then their weights; or nothing, for factors."""
    if isinstance(fit.model, FormulaModel):
        found = fit.model.observations
        arrays = [*found.responses.values(), found.weights]
    else:
        arrays = observed.weighted(fit.setting.bound())
    return [x[arrays[-1] > 0] for x in arrays]


def _described(model: FormulaModel, names: Iterable[Any]) -> pd.DataFrame:
    """Tabulate each observation's responses and weight, and the columns that describe it."""
    found, columns = model.observations, {}
    for name in names:
        with suppress(DataError):  # It varies by alternative, or has gaps.
            columns[name] = model.by_observation(name).map(table.text).to_numpy()[found.rows]
    for name, codes in found.responses.items():
        labels = found.levels.get(name)
        columns[name] = codes if labels is None else np.array([*map(table.text, labels), ""])[codes]
    return pd.DataFrame({**columns, "its weight": found.weights.round(9)})


def _same_observations(first: FormulaModel, second: FormulaModel) -> bool:
    """Tell whether models have the same observations in any order and layout."""
    names = first.data.columns.intersection(second.data.columns)
    these, those = (_described(x, names) for x in (first, second))
    shared = these.columns.intersection(those.columns)
    ours, theirs = (pd.util.hash_pandas_object(x[shared], index=False) for x in (these, those))
    responses = [list(x.observations.responses) for x in (first, second)]
    return responses[0] == responses[1] and np.array_equal(np.sort(ours), np.sort(theirs))


def _same_data(first: Fit, second: Fit) -> bool:
    these, those = _outcomes(first), _outcomes(second)
    if not these or not those:
        # A factor hides its data, so some argument has to be shared.
        ours, theirs = (jax.tree.leaves((x.args, dict(x.kwargs))) for x in (first, second))
        sizes = {x.units.weights.sum() for x in (first, second) if x.units}
        largest = [x for x in ours if np.ndim(x)] or ours
        shared = any(np.array_equal(x, y) for x in largest for y in theirs)
        return (shared or not ours or not theirs) and (len(sizes) < 2 or bool(these or those))
    if len(these) != len(those):
        return False
    pairs = list(zip(these, those, strict=True))
    formulas: list[Any] = [x.model for x in (first, second) if isinstance(x.model, FormulaModel)]
    if not formulas:
        return all(_close(np.sort(x), np.sort(y)) for x, y in pairs)
    # Categories may be coded in another order.
    if _close(*(pd.factorize(x)[0] for x in pairs[0])) and all(_close(*x) for x in pairs[1:]):
        return True
    return len(formulas) == 2 and _same_observations(*formulas)


def require_comparable(fits: Mapping[Any, Fit]) -> None:
    """Refuse fits whose criteria, approximations or data differ."""
    (name, first), *others = fits.items()
    for other, fit in others:
        pair = f"The fits {name!r} and {other!r}"
        if _criterion(first) != _criterion(fit):
            raise ModelError(
                f"{pair} have different criteria: {_criterion(first)}, and {_criterion(fit)}. "
                "Refit one, or compare their heldout_loglik or coefficient_table."
            )
        if not _same_data(first, fit):
            raise ModelError(
                f"{pair} are of different data. Fit the same observations, with the same weights."
            )
    _require_one_accuracy(fits)
