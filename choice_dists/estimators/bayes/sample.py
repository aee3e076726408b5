"""Draws as arrays: positions, site values, labelled parameters and random effects."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError, check_count
from choice_dists.estimators import linalg, sites
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.effects import modes
from choice_dists.estimators.preparation import prepared
from choice_dists.estimators.sampling.blockwise import effects_at
from choice_dists.estimators.sampling.pooling import Pooling

#: No array of draws by observations holds more values than this.
_MOST_VALUES = 50_000_000


class Sample:
    """S draws, chain after chain.

    Attributes
    ----------
    program : Program
    chains : int
    positions : array of shape (S, P)
    values : dict of arrays of shape (S, ...)
        The program's parameters and deterministic sites.
    table : pandas.DataFrame of shape (S, k)
        By label.
    sampled : dict from group to array of shape (S, N, d)
        The standard normal effects that were drawn along with the parameters.
    """

    def __init__(
        self,
        program: Program,
        positions: np.ndarray,
        chains: int,
        effects: np.ndarray | None = None,
    ) -> None:
        self.program, self.positions, self.chains = program, positions, chains
        self.values, description = program.values(positions), program.description
        self.sampled = {
            x.name: self.values[x.site] if effects is None else effects  # type: ignore[index]
            for x in description.groups
            if effects is not None or x.site in self.values
        }
        names = description.labels or program.outline.reported
        columns = [self.values[name].reshape(len(positions), -1) for name in names]
        labels = [
            x for name in names for x in sites.element_labels(name, self.values[name].shape[1:])
        ]
        table = pd.DataFrame(
            np.hstack(columns), columns=pd.Index(labels, name="parameter"), dtype=float
        )
        # Entries such as the ones of a correlation matrix are not parameters.
        varies = np.ptp(table.to_numpy(), axis=0) > 1e-14 * table.abs().max()
        self.table = table if description.labels or not varies.any() else table.loc[:, varies]

    def pick(self, count: int | None, size: int = 1) -> np.ndarray:
        """Choose evenly spaced draws (chains, m): about ``count``, if ``size`` values each fit."""
        if count is not None:
            check_count("draws", count, 1)
        everything = np.arange(len(self.positions)).reshape(self.chains, -1)
        wanted = min(count or everything.size, everything.size, _MOST_VALUES // size)
        each = max(1, -(-wanted // self.chains))
        return everything[:, np.arange(each) * everything.shape[1] // each]

    def _approximate_effects(self) -> np.ndarray:
        """Draw each unit's effects (S, N, d) from a normal about their mode."""
        terms = self.program.description.terms
        if terms is None or terms.conditional is None:
            raise ModelError("These draws have no random effects. Use fit_nuts, or the fit itself.")
        centre, covariance = self.positions.mean(0), np.atleast_2d(np.cov(self.positions.T))
        # Following costly modes along every axis would change little.
        precision = linalg.inverse(covariance) if terms.conditional.sampled else None
        with prepared(*self.program.setting.asking(conditional=True)) as problem:
            pooling = Pooling.fit(problem, centre, precision)
            whitened = np.random.default_rng(0).normal(
                size=(len(self.positions), pooling.pull.size)
            )
            return effects_at(problem, pooling, np.hstack([self.positions, whitened]))

    @cached_property
    def effects(self) -> Mapping[str, np.ndarray]:
        """Each group's effects (S, N, d), as deviations from the population's mean."""
        result, rows = {}, self.table.to_dict("records")
        for group in self.program.description.groups:
            standard = self.sampled[group.name] if self.sampled else self._approximate_effects()
            result[group.name] = np.stack(
                [
                    (group.root(row) @ x[..., None])[..., 0]
                    for row, x in zip(rows, standard, strict=True)
                ]  # type: ignore[arg-type]
            )
        return result

    @cached_property
    def effect_index(self) -> pd.MultiIndex:
        """The group, the level and the name of every effect."""
        groups = self.program.description.groups
        first, *others = (modes.index(x.name, x.levels, x.effects) for x in groups)
        return first.append(others)

    def each(self, picked: np.ndarray, conditional: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield draws' parameters, and the keyword that gives a model's methods their effects."""
        labels, rows = list(self.table), self.table.to_numpy()
        for k in picked.ravel():
            given = {}
            if conditional and self.program.description.groups:
                flat = np.concatenate([x[k].ravel() for x in self.effects.values()])
                given["effects"] = pd.Series(flat, self.effect_index)
            yield dict(zip(labels, rows[k].tolist(), strict=True)), given
