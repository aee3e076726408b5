"""Columns are read as meant: time labels, dtypes, Unicode, missing-value codes and quantities."""

import datetime
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import choice_dists as cd
from choice_dists.models import table
from choice_dists.models.formula import Design, parse_terms
from choice_dists.models.groups import known_effects
from choice_dists.models.labels import match_labels
from choice_dists.models.missing_codes import find_missing_codes
from tests import families
from tests.families import FAMILIES

EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)
DAYS = pd.date_range("2021-02-20", periods=12)
AGES = np.arange(60, 72)


@cache
def get_data(family):
    return FAMILIES[family][1]()


@pytest.mark.parametrize(
    "labels",
    [
        ["2", "10", "11"],
        ["trial_2", "trial_10", "trial_11"],
        ["trial - 2", "trial - 10"],
        ["2019-11", "2019-12", "2020-1"],
        ["2019 Q3", "2020 Q1"],
        ["Q1 2020", "Q3 2020"],
        ["9:30", "9:45", "10:00"],
        ["block1_trial2", "block1_trial10", "block2_trial1"],
        [datetime.date(2020, 2, 2), datetime.date(2021, 1, 1)],
    ],
)
def test_plain_time_labels_are_ranked_in_time_order(labels):
    ranks = np.random.default_rng(0).permutation(np.arange(12) % len(labels))
    values = pd.Series([labels[rank] for rank in ranks], name="t")
    reversed_categories = pd.CategoricalDtype(labels[::-1])
    for form in (values, values.astype("category"), values.astype(reversed_categories)):
        assert_array_equal(table.sequence(form, strict=True), ranks)


@pytest.mark.parametrize(
    "labels",
    [
        ["12/2019", "07/2020"],
        ["12.2019", "07.2020"],
        ["Q3 2019", "Q1 2020"],
        ["12:58 PM", "1:02 PM"],
        ["12 pm", "1 pm"],
        ["trial2_block1", "trial1_block2"],
        ["1_2", "1_10", "2_1"],
        ["1.1", "1.2", "1.10"],
        ["t1.25", "t1.5"],
        ["day -2", "day -1"],
        ["1", "2", "nan"],
        ["2020-10-25 02:30+02:00", "2020-10-25 02:10+01:00"],
        ["pre", "post"],
    ],
)
def test_unclear_time_labels_need_a_declared_order(labels):
    values = pd.Series(labels, name="t")
    for form in (values, values.astype("category")):
        with pytest.raises(cd.DataError, match="order of 't' is unclear"):
            table.sequence(form, strict=True)
    declared = values.astype(pd.CategoricalDtype(labels, ordered=True))
    assert_array_equal(table.sequence(declared, strict=True), range(len(labels)))


def test_only_a_polars_enum_declares_an_order():
    words = ["mid", "low", "high", "low"]
    data = pl.DataFrame({"y": words, "x": [0.0, 1.0, 0.5, 2.0]})
    categorical = data.cast({"y": pl.Categorical})
    assert table.as_frame(categorical)["y"].dtype == "str"
    with pytest.raises(cd.DataError, match="no declared order"):
        cd.OrderedModel("y ~ x", categorical)
    model = cd.OrderedModel("y ~ x", data.cast({"y": pl.Enum(["low", "mid", "high"])}))
    assert list(model.categories) == ["low", "mid", "high"]


@pytest.mark.slow
def test_polars_needs_no_pyarrow():
    code = """
import sys
sys.modules["pyarrow"] = None
import datetime, polars as pl, choice_dists as cd
data = pl.DataFrame({
    "y": pl.Series(list("abab"), dtype=pl.Enum(["b", "a"])),
    "kind": pl.Series(list("qqpp"), dtype=pl.Categorical),
    "note": ["a", None, "b", "c"],
    "day": [datetime.date(2020, 1, 1)] * 4,
    "lists": [[1], [], [2], None],
})
print(*cd.OrderedModel("y ~ kind", data).labels)
"""
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert set(child.stdout.split()) == {"kind[T.q]", "threshold[b|a]"}


ZERO_ONE = pd.Series([0, 1, 1, 0])
DTYPE_FORMS = {
    "int": ZERO_ONE,
    "float": ZERO_ONE.astype("float32"),
    "text": ZERO_ONE.astype(str),
    "decimal text": ZERO_ONE.astype(float).astype(str),
    "bool": ZERO_ONE.astype(bool),
    "nullable bool": ZERO_ONE.astype("boolean"),
    "object bool": ZERO_ONE.astype(bool).astype(object),
    "categorical": ZERO_ONE.astype(pd.CategoricalDtype([1, 0])),
    "arrow": ZERO_ONE.astype("int8[pyarrow]"),
}


@pytest.mark.parametrize("fitted", ["int", "text", "bool", "object bool", "categorical"])
def test_new_data_of_any_dtype_give_the_same_design(fitted):
    formula = "C(v) + v:x" if fitted == "text" else "v + C(v):x"
    data = pd.DataFrame({"v": DTYPE_FORMS[fitted], "x": [1.0, 2, 3, 4]})
    expected, design = Design.learn(parse_terms(formula), data)
    for name, values in DTYPE_FORMS.items():
        if (fitted, name) != ("text", "decimal text"):  # Two texts must be equal.
            assert_allclose(design.apply(data.assign(v=values)), expected, err_msg=name)


def test_float32_levels_match_float64_levels():
    data = pd.DataFrame({"dose": [0.1, 0.2, 0.3]})
    for fitted, new in ((data, data.astype("float32")), (data.astype("float32"), data)):
        design = Design.learn(parse_terms("0 + C(dose)"), fitted)[1]
        assert_allclose(design.apply(new), np.eye(3))


def test_labels_match_by_value_unless_that_is_ambiguous():
    for known, labels, expected in [
        (["007", "010"], [10, 7, 8], [1, 0, -1]),
        (["007", "7"], [7], [1]),
        (["007", "07"], [7], [-1]),
        (["007"], ["7"], [-1]),
        ([2**62, 2**62 + 1], [str(2**62 + 1) + ".0"], [1]),
        (DAYS[:2], ["2021-02-21"], [1]),
        (DAYS[:2].date, DAYS[1:3], [1, -1]),
        (["caf\u00e9"], ["cafe\u0301"], [0]),
    ]:
        assert_array_equal(match_labels(pd.Index(known), pd.Index(labels)), expected)


def test_groups_and_outcomes_of_another_dtype_keep_their_effects():
    data = families.ordered_data().assign(y=lambda x: x["y"] > 0, id=lambda x: x["id"] % 2)
    model = cd.OrderedModel("y ~ x + (1 | id:flag)", data)
    params = {"x": 1.0, "threshold[False|True]": 0.0, "sd(Intercept|id:flag)": 1.0}
    levels = [("id:flag", f"{a}:{b}", "Intercept") for a in (0, 1) for b in (0, 1)]
    index = pd.MultiIndex.from_tuples(levels, names=["group", "level", "effect"])
    effects = pd.Series([0.1, 0.2, 0.3, 0.4], index)
    predictor = data["x"] + 0.1 + 0.2 * data["id"] + 0.1 * data["flag"]
    expected = data["y"] - 1 / (1 + np.exp(-predictor))
    new = data.astype({"y": int, "flag": bool}).assign(id=data["id"].astype(float).astype(str))
    assert_allclose(model.residuals(params, new, effects=effects).iloc[:, 1], expected)
    by_id = effects[:2].rename({"0:0": 7, "0:1": 8})
    ids = table.Levels(pd.Index(["008", "009"]))
    values, seen = known_effects(by_id, "id:flag", ["Intercept"], ids)
    assert values.tolist() == [[0.2], [0.0]] and seen.tolist() == [True, False]


@EACH_FAMILY
@pytest.mark.parametrize("name", ["kind", "id"])
@pytest.mark.parametrize("duplicate", ["cafe\u0301", "caf\u00e9\u200b"])
def test_labels_equal_after_normalization_are_refused(family, name, duplicate):
    data = get_data(family).astype({name: str})
    first, second = data[name].unique()[:2]
    data[name] = data[name].replace({first: "caf\u00e9", second: duplicate})
    with pytest.raises(
        cd.DataError, match=f"'{name}' has labels that differ only in their Unicode"
    ):
        FAMILIES[family][0](data)


def test_column_name_in_another_unicode_form_is_shown_escaped():
    with pytest.raises(cd.DataError, match=r"have 'cafe\\u0301' in another Unicode form"):
        table.column(pd.DataFrame({"cafe\u0301": [1]}), "caf\u00e9")


def test_categorical_numbers_are_read_by_value():
    values = pd.Series(pd.Categorical([10, -5, 10], categories=[10, 7, -5]))
    assert_array_equal(table.numbers_in(values), [10, -5, 10])


def make_ratings(categories):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"y": np.resize(categories, 120), "x": rng.normal(size=120)})


@pytest.mark.parametrize("code", [99, -99, 999, 88, 9, -9, -1])
def test_missing_value_code_in_an_outcome_is_refused(code):
    data = make_ratings([1, 2, 3, 4, 5, code])
    for dtype in (int, float, str, "category"):
        with pytest.raises(cd.DataError, match=f"'y' is {code} in 20 rows"):
            cd.OrderedModel("y ~ x", data.astype({"y": dtype}))
    assert list(cd.OrderedModel("y ~ x", data[data["y"] != code]).categories) == [1, 2, 3, 4, 5]
    declared = data.assign(y=pd.Categorical(data["y"], ordered=True))
    assert list(cd.OrderedModel("y ~ x", declared).categories) == sorted([1, 2, 3, 4, 5, code])


@pytest.mark.parametrize(
    "categories", [range(1, 10), [0, 25, 50, 75, 99], [-1, 0, 1], [-3, -2, -1, 1, 2, 3], [1, 3, 9]]
)
def test_ordinary_scales_are_accepted(categories):
    assert list(cd.OrderedModel("y ~ x", make_ratings(categories)).categories) == list(categories)


def test_outcomes_that_are_no_scale_are_refused():
    alphabetical = make_ratings(["1", "2", "10"]).astype({"y": pd.CategoricalDtype(ordered=True)})
    for data, message in [
        (make_ratings([np.nan]), "outcome 'y' is empty"),
        (make_ratings(["1", "2", "nan"]), "'nan', which are not distinct finite"),
        (make_ratings(["1", "1.0", "2"]), "not distinct finite"),
        (alphabetical, "alphabetical order"),
    ]:
        with pytest.raises(cd.DataError, match=message):
            cd.OrderedModel("y ~ x", data)
    numeric = alphabetical.assign(y=pd.to_numeric(alphabetical["y"]))
    assert list(cd.OrderedModel("y ~ x", numeric).categories) == [1, 2, 10]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([*range(18, 91), 999], [999]),
        ([*range(18, 26), 99], [99]),
        ([-99, *range(0, 90000, 100)], [-99]),
        ([-99, -1.5, 0.3, 2.2, np.nan, 98, 99], [-99, 98, 99]),
        ([*range(18, 91), 99], []),
        ([19, 29, 99], []),
        ([10, 20, 30, 99], []),
        ([0, 99], []),
        ([199, 499, 999], []),
        ([-7, 0, 7], []),
        ([-1, 1, 5, 10], []),
        (range(-99, 100), []),
        ([np.nan], []),
    ],
)
def test_only_distant_codes_are_missing_value_codes(numbers, expected):
    assert find_missing_codes(np.array(numbers, float)) == expected


@EACH_FAMILY
def test_missing_value_code_in_a_covariate_gives_one_warning(family):
    data = get_data(family).assign(x=lambda x: x["x"].mask(x.index < 3, -99))
    with pytest.warns(UserWarning, match="'x' is -99 in 3 of") as records:
        FAMILIES[family][0](data)
    assert [record.filename for record in records] == [families.__file__]


QUANTITIES = {
    "ISO dates": DAYS.strftime("%Y-%m-%d"),
    "US dates": DAYS.strftime("%m/%d/%Y"),
    "dates with month names": DAYS.strftime("%d %b %Y"),
    "date objects": DAYS.date,
    "clock times": [f"{hour}:15" for hour in range(8, 20)],
    "unit": [f"{age} min" for age in AGES],
    "two units": [f"1 h {minutes} min" for minutes in range(12)],
    "currency": [f"CHF {age}.50" for age in AGES],
    "one value label": pd.Categorical([*range(60, 71), "71 and over"]),
}


@pytest.mark.parametrize("form", QUANTITIES)
def test_quantity_stored_as_labels_needs_c(form):
    data = pd.DataFrame({"age": QUANTITIES[form]})
    with pytest.raises(cd.DataError, match=r"each of its 12 values.*C\(age\)"):
        Design.learn(parse_terms("age"), data)
    matrix = Design.learn(parse_terms("0 + C(age)"), data)[0]
    assert_allclose(matrix @ matrix.T, np.eye(12))


@pytest.mark.parametrize(
    "labels",
    [
        ["10 min", "20 min", "30 min"],
        [f"{age}-{age + 4} years" for age in range(20, 80, 5)],
        [f"zone {k}" for k in range(12)],
        ["1st", "2nd", "3rd", *(f"{k}th" for k in range(4, 13))],
        [f"{k} {word}" for k, word in enumerate("abcdefghijkl")],
        [f"{k}{letter}" for k in range(1, 5) for letter in "ABC"],
        DAYS.strftime("%B").unique(),
        pd.Categorical(AGES),
        pd.Categorical([f"{age} min" for age in AGES]),
        pd.Categorical(["0", "1", "2", "3+"]),
    ],
)
def test_labels_with_digits_are_categories(labels):
    matrix = Design.learn(parse_terms("0 + kind"), pd.DataFrame({"kind": labels}))[0]
    assert_allclose(matrix @ matrix.T, np.eye(len(labels)))
