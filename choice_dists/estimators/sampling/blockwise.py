"""The targets of a model that supplies its likelihood in blocks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.precision import fresh
from choice_dists.core.protocol import Likelihood, Terms
from choice_dists.estimators import linalg, sites
from choice_dists.estimators.compilation import map_compiled
from choice_dists.estimators.maximising.refinement import Solution
from choice_dists.estimators.objective import Problem
from choice_dists.estimators.sampling import surrogate, totals
from choice_dists.estimators.sampling.adjustment import Adjustment
from choice_dists.estimators.sampling.mode import is_regular, spread
from choice_dists.estimators.sampling.pooling import Pooling
from choice_dists.estimators.sampling.target import Target
from choice_dists.numerics.normal import log_density


def _terms(problem: Problem) -> Terms:
    assert problem.description.terms is not None
    return problem.description.terms


def _values_and_prior(problem: Problem, position: Array) -> tuple[Any, Array]:
    trace, (values, _) = sites.run(fresh(_terms(problem).parameters), problem.layout, position)
    return values, sites.log_prior(trace, problem.layout, position, "unconstrained")


def _split(problem: Problem, pooling: Pooling, point: Array) -> tuple[Any, Array, Array]:
    """Return the values, the standard normal effects (d, N), and all but the likelihood."""
    conditional = _terms(problem).conditional
    position, whitened = jnp.split(point, [len(pooling.centre)])
    assert conditional is not None
    values, prior = _values_and_prior(problem, position)
    effects, log_jacobian = pooling.effects(
        position, conditional.root(values), whitened.reshape(pooling.pull.shape)
    )
    return values, effects, prior + log_jacobian + log_density(effects).sum()


def effects_at(problem: Problem, pooling: Pooling, points: np.ndarray) -> np.ndarray:
    """Return the standard normal effects (S, N, d) at points of a conditional target."""
    return map_compiled(lambda point: _split(problem, pooling, point)[1].T, points)


def conditional_target(problem: Problem, solution: Solution) -> Target:
    """Sample the random effects too, given which the likelihood is exact."""
    terms, centre, root = _terms(problem), solution.point.position, spread(problem, solution)
    conditional = terms.conditional
    pooling = Pooling.fit(problem, centre, linalg.inverse(root @ root.T))
    assert conditional is not None
    stacks = totals.stacks(conditional.blocks(), terms.units.weights)

    def log_prob(values: Any, data: Any, effects: Array) -> Array:
        return conditional.log_prob(values, data)(effects.T)

    def log_posterior(point: Array, _: None) -> Array:
        values, effects, rest = _split(problem, pooling, point)
        return sum((totals.total(log_prob, x, values, effects.T[x.terms]) for x in stacks), rest)

    def locate(points: np.ndarray, _: None) -> tuple[np.ndarray, np.ndarray]:
        return points[:, : len(centre)], effects_at(problem, pooling, points)

    start = np.r_[centre, np.zeros(pooling.pull.size)]
    return Target(log_posterior, locate, start, root, 300, 0.85, "exact, given the random effects")


class Candidate(NamedTuple):
    """A target; and if it is a stand-in, for what, and how to check it at positions (n, P)."""

    target: Target
    reference: str | None = None
    error: Callable[[np.ndarray], surrogate.Error] | None = None


def marginal_targets(
    problem: Problem, solution: Solution, adjustment: Adjustment | None, stand_ins: bool
) -> Iterator[Candidate]:
    """Yield the targets that promise to be accurate enough, from cheap to costly."""
    terms, centre, root = _terms(problem), solution.point.position, spread(problem, solution)
    weights = terms.weights * terms.units.weights[terms.unit]
    adjust = adjustment or (lambda position: position)
    by_name, fast = {x.name: x for x in terms.likelihoods}, terms.likelihoods[0]
    accurate = solution.checker if solution.objective.name == fast.name else solution.objective

    def summed(likelihood: Likelihood, weights: np.ndarray) -> Callable[[Array], Array]:
        total = partial(totals.marginal_total, likelihood, totals.stacks(fast.blocks, weights))
        return lambda position: total(_values_and_prior(problem, position)[0])

    def target(loglik: Callable[[Array], Array], name: str) -> Target:
        def log_posterior(position: Array, _: None) -> Array:
            return loglik(adjust(position)) + _values_and_prior(problem, position)[1]

        wide = root if adjustment is None else np.linalg.solve(adjustment.matrix, root)
        warmup = 150 if is_regular(solution) else 500
        return Target(log_posterior, lambda x, _: (x, None), centre, wide, warmup, 0.8, name)

    def cheaper() -> Iterator[tuple[np.ndarray, str]]:
        scores = solution.curvature.scores
        scores = accurate.scores(centre) if scores is None else scores
        leverage = weights * np.linalg.norm(scores @ root, axis=1)[terms.unit]
        for sample in surrogate.samples(leverage, closed=not fast.options):
            part = f"{np.count_nonzero(sample)} of {len(sample)} terms"
            yield weights * sample, part if fast.name == "exact" else f"{fast.name} on {part}"
        if accurate.name != fast.name:
            yield weights, fast.name

    # An approximation that the user chose is sampled as it is.
    chosen, reference = len(by_name) == 1 and fast.options, None
    for kept, name in cheaper() if stand_ins and is_regular(solution) and not chosen else ():
        reference = reference or surrogate.Reference(accurate, centre, root)
        stand_in = surrogate.Surrogate(summed(fast, kept), reference)
        if stand_in.error().is_within(0.5):
            yield Candidate(
                target(stand_in, f"{name}, with a quadratic correction"),
                accurate.name,
                lambda positions, stand_in=stand_in: stand_in.error(adjust(positions)),  # type: ignore[misc]
            )
    yield Candidate(target(summed(by_name[accurate.name], weights), accurate.name))
