"""Check a fit made with a fast likelihood against more accurate ones, and refit if need be."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from choice_dists.core.errors import ModelError
from choice_dists.estimators import linalg
from choice_dists.estimators.maximising.boundary import find_boundary
from choice_dists.estimators.maximising.optimiser import (
    Optimiser,
    get_weak_curvature,
    hold_coordinates,
)
from choice_dists.estimators.maximising.verdict import (
    Verdict,
    explain_edge,
    judge,
    report_failure,
)
from choice_dists.estimators.objective import SIMULATED, Curvature, Objective, Point, Problem

#: The largest move of an estimate, in standard errors, that an approximation may cause.
ACCEPTABLE_SHIFT = 0.1
#: A fast likelihood that needs more iterations than this is not worth finishing.
_PROVISIONAL_ITERATIONS = 40
#: With this many units to a parameter, the scores' outer product is close to the Hessian.
_PLENTY = 50
#: The most times that a fit resumes from a higher point that it found inside a boundary.
_MAX_RELEASES = 10
#: An approximation that understates the interior by less than this hides no maximum that matters.
_HIDDEN_GAIN = 0.1
_VALUES = ("value", "loglik", "by_unit", "error")


def allowance(problem: Problem, objective: Objective) -> float:
    """Return the error in a log-likelihood that is small next to a likelihood ratio's own noise.

    It grows with large samples, which keeps the time linear in their size.
    """
    size = 0 if problem.units is None else float(np.linalg.norm(problem.units.weights)) / 100
    return objective.precision.allowance * max(1, size)


def levels_at(problem: Problem, position: np.ndarray) -> list[tuple[Objective, Point]]:
    """Evaluate ever better objectives until one is accurate. They come without slopes."""
    levels: list[tuple[Objective, Point]] = []
    for objective in (x.without_slopes() for x in problem.objectives):
        if not (point := objective.evaluate(position)).finite:
            continue
        gap = abs(point.loglik - levels[-1][1].loglik) if levels else np.inf
        levels.append((objective, point))
        if 0 < (gap if point.error is None else point.error) <= allowance(problem, objective):
            break
    if not levels:
        raise ModelError(f"At the estimates, {problem.objectives[0].explain(position)}.")
    return levels


def _is_plainly_regular(point: Point, learned: np.ndarray) -> bool:
    """Tell whether a point is stationary, with scores that match the ``learned`` curvature.

    On a boundary or a ridge they vanish.
    """
    assert point.outer is not None
    root = linalg.inverse_root(learned)
    ratios = np.linalg.eigvalsh(np.nan_to_num(root.T @ point.outer @ root))
    return bool(np.linalg.norm(point.gradient @ root) < 0.01 and ratios[0] > 0.5 and ratios[-1] < 2)


@dataclass(frozen=True)
class Solution:
    """A maximum of one objective, and the evidence that it is accurate.

    Attributes
    ----------
    objective : Objective
    point : Point
    curvature : Curvature
        Only the optimiser's estimate, until there is a verdict.
    verdict : Verdict, optional
    checker : Objective
        The most accurate objective that was evaluated at the point.
    checked : Point
        Its value there.
    shift : float
        How far, in standard errors, the approximation may still move an estimate. It is
        infinite if nothing has checked the fit.
    doubt : str, optional
        Why the checks ended without confirming it.
    """

    objective: Objective
    point: Point
    curvature: Curvature
    verdict: Verdict | None
    checker: Objective
    checked: Point
    shift: float = math.inf
    doubt: str | None = None

    @property
    def converged(self) -> bool:
        """Whether a verdict has confirmed the maximum."""
        return self.verdict is not None and self.verdict.converged


@dataclass(frozen=True)
class Refiner:
    """Goes up a problem's objectives until a precise one leaves the estimates where they are.

    ``covariance`` gives the standard errors in which moves are measured, and ``start`` is a
    position well inside the parameters' ranges. ``on_solution`` receives each solution with a
    verdict.
    """

    problem: Problem
    optimiser: Optimiser
    covariance: Callable[[Curvature], np.ndarray]
    start: np.ndarray
    on_solution: Callable[[Solution], None] = lambda _: None

    def solve(
        self,
        objective: Objective,
        point: Point,
        guess: np.ndarray | None = None,
        limit: int | None = None,
    ) -> Solution:
        """Maximise an objective, and verify the result."""
        for _ in range(_MAX_RELEASES):
            optimum = self.optimiser.maximise(objective, point, guess, limit)
            if optimum.failure is not None:
                verdict = report_failure(objective, self.problem, optimum, self.start)
                break
            hessian = optimum.curvature.hessian
            boundary = find_boundary(
                objective, self.problem, self.optimiser, optimum.point, hessian
            )
            hessian = hold_coordinates(objective, hessian, boundary.held)
            optimum = replace(optimum, curvature=optimum.curvature._replace(hessian=hessian))
            if boundary.higher_point is None:
                verdict = judge(objective, self.problem, optimum, boundary, self.start)
                break
            point, guess = boundary.higher_point, linalg.positive(hessian)
        else:
            optimum = replace(optimum, failure="it kept returning to a boundary that is no maximum")
            verdict = report_failure(objective, self.problem, optimum, self.start)
        solution = Solution(
            objective, optimum.point, optimum.curvature, verdict, objective, optimum.point
        )
        self.on_solution(solution)
        return solution

    def begin(self, point: Point, guess: np.ndarray | None = None) -> Solution:
        """Maximise the first objective, but only provisionally if others will check it.

        A plainly regular maximum is left unverified then, since a refit would waste its Hessian.
        """
        first, *checkers = self.problem.objectives
        if not checkers:
            return self.solve(first, point, guess)
        taken, units, kinked = 0, self.problem.units, first.precision.kinked
        large = units is not None and len(units.index) > _PLENTY * len(point.position)
        if point.outer is not None and (large or kinked):
            point, guess, taken = self.optimiser.climb(first, point, guess, self._provisional)
            spread = np.diag(linalg.inverse(guess))[self.problem.layout.bounded].max(initial=0)
            # Between kinks there is no maximum to confirm, so it need only be off the bounds.
            if spread < 1 and (kinked or (spread < 0.1 and _is_plainly_regular(point, guess))):
                curvature = Curvature(guess, 0 * guess, first.scores(point.position))
                return Solution(first, point, curvature, None, first, point)
        return self.solve(first, point, guess, 0 if kinked and taken else self._provisional - taken)

    @property
    def _provisional(self) -> int:
        return min(_PROVISIONAL_ITERATIONS, self.optimiser.max_iterations)

    def _shift(self, solution: Solution, check: Point, gradient: np.ndarray | None) -> float:
        """Return the most that a gradient would move any estimate, in standard errors."""
        if gradient is None or not check.finite:
            return math.inf
        jacobian = self.problem.report(check.position)[1]
        if solution.verdict is not None:
            jacobian = jacobian[~solution.verdict.irregular]
        # At a bound, a coordinate's standard error and its gradient are both rounding error.
        size = np.maximum(np.abs(np.diag(solution.curvature.hessian)), np.abs(gradient))
        at_bound = self.optimiser.saturable & (size < get_weak_curvature(solution.objective))
        gradient = np.where(at_bound, 0, gradient)
        moves = jacobian @ linalg.inverse(solution.curvature.hessian) @ gradient
        errors = np.sqrt(np.vecdot(jacobian @ self.covariance(solution.curvature), jacobian))
        return float(np.nanmax(np.abs(moves) / errors, initial=0))

    def _checked(self, solution: Solution, checker: Objective, check: Point) -> Solution:
        """Measure the shift. A simulated likelihood checks itself by the gap between its halves."""
        gradient = check.noise if checker is solution.objective else check.gradient
        shift = self._shift(solution, check, gradient)
        return replace(solution, checker=checker, checked=check, shift=shift)

    def _climbed(
        self, solution: Solution, objective: Objective, point: Point, guess: np.ndarray | None
    ) -> Solution:
        """Refit without verifying, so that only the last level pays for a Hessian."""
        steps = min(objective.patience, self.optimiser.max_iterations)
        point, guess, _ = self.optimiser.climb(objective, point, guess, steps, roughly=True)
        curvature = solution.curvature._replace(hessian=guess)
        return self._checked(
            Solution(objective, point, curvature, None, objective, point), objective, point
        )

    def _verified(self, solution: Solution) -> Solution:
        if solution.verdict is not None:
            return solution
        solved = self.solve(solution.objective, solution.point, solution.curvature.hessian)
        if not solved.converged:
            return solved
        checker, check = solution.checker, solution.checked
        if solved.point is not solution.point:
            error = check.error
            check = (
                solved.point
                if checker is solved.objective
                else checker.evaluate(solved.point.position)
            )
            check = replace(check, error=error) if check.error is None else check
        return self._checked(solved, checker, check)

    def _is_settled(self, solution: Solution) -> bool:
        """Tell whether the shift is small, and so is the error of the log-likelihood."""
        error, limit = solution.checked.error, allowance(self.problem, solution.checker)
        return solution.shift <= ACCEPTABLE_SHIFT and error is not None and error <= limit

    def _is_rough_at_edge(self, solution: Solution) -> bool:
        """Tell whether a simulation is near a boundary, where more points may never settle it."""
        simulated, position = solution.objective.precision == SIMULATED, solution.point.position
        return simulated and explain_edge(self.problem, position, self.start) is not None

    def _lacks_only_the_value(self, solution: Solution) -> bool:
        """Tell whether a finer simulation, itself precise enough, has confirmed the estimates."""
        check = solution.checked
        # The next level of importance sampling may find what the last one missed altogether.
        if solution.checker is solution.objective or solution.checker.precision != SIMULATED:
            return False
        return max(solution.shift, self._shift(solution, check, check.noise)) <= ACCEPTABLE_SHIFT

    def _corrected(self, solution: Solution, checker: Objective, check: Point) -> Solution:
        """Measure the shift to a ``checker``, and carry on with that if it is too large."""
        if check.error is None and checker.precision.has_modes:
            # A quadrature rule is at least as close as it is to the rule before it.
            check = replace(check, error=abs(check.loglik - solution.checked.loglik))
        solution = self._checked(solution, checker, check)
        # A finer rule's own error is of the same kind, so it shows only part of the shift.
        if solution.shift <= ACCEPTABLE_SHIFT / (
            2 if solution.objective.precision.allowance else 1
        ):
            return solution
        guess = linalg.positive(solution.curvature.hessian)
        if solution.shift > 0.5 and check.noise is not None and checker.precision.has_modes:
            # So far off, the old curvature would cost more steps than a new one does.
            guess = linalg.positive(checker.curvature(check, guess).hessian)
        climbed = self._climbed(solution, checker, check, guess)
        # At a bound, the curvature that steps have learned can show a false shift.
        spurious = climbed.point is check and solution.verdict is None
        return self._verified(solution) if spurious else climbed

    def _restart(self, solution: Solution, checker: Objective) -> Solution:
        """Maximize ``checker`` from the start, since the approximation may have caused a fault."""
        return self._climbed(solution, checker, checker.evaluate(self.start), None)

    def _check_boundary(self, solution: Solution, checker: Objective) -> Solution:
        """Test with ``checker`` that a ``solution`` on a boundary is a maximum, and correct it."""
        position, hessian = solution.point.position, solution.curvature.hessian
        if not (check := checker.evaluate(position)).finite:
            return self._restart(solution, checker)
        boundary = find_boundary(checker, self.problem, self.optimiser, check, hessian)
        if boundary.higher_point is not None or not boundary.held.any():
            return self._restart(solution, checker)
        # An approximation that is too low in the interior may hide a second maximum there.
        interior = np.where(boundary.held, self.start, position)
        interior_error = checker.evaluate(interior).value
        interior_error -= solution.objective.evaluate(interior).value
        if not interior_error < check.value - solution.point.value + _HIDDEN_GAIN:
            restarted = self._restart(solution, checker)
            if restarted.point.value > check.value + get_weak_curvature(checker):
                return restarted
        return self._corrected(solution, checker, check)

    def _advanced(self, solution: Solution, checker: Objective) -> Solution | None:
        """Go up one level, unless that is not finite."""
        position, first = solution.point.position, checker is self.problem.objectives[1]
        if first and solution.verdict is not None and solution.verdict.problems:
            if solution.converged and not solution.verdict.may_be_local:
                return self._check_boundary(solution, checker)
            return self._restart(solution, checker)
        if not self._lacks_only_the_value(solution):
            check = checker.evaluate(position)
            return self._corrected(solution, checker, check) if check.finite else None
        value = checker.without_slopes().evaluate(position)
        check = replace(solution.checked, **{x: getattr(value, x) for x in _VALUES})
        return replace(solution, checker=checker, checked=check) if value.finite else None

    def _concluded(self, solution: Solution) -> Solution:
        """Say if the levels ran out, and leave out a correction that is mere noise."""
        (first, *checkers), check = self.problem.objectives, solution.checked
        if checkers and solution.converged and not self._is_settled(solution):
            doubt = (
                f"The likelihood had not settled by {solution.checker.name}, so the estimates and "
                "the log-likelihood may be inaccurate. Simplify the random effects, or use "
                "fit_nuts."
            )
            return replace(solution, doubt=doubt)
        sampled = (
            first.precision.has_modes and solution.objective is first and check.noise is not None
        )
        # Laplace may be exact, and then sampling could only make its value worse.
        if sampled and abs(check.loglik - solution.point.loglik) < 3 * (check.error or 0):
            return replace(solution, checked=replace(solution.point, error=check.error))
        return solution

    def refine(self, solution: Solution) -> Solution:
        """Improve what `begin` has found."""
        for checker in self.problem.objectives[1:]:
            was_at_edge = self._is_rough_at_edge(solution)
            if (advanced := self._advanced(solution, checker)) is None:
                break
            solution = advanced
            if self._is_settled(solution) or (was_at_edge and self._is_rough_at_edge(solution)):
                solution = self._verified(solution)
                if self._is_settled(solution) or not solution.converged:
                    break
        return self._concluded(self._verified(solution))
