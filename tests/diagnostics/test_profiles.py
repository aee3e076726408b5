import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import choice_dists as cd
from choice_dists.diagnostics import plot_profile, profile
from tests import gamma

matplotlib.use("agg")
CUTOFF = stats.chi2.ppf(0.95, 1)


def test_gamma_profile_matches_a_root_search_and_ignores_the_scale():
    fit, y = cd.fit_mle(gamma.model, gamma.SAMPLE), gamma.SAMPLE

    def excess(shape):
        return (
            2 * (fit.loglik - stats.gamma.logpdf(y, shape, scale=y.mean() / shape).sum()) - CUTOFF
        )

    ends = profile(fit)[["lower", "upper"]]
    expected = [optimize.brentq(excess, fit.params["shape"], x) for x in (1, 9)]
    assert_allclose(ends.loc["shape"], expected, rtol=1e-4)
    assert_allclose(np.exp(ends.loc["log_shape"]), expected, rtol=1e-4)
    assert_allclose(1 / ends.loc["scale"].to_numpy()[::-1], ends.loc["rate"], rtol=1e-4)
    x, deviance = plot_profile(fit, "shape").axes[0].lines[0].get_data()
    assert_allclose(deviance, [excess(value) + CUTOFF for value in x], atol=0.01)


def meta_analysis(y):
    mean, sd = numpyro.sample("mean", dist.Normal()), numpyro.sample("sd", dist.HalfNormal())
    numpyro.sample("y", dist.Normal(mean, (1 + sd**2) ** 0.5), obs=y)


@pytest.mark.filterwarnings("ignore:The maximum is on a boundary")
@pytest.mark.parametrize("spread", [0.95, 1.1, 1.6])
def test_intervals_on_and_near_a_boundary(spread):
    y = spread * stats.zscore(np.random.default_rng(0).normal(size=20))
    fit = cd.fit_mle(meta_analysis, y)

    def of_sd(sd):
        return 2 * (fit.loglik - stats.norm.logpdf(y, 0, np.hypot(1, sd)).sum()) - CUTOFF

    def of_mean(mean):
        scale = max(1, np.hypot(spread, mean))
        return 2 * (fit.loglik - stats.norm.logpdf(y, mean, scale).sum()) - CUTOFF

    table = profile(fit)
    lower = optimize.brentq(of_sd, 0, fit.params["sd"]) if of_sd(0) > 0 else 0
    upper = optimize.brentq(of_sd, fit.params["sd"], 9)
    assert_allclose(table.loc["sd", ["lower", "upper"]], [lower, upper], rtol=2e-3)
    assert table.loc["mean", "upper"] == pytest.approx(optimize.brentq(of_mean, 0, 9), rel=1e-3)


def test_an_end_that_the_data_do_not_bound_is_infinite():
    def model(y):
        numpyro.sample("y", dist.StudentT(numpyro.sample("df", dist.Gamma(2, 0.2))), obs=y)

    y = stats.t.ppf(np.arange(0.5, 30) / 30, 6)
    assert 2 * (stats.t.logpdf(y, 6).sum() - stats.norm.logpdf(y).sum()) < 2
    assert profile(cd.fit_mle(model, y)).loc["df", "upper"] == np.inf


def test_mixed_profile_agrees_with_refits_at_its_ends():
    wine, formula = cd.datasets.load_wine(), "rating ~ temp + contact + (1 | judge)"
    fit, label = cd.fit_mle(cd.OrderedModel(formula, wine)), "sd(Intercept|judge)"
    for end in profile(fit, label).iloc[0, 1:]:
        held = cd.fit_mle(cd.OrderedModel(formula, wine, fixed={label: end}), nodes=20)
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(CUTOFF, abs=0.02)


def test_clustered_profile_of_a_quadratic_is_its_wald_interval():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=y)

    y = np.repeat(np.random.default_rng(0).normal(size=20), 5)
    fit = cd.fit_mle(model, y, cluster=np.arange(100) // 5)
    assert_allclose(profile(fit, level=0.9)[["lower", "upper"]], fit.confint(0.9), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The maximum is on a boundary")
def test_a_learning_rate_at_one_has_a_finite_lower_limit():
    options = {"reward": ["pay1", "pay2"], "formulas": {"alpha": "1", "tau": "1"}}
    model = cd.LearningModel("delta", cd.tasks.reversal(1, 200), **options)
    data = model.simulate({"alpha.Intercept": 9.0, "tau.Intercept": 1.0}, seed=0)
    fit = cd.fit_mle(cd.LearningModel("delta", data, **options))
    assert "boundary of 'alpha.Intercept'" in fit.problems[0]
    _, lower, upper = cd.diagnostics.profile(fit, "alpha.Intercept").iloc[0]
    fixed = {"alpha.Intercept": lower}
    restricted = cd.fit_mle(cd.LearningModel("delta", data, fixed=fixed, **options))
    assert 2 * (fit.loglik - restricted.loglik) == pytest.approx(3.841, abs=0.05)
    assert upper == np.inf
