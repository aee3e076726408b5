"""Scenarios that add or withdraw alternatives, or that cover some of the rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

import choice_dists as cd
from choice_dists.diagnostics import elasticities, marginal_effects, shares
from choice_dists.diagnostics.baselines import select_baseline
from choice_dists.diagnostics.continuity import find_discontinuous_terms
from tests.simulated import trips

MODES = ["bus", "car", "rail"]
FORMULA = "choice ~ cost + time | 0"
TRIPS = trips(40, 4, sd=0.5).assign(task=np.tile(np.arange(4), 40))
WITH_TRAM = TRIPS.assign(cost_tram=1.5, time_tram=TRIPS["time_bus"][::-1].to_numpy())
WITHOUT_BUS = TRIPS.drop(columns=["cost_bus", "time_bus"])
SCENARIOS = {
    "added": (WITH_TRAM, [*MODES, "tram"]),
    "withdrawn": (WITHOUT_BUS, MODES[1:]),
    "replaced": (WITH_TRAM.drop(columns=["cost_bus", "time_bus"]), [*MODES[1:], "tram"]),
}
LONG_OPTIONS = {"id": "id", "occasion": "task", "alternative": "mode"}


def build_model(frame=TRIPS, formula=FORMULA, **options):
    return cd.ProbitModel(formula, frame, **{"errors": "iid"} | options)


def make_long(wide):
    long = pd.wide_to_long(wide, ["cost", "time"], ["id", "task"], "mode", "_", r"\w+")
    return long.reset_index().assign(choice=lambda x: x["choice"] == x["mode"])


def compute_probabilities(frame, modes, params):
    """Integrate over the chosen alternative's error and a random time coefficient."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(32)
    weights /= weights.sum()
    cost, time = (frame[[f"{x}_{mode}" for mode in modes]].to_numpy() for x in ("cost", "time"))
    slopes = params["time"] + params.get("sd(time|id)", 0) * nodes
    utility = params["cost"] * cost + slopes[:, None, None] * time
    utility *= np.sqrt(2 / params.get("Sigma[car,car]", 1))
    columns = {}
    for j, mode in enumerate(modes):
        differences = utility[..., [j]] - np.delete(utility, j, -1)
        columns[mode] = weights @ (ndtr(differences[..., None] + nodes).prod(2) @ weights)
    return pd.DataFrame(columns, frame.index)


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize(
    ("options", "params", "tolerance"),
    [
        ({}, {}, 1e-6),
        ({"fixed": {"cost": -0.8}}, {"Sigma[car,car]": 2.5}, 1e-6),
        pytest.param({"random": "time"}, {"sd(time|id)": 0.5}, 2e-3, marks=pytest.mark.slow),
    ],
)
def test_predictions_match_quadrature(name, options, params, tolerance):
    frame, modes = SCENARIOS[name]
    params = {"cost": -0.8, "time": -0.5} | params
    expected = compute_probabilities(frame, modes, params)
    model = build_model(id="id", **options)
    params = {label: params[label] for label in model.labels}
    wide = model.predict(params, frame)
    assert_allclose(wide, expected.reindex(columns=wide.columns, fill_value=0), atol=tolerance)
    assert set(wide) == {*MODES, *modes}
    long = make_long(frame)
    predicted = build_model(make_long(TRIPS), **LONG_OPTIONS, **options).predict(params, long)
    table = long.assign(p=predicted).pivot(index=["id", "task"], columns="mode", values="p")
    assert_allclose(table[modes], expected, atol=tolerance)


def test_simulated_choices_follow_the_new_alternatives():
    frame, modes = SCENARIOS["replaced"]
    params = {"cost": -0.8, "time": -0.5, "sd(time|id)": 0.5}
    many = pd.concat([frame.drop(columns="id")] * 200, ignore_index=True)
    simulated = build_model(id="id", random="time").simulate(params, many)
    expected = compute_probabilities(frame, modes, params).mean()
    assert_allclose(simulated.value_counts(normalize=True)[modes], expected, atol=0.01)


@pytest.mark.slow
def test_shares_margins_and_heldout_data_of_fits_and_posteriors():
    fit = cd.fit_mle(build_model())
    frame, modes = SCENARIOS["replaced"]
    all_modes = [*MODES, "tram"]

    def compute_shares(data, own_modes=modes):
        mean = compute_probabilities(data, own_modes, fit.params).mean()
        return mean.reindex(all_modes, fill_value=0)

    table = shares(fit, frame)["estimate"]
    assert list(table["change"].index) == all_modes
    assert_allclose(table["scenario"], compute_shares(frame), atol=1e-6)
    assert_allclose(table["baseline"], compute_shares(TRIPS, MODES), atol=1e-6)
    reverse = shares(fit, TRIPS, baseline=frame)["estimate"]
    assert_allclose(reverse["change"], -table["change"], atol=1e-9)
    higher, lower = (compute_shares(frame.assign(cost_tram=1.5 + x)) for x in (1e-4, -1e-4))
    slopes = (higher - lower) / 2e-4
    effects = marginal_effects(fit, "cost[tram]", newdata=frame)["estimate"]
    assert_allclose(effects, slopes, atol=1e-5)
    ratios = elasticities(fit, "cost", newdata=frame)["estimate"]["cost[tram]"]
    assert_allclose(ratios[modes], (1.5 * slopes / compute_shares(frame))[modes], atol=1e-4)

    posterior = fit.to_posterior(100)
    assert_allclose(shares(posterior, frame)["estimate"], table, atol=0.01)
    assert_allclose(posterior.predict(frame)["mean"].mean(), table["scenario"], atol=0.01)
    heldout = frame.assign(choice=posterior.simulate(frame))
    probabilities = compute_probabilities(frame, modes, fit.params)
    expected = sum(np.log(probabilities.loc[k, x]) for k, x in heldout["choice"].items())
    assert cd.diagnostics.heldout_loglik(fit, heldout) == pytest.approx(expected, abs=0.05)
    with pytest.raises(TypeError, match=r"shares\(\).*'by'"):
        shares(fit, by="area")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "choice ~ cost + time"}, r"'tram'.*asc\[car\]"),
        ({"formula": "choice ~ cost | 0 | time"}, r"'tram'.*time\[bus\]"),
        ({"errors": "full"}, "'tram'.*full error covariance"),
    ],
)
def test_an_alternative_that_needs_parameters_is_refused_by_name(options, message):
    for convert, layout in ((lambda x: x, {}), (make_long, LONG_OPTIONS)):
        model = build_model(convert(TRIPS), **options, **layout)
        with pytest.raises(cd.DataError, match=message):
            model.with_data(convert(WITH_TRAM))
        assert not model.with_data(convert(WITHOUT_BUS)).choices.available[:, 0].any()


def test_incomplete_and_misspelled_alternatives_are_refused():
    with pytest.raises(cd.DataError, match=r"'cost_tram'.*no column for 'time'"):
        build_model().with_data(TRIPS.assign(cost_tram=1.0))
    with pytest.raises(cd.DataError, match="'time' has no column for 'bus'"):
        build_model().with_data(TRIPS.drop(columns="time_bus"))
    model = build_model(formula="choice ~ cost + time + age | 0", absent={"age": "bus"})
    with pytest.raises(cd.DataError, match=r"'tram'.*whether the shared column 'age'"):
        model.with_data(WITH_TRAM)
    long = make_long(TRIPS)
    with pytest.raises(cd.DataError, match="'Car'"):
        build_model(long, **LONG_OPTIONS).with_data(long.replace({"mode": {"car": "Car"}}))


def test_a_product_that_is_named_like_a_summary_is_refused_and_never_ignored():
    model, params = build_model(), {"cost": -0.8, "time": -0.5}
    with pytest.raises(cd.DataError, match=r"'budget' were a new alternative.*Rename"):
        model.predict(params, TRIPS.assign(cost_budget=1.0, time_budget=3.0))
    renamed = model.predict(params, TRIPS.assign(cost_cheap=1.0, time_cheap=3.0))
    assert list(renamed) == [*MODES, "cheap"]
    assert_allclose(model.predict(params, TRIPS.assign(cost_max=9.0)), model.predict(params))


def test_a_column_in_another_pattern_withdraws_no_alternative():
    frame = TRIPS.rename(columns={f"time_{mode}": f"{mode}_time" for mode in MODES})
    with pytest.raises(cd.DataError, match="'time' has no column for 'bus', 'rail'"):
        build_model(frame, "choice ~ time | 0").with_data(frame.assign(time_car=1.0))


@pytest.mark.slow
def test_known_deciders_keep_their_coefficients_for_a_new_alternative():
    fit = cd.fit_mle(build_model(id="id", random="time", criterion="AP"))
    modes, predicted = [*MODES, "tram"], fit.predict(WITH_TRAM, conditional=True)
    deviation = fit.random_effects()["mode"].iloc[0]
    params = {"cost": fit.params["cost"], "time": fit.params["time"] + deviation}
    assert_allclose(predicted[:4], compute_probabilities(WITH_TRAM[:4], modes, params), atol=1e-6)
    heldout = WITH_TRAM.query("task == 0").assign(choice="tram")
    expected = np.log(compute_probabilities(heldout, modes, fit.params)["tram"]).sum()
    assert cd.diagnostics.heldout_loglik(fit, heldout) == pytest.approx(expected, abs=0.1)


def test_new_labels_and_their_availability():
    model = build_model(TRIPS.assign(has_car=True), available={"car": "has_car"})
    frame = model.data.assign(cost_bus_blue=1, time_bus_blue=1, has_bus_blue=TRIPS["task"] > 0)
    scenario = model.with_data(frame)
    assert list(scenario.alternatives) == [*MODES, "bus_blue"]
    assert_array_equal(scenario.choices.available[:, 3], TRIPS["task"] > 0)
    withdrawn = model.with_data(model.data.filter(regex="^(?!.*car)"))
    assert not withdrawn.choices.available[:, 1].any()


def test_a_withdrawn_alternative_is_not_read_from_unused_columns():
    model = build_model(TRIPS.assign(BUS_TIME=9.0, TIME_BUS=9.0, COST_BUS=9.0))
    scenario = model.with_data(model.data.drop(columns=["cost_bus", "time_bus"]))
    assert not scenario.choices.available[:, 0].any()


INDEX_CHANGES = {
    "kept": lambda x: x,
    "reset": lambda x: x.reset_index(drop=True),
    "duplicated": lambda x: x.set_axis([0] * len(x)),
    "reset and filtered": lambda x: x.reset_index(drop=True).iloc[3:],
    "reset, no response": lambda x: x.reset_index(drop=True).drop(columns="choice"),
}


@pytest.mark.parametrize("change_index", INDEX_CHANGES.values(), ids=INDEX_CHANGES)
@pytest.mark.parametrize("family", ["probit", "panel", "ordered"])
def test_the_baseline_has_the_rows_of_the_scenario(family, change_index):
    frame = TRIPS.assign(w=1 + TRIPS["id"] % 3).set_axis(TRIPS.index + 7)
    if family == "ordered":
        frame["choice"] = pd.Categorical(frame["choice"], MODES, ordered=True)
        model = cd.OrderedModel("choice ~ cost_car + time_car", frame, weights="w")
    else:
        keys = {"id": "id", "occasion": "task"} if family == "panel" else {}
        model = build_model(frame, weights="w", **keys)
    for seed, fraction in enumerate([0.05, 0.4, 1]):
        expected = change_index(frame.sample(frac=fraction, random_state=seed))
        scenario = model.with_data(expected.assign(cost_car=1.1 * expected["cost_car"]))
        baseline = select_baseline(model, scenario)
        assert_array_equal(baseline.data["cost_car"], expected["cost_car"])
        assert_array_equal(baseline.weights, expected["w"])


def test_the_baseline_of_long_data_has_whole_occasions():
    long = make_long(TRIPS)
    model = build_model(long, **LONG_OPTIONS)
    subset = long.query("age > 0 and mode != 'bus'").sample(frac=1, random_state=0)
    baseline = select_baseline(model, model.with_data(subset.reset_index(drop=True)))
    pd.testing.assert_frame_equal(baseline.data.sort_index(), long.query("age > 0"))


def test_rows_that_cannot_be_matched_are_refused():
    wine = cd.datasets.load_wine()
    model = cd.OrderedModel("rating ~ temp + contact", wine)
    cold = wine[wine["temp"] == "cold"]
    warmed = cold[["temp", "contact"]].assign(temp="warm")
    assert select_baseline(model, model.with_data(warmed)).data.index.equals(cold.index)
    for scenario in (warmed.reset_index(drop=True), warmed.reset_index(drop=True).head(1)):
        with pytest.raises(cd.DataError, match="baseline="):
            select_baseline(model, model.with_data(scenario))


@pytest.mark.slow
def test_an_unchanged_subset_has_no_change_with_simulated_probabilities():
    options = {"id": "id", "random": "time", "fixed": {"sd(time|id)": 0.5}, "criterion": "AP"}
    frame = WITH_TRAM.assign(choice=WITH_TRAM["choice"].mask(TRIPS.index % 5 == 0, "tram"))
    fit = cd.fit_mle(build_model(frame, approximation="sj", **options))
    subset = frame.query("area == 'town'").sample(frac=1, random_state=0).reset_index(drop=True)
    for scenario in (subset, subset.drop(columns="id")):
        assert_allclose(shares(fit, scenario).loc["change", ["estimate", "se"]], 0, atol=1e-12)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("np.greater(age, 0)", {"age"}),
        ("np.mod(age, 1)", {"age"}),
        ("np.arctan2(age, -1)", {"age"}),
        ("I(age / abs(age))", {"age"}),
        ("bs(age, df=3, degree=0)", {"age"}),
        ("I(cost_car * (age > 0))", {"age"}),
        ("np.where(age > 0, cost_car, 0)", {"age"}),
        ("np.maximum(age - 1, 0) + log(cost_car) + poly(time_car, 2)", set()),
        ("I(age.clip(0, 1)**2 / (1 + abs(age))) + bs(cost_car, df=4)", set()),
    ],
)
def test_only_known_operations_count_as_continuous(term, expected):
    model = cd.OrderedModel(f"task ~ {term}", TRIPS)
    assert set(find_discontinuous_terms(model.encodings)) == expected
