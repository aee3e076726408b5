"""Time one case in this process."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pandas as pd

import choice_dists as cd
from benchmarks.cases import CASES, gaps, train


def peak_memory() -> float:
    """Return this process's peak memory in GB."""
    used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return used / (1e9 if sys.platform == "darwin" else 1e6)


def in_fresh_process(function: Callable, *args: Any) -> Any:
    """Call a function where nothing has been compiled."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(name: str, seed: int, peer: Mapping[str, Any]) -> dict[str, float]:
    """Time a first fit and a refit on new data, each from the DataFrame to standard errors."""
    case, result = CASES[name], {}
    seed = 1 if case.data is train else seed

    def fitted(frame: pd.DataFrame) -> cd.Fit:
        fit = cd.fit_mle(case.model(frame), integration=case.integration, progress=False)
        if fit.se.hasnans or not fit.converged:
            raise RuntimeError(f"{name} gave no proper maximum:\n{fit}")
        return fit

    for stage, frame in (("first", case.data(seed)), ("refit", case.data(seed + 1))):
        began = time.perf_counter()
        fit = fitted(frame)
        result[stage] = time.perf_counter() - began
        if stage == "first":
            result["loglik_gap"], result["gap"] = gaps(fit.loglik, fit.params, fit.se, peer)
    result["memory"] = peak_memory()
    if case.reference:
        result["loglik_error"], result["error"] = case.errors(fitted(case.data(1)))
    return result
