import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import choice_dists as cd
from choice_dists.diagnostics import bootstrap, monte_carlo, plot_refits
from tests import gamma

matplotlib.use("agg")


@pytest.fixture(scope="module")
def gamma_fit():
    return cd.fit_mle(gamma.model, gamma.SAMPLE)


def test_refits_equal_scipys_and_compile_nothing_more(gamma_fit, compilations):
    drawn = []

    def simulate(sites, rng):
        drawn.append(rng.gamma(sites["shape"], 1 / sites["rate"], 200))
        return drawn[-1]

    refits = monte_carlo(gamma_fit, 20, simulate=simulate)
    expected = [stats.gamma.fit(y, floc=0)[::2] for y in drawn[-20:]]
    assert_allclose(refits.estimates[["shape", "scale"]], expected, rtol=1e-5)
    assert_allclose(refits.errors.iloc[-1], cd.fit_mle(gamma.model, drawn[-1]).se, rtol=1e-4)
    with compilations() as names:
        again = monte_carlo(gamma_fit, 20, simulate=simulate, seed=1)
    assert not names
    assert not np.isin(again.estimates, refits.estimates).any()


def test_gamma_sampling_distribution_and_its_plot(gamma_fit):
    refits = monte_carlo(gamma_fit, 5000, at=gamma.TRUTH)
    table = refits.summary()
    assert refits.counts.to_dict() == {"converged": 5000, "boundary": 0, "failed": 0}
    assert_allclose(table["skewness"], [0.404, 0.410, 0.222, 0.111], atol=0.11)
    assert_allclose(table["bias"][:2], [0.0419, 0.0312], atol=0.012)
    shape, errors, truth = (x["shape"] for x in (refits.estimates, refits.errors, refits.truth))
    ratios = (shape - truth) / errors
    assert_allclose([(ratios < -1.96).mean(), (ratios > 1.96).mean()], [0.027, 0.021], atol=0.007)
    log_ratios = np.log(shape / truth) * shape / errors
    expected = [(log_ratios < -1.959964).mean(), (log_ratios > 1.959964).mean()]
    assert_allclose(table.loc["shape", ["below", "above"]], expected)
    normal, corrected, _ = plot_refits(refits, "shape").axes[0].lines
    x = normal.get_xdata()
    assert_allclose(normal.get_ydata(), stats.norm.pdf(x, 3, 0.2849), rtol=1e-3)
    assert np.average(x, weights=corrected.get_ydata()) == pytest.approx(3.0419, abs=0.005)
    assert (
        monte_carlo(gamma_fit, 4, at=gamma.TRUTH)
        .estimates.round(4)
        .equals(refits.estimates[:4].round(4))
    )


def logit(x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    numpyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)


def test_every_separated_data_set_is_counted_as_failed():
    x, drawn = np.linspace(-2, 2, 10), []

    def simulate(sites, rng):
        drawn.append(1 * (sites["slope"] * x + rng.logistic(size=10) > 0))
        return x, drawn[-1]

    fit = cd.fit_mle(logit, x, np.array([0, 0, 0, 1, 0, 1, 0, 1, 1, 1]))
    with pytest.warns(cd.FitWarning, match=r"of 100 refits failed.*separated"):
        refits = monte_carlo(fit, 100, simulate=simulate)
    separated = np.array([(y == (x > 0)).all() for y in drawn[-100:]])
    assert separated.sum() > 3
    assert np.array_equal(refits.status == "failed", separated)
    assert np.array_equal(refits.estimates["slope"].isna(), separated)
    assert f"{separated.sum()} failed" in repr(refits)


def test_cluster_bootstrap_equals_refits_of_resampled_rows():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=240), np.arange(240) // 8
    y = 1 * (x + rng.normal(size=30)[group] + rng.logistic(size=240) > 0)
    data = pd.DataFrame({"x": x, "y": y, "group": group})
    fit = cd.fit_mle(cd.OrderedModel("y ~ x", data))
    refits = bootstrap(fit.with_covariance("cr0"), 3, cluster="group", seed=5)
    corrected = bootstrap(fit, 3, cluster="group", seed=5)
    rng = np.random.default_rng(5)
    for k in range(3):
        drawn = np.repeat(np.arange(30), rng.multinomial(30, np.full(30, 1 / 30)))
        rows = (8 * drawn[:, None] + np.arange(8)).ravel()
        peer = sm.Logit(y[rows], np.c_[-np.ones(240), x[rows]]).fit(
            disp=0, cov_type="cluster", cov_kwds={"groups": group, "use_correction": False}
        )
        assert_allclose(refits.estimates.iloc[k], peer.params, atol=1e-5)
        assert_allclose(refits.errors.iloc[k], peer.bse, rtol=1e-4)
        refit = cd.fit_mle(cd.OrderedModel("y ~ x", data.iloc[rows]), cluster=group)
        assert_allclose(corrected.errors.iloc[k], refit.se, rtol=1e-4)
        assert_allclose(corrected.degrees_of_freedom.iloc[k], refit.degrees_of_freedom, rtol=1e-4)


def test_mixed_bootstrap_equals_a_refit_of_the_resampled_judges():
    wine, formula = cd.datasets.load_wine(), "rating ~ temp + (1 | judge)"
    refits = bootstrap(cd.fit_mle(cd.OrderedModel(formula, wine), nodes=9), 2, seed=1)
    counts = np.random.default_rng(1).multinomial(9, np.full(9, 1 / 9))
    judges = np.repeat(np.unique(wine["judge"]), counts)
    data = pd.concat(wine[wine["judge"] == x].assign(judge=k) for k, x in enumerate(judges))
    direct = cd.fit_mle(cd.OrderedModel(formula, data), nodes=9)
    assert_allclose(refits.estimates.iloc[0], direct.params, atol=2e-3)
    assert_allclose(refits.errors.iloc[0], direct.se, rtol=2e-3)


def test_frequencies_are_resampled_and_simulated_as_rows():
    data = pd.DataFrame({"y": [0, 1, 0, 1], "x": [0, 0, 1, 1], "n": [60, 40, 30, 70]})
    fit = cd.fit_mle(cd.OrderedModel("y ~ x", data, weights="n"))
    for kind in ("cluster", "parametric"):
        se = bootstrap(fit, 600, kind=kind).se["x"]
        assert se == pytest.approx(np.sqrt((1 / data["n"]).sum()), rel=0.1)


def test_recovery_of_a_task_that_nobody_has_done():
    model = cd.LearningModel(
        "delta",
        cd.tasks.reversal(10, 100),
        reward=["pay1", "pay2"],
        formulas={"alpha": "1", "tau": "1"},
    )
    truth = pd.DataFrame(
        np.random.default_rng(0).uniform([-2, 0.8], [1, 2], (30, 2)), columns=model.labels
    )
    refits = monte_carlo(model, at=truth)
    assert_allclose(refits.truth, truth)
    assert (refits.summary()["correlation"] > 0.9).all()
    assert 0.7 < ((refits.estimates - truth) / refits.errors).stack().std() < 1.3
    assert_allclose(plot_refits(refits).axes[1].lines[0].get_xdata(), truth.iloc[:, 1])
    with pytest.raises(cd.ModelError, match="different true values"):
        refits.confint()


def test_iid_observations_without_a_plate_are_drawn_one_by_one():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=y)

    assert monte_carlo(cd.fit_mle(model, np.arange(25.0)), 1000).se.iloc[0] == pytest.approx(
        0.2, rel=0.1
    )


def test_requests_that_cannot_be_met_name_a_remedy(gamma_fit):
    summed = cd.fit_mle(gamma.summed, *gamma.STATISTICS)
    for call, message in [
        (lambda: monte_carlo(summed), "simulate="),
        (lambda: bootstrap(summed), "parametric"),
        (lambda: monte_carlo(gamma_fit, at={"shape": -1}), "outside their range"),
        (lambda: monte_carlo(gamma_fit, at={"shap": 1}), "Did you mean 'shape'"),
        (lambda: monte_carlo(gamma_fit, simulate=lambda *_: np.ones(3)), "shapes"),
    ]:
        with pytest.raises(cd.ModelError, match=message):
            call()
