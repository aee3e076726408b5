"""The likelihood with its random effects integrated out, at many draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from choice_dists.core.errors import ModelError
from choice_dists.estimators.bayes.program import positions_of
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.maximising.refinement import levels_at
from choice_dists.estimators.objective import Point, Problem
from choice_dists.estimators.preparation import Setting, prepared

#: A cheap likelihood will do if the change in its error between draws has this RMS over units.
_TRACKING = 0.02


@contextmanager
def marginal_points(
    sample: Sample, integrate: Any, other: Setting | None = None
) -> Iterator[tuple[Problem, Callable[[int], Point]]]:
    """Yield the problem, and a function from a draw's number to each unit's log-likelihood there.

    It uses the cheapest likelihood that follows the accurate one from draw to draw, plus their
    gap at the posterior mean. ``other`` is the model with other data.
    """
    program = sample.program
    setting = (other or program.setting).accurate.asking(integrate=integrate)
    with prepared(*setting) as problem:
        places = program.layout.split(np.arange(sample.positions.shape[1]))
        positions = sample.positions[
            :, np.concatenate([places[x.name].ravel() for x in problem.layout.sites])
        ]
        if other is not None and not program.description.labels:
            # A prior's support may depend on the data.
            positions = positions_of(setting.bound(), problem.layout, sample.values)
        levels = levels_at(problem, positions.mean(0))
        accurate, central = levels[-1]
        if len(levels) == 1:
            yield problem, lambda draw: accurate.evaluate(positions[draw])
            return
        assert central.by_unit is not None
        probes = positions[np.linspace(0, len(positions) - 1, 4, dtype=int)]
        wanted = np.array([accurate.evaluate(x).by_unit for x in probes])
        for cheap, there in levels:
            offsets = central.by_unit - there.by_unit
            if cheap is accurate:
                break
            errors = np.array([cheap.evaluate(x).by_unit for x in probes]) + offsets - wanted
            if np.mean(errors**2) < _TRACKING**2:
                break

        def point(draw: int) -> Point:
            for objective, offset in ((cheap, offsets), (accurate, 0 * offsets)):
                if (found := objective.evaluate(positions[draw])).finite:
                    return replace(found, by_unit=found.by_unit + offset)
            raise ModelError(f"At one of the draws, {accurate.explain(positions[draw])}.")

        yield problem, point
