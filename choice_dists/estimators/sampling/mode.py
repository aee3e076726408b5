"""The mode and the curvature from which sampling starts."""

from functools import partial

import numpy as np

from choice_dists.estimators import covariance, linalg
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.maximising.optimiser import Optimiser
from choice_dists.estimators.maximising.refinement import Refiner, Solution
from choice_dists.estimators.maximising.step_limits import compute_max_steps
from choice_dists.estimators.objective import Point, Problem

#: A mode this far below the highest holds next to none of the posterior.
_NEGLIGIBLE = 10


def find_mode(problem: Problem, start: Point | None = None) -> Solution:
    """Maximise a problem roughly, checking any approximation as a fit would."""
    start = start or starts.given(problem, None)[0]
    max_steps = compute_max_steps(problem, start.position)
    optimiser = Optimiser(problem.layout.bounded, 0.01, 100, max_steps=max_steps)
    errors = partial(covariance.covariance, "hessian", units=None, clusters=None)
    refiner = Refiner(problem, optimiser, errors, start.position)
    return refiner.refine(refiner.begin(start))


def is_regular(solution: Solution) -> bool:
    """Tell whether a solution is a proper maximum."""
    return solution.verdict is not None and not solution.verdict.problems


def only_mode(problem: Problem, generator: np.random.Generator) -> Solution | None:
    """Search from several starts; return the mode if it is regular and has no rival."""
    jumps = generator.uniform(-2, 2, (2, len(problem.origin)))
    points = map(problem.objectives[0].evaluate, problem.origin + np.vstack([jumps, -jumps]))
    if not (found := [find_mode(problem, x) for x in points if x.finite]):
        return None
    best = max(found, key=lambda x: x.point.value)
    gaps = [
        x.point.position - best.point.position
        for x in found
        if x.point.value > best.point.value - _NEGLIGIBLE
    ]
    return (
        best if is_regular(best) and all(x @ best.curvature.hessian @ x < 1 for x in gaps) else None
    )


def spread(problem: Problem, solution: Solution) -> np.ndarray:
    """Return a root (P, P) of the covariance at a mode, kept short where the mode is degenerate."""
    hessian = solution.curvature.hessian
    if not np.isfinite(hessian).all():
        return 0.1 * np.eye(len(hessian))
    floor = np.diag(np.where(is_regular(solution), problem.layout.bounded * 0.1, 1))
    return linalg.inverse_root(linalg.positive(hessian) + floor)
