"""Derivative tensors of a log-likelihood in its reported parameters."""

from collections.abc import Callable
from functools import cache, partial
from itertools import combinations_with_replacement, product

import jax
import numpy as np
from jax import Array

from choice_dists.estimators import linalg
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.objective import Objective, Problem

#: Maps the numbers of order - 1 parameters to the derivative (P,) of the gradient in them.
Column = Callable[[tuple[int, ...]], np.ndarray]


def _exact(problem: Problem, position: np.ndarray, free: np.ndarray, order: int) -> Column:
    pure, (values, jacobian) = problem.pure, problem.report(position)
    assert pure is not None
    slopes = linalg.pseudo_inverse(jacobian[free])

    def loglik(offset: Array) -> Array:
        # Each chord step makes one more derivative of the report's inverse exact.
        moved = position + slopes @ offset
        for _ in range(order - 1):
            moved += slopes @ (offset + values[free] - pure(moved).reported[free])
        return pure(moved).logliks.sum()

    def along(function: Callable, direction: Array, offset: Array) -> Array:
        return jax.jvp(function, (offset,), (direction,))[1]

    def column(offset: Array, directions: Array) -> Array:
        function = jax.grad(loglik)
        for direction in directions:
            function = partial(along, function, direction)
        return function(offset)

    zeros, axes = np.zeros(len(position)), np.eye(len(position))
    call = compile_closure(column, zeros, axes[[0] * (order - 1)])
    return lambda numbers: call(zeros, axes[list(numbers)])


def _differenced(
    problem: Problem,
    objective: Objective,
    position: np.ndarray,
    free: np.ndarray,
    steps: np.ndarray,
) -> Column:
    labels, values = np.array(problem.labels)[free], problem.report(position)[0][free]

    @cache
    def gradient(offset: tuple[int, ...]) -> np.ndarray:
        target = dict(zip(labels, values + steps * offset, strict=True))
        moved, missed = starts.locate(problem, position, target)
        slopes = linalg.pseudo_inverse(problem.report(moved)[1][free])
        return objective.evaluate(moved).score @ slopes * (np.nan if missed else 1)

    def column(numbers: tuple[int, ...]) -> np.ndarray:
        total = np.zeros(len(position))
        for signs in product((-1, 1), repeat=len(numbers)):
            offset = np.bincount(np.array(numbers, int), signs, len(position))
            total += np.prod(signs) * gradient(tuple(offset))
        return total / np.prod(2 * steps[list(numbers)])

    return column


def tensor(
    problem: Problem, name: str, position: np.ndarray, order: int, hessian: np.ndarray | None
) -> tuple[list[str], np.ndarray]:
    """Return the free labels, and the derivatives (P,) * order of the objective ``name``.

    A likelihood that needs numerical integration has its gradient differenced, in steps that
    the negative ``hessian`` scales.
    """
    jacobian = problem.report(position)[1]
    free = linalg.independent_rows(jacobian)
    if problem.pure is not None:
        column = _exact(problem, position, free, order)
    else:
        assert hessian is not None
        slopes = linalg.pseudo_inverse(jacobian[free])
        steps = 0.01 * (order - 1) / np.sqrt(np.abs(np.diag(slopes.T @ hessian @ slopes)))
        column = _differenced(problem, problem.objective(name), position, free, steps)
    result = np.zeros((len(position),) * order)
    for numbers in combinations_with_replacement(range(len(position)), order - 1):
        result[numbers] = column(numbers)
    # Every entry equals the one whose indices are in order.
    result = result[tuple(np.sort(np.indices(result.shape), axis=0))]
    return np.array(problem.labels)[free].tolist(), result
