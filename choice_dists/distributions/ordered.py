"""Distributions of an ordered category."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import promote_shapes

from choice_dists.core.errors import ModelError, check_option
from choice_dists.distributions.choice import SingleChoice
from choice_dists.numerics import links
from choice_dists.numerics.arrays import as_floats


def cutpoints(first: ArrayLike, increments: ArrayLike) -> Array:
    """Build increasing cutpoints from the first and the gaps that follow it.

    Parameters
    ----------
    first : array of shape (...)
    increments : positive array of shape (..., K - 2)

    Returns
    -------
    array of shape (..., K - 1)
    """
    first, increments = as_floats(first, increments)
    size = increments.shape[-1]
    return first[..., None] + increments @ np.tri(size + 1, size, -1, dtype=bool).T


def _log_prob(
    log_tail: links.LogTail, predictor: Array, limits: Array, scale: Array, value: Array
) -> Array:
    count = limits.shape[-1]
    lower, upper = (
        (jnp.where(value[..., None] == codes, limits, 0).sum(-1) - predictor) / scale
        for codes in (np.arange(1, count + 1), np.arange(count))
    )
    result = links.log_interval(log_tail, lower, upper, value == 0, value == count)
    result = jnp.where(constraints.integer_interval(0, count)(value), result, -jnp.inf)
    return jnp.where((jnp.diff(limits) > 0).all(-1), result, jnp.nan)


# NumPyro starts a model op by op, and would compile each of these apart.
_compiled_log_prob = jax.jit(_log_prob, static_argnums=0)


class Ordered(SingleChoice):
    """The category, coded from 0, in which ``predictor + scale * error`` falls.

    P(y = k) = F((c[k] - predictor) / scale) - F((c[k - 1] - predictor) / scale).

    Parameters
    ----------
    predictor : array of shape (...)
    cutpoints : increasing array of shape (..., K - 1)
        For any K ≥ 2.
    scale : positive array of shape (...)
    cdf : {"logit", "probit", "cloglog"} or callable
        The error's CDF, F. The named ones are accurate far into both tails. A function, such
        as ``dist.Cauchy().cdf``, is as accurate as its own values.
    validate_args : bool, optional
    """

    arg_constraints = {  # noqa: RUF012
        "predictor": constraints.real,
        "cutpoints": constraints.ordered_vector,
        "scale": constraints.positive,
    }
    pytree_aux_fields = ("_log_tail",)

    def __init__(
        self,
        predictor: ArrayLike,
        cutpoints: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        cdf: str | Callable[[Array], Array],
        validate_args: bool | None = None,
    ) -> None:
        if not callable(cdf):
            check_option("cdf", cdf, list(links.LINKS))
        self._log_tail = links.FromCDF(cdf) if callable(cdf) else links.LINKS[cdf]
        predictor, limits, scale = as_floats(predictor, cutpoints, scale)
        if limits.ndim == 0 or limits.shape[-1] == 0:
            raise ModelError(
                "cutpoints must have shape (..., K - 1), for two or more categories, "
                f"not {limits.shape}."
            )
        checked = self._validate_args if validate_args is None else validate_args
        if (
            checked
            and not isinstance(limits, jax.core.Tracer)
            and not (np.diff(np.asarray(limits)) > 0).all()
        ):
            raise ModelError(
                "The cutpoints must increase. cd.cutpoints builds them from positive gaps."
            )
        batch = jnp.broadcast_shapes(predictor.shape, limits.shape[:-1], scale.shape)
        self.predictor, self.scale = promote_shapes(predictor, scale, shape=batch)
        (self.cutpoints,) = promote_shapes(limits, shape=(*batch, limits.shape[-1]))
        super().__init__(batch, validate_args=validate_args)

    @property
    def categories(self) -> int:
        """The number of categories, K."""
        return self.cutpoints.shape[-1] + 1

    @property
    def _limits(self) -> Array:
        return (self.cutpoints - self.predictor[..., None]) / self.scale[..., None]

    @property
    def probs(self) -> Array:
        """Every category's probability, along a new last axis."""
        increasing = (jnp.diff(self.cutpoints) > 0).all(-1, keepdims=True)
        probs = links.intervals(self._log_tail, jnp.moveaxis(self._limits, -1, 0))
        return jnp.where(increasing, jnp.moveaxis(probs, 0, -1), jnp.nan)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw categories of shape ``sample_shape + batch_shape``."""
        limits = self._limits
        shares = jax.random.uniform(key, (*sample_shape, *self.batch_shape, 1), limits.dtype)
        return (jnp.log(shares) > self._log_tail(limits, jnp.array(False))).sum(-1)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the log probability of categories (...); NaN where cutpoints do not increase."""
        value = jnp.asarray(value)
        if self._validate_args:
            self._validate_sample(value)
        # A user's own CDF may hold parameters, so it cannot key compiled code.
        function = _log_prob if isinstance(self._log_tail, links.FromCDF) else _compiled_log_prob
        return function(self._log_tail, self.predictor, self.cutpoints, self.scale, value)

    def probabilities(self, values: Sequence[Hashable]) -> dict[Any, Array]:
        """Return each category's probability (...) under its label.

        Parameters
        ----------
        values : sequence of length K
            The categories' labels, from lowest to highest, such as ``[-2, 0, 5]``.
        """
        labels = values.tolist() if hasattr(values, "tolist") else list(values)
        if not len(labels) == len(set(labels)) == self.categories:
            raise ModelError(
                f"{self.categories - 1} cutpoints make {self.categories} categories, which need "
                f"as many distinct values, not {labels}."
            )
        return dict(zip(labels, jnp.moveaxis(self.probs, -1, 0), strict=True))


class OrderedProbit(Ordered):
    """An `Ordered` distribution with standard normal errors.

    Parameters
    ----------
    predictor : array of shape (...)
    cutpoints : increasing array of shape (..., K - 1)
    scale : positive array of shape (...)
    validate_args : bool, optional
    """

    def __init__(
        self,
        predictor: ArrayLike,
        cutpoints: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(predictor, cutpoints, scale, cdf="probit", validate_args=validate_args)


class OrderedLogit(Ordered):
    """An `Ordered` distribution with standard logistic errors.

    Parameters
    ----------
    predictor : array of shape (...)
    cutpoints : increasing array of shape (..., K - 1)
    scale : positive array of shape (...)
    validate_args : bool, optional
    """

    def __init__(
        self,
        predictor: ArrayLike,
        cutpoints: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(predictor, cutpoints, scale, cdf="logit", validate_args=validate_args)
