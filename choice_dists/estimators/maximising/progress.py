"""The best result of a fit so far, which it returns if ``max_seconds`` interrupts it."""

from dataclasses import dataclass, replace

import numpy as np

from choice_dists.estimators.maximising.refinement import Solution
from choice_dists.estimators.maximising.verdict import Verdict
from choice_dists.estimators.objective import Curvature, Objective, Point


@dataclass
class FitProgress:
    """The highest ``point`` of any ``objective``, and the best converged ``solution``, if any."""

    objective: Objective
    point: Point
    solution: Solution | None = None

    def record_point(self, objective: Objective, point: Point) -> None:
        """Keep ``point`` if it is the highest so far."""
        if point.value > self.point.value:
            self.objective, self.point = objective, point

    def record_solution(self, solution: Solution) -> None:
        """Keep a converged ``solution`` of a more accurate objective, or with a higher value."""
        previous = self.solution
        if solution.converged and (
            previous is None
            or solution.objective is not previous.objective
            or solution.point.value > previous.point.value
        ):
            self.solution = solution

    def make_interrupted_solution(self, max_seconds: float, label_count: int) -> Solution:
        """Return the best result as a solution that did not converge, and say why."""
        stopped = f"The fit did not converge: it stopped at max_seconds={max_seconds:g}"
        remedy = "Raise max_seconds, or continue with start=fit.params."
        if self.solution is not None and (verdict := self.solution.verdict) is not None:
            message = (
                f"{stopped}. The estimates maximize the likelihood ({self.solution.objective.name})"
                f", but accuracy checks or further starts remained. {remedy}"
            )
            verdict = Verdict(False, verdict.irregular, (message, *verdict.problems))
            return replace(self.solution, verdict=verdict)
        message = (
            f"{stopped}. The estimates are the highest point reached, and have no standard "
            f"errors. {remedy}"
        )
        unknown = np.full((len(self.point.position),) * 2, np.nan)
        verdict = Verdict(False, np.ones(label_count, bool), (message,))
        curvature = Curvature(unknown, unknown, None)
        return Solution(self.objective, self.point, curvature, verdict, self.objective, self.point)
