"""Starting values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError, listing, suggestion
from choice_dists.estimators import linalg
from choice_dists.estimators.maximising.optimiser import LONGEST_STEP
from choice_dists.estimators.maximising.step_limits import compute_max_steps
from choice_dists.estimators.objective import Point, Problem
from choice_dists.estimators.sites import element_labels

type Start = Mapping[str, Any] | pd.Series

#: The SD of further starts for a coefficient behind a link function, in its longest steps.
_LINK_SPREAD = 3


def by_label(
    start: Mapping[str, Any], labels: list[str], argument: str = "start="
) -> dict[str, float]:
    """Spell out the user's values, which may hold whole arrays under a site's name."""
    values: dict[str, float] = {}
    for name, value in start.items():
        elements = dict(zip(element_labels(name, np.shape(value)), np.ravel(value), strict=True))
        if np.ndim(value) == 0 and name not in labels:
            elements = {label: value for label in labels if label.startswith(f"{name}[")}
        known = {label: float(x) for label, x in elements.items() if label in labels}
        if not known:
            raise ModelError(
                f"{argument} names {name!r}, which is not estimated. {suggestion(name, labels)}"
            )
        if not np.isfinite(list(known.values())).all():
            raise ModelError(f"The value of {name!r} in {argument} is not finite.")
        values |= known
    return values


def locate(
    problem: Problem, position: np.ndarray, values: Mapping[str, float]
) -> tuple[np.ndarray, list[str]]:
    """Move a position until its reported parameters have ``values``; list those that cannot.

    Gauss-Newton steps invert any parameterisation with the code that is already compiled.
    """
    if not values:
        return position, []
    rows = [list(problem.labels).index(label) for label in values]
    target, bounded = np.array(list(values.values())), problem.layout.bounded
    for _ in range(40):
        reported, jacobian = problem.report(position)
        gap = target - reported[rows]
        step = linalg.pseudo_inverse(jacobian[rows]) @ gap
        step = np.where(bounded, np.clip(step, -LONGEST_STEP / 2, LONGEST_STEP / 2), step)
        if np.allclose(step, 0, atol=1e-12 * (1 + np.abs(position))):
            break
        position = position + step
    missed = np.abs(gap) > 1e-6 * np.maximum(np.abs(target), np.abs(jacobian[rows]).max(1))
    return position, [label for label, miss in zip(values, missed, strict=True) if miss]


def _moved(
    problem: Problem, position: np.ndarray, given: Mapping[str, float]
) -> tuple[np.ndarray, list[str]]:
    """`locate` some values. The others stay where they are, unless they are tied to those."""
    moved, missed = locate(problem, position, problem.labelled(position) | dict(given))
    return locate(problem, position, given) if missed else (moved, [])


def position_at(problem: Problem, position: np.ndarray, at: Start) -> np.ndarray:
    """Move a position to the user's ``at=``, which may lie on a boundary."""
    if not isinstance(at, Mapping | pd.Series):
        raise ModelError("at= takes values by label, such as {'price': -1.0}.")
    given = by_label(dict(at), list(problem.labels), "at=")
    found, missed = _moved(problem, position, given)
    reach = dict(zip(problem.labels, np.abs(problem.report(position)[1]).max(1), strict=True))
    values = problem.labelled(found)
    if missed := [x for x in missed if not abs(values[x] - given[x]) < 1e-8 * reach[x]]:
        raise ModelError(
            f"In at=, {listing(missed)} are outside their range, or break a restriction."
        )
    return found


def inside(
    problem: Problem, positions: np.ndarray, centre: np.ndarray, hessian: np.ndarray
) -> np.ndarray:
    """Move to the model's start those coordinates of positions (..., P) that may lie on a bound.

    From there no gradient would lead back in. They are those that the ``hessian`` at ``centre``
    hardly notices, and those that are far from it.
    """
    far = ~(np.abs(np.diag(hessian)) > 0.1) | (np.abs(positions - centre) > 3)
    stuck = far & (problem.layout.bounded | np.isfinite(compute_max_steps(problem, centre)))
    return np.where(stuck, first_position(problem, {}), positions) if stuck.any() else positions


def first_position(problem: Problem, start: Mapping[str, Any]) -> np.ndarray:
    """Return the model's own start, with the user's values in place of those they name."""
    position, missed = locate(problem, problem.origin, problem.description.start)
    if missed:
        # A prior's support can rule out a data-driven value.
        feasible = {k: x for k, x in problem.description.start.items() if k not in missed}
        position = locate(problem, problem.origin, feasible)[0]
    if given := by_label(start, list(problem.labels)):
        position, missed = _moved(problem, position, given)
        if missed:
            raise ModelError(
                f"The starting values of {listing(missed)} are outside their range, or break a "
                "restriction."
            )
    # Functions such as NumPyro's Bernoulli log density have a wrong gradient at exactly zero.
    return np.where(
        position == 0, 1e-14 * np.random.default_rng(0).uniform(1, 2, len(position)), position
    )


def given(problem: Problem, start: Start | Sequence[Start] | None) -> list[Point]:
    """Evaluate the first objective at the user's starts, or at the model's own."""
    objective, each = problem.objectives[0], start if isinstance(start, Sequence) else [start]
    if not each or not all(x is None or isinstance(x, Mapping | pd.Series) for x in each):
        raise ModelError(
            "start= takes values by label, such as {'price': -1.0}, or a list of those."
        )
    positions = [first_position(problem, {} if x is None else dict(x)) for x in each]
    points = [objective.evaluate(position) for position in positions]
    for point in points:
        if not point.finite:
            raise ModelError(
                f"At the starting values, {objective.explain(point.position)}. "
                "Check the data, or give other values with start=."
            )
    return points


def scattered(problem: Problem, centre: Point, count: int, seed: int) -> list[Point]:
    """Draw further starts about a point, as far apart as one unit's data would allow."""
    if count <= 0:
        return []
    objective = problem.objectives[0]
    hessian = objective.curvature(centre, None).hessian if centre.outer is None else centre.outer
    size = 100 if problem.units is None else problem.units.weights.sum()
    spread = np.sqrt(size / np.abs(np.diag(hessian)))
    spread = np.where(problem.layout.bounded | ~np.isfinite(spread), 1.0, spread)
    # Behind a link function, local maxima lie several of the link's units apart.
    max_steps = compute_max_steps(problem, centre.position)
    spread = np.where(np.isfinite(max_steps), _LINK_SPREAD * max_steps, spread)
    points = []
    for jump in spread * np.random.default_rng(seed).normal(size=(count, len(spread))):
        trials = (objective.evaluate(centre.position + jump / 4**k) for k in range(20))
        points.append(next((point for point in trials if point.finite), centre))
    return points
