"""Nodes and weights for integrals over R^d of something near a standard normal density."""

import itertools
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import roots_hermitenorm

#: Logistic draws on this scale are nearly standard normal, but their tails bound the weights.
LOGISTIC_SCALE = 0.6


def _product(
    nodes: np.ndarray, log_weights: np.ndarray, dimension: int
) -> tuple[np.ndarray, np.ndarray]:
    index = np.array(list(itertools.product(range(len(nodes)), repeat=dimension)))
    return nodes[index], log_weights[index].sum(1)


@lru_cache(maxsize=16)
def gauss_hermite(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a product rule's nodes (R, d) and log weights (R,), for ∫ f(z) dz."""
    nodes, weights = roots_hermitenorm(count)
    return _product(nodes, np.log(weights) + nodes**2 / 2, dimension)


@lru_cache(maxsize=16)
def stretched_grid(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for a grid in asinh z, which reaches hundreds of SDs from the mode."""
    grid, spacing = np.linspace(-7, 7, count, retstep=True)
    return _product(np.sinh(grid), np.log(spacing * np.cosh(grid)), dimension)


def logistic_nodes(uniforms: Any) -> tuple[Any, Any]:
    """Turn points (d, ...) of the unit cube into nodes (d, ...) and their log weights (...)."""
    log = uniforms.__array_namespace__().log
    nodes = LOGISTIC_SCALE * log(uniforms / (1 - uniforms))
    return nodes, log(LOGISTIC_SCALE / (uniforms * (1 - uniforms))).sum(0)
