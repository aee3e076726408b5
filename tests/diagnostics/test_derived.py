import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import choice_dists as cd
from benchmarks import data
from choice_dists import diagnostics
from choice_dists.diagnostics import derived, elasticities, marginal_effects, shares
from tests.simulated import grouped, trips

matplotlib.use("agg")
TRIPS, FORMULA = trips(), "choice ~ np.log(cost) + time + time:age | age + area"
TRAIN = cd.datasets.load_train()


@pytest.fixture(scope="module")
def fit():
    return cd.fit_mle(cd.ProbitModel(FORMULA, TRIPS, id="id", errors="iid"))


@pytest.fixture(scope="module")
def mixed():
    options = {"id": "id", "random": ["price", "time"], "correlated": True, "criterion": "AP"}
    return cd.fit_mle(cd.ProbitModel("choice ~ price + time + change | 0", TRAIN, **options))


def test_delta_method_and_draws(fit):
    (a, b), cov = fit.params[labels := ["time", "np.log(cost)"]], fit.cov.loc[labels, labels]
    slope = np.array([1 / b, -a / b**2])
    delta = derived(fit, lambda p: p["time"] / p["np.log(cost)"])
    assert_allclose(delta.iloc[0, :2], [a / b, np.sqrt(slope @ cov @ slope)], rtol=1e-5)
    assert_allclose(
        derived(fit, lambda p: p).loc[fit.params.index, ["lower", "upper"]], fit.confint(), 1e-6
    )
    drawn = derived(fit, lambda p: {"odds": np.exp(p["time"])}, draws=4000, level=0.9)
    assert_allclose(drawn.iloc[0, 2:], np.exp(fit.confint(0.9).loc["time"]), rtol=5e-3)
    chance = derived(fit, lambda p: p["time"] > a + fit.se["time"], draws=4000)["estimate"].iloc[0]
    assert chance == pytest.approx(stats.norm.sf(1), abs=0.02)
    post = fit.to_posterior(400)
    assert_allclose(
        derived(post, lambda p: p[labels]).iloc[:, :2].T, [post.params[labels], post.se[labels]]
    )
    with pytest.raises(cd.ModelError, match="Did you mean 'time'"):
        derived(fit, lambda p: p["tme"])


def test_margins_match_differences_of_predict(fit):
    def share(**changes):
        return fit.predict(TRIPS.assign(**changes)).mean()

    effects, found = marginal_effects(fit)["estimate"], elasticities(fit, "cost")["estimate"]
    for label, column in [("cost[car]", "cost_car"), ("time[bus]", "time_bus"), ("age", "age")]:
        slope = (
            share(**{column: TRIPS[column] + 1e-5}) - share(**{column: TRIPS[column] - 1e-5})
        ) / 2e-5
        assert_allclose(effects[label], slope, rtol=1e-5)
    assert_allclose(effects["area: town - city"], share(area="town") - share(area="city"))
    higher, lower = (share(cost_rail=TRIPS["cost_rail"] * np.exp(x)) for x in (1e-5, -1e-5))
    assert_allclose(found["cost[rail]"], np.log(higher / lower) / 2e-5, rtol=1e-5)
    held = TRIPS.assign(cost_car=TRIPS["cost_car"].mean())
    slope = np.diff([share(cost_car=held["cost_car"] + x) for x in (-1e-5, 1e-5)], axis=0) / 2e-5
    assert_allclose(marginal_effects(fit, "cost[car]", newdata=held)["estimate"], slope[0], 1e-5)
    scenario = shares(fit, TRIPS.eval("cost_car = 2 * cost_car"))["estimate"]
    assert_allclose(scenario["change"], share(cost_car=2 * TRIPS["cost_car"]) - share())


def test_margins_of_simulated_probabilities_match_differences_of_predict():
    frame = data.probit(0, 150, 2, 4, random=2).assign(on_D=np.arange(300) % 3 > 0)
    frame = frame[frame["on_D"] | (frame["choice"] != "D")]
    options = {"id": "id", "random": "x1", "errors": "iid", "available": {"D": "on_D"}}
    fit = cd.fit_mle(cd.ProbitModel("choice ~ x1 + x2", frame, **options))
    higher, lower = (
        fit.predict(frame.assign(x1_B=frame["x1_B"] + x), points=2048).mean() for x in (1e-4, -1e-4)
    )
    found = marginal_effects(fit, "x1").loc["x1[B]"]
    assert_allclose((found["estimate"] - (higher - lower) / 2e-4) / found["se"], 0, atol=0.02)
    found = shares(fit).loc["baseline"]
    assert_allclose((found["estimate"] - (higher + lower) / 2) / found["se"], 0, atol=0.02)


def test_margins_of_a_mixed_ordered_model_match_differences_of_predict():
    frame = grouped().assign(z=np.random.default_rng(0).uniform(size=600))
    model = cd.OrderedModel(
        "y ~ x + (1 + x | g)", frame, link="cloglog", scale="~ x", nominal="~ z"
    )
    fit = cd.fit_map(model, integration="laplace")
    for name in ("x", "z"):
        higher, lower = (fit.predict(frame.eval(f"{name} = {name} + {x}")) for x in (1e-5, -1e-5))
        found = marginal_effects(fit, name)["estimate"]
        assert_allclose(found, (higher - lower).mean() / 2e-5, rtol=1e-5)


def test_errors_of_margins_match_the_bootstrap(fit):
    refits = diagnostics.bootstrap(fit, 300)
    for function in (elasticities, marginal_effects):
        assert_allclose(function(refits, "cost")["se"], function(fit, "cost")["se"], rtol=0.15)


def test_long_data_and_frequencies_give_the_same_margins():
    wide, formula = (
        TRIPS.assign(n=1 + TRIPS["id"] % 2, trip=range(600)),
        "choice ~ cost + time | age",
    )
    long = pd.wide_to_long(
        wide, ["cost", "time"], "trip", "mode", sep="_", suffix=r"\w+"
    ).reset_index()
    fits = [
        cd.fit_mle(cd.ProbitModel(formula, wide.loc[wide.index.repeat(wide["n"])], errors="iid")),
        cd.fit_mle(
            cd.ProbitModel(
                formula, long, occasion="trip", alternative="mode", weights="n", errors="iid"
            )
        ),
    ]
    for function in (elasticities, marginal_effects, shares):
        assert_allclose(*map(function, fits), rtol=1e-3, atol=1e-6)
    with pytest.raises(cd.DataError, match="weights 'n'"):
        shares(fits[1], long.drop(columns="n"))


def test_marginal_effects_match_statsmodels_and_refuse_a_jump():
    frame = TRIPS.assign(y=1 * (TRIPS["choice"] == "car"), old=TRIPS["age"] > 0, n=TRIPS["id"] % 5)
    ours = marginal_effects(cd.fit_mle(cd.OrderedModel("y ~ cost_car + old", frame, link="probit")))
    peer = sm.Probit(frame["y"], sm.add_constant(frame[["cost_car", "old"]].astype(float))).fit(
        disp=0
    )
    peer = peer.get_margeff(dummy=True)
    assert_allclose(ours.xs(1, level="y").iloc[:, :2].T, [peer.margeff, peer.margeff_se], rtol=1e-4)
    with pytest.raises(cd.ModelError, match="jump"):
        marginal_effects(cd.fit_mle(cd.OrderedModel("y ~ I(n > 2.5)", frame)))
    fit = cd.fit_mle(cd.OrderedModel("y ~ np.log1p(income)", frame.eval("income = 2e4 * n")))
    p = fit.predict()[1]
    expected = np.mean(p * (1 - p) * fit.params.iloc[1] / (1 + 2e4 * frame["n"]))
    assert marginal_effects(fit)["estimate"].iloc[1] == pytest.approx(expected, rel=5e-3)


def test_willingness_to_pay_with_a_fixed_cost():
    options = {"id": "id", "random": "time", "fixed": {"price": -0.001}, "criterion": "AP"}
    fit = cd.fit_mle(cd.ProbitModel("choice ~ price + time + change | 0", TRAIN, **options))
    table, (mean, sd) = (
        diagnostics.willingness_to_pay(fit, "price"),
        fit.params[["time", "sd(time|id)"]],
    )
    assert_allclose(
        table.loc["time", "estimate"], [1000 * mean, 1000 * sd, stats.norm.sf(0, mean, sd)]
    )
    assert table.loc[("change", "mean"), "se"] == pytest.approx(1000 * fit.se["change"])


def test_a_random_cost_gives_quantiles_and_no_mean(mixed, fit):
    p, table = mixed.params, diagnostics.willingness_to_pay(mixed, "price")["estimate"]
    u, v = stats.qmc.MultivariateNormalQMC([0, 0], rng=0).random(2**17).T
    r, cost = p["corr(price,time|id)"], p["price"] + p["sd(price|id)"] * u
    time = p["time"] + p["sd(time|id)"] * (r * u + np.sqrt(1 - r**2) * v)
    for name, values in (("time", -time / cost), ("change", -p["change"] / cost)):
        below = [np.mean(values < x) for x in table[name][:5]]
        assert_allclose(below, [0.1, 0.25, 0.5, 0.75, 0.9], atol=1e-3)
        assert table[name, "wrong sign"] == pytest.approx(np.mean(values > 0), abs=1e-3)
        assert "mean" not in table[name]
    with pytest.raises(cd.ModelError, match="time:age"):
        diagnostics.willingness_to_pay(fit, "time")
    curved = cd.fit_mle(cd.ProbitModel("choice ~ np.log(price) + price + time | 0", TRAIN))
    with pytest.raises(cd.ModelError, match="enters 'price' too"):
        diagnostics.willingness_to_pay(curved, "np.log(price)")


def test_individual_coefficients_match_a_grid(mixed):
    p, table = mixed.params, diagnostics.individual_coefficients(mixed)
    u, v = np.meshgrid(*[np.linspace(-6, 6, 121)] * 2)
    r, cost = p["corr(price,time|id)"], p["price"] + p["sd(price|id)"] * u
    time = p["time"] + p["sd(time|id)"] * (r * u + np.sqrt(1 - r**2) * v)
    for person, rows in list(TRAIN.groupby("id"))[:5]:
        weights = stats.norm.pdf(u) * stats.norm.pdf(v)
        for x in rows.itertuples():
            gap = cost * (x.price_A - x.price_B) + time * (x.time_A - x.time_B)
            gap += p["change"] * (x.change_A - x.change_B)
            weights *= stats.norm.cdf(gap if x.choice == "A" else -gap)
        mean = np.average(time, weights=weights)
        sd = np.average((time - mean) ** 2, weights=weights) ** 0.5
        assert_allclose(table.loc[(person, "time")], [mean, sd], atol=0.01 * sd)


def test_residuals_show_an_omitted_variable():
    fit = cd.fit_mle(cd.ProbitModel("choice ~ cost + time", TRIPS, errors="iid"))
    table = diagnostics.predictive_check(fit, "residuals", against="age", draws=100).loc["car"]
    bins = pd.qcut(TRIPS["age"], 8)
    assert_allclose(table["observed"], fit.residuals()["car"].groupby(bins).mean(), atol=0.015)
    assert table["observed"].iloc[-1] > table["upper"].iloc[-1]
    figure = diagnostics.plot_residuals(fit, "age", draws=20, newdata=trips(seed=1))
    assert [x.get_xlabel() for x in figure.axes] == ["age"] * 3
    assert len(diagnostics.plot_calibration(fit, draws=20).legends[0].get_texts()) == 3
