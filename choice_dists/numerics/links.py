"""The CDFs of ordered models, as the log of whichever tail is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from choice_dists.numerics import normal

#: Maps x and a mask to log F(x), or to log(1 - F(x)) where the mask is set.
LogTail = Callable[[Array, Array], Array]


def probit(x: Array, upper: Array) -> Array:
    """Return a standard normal's log tail."""
    return normal.log_cdf(jnp.where(upper, -x, x))


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    """Return the log of the logistic CDF."""
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


log_sigmoid.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(-x))


def logit(x: Array, upper: Array) -> Array:
    """Return a standard logistic's log tail."""
    return log_sigmoid(jnp.where(upper, -x, x))


def log1mexp(x: Array) -> Array:
    """Return log(1 - exp(x)) for x < 0, to an absolute error of rounding."""
    return jnp.log(-jnp.expm1(x))


def cloglog(x: Array, upper: Array) -> Array:
    """Return the log tail of F(x) = 1 - exp(-exp(x))."""
    precision = jnp.finfo(x.dtype)
    low, high = math.log(precision.eps), math.log(precision.max) / 4
    # Below, log F is x to rounding. Above, a tangent line stands in for what would overflow.
    inside = jnp.where(x < low, low, jnp.where(x > high, high, x))
    hazard = jnp.exp(inside)
    beyond = x - inside
    lower_tail = log1mexp(-hazard) + jnp.where(x < low, beyond, 0)
    return jnp.where(upper, -hazard * (1 + jnp.where(x > high, beyond, 0)), lower_tail)


@dataclass(frozen=True)
class FromCDF:
    """The log tails of any CDF, as accurate as its values are."""

    cdf: Callable[[Array], Array]

    def __call__(self, x: Array, upper: Array) -> Array:
        """Return the log tail."""
        probability = self.cdf(x)
        tail = jnp.where(upper, 1 - probability, probability)
        return jnp.log(jnp.maximum(tail, jnp.finfo(x.dtype).tiny))


LINKS: dict[str, LogTail] = {"logit": logit, "probit": probit, "cloglog": cloglog}
#: Symmetric CDFs, which are several times faster than their logarithms.
_SYMMETRIC: dict[LogTail, Callable] = {logit: jax.nn.sigmoid, probit: normal.cdf}


def log_interval(log_tail: LogTail, lower: Array, upper: Array, first: Array, last: Array) -> Array:
    """Return log(F(upper) - F(lower)), working on the side where F is small.

    The ``first`` category has no lower limit and the ``last`` no upper one. Their values there
    are ignored, but must be finite.
    """
    flip = last | (~first & (lower + upper > 0))
    outer = log_tail(jnp.where(flip, lower, upper), flip)
    inner = log_tail(jnp.where(flip, upper, lower), flip)
    unbounded = first | last
    gap = jnp.where(unbounded, -1, jnp.minimum(inner - outer, -jnp.finfo(outer.dtype).eps))
    return outer + jnp.where(unbounded, 0, log1mexp(gap))


def intervals(log_tail: LogTail, limits: Array) -> Array:
    """Return the probabilities (K, ...) that increasing limits (K - 1, ...) divide."""
    upper = limits > 0
    if log_tail in _SYMMETRIC:
        tail = _SYMMETRIC[log_tail](jnp.where(upper, -limits, limits))
    else:
        tail = jnp.exp(log_tail(limits, upper))
    # F's whole part is differenced apart from its tail, so that small tails stay accurate.
    rest = jnp.diff(jnp.where(upper, -tail, tail), axis=0, prepend=0, append=0)
    return rest + jnp.diff(upper.astype(tail.dtype), axis=0, prepend=0, append=1)
