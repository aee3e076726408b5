"""Probabilities and simulated choices, occasion by occasion."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import softmax

from choice_dists.core.precision import use_standard_config
from choice_dists.distributions.probit import Method, MultinomialProbit
from choice_dists.estimators.compilation import Kernel, kernel
from choice_dists.models import blocks
from choice_dists.models.probit.likelihood import single_choice
from choice_dists.models.probit.parameters import Values
from choice_dists.numerics.orthant import EXACT_DIMENSION
from choice_dists.numerics.sobol import CHUNK, chunks

#: A mean over occasions uses at least about this many points.
_POINTS_IN_ALL = 2**14


class Scenario(NamedTuple):
    """What is known of N occasions.

    Attributes
    ----------
    values : Values
    utility : array of shape (N, J)
        With the deciders' own coefficients, where those are known.
    varying : array of shape (N, J, K)
        The columns of the random coefficients, or zeros where those are known.
    available : boolean array of shape (N, J)
    method : {"ghk", "quadrature"}
        The one that suits the errors alone.
    """

    values: Values
    utility: np.ndarray
    varying: np.ndarray
    available: np.ndarray
    method: Method

    def take(self, rows: np.ndarray | slice) -> Scenario:
        """Keep or repeat some occasions."""
        return self._replace(
            utility=self.utility[rows], varying=self.varying[rows], available=self.available[rows]
        )


class Points(NamedTuple):
    """How many points GHK uses on each occasion, and the ``names`` (N,) of their scrambles."""

    each: int
    names: np.ndarray

    @classmethod
    def shared(cls, each: int, occasions: int) -> Points:
        """One scramble, so that equal occasions get equal predictions wherever they stand."""
        return cls(each, np.zeros(occasions, np.int32))

    @classmethod
    def for_means(cls, names: np.ndarray) -> Points:
        """Distinct scrambles, whose errors average out, so that many occasions need few each."""
        return cls(CHUNK * chunks(np.clip(_POINTS_IN_ALL // len(names), 1, 1024)), names)


class _How(NamedTuple):
    method: Method
    points: int


def _distribution(
    how: _How,
    values: Values,
    utility: Array,
    varying: Array,
    available: Array,
    names: Array,
) -> MultinomialProbit:
    (method, points), covariance = how, values.errors
    if values.effects is not None:
        # Only differences matter, and taking them first avoids cancellation.
        varying -= jnp.take_along_axis(varying, available.argmax(1)[:, None, None], axis=1)
        covariance += varying @ values.effects @ varying.mT
    return single_choice(utility, covariance, available, method, points=points, units=names)


@kernel(static=1)
def _probabilities(how: _How, *arrays: Any) -> Array:
    return _distribution(how, *arrays).probs


@kernel(static=1)
def _with_slopes(how: _How, values: Values, utility: Array, varying: Array, *rest: Array) -> Any:
    """Return log probabilities (N, J), and their slopes in ``utility`` and ``varying``."""

    def of(code: Array) -> list[Array]:
        logs, pullback = jax.vjp(
            lambda *x: _distribution(how, values, *x, *rest).log_prob(code), utility, varying
        )
        return [logs, *pullback(jnp.ones_like(logs))]

    return [x.swapaxes(0, 1) for x in lax.map(of, jnp.arange(utility.shape[1]))]


def _by_occasion(code: Kernel, scenario: Scenario, points: Points) -> Any:
    few = scenario.utility.shape[1] - 1 <= EXACT_DIMENSION

    def of(rows: Any, how: _How) -> Any:
        values, *arrays, _ = scenario.take(rows)
        function, names = partial(code, how, values), points.names[rows]
        return blocks.map_rows(function, *arrays, names, rows=1024 if few else 256)

    ghk, quadrature = _How("ghk", CHUNK if few else points.each), _How("quadrature", CHUNK)
    simulated = np.logical_or(scenario.method == "ghk", scenario.varying.any((1, 2)))
    if simulated.all() or not simulated.any():
        return of(slice(None), ghk if simulated.all() else quadrature)
    places = np.argsort(np.argsort(simulated, kind="stable"))
    parts = of(~simulated, quadrature), of(simulated, ghk)
    return jax.tree.map(lambda *x: np.concatenate(x)[places], *parts)


def probabilities(scenario: Scenario, points: Points) -> np.ndarray:
    """Return the probabilities (N, J), averaged over the coefficients that are not known."""
    return _by_occasion(_probabilities, scenario, points)


def linearised(scenario: Scenario, points: Points) -> tuple[np.ndarray, Callable]:
    """Return the probabilities, and their change with small ones of ``utility`` and ``varying``."""
    logs, by_utility, by_varying = _by_occasion(_with_slopes, scenario, points)
    shares = softmax(logs, 1)

    def change(utility: np.ndarray, varying: np.ndarray) -> np.ndarray:
        moves = np.vecdot(by_utility, utility[:, None])
        moves += np.einsum("njbk,nbk->nj", by_varying, varying)
        return shares * (moves - np.vecdot(shares, moves)[:, None])

    return shares, change


@kernel()
def _choose(seed: Array, utility: Array, covariance: Array, available: Array) -> Array:
    return MultinomialProbit(utility, covariance, available, validate_args=False).sample(
        jax.random.key(seed)
    )


def simulate(scenario: Scenario, decider: np.ndarray, seed: int) -> np.ndarray:
    """Draw the coefficients that are not known, and then the choices (N,)."""
    (values, utility, varying, available, _), generator = scenario, np.random.default_rng(seed)
    if values.effects is not None:
        scales, axes = np.linalg.eigh(values.effects)
        root = axes * np.sqrt(np.maximum(scales, 0)) @ axes.T
        effects = generator.normal(size=(decider.max() + 1, len(root))) @ root
        utility = utility + np.einsum("njk,nk->nj", varying, effects[decider])
    with use_standard_config():
        return np.asarray(_choose(generator.integers(2**31), utility, values.errors, available))
