"""Probabilities and simulated categories, row by row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax

from choice_dists.core.errors import DataError
from choice_dists.core.precision import use_standard_config
from choice_dists.distributions.ordered import Ordered
from choice_dists.estimators.compilation import Kernel, kernel
from choice_dists.models import blocks, table
from choice_dists.models.ordered.data import Covariates
from choice_dists.models.ordered.likelihood import Rows, arguments
from choice_dists.models.ordered.parameters import Values
from choice_dists.numerics import links

#: This many serve effects a thousand times as wide as the error.
_MOST_NODES = 2**15

Known = Sequence[tuple[np.ndarray, np.ndarray]]


def refuse_crossing(values: Values, data: Covariates, index: pd.Index) -> None:
    """Name the rows in which nominal effects put the thresholds out of order."""
    if (
        data.nominal.shape[1]
        and (
            crossed := (np.diff(values.thresholds + data.nominal @ values.nominal) <= 0).any(1)
        ).any()
    ):
        raise DataError(
            f"The thresholds do not increase in {table.rows(index, crossed)}, where the nominal "
            "terms are outside the range that the model can describe."
        )


class Standardised(NamedTuple):
    """Rows' thresholds (n, K - 1) and the SD (n,) of their unknown effects, in error units."""

    limits: np.ndarray
    spread: np.ndarray


def standardised(values: Values, data: Covariates, known: Known) -> Standardised:
    """Measure the thresholds from each row's predictor, with the effects that are known."""
    predictor, cutpoints, scale = arguments(values, Rows(*data[:3]))
    variance = np.zeros(len(predictor))
    for group, root, (effects, seen) in zip(data.groups, values.roots, known, strict=True):
        predictor += group.shift(effects)
        # The unknown effects add up to one normal.
        variance += ~seen[group.codes] * ((group.design @ root) ** 2).sum(1)
    return Standardised(((cutpoints - predictor[:, None]).T / scale).T, np.sqrt(variance) / scale)


def _averaged(link: str, count: Array, limits: Array, spread: Array) -> Array:
    """Average the probabilities over a normal shift, on a grid of ``count`` nodes."""

    def add(k: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        node = 16 * (k + 0.5) / count - 8
        weight = jnp.exp(-(node**2) / 2)
        probs = links.intervals(links.LINKS[link], limits.T - node * spread)
        return sums[0] + weight * probs, sums[1] + weight

    blank = jnp.zeros((limits.shape[1] + 1, len(limits)))
    total, weight = lax.fori_loop(0, count, add, (blank, jnp.zeros(())))
    return total.T / weight


_probabilities = kernel(static=1)(_averaged)


@kernel(static=1)
def _with_slopes(link: str, count: Array, limits: Array, spread: Array) -> tuple[Array, Array]:
    """Return the probabilities, and their slopes (n, K, 2) in all the limits and in the spread."""

    def moved(moves: Array) -> tuple[Array, Array]:
        return (_averaged(link, count, limits + moves[0], spread + moves[1]),) * 2

    return jax.jacfwd(moved, has_aux=True)(jnp.zeros(2))[::-1]


def _by_row(code: Kernel, link: str, rows: Standardised) -> Any:
    # A grid finer than the error's scale is exact. The complementary log-log is the sharpest.
    widest = rows.spread.max() * (2 if link == "cloglog" else 1)
    count = np.int32(min(20 + 22 * widest, _MOST_NODES) if widest else 1)
    return blocks.map_rows(partial(code, link, count), *rows, rows=1024 if widest else 8192)


def probabilities(link: str, values: Values, data: Covariates, known: Known) -> np.ndarray:
    """Return the categories' probabilities (n, K), averaged over the effects that are not known."""
    return _by_row(_probabilities, link, standardised(values, data, known))


def linearised(link: str, rows: Standardised) -> tuple[np.ndarray, Callable]:
    """Return the probabilities, and their change between two nearby versions of the rows."""
    shares, slopes = _by_row(_with_slopes, link, rows)
    densities = slopes[:, :-1, 0].cumsum(1)

    def change(before: Standardised, after: Standardised) -> np.ndarray:
        by_limits = np.diff(densities * (after.limits - before.limits), prepend=0, append=0)
        return by_limits + slopes[..., 1] * (after.spread - before.spread)[:, None]

    return shares, change


@kernel(static=1)
def _draw(link: str, values: Values, rows: Rows, shift: Array, seed: Array) -> Array:
    predictor, cutpoints, scale = arguments(values, rows)
    distribution = Ordered(predictor + shift, cutpoints, scale, cdf=link, validate_args=False)
    return distribution.sample(jax.random.key(seed))


def simulate(link: str, values: Values, data: Covariates, known: Known, seed: int) -> np.ndarray:
    """Draw the effects that are not known, and then the categories (n,)."""
    generator, shift = np.random.default_rng(seed), np.zeros(len(data.location))
    for group, root, (effects, seen) in zip(data.groups, values.roots, known, strict=True):
        drawn = np.where(seen[:, None], effects, generator.normal(size=effects.shape) @ root.T)
        shift += group.shift(drawn)
    with use_standard_config():
        return np.asarray(_draw(link, values, Rows(*data[:3]), shift, generator.integers(2**31)))
