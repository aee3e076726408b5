"""The covariance of normal random effects: its labels, restrictions and priors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from choice_dists.core.errors import ModelError, listing, suggestion
from choice_dists.models.covariances import ROOT_RIDGE, Covariance, Factored, Scaled, root_of
from choice_dists.models.priors import Correlation, Priors, Vector, lower_triangle
from choice_dists.models.restrictions import Restriction


@dataclass(frozen=True)
class Part:
    """A part of a model's parameters.

    Attributes
    ----------
    sites : pytree with a ``sample`` method
    start : dict
        Every label's starting value, or its constant value.
    estimated : list of str
        The labels that are reported.
    bounds : dict from label to (lower, upper)
        The range of each label that is not the whole real line.
    """

    sites: Any
    start: dict[str, float]
    estimated: list[str]
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def constants(self) -> dict[str, float]:
        """The values of the labels that are not estimated."""
        return {label: x for label, x in self.start.items() if label not in self.estimated}

    def completed(self, params: Mapping[str, float]) -> dict[str, float]:
        """Add the constants to the user's values of the estimated labels."""
        for label, value in params.items():
            if label not in self.estimated and not np.isclose(value, self.start.get(label, np.nan)):
                raise ModelError(
                    f"{label!r} is not estimated in this model. {suggestion(label, self.estimated)}"
                )
        if missing := [x for x in self.estimated if not np.isfinite(params.get(x, np.nan))]:
            raise ModelError(f"The parameters lack a value for {listing(missing)}.")
        return {**self.start, **params}

    @classmethod
    def joined(cls, parts: Sequence[Part], place: Mapping[str, int], sites: Callable) -> Part:
        """Join parts. ``sites`` is told the ``place`` of each label that it is to report."""
        estimated = [label for part in parts for label in part.estimated]
        start = {label: x for part in parts for label, x in part.start.items()}
        bounds = {label: x for part in parts for label, x in part.bounds.items()}
        return cls(sites(tuple(place[label] for label in estimated)), start, estimated, bounds)

    @classmethod
    def probed(cls, sites: Any, start: dict[str, float], moved: dict[str, float]) -> Part:
        """Report the labels whose values differ between two points."""
        return cls(sites, start, [x for x in start if not np.isclose(start[x], moved[x], 1e-10, 0)])


@dataclass(frozen=True)
class RandomEffects:
    """Effects ``names`` that vary by ``group``, of which those at ``correlated`` are correlated.

    ``rank`` counts the group's earlier, independent blocks of effects.
    """

    names: tuple[str, ...]
    group: str
    correlated: tuple[int, ...]
    rank: int = 0

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        pairs = lower_triangle(len(self.correlated), diagonal=False)
        return [(self.correlated[i], self.correlated[j]) for i, j in pairs]

    @property
    def sd_labels(self) -> list[str]:
        """The labels of the SDs."""
        return [f"sd({name}|{self.group})" for name in self.names]

    @property
    def correlation_labels(self) -> list[str]:
        """The labels of the correlations."""
        return [f"corr({self.names[j]},{self.names[i]}|{self.group})" for i, j in self._pairs]

    @property
    def labels(self) -> list[str]:
        """The labels of the SDs and then of the correlations."""
        return self.sd_labels + self.correlation_labels

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The range (lower, upper) of each label."""
        sd_bounds = dict.fromkeys(self.sd_labels, (0.0, np.inf))
        return sd_bounds | dict.fromkeys(self.correlation_labels, (-1.0, 1.0))

    @property
    def positions(self) -> list[int]:
        """Where each label lies among the SDs followed by the flattened correlation matrix."""
        size = len(self.names)
        return [*range(size), *(size + i * size + j for i, j in self._pairs)]

    def matrix(self, values: Mapping[str, float]) -> np.ndarray:
        """Return the covariance (K, K) that labelled values describe."""
        sds, correlation = np.array([values[x] for x in self.sd_labels]), np.eye(len(self.names))
        for (i, j), label in zip(self._pairs, self.correlation_labels, strict=True):
            correlation[i, j] = correlation[j, i] = values[label]
        return correlation * np.outer(sds, sds)

    def root(self, values: Mapping[str, float]) -> np.ndarray:
        """Return the Cholesky factor (K, K) of that covariance, as `root_of` does."""
        correlation = self.matrix({**values, **dict.fromkeys(self.sd_labels, 1.0)})
        sds = np.array([values[label] for label in self.sd_labels])
        if (sds < 0).any() or not np.linalg.eigvalsh(correlation)[0] > -ROOT_RIDGE / 2:
            raise ModelError(f"{listing(self.labels)} give no valid covariance matrix.")
        return sds[:, None] * np.linalg.cholesky(correlation + ROOT_RIDGE * np.eye(len(sds)))

    def _labelled(self, matrix: np.ndarray) -> dict[str, float]:
        sds = np.sqrt(np.diag(matrix))
        correlation = np.divide(
            matrix, np.outer(sds, sds), np.zeros_like(matrix), where=np.outer(sds, sds) > 0
        )
        return dict(zip(self.labels, np.r_[sds, correlation.ravel()][self.positions], strict=True))

    def part(
        self, typical: Mapping[str, float], fixed: Mapping[str, float], priors: Priors
    ) -> Part:
        """Parameterise by correlations and SDs, whose default priors peak at ``typical`` ones."""
        scales = np.array([typical[name] for name in self.names])
        sds = Restriction.none(self.sd_labels).fix(fixed)
        entries = Restriction.none(self.correlation_labels).fix(fixed)
        if (sds.offset < 0).any():
            raise ModelError("An SD cannot be fixed at a negative value.")
        start = self._labelled(np.diag((scales / 2) ** 2))
        start |= {label: fixed[label] for label in self.labels if label in fixed}
        if np.linalg.eigvalsh(self.matrix(start | dict.fromkeys(self.sd_labels, 1.0)))[0] <= 0:
            raise ModelError(
                "The fixed correlations, with the others at zero, must be positive definite."
            )
        suffix = f"({self.group}{f',{self.rank + 1}' * bool(self.rank)})"
        sites: Covariance = Scaled(
            Vector.build(f"sd{suffix}", "positive", sds, scales[sds.varies], priors),
            Correlation.build(f"corr{suffix}", len(self.names), self.correlated, entries, priors),
        )
        return Part(sites, start, [*sds.free, *entries.free], self.bounds)

    def restricted_part(self, name: str, scales: np.ndarray, pair: Any, priors: Priors) -> Part:
        """Parameterise by a Cholesky factor under the user's restriction ``pair``, (H, f)."""
        restriction = Restriction.given(name, cholesky_labels(self.names), pair)
        sites, here, there = Factored.build(name, restriction, np.diag((scales / 2) ** 2), priors)
        start, moved = self._labelled(here), self._labelled(there)
        return replace(Part.probed(sites, start, moved), bounds=self.bounds)


def cholesky_labels(names: Sequence[str]) -> list[str]:
    """Label a Cholesky factor's entries, row by row."""
    return [f"L[{names[i]},{names[j]}]" for i, j in lower_triangle(len(names), diagonal=True)]


def grouped_part(
    leading: Sequence[Part],
    groups: Sequence[Sequence[tuple[RandomEffects, Part]]],
    sites: Callable,
) -> Part:
    """Join parts whose values come first with each group's blocks of effects.

    ``sites`` takes the groups' sites, and where `sample_groups` puts each label that is reported.
    """
    labels = [label for part in leading for label in part.start]
    place, end = {label: k for k, label in enumerate(labels)}, len(labels)
    parts = list(leading)
    for block, part in (x for group in groups for x in group):
        place |= {label: end + k for label, k in zip(block.labels, block.positions, strict=True)}
        end += len(block.names) * (len(block.names) + 1)
        parts.append(part)
    own = tuple(tuple(part.sites for _, part in group) for group in groups)
    return Part.joined(parts, place, partial(sites, own))


def sample_groups(
    groups: Sequence[Sequence[Covariance]], leading: Sequence[Array], reported: Sequence[int]
) -> tuple[tuple[Array, ...], Array]:
    """Declare the sites; return each group's Cholesky root, and the reported parameters."""
    drawn = [[block.sample() for block in group] for group in groups]
    roots = tuple(block_diag(jnp.zeros((0, 0)), *(root_of(*x) for x in group)) for group in drawn)
    spreads = [x.ravel() for group in drawn for block in group for x in block]
    return roots, jnp.concatenate([*leading, *spreads])[np.array(reported, int)]
