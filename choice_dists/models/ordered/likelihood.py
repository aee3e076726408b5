"""An ordered model's likelihood, by row or by group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from choice_dists.core.protocol import Block
from choice_dists.distributions.ordered import Ordered
from choice_dists.models import blocks
from choice_dists.models.ordered.data import Covariates
from choice_dists.models.ordered.parameters import Values


class Rows(NamedTuple):
    """Columns (..., ·) and categories (...); for groups, the effects' columns and the weights."""

    location: Any
    scale: Any
    nominal: Any
    categories: Any = None
    effects: Any = None
    weights: Any = None


def _dot(columns: Any, coefficients: Any) -> Any:
    # A matrix product is the faster, unless each row has its own copy of the coefficients.
    return columns @ coefficients if coefficients.ndim == 1 else (columns * coefficients).sum(-1)


def arguments(values: Values, rows: Rows) -> tuple[Any, Any, Any]:
    """Return the predictor without random effects, the cutpoints and the scale."""
    predictor, cutpoints, scale = _dot(rows.location, values.location), values.thresholds, 1.0
    if rows.nominal.shape[-1]:
        cutpoints = cutpoints + (rows.nominal[..., None] * values.nominal).sum(-2)
    if rows.scale.shape[-1]:
        logs = _dot(rows.scale, values.scale)
        scale = logs.__array_namespace__().exp(logs)
    return predictor, cutpoints, scale


@dataclass(frozen=True)
class ByRow:
    """The log-likelihood of independent rows."""

    link: str

    def __call__(self, values: Values, rows: Rows, replicate: Any) -> Array:
        """Return each row's log-likelihood."""
        return Ordered(*arguments(values, rows), cdf=self.link, validate_args=False).log_prob(
            rows.categories
        )


@dataclass(frozen=True)
class ByGroup:
    """The log-likelihood of groups of rows (B, T), given their standardised effects."""

    link: str

    def __call__(self, values: Values, rows: Rows) -> Callable[[Array], Array]:
        """Return a function from effects (d, B) to each group's log-likelihood."""
        predictor, cutpoints, scale = arguments(jax.tree.map(lambda x: x[:, None], values), rows)
        loadings = (rows.effects[..., None] * values.roots[0][:, None]).sum(-2)

        def log_prob(effects: Array) -> Array:
            shifted = predictor + sum(loadings[..., k] * x[:, None] for k, x in enumerate(effects))
            distribution = Ordered(shifted, cutpoints, scale, cdf=self.link, validate_args=False)
            return (rows.weights * distribution.log_prob(rows.categories)).sum(-1)

        return log_prob


def row_blocks(data: Covariates, codes: np.ndarray) -> list[Block]:
    """Divide independent rows into blocks."""
    table = Rows(*data[:3], codes.astype(np.int32))

    def take(terms: np.ndarray, padded: np.ndarray) -> Rows:
        rows = slice(terms[0], terms[-1] + 1) if len(terms) == len(padded) else padded
        return jax.tree.map(lambda x: x[rows], table)

    plan = blocks.plan(np.ones(len(codes), int), lambda lengths: 4 * lengths)
    return [Block(take(terms, padded), terms) for terms, padded, _ in plan]


def group_blocks(data: Covariates, codes: np.ndarray, weights: np.ndarray) -> list[Block]:
    """Divide the one factor's groups into blocks, padded with rows of no weight."""
    (membership,) = data.groups
    members = blocks.Ragged(
        np.argsort(membership.codes, kind="stable"), np.bincount(membership.codes)
    )
    table = Rows(*data[:3], codes.astype(np.int32), membership.design, weights)
    result = []
    for terms, padded, length in blocks.plan(members.lengths, lambda lengths: 16 * lengths):
        index, real = members.padded(padded, length)
        rows = jax.tree.map(lambda x, index=index: x[index], table)
        result.append(Block(rows._replace(weights=rows.weights * real), terms))
    return result
