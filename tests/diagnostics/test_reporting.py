"""The order of pointwise results, the digits of tables, and a random cost's ratios."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import choice_dists as cd
from choice_dists import diagnostics
from choice_dists.diagnostics.coefficients import LatexTable
from choice_dists.estimators.bayes.ordering import argsort_copies, argsort_labels

WINE = cd.datasets.load_wine()


def test_labels_of_any_dtype_have_one_order():
    ids = np.random.default_rng(0).permutation(30) - 3
    for index in (
        pd.Index(ids),
        pd.Index(ids, float),
        pd.Index(ids.astype(str)),
        pd.CategoricalIndex(ids, ids),
        pd.CategoricalIndex(ids.astype(str)),
        pd.MultiIndex.from_arrays([(ids // 2).astype(str), ids % 2]),
    ):
        assert_array_equal(argsort_labels(index), np.argsort(ids))
    assert_array_equal(argsort_labels(pd.CategoricalIndex(list("bca"), list("cba"))), [2, 0, 1])
    assert_array_equal(argsort_labels(pd.Index([1, 0, 1])), [0, 1, 2])
    assert_array_equal(argsort_copies(pd.Index([7, 7, 2]), np.array([0, 0, 1])), [2, 0, 1])


@pytest.mark.slow
def test_pointwise_results_pair_the_same_units():
    clean = WINE.assign(judge=3 * WINE["judge"].astype(int))
    shuffled = clean.sample(frac=1, random_state=0).astype({"judge": str})
    reversed_ids = shuffled.assign(
        judge=pd.Categorical(shuffled["judge"], shuffled["judge"].unique())
    )
    expected_ids = sorted(set(clean["judge"]))
    for formula, by in (("rating ~ temp", "judge"), ("rating ~ temp + (1 | judge)", True)):
        fits = [cd.fit_map(cd.OrderedModel(formula, x)) for x in (clean, shuffled, reversed_ids)]
        for option in {by, True}:
            trees = [x.to_posterior(40).to_idata(log_likelihood=option) for x in fits]
            for group in ("log_likelihood", "observed_data"):
                first, *others = (x[group]["rating"].to_numpy() for x in trees)
                assert_allclose(others, [first] * 2, atol=0.01)
        for compute in (
            lambda fit: diagnostics.log_likelihoods(fit, by_unit=True),
            lambda fit: diagnostics.heldout_loglik(fit, fit.model.data, by_unit=True),
        ):
            first, *others = map(compute, fits)
            assert_allclose(others, [first] * 2, atol=0.01)
        judges = fits[2].to_posterior(40).to_idata(log_likelihood=by)["log_likelihood"]["judge"]
        assert list(map(int, judges)) == expected_ids


def test_latex_keeps_the_decimals_of_round():
    table = LatexTable({"estimate": [2.5031, -0.001], "se": [0.5287, np.nan]}, ["a", "b"])

    def read_numbers(text):
        return re.findall(r"-?\d+\.?\d*", text.partition("midrule")[2])

    assert read_numbers(table.round(2).to_latex()) == ["2.50", "0.53", "0.00"]
    assert read_numbers(table.round(2).T.to_latex()) == ["2.50", "0.00", "0.53"]
    assert read_numbers(table.round({"estimate": 3, "se": 1}).to_latex()) == [
        "2.503",
        "0.5",
        "-0.001",
    ]
    assert read_numbers((table / 3).to_latex()) == ["0.8344", "0.1762", "-0.0003333"]
    assert read_numbers(table.round(2).to_latex(float_format="%.1f"))[:2] == ["2.5", "0.5"]
    for text in (table.round(2).to_string(), table.round(2).to_html()):
        assert "0.53" in text and "0.530" not in text


@pytest.mark.slow
@pytest.mark.parametrize("price_sign", [1, -1])
def test_a_random_cost_gives_the_quantiles_of_simulated_ratios(price_sign):
    train = cd.datasets.load_train()
    train[["speed_A", "speed_B"]] = -train[["time_A", "time_B"]]
    train[["price_A", "price_B"]] *= price_sign
    options = {"id": "id", "random": ["price", "speed"], "criterion": "AP"}
    fit = cd.fit_mle(cd.ProbitModel("choice ~ price + speed + change | 0", train, **options))
    table = diagnostics.willingness_to_pay(fit, "price")
    rng = np.random.default_rng(0)
    draws = {
        name: rng.normal(fit.params[name], fit.params.get(f"sd({name}|id)", 0), 200_000)
        for name in ("price", "speed", "change")
    }
    for name in ("speed", "change"):
        ratios = -draws[name] / draws["price"]
        *quantiles, wrong_sign = table.loc[name, "estimate"]
        shares = [(ratios < x).mean() for x in quantiles]
        assert_allclose(shares, [0.1, 0.25, 0.5, 0.75, 0.9], atol=0.004)
        assert_allclose(wrong_sign, np.mean(ratios * np.median(ratios) < 0), atol=0.004)
    assert table.xs("wrong sign", level=1).stack().between(0, 1).all()


def test_a_sampled_probit_says_that_repeated_choices_count_as_independent():
    train = cd.datasets.load_train().head(200)
    for options, expected in (({"id": "id"}, True), ({}, False)):
        fit = cd.fit_mle(cd.ProbitModel("choice ~ price | 0", train, **options))
        posterior = fit.to_posterior(400)
        assert "independent" not in repr(posterior)
        assert ("count as independent" in repr(replace(posterior, method="NUTS"))) == expected


@pytest.mark.slow
def test_loo_of_a_fit_does_not_depend_on_its_standard_errors():
    fit = cd.fit_mle(cd.OrderedModel("rating ~ temp", WINE))
    clustered = fit.with_covariance(cluster=np.arange(len(WINE)) % 3)
    assert_allclose(*(diagnostics.loo(x, draws=400).elpd_i for x in (clustered, fit)))


@pytest.mark.slow
def test_a_bootstrap_of_few_clusters_warns():
    fit = cd.fit_mle(cd.OrderedModel("rating ~ temp", WINE.assign(rating=WINE["rating"] > 2)))
    with pytest.warns(cd.FitWarning, match="Resampling 9 clusters"):
        diagnostics.bootstrap(fit, 4, cluster="judge")
