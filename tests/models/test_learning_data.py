"""Trial data as users bring it: options, their columns, response times and payoffs."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import choice_dists as cd

PARAMS = {"alpha.Intercept": -0.5, "tau.Intercept": 1.2}
POOLED = {"alpha": "1", "tau": "1"}


def simulate_trials(rates=(0.8, 0.3), subject_count=8, seed=0, tau=4):
    """Simulate delta learners for 60 trials on arms that pay 1 at ``rates``."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(subject_count):
        values = np.zeros(len(rates))
        for _ in range(60):
            payoffs = 1.0 * (rng.random(len(rates)) < rates)
            arm = (tau * values + rng.gumbel(size=len(rates))).argmax()
            values[arm] += 0.35 * (payoffs[arm] - values[arm])
            rows.append((subject, arm + 1, payoffs[arm], *payoffs))
    names = [f"pay{k + 1}" for k in range(len(rates))]
    trials = pd.DataFrame(rows, columns=["id", "choice", "reward", *names])
    return trials.assign(rt=0.3 + rng.gamma(3, 0.15, len(trials)))


TRIALS = simulate_trials()
IS_MISSED = np.random.default_rng(1).random(len(TRIALS)) < 0.06


def make_model(trials, **arguments):
    return cd.LearningModel("delta", trials, formulas=POOLED, **arguments)


def relabel(labels, names=("pay1", "pay2")):
    trials = TRIALS.rename(columns=dict(zip(("pay1", "pay2"), names, strict=True)))
    return trials.assign(choice=trials["choice"].map(dict(enumerate(labels, 1))))


def get_received_payoffs(model):
    return model.trials.events.payoffs[np.arange(len(TRIALS)), model.trials.choices]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (("up", "down"), ("payUp", "payDown")),
        (("Up", "Down"), ("PAYUP", "PAYDOWN")),
        (("car", "carpool"), ("paycar", "paycarpool")),
        (("b", "a"), ("pay_b", "pay_a")),
        (("left", "right"), ("left_points", "rewardRight")),
        (("left", "right"), ("payL", "payR")),
        (("L", "R"), ("pay_left", "pay_right")),
        (("deck A", "deck B"), ("pay_deck_a", "pay_deck_b")),
        ((1, 2), ("pay_1", "pay_2")),
        ((1.0, 0.0), ("pay1", "pay0")),
        ((1, 11), ("pay1", "pay11")),
        ((-1, 1), ("pay_-1", "pay_1")),
        ((-1, 1), ("pay_minus1", "pay_plus1")),
        ((37, 39), ("key37_pay", "key39_pay")),
        ((True, False), ("pay_true", "pay_false")),
    ],
    ids=str,
)
def test_columns_are_matched_by_name_in_any_order(labels, names):
    trials = relabel(labels, names)
    for data in (trials, trials.astype({"choice": pd.CategoricalDtype(labels[::-1])})):
        for reward in (names, names[::-1]):
            model = make_model(data, reward=list(reward))
            assert_array_equal(get_received_payoffs(model), TRIALS["reward"])


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (37, 39), (False, True)], ids=str)
def test_numbered_columns_follow_the_order_of_other_codes(labels):
    model = make_model(relabel(labels), reward=["pay1", "pay2"])
    assert_array_equal(get_received_payoffs(model), TRIALS["reward"])
    assert_array_equal(make_model(relabel(labels)).trials.choices, TRIALS["choice"] - 1)


@pytest.mark.parametrize(
    ("labels", "names"),
    [((1, 0), ("pay2", "pay1")), ((1, 2), ("pay2", "pay3")), (("j", "f"), ("pay1", "pay2"))],
    ids=str,
)
def test_unclear_columns_are_refused_and_a_mapping_resolves_them(labels, names):
    trials = relabel(labels, names)
    with pytest.raises(cd.DataError, match=r"is unclear.*reward=\{"):
        make_model(trials, reward=list(names))
    model = make_model(trials, reward=dict(zip(labels, names, strict=True)))
    assert_array_equal(get_received_payoffs(model), TRIALS["reward"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ["f", "j"]),
        ({"reward": ["pay_j", "pay_f"]}, ["f", "j"]),
        ({"reward": ["pay_k", "pay_j", "pay_f"]}, ["f", "j", "k"]),
        ({"offered": ["hasK", "hasF", "hasJ"]}, ["f", "j", "k"]),
        ({"options": ["k", "j", "f"]}, ["k", "j", "f"]),
    ],
)
def test_unused_category_is_an_option_only_with_a_column(arguments, expected):
    trials = relabel("fj", ("pay_f", "pay_j")).assign(pay_k=0, hasF=1, hasJ=1, hasK=0)
    trials = trials.astype({"choice": pd.CategoricalDtype(["f", "none", "j", "k"])})
    model = make_model(trials, **arguments)
    assert model.options.tolist() == expected
    if "offered" in arguments:
        assert (model.trials.events.offered == [True, True, False]).all()


def test_column_names_tell_which_code_was_never_chosen():
    model = make_model(TRIALS.assign(pay0=5.0), reward=["pay0", "pay1", "pay2"])
    assert model.options.tolist() == [0, 1, 2]
    assert_array_equal(get_received_payoffs(model), TRIALS["reward"])


@pytest.mark.parametrize("dtype", [None, "category"])
@pytest.mark.parametrize(
    ("labels", "stray", "rows", "reward"),
    [
        ("fj", "No response", IS_MISSED, TRIALS["reward"]),
        ("fj", "x", IS_MISSED, TRIALS["reward"].mask(IS_MISSED)),
        ("fj", "space", TRIALS.index == 200, TRIALS["reward"]),
        ((1, 2), 0, IS_MISSED, TRIALS["reward"].mask(IS_MISSED).ffill()),
        ((1, 2), 3, IS_MISSED, TRIALS["reward"]),
        ((37, 39), 32, TRIALS.index == 1, TRIALS["reward"]),
        ((37, 39), 999, IS_MISSED, TRIALS["reward"]),
    ],
)
def test_non_response_is_refused_and_both_remedies_work(labels, stray, rows, reward, dtype):
    trials = relabel(labels).assign(reward=reward)
    choices = trials["choice"].mask(rows, stray)
    choices = choices.astype(dtype or choices.dtype)
    with pytest.raises(cd.DataError, match=f"'choice' is {stray} .*NaN.*options="):
        make_model(trials.assign(choice=choices))
    missed = make_model(trials.assign(choice=choices.mask(rows)))
    assert_array_equal(missed.trials.choices, np.where(rows, -1, TRIALS["choice"] - 1))
    assert len(make_model(trials.assign(choice=choices), options=[*labels, stray]).options) == 3


@pytest.mark.parametrize(("subject_count", "tau"), [(20, 8), (8, 3)])
def test_options_that_subjects_learn_to_avoid_are_accepted(subject_count, tau):
    for seed in range(10):
        trials = simulate_trials((0.1, 0.5, 0.9), subject_count, seed, tau)
        assert make_model(trials).options.tolist() == [1, 2, 3]


def test_empty_choices_are_named_or_simulated():
    empty = TRIALS.assign(choice=np.nan)
    with pytest.raises(cd.DataError, match="'choice' is empty"):
        make_model(empty)
    task = make_model(empty, reward=["pay1", "pay2"])
    assert task.simulate(PARAMS)["choice"].notna().all()
    with pytest.raises(cd.DataError, match="'choice' with choices"):
        cd.fit_mle(task)


@pytest.mark.parametrize(
    ("rows", "times", "message"),
    [
        (TRIALS.index % 30 == 0, 999, "missing-value code.* 16 rows"),
        (TRIALS.index < 50, 99, "missing-value code.* 50 rows"),
        (TRIALS.index == 3, 640, "milliseconds in row 3"),
        (TRIALS["id"] == 3, TRIALS["rt"] * 1000, "'id' 3 looks like milliseconds"),
        (TRIALS.index == 7, 0.004, "anticipation.* row 7"),
        (TRIALS.index == 7, 0.12, "anticipation.* row 7"),
        (TRIALS.index < 20, 0.05, "anticipation.* 20 rows"),
    ],
)
def test_implausible_times_are_refused_and_both_remedies_work(rows, times, message):
    trials = TRIALS.assign(rt=TRIALS["rt"].mask(rows, times))
    with pytest.raises(cd.DataError, match=f"'rt' .*{message}"):
        cd.LearningModel("rlddm", trials)
    missed = cd.LearningModel("rlddm", trials.assign(choice=trials["choice"].mask(rows)))
    assert_array_equal(missed.trials.times, TRIALS["rt"].mask(rows))
    accepted = cd.LearningModel("rlddm", trials, rt_range=(0, np.inf))
    assert_array_equal(accepted.with_data(trials).trials.times, trials["rt"])


def test_slow_tasks_are_accepted_and_codes_in_new_data_are_not():
    for times in (TRIALS["rt"] * 20, TRIALS["rt"] / 3):
        model = cd.LearningModel("rlddm", TRIALS.assign(rt=times))
        assert_array_equal(model.trials.times, times)
    with pytest.raises(cd.DataError, match=r"'rt' is outside .* row 3"):
        model.with_data(TRIALS.assign(rt=times.mask(times.index == 3, 999)))


@pytest.mark.parametrize("loss", [0, -1])
def test_payoff_codes_are_named_in_a_warning(loss):
    trials = TRIALS.assign(**TRIALS[["pay1", "pay2"]].replace(0, loss))
    trials.loc[5, "pay2"] = -999
    with pytest.warns(UserWarning, match="^'pay2' is -999 in row 5"):
        make_model(trials, reward=["pay1", "pay2"])


def test_two_step_columns_in_another_order_are_refused():
    task = cd.tasks.two_step(2, 5)
    with pytest.raises(cd.DataError, match=r"reward=\['pay1', 'pay2', 'pay3', 'pay4'\]"):
        cd.LearningModel("two_step", task, reward=["pay1", "pay3", "pay2", "pay4"])


def test_polars_categoricals_and_other_dtypes_equal_plain_data():
    expected = make_model(TRIALS).predict(PARAMS)
    trials = relabel("jf").assign(trial=np.tile(np.arange(60), 8)).astype({"trial": str, "id": str})
    frame = pl.DataFrame(trials.to_dict("list"))
    frame = frame.with_columns(pl.col("id", "choice", "trial").cast(pl.Categorical)).reverse()
    assert_allclose(make_model(frame, trial="trial").predict(PARAMS).iloc[::-1, ::-1], expected)
    binary = relabel((0, 1))
    model = make_model(binary, reward=["pay1", "pay2"])
    for dtype in (float, bool, str, "category", "Int8"):
        newdata = binary.astype({"choice": dtype, "id": str, "pay1": "Int64"})
        assert_allclose(model.predict(PARAMS, newdata), expected)


@pytest.mark.parametrize(
    ("labels", "columns"),
    [((1, 2), ["q1", "q2"]), ("fj", ["q1", "q2"]), ((0, 1), ["q[0]", "q[1]"])],
)
def test_trace_columns_cannot_be_read_as_another_option(labels, columns):
    trace = make_model(relabel(labels)).trace(PARAMS)
    assert trace.columns.tolist() == ["id", *columns, "pe", "p"]
    chosen = trace[columns].to_numpy()[np.arange(len(trace)), TRIALS["choice"] - 1]
    assert_allclose(chosen + trace["pe"], TRIALS["reward"], atol=1e-12)


@pytest.mark.slow
def test_trace_plot_marks_sessions():
    trials = relabel((0, 1)).assign(block=TRIALS.index % 60 // 20)
    figure = cd.diagnostics.plot_value_trace(cd.fit_mle(make_model(trials, session="block")), [0])
    lines = figure.axes[0].lines
    assert [x.get_xdata()[0] for x in lines[2:]] == [20.5, 40.5]
    assert np.flatnonzero(np.isnan(lines[0].get_ydata())).tolist() == [20, 41]
    assert [x.get_text() for x in figure.legends[0].texts] == ["q[0]", "q[1]", "New block"]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [cd.fit_mle, cd.fit_map])
def test_subject_with_one_option_does_not_break_a_hierarchical_fit(estimator):
    task = cd.tasks.reversal(20, 80)
    truth = PARAMS | {"sd(alpha.Intercept|id)": 1.0, "sd(tau.Intercept|id)": 0.5}
    trials = cd.LearningModel("delta", task, reward=["pay1", "pay2"]).simulate(truth)
    trials.loc[trials["id"] == 1, "choice"] = 1
    fit = estimator(cd.LearningModel("delta", trials, reward=["pay1", "pay2"]), progress=False)
    assert fit.converged
    assert_allclose((fit.params - pd.Series(truth)) / fit.se, 0, atol=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["options", "columns"])
def test_format_1_fits_keep_their_reading(name):
    fit = cd.load(Path(__file__).parents[1] / "saved" / f"format1_learner_{name}.nc")
    assert_allclose(np.log(cd.diagnostics.value_trace(fit)["p"]).sum(), fit.loglik)
    assert_allclose(fit.predict(fit.model.data), fit.predict())
    assert fit.model.options.tolist() == {"options": ["f", "j", "k"], "columns": [1, 2]}[name]
