"""Derivatives of the log-likelihood, of any order."""

from __future__ import annotations  # so that signatures can be read without xarray

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from choice_dists.core.errors import ModelError, check_count
from choice_dists.diagnostics.inputs import position_for, setting_for
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.geometry import tensors
from choice_dists.estimators.objective import Objective
from choice_dists.estimators.preparation import prepared

if TYPE_CHECKING:
    import xarray as xr

_MOST_ENTRIES = 10_000_000


def refuse_kinks(objective: Objective) -> None:
    """Refuse a likelihood that has no higher derivatives."""
    if objective.precision.kinked:
        raise ModelError(
            "This likelihood has kinks, so it has no higher derivatives. Use monte_carlo."
        )


def derivatives(fit: Fit | Callable, at: Any = None, *args: Any, order: int) -> xr.DataArray:
    """Return all the derivatives of one order of a log-likelihood.

    They come from automatic differentiation. Where random effects are integrated numerically
    or probabilities simulated, that gives the gradient, and central differences the rest.

    Parameters
    ----------
    fit : Fit or callable
        A fit, or a JAX function ``loglik(point, *args)`` that returns a sum or its terms.
    at : mapping or array, optional
        The function's point; or values by label, in place of a fit's estimates.
    *args
        The function's further arguments.
    order : int
        1 for the gradient, 2 for the Hessian, and so on.

    Returns
    -------
    xarray.DataArray of shape (P,) * order
        In the free parameters on their reported scale, along ``parameter_1``, ``parameter_2``, ...
    """
    import xarray as xr  # noqa: PLC0415 (slow to import)

    check_count("order", order, 1)
    with prepared(*setting_for(fit, at, args)) as problem:
        if (size := len(problem.origin) ** order) > _MOST_ENTRIES:
            raise ModelError(f"That tensor would have {size:,} entries. Ask for a lower order.")
        name, hessian = problem.objectives[0].name, None
        if isinstance(fit, Fit):
            name, hessian = fit.approximation, fit.curvature.hessian
            if at is None and fit.converged and fit.findings:
                raise ModelError("The fit is on a boundary. Give a point inside it with at=.")
        if order > 2:
            refuse_kinks(problem.objective(name))
        labels, values = tensors.tensor(
            problem, name, position_for(problem, fit, at), order, hessian
        )
    return xr.DataArray(values, [(f"parameter_{k + 1}", labels) for k in range(order)])
