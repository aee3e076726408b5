"""Long studies of whether posteriors converge and are calibrated."""

import warnings
from functools import partial

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import choice_dists as cd
from benchmarks import data, sampling
from benchmarks.cases import REFERENCE, panel_model, train_model
from tests import learners, oracles
from tests.models.test_learning_model import simulated

pytestmark = pytest.mark.monte_carlo


def short_run(model, seed):
    with warnings.catch_warnings(action="ignore", category=cd.FitWarning):
        return cd.fit_nuts(model, chains=2, draws=250, warmup=100, seed=seed, progress=False)


@pytest.mark.parametrize("name", sampling.CASES)
def test_means_match_the_references(name):
    case = sampling.CASES[name]
    post = cd.fit_nuts(case.model(case.data(1)), progress=False)
    assert case.error(post) < case.tolerance
    assert_allclose(post.se, pd.Series(REFERENCE[case.reference]["se"])[post.se.index], rtol=0.1)


def test_a_panel_probits_stand_in_matches_the_exact_fit():
    post = cd.fit_nuts(panel_model(data.probit_panel(1)), progress=False)
    exact = pd.Series(REFERENCE["probit_panel_exact"]["params"])
    assert post.approximation.startswith("Solow-Joe") and post.shift < 0.1
    # Solow-Joe alone is off by 0.8, and a mean differs from a mode by the skewness.
    assert ((post.params - exact) / post.se).abs().max() < 0.4


def assert_converged(model):
    post = cd.fit_nuts(model, progress=False)
    table = post.summary()
    assert table["r_hat"].max() <= 1.01 and table["ess_bulk"].min() >= 400
    assert not post.idata["sample_stats"]["diverging"].any()


def test_train_converges():
    assert_converged(train_model(cd.datasets.load_train()))


@pytest.mark.parametrize("first_sd", [0.6, 0.01])
@pytest.mark.parametrize("name", learners.TRUTH)
def test_every_learner_converges(name, first_sd):
    make, frame, truth = simulated(name, 30, 100, 0.6)
    truth[next(label for label in truth if label.startswith("sd("))] = first_sd
    task = frame.drop(columns=["choice", "rt", "state", "choice2"], errors="ignore")
    assert_converged(make(make(task).simulate(truth)))


def probit_family(rng):
    frame = pd.DataFrame(rng.normal(size=(150, 2)), columns=["x_A", "x_B"])
    frame = frame.assign(id=np.arange(150) // 6, choice=pd.Categorical(["A", "B"] * 75))
    priors = {
        "x": dist.Normal(0.5, 0.5),
        "asc[B]": dist.Normal(0, 0.5),
        "sd(x|id)": dist.HalfNormal(0.7),
    }
    make = partial(cd.ProbitModel, "choice ~ x", id="id", random=["x"], priors=priors)
    truth = dict(
        zip(
            priors, [rng.normal(0.5, 0.5), rng.normal(0, 0.5), abs(rng.normal(0, 0.7))], strict=True
        )
    )
    slopes = rng.normal(truth["x"], truth["sd(x|id)"], 25)[frame["id"]]
    lead = truth["asc[B]"] + slopes * (frame["x_B"] - frame["x_A"]) + rng.normal(size=150)
    return make(frame.assign(choice=np.where(lead > 0, "B", "A"))), truth


def ordered_family(rng):
    x, g, cuts = rng.normal(size=120), np.arange(120) // 8, np.sort(rng.normal(0, 1.5, 2))
    truth = {
        "x": rng.normal(),
        "sd(Intercept|g)": abs(rng.normal()),
        "threshold[0|1]": cuts[0],
        "threshold[1|2]": cuts[1],
    }
    latent = (
        truth["x"] * x + rng.normal(0, truth["sd(Intercept|g)"], 15)[g] + rng.logistic(size=120)
    )
    frame = pd.DataFrame({"x": x, "g": g, "y": np.searchsorted(cuts, latent)})
    if frame["y"].nunique() < 3:  # Selecting on the data leaves the ranks uniform.
        return ordered_family(rng)
    priors = {
        "x": dist.Normal(),
        "sd(Intercept|g)": dist.HalfNormal(1),
        "threshold": dist.Normal(0, 1.5),
    }
    return cd.OrderedModel("y ~ x + (1 | g)", frame, priors=priors), truth


def learner_family(rng):
    means = {"alpha.Intercept": -0.5, "tau.Intercept": 1.0}
    priors = {label: dist.Normal(x, 0.5) for label, x in means.items()}
    priors |= {f"sd({label}|id)": dist.HalfNormal(0.6) for label in means}
    truth = dict(
        zip(
            priors,
            [*rng.normal(list(means.values()), 0.5), *abs(rng.normal(0, 0.6, 2))],
            strict=True,
        )
    )
    make = partial(cd.LearningModel, "delta", reward=["pay1", "pay2"], priors=priors)
    return make(
        make(cd.tasks.reversal(12, 60)).simulate(truth, seed=int(rng.integers(2**31)))
    ), truth


@pytest.mark.parametrize("family", [probit_family, ordered_family, learner_family])
def test_simulation_based_calibration(family):
    rng, ranks = np.random.default_rng(0), []
    for seed in range(100):
        model, truth = family(rng)
        draws = short_run(model, seed).draws.sel(parameter=list(truth)).values
        ranks.append((draws < list(truth.values())).mean((0, 1)))
    for own in np.transpose(ranks):
        assert stats.kstest(own, "uniform").pvalue > 0.002
    assert 0.89 < np.mean(abs(np.array(ranks) - 0.5) < 0.475) < 0.99


def test_composite_intervals_cover():
    rng, covered = np.random.default_rng(0), []
    truth, decider = pd.Series({"x": 0.8, "asc[B]": 0.3, "sd(x|id)": 0.7}), np.arange(1200) // 6
    for seed in range(150):
        x = rng.normal(size=1200)
        lead = 0.3 + rng.normal(0.8, 0.7, 200)[decider] * x + rng.normal(size=1200)
        frame = pd.DataFrame(
            {"id": decider, "x_A": 0.0, "x_B": x, "choice": np.where(lead > 0, "B", "A")}
        )
        ends = short_run(
            cd.ProbitModel("choice ~ x", frame, id="id", random=["x"], criterion="AP"), seed
        ).confint()
        covered.append(truth.between(ends["lower"], ends["upper"]))
    assert pd.DataFrame(covered).mean().between(0.9, 0.98).all()


def test_a_mixed_probit_matches_a_grid():
    train = cd.datasets.load_train().query("id <= 25")
    priors = {"price": dist.Normal(0, 2e-3), "sd(price|id)": dist.HalfNormal(2e-3)}
    make = partial(
        cd.ProbitModel, "choice ~ price | 0", train, id="id", random=["price"], priors=priors
    )
    gain = (
        np.where(train["choice"] == "A", 1, -1) * (train["price_A"] - train["price_B"]).to_numpy()
    )
    grid = np.array(
        [(m, s) for m in np.linspace(-3e-3, 1e-3, 41) for s in np.linspace(5e-5, 3e-3, 30)]
    )
    logs = [oracles.binary_mixed_loglik(gain, train["id"], *x) for x in grid]
    exact = special.softmax(logs - (grid**2).sum(1) / 8e-6) @ grid
    sampled, integrated = (
        cd.fit_nuts(make(approximation=x), progress=False) for x in ("auto", "ghk")
    )
    for post in (sampled, integrated):
        assert_allclose((post.params - exact) / post.se, 0, atol=0.12)
    effects = sampled.random_effects()
    assert_allclose(
        (integrated.random_effects()["mean"] - effects["mean"]) / effects["sd"], 0, atol=0.5
    )


def test_leaving_out_subjects_agrees_with_refits():
    frame = data.bandit(2, subjects=12, trials=80)
    make = partial(cd.LearningModel, "delta", priors=sampling.stan_priors())
    # With the default draws, the third subject's estimate has a Monte Carlo SD of about 0.15.
    found = cd.diagnostics.loo(cd.fit_nuts(make(frame), draws=16_000, progress=False), draws=None)
    rng, exact = np.random.default_rng(0), []
    for subject, own in frame.groupby("id"):
        draws = cd.fit_nuts(
            make(frame[frame["id"] != subject]), progress=False
        ).draws.values.reshape(-1, 4)
        draws = np.tile(draws, (25, 1))
        linked = draws[:, :2] + draws[:, 2:] * rng.normal(size=(len(draws), 2))
        alpha, tau, q, logs = (
            special.expit(linked[:, 0]),
            np.exp(linked[:, 1]),
            np.zeros((2, len(draws))),
            0,
        )
        for choice, reward in zip(own["choice"] - 1, own["reward"], strict=True):
            logs += special.log_softmax(tau * q, 0)[choice]
            q[choice] += alpha * (reward - q[choice])
        exact.append(special.logsumexp(logs) - np.log(len(logs)))
    assert_allclose(found.elpd_i, exact, atol=0.15)
