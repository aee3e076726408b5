"""Find the coordinates that lie at a bound of their range, and test that a maximum is there.

A bound is at infinity in unconstrained space, so the gradient and the curvature vanish there
whether or not it is a maximum. Only function values further inside the range can tell.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from choice_dists.estimators.maximising.optimiser import LONGEST_STEP, Optimiser, get_weak_curvature
from choice_dists.estimators.objective import Objective, Point, Problem

#: The most steps of a scan. They span a factor of 1e13 in an SD.
_MAX_SCAN_STEPS = 15
#: A scan ends where a bounded parameter moves this little, relative to its largest derivative.
_SATURATED_DERIVATIVE = 1e-3
#: A coordinate whose gradient grows by this factor off the boundary had no effect only there.
_REACTIVATION_FACTOR = 100


@dataclass(frozen=True)
class Boundary:
    """The state of each coordinate at a stationary point.

    Attributes
    ----------
    at_bound : boolean array of shape (P,)
        The objective falls toward the interior, and is constant toward the bound.
    inactive : boolean array of shape (P,)
        The coordinate has no effect on this boundary, as a correlation beside an SD of zero.
    higher_point : Point, optional
        An interior point with a higher value, which shows that this is no maximum.
    """

    at_bound: np.ndarray
    inactive: np.ndarray
    higher_point: Point | None = None

    @property
    def held(self) -> np.ndarray:
        """The coordinates (P,) that standard errors treat as fixed."""
        return self.at_bound | self.inactive


class _ScanResult(NamedTuple):
    """The first point of a scan that is detectably lower, or else higher, than its origin."""

    lower: Point | None = None
    higher: Point | None = None


def _scan_coordinate(
    objective: Objective, problem: Problem, point: Point, step: np.ndarray, max_steps: int
) -> _ScanResult:
    """Repeat ``step`` (P,) from ``point`` until the objective's value changes detectably."""
    threshold = get_weak_curvature(objective)
    largest_derivative = np.linalg.norm(problem.report(point.position)[1] @ step)
    for count in range(1, max_steps + 1):
        trial = objective.evaluate(point.position + count * step)
        if not trial.finite:
            break
        if trial.value < point.value - threshold:
            return _ScanResult(lower=trial)
        if trial.value > point.value + threshold / 10:
            return _ScanResult(higher=trial)
        derivative = np.linalg.norm(problem.report(trial.position)[1] @ step)
        largest_derivative = max(largest_derivative, derivative)
        is_outward = (trial.position - problem.origin) @ step > 0
        if is_outward and derivative < _SATURATED_DERIVATIVE * largest_derivative:
            break
    return _ScanResult()


def find_boundary(
    objective: Objective, problem: Problem, optimiser: Optimiser, point: Point, hessian: np.ndarray
) -> Boundary:
    """Classify the coordinates of a stationary ``point`` with the negative ``hessian`` (P, P).

    It evaluates nothing unless a saturable coordinate has next to no curvature.
    """
    threshold = get_weak_curvature(objective)
    is_weak = np.abs(np.diag(hessian)) < threshold
    at_bound = np.zeros(len(hessian), bool)
    no_effect = np.zeros(len(hessian), bool)
    step_sizes = LONGEST_STEP * np.minimum(np.ones(len(hessian)), optimiser.max_steps)
    interior_points = []
    for index in np.flatnonzero(is_weak & optimiser.saturable):
        step = np.zeros(len(hessian))
        step[index] = np.copysign(step_sizes[index], problem.origin[index] - point.position[index])
        inward = _scan_coordinate(objective, problem, point, step, _MAX_SCAN_STEPS)
        if inward.higher is not None:
            return Boundary(at_bound, no_effect, inward.higher)
        # Far beyond a bound that has been reached, a model's arithmetic breaks down.
        max_steps = _MAX_SCAN_STEPS if inward.lower is None else 1
        outward = _scan_coordinate(objective, problem, point, -step, max_steps)
        if outward.higher is not None:
            return Boundary(at_bound, no_effect, outward.higher)
        lower_points = [x.lower for x in (inward, outward) if x.lower is not None]
        no_effect[index] = not lower_points
        if len(lower_points) == 1:
            at_bound[index] = True
            interior_points += lower_points

    inactive = np.zeros(len(hessian), bool)
    for interior in interior_points:
        inactive |= no_effect
        has_effect = np.abs(interior.gradient) > _REACTIVATION_FACTOR * np.abs(point.gradient)
        is_stationary = np.abs(np.diag(hessian)) < threshold**2
        inactive |= ~optimiser.saturable & is_stationary & has_effect
        if no_effect.any():
            # An SD may gain from leaving zero only with correlations of the opposite sign.
            mirrored = np.where(no_effect, -interior.position, interior.position)
            trial = objective.evaluate(mirrored)
            if trial.finite and trial.value > point.value + threshold / 10:
                return Boundary(at_bound, inactive, trial)
    return Boundary(at_bound, inactive)
