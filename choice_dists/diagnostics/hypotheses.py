"""The Wald test, and the reference distribution of any test."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from choice_dists.core.errors import ModelError
from choice_dists.diagnostics.functions import linearised
from choice_dists.diagnostics.inputs import chosen, require_fit
from choice_dists.estimators import linalg
from choice_dists.estimators.fit import Fit

#: A statistic below this is the optimiser's rounding.
_NOTHING = 1e-6
#: With fewer degrees of freedom, the restrictions' covariance is singular or nearly so.
_MIN_DENOMINATOR_DF = 0.5


def _compute_tail(statistic: float, df: float, denominator_df: float) -> float:
    """Return the probability above ``statistic`` of df × F, which is χ² in the limit."""
    if np.isinf(denominator_df):
        return chdtrc(df, statistic)
    return fdtrc(df, denominator_df, statistic / df)


def chi_square(
    statistic: float, df: float, count: int, boundary: bool, denominator_df: float = np.inf
) -> dict[str, float]:
    """Refer a statistic to χ², or on a boundary to an even mixture with one restriction fewer.

    With a finite ``denominator_df``, the statistic over ``df`` is referred to F instead.
    """
    p = _compute_tail(statistic, df, denominator_df)
    if boundary:
        fewer = df * (count - 1) / count
        p = (p + (_compute_tail(statistic, fewer, denominator_df) if count > 1 else 0)) / 2
    denominator = {"denominator_df": denominator_df} if np.isfinite(denominator_df) else {}
    return {
        "statistic": statistic,
        "df": df,
        **denominator,
        "p": p if statistic > _NOTHING else 1.0,
    }


def pool_degrees_of_freedom(fit: Fit, gradients: np.ndarray) -> float:
    """Return the degrees of freedom of the covariance of q restrictions' ``gradients`` (q, P).

    It is the harmonic mean over an orthonormal basis of the restrictions, in the Hessian's metric.
    """
    variance = gradients @ linalg.inverse(fit.curvature.hessian) @ gradients.T
    basis = linalg.inverse_root(variance).T @ gradients
    reciprocal = np.mean(1 / fit.sampling_distribution.compute_degrees_of_freedom(basis))
    return float(1 / reciprocal) if reciprocal > 0 else np.inf


def _compute_denominator_df(fit: Fit, gradients: np.ndarray) -> float:
    """Return the denominator's degrees of freedom in Hotelling's T², for ``gradients`` (m, k)."""
    if not fit.is_corrected:
        return np.inf
    regular = ~fit.irregular
    restrictions = gradients[:, regular] @ fit.jacobian[regular]
    whitened = restrictions @ linalg.inverse_root(fit.curvature.hessian)
    restrictions = restrictions[linalg.independent_rows(whitened, 1e-6)]
    if not len(restrictions):
        return np.inf
    degrees = pool_degrees_of_freedom(fit, restrictions)
    if (denominator_df := degrees - len(restrictions) + 1) < _MIN_DENOMINATOR_DF:
        raise ModelError(
            f"The clusters give {degrees:.1f} degrees of freedom, too few for a Wald test of "
            f"{len(restrictions)} restrictions. Test fewer at once."
        )
    return denominator_df


def _validate_values(fit: Fit, values: pd.Series) -> None:
    """Refuse hypothesised ``values``, by label, that lie outside their parameters' ranges."""
    bounds = fit.bounds.loc[values.index]
    if len(outside := values.index[(values < bounds["lower"]) | (values > bounds["upper"])]):
        lower, upper = bounds.loc[outside[0]]
        raise ModelError(
            f"The hypothesis sets {outside[0]!r} to {values[outside[0]]:g}, outside its range "
            f"[{lower:g}, {upper:g}]. Give a value in that range, as in {{label: value}}."
        )


def _spelled_out(names: Any, fit: Fit) -> list[str]:
    """Replace a term such as ``area`` by its labels, ``area[T.town][B]`` and the rest."""
    labels, found = fit.params.index, []
    for name in [names] if isinstance(names, str) else names:
        members = [x for x in labels if name not in labels and re.sub(r"\[.*?\]", "", x) == name]
        found += members or [name]
    return found


def wald_test(fit: Fit, hypothesis: Any) -> pd.Series:
    """Test restrictions with the fit's own covariance, which may be a sandwich.

    An SD that is named at zero is tested as a variance, one-sided.

    Parameters
    ----------
    fit : Fit
    hypothesis : str, sequence of str, mapping or callable
        Labels or whole terms that are zero, values by label, or a function as in `derived`
        that is zero.

    Returns
    -------
    Series
        The ``statistic``, its ``df``, and ``p``. With a small-sample correction the statistic
        has Hotelling's scaling, and ``statistic / df`` is F on ``df`` and ``denominator_df``.
    """
    require_fit(fit, "wald_test")
    function, scales, idle = hypothesis, [], 0
    if not callable(hypothesis):
        labelled = isinstance(hypothesis, Mapping | pd.Series)
        labels = chosen(
            dict(hypothesis) if labelled else _spelled_out(hypothesis, fit),
            fit.params.index,
            "hypothesis",
        )
        values = pd.Series(dict(hypothesis) if labelled else 0.0, labels, float)
        _validate_values(fit, values)
        scales = [x for x in labels if values[x] == 0 == fit.bounds.loc[x, "lower"]]
        # An SD that is estimated at zero adds nothing to the statistic.
        idle = int(fit.se[scales].isna().sum())
        if not scales and fit.se[labels].hasnans:
            remedy = "lr_test" if fit.calibrated else "lr_test or profile"
            remedy = remedy if fit.method == "MLE" else "fit_nuts"
            raise ModelError(f"A parameter on a boundary has no Wald test. Use {remedy}.")
        idle += int(fit.se[labels].drop(scales).isna().sum())
        is_positive = np.isinf(fit.bounds.loc[labels, "upper"])
        powers = 1 + (values.index.isin(scales) & is_positive)

        def function(params: pd.Series) -> pd.Series:
            return (params[labels] ** powers - values)[
                fit.se[labels].notna() | (idle == len(labels))
            ]

    gaps, gradients, root = linearised(fit, function, central=True)
    free = linalg.independent_rows(root, 1e-6)
    if not np.isfinite(root).all() or not (free.any() or idle):
        raise ModelError("The hypothesis must be finite, and depend on an estimated parameter.")
    denominator_df = _compute_denominator_df(fit, gradients.to_numpy())
    whitened = linalg.pseudo_inverse(root[free]) @ gaps.to_numpy()[free]
    if not idle and not np.allclose(
        root @ whitened, gaps, 1e-3, 1e-3 * np.linalg.norm(root, axis=1)
    ):
        raise ModelError("Some restrictions contradict or repeat others, or the model's own.")
    count = int(free.sum()) + idle
    statistic = float(whitened @ whitened) / (1 + (free.sum() - 1) / denominator_df)
    return pd.Series(
        chi_square(statistic, count, count, bool(scales), denominator_df), name="Wald test"
    )
