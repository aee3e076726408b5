"""A damped quasi-Newton method that stops only where the true curvature confirms a maximum.

Steps start from the outer product of the scores or from a Hessian, so they do not depend on
the parameters' units. SciPy's methods cannot be refreshed that way, and need several times
as many evaluations.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from choice_dists.estimators import linalg
from choice_dists.estimators.objective import Curvature, Objective, Point

#: The longest step on the log or logit scale of a bounded parameter.
LONGEST_STEP = 2.0
ITERATION_LIMIT = "it reached max_iterations"
#: A step this small, in standard errors, may be lost in rounding.
_ROUNDING_TOLERANCE = 1e-3
#: Within this many standard errors of the optimum, the curvature hardly changes.
_NEAR = 3.0
#: A likelihood whose noise moves the optimum this many standard errors will be replaced.
_NOISY = 0.5
#: A bounded coordinate with a smaller gradient has at most this much log-likelihood left to gain.
#: An SD is then about 1e-4 of its scale, and further steps would only lose precision.
_NEGLIGIBLE_GAIN = 1e-7
#: A bounded coordinate with less curvature is within about 0.02 standard errors of its bound.
_WEAK_CURVATURE = 1e-3
#: A long run of steps from the true Hessian that gains less is following a ridge to infinity.
_STALLED_GAIN = 1e-5
#: The fewest steps of such a run.
_STALLED_STEPS = 10


@dataclass(frozen=True)
class Optimum:
    """Where the optimiser stopped.

    Attributes
    ----------
    point : Point
    curvature : Curvature
    failure : str, optional
        Why the point is not stationary, if it is not.
    """

    point: Point
    curvature: Curvature
    failure: str | None


def _updated(matrix: np.ndarray, before: Point, after: Point) -> np.ndarray:
    """Correct a curvature by a BFGS update, so that it explains the last change of gradient."""
    step, fall = after.position - before.position, before.gradient - after.gradient
    pushed = matrix @ step
    if not step @ fall > 1e-8 * (step @ pushed) > 0:
        return matrix
    return (
        matrix + np.outer(fall, fall / (step @ fall)) - np.outer(pushed, pushed / (step @ pushed))
    )


def _capped(step: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    return step / max(1, np.abs(step[bounded]).max(initial=0) / LONGEST_STEP)


def get_weak_curvature(objective: Objective) -> float:
    """Return the curvature below which a bounded coordinate may be at its bound."""
    return max(_WEAK_CURVATURE, 10 * _get_negligible_gain(objective))


def _get_negligible_gain(objective: Objective) -> float:
    return max(_NEGLIGIBLE_GAIN, objective.precision.tolerance**2)


def hold_coordinates(objective: Objective, matrix: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Decouple the ``held`` coordinates (P,) of a curvature ``matrix`` (P, P) from the others.

    That is the matrix's limit at a bound, where the computed cross terms are rounding error.
    """
    if not held.any():
        return matrix
    diagonal = np.fmax(np.abs(np.diag(matrix)), _get_negligible_gain(objective))
    return np.where(held | held[:, None], np.diag(diagonal), matrix)


def _compute_step(matrix: np.ndarray, gradient: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """Return a damped Newton step (P,) that moves no bounded coordinate over `LONGEST_STEP`."""
    # This is Newton's method in the parameter itself rather than in its logarithm,
    # where a step toward a bound would be unlimited.
    damped = matrix + np.diag(bounded * np.abs(gradient) / LONGEST_STEP)
    step = linalg.inverse(damped) @ gradient
    # Near a bound one coordinate's step can be huge. Scaling the whole step would stop the others.
    is_weak = bounded & (np.diag(damped) < 1)
    for _ in range(3):
        excess = np.where(is_weak, np.abs(step) / LONGEST_STEP - 1, 0).clip(0)
        if not excess.any():
            break
        damped = damped + np.diag(np.diag(damped) * excess)
        step = linalg.inverse(damped) @ gradient
    return _capped(step, bounded)


def _leave_saddle(
    objective: Objective, point: Point, hessian: np.ndarray, bounded: np.ndarray
) -> Point | None:
    """Move along a direction of upward curvature, if there is one that gains anything."""
    scale, values, vectors = linalg.spectrum(hessian)
    if values[0] > -1e-6:
        return None
    step = _capped(vectors[:, 0] / scale / math.sqrt(-values[0]), bounded)
    for length in (1.0, -1.0, 0.1, -0.1):
        trial = objective.evaluate(point.position + length * step)
        if trial.finite and trial.value > point.value + 1e-8:
            return trial
    return None


def newton_length(gradient: np.ndarray, matrix: np.ndarray) -> float:
    """Return the length of the Newton step, which bounds every estimate's move in its errors."""
    return float(np.linalg.norm(gradient @ linalg.inverse_root(matrix)))


@dataclass
class Optimiser:
    """Climbs objectives over one parameter space, within the user's limits.

    Attributes
    ----------
    bounded : boolean array of shape (P,)
    tolerance : float
        The remaining step, in standard errors, at which to stop.
    max_iterations : int
        For each climb.
    watch : callable, optional
        Is shown every step.
    max_steps : array of shape (P,) or float
        Each coordinate's longest step, besides `LONGEST_STEP` for bounded ones.
    iterations : int
        The steps taken so far.
    """

    bounded: np.ndarray
    tolerance: float
    max_iterations: int
    watch: Callable[[Objective, Point], None] | None = None
    max_steps: np.ndarray | float = math.inf
    iterations: int = 0
    _obstacle: np.ndarray | None = None

    @property
    def saturable(self) -> np.ndarray:
        """The coordinates (P,) that are bounded, or lie behind a link function."""
        return self.bounded | np.isfinite(self.max_steps)

    def _tolerance(self, objective: Objective) -> float:
        return max(self.tolerance, objective.precision.tolerance)

    def _find_saturated(self, point: Point, matrix: np.ndarray, limit: float) -> np.ndarray:
        """Mark the `saturable` coordinates (P,) that have less than ``limit`` left to gain."""
        is_flat = (np.abs(point.gradient) < limit) & (np.abs(np.diag(matrix)) < 10 * limit)
        return self.saturable & is_flat

    def _line_search(self, objective: Objective, point: Point, step: np.ndarray) -> Point | None:
        """Shorten a step until it gains enough."""
        slope, length, self._obstacle = point.gradient @ step, 1.0, None
        rounding = 1e-13 * (1 + abs(point.value))
        for _ in range(30):
            trial = objective.evaluate(point.position + length * step)
            gain, expected = trial.value - point.value, length * slope
            if max(expected, abs(gain)) < objective.precision.roughness:
                gain = (expected + length * trial.gradient @ step) / 2
            if trial.finite and gain >= 1e-4 * expected - rounding:
                return trial
            if not trial.finite:
                self._obstacle = trial.position
            if expected < max(rounding, objective.precision.tolerance**2 / 4):
                break
            length *= np.clip(expected / (2 * (expected - gain)), 0.1, 0.5) if trial.finite else 0.1
        return None

    def climb(
        self,
        objective: Objective,
        point: Point,
        matrix: np.ndarray | None,
        steps: int,
        *,
        roughly: bool = False,
    ) -> tuple[Point, np.ndarray, int]:
        """Take up to ``steps`` quasi-Newton steps from the curvature ``matrix``, unverified.

        Without a matrix, the scores' outer product leads until the optimum is near.
        ``roughly`` stops at a step that a very noisy likelihood cannot tell from its noise.
        Returns the last point, the curvature that the steps have learned, and their number.
        """
        far = matrix is None
        current = point.outer if matrix is None else matrix
        if current is None:
            current, far = linalg.positive(objective.curvature(point, None).hessian), False
        for taken in range(steps):
            held = self._find_saturated(point, current, _get_negligible_gain(objective))
            # The curvature that steps have learned can stay large long after a bound is reached.
            held |= self.saturable & (np.abs(point.gradient) < _NEGLIGIBLE_GAIN)
            current = hold_coordinates(objective, current, held)
            gradient = np.where(held, 0, point.gradient)
            remaining = newton_length(gradient, current)
            noise = (
                newton_length(point.noise, current) if roughly and point.noise is not None else 0
            )
            enough = noise if noise > _NOISY else self._tolerance(objective)
            if remaining < enough:
                return point, current, taken
            damped = current + np.diag(np.abs(gradient) / self.max_steps)
            step = _compute_step(damped, gradient, self.bounded)
            step /= max(1, np.max(np.abs(step) / self.max_steps))
            following = self._line_search(objective, point, step)
            if following is None:
                return point, current, taken
            far = far and remaining > _NEAR
            current = _updated(following.outer if far else current, point, following)  # type: ignore[arg-type]
            point, self.iterations = following, self.iterations + 1
            if self.watch is not None:
                self.watch(objective, point)
        return point, current, steps

    def _has_left(self, objective: Objective, move: np.ndarray, curvature: Curvature) -> bool:
        """Tell whether a move is long enough to change the curvature."""
        length = math.sqrt(move @ linalg.positive(curvature.hessian) @ move)
        near = min(_ROUNDING_TOLERANCE, 10 * self._tolerance(objective))
        return max(length, np.abs(move[self.bounded]).max(initial=0)) > near

    def maximise(
        self,
        objective: Objective,
        point: Point,
        matrix: np.ndarray | None = None,
        max_iterations: int | None = None,
    ) -> Optimum:
        """Climb from ``point`` until the true curvature confirms a maximum, or a limit is hit."""
        left = (
            self.max_iterations
            if max_iterations is None
            else min(max_iterations, self.max_iterations)
        )
        exact, anchor = None, point.position
        while True:
            taken, initial_value = 0, point.value
            if matrix is not None or point.outer is not None:
                # Without an outer product, the first curvature was taken far from the optimum.
                patience = left if point.outer is not None else 5 + len(self.bounded)
                steps = min(left, patience, objective.patience)
                point, matrix, taken = self.climb(objective, point, matrix, steps)
            left -= taken
            stuck = exact is not None and taken == 0
            stalled = exact is not None and taken >= _STALLED_STEPS
            if exact is None or self._has_left(objective, point.position - anchor, exact):
                exact, anchor = objective.curvature(point, matrix), point.position
            if not np.isfinite(exact.hessian).all():
                return Optimum(point, exact, "the Hessian is not finite")
            # Rounding error can stop the line search before a bound has quite been reached.
            limit = get_weak_curvature(objective) / 10 if stuck else _get_negligible_gain(objective)
            held = self._find_saturated(point, exact.hessian, limit)
            hessian = hold_coordinates(objective, exact.hessian, held)
            matrix = linalg.positive(hessian)
            remaining = newton_length(np.where(held, 0, point.gradient), matrix)
            tolerance = self._tolerance(objective)
            if stuck:
                tolerance = max(tolerance, _ROUNDING_TOLERANCE, 3 * objective.precision.tolerance)
            if stalled and point.value - initial_value < _STALLED_GAIN:
                tolerance = max(tolerance, math.sqrt(_STALLED_GAIN))
            if remaining < tolerance:
                escape = _leave_saddle(objective, point, hessian, self.bounded)
                if escape is None:
                    return Optimum(point, exact, None)
                if left > 0:
                    point, exact, left = escape, None, left - 1
                    continue
            if left <= 0:
                return Optimum(point, exact, ITERATION_LIMIT)
            if stuck and self._obstacle is not None:
                return Optimum(
                    point, exact, f"one step further, {objective.explain(self._obstacle)}"
                )
            if stuck:
                return Optimum(point, exact, "no step gains anything, as at a kink or an edge")
