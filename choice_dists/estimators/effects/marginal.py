"""The marginal likelihood of any NumPyro model, read from its trace."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax

from choice_dists.core.errors import ModelError, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.core.protocol import Group
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import Workers, compile_closure
from choice_dists.estimators.effects import hierarchy, modes
from choice_dists.estimators.effects.hierarchy import Latent, Plan, Prober
from choice_dists.estimators.effects.integrand import Tilt, Weighed
from choice_dists.estimators.effects.integration import Integrator
from choice_dists.estimators.effects.unit_weights import (
    compute_unit_weights,
    validate_constant_scales,
)
from choice_dists.estimators.masked_latents import find_flat_masked_sites
from choice_dists.estimators.objective import Point
from choice_dists.estimators.outline import Outline
from choice_dists.numerics.laplace import Expansion, Joint, laplace
from choice_dists.numerics.newton import Effects
from choice_dists.numerics.normal import log_density


def _joint(model: Callable[[], Any], plan: Plan, free: Mapping[str, Array]) -> Joint:
    def joint(effects: Effects) -> Array:
        terms = hierarchy.log_terms(model, {**free, **plan.split(effects)}, plan.shapes)
        # An extra unit has standard normal effects, which integrate to one.
        extra = log_density(effects.local[:, plan.count :]).sum()
        return plan.by_unit(hierarchy.flat(terms)).at[-1].add(extra)

    return joint


def central_effects(model: Callable[[], Any], plan: Plan, free: Mapping[str, Array]) -> Effects:
    """Return the effects' prior means, nudged off any symmetric point."""
    effects = plan.join(sites.central_values(model, lax.stop_gradient(free), plan.shapes))
    return jax.tree.map(lambda x: x + 1e-9, effects)


def expand(
    model: Callable[[], Any], plan: Plan, free: Mapping[str, Array], guess: Effects, order: int
) -> Expansion:
    """Apply the Laplace approximation at the other sites' unconstrained values."""
    joint, frozen = (_joint(model, plan, x) for x in (free, lax.stop_gradient(free)))
    return laplace(joint, frozen, guess, order)


def make_plan(model: Callable[[], Any], outline: Outline) -> tuple[Plan, Prober, dict[str, Any]]:
    """Find the units of the integrated sites; also return every site's central value."""
    layout, names = outline.layout, [latent.name for latent in outline.integrated]
    central = compile_closure(
        lambda x: sites.central_values(model, layout.split(x), names), outline.origin, quickly=True
    )
    free = layout.split(outline.origin) | central(outline.origin)
    prober = Prober(model, names, free)
    plan = prober.plan(free, outline.integrated)
    # Loading a saved fit evaluates no likelihood, and must not fail on what was once accepted.
    if not are_plausibility_checks_enabled():
        return plan, prober, free
    if flat_sites := find_flat_masked_sites(model, outline.masked & set(names), free):
        raise ModelError(
            f"Masked elements of {listing(flat_sites)} affect sites that are not masked, so they "
            "have no distribution to integrate over. Mask their observations too, or remove the "
            "mask from the effects."
        )
    if any(name in outline.scales for name in names):
        validate_constant_scales(lambda _: model, None, plan, free)
        plan = replace(plan, weights=compute_unit_weights(model, plan, prober.jittered(free)))
    return plan, prober, free


class TracedIntegrand:
    """A whole model as one block, whose scores come as a total unless its units have weights."""

    chunk = 8
    map: Callable = map

    def __init__(self, model: Callable[[], Any], outline: Outline, workers: Workers) -> None:
        self._model, self._layout, self._origin = model, outline.layout, outline.origin
        self._latents, self._workers = outline.integrated, workers
        self.plan, self._prober, free = make_plan(model, outline)
        self.occupied = self._prober.occupied(self.plan, free)
        self.shape = self.plan.shape
        self.units = np.arange(len(self.index))
        self.weights = np.ones(len(self.index)) if self.plan.weights is None else self.plan.weights
        # A total score could not be weighted afterwards.
        self._compile(lambda _: model, None, by_unit=self.plan.weights is not None)

    def _compile(self, model_of: Callable, data: Any, *, by_unit: bool) -> None:
        self._data, self.by_unit = data, by_unit
        self._last: tuple[Any, Any] = (None, None)
        self._expand, self._weigh = (
            cache(partial(x, model_of, data, by_unit)) for x in (self._expander, self._weigher)
        )

    def start_compiling(self, weighing: bool) -> None:
        """Compile the search, and any ``weighing`` beside it."""
        self._expand()
        if weighing:
            self._weigh()

    def varied(self, model_of: Callable, example: Any) -> Callable[[Any], TracedIntegrand]:
        """Return a function from data like ``example`` to an integrand with scores by unit."""
        if self.plan.weights is not None:
            validate_constant_scales(model_of, example, self.plan, self._layout.split(self._origin))
        template = copy.copy(self)
        template._compile(model_of, example, by_unit=True)

        def holding(data: Any) -> TracedIntegrand:
            twin = copy.copy(template)
            twin._data = data
            return twin

        return holding

    @property
    def independent(self) -> bool:
        """Whether the likelihood is a sum over the units and nothing else."""
        return not self.shape[2] and self.plan.rows == self.plan.count > 1

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the terms that the likelihood sums."""
        plan = self.plan
        if self.shape[2] or not plan.local:
            return pd.Index(["all levels"], name=plan.group)
        return pd.Index(
            [*range(plan.count), *["other data"] * (plan.rows - plan.count)], name=plan.group
        )

    @cached_property
    def _blank(self) -> Effects:
        return Effects(np.zeros(self.shape[:2]), np.zeros(self.shape[2]))

    def _expander(self, model_of: Callable, example: Any, by_unit: bool) -> Callable:
        def terms(
            position: Array, guess: Effects, cold: Array, tilt: Tilt, data: Any
        ) -> tuple[Array, Expansion]:
            free, model = self._layout.split(position), model_of(data)
            central = central_effects(model, self.plan, free)
            start = jax.tree.map(lambda x, y: jnp.where(cold, x, y), central, guess)
            expansion = expand(model, self.plan, free, start, order=1)
            return tilt.of(expansion) if by_unit else tilt.of(expansion).sum(), expansion

        return compile_closure(
            (jax.jacfwd if by_unit else jax.grad)(terms, has_aux=True),
            self._origin,
            self._blank,
            np.True_,
            Tilt.of_laplace(*self.shape[:2]),
            example,
            workers=self._workers,
        )

    def _weigher(self, model_of: Callable, example: Any, by_unit: bool) -> Callable:
        def masses(position: Array, nodes: Array, offsets: Array, data: Any) -> tuple[Array, Array]:
            joint = _joint(model_of(data), self.plan, self._layout.split(position))
            logs = jax.vmap(lambda x: joint(Effects(x, jnp.zeros(0))))(nodes) + offsets
            return jnp.exp(logs).sum(0), logs

        def slopes(position: Array, nodes: Array, *others: Any) -> Any:
            _, pullback, logs = jax.vjp(
                lambda *x: masses(*x, *others), position, nodes, has_aux=True
            )
            scores, pulls = pullback(jnp.ones(logs.shape[1]))
            if by_unit:
                scores = jax.jacfwd(masses, has_aux=True)(position, nodes, *others)[0]
            return scores, pulls, logs

        nodes = np.zeros((self.chunk, *self.shape[:2]))
        return compile_closure(
            slopes, self._origin, nodes, nodes[:, 0], example, workers=self._workers
        )

    def _call(self, position: np.ndarray, guess: Effects | None, tilt: Tilt) -> Any:
        cold = np.bool_(guess is None)
        return self._expand()(position, guess or self._blank, cold, tilt, self._data)

    def expand(self, position: np.ndarray, guess: Effects | None) -> Expansion:
        """Return the Laplace approximation, and remember the slopes that come with it."""
        self._last = self._call(position, guess, Tilt.of_laplace(*self.shape[:2]))
        return self._last[1]

    def slopes(self, position: np.ndarray, expansion: Expansion, tilt: Tilt) -> np.ndarray:
        """Return the slopes of what a tilt describes."""
        known = tilt.laplace and expansion is self._last[1]
        return (self._last if known else self._call(position, expansion.modes, tilt))[0]

    def weigh(self, position: np.ndarray, nodes: np.ndarray, offsets: np.ndarray) -> Weighed:
        """Return the weighted log joint at nodes, and the gradients of their mass."""
        count = len(nodes)
        offsets = np.pad(offsets, [(0, self.chunk - count), (0, 0)], constant_values=-np.inf)
        nodes = nodes[np.arange(self.chunk) % count]
        scores, pulls, logs = self._weigh()(position, nodes, offsets, self._data)
        return Weighed(logs[:count], scores, pulls[:count])

    def _read(self, position: np.ndarray, expansion: Expansion, names: Sequence[str]) -> Any:
        """Return the free effects, the conditional terms, and sites' values and moves."""
        plan, (size, rows, shared), spread = self.plan, self.shape, expansion.spread
        # These directions are a root of the effects' whole conditional covariance.
        coupled = -np.einsum("mdn,mk->kdn", spread.coupling, spread.shared)
        directions = Effects(
            np.concatenate([spread.local.T, coupled]).reshape(size + shared, size, rows),
            np.concatenate([np.zeros((size, shared)), spread.shared.T]),
        )

        def read(position: Array, effects: Effects, directions: Effects) -> Any:
            free = self._layout.split(position)

            def values(effects: Effects) -> dict[str, Array]:
                trace = sites.run_at(self._model, free | plan.split(effects))[0]
                return {name: trace[name]["value"] for name in names}

            terms = hierarchy.log_terms(self._model, free | plan.split(effects), plan.shapes)
            observed = {name: x * (name not in plan.shapes) for name, x in terms.items()}
            moves = lax.map(lambda x: jax.jvp(values, (effects,), (x,))[1], directions)
            return (
                plan.split(effects),
                plan.by_unit(hierarchy.flat(observed)),
                values(effects),
                moves,
            )

        arguments = (position, expansion.modes, directions)
        return compile_closure(read, *arguments, quickly=True)(*arguments)

    def modes(
        self,
        integrator: Integrator,
        derived: Sequence[Latent],
        groups: Sequence[Group],
        params: Mapping[str, float],
        checker: str,
        point: Point,
    ) -> modes.Modes:
        """Describe the effects at a fit. ``derived`` are deterministic sites of the same units."""
        expansion = integrator.expansions(point.position)[0]
        shown = [*self._latents, *derived]
        free, conditional, values, moves = self._read(
            point.position, expansion, [x.name for x in shown]
        )
        if np.isfinite(expansion.log_marginal).all():
            self._prober.confirm(self.plan, self._layout.split(point.position) | free)
        tables, joint = [], expansion.log_joint.copy()
        for group in groups:
            labelled, _, log_jacobian = modes.group_table(
                group, params, values[group.site], moves[group.site]
            )
            tables.append(labelled)
            joint -= log_jacobian.sum() / len(joint)
        for latent in () if groups else shown:
            local = (x for x in latent.axes if x[1] == self.plan.local.get(latent.name))
            name, axis = next(local, latent.axes[0] if latent.axes else (latent.name, None))
            value, move = values[latent.name], moves[latent.name]
            if axis is None:
                value, move = value[None], move[:, None]
            else:
                value, move = np.moveaxis(value, axis, 0), np.moveaxis(move, axis + 1, 1)
            effects = sites.element_labels(latent.name, value.shape[1:])
            tables.append(modes.table(name, range(len(value)), effects, value, move))
        # The extra unit's stand-in effects are no part of the model.
        joint[-1] -= np.sum(log_density(expansion.modes.local[:, self.plan.count :]))
        assert point.by_unit is not None
        terms = modes.terms(self.index, conditional, joint, expansion.log_marginal, point.by_unit)
        return modes.Modes(
            pd.concat(tables),
            # Only independent units have `Units`, which hold their weights.
            terms if self.independent else terms.mul(self.weights, axis=0),
            {name: values[name] for name in self.plan.shapes},
            modes.tails(integrator, checker, point, self.index),
        )
