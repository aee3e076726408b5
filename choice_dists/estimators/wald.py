"""Wald intervals and p-values, on a t reference and within each quantity's range.

Infinite degrees of freedom give the normal reference.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtri, stdtr, stdtrit

from choice_dists.core.errors import check_level

#: Above this, a t's scale differs from 1 by under 0.1%, and its χ² quantile is slow to invert.
_MAX_SAMPLED_DEGREES = 1e6


def compute_critical_values(level: float, degrees_of_freedom: ArrayLike) -> np.ndarray:
    """Return the t quantiles that give two-sided intervals the coverage ``level``."""
    check_level(level)
    return stdtrit(degrees_of_freedom, (1 + level) / 2)


def compute_p_values(ratios: ArrayLike, degrees_of_freedom: ArrayLike) -> np.ndarray:
    """Return the two-sided p-values of estimates over their standard errors."""
    return 2 * stdtr(degrees_of_freedom, -np.abs(np.asarray(ratios, float)))


def compute_t_scales(uniforms: np.ndarray, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Return factors (n, m) that turn normal draws into t draws, at the quantiles ``uniforms``."""
    degrees = np.minimum(degrees_of_freedom, _MAX_SAMPLED_DEGREES)
    return np.sqrt(degrees / chdtri(degrees, uniforms[:, None]))


def compute_limits(
    estimates: ArrayLike, half_widths: ArrayLike, lower: ArrayLike, upper: ArrayLike
) -> dict[str, np.ndarray]:
    """Return the ``lower`` and ``upper`` limits of Wald intervals inside the range (lower, upper).

    The limits are symmetric in the log distance from one finite bound, or in the logit between
    two. ``half_widths`` are on the scale of the ``estimates``. All arguments broadcast.
    """
    estimates, half_widths, lower, upper = np.broadcast_arrays(estimates, half_widths, lower, upper)
    below = estimates - lower
    above = upper - estimates
    is_transformed = (below > 0) & (above > 0) & (np.isfinite(lower) | np.isfinite(upper))
    limits = {}
    with np.errstate(all="ignore"):
        # The derivative of log(below) - log(above), of which an infinite bound adds no term.
        derivative = 1 / below + 1 / above
        for name, sign, behind, ahead in (("lower", -1, above, below), ("upper", 1, below, above)):
            growth = np.exp(-half_widths * derivative)
            distance = (1 - growth) / (1 / ahead + growth / behind)
            limit = estimates + sign * np.where(is_transformed, distance, half_widths)
            limits[name] = np.clip(limit, lower, upper)
    return limits
