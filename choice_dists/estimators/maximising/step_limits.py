"""Limits on the optimizer's steps, for parameters whose likelihood levels off far away."""

import numpy as np

from choice_dists.estimators.objective import Problem


def compute_max_steps(problem: Problem, position: np.ndarray) -> np.ndarray:
    """Return each coordinate's longest step (P,) under the description's ``max_steps``, or inf."""
    by_label = problem.description.max_steps
    if not by_label:
        return np.full(len(position), np.inf)
    limits = np.array([by_label.get(label, np.inf) for label in problem.labels])
    jacobian = problem.report(position)[1]
    with np.errstate(divide="ignore"):
        return 1 / (np.abs(jacobian) / limits[:, None]).max(0)
