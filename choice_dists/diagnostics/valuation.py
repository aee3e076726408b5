"""Willingness to pay."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from scipy.special import ndtr

from choice_dists.core.errors import ModelError, listing
from choice_dists.diagnostics.functions import derived
from choice_dists.diagnostics.inputs import chosen, fitted, opened
from choice_dists.estimators.preparation import describe
from choice_dists.models.formula import variables
from choice_dists.numerics.cdf import bvn_cdf

_BOUNDS = {"sd": (0, np.inf), "wrong sign": (0, 1)}


def _ratio_cdf(t: Any, mean: Array, cov: Array) -> Array:
    """Return P(-b / c ≤ t) for normal (b, c), which is when b + t c and c share their sign."""
    sd = jnp.sqrt(jnp.maximum(cov[0, 0] + 2 * t * cov[0, 1] + t**2 * cov[1, 1], 1e-200))
    cost_sd = jnp.sqrt(cov[1, 1] + 1e-30 * mean[1] ** 2)
    h, k = jnp.clip((mean[0] + t * mean[1]) / sd, -30, 30), jnp.clip(mean[1] / cost_sd, -30, 30)
    r, signs = jnp.clip((cov[0, 1] + t * cov[1, 1]) / (sd * cost_sd), -1, 1), np.array([[1], [-1]])
    return bvn_cdf(signs * h, signs * k, r).sum(0)


@jax.jit
def _ratio_quantiles(shares: Array, mean: Array, cov: Array) -> tuple[Array, Array]:
    """Invert `_ratio_cdf` by bisecting an angle; also return its value at zero."""
    unit = jnp.sqrt((mean[0] ** 2 + cov[0, 0]) / (mean[1] ** 2 + cov[1, 1]))

    def halve(angle: Array, step: Array) -> tuple[Array, Array]:
        below = _ratio_cdf(unit * jnp.tan(angle), mean, cov)
        return angle + jnp.where(below < shares, step, -step), below[0]

    angle, path = lax.scan(halve, jnp.zeros(len(shares)), np.pi / 2.0 ** jnp.arange(2, 54))
    return unit * jnp.tan(angle), path[0]


def _other_uses(model: Any, cost: str, others: Sequence[str]) -> list[str]:
    """List the coefficients and terms in which the cost's variable stands too."""
    found = [x for x in others if re.search(rf"(?<![\w\[.]){re.escape(cost)}(?![\w.])", x)]
    terms = {
        term: x.columns(term) for x in getattr(model, "encodings", ()) for term in x.spec.terms
    }
    for term, labels in terms.items():
        if any(cost == x or cost.startswith(f"{x}[") for x in labels.values()):
            used = set(variables([term]))
            found += [str(x) for x in terms if x != term and used <= set(variables([x]))]
    return list(dict.fromkeys(found))


def _covariance(params: dict[str, float], groups: Sequence[Any], pair: list[str]) -> np.ndarray:
    """Return the covariance (2, 2) of two coefficients over people."""
    total = np.zeros((2, 2))
    for group in groups:
        rows = np.equal.outer(pair, list(group.effects)) @ group.root(params)
        total += rows @ rows.T
    return total


def _statistics(
    mean: np.ndarray, cov: np.ndarray, random: Sequence[bool], shares: np.ndarray
) -> dict[str, float]:
    """Describe -b / c over people, given whether each of b and c is ``random``."""
    if random[1]:
        (*quantiles, median), negative = jax.device_get(
            _ratio_quantiles(np.r_[shares, 0.5], mean, cov)
        )
        found = {f"{100 * share:g}%": x for share, x in zip(shares, quantiles, strict=True)}
        return found | {"wrong sign": negative if median > 0 else 1 - negative}
    found = {"mean": -mean[0] / mean[1]}
    if random[0]:
        sd = np.sqrt(cov[0, 0])
        found |= {"sd": sd / abs(mean[1]), "wrong sign": ndtr(-abs(mean[0]) / max(sd, 1e-300))}
    return found


def willingness_to_pay(
    result: Any,
    cost: str,
    attributes: Any = None,
    *,
    quantiles: Sequence[float] = (0.1, 0.25, 0.5, 0.75, 0.9),
    **options: Any,
) -> pd.DataFrame:
    """Return what one more unit of each attribute is worth, -β / β_cost, in the cost's units.

    It is negative for what people would pay to avoid, such as time.

    Parameters
    ----------
    result : Fit, Posterior, Refits or numpyro.infer.MCMC
    cost : str
        The label of the cost's coefficient, which may be fixed or random.
    attributes : str or sequence of str, optional
        Labels; by default a formula model's other coefficients.
    quantiles : sequence of float
        Those to report if the cost is random.
    **options
        ``level``, ``draws`` and ``seed``, as in `derived`.

    Returns
    -------
    DataFrame indexed by attribute and statistic, with the columns of `derived`
        The statistics are over people: the ``mean``, and for a random attribute its ``sd`` and
        the share with the ``wrong sign``, opposite to the median's. A random cost can be near
        zero, so the ratio has no mean or SD. Quantiles such as ``50%`` take their place.
    """
    own, shares = fitted(result := opened(result)), np.ravel(quantiles).astype(float)
    if not ((shares > 0) & (shares < 1)).all():
        raise ModelError("quantiles= takes shares between 0 and 1.")
    known = getattr(own.model, "coefficients", None)
    if getattr(own.model, "sequential", False) or (known is None and attributes is None):
        raise ModelError("This takes a probit, an ordered model, or your own with attributes=.")
    known = known or [*own.params.index, *own.fixed.index]
    (cost,) = chosen([cost], known, "cost")
    others = [x for x in known if x != cost]
    if mixed := _other_uses(own.model, cost, others):
        raise ModelError(
            f"The cost enters {listing(mixed)} too, so a unit of money has no single utility. "
            "Write the ratio that you mean for derived."
        )
    if own.fixed.get(cost) == 0:
        raise ModelError(f"{cost!r} is fixed at zero, so nothing has a price.")
    if attributes is None and cost.endswith("]"):
        attributes = [x for x in others if x.rpartition("[")[0] != cost.rpartition("[")[0]]
    labels, groups = chosen(attributes, others, "attributes="), describe(own.model, True).groups
    random = {name for group in groups for name in group.effects}

    def values(params: pd.Series) -> pd.Series:
        found: dict[tuple[str, str], float] = {}
        given = dict(params)
        for pair in ([x, cost] for x in labels):
            mean, cov = np.array([given[x] for x in pair]), _covariance(given, groups, pair)
            rows = _statistics(mean, cov, [x in random for x in pair], shares)
            found |= {(pair[0], name): x for name, x in rows.items()}
        return pd.Series(np.array(list(found.values()), float), pd.Index(found))

    statistics = values(pd.concat([own.params, own.fixed])).index.get_level_values(1)
    lower, upper = np.transpose([_BOUNDS.get(x, (-np.inf, np.inf)) for x in statistics])
    table = derived(result, values, bounds=(lower, upper), **options)
    return table.rename_axis(["attribute", "statistic"])
