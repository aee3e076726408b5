"""Integrate random effects out by Laplace, adaptive quadrature or importance sampling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from choice_dists.core.errors import ModelError, check_option
from choice_dists.estimators.effects.adaptive import Sampler, is_inefficient
from choice_dists.estimators.effects.integrand import (
    Integrand,
    Linearised,
    Tilt,
    integral,
    trimmed,
    uniforms,
)
from choice_dists.estimators.objective import Precision
from choice_dists.estimators.summed import Method, Part
from choice_dists.numerics import quadrature, sobol
from choice_dists.numerics.laplace import Expansion
from choice_dists.numerics.newton import Effects

#: Nodes for each effect, in the rules that check one another.
_NODES = {1: (8, 16, 32), 2: (7, 11, 17, 27), 3: (5, 7, 11, 15), 4: (4, 5, 7, 9)}
#: The same for the stretched grids that follow them, for integrands far from normal.
_STRETCHED = {1: (128, 512, 2048), 2: (64, 128)}
#: The acceptable gap between the log-likelihoods of two rules, by the effects a unit.
_ALLOWANCES = {1: 0.03, 2: 0.03, 3: 0.1}
_MAX_NODES = 50_000
#: The levels of importance sampling, in chunks of points. Each adapts where it begins, so a
#: cheap one is repeated in case it has had far to go.
_REPLICATES = (8, 32, 32, 128, 512)
_MAX_SAMPLED_EFFECTS = 30
SAMPLING = "importance sampling"

_LAPLACE = Precision(tolerance=1e-4, roughness=1e-6, step=1e-4, has_modes=True)
# The gradient ignores how the nodes rotate, so it is not quite that of the value.
_QUADRATURE = Precision(tolerance=1e-3, roughness=0.01, step=1e-4, has_modes=True)
_SAMPLING = Precision(tolerance=0.01, roughness=0.1, allowance=0.3, step=1e-4, has_modes=True)
# Draws about one mode miss what lies far from it, and then understate their own error.
_CENTRED = replace(_SAMPLING, allowance=0.1)


def check_integration(integration: str, nodes: int | None) -> None:
    """Refuse an unknown method, or nodes that do not go with it."""
    check_option("integration", integration, ("auto", "laplace", "quadrature", "importance"))
    if nodes is not None and (
        integration not in ("auto", "quadrature") or nodes not in range(2, 101)
    ):
        raise ModelError(
            "nodes= takes an integer from 2 to 100, and is for integration='quadrature'."
        )


def _placed(expansion: Expansion, standard: np.ndarray) -> np.ndarray:
    """Move a rule's nodes (R, d, B or 1) to each unit's mode and spread."""
    return expansion.modes.local + np.einsum("bij,rjb->rib", expansion.spread.local, standard)


def _logistic_rule(integrand: Integrand, chunks: range) -> tuple[np.ndarray, np.ndarray]:
    """Return scrambled nodes (R, d, B) with heavy tails, and their log weights (R, B)."""
    points = uniforms(integrand, integrand.shape[0], 0, chunks).T
    nodes, log_weights = quadrature.logistic_nodes(points)
    return nodes.swapaxes(0, 1), log_weights - math.log(len(log_weights))


def _integrate(
    integrand: Integrand,
    position: np.ndarray,
    expansion: Expansion,
    rule: tuple[np.ndarray, np.ndarray],
    slopes: bool = True,
) -> tuple[np.ndarray, Part]:
    """Apply a rule's nodes (R, d, B or 1) and log weights (R, B or 1) about each mode.

    Returns the log weighted values (R, n), and the terms.
    """
    (standard, log_weights), root = rule, expansion.spread.local
    log_weights = log_weights + np.linalg.slogdet(root)[1]
    nodes = _placed(expansion, standard)
    logliks, (logs, scores, pulls) = integral(
        integrand, position, expansion, nodes, log_weights, slopes
    )
    if slopes:
        # The nodes move with the parameters. An exact rule would not notice, but leaving that
        # out makes the scores of well-measured units far less accurate than their values.
        moments = np.eye(root.shape[1]) + root.mT @ np.einsum("rib,rjb->bij", pulls, standard)
        tilt = Tilt(pulls.sum(0), -root @ moments @ root.mT / 2)
        scores = scores + integrand.slopes(position, expansion, tilt)
    return logs[:, : len(integrand.units)], trimmed(logliks, scores if slopes else None, integrand)


class Integrator:
    """Integrates a model's blocks, and remembers their modes to start the next search from.

    ``spread`` works like ``map`` once it has been given the position, and may use threads.
    """

    def __init__(
        self, integrands: Sequence[Integrand], bounded: np.ndarray, spread: Callable = lambda _: map
    ) -> None:
        self.integrands, self._bounded, self._spread = integrands, bounded, spread
        self._guesses: list[Effects | None] = [None] * len(integrands)
        self._best = -math.inf
        self._samplers: dict[int, list[Sampler]] = {}
        self._last: tuple[bytes, list[Expansion]] = (b"", [])

    def _each(self, position: np.ndarray, function: Callable, others: Sequence[Any]) -> list[Any]:
        return list(
            self._spread(position)(np.errstate(all="ignore")(function), self.integrands, others)
        )

    def expansions(self, position: np.ndarray) -> list[Expansion]:
        """Return each block's Laplace approximation."""

        def expand(integrand: Integrand, guess: Effects | None) -> Expansion:
            found = integrand.expand(position, guess)
            failed = guess is not None and not np.isfinite(found.log_marginal).all()
            return integrand.expand(position, None) if failed else found

        if self._last[0] != position.tobytes():
            results = self._each(position, expand, self._guesses)
            self._last = (position.tobytes(), results)
            # A wild trial step must not drag the modes away.
            if (total := sum(x.log_marginal.sum() for x in results)) > self._best - 10:
                self._best, self._guesses = max(total, self._best), [x.modes for x in results]
        return self._last[1]

    @property
    def order(self) -> np.ndarray:
        """Where each unit lies among the blocks' units."""
        return np.argsort(np.concatenate([x.units for x in self.integrands]))

    def by_unit(
        self, position: np.ndarray, read: Callable[[Expansion], Sequence]
    ) -> list[np.ndarray]:
        """Read arrays (B, ...) from each block's expansion, and join them in the units' order."""
        pairs = zip(self.integrands, self.expansions(position), strict=True)
        blocks = [[x[: len(integrand.units)] for x in read(found)] for integrand, found in pairs]
        return [np.concatenate(x)[self.order] for x in zip(*blocks, strict=True)]

    def moments(self, position: np.ndarray) -> list[np.ndarray]:
        """Return the conditional means (N, d) and covariances (N, d, d) of near-normal effects."""
        size = self.integrands[0].shape[0]

        def of_block(integrand: Integrand, expansion: Expansion) -> list[np.ndarray]:
            if size in _NODES:
                rule = quadrature.gauss_hermite(_NODES[size][0], size)
                standard, log_weights = rule[0][..., None], rule[1][:, None]
            else:
                standard, log_weights = _logistic_rule(integrand, range(_REPLICATES[1]))
            nodes = _placed(expansion, standard)
            logs = integral(integrand, position, expansion, nodes, log_weights, False)[1].logs
            shares = softmax(logs, 0)
            gaps = nodes - (means := np.einsum("rb,rib->ib", shares, nodes))
            found = means.T, np.einsum("rb,rib,rjb->bij", shares, gaps, gaps)
            return [x[: len(integrand.units)] for x in found]

        blocks = self._each(position, of_block, self.expansions(position))
        return [np.concatenate(x)[self.order] for x in zip(*blocks, strict=True)]

    def _laplace(self, position: np.ndarray, _: range, slopes: bool = True) -> list[Part]:
        def part(integrand: Integrand, found: Expansion) -> Part:
            tilt = Tilt.of_laplace(*integrand.shape[:2])
            scores = integrand.slopes(position, found, tilt) if slopes else None
            return trimmed(found.log_marginal, scores, integrand)

        return self._each(position, part, self.expansions(position))

    def _weighed(
        self, position: np.ndarray, rule: Callable[[Integrand], Any], slopes: bool = True
    ) -> list[tuple[np.ndarray, Part]]:
        def weigh(integrand: Integrand, found: Expansion) -> tuple[np.ndarray, Part]:
            return _integrate(integrand, position, found, rule(integrand), slopes)

        return self._each(position, weigh, self.expansions(position))

    def _quadrature(
        self, make: Callable, position: np.ndarray, _: range, slopes: bool = True
    ) -> list[Part]:
        nodes, log_weights = make(self.integrands[0].shape[0])
        rule = (nodes[..., None], log_weights[:, None])
        return [part for _, part in self._weighed(position, lambda _: rule, slopes)]

    def _near(self, make: Callable, anchor: np.ndarray) -> Callable:
        """Return `_quadrature` for positions close to ``anchor``."""
        tangents = self._each(
            anchor, lambda x, found: Linearised(x, anchor, found), self.expansions(anchor)
        )
        return partial(Integrator(tangents, self._bounded, self._spread)._quadrature, make)

    def _sampled(
        self, level: int, position: np.ndarray, replicates: range
    ) -> list[tuple[np.ndarray, Part]]:
        """Draw about the modes, unless a later level finds that poor and fits mixtures instead."""
        rule = partial(_logistic_rule, chunks=replicates)
        if level not in self._samplers:
            poor = level and any(is_inefficient(x).any() for x, _ in self._weighed(position, rule))
            adapt = partial(Sampler, position=position, bounded=self._bounded)
            found = self.expansions(position)
            self._samplers[level] = (
                self._each(position, lambda x, own: adapt(x, found=own), found) if poor else []
            )
        if not (samplers := self._samplers[level]):
            return self._weighed(position, rule)
        return self._each(position, lambda _, x: x.integrate(position, replicates), samplers)

    def _sampling(self, level: int, position: np.ndarray, replicates: range) -> list[Part]:
        return [part for _, part in self._sampled(level, position, replicates)]

    def tails(self, position: np.ndarray) -> list[np.ndarray]:
        """Return the Pareto k and the largest share (n, 2) of units' weights, block by block."""
        from arviz_stats.base import array_stats  # noqa: PLC0415 (slow to import)

        level = max(self._samplers, default=0)
        sampled = self._sampled(level, position, range(max(32, _REPLICATES[level])))
        weights = [softmax(logs, 0).T for logs, _ in sampled]
        shape = partial(array_stats.pareto_khat, r_eff=1, tail="right")
        return [np.c_[shape(x[:, None]), x.max(1)] for x in weights]

    def methods(self, integration: str, nodes: int | None, *, kinked: bool = False) -> list[Method]:
        """Return the methods that a fit goes through, from fast to accurate.

        At a kink the curvature that places the nodes jumps, so a ``kinked`` likelihood is
        followed by its gradient alone, and only as closely as those jumps allow.
        """
        methods = self._smooth_methods(integration, nodes)
        rough: dict[str, Any] = {"tolerance": 0.05, "roughness": 1.0, "step": 0.3, "kinked": True}
        if not kinked:
            return methods
        return [replace(x, precision=replace(x.precision, **rough), near=None) for x in methods]

    def _rules(self, counts: Sequence[int], stretched: bool) -> list[Method]:
        """Return product rules with these numbers of nodes, and then any ``stretched`` grids."""
        size, by_unit = self.integrands[0].shape[0], self.integrands[0].by_unit
        rules = [partial(quadrature.gauss_hermite, n) for n in counts]
        rules += [
            partial(quadrature.stretched_grid, n) for n in _STRETCHED.get(size, ()) * stretched
        ]
        # With many nodes to a rule, the one before it is accurate enough for curvature.
        rough = rules if size < 3 else [rules[0], *rules[:-1]]
        precision = _QUADRATURE if size < 4 else _SAMPLING
        return [
            Method(
                f"quadrature on {' × '.join([str(rule.args[0])] * size)} nodes",
                partial(self._quadrature, rule),
                replace(precision, allowance=_ALLOWANCES.get(size, 0.3)),
                values=partial(self._quadrature, rule, slopes=False),
                coarse=partial(self._quadrature, other),
                near=partial(self._near, other) if by_unit else None,
            )
            for rule, other in zip(rules, rough, strict=True)
        ]

    def _samplings(self) -> list[Method]:
        return [
            Method(
                f"{SAMPLING} on {n * sobol.CHUNK} points",
                partial(self._sampling, k),
                _SAMPLING if k else _CENTRED,
                replicates=n,
                least=32 if k else 4,
            )
            for k, n in enumerate(_REPLICATES)
        ]

    def _smooth_methods(self, integration: str, nodes: int | None) -> list[Method]:
        size, _, shared = self.integrands[0].shape
        values = partial(self._laplace, slopes=False)
        laplace = Method("Laplace", self._laplace, _LAPLACE, values=values)
        integration = integration if nodes is None else "quadrature"
        unchecked = shared or size > _MAX_SAMPLED_EFFECTS
        if integration == "laplace" or (integration == "auto" and unchecked):
            return [laplace]
        if shared:
            raise ModelError("With a second grouping factor, only integration='laplace' applies.")
        if integration == "importance":
            return self._samplings()
        counts = _NODES.get(size, ()) if nodes is None else [nodes] * (nodes**size <= _MAX_NODES)
        if integration == "quadrature":
            if not counts:
                raise ModelError(
                    f"Quadrature over {size} effects a unit would need too many nodes. "
                    "Use integration='importance'."
                )
            return self._rules(counts, stretched=nodes is None)
        # From four effects on, a product rule costs more than sampling for the same accuracy.
        if size >= 4:
            return [laplace, *self._samplings()]
        # No grid is fine enough for three effects far from normal.
        return [laplace, *self._rules(counts, stretched=True), *self._samplings()[2:] * (size == 3)]
