"""A user's rule: its hooks, changes to what it reads, and NumPyro's conventions."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats

import choice_dists as cd
from choice_dists.distributions.learning.cache_key import get_rule_handle
from tests import learners

NATURAL = {"alpha": 0.4, "tau": 2.0}
PARAMS = {"alpha.Intercept": special.logit(0.4), "tau.Intercept": np.log(2.0)}
POOLED = {"alpha": "1", "tau": "1"}
SETTINGS = {"gain": 1.0}


def make_trials(option_count=2, subject_count=4, trial_count=20):
    rng = np.random.default_rng(0)
    task = cd.tasks.iowa(subject_count, trial_count).iloc[:, : 2 + option_count]
    return task.assign(choice=rng.integers(1, option_count + 1, len(task)))


def make_model(rule, trials, formulas=POOLED):
    return cd.LearningModel(rule, trials, reward=list(trials.filter(like="pay")), formulas=formulas)


def make_rule(**attributes):
    return type("UserRule", (cd.rules.Delta,), attributes)()


def compute_probabilities(trials, hook=None, gain=1.0):
    """Return the options' probabilities (rows, A) from a plain loop with the ``HOOKS`` entry."""
    rows = []
    for _, subject in trials.groupby("id"):
        payoffs = subject.filter(like="pay").to_numpy()
        count = payoffs.shape[1]
        values = np.arange(count) * (1.0 if hook == "initial" else 0.0)
        for choice, paid in zip(subject["choice"].astype(int) - 1, payoffs, strict=True):
            utility = 2 * gain * (np.tanh(values) if hook == "utility" else values)
            probabilities = special.softmax(utility)
            if hook in ("log_softmax", "log_probs", "log_prob"):
                probabilities = 0.5 * probabilities + 0.5 * (np.arange(count) == 0)
            rows.append(probabilities)
            reward = paid[count - 1 - choice if hook == "outcome" else choice]
            values[choice] += (0.8 if hook == "update" else 0.4) * (reward - values[choice])
            values *= 0.5 if hook == "elapse" else 1
    return np.array(rows)


def mix_first_option(log_probs):
    return jnp.log((0.5 * jnp.exp(log_probs)).at[0].add(0.5))


Delta = cd.rules.Delta
HOOKS = {
    "initial": lambda _, p, zeros: {"q": zeros + np.arange(len(zeros))[:, None]},
    "utility": lambda _, p, state: p["tau"] * jnp.tanh(state["q"]),
    "update": lambda self, p, state, trial: Delta.update(self, {"alpha": 0.8}, state, trial),
    "elapse": lambda _, p, state, trial: {"q": state["q"] / 2},
    "outcome": lambda self, responses: self.last_option - responses["choice"],
    "log_softmax": lambda *args: mix_first_option(Delta.log_softmax(*args)),
    "log_probs": lambda *args: mix_first_option(Delta.log_probs(*args)),
    "log_prob": lambda *args: jnp.log(jnp.exp(Delta.log_prob(*args)) / 2 + args[3].chosen[0] / 2),
}


@pytest.mark.parametrize("option_count", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "hook", [x if "log" in x else pytest.param(x, marks=pytest.mark.slow) for x in HOOKS]
)
def test_hook_reaches_likelihood_trace_and_simulation(hook, option_count, float64):
    rule = make_rule(**{hook: HOOKS[hook]}, last_option=option_count - 1)
    task = make_trials(option_count, 100)
    payoffs = task.filter(like="pay").to_numpy().reshape(100, 20, -1)

    @jax.jit
    def run(key):
        sequence = cd.LearnerSequence(rule, NATURAL, payoffs=payoffs)
        free = sequence.sample(key)
        ahead = sequence.sample_ahead(key, free)
        return free, ahead, sequence.log_prob(free), sequence.trace(free)["probs"]

    free, ahead, log_prob, probabilities = jax.device_get(run(jax.random.key(0)))
    expected = compute_probabilities(task.assign(choice=free.ravel() + 1), hook)
    assert_allclose(probabilities.reshape(expected.shape), expected, atol=1e-12)
    assert_allclose(log_prob.sum(), np.log(expected[np.arange(2000), free.ravel()]).sum())
    for choices in (free, ahead):
        # Under the expected probabilities, the log score has this mean and variance.
        surprise = np.log(expected) - (expected * np.log(expected)).sum(1, keepdims=True)
        score = surprise[np.arange(2000), choices.ravel()].sum()
        assert abs(score) < 4 * np.sqrt((expected * surprise**2).sum())


def test_respond_derived_and_scaled_reach_the_model():
    rule = make_rule(
        respond=lambda _, key, p, state, offered: {"choice": state["q"].argmax(0)},
        derived=lambda _, p, state: {"gap": state["q"][1] - state["q"][0]},
        scaled=lambda _, scales: {"tau": cd.Parameter(0, np.inf, start=7.0, initial=3.0)},
    )
    model = make_model(rule, make_trials())
    assert_allclose(model.describe(priors=False).start["tau.Intercept"], np.log(3))
    simulated = model.simulate(PARAMS)
    trace = model.trace(PARAMS, simulated)
    assert_allclose(trace["gap"], trace["q2"] - trace["q1"])
    assert ((simulated["choice"] == 2) == (trace["gap"] > 0)).all()


def test_diffusion_follows_utility_and_log_probs(float64):
    params, value = learners.TRUTH["rlddm"], np.array([[1, 0.6], [0, 0.9]])

    def compute_log_prob(**hooks):
        rule = type("UserRule", (cd.rules.RLDDM,), hooks)()
        return jax.jit(lambda: cd.LearnerSequence(rule, params, np.ones(2)).log_prob(value))()

    densities = np.log([learners.wiener(0.35, 0, 1.6, 0.53), learners.wiener(0.65, 0, 1.6, 0.47)])
    no_drift = {"utility": lambda _, p, state: 0 * state["q"]}
    assert_allclose(compute_log_prob(**no_drift), densities.sum())
    uniform = compute_log_prob(**no_drift, log_probs=lambda _, p, s, offered: jnp.log(offered / 2))
    assert_allclose(uniform, densities.sum() + np.log(0.25 / (0.47 * 0.53)))


class ConfidenceRule(cd.rules.Delta):
    responses: ClassVar = ("choice", "confidence")

    def log_prob(self, p, state, trial):
        confidence = trial.responses["confidence"]
        rating = jnp.where(confidence >= 0, jnp.log(p["tau"]) - p["tau"] * confidence, 0)
        return super().log_prob(p, state, trial) + rating


def test_new_response_is_read_from_its_column():
    trials = make_trials().assign(confidence=np.r_[np.nan, np.arange(79) / 30])
    chosen = compute_probabilities(trials)[np.arange(80), trials["choice"] - 1]
    expected = chosen * np.nan_to_num(stats.expon(scale=0.5).pdf(trials["confidence"]), nan=1)
    model = make_model(ConfidenceRule(), trials)
    assert_allclose(model.trace(PARAMS)["p"], expected)
    with pytest.raises(cd.ModelError, match="override respond"):
        model.simulate(PARAMS)
    with pytest.raises(cd.DataError, match="no column 'confidence'"):
        make_model(ConfidenceRule(), make_trials())
    with pytest.raises(cd.DataError, match="'confidence' is negative"):
        make_model(ConfidenceRule(), trials.assign(confidence=-2))


def make_mutable_rule(source, monkeypatch):
    """Return a rule whose utility has a gain that it reads from ``source``, and a setter."""
    cell, array = [1.0], np.ones(500)
    readers = {
        "global": lambda _: SETTINGS["gain"],
        "closure": lambda _: cell[0],
        "class attribute": lambda self: self.gain,
        "instance attribute": lambda self: self.gain,
        "array": lambda _: jnp.mean(array),
        "nested jit": lambda _: jax.jit(lambda x: (x * array).mean())(1.0),
        "method": lambda _: 1.0,
        "built-in method": None,
    }
    rule = make_rule(
        gain=1.0,
        get_gain=readers[source],
        utility=lambda self, p, state: self.get_gain() * p["tau"] * state["q"],
    )

    def set_gain(gain):
        monkeypatch.setitem(SETTINGS, "gain", gain)
        cell[0] = array[:] = gain
        (rule if source == "instance attribute" else type(rule)).gain = gain
        if source == "method":
            type(rule).get_gain = lambda _: gain
        if source == "built-in method":
            monkeypatch.setattr(Delta, "utility", lambda _, p, state: gain * p["tau"] * state["q"])

    return Delta() if source == "built-in method" else rule, set_gain


@pytest.mark.parametrize(
    "source",
    [
        *("global", "closure", "class attribute", "instance attribute"),
        *("array", "nested jit", "method", "built-in method"),
    ],
)
def test_same_model_follows_a_changed_rule(source, monkeypatch):
    rule, set_gain = make_mutable_rule(source, monkeypatch)
    model = make_model(rule, trials := make_trials())
    assert_allclose(model.predict(PARAMS), compute_probabilities(trials))
    set_gain(0.25)
    assert_allclose(model.predict(PARAMS), compute_probabilities(trials, gain=0.25))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::choice_dists.FitWarning")
def test_every_estimator_follows_a_changed_rule(monkeypatch):
    rule, set_gain = make_mutable_rule("global", monkeypatch)
    task = cd.tasks.reversal(3, 100)
    model = make_model(rule, make_model("delta", task).simulate(PARAMS))

    def estimate_log_tau():
        posterior = cd.fit_nuts(model, chains=1, warmup=150, draws=200, progress=False)
        separate = cd.fit_each(model, cd.fit_mle)["tau.Intercept"].iloc[0]
        return (
            cd.fit_mle(model).params["tau.Intercept"],
            separate,
            posterior.params["tau.Intercept"],
        )

    before, simulated = estimate_log_tau(), model.simulate(PARAMS)
    set_gain(2.0)
    shifts = np.subtract(before, estimate_log_tau())
    assert_allclose(shifts[:2], np.log(2), atol=1e-3)
    assert_allclose(shifts[2], np.log(2), atol=0.1)
    assert model.simulate(PARAMS | {"tau.Intercept": 0.0}).equals(simulated)


def test_unchanged_rule_compiles_once_and_old_instances_do_not_leak(compilations):
    first = make_rule(utility=lambda self, p, state: self.gains.mean() * p["tau"] * state["q"])
    second, trials = type(first)(), make_trials()
    first.gains, second.gains = np.ones(500), np.ones(500)
    make_model(first, trials).predict(PARAMS)
    first.gains[:] = 5
    with compilations() as names:
        for _ in range(3):
            assert_allclose(
                make_model(second, trials).predict(PARAMS), compute_probabilities(trials)
            )
    assert names == []
    assert get_rule_handle(second, 2, differentiate=False).rule is second


def test_key_covers_derivative_rules_callbacks_and_arrays_written_in_place():
    def scale_gradient(x, gain):
        identity = jax.custom_jvp(lambda y: y)
        identity.defjvps(lambda tangent, *_: gain * tangent)
        return identity(x)

    def call_back(x, gain):
        function = functools.partial(np.multiply, gain)
        return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    for transform, differentiate in ((scale_gradient, True), (call_back, False), (call_back, True)):
        rule = make_rule(utility=lambda self, p, state: self.transform(p["tau"] * state["q"]))
        handles = []
        for gain in (1.0, 2.0):
            rule.transform = functools.partial(transform, gain=gain)
            handles.append(get_rule_handle(rule, 2, differentiate=differentiate))
        assert handles[0] is not handles[1]

    rule = make_rule(utility=lambda self, p, state: (self.gains * p["tau"][0]).mean() * state["q"])
    rule.gains = original = np.ones(500)
    handle = get_rule_handle(rule, 2)
    rule.gains, original[:] = np.ones(500), 3
    assert get_rule_handle(rule, 2) is not handle


def test_jit_retraces_a_sequence_whose_rule_changed(monkeypatch, float64):
    rule, set_gain = make_mutable_rule("instance attribute", monkeypatch)
    sequence = cd.LearnerSequence(rule, NATURAL, np.ones(2))
    compute_log_prob = jax.jit(lambda x: x.log_prob(np.zeros(2, int)))
    for gain in (1.0, 3.0):
        set_gain(gain)
        assert_allclose(compute_log_prob(sequence), np.log(special.expit(0.8 * gain) / 2))


def test_sequence_inside_scan_equals_separate_sessions(float64):
    trials = make_trials(2, 6)
    payoffs = trials.filter(like="pay").to_numpy().reshape(3, 2, 20, 2)
    choices = trials["choice"].to_numpy().reshape(3, 2, 20) - 1

    def model():
        alpha = numpyro.sample("alpha", dist.Uniform())

        def run_session(carry, session):
            sequence = cd.LearnerSequence("delta", {"alpha": alpha, "tau": 2}, payoffs=session[0])
            with numpyro.plate("subject", 2):
                return carry, numpyro.sample("choice", sequence, obs=session[1])

        scan(run_session, 0, (payoffs, choices))

    expected = np.log(compute_probabilities(trials)[np.arange(120), choices.ravel()]).sum()
    assert_allclose(jax.jit(lambda x: log_density(model, (), {}, {"alpha": x})[0])(0.4), expected)


def test_values_outside_the_support_follow_numpyro():
    observed = np.array([True, True, False])
    sequence = cd.LearnerSequence("delta", NATURAL, np.ones(3), observed=observed)
    values = np.array([[0, 0.5, 0], [0, -999, 0], [0, 2, 0], [0, np.nan, 0], [0, -1, -999]])
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert_allclose(sequence.log_prob(values), [-np.inf] * 4 + [np.log(0.5)], rtol=1e-6)
    assert not sequence.has_rsample


def test_missing_reward_argument_is_named():
    with pytest.raises(cd.ModelError, match="reward="):
        cd.LearningModel("delta", make_trials(), reward=None)
    with pytest.raises(cd.ModelError, match="reward="):
        cd.LearnerSequence("delta", NATURAL, None)
