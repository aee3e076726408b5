"""Sources of data sets like a model's own, whose likelihoods share compiled code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, islice
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from choice_dists.core.errors import ModelError
from choice_dists.estimators import blocked, covariance, sites
from choice_dists.estimators.bayes.sources import keys
from choice_dists.estimators.compilation import Workers, compile_closure
from choice_dists.estimators.objective import Evaluation, Problem
from choice_dists.estimators.preparation import Setting, describe, prepared
from choice_dists.estimators.resampling import observed

#: Data sets are handled together until they hold this many values.
_CHUNK_VALUES, _LARGEST_CHUNK = 2**20, 250

Simulator = Callable[[Any, np.random.Generator], Any]


class CannotSimulateError(ModelError):
    """A model cannot draw data sets by itself."""


def chunk_size(data: Any) -> int:
    """Return how many data sets like this one to handle together."""
    size = sum(x.size for x in jax.tree.leaves(data))
    return int(np.clip(_CHUNK_VALUES // size, 1, _LARGEST_CHUNK))


@dataclass(frozen=True)
class Source:
    """A way to make data sets, and to evaluate their likelihoods.

    Attributes
    ----------
    problem : Problem
        Of data with the same units as theirs.
    draw : callable
        Maps positions (R, P) and a seed to R data sets, one at a time.
    objectives : callable
        Maps a data set to its objectives, from fast to accurate.
    pure : callable, optional
        Maps a position and a data set's ``arrays`` to an `Evaluation`, in JAX.
    arrays : callable
    resampled : bool
        Whether a data set is how often (N,) each of the model's own units counts.
    """

    problem: Problem
    draw: Callable[[np.ndarray, int], Iterator[Any]]
    objectives: Callable[[Any], Sequence[Any]]
    pure: Callable[[Array, Any], Evaluation] | None
    arrays: Callable[[Any], Any] = lambda data: data
    resampled: bool = False


def _traced(problem: Problem, draw: Callable, model_of: Callable) -> Source:
    """Make the source of a traced model, given a function from a data set to that model."""
    vary, pure = problem.vary, problem.pure
    code = None
    assert vary is not None

    def objectives(data: Any) -> Sequence[Any]:
        nonlocal code
        code = code or vary(model_of, data)
        return code(data)

    return Source(problem, draw, objectives, pure and (lambda x, data: pure(x, model_of(data))))


def _of_formula(setting: Setting, problem: Problem, workers: Workers) -> Source:
    def models(positions: np.ndarray, seed: int) -> Iterator[Any]:
        for position, own in zip(positions, keys(seed, len(positions))[:, 0], strict=True):
            yield setting.model.simulated(problem.labelled(position), int(own))

    if problem.description.terms is None:
        return _traced(
            problem,
            lambda *x: (dict(model.observations.responses) for model in models(*x)),
            partial(sites.replace_values, setting.bound()),
        )
    return Source(
        problem,
        lambda *x: (describe(model, setting.request.prior != "none") for model in models(*x)),
        lambda description: blocked.prepare(description, setting.request, workers).objectives,
        problem.pure,
        lambda description: [x.data for x in description.terms.likelihoods[0].blocks],
    )


def _of_sites(setting: Setting, problem: Problem, workers: Workers) -> Source:
    model, layout = setting.bound(), problem.layout

    def obstacle(trace: sites.Trace) -> str | None:
        found = list(filter(sites.is_observed, trace.values()))
        if not all(map(sites.is_data, found)):
            return "it has a factor"
        return "it scales its observations" if any(x["scale"] is not None for x in found) else None

    if reason := sites.outline(model, obstacle)[1]:
        raise CannotSimulateError(reason)

    def one(rows: tuple[Array, Array]) -> dict[str, Array]:
        trace = sites.run(model, layout, rows[0])[0]
        given = {site.name: trace[site.name]["value"] for site in layout.sites}
        return observed.redraw(model, given, rows[1])

    size = chunk_size(observed.values(model))
    example = np.zeros((size, len(problem.origin))), keys(0, size)
    try:
        sampler = compile_closure(partial(lax.map, one), example, workers=workers)
    except (NotImplementedError, ModelError) as error:
        raise CannotSimulateError("an observed distribution cannot be sampled") from error
    if observed.feeds_back(setting):
        raise ModelError(
            "One argument gives both the observations and their distribution, as a lagged "
            "outcome does, so they cannot just be redrawn. Give simulate=. "
            + observed.SCAN_LAG_REMEDY
        )

    def draw(positions: np.ndarray, seed: int) -> Iterator[Any]:
        total, own = len(positions), keys(seed, len(positions))
        taken = (np.arange(first, first + size) % total for first in range(0, total, size))
        chunks = workers.stream(sampler, ((positions[x], own[x]) for x in taken))
        each = ({name: x[k] for name, x in chunk.items()} for chunk in chunks for k in range(size))
        return islice(each, total)

    return _traced(problem, draw, partial(sites.replace_values, model))


def _of_simulator(
    setting: Setting, problem: Problem, simulate: Simulator, position: np.ndarray
) -> Source:
    site_values = cache(lambda key: problem.site_values(np.frombuffer(key)))

    def result(position: np.ndarray, *seed: int) -> Any:
        return simulate(site_values(position.tobytes()), np.random.default_rng(seed))

    arguments = observed.Arguments(setting, (result(position, k) for k in count()))

    def draw(positions: np.ndarray, seed: int) -> Iterator[Any]:
        return (arguments.data(result(x, seed, k, 1)) for k, x in enumerate(positions))

    return _traced(problem, draw, arguments.model_of)


@contextmanager
def simulating(
    setting: Setting, problem: Problem, position: np.ndarray, simulate: Simulator | None
) -> Iterator[Source]:
    """Yield a source of simulated data for a prepared ``problem``, near ``position``."""
    model = setting.model
    with Workers() as workers:
        if not hasattr(model, "simulated"):
            yield (
                _of_sites(setting, problem, workers)
                if simulate is None
                else _of_simulator(setting, problem, simulate, position)
            )
            return
        if simulate is not None:
            raise ModelError("A formula model simulates its own data. Leave simulate= out.")
        if reason := model.obstacle_to_simulating:
            raise CannotSimulateError(reason)
        # Frequencies become copies, so the units may not be those that were fitted.
        setting = setting._replace(model=model.simulated(problem.labelled(position), 0))
        with prepared(*setting) as own:
            yield _of_formula(setting, own, workers)


def by_unit(setting: Setting, problem: Problem) -> Sequence[Any]:
    """Return a problem's objectives in the form that computes each unit's score."""
    vary = problem.vary
    return problem.objectives if vary is None else vary(lambda _: setting.bound(), None)(None)


def resampling(setting: Setting, problem: Problem, clusters: np.ndarray | None) -> Source:
    """Return a source that draws ``clusters``, or else units, with replacement."""
    units, pure = covariance.require_units(problem.units), problem.pure
    copies = covariance.cluster_copies(units, clusters)
    cluster = np.arange(len(copies)) if clusters is None else clusters
    own = by_unit(setting, problem)

    def draw(positions: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(seed)
        for _ in positions:
            counts = generator.multinomial(round(copies.sum()), copies / copies.sum())
            yield (counts / np.where(copies > 0, copies, 1))[cluster]

    def weighted(position: Array, multipliers: Array) -> Evaluation:
        found = pure(position)  # type: ignore[misc]
        return found._replace(logliks=multipliers * found.logliks)

    def objectives(multipliers: np.ndarray) -> list[Any]:
        return [x.reweighted(multipliers) for x in own]

    return Source(problem, draw, objectives, pure and weighted, resampled=True)
