"""The MLE's asymptotic skewness and bias, from expected derivatives of the log-likelihood.

Everything is computed along axes on which the information is nearly the identity. Second and
third derivatives are differences of each unit's compiled score, and are regressed on that score,
whose mean and variance are known. The slopes give the joint cumulants, and the intercepts the
expectations with far less noise than a plain mean has: none in an exponential family.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from choice_dists.estimators import linalg
from choice_dists.estimators.objective import Problem

#: Maps a position to each unit's score (N, P).
Scores = Callable[[np.ndarray], np.ndarray]
#: The simulation error of a skewness that is not worth reducing.
_PRECISE = 0.005
_FOLDS = 8


class Expansion(NamedTuple):
    """For each reported parameter (k,): its standard error, skewness and bias.

    ``drift`` is the slope of the standard error in the estimate, and ``noise`` the simulation
    error of the skewness.
    """

    se: np.ndarray
    skewness: np.ndarray
    bias: np.ndarray
    drift: np.ndarray
    noise: np.ndarray


@dataclass(frozen=True)
class Frame:
    """A position, axes (P, P) of about one standard error each, and a ``step`` along them."""

    problem: Problem
    position: np.ndarray
    axes: np.ndarray
    step: float

    @cached_property
    def _slopes(self) -> np.ndarray:
        return self.problem.report(self.position)[1] @ self.axes

    @property
    def _directions(self) -> np.ndarray:
        """The unit vector (k, P) along which each reported parameter moves with the others."""
        return (slopes := self._slopes) / np.linalg.norm(slopes, axis=1, keepdims=True)

    def _derivatives(self, scores: Scores, third: bool) -> Iterator[np.ndarray]:
        """Yield units' scores, their Hessians' columns, ℓ_rss, and ℓ_aaa along each direction."""
        size, step = len(self.position), self.step

        def at(offset: np.ndarray) -> np.ndarray:
            return scores(self.position + step * self.axes @ offset) @ self.axes

        yield (centre := at(np.zeros(size)))
        trace = -2 * size * centre
        for axis in np.eye(size):
            ahead, behind = at(axis), at(-axis)
            trace += ahead + behind
            yield (ahead - behind) / (2 * step)
        if third:
            yield trace / step**2
            for x in self._directions:
                yield (at(x) + at(-x) - 2 * centre) @ x[:, None] / step**2

    def sums(self, sets: Iterable[Scores], weights: np.ndarray, third: bool) -> np.ndarray:
        """Sum derivatives, and their products with the score, over one or two data sets' units.

        Returns an array (1 + P, ·). Two data sets centre each unit on its own mean.
        """
        columns: list[np.ndarray] = []
        for each in zip(*(self._derivatives(x, third) for x in sets), strict=True):
            mean = np.mean(each, 0)
            gaps = each[0] - (mean if len(each) > 1 else np.average(mean, 0, weights))
            if not columns:
                products = len(each) * weights * gaps.T
            columns.append(np.vstack([weights @ mean, products @ gaps]))
        return np.hstack(columns)

    def _regressed(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the information, the derivatives' expectations, and their slopes in the score."""
        size = len(self.position)
        slopes = linalg.inverse(sums[1:, :size]) @ sums[1:, size:]
        means = sums[0, size:] - sums[0, :size] @ slopes
        hessian = means[: size**2].reshape(size, size)
        return -(hessian + hessian.T) / 2, means, slopes

    def whitened(self, sums: np.ndarray) -> Frame:
        """Return the frame of the information in some `sums`."""
        return replace(self, axes=self.axes @ linalg.inverse_root(self._regressed(sums)[0]))

    @cached_property
    def _bends(self) -> np.ndarray:
        """The reported parameters' second derivatives (k, P, P)."""
        return self.axes.T @ self.problem.bends(self.position, 1e-4 * self.axes.T) / 1e-4

    def expansion(self, sums: np.ndarray, *, constant: bool = False) -> Expansion:
        """Apply the formulas to the mean of some `sums`.

        If the Hessian is ``constant`` in the reported parameters, then in the position it is
        random only through their second derivatives.
        """
        size, gradients, bends = len(self.position), self._slopes, self._bends
        information, means, slopes = self._regressed(sums)
        inverse, slopes = linalg.inverse(information), slopes[:, : size**2]
        if constant:
            free = linalg.independent_rows(gradients)
            slopes = linalg.pseudo_inverse(gradients[free]) @ bends[free].reshape(size, -1)
        joint = (information @ slopes).reshape(size, size, size)
        trace, third = np.split(means[size**2 :], [size])

        se = np.sqrt(np.vecdot(gradients @ inverse, gradients))
        along = gradients @ inverse / se[:, None]
        third = third / np.vecdot(self._directions @ information, self._directions) ** 1.5
        mixed = np.einsum("tsr,at,as,ar->a", joint, along, along, along, optimize=True)
        bend = np.einsum("ars,ar,as->a", bends, along, along) / se
        shift = inverse @ (np.einsum("tsr,ts->r", joint, inverse) + trace / 2)
        return Expansion(
            se,
            2 * third + 3 * mixed + 3 * bend,
            gradients @ shift + np.einsum("ars,rs->a", bends, inverse) / 2,
            (third + mixed) / 2 + bend,
            np.full(len(se), np.nan),
        )


def observed(frame: Frame, scores: Scores, weights: np.ndarray) -> Expansion:
    """Take sums over the observed units in place of expectations."""
    frame = frame.whitened(frame.sums([scores], weights, third=False))
    return frame.expansion(frame.sums([scores], weights, third=True))


def with_constant_hessian(frame: Frame, score: Callable[[np.ndarray], np.ndarray]) -> Expansion:
    """Expand a log-likelihood with the gradient ``score``, whose data enter only linearly."""
    report, one = frame.problem.report, np.ones(1)
    free = linalg.independent_rows(jacobian := report(frame.position)[1])
    tilt = score(frame.position) @ linalg.pseudo_inverse(jacobian[free])

    def expected(position: np.ndarray) -> np.ndarray:
        return (score(position) - tilt @ report(position)[1][free])[None]

    frame = frame.whitened(frame.sums([expected], one, third=False))
    expansion = frame.expansion(frame.sums([expected], one, third=True), constant=True)
    return expansion._replace(noise=0 * expansion.se)


def simulated(
    frame: Frame, sets: Iterator[Scores], weights: np.ndarray, least: int, most: int
) -> Expansion:
    """Take expectations over pairs of data sets: ``least``, and up to ``most`` until precise.

    Half of ``least`` more are used first, to find the axes.
    """

    def pair(third: bool) -> np.ndarray:
        return frame.sums(islice(sets, 2), weights, third)

    frame = frame.whitened(np.mean([pair(third=False) for _ in range(-(-least // 2))], 0))
    folds: dict[int, np.ndarray] = {}
    done, goal = 0, least
    while True:
        for k in range(done, goal):
            folds[k % _FOLDS] = folds.get(k % _FOLDS, 0) + pair(third=True)
        done, total = goal, np.sum(list(folds.values()), 0)
        counts = np.bincount(np.arange(done) % _FOLDS)
        others = [frame.expansion((total - x) / (done - counts[k])) for k, x in folds.items()]
        noise = np.std([x.skewness for x in others], 0) * np.sqrt(len(folds) - 1)
        if done == most or noise.max() < _PRECISE:
            return frame.expansion(total / done)._replace(noise=noise)
        goal = min(2 * done, most)
