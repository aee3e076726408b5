"""The small-sample correction of a sandwich covariance, and its degrees of freedom.

At the estimates, a cluster's score has lost the part that its own data determined. With A the
cluster's leverage, which is its share of the information, CR2 multiplies the score by (I - A)^-½.
The degrees of freedom are Satterthwaite's, for scores whose variances are their leverages.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from choice_dists.estimators import linalg

#: A leverage with a smaller trace counts as a multiple of the identity. That changes a variance by
#: at most this fraction, and limits the decompositions to 50 for each parameter.
_MIN_MATRIX_LEVERAGE = 0.02
#: Limits the leverage matrices to 80 MB. The clusters with the largest traces come first.
_MAX_MATRIX_ELEMENTS = 10_000_000
#: The outer products of fewer scores for each parameter are too noisy to give leverage matrices.
_MIN_UNITS_PER_PARAMETER = 3
#: Within this distance of a leverage of 1, a score is zero up to the optimizer's tolerance.
_LEVERAGE_TOLERANCE = 1e-6


class ClusterScores(NamedTuple):
    """The scores of N units in G clusters.

    Attributes
    ----------
    scores : array of shape (N, P)
        Unweighted.
    weights : array of shape (N,)
    sizes : array of shape (N,)
        Proportional to each unit's unweighted information.
    clusters : integer array of shape (N,), optional
        By default each unit is a cluster.
    copies : array of shape (G,)
        The number of independent copies that each cluster stands for.
    information_factors : array of shape (N, P, P), optional
        Factors F, where F'F is a unit's unweighted information.
    """

    scores: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray
    clusters: np.ndarray | None
    copies: np.ndarray
    information_factors: np.ndarray | None = None

    def get_information_rows(self) -> ClusterScores | None:
        """Return rows whose outer products are the clusters' information, if there are any."""
        unit_count, size = self.scores.shape
        if self.information_factors is not None:
            units = np.repeat(np.arange(unit_count), size)
            clusters = units if self.clusters is None else self.clusters[units]
            rows = self.information_factors.reshape(-1, size)
            return ClusterScores(
                rows, self.weights[units], self.sizes[units], clusters, self.copies
            )
        min_count = max(_MIN_UNITS_PER_PARAMETER * size, np.count_nonzero(self.copies))
        return self if np.count_nonzero(self.weights) > min_count else None

    def sum_by_cluster(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted sums (G, m) of ``values`` (N, m) over one copy of each cluster."""
        sums = values * self.weights[:, None]
        if self.clusters is not None:
            sums = linalg.group_sums(sums, self.clusters, len(self.copies))
        return sums / np.where(self.copies > 0, self.copies, 1)[:, None]


def _compute_inflation(leverages: np.ndarray) -> np.ndarray:
    """Return (1 - leverage)^-½, or 0 for a leverage of 1."""
    is_estimable = leverages < 1 - _LEVERAGE_TOLERANCE
    return is_estimable / np.sqrt(np.where(is_estimable, 1 - leverages, 1))


@dataclass(frozen=True)
class Leverages:
    """The leverage of one copy of each cluster, in coordinates where all sum to the identity.

    Attributes
    ----------
    copies, scalars : arrays of shape (G,)
        Each cluster's number of copies, and its leverage as a multiple of the identity.
    matrix_clusters : integer array of shape (K,)
        The clusters whose leverage is a matrix. Their scalar is 0.
    eigenvalues, eigenvectors : arrays of shapes (K, P) and (K, P, P)
        Of those matrices.
    """

    copies: np.ndarray
    scalars: np.ndarray
    matrix_clusters: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    @classmethod
    def from_outer_products(cls, data: ClusterScores, whitening: np.ndarray) -> Leverages:
        """Take each cluster's share of the outer product of the scores times ``whitening``."""
        size = len(whitening)
        whitened = data.scores @ whitening
        traces = data.sum_by_cluster(np.vecdot(whitened, whitened)[:, None])[:, 0]
        large = np.flatnonzero(traces > _MIN_MATRIX_LEVERAGE)
        large = np.sort(large[np.argsort(-traces[large])[: _MAX_MATRIX_ELEMENTS // size**2]])
        assert data.clusters is not None
        rows = np.flatnonzero(np.isin(data.clusters, large))
        rows = rows[np.argsort(data.clusters[rows], kind="stable")]
        clusters = data.clusters[rows]
        factors = whitened[rows] * np.sqrt(data.weights[rows] / data.copies[clusters])[:, None]
        matrices = [x.T @ x for x in np.split(factors, np.searchsorted(clusters, large))[1:]]
        traces[large] = 0
        decomposition = np.linalg.eigh(np.reshape(matrices, (len(large), size, size)))
        return cls(data.copies, traces / size, large, *decomposition)

    @classmethod
    def from_sizes(cls, data: ClusterScores) -> Leverages:
        """Take each cluster's share of the units' sizes."""
        sizes = data.sum_by_cluster(data.sizes[:, None])[:, 0]
        size = data.scores.shape[1]
        no_matrices = np.zeros(0, int), np.zeros((0, size)), np.zeros((0, size, size))
        return cls(data.copies, sizes / (data.copies @ sizes), *no_matrices)

    def inflate_scores(self, scores: np.ndarray) -> np.ndarray:
        """Multiply each cluster's ``scores`` (G, P) by (I - A)^-½."""
        inflated = scores * _compute_inflation(self.scalars)[:, None]
        components = np.vecmat(scores[self.matrix_clusters], self.eigenvectors)
        components *= _compute_inflation(self.eigenvalues)
        inflated[self.matrix_clusters] = np.matvec(self.eigenvectors, components)
        return inflated

    def find_unestimable_directions(self) -> np.ndarray:
        """Return the orthonormal directions (r, P) in which one cluster has a leverage of 1."""
        return self.eigenvectors.mT[_compute_inflation(self.eigenvalues) == 0]

    def find_principal_axes(self) -> np.ndarray:
        """Return axes (P, P), as columns, ordered by how much few clusters dominate them."""
        factors = self.eigenvectors * self.eigenvalues[:, None]
        concentration = np.tensordot(self.copies[self.matrix_clusters], factors @ factors.mT, 1)
        return np.linalg.eigh(concentration)[1]

    def compute_variance_moments(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean (m,) and half the variance (m,) of the CR2 variances of ``contrasts``.

        With c a row of ``contrasts`` (m, P), q = (I - A)^-½ c and b = A q, the clusters' terms
        have the covariance C = diag(q'b) - B B'. The results are tr(C) and tr(C²).
        """
        scalar_qb = self.scalars * _compute_inflation(self.scalars) ** 2
        scalar_bb = self.scalars * scalar_qb
        norms = np.vecdot(contrasts, contrasts)
        means = self.copies @ (scalar_qb - scalar_bb) * norms
        half_variances = self.copies @ (scalar_qb * (scalar_qb - 2 * scalar_bb)) * norms**2
        scalar_total = self.copies @ scalar_bb
        copies = self.copies[self.matrix_clusters]
        inflation = _compute_inflation(self.eigenvalues)
        for index, contrast in enumerate(contrasts):
            q = contrast @ self.eigenvectors * inflation
            b = q * self.eigenvalues
            qb = np.vecdot(q, b)
            bb = np.vecdot(b, b)
            b_gram = linalg.weighted_outer(np.matvec(self.eigenvectors, b), copies)
            b_gram += scalar_total * np.outer(contrast, contrast)
            means[index] += copies @ (qb - bb)
            half_variances[index] += copies @ (qb * (qb - 2 * bb)) + np.sum(b_gram**2)
        return means, half_variances


@dataclass(frozen=True)
class CorrectedSandwich:
    """A CR2 covariance of the position, with what its degrees of freedom need.

    Attributes
    ----------
    matrix : array of shape (P, P)
    leverages : Leverages
    influence : array of shape (P, P)
        Maps a score in the leverages' coordinates to its change in the position.
    model_based : array of shape (P, P)
        The part of ``matrix`` that is not estimated from the clusters' scores.
    model_based_rank : int
        The number of directions that at most one cluster informs.
    """

    matrix: np.ndarray
    leverages: Leverages
    influence: np.ndarray
    model_based: np.ndarray
    model_based_rank: int

    def compute_degrees_of_freedom(self, gradients: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom (m,) of functions with these ``gradients`` (m, P)."""
        means, half_variances = self.leverages.compute_variance_moments(gradients @ self.influence)
        means += np.maximum(np.vecdot(gradients @ self.model_based, gradients), 0)
        degrees = np.full(len(means), np.inf)
        np.divide(means**2, half_variances, degrees, where=half_variances > 0)
        return np.maximum(degrees, 1)


def correct_sandwich(
    data: ClusterScores, hessian: np.ndarray, prior: np.ndarray
) -> CorrectedSandwich:
    """Return the CR2 covariance, given the negative ``hessian`` (P, P) and its ``prior`` part.

    Unless it is given, a cluster's information is the outer product of its units' scores, or,
    where it is one unit or the units are few, its share of the ``hessian`` by size. The scores
    cannot estimate the variance along a direction that only one cluster informs, so that variance
    is the model's.
    """
    totals = data.sum_by_cluster(data.scores)
    if (rows := data.get_information_rows()) is not None:
        whitening = linalg.inverse_root(linalg.weighted_outer(rows.scores, rows.weights))
        unwhitening = np.linalg.inv(whitening)
        leverages = Leverages.from_outer_products(rows, whitening)
        directions = leverages.find_unestimable_directions()
    else:
        whitening = linalg.inverse_root(hessian)
        unwhitening = np.linalg.inv(whitening)
        leverages = Leverages.from_sizes(data)
        has_zero_scores = data.copies @ totals**2 < _LEVERAGE_TOLERANCE * np.diag(hessian - prior)
        directions = np.linalg.qr(unwhitening[:, has_zero_scores])[0].T
    bread = linalg.inverse(hessian)
    influence = bread @ unwhitening.T
    changes = leverages.inflate_scores(totals @ whitening) @ influence.T
    model_based = bread @ prior @ bread + influence @ directions.T @ directions @ influence.T
    matrix = linalg.weighted_outer(changes, data.copies) + model_based
    return CorrectedSandwich(matrix, leverages, influence, model_based, len(directions))
