"""The problem of any NumPyro model, read from its trace as one block."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from choice_dists.core.errors import ModelError, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.core.protocol import Description, Units
from choice_dists.estimators import sites, units
from choice_dists.estimators.compilation import Workers, compile_closure
from choice_dists.estimators.effects.integration import Integrator
from choice_dists.estimators.effects.marginal import TracedIntegrand
from choice_dists.estimators.effects.modes import Modes
from choice_dists.estimators.objective import (
    EXACT,
    Curvature,
    Evaluation,
    Objective,
    Point,
    Problem,
    Request,
)
from choice_dists.estimators.outline import Outline
from choice_dists.estimators.summed import Ledger, Method, Origin, Part, SummedObjective


class TracedObjective(Objective):
    """An objective with an exact Hessian, whose columns also give every unit's score."""

    name, precision = "as written", EXACT

    def __init__(self, model: Callable[[], Any], outline: Outline, prior: sites.Prior) -> None:
        self._model, self._layout, self._prior = model, outline.layout, prior
        self.patience = max(1, len(outline.origin) // 8)
        weights = outline.weights
        self._divisors = None if weights is None else np.where(weights > 0, weights, 1)

    @cached_property
    def _call(self) -> Callable:
        model, layout = self._model, self._layout

        def loglik(position: Array) -> tuple[Array, Any]:
            trace, _ = sites.run(model, layout, position)
            by_site = {k: sites.log_prob(x).sum() for k, x in trace.items() if sites.is_observed(x)}
            return sum(by_site.values(), jnp.zeros(())), (by_site, units.logliks(trace))

        def first_order(position: Array) -> tuple[Any, Any]:
            (value, (by_site, by_unit)), score = jax.value_and_grad(loglik, has_aux=True)(position)
            prior, prior_slope = _prior_and_slope(model, layout, self._prior, position)
            return (score, prior_slope, by_unit), (value, prior, by_site)

        def second_order(position: Array, direction: Array) -> Any:
            slopes, changes, values = jax.jvp(first_order, (position,), (direction,), has_aux=True)
            return values, slopes, changes

        zeros = np.zeros(len(layout.bounded))
        return compile_closure(second_order, zeros, zeros)

    def evaluate(self, position: np.ndarray) -> Point:
        """Return the value and the gradient."""
        (loglik, prior, _), (score, prior_slope, by_unit), _ = self._call(position, 0 * position)
        by_unit = None if by_unit is None else by_unit / self._divisors
        return Point(
            position, float(loglik + prior), score + prior_slope, float(loglik), score, by_unit
        )

    def curvature(self, point: Point, guess: np.ndarray | None) -> Curvature:
        """Differentiate the gradient and the units' log-likelihoods along each coordinate."""
        columns = [self._call(point.position, axis)[2] for axis in np.eye(len(point.position))]
        likelihood, prior, scores = zip(*columns, strict=True)
        hessian = -np.array(likelihood) - np.array(prior)
        by_unit = None if self._divisors is None else np.transpose(scores / self._divisors)
        return Curvature((hessian + hessian.T) / 2, -np.array(prior), by_unit)

    def explain(self, position: np.ndarray) -> str:
        """Name the observed sites whose log density is not finite."""
        _, prior, by_site = self._call(position, 0 * position)[0]
        if failed := [name for name, value in by_site.items() if not np.isfinite(value)]:
            return f"the log density of {listing(failed)} is not finite (are data out of range?)"
        return (
            "the gradient is not finite (is a NaN masked?)"
            if np.isfinite(prior)
            else "the prior is not finite"
        )


def _prior_and_slope(
    model: Callable[[], Any], layout: sites.Layout, prior: sites.Prior, position: Array
) -> Any:
    def log_prior(position: Array) -> Array:
        return sites.log_prior(sites.run(model, layout, position)[0], layout, position, prior)

    return jax.value_and_grad(log_prior)(position)


def prepare(
    model: Callable[[], Any], description: Description, request: Request, workers: Workers
) -> Problem:
    """Set up a model from its trace."""
    outline = Outline.of(model, description, request.integrate)
    layout, origin, names = outline.layout, outline.origin, list(outline.reported)

    def joined(trace: sites.Trace) -> Array:
        return jnp.concatenate([jnp.asarray(trace[name]["value"], float).ravel() for name in names])

    def reported(position: Array) -> tuple[Array, Any]:
        vector = joined(trace := sites.run(model, layout, position)[0])
        return vector, (vector, {site.name: trace[site.name]["value"] for site in layout.sites})

    mapping = compile_closure(jax.jacfwd(reported, has_aux=True), origin)
    # Entries such as the zeros of a Cholesky factor are not parameters.
    elsewhere = origin + np.random.default_rng(0).uniform(0.1, 0.5, len(origin))
    varies = (mapping(elsewhere)[0] != 0).any(1) | (mapping(origin)[0] != 0).any(1)
    labels = [
        x for name, shape in outline.reported.items() for x in sites.element_labels(name, shape)
    ]
    labels = np.array(labels)[varies].tolist()

    def report(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        jacobian, (vector, _) = mapping(position)
        return vector[varies], jacobian[varies]

    facts = {**description.facts, **({} if description.labels else outline.facts(request.prior))}
    problem = Problem(
        replace(
            description,
            composite=bool(description.composite or outline.composite),
            facts=facts,
            fixed={**description.fixed, **outline.fixed},
        ),
        layout,
        labels,
        report,
        lambda position: mapping(position)[1][1],
        origin,
        [TracedObjective(model, outline, request.prior)],
        units.describe(outline.weights, outline.has_sampling_weights),
    )
    if outline.integrated:
        return _marginalised(problem, model, outline, request, workers)

    def pure(position: Array, stand_in: Callable[[], Any] = model) -> Evaluation:
        trace, _ = sites.run(stand_in, layout, position)
        return Evaluation(
            units.logliks(trace) if problem.units else sites.log_likelihood(trace)[None],
            sites.log_prior(trace, layout, position, request.prior),
            joined(trace)[varies],
        )

    return replace(problem, pure=pure, vary=partial(_varied, problem, pure))


def _varied(problem: Problem, pure: Callable, model_of: Callable, example: Any) -> Callable:
    """Return a function from data like ``example`` to an objective with each unit's score."""
    own = problem.units or Units(pd.RangeIndex(1), np.ones(1))
    ledger = replace(Ledger.single(own.index), weights=[own.weights])

    def terms(position: Array, data: Any) -> Any:
        logliks, prior, _ = pure(position, model_of(data))
        return ((logliks / np.where(own.weights > 0, own.weights, 1), prior),) * 2

    code = cache(partial(compile_closure, jax.jacfwd(terms, has_aux=True), problem.origin, example))

    def objectives(data: Any) -> list[SummedObjective]:
        call = lru_cache(maxsize=1)(lambda key: code()(np.frombuffer(key), data))

        def parts(position: np.ndarray, _: range) -> list[Part]:
            (scores, _), (logliks, _) = call(position.tobytes())
            return [Part(logliks, scores)]

        def origin(position: np.ndarray) -> Origin:
            (_, slope), (_, prior) = call(position.tobytes())
            return Origin(float(prior), slope, np.eye(len(position)))

        method = Method(TracedObjective.name, parts)
        return [SummedObjective(method, ledger, origin, problem.layout.bounded)]

    return objectives


def _describe_marginal_units(integrand: TracedIntegrand, outline: Outline) -> Units | None:
    """Return the weighted units of a marginal likelihood, if they are independent."""
    is_sampled = outline.has_sampling_weights or units.has_fractions([integrand.weights])
    if integrand.independent:
        weights = integrand.occupied * integrand.weights
        return Units(integrand.index, weights, None, 1.0 if is_sampled else None)
    has_unequal_scales = any(np.ptp(scale) for scale in outline.scales.values())
    if is_sampled and has_unequal_scales and are_plausibility_checks_enabled():
        raise ModelError(
            f"handlers.scale gives sampling weights to {listing(outline.scales)}. Their standard "
            "errors need every observation to depend on exactly one independent unit of "
            f"{integrand.plan.group!r}, which is not so. Use whole frequencies, or no weights."
        )
    return None


def _marginalised(
    problem: Problem, model: Callable[[], Any], outline: Outline, request: Request, workers: Workers
) -> Problem:
    """Replace a problem's objective by those that integrate its random effects out."""
    layout, groups = outline.layout, problem.description.groups
    integrand = TracedIntegrand(model, outline, workers)
    integrator = Integrator([integrand], layout.bounded)
    ledger = replace(Ledger.single(integrand.index), weights=[integrand.weights])
    marginal_units = _describe_marginal_units(integrand, outline)

    def origin(position: np.ndarray) -> Origin:
        value, slope = prior(position)
        return Origin(float(value), slope, np.eye(len(position)))

    def objectives(integrator: Integrator) -> list[SummedObjective]:
        methods = integrator.methods(request.integration, request.nodes)
        return [SummedObjective(method, ledger, origin, layout.bounded) for method in methods]

    def vary(model_of: Callable, example: Any) -> Callable:
        holding = integrand.varied(model_of, example)
        return lambda data: objectives(Integrator([holding(data)], layout.bounded))

    def find_modes(checker: str, point: Point) -> Modes:
        params = problem.labelled(point.position)
        return integrand.modes(integrator, outline.derived, groups, params, checker, point)

    levels = objectives(integrator)
    integrand.start_compiling(weighing=levels[-1].precision.allowance > 0)
    prior = compile_closure(
        partial(_prior_and_slope, model, layout, request.prior), outline.origin, quickly=True
    )
    return replace(
        problem,
        objectives=levels,
        units=marginal_units,
        find_modes=find_modes,
        vary=vary,
    )
