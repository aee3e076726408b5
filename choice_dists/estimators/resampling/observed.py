"""Read, redraw and exchange the data of a hand-written model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from choice_dists.core.errors import ModelError
from choice_dists.estimators import sites, units
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.preparation import Setting

#: An argument that is the same in this many simulated data sets is taken for a constant.
_PROBES = 50
SCAN_LAG_REMEDY = (
    "In a scan, carry the value that numpyro.sample returns, and not the scanned input."
)


def _read(model: Callable[[], Any]) -> tuple[dict[str, np.ndarray], dict[str, list]]:
    """Return each observed site's value, and the arrays of its distribution other than masks."""
    layout, _ = sites.outline(model, len)
    # A parameter at zero would hide whatever it multiplies.
    position = np.random.default_rng(0).uniform(0.1, 0.5, len(layout.bounded))

    def read(position: Array) -> tuple[dict, dict]:
        found = {k: x for k, x in sites.run(model, layout, position)[0].items() if sites.is_data(x)}
        return {k: x["value"] for k, x in found.items()}, {
            k: [x for x in jax.tree.leaves(site["fn"]) if jnp.result_type(x).kind != "b"]
            for k, site in found.items()
        }

    return compile_closure(read, position, quickly=True)(position)


def values(model: Callable[[], Any]) -> dict[str, np.ndarray]:
    """Return the observations by site."""
    return _read(model)[0]


def weighted(model: Callable[[], Any]) -> list[np.ndarray]:
    """Return all the observed values (n,) and their weights (n,), or nothing if there are none."""

    def read() -> list[Array]:
        pairs = []
        for site in filter(sites.is_data, sites.survey(model)[0].values()):
            scales = units.scales(site)[(..., *[None] * site["fn"].event_dim)]
            pairs.append([x.ravel() for x in jnp.broadcast_arrays(site["value"], scales)])
        return [jnp.concatenate(x) for x in zip(*pairs, strict=True)]

    return compile_closure(read, quickly=True)()


def _differ(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(
        x is not y and not pd.Series(np.ravel(x)).equals(pd.Series(np.ravel(y))) for x, y in pairs
    )


def _replace_leaf(setting: Setting, leaf_index: int, value: np.ndarray) -> Callable[[], Any]:
    """Return the model with ``value`` in place of one leaf of its arguments."""
    leaves, structure = jax.tree.flatten((setting.args, dict(setting.kwargs)))
    leaves[leaf_index] = value
    args, kwargs = jax.tree.unflatten(structure, leaves)
    return setting._replace(args=args, kwargs=kwargs).bound()


def _find_observed_elements(
    setting: Setting, leaf_index: int, leaf: np.ndarray, site_names: Sequence[str]
) -> np.ndarray:
    """Mark the elements of an argument that ``site_names`` observe, or all if that is unknown.

    Each element is replaced by its own index, which a site that observes a slice then reveals.
    """
    indices = np.arange(leaf.size, dtype=float if leaf.dtype.kind == "f" else int)

    def read_indices(argument: np.ndarray) -> Array:
        trace = sites.survey(_replace_leaf(setting, leaf_index, argument))[0]
        return jnp.concatenate([jnp.ravel(trace[name]["value"]) for name in site_names])

    argument = indices.reshape(leaf.shape)
    with suppress(ValueError, TypeError, IndexError):
        observed_indices = compile_closure(read_indices, argument, quickly=True)(argument)
        if np.isin(observed_indices, indices).all():
            return np.isin(argument, observed_indices)
    return np.ones(leaf.shape, bool)


def _perturb_elements(leaf: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return a copy of ``leaf`` whose selected elements are rotated, or changed if all equal."""
    perturbed = leaf.copy()
    selected = leaf[is_selected]
    is_constant = (selected == selected[0]).all()
    perturbed[is_selected] = selected == 0 if is_constant else np.roll(selected, 1)
    return perturbed


def feeds_back(setting: Setting) -> bool:
    """Tell whether observations reach a distribution from an argument, and not from their site.

    A lagged outcome does. Initial values that no site observes count as covariates.
    """
    observations, distributions = _read(setting.bound())

    def changes_distributions(leaf_index: int, value: np.ndarray) -> bool:
        model = sites.replace_values(_replace_leaf(setting, leaf_index, value), observations)
        return _differ(distributions, _read(model)[1])

    for leaf_index, argument in enumerate(jax.tree.leaves((setting.args, dict(setting.kwargs)))):
        if not isinstance(argument, np.ndarray | Array | pd.Series) or argument.size < 2:
            continue
        leaf = np.asarray(argument)
        # An argument that cannot be reordered gives the structure, and not the outcome.
        with suppress(ValueError, TypeError, IndexError):
            perturbed = _perturb_elements(leaf, np.ones(leaf.shape, bool))
            moved = values(_replace_leaf(setting, leaf_index, perturbed))
            site_names = [name for name, x in observations.items() if _differ(x, moved[name])]
            if site_names and changes_distributions(leaf_index, perturbed):
                is_observed = _find_observed_elements(setting, leaf_index, leaf, site_names)
                if changes_distributions(leaf_index, _perturb_elements(leaf, is_observed)):
                    return True
    return False


def has_scan_with_observed_lags(setting: Setting) -> bool:
    """Return whether a scan's distributions read observed values that redrawing cannot replace."""

    def has_data_in_scan(trace: sites.Trace) -> bool:
        return any(sites.is_data(x) and sites.IN_CONTROL_FLOW in x for x in trace.values())

    return sites.outline(setting.bound(), has_data_in_scan)[1] and feeds_back(setting)


def redraw(model: Callable[[], Any], given: Mapping[str, Array], key: Array) -> dict[str, Array]:
    """Draw the observed sites, and any latent ones whose values are not ``given``."""
    trace = sites.simulate(model, given, key)
    return {name: site["value"] for name, site in trace.items() if sites.is_data(site)}


class Arguments:
    """The arguments that a user's simulator returns, of which those that vary are traced."""

    def __init__(self, setting: Setting, examples: Iterator[Any]) -> None:
        self._setting = setting
        self._leaves, self._structure = jax.tree.flatten((setting.args, dict(setting.kwargs)))
        self._varying: list[int] = []
        found = {k for x in islice(examples, _PROBES) for k in self._changed(self._flat(x))}
        if not found:
            raise ModelError("simulate= returns the fitted data every time. Draw with its rng.")
        self._varying = sorted(found)

    def _flat(self, result: Any) -> list[Any]:
        args, kwargs = self._setting.args, dict(self._setting.kwargs)
        if isinstance(result, Mapping) and result.keys() <= kwargs.keys():
            kwargs |= result
        else:
            args = result if isinstance(result, tuple) else (result,)
        leaves, structure = jax.tree.flatten((args, kwargs))
        shapes = [list(map(np.shape, x)) for x in (leaves, self._leaves)]
        if str(structure) != str(self._structure) or shapes[0] != shapes[1]:
            raise ModelError(
                "simulate= must return a tuple of all the positional arguments, or a dict of "
                f"keyword ones, in their shapes {shapes[1]}. It gave {shapes[0]}."
            )
        return leaves

    def _changed(self, leaves: list[Any]) -> list[int]:
        others = (k for k in range(len(leaves)) if k not in self._varying)
        return [k for k in others if _differ(leaves[k], self._leaves[k])]

    def data(self, result: Any) -> list[np.ndarray]:
        """Return the arrays that vary, from a result of the simulator."""
        if self._changed(leaves := self._flat(result)):
            raise ModelError(
                f"simulate= changed an argument that stood still in its first {_PROBES} results. "
                "Join it with one that varies, in a single array."
            )
        return [np.asarray(leaves[k]) for k in self._varying]

    def model_of(self, data: list[Any]) -> Callable[[], Any]:
        """Return the model of such arrays."""
        given = dict(zip(self._varying, data, strict=True))
        leaves = [given.get(k, x) for k, x in enumerate(self._leaves)]
        args, kwargs = jax.tree.unflatten(self._structure, leaves)
        return self._setting._replace(args=args, kwargs=kwargs).bound()
