"""Covariances of the unconstrained estimates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, check_option
from choice_dists.core.protocol import Units
from choice_dists.estimators import linalg
from choice_dists.estimators.objective import Curvature
from choice_dists.estimators.small_sample import ClusterScores, CorrectedSandwich, correct_sandwich
from choice_dists.estimators.wald import compute_t_scales

KINDS = ("hessian", "opg", "robust", "cluster", "sandwich", "cr0")
#: The kinds that sum the scores within any clusters.
CLUSTERED_KINDS = ("cluster", "sandwich", "cr0")
#: A t's tails would overflow a log or a logit. This is a factor of 400 in an SD or in odds.
_MAX_BOUNDED_ERROR = 6.0


def check_kind(kind: str) -> None:
    """Refuse an unknown kind of covariance."""
    check_option("covariance", kind, ("auto", *KINDS))


def require_units(units: Units | None) -> Units:
    """Refuse what needs each unit's score when the likelihood has no units."""
    if units is None:
        raise ModelError(
            "This needs each unit's score, but the likelihood is a single sum, as it is with "
            "crossed random effects or a scalar factor. Use covariance='hessian' without cluster=."
        )
    return units


def is_pseudo(units: Units | None, composite: bool) -> bool:
    """Tell whether an objective is no true likelihood, so that its Hessian misstates the errors."""
    return composite or (units is not None and units.sampling_scale is not None)


def is_corrected(
    kind: str, units: Units | None, composite: bool, clusters: np.ndarray | None
) -> bool:
    """Tell whether a kind of covariance has a small-sample correction, and a t reference."""
    if kind not in ("cluster", "sandwich") or units is None:
        return False
    return clusters is not None or units.clusters is not None or is_pseudo(units, composite)


def resolve(kind: str, units: Units | None, composite: bool, clusters: np.ndarray | None) -> str:
    """Check that a kind of covariance applies, and choose one for "auto"."""
    check_kind(kind)
    if clusters is not None and kind not in ("auto", *CLUSTERED_KINDS):
        raise ModelError(f"cluster= does not go with covariance={kind!r}. Leave one out.")
    has_clusters = clusters is not None or (units is not None and units.clusters is not None)
    if kind == "auto":
        kind = "sandwich" if is_pseudo(units, composite) else "hessian"
        kind = "cluster" if has_clusters else kind
    if kind != "hessian":
        require_units(units)
    if kind == "cluster" and not has_clusters:
        raise ModelError("A clustered covariance needs cluster=, with each unit's group.")
    return kind


def cluster_codes(labels: Any, units: Units | None) -> np.ndarray:
    """Number the clusters, given one label for each unit."""
    if units is not None and np.shape(labels) != units.weights.shape:
        raise DataError(f"cluster= needs one label for each of the {len(units.index)} units.")
    codes, names = pd.factorize(pd.Series(labels))
    if (codes < 0).any() or len(names) < 2:
        raise DataError("cluster= needs two or more clusters, and no missing label.")
    return codes


def cluster_copies(units: Units, clusters: np.ndarray | None) -> np.ndarray:
    """Return how many independent copies each cluster, or else each unit, stands for."""
    copies = units.weights if units.sampling_scale is None else 1.0 * (units.weights > 0)
    if clusters is None:
        return copies
    means = np.bincount(clusters, copies) / np.bincount(clusters)
    # A frequency repeats a whole decider, but within any other cluster it repeats a row.
    own = units.clusters is not None and np.array_equal(
        pd.factorize(clusters)[0], pd.factorize(units.clusters)[0]
    )
    return means if own else 1.0 * (means > 0)


def score_variance(scores: np.ndarray, units: Units, clusters: np.ndarray | None) -> np.ndarray:
    """Return J, the variance of the total score, with units or ``clusters`` independent."""
    weighted, copies = scores * units.weights[:, None], cluster_copies(units, clusters)
    if clusters is not None:
        weighted = linalg.group_sums(weighted, clusters, len(copies))
    return (weighted.T / np.where(copies > 0, copies, 1)) @ weighted


def default_clusters(units: Units, clusters: np.ndarray | None) -> np.ndarray | None:
    """Return the user's clusters, or else the model's."""
    if clusters is not None or units.clusters is None:
        return clusters
    return pd.factorize(units.clusters)[0]


def _compute_uncorrected(
    kind: str, curvature: Curvature, units: Units | None, clusters: np.ndarray | None
) -> np.ndarray:
    """Return one kind of covariance (P, P), without a small-sample correction."""
    if kind == "hessian":
        return linalg.inverse(curvature.hessian)
    assert units is not None and curvature.scores is not None
    scores = curvature.scores
    if kind == "opg":
        return linalg.inverse(linalg.weighted_outer(scores, units.weights) + curvature.prior)
    clusters = None if kind == "robust" else default_clusters(units, clusters)
    bread = linalg.inverse(curvature.hessian)
    # With the prior in the middle too, a parameter that only it informs keeps its prior SD.
    return bread @ (score_variance(scores, units, clusters) + curvature.prior) @ bread


def covariance(
    kind: str, curvature: Curvature, units: Units | None, clusters: np.ndarray | None
) -> np.ndarray:
    """Return the covariance (P, P) in whose standard errors approximations are checked.

    It is uncorrected, and is the inverse Hessian where too few clusters make a sandwich singular.
    """
    if kind in CLUSTERED_KINDS and units is not None:
        groups = default_clusters(units, clusters)
        if groups is not None and groups.max() < len(curvature.hessian):
            kind = "hessian"
    return _compute_uncorrected(kind, curvature, units, clusters)


@dataclass(frozen=True)
class SamplingDistribution:
    """The distribution of the position's error: normal, or t with a small-sample ``correction``.

    Attributes
    ----------
    covariance : array of shape (P, P)
        It means nothing along flat directions.
    correction : CorrectedSandwich, optional
    bounded : boolean array of shape (P,), optional
        The coordinates that reach an edge of their support at infinity.
    """

    covariance: np.ndarray
    correction: CorrectedSandwich | None = None
    bounded: np.ndarray | None = None

    def compute_degrees_of_freedom(self, gradients: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom (m,) for ``gradients`` (m, P), infinite for a normal."""
        if self.correction is None:
            return np.full(len(gradients), np.inf)
        return self.correction.compute_degrees_of_freedom(gradients)

    def sample_errors(self, count: int, seed: int) -> np.ndarray:
        """Draw errors (count, P). A t has its own degrees of freedom on each principal axis."""
        generator = np.random.default_rng(seed)
        scale_tril = np.linalg.cholesky(linalg.positive(self.covariance))
        errors = generator.normal(size=(count, len(scale_tril))) @ scale_tril.T
        if self.correction is None:
            return errors
        axes = self.correction.influence @ self.correction.leverages.find_principal_axes()
        gradients = np.linalg.inv(axes)
        degrees = self.compute_degrees_of_freedom(gradients)
        scaled = errors @ gradients.T * compute_t_scales(generator.random(count), degrees) @ axes.T
        if self.bounded is None:
            return scaled
        limits = np.where(self.bounded, np.maximum(np.abs(errors), _MAX_BOUNDED_ERROR), np.inf)
        return np.clip(scaled, -limits, limits)


@dataclass(frozen=True)
class CovarianceEstimator:
    """A kind of covariance, with the structure of the data that it needs.

    Attributes
    ----------
    kind : str
    units : Units, optional
    clusters : integer array of shape (N,), optional
        The user's.
    composite : bool
    unit_sizes : array of shape (N,), optional
        Proportional to each unit's information. By default they are equal.
    information_factors : array of shape (N, P, P), optional
        Factors F, where F'F is a unit's information. They replace ``unit_sizes``.
    """

    kind: str
    units: Units | None
    clusters: np.ndarray | None
    composite: bool
    unit_sizes: np.ndarray | None = None
    information_factors: np.ndarray | None = None

    def estimate_distribution(
        self, curvature: Curvature, multipliers: np.ndarray | None = None
    ) -> SamplingDistribution:
        """Estimate the position's sampling distribution.

        A resample has ``multipliers`` (N,), the number of copies of each unit's cluster.
        """
        units = self.units
        if self.kind == "hessian" or units is None:
            return SamplingDistribution(linalg.inverse(curvature.hessian))
        scores = curvature.scores
        assert scores is not None
        groups = default_clusters(units, self.clusters)
        if not is_corrected(self.kind, units, self.composite, groups):
            if multipliers is not None:
                curvature = curvature._replace(scores=scores * np.sqrt(multipliers)[:, None])
            return SamplingDistribution(_compute_uncorrected(self.kind, curvature, units, groups))
        weights = units.weights
        copies = cluster_copies(units, groups)
        if multipliers is not None:
            weights = weights * multipliers
            if groups is not None:
                multipliers = np.bincount(groups, multipliers) / np.bincount(groups)
            copies = copies * multipliers
        sizes = np.ones(len(weights)) if self.unit_sizes is None else self.unit_sizes
        data = ClusterScores(scores, weights, sizes, groups, copies, self.information_factors)
        correction = correct_sandwich(data, curvature.hessian, curvature.prior)
        return SamplingDistribution(correction.matrix, correction)

    def replace_units(self, units: Units | None) -> CovarianceEstimator:
        """Return the estimator for a study whose data sets have these ``units``."""
        if units is None or self.units is None or len(units.index) == len(self.units.index):
            return replace(self, units=units)
        # Frequencies have become copies, which are simulated independently.
        kind = "sandwich" if self.kind == "cluster" else self.kind
        return CovarianceEstimator(kind, units, None, self.composite)
