"""Predictive checks by a column that follows from the response."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import choice_dists as cd
from choice_dists.diagnostics import plot_predictive_check, predictive_check
from choice_dists.diagnostics.splits import read_split

POOLED = {"alpha": "1", "tau": "1"}


def make_trials(option_count=2):
    rng = np.random.default_rng(0)
    trials = pd.DataFrame({"id": np.arange(240) // 60, "trial": np.arange(240) % 60 + 1})
    trials["target"] = rng.integers(1, option_count + 1, 240)
    trials["choice"] = rng.integers(1, option_count + 1, 240)
    trials["correct"] = 1 * (trials["choice"] == trials["target"])
    payoffs = rng.integers(0, 2, (240, option_count)).astype(float)
    trials[[f"pay{k + 1}" for k in range(option_count)]] = payoffs
    trials["reward"] = payoffs[np.arange(240), trials["choice"] - 1]
    trials["previous"] = trials.groupby("id")["reward"].shift(fill_value=0)
    return trials.assign(noise=rng.integers(0, 2, 240))


def make_learner(trials, reward=None):
    reward = reward or list(trials.filter(like="pay"))
    return cd.LearningModel("delta", trials, trial="trial", reward=reward, formulas=POOLED)


@pytest.mark.parametrize("option_count", [2, 3])
def test_a_learners_columns_are_derived_or_kept(option_count):
    trials = make_trials(option_count)
    trials["outcome"] = trials["correct"].map({0: "error", 1: "hit"})
    model = make_learner(trials)
    is_correct = np.arange(1, option_count + 1) == trials[["target"]].to_numpy()
    for name in ("correct", "outcome"):
        assert_array_equal(read_split(model, name).by_response, is_correct)
    assert_array_equal(read_split(model, "reward").by_response, trials.filter(like="pay"))
    for name in ("target", "noise", "id", "pay1", "previous"):
        split = read_split(model, name)
        assert (split.by_response, split.is_lagged) == (None, name == "previous")


def test_refusals_name_the_column_and_their_advice_works():
    trials = make_trials()
    with pytest.raises(cd.ModelError, match="by='reward' follows from the reward"):
        read_split(make_learner(trials.drop(columns=["pay1", "pay2"]), "reward"), "reward")
    trials[["choice", "target"]] -= 1
    with pytest.raises(cd.ModelError, match="by='correct' and the column 'target'"):
        read_split(make_learner(trials), "correct")
    model = make_learner(trials.astype({"target": "category"}))
    is_correct = np.arange(2) == trials[["target"]].to_numpy()
    assert_array_equal(read_split(model, "correct").by_response, is_correct)
    assert read_split(model, "target").by_response is None


def test_a_probits_columns_are_derived_or_kept():
    train = cd.datasets.load_train()
    prices = train[["price_A", "price_B"]].to_numpy()
    is_cheapest = prices == prices.min(1, keepdims=True)
    train["chose_cheapest"] = np.where(train["choice"] == "A", *is_cheapest.T)
    train["a_is_cheaper"] = train["price_A"] < train["price_B"]
    model = cd.ProbitModel("choice ~ price + time", train, id="id")
    assert_array_equal(read_split(model, "chose_cheapest").by_response, is_cheapest)
    for name in ("a_is_cheaper", "comfort_A", "change_B", "id"):
        assert read_split(model, name).by_response is None


def test_no_band_covers_an_impossible_case():
    wine = cd.datasets.load_wine()
    wine["high"] = wine["rating"].astype(int) >= 4
    fit = cd.fit_mle(cd.OrderedModel("rating ~ temp", wine))
    table = predictive_check(fit, by="high", draws=100)
    is_possible = [high == (int(rating) >= 4) for high, rating in table.index]
    assert_array_equal(table["upper"] > 0, is_possible)
    assert_allclose(table["mean"], table["observed"], atol=0.05)


@pytest.mark.slow
def test_a_plot_says_when_replicates_are_one_step_ahead():
    trials = make_trials()
    for reward, by, expected in [
        ("reward", None, True),
        (None, None, False),
        (None, "previous", True),
    ]:
        figure = plot_predictive_check(make_learner(trials, reward), by=by, draws=8)
        assert ("one step ahead" in figure.get_suptitle()) == expected
        pyplot.close(figure)
