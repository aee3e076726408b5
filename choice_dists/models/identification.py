"""Find the columns of a design that cannot be told apart."""

import numpy as np

from choice_dists.core.errors import listing
from choice_dists.models.restrictions import Restriction


def _involved(restriction: Restriction, free: np.ndarray) -> str:
    return listing(np.array(restriction.labels)[(restriction.matrix[:, free] != 0).any(1)])


def constant_and_collinear(
    root: np.ndarray, restriction: Restriction, tolerance: float
) -> tuple[str, str]:
    """Name the coefficients whose columns vanish, and else those that are collinear.

    ``root`` (P, P) has the design's second moments, and is accurate to ``tolerance``.
    """
    root = root @ restriction.matrix
    norms = np.linalg.norm(root, axis=0)
    if not restriction.free or (norms == 0).any():
        return _involved(restriction, norms == 0), ""
    _, values, vectors = np.linalg.svd(root / norms)
    null = vectors[np.sum(values > tolerance) :]
    return "", _involved(restriction, np.abs(null).max(0, initial=0) > 1e-4)
