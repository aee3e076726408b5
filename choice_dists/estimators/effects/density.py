"""The Laplace marginal density as a pure JAX function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers

from choice_dists.core.concurrency import GLOBAL_STATE_LOCK
from choice_dists.core.errors import ModelError, listing
from choice_dists.core.precision import bind, use_standard_config
from choice_dists.core.snapshot import snapshot_model
from choice_dists.estimators import sites
from choice_dists.estimators.effects import marginal
from choice_dists.estimators.effects.hierarchy import Plan
from choice_dists.estimators.outline import Outline
from choice_dists.estimators.preparation import describe, require_data


@dataclass(frozen=True, eq=False)
class MarginalDensity:
    """A log density over the sites that are not integrated out, in unconstrained space.

    Attributes
    ----------
    init : dict of arrays
        Unconstrained values to start from: the priors' means.
    """

    _model: Callable[[], Callable[[], Any]]
    _layout: sites.Layout
    _plan: Plan
    _prior: sites.Prior
    init: dict[str, np.ndarray]

    def _checked(self, values: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(values, Mapping) or any(name not in values for name in self.init):
            raise ModelError(f"Give a dict with a value for each of {listing(self.init)}.")
        return {name: jnp.asarray(values[name], float) for name in self.init}

    def __call__(self, unconstrained: Mapping[str, ArrayLike]) -> Array:
        """Return the log density, with exact derivatives up to third order; NaN if a mode fails."""
        free, model = self._checked(unconstrained), self._model()
        position = jnp.concatenate([free[site.name].ravel() for site in self._layout.sites])
        with GLOBAL_STATE_LOCK, handlers.block():
            guess = marginal.central_effects(model, self._plan, free)
            expansion = marginal.expand(model, self._plan, free, guess, order=3)
            prior = sites.log_prior(
                sites.run_at(model, free)[0], self._layout, position, self._prior
            )
        weights = 1 if self._plan.weights is None else self._plan.weights.view()
        return (weights * expansion.log_marginal).sum() + prior

    def constrain(self, unconstrained: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the sites' own values, for one set of unconstrained ones."""
        trace = sites.run_at(self._model(), self._checked(unconstrained))[0]
        return {name: trace[name]["value"] for name in self.init}

    def unconstrain(self, values: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Undo `constrain`."""
        position = sites.unconstrain(self._model(), self._layout, self._checked(values))
        return self._layout.split(position)


def marginal_log_density(
    model: Callable, /, *args: Any, integrate: Any = None, priors: bool = True, **kwargs: Any
) -> MarginalDensity:
    """Return a model's log density with random effects integrated out by Laplace's method.

    The result is a pure JAX function of a dict of unconstrained site values. It works under
    ``jit`` and ``grad``, follows the caller's precision, and its negative is a NUTS potential.

    Parameters
    ----------
    model : callable
    *args, **kwargs
        The model's arguments.
    integrate : str or sequence of str
        The plates or sites to integrate out. A formula model knows its own.
    priors : bool
        True adds the other sites' priors and Jacobians, for a posterior. False gives the
        marginal log-likelihood, as `fit_mle` maximises it.

    Returns
    -------
    MarginalDensity
    """
    require_data(model)
    model, args, kwargs = snapshot_model(model, args, kwargs)
    with use_standard_config():
        bound, description = bind(model, args, kwargs), describe(model, priors=True)
        outline = Outline.of(bound, description, integrate)
        if not outline.integrated:
            raise ModelError("Name the plates or sites to integrate out with integrate=.")
        plan, _, _ = marginal.make_plan(bound, outline)
    prior: sites.Prior = "unconstrained" if priors else "none"
    init = outline.layout.split(outline.origin)
    return MarginalDensity(lambda: bind(model, args, kwargs), outline.layout, plan, prior, init)
