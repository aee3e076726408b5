"""Identification of the coefficients, and their starting values from a multinomial logit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.models.identification import constant_and_collinear
from choice_dists.models.restrictions import Restriction

#: The normal SD that best matches a standard logistic.
_LOGISTIC_SD = 1.7


@dataclass(frozen=True)
class Guess:
    """Rough estimates, and the scales that the data give to the priors.

    Attributes
    ----------
    coefficients : array of shape (P,)
    error_sd : float
        Of the difference between two alternatives' errors.
    column_scales : array of shape (P,)
        The coefficient that gives each column the same spread as the errors.
    free_scales : array of shape (n,)
        The same for each free coefficient, given the others.
    """

    coefficients: np.ndarray
    error_sd: float
    column_scales: np.ndarray
    free_scales: np.ndarray


def _refuse_dependent(
    moments: np.ndarray, restriction: Restriction, explain_placement: Callable[[], str]
) -> None:
    constant, collinear = constant_and_collinear(moments, restriction, 1e-9)
    if constant:
        remedy = explain_placement() or (
            "This happens where an alternative is never available with a level of a variable. "
            "Fix each such coefficient with fixed={label: 0}, merge levels, or drop the term."
        )
        raise ModelError(
            f"{constant} never differs between the available alternatives, so it cannot "
            f"affect a choice. {remedy}"
        )
    if collinear:
        raise ModelError(
            f"{collinear} are collinear once differenced between alternatives. "
            f"{explain_placement() or 'Drop one, or fix it with fixed={label: 0}.'}"
        )


def _logit(
    gaps: np.ndarray, offset: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a logit to standardised columns (J, N, p) that are zero for the chosen alternative.

    Returns the estimates and their errors. A slight ridge keeps separated data finite.
    """
    ridge, estimates = 1e-2 * np.eye(gaps.shape[-1]), np.zeros(gaps.shape[-1])
    flat = gaps.reshape(-1, len(estimates))
    for _ in range(25):
        utility = offset + (flat @ estimates).reshape(offset.shape)
        shares = np.exp(utility - utility.max(0))
        shares /= shares.sum(0)
        means = np.einsum("jn,jnp->np", shares, gaps)
        second = (flat.T * (shares * weights).ravel()) @ flat
        information = second - (means.T * weights) @ means + ridge
        step = np.linalg.solve(information, -weights @ means - ridge @ estimates)
        estimates = estimates + step / max(1, np.abs(step).max() / 2)
        if np.abs(step).max() < 0.02:
            break
    return estimates, np.sqrt(np.diag(np.linalg.inv(information)))


def guess(
    design: np.ndarray,
    available: np.ndarray,
    chosen: np.ndarray,
    weights: np.ndarray,
    restriction: Restriction,
    error_sd: float | None,
    explain_placement: Callable[[], str],
) -> Guess:
    """Check the design (N, J, P) and fit a logit. With no ``error_sd``, f sets the scale.

    ``explain_placement`` returns the remedy for terms in the wrong part of the formula, if any.
    """
    gaps = np.ascontiguousarray(design.swapaxes(0, 1)) - design[np.arange(len(design)), chosen]
    gaps *= available.T[..., None]
    if not (rivals := weights @ (available.sum(1) - 1)):
        raise DataError("No occasion offers more than one alternative.")
    # An R factor has the same second moments as the design, without squaring its condition.
    weighted = (gaps * np.sqrt(weights / rivals)[:, None]).reshape(-1, gaps.shape[-1])
    moments = np.zeros((gaps.shape[-1],) * 2)
    moments[: len(weighted)] = np.linalg.qr(weighted, "r")
    _refuse_dependent(moments, restriction, explain_placement)

    whitening = np.linalg.inv(np.linalg.qr(moments @ restriction.matrix, "r"))
    basis, offset = restriction.matrix @ whitening, np.where(available.T, 0.0, -np.inf)
    # The free coefficients take over whatever part of the fixed ones they can.
    anchor = restriction.offset - basis @ ((moments @ basis).T @ moments @ restriction.offset)
    fixed = listing(np.array(restriction.labels)[restriction.offset != 0])
    if error_sd is None:
        spread = np.linalg.norm(moments @ anchor)
        if spread <= 1e-9 * np.linalg.norm(moments @ restriction.offset):
            raise ModelError(
                f"Fixing {fixed} cannot set the scale: it is constant or collinear with other "
                "terms."
            )
        estimates, errors = _logit(gaps @ np.c_[basis, anchor / spread], offset, weights)
        if estimates[-1] < -2 * errors[-1]:
            raise ModelError(f"The data contradict the sign at which {fixed} is fixed. Reverse it.")
        error_sd = float(_LOGISTIC_SD * spread / max(estimates[-1], errors[-1]))
        estimates = estimates[:-1]
    elif restriction.free:
        estimates, _ = _logit(
            gaps @ basis, offset + gaps @ anchor * _LOGISTIC_SD / error_sd, weights
        )
    else:
        estimates = np.zeros(0)
    with np.errstate(divide="ignore"):
        column_scales = error_sd / np.linalg.norm(moments, axis=0)
    coefficients = anchor + basis @ estimates * error_sd / _LOGISTIC_SD
    return Guess(
        coefficients, error_sd, column_scales, error_sd * np.linalg.norm(whitening, axis=1)
    )
