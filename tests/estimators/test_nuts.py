import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import special, stats

import choice_dists as cd
from benchmarks.cases import train_model

COUNTS = np.array([[0, 1, 0, 2], [4, 6, 3, 5]])


def poisson(y):
    with numpyro.plate("group", 2):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.sample("y", dist.Poisson(rate[:, None]), obs=y)


def test_a_conjugate_posterior_with_labels(compilations):
    post = cd.fit_nuts(poisson, COUNTS, progress=False)
    exact = stats.gamma(2 + COUNTS.sum(1), scale=1 / 5)
    assert_allclose(post.params[["rate[0]", "rate[1]"]], exact.mean(), rtol=0.04)
    assert_allclose(post.se, exact.std(), rtol=0.07)
    assert post.idata["posterior"]["rate"].sizes == {"chain": 4, "draw": 1000, "group": 2}
    assert (post.idata["observed_data"]["y"] == COUNTS).all()
    table = post.summary()
    assert_allclose(table["mean"], post.params)
    assert (table["r_hat"] < 1.01).all()
    with compilations() as names:
        assert cd.fit_nuts(poisson, COUNTS, progress=False).params.equals(post.params)
    assert names == []
    more = post.to_idata(log_likelihood=True, predictive=True)
    rates = more["posterior"]["rate"].values[..., None]
    assert_allclose(more["log_likelihood"]["y"], stats.poisson.logpmf(COUNTS, rates))
    assert_allclose(
        more["posterior_predictive"]["y"].values.mean((0, 1, 3)), exact.mean(), rtol=0.08
    )
    prior = cd.prior_predictive(poisson, COUNTS, draws=4000)["prior_predictive"]["y"]
    assert_allclose([prior.mean(), prior.var()], stats.nbinom(2, 0.5).stats(), rtol=0.1)


@pytest.mark.slow
def test_a_formula_model_matches_a_grid():
    train = cd.datasets.load_train().head(60)
    model = cd.ProbitModel(
        "choice ~ I(price / 1e-3) | 0", train, priors={"I(price / 0.001)": dist.Normal(0, 1e-6)}
    )
    post = cd.fit_nuts(model, progress=False)
    gain = (
        np.where(train["choice"] == "A", 1, -1)
        * (train["price_A"] - train["price_B"]).to_numpy()
        * 1e3
    )
    grid = np.linspace(-4e-6, 4e-6, 4001)
    weights = special.softmax(
        special.log_ndtr(np.outer(grid, gain)).sum(1) - (grid / 1e-6) ** 2 / 2
    )
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert_allclose([post.params.item(), post.se.item()], [mean, sd], atol=0.1 * sd)
    assert list(post.summary().index) == model.labels
    again = Predictive(model, post.sites, return_sites=model.labels)(jax.random.key(0))
    assert_allclose(again[model.labels[0]].mean(), post.params.item(), rtol=1e-4)
    assert list(post.idata["posterior"]) == ["I(price ÷ 0.001)"]
    chances = special.ndtr(np.outer(grid, gain))
    assert_allclose(cd.diagnostics.loo(post).elpd_i, -np.log(weights @ (1 / chances)), atol=0.03)
    predicted = post.predict(train.head(1), draws=1000).xs(train["choice"][0], axis=1, level=1)
    ends = np.interp([0.025, 0.975], weights.cumsum(), chances[:, 0])
    assert_allclose(predicted.iloc[0], [weights @ chances[:, 0], *sorted(ends)], atol=0.03)


def test_a_param_has_a_flat_prior():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=COUNTS[1])

    post = cd.fit_nuts(model, progress=False)
    assert_allclose([post.params["mean"], post.se["mean"]], [4.5, 0.5], atol=0.04)


def schools(y, error):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    sd = numpyro.sample("sd", dist.HalfNormal(5))
    with numpyro.plate("school", 8):
        effect = numpyro.sample("effect", dist.Normal(mean, sd))
        numpyro.sample("y", dist.Normal(effect, error), obs=y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("scale", [1, 0.002], ids=["funnel", "well measured"])
def test_a_centred_hierarchy_needs_no_tuning_and_leaves_units_out_marginally(scale):
    y, error = (
        np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
        scale * np.array([15, 10, 16, 11, 9, 11, 10, 18]),
    )
    post = cd.fit_nuts(schools, y, error, progress=False)
    mean, sd = (x.ravel() for x in np.meshgrid(np.arange(-25, 30, 0.2), np.arange(0.05, 30, 0.1)))
    each = stats.norm.logpdf(y, mean[:, None], np.hypot(sd[:, None], error))
    weights = special.softmax(each.sum(1) - (mean**2 + sd**2) / 50)
    first = mean + (y[0] - mean) * sd**2 / (sd**2 + error[0] ** 2)
    labels = ["mean", "sd", "effect[0]"]
    assert_allclose(
        (post.params[labels] - np.c_[mean, sd, first].T @ weights) / post.se[labels], 0, atol=0.08
    )
    assert_allclose(post.se["sd"] ** 2, np.cov(sd, aweights=weights), rtol=0.15)
    assert post.statistics["n_steps"].mean() < 16
    total = each.sum(1) - (mean**2 + sd**2) / 50
    left_out = special.logsumexp(total) - special.logsumexp(total[:, None] - each, axis=0)
    assert_allclose(cd.diagnostics.loo(post, draws=None).elpd_i, left_out, atol=0.12)
    assert post.random_effects().loc[("school", 0, "effect"), "mean"] == pytest.approx(
        post.params["effect[0]"]
    )


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_missing_and_masked_observations_are_left_out():
    y, seen = np.random.default_rng(0).normal(1, 2, 30), np.arange(30) < 20

    def model():
        mean, sd = numpyro.param("mean", 0.0), numpyro.sample("sd", dist.HalfNormal(3))
        with numpyro.plate("rows", 30):
            numpyro.sample("y", dist.Normal(mean, sd), obs=y, obs_mask=seen)

    post, grid = cd.fit_nuts(model, progress=False), np.linspace(0.5, 6, 500)
    weights = special.softmax(-19 * np.log(grid) - 10 * y[seen].var() / grid**2 - grid**2 / 18)
    assert_allclose(post.params[["mean", "sd"]], [y[seen].mean(), weights @ grid], atol=0.03)
    assert cd.diagnostics.loo(post, "observation").n_data_points == 20


def line(x, y):
    a, b = numpyro.sample("a", dist.Normal(0, 1e5)), numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Normal(a + b * x, numpyro.sample("sd", dist.HalfNormal())), obs=y)


def test_units_far_from_one_need_no_tuning_and_the_result_pickles():
    rng = np.random.default_rng(0)
    x = rng.normal(5e7, 1e6, 30)
    y = 3e3 + 2e-4 * x + rng.normal(size=30)
    post, exact = cd.fit_nuts(line, x, y, progress=False), stats.linregress(x, y)
    assert_allclose(post.params["b"], exact.slope, atol=0.1 * exact.stderr)
    assert_allclose(post.se["b"], exact.stderr, rtol=0.1)
    assert list(pickle.loads(pickle.dumps(post)).summary(var_names="b").index) == ["b"]


def test_a_large_sample_has_a_checked_stand_in_that_keeps_a_rare_term_skewed():
    rare, chosen = np.arange(20_000) < 12, np.arange(20_000) % 3 == 0
    frame = pd.DataFrame({"rare": 1.0 * rare, "y": np.where(rare, np.arange(20_000) > 1, chosen)})
    post = cd.fit_nuts(
        cd.OrderedModel("y ~ rare", frame, priors={"rare": dist.Normal(0, 3)}), progress=False
    )
    assert "of 20000 terms" in post.approximation and post.shift < 0.1
    grid = np.linspace(-4, 12, 2001)
    logits = grid + special.logit(chosen[12:].mean())
    weights = special.softmax(
        10 * special.log_expit(logits) + 2 * special.log_expit(-logits) - grid**2 / 18
    )
    assert_allclose(post.params["rare"], weights @ grid, atol=0.05)
    assert_allclose(
        post.confint().loc["rare"], np.interp([0.025, 0.975], weights.cumsum(), grid), atol=0.15
    )


def pairs(y):
    mean = numpyro.sample("mean", dist.Normal(1, 0.5))

    def log_prob(first, second):
        return sum(
            dist.Normal(mean).log_prob(jnp.take_along_axis(y, x, -1)) for x in (first, second)
        )

    cd.pairwise_factor("y", log_prob, np.ones(y.shape, bool))


def test_a_composite_posterior_has_the_sandwich_spread_and_no_pointwise_terms(float64):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(50, 4)) + rng.normal(0, 2, (50, 1))
    sandwich = y.mean(1).var() / 50
    variance = 1 / (1 / sandwich + 4)
    exact = stats.norm(variance * (y.mean() / sandwich + 4), variance**0.5)
    adjusted = cd.curvature_adjusted(pairs, y)
    logs = [log_density(adjusted, (), {}, {"mean": x})[0] for x in (0.0, 0.7)]
    assert_allclose(np.diff(logs), np.diff(exact.logpdf([0, 0.7])), rtol=1e-3)
    post = cd.fit_nuts(pairs, y, progress=False)
    assert_allclose(
        [post.params.item(), post.se.item()], [exact.mean(), exact.std()], atol=0.07 * exact.std()
    )
    with pytest.raises(cd.ModelError, match="composite"):
        cd.diagnostics.loo(post)


def test_a_composite_probit_is_adjusted_by_default():
    model = train_model(cd.datasets.load_train(), criterion="AP", random=None)
    fit, post = cd.fit_mle(model), cd.fit_nuts(model, progress=False)
    assert (fit.se / fit.with_covariance("hessian").se).max() > 1.4
    # The adjustment is linear in the variance's logarithm, where its spread is the sandwich's.
    relative = np.log(post.draws.sel(parameter="Sigma[B,B]")).std().item()
    spreads = [*post.se[:-1], relative * fit.params["Sigma[B,B]"]]
    assert_allclose(spreads, fit.se, rtol=0.1)
    assert_allclose(((post.params - fit.params) / fit.se).drop("Sigma[B,B]"), 0, atol=0.3)


def test_one_warning_names_the_parameters_and_a_remedy():
    def model():
        numpyro.sample("fine", dist.Normal())
        numpyro.sample("y", dist.Normal(numpyro.sample("sign", dist.Normal()) ** 2, 0.05), obs=4.0)

    with pytest.warns(cd.FitWarning, match=r"disagree on 'sign' \(.*tighten the priors") as caught:
        post = cd.fit_nuts(model, draws=300, chains=8, progress=False)
    assert len(caught) == 1 and not post.converged
    for options in ({"draws": 2}, {"chains": 1.5}, {"target_accept": 80}):
        with pytest.raises(cd.ModelError, match=next(iter(options))):
            cd.fit_nuts(model, **options)
