"""Run NumPyro's NUTS in threads, with a warm-up that the chains share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer.util import ParamInfo
from tqdm import tqdm

from choice_dists.core.errors import ModelError, check_count
from choice_dists.estimators.bayes.convergence import has_mixed
from choice_dists.estimators.compilation import Workers, compile_closure
from choice_dists.estimators.sampling.adaptation import Metric, StepSize
from choice_dists.estimators.sampling.target import Target
from choice_dists.estimators.sampling.trajectories import (
    DEEPEST,
    Leapfrog,
    off_resonance,
    sufficient_depth,
    transitions,
)

#: Transitions in one compiled call. Between calls, steps adapt and interrupts are noticed.
_STRIDE = 5
#: The shares of warm-up after which the preconditioner is refitted. All but the last also retune.
_WINDOWS = (0.05, 0.1, 0.2, 0.4, 0.8)
#: A divergence restarts the draws with steps this much shorter, at most this many times.
_CAUTION, _RESTARTS = 0.6, 4
#: Chains that have not mixed go on in batches, up to a limit.
_BATCH, _MOST_DRAWS = 1000, 4000

Records = dict[str, np.ndarray]


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `fit_nuts` that the chains use. None leaves one to them."""

    draws: int | None
    warmup: int | None
    chains: int
    seed: int
    target_accept: float | None

    def __post_init__(self) -> None:
        """Refuse impossible settings."""
        for name, least in (("draws", 4), ("warmup", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        check_count("chains", self.chains, 1)
        check_count("seed", self.seed, 0)
        accept = 0.5 if self.target_accept is None else self.target_accept
        if not (isinstance(accept, float) and 0 < accept < 1):
            raise ModelError("target_accept= lies between 0 and 1, such as 0.9.")


def _joined(records: list[Records]) -> Records:
    return {name: np.concatenate([x[name] for x in records], 1) for name in records[0]}


class Chains:
    """Chains on one target, which share a step size and a preconditioner."""

    def __init__(self, target: Target, settings: Settings, workers: Workers, display: tqdm) -> None:
        self._target, self._settings = target, settings
        self._workers, self._display = workers, display
        self._generator, size = np.random.default_rng(settings.seed), len(target.centre)
        self._metric = Metric(target.centre, target.root, np.ones(size - len(target.root)))
        self._step = StepSize(size**-0.25, settings.target_accept or target.accept)
        self.tuning, self._depth = target.tuning, DEEPEST

        def potential(whitened: Array, metric: Metric, tuning: Any) -> Array:
            return -target.log_density(metric.place(whitened), tuning)

        def stride(start: ParamInfo, key: Array, leapfrog: Leapfrog, *geometry: Any) -> Any:
            keys = jax.random.split(key, _STRIDE)
            return transitions(lambda x: potential(x, *geometry), start, keys, leapfrog)

        point, geometry = np.zeros(size), (self._metric, self.tuning)
        self._evaluate = compile_closure(
            jax.value_and_grad(potential), point, *geometry, workers=workers
        )
        example = ParamInfo(point, np.zeros(()), point), np.zeros(2, np.uint32), self._leapfrog
        self._stride = compile_closure(stride, *example, *geometry, workers=workers)
        self._states = [self._start() for _ in range(settings.chains)]

    @property
    def _leapfrog(self) -> Leapfrog:
        return Leapfrog(np.float64(off_resonance(self._step.value)), np.int32(self._depth))

    def _state(self, whitened: np.ndarray) -> ParamInfo:
        return ParamInfo(whitened, *self._evaluate(whitened, self._metric, self.tuning))

    def _start(self) -> ParamInfo:
        """Start further out than a draw would be, unless that runs into a wall."""
        jump = 1.5 * self._generator.normal(size=len(self._target.centre))
        ceiling = self._state(0 * jump).potential_energy + 20 * len(jump)
        states = (self._state(shrink * jump) for shrink in (1, 0.5, 0.2, 0.05, 1e-3, 1e-6, 1e-10))
        finite = [x for x in states if np.isfinite(x.potential_energy + x.z_grad.sum())]
        if not finite:
            raise ModelError("The log density is not finite at the start. Check the data for NaN.")
        return next((x for x in finite if not x.potential_energy > ceiling), finite[-1])

    def _advance(self, strides: int) -> Records:
        """Move every chain on; return records (C, transitions, ...)."""
        settings = self._leapfrog, self._metric, self.tuning

        def advance(chain: int, keys: np.ndarray) -> Records:
            records = []
            for key in keys:
                records.append(new := self._stride(self._states[chain], key, *settings))
                self._states[chain] = ParamInfo(
                    new["point"][-1], -new["lp"][-1], new["gradient"][-1]
                )
            return {name: np.concatenate([x[name] for x in records]) for name in new}

        keys = self._generator.integers(
            2**32, size=(len(self._states), strides, 2), dtype=np.uint32
        )
        chains = list(self._workers.map(advance, range(len(keys)), keys))
        self._display.update(strides * _STRIDE)
        return {name: np.stack([x[name] for x in chains]) for name in chains[0]}

    def _refit(self, window: Records, retune: Callable | None) -> None:
        # Each chain's own mean is taken off, so that one in another mode misleads no other.
        draws, gradients = (
            np.concatenate(x - x.mean(1, keepdims=True))
            for x in (window["point"], window["gradient"])
        )
        metric = self._metric.refitted(draws, gradients)
        points = self._metric.place(window["point"])
        if retune is None:
            points = points[:, -1]
        else:
            self.tuning, points, renewed = retune(points, self.tuning)
            metric = metric._replace(scales=np.where(renewed[len(metric.root) :], 1, metric.scales))
        self._metric = metric._replace(centre=points.mean(0))
        self._states = list(map(self._state, self._metric.whiten(points)))
        self._step.turns = 0

    def warm_up(self) -> None:
        """Adapt the step size throughout, and the preconditioner in windows that double."""
        warmup = self._target.warmup if self._settings.warmup is None else self._settings.warmup
        strides, window = math.ceil(warmup / _STRIDE), []
        ends = {math.ceil(share * strides) for share in _WINDOWS}
        self._display.set_description("NUTS warm-up", refresh=False)
        self._display.reset(strides * _STRIDE)
        for done in range(1, strides + 1):
            window.append(self._advance(1))
            self._step.update(window[-1]["acceptance_rate"].mean())
            if done in ends and done < strides:
                self._refit(_joined(window), self._target.retune if done < max(ends) else None)
                window = []
        if len(window) > 1:
            self._depth = sufficient_depth(_joined(window)["n_steps"], self._leapfrog.step)

    def sample(self) -> tuple[np.ndarray, Records]:
        """Return points (C, S, D) and their statistics (C, S)."""
        wanted = self._settings.draws or _BATCH
        records: list[Records] = []
        restarts = _RESTARTS if self._settings.target_accept is None else 0
        self._display.set_description("NUTS", refresh=False)
        self._display.reset(wanted)
        while (left := wanted - sum(x["lp"].shape[1] for x in records)) > 0:
            records.append(self._advance(min(4, math.ceil(left / _STRIDE))))
            del records[-1]["gradient"]
            if restarts and records[-1]["diverging"].any():
                self._step.value *= _CAUTION
                restarts, records, self._depth = restarts - 1, [], DEEPEST
                self._display.reset(wanted)
            elif self._settings.draws is None and left == records[-1]["lp"].shape[1]:
                points = self._metric.place(np.concatenate([x["point"] for x in records], 1))
                watched = points[..., : max(len(self._metric.root), self._target.watched)]
                if wanted < _MOST_DRAWS and not has_mixed(watched):
                    self._display.total = wanted = wanted + _BATCH
        statistics = {name: x[:, :wanted] for name, x in _joined(records).items()}
        statistics["step_size"] = np.full(statistics["lp"].shape, self._leapfrog.step)
        return self._metric.place(statistics.pop("point")), statistics
