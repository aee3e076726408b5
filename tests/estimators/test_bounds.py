"""Intervals stay inside each parameter's range."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import expit, logit

import choice_dists as cd
from choice_dists.diagnostics import derived, wald_test
from choice_dists.estimators import wald
from choice_dists.estimators.bounds import find_bounds
from choice_dists.estimators.objective import Request
from choice_dists.estimators.preparation import Setting

Z = stats.norm.ppf(0.975)
INF = np.inf


def find_model_bounds(model, labels):
    return find_bounds(Setting(model, (), {}, Request("none")), pd.Index(labels)).to_numpy()


def test_limits_are_symmetric_on_the_log_logit_and_fisher_scales():
    signs = np.array([-1, 1])
    cases = [
        ((0.3, 1.2, 0, INF), 0.3 * np.exp(signs * 1.2 / 0.3)),
        ((0.3, 1.2, -INF, 1), 1 - 0.7 * np.exp(-signs * 1.2 / 0.7)),
        ((0.9, 0.2, 0, 1), expit(logit(0.9) + signs * 0.2 / 0.09)),
        ((0.8, 0.5, -1, 1), np.tanh(np.arctanh(0.8) + signs * 0.5 / 0.36)),
        ((0.3, 1.2, -INF, INF), [-0.9, 1.5]),
        ((0.0, 0.0, 0, 1), [0, 0]),
        ((1e-9, 1.0, 0, 1), [0, 1]),
        ((0.5, np.nan, 0, 1), [np.nan, np.nan]),
    ]
    for arguments, expected in cases:
        assert_allclose(list(wald.compute_limits(*arguments).values()), expected, atol=1e-12)


def test_ranges_follow_the_supports():
    def model():
        numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        numpyro.sample("corr", dist.LKJ(2))
        numpyro.sample("chol", dist.LKJCholesky(2))
        numpyro.sample("cov", dist.Wishart(3.0, np.eye(2)))
        numpyro.param("negative", -1.0, constraint=constraints.less_than(0.0))
        high = numpyro.sample("high", dist.Uniform(jnp.arange(2.0), jnp.exp(2.0)).to_event(1))
        numpyro.sample("nested", dist.Uniform(0.0, high[0]))
        numpyro.sample("free", dist.Normal())

    expected = {
        "shares[2]": (0, 1),
        "corr[1,0]": (-1, 1),
        "chol[1,0]": (-1, 1),
        "chol[1,1]": (0, 1),
        "cov[0,0]": (0, INF),
        "cov[1,0]": (-INF, INF),
        "negative": (-INF, 0),
        "high[1]": (1, np.exp(2)),
        "nested": (0, INF),
        "free": (-INF, INF),
    }
    assert_allclose(find_model_bounds(model, list(expected)), list(expected.values()))


DETERMINISTIC_SITES = {
    "exp": (lambda x, sd: jnp.exp(x[0]), (0, INF)),
    "softplus": (lambda x, sd: jax.nn.softplus(x[0]), (0, INF)),
    "sigmoid": (lambda x, sd: 5 * jax.nn.sigmoid(x[0]), (0, 5)),
    "logistic": (lambda x, sd: 1 / (1 + jnp.exp(-x[0])), (0, 1)),
    "ndtr": (lambda x, sd: dist.Normal().cdf(x[0]), (0, 1)),
    "softmax": (lambda x, sd: jax.nn.softmax(x)[1], (0, 1)),
    "tanh": (lambda x, sd: jnp.tanh(x[1]), (-1, 1)),
    "variance": (lambda x, sd: sd**2, (0, INF)),
    "square": (lambda x, sd: 1 - x[0] ** 2, (-INF, 1)),
    "precision": (lambda x, sd: 1 / sd**2, (0, INF)),
    "cost": (lambda x, sd: -jnp.exp(x[0]), (-INF, 0)),
    "ratio": (lambda x, sd: sd / x[0], (-INF, INF)),
    "effect": (lambda x, sd: x[0] + sd * x[1], (-INF, INF)),
    "log": (lambda x, sd: jnp.log(sd), (-INF, INF)),
}


def test_deterministic_sites_get_the_ranges_of_their_formulas():
    def model():
        x = numpyro.param("x", np.zeros(2))
        sd = numpyro.sample("sd", dist.HalfNormal())
        for name, (function, _) in DETERMINISTIC_SITES.items():
            numpyro.deterministic(name, function(x, sd))

    expected = [bounds for _, bounds in DETERMINISTIC_SITES.values()]
    assert_allclose(find_model_bounds(model, list(DETERMINISTIC_SITES)), expected)


def test_formula_models_state_their_ranges():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, 6)), columns=[f"{x}_{k}" for x in "ab" for k in "ABC"])
    data = data.assign(id=np.arange(60) // 6, choice=rng.choice(list("ABC"), 60))
    options = {"id": "id", "random": ["a", "b"], "correlated": True}
    prior = {"a": dist.TruncatedNormal(0, 1, high=0.5)}
    model = cd.ProbitModel("choice ~ a + b", data, priors=prior, **options)
    expected = {
        "a": (-INF, 0.5),
        "b": (-INF, INF),
        "sd(a|id)": (0, INF),
        "corr(a,b|id)": (-1, 1),
        "Sigma[B,C]": (-INF, INF),
        "Sigma[C,C]": (0, INF),
    }
    assert_allclose(find_model_bounds(model, list(expected)), list(expected.values()))


@pytest.mark.slow
def test_shares_and_a_saved_sd_stay_in_range():
    saved = cd.load(Path(__file__).parents[1] / "saved" / "format1_fit.nc")
    row = saved.summary().table.loc["sd(Intercept|judge)"]
    expected = row["estimate"] * np.exp(np.array([-Z, Z]) * row["se"] / row["estimate"])
    assert_allclose(row[["lower", "upper"]], expected)
    assert np.isnan(row["p"])
    with pytest.raises(cd.ModelError, match="outside its range"):
        wald_test(saved, {"sd(Intercept|judge)": -1})
    fit = cd.fit_mle(cd.OrderedModel("y ~ 1", pd.DataFrame({"y": 1 * (np.arange(10) > 0)})))
    expected = expit(logit(0.9) + np.array([-Z, Z]) / np.sqrt(10 * 0.09))
    assert_allclose(cd.diagnostics.shares(fit).iloc[1, 2:], expected, 1e-3)


def test_a_hand_written_fit_and_its_functions_stay_in_range():
    def model(y):
        numpyro.sample("y", dist.Bernoulli(numpyro.sample("rate", dist.Beta(1, 1))), obs=y)

    fit = cd.fit_mle(model, 1.0 * (np.arange(10) > 0))
    expected = expit(logit(0.9) + np.array([-Z, Z]) / np.sqrt(10 * 0.09))
    assert_allclose(fit.confint().loc["rate"], expected, 1e-4)
    assert fit.summary().table.loc["rate", ["z", "p"]].isna().all()
    assert_allclose(derived(fit, lambda p: p["rate"]).iloc[0, 2:], expected, 1e-4)
    complement = derived(fit, lambda p: 1 - p["rate"], bounds=(0, 1))
    assert_allclose(complement.iloc[0, 2:], 1 - expected[::-1], 1e-4)
    with pytest.raises(cd.ModelError, match="not within bounds="):
        derived(fit, lambda p: -p["rate"], bounds=(0, 1))
    with pytest.raises(cd.ModelError, match=r"takes \(lower, upper\)"):
        derived(fit, lambda p: p["rate"], bounds=0)
