"""Each unit's own information, for leverages that the outer products of scores would misstate.

Under a composite likelihood a decider has one score, whose outer product cannot show which
parameters the decider informs. And an outlier's score is far larger than its information.
"""

import numpy as np

from choice_dists.core.protocol import Units
from choice_dists.estimators import linalg
from choice_dists.estimators.covariance import cluster_copies
from choice_dists.estimators.objective import Objective

#: With more units, shares of the Hessian are accurate enough, and cost no evaluations.
MAX_UNIT_COUNT = 50
#: Of a central difference of the scores, in standard errors.
_STEP = 1e-2
#: Among many clusters, one whose scores' leverage (its trace) is this far above three times
#: the mean may hold an outlier.
_DOMINANT_LEVERAGE = 0.25
#: Limits the units' matrices to 160 MB.
_MAX_ELEMENTS = 20_000_000


def has_dominant_cluster(scores: np.ndarray, units: Units, clusters: np.ndarray | None) -> bool:
    """Return whether one of many ``clusters`` (N,) dominates the ``scores`` (N, P).

    A cluster with a frequency counts as that many separate copies.
    """
    if clusters is None or scores.size * scores.shape[1] > _MAX_ELEMENTS:
        return False
    copies = cluster_copies(units, clusters)
    if copies.sum() <= MAX_UNIT_COUNT:
        return False
    whitened = scores @ linalg.inverse_root(linalg.weighted_outer(scores, units.weights))
    totals = np.bincount(clusters, units.weights * np.vecdot(whitened, whitened))
    largest = np.max(totals[copies > 0] / copies[copies > 0])
    return bool(largest > _DOMINANT_LEVERAGE + 3 * totals.sum() / copies.sum())


def factor_unit_information(
    objective: Objective, position: np.ndarray, hessian: np.ndarray, bounded: np.ndarray
) -> np.ndarray:
    """Return factors F (N, P, P), where F'F is a unit's negative Hessian made semi-definite.

    ``hessian`` (P, P) is that of the whole objective, and sets the steps.
    """
    # A coordinate on its bound has almost no curvature, but must not move far.
    axes = linalg.inverse_root(hessian + np.diag(1.0 * bounded))
    differences = [
        objective.scores(position - step) - objective.scores(position + step)
        for step in _STEP * axes.T
    ]
    whitened = np.stack(differences, 1) @ axes / (2 * _STEP)
    eigenvalues, eigenvectors = np.linalg.eigh((whitened + whitened.mT) / 2)
    return np.sqrt(np.abs(eigenvalues))[..., None] * eigenvectors.mT @ np.linalg.inv(axes)
