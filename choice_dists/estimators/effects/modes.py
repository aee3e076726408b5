"""Each unit's random effects at a fit, and the terms of its marginal log-likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.protocol import Group
from choice_dists.estimators.effects.integration import SAMPLING, Integrator
from choice_dists.estimators.objective import Point
from choice_dists.numerics.normal import log_density


@dataclass(frozen=True)
class Modes:
    """What the Laplace approximation says about the random effects.

    Attributes
    ----------
    table : pandas.DataFrame
        The ``mode`` and the conditional ``sd``, by group, level and effect.
    terms : pandas.DataFrame
        By unit: ``conditional``, ``density``, ``curvature``, ``correction`` and ``marginal``.
        It has a single row if the units are not independent.
    sites : dict of arrays
        The modes as site values.
    tails : pandas.DataFrame, optional
        By unit, the ``pareto_k`` of any importance weights, and the ``largest`` one's share.
    covariances : array of shape (N, d, d), optional
        Each unit's conditional covariance, for a formula model with one factor.
    """

    table: pd.DataFrame
    terms: pd.DataFrame
    sites: Mapping[str, np.ndarray]
    tails: pd.DataFrame | None = None
    covariances: Any = None


def index(group: str, levels: Sequence | pd.Index, effects: Sequence[str]) -> pd.MultiIndex:
    """Label a group's effects, level by level."""
    return pd.MultiIndex.from_product(
        [[group], list(levels), effects], names=["group", "level", "effect"]
    )


def table(
    group: str,
    levels: Sequence | pd.Index,
    effects: Sequence[str],
    modes: np.ndarray,
    moves: np.ndarray,
) -> pd.DataFrame:
    """Label modes (N, d), given their ``moves`` (n, N, d) along the roots of their covariance."""
    columns = {"mode": modes.ravel(), "sd": np.linalg.norm(moves, axis=0).ravel()}
    return pd.DataFrame(columns, index(group, levels, effects))


def group_table(
    group: Group, params: Mapping[str, float], modes: np.ndarray, moves: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Put standardised effects on their own scale, with units' covariances and log Jacobians."""
    root = np.broadcast_to(group.root(params), (*modes.shape, modes.shape[1]))
    scales, moves = np.diagonal(root, 0, 1, 2), np.einsum("nij,knj->kni", root, moves)
    labelled = table(
        group.name, group.levels, group.effects, np.einsum("nij,nj->ni", root, modes), moves
    )
    return (
        labelled,
        np.einsum("kni,knj->nij", moves, moves),
        np.log(np.where(scales > 0, scales, 1)).sum(1),
    )


def terms(
    index: pd.Index,
    conditional: np.ndarray,
    joint: np.ndarray,
    laplace: np.ndarray,
    marginal: np.ndarray,
) -> pd.DataFrame:
    """Tabulate the steps from the conditional log-likelihood to the marginal one."""
    steps = {
        "density": joint - conditional,
        "curvature": laplace - joint,
        "correction": marginal - laplace,
    }
    return pd.DataFrame({"conditional": conditional, **steps, "marginal": marginal}, index)


def tails(
    integrator: Integrator, checker: str, point: Point, index: pd.Index
) -> pd.DataFrame | None:
    """Describe units' weights, if the fit's log-likelihood came from importance sampling."""
    if not checker.startswith(SAMPLING):
        return None
    found = np.concatenate(integrator.tails(point.position))[integrator.order]
    return pd.DataFrame(found, index, ["pareto_k", "largest"])


def of_blocks(
    integrator: Integrator, group: Group, params: Mapping[str, float], checker: str, point: Point
) -> Modes:
    """Gather the modes of a model whose effects are standard normal, from its blocks."""
    modes, roots, joint, laplace = integrator.by_unit(
        point.position, lambda x: (x.modes.local.T, x.spread.local, x.log_joint, x.log_marginal)
    )
    labelled, covariances, log_jacobian = group_table(
        group, params, modes, np.moveaxis(roots, -1, 0)
    )
    conditional = joint - log_density(modes).sum(1)
    assert point.by_unit is not None
    steps = terms(group.levels, conditional, joint - log_jacobian, laplace, point.by_unit)
    site_values = {} if group.site is None else {group.site: modes}
    return Modes(
        labelled,
        steps,
        site_values,
        tails(integrator, checker, point, group.levels),
        covariances,
    )
