"""Models of shapes that the peers' workloads do not cover, by each way of writing one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import choice_dists as cd
from benchmarks import data
from benchmarks.cases import ATTRIBUTES, bandit_model, train_model


class Shape(NamedTuple):
    """A way to build a model, its arguments, and the effects of a hand-written one."""

    build: Callable[[], Any]
    args: tuple = ()
    integrate: str | None = None


def _uneven(frame: pd.DataFrame, longest: int) -> pd.DataFrame:
    """Keep a few long panels and many short ones."""
    return frame[frame.groupby("id").cumcount() < np.maximum(longest // frame["id"], 1)]


def probit(deciders: int, occasions: int, alternatives: int, **options: Any) -> Shape:
    """Return a probit with four attributes, and two random coefficients in a panel."""
    frame = data.probit(7, deciders, occasions, alternatives, random=2 * (occasions > 1))
    frame = _uneven(frame, occasions) if occasions > 50 else frame
    random = ["x1", "x2"] if occasions > 1 else None
    return Shape(partial(cd.ProbitModel, ATTRIBUTES, frame, id="id", random=random, **options))


def wide_probit() -> Shape:
    """Return a probit of 3,000 choices among three, with 40 coefficients."""
    traits = pd.DataFrame(np.random.default_rng(7).normal(size=(3000, 17))).add_prefix("z")
    frame = data.probit(7, 3000, 1, 3, random=0).join(traits)
    return Shape(partial(cd.ProbitModel, f"{ATTRIBUTES} | {' + '.join(traits)}", frame))


def wine(terms: str = "") -> Shape:
    """Return a model of the wine ratings."""
    return Shape(
        partial(cd.OrderedModel, f"rating ~ temp + contact{terms}", cd.datasets.load_wine())
    )


def ordered(groups: int, size: int, coefficients: int, terms: str = " + (1 | id)") -> Shape:
    """Return an ordered logit, whose groups are uneven if they are long."""
    frame = data.ordered(7, groups, size, 1.0)
    frame = _uneven(frame, size) if size > 200 else frame
    rng = np.random.default_rng(7)
    noise = {f"x{k + 1}": rng.normal(size=len(frame)) for k in range(10, coefficients)}
    frame = frame.assign(**noise, item=np.arange(len(frame)) % size)
    frame["y"] = np.clip(frame["y"] + ("item" in terms) * (frame["item"] % 3 - 1), 1, 5)
    formula = "y ~ " + " + ".join(f"x{k + 1}" for k in range(coefficients)) + terms
    return Shape(partial(cd.OrderedModel, formula, frame))


def learner(rule: str, task: pd.DataFrame) -> Shape:
    """Return a rule's default model, of choices simulated from its starting values."""
    columns = {"trial": "trial", "reward": [x for x in task if x.startswith("pay")]}
    blank = cd.LearningModel(rule, task, **columns)
    start = blank.describe(priors=False).start
    truth = {k: x * (1 + k.startswith("sd(")) + k.startswith("tau.") for k, x in start.items()}
    return Shape(partial(cd.LearningModel, rule, blank.simulate(truth, seed=7), **columns))


def _gamma(y: np.ndarray) -> None:
    shape, rate = (numpyro.sample(name, dist.HalfNormal(10)) for name in ("shape", "rate"))
    numpyro.sample("y", dist.Gamma(shape, rate), obs=y)


def _probit(x: np.ndarray, y: np.ndarray) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[-1]]).to_event(1))
    with numpyro.plate("choices", len(x)):
        numpyro.sample("y", cd.MultinomialProbit(x @ beta), obs=y)


def _panel(x: np.ndarray, y: np.ndarray) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[-1]]).to_event(1))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    with numpyro.plate("deciders", len(x)):
        numpyro.sample("y", cd.PanelProbit(x @ beta, x[..., :1], jnp.eye(1) * sd**2), obs=y)


def _ordered(x: np.ndarray, group: np.ndarray, y: np.ndarray) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[-1]]).to_event(1))
    first = numpyro.sample("first", dist.Normal(-2, 2))
    gaps = numpyro.sample("gaps", dist.Gamma(2, 2).expand([3]).to_event(1))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    with numpyro.plate("groups", group.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sd))
    numpyro.sample("y", cd.OrderedLogit(x @ beta + u[group], cd.cutpoints(first, gaps)), obs=y)


def _learner(reward: np.ndarray, y: np.ndarray) -> None:
    mean = numpyro.sample("mean", dist.Normal(0, 1.5).expand([2]).to_event(1))
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([2]).to_event(1))
    with numpyro.plate("subjects", len(y)):
        u = numpyro.sample("u", dist.Normal(mean, sd).to_event(1))
        params = {"alpha": 1 / (1 + jnp.exp(-u[:, 0])), "tau": jnp.exp(u[:, 1])}
        numpyro.sample("y", cd.LearnerSequence("delta", params, reward), obs=y)


def own_probit(deciders: int, occasions: int, alternatives: int) -> Shape:
    """Return a hand-written probit."""
    frame = data.probit(7, deciders, occasions, alternatives, random=int(occasions > 1))
    x = frame.filter(regex="^x").to_numpy().reshape(deciders, occasions, 4, alternatives).mT
    y = pd.factorize(frame["choice"], sort=True)[0].reshape(deciders, occasions)
    if occasions > 1:
        return Shape(lambda: _panel, (x, y))
    return Shape(lambda: _probit, (x[:, 0], y[:, 0]))


def own_ordered() -> Shape:
    """Return a hand-written ordered logit of 50 groups of 20."""
    frame = data.ordered(7, 50, 20, 1.0)
    arrays = frame.filter(like="x"), frame["id"] - 1, frame["y"] - 1
    return Shape(lambda: _ordered, tuple(x.to_numpy() for x in arrays), "groups")


def own_learner() -> Shape:
    """Return a hand-written learner of 30 subjects' 100 trials."""
    frame = data.bandit(7, 30, 100)
    arrays = 1.0 * frame["reward"], frame["choice"] - 1
    return Shape(lambda: _learner, tuple(x.to_numpy().reshape(30, 100) for x in arrays), "subjects")


SHAPES: dict[str, Callable[[], Shape]] = {
    "probit_2": partial(probit, 300, 1, 2),
    "probit_4": partial(probit, 1000, 1, 4),
    "probit_12": partial(probit, 2000, 1, 12, errors="iid"),
    "probit_40_coefficients": wide_probit,
    "probit_train": lambda: Shape(partial(train_model, cd.datasets.load_train())),
    "probit_uneven": partial(probit, 300, 400, 3),
    "ordered_wine": wine,
    "ordered_judges": partial(wine, " + (1 | judge)"),
    "ordered_40_coefficients": partial(ordered, 100, 20, 40),
    "ordered_uneven": partial(ordered, 500, 2000, 10),
    "ordered_crossed": partial(ordered, 60, 24, 10, " + (1 | id) + (1 | item)"),
    "ordered_crossed_large": partial(ordered, 200, 100, 10, " + (1 | id) + (1 | item)"),
    "ordered_100000": partial(ordered, 100_000, 1, 10, ""),
    "delta_12_subjects": lambda: learner("delta", cd.tasks.reversal(12, 100)),
    "delta_2000_trials": lambda: Shape(partial(bandit_model, data.bandit(7, 12, 2000))),
    "rlddm": lambda: learner("rlddm", cd.tasks.reversal(30, 100)),
    "pvl_delta": lambda: learner("pvl_delta", cd.tasks.iowa(30)),
    "two_step": lambda: learner("two_step", cd.tasks.two_step(30, 200)),
    "own_gamma": lambda: Shape(lambda: _gamma, (np.random.default_rng(0).gamma(3, 0.5, 200),)),
    "own_probit_2": partial(own_probit, 300, 1, 2),
    "own_probit_4": partial(own_probit, 500, 1, 4),
    "own_panel": partial(own_probit, 100, 6, 2),
    "own_ordered": own_ordered,
    "own_learner": own_learner,
}
