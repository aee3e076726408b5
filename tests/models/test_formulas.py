"""Terms give the columns that R gives, or a message whose advice does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from choice_dists.models.formula import Design, parse_terms
from tests import families

ROW_COUNT = 60
NAMES = ["x", "z", "trip.time", "cost..", "a b", "a b c", "a_b", "class", "scale", "µ", "it's"]
RNG = np.random.default_rng(0)
DATA = pd.DataFrame({name: RNG.uniform(1, 3, ROW_COUNT) for name in NAMES}).assign(
    zone=np.arange(ROW_COUNT) % 3,
    kind=list("pqr") * 20,
    high=lambda data: data["x"] > 2,
    wide=lambda data: data["z"] > 2,
    **{"cost (€)": RNG.normal(10, 1, ROW_COUNT), "cost ($)": RNG.normal(500, 50, ROW_COUNT)},
)
X, Z, ZONE = DATA["x"], DATA["z"], DATA["zone"]


def standardize(values):
    return (values - values.mean()) / values.std(ddof=1)


def learn_design(formula, data=DATA):
    return Design.learn(parse_terms(formula), data, intercept=False)


EXPECTED_COLUMNS = {
    "I(x^2) + I(x^-1) + I(2^x) + {z^.5}": [X**2, 1 / X, 2**X, Z**0.5],
    "I(1 + x^2 / 3)": [1 + X**2 / 3],
    "sqrt(x) + log(x, 10) + log(x, base=2)": [np.sqrt(X), np.log10(X), np.log2(X)],
    "exp10(x) + ceiling(x) + pmax(x, z, 2)": [10**X, np.ceil(X), np.maximum(X, Z).clip(2)],
    "factor(zone)": [ZONE == 1, ZONE == 2],
    "as.factor(zone)": [ZONE == 1, ZONE == 2],
    "factor(zone, levels=c(2, 0, 1))": [ZONE == 0, ZONE == 1],
    "ifelse(x > 2, z, 0) + ifelse(z > 2, 'b', 'a')": [Z * (X > 2), Z > 2],
    "poly(x, 2, raw=TRUE) + poly(z, 2, raw=T)": [X, X**2, Z, Z**2],
    "log(trip.time) + cost.. + I(trip.time.clip(2))": [
        np.log(DATA["trip.time"]),
        DATA["cost.."],
        DATA["trip.time"].clip(2),
    ],
    "z %in% factor(zone)": [ZONE == 1, ZONE == 2, *(Z * (k == ZONE) for k in range(3))],
    "(x + z)**2": [X, Z, X * Z],
    "x * z - x": [Z, X * Z],
    "scale(`cost (€)`) + scale(`cost ($)`)": [standardize(DATA[f"cost ({x})"]) for x in "€$"],
    "scale(`a b`) + scale(a_b) + center(`a b c` + `a b`)": [
        standardize(DATA["a b"]),
        standardize(DATA["a_b"]),
        DATA["a b c"] + DATA["a b"] - (DATA["a b c"] + DATA["a b"]).mean(),
    ],
    "log(`class`) + log(µ) + log(`it's`) + log(Q('a b'))": [
        np.log(DATA[name]) for name in ("class", "µ", "it's", "a b")
    ],
    "scale(x) + scale + exp(`x`)": [standardize(X), DATA["scale"], np.exp(X)],
}


@pytest.mark.parametrize("formula", EXPECTED_COLUMNS)
def test_terms_give_the_expected_columns(formula):
    matrix, design = learn_design(formula)
    expected = np.column_stack(EXPECTED_COLUMNS[formula]).astype(float)
    assert_allclose(matrix, expected, atol=1e-12)
    assert_allclose(design.apply(DATA[5:8]), expected[5:8], atol=1e-12)
    assert design.encoding.code is None


#: For each refused formula: part of the message, a formula that follows it, and its columns.
ADVICE = {
    **dict.fromkeys(["x**2", "x^2", "x*x", "x:x", "z*x*x"], ("I(x**2)", "I(x**2)", [X**2])),
    "log(`a b`)^2": ("I(log(`a b`)**2)", "I(log(`a b`)**2)", [np.log(DATA["a b"]) ** 2]),
    "(x:z)**2": ("I((x * z)**2)", "I((x * z)**2)", [(X * Z) ** 2]),
    "x - z": ("I(a - b)", "I(x - z)", [X - Z]),
    "x / 100": ("I(x / 100)", "I(x / 100)", [X / 100]),
    "x > 2": ("I(x > 1)", "I(x > 2)", [X > 2]),
    "I(x^z)": ("**", "I(x**z)", [X**Z]),
    "I(zone %in% c(1, 2))": (".isin([", "I(zone.isin([1, 2]))", [ZONE > 0]),
    "I(kind >= 'q')": (".isin([", "I(kind.isin(['q', 'r']))", [ZONE > 0]),
    "I(!high)": ("I(x == 0)", "I(high == 0)", [X <= 2]),
    "relevel(kind, 'q')": ("Treatment(", "C(kind, Treatment('q'))", [ZONE == 0, ZONE == 2]),
    "I(x - mean(x))": ("center(x)", "center(x)", [X - X.mean()]),
    "as.numeric(x > 2)": ("I(x > 1)", "I(x > 2)", [X > 2]),
    "I(x > 2 & wide)": ("parentheses", "I((x > 2) & wide)", [(X > 2) & (Z > 2)]),
    "I(wide & x > 2)": ("parentheses", "I(wide & (x > 2))", [(X > 2) & (Z > 2)]),
    "I(high + wide)": ("1 * a + 1 * b", "I(1 * high + 1 * wide)", [1.0 * (X > 2) + (Z > 2)]),
    "I(-high)": ("Multiply by 1", "I(-1 * high)", [-1.0 * (X > 2)]),
    "log(class)": ("backticks", "log(`class`)", [np.log(DATA["class"])]),
    "atan(x)": ("np.arctan(x)", "np.arctan(x)", [np.arctan(X)]),
}


@pytest.mark.parametrize("formula", ADVICE)
def test_refused_terms_have_advice_that_works(formula):
    fragment, corrected, expected = ADVICE[formula]
    with pytest.raises(cd.ModelError) as error:
        learn_design(formula)
    assert fragment in str(error.value)
    assert_allclose(learn_design(corrected)[0], np.column_stack(expected).astype(float))


def test_vanishing_terms_are_refused_in_every_formula():
    ratings, choices = families.ordered_data(), families.probit_data()
    trials = cd.tasks.reversal(2, 10).assign(x=np.arange(20.0), t=np.arange(20))
    for build in (
        lambda: cd.OrderedModel("y ~ x + (x + x^2 | id)", ratings),
        lambda: cd.OrderedModel("y ~ x", ratings, scale="~ x:x"),
        lambda: cd.OrderedModel("y ~ flag", ratings, nominal="~ x**2"),
        lambda: families.probit(choices, "x * x"),
        lambda: families.learner(trials, "x + x**2"),
    ):
        with pytest.raises(cd.ModelError, match=r"I\(x\*\*2\)"):
            build()


def test_offset_advice_gives_a_coefficient_of_one():
    ratings = families.ordered_data()
    with pytest.raises(cd.ModelError, match=r"fixed=\{'x': 1\}"):
        cd.OrderedModel("y ~ flag + offset(x)", ratings)
    model = cd.OrderedModel("y ~ flag + x", ratings, fixed={"x": 1})
    params = {"flag": 0.5, "threshold[0|1]": -1.0, "threshold[1|2]": 1.0}
    expected = 1 / (1 + np.exp(1 + ratings["x"] + 0.5 * ratings["flag"]))
    assert_allclose(model.predict(params)[0], expected)


def test_comparison_in_a_factor_has_two_levels_however_many_values():
    data = pd.DataFrame({"x": np.linspace(0, 4, 2001)})
    assert_allclose(learn_design("factor(x > 2)", data)[0][:, 0], data["x"] > 2)
