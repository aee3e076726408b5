"""Reference values are from R's ordinal 2025.12-29, here and in benchmarks/reference.json."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive
from scipy import special

import choice_dists as cd
from benchmarks.cases import CASES, REFERENCE
from tests import simulated

WINE, GROUPED = cd.datasets.load_wine(), simulated.grouped()
PLAIN, MIXED = "rating ~ temp + contact", "rating ~ temp + contact + (1 | judge)"


def fit(formula, frame=WINE, integration="auto", **options):
    return cd.fit_mle(cd.OrderedModel(formula, frame, **options), integration=integration)


def assert_reference(result, name):
    reference = REFERENCE[name]
    assert result.converged
    assert abs(result.loglik - reference["loglik"]) < 0.005
    assert list(result.params.index) == list(reference["params"])
    assert_allclose((result.params - pd.Series(reference["params"])) / result.se, 0, atol=0.1)
    assert result.se.to_dict() == pytest.approx(reference["se"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("wine_logit", PLAIN, {}),
        ("wine_probit", PLAIN, {"link": "probit"}),
        ("wine_laplace", MIXED, {"integration": "laplace"}),
        ("wine_quadrature", MIXED, {"integration": "quadrature"}),
        ("wine_quadrature", MIXED, {}),
    ],
)
def test_wine(name, formula, options):
    assert_reference(fit(formula, **options), name)


@pytest.mark.parametrize("name", ["ordered_large", "ordered_laplace", "ordered_mixed"])
def test_benchmark_workloads(name):
    case = CASES[name]
    assert_reference(
        cd.fit_mle(case.model(case.data(1)), integration=case.integration), case.reference
    )


def test_a_large_sample_has_the_same_errors_as_its_weighted_distinct_rows():
    large = fit(PLAIN, WINE.loc[WINE.index.repeat(3000)], scale="temp")
    small = fit(PLAIN, WINE.assign(w=3000), scale="temp", weights="w")
    assert_same(large, small)
    assert_same(large.with_covariance("robust"), small.with_covariance("robust"))


OTHERS = {
    "cloglog": (PLAIN, {"link": "cloglog"}, -86.63408, {"temp[T.warm]": (1.60576, 0.324566)}),
    "scale": (PLAIN, {"scale": "~ temp"}, -86.43946, {"scale.temp[T.warm]": (0.095359, 0.294142)}),
    "nominal": (
        "rating ~ temp",
        {"nominal": "contact"},
        -86.20855,
        {"threshold[4|5]": (4.660247, 0.860403), "contact[T.yes][3|4]": (-1.674756, 0.648837)},
    ),
    "crossed": (
        "y ~ x + (1 | g) + (1 | item)",
        {},
        -776.15881,
        {"x": (0.564314, 0.084955), "sd(Intercept|item)": (0.415893, 0.123264)},
    ),
    "correlated": (
        "y ~ x + (1 + x | g)",
        {"link": "probit"},
        -780.06411,
        {"x": (0.326549, 0.061382), "corr(Intercept,x|g)": (0.584093, None)},
    ),
    "double bar": ("y ~ x + (x || g)", {}, -782.12232, {"sd(x|g)": (0.291481, 0.157559)}),
    "two terms": (
        "y ~ (1 | g) + x + (0 + x | g)",
        {},
        -782.12232,
        {"sd(x|g)": (0.291481, 0.157559)},
    ),
}


@pytest.mark.parametrize(("formula", "options", "loglik", "expected"), OTHERS.values(), ids=OTHERS)
def test_other_structures_match_ordinal(formula, options, loglik, expected):
    result = fit(formula, WINE if "rating" in formula else GROUPED, "laplace", **options)
    assert abs(result.loglik - loglik) < 1e-3
    for label, (estimate, se) in expected.items():
        assert_allclose(result.params[label], estimate, atol=1e-3)
        assert se is None or abs(result.se[label] / se - 1) < 0.01


@pytest.mark.slow
def test_nested_factors_with_one_sd_at_zero():
    with pytest.warns(cd.FitWarning, match=r"boundary of 'sd\(Intercept\|top\)'"):
        result = fit("y ~ x + (1 | top/g)", GROUPED)
    assert_allclose(result.loglik, -782.7238, atol=1e-3)
    assert_allclose(result.se[["x", "sd(Intercept|top:g)"]], [0.083323, 0.120942], rtol=0.01)
    assert_allclose(result.predict(conditional=True), result.predict(GROUPED, conditional=True))


def test_random_effects_match_ordinal():
    effects = fit(MIXED, integration="laplace").random_effects().loc["judge"].head(2)
    assert_allclose(effects, [[1.696178, 0.553846], [-0.565783, 0.614765]], atol=1e-4)


def test_the_numpyro_program_has_the_same_marginal_likelihood(float64):
    model = cd.OrderedModel(MIXED, WINE.assign(w=WINE["bottle"] % 3), weights="w", scale="temp")
    result, density = (
        cd.fit_mle(model, integration="laplace"),
        cd.marginal_log_density(model, priors=False),
    )
    assert_allclose(jax.jit(density)(density.unconstrain(result.sites)), result.loglik)
    sites = {name: np.broadcast_to(x, (4000, *x.shape)) for name, x in result.sites.items()}
    drawn = Predictive(model, sites)(jax.random.key(0), observed=False)["rating"]
    assert_allclose(np.eye(5)[drawn].mean(0), result.predict(conditional=True), atol=0.04)


def test_predictions_and_simulations_agree_with_brute_force():
    model = cd.OrderedModel("y ~ x + (x | g) + (1 | item)", GROUPED, scale="x")
    cuts, rng = np.array([-1, 0, 2]), np.random.default_rng(0)
    params = dict(zip(model.labels, [*cuts, 0.5, -0.4, 3, 1, 0.6, 0.7], strict=True))
    a, b = rng.multivariate_normal([0, 0], [[9, 1.8], [1.8, 1]], 500_000).T
    latent = 0.5 * 2 + a + 2 * b + rng.normal(0, 0.7, len(a))
    below = special.expit((cuts - latent[:, None]) / np.exp(-0.8)).mean(0)
    predicted = model.predict(params, pd.DataFrame({"x": [2]}, ["new"]))
    assert list(predicted.columns) == [1, 2, 3, 4]
    assert_allclose(predicted.loc["new"], np.diff(below, prepend=0, append=1), atol=2e-3)
    drawn = model.simulate(params, pd.DataFrame({"x": np.full(100_000, 2)}))
    assert_allclose(drawn.value_counts(normalize=True, sort=False), predicted.loc["new"], atol=6e-3)


@pytest.fixture(scope="module")
def clean():
    return fit(MIXED)


def assert_same(actual, expected):
    assert_allclose(actual.loglik, expected.loglik, rtol=1e-7)
    assert_allclose((actual.params.to_numpy() - expected.params) / expected.se, 0, atol=1e-3)
    assert_allclose(actual.se, expected.se, rtol=1e-3)


WORDS = ["none", "slight", "fair", "strong", "intense"]
FORMS = {
    "shuffled": WINE.sample(frac=1, random_state=0).set_axis([0] * 72),
    "spaced numbers": WINE.assign(rating=np.array([-2, 0, 5, 10, 20.5])[WINE["rating"] - 1]),
    "digit strings": WINE.assign(
        rating=(WINE["rating"] * 5).astype(str), judge=WINE["judge"].astype(str)
    ),
    "declared words": WINE.assign(
        rating=pd.Categorical.from_codes(WINE["rating"] - 1, WORDS, True)
    ),
    "unordered numbers": WINE.astype({"rating": pd.CategoricalDtype([3, 1, 2, 5, 4])}),
    "booleans": WINE.assign(temp=WINE["temp"] == "warm").convert_dtypes(dtype_backend="pyarrow"),
    "index": WINE.set_index(["judge", "bottle"]),
    "polars": pl.from_pandas(WINE),
}


@pytest.mark.parametrize("frame", FORMS.values(), ids=FORMS)
def test_forms_give_the_clean_result(clean, frame):
    assert_same(fit(MIXED, frame), clean)


def test_unseen_groups_get_the_populations_predictions(clean):
    new = WINE.head(2).assign(judge=["1", "99"], rating=np.nan)
    predicted = clean.predict(new, conditional=True)
    assert_allclose(predicted.iloc[0], clean.predict(conditional=True).iloc[0])
    assert_allclose(predicted.iloc[1], clean.predict().iloc[1])
    assert_allclose(
        clean.predict(new.drop(columns="judge"), conditional=True), clean.predict().head(2)
    )
    assert_allclose(clean.residuals() + clean.predict(), np.eye(5)[WINE["rating"] - 1], atol=1e-12)


@pytest.mark.parametrize("estimator", [cd.fit_mle, cd.fit_map])
def test_units_and_a_large_mean_change_nothing(estimator):
    plain, moved = (
        estimator(cd.OrderedModel("y ~ x + z + (0 + x | g)", frame))
        for frame in (
            GROUPED.assign(z=GROUPED["item"]),
            GROUPED.assign(x=GROUPED["x"] * 1e6, z=GROUPED["item"] + 2020),
        )
    )
    assert_allclose(moved.loglik, plain.loglik, rtol=1e-7)
    assert_allclose(moved.params.iloc[3:] * [1e6, 1, 1e6], plain.params.iloc[3:], rtol=1e-3)
    assert_allclose(moved.se.iloc[3:] * [1e6, 1, 1e6], plain.se.iloc[3:], rtol=1e-3)


@pytest.mark.parametrize("formula", [PLAIN, MIXED])
def test_frequencies_equal_repeated_rows(formula):
    frame = WINE.assign(w=np.arange(72) % 5 // 2 + (WINE["rating"] == 1))
    assert_same(
        fit(formula, frame, weights="w"), fit(formula, frame.loc[frame.index.repeat(frame["w"])])
    )


def test_a_group_of_no_weight_is_not_counted():
    weighted = fit(MIXED, WINE.assign(w=WINE["judge"] != 4), weights="w")
    assert_allclose(weighted.bic, fit(MIXED, WINE[WINE["judge"] != 4]).bic)


def test_sampling_weights_multiply_whole_groups():
    frame = WINE.assign(w=1 + WINE["judge"] % 2)
    twice = pd.concat([frame, frame[frame["w"] == 2].assign(judge=lambda x: -x["judge"])])
    weighted, expected = fit(MIXED, frame, sampling_weights="w"), fit(MIXED, twice)
    assert weighted.covariance == "sandwich"
    assert_allclose(
        [weighted.loglik, *weighted.params], [expected.loglik, *expected.params], rtol=1e-3
    )


def test_fixed_values_and_two_categories():
    free = fit(PLAIN)
    pinned = fit(PLAIN, fixed=free.params[["threshold[2|3]", "contact[T.yes]"]])
    assert_allclose(pinned.params, free.params[pinned.params.index], atol=1e-4)
    assert pinned.n_params == 4
    # From lme4: glmer(yes ~ x + (1 + x | g), family = binomial).
    binary = fit("yes ~ x + (x | g)", GROUPED, "laplace")
    assert_allclose(
        [binary.loglik, *binary.params.iloc[:2]], [-358.458524, -0.779142, 0.463899], atol=1e-3
    )


def test_a_group_that_always_gives_the_top_rating_and_very_uneven_groups():
    frame = GROUPED.assign(g=np.r_[np.zeros(400), np.arange(200) // 2 + 1])
    frame.loc[frame["g"] == 1, "y"] = 4
    assert cd.fit_map(cd.OrderedModel("y ~ x + (1 | g)", frame)).converged


FAULTS = [
    (WINE.assign(rating=np.array(WORDS)[WINE["rating"] - 1]), {}, "no declared order"),
    (
        WINE.assign(rating=pd.Categorical(np.array(WORDS)[WINE["rating"] - 1])),
        {},
        "no declared order",
    ),
    (WINE.assign(rating=3), {}, "single category"),
    (WINE.astype({"rating": pd.CategoricalDtype(range(6), True)}), {}, "Nobody chose '0'"),
    (WINE.assign(rating=WINE["rating"].where(WINE.index != 9)), {}, "'rating' is missing in row 9"),
    (WINE.assign(judge=WINE["judge"].where(WINE.index != 9)), {}, "'judge' is missing in row 9"),
    (WINE.assign(judge=1), {}, "single level"),
    (WINE.assign(judge=range(72)), {}, "has one row"),
    (WINE.assign(temp=7.3), {}, "'temp' is constant"),
    (WINE, {"formula": "rating ~ temp + C(bottle)"}, "collinear"),
    (WINE, {"nominal": "temp", "formula": "rating ~ bottle + I(bottle / 3)"}, "collinear"),
    (WINE, {"nominal": "contact"}, "not in both"),
    (WINE, {"nominal": "I(response > 55)"}, "thresholds would meet"),
    (WINE, {"formula": "rating ~ temp | judge"}, "in parentheses"),
    (WINE, {"formula": "rating ~ temp:(1 | judge)"}, r"added with \+"),
    (WINE, {"formula": "rating ~ (1 | judge) + (temp | judge)"}, "twice"),
    (WINE, {"formula": "rating ~ (1 | jugde)"}, "Did you mean 'judge'"),
    (WINE, {"scale": "(1 | judge)"}, "no random effects"),
    (WINE, {"link": "cauchit"}, "link must be one of"),
    (WINE, {"fixed": {"threshold[1|2]": 1, "threshold[3|4]": 0}}, "must increase"),
    (WINE, {"priors": {"threshold": dist.Normal(np.zeros(3))}}, "4 thresholds"),
    (WINE, {"sampling_weights": "bottle"}, "same throughout each level of 'judge'"),
]


@pytest.mark.parametrize(("frame", "options", "message"), FAULTS, ids=[x[2] for x in FAULTS])
def test_faults_are_named_before_anything_compiles(frame, options, message, compilations):
    with compilations() as names, pytest.raises(cd.ChoiceDistsError, match=message):
        cd.OrderedModel(data=frame, **{"formula": MIXED} | options)
    assert names == []


def test_separation_is_named():
    with pytest.warns(cd.FitWarning, match="'top'.*separated"):
        assert not fit("rating ~ temp + top", WINE.assign(top=WINE["response"] > 85)).converged


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:The maximum is on a boundary")
def test_groups_that_do_not_differ_are_checked_like_any_others(seed):
    frame = GROUPED.assign(g=np.random.default_rng(seed).permutation(600) % 25)
    assert cd.fit_mle(cd.OrderedModel("y ~ x + (1 | g)", frame)).shift < 0.1
