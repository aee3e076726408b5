"""What the diagnostics are given: a fit, several fits, or a plain log-likelihood function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro
import pandas as pd
from numpyro.infer import MCMC

from choice_dists.core.errors import ModelError, suggestion
from choice_dists.core.precision import bind
from choice_dists.diagnostics.refits import Refits
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.objective import Problem, Request
from choice_dists.estimators.preparation import Setting

_VECTOR = "theta"


def require_fit(fit: Any, what: str, *, mle: bool = False, converged: bool = True) -> Fit:
    """Refuse anything but a fit that suits ``what``."""
    if not isinstance(fit, Fit):
        raise ModelError(f"{what} takes a Fit, not a {type(fit).__name__}.")
    if mle and fit.method != "MLE":
        raise ModelError(f"{what} holds at the maximum likelihood. Use fit_mle.")
    if converged and not fit.converged:
        raise ModelError(f"{what} needs a fit that converged. {' '.join(fit.findings)}")
    return fit


def named(results: Any) -> dict[Any, Any]:
    """Name several results by their keys, or else by their places from 1."""
    if not isinstance(results, Mapping | Sequence) or not results:
        raise ModelError("Give a dict or a list of fits, such as {'simple': a, 'mixed': b}.")
    return dict(results if isinstance(results, Mapping) else enumerate(results, 1))


def chosen(names: Any, known: Sequence[str] | pd.Index, argument: str) -> list[str]:
    """Return the names that the user asked for, or all that are ``known``."""
    names = list(known if names is None else [names] if isinstance(names, str) else names)
    if not names:
        raise ModelError(f"There is nothing to report. Check {argument}.")
    for name in names:
        if name not in known:
            raise ModelError(
                f"{argument} names {name!r}, which is unknown here. {suggestion(name, known)}"
            )
    return list(dict.fromkeys(names))


@dataclass(frozen=True, eq=False)
class Plain:
    """A log-likelihood ``function(point, *args)`` as a NumPyro model that starts at ``point``."""

    function: Callable
    point: Any

    def setting(self, args: tuple) -> Setting:
        """Return the model with its arguments, once the point has been checked."""
        if not callable(self.function) or self.point is None or hasattr(self.function, "describe"):
            raise ModelError(
                "Give the result of fit_mle, or a log-likelihood function and a point."
            )
        if not all(np.isfinite(x).all() for x in self._sites.values()):
            raise ModelError("The point must be finite.")
        return Setting(self, args, {}, Request("none"))

    @property
    def _sites(self) -> dict[str, np.ndarray]:
        labelled = isinstance(self.point, Mapping | pd.Series)
        values = dict(self.point) if labelled else {_VECTOR: self.point}
        return {str(name): np.asarray(x, float) for name, x in values.items()}

    def like_point(self, sites: Mapping[str, Any]) -> Any:
        """Arrange site values as the point is."""
        if isinstance(self.point, Mapping | pd.Series):
            return {name: sites[str(name)] for name in dict(self.point)}
        return sites[_VECTOR]

    def __call__(self, *args: Any) -> None:
        """Run the NumPyro model."""
        point = self.like_point({k: numpyro.param(k, x) for k, x in self._sites.items()})
        numpyro.factor("the log-likelihood", bind(self.function, (point, *args), {})())


def as_posterior(result: Any) -> Posterior:
    """Return a posterior, a fit's normal approximation, or the draws of a NumPyro run."""
    if isinstance(result, Fit):
        return result.to_posterior()
    if isinstance(result, MCMC):
        return Posterior.from_mcmc(result)
    if not isinstance(result, Posterior):
        raise ModelError(
            f"This takes a Posterior, a Fit or an MCMC, not a {type(result).__name__}."
        )
    return result


def opened(result: Any) -> Any:
    """Return a NumPyro run as a posterior, and any result of the package as it is."""
    return result if isinstance(result, Fit | Refits) else as_posterior(result)


def fitted(result: Any) -> Any:
    """Return the fit or the posterior that a result holds or stands for."""
    return result.fit if isinstance(result, Refits) else opened(result)


def position_for(problem: Problem, fit: Any, at: Any) -> np.ndarray:
    """Return the position of a function's point, or of a fit's estimates with those ``at``."""
    if not isinstance(fit, Fit):
        return problem.origin
    position = fit.point.position
    return position if at is None else starts.position_at(problem, position, at)


def setting_for(fit: Any, at: Any, args: tuple) -> Setting:
    """Return a fit's setting, or that of a log-likelihood function ``at`` a point."""
    if isinstance(fit, Fit) and args:
        raise ModelError("A fit holds its own data. Give it no further arguments.")
    return fit.setting if isinstance(fit, Fit) else Plain(fit, at).setting(args)
