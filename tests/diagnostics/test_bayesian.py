import arviz_stats
import jax
import matplotlib
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, log_likelihood
from scipy import special, stats

import choice_dists as cd
from benchmarks import data
from choice_dists import diagnostics

matplotlib.use("agg")
# With a dozen units or fewer, one often has a Pareto k near the limit.
pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")
WINE = cd.datasets.load_wine()
MIXED = cd.OrderedModel("rating ~ temp + contact + (1 | judge)", WINE)
TRIALS = data.bandit(3, subjects=12, trials=40).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def wine():
    return cd.fit_nuts(MIXED, progress=False)


@pytest.fixture(scope="module")
def learner():
    return cd.fit_nuts(cd.LearningModel("delta", TRIALS, trial="trial"), progress=False)


def wine_chances(draws, effects):
    """The probability (S, rows, ...) of each rating, given the judges' effects (S, rows, ...)."""
    cuts = np.pad(
        draws.filter(like="threshold"), [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf)
    )
    shift = draws[["temp[T.warm]", "contact[T.yes]"]].to_numpy() @ [
        WINE["temp"] == "warm",
        WINE["contact"] == "yes",
    ]
    upper, lower = (cuts[:, WINE["rating"].astype(int) - k] - shift for k in (0, 1))
    return special.expit(upper[..., None] - effects) - special.expit(lower[..., None] - effects)


@pytest.mark.slow
def test_a_mixed_model_matches_plain_numpyro_whose_run_opens_too(wine):
    mcmc = MCMC(NUTS(MIXED), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    plain = pd.DataFrame({label: np.array(mcmc.get_samples()[label]) for label in MIXED.labels})
    assert_allclose((wine.params - plain.mean()) / wine.se, 0, atol=0.12)
    assert_allclose(wine.se, plain.std(), rtol=0.15)
    assert_allclose(diagnostics.summary(mcmc, kind="stats")["mean"], plain.mean(), atol=1e-4)
    assert_allclose(
        cd.Posterior.from_mcmc(mcmc).random_effects()["mean"],
        wine.random_effects()["mean"],
        atol=0.1,
    )


def test_pointwise_terms_by_judge_and_by_observation(wine):
    by_judge = wine.to_idata(log_likelihood=True, draws=200)
    draws = by_judge["posterior"].to_dataset()[MIXED.labels].to_dataframe()
    grid = np.linspace(-7, 7, 141)
    chances = wine_chances(draws, draws["sd(Intercept|judge)"].to_numpy()[:, None, None] * grid)
    exact = [
        chances[:, WINE["judge"] == k].prod(1) @ special.softmax(-(grid**2) / 2)
        for k in range(1, 10)
    ]
    assert_allclose(
        by_judge["log_likelihood"]["rating"].values.reshape(200, 9), np.log(exact).T, atol=0.05
    )
    assert list(by_judge["log_likelihood"]["judge"]) == list(range(1, 10))
    terms = diagnostics.log_likelihoods(wine, draws=200)
    assert_allclose(terms.loc["marginal", "mean"], np.log(exact).sum(0).mean(), atol=0.05)
    assert_allclose(terms["mean"].iloc[:4].sum(), terms.loc["marginal", "mean"])

    by_row = wine.to_idata(log_likelihood="observation", predictive=True, draws=200)
    own = (
        by_row["posterior"]["effects(judge)"]
        .sel(judge=WINE["judge"].to_numpy())
        .values.reshape(200, 72, 1)
    )
    logs = np.log(wine_chances(draws, own)[..., 0])
    assert_allclose(by_row["log_likelihood"]["rating"].values.reshape(200, 72), logs, atol=1e-6)
    assert_allclose(log_likelihood(MIXED, wine.sites)["rating"][::20], logs, atol=1e-3)
    hits = by_row["posterior_predictive"]["rating"] == by_row["observed_data"]["rating"]
    assert_allclose(hits.mean(), np.exp(logs).mean(), atol=0.015)


def test_loo_goes_into_arviz_compare(wine):
    pooled = cd.fit_map(cd.OrderedModel("rating ~ 1", WINE))
    table = arviz_stats.compare(
        {"mixed": diagnostics.loo(wine), "none": diagnostics.loo(pooled, "judge")}
    )
    assert list(table.index) == ["mixed", "none"]


def test_frequencies_equal_repeated_rows_in_checks_and_loo():
    counted = WINE.value_counts(["rating", "temp"]).reset_index().query("count > 0")
    fits = [
        cd.fit_map(cd.OrderedModel("rating ~ temp", x, weights=w))
        for x, w in ((WINE, None), (counted, "count"))
    ]
    rows, table = (diagnostics.predictive_check(x, by="temp", draws=1000) for x in fits)
    assert_allclose(
        rows["observed"], pd.crosstab(WINE["temp"], WINE["rating"], normalize="index").stack()
    )
    assert_allclose(table.drop(columns="p"), rows.drop(columns="p"), atol=0.06)
    assert_allclose(*(diagnostics.loo(x).elpd for x in fits), atol=0.01)


def test_draws_whose_nominal_thresholds_cross_are_left_out():
    model = cd.OrderedModel("rating ~ temp", WINE, nominal="~ contact")
    fit = cd.fit_map(model)
    for group in (
        cd.prior_predictive(model, draws=40)["prior"],
        fit.to_posterior(400).idata["posterior"],
    ):
        draws = group.to_dataset().to_dataframe()
        assert (
            np.diff(draws.filter(regex="^threshold").values + draws.filter(like="contact").values)
            > 0
        ).all()


def test_checks_show_an_omitted_term():
    fit = cd.fit_mle(cd.OrderedModel("rating ~ contact", WINE))
    assert diagnostics.predictive_check(fit)["p"].between(0.1, 0.9).all()
    assert (
        diagnostics.predictive_check(fit, by="temp").loc[[("warm", 1), ("cold", 5)], "p"].min()
        > 0.9
    )


def test_a_fit_converts_through_its_own_covariance():
    train = cd.datasets.load_train().assign(
        side=lambda x: np.where(x["id"] % 2, r"$\odd", "_even$")
    )
    fit = cd.fit_mle(cd.ProbitModel("choice ~ price + time", train, id="id"))
    table = diagnostics.summary(fit)
    assert fit.covariance == "cluster"
    assert_allclose(table["sd"], fit.se, rtol=0.05)
    assert_allclose((table["mean"] - fit.params) / fit.se, 0, atol=0.06)
    assert list(fit.idata["posterior"]) == fit.model.labels
    calibration = diagnostics.predictive_check(fit, "calibration", draws=100)
    assert_allclose(
        calibration["mean"], calibration.index.get_level_values("predicted"), atol=0.015
    )
    for kind in ("shares", "calibration"):
        figure = diagnostics.plot_predictive_check(fit, kind, by="side", draws=8)
        figure.canvas.draw()
        assert figure.axes[0].get_title() == r"side = $\odd"
        pyplot.close(figure)


@pytest.mark.parametrize("base", ["A", "C"])
def test_the_prior_of_a_probits_errors_favours_no_base(base):
    model = cd.ProbitModel("choice ~ x1", data.probit(1, 50, 1, 3, random=0), base=base)
    drawn = cd.prior_predictive(model, draws=1500)["prior"]
    covariance, variance = (drawn[label].values[0] for label in model.labels[-2:])
    matrices = stats.wishart(4, 1 + np.eye(2)).rvs(20_000, random_state=0)
    assert stats.ks_2samp(covariance, matrices[:, 0, 1] / matrices[:, 0, 0]).pvalue > 0.001
    # The third difference is distributed as the second is.
    assert (
        stats.ks_2samp(1 + variance - 2 * covariance, matrices[:, 1, 1] / matrices[:, 0, 0]).pvalue
        > 0.001
    )


def test_a_learners_trace_and_parameters_have_intervals(learner):
    draws = learner.idata["posterior"]
    alpha = special.expit(draws["alpha.Intercept"] + draws["effects(id)"].sel(id=5)[..., 0]).values
    expected = [alpha.mean(), *np.quantile(alpha, [0.025, 0.975])]
    assert_allclose(diagnostics.natural_parameters(learner, by="id").loc[("alpha", 5)], expected)
    trace, own = (
        diagnostics.value_trace(learner, draws=400),
        TRIALS.query("id == 5").sort_values("trial"),
    )
    assert trace[["id", "trial"]].equals(TRIALS[["id", "trial"]])
    # The first reward leaves a value of alpha.
    first = own[own["reward"] == 1].iloc[0]
    after = trace[(trace["id"] == 5) & (trace["trial"] == first["trial"] + 1)]
    assert_allclose(after.filter(like=f"q{first['choice']}").iloc[0], expected, atol=0.05)
    figure = diagnostics.plot_value_trace(learner)
    assert len(figure.axes[0].collections) == 2
    pyplot.close(figure)


@pytest.mark.slow
def test_learning_curves_and_leaving_out_subjects(learner):
    curves = diagnostics.predictive_check(learner, draws=100)
    ordered = TRIALS.sort_values(["id", "trial"], ignore_index=True)
    pairs = (ordered["trial"] - 1) // 2
    assert_allclose(curves.loc[2, "observed"], (ordered["choice"] == 2).groupby(pairs).mean())
    stayed = (ordered["choice"].diff() == 0)[ordered["trial"] > 1]
    assert_allclose(curves.loc["same as before", "observed"], stayed.groupby(pairs).mean())
    assert curves["observed"].between(curves["lower"], curves["upper"]).mean() > 0.85
    assert diagnostics.loo(learner).pareto_k.sizes == {"id": 12}
    with pytest.raises(cd.ModelError, match="one-step-ahead"):
        diagnostics.loo(learner, "observation")


def test_a_task_has_a_prior_predictive_check_of_its_times():
    priors = {"ndt.Intercept": dist.Normal(np.log(2), 1e-3)}
    model = cd.LearningModel(
        "rlddm",
        cd.tasks.two_armed(4, 30),
        reward=["pay1", "pay2"],
        formulas={"ndt": "1"},
        priors=priors,
    )
    times = diagnostics.predictive_check(model, "times", draws=40)
    assert times["observed"].isna().all() and (times["lower"] > 2).all()
    assert times.loc[1, "mean"].is_monotonic_increasing


def test_a_posteriors_predictions_of_new_rows_match_a_loop_over_its_draws():
    frame = data.probit(3, 400, 1, 3, random=0)
    model = cd.ProbitModel("choice ~ x1 + x2 + x3 + x4", frame, errors="iid")
    post, new = cd.fit_mle(model).to_posterior(40), frame.tail(20).drop(columns="choice")
    each = [model.predict(x, new) for _, x in post.sample.table.iterrows()]
    found = post.predict(new)
    assert found.index.equals(new.index)
    assert_allclose(found["mean"], np.mean(each, 0))
    assert_allclose(found["upper"], np.quantile(each, 0.975, 0))
