"""Refit a model to each data set from a source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import jax
import numpy as np

from choice_dists.core.concurrency import get_core_count
from choice_dists.estimators.compilation import Workers
from choice_dists.estimators.covariance import CovarianceEstimator, SamplingDistribution
from choice_dists.estimators.maximising.optimiser import Optimiser
from choice_dists.estimators.maximising.refinement import Refiner
from choice_dists.estimators.maximising.step_limits import compute_max_steps
from choice_dists.estimators.objective import Curvature
from choice_dists.estimators.resampling import batch
from choice_dists.estimators.resampling.sources import Source, chunk_size

CONVERGED, BOUNDARY, FAILED = "converged", "boundary", "failed"


class Outcome(NamedTuple):
    """One refit's estimates, standard errors and degrees of freedom (k,), and its status."""

    estimates: np.ndarray
    errors: np.ndarray
    degrees_of_freedom: np.ndarray
    status: str
    problem: str = ""


@dataclass(frozen=True)
class Study:
    """Refits with one covariance ``estimator``, given a rough curvature (P, P) as ``guess``."""

    source: Source
    estimator: CovarianceEstimator
    guess: np.ndarray

    def _estimate_distribution(self, data: Any, curvature: Curvature) -> SamplingDistribution:
        return self.estimator.estimate_distribution(
            curvature, data if self.source.resampled else None
        )

    def _report_outcome(self, position: np.ndarray, distribution: SamplingDistribution) -> Outcome:
        estimates, jacobian = self.source.problem.report(position)
        errors = np.sqrt(np.vecdot(jacobian @ distribution.covariance, jacobian))
        degrees = distribution.compute_degrees_of_freedom(jacobian)
        return Outcome(estimates, errors, degrees, CONVERGED)

    def _alone(self, data: Any, start: np.ndarray) -> Outcome:
        """Refit as the estimators do, with their checks."""
        problem = replace(self.source.problem, objectives=self.source.objectives(data))
        if self.source.resampled and (units := problem.units):
            problem = replace(problem, units=replace(units, weights=units.weights * data))
        first, blank = problem.objectives[0], np.full(len(problem.labels), np.nan)
        if not (point := first.evaluate(start)).finite:
            return Outcome(blank, blank, blank, FAILED, f"At the start, {first.explain(start)}.")

        def errors(curvature: Curvature) -> np.ndarray:
            return self._estimate_distribution(data, curvature).covariance

        max_steps = compute_max_steps(problem, start)
        optimiser = Optimiser(problem.layout.bounded, 1e-4, 100, max_steps=max_steps)
        refiner = Refiner(problem, optimiser, errors, start)
        solution = refiner.refine(refiner.begin(point, self.guess))
        verdict = solution.verdict
        assert verdict is not None
        if solution.doubt or not verdict.converged:
            return Outcome(blank, blank, blank, FAILED, solution.doubt or verdict.problems[-1])
        distribution = self._estimate_distribution(data, solution.curvature)
        outcome = self._report_outcome(solution.point.position, distribution)
        return outcome._replace(
            errors=np.where(verdict.irregular, np.nan, outcome.errors),
            status=BOUNDARY if verdict.problems else CONVERGED,
            problem=" ".join(verdict.problems),
        )

    def _finish(
        self, chunk: list[Any], starts: np.ndarray, found: batch.Maxima
    ) -> Iterator[Outcome]:
        roots = np.where(found.regular[:, None, None], found.hessians, np.eye(starts.shape[1]))
        scales = np.sqrt(np.diagonal(roots, 0, 1, 2))
        scales = scales[:, None] * scales[..., None]
        inverses, units = np.linalg.inv(roots / scales) / scales, self.source.problem.units
        for k, data in enumerate(chunk):
            if not found.regular[k]:
                yield self._alone(data, starts[k])
                continue
            distribution = SamplingDistribution(inverses[k])
            if self.estimator.kind != "hessian" and units is not None:
                weights = units.weights * (data if self.source.resampled else 1)
                scores = found.scores[k] / np.where(weights > 0, weights, 1)[:, None]
                distribution = self._estimate_distribution(
                    data, Curvature(found.hessians[k], found.priors[k], scores)
                )
            yield self._report_outcome(found.positions[k], distribution)

    def _together(self, sets: Iterator[Any], starts: np.ndarray) -> Iterator[Outcome]:
        """Climb chunks in threads, while this one draws the next and finishes the last."""
        source, cores, first = self.source, get_core_count(), next(sets)
        size = min(chunk_size(source.arrays(first)), -(-len(starts) // cores))
        sets = chain([first], sets)

        def stacked(chunk: list[Any]) -> Any:
            arrays = [source.arrays(chunk[k % len(chunk)]) for k in range(size)]
            return jax.device_put(jax.tree.map(lambda *x: np.stack(x), *arrays))

        def climb(item: tuple[int, list[Any]]) -> tuple[list[Any], np.ndarray, batch.Maxima]:
            done, chunk = item
            own, data = starts[done + np.arange(size) % len(chunk)], stacked(chunk)
            bounded = source.problem.layout.bounded
            return chunk, own, batch.maximise(lambda *x: loop(*x, data), own, self.guess, bounded)

        assert source.pure is not None
        with Workers() as workers:
            loop = batch.compile_loop(source.pure, starts[:size], stacked([first]), workers)
            chunks = ((done, list(islice(sets, size))) for done in range(0, len(starts), size))
            for found in workers.stream(climb, chunks):
                yield from self._finish(*found)

    def run(self, truths: np.ndarray, starts: np.ndarray, seed: int) -> Iterator[Outcome]:
        """Draw a data set at each of the positions ``truths`` (R, P), and refit from ``starts``."""
        sets = self.source.draw(truths, seed)
        if self.source.pure is None:
            return map(self._alone, sets, starts, strict=True)
        return self._together(sets, starts)
