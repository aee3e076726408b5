"""A step size and a preconditioner that all chains learn together.

Comparing the spread of the draws with that of their gradients gives a normal's covariance
exactly, even from a few unconverged draws. So warm-up can be far shorter than Stan's.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from choice_dists.estimators import linalg


class Metric(NamedTuple):
    """An affine map from the sampler's space: a root (k, k), and then scales (D - k,)."""

    centre: np.ndarray
    root: np.ndarray
    scales: np.ndarray

    def place(self, whitened: Any) -> Any:
        """Map points (..., D) to the target's coordinates."""
        xp = np if isinstance(whitened, np.ndarray) else jnp
        dense, rest = whitened[..., : len(self.root)], whitened[..., len(self.root) :]
        return self.centre + xp.concatenate([dense @ self.root.T, rest * self.scales], -1)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Undo `place` for points (n, D)."""
        dense, rest = np.hsplit(points - self.centre, [len(self.root)])
        return np.hstack([np.linalg.solve(self.root, dense.T).T, rest / self.scales])

    def refitted(self, draws: np.ndarray, gradients: np.ndarray) -> Metric:
        """Learn from draws (n, D) in the sampler's space and their gradients, both centred."""
        factors = ((draws.var(0) + 1e-30) / (gradients.var(0) + 1e-30)) ** 0.25
        factors, size = np.clip(factors, 1e-4, 1e4), len(self.root)
        ridge = (1e-4 + (size / len(draws)) ** 2) * np.eye(size)
        spread, pull = (
            x.T @ x / len(x) for x in ((draws / factors)[:, :size], (gradients * factors)[:, :size])
        )
        half = linalg.power(pull + ridge * pull.diagonal() + 1e-30 * ridge, 0.5)
        spread = spread + ridge * spread.diagonal() + 1e-30 * ridge
        turn = np.linalg.solve(half, linalg.power(half @ spread @ half, 0.25))
        return Metric(self.centre, self.root * factors[:size] @ turn, self.scales * factors[size:])


@dataclass
class StepSize:
    """Homes in on an acceptance rate, by moves that shrink each time they change direction."""

    value: float
    accept: float
    turns: int = 0
    _last: float = 0.0

    def update(self, accepted: float) -> None:
        """Learn from a mean acceptance rate. Rejections grow as the square of the step."""
        excess = min((1 - accepted) / (1 - self.accept) - 1, 2)
        self.turns += excess * self._last < 0
        self.value *= math.exp(-excess / (3 + 2 * self.turns))
        self._last = excess
