"""Turn any model into a problem for the estimators."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from choice_dists.core.concurrency import single_threaded_blas
from choice_dists.core.errors import ModelError
from choice_dists.core.precision import bind, use_standard_config
from choice_dists.core.protocol import Described, Description
from choice_dists.estimators import blocked, hosts, traced
from choice_dists.estimators.compilation import Workers
from choice_dists.estimators.objective import Problem, Request


class Setting(NamedTuple):
    """The arguments of `prepared`."""

    model: Any
    args: tuple
    kwargs: Mapping[str, Any]
    request: Request

    def bound(self) -> Callable[[], Any]:
        """Return the model with its arguments given."""
        return bind(self.model, self.args, dict(self.kwargs))

    def asking(self, **changes: Any) -> Setting:
        """Return the setting with some changes to its request."""
        return self._replace(request=replace(self.request, **changes))

    @property
    def accurate(self) -> Setting:
        """The same setting, free to integrate as accurately as it needs to."""
        return self.asking(integration="auto", nodes=None)


def describe(model: Callable, priors: bool) -> Description:
    """Return what a model says of itself, which may be nothing."""
    if not callable(model):
        raise ModelError(
            f"The first argument must be a NumPyro model, not a {type(model).__name__}."
        )
    return model.describe(priors=priors) if isinstance(model, Described) else Description()


def require_data(model: Callable) -> None:
    """Let a model that can be built without responses refuse to be fitted."""
    if hasattr(model, "require_data"):
        model.require_data()


def refuse_arguments(args: tuple, kwargs: Mapping[str, Any]) -> None:
    """Refuse arguments for a model that holds its own."""
    if args or kwargs:
        given = ", ".join(f"{name}=" for name in kwargs) or "further arguments"
        raise ModelError(
            f"This model holds its data and settings, so the fit does not take {given}."
        )


def _check_formula_request(description: Description, request: Request) -> None:
    groups = {group.name for group in description.groups}
    if request.integrate is not None and set(np.ravel(request.integrate)) != groups:
        raise ModelError(
            "A formula model integrates all of its random effects out. Leave integrate= out."
        )
    own = groups and description.terms is not None and description.terms.likelihoods
    if own and (request.integration != "auto" or request.nodes):
        raise ModelError(
            "A probit integrates its own random coefficients. Give the model approximation=."
        )


@contextmanager
def prepared(
    model: Callable, args: tuple, kwargs: Mapping[str, Any], request: Request
) -> Iterator[Problem]:
    """Set a model up for the estimators, and keep float64 and their threads on meanwhile."""
    description, kwargs = describe(model, request.prior != "none"), dict(kwargs)
    require_data(model)
    if description.labels:
        refuse_arguments(args, kwargs)
        _check_formula_request(description, request)
    # Trial steps may overflow, and the line search rejects them.
    with (
        use_standard_config(),
        np.errstate(all="ignore"),
        single_threaded_blas(),
        Workers() as workers,
    ):
        if request.spans_hosts:
            yield hosts.pooled(blocked.prepare(hosts.agreed(model, description), request, workers))
        elif description.terms is not None:
            yield blocked.prepare(description, request, workers)
        elif request.sharded:
            raise ModelError("sharded= takes a formula model with at most one grouping factor.")
        else:
            yield traced.prepare(bind(model, args, kwargs), description, request, workers)
