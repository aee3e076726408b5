"""The likelihood-ratio test, and whether one model is nested in another."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError, listing
from choice_dists.diagnostics.comparable import require_comparable
from choice_dists.diagnostics.hypotheses import chi_square, pool_degrees_of_freedom
from choice_dists.diagnostics.inputs import require_fit
from choice_dists.estimators import linalg
from choice_dists.estimators.fit import Fit


def _family(fit: Fit) -> Any:
    """Return the link, or the rule without the options that only add a parameter."""
    rule = getattr(fit.model, "rule", None)
    return replace(rule, lapse=False, perseveration=False) if rule else fit.facts.get("Link")


def _embedding(small: pd.Index, large: pd.Index) -> np.ndarray:
    """Match labels (large, small), where ``x`` stands for all of ``x[A]``, ``x[B]``, ..."""
    split = [x for x in small if x not in large]
    return np.array(
        [
            [y == x or (x in split and y not in small and y.startswith(f"{x}[")) for x in small]
            for y in large
        ]
    )


def _obeys_ties(null: Fit, full: Fit) -> bool:
    """Tell whether the null's coefficients always meet the full model's affine restrictions."""
    ours, theirs = (pd.concat([x.params, x.fixed]) for x in (null, full))
    rows = theirs.index.isin(getattr(full.model, "coefficients", ()))
    slopes, own = (np.pad(x.jacobian, [(0, len(x.fixed)), (0, 0)]) for x in (null, full))
    embedding = _embedding(ours.index, theirs.index)
    moves = np.c_[embedding @ slopes, embedding @ ours.to_numpy() - theirs.to_numpy()][rows]
    reached = own[rows] @ linalg.pseudo_inverse(own[rows]) @ moves if rows.any() else moves
    size = np.abs(moves).max(1, keepdims=True, initial=0)
    return bool((np.abs(reached - moves) <= 1e-6 * size).all())


def _obstacle(null: Fit, full: Fit) -> str | None:
    """Say why the labels and settings do not show that the null is nested, if they do not."""
    if _family(null) != _family(full):
        return "their links or rules differ"
    ours = null.params.index.append(null.fixed.index[null.fixed != 0])
    theirs = full.params.index.append(full.fixed.index)
    lacking = ours[
        ~_embedding(ours, theirs).any(0)
        | ours.isin(full.fixed.index) & ours.isin(null.params.index)
    ]
    if len(lacking):
        return f"the larger lacks or fixes {listing(lacking)}"
    moved = any(x != null.fixed.get(label, x) for label, x in full.fixed.items())
    return "their restrictions differ" if moved or not _obeys_ties(null, full) else None


def _tangents(null: Fit, full: Fit) -> np.ndarray:
    """Return the directions (P, P₀) in which the null moves within the full model."""
    free = linalg.independent_rows(full.jacobian)
    moves = _embedding(null.params.index, full.params.index)[free] @ null.jacobian
    return linalg.pseudo_inverse(full.jacobian[free]) @ moves


def _find_restrictions(full: Fit, tangents: np.ndarray) -> np.ndarray:
    """Return the restrictions' gradients (q, P), orthonormal in the inverse Hessian's metric."""
    root = linalg.inverse_root(full.curvature.hessian)
    inside = np.linalg.solve(root, tangents)
    across = np.linalg.svd(inside / np.linalg.norm(inside, axis=0))[0][:, tangents.shape[1] :]
    return across.T @ np.linalg.inv(root)


def _weights(full: Fit, restricted: np.ndarray) -> np.ndarray:
    """Return the weights of the χ²₁ variables whose sum the likelihood ratio follows."""
    weights = np.linalg.eigvalsh(restricted @ full.position_cov @ restricted.T)
    # Scores vanish along a coordinate that lies on its bound, which says nothing of its weight.
    regular = weights > (1e-2 if full.findings else -np.inf)
    return np.where(regular, weights, weights[regular].mean() if regular.any() else 1)


def _drops_a_variance(null: Fit, full: Fit) -> bool:
    dropped = [x for x in full.params.index if x not in null.params and not null.fixed.get(x, 0)]
    effects = [set(x.facts.get("Integrated out", "").split(", ")) - {""} for x in (null, full)]
    split = [x.partition("|")[0] for x in null.params.index if x not in full.params]
    sds = [x for x in dropped if x.startswith("sd(") and x.partition("|")[0] not in split]
    return bool(sds) or "lapse.Intercept" in dropped or len(effects[1]) > len(effects[0])


def lr_test(
    null: Fit, full: Fit, *, nested: bool = False, boundary: bool | None = None
) -> pd.Series:
    """Test a model against a larger one that contains it, by their likelihood ratio.

    If the larger fit has sandwich or clustered errors, the ratio is a weighted sum of χ²
    variables. It is then scaled, with fractional degrees of freedom, to match two moments.

    Parameters
    ----------
    null, full : Fit
        From `fit_mle`, of the same data and criterion, in either order.
    nested : bool
        State that the models are nested, where their labels do not show it.
    boundary : bool, optional
        Whether the null puts a variance at zero, which makes the reference an even mixture of χ²
        with df and df - 1. By default, whether it drops a random effect or a lapse rate.

    Returns
    -------
    Series
        Twice the log-likelihood ``ratio``, the ``statistic`` made of it, its ``df``, and ``p``.
        With a small-sample correction, ``statistic / df`` is F on ``df`` and ``denominator_df``.
    """
    fits = (require_fit(x, "lr_test", mle=True) for x in (null, full))
    null, full = sorted(fits, key=lambda x: x.n_params)
    require_comparable({"null": null, "full": full})
    if (count := full.n_params - null.n_params) == 0:
        raise ModelError("The fits have equally many parameters, so are not nested. Use compare.")
    robust = full.calibrated
    if (reason := _obstacle(null, full)) and (robust or not nested):
        remedy = "Use wald_test" if robust else "If they are, give nested=True; if not, use compare"
        raise ModelError(f"The models do not look nested: {reason}. {remedy}.")
    ratio = 2 * (full.point.loglik - null.point.loglik)
    if ratio < -0.01 - 6 * np.hypot(full.point.error or 0, null.point.error or 0):
        raise ModelError(
            "The larger model fits worse, so it has stopped at a local maximum or does not "
            "contain the smaller. Refit it with starts=."
        )
    weights = np.ones(count)
    degrees = np.inf
    if robust:
        restrictions = _find_restrictions(robust, _tangents(null, full))
        weights = _weights(robust, restrictions)
        degrees = pool_degrees_of_freedom(robust, restrictions)
    scale = weights @ weights / weights.sum()
    df = weights.sum() / scale
    boundary = _drops_a_variance(null, full) if boundary is None else boundary
    # The sum of the weights is estimated, with about ``degrees`` for each of its ``df`` terms.
    found = chi_square(max(ratio, 0) / scale, df, count, boundary, df * degrees)
    ratio = 2 * (full.loglik - null.loglik)
    return pd.Series({"ratio": ratio, **found}, name="Likelihood-ratio test")
