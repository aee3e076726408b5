from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.special import expit, polygamma
from scipy.stats import gamma as pivot
from scipy.stats import norm

import choice_dists as cd
from choice_dists.diagnostics import derivatives, skewness
from tests import gamma

# By the exact cumulants; 400,000 simulated MLEs give 0.404, 0.410, 0.222 and 0.111.
SKEWNESS, BIAS = [0.398, 0.400, 0.220, 0.113], [0.0419, 0.0312]


@pytest.fixture(scope="module")
def gamma_fit():
    return cd.fit_mle(gamma.model, gamma.SAMPLE)


@pytest.fixture(scope="module")
def wine():
    return cd.datasets.load_wine()


def test_gamma_table_from_a_fit(gamma_fit):
    table = skewness(gamma_fit, gamma.TRUTH)
    assert list(table.index) == ["shape", "rate", "scale", "log_shape"]
    assert_allclose(table["skewness"], SKEWNESS, atol=1e-3)
    assert_allclose(table["bias"][:2], BIAS, rtol=2e-3)
    assert_allclose(table["corrected"], table["estimate"] - table["bias"])


@pytest.mark.parametrize("option", [{"constant_hessian": True}, {"simulate": gamma.simulate}])
def test_gamma_table_from_a_single_sum(option):
    plain = skewness(gamma.loglik, [3, 2], *gamma.STATISTICS, **option)
    assert_allclose(plain["skewness"], SKEWNESS[:2], atol=1e-3)
    assert_allclose(plain["bias"], BIAS, rtol=2e-3)
    fitted = skewness(cd.fit_mle(gamma.summed, *gamma.STATISTICS), gamma.TRUTH, **option)
    assert_allclose(fitted["skewness"], SKEWNESS, atol=1e-3)


def test_observed_units_supply_the_joint_cumulant():
    def terms(p, y):
        return dist.Gamma(p["shape"], 1 / p["scale"]).log_prob(y)

    table = skewness(terms, {"shape": 3, "scale": 0.5}, gamma.SAMPLE)
    assert table.loc["scale", "skewness"] == pytest.approx(0.220, abs=1e-3)
    assert table["noise"].isna().all()


def test_corrected_interval_of_an_exponential_mean_is_nearly_exact():
    y = np.random.default_rng(1).exponential(2, 400)
    table = skewness(lambda mean, y: -y / mean - jnp.log(mean), y.mean(), y).iloc[0]
    exact = y.mean() / pivot(400, scale=1 / 400).ppf([0.975, 0.025])
    wald = y.mean() + np.array([-1.96, 1.96]) * table["se"]
    assert (abs(table[["lower", "upper"]] - exact) < 0.15 * abs(wald - exact)).all()


def test_binary_probit_matches_cumulants_summed_over_both_outcomes():
    rng = np.random.default_rng(2)
    x = np.c_[rng.exponential(size=120), -np.ones(120)]
    data = pd.DataFrame({"x": x[:, 0], "y": (x @ [1, 0.5] + rng.normal(size=120) > 0) * 1})
    fit = cd.fit_mle(cd.OrderedModel("y ~ x", data, link="probit"))
    eta, second, third, joint = x @ fit.params[["x", "threshold[0|1]"]], 0, 0, 0
    for sign in (-1, 1):
        z = sign * eta
        mills = norm.pdf(z) / norm.cdf(z)
        bend = -mills * (z + mills)
        second += norm.cdf(z) * bend
        third += norm.cdf(z) * sign * (-bend * (z + 2 * mills) - mills)
        joint += norm.cdf(z) * bend * sign * mills
    inverse = np.linalg.inv(-(x.T * second) @ x)
    along = x @ inverse / np.sqrt(np.diag(inverse))
    table = skewness(fit).loc[["x", "threshold[0|1]"]]
    assert_allclose(table["skewness"], (2 * third + 3 * joint) @ along**3, atol=0.02)
    leverage = np.sum(x @ inverse * x, 1)
    assert_allclose(table["bias"], ((joint + third / 2) * leverage) @ x @ inverse, rtol=0.05)


def test_marginal_fit_matches_the_exact_one_way_layout():
    # The ML variance of 30 group means is (sd² + 1/5) χ²₂₉ / 30.
    def layout(y):
        mean = numpyro.sample("mean", dist.Normal())
        sd = numpyro.sample("sd", dist.HalfNormal())
        numpyro.deterministic("variance", sd**2)
        with numpyro.plate("groups", 30, dim=-2):
            numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal(mean, sd))), obs=y)

    rng = np.random.default_rng(3)
    fit = cd.fit_mle(
        layout, rng.normal(size=(30, 1)) + rng.normal(size=(30, 5)), integrate="groups"
    )
    table = skewness(fit, {"sd": 1.0})
    assert_allclose(table["skewness"][["mean", "variance"]], [0, np.sqrt(8 / 30)], atol=0.02)
    assert table.loc["variance", "bias"] == pytest.approx(-1.2 / 30, rel=0.03)


@pytest.mark.slow
def test_units_and_frequencies_do_not_matter(wine):
    wine = wine.assign(x=(wine["temp"] == "warm") * 1.0)
    counted = wine.groupby(["rating", "x"], observed=True).size().rename("n").reset_index()
    plain = skewness(cd.fit_mle(cd.OrderedModel("rating ~ x", wine)))
    other = skewness(
        cd.fit_mle(cd.OrderedModel("rating ~ x", counted.eval("x = 1e6 * x"), weights="n"))
    )
    assert_allclose(other["skewness"], plain["skewness"], atol=0.025)
    assert 1e6 * other.loc["x", "bias"] == pytest.approx(plain.loc["x", "bias"], rel=0.05)


def autoregression(y):
    numpyro.sample("y", dist.Normal(numpyro.param("rho", 0.0) * y[:-1]), obs=y[1:])


def test_lagged_outcomes_need_a_simulator_and_then_show_their_bias():
    def simulate(sites, rng):
        return lfilter([1], [1, -sites["rho"]], rng.normal(size=300))[-201:]

    fit = cd.fit_mle(autoregression, simulate({"rho": 0.6}, np.random.default_rng(0)))
    with pytest.raises(cd.ModelError, match="lagged"):
        skewness(fit)
    table = skewness(fit, {"rho": 0.6}, simulate=simulate)
    # The bias is -2ρ / n, and all of it comes from the dependence between terms.
    assert table["bias"].iloc[0] == pytest.approx(-1.2 / 200, rel=0.2)


def test_what_breaks_the_formulas_is_refused(wine):
    with pytest.raises(cd.ModelError, match="single sum"):
        skewness(gamma.loglik, [3, 2], *gamma.STATISTICS)
    build = partial(cd.OrderedModel, "rating ~ temp", wine.assign(w=np.linspace(1, 2, 72)))
    for fit, cause in [
        (cd.fit_mle(build(), cluster="judge"), "clustered"),
        (cd.fit_mle(build(sampling_weights="w")), "sampling-weighted"),
        (cd.fit_map(build()), "fit_mle"),
        (build(), "fit_mle"),
    ]:
        with pytest.raises(cd.ModelError, match=cause):
            skewness(fit)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_gamma_derivatives(gamma_fit, order):
    n, logs, total = gamma.STATISTICS
    rate = {1: n * 3 / 2 - total, 2: -n * 3 / 4, 3: n * 6 / 8, 4: -n * 18 / 16}[order]
    shape = -n * polygamma(order - 1, 3) + (order == 1) * (n * np.log(2) + logs)
    found = derivatives(gamma.loglik, [3, 2], n, logs, total, order=order).to_numpy()
    assert_allclose([found[(0,) * order], found[(1,) * order]], [shape, rate])
    if order == 3:
        assert_allclose([found[1, 0, 1], found[0, 1, 0]], [-n / 4, 0], atol=1e-9)
        fitted = derivatives(gamma_fit, gamma.TRUTH, order=3)
        assert_allclose(fitted, found, atol=1e-8)
        assert fitted.loc["shape", "rate", "rate"] == pytest.approx(-n / 4)


def test_derivatives_of_formula_fits(wine):
    data = wine.assign(high=(wine["rating"].astype(int) > 3) * 1, x=np.linspace(0, 1, 72), n=2)
    fit = cd.fit_mle(cd.OrderedModel("high ~ x", data, weights="n"))
    x = np.c_[-np.ones(72), data["x"]]
    p = expit(x @ fit.params)
    expected = np.einsum("n,ni,nj,nk", -2 * p * (1 - p) * (1 - 2 * p), x, x, x)
    assert_allclose(derivatives(fit, order=3), expected, rtol=1e-8)
    mixed = cd.fit_mle(cd.OrderedModel("rating ~ temp + (1 | judge)", wine))
    assert_allclose(-derivatives(mixed, order=2), mixed.information, rtol=2e-3, atol=5e-3)
