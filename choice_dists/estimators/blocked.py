"""The problem of a model that supplies its likelihood in blocks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.precision import fresh
from choice_dists.core.protocol import Block, Conditional, Description, Likelihood, Terms
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import Kernel, Workers
from choice_dists.estimators.effects import modes, stencil
from choice_dists.estimators.effects.integrand import Tilt, Weighed
from choice_dists.estimators.effects.integration import Integrator
from choice_dists.estimators.objective import EXACT, SIMULATED, Evaluation, Point, Problem, Request
from choice_dists.estimators.stages import (
    Stages,
    bare_terms,
    copied,
    count_rows,
    probe_nodes,
    scored_terms,
    total_hessian,
)
from choice_dists.estimators.summed import (
    Ledger,
    Method,
    Origin,
    Part,
    SummedObjective,
    pooled,
)
from choice_dists.numerics.laplace import Expansion
from choice_dists.numerics.newton import Effects

#: From here on, compiling a Hessian costs less than differencing the gradient.
_MANY_ROWS = 200_000
#: A loop over so few rows is mostly overhead, so it takes several nodes, up to so many rows.
_NARROW, _WIDE = 40, 160


def _method(
    stages: Stages, likelihood: Likelihood, blocks: Sequence[Block], ledger: Ledger
) -> Method:
    """Compile a likelihood for its ``blocks``, which are on the device."""

    @cache
    def calls(code: Kernel) -> list[Callable]:
        return [stages.bind(code, likelihood.log_prob, data, np.int32(0)) for data, _ in blocks]

    def parts(code: Kernel, position: np.ndarray, replicates: range) -> Iterable[Part]:
        @np.errstate(all="ignore")
        def part(call: Callable, block: Block) -> Part:
            runs = [call(position, np.int32(replicate)) for replicate in replicates]
            return pooled([Part(*(x[: len(block.terms)] for x in run)) for run in runs])

        return stages.spread(position)(part, calls(code), blocks)

    if not likelihood.spare:
        calls(scored_terms)  # Later levels compile while earlier ones run.
    method = Method(
        likelihood.name,
        partial(parts, scored_terms),
        SIMULATED if likelihood.replicates else EXACT,
        likelihood.replicates or 1,
        # Other likelihoods cost too little to compile twice.
        values=partial(parts, bare_terms) if likelihood.options else None,
        halves=stages.halves,
    )
    if (
        not likelihood.simple
        or stages.devices.mesh is not None
        or len(ledger.index) < _MANY_ROWS
        or any(count_rows(x) % 8 for x, _ in blocks)
    ):
        return method
    padded = [
        np.pad(w, (0, count_rows(x) - len(w)))
        for (x, _), w in zip(blocks, ledger.weights, strict=True)
    ]
    seconds = [
        stages.bind(total_hessian, likelihood.log_prob, x, w)
        for (x, _), w in zip(blocks, padded, strict=True)
    ]

    def second_order(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = stages.spread(position)(lambda call, w: call(position, w), seconds, padded)
        return tuple(map(sum, zip(*results, strict=True)))  # type: ignore[return-value]

    return replace(method, second_order=second_order)


class _Integrand:
    """A block of units with ``size`` standard normal effects each."""

    by_unit = True

    def __init__(
        self, stages: Stages, conditional: Conditional, block: Block, size: int, alone: bool
    ) -> None:
        self.map: Callable = stages.workers.map if alone else map
        data = stages.devices.place(block.data)
        rows = count_rows(data)
        self.shape, self.units, self._kinked = (size, rows, 0), block.terms, conditional.kinked
        points, self._origin = 2 * size + 1, stages.origin
        # The stencil takes as few rounds as fit, and shares its points evenly among them.
        fewest = math.ceil(points * rows / _WIDE) if rows <= _NARROW else points
        abreast = math.ceil(points / fewest)
        rounds = math.ceil(max(32, points) / abreast)
        self.chunk, self._layout = rounds * abreast, (rounds, abreast, size, rows)
        nodes = np.zeros(self._layout)
        self._probe = stages.bind(probe_nodes, conditional.log_prob, data, nodes, np.int32(0))

    def _at(self, position: np.ndarray, nodes: np.ndarray) -> list[np.ndarray]:
        """Return the log joint (R, B), and its slopes in the values and the nodes (R, B, ·)."""
        padded, rounds = np.resize(nodes, self._layout), math.ceil(len(nodes) / self._layout[1])
        logs, slopes = (x[: len(nodes)] for x in self._probe(position, padded, np.int32(rounds)))
        return [logs, *np.split(slopes, [-self.shape[0]], -1)]

    def expand(self, position: np.ndarray, guess: Effects | None) -> Expansion:
        start = np.zeros(self.shape[:2]) if guess is None else guess.local
        return stencil.expand(partial(self._at, position), start, self._kinked)

    def slopes(self, position: np.ndarray, expansion: Expansion, tilt: Tilt) -> np.ndarray:
        scores = stencil.scores(partial(self._at, position), expansion, tilt, self._kinked)
        return scores @ self._origin(position).chain

    def weigh(self, position: np.ndarray, nodes: np.ndarray, offsets: np.ndarray) -> Weighed:
        logs, scores, pulls = self._at(position, nodes)
        masses = np.exp(logs + offsets)
        scores = np.einsum("rb,rbf->bf", masses, scores) @ self._origin(position).chain
        return Weighed(logs + offsets, scores, masses[:, None] * pulls.mT)


def _ledger(terms: Terms, blocks: Sequence[np.ndarray]) -> Ledger:
    units, within = [terms.unit[x] for x in blocks], [terms.weights[x] for x in blocks]
    weights = [w * terms.units.weights[unit] for w, unit in zip(within, units, strict=True)]
    return Ledger(terms.units.index, units, within, weights)


def _pure(
    terms: Terms, layout: sites.Layout, prior: sites.Prior, position: Array, stand_in: Any = None
) -> Evaluation:
    """Evaluate a model's one likelihood in JAX, with the blocks of each shape joined into one."""
    (likelihood,) = terms.likelihoods
    trace, (values, reported) = sites.run(fresh(terms.parameters), layout, position)
    shapes: dict[tuple, list] = {}
    for k, (own, numbers) in enumerate(likelihood.blocks):
        data = fresh(own) if stand_in is None else stand_in[k]
        shapes.setdefault(tuple(x.shape for x in jax.tree.leaves(data)), []).append((data, numbers))
    logliks = jnp.zeros(len(terms.units.index))
    for blocks in shapes.values():
        data = jax.tree.map(lambda *x: jnp.concatenate(x), *(x for x, _ in blocks))
        real = np.concatenate([np.arange(count_rows(x)) < len(numbers) for x, numbers in blocks])
        numbers = np.concatenate([numbers for _, numbers in blocks])
        found = likelihood.log_prob(copied(values, data), data, jnp.int32(0))[real]
        logliks = logliks.at[terms.unit[numbers]].add(terms.weights[numbers] * found)
    log_prior = sites.log_prior(trace, layout, position, prior)
    return Evaluation(terms.units.weights * logliks, log_prior, reported)


def prepare(description: Description, request: Request, workers: Workers) -> Problem:
    """Set up a described model, and start compiling its likelihoods."""
    terms = description.terms
    assert terms is not None
    if request.conditional:
        count = len(terms.units.index)
        terms = replace(terms, likelihoods=(), unit=np.arange(count), weights=np.ones(count))
        request = replace(request, integration="laplace")
    stages = Stages(terms, request, workers)

    @lru_cache(maxsize=1)
    def integrator() -> Integrator:
        assert terms.conditional is not None
        conditional, size = terms.conditional, len(description.groups[0].effects)
        own = conditional.blocks()
        integrands = [_Integrand(stages, conditional, x, size, len(own) == 1) for x in own]
        return Integrator(integrands, stages.layout.bounded, stages.spread)

    def origin(position: np.ndarray) -> Origin:
        found = stages.origin(position)
        # An integrator's scores are already in the position.
        return found if terms.likelihoods else found._replace(chain=np.eye(len(position)))

    if terms.likelihoods:
        blocks = [Block(stages.devices.place(data), x) for data, x in terms.likelihoods[0].blocks]
        ledger = _ledger(terms, [block.terms for block in blocks])
        methods = [_method(stages, likelihood, blocks, ledger) for likelihood in terms.likelihoods]
    else:
        kinked = terms.conditional is not None and terms.conditional.kinked
        methods = integrator().methods(request.integration, request.nodes, kinked=kinked)
        ledger = _ledger(terms, [integrand.units for integrand in integrator().integrands])

    def find_modes(checker: str, point: Point) -> modes.Modes:
        params = dict(zip(description.labels, stages.report(point.position)[0], strict=True))
        return modes.of_blocks(integrator(), description.groups[0], params, checker, point)

    def expand_effects(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found, precisions, marginal = integrator().by_unit(
            position, lambda x: (x.modes.local.T, x.blocks, x.log_marginal)
        )
        return found + 0 * marginal[:, None], precisions + 0 * marginal[:, None, None]

    spare = {x.name for x in terms.likelihoods if x.spare}
    is_formula = len(terms.likelihoods) == 1 and not terms.likelihoods[0].replicates
    objectives = [SummedObjective(x, ledger, origin, stages.layout.bounded) for x in methods]
    return Problem(
        description,
        stages.layout,
        description.labels,
        stages.report,
        lambda position: jax.device_get(stages.map(position)[2]),
        np.zeros(len(stages.layout.bounded)),
        [x for x in objectives if x.name not in spare],
        terms.units,
        None if terms.conditional is None else find_modes,
        None if terms.conditional is None else expand_effects,
        None if terms.conditional is None else lambda position: integrator().moments(position),
        pure=partial(_pure, terms, stages.layout, request.prior) if is_formula else None,
        spare=[x for x in objectives if x.name in spare],
    )
