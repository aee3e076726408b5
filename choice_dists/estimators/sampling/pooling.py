"""Coordinates in which a formula model's random effects are nearly independent standard normals.

Each unit's likelihood is summarised as a normal one. Combined with the population's current
distribution, that predicts the mean and the spread of its effects. So a well-measured unit is
in effect centred, one with few data is non-centred, and both adjust as an SD nears zero.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.estimators import linalg
from choice_dists.estimators.objective import Problem


def _normal(precision: Array, pull: Array, standard: Array) -> tuple[Array, Array]:
    """Draw (d, N) from precisions (d, d, N) and their products with the means; add the log scale.

    Eliminating one effect at a time is much faster than N small factorisations.
    """
    pivot, ratios = precision[0, 0], precision[1:, 0] / precision[0, 0]
    first, log_scale = pull[0] / pivot + standard[0] / jnp.sqrt(pivot), -jnp.log(pivot) / 2
    if len(pull) == 1:
        return first[None], log_scale
    rest, more = _normal(
        precision[1:, 1:] - ratios[:, None] * precision[0, 1:],
        pull[1:] - ratios * pull[0],
        standard[1:],
    )
    return jnp.concatenate([(first - (ratios * rest).sum(0))[None], rest]), log_scale + more


class Pooling(NamedTuple):
    """Log-likelihoods u'(pull + drift (θ - centre)) - u' information u / 2 of units' effects u.

    Attributes
    ----------
    information : array of shape (d, d, N)
    pull : array of shape (d, N)
    drift : array of shape (P, d, N)
    centre : array of shape (P,)
    """

    information: np.ndarray
    pull: np.ndarray
    drift: np.ndarray
    centre: np.ndarray

    @classmethod
    def fit(cls, problem: Problem, centre: np.ndarray, precision: np.ndarray | None) -> Pooling:
        """Expand about each unit's mode at ``centre``.

        Given the position's ``precision`` (P, P), also follow the modes for an SD to each side.
        """
        (group,), expand = problem.description.groups, problem.expand_effects
        assert expand is not None

        def root_at(position: np.ndarray) -> np.ndarray:
            return group.root(dict(zip(problem.labels, problem.report(position)[0], strict=True)))

        (modes, precisions), root = map(np.nan_to_num, expand(centre)), root_at(centre)
        inverse, (values, vectors) = np.linalg.pinv(root), np.linalg.eigh(precisions)
        known = inverse.mT @ vectors * np.sqrt(np.maximum(values - 1, 0))[:, None]
        # A likelihood that slopes without curving levels off somewhere, so it is held back.
        slopes = inverse.mT @ modes[..., None]
        information = known @ known.mT + slopes**2 * np.eye(modes.shape[1]) / 2
        to_pull = information @ root + inverse.mT

        def pull(modes: np.ndarray) -> np.ndarray:
            return np.einsum("nij,nj->in", to_pull, np.nan_to_num(modes))

        drift = np.zeros((len(centre), *modes.T.shape))
        # The likelihood of the effects themselves does not depend on their covariance.
        moving = np.flatnonzero(
            [np.array_equal(root_at(x), root) for x in centre + np.eye(len(centre)) / 10]
        )
        if precision is not None and len(moving):
            axes = linalg.inverse_root(precision[np.ix_(moving, moving)])
            steps = axes.T @ np.eye(len(centre))[moving]
            changes = [pull(expand(centre + x)[0] - expand(centre - x)[0]) for x in steps]
            drift[moving] = np.tensordot(np.linalg.inv(2 * axes).T, np.array(changes), 1)
        return cls(information.transpose(1, 2, 0), pull(modes), drift, centre)

    def effects(self, position: Array, root: Array, whitened: Array) -> tuple[Array, Array]:
        """Map ``whitened`` (d, N) to standard normal effects; also return the log Jacobian.

        ``root`` is that of the population's covariance (d, d), or of each unit's (N, d, d).
        """
        size = len(whitened)
        root = jnp.moveaxis(root.reshape(-1, size, size), 0, -1)
        pull = self.pull + jnp.tensordot(position - self.centre, self.drift, 1)
        known = (self.information[:, :, None] * root).sum(1)
        precision = np.eye(size)[..., None] + (root[:, :, None] * known[:, None]).sum(0)
        effects, log_scale = _normal(precision, (root * pull[:, None]).sum(0), whitened)
        return effects, log_scale.sum()
