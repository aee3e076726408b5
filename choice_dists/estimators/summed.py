"""An objective that sums terms whose exact gradient is compiled.

Its Hessian comes from differences of that gradient, which costs less than compiling it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from choice_dists.core.errors import listing
from choice_dists.estimators import linalg
from choice_dists.estimators.objective import EXACT, SIMULATED, Curvature, Point, Precision

#: A simulated Hessian is tried on other points along this many axes, where variances must agree
#: to this share.
_PROBES, _NOISY = 3, 0.06
#: It gets up to this many replicates, or as many as the fit has.
_ENOUGH_REPLICATES = 64


class Part(NamedTuple):
    """A block's terms (n,), and their slopes (n, F) in the model's values or just the sum (F,)."""

    logliks: np.ndarray
    scores: np.ndarray


#: Maps a position and a range of replicates to a `Part` for each block. They are best yielded one
#: by one, so that a large sample's scores never stand in memory together.
Parts = Callable[[np.ndarray, range], Iterable[Part]]


def pooled(parts: Sequence[Part]) -> Part:
    """Average the likelihoods of several replicates, or their logs if scores come as a total."""
    if len(parts) == 1:
        return parts[0]
    logliks, scores = map(np.array, zip(*parts, strict=True))
    if scores.ndim == 2:
        return Part(logliks.mean(0), scores.mean(0))
    peak = logliks.max(0)
    weights = np.exp(logliks - peak)
    return Part(
        peak + np.log(weights.mean(0)), np.einsum("rn,rnp->np", weights / weights.sum(0), scores)
    )


class Halves:
    """Remembers the last replicates' parts, since a finer level begins with the same ones."""

    def __init__(self) -> None:
        self._position, self._count = b"", 0
        self._whole: list[Part] = []

    def of(self, parts: Parts, position: np.ndarray, half: int, slopes: bool) -> list[list[Part]]:
        """Return each block's part for the first ``half`` replicates, and for as many more."""
        count, whole = self._count, self._whole
        known = self._position == position.tobytes() and count <= half
        if not known or (slopes and not whole[0].scores.size):
            count, whole = half, list(parts(position, range(half)))
        elif not slopes:
            whole = [Part(logliks, scores[:, :0]) for logliks, scores in whole]
        while count <= half:
            halves = [whole, list(parts(position, range(count, 2 * count)))]
            count, whole = 2 * count, [pooled(pair) for pair in zip(*halves, strict=True)]
        self._position, self._count, self._whole = position.tobytes(), count, whole
        return halves


@dataclass(frozen=True)
class Method:
    """A way to compute the terms.

    Attributes
    ----------
    name : str
    parts : Parts
    precision : Precision
    replicates : int
    least : int
        The fewest replicates that will do for curvature.
    values : Parts, optional
        The same with no scores (n, 0), if that is cheaper.
    coarse : Parts, optional
        Cheaper ones, which will do for curvature.
    near : callable, optional
        Maps a position to yet cheaper ones, which hold only close to it.
    second_order : callable, optional
        Maps a position to the log-likelihood's gradient (F,) and Hessian (F, F) in the values.
    halves : Halves, optional
        Shared by methods whose replicates are the same as far as they go.
    """

    name: str
    parts: Parts
    precision: Precision = EXACT
    replicates: int = 1
    least: int = 1
    values: Parts | None = None
    coarse: Parts | None = None
    near: Callable[[np.ndarray], Parts] | None = None
    second_order: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    halves: Halves | None = None


@dataclass(frozen=True)
class Ledger:
    """Which unit each term belongs to, and what it weighs.

    Attributes
    ----------
    index : pandas.Index of length N
    units, within, weights : sequences of arrays, one for each block
        The terms' units, their weights within the unit, and their whole weights.
    """

    index: pd.Index
    units: Sequence[np.ndarray]
    within: Sequence[np.ndarray]
    weights: Sequence[np.ndarray]

    @classmethod
    def single(cls, index: pd.Index) -> Ledger:
        """One block, with an unweighted term for each unit."""
        return cls(index, [np.arange(len(index))], [np.ones(len(index))], [np.ones(len(index))])

    @cached_property
    def _is_plain(self) -> bool:
        in_order = np.array_equal(np.concatenate(self.units), np.arange(len(self.index)))
        return in_order and all((weights == 1).all() for weights in self.within)

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """Sum terms (n, ...), in the order of the blocks, within each unit."""
        if self._is_plain:
            return values
        weighted = values.reshape(len(values), -1) * np.concatenate(self.within)[:, None]
        sums = linalg.group_sums(weighted, np.concatenate(self.units), len(self.index))
        return sums.reshape(-1, *values.shape[1:])


class Origin(NamedTuple):
    """A position's log prior, its gradient (P,), and the Jacobian (F, P) of the model's values."""

    log_prior: float
    prior_slope: np.ndarray
    chain: np.ndarray


class SummedObjective:
    """The objective of one method."""

    def __init__(
        self,
        method: Method,
        ledger: Ledger,
        origin: Callable[[np.ndarray], Origin],
        bounded: np.ndarray,
    ) -> None:
        self.name, self.precision = method.name, method.precision
        self._many_terms = sum(map(len, ledger.units)) > 2 * len(bounded)
        self.patience = max(50, 2 * len(bounded))
        self._method, self._ledger, self.origin, self._bounded = method, ledger, origin, bounded
        # Curvature needs far fewer points than the gradient, whose bias moves the estimates.
        self._few = max(method.replicates // 16, method.least)

    def reweighted(self, multipliers: np.ndarray) -> SummedObjective:
        """Count each unit ``multipliers`` (N,) times as much. It needs scores term by term."""
        pairs = zip(self._ledger.weights, self._ledger.units, strict=True)
        ledger = replace(self._ledger, weights=[x * multipliers[unit] for x, unit in pairs])
        method = replace(self._method, second_order=None)
        return SummedObjective(method, ledger, self.origin, self._bounded)

    def without_slopes(self) -> SummedObjective:
        """Return an objective with the same values, whose gradient may be left at zero."""
        if self._method.values is None:
            return self

        def origin(position: np.ndarray) -> Origin:
            return (found := self.origin(position))._replace(chain=found.chain[:0])

        method = replace(self._method, parts=self._method.values)
        return SummedObjective(method, self._ledger, origin, self._bounded)

    def _with_gaps(self, position: np.ndarray) -> Iterator[tuple[Part, Part | None]]:
        """Yield each block's part, and half the gap between the two halves of its replicates."""
        half = self._method.replicates // 2
        if not half:
            yield from zip(self._method.parts(position, range(1)), itertools.repeat(None))
            return
        parts, memory = self._method.parts, self._method.halves or Halves()
        halves = memory.of(parts, position, half, slopes=parts is not self._method.values)
        for x, y in zip(*halves, strict=True):
            yield pooled([x, y]), Part((x.logliks - y.logliks) / 2, (x.scores - y.scores) / 2)

    def evaluate(self, position: np.ndarray) -> Point:
        """Return the value, the gradient and, if there are scores, their outer product."""
        prior, prior_slope, chain = self.origin(position)
        logliks, totals, outers, variances, noises = [], [], [], [], []
        for weights, (part, gap) in zip(
            self._ledger.weights, self._with_gaps(position), strict=True
        ):
            logliks.append(part.logliks)
            totals.append((weights @ part.logliks, _total(part, weights)))
            # The outer product of a few terms is singular, or nearly so.
            if part.scores.ndim == 2 and self._many_terms:
                outers.append(linalg.weighted_outer(part.scores, weights))
            if gap is not None:
                variances.append(np.sum((weights * gap.logliks) ** 2))
                noises.append(_total(gap, weights))
        loglik, score = float(sum(x for x, _ in totals)), np.sum([x for _, x in totals], 0) @ chain
        return Point(
            position,
            loglik + prior,
            score + prior_slope,
            loglik,
            score,
            self._ledger.by_unit(np.concatenate(logliks)),
            chain.T @ np.sum(outers, 0) @ chain if outers else None,
            math.sqrt(sum(variances)) if variances or not self.precision.allowance else None,
            np.sum(noises, 0) @ chain if noises else None,
        )

    def _slopes(
        self, position: np.ndarray, keep: Callable[[Part], Any] = len, run: int = 0
    ) -> tuple[np.ndarray, list[Any]]:
        """Return the objective's and the prior's gradients (2, P), and ``keep`` of each part."""
        replicates = range(run * self._few, (run + 1) * self._few)
        parts = (self._method.coarse or self._method.parts)(position, replicates)
        _, prior, chain = self.origin(position)
        results = [
            (_total(x, w), keep(x)) for w, x in zip(self._ledger.weights, parts, strict=True)
        ]
        return np.array([np.sum([x for x, _ in results], 0) @ chain + prior, prior]), [
            x for _, x in results
        ]

    def _diagonal(self, position: np.ndarray) -> np.ndarray:
        """Find each coordinate's curvature roughly, whatever its units."""
        gradient, curvatures = self._slopes(position)[0][0], []
        for k, axis in enumerate(np.eye(len(position))):
            step = 1e-6 * (1 + abs(position[k]))
            for _ in range(4):
                curvature = abs(self._slopes(position + step * axis)[0][0, k] - gradient[k]) / step
                if 1e-14 < (fall := curvature * step**2) < 1e-2 or self._bounded[k]:
                    break
                step *= 1e4 if fall <= 1e-14 else 1e-4
            curvatures.append(curvature)
        return np.diag(np.nan_to_num(curvatures, nan=1.0))

    def _with_scores(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `_slopes`' gradients, and each unit's score (N, P)."""
        chain = self.origin(position).chain
        slopes, scores = self._slopes(position, lambda part: part.scores @ chain)
        return slopes, self._ledger.by_unit(np.concatenate(scores))

    def scores(self, position: np.ndarray) -> np.ndarray:
        """Return each unit's score (N, P), as accurately as curvature needs it."""
        return self._with_scores(position)[1]

    def _linearised(self, position: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return `_slopes`' gradients here and after each step, from one pass of the data."""
        assert self._method.second_order is not None
        gradient, hessian = self._method.second_order(position)
        change, results = hessian @ self.origin(position).chain, []
        for step in (0 * position, *steps):
            _, prior, chain = self.origin(position + step)
            results.append([(gradient + change @ step) @ chain + prior, prior])
        return np.array(results)

    def _axes(self, hessian: np.ndarray) -> np.ndarray:
        """Return directions (P, P) of about a standard error each, from the least determined."""
        # A parameter near a bound has next to no curvature, but must not move far.
        floor = np.diag(max(1e-4, self.precision.step) * self._bounded)
        return linalg.inverse_root(hessian + floor, floor=1e-9).T

    def _is_noisy(self, position: np.ndarray, hessian: np.ndarray) -> bool:
        """Tell whether other points would change the variance along the least determined axes."""
        if not np.isfinite(hessian).all():
            return False
        axes, size = self._axes(hessian), self.precision.step
        centre, *moved = (
            self._slopes(x, run=1)[0][0] for x in (position, *(position + size * axes[:_PROBES]))
        )
        gaps = ((centre - np.array(moved)) / size - axes[:_PROBES] @ hessian) @ axes.T
        return bool((np.abs(np.diag(gaps)) + (gaps**2).sum(1) > _NOISY).any())

    def curvature(self, point: Point, guess: np.ndarray | None) -> Curvature:
        """Return the curvature, from as many simulated points as the standard errors need."""
        if self._method.near is not None:
            method = replace(self._method, coarse=self._method.near(point.position), near=None)
            local = SummedObjective(method, self._ledger, self.origin, self._bounded)
            return local.curvature(point, guess)
        guess = self._diagonal(point.position) if guess is None else guess
        most = max(self._method.replicates, _ENOUGH_REPLICATES) * (self.precision == SIMULATED)
        while True:
            found = self._differenced(point, guess)
            if self._few >= most or not self._is_noisy(point.position, found.hessian):
                return found
            self._few = min(4 * self._few, most)

    def _differenced(self, point: Point, guess: np.ndarray) -> Curvature:
        """Difference the gradient along directions that are a set share of a standard error."""
        position, size = point.position, self.precision.step
        steps = size * self._axes(guess)
        if point.outer is None:
            results = [self._slopes(x, itemgetter(0)) for x in (position, *(position + steps))]
            slopes = np.array([x for x, _ in results])
            logliks = np.array([self._ledger.by_unit(np.concatenate(x)) for _, x in results])
            scores = np.linalg.solve(steps, logliks[1:] - logliks[0]).T
        elif self._method.second_order is None:
            centre, scores = self._with_scores(position)
            slopes = np.array([centre, *(self._slopes(x)[0] for x in position + steps)])
        else:
            # The scores of so large a sample are as large as its data, and seldom needed.
            slopes, scores = self._linearised(position, steps), None
        falls = slopes[0] - slopes[1:]
        if size > 1e-3:
            falls = (np.array([self._slopes(x)[0] for x in position - steps]) - slopes[1:]) / 2
        hessian, prior = np.linalg.solve(steps, falls.swapaxes(0, 1))
        return Curvature(_symmetric(hessian, self._bounded), (prior + prior.T) / 2, scores)

    def explain(self, position: np.ndarray) -> str:
        """Name the units whose likelihood or score is not finite."""
        parts = self._method.parts(position, range(1))
        terms = [x.logliks + (x.scores.sum(1) if x.scores.ndim == 2 else 0) for x in parts]
        totals = self._ledger.by_unit(np.concatenate(terms))
        if len(failed := self._ledger.index[~np.isfinite(totals)]) == 0:
            return "the gradient or the prior is not finite"
        units = f"{failed.name or 'unit'} {listing(failed)}"
        if self.precision.has_modes:
            return f"no mode of the random effects was found for {units}"
        return f"the likelihood of {units} is not finite"


def _symmetric(hessian: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """Average a differenced Hessian's two estimates of each entry, unless one is mere noise."""
    # At a bound, a coordinate's gradient is tiny but exact, and the others' changes are noise.
    sizes = np.abs(np.diag(hessian))
    trusted = bounded & (sizes < 1e-4) & (sizes < sizes[:, None])
    hessian = np.where(trusted.T, hessian.T, hessian)
    # So it is for a separated coefficient, whose two estimates of an entry then differ widely.
    hessian = np.where(np.abs(hessian) > 100 * np.abs(hessian.T), hessian.T, hessian)
    return (hessian + hessian.T) / 2


def _total(part: Part, weights: np.ndarray) -> np.ndarray:
    return part.scores if part.scores.ndim == 1 else weights @ part.scores
