"""Column names, choice codes and formulas give the clean design, or advice that leads to it."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import choice_dists as cd
from tests.simulated import trips

MODES = ["bus", "car", "rail"]
TRIPS = trips(50, 4)
FORMULA = "choice ~ cost + time | 0"
CODES = dict(enumerate(MODES, 1))
CODED = TRIPS.assign(choice=TRIPS["choice"].map({mode: code for code, mode in CODES.items()}))
DESIGN = np.stack([TRIPS[[f"{x}_{mode}" for mode in MODES]] for x in ("cost", "time")], axis=-1)
CHOSEN = CODED["choice"].to_numpy() - 1
LONG = pd.wide_to_long(
    TRIPS.rename_axis("task").reset_index(), ["cost", "time"], "task", "mode", "_", r"\w+"
).reset_index()
LONG = LONG.sort_values(["task", "mode"]).assign(choice=lambda x: 1 * (x["choice"] == x["mode"]))


def build_model(frame, formula=FORMULA, **options):
    return cd.ProbitModel(formula, frame, **{"errors": "iid"} | options)


def rename_columns(frame, template):
    names = {
        f"{name}_{mode}": template.format(
            name=name, mode=mode, NAME=name.upper(), MODE=mode.upper(), Mode=mode.title(), code=code
        )
        for name in ("cost", "time")
        for code, mode in CODES.items()
    }
    return frame.rename(columns=names)


def assert_clean(model):
    assert list(model.alternatives) == MODES
    assert_array_equal(model._design, DESIGN)
    assert_array_equal(model.observations.responses["choice"], CHOSEN)


@pytest.mark.parametrize(
    "template",
    ["{mode}_{name}", "{name}{Mode}", "{MODE}_{NAME}", "{NAME}.{mode}", "{mode}{NAME}"],
)
def test_column_names_match_in_either_order_and_case(template):
    assert_clean(build_model(rename_columns(TRIPS, template)))
    assert_clean(build_model(rename_columns(CODED, template), alternatives=CODES))


def test_exact_names_take_precedence_and_patterns_are_not_mixed():
    assert_clean(build_model(TRIPS.assign(TIME_BUS=0, bus_time=0, car_time=1, rail_time=2)))
    with pytest.raises(cd.DataError, match=r"'cost' has no column for 'car'.*columns="):
        build_model(TRIPS.rename(columns={"cost_car": "car_cost"}))
    frame = TRIPS.rename(columns={"cost_car": "car_cost"})
    assert_clean(build_model(frame, columns={"cost": {"car": "car_cost"}}))
    with pytest.raises(cd.DataError, match="'time' is ambiguous"):
        build_model(rename_columns(TRIPS, "{mode}_{name}").assign(time=1.0))


@pytest.mark.parametrize("dtype", [int, float, str, "category", "Int64"])
def test_codes_of_any_dtype_map_to_labels(dtype):
    assert_clean(build_model(CODED.astype({"choice": dtype}), alternatives=CODES))


def test_codes_name_columns_and_the_rows_of_long_data():
    assert_clean(build_model(rename_columns(CODED, "{name}{code}"), alternatives=CODES))
    long = LONG.assign(mode=LONG["mode"].map({mode: code for code, mode in CODES.items()}))
    assert_clean(build_model(long, occasion="task", alternative="mode", alternatives=CODES))
    assert list(build_model(TRIPS, alternatives=MODES[::-1]).alternatives) == MODES[::-1]


def test_codes_that_overlap_the_labels_are_read_as_codes():
    frame = rename_columns(CODED, "{name}_{code}").assign(choice=CHOSEN)
    with pytest.raises(cd.DataError, match=r"'choice' is 0 in .*alternatives="):
        build_model(frame)
    model = build_model(frame, alternatives={0: 1, 1: 2, 2: 3})
    assert_array_equal(model._design, DESIGN)
    assert_array_equal(model.observations.responses["choice"], CHOSEN)


UNUSED = [
    {f"{name}_{mode}_{suffix}": 0.5 for name in ("cost", "time") for mode in MODES}
    for suffix in ("scaled", "h")
] + [
    {"time_car_scaled": 0.5},
    {"time_taken": 12.5},
    {"timestamp": 1e9},
    {"time_of_day": 3},
    {"time_zone": "CET"},
    {"time_2020": 3.0, "cost_2020": 1.0},
    {"times": 3.0, "costs": 1.0},
    {"time_total": 1.0, "cost_total": 2.0},
]


@pytest.mark.parametrize("formula", [FORMULA, "choice ~ time | 0"])
@pytest.mark.parametrize("columns", UNUSED, ids=lambda x: next(iter(x)))
def test_unused_columns_make_no_alternative_in_fitted_or_new_data(columns, formula):
    clean, frame = build_model(TRIPS, formula), TRIPS.assign(**columns)
    for model in (build_model(frame, formula), clean.with_data(frame)):
        assert list(model.alternatives) == MODES
        assert_array_equal(model._design, clean._design)


def test_columns_of_an_unchosen_alternative_are_refused_or_reported():
    frame = TRIPS.assign(cost_tram=1.0, time_tram=2.0)
    for formula in (FORMULA, "choice ~ time | 0"):
        with pytest.raises(cd.DataError, match=r"'tram' that nobody chose.*alternatives="):
            build_model(frame, formula)
    assert build_model(frame, alternatives=[*MODES, "tram"])._design.shape == (200, 4, 2)
    for options in ({"alternatives": MODES}, {"ignore": ["cost_tram", "time_tram"]}):
        assert_clean(model := build_model(frame, **options))
        assert_clean(model.with_data(frame))
        assert "time_tram" in repr(model)
    model = build_model(TRIPS.assign(time_budget=3.0), "choice ~ time | 0")
    assert list(model.with_data(model.data).alternatives) == MODES


@pytest.mark.parametrize(
    ("formula", "has_constants"),
    [
        ("cost + time - 1", False),
        ("0 + cost + time", False),
        ("-1 + cost", False),
        ("cost + time", True),
        ("0 + cost | age", True),
        ("0", True),
    ],
)
def test_only_a_single_part_drops_the_constants(formula, has_constants):
    assert ("asc[car]" in build_model(TRIPS, f"choice ~ {formula}").labels) == has_constants


def test_the_advice_for_an_offset_keeps_the_scale():
    with pytest.raises(cd.ModelError, match=r"fixed=\{'x': 1, 'Sigma\[B,B\]': 1\}"):
        build_model(TRIPS, "choice ~ cost + offset(time) | 0")
    model = build_model(TRIPS, fixed={"time": 1, "Sigma[car,car]": 1})
    assert model.labels == ["cost"]
    frame = TRIPS.rename(columns=lambda name: name.replace("time", "offset (kg)"))
    assert_clean(build_model(frame, "choice ~ cost + `offset (kg)` | 0"))


def replace_choices(frame, value, step=25):
    return frame.assign(choice=frame["choice"].mask(frame.index % step == 0, value))


NO_ATTRIBUTES = {"formula": "choice ~ 0 | age"}
REFUSALS = [
    (CODED, {}, "'time_bus'|'cost_bus'.*alternatives=.*columns="),
    (replace_choices(CODED, 0), {"alternatives": CODES}, "'choice' has 0 in 8 rows"),
    (replace_choices(TRIPS, "cra", 200), {}, "'choice' is 'cra' in row 0"),
    (replace_choices(TRIPS, "No answer"), NO_ATTRIBUTES, "'No answer' in 8 rows"),
    (replace_choices(CODED, -99), NO_ATTRIBUTES, "has -99 in 8 rows"),
    (replace_choices(TRIPS, "x", 200), NO_ATTRIBUTES, "'x' in row 0.*stray"),
    (TRIPS.astype({"choice": pd.CategoricalDtype([*MODES, "x"])}), {}, "declares 'x'"),
    (TRIPS.assign(choice=np.nan), {}, "'choice' is missing in every row"),
    (LONG.assign(choice=None), {"occasion": "task", "alternative": "mode"}, "every row"),
    (LONG, {"occasion": "task"}, "as in long data.*alternative="),
    (LONG, {}, "give alternative="),
    (LONG, {"id": "id", "formula": "choice ~ cost | age"}, "give alternative="),
    (LONG, {"occasion": "task", "alternative": "mode", "columns": {}}, "columns= is for wide"),
    (TRIPS, {"alternatives": "mode"}, "alternatives= takes a mapping"),
    (CODED, {"alternatives": {1: "bus", 2: "car", 3: "Car"}}, "repeated"),
    (TRIPS, {"columns": {"time": ["time_bus"]}}, "columns= takes"),
    (TRIPS, {"columns": {"time": {"tram": "time_bus"}}}, "columns= names 'tram'"),
    (TRIPS, {"columns": {"time": {"bus": "time_buss"}}}, "no column 'time_buss'"),
    (TRIPS.assign(time_car=TRIPS["time_car"].astype(str) + " min"), {}, "'time'"),
    (TRIPS.assign(t=["07/2020", "01/2021"] * 100), {"id": "id", "occasion": "t"}, "'t'"),
]


@pytest.mark.parametrize(("frame", "options", "message"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_refusals_name_the_cause(frame, options, message):
    with pytest.raises(cd.ChoiceDistsError, match=message):
        build_model(frame, **options)


def test_opt_outs_and_declared_labels_are_accepted():
    absent = {"cost": "none", "time": "none"}
    assert "none" in build_model(replace_choices(TRIPS, "none"), absent=absent).alternatives
    frame, labels = replace_choices(TRIPS, "refused"), [*MODES, "refused"]
    assert list(build_model(frame, alternatives=labels, **NO_ATTRIBUTES).alternatives) == labels


def test_a_level_without_an_alternative_gets_advice_that_applies():
    frame = TRIPS.assign(has_car=TRIPS["area"] != "town").query("has_car or choice != 'car'")
    options = {"formula": "choice ~ cost | area", "available": {"car": "has_car"}}
    with pytest.raises(cd.ModelError, match=r"'area\[T.town\]\[car\]'.*fixed=") as error:
        build_model(frame, **options)
    assert "part two" not in str(error.value)
    model = build_model(frame, fixed={"area[T.town][car]": 0}, **options)
    assert "area[T.town][rail]" in model.labels


def test_an_unordered_categorical_occasion_is_ordered_by_its_values():
    frame = TRIPS.assign(t=np.tile([1, 2, 10, 11], 50))
    options = {"id": "id", "occasion": "t", "random": "time", "criterion": "AP"}
    labelled = frame.assign(t=("t" + frame["t"].astype(str)).astype("category"))
    for data in (labelled, pl.from_pandas(labelled)):
        expected = build_model(frame, **options)._table.members
        assert_array_equal(build_model(data, **options)._table.members, expected)


def test_a_missing_value_code_in_an_attribute_is_named():
    with pytest.warns(UserWarning, match="'time' is -99"):
        build_model(TRIPS.assign(time_car=TRIPS["time_car"].mask(TRIPS.index < 3, -99)))


def test_new_data_may_have_other_dtypes():
    model = build_model(CODED, alternatives=CODES)
    for frame in (CODED.astype(object), CODED.convert_dtypes(), pl.from_pandas(CODED), TRIPS):
        assert_clean(model.with_data(frame))
    long = LONG.assign(mode=LONG["mode"].map({mode: code for code, mode in CODES.items()}))
    model = build_model(long, occasion="task", alternative="mode")
    for dtype in (float, str, "category"):
        assert_array_equal(model.with_data(long.astype({"mode": dtype}))._design, DESIGN)


def test_a_shared_column_moves_for_all_its_alternatives():
    model = build_model(TRIPS, columns={"cost": {"bus": "cost_rail", "rail": "cost_rail"}})
    assert list(model.cells("cost")) == ["cost[bus,rail]", "cost[car]"]


@pytest.mark.slow
def test_codes_and_columns_reach_predictions_margins_and_saved_fits(tmp_path):
    is_available = (TRIPS.index % 3 > 0) | (TRIPS["choice"] == "car")
    clean = cd.fit_mle(build_model(TRIPS.assign(av=is_available), available={"car": "av"}))
    frame = rename_columns(CODED, "{MODE}_{NAME}").rename(columns=lambda x: x.replace("TIME", "TT"))
    frame = frame.assign(BUS_AV=1, CAR_AV=1 * is_available, RAIL_AV=1, TRAM_TT=1.0, TRAM_COST=1.0)
    columns = {"time": {mode: f"{mode.upper()}_TT" for mode in MODES}}
    fit = cd.fit_mle(build_model(frame, alternatives=CODES, columns=columns, available="av"))
    cd.save(fit, tmp_path / "fit.nc")
    for result in (fit, cd.load(tmp_path / "fit.nc")):
        assert_allclose(result.params, clean.params)
        pd.testing.assert_frame_equal(result.predict(frame), clean.predict())
        assert result.simulate(seed=1).map(CODES).tolist() == clean.simulate(seed=1).tolist()
        pd.testing.assert_frame_equal(*map(cd.diagnostics.elasticities, (result, clean)))
        scenario = frame.assign(FERRY_TT=frame["BUS_TT"], FERRY_COST=frame["BUS_COST"], FERRY_AV=1)
        predicted = result.predict(scenario)
        assert_allclose(predicted["ferry"], predicted["bus"])


def test_a_format_1_fit_keeps_its_constants_and_its_non_response():
    fit = cd.load(Path(__file__).parents[1] / "saved" / "format1_choices.nc")
    assert list(fit.params.index) == ["cost", "time", "asc[car]", "asc[no answer]", "asc[rail]"]
    predicted = fit.predict(fit.model.data).to_numpy()
    chosen = fit.model.observations.responses["choice"]
    assert_allclose(np.log(predicted[np.arange(len(chosen)), chosen]).sum(), fit.loglik)


def build_generic_model(**extra_columns):
    rng = np.random.default_rng(0)
    names = [f"{name}_{label}" for name in ("price", "time") for label in ("bus", "car", "rail")]
    frame = pd.DataFrame(rng.uniform(1, 5, (60, 6)), columns=names).assign(**extra_columns)
    frame["choice"] = rng.choice(["bus", "car", "rail"], 60)
    return cd.ProbitModel("choice ~ price + time | 0", frame, errors="iid"), frame


@pytest.mark.parametrize("names", [("tram_price", "tram_time"), ("price_sq", "time_sq")])
def test_an_unclear_new_alternative_is_refused_and_not_ignored(names):
    model, frame = build_generic_model()
    columns = dict.fromkeys(names, 2.0)
    with pytest.raises(cd.DataError, match=f"{names[0]}.*Rename"):
        model.predicting(frame.assign(**columns))
    renamed = model.predicting(frame.assign(price_tram=2.0, time_tram=2.0))
    assert list(renamed.alternatives) == ["bus", "car", "rail", "tram"]
    model, frame = build_generic_model(**columns)
    assert list(model.predicting(frame).alternatives) == ["bus", "car", "rail"]


def test_columns_in_another_pattern_do_not_withdraw_their_alternative():
    model, frame = build_generic_model()
    with pytest.raises(cd.DataError, match=r"no column for.*bus"):
        model.predicting(frame.rename(columns={"price_bus": "bus_price", "time_bus": "bus_time"}))
