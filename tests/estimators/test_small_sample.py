"""The CR2 correction and its t reference, against closed forms and dense matrix algebra."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, stats

import choice_dists as cd
from choice_dists.diagnostics import derived, profile, wald_test
from choice_dists.estimators.small_sample import ClusterScores, correct_sandwich
from tests.simulated import trips

CLUSTER_COUNT = 5


def mean_model(y):
    means = numpyro.param("mean", np.zeros(y.shape[1]))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(means).to_event(1), obs=y)


@pytest.fixture(scope="module")
def cluster_means():
    return np.random.default_rng(1).normal(0.6, 1, (CLUSTER_COUNT, 2))


@pytest.fixture(scope="module")
def mean_fit(cluster_means):
    return cd.fit_mle(mean_model, cluster_means, cluster=np.arange(CLUSTER_COUNT))


def test_a_mean_of_clusters_gets_students_t(mean_fit, cluster_means):
    expected = stats.ttest_1samp(cluster_means, 0)
    limits = np.transpose(expected.confidence_interval(0.9))
    assert_allclose(mean_fit.degrees_of_freedom, CLUSTER_COUNT - 1)
    assert_allclose(mean_fit.se, stats.sem(cluster_means))
    assert_allclose(mean_fit.confint(0.9), limits, 1e-6)
    assert_allclose(mean_fit.summary().table["p"], expected.pvalue, 1e-6)
    assert_allclose(profile(mean_fit, level=0.9)[["lower", "upper"]], limits, atol=1e-3)
    assert_allclose(wald_test(mean_fit, "mean[0]")["p"], expected.pvalue[0], 1e-5)
    difference = derived(mean_fit, lambda p: p["mean[0]"] - p["mean[1]"])
    paired = stats.ttest_rel(*cluster_means.T).confidence_interval()
    assert_allclose(difference.loc["value", ["lower", "upper"]], paired, 1e-5)
    assert "t with 4.0 degrees of freedom" in repr(mean_fit)
    assert "uncorrected" in repr(mean_fit.with_covariance("cr0", cluster=np.arange(CLUSTER_COUNT)))


def test_a_joint_test_is_hotellings(mean_fit, cluster_means):
    mean = cluster_means.mean(0)
    t_squared = CLUSTER_COUNT * mean @ np.linalg.solve(np.cov(cluster_means.T), mean)
    f_ratio = t_squared * (CLUSTER_COUNT - 2) / (2 * (CLUSTER_COUNT - 1))
    expected = [2 * f_ratio, 2, CLUSTER_COUNT - 2, stats.f.sf(f_ratio, 2, CLUSTER_COUNT - 2)]
    assert_allclose(wald_test(mean_fit, "mean"), expected, 1e-5)
    with pytest.raises(cd.ModelError, match="too few for a Wald test of 2"):
        wald_test(mean_fit.with_covariance(cluster=[0, 0, 0, 1, 1]), "mean")


def test_draws_have_the_t_reference(mean_fit):
    errors = mean_fit.sampling_distribution.sample_errors(20_000, 0) / mean_fit.se.to_numpy()
    assert stats.kstest(errors[:, 0], stats.t(CLUSTER_COUNT - 1).cdf).pvalue > 0.01
    assert stats.kstest(errors[:, 1], stats.norm.cdf).pvalue < 0.01
    assert_allclose(mean_fit.to_posterior(20_000).confint(), mean_fit.confint(), atol=0.05)


@pytest.mark.parametrize(("cluster_count", "size"), [(3, 5), (6, 3), (12, 2)])
def test_the_correction_is_bell_and_mccaffreys_for_a_regression(cluster_count, size):
    """With residuals of ±1, the scores' outer products are the clusters' exact information."""
    rng = np.random.default_rng(cluster_count)
    clusters = rng.permutation(np.repeat(np.arange(cluster_count), 7 + np.arange(cluster_count)))
    x = rng.normal(size=(len(clusters), size))
    x[:, 0] += clusters % 2
    residuals = rng.choice([-1.0, 1.0], len(x))
    bread = np.linalg.inv(x.T @ x)
    annihilator = np.eye(len(x)) - x @ bread @ x.T
    masks = [clusters == index for index in range(cluster_count)]
    adjusted = [
        linalg.fractional_matrix_power(annihilator[mask][:, mask], -0.5) @ x[mask] @ bread
        for mask in masks
    ]
    changes = np.array([residuals[mask] @ a for mask, a in zip(masks, adjusted, strict=True)])
    terms = np.array([annihilator[:, mask] @ a for mask, a in zip(masks, adjusted, strict=True)])
    eigenvalues = np.array([np.linalg.eigvalsh(t.T @ t) for t in terms.T])

    ones = np.ones(len(x))
    data = ClusterScores(x * residuals[:, None], ones, ones, clusters, np.ones(cluster_count))
    actual = correct_sandwich(data, x.T @ x, np.zeros((size, size)))
    assert_allclose(actual.matrix, changes.T @ changes)
    assert_allclose(
        actual.compute_degrees_of_freedom(np.eye(size)),
        eigenvalues.sum(1) ** 2 / (eigenvalues**2).sum(1),
    )


def test_a_parameter_of_one_cluster_keeps_its_model_based_error():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"group": np.arange(900) % 3, "x": rng.normal(size=900)})
    data["y"] = 1 * (data["x"] + rng.logistic(size=900) > 0)
    fit = cd.fit_mle(cd.OrderedModel("y ~ x + C(group)", data), cluster="group")
    dummies = fit.params.index.drop("x")
    assert_allclose(fit.se[dummies], fit.with_covariance("hessian").se[dummies], rtol=0.1)
    assert "3 of 4 directions" in repr(fit)


def test_fewer_deciders_than_parameters_are_clustered_and_many_change_little():
    train = cd.datasets.load_train()
    few = cd.fit_mle(cd.ProbitModel("choice ~ price + time", train.head(30), id="id"))
    assert few.covariance == "cluster"
    assert few.degrees_of_freedom.between(1, 2).all()
    assert_allclose(derived(few, lambda p: p[few.params.index]).iloc[:, 2:], few.confint(), 1e-5)
    many = cd.fit_mle(cd.ProbitModel("choice ~ price + time", train, id="id"))
    widths = [x.confint().diff(axis=1)["upper"] for x in (many, many.with_covariance("cr0"))]
    assert (widths[0] / widths[1]).between(1, 1.04).all()


def test_advice_for_a_single_sum_can_be_followed():
    def model(y):
        numpyro.factor("sum", dist.Normal(numpyro.param("mean", 0.0)).log_prob(y).sum())

    fit = cd.fit_mle(model, np.arange(4.0))
    for options in ({"kind": "robust"}, {"cluster": [0, 0, 1, 1]}):
        with pytest.raises(cd.ModelError, match="covariance='hessian'"):
            fit.with_covariance(**options)
    assert_allclose(fit.with_covariance("hessian").se, 0.5)


def test_format_one_opens_with_its_uncorrected_errors():
    fit = cd.load(Path(__file__).parents[1] / "saved" / "format1_clusters.nc")
    data = fit.model.data
    expected = sm.Probit(data["choice"] == "B", data["x_B"] - data["x_A"]).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": data["id"], "use_correction": False}
    )
    assert_allclose(fit.se, expected.bse, 1e-4)
    assert_allclose(fit.confint(), expected.conf_int(), 1e-4)
    assert_allclose(fit.predict()["B"], expected.predict(), atol=1e-5)
    assert (fit.with_covariance().se > fit.se).all()


@pytest.mark.slow
def test_heavy_tailed_draws_give_valid_covariances():
    fit = cd.fit_mle(cd.ProbitModel("choice ~ cost + time", trips(2, 60), id="id"))
    table = cd.diagnostics.shares(fit, draws=400)
    assert table.stack().between(0, 1).all()


def test_an_outlier_among_many_clusters_is_not_taken_for_leverage():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1200)
    y = (x + rng.normal(size=len(x)) > 0).astype(int)
    x[0], y[0] = 6.0, 0
    data = pd.DataFrame({"x": x, "y": y, "id": np.arange(len(x)) // 4})
    fit = cd.fit_mle(cd.OrderedModel("y ~ x", data, link="probit"), cluster="id")
    # The outlier's share of the probit's information about the slope is under a tenth.
    assert fit.degrees_of_freedom["x"] > 50
    assert fit.se["x"] == pytest.approx(fit.with_covariance("cr0", cluster="id").se["x"], rel=0.05)
