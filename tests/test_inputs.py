"""What holds for every family: untidy forms, faults, and invariances on seeded data."""

from functools import cache

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from tests import families
from tests.families import FAMILIES

EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)
SEEDS = pytest.mark.parametrize("seed", range(3))


@cache
def clean(family, seed=0):
    build, data = FAMILIES[family]
    return cd.fit_mle(build(data(seed)))


def assert_same(actual, expected):
    assert_allclose(actual.loglik, expected.loglik, rtol=1e-7)
    assert_allclose((actual.params.to_numpy() - expected.params) / expected.se, 0, atol=2e-3)
    assert_allclose(actual.se, expected.se, rtol=2e-3)


FORMS = {
    "duplicated index": lambda x: x.set_axis([7] * len(x)),
    "index levels": lambda x: x.set_index(["id", "t"]),
    "columns in the index too": lambda x: x.set_index(["id", "t"], drop=False),
    "digit strings": lambda x: x.assign(id=x["id"].map("{:03}".format), t=x["t"].astype(str)),
    "floats": lambda x: x.astype(dict.fromkeys(x.select_dtypes(int), float)),
    "small numbers": lambda x: x.astype({"id": "uint8", "t": "uint8", "flag": "uint8"}),
    "categoricals": lambda x: x.astype(dict.fromkeys(["id", "t", "y", "kind"], "category")),
    "unordered time labels": lambda x: x.assign(
        t=("t" + (x["t"] + 8).astype(str)).astype("category")
    ),
    "unused categories": lambda x: x.astype(
        {"kind": pd.CategoricalDtype(list("opqr")), "id": pd.CategoricalDtype(range(200))}
    ),
    "dates": lambda x: x.assign(t=pd.Timestamp("2020-02-20") + pd.to_timedelta(x["t"], "D")),
    "booleans": lambda x: x.astype({"flag": bool}),
    "nullable": lambda x: x.astype({"flag": bool}).convert_dtypes(),
    "arrow": lambda x: x.astype({"flag": bool}).convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda x: x.astype(object),
    "polars": pl.from_pandas,
    "polars categoricals": lambda x: pl.from_pandas(x.astype({"t": str})).cast(
        {"t": pl.Categorical, "kind": pl.Categorical}
    ),
    "other columns": lambda x: x.assign(note=None, weight="?", **{"0": np.inf}),
}


@EACH_FAMILY
@pytest.mark.parametrize("form", FORMS)
def test_forms_give_the_clean_fit_and_predictions(family, form):
    build, data = FAMILIES[family]
    fit = cd.fit_mle(build(frame := FORMS[form](data())))
    assert_same(fit, clean(family))
    assert_allclose(fit.predict(), clean(family).predict(), atol=1e-4)
    assert_allclose(clean(family).predict(frame), clean(family).predict(), atol=1e-12)
    assert form.startswith("polars") or fit.predict().index.equals(frame.index)


@EACH_FAMILY
def test_names_with_spaces_and_accents(family):
    build, data = FAMILIES[family]
    frame = data().rename(columns={"x": "coût net", "kind": "type de 路"})
    assert_same(cd.fit_mle(build(frame, "`coût net` + `type de 路` + flag")), clean(family))


@EACH_FAMILY
@SEEDS
def test_row_order_and_labels_change_nothing(family, seed):
    (build, data), rng = FAMILIES[family], np.random.default_rng(seed)
    frame = data(seed).sample(frac=1, random_state=seed)
    names = np.char.add("é", rng.permutation(1000).astype(str))
    frame = frame.assign(id=names[frame["id"]], t=3 * frame["t"] + 11, kind="#" + frame["kind"])
    if family != "probit":
        frame["y"] = (
            frame["y"] - 1 if family == "learner" else np.cumsum(rng.integers(1, 9, 3))[frame["y"]]
        )
    fit = cd.fit_mle(build(frame))
    assert_same(fit, clean(family, seed))
    assert_allclose(fit.predict().sort_index(), clean(family, seed).predict(), atol=1e-4)
    assert set(fit.random_effects().index.get_level_values("level")) == set(frame["id"])


@EACH_FAMILY
@SEEDS
def test_units_and_origins_change_nothing(family, seed):
    build, data = FAMILIES[family]
    unit, expected = 10 ** np.random.default_rng(seed).uniform(-7, 7), clean(family, seed)
    fit = cd.fit_mle(build(data(seed).eval(f"x = {unit} * (x + 2020)")))
    slopes = expected.params.index[expected.params.index.str.contains(r"^x|\.x")]
    assert_allclose(fit.loglik, expected.loglik, rtol=1e-7)
    assert_allclose(
        (unit * fit.params - expected.params)[slopes] / expected.se[slopes], 0, atol=2e-3
    )
    assert_allclose(unit * fit.se[slopes], expected.se[slopes], rtol=2e-3)


@SEEDS
def test_long_data_and_any_base_give_the_same_probit(seed):
    wide, expected = families.probit_data(seed), clean("probit", seed)
    long = pd.wide_to_long(wide, ["cost", "time"], ["id", "t"], "mode", "_", r"\w+").reset_index()
    long = long.assign(y=long["y"] == long["mode"]).sample(frac=1, random_state=seed)
    assert_same(cd.fit_mle(families.probit(long, alternative="mode")), expected)
    other = cd.fit_mle(families.probit(wide, base=["car", "rail"][seed % 2]))
    assert_allclose(other.loglik, expected.loglik, rtol=1e-7)
    assert_allclose(other.predict(), expected.predict(), atol=1e-4)


@SEEDS
@pytest.mark.parametrize("family", ["probit", "ordered"])
def test_frequencies_equal_repeated_rows(family, seed):
    (build, data), rng = FAMILIES[family], np.random.default_rng(seed)
    # Shuffled counts keep the shapes, and so the compiled code.
    frame = data(seed).assign(n=lambda x: rng.permutation(np.arange(100) % 3 + 1)[x["id"]])
    copies = frame.loc[frame.index.repeat(frame["n"])]
    if family == "probit":
        copies["id"] += 1000 * copies.groupby(level=0).cumcount()
    assert_same(cd.fit_mle(build(frame, weights="n")), cd.fit_mle(build(copies)))


@EACH_FAMILY
def test_uneven_units_are_the_sum_of_separate_ones(family):
    frame, fit = FAMILIES[family][1](), clean(family)
    frame = frame.assign(
        id=np.searchsorted([1, 3, 8, 27], np.arange(len(frame)), "right"), t=range(len(frame))
    )
    frame = frame[frame["id"] < 4].assign(id=frame["id"] + 500)
    together = cd.diagnostics.heldout_loglik(fit, frame, by_unit=True)
    alone = cd.diagnostics.heldout_loglik(fit, frame[frame["id"] == 502])
    assert together[502] == pytest.approx(alone, abs=0.02)
    first = frame.iloc[:1]
    assert together[500] == pytest.approx(
        np.log(fit.predict(first)[first["y"].iloc[0]].iloc[0]), abs=0.02
    )


@EACH_FAMILY
def test_new_data_need_no_outcome_and_strangers_get_the_population(family):
    fit, first = clean(family), FAMILIES[family][1]().query("t == 0").iloc[[3]]
    expected = fit.predict(first, conditional=False)
    forms = [first.assign(y=np.nan), first.assign(y=None), first.drop(columns="y")]
    for frame in forms:
        assert_allclose(fit.predict(frame.assign(id="new"), conditional=True), expected)


def at(name, value):
    def change(frame):
        column = frame[name].astype(object if isinstance(value, str | None) else float)
        return frame.assign(**{name: column.mask(frame.index == 4, value)})

    return change


FAULTS = {
    "'x' is missing in row 4": at("x", np.nan),
    "'x' is infinite in row 4": at("x", -np.inf),
    "'x' holds numbers as text": at("x", "1,5"),
    "'kind' is missing in row 4": at("kind", None),
    "'kind' is blank in row 4": at("kind", " "),
    "'kind' has labels that differ only by case": at("kind", "P "),
    "'id' is missing in row 4": at("id", np.nan),
    "'id' has labels that differ": lambda x: at("id", "2 ")(x.astype({"id": str})),
    "x.*(constant|collinear)": lambda x: x.assign(x=3.0),
    "flag.*collinear": lambda x: x.assign(x=2 * x["flag"]),
    "'kind' has a single level": lambda x: x.assign(kind="p"),
    "no column 'x'": lambda x: x.drop(columns="x"),
    "several columns named 'x'": lambda x: pd.concat([x, x["x"]], axis=1),
    "'x' holds dates": lambda x: x.assign(x=pd.to_datetime(x["t"], unit="D")),
    "'kind' holds numbers with a unit": lambda x: x.assign(kind=(x["id"] % 9).astype(str) + " km"),
    "'x' must hold real numbers": lambda x: x.assign(x=x["x"] + 1j),
    "no rows": lambda x: x[:0],
    "must be a DataFrame": lambda x: x.to_numpy(),
}


@EACH_FAMILY
@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named_before_anything_compiles(family, message, compilations):
    build, data = FAMILIES[family]
    frame = FAULTS[message](data())
    with compilations() as names, pytest.raises(cd.ChoiceDistsError, match=message):
        build(frame)
    assert not names


@EACH_FAMILY
def test_faults_in_new_data_are_named(family):
    frame = FAMILIES[family][1]()
    for change, message in [
        (at("kind", "s"), "'kind' has 's' in row 4"),
        (at("x", np.nan), "'x' is missing in row 4"),
        (at("x", "1,5"), "'x' holds numbers as text"),
    ]:
        with pytest.raises(cd.DataError, match=message):
            clean(family).predict(change(frame))


def regression(x, y):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: pd.Series(x, np.arange(20)[::-1]),
        lambda x: pd.Series(x).convert_dtypes(dtype_backend="pyarrow"),
        pl.Series,
    ],
)
def test_a_hand_written_model_observes_a_column(form):
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    assert cd.fit_mle(regression, x, y=form(y)).params["slope"] == pytest.approx(x @ y / (x @ x))


def test_a_hand_written_models_faults_are_named():
    x, y = np.random.default_rng(0).normal(size=(2, 20))

    def of_frame(data):
        regression(data["x"].to_numpy(), data["y"])

    assert cd.fit_mle(of_frame, pd.DataFrame({"x": x, "y": y})).converged
    for call, message in [
        (lambda: cd.fit_mle(regression, x, np.r_[np.nan, y[1:]]), "1 NaN"),
        (lambda: cd.fit_mle(regression, np.r_[np.nan, x[1:]], y), "'y'.*not finite"),
        (lambda: cd.fit_mle(regression, x, y.astype(str)), "'y'.*numbers"),
        (lambda: cd.fit_mle(regression, x[1:], y), "shapes"),
        (lambda: cd.fit_mle(regression, pl.Series(x), y), "to_numpy"),
        (lambda: cd.fit_mle(lambda d: regression(d["x"], y), pd.DataFrame({"x": x})), "to_numpy"),
    ]:
        with pytest.raises(cd.ChoiceDistsError, match=message):
            call()
