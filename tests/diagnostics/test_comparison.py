from functools import cache

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import choice_dists as cd
from choice_dists.diagnostics import coefficient_table, compare, heldout_loglik, lr_test, wald_test

WINE, TRAIN = cd.datasets.load_wine(), cd.datasets.load_train()[:1000]


@cache
def ordered(terms, **options):
    return cd.fit_mle(cd.OrderedModel(f"rating ~ {terms}", WINE, **options))


@cache
def probit(terms="price + time | 0", **options):
    return cd.fit_mle(cd.ProbitModel(f"choice ~ {terms}", TRAIN, id="id", **options))


def test_criteria_and_tests_match_statsmodels():
    small, full = ordered("temp"), ordered("temp + contact")
    x = pd.get_dummies(WINE[["temp", "contact"]], drop_first=True, dtype=float)
    peers = [
        OrderedModel(WINE["rating"].astype(int), x.iloc[:, :k], distr="logit").fit(
            method="bfgs", disp=0
        )
        for k in (1, 2)
    ]
    table, ratio = compare({"small": small, "full": full}), 2 * (peers[1].llf - peers[0].llf)
    assert_allclose(table[["AIC", "BIC"]], [[x.aic, x.bic] for x in peers], atol=1e-4)
    assert_allclose(table["delta_AIC"], [ratio - 2, 0], atol=1e-4)
    assert_allclose(lr_test(full, small), [ratio, ratio, 1, stats.chi2.sf(ratio, 1)], rtol=1e-4)
    assert lr_test(full, ordered("temp", nominal="~ contact"))["df"] == 3


def test_a_variance_at_zero_halves_the_p_value():
    plain, mixed = ordered("temp + contact"), ordered("temp + contact + (1 | judge)")
    found = lr_test(plain, mixed)
    assert found["p"] == pytest.approx(stats.chi2.sf(2 * (mixed.loglik - plain.loglik), 1) / 2)
    both = lr_test(ordered("temp"), mixed)
    assert both["p"] == pytest.approx(stats.chi2.sf(both["ratio"], [1, 2]).mean())
    z = (mixed.params / mixed.se)["sd(Intercept|judge)"]
    assert wald_test(mixed, "sd(Intercept|judge)")["p"] == pytest.approx(stats.norm.sf(z / 2), 1e-4)
    table = compare([plain, mixed])
    assert_allclose(table["BIC"] + 2 * table["loglik"], np.log(9) * np.array([6, 7]))


def test_wald_test_matches_statsmodels():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"]).assign(g=np.arange(200) // 5)
    data["y"] = 1 * (0.3 * data["a"] + rng.logistic(size=200) > 0)
    fit = cd.fit_mle(cd.OrderedModel("y ~ a + b", data), covariance="cr0", cluster="g")
    peer = sm.Logit(data["y"], sm.add_constant(data[["a", "b"]])).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": data["g"], "use_correction": False}
    )
    for ours, theirs in [
        (["a", "b"], "a = 0, b = 0"),
        ({"a": 0.1}, "a = 0.1"),
        (lambda p: [p["a"] - p["b"], 2 * p["b"] - 2 * p["a"]], "a = b"),
    ]:
        expected = peer.wald_test(theirs, scalar=True)
        assert_allclose(
            wald_test(fit, ours)[["statistic", "p"]],
            [expected.statistic, expected.pvalue],
            rtol=1e-4,
        )
    for twice in (
        lambda p: [p["a"], p["a"] - 1],
        lambda p: [p["a"] / p["b"] - 2, p["b"] / p["a"] - 0.5],
    ):
        with pytest.raises(cd.ModelError, match="contradict or repeat"):
            wald_test(fit, twice)
    specific = probit("price | 0 | time")
    assert wald_test(specific, "time").equals(wald_test(specific, ["time[A]", "time[B]"]))


def test_adjusted_ratio_uses_the_eigenvalues_of_the_sandwich():
    small, full = (
        probit(criterion="AP"),
        probit("price + time + change + comfort | 0", criterion="AP"),
    )
    dropped = ["change", "comfort"]
    naive = full.with_covariance("hessian").cov.loc[dropped, dropped]
    weights = np.linalg.eigvals(np.linalg.solve(naive, full.cov.loc[dropped, dropped]))
    found = lr_test(small, full)
    assert found["df"] == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert found["statistic"] == pytest.approx(found["ratio"] * weights.sum() / (weights**2).sum())
    assert_allclose(compare([small, full])[["CLAIC", "CLBIC"]].iloc[1], [full.claic, full.clbic])


def test_a_generic_coefficient_nests_in_specific_ones():
    generic, specific = probit(), probit("price | 0 | time")
    wald = wald_test(specific, lambda p: p["time[A]"] - p["time[B]"])
    assert lr_test(generic, specific)["statistic"] == pytest.approx(wald["statistic"], rel=0.03)


def test_fits_that_differ_are_refused():
    def refit(data, **options):
        return cd.fit_mle(cd.OrderedModel("rating ~ temp", data, **options))

    fit, mixed = ordered("temp"), cd.OrderedModel("rating ~ temp + (1 | judge)", WINE)
    for pair, cause in [
        ((probit(), probit(criterion="AP")), "criteria"),
        ((probit(criterion="FP"), probit(criterion="AP")), "criteria"),
        ((fit, cd.fit_map(fit.model)), "criteria"),
        ((fit, refit(WINE[1:])), "different data"),
        ((fit, refit(WINE.assign(rating=WINE["rating"].array[::-1]))), "different data"),
        ((fit, refit(WINE.assign(n=2), weights="n")), "different data"),
        ((cd.fit_mle(mixed), cd.fit_mle(mixed, integration="laplace")), "defaults"),
    ]:
        with pytest.raises(cd.ModelError, match=cause):
            compare(pair)
    assert compare([fit, refit(WINE.sample(frac=1, random_state=0))])["delta_AIC"].max() < 1e-8
    for null in (ordered("contact"), ordered("temp", link="probit")):
        with pytest.raises(cd.ModelError, match="nested=True"):
            lr_test(null, ordered("temp", scale="~ temp"))


def test_restrictions_that_break_the_nesting_are_noticed():
    offset = cd.fit_mle(cd.OrderedModel("rating ~ temp + bottle", WINE, fixed={"bottle": 0.1}))
    tied = cd.ProbitModel(
        "choice ~ price + time + change | 1", TRAIN, id="id", equal=[("time", "change")]
    )
    for pair in [(offset, ordered("temp + contact")), (probit(), cd.fit_mle(tied))]:
        with pytest.raises(cd.ModelError, match="do not look nested"):
            lr_test(*pair)


def test_scales_masks_and_layouts_count_as_they_should():
    def model(y, scale=1.0, mask=True):
        with numpyro.handlers.scale(scale=scale), numpyro.handlers.mask(mask=mask):
            numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)).expand([8]), obs=y)

    y = np.arange(8.0)
    for options in ({"scale": 3.0}, {"mask": y > 2}):
        with pytest.raises(cd.ModelError, match="different data"):
            compare([cd.fit_mle(model, y), cd.fit_mle(model, y, **options)])
    long = pd.wide_to_long(
        TRAIN, ["price", "time"], ["id", "choiceid"], "trip", "_", "[AB]"
    ).reset_index()
    options = {"id": "id", "occasion": "choiceid", "alternative": "trip"}
    shuffled = cd.ProbitModel(
        "choice ~ price + time | 0", long.sample(frac=1, random_state=0), **options
    )
    assert compare([probit(), cd.fit_mle(shuffled)])["delta_AIC"].max() < 1e-6


def test_heldout_data_do_not_move_a_support():
    def model(y):
        mean = numpyro.sample("mean", dist.Uniform(0, 10 * y.mean()))
        numpyro.sample("y", dist.Exponential(1 / mean), obs=y)

    y = np.arange(1.0, 9)
    expected = stats.expon.logpdf(3 * y, scale=4.5).sum()
    assert heldout_loglik(cd.fit_mle(model, y), 3 * y) == pytest.approx(expected, rel=1e-5)


def test_evidence_of_conjugate_models_and_their_data():
    def model(y, scale):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, scale))), obs=y)

    y = np.random.default_rng(0).normal(size=12)
    fits = [cd.fit_map(model, y, scale) for scale in (1.0, 5.0)]
    exact = [stats.multivariate_normal(cov=np.eye(12) + x**2).logpdf(y) for x in (1, 5)]
    assert_allclose(compare(fits)["log_evidence"], exact)
    with pytest.raises(cd.ModelError, match="different data"):
        compare([fits[0], cd.fit_map(model, 2 * y, 1.0)])
    assert heldout_loglik(fits[0], y[:3], 1.0) == pytest.approx(
        stats.norm.logpdf(y[:3], y.sum() / 13).sum()
    )
    expected = stats.norm.logpdf(y[:3], y.sum() / 13, (1 + 1 / 13) ** 0.5).sum()
    assert heldout_loglik(fits[0].to_posterior(), y[:3], 1.0, draws=2000) == pytest.approx(
        expected, abs=0.02
    )


def test_coefficient_table_across_criteria_and_as_latex():
    full, pairwise = probit(), probit(criterion="AP", random="time")
    table = coefficient_table({"100% full": full, "AP_1": pairwise})
    assert table.loc["time", ("AP_1", "se")] == pairwise.se["time"]
    assert table.loc["Sigma[B,B]", "100% full"].tolist()[0] == 1
    assert table.loc["sd(time|id)", "100% full"].isna().all()
    latex = table.round(6).to_latex()
    assert r"{100\% full}" in latex and r"{AP\_1}" in latex
    assert r"sd(time\textbar{}id) &  &  & " in latex


def test_heldout_likelihoods_are_sums_of_log_predictions():
    fit, rest = probit(criterion="AP"), cd.datasets.load_train()[1000:1200]
    chosen = (fit.predict(rest) * pd.get_dummies(rest["choice"])).sum(axis=1)
    assert_allclose(heldout_loglik(fit, rest, by_unit=True), np.log(chosen))
    assert heldout_loglik(fit, rest.drop(columns="id")) == pytest.approx(np.log(chosen).sum())


def test_heldout_rows_of_known_judges_match_a_grid():
    fitted, rest = WINE[WINE["bottle"].astype(int) > 2], WINE[WINE["bottle"].astype(int) <= 2]
    fit = cd.fit_mle(cd.OrderedModel("rating ~ contact + (1 | judge)", fitted))
    cuts, z = np.r_[-np.inf, fit.params[:4], np.inf], np.linspace(-8, 8, 401)[:, None]

    def loglik(data):
        eta = fit.params.iloc[4] * (data["contact"] == "yes").to_numpy() + fit.params.iloc[5] * z
        k = data["rating"].astype(int).to_numpy()
        p = stats.logistic.cdf(cuts[k] - eta) - stats.logistic.cdf(cuts[k - 1] - eta)
        by_judge = np.exp(np.log(p) @ pd.get_dummies(data["judge"]).to_numpy())
        return np.log(np.average(by_judge, 0, stats.norm.pdf(z[:, 0]))).sum()

    assert heldout_loglik(fit, rest) == pytest.approx(loglik(rest), abs=0.01)
    conditional = heldout_loglik(fit, rest, conditional=True)
    assert conditional == pytest.approx(loglik(WINE) - loglik(fitted), abs=0.01)


def test_a_learners_later_trials_continue_its_earlier_ones():
    options = {"reward": ["pay1", "pay2"], "formulas": {"alpha": "1", "tau": "1"}}
    task = cd.LearningModel("delta", cd.tasks.reversal(6, 40), **options)
    data = task.simulate({"alpha.Intercept": -0.5, "tau.Intercept": 1.2})
    fit, late = (
        cd.fit_mle(cd.LearningModel("delta", data.query("trial <= 30"), **options)),
        data["trial"] > 30,
    )
    expected = np.log(cd.diagnostics.value_trace(fit, data)["p"][late]).sum()
    assert heldout_loglik(fit, data[late], conditional=True) == pytest.approx(expected)
    with pytest.raises(cd.ModelError, match="conditional=True"):
        heldout_loglik(fit, data[late])
    odd = cd.fit_mle(cd.LearningModel("delta", data[::2], trial="trial", **options))
    with pytest.raises(cd.ModelError, match="come before"):
        heldout_loglik(odd, data[1::2], conditional=True)
    sticky = cd.fit_mle(
        cd.LearningModel(
            cd.rules.Delta(perseveration=True),
            fit.model.data,
            **options | {"formulas": {"alpha": "1", "tau": "1", "perseveration": "1"}},
        )
    )
    assert lr_test(fit, sticky)["df"] == 1
