"""Data as users keep them give the clean result, or a message that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from benchmarks import data
from tests import oracles

RNG = np.random.default_rng(0)
WIDE = data.probit(3, 100, 3, 3, random=2).assign(t=np.tile([2, 9, 10], 100))
WIDE["income"] = np.repeat(RNG.normal(size=100), 3)
FORMULA = "choice ~ x1 + x2 | income"
PANEL = {"id": "id", "occasion": "t", "random": "x1", "criterion": "AP", "approximation": "sj"}


def lengthen(wide):
    stems = sorted({name[:-2] for name in wide if name.endswith("_B")})
    long = pd.wide_to_long(wide, stems, ["id", "t"], "mode", "_", "[A-Z]").reset_index()
    return long.assign(choice=long["choice"] == long["mode"])


def fit(frame, formula=FORMULA, **options):
    return cd.fit_mle(cd.ProbitModel(formula, frame, **PANEL | options))


def assert_same(actual, expected):
    assert_allclose(actual.loglik, expected.loglik, rtol=1e-9)
    assert_allclose((actual.params.to_numpy() - expected.params) / expected.se, 0, atol=1e-4)
    assert_allclose(actual.se, expected.se, rtol=1e-3)


def relabel(frame, labels, gap="_"):
    names = dict(zip("ABC", labels, strict=True))
    columns = {x: f"{x[:-2]}{gap}{names[x[-1]]}" for x in frame if x[-2:-1] == "_"}
    return frame.rename(columns=columns).assign(choice=frame["choice"].map(names))


@pytest.fixture(scope="module")
def clean():
    return fit(WIDE)


LONG, AS_LONG = lengthen(WIDE), {"alternative": "mode"}
SHUFFLED = WIDE.sample(frac=1, random_state=0)
FORMS = {
    "dots": (relabel(WIDE, "ABC", "."), {}),
    "no separator": (relabel(WIDE, [1, 2, 3], ""), {}),
    "overlapping names": (relabel(WIDE, ["car", "carpool", "é train"]), {}),
    "digit strings": (relabel(WIDE, ["2", "007", "10"]), {}),
    "float labels": (relabel(WIDE, [0, 1, 2]).astype({"choice": float, "id": float}), {}),
    "categorical": (relabel(WIDE, "zyx").astype({"choice": pd.CategoricalDtype(list("zyx"))}), {}),
    "shuffled, text ids": (SHUFFLED.astype({"id": str, "t": str}), {}),
    "named occasions": (SHUFFLED.assign(t="wave" + SHUFFLED["t"].astype(str)), {}),
    "duplicated index": (SHUFFLED.set_axis([0] * 300), {}),
    "ids in the index": (SHUFFLED.set_index(["id", "t"]), {}),
    "row order": (WIDE.sort_values("t", kind="stable"), {"occasion": None}),
    "nullable": (WIDE.convert_dtypes(), {}),
    "arrow": (WIDE.convert_dtypes(dtype_backend="pyarrow"), {}),
    "objects": (WIDE.astype(object), {}),
    "polars": (pl.from_pandas(WIDE), {}),
    "long": (LONG, AS_LONG),
    "long, shuffled, 0/1": (LONG.sample(frac=1, random_state=0).astype({"choice": int}), AS_LONG),
    "long, yes/no": (LONG.assign(choice=np.where(LONG["choice"], "yes", "no")), AS_LONG),
    "long, repeated label": (LONG.assign(choice=np.repeat(WIDE["choice"].to_numpy(), 3)), AS_LONG),
}


@pytest.mark.parametrize(("frame", "options"), FORMS.values(), ids=FORMS)
def test_forms_give_the_clean_result(clean, frame, options):
    assert_same(fit(frame, **options), clean)


def test_outputs_keep_the_inputs_order_index_and_labels(clean):
    shuffled = fit(SHUFFLED)
    pd.testing.assert_frame_equal(
        shuffled.predict(), clean.predict().loc[SHUFFLED.index], atol=1e-5
    )
    assert shuffled.simulate().index.equals(SHUFFLED.index)
    long = fit(LONG[::-1], **AS_LONG)
    assert_allclose(long.predict().sort_index(), clean.predict().to_numpy().ravel(), atol=1e-5)
    assert (long.simulate().groupby([LONG["id"], LONG["t"]]).sum() == 1).all()
    assert "asc[2]" in cd.ProbitModel(FORMULA, FORMS["float labels"][0]).labels
    new = WIDE.drop(columns=["id", "t"]).assign(choice=np.nan).iloc[[5]]
    assert_allclose(clean.predict(new), clean.predict().iloc[[5]])


def test_units_and_a_large_mean_change_nothing(clean):
    scaled = {name: WIDE[name] * 1e6 for name in WIDE if name.startswith("x1")}
    moved = fit(WIDE.assign(income=WIDE["income"] + 2020, **scaled))
    labels = ["x1", "sd(x1|id)", "income[B]"]
    assert_allclose(moved.loglik, clean.loglik)
    assert_allclose(moved.params[labels] * [1e6, 1e6, 1], clean.params[labels], rtol=1e-4)
    assert_allclose(moved.se[labels] * [1e6, 1e6, 1], clean.se[labels], rtol=1e-3)


def test_awkward_names_and_stateful_transformations():
    frame = WIDE.rename(columns=lambda x: x.replace("x2", "coût net").replace("income", "scale"))
    odd = fit(frame, "choice ~ x1 + scale(`coût net`) | center(scale)")
    assert_allclose(odd.loglik, fit(WIDE).loglik)
    assert_allclose(odd.predict(frame.iloc[:2]), odd.predict().iloc[:2])


def test_missing_rows_equal_an_availability_column():
    offered = (RNG.random(300) < 0.7) | (WIDE["choice"] == "C")
    wide = WIDE.assign(av_A=1, av_B=True, av_C=offered, x1_C=WIDE["x1_C"].where(offered))
    long = lengthen(wide)
    expected = fit(long[long["av"].astype(bool)], **AS_LONG)
    assert_same(fit(long, available="av", **AS_LONG), expected)
    assert_same(fit(wide, available={"C": "av_C"}), expected)
    by_stem = fit(wide, available="av")
    assert_same(by_stem, expected)
    assert (by_stem.predict()["C"][~offered] == 0).all()
    assert (by_stem.simulate()[~offered] != "C").all()
    null = cd.fit_mle(cd.ProbitModel(FORMULA, wide, available="av")).null_loglik
    assert_allclose(null, -np.log(2 + offered).sum())


def test_an_absent_attribute_contributes_nothing_after_its_transformation():
    lacking = fit(WIDE.drop(columns="x2_A"), "choice ~ x1 + exp(x2)", absent={"x2": ["A"]})
    by_hand = WIDE.assign(x2_A=0.0, x2_B=np.exp(WIDE["x2_B"]), x2_C=np.exp(WIDE["x2_C"]))
    assert_same(lacking, fit(by_hand, "choice ~ x1 + x2"))
    model = cd.ProbitModel("choice ~ x1 | 0 | x2", WIDE.drop(columns="x2_A"), absent={"x2": "A"})
    assert model.labels[:3] == ["x1", "x2[B]", "x2[C]"]


@pytest.mark.parametrize("options", [{}, {"criterion": "full", "random": None}])
def test_weights(options):
    frame = WIDE.assign(w=WIDE["id"] % 3)
    repeated = pd.concat(
        [frame[frame["w"] > k].assign(id=frame["id"] + 1000 * k) for k in range(2)]
    )
    weighted, expected = fit(frame, weights="w", **options), fit(repeated, **options)
    assert_same(weighted, expected)
    assert_allclose(
        [weighted.clbic, weighted.null_loglik], [expected.clbic, expected.null_loglik], rtol=1e-6
    )

    sampled = fit(frame, sampling_weights="w", **options)
    totals = sampled.scores.groupby(frame["id"] if options else sampled.scores.index).sum()
    totals = totals.mul(totals.index % 3, axis=0)
    bread = np.linalg.inv(weighted.information)
    assert_allclose(sampled.loglik, weighted.loglik)
    assert_allclose(
        sampled.with_covariance("cr0").cov,
        bread @ (totals.T @ totals).to_numpy() @ bread,
        rtol=1e-3,
        atol=1e-6,
    )
    with pytest.raises(cd.ModelError, match="sampling"):
        _ = sampled.aic


def test_one_long_panel_does_not_pad_the_others():
    frame = data.probit(0, 3000, 1, 2, random=2)
    frame["id"] = np.r_[np.zeros(150), np.arange(2850) // 2 + 1]
    model = cd.ProbitModel("choice ~ x1 | 0", frame, id="id", random="x1")
    blocks = model.describe(priors=False).terms.likelihoods[0].blocks
    assert sum(block.data.choices.size for block in blocks) < 4000
    result = cd.fit_mle(model)
    gain = np.where(frame["choice"] == "B", 1, -1) * (frame["x1_B"] - frame["x1_A"])
    assert_allclose(
        result.loglik, oracles.binary_mixed_loglik(gain, frame["id"], *result.params), atol=0.1
    )


def changed(frame, row, **values):
    frame = frame.astype({name: object for name, value in values.items() if isinstance(value, str)})
    frame.loc[row, list(values)] = list(values.values())
    return frame


UNCHOSEN = WIDE[WIDE["choice"] != "C"]
FAULTS = [
    (WIDE, {"formula": "choice ~ x1 + income"}, "'income' never differs.*part two"),
    (WIDE, {"formula": "choice ~ x1 + I(2 * x1)"}, r"'x1', 'I\(2 \* x1\)' are collinear"),
    (WIDE, {"formula": "choice ~ x1 | 1 | income"}, r"'income\[A\]'.*collinear"),
    (WIDE, {"formula": "choice ~ x1 | x2"}, "'x2' varies by alternative"),
    (LONG, {"formula": "choice ~ x1 | x2", **AS_LONG}, "'x2' must be the same"),
    (WIDE, {"formula": "choice ~ x1 + cost"}, "no column 'cost'"),
    (WIDE, {"formula": "choice ~ x1 +"}, "Cannot read the formula"),
    (WIDE, {"formula": "x1 + x2"}, "must start with one column"),
    (WIDE, {"formula": "choice ~ x1 + log(x2)"}, r"'log\(x2\)' is not finite in \d+ rows"),
    (WIDE.drop(columns="x2_C"), {}, "'x2' has no column for 'C'.*absent="),
    (WIDE.assign(x2B=0), {}, "ambiguous: 'x2_B', 'x2B'"),
    (WIDE.assign(x2=0), {}, "'x2' is ambiguous"),
    (changed(WIDE, 4, x1_B=np.nan), {}, "'x1_B' is missing in row 4"),
    (changed(WIDE, 4, income=np.inf), {}, "'income' is infinite in row 4"),
    (changed(WIDE, 4, x2_B="1,5"), {}, "'x2' holds numbers as text"),
    (changed(WIDE, 4, choice=np.nan), {}, "'choice' is missing in row 4"),
    (changed(WIDE, 4, choice="a "), {}, "differ only by case"),
    (changed(WIDE, 4, t=2), {}, "same 't' twice in row 4"),
    (
        WIDE.assign(av=WIDE.index != 0),
        {"available": {WIDE["choice"][0]: "av"}},
        "unavailable in row 0",
    ),
    (WIDE.assign(av=2), {"available": {"A": "av"}}, "'av' must hold 0/1"),
    (LONG.assign(choice=LONG["choice"] | (LONG.index < 3)), AS_LONG, "Several are chosen.*row 0"),
    (LONG.assign(choice=LONG["choice"] & (LONG.index > 2)), AS_LONG, "No alternative is chosen"),
    (LONG, {"occasion": None, **AS_LONG}, "appears twice"),
    (UNCHOSEN, {}, "alternative 'C' that nobody chose"),
    (UNCHOSEN.astype({"choice": pd.CategoricalDtype(list("ABC"))}), {}, "Nobody chose 'C'"),
    (WIDE, {"weights": "t"}, "'t' must be the same throughout each decider"),
    (WIDE, {"weights": "income"}, "'income' are negative"),
    (WIDE, {"fixed": {"x1": 1}}, "sign at which 'x1' is fixed"),
    (WIDE, {"fixed": {"x11": 1}}, "Did you mean 'x1'"),
    (WIDE, {"fixed": {"sd(x1|id)": -1}}, "negative"),
    (WIDE, {"fixed": {"x1": -1, "x2": 1}, "equal": [("x1", "x2")]}, "contradicts"),
    (WIDE, {"restrictions": {"Sigma": (np.eye(3), 0)}}, "Nothing fixes the scale"),
    (WIDE, {"restrictions": {"coefficients": (np.eye(2), 0)}}, "a row for each of 'x1'"),
    (WIDE, {"random": ["x3"]}, "random= names 'x3'"),
    (WIDE, {"random": "asc", "id": None, "occasion": None, "criterion": "full"}, "cannot be told"),
    (WIDE, {"base": "D"}, "base= names 'D'"),
    (WIDE, {"errors": np.eye(2)}, "errors= takes"),
    (UNCHOSEN.filter(regex="[^C]$"), {"errors": "diagonal"}, "not identified"),
    (WIDE, {"id": None}, "needs id="),
    (WIDE, {"priors": {"x1": 1.0}}, "must be a continuous"),
    (WIDE.assign(id=1), {"occasion": None, "criterion": "full"}, "dimension 600.*auto"),
    (WIDE.assign(t=["Mon", "Tue", "Fri"] * 100), {}, "order of 't' is unclear"),
    (WIDE, {"random": {"x1": "lognormal"}}, "all normal"),
    (WIDE.head(0), {}, "no rows"),
]


@pytest.mark.parametrize(("frame", "options", "message"), FAULTS, ids=[x[2] for x in FAULTS])
def test_faults_are_named_before_anything_compiles(frame, options, message, compilations):
    with compilations() as names, pytest.raises(cd.ChoiceDistsError, match=message):
        cd.ProbitModel(data=frame, **{"formula": FORMULA} | PANEL | options)
    assert names == []


@pytest.mark.parametrize(("term", "value"), [("kind", "r"), ("C(size)", 3)])
def test_an_unseen_level_is_refused(term, value):
    frame = WIDE.assign(kind=np.where(WIDE["id"] % 2, "p", "q"), size=WIDE["id"] % 2 + 1)
    model = cd.ProbitModel(f"choice ~ x1 | {term}", frame, errors="iid")
    assert model.labels[-1] in ("kind[T.q][C]", "C(size)[T.2][C]")
    name = "size" if value == 3 else "kind"
    with pytest.raises(cd.DataError, match=f"{name}.*{value}"):
        model.predict(dict.fromkeys(model.labels, 0.1), frame.assign(**{name: value}))


@pytest.mark.parametrize(
    "term",
    ["I(income - income.mean())", "I(income > np.median(income))", "I(income / income.max())"],
)
def test_a_term_that_depends_on_other_rows_is_refused_for_new_data(term):
    model = cd.ProbitModel(f"choice ~ x1 | {term}", WIDE, errors="iid")
    with pytest.raises(cd.ModelError, match="depends on the other rows"):
        model.predict(dict.fromkeys(model.labels, 0.1), WIDE.head())
