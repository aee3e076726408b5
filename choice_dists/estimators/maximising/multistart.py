"""Maximize a problem's first objective from several starts, and choose the best result."""

from typing import NamedTuple

from choice_dists.estimators.maximising import starts
from choice_dists.estimators.maximising.refinement import Refiner, Solution
from choice_dists.estimators.objective import Point

#: Further starts after a single one has ended on a plateau, such as a mixture's symmetric point.
_PLATEAU_START_COUNT = 2
#: Further starts of a pooled learner, without and with priors. On real Iowa gambling data, one
#: reaches the highest of several local maxima with a probability of 0.15 to 0.5.
SCREENED_START_COUNTS = (15, 3)
#: The most steps from a screened start, after which it continues only if it is the highest.
_SCREENING_STEPS = 40
#: Maxima that are this close in value count as the same.
_SAME_VALUE = 1e-4


class StartResult(NamedTuple):
    """A starting point, and the solution that it led to."""

    start: Point
    solution: Solution


def solve_from_starts(
    refiner: Refiner, points: list[Point], start_count: int, screened_count: int, seed: int
) -> list[StartResult]:
    """Solve from the given ``points``, and from drawn ones up to ``start_count`` in all.

    Of ``screened_count`` further starts, only those that reach a higher value are returned.
    """
    problem = refiner.problem
    results = [StartResult(point, refiner.begin(point)) for point in points]
    for start in starts.scattered(problem, points[0], screened_count, seed):
        point = refiner.optimiser.climb(problem.objectives[0], start, None, _SCREENING_STEPS)[0]
        if point.value > max(result.solution.point.value for result in results) + _SAME_VALUE:
            results.append(StartResult(start, refiner.begin(point)))
    drawn_count = start_count - len(points)
    verdict = results[0].solution.verdict
    is_only_try = len(points) == 1 and len(problem.objectives) == 1 and not screened_count
    if is_only_try and verdict is not None and verdict.may_be_local:
        drawn_count = max(drawn_count, _PLATEAU_START_COUNT)
    drawn = starts.scattered(problem, points[0], drawn_count, seed)
    return results + [StartResult(point, refiner.begin(point)) for point in drawn]


def select_best(results: list[StartResult]) -> StartResult:
    """Return the first result with the highest value, or the first such result that converged."""
    highest = max(result.solution.point.value for result in results)
    best = [result for result in results if result.solution.point.value > highest - _SAME_VALUE]
    return next((result for result in best if result.solution.converged), best[0])
