"""One problem whose units are divided among the processes of ``jax.distributed``.

Every process runs the same optimiser on the same totals, so none has to direct the others. Only
sums and each unit's results travel.
"""

import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.experimental.multihost_utils import process_allgather

from choice_dists.core import codec
from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.protocol import Description, Units
from choice_dists.estimators.effects.modes import Modes
from choice_dists.estimators.objective import Curvature, Objective, Point, Problem


def gather(*values: Any) -> list[tuple]:
    """Return, for each of some values, every process's version. All must call it together."""
    arrays: list[np.ndarray] = []
    text, stream = json.dumps(codec.encode(values, arrays)), io.BytesIO()
    np.savez(stream, np.frombuffer(text.encode(), np.uint8), *arrays)
    own = np.frombuffer(stream.getvalue(), np.uint8)
    sizes = process_allgather(np.array(len(own)))
    # Few distinct lengths mean little compiling.
    messages = process_allgather(np.pad(own, (0, 2 ** int(sizes.max()).bit_length() - len(own))))
    each = []
    for message, size in zip(messages, sizes, strict=True):
        record, *arrays = np.load(io.BytesIO(message[:size].tobytes())).values()
        each.append(codec.decode(json.loads(record.tobytes()), arrays))
    return list(zip(*each, strict=True))


def _unless_missing(join: Callable, parts: Sequence[Any]) -> Any:
    return None if any(x is None for x in parts) else join(parts)


def joined(values: Any) -> Any:
    """Join every process's array or table, which has a row for each of its units."""
    join = pd.concat if isinstance(values, pd.Series | pd.DataFrame) else np.concatenate
    return _unless_missing(join, *gather(values))


class _Pooled(Objective):
    """The sum of every process's objective, with the prior once. ``by_unit`` stays local."""

    def __init__(self, own: Any) -> None:
        self._own, self.name, self.precision = own, own.name, own.precision
        self.patience = own.patience

    def evaluate(self, position: np.ndarray) -> Point:
        own = self._own.evaluate(position)
        *parts, errors = gather(own.loglik, own.score, own.outer, own.noise, own.error)
        loglik, score, outer, noise = (_unless_missing(sum, x) for x in parts)
        prior, slope, _ = self._own.origin(position)
        error = _unless_missing(lambda x: math.hypot(*x), errors)
        return Point(
            position, loglik + prior, score + slope, loglik, score, own.by_unit, outer, error, noise
        )

    def curvature(self, point: Point, guess: np.ndarray | None) -> Curvature:
        own = self._own.curvature(point, guess)
        hessians, priors, scores = gather(own.hessian - own.prior, own.prior, own.scores)
        return Curvature(sum(hessians) + priors[0], priors[0], _unless_missing(np.vstack, scores))

    def without_slopes(self) -> Objective:
        return _Pooled(self._own.without_slopes())

    def scores(self, position: np.ndarray) -> np.ndarray:
        return joined(self._own.scores(position))

    def explain(self, position: np.ndarray) -> str:
        return f"on this host or another, {self._own.explain(position)}"


def _require_one_model(model: Any, description: Description) -> None:
    """Refuse hosts whose rows give different models, or share a decider."""
    own = {"the parameters": str(description.labels), "the fixed values": str(description.fixed)}
    settings = (model.arguments or {}).items()
    own |= {f"{k}=": repr(x) for k, x in settings if isinstance(x, str | float | int | None)}
    rows = pd.util.hash_pandas_object(model.data[model.columns], index=False).to_numpy()
    codings, ids, totals = gather(
        own | model.coding, pd.util.hash_array(np.array(model.ids, object)), rows.sum()
    )
    if len(set(totals)) < len(totals):
        raise DataError("The same rows are on more than one host. Give each its own share.")
    for name in (name for coding in codings for name in coding):
        if len(found := sorted({x.get(name, "nothing") for x in codings})) > 1:
            raise DataError(
                f"The hosts differ in {name}: {listing(found, 2)}. Give each host the same model, "
                "with every level and alternative, and compute what depends on the whole sample "
                "beforehand."
            )
    if shared := int(pd.Index(np.concatenate(ids)).duplicated().sum()):
        raise DataError(
            f"{shared} ids have rows on more than one host. Divide the data by id, or, if each "
            "host numbers its own, make the ids distinct."
        )


def agreed(model: Any, description: Description) -> Description:
    """Give every process the first one's parameterisation, priors and start, and common weights."""
    if (terms := description.terms) is None or not hasattr(model, "coding"):
        raise ModelError("Only a formula model with at most one grouping factor can span hosts.")
    _require_one_model(model, description)
    units, (leaves, structure) = terms.units, jax.tree.flatten(terms.parameters)
    count = np.count_nonzero(units.weights)
    each, starts, max_steps = gather(leaves, description.start, description.max_steps)
    nulls, scales, counts = gather(description.null_loglik, units.sampling_scale, count)
    if units.sampling_scale is not None:
        scale = float(np.average(scales, weights=counts))
        weights = units.weights * units.sampling_scale / scale
        units = replace(units, weights=weights, sampling_scale=scale)
    hosts = f"{len(counts)}, with {sum(counts)} units; the other counts are of this host's rows"
    return replace(
        description,
        terms=replace(terms, parameters=jax.tree.unflatten(structure, each[0]), units=units),
        start=starts[0],
        max_steps=max_steps[0],
        null_loglik=_unless_missing(sum, nulls),
        facts={**description.facts, "Hosts": hosts},
    )


def _all_units(units: Units) -> Units:
    indexes, weights, clusters = gather(units.index, units.weights, units.clusters)
    codes = None
    if any(x is not None for x in clusters):
        own = [
            np.arange(len(w)) if x is None else x for x, w in zip(clusters, weights, strict=True)
        ]
        codes = pd.factorize(np.concatenate([x * len(own) + k for k, x in enumerate(own)]))[0]
    index = indexes[0].append(list(indexes[1:]))
    return replace(units, index=index, weights=np.concatenate(weights), clusters=codes)


def pooled(problem: Problem) -> Problem:
    """Turn this process's problem into that of all the units."""
    (names,) = gather([x.name for x in problem.objectives])
    # One host's longest panel can rule out the fastest approximation.
    if not (common := [x for x in problem.objectives if all(x.name in own for own in names)]):
        raise DataError(
            "The hosts' panels need different likelihoods. Give each some of the longer panels."
        )

    def find_modes(checker: str, point: Point) -> Modes:
        own = problem.find_modes(checker, point)  # type: ignore[misc]
        table, terms, tails, spread = map(
            joined, (own.table, own.terms, own.tails, own.covariances)
        )
        return Modes(table, terms, {}, tails, spread)

    assert problem.units is not None
    return replace(
        problem,
        objectives=list(map(_Pooled, common)),
        units=_all_units(problem.units),
        find_modes=problem.find_modes and find_modes,
        # They would belong to the first host's model, and not to this one's.
        site_values=lambda _: {},
    )
