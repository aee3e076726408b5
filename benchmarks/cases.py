"""The workloads, with the peers' recorded times and our targets."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import choice_dists as cd
from benchmarks import data

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
ATTRIBUTES = "choice ~ x1 + x2 + x3 + x4"
COVARIATES = "y ~ " + " + ".join(f"x{k}" for k in range(1, 11))

bandit_model = partial(cd.LearningModel, "delta", trial="trial", correlated=True)
mixed_model = partial(cd.OrderedModel, f"{COVARIATES} + (1 | id)")
train_model = partial(
    cd.ProbitModel,
    "choice ~ price + time + change | 0 | comfort",
    id="id",
    random=["time"],
    fixed={"price": -0.001},
)
cross_model = partial(cd.ProbitModel, ATTRIBUTES, id="id")
panel_model = partial(cd.ProbitModel, ATTRIBUTES, id="id", random=["x1", "x2"], correlated=True)


def train(seed: int) -> pd.DataFrame:
    """Return Train for seed 1, and otherwise the same with a twentieth of the choices swapped."""
    frame = cd.datasets.load_train()
    swapped = np.random.default_rng(seed).random(len(frame)) < 0.05 * (seed != 1)
    return frame.assign(choice=np.where((frame["choice"] == "A") ^ swapped, "A", "B"))


def gaps(
    loglik: float, params: pd.Series, se: pd.Series, other: Mapping[str, Any]
) -> tuple[float, float]:
    """Return the gap from another fit's log-likelihood, and the worst estimate's in SEs."""
    theirs = pd.Series(other.get("params", {}), dtype=float)
    worst = ((params - theirs) / se)[theirs.index].abs().max(skipna=False)
    return abs(loglik - other.get("loglik", np.nan)), worst


@dataclass(frozen=True)
class Case:
    """A timed fit.

    Attributes
    ----------
    data : callable from a seed to a DataFrame
    model : callable from a DataFrame to a model
    reference : str, optional
        The entry of reference.json that seed 1 must match.
    loglik_tolerance : float
    peer : (str, float), optional
        The fastest peer, and its recorded seconds.
    targets : (float, float), optional
        How many times faster than it the first fit and the refit should be.
    integration : str
    """

    data: Callable[[int], pd.DataFrame]
    model: Callable[[pd.DataFrame], Callable]
    reference: str | None = None
    loglik_tolerance: float = 0.01
    peer: tuple[str, float] | None = None
    targets: tuple[float, float] | None = None
    integration: str = "auto"

    def errors(self, fit: cd.Fit) -> tuple[float, float]:
        """Return the `gaps` of a fit to seed 1 from the reference."""
        return gaps(fit.loglik, fit.params, fit.se, REFERENCE[self.reference])


_sj = {"approximation": "sj"}
CASES = {
    "train_sj": Case(
        train, partial(train_model, **_sj), "train_sj", 0.01, ("Rprobit", 24.2), (10, 100)
    ),
    "train_AP": Case(
        train, partial(train_model, criterion="AP"), "train_AP", 0.01, ("Rprobit", 2.0), (2, 40)
    ),
    "cross_sj": Case(
        data.probit_cross,
        partial(cross_model, **_sj),
        "probit_cross_sj",
        0.01,
        ("Rprobit", 26.8),
        (15, 60),
    ),
    "panel_FP_sj": Case(
        data.probit_panel,
        partial(panel_model, criterion="FP", **_sj),
        "probit_panel_FP_sj",
        0.05,
        ("Rprobit", 50.6),
        (20, 50),
    ),
    "panel_sj": Case(
        data.probit_panel,
        partial(panel_model, **_sj),
        "probit_panel_sj",
        0.05,
        ("Rprobit", 180),
        (30, 80),
    ),
    "train": Case(train, train_model, "train_exact", 0.05, ("Rprobit", 24.2), (5, 15)),
    "cross": Case(
        data.probit_cross, cross_model, "probit_cross_exact", 1, ("Rprobit", 26.8), (5, 15)
    ),
    "panel": Case(
        data.probit_panel, panel_model, "probit_panel_exact", 1, ("Rprobit", 180), (5, 15)
    ),
    "ordered_large": Case(
        data.ordered_large,
        partial(cd.OrderedModel, COVARIATES, link="probit"),
        "ordered_large_probit",
        0.005,
        ("clm", 9.8),
        (5, 10),
    ),
    "ordered_laplace": Case(
        data.ordered_mixed,
        mixed_model,
        "ordered_mixed_laplace",
        0.005,
        ("clmm", 117),
        (40, 200),
        "laplace",
    ),
    "ordered_mixed": Case(
        data.ordered_mixed,
        mixed_model,
        "ordered_mixed_quadrature",
        0.005,
        ("clmm, 11 nodes", 276),
        (60, 300),
    ),
    "bandit_laplace": Case(
        data.bandit, bandit_model, "bandit_laplace", 0.1, ("TMB", 1.3), (0.7, 5), "laplace"
    ),
    "bandit_large_laplace": Case(
        partial(data.bandit, subjects=1000),
        bandit_model,
        "bandit_large_laplace",
        0.01,
        ("TMB", 10.7),
        (3, 6),
        "laplace",
    ),
    "bandit": Case(data.bandit, bandit_model, "bandit_exact", 0.1),
    "six_random": Case(
        partial(data.probit, deciders=400, occasions=12, alternatives=4, random=6),
        partial(
            cd.ProbitModel,
            f"{ATTRIBUTES} + x5 + x6",
            id="id",
            random=[f"x{k}" for k in range(1, 7)],
            correlated=True,
        ),
    ),
    "ten_alternatives": Case(
        partial(data.probit, deciders=10_000, occasions=1, alternatives=10, random=0), cross_model
    ),
}
