"""NumPyro sites for vectors and correlation matrices, with default or given priors.

These classes are pytrees whose leaves are traced, so new data compile nothing. Default priors
sit on standardised ``raw:`` sites, which makes any sampler indifferent to the data's units.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from choice_dists.core.errors import ModelError, listing, suggestion
from choice_dists.models.restrictions import Restriction

#: A default prior's SD for a coefficient, in error SDs for one SD of its column.
COEFFICIENT_SCALE = 2.5
LKJ_CONCENTRATION = 2.0
#: Ends the description of a prior that only the likelihood keeps valid, and so is not normalised.
TRUNCATED = ", where valid"

_FAMILIES = {
    "real": (
        dist.Normal,
        (0.0, 1.0),
        lambda scale, centre: f"Normal({round(centre / scale, 9) * scale + 0:.3g}, {scale:.3g})",
    ),
    # This vanishes at zero, which keeps a MAP estimate off the boundary.
    "positive": (dist.Gamma, (2.0, 1.0), lambda scale, _: f"Gamma(2, {1 / scale:.3g})"),
    "correlation": (dist.Uniform, (-1.0, 1.0), lambda *_: "Uniform(-1, 1)"),
}


def static(**options: Any) -> Any:
    """Declare a dataclass field as part of a pytree's structure."""
    return field(metadata={"static": True}, **options)


def describe(prior: dist.Distribution) -> str:
    """Write a distribution with its scalar arguments."""
    arguments = [getattr(prior, name, None) for name in prior.arg_constraints]
    scalars = [f"{float(x):.3g}" if x is not None and np.ndim(x) == 0 else "..." for x in arguments]
    return f"{type(prior).__name__}({', '.join(scalars) or '...'})"


def get_support(prior: dist.Distribution) -> constraints.Constraint:
    """Return the support of ``prior``, without the wrapper that ImproperUniform puts around it."""
    support = prior.support
    while isinstance(support, constraints.independent) and not support.reinterpreted_batch_ndims:
        support = support.base_constraint
    return support


class Priors:
    """The user's priors. Each part of a model takes its own, and all are noted for printing."""

    def __init__(self, given: Mapping[str, dist.Distribution] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise ModelError(
                "priors= takes distributions by label, such as {'time': dist.Normal(0, 1)}."
            )
        self.given = dict(given or {})
        self.text: dict[str, str] = {}
        for label, prior in self.given.items():
            if not isinstance(prior, dist.Distribution) or prior.support.is_discrete:
                raise ModelError(
                    f"The prior of {label!r} must be a continuous NumPyro distribution."
                )

    def take(self, label: str, shape: tuple[int, ...], default: str) -> dist.Distribution | None:
        """Return the user's prior for a label, if there is one."""
        prior = self.given.get(label)
        if prior is not None and prior.shape() != shape:
            raise ModelError(
                f"The prior of {label!r} must have shape {shape}, not {prior.shape()}."
            )
        self.text[label] = default if prior is None else describe(prior)
        return prior

    def refuse_unused(self) -> None:
        """Refuse priors that no part of the model took."""
        if unused := [label for label in self.given if label not in self.text]:
            raise ModelError(
                f"priors= names {listing(unused)}, which cannot take a prior in this model. "
                f"{suggestion(unused[0], self.text)}"
            )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vector:
    """``matrix @ free + offset``, where the free values with default priors come first."""

    matrix: np.ndarray
    offset: np.ndarray
    own: dict[str, dist.Distribution]
    name: str = static()
    family: str = static()

    @classmethod
    def build(
        cls,
        name: str,
        family: str,
        restriction: Restriction,
        scales: np.ndarray,
        priors: Priors,
        centres: np.ndarray | None = None,
    ) -> Vector:
        """Give each free parameter the user's prior, or the family's at its scale and centre."""
        free, wording = restriction.free, _FAMILIES[family][2]
        centres = np.zeros(len(free)) if centres is None else centres
        taken = {
            x: priors.take(x, (), wording(*rest))
            for x, *rest in zip(free, scales, centres, strict=True)
        }
        own = {label: prior for label, prior in sorted(taken.items()) if prior is not None}
        for label, prior in own.items():
            if family == "positive" and not np.all(
                getattr(get_support(prior), "lower_bound", -1) >= 0
            ):
                raise ModelError(
                    f"The prior of {label!r} must be on positive values, like HalfNormal."
                )
        default = [label not in own for label in free]
        columns = [
            (restriction.matrix * scales)[:, default],
            restriction.matrix[:, [free.index(x) for x in own]],
        ]
        return cls(
            np.hstack(columns),
            restriction.offset + restriction.matrix @ (centres * np.array(default, bool)),
            own,
            name,
            family,
        )

    def sample(self) -> Array:
        """Declare the sites and return the vector."""
        free = [numpyro.sample(label, prior)[None] for label, prior in sorted(self.own.items())]
        if count := self.matrix.shape[1] - len(free):
            family, arguments, _ = _FAMILIES[self.family]
            prior = family(*arguments, validate_args=False).expand([count]).to_event(1)
            free.insert(0, numpyro.sample(f"raw:{self.name}", prior))
        return (
            self.offset + (self.matrix * jnp.concatenate(free)).sum(1)
            if free
            else jnp.asarray(self.offset)
        )


def lower_triangle(size: int, diagonal: bool) -> list[tuple[int, int]]:
    """List the (row, column) positions of a lower triangle, row by row."""
    return [(i, j) for i in range(size) for j in range(i + diagonal)]


def fill_lower(entries: Array, size: int, diagonal: bool) -> Array:
    """Arrange entries, row by row, as a lower triangular matrix."""
    rows, columns = np.tril_indices(size, diagonal - 1)
    slots = np.full((size, size), len(rows))
    slots[rows, columns] = np.arange(len(rows))
    return jnp.append(entries, 0)[slots]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Correlation:
    """A correlation matrix in which only ``members`` are correlated.

    With some entries fixed, the others are the vector ``entries``, and nothing but the
    likelihood keeps the matrix positive definite.
    """

    entries: Vector | None
    prior: dist.Distribution | None
    name: str = static()
    size: int = static()
    members: tuple[int, ...] = static()

    @classmethod
    def build(
        cls, name: str, size: int, members: Sequence[int], entries: Restriction, priors: Priors
    ) -> Correlation:
        """Take ``entries``, the restriction on the members' correlations below the diagonal."""
        if len(entries.free) < len(entries.labels):
            vector = Vector.build(
                name, "correlation", entries, np.ones(len(entries.free)), Priors(None)
            )
            if entries.free:
                priors.text[f"{name}, free correlations"] = f"Uniform(-1, 1){TRUNCATED}"
            return cls(vector, None, name, size, tuple(members))
        prior = None
        if len(members) > 1:
            prior = priors.take(
                name, (len(members),) * 2, f"correlations LKJ({LKJ_CONCENTRATION:g})"
            )
        if prior is not None and get_support(prior) not in (
            constraints.corr_matrix,
            constraints.corr_cholesky,
        ):
            raise ModelError(f"The prior of {name!r} must be on correlation matrices, like LKJ.")
        return cls(None, prior, name, size, tuple(members))

    def _block(self) -> Array:
        count = len(self.members)
        if self.entries is not None:
            lower = fill_lower(self.entries.sample(), count, diagonal=False)
            return lower + lower.T + np.eye(count)
        prior = self.prior or dist.LKJ(count, LKJ_CONCENTRATION, validate_args=False)
        value = jnp.asarray(numpyro.sample(f"raw:{self.name}", prior))
        return value @ value.T if get_support(prior) == constraints.corr_cholesky else value

    def sample(self) -> Array:
        """Declare the sites and return the matrix."""
        if len(self.members) < 2:
            return jnp.asarray(np.eye(self.size))
        if len(self.members) == self.size:
            return self._block()
        place = np.eye(self.size)[:, self.members]
        return jnp.asarray(place @ self._block() @ place.T + np.diag(1 - place.sum(1)))
