"""One small model of each family, over columns with the same names."""

import numpy as np

import choice_dists as cd
from tests.simulated import trips

PAYOFFS = ["pay1", "pay2"]


def _covariates(frame, seed):
    rng = np.random.default_rng(seed)
    return frame.assign(
        t=frame.groupby("id").cumcount(),
        x=rng.normal(size=len(frame)),
        kind=rng.choice(["p", "q", "r"], len(frame)),
        flag=rng.integers(2, size=len(frame)),
    )


def probit_data(seed=0):
    return _covariates(trips(100, 4, seed, sd=0.6), seed).rename(columns={"choice": "y"})


def probit(frame, terms="x + kind + flag", **options):
    defaults = {"id": "id", "occasion": "t", "random": "time", "errors": "iid", "criterion": "AP"}
    defaults["approximation"] = "sj"
    return cd.ProbitModel(f"y ~ cost + time | {terms}", frame, **defaults | options)


def ordered_data(seed=0):
    frame, rng = (
        probit_data(seed)[["id", "t", "x", "kind", "flag"]],
        np.random.default_rng([seed, 1]),
    )
    latent = frame["x"] + 1.5 * rng.normal(size=100)[frame["id"]] + rng.logistic(size=400)
    return frame.assign(y=np.searchsorted([-1, 1], latent))


def ordered(frame, terms="x + kind + flag", **options):
    return cd.OrderedModel(f"y ~ {terms} + (1 | id)", frame, **options)


def learner_data(seed=0):
    task = _covariates(cd.tasks.reversal(16, 40, seed=seed), seed)
    truth = {"alpha.Intercept": -0.5, "tau.Intercept": 1.0, "sd(tau.Intercept|id)": 0.7}
    return learner(task, "1").simulate(truth, seed=seed).astype({"y": int})


def learner(frame, terms="x + kind + flag", rule="delta", **options):
    defaults = {"trial": "t", "choice": "y", "reward": PAYOFFS}
    formulas = {"alpha": "1", "tau": f"{terms} + (1 | id)"}
    return cd.LearningModel(rule, frame, formulas=formulas, **defaults | options)


FAMILIES = {
    "probit": (probit, probit_data),
    "ordered": (ordered, ordered_data),
    "learner": (learner, learner_data),
}
