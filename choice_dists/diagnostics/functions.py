"""Any function of the parameters, with its uncertainty."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from tqdm import tqdm

from choice_dists.core.errors import ModelError, check_count, check_level, listing, suggestion
from choice_dists.core.precision import use_standard_config
from choice_dists.diagnostics.inputs import fitted, require_fit
from choice_dists.diagnostics.refits import Refits
from choice_dists.estimators import linalg, wald
from choice_dists.estimators.bayes import intervals
from choice_dists.estimators.fit import Fit

#: Of a forward difference, in standard errors.
_STEP = 1e-5
_POSTERIOR_DRAWS = 1000
#: Approximate probabilities can exceed their bounds by this much.
_BOUND_TOLERANCE = 1e-2

Function = Callable[[pd.Series], Any]
Bounds = tuple[ArrayLike, ArrayLike]


def _flat(value: Any) -> pd.Series:
    if isinstance(value, pd.DataFrame):
        value = value.stack()
    elif isinstance(value, Mapping):
        if any(map(np.ndim, value.values())):
            return pd.concat({name: _flat(x) for name, x in value.items()})
        value = pd.Series({name: np.asarray(x).item() for name, x in value.items()})
    elif not isinstance(value, pd.Series):
        value = pd.Series(np.ravel(value), None if np.ndim(value) else ["value"])
    if value.empty or value.dtype.kind not in "biuf":
        raise ModelError("The function must return a number, or a dict, array or table of them.")
    return value


def _of_estimates(function: Function, result: Any) -> Callable[[np.ndarray], pd.Series]:
    """Let a function of every label take the estimated values (k,) alone."""
    labels, fixed = result.params.index.append(result.fixed.index), result.fixed.to_numpy()

    @use_standard_config()
    def call(values: np.ndarray) -> pd.Series:
        try:
            return _flat(function(pd.Series(np.r_[values, fixed], labels)))
        except KeyError as error:
            raise ModelError(
                f"The function looks up {error}. {suggestion(error.args[0], labels)}"
            ) from error

    return call


class Linearization(NamedTuple):
    """A function's values (m,), gradients (m, k), and a factor (m, ·) of their covariance."""

    values: pd.Series
    gradients: pd.DataFrame
    covariance_factor: np.ndarray


def _factor_covariance(fit: Fit, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a factor (k, r) of a ``covariance`` (k, k) of rank r, and its left inverse (r, k)."""
    is_regular = ~fit.irregular
    scale, values, vectors = linalg.spectrum(
        np.where(np.outer(is_regular, is_regular), covariance, 0)
    )
    kept = values > 1e-12
    vectors = vectors[:, kept] * is_regular[:, None]
    sds = np.sqrt(values[kept])
    return vectors * sds * scale[:, None], (vectors / sds / scale[:, None]).T


def linearised(fit: Fit, function: Function, *, central: bool = False) -> Linearization:
    """Return a function's values, gradients and delta-method covariance at the estimates.

    A parameter on a boundary is held there, as it is for the fit's own errors.
    """
    call, centre = _of_estimates(function, fit), fit.params.to_numpy()
    covariance = spanning = fit.cov.to_numpy()
    if fit.is_corrected:
        # Few clusters give a singular covariance, but degrees of freedom need the whole gradient.
        spanning = covariance + fit.with_covariance("hessian").cov.to_numpy()
    axes, inverse_axes = _factor_covariance(fit, spanning)
    value, shown = call(centre), tqdm(axes.T, "Delta method", unit=" parameters", delay=10)
    if value.dtype == bool:
        raise ModelError(
            "The function returned dtype bool, which the delta method cannot differentiate. "
            "Use derived with draws= for its probability."
        )
    slopes = [
        (call(centre + _STEP * x) - (call(centre - _STEP * x) if central else value)).to_numpy()
        / (_STEP * (1 + central))
        for x in shown
    ]
    gradients = np.reshape(slopes, (len(slopes), len(value))).T @ inverse_axes
    factor = gradients @ _factor_covariance(fit, covariance)[0]
    return Linearization(value, pd.DataFrame(gradients, columns=fit.params.index), factor)


def _read_bounds(bounds: Bounds | None, values: pd.Series) -> np.ndarray:
    """Return the user's ``bounds`` as lower and upper ones (2, m), and check ``values`` (m,)."""
    try:
        pair = (-np.inf, np.inf) if bounds is None else bounds
        lower, upper = (np.broadcast_to(np.asarray(x, float), len(values)) for x in pair)
    except TypeError, ValueError:
        raise ModelError(
            f"bounds= takes (lower, upper), each one number or {len(values)} numbers."
        ) from None
    numbers = values.to_numpy(float)
    is_outside = ~(lower < upper) | (
        np.maximum(lower - numbers, numbers - upper) > _BOUND_TOLERANCE
    )
    if is_outside.any():
        raise ModelError(f"The value of {listing(values.index[is_outside])} is not within bounds=.")
    return np.array([lower, upper])


def _apply_delta_method(
    fit: Fit, function: Function, level: float, bounds: Bounds | None
) -> pd.DataFrame:
    """Tabulate a function's Wald intervals. A value that is a parameter keeps its range."""
    values, gradients, factor = linearised(fit, function)
    se = np.linalg.norm(factor, axis=1)
    se = np.where((se == 0) & fit.irregular.any(), np.nan, se)
    lower, upper = _read_bounds(bounds, values)
    numbers = values.to_numpy(float)
    for row, column in zip(*np.equal.outer(numbers, fit.params.to_numpy()).nonzero(), strict=True):
        lower[row] = max(lower[row], fit.bounds["lower"].iloc[column])
        upper[row] = min(upper[row], fit.bounds["upper"].iloc[column])
    half_widths = fit.compute_critical_values(gradients, level) * se
    limits = wald.compute_limits(numbers, half_widths, lower, upper)
    return pd.DataFrame({"estimate": values, "se": se, **limits})


def derived(
    result: Any,
    function: Function,
    *,
    level: float = 0.95,
    bounds: Bounds | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return any function of the parameters, with standard errors and intervals.

    Parameters
    ----------
    result : Fit, Posterior, Refits or numpyro.infer.MCMC
    function : callable
        Takes a Series of the parameters by label, fixed ones included. Returns a number, or a
        dict, array, Series or DataFrame of m numbers.
    level : float
    bounds : (lower, upper), optional
        The range of the values, each a number or m numbers, such as ``(0, 1)`` for shares. The
        delta method's intervals are then taken on a log or logit scale, and stay inside it.
    draws : int, optional
        A fit uses the delta method, or this many draws from its normal approximation. A
        posterior uses 1,000 of its draws by default, and a bootstrap all of its refits.
    seed : int
        For a fit's draws.

    Returns
    -------
    DataFrame with m rows
        The ``estimate``, ``se``, ``lower`` and ``upper``. The estimate is the value at a fit's
        estimates, or the mean of a posterior or of a yes or no. Intervals from draws are
        equal-tailed.
    """
    check_level(level)
    check_count("draws", 4 if draws is None else draws, 4)
    if not callable(function):
        raise ModelError("Give a function of the parameters, such as lambda p: p['a'] / p['b'].")
    own = fitted(result)
    if isinstance(result, Fit) and draws is None:
        return _apply_delta_method(require_fit(result, "The delta method"), function, level, bounds)
    call = _of_estimates(function, own)
    value = call((result.truth.iloc[0] if isinstance(result, Refits) else own.params).to_numpy())
    if isinstance(result, Refits):
        rows = result.draws.to_numpy()[:draws]
    else:
        sample = (own.to_posterior(draws or 0, seed) if isinstance(own, Fit) else own).sample
        rows = sample.table.to_numpy()[sample.pick(draws or _POSTERIOR_DRAWS, len(value)).ravel()]
    values = np.array([call(x) for x in tqdm(rows, "Draws", unit=" draws", delay=10)], float)
    if undefined := (np.isnan(values) & value.notna().to_numpy()).any(1).sum():
        raise ModelError(f"The function is NaN at {undefined} of {len(values)} draws.")
    table = intervals.table(values, value.index, level).rename(
        columns={"mean": "estimate", "sd": "se"}
    )
    at_estimates = isinstance(own, Fit) and value.dtype != bool
    return table.assign(estimate=value.to_numpy(float)) if at_estimates else table
