"""Draws as the labelled groups that ArviZ takes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from choice_dists.estimators.bayes import predictive
from choice_dists.estimators.bayes.ordering import argsort_copies
from choice_dists.estimators.bayes.pointwise import OBSERVATION, Pointwise
from choice_dists.estimators.bayes.sample import Sample

if TYPE_CHECKING:
    import xarray as xr


def _safe(name: object) -> str:
    """ArviZ's container reads a slash as a path, and keeps two names for itself."""
    return {"chain": "chain_", "draw": "draw_"}.get(str(name), str(name).replace("/", "÷"))


def _coordinate(index: pd.Index) -> np.ndarray:
    """Return labels that netCDF can hold and ArviZ can select by."""
    if index.has_duplicates or index.nlevels > 1:
        return np.arange(len(index))
    values = np.asarray(index)
    return values.astype(str) if values.dtype == object else values


def dataset(
    arrays: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
    dims: Mapping[str, list[str]],
    indexes: Mapping[str, pd.Index],
) -> xr.Dataset:
    """Label arrays whose first axis holds the draws ``shape``, unless that is empty."""
    import arviz_base  # noqa: PLC0415 (slow to import)

    axes = {_safe(x) for name in arrays for x in dims.get(name, ())}
    names = {name: _safe(name) + "_" * (_safe(name) in axes) for name in arrays}
    return arviz_base.dict_to_dataset(
        {
            names[k]: x.reshape(shape + x.shape[1:]) if shape else np.atleast_1d(x)
            for k, x in arrays.items()
        },
        sample_dims=["chain", "draw"][: len(shape)],
        dims={names[k]: [_safe(x) for x in dims.get(k, ())] for k in arrays},
        coords={_safe(name): _coordinate(x) for name, x in indexes.items()},
        check_conventions=False,
    )


def _parameters(sample: Sample, picked: np.ndarray) -> xr.Dataset:
    description, draws = sample.program.description, picked.ravel()
    arrays = {k: sample.values[k][draws] for k in description.labels or sample.values}
    dims = dict(sample.program.dims)
    indexes: dict[str, pd.Index] = {}
    for group in description.groups if sample.sampled else ():
        name, axes = f"effects({group.name})", [group.name, f"effect({group.name})"]
        arrays[name], dims[name] = sample.effects[group.name][draws], axes
        indexes |= dict(zip(axes, (group.levels, pd.Index(group.effects)), strict=True))
    return dataset(arrays, picked.shape, dims, indexes)


def _data(sample: Sample, arrays: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> xr.Dataset:
    if not sample.program.description.labels:
        return dataset(arrays, shape, sample.program.dims, {})
    observations = sample.program.setting.model.observations
    dims = {name: [OBSERVATION] for name in arrays}
    order = argsort_copies(observations.index, observations.rows)
    ordered = {name: x[..., order] for name, x in arrays.items()}
    labelled = dataset(ordered, shape, dims, {OBSERVATION: observations.index[order]})
    for name, variable in zip(arrays, labelled.data_vars.values(), strict=True):
        if name in observations.levels:
            variable.attrs["categories"] = list(map(str, observations.levels[name]))
    return labelled


def _untied(logliks: np.ndarray) -> np.ndarray:
    """ArviZ's LOO fails on a term that no parameter moves, such as a choice with one option."""
    ramp = np.linspace(-1e-10, 0, len(logliks))
    constant = np.ptp(logliks, axis=0) < 1e-10
    return logliks + np.multiply.outer(ramp, constant) if constant.any() else logliks


def tree(
    sample: Sample,
    picked: np.ndarray,
    statistics: Mapping[str, np.ndarray],
    *,
    group: str = "posterior",
    pointwise: Pointwise | None = None,
    seed: int | None = None,
) -> xr.DataTree:
    """Gather the ``picked`` draws as ``group``, with predictive draws if there is a ``seed``."""
    import xarray as xr  # noqa: PLC0415 (slow to import)

    groups: dict[str, Any] = {group: _parameters(sample, picked)}
    if statistics:
        flat = {name: x.ravel()[picked.ravel()] for name, x in statistics.items()}
        groups["sample_stats"] = dataset(flat, picked.shape, {}, {})
    if observed := predictive.observed(sample.program):
        groups["observed_data"] = _data(sample, observed, ())
    if pointwise is not None:
        whole = {
            k for k, x in pointwise.values.items() if x.shape[1:] == np.shape(observed.get(k, 0))
        }
        dims, indexes = {k: x for k, x in sample.program.dims.items() if k in whole}, {}
        if (index := pointwise.index) is not None:
            axis = str(index.name or "unit")
            dims, indexes = {name: [axis] for name in pointwise.values}, {axis: index}
        terms = {name: _untied(x) for name, x in pointwise.values.items()}
        groups["log_likelihood"] = dataset(terms, picked.shape, dims, indexes)
    if seed is not None:
        replicated = predictive.replicated(sample, picked, seed)
        groups[f"{group}_predictive"] = _data(sample, replicated, picked.shape)
    return xr.DataTree.from_dict(groups)
