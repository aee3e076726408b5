"""How predicted shares respond to the covariates."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError, listing
from choice_dists.core.plausibility import skip_plausibility_checks
from choice_dists.diagnostics.baselines import select_baseline
from choice_dists.diagnostics.continuity import find_discontinuous_terms
from choice_dists.diagnostics.functions import derived
from choice_dists.diagnostics.inputs import chosen, fitted, opened
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.fit import Fit
from choice_dists.models import table
from choice_dists.models.base import Cells, CrossSection, Params
from choice_dists.models.table import Levels

#: Of a central difference, relative to a covariate's size or spread, whichever is less.
_STEP = 1e-4
#: The ranges of a share, of a difference of two shares, and of a slope.
_SHARE_BOUNDS, _CHANGE_BOUNDS, _SLOPE_BOUNDS = (0.0, 1.0), (-1.0, 1.0), (-np.inf, np.inf)

#: Maps parameters to a row of values, one for each category, for each label.
Measure = Callable[[Params], dict[str, np.ndarray]]


class _Move(NamedTuple):
    """The gap from a covariate a little lower to one higher, and what makes it a slope (n,)."""

    gap: Any
    weights: np.ndarray


def _model(result: Fit | Posterior, newdata: Any) -> CrossSection:
    if not isinstance(model := result.model, CrossSection):
        raise ModelError(
            "This takes a ProbitModel or an OrderedModel. For any other, write what you want to "
            "know for derived; a learner has natural_parameters too."
        )
    if newdata is None and isinstance(result, Fit):
        result.require_all_rows()
    return model if newdata is None else model.with_data(newdata)


def _shares(model: CrossSection, params: Params) -> np.ndarray:
    return model.weights @ model.probabilities(params) / model.weights.sum()


def _with(model: CrossSection, cells: Cells, values: Any) -> CrossSection:
    """Return the model with ``values`` in a covariate's cells."""
    column, own = table.column(model.data, cells.column), cells.owners >= 0
    changed = np.array(column, float if np.ndim(values) else object)
    changed[own] = values
    frame = model.data
    frame[cells.column] = pd.Series(changed, frame.index).infer_objects()
    with skip_plausibility_checks():
        return model.with_data(frame)


def _values(model: CrossSection, cells: Cells) -> pd.Series:
    return table.column(model.data, cells.column)[cells.owners >= 0]


def _move(model: CrossSection, cells: Cells, relative: bool, step: float) -> _Move:
    x, owners = table.numbers_in(_values(model, cells)), cells.owners[cells.owners >= 0]
    varies = np.ptp(x) > 1e-9 * np.abs(x).max()
    spread = np.std(x) if varies else abs(x[0]) or 1
    steps = step * np.clip(np.abs(x), 1e-3 * spread, spread)
    # A spline or a root may not exist beyond the data.
    limits = (x.min(), x.max()) if varies else (-np.inf, np.inf)
    low, high = (np.clip(x + sign * steps, *limits) for sign in (-1, 1))
    weights = np.zeros(len(model.weights))
    weights[owners] = model.weights[owners] * (x if relative else 1) / (high - low)
    return _Move(_with(model, cells, low).gap(_with(model, cells, high)), weights)


def _slopes(
    model: CrossSection, moves: Mapping[str, _Move], relative: bool, params: Params
) -> dict[str, np.ndarray]:
    """Return the probabilities' mean slopes in covariates, or the shares' in their logarithms."""
    probabilities, differences = model.differences(params, (x.gap for x in moves.values()))
    total = model.weights @ probabilities if relative else model.weights.sum()
    total = np.where(total > 0, total, np.nan)
    pairs = zip(moves.items(), differences, strict=True)
    return {label: move.weights @ x / total for (label, move), x in pairs}


def _checked_slopes(
    model: CrossSection, wanted: Mapping[str, list[str]], relative: bool, params: Params
) -> Measure:
    """Measure the slopes in the ``wanted`` cells of some variables, if they have any."""
    remedy = "Compare scenarios with shares, or name other variables."
    places: dict[str, Cells] = {}
    discontinuous = find_discontinuous_terms(model.encodings)
    for name, labels in wanted.items():
        if name in discontinuous:
            raise ModelError(
                f"The term {discontinuous[name]!r} is not known to be continuous in {name!r}, so "
                "the probabilities may jump, and a slope would miss that. Write a hinge with "
                f"np.maximum. {remedy}"
            )
        places |= {label: x for label, x in model.cells(name).items() if label in labels}

    def measure(step: float) -> Measure:
        moves = {label: _move(model, x, relative, step) for label, x in places.items()}
        return partial(_slopes, model, moves, relative)

    coarse, fine = measure(4 * _STEP)(params), measure(_STEP)
    for label, slopes in fine(params).items():
        if np.nanmax(np.abs(slopes)) > 1.05 * np.nanmax(np.abs(coarse[label])):
            raise ModelError(
                f"At some values of {places[label].column!r} the slope is not finite. {remedy}"
            )
    return fine


def _selected(
    model: CrossSection, variables: Any, names: list[str], argument: str
) -> dict[str, list[str]]:
    """Return the labels of each variable's cells that the user asked for, by name or by label."""
    labels = {name: list(model.cells(name)) for name in names}
    ((_, categories),), known = model.levels.items(), [x for own in labels.values() for x in own]
    possible = [f"{name}[{table.text(x)}]" for name in names for x in categories]
    wanted = chosen(
        names if variables is None else variables, [*names, *known, *possible], argument
    )
    if absent := [x for x in wanted if x not in (*names, *known)]:
        raise ModelError(f"In these data, no alternative on offer has its own {listing(absent)}.")
    pairs = [
        (name, x) for word in wanted for name in names for x in labels[name] if word in (name, x)
    ]
    return {name: [x for owner, x in pairs if owner == name] for name, _ in pairs}


def _levels(model: CrossSection, name: str) -> pd.Index | None:
    """Return the levels of a covariate that holds labels or only 0 and 1."""
    values = pd.concat([_values(model, x) for x in model.cells(name).values()])
    if model.covariates[name] or values.isin([0, 1]).all():
        with skip_plausibility_checks():
            return Levels.encode(values)[1].values
    return None


def _rows(label: str, levels: pd.Index | None) -> list[str]:
    """Label a slope, or the changes from the first of some ``levels`` to each other."""
    if levels is None:
        return [label]
    return [f"{label}: {table.text(x)} - {table.text(levels[0])}" for x in levels[1:]]


def _contrasts(model: CrossSection, cells: Cells, label: str, levels: pd.Index) -> Measure:
    models = [_with(model, cells, x) for x in levels]

    def measure(params: Params) -> dict[str, np.ndarray]:
        first, *others = (_shares(x, params) for x in models)
        return {row: x - first for row, x in zip(_rows(label, levels), others, strict=True)}

    return measure


def _tabulate(
    result: Any,
    categories: pd.Index,
    bounds: Mapping[str, tuple[float, float]],
    row_name: str,
    measures: Sequence[Measure],
    **options: Any,
) -> pd.DataFrame:
    """Tabulate ``measures`` by row and category. ``bounds`` has the range of each row in order."""
    model, labels = fitted(result).model, list(bounds)
    (response,) = model.levels

    def values(params: pd.Series) -> np.ndarray:
        given = params.to_dict()
        own = {label: given[label] for label in model.labels}
        found = {label: x for measure in measures for label, x in measure(own).items()}
        return np.concatenate([found[label] for label in labels])

    index = pd.MultiIndex.from_product([labels, categories], names=[row_name, response])
    lower, upper = np.repeat(list(bounds.values()), len(categories), axis=0).T
    return derived(result, values, bounds=(lower, upper), **options).set_axis(index)


def _get_categories(model: CrossSection) -> pd.Index:
    (categories,) = model.levels.values()
    return categories


def marginal_effects(
    result: Any,
    variables: Any = None,
    *,
    newdata: Any = None,
    level: float = 0.95,
    draws: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return average marginal effects on each category's population probability.

    A variable moves in every term that uses it. One that holds labels, or only 0 and 1, gives the
    change from its first level to each other.

    Parameters
    ----------
    result : Fit, Posterior, Refits or numpyro.infer.MCMC
        Of a probit or an ordered model.
    variables : str or sequence of str, optional
        By default all. An attribute moves for one alternative at a time, as ``price[A]``.
    newdata : DataFrame, optional
        The rows to average over, with their weights; by default the fitted ones.
    level, draws, seed
        As in `derived`.

    Returns
    -------
    DataFrame indexed by variable and category, with the columns of `derived`
    """
    own = fitted(result := opened(result))
    model = _model(own, newdata)
    wanted = _selected(model, variables, list(model.covariates), "variables=")
    levels = {name: _levels(own.model, name) for name in wanted}
    places = [(name, label) for name, labels in wanted.items() for label in labels]
    measures = [
        _contrasts(model, model.cells(name)[label], label, own_levels)
        for name, label in places
        if (own_levels := levels[name]) is not None
    ]
    if numeric := {name: labels for name, labels in wanted.items() if levels[name] is None}:
        measures.append(_checked_slopes(model, numeric, False, own.params))
    bounds = {
        row: _SLOPE_BOUNDS if levels[name] is None else _CHANGE_BOUNDS
        for name, label in places
        for row in _rows(label, levels[name])
    }
    return _tabulate(
        result,
        _get_categories(model),
        bounds,
        "variable",
        measures,
        level=level,
        draws=draws,
        seed=seed,
    )


def elasticities(
    result: Any,
    variables: Any = None,
    *,
    newdata: Any = None,
    level: float = 0.95,
    draws: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return own and cross elasticities of the predicted shares.

    Each is the percentage change in a share when a variable rises by one percent for everyone,
    which is the mean of individual elasticities, weighted by their probabilities.

    Parameters
    ----------
    result, variables, newdata, level, draws, seed
        As in `marginal_effects`. Only variables that hold quantities apply.

    Returns
    -------
    DataFrame indexed by variable and category, with the columns of `derived`
    """
    own = fitted(result := opened(result))
    model = _model(own, newdata)
    numeric = [name for name in model.covariates if _levels(own.model, name) is None]
    wanted = _selected(model, variables, numeric, "variables=, which takes quantities,")
    slopes = _checked_slopes(model, wanted, True, own.params)
    bounds = {label: _SLOPE_BOUNDS for labels in wanted.values() for label in labels}
    return _tabulate(
        result,
        _get_categories(model),
        bounds,
        "variable",
        [slopes],
        level=level,
        draws=draws,
        seed=seed,
    )


def shares(
    result: Any,
    scenario: Any = None,
    *,
    baseline: Any = None,
    level: float = 0.95,
    draws: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return the predicted shares, and how they change under a scenario.

    Parameters
    ----------
    result : Fit, Posterior, Refits or numpyro.infer.MCMC
        Of a probit or an ordered model.
    scenario : DataFrame, optional
        The data as they would be, such as with other prices, availability or alternatives.
    baseline : DataFrame, optional
        The data as they are. By default, the fitted observations that the scenario has.
    level, draws, seed
        As in `derived`.

    Returns
    -------
    DataFrame indexed by case and category, with the columns of `derived`
        The cases are ``baseline``, ``scenario`` and ``change``. An alternative that a case
        lacks has the share 0 there.
    """
    own = fitted(result := opened(result))
    models = {"baseline": _model(own, baseline)}
    if scenario is not None:
        models["scenario"] = _model(own, scenario)
        if baseline is None:
            models["baseline"] = select_baseline(models["baseline"], models["scenario"])
    names = {case: list(map(table.text, _get_categories(x))) for case, x in models.items()}
    categories = _get_categories(models["baseline"])
    if scenario is not None:
        is_added = ~np.isin(names["scenario"], names["baseline"])
        if is_added.any():
            categories = categories.append(_get_categories(models["scenario"])[is_added])
    # Maps each case's shares to all the categories.
    selectors = {
        case: np.equal.outer(own_names, list(map(table.text, categories)))
        for case, own_names in names.items()
    }

    def measure(params: Params) -> dict[str, np.ndarray]:
        found = {case: _shares(model, params) @ selectors[case] for case, model in models.items()}
        if scenario is not None:
            found["change"] = found["scenario"] - found["baseline"]
        return found

    bounds = dict.fromkeys(models, _SHARE_BOUNDS)
    if scenario is not None:
        bounds["change"] = _CHANGE_BOUNDS
    return _tabulate(
        result, categories, bounds, "case", [measure], level=level, draws=draws, seed=seed
    )
