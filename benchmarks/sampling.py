"""The NUTS workloads, and their timing in this process."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpyro.distributions as dist
import pandas as pd

import choice_dists as cd
from benchmarks import data
from benchmarks.cases import REFERENCE, bandit_model, cross_model, gaps
from benchmarks.timing import peak_memory


def stan_priors() -> dict[str, dist.Distribution]:
    """Return the priors of the reference posterior. Its LKJ(2) is our default."""
    means = {f"{name}.Intercept": dist.Normal(0, 1.5) for name in ("alpha", "tau")}
    return means | {f"sd({label}|id)": dist.HalfNormal(1) for label in means}


@dataclass(frozen=True)
class Case:
    """A timed posterior.

    Attributes
    ----------
    data : callable from a seed to a DataFrame
    model : callable from a DataFrame to a model
    reference : str
        The entry of reference.json that the means must match.
    tolerance : float
        In its standard errors.
    peer : (str, float)
        The peer, and its recorded least bulk ESS a second.
    target : float
    """

    data: Callable[[int], pd.DataFrame]
    model: Callable[[pd.DataFrame], Callable]
    reference: str
    tolerance: float
    peer: tuple[str, float]
    target: float

    def error(self, post: cd.Posterior) -> float:
        """Return the worst mean's gap from the reference, in standard errors."""
        params, se = (pd.Series(REFERENCE[self.reference][name]) for name in ("params", "se"))
        return ((post.params - params) / se).abs().max(skipna=False)


CASES = {
    "bandit_nuts": Case(
        data.bandit,
        lambda frame: bandit_model(frame, priors=stan_priors()),
        "bandit_posterior",
        0.1,
        ("CmdStan", 13.3),
        6,
    ),
    "cross_nuts": Case(
        data.probit_cross, cross_model, "probit_cross_exact", 0.25, ("bayesm", 1.0), 25
    ),
}


def measure(name: str, seed: int, peer: Mapping[str, Any]) -> dict[str, float]:
    """Time a posterior from the DataFrame on, with compilation, warm-up and checks."""
    case = CASES[name]
    frame, began = case.data(seed), time.perf_counter()
    post = cd.fit_nuts(case.model(frame), progress=False)
    seconds = time.perf_counter() - began
    if post.problems:
        raise RuntimeError(f"{name} did not converge:\n{post}")
    ess = post.summary()["ess_bulk"].min()
    gap = gaps(0, post.params, post.se, peer)[1]
    error = case.error(post) if seed == 1 else math.nan
    return {"seconds": seconds, "ess": ess, "error": error, "gap": gap, "memory": peak_memory()}
