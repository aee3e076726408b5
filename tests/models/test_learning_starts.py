"""Default starts reach the maximum that a start at the true values reaches."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit

import choice_dists as cd
from tests import learners
from tests.models.test_learning_model import TASKS, population


@pytest.mark.parametrize("name", learners.TRUTH)
def test_every_parameter_has_an_effect_at_the_start(name):
    task = TASKS.get(name, cd.tasks.reversal)(1, 30)
    pooled = dict.fromkeys(learners.TRUTH[name], "1")
    model = cd.LearningModel(name, task, reward=list(task.filter(like="pay")), formulas=pooled)
    start, declared = model.describe(priors=False).start, model.rule.all_parameters()
    natural = {x: declared[x].natural(start[f"{x}.Intercept"]) for x in pooled}
    rng = np.random.default_rng(0)
    trials = []
    for payoffs in task.filter(like="pay").to_numpy():
        choice, state, second = rng.integers([len(model.options), 2, 2])
        trial = {"choice": choice, "state": state, "choice2": second, "rt": 0.8}
        trials.append(trial | {"reward": payoffs[choice]})

    def compute_loglik(params):
        return sum(np.log(x[2]) for x in learners.play(name, params, trials, len(model.options)))

    for parameter, value in natural.items():
        change = compute_loglik(natural | {parameter: value + 0.01}) - compute_loglik(natural)
        assert abs(change) > 1e-8, parameter


def test_orl_starts_at_typical_values_if_beta_p_has_a_random_effect():
    task = cd.tasks.iowa(2, 5)
    for formula, expected in (("1 + (1 | id)", [np.log(0.5), 0]), ("1", [np.log(0.05), -1])):
        arguments = {"reward": list(task.filter(like="pay")), "formulas": {"beta_p": formula}}
        start = cd.LearningModel("orl", task, **arguments).describe(priors=False).start
        assert np.allclose([start["k.Intercept"], start["beta_p.Intercept"]], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::choice_dists.FitWarning")
@pytest.mark.parametrize("name", ["orl", "kalman"])
def test_pooled_default_start_reaches_the_maximum(name):
    pooled = dict.fromkeys(learners.TRUTH[name], "1")
    for seed in range(4):
        task = TASKS[name](20, 100, seed=seed)
        arguments = {"reward": list(task.filter(like="pay")), "formulas": pooled}
        model, rng = cd.LearningModel(name, task, **arguments), np.random.default_rng(seed)
        truth = population(model, learners.TRUTH[name], 0)
        truth = {label: x + 0.7 * rng.normal() for label, x in truth.items()}
        model = cd.LearningModel(name, model.simulate(truth, seed=seed), **arguments)
        expected = cd.fit_mle(model, start=truth, progress=False).loglik
        assert cd.fit_mle(model, progress=False).loglik > expected - 1e-3


@pytest.mark.filterwarnings("ignore:The maximum is on a boundary")
def test_a_pooled_default_fit_reaches_the_highest_of_several_maxima():
    """Subjects with a win-stay habit and a fixed preference suit a fast and a slow learner."""
    rng = np.random.default_rng(0)
    rows = []
    for subject in range(8):
        choice, reward = 0, 1
        for _ in range(120):
            habit = choice if reward > 0 else 1 - choice
            choice = habit if rng.random() < 0.3 else int(rng.random() < 0.75)
            reward = 1 if rng.random() < (0.45, 0.6)[choice] else -1
            rows.append((subject, choice, reward))
    data = pd.DataFrame(rows, columns=["id", "choice", "reward"])
    choices, rewards = (data[name].to_numpy().reshape(8, -1) for name in ("choice", "reward"))

    def compute_profile_loglik(alpha):
        values, differences = np.zeros((8, 2)), []
        for choice, reward in zip(choices.T, rewards.T, strict=True):
            differences.append((2 * choice - 1) * (values[:, 1] - values[:, 0]))
            values[range(8), choice] += alpha * (reward - values[range(8), choice])
        taus = np.geomspace(0.01, 1e5, 2000)[:, None, None]
        return log_expit(taus * np.array(differences)).sum((1, 2)).max()

    profile = np.array([compute_profile_loglik(alpha) for alpha in expit(np.linspace(-9, 9, 37))])
    padded = np.r_[-np.inf, profile, -np.inf]
    assert np.sum((profile > padded[:-2] + 0.01) & (profile > padded[2:] - 0.01)) > 1
    fit = cd.fit_mle(cd.LearningModel("delta", data, formulas={"alpha": "1", "tau": "1"}))
    assert fit.converged
    assert fit.loglik > profile.max() - 0.01
