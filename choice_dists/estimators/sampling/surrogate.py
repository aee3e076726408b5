"""Cheap stand-ins for a costly log-likelihood, and the check of what they leave out.

A stand-in is the fast likelihood, perhaps of a weighted sample of the terms, plus the quadratic
that best matches the rest. What it has to supply is then only the departure from a quadratic,
which is small in a large sample.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.stats import special_ortho_group

from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.maximising.refinement import ACCEPTABLE_SHIFT
from choice_dists.estimators.objective import Objective

#: Beyond this many SDs the quadratic levels off, so that it cannot make the posterior improper.
_REACH = 7.0
#: The largest acceptable SD, over the posterior, of the error in the log-likelihood.
_ROUGHEST = 0.25
#: The fewest terms that are worth sampling, of an integrated likelihood and of a closed form.
_SMALLEST = {False: 256, True: 4096}
CHECKS = 16


class Error(NamedTuple):
    """The most that a mean would move, in SDs, and the SD of the log-likelihood's error."""

    shift: float
    roughness: float

    def is_within(self, share: float) -> bool:
        """Tell whether both are within a share of what is acceptable."""
        return self.shift <= share * ACCEPTABLE_SHIFT and self.roughness <= share * _ROUGHEST


def samples(leverage: np.ndarray, closed: bool) -> Iterator[np.ndarray]:
    """Yield weights (n,) for ever larger samples of terms, which favour the influential."""
    size, shares = _SMALLEST[closed], (leverage / leverage.sum() + 1 / len(leverage)) / 2
    order = np.random.default_rng(0).permutation(len(shares))
    while 3 * size <= len(shares):
        chances, taken = np.minimum(size * shares, 1), np.zeros(len(shares), bool)
        taken[order] = np.diff(np.floor(np.cumsum(np.r_[0.5, chances[order]]))) > 0
        yield taken / chances
        size *= 4


class Reference:
    """An accurate objective at points about ``centre``, whose covariance has the root ``root``."""

    def __init__(self, objective: Objective, centre: np.ndarray, root: np.ndarray) -> None:
        self.objective, self.centre, self.root = objective, centre, root
        size, generator = len(centre), np.random.default_rng(0)
        axes = special_ortho_group.rvs(size, random_state=generator) if size > 1 else np.eye(1)
        self.design = math.sqrt(size) * np.vstack([axes, -axes])
        self.at_design = self.evaluate(centre + self.design @ root.T)
        half = generator.normal(size=(CHECKS // 2, size))
        self.checks = centre + np.vstack([half, -half]) @ root.T
        self.at_checks = self.evaluate(self.checks)

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        """Return the log-likelihood and then its gradient (n, 1 + P)."""
        return np.array([np.r_[x.loglik, x.score] for x in map(self.objective.evaluate, positions)])


class Surrogate:
    """A ``fast`` log-likelihood of the position, corrected toward a reference."""

    def __init__(self, fast: Callable[[Array], Array], reference: Reference) -> None:
        self._fast, self._reference = fast, reference
        centre, root, design = reference.centre, reference.root, reference.design
        self._whitener = np.linalg.inv(root)
        self._compiled = compile_closure(jax.value_and_grad(fast), centre)
        slopes = self._gaps(centre + design @ root.T, reference.at_design)[:, 1:] @ root
        bend = design.T @ slopes / (2 * len(centre))
        self._slope, self._bend = slopes.mean(0), (bend + bend.T) / 2

    def _gaps(self, positions: np.ndarray, accurate: np.ndarray) -> np.ndarray:
        return accurate - np.array([np.r_[self._compiled(x)] for x in positions])

    def __call__(self, position: Array) -> Array:
        """Return the corrected log-likelihood, up to a constant."""
        whitened = self._whitener @ (position - self._reference.centre)
        whitened *= (1 + (whitened / _REACH) ** 8) ** -0.125
        return self._fast(position) + whitened @ (self._slope + self._bend @ whitened / 2)

    def error(self, positions: np.ndarray | None = None) -> Error:
        """Measure what is left at typical positions (n, P), by default the reference's own.

        By Stein's identity, a mean moves by the covariance times the error's mean gradient.
        """
        reference = self._reference
        accurate = reference.at_checks if positions is None else reference.evaluate(positions)
        positions = reference.checks if positions is None else positions
        gaps = self._gaps(positions, accurate)
        whitened = (positions - reference.centre) @ self._whitener.T
        values = gaps[:, 0] - np.sum(whitened * (self._slope + whitened @ self._bend / 2), 1)
        slope = (gaps[:, 1:] @ reference.root - whitened @ self._bend).mean(0) - self._slope
        moves = reference.root @ slope / np.linalg.norm(reference.root, axis=1)
        return Error(float(np.abs(moves).max()), float(values.std(ddof=1)))
