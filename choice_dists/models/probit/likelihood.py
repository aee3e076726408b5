"""A probit's likelihood as terms: single choices, pairs of choices or whole panels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.errors import ModelError
from choice_dists.core.protocol import Block, Likelihood
from choice_dists.distributions.pairwise import occasion_pairs, pair_weights
from choice_dists.distributions.probit import Method, MultinomialProbit, PanelProbit
from choice_dists.models import blocks
from choice_dists.models.probit.choices import Choices
from choice_dists.models.probit.parameters import Values
from choice_dists.numerics.arrays import cholesky, stored
from choice_dists.numerics.orthant import EXACT_DIMENSION
from choice_dists.numerics.sobol import CHUNK, chunks, pair_names

#: The GHK levels that check one another, in chunks of points.
_REPLICATES = (1, 8, 32, 64, 128, 256, 512)
#: Solow-Joe's time is cubic in the dimension, and past this it is not the fast method.
_FAST_DIMENSION = 32
#: Below this cost, a whole climb on the fewest GHK points is quicker than compiling Solow-Joe.
_SMALL_COST = 2e6
_MAX_DIMENSION = {"sj": 300, "ghk": 20_000}
_MAX_PAIR_BYTES = 4e9


class Rows(NamedTuple):
    """The data of B terms of T occasions each.

    Attributes
    ----------
    design : array of shape (B, T, J, P)
    available : boolean array of shape (B, T, J)
    choices : integer array of shape (B, T)
        Padded with -1.
    names : integer array of shape (B,)
    """

    design: Any
    available: Any
    choices: Any
    names: Any


def extend_errors(errors: Any, alternative_count: int) -> Any:
    """Return a covariance (..., J, J) of iid ``errors`` for new data that add alternatives."""
    if errors.shape[-1] == alternative_count:
        return errors
    variance = errors[..., 0, 0] + errors[..., 1, 1] - 2 * errors[..., 0, 1]
    return variance[..., None, None] * np.eye(alternative_count) / 2


def single_choice(
    utility: Array, errors: Array, available: Array, approximation: Method, **options: Any
) -> MultinomialProbit:
    """Return the distribution of choices, given ``errors`` that are iid if it is by quadrature."""
    options |= {"available": available, "approximation": approximation, "validate_args": False}
    if approximation != "quadrature":
        return MultinomialProbit(utility, errors, **options)
    variance = errors[..., 0, 0] + errors[..., 1, 1] - 2 * errors[..., 0, 1]
    return MultinomialProbit(utility / jnp.sqrt(variance)[..., None], **options)


@dataclass(frozen=True)
class Kernel:
    """The distribution of rows, given which coefficients are ``random``."""

    random: tuple[int, ...]
    approximation: Method
    points: int = CHUNK

    def distribution(self, values: Values, rows: Rows, replicate: Any = None) -> tuple[Any, Array]:
        """Return the rows' distribution and the choices that it is to observe."""
        utility = (rows.design * values.coefficients[..., None, None, :]).sum(-1)
        values = values._replace(errors=extend_errors(values.errors, utility.shape[-1]))
        options: dict[str, Any] = {
            "approximation": self.approximation,
            "points": self.points,
            "units": rows.names,
            "replicate": replicate,
            "validate_args": False,
        }
        if not self.random:
            single = single_choice(utility[:, 0], values.errors, rows.available[:, 0], **options)
            return single, rows.choices[:, 0]
        design = jnp.stack([rows.design[..., k] for k in self.random], axis=-1)
        observed = rows.choices >= 0
        panel = PanelProbit(
            utility, design, values.effects, values.errors, rows.available, observed, **options
        )
        return panel, rows.choices

    def __call__(self, values: Values, rows: Rows, replicate: Any = None) -> Array:
        """Return each row's log-likelihood."""
        distribution, choices = self.distribution(values, rows, replicate)
        return distribution.log_prob(choices)


@dataclass(frozen=True)
class GivenCoefficients:
    """The log-likelihood of deciders' choices, given their standardised ``random`` coefficients."""

    random: tuple[int, ...]
    approximation: Method

    def root(self, values: Values) -> Array:
        """Return the Cholesky factor (K, K) of the coefficients' covariance."""
        return cholesky(values.effects[..., None])[..., 0]

    def __call__(self, values: Values, rows: Rows) -> Callable[[Array], Array]:
        """Return a function from effects (K, B) to each decider's log-likelihood."""
        root = cholesky(jnp.moveaxis(values.effects, 0, -1))
        errors = extend_errors(values.errors, rows.available.shape[-1])
        place = np.eye(rows.design.shape[-1])[list(self.random)]
        names = pair_names(rows.names[:, None], *[np.arange(rows.choices.shape[1])] * 2)

        def log_prob(effects: Array) -> Array:
            coefficients = values.coefficients + (root * effects).sum(1).T @ place
            utility = stored((rows.design * coefficients[:, None, None]).sum(-1))
            choice = single_choice(
                utility, errors[:, None], rows.available, self.approximation, units=names
            )
            first_offered = rows.available.argmax(-1)
            logs = choice.log_prob(jnp.where(rows.choices < 0, first_offered, rows.choices))
            return stored(jnp.where(rows.choices < 0, 0, logs)).sum(1)

        return log_prob


@dataclass(frozen=True)
class TermTable(blocks.Ragged):
    """Which occasions each likelihood term joins.

    Attributes
    ----------
    unit, weights, names : arrays of shape (terms,)
        Each one's unit, its weight there, and the key of its scramble.
    """

    unit: np.ndarray
    weights: np.ndarray
    names: np.ndarray

    @classmethod
    def panels(cls, choices: Choices, *, in_order: bool = False) -> TermTable:
        """One term for each decider, with occasions whose order must be clear if ``in_order``."""
        decider, ids = choices.deciders
        count = len(ids.values)
        return cls(
            choices.order(strict=in_order),
            np.bincount(decider),
            np.arange(count),
            np.ones(count),
            ids.hashes(),
        )

    @classmethod
    def singles(cls, choices: Choices) -> TermTable:
        """One term for each occasion."""
        panels, count = cls.panels(choices), len(choices.cells)
        rank, decider = np.empty(count, np.int32), choices.deciders[0]
        rank[panels.members] = np.arange(count) - np.repeat(panels.starts, panels.lengths)
        names = pair_names(panels.names[decider], rank, rank)
        return cls(np.arange(count), np.ones(count, int), np.arange(count), np.ones(count), names)

    @classmethod
    def pairs(cls, choices: Choices, criterion: str, occasion_bytes: int) -> TermTable:
        """One term for each pair of a decider's occasions that the criterion takes."""
        panels, parts = cls.panels(choices, in_order=criterion != "FP"), []
        count = np.sum(panels.lengths * (panels.lengths - 1.0) / 2)
        if criterion == "FP" and 2 * count * occasion_bytes > _MAX_PAIR_BYTES:
            raise ModelError(f"FP would need {count:,.0f} pairs. Use criterion='AC' or 'full'.")
        for length in np.unique(panels.lengths)[:, None]:
            first, second, exists = occasion_pairs(criterion, length, int(length[0]))
            weights = pair_weights(length, first, second, exists)[exists]
            unit = np.flatnonzero(panels.lengths == length)[:, None]
            parts.append(
                [
                    x.ravel()
                    for x in np.broadcast_arrays(unit, first[exists], second[exists], weights)
                ]
            )
        unit, first, second, weights = map(np.concatenate, zip(*parts, strict=True))
        occasions = panels.members[panels.starts[unit, None] + np.c_[first, second]]
        distinct = np.c_[np.ones(len(unit), bool), first != second]
        names = pair_names(panels.names[unit], first, second).astype(np.int32)
        return cls(occasions[distinct], distinct.sum(1), unit, weights, names)

    @classmethod
    def weighted_singles(cls, choices: Choices, criterion: str) -> TermTable:
        """The pairs of independent choices, which factorise into weighted single ones."""
        singles = cls.singles(choices)
        weights = singles.weights  # Under FP and AC every choice counts exactly once.
        if criterion == "AP":
            pairs = cls.pairs(choices, criterion, 0)
            weights = np.bincount(pairs.members, np.repeat(pairs.weights, pairs.lengths))
        return cls(singles.members, singles.lengths, choices.deciders[0], weights, singles.names)

    def dimension(self, design: np.ndarray) -> int:
        """Return the dimension of the largest term's normal CDF."""
        return int(self.lengths.max()) * (design.shape[1] - 1)

    def rows(
        self, design: np.ndarray, choices: Choices, terms: Any = None, length: int = 0
    ) -> Rows:
        """Return the data of some terms, or of all, padded to one length."""
        terms = np.arange(len(self.lengths)) if terms is None else terms
        occasions, real = self.padded(terms, length or self.lengths.max())
        chosen = np.where(real, choices.chosen[occasions], -1).astype(np.int32)
        return Rows(design[occasions], choices.available[occasions], chosen, self.names[terms])


def _cost(lengths: np.ndarray, rivals: int, solow_joe: bool, ghk: bool) -> np.ndarray:
    dimension = lengths * rivals
    simulated = ghk & (dimension > EXACT_DIMENSION)
    return dimension * np.maximum(dimension * solow_joe, np.where(simulated, CHUNK, 8))


def term_blocks(
    table: TermTable, design: np.ndarray, choices: Choices, *, solow_joe: bool, ghk: bool
) -> list[Block]:
    """Divide the terms into blocks that suit the methods that will be used."""
    cost = partial(_cost, rivals=design.shape[1] - 1, solow_joe=solow_joe, ghk=ghk)
    return [
        Block(table.rows(design, choices, padded, length), terms)
        for terms, padded, length in blocks.plan(table.lengths, cost)
    ]


def check_dimension(dimension: int, approximation: str) -> None:
    """Refuse a normal CDF that is too large for the approximation."""
    if dimension > _MAX_DIMENSION["sj" if approximation == "sj" else "ghk"]:
        remedy = "approximation='auto'" if dimension <= _MAX_DIMENSION["ghk"] else "criterion='AC'"
        raise ModelError(
            f"A decider's choices need a normal CDF of dimension {dimension}. Use {remedy}."
        )


def likelihoods(
    table: TermTable,
    design: np.ndarray,
    choices: Choices,
    random: tuple[int, ...],
    approximation: str,
    points: int | None,
    *,
    by_quadrature: bool,
) -> list[Likelihood]:
    """Return the likelihoods that a fit goes through, from fast to accurate, and spare ones."""
    check_dimension(dimension := table.dimension(design), approximation)
    fast = approximation == "sj" or (approximation == "auto" and dimension <= _FAST_DIMENSION)
    data = term_blocks(table, design, choices, solow_joe=fast, ghk=approximation != "sj")
    if dimension <= EXACT_DIMENSION:
        return [Likelihood("exact", Kernel(random, "sj"), data)]
    result = []
    if fast:
        small = _cost(table.lengths, design.shape[1] - 1, False, True).sum() < _SMALL_COST
        options: dict[str, Any] = {"approximation": "sj"}
        spare = approximation == "auto" and bool(small)
        result.append(Likelihood("Solow-Joe", Kernel(random, "sj"), data, 0, options, spare=spare))
    if approximation != "sj":
        for replicates in _REPLICATES if points is None else [chunks(points)]:
            options = {"approximation": "ghk", "points": replicates * CHUNK}
            name = f"GHK on {replicates * CHUNK} points"
            result.append(Likelihood(name, Kernel(random, "ghk"), data, replicates, options))
    if by_quadrature and approximation == "auto":
        options = {"approximation": "quadrature"}
        exact = Likelihood("exact", Kernel(random, "quadrature"), data, 0, options)
        return [exact, *(replace(x, spare=True) for x in result)]
    return result
