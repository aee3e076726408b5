"""Identification of an ordered model's coefficients, and starting values by least squares."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.models.identification import constant_and_collinear
from choice_dists.models.restrictions import Restriction

ERRORS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


@dataclass(frozen=True)
class Moments:
    """Some columns' means (P,) and covariance (P, P), and their covariance with a score."""

    mean: np.ndarray
    covariance: np.ndarray
    with_score: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray, weights: np.ndarray, score: np.ndarray) -> Moments:
        """Take weighted moments, a slice of rows at a time so that they stay in cache."""
        shares, size = weights / weights.sum(), columns.shape[1]
        # Measuring from a real row keeps a constant column exactly zero.
        origin = columns[np.argmax(weights > 0)]
        sums = np.zeros((size + 2, size + 2))
        for first in range(0, len(columns), 4096):
            rows = slice(first, first + 4096)
            block = np.column_stack(
                [columns[rows] - origin, score[rows], np.ones(len(score[rows]))]
            )
            sums += (block.T * shares[rows]) @ block
        centred = sums[:-1, :-1] - np.outer(sums[-1, :-1], sums[-1, :-1])
        return cls(origin + sums[-1, :size], centred[:size, :size], centred[-1, :size])

    def refuse_dependent(self, restriction: Restriction) -> None:
        """Name the columns that are constant or collinear."""
        sds = np.sqrt(np.diag(self.covariance))
        safe = np.where(sds > 0, sds, 1)
        values, vectors = np.linalg.eigh(self.covariance / safe / safe[:, None])
        root = (vectors * np.sqrt(np.abs(values))).T * sds
        constant, collinear = constant_and_collinear(root, restriction, 3e-7)
        if constant:
            raise ModelError(
                f"{constant} is constant, which the thresholds already cover. Drop it."
            )
        if collinear:
            raise ModelError(
                f"{collinear} are collinear, given the thresholds. Drop or fix one. A term belongs "
                "in the formula or in nominal=, not in both."
            )

    def scales(self, free: np.ndarray) -> np.ndarray:
        """Return one over the SD of each ``free`` column, given the others."""
        return np.sqrt(np.diag(np.linalg.inv(self.covariance[np.ix_(free, free)])))


def marginal_thresholds(
    link: str, codes: np.ndarray, weights: np.ndarray, names: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thresholds (K - 1,) without covariates, and each category's typical error."""
    counts = np.bincount(codes, weights, len(names))
    if not counts.all():
        raise DataError(
            f"Nobody chose {listing(np.array(names)[counts == 0])}, so its thresholds cannot be "
            "estimated. Remove that category or merge it with a neighbour."
        )
    below = np.cumsum(counts) / counts.sum()
    return ERRORS[link].ppf(below[:-1]), ERRORS[link].ppf(below - counts / counts.sum() / 2)


def least_squares(
    moments: Moments, restriction: Restriction, error_sd: float, score_sd: float
) -> tuple[np.ndarray, float]:
    """Return rough coefficients (P,), and how much they spread the thresholds."""
    free, coefficients = restriction.varies, restriction.offset.copy()
    target = moments.with_score - moments.covariance @ coefficients
    slopes = np.linalg.solve(moments.covariance[np.ix_(free, free)], target[free])
    # Grouping the latent variable into scores shrinks the slopes by the scores' share of variance.
    slopes *= (error_sd / score_sd) ** 1.5
    explained = slopes @ moments.covariance[np.ix_(free, free)] @ slopes / error_sd**2
    spread = float(1 / np.sqrt(1 - min(explained, 0.8)))
    coefficients[free] = slopes * spread
    return coefficients, spread
