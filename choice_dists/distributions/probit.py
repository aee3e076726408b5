"""Multinomial probit distributions for one choice and for a panel of choices."""

from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from choice_dists.core.errors import ModelError, check_option
from choice_dists.distributions.choice import SingleChoice
from choice_dists.numerics import independent, orthant, sobol
from choice_dists.numerics.arrays import as_floats, batch_last, cholesky, product, stored
from choice_dists.numerics.buckets import buckets
from choice_dists.numerics.cdf import Approximation, check_points

DEFAULT_POINTS = 256
Method = Literal[Approximation, "quadrature"]
_UNNAMED = -1


class _SemiDefinite(constraints.ParameterFreeConstraint):
    """Symmetric with no negative eigenvalue, up to rounding, which NumPyro's does not allow."""

    event_dim = 2

    def __call__(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return True
        matrix = np.asarray(value)
        if not np.isfinite(matrix).all():
            return False
        slack = 1e-5 * np.abs(matrix).max(axis=(-2, -1), initial=0)
        skew = np.abs(matrix - np.swapaxes(matrix, -1, -2)).max(axis=(-2, -1), initial=0)
        return (skew <= slack) & (np.linalg.eigvalsh(matrix)[..., 0] >= -slack)


def _unchecked(event_dim: int) -> constraints.Constraint:
    """Declare an argument's event rank and accept any value, since padding may be NaN."""
    return constraints.dependent(event_dim=event_dim)


def _against_chosen(values: Array, choice: Array, axis: int = 1) -> Array:
    """Subtract the chosen alternative from the others, for values (T, J, ..., B)."""
    others, chosen = _split_chosen(values, choice, axis)
    return stored(others - chosen)


def _split_chosen(values: Array, choice: Array, axis: int = 1) -> tuple[Array, Array]:
    """Separate the alternatives along ``axis`` into the J - 1 others and the chosen one."""
    size = values.shape[axis]
    index = np.arange(size).reshape(size, *[1] * (values.ndim - axis - 1))
    choice = jnp.expand_dims(choice, range(1, values.ndim - 1))
    before = jax.lax.slice_in_dim(values, 0, size - 1, axis=axis)
    after = jax.lax.slice_in_dim(values, 1, size, axis=axis)
    chosen = jnp.where(index == choice, values, False).sum(axis, values.dtype, keepdims=True)
    return jnp.where(index[:-1] < choice, before, after), chosen


@jax.jit
def _log_prob(
    choice: Array,
    utility: Array,
    covariance: Array | None,
    available: Array,
    effects: tuple[Array, Array] | None,
    draws: sobol.Draws | None,
) -> Array:
    """Return the log probability (B,) of choices (T, B), skipping those coded -1.

    With no ``covariance``, the errors are the default ones and need no simulation.
    """
    observed, available = choice != -1, available & (utility != -jnp.inf)
    rivals, offered = _split_chosen(available, choice)
    gaps = -_against_chosen(jnp.where(available, utility, 0), choice)
    upper = jnp.where(rivals & observed[:, None], gaps, jnp.inf)
    possible = (offered[:, 0] | ~observed).all(0)
    if covariance is None:
        return jnp.where(possible, independent.log_cdf(2**0.5 * upper[0]), -jnp.inf)
    noise = jnp.broadcast_to(covariance, (len(choice), *covariance.shape))
    noise = _against_chosen(_against_chosen(noise, choice), choice, axis=2)
    if effects is None:
        value = orthant.log_cdf(upper[0], noise[0], draws)
    else:
        design, shared = effects
        value = orthant.log_mixed_cdf(upper, noise, _against_chosen(design, choice), shared, draws)
    return jnp.where(possible, value, -jnp.inf)


def _normal_draws(key: Array, covariance: Array, count: int) -> Array:
    """Draw ``count`` normal vectors for each covariance (d, d, B), as (count, d, B)."""
    draws = jax.random.normal(key, (count, *covariance.shape[1:]), covariance.dtype)
    return product(draws, cholesky(covariance).swapaxes(0, 1))


class _Probit(Distribution):
    """What the two probits share: their arguments' shapes, the method and the error draws."""

    pytree_data_fields = ("replicate",)
    pytree_aux_fields = ("approximation", "points", "seed")
    methods: tuple[Method, ...] = ("ghk", "sj")

    utility: Array
    covariance: Array
    available: Array
    units: Array

    def __init__(
        self,
        arguments: dict[str, Any],
        event_dim: int,
        method: tuple[Method, int, int, ArrayLike | None],
        validate_args: bool | None,
    ) -> None:
        self.approximation, points, self.seed, self.replicate = method
        check_option("approximation", self.approximation, self.methods)
        check_points(points)
        self.points = int(points)
        shape = jnp.shape(arguments["utility"])
        if len(shape) <= event_dim or shape[-1] < 2:
            raise ModelError(
                f"utility needs {event_dim + 1} or more axes, the last with two or more "
                f"alternatives, but has shape {shape}."
            )
        arguments["covariance"] = self._error_covariance(arguments["covariance"], shape[-1])
        event = shape[len(shape) - event_dim - 1 :]
        available = jnp.asarray(True if arguments["available"] is None else arguments["available"])
        arguments["available"] = jnp.broadcast_to(
            available.astype(bool), jnp.broadcast_shapes(available.shape, event)
        )
        arguments["units"] = _UNNAMED if arguments["units"] is None else arguments["units"]
        given = {name: jnp.asarray(x) for name, x in arguments.items()}
        ranks = {name: x.ndim - self.arg_constraints[name].event_dim for name, x in given.items()}
        batch = jnp.broadcast_shapes(*(x.shape[: ranks[name]] for name, x in given.items()))
        for name, x in given.items():
            setattr(self, name, x.reshape((1,) * (len(batch) - ranks[name]) + x.shape))
        super().__init__(batch, event[:-1], validate_args=validate_args)

    @staticmethod
    def _error_covariance(covariance: ArrayLike | None, size: int) -> Array:
        """Return the covariance of all ``size`` errors; differences give the first one none."""
        if covariance is None:
            return jnp.asarray(np.eye(size) / 2)
        matrix = jnp.asarray(covariance)
        if matrix.shape[-2:] == (size - 1, size - 1):
            return jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(1, 0)] * 2)
        if matrix.shape[-2:] != (size, size):
            raise ModelError(
                f"With {size} alternatives, covariance must have shape (..., {size}, {size}), or "
                f"(..., {size - 1}, {size - 1}) for differences from the first, not {matrix.shape}."
            )
        return matrix

    def _draws(self, batch: tuple[int, ...]) -> sobol.Draws | None:
        if self.approximation != "ghk":
            return None
        units = batch_last(self.units, batch, 0)
        units = jnp.where(units == _UNNAMED, jnp.arange(len(units)), units)
        replicate = 0 if self.replicate is None else self.replicate
        return sobol.Draws(sobol.scramble_keys(self.seed, units), self.points, replicate)

    def _choose(
        self, key: Array, utility: Array, available: Array, batch: tuple[int, ...]
    ) -> Array:
        """Add errors to utilities (T, J, B) and return the best alternatives (*batch, T)."""
        utility, covariance = as_floats(utility, batch_last(self.covariance, batch, 2))
        # Differences from the first error have full rank where the errors themselves may not.
        differenced = covariance[1:] - covariance[:1]
        errors = _normal_draws(key, differenced[:, 1:] - differenced[:, :1], len(utility))
        total = jnp.where(available, utility.at[:, 1:].add(errors), -jnp.inf)
        best = jnp.where(total.max(1) > -jnp.inf, total.argmax(1), -1)
        return best.T.reshape(*batch, len(utility))


class MultinomialProbit(_Probit, SingleChoice):
    """The alternative with the highest ``utility`` plus a normal error, coded from 0.

    Parameters
    ----------
    utility : array of shape (..., J)
        Any J ≥ 2.
    covariance : array of shape (..., J, J) or (..., J - 1, J - 1), optional
        Of the errors, or of their differences from the first alternative's. By default they
        are independent with variance ½, so that differences have variance 1.
    available : boolean array of shape (..., J), optional
    approximation : {"ghk", "sj", "quadrature"}
        Accurate GHK simulation, or the faster and biased Solow-Joe. Both are exact for J ≤ 3.
        Quadrature is fast and all but exact, but needs the default ``covariance``.
    points : int
        GHK's number of Sobol points.
    seed : int
        Chooses GHK's scrambles.
    units : integer array of shape (...), optional
        Names that key each element's scramble. By default, its position in the batch.
    replicate : int, optional
        Use this later run of ``points`` Sobol points. It may be traced.
    validate_args : bool, optional
    """

    arg_constraints = {  # noqa: RUF012
        "utility": _unchecked(1),
        "covariance": _SemiDefinite(),
        "available": _unchecked(1),
        "units": _unchecked(0),
    }
    methods = ("ghk", "sj", "quadrature")

    def __init__(
        self,
        utility: ArrayLike,
        covariance: ArrayLike | None = None,
        available: ArrayLike | None = None,
        *,
        approximation: Method = "ghk",
        points: int = DEFAULT_POINTS,
        seed: int = 0,
        units: ArrayLike | None = None,
        replicate: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if approximation == "quadrature" and covariance is not None:
            raise ModelError(
                "approximation='quadrature' is for independent errors of equal variance. Leave "
                "covariance out and scale the utility instead, or use 'ghk'."
            )
        arguments = {
            "utility": jnp.asarray(utility),
            "covariance": covariance,
            "available": available,
            "units": units,
        }
        super().__init__(arguments, 0, (approximation, points, seed, replicate), validate_args)

    @property
    def categories(self) -> int:
        """The number of alternatives, J."""
        return self.utility.shape[-1]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw choices of shape ``sample_shape + batch_shape``."""
        batch = sample_shape + self.batch_shape
        utility, available = (batch_last(x, batch, 1)[None] for x in (self.utility, self.available))
        return self._choose(key, utility, available, batch)[..., 0]

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the log probability of choices (...); -inf for one that was not on offer."""
        value = jnp.asarray(value)
        if self._validate_args:
            self._validate_sample(value)
        batch = jnp.broadcast_shapes(value.shape, self.batch_shape)
        utility, covariance = as_floats(self.utility, self.covariance)
        result = _log_prob(
            batch_last(value, batch, 0)[None],
            batch_last(utility, batch, 1)[None],
            None if self.approximation == "quadrature" else batch_last(covariance, batch, 2),
            batch_last(self.available, batch, 1)[None],
            None,
            self._draws(batch),
        )
        return jnp.where(value == -1, -jnp.inf, result.reshape(batch))


class PanelProbit(_Probit):
    """A decider's T choices, with normal random coefficients integrated out.

    The utility on occasion t is ``utility[t] + design[t] @ u`` plus an error, where
    u ~ N(0, ``random_covariance``) is the same on every occasion.

    Parameters
    ----------
    utility : array of shape (..., T, J)
        At the mean coefficients.
    design : array of shape (..., T, J, K)
        The attributes that have random coefficients.
    random_covariance : array of shape (..., K, K)
    covariance : array of shape (..., J, J) or (..., J - 1, J - 1), optional
        Of the errors, as in `MultinomialProbit`.
    available : boolean array of shape (..., T, J), optional
    observed : boolean array of shape (..., T), optional
        False for the occasions that pad an unbalanced panel. Their values are ignored and
        they are sampled as -1. A choice of -1 is skipped in any case, and a very uneven panel
        is faster if its padding is so coded.
    approximation, points, seed, units, replicate, validate_args
        As in `MultinomialProbit`, but with no quadrature. Both others are exact for T (J - 1) ≤ 2.
    """

    arg_constraints = {  # noqa: RUF012
        "utility": _unchecked(2),
        "design": _unchecked(3),
        "random_covariance": _SemiDefinite(),
        "covariance": _SemiDefinite(),
        "available": _unchecked(2),
        "observed": _unchecked(1),
        "units": _unchecked(0),
    }

    design: Array
    random_covariance: Array
    observed: Array

    def __init__(
        self,
        utility: ArrayLike,
        design: ArrayLike,
        random_covariance: ArrayLike,
        covariance: ArrayLike | None = None,
        available: ArrayLike | None = None,
        observed: ArrayLike | None = None,
        *,
        approximation: Approximation = "ghk",
        points: int = DEFAULT_POINTS,
        seed: int = 0,
        units: ArrayLike | None = None,
        replicate: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        utility, design, shared = map(jnp.asarray, (utility, design, random_covariance))
        if (
            design.ndim < 3
            or design.shape[-3:-1] != utility.shape[-2:]
            or shared.shape[-2:] != design.shape[-1:] * 2
        ):
            raise ModelError(
                "utility, design and random_covariance must have shapes (..., T, J), "
                f"(..., T, J, K) and (..., K, K), not {utility.shape}, {design.shape} and "
                f"{shared.shape}."
            )
        observed = np.ones(utility.shape[-2], bool) if observed is None else observed
        arguments = {
            "utility": utility,
            "design": design,
            "random_covariance": shared,
            "covariance": covariance,
            "available": available,
            "observed": jnp.asarray(observed).astype(bool),
            "units": units,
        }
        super().__init__(arguments, 1, (approximation, points, seed, replicate), validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        """The codes 0 to J - 1, and -1 for an occasion that did not happen."""
        codes = constraints.integer_interval(-1, self.utility.shape[-1] - 1)
        return constraints.independent(codes, 1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw choices of shape ``sample_shape + batch_shape + (T,)``."""
        batch = sample_shape + self.batch_shape
        effects_key, errors_key = jax.random.split(key)
        utility, design, shared = as_floats(self.utility, self.design, self.random_covariance)
        effects = _normal_draws(effects_key, batch_last(shared, batch, 2), 1)[0]
        utility = batch_last(utility, batch, 2) + (batch_last(design, batch, 3) * effects).sum(2)
        choices = self._choose(errors_key, utility, batch_last(self.available, batch, 2), batch)
        return jnp.where(self.observed, choices, -1)

    def _by_length(self, value: Any, batch: tuple[int, ...]) -> list[tuple[np.ndarray, int]]:
        """Group deciders whose choices end at about the same occasion, if that can be told."""
        longest, alternatives = self.utility.shape[-2:]
        if isinstance(value, jax.core.Tracer) or np.shape(value) != (*batch, longest):
            return []
        made = np.asarray(value).reshape(-1, longest) != -1
        # With fewer occasions the method would change, and with it the values.
        lengths = np.maximum((made * np.arange(1, longest + 1)).max(1), orthant.FEWEST_MIXED)
        order = np.argsort(lengths, kind="stable")
        costs = lengths[order] * (alternatives - 1) * self.points
        return [(x, lengths[x[-1]]) for x in buckets(order, costs)]

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the joint log probability (...) of each decider's choices (..., T)."""
        choices = jnp.where(self.observed, jnp.asarray(value), -1)
        if self._validate_args:
            self._validate_sample(choices)
        batch = jnp.broadcast_shapes(choices.shape[:-1], self.batch_shape)
        utility, design, shared, covariance = as_floats(
            self.utility, self.design, self.random_covariance, self.covariance
        )
        panels = [
            batch_last(x, batch, k)
            for x, k in ((choices, 1), (utility, 2), (self.available, 2), (design, 3))
        ]
        covariance, shared = (batch_last(x, batch, 2) for x in (covariance, shared))
        draws = self._draws(batch)

        def of_group(rows: Any, length: int | None) -> Array:
            codes, means, offered, columns = (x[:length, ..., rows] for x in panels)
            points = None if draws is None else replace(draws, keys=draws.keys[rows])
            effects = columns, shared[..., rows]
            return _log_prob(codes, means, covariance[..., rows], offered, effects, points)

        if len(groups := self._by_length(value, batch)) < 2:
            return of_group(slice(None), None).reshape(batch)
        places = np.argsort(np.concatenate([rows for rows, _ in groups]))
        return jnp.concatenate([of_group(*x) for x in groups])[places].reshape(batch)

    def pair_log_prob(self, value: ArrayLike, first: ArrayLike, second: ArrayLike) -> Array:
        """Return the joint log probability of pairs of choices, for `pairwise_factor`.

        Parameters
        ----------
        value : array of shape (..., T)
        first, second : integer arrays of shape (..., P)
            The occasions of each pair. Where they are equal, the result is that one
            choice's log probability.

        Returns
        -------
        array of shape (..., P)
        """
        pairs = jnp.stack(jnp.broadcast_arrays(first, second), axis=-1)
        value = jnp.where(self.observed, jnp.asarray(value), -1)
        batch = jnp.broadcast_shapes(self.batch_shape, value.shape[:-1], pairs.shape[:-2])
        pairs = jnp.broadcast_to(pairs, batch + pairs.shape[-2:])

        def paired(array: Array, event_dim: int) -> Array:
            event = array.shape[array.ndim - event_dim :]
            array = jnp.expand_dims(jnp.broadcast_to(array, batch + event), len(batch))
            index = pairs.reshape(pairs.shape + (1,) * (event_dim - 1))
            return jnp.take_along_axis(array, index, axis=len(batch) + 1)

        units = self.units[..., None]
        pair_units = sobol.pair_names(units, pairs[..., 0], pairs[..., 1])
        distinct = (pairs[..., :1] != pairs[..., 1:]) | np.array([True, False])
        return PanelProbit(
            paired(self.utility, 2),
            paired(self.design, 3),
            self.random_covariance[..., None, :, :],
            self.covariance[..., None, :, :],
            paired(self.available, 2),
            distinct,
            approximation=self.approximation,  # type: ignore[arg-type]
            points=self.points,
            seed=self.seed,
            units=jnp.where(units == _UNNAMED, _UNNAMED, pair_units),
            replicate=self.replicate,
            validate_args=False,
        ).log_prob(paired(value, 1))
