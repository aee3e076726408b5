"""Profile likelihoods of reported parameters.

A penalty pulls the parameter toward a target. Wherever the penalised maximum lands, it is an
exact point of the profile, so no reparameterisation is needed and a bound simply stops it.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.interpolate import PchipInterpolator

from choice_dists.core.errors import ModelError
from choice_dists.estimators import linalg
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.maximising.optimiser import Optimiser, newton_length
from choice_dists.estimators.maximising.step_limits import compute_max_steps
from choice_dists.estimators.objective import Curvature, Objective, Point, Problem

#: The spacing of a profile's points, in the root of the deviance.
_SPACING = 0.6
_MOST_POINTS = 40
#: The longest step of a link function's coefficient, in the optimizer's longest steps.
_MAX_LINK_STEPS = 2
#: The remaining step, in standard errors. The deviance is off by its square.
_TOLERANCE = 3e-3


class _Penalised(Objective):
    """An objective less a quadratic in the reported parameter ``row``."""

    def __init__(
        self, problem: Problem, objective: Objective, row: int, target: float, width: float
    ) -> None:
        self.name, self.precision = objective.name, objective.precision
        self.patience = max(objective.patience, 20)
        self._problem, self._objective = problem, objective
        self._row, self._target, self._width = row, target, width

    def gap(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the distance from the target in widths, and its gradient."""
        values, jacobian = self._problem.report(position)
        return (values[self._row] - self._target) / self._width, jacobian[self._row] / self._width

    def evaluate(self, position: np.ndarray) -> Point:
        point, (gap, slope) = self._objective.evaluate(position), self.gap(position)
        return replace(point, value=point.value - gap**2 / 2, gradient=point.gradient - gap * slope)

    def curvature(self, point: Point, guess: np.ndarray | None) -> Curvature:
        found, (gap, slope) = self._objective.curvature(point, guess), self.gap(point.position)
        bend = self._problem.bends(point.position, 1e-5 * np.eye(len(slope)))[self._row] / 1e-5
        penalty = np.outer(slope, slope) + gap * (bend + bend.T) / (2 * self._width)
        return found._replace(hessian=found.hessian + penalty)

    def explain(self, position: np.ndarray) -> str:
        return self._objective.explain(position)


@dataclass
class Profile:
    """The points found so far on one reported parameter's profile.

    Attributes
    ----------
    problem : Problem
    objective, checker : Objective
        The one that is maximised, and the one that then gives the value.
    peak : Point
        The checker's value at the estimates.
    hessian : array of shape (P, P)
    row : int
    inflation : float
        What the deviance is divided by.
    deviances : dict from the parameter's value to the deviance
    """

    problem: Problem
    objective: Objective
    checker: Objective
    peak: Point
    hessian: np.ndarray
    row: int
    inflation: float
    deviances: dict[float, float] = field(default_factory=dict)

    def _value(self, position: np.ndarray) -> float:
        return float(self.problem.report(position)[0][self.row])

    def _solve(self, position: np.ndarray, target: float, width: float) -> tuple[np.ndarray, float]:
        """Return the position on the profile that is near a target, and the root deviance."""
        problem, bounded = self.problem, self.problem.layout.bounded
        objective = _Penalised(problem, self.objective, self.row, target, width)
        max_steps = compute_max_steps(problem, position)
        optimiser = Optimiser(bounded, _TOLERANCE, 200, max_steps=max_steps)
        inner = self._inside(position)
        stuck, position = inner != position, inner
        slope = objective.gap(position)[1]
        matrix = linalg.positive(self.hessian + np.diag(1.0 * stuck) + np.outer(slope, slope))
        point, matrix, _ = optimiser.climb(objective, objective.evaluate(position), matrix, 20)
        enough = max(_TOLERANCE, objective.precision.tolerance)
        if stuck.any() or not newton_length(point.gradient, matrix) < enough:
            point = optimiser.maximise(objective, point, matrix).point
        checked = point if self.checker is self.objective else self.checker.evaluate(point.position)
        deviance = 2 * (self.peak.loglik - checked.loglik) / self.inflation
        if deviance < -0.1 - 6 * (self.peak.error or 0):
            start = {k: float(f"{x:.4g}") for k, x in problem.labelled(point.position).items()}
            raise ModelError(f"A profile found a higher maximum. Refit with start={start}.")
        return point.position, math.sqrt(max(deviance, 0)) if checked.finite else math.inf

    def _inside(self, position: np.ndarray) -> np.ndarray:
        return starts.inside(self.problem, position, self.peak.position, self.hessian)

    def _bound(self, position: np.ndarray, sign: int, step: float) -> float | None:
        """Return the end of the parameter's range, if the position has all but reached it."""
        value, label = self._value(position), self.problem.labels[self.row]
        moved, missed = starts.locate(self.problem, position, {label: value + sign * step / 20})
        end = self._value(moved)
        return round(end, 8 - int(math.log10(step))) + 0.0 if missed else None

    def end(self, sign: int, cutoff: float) -> float:
        """Walk one way until the root of the deviance passes ``cutoff``; return where it does."""
        position, value, root = self.peak.position, self._value(self.peak.position), 0.0
        slope = self.problem.report(inner := self._inside(position))[1][self.row]
        floor = np.diag(1.0 * (inner != position))
        step = _SPACING * math.sqrt(
            self.inflation * slope @ linalg.inverse(self.hessian + floor) @ slope
        )
        self.deviances[value], path = 0.0, {root: value}
        has_crossed = False
        # Behind a link function, the profile has plateaus that a longer step would jump from.
        label = self.problem.labels[self.row]
        max_step = _MAX_LINK_STEPS * self.problem.description.max_steps.get(label, math.inf)
        for _ in range(_MOST_POINTS):
            step = min(step, max_step)
            if (bound := self._bound(position, sign, step)) is not None:
                return bound
            width = step / (10 * _SPACING * math.sqrt(self.inflation))
            found, new = self._solve(position, value + sign * step, width)
            has_crossed |= cutoff < new < math.inf
            if new - root > 2.5 * _SPACING:
                step /= 2
                continue
            has_followed = sign * (self._value(found) - value) > step / 10
            position, value = found, self._value(found)
            self.deviances[value], path[max(new, max(path) + 1e-9)] = new**2, value
            if new > cutoff:
                # One more point, right by the crossing, makes the interpolation all but exact.
                guess = float(PchipInterpolator(*zip(*path.items(), strict=True))(cutoff))
                found, new = self._solve(position, guess, width / 3)
                self.deviances[self._value(found)], path[new] = new**2, self._value(found)
                return float(PchipInterpolator(*zip(*sorted(path.items()), strict=True))(cutoff))
            # A longer step has a weaker penalty, which a point that lags would follow even less.
            step *= np.clip(_SPACING / max(new - root, 1e-9), 0.5, 2) if has_followed else 0.5
            root = new
        if has_crossed:
            raise ModelError(
                f"The profile of {label!r} is too irregular to locate its "
                "limit. Use bootstrap, or compare fits with fixed= values."
            )
        return sign * math.inf
