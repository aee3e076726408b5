"""An ordered model's parameters: their sites, labels and starting values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from choice_dists.core.errors import ModelError
from choice_dists.distributions.ordered import cutpoints
from choice_dists.models.covariances import Covariance
from choice_dists.models.effects import Part, grouped_part, sample_groups
from choice_dists.models.ordered import start
from choice_dists.models.ordered.data import Covariates, Formulas
from choice_dists.models.priors import (
    COEFFICIENT_SCALE,
    TRUNCATED,
    Priors,
    Vector,
    describe,
    get_support,
    static,
)
from choice_dists.models.restrictions import Restriction

THRESHOLD = "threshold"


class Values(NamedTuple):
    """Thresholds (..., K - 1), the three kinds of coefficients, and each factor's Cholesky root."""

    thresholds: Any
    location: Any
    scale: Any
    nominal: Any
    roots: tuple[Any, ...]


class _Sorted(dist.Distribution):
    """Independent draws from one distribution, in increasing order."""

    support = constraints.ordered_vector
    pytree_data_fields = ("base",)

    def __init__(self, base: dist.Distribution, count: int) -> None:
        self.base = base
        super().__init__((), (count,), validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.sort(self.base.sample(key, sample_shape + self.event_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return jnp.sum(self.base.log_prob(value), -1) + math.lgamma(self.event_shape[0] + 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Spaced:
    """Thresholds from their mean, measured from the mean predictor, and their positive gaps."""

    middle: Vector
    gaps: Vector
    centre: np.ndarray

    def sample(self, coefficients: Array, shifts: Array) -> Array:
        thresholds = cutpoints(0.0, self.gaps.sample())
        size = len(coefficients)
        offset = (self.centre[:size] * coefficients).sum() - (
            self.centre[size:, None] * shifts
        ).sum(0)
        return thresholds - thresholds.mean() + self.middle.sample() + offset


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Outright:
    """Thresholds from the user's prior, or else a vector of which some are fixed."""

    prior: dist.Distribution | None
    vector: Vector | None

    def sample(self, *_: Array) -> Array:
        if self.vector is not None:
            return self.vector.sample()
        assert self.prior is not None
        return jnp.asarray(numpyro.sample(f"raw:{THRESHOLD}", self.prior))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sites:
    """A NumPyro model of the parameters alone."""

    thresholds: _Spaced | _Outright
    coefficients: Vector
    effects: tuple[tuple[Covariance, ...], ...]
    reported: tuple[int, ...] = static()
    sizes: tuple[int, int, int, int] = static()

    def __call__(self) -> tuple[Values, Array]:
        """Declare the sites; return the values and the reported parameters."""
        coefficients = self.coefficients.sample()
        location, scale, nominal = _split(coefficients, self.sizes)
        thresholds = self.thresholds.sample(location, nominal)
        roots, reported = sample_groups(self.effects, [thresholds, coefficients], self.reported)
        return Values(thresholds, location, scale, nominal, roots), reported


def _split(coefficients: Any, sizes: tuple[int, int, int, int]) -> tuple[Any, Any, Any]:
    location, scale, nominal, cuts = sizes
    middle = location + scale
    return (
        coefficients[:location],
        coefficients[location:middle],
        coefficients[middle:].reshape(nominal, cuts),
    )


@dataclass(frozen=True)
class Parameters:
    """The labels of an ordered model with categories ``names``."""

    formulas: Formulas
    names: Sequence[str]

    @property
    def _cuts(self) -> list[str]:
        return [f"[{low}|{high}]" for low, high in pairwise(self.names)]

    @property
    def thresholds(self) -> list[str]:
        """The thresholds' labels."""
        return [THRESHOLD + cut for cut in self._cuts]

    @property
    def _coefficients(self) -> tuple[list[str], list[str], list[str]]:
        location, scale, nominal = (design.labels for design in self.formulas.designs)
        return (
            location,
            [f"scale.{x}" for x in scale],
            [x + cut for x in nominal for cut in self._cuts],
        )

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        location, scale, nominal = (len(design.labels) for design in self.formulas.designs)
        return location, scale, nominal, len(self._cuts)

    @property
    def labels(self) -> list[str]:
        """Every parameter's label."""
        effects = [
            x for factor in self.formulas.factors for block in factor.blocks for x in block.labels
        ]
        return [*self.thresholds, *(x for kind in self._coefficients for x in kind), *effects]

    def _threshold_part(
        self,
        guess: np.ndarray,
        centre: np.ndarray,
        unit: float,
        fixed: Mapping[str, float],
        priors: Priors,
    ) -> Part:
        labels, count = self.thresholds, len(guess)
        restriction = Restriction.none(labels).fix(fixed)
        pinned, prior, wide = (
            ~restriction.varies,
            priors.given.get(THRESHOLD),
            COEFFICIENT_SCALE * unit,
        )
        sites: _Spaced | _Outright
        if pinned.any():
            anchors, values = guess[pinned], restriction.offset[pinned]
            if (np.diff(values) <= 0).any():
                raise ModelError("The fixed thresholds must increase.")
            guess = guess + np.interp(guess, anchors, values - anchors)
            centred = Restriction(restriction.labels, restriction.free, restriction.matrix, guess)
            sites = _Outright(
                None,
                Vector.build(
                    THRESHOLD, "real", centred, np.full(len(restriction.free), wide), Priors(None)
                ),
            )
            if restriction.free:
                priors.text["free thresholds"] = f"Normal(start, {wide:.3g}){TRUNCATED}"
        elif prior is not None:
            priors.text[THRESHOLD] = f"{describe(prior)}, increasing"
            if prior.shape() == () and get_support(prior) == constraints.real:
                prior = _Sorted(prior, count)
            if prior.shape() != (count,) or get_support(prior) != constraints.ordered_vector:
                raise ModelError(
                    f"The prior of {THRESHOLD!r} must be one distribution on all real numbers, or "
                    f"one on ordered vectors of {count} thresholds, one fewer than the categories."
                )
            sites = _Outright(prior, None)
        else:
            gap = 2 * wide / (count + 1)
            middle = Vector.build(
                "mean threshold", "real", Restriction.none([""]), np.array([wide]), Priors(None)
            )
            gaps = Vector.build(
                "threshold gaps",
                "positive",
                Restriction.none(labels[1:]),
                np.full(count - 1, gap),
                Priors(None),
            )
            priors.text[THRESHOLD] = (
                f"mean Normal(mean predictor, {wide:.3g}), gaps Gamma(2, {1 / gap:.3g})"
            )
            sites = _Spaced(middle, gaps, centre)
        return Part(sites, dict(zip(labels, guess.tolist(), strict=True)), list(restriction.free))

    def build(
        self,
        link: str,
        data: Covariates,
        codes: np.ndarray,
        weights: np.ndarray,
        fixed: Mapping[str, float],
        priors: Priors,
    ) -> Part:
        """Check that the coefficients are identified; give every parameter a site and a start."""
        location, scale, nominal = self._coefficients
        unit = float(start.ERRORS[link].std())
        thresholds, typical = start.marginal_thresholds(link, codes, weights, list(self.names))
        score, size = typical[codes], len(location)

        # A nominal term with a fixed coefficient cannot shift all the thresholds together.
        terms = self.formulas.designs[2].labels
        held = [x for x in terms if any(x + cut in fixed for cut in self._cuts)]
        shifting = Restriction.none(location + [f"nominal {x}" for x in terms])
        shifting = shifting.fix({**fixed, **{f"nominal {x}": 0.0 for x in held}})
        columns = np.hstack([data.location, data.nominal]) if nominal else data.location
        moments, spreading = (
            start.Moments.of(columns, weights, score),
            start.Moments.of(data.scale, weights, score),
        )
        moments.refuse_dependent(shifting)
        stretching = Restriction.none(scale).fix(fixed)
        spreading.refuse_dependent(stretching)
        score_sd = math.sqrt(np.cov(typical, aweights=np.bincount(codes, weights), ddof=0))
        slopes, spread = start.least_squares(moments, shifting, unit, score_sd)
        thresholds = thresholds * spread + moments.mean[:size] @ slopes[:size]

        restriction = Restriction.none(location + scale + nominal).fix(fixed)
        widths = np.ones(len(shifting.labels) + len(scale))
        widths[: len(shifting.labels)][shifting.varies] = (
            COEFFICIENT_SCALE * unit * moments.scales(shifting.varies)
        )
        widths[len(shifting.labels) :][stretching.varies] = spreading.scales(stretching.varies)
        by_location, by_nominal, by_scale = np.split(widths, [size, len(shifting.labels)])
        widths = np.r_[by_location, by_scale, by_nominal.repeat(len(thresholds))][
            restriction.varies
        ]
        values = np.r_[slopes[:size], restriction.offset[size:]]
        parts = [
            self._threshold_part(thresholds, moments.mean, unit, fixed, priors),
            Part(
                Vector.build("coefficients", "real", restriction, widths, priors),
                dict(zip(restriction.labels, values.tolist(), strict=True)),
                list(restriction.free),
            ),
        ]
        effects = []
        for factor, membership in zip(self.formulas.factors, data.groups, strict=True):
            sizes = np.sqrt(weights @ membership.design**2 / weights.sum())
            if not sizes.all():
                raise ModelError(
                    f"A random slope of {factor.name!r} has a column of zeros. Drop it."
                )
            scales = dict(zip(factor.effects, unit / sizes, strict=True))
            effects.append([(x, x.part(scales, fixed, priors)) for x in factor.blocks])
        priors.refuse_unused()
        sites = partial(Sites, parts[0].sites, parts[1].sites, sizes=self._sizes)
        return grouped_part(parts, effects, sites)

    def values(self, known: Mapping[str, float]) -> Values:
        """Return the values that every parameter's label describes."""
        thresholds = np.array([known[label] for label in self.thresholds], float)
        if (np.diff(thresholds) <= 0).any():
            raise ModelError(f"The thresholds must increase, unlike {thresholds.tolist()}.")
        coefficients = np.array([known[x] for kind in self._coefficients for x in kind], float)
        roots = tuple(factor.root(known) for factor in self.formulas.factors)
        return Values(thresholds, *_split(coefficients, self._sizes), roots)
