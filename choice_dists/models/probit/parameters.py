"""A probit's parameters: their sites, labels, starting values and normalisation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.errors import ModelError, listing
from choice_dists.core.text import equations
from choice_dists.models.covariances import Covariance
from choice_dists.models.effects import Part, RandomEffects
from choice_dists.models.priors import COEFFICIENT_SCALE, Priors, Vector, static
from choice_dists.models.probit.errors import Errors
from choice_dists.models.probit.start import Guess
from choice_dists.models.restrictions import Restriction


class Values(NamedTuple):
    """Coefficients (..., P), and covariances of errors (..., J, J) and effects (..., K, K)."""

    coefficients: Any
    errors: Any
    effects: Any


def _with_base(differenced: Any, base: int) -> Any:
    """Extend a covariance of differences to all alternatives, with no error for the base."""
    place = np.delete(np.eye(len(differenced) + 1), base, axis=1)
    return place @ differenced @ place.T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sites:
    """A NumPyro model of the parameters alone."""

    coefficients: Vector
    errors: Covariance
    effects: Covariance | None
    base: int = static()
    reported: tuple[int, ...] = static()

    def __call__(self) -> tuple[Values, Array]:
        """Declare the sites; return the values and the reported parameters."""
        coefficients = self.coefficients.sample()
        sds, correlation = self.errors.sample()
        errors, effects = correlation * sds * sds[:, None], None
        everything = [coefficients, errors.ravel()]
        if self.effects is not None:
            sds, correlation = self.effects.sample()
            effects = correlation * sds * sds[:, None]
            everything += [sds, correlation.ravel()]
        reported = jnp.concatenate(everything)[np.array(self.reported, int)]
        return Values(coefficients, _with_base(errors, self.base), effects), reported


@dataclass(frozen=True)
class Parameters:
    """The user's choices about the parameters, once the data have given them a scale.

    Attributes
    ----------
    coefficients : Restriction
    errors : Errors
    effects : RandomEffects or None
    random : tuple of int
        The coefficients that are random.
    base : int
    fixed : mapping from label to float
        With the normalisation.
    effects_restriction : tuple or None
        The user's (H, f) for the effects' Cholesky factor.
    guess : Guess
    priors : mapping from label to distribution, or None
    """

    coefficients: Restriction
    errors: Errors
    effects: RandomEffects | None
    random: tuple[int, ...]
    base: int
    fixed: Mapping[str, float]
    effects_restriction: Any
    guess: Guess
    priors: Any

    def _effects_part(self, effects: RandomEffects, priors: Priors) -> Part:
        scales = self.guess.column_scales[list(self.random)]
        if not np.isfinite(scales).all():
            constant = np.array(effects.names)[~np.isfinite(scales)]
            raise ModelError(
                f"{listing(constant)} never differs between alternatives, so it cannot be random."
            )
        if self.effects_restriction is None:
            return effects.part(dict(zip(effects.names, scales, strict=True)), self.fixed, priors)
        if clash := [label for label in effects.labels if label in self.fixed]:
            raise ModelError(
                f"Write the fixed {listing(clash)} into restrictions['Omega'] instead."
            )
        return effects.restricted_part("Omega", scales, self.effects_restriction, priors)

    def build(self, *, drawn: bool) -> tuple[Part, Mapping[str, str]]:
        """Return all the sites, and the priors in words. See `Errors.part` for ``drawn``."""
        priors, restriction, guess = Priors(self.priors), self.coefficients, self.guess
        labels = restriction.labels
        start = np.where(restriction.varies, guess.coefficients, restriction.offset)
        coefficients = Part(
            Vector.build(
                "coefficients", "real", restriction, COEFFICIENT_SCALE * guess.free_scales, priors
            ),
            dict(zip(labels, start.tolist(), strict=True)),
            [label for label, varies in zip(labels, restriction.varies, strict=True) if varies],
        )
        own = {label: self.fixed[label] for label in self.errors.labels if label in self.fixed}
        errors = self.errors.part(guess.error_sd, own, priors, drawn=drawn)
        errors = replace(errors, bounds=self.errors.bounds)
        positions = [*range(len(labels)), *(len(labels) + k for k in self.errors.positions)]
        place = dict(zip([*labels, *self.errors.labels], positions, strict=True))
        effects = Part(None, {}, [])
        if self.effects is not None:
            effects = self._effects_part(self.effects, priors)
            before = len(labels) + len(self.errors.others) ** 2
            place |= zip(
                self.effects.labels, np.add(self.effects.positions, before).tolist(), strict=True
            )
        priors.refuse_unused()
        sites = partial(Sites, coefficients.sites, errors.sites, effects.sites, self.base)
        return Part.joined([coefficients, effects, errors], place, sites), priors.text

    @cached_property
    def without_priors(self) -> Part:
        """The sites for an estimator that ignores the priors."""
        return self.build(drawn=False)[0]

    def normalisation(self) -> dict[str, str]:
        """Say what sets the scale, and what else is fixed."""
        restriction = self.coefficients
        if restriction.sets_scale:
            setters = [x for x in restriction.labels if self.fixed.get(x, 0) != 0]
        else:
            setters = [x for x in self.errors.labels[:1] if x in self.fixed]
        scale = {label: x for label, x in self.fixed.items() if label in setters}
        others = {label: x for label, x in self.fixed.items() if label not in setters}
        return {"Scale": equations(scale) or "the restrictions", "Also fixed": equations(others)}

    def constants(self, part: Part) -> dict[str, float]:
        """Return the parameters that do not vary."""
        implied = self.errors.labels[1:] if self.errors.kind == "iid" else []
        return {label: x for label, x in part.constants.items() if label not in implied}

    def values(self, known: Mapping[str, float]) -> Values:
        """Return the values that every parameter's label describes."""
        values = Values(
            np.array([known[label] for label in self.coefficients.labels], float),
            _with_base(self.errors.matrix(known), self.base),
            None if self.effects is None else self.effects.matrix(known),
        )
        for matrix in (x for x in values[1:] if x is not None):
            if not np.isfinite(matrix).all() or np.linalg.eigvalsh(matrix)[0] < -1e-9 * np.trace(
                matrix
            ):
                raise ModelError(
                    "The parameters give a covariance matrix that is not positive semi-definite."
                )
        return values
