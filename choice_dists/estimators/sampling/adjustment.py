"""The curvature adjustment, which gives a composite posterior the sandwich's spread."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Unit

from choice_dists.core.errors import ModelError
from choice_dists.core.precision import bind, fresh, use_standard_config
from choice_dists.core.protocol import ADJUSTED
from choice_dists.core.snapshot import snapshot_model
from choice_dists.estimators import covariance, linalg, sites
from choice_dists.estimators.effects.hierarchy import find_random_effects
from choice_dists.estimators.maximising.refinement import Solution
from choice_dists.estimators.objective import Problem, Request
from choice_dists.estimators.preparation import describe, prepared
from choice_dists.estimators.sampling.mode import find_mode, is_regular


class Adjustment(NamedTuple):
    """The map θ → centre + matrix (θ - centre), at which the likelihood is evaluated."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, problem: Problem, solution: Solution) -> Adjustment:
        """Take the principal root of J⁻¹H, which does not depend on the parameters' units."""
        units, position = covariance.require_units(problem.units), solution.point.position
        hessian, prior, scores = solution.curvature
        clusters = covariance.default_clusters(units, None)
        count = np.count_nonzero(units.weights) if clusters is None else clusters.max() + 1
        if count <= 2 * len(position) or not np.isfinite(hessian).all():
            raise ModelError(
                f"{count} deciders cannot calibrate the composite or weighted posterior of "
                f"{len(position)} parameters. Use the full likelihood, without sampling weights."
            )
        if scores is None:
            scores = solution.objective.scores(position)
        root = linalg.inverse_root(hessian)
        variance = root.T @ (covariance.score_variance(scores, units, clusters) + prior) @ root
        return cls(position, root @ linalg.power(variance, -0.5) @ np.linalg.inv(root))

    def __call__(self, position: Any) -> Any:
        """Map positions (..., P)."""
        return self.centre + (position - self.centre) @ self.matrix.T


@contextmanager
def composite_maximum(
    model: Callable, args: tuple, kwargs: Mapping[str, Any]
) -> Iterator[tuple[Problem, Solution]]:
    """Find the composite MLE, or the posterior mode where that is on a boundary or missing."""
    with prepared(model, args, kwargs, Request("flat")) as problem:
        if is_regular(solution := find_mode(problem)):
            yield problem, solution
            return
    with prepared(model, args, kwargs, Request("unconstrained")) as problem:
        yield problem, find_mode(problem)


@dataclass(frozen=True, eq=False)
class Adjusted:
    """A NumPyro model with the priors of ``model``, and its likelihood at adjusted parameters."""

    model: Callable
    args: tuple
    kwargs: Mapping[str, Any]
    layout: sites.Layout
    adjustment: Adjustment

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run the model, on the data that it was adjusted for unless they are given again."""

        def model() -> None:
            self.model(*(args or self.args), **(kwargs or self.kwargs))

        trace = sites.declare_parameters(model, self.layout)
        with handlers.block():
            moved = fresh(self.adjustment)(sites.position_of(trace, self.layout))
            total = sites.log_likelihood(sites.run(model, self.layout, moved)[0])
        factor = Unit(jnp.asarray(total))
        infer = {"is_auxiliary": True, ADJUSTED: True}
        numpyro.sample("adjusted likelihood", factor, obs=factor.sample(None), infer=infer)


def curvature_adjusted(model: Callable, /, *args: Any, **kwargs: Any) -> Callable:
    """Calibrate a composite or sampling-weighted model for a sampler of your own.

    The likelihood is evaluated at θ̂ + A (θ - θ̂) in unconstrained space, where θ̂ is its maximum
    and A = (J⁻¹H)^½. The priors are unchanged. `fit_nuts` does this by itself.

    Parameters
    ----------
    model : callable
    *args, **kwargs
        The model's arguments. The adjustment holds for these data only.

    Returns
    -------
    callable
        A NumPyro model with the same latent sites, which needs no arguments.
    """
    model, args, kwargs = snapshot_model(model, args, kwargs)
    description = describe(model, priors=True)
    if any(group.site for group in description.groups):
        raise ModelError(UNADJUSTABLE)
    with use_standard_config():
        if not description.labels and find_random_effects(bind(model, args, kwargs)):
            raise ModelError(UNADJUSTABLE)
    with composite_maximum(model, args, kwargs) as (problem, solution):
        return Adjusted(model, args, kwargs, problem.layout, Adjustment.of(problem, solution))


UNADJUSTABLE = (
    "The adjustment needs a likelihood with the random effects integrated out, and these are "
    "sampled. Use fit_mle or fit_map, whose to_posterior() has the sandwich's spread. A "
    "hand-written model needs integrate= there."
)
