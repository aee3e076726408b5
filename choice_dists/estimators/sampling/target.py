"""The one form in which the chains see any posterior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array


class Retuned(NamedTuple):
    """New tuning, the chains' points (C, D) under it, and which coordinates (D,) are new."""

    tuning: Any
    points: np.ndarray
    renewed: np.ndarray


@dataclass(frozen=True)
class Target:
    """A log density over D coordinates, which are chosen to make it nearly normal.

    Attributes
    ----------
    log_density : callable
        Maps a point (D,) and the tuning to a scalar.
    locate : callable
        Maps points (S, D) and the tuning to the model's positions (S, P), and to any sampled
        standard normal effects (S, N, d) that are not among those.
    centre : array of shape (D,)
    root : array of shape (k, k)
        Of the rough covariance of the first k coordinates. The others have SDs near one.
    warmup : int
        How much it needs.
    accept : float
        The acceptance rate that suits it.
    approximation : str
    watched : int
        How many leading coordinates must have mixed, if that is more than k.
    tuning : pytree of arrays
    retune : callable, optional
        Maps the chains' latest points (C, n, D) and the tuning to `Retuned`.
    """

    log_density: Callable[[Array, Any], Array]
    locate: Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray | None]]
    centre: np.ndarray
    root: np.ndarray
    warmup: int
    accept: float
    approximation: str
    watched: int = 0
    tuning: Any = None
    retune: Callable[[np.ndarray, Any], Retuned] | None = None
