"""Decide whether a stationary point is a proper maximum, and name what is wrong with it."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np

from choice_dists.core.errors import listing
from choice_dists.estimators import linalg
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.maximising.boundary import Boundary
from choice_dists.estimators.maximising.optimiser import ITERATION_LIMIT, Optimum
from choice_dists.estimators.maximising.step_limits import compute_max_steps
from choice_dists.estimators.objective import SIMULATED, Objective, Point, Problem

#: How far to look to each side, in standard errors.
_PROBES = tuple(0.2 / 8**power for power in range(5))
#: The same for a likelihood whose values jump at kinks.
_KINKED_PROBE = 1.5
#: A probe means something only if it is this many times longer than the remaining Newton step.
_PROBE_MARGIN = 20
#: The least eigenvalue of the scores' correlation matrix that differencing errors cannot cause.
_FULL_RANK = 1e-7
#: A unit whose log-likelihood is this close to zero is predicted with certainty.
_CERTAIN_LOGLIK = 1e-7
#: A coefficient this many of its longest steps from the start has left its link's useful range.
_FAR_LINK_STEPS = 8
#: A scaled Hessian with a smaller eigenvalue may be singular up to differencing errors. It is, if
#: the least eigenvalue of the scores' correlation matrix is smaller still, by the second factor.
_ILL_CONDITIONED, _SINGULAR_RATIO = 1e-3, 1e-4
_LINK_BOUNDARY = "where a parameter of the rule reaches an end of its range"
_BOUNDARY = "such as an SD of zero or a singular covariance matrix"
_PRIOR = "give it an informative prior and use fit_map"
_EDGE_REMEDY = (
    "The maximum may lie on an edge of the valid parameters, as where two thresholds meet. "
    "Simplify or constrain that part of the model, or try other values of start=."
)


class Shape(IntEnum):
    """How the objective changes along a line: it falls on both sides, on one, or on neither."""

    PEAK = 0
    SLOPE = 1
    FLAT = 2


@dataclass(frozen=True)
class Verdict:
    """What can be said of an optimum.

    Attributes
    ----------
    converged : bool
        True also on a boundary, where the likelihood does have its maximum.
    irregular : boolean array of shape (k,)
        The reported parameters that have no standard error.
    problems : tuple of str
    may_be_local : bool
        Whether the point is on a plateau, from which other starts may find a higher maximum.
    """

    converged: bool
    irregular: np.ndarray
    problems: tuple[str, ...]
    may_be_local: bool = False


def _classify_direction(
    objective: Objective, point: Point, step: np.ndarray, remaining_step: float, is_singular: bool
) -> Shape:
    """Compare the fall on each side of ``point`` with what the Hessian predicts.

    ``step`` (P,) is one standard error long, and ``remaining_step`` is the distance to the exact
    stationary point in standard errors. If the Hessian ``is_singular``, its curvature along
    ``step`` is rounding error, which the falls may match by chance.
    """

    @cache
    def compute_fall_ratios(distance: float) -> np.ndarray:
        """Return the falls on both sides over the predicted one, in increasing order."""
        trials = [objective.evaluate(point.position + x * step) for x in (-distance, distance)]
        falls = point.value - np.array([trial.value for trial in trials])
        return np.sort(np.nan_to_num(falls / (distance**2 / 2), nan=1e9))

    def is_quadratic(distance: float) -> bool:
        # Leaving a curved ridge can look like a peak at one distance, but not at two.
        low = compute_fall_ratios(distance)[0]
        return 0.25 < low < 4 and 0.5 < compute_fall_ratios(distance / 8).mean() < 2

    # The fall has to stand out from the values' roughness.
    low, high = compute_fall_ratios(_KINKED_PROBE if objective.precision.kinked else _PROBES[0])
    if objective.precision.kinked:
        if low > 0.25:
            return Shape.PEAK
    elif not is_singular:
        # A weak maximum is quadratic only close by. So is any function within the remaining step.
        rounding_step = math.sqrt(np.spacing(1 + abs(point.value)))
        shortest = _PROBE_MARGIN * max(remaining_step, 8 * rounding_step)
        closer = [distance for distance in _PROBES[1:] if distance > shortest]
        if any(map(is_quadratic, [_PROBES[0], *closer])):
            return Shape.PEAK
    return Shape.SLOPE if low <= 0.25 and high > 1 else Shape.FLAT


def _has_more_units_than_parameters(problem: Problem) -> bool:
    units = problem.units
    return units is not None and int(np.count_nonzero(units.weights)) > len(problem.origin)


def _classify_functions(
    objective: Objective,
    problem: Problem,
    optimum: Optimum,
    gradients: np.ndarray,
    free: np.ndarray,
) -> np.ndarray:
    """Return the `Shape` of the profile of each function with ``gradients`` (n, P).

    Only the ``free`` coordinates (P,) move.
    """
    shapes = np.full(len(gradients), Shape.PEAK)
    if not free.any():
        return shapes
    hessian, prior, scores = optimum.curvature
    block = np.ix_(free, free)
    root = np.zeros((len(free), free.sum()))
    root[free] = linalg.inverse_root(hessian[block])
    whitened = gradients @ root
    norms = np.linalg.norm(whitened, axis=1, keepdims=True)
    steps = whitened / np.where(norms > 0, norms, 1) @ root.T
    # Where the likelihood is flat or only levels off, the scores vanish faster than the
    # curvature. So ordinary fits need no probing.
    doubtful = norms[:, 0] > 0
    is_singular = False
    variance = optimum.point.outer
    if scores is not None and problem.units is not None:
        variance = linalg.weighted_outer(scores, problem.units.weights)
    if variance is not None and np.isfinite(variance).all():
        variance = variance + prior
        least, least_variance = (linalg.spectrum(x[block])[1][0] for x in (hessian, variance))
        has_small_scores = np.sum(steps @ variance * steps, axis=1) < 0.05
        is_singular = _has_more_units_than_parameters(problem) and bool(
            least < _ILL_CONDITIONED and least_variance < _SINGULAR_RATIO * abs(least)
        )
        if is_singular:
            # The functions that the scores' null space moves.
            score_errors = np.linalg.norm(
                gradients[:, free] @ linalg.inverse_root(variance[block]), axis=1
            )
            doubtful &= has_small_scores | (score_errors > 10 * norms[:, 0])
        # A few units give a singular variance too, but then the Hessian is sound.
        elif least > 0.01 or min(least, least_variance) > 1e-9:
            doubtful &= has_small_scores
    # A coefficient often lies along the same line as its coordinate.
    _, first, same = np.unique(steps[doubtful].astype(np.float32), True, True, axis=0)
    remaining_step = float(np.linalg.norm(optimum.point.gradient @ root))
    distinct = [
        _classify_direction(objective, optimum.point, step, remaining_step, is_singular)
        for step in steps[doubtful][first]
    ]
    shapes[doubtful] = np.array(distinct, int)[same]
    return shapes


def explain_edge(problem: Problem, position: np.ndarray, start: np.ndarray) -> str | None:
    """Name the parameters so near a bound that their coordinates hardly move them."""
    jacobian = problem.report(position)[1]
    reach = np.linalg.norm(jacobian, axis=0) / np.linalg.norm(problem.report(start)[1], axis=0)
    if not (edge := problem.layout.bounded & (reach < 0.02)).any():
        return None
    return (
        "It was nearing a boundary of "
        f"{listing(np.array(problem.labels)[jacobian[:, edge].any(1)])}, {_BOUNDARY}. The data "
        f"say little about that part: simplify it, or {_PRIOR}."
    )


def _explain_failure(
    objective: Objective, problem: Problem, optimum: Optimum, start: np.ndarray
) -> str:
    """Say where a fit that is not stationary was heading."""
    labels, point = np.array(problem.labels), optimum.point
    message = f"The fit did not converge: {optimum.failure}."
    if edge := explain_edge(problem, point.position, start):
        return f"{message} {edge}"
    jacobian = problem.report(point.position)[1]
    if np.isfinite(optimum.curvature.hessian).all():
        whitened = jacobian @ (root := linalg.inverse_root(optimum.curvature.hessian))
        moves = np.abs(whitened @ (point.gradient @ root)) / np.linalg.norm(whitened, axis=1)
        message += (
            f" Furthest from a smooth maximum is {str(labels[np.nan_to_num(moves).argmax()])!r}."
        )
    if optimum.failure == ITERATION_LIMIT:
        return f"{message} Raise max_iterations, or try other values of start=."
    if objective.name == "Laplace":
        return f"{message} Laplace's surface can be rough: try integration='auto', or start=."
    return f"{message} {_EDGE_REMEDY}"


def _is_concave(hessian: np.ndarray) -> bool:
    return bool(np.isfinite(hessian).all() and linalg.spectrum(hessian)[1][0] > 0)


def report_failure(
    objective: Objective, problem: Problem, optimum: Optimum, start: np.ndarray
) -> Verdict:
    """Describe a fit that began at ``start`` and is not stationary."""
    irregular = np.full(len(problem.labels), not _is_concave(optimum.curvature.hessian))
    return Verdict(False, irregular, (_explain_failure(objective, problem, optimum, start),))


def _is_identified(objective: Objective, problem: Problem, start: np.ndarray) -> bool | None:
    """Return whether the units' scores have full rank near ``start``, or None if too few to tell.

    Along a ridge of equivalent parameters every score is zero, at every position. Information
    that is lost only at the estimates has another cause.
    """
    if problem.units is None or not _has_more_units_than_parameters(problem):
        return None
    point = objective.evaluate(start)
    # The start itself may be symmetric, so a random position nearby is tried too.
    for trial in (point, *starts.scattered(problem, point, 1, seed=0)):
        information = trial.outer
        if information is None and (scores := objective.curvature(trial, None).scores) is not None:
            information = linalg.weighted_outer(scores, problem.units.weights)
        if information is None:
            return None
        if np.isfinite(information).all() and linalg.spectrum(information)[1][0] > _FULL_RANK:
            return True
    return False


def _is_separated(problem: Problem, point: Point) -> bool:
    """Return whether diverging estimates are due to outcomes that are predicted perfectly."""
    if problem.description.divergence is not None:
        return problem.description.divergence == "separation"
    if problem.units is None or point.by_unit is None:
        return False
    logliks = point.by_unit[problem.units.weights > 0]
    return bool(-_CERTAIN_LOGLIK < logliks.max() <= 0)


def _find_held_parameters(
    jacobian: np.ndarray, hessian: np.ndarray, held: np.ndarray
) -> np.ndarray:
    """Mark the reported parameters (k,) that the ``held`` coordinates (P,) mostly determine."""
    if held.all():
        return np.ones(len(jacobian), bool)
    root = linalg.inverse_root(hessian[np.ix_(~held, ~held)])
    free_errors = np.linalg.norm(jacobian[:, ~held] @ root, axis=1)
    return np.abs(jacobian[:, held]).max(1, initial=0) > 0.1 * free_errors


def _describe_boundary(labels: np.ndarray, example: str) -> str:
    return (
        f"The maximum is on a boundary of {listing(labels)}, {example}. The standard errors "
        "hold the boundary fixed, and diagnostics.profile gives intervals. Simplify that part "
        f"of the model, or {_PRIOR}."
    )


def _describe_divergence(labels: np.ndarray, is_separated: bool) -> str:
    cause = "the data are perfectly separated" if is_separated else "it has no finite maximum"
    return (
        f"The likelihood keeps rising with the size of {listing(labels)}: {cause}. "
        f"Drop or fix that term, or {_PRIOR}."
    )


def _describe_flatness(labels: np.ndarray, is_identified: bool | None) -> str:
    if is_identified is False:
        return (
            f"The likelihood is flat in {listing(labels)}: not identified. Drop or fix a "
            f"parameter, or {_PRIOR}."
        )
    return (
        f"The likelihood is flat in {listing(labels)} at these estimates. Try starts=, drop or "
        f"fix a parameter, or {_PRIOR}."
    )


def judge(
    objective: Objective, problem: Problem, optimum: Optimum, boundary: Boundary, start: np.ndarray
) -> Verdict:
    """Examine a stationary point, given its ``boundary`` and the interior position ``start``."""
    labels, hessian, point = np.array(problem.labels), optimum.curvature.hessian, optimum.point
    jacobian, bounded = problem.report(point.position)[1], problem.layout.bounded
    gradients = np.vstack([jacobian, np.eye(len(hessian))])
    shapes = _classify_functions(objective, problem, optimum, gradients, ~boundary.held)
    reported, coordinates = np.split(shapes, [len(labels)])
    irregular = reported != Shape.PEAK
    if boundary.held.any():
        irregular |= _find_held_parameters(jacobian, hessian, boundary.held)

    edge = boundary.held | ((coordinates == Shape.SLOPE) & bounded)
    moved_by_edge = (jacobian[:, edge] != 0).any(1)
    on_boundary = irregular & moved_by_edge
    # An SD at zero leaves its correlations undefined, which is part of that boundary.
    if edge.any() and not ((coordinates != Shape.PEAK) & ~bounded).any():
        on_boundary = irregular
    flat = (reported == Shape.FLAT) & ~on_boundary
    diverging = (reported == Shape.SLOPE) & ~on_boundary

    if (
        objective.precision == SIMULATED
        and flat.any()
        and (near := explain_edge(problem, point.position, start))
    ):
        message = f"The simulated likelihood is too rough to confirm a maximum. {near}"
        return Verdict(False, np.ones(len(labels), bool), (message,))

    is_identified = _is_identified(objective, problem, start) if flat.any() else None
    is_separated = _is_separated(problem, point)
    diverges_to_boundary = problem.description.divergence == "boundary"
    # Far along a diverging direction the likelihood is flat, and so it is in what that cancels.
    distances = np.abs(point.position - start) / compute_max_steps(problem, start)
    is_far = distances[coordinates == Shape.FLAT].max(initial=0) > _FAR_LINK_STEPS
    if is_identified is not False and (
        diverging.any() or is_far or (is_identified and is_separated)
    ):
        diverging, flat = diverging | flat, np.zeros_like(flat)

    # A boundary that is no bounded coordinate's is that of a link function.
    link_boundary = on_boundary & ~(jacobian[:, bounded] != 0).any(1) & diverges_to_boundary
    link_boundary |= diverging & diverges_to_boundary
    on_boundary = on_boundary & ~link_boundary
    problems = []
    if on_boundary.any() or (edge.any() and not link_boundary.any()):
        names = labels[on_boundary if on_boundary.any() else moved_by_edge]
        problems.append(_describe_boundary(names, _BOUNDARY))
    if link_boundary.any():
        problems.append(_describe_boundary(labels[link_boundary], _LINK_BOUNDARY))
    elif diverging.any():
        problems.append(_describe_divergence(labels[diverging], is_separated))
    if flat.any():
        problems.append(_describe_flatness(labels[flat], is_identified))
    if not problems and not _is_concave(hessian):
        message = "The Hessian is not negative definite, so this is no proper maximum. Try starts=."
        return Verdict(False, np.ones(len(labels), bool), (message,))
    converged = not flat.any() and (diverges_to_boundary or not diverging.any())
    may_be_local = flat.any() or link_boundary.any() or (diverging.any() and not is_separated)
    return Verdict(bool(converged), irregular, tuple(problems), bool(may_be_local))
