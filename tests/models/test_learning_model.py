from functools import partial
from typing import ClassVar

import jax
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive
from scipy import integrate, optimize, special
from scipy.stats import qmc

import choice_dists as cd
from benchmarks import data
from benchmarks.cases import CASES, REFERENCE, bandit_model
from choice_dists.diagnostics import log_likelihoods, natural_parameters, value_trace
from tests import learners

TASKS = {
    "fictitious": partial(cd.tasks.reversal, loss=-1),
    "kalman": cd.tasks.restless,
    "two_step": cd.tasks.two_step,
    "pvl_delta": cd.tasks.iowa,
    "orl": cd.tasks.iowa,
}
EACH_RULE = pytest.mark.parametrize("name", learners.TRUTH)


def population(model, natural, sd):
    """Labelled values with these medians, and SDs of ``sd`` in each parameter's units."""
    declared = model.rule.all_parameters()
    values = {f"{name}.Intercept": declared[name].linked(x) for name, x in natural.items()}
    values |= {f"sd({name}.Intercept|id)": sd * declared[name].unit for name in natural}
    return {label: values[label] for label in model.labels}


def simulated(name, subjects, trials, sd):
    task = TASKS.get(name, cd.tasks.reversal)(subjects, trials)
    make = partial(cd.LearningModel, name, trial="trial", reward=list(task.filter(like="pay")))
    truth = population(make(task), learners.TRUTH[name], sd)
    return make, make(task).simulate(truth), truth


def plain_trace(name, p, frame, size, extra=lambda row: {}):
    results = {}
    for _, session in frame.sort_values("trial").groupby(["id", "block"]):
        trials = [
            {
                k: -1 if pd.isna(row[k]) else int(row[k]) - 1
                for k in ("choice", "state", "choice2")
                if k in row
            }
            | {"reward": row["reward"], "rt": row.get("rt"), **extra(row)}
            for _, row in session.iterrows()
        ]
        for index, (values, pe, chance) in zip(
            session.index, learners.play(name, p, trials, size), strict=True
        ):
            results[index] = [*values, pe, chance]
    return pd.DataFrame(results).T.loc[frame.index].to_numpy(float, copy=True)


def untidy(frame):
    """Interleave two sessions, miss some trials, withhold some feedback, and shuffle."""
    frame = frame[frame["trial"] <= 20 + 9 * frame["id"]].copy()
    code = frame["choice"].astype(int) - 1
    if "state" in frame:
        code = 2 * frame["state"].astype(int) + frame["choice2"].astype(int) - 3
    paid = frame.filter(like="pay").to_numpy()[np.arange(len(frame)), code]
    missed = frame["trial"].isin([1, 8, 9, 29])
    frame = frame.assign(
        reward=np.where(frame["trial"] % 11, paid, np.nan), choice=frame["choice"].mask(missed)
    )
    return frame.assign(block=frame["trial"] % 2, trial=(frame["trial"] + 1) // 2).sample(
        frac=1, random_state=0
    )


@EACH_RULE
def test_trace_and_likelihood_match_a_plain_loop(name):
    frame = untidy(simulated(name, 3, 50, 0.0)[1])
    natural = learners.TRUTH[name] | {"kalman": {"phi": 0.7}, "delta": {"q0": 0.4}}.get(name, {})
    model = cd.LearningModel(
        name, frame, trial="trial", session="block", formulas=dict.fromkeys(natural, "1")
    )
    params = population(model, natural, 0)
    expected = plain_trace(name, natural, frame, len(model.options))
    stem = {"fictitious": "e", "kalman": "mu", "orl": "v"}.get(name, "q")
    trace = model.trace(params)
    assert trace.index.equals(frame.index)
    assert_allclose(trace.filter(regex=rf"^({stem}\d|pe|p)$"), expected, rtol=1e-10, atol=1e-12)
    with pytest.warns(cd.FitWarning):
        there = cd.fit_mle(model, start=params, max_iterations=0)
    assert_allclose(there.loglik, np.nansum(np.log(expected[:, -1])), rtol=1e-10)
    assert "12 missed" in repr(model)


@pytest.mark.parametrize(
    "rule",
    [
        cd.rules.Delta(full_feedback=True, lapse=True, perseveration=True),
        cd.rules.RLDDM(full_feedback=True),
    ],
)
def test_offered_pairs_full_feedback_lapses_and_forced_trials(rule):
    rng = np.random.default_rng(0)
    name = type(rule).__name__.lower()
    natural = learners.TRUTH[name] | ({"lapse": 0.1, "perseveration": 0.5} if rule.lapse else {})
    task = cd.tasks.iowa(2, 40).assign(block=1, forced=np.arange(80) % 7 == 0)
    task[list("abcd")] = rng.permuted(np.tile([True, True, False, False], (80, 1)), axis=1)
    options = {
        "reward": list(task.filter(like="pay")),
        "offered": list("abcd"),
        "formulas": dict.fromkeys(natural, "1"),
    }
    model = cd.LearningModel(rule, task, **options)
    frame = model.simulate(params := population(model, natural, 0))

    def extra(row):
        offered, c = row[list("abcd")].to_numpy(bool), row["choice"] - 1
        shown = {j: row[f"pay{j + 1}"] for j in np.flatnonzero(offered) if j != c}
        return {"offered": offered, "also shown": shown, "reward": row[f"pay{c + 1}"]}

    expected = plain_trace(name, natural, frame.assign(reward=0), 4, extra)
    expected[frame["forced"], -1] = np.nan
    model = cd.LearningModel(rule, frame, forced="forced", **options)
    assert_allclose(
        model.trace(params).filter(regex=r"^(q\d|pe|p)$"), expected, rtol=1e-10, atol=1e-12
    )
    assert_allclose(model.predict(params).where(frame[list("abcd")].to_numpy()).sum(axis=1), 1)


@pytest.mark.slow
def test_diffusion_draws_follow_the_density(float64):
    p = {"alpha": 1.0, "drift": 1.2, "boundary": 1.4, "bias": 0.4, "ndt": 0.3}
    learner = cd.LearnerSequence(
        cd.rules.RLDDM(full_feedback=True), p, payoffs=np.tile([0.0, 1.0], (2, 1))
    )
    choice, rt = np.array(learner.sample(jax.random.key(0), (40_000,))[:, 1]).T
    for side, (v, z) in enumerate([(1.2, 0.4), (-1.2, 0.6)]):
        for limit in (0.15, 0.6, 8):
            exact = integrate.quad(learners.wiener, 0, limit, (v, 1.4, z))[0]
            assert_allclose(np.mean((choice == side) & (rt < 0.3 + limit)), exact, atol=0.008)
    assert_allclose(learner.trace(np.ones((2, 2)))["probs"][1, 1], choice.mean(), atol=0.008)


@pytest.mark.parametrize(
    "name", ["delta", *(pytest.param(x, marks=pytest.mark.slow) for x in list(learners.TRUTH)[1:])]
)
def test_defaults_recover_the_population(name):
    make, frame, truth = simulated(name, 100, 200, 0.6)
    fit = cd.fit_mle(make(frame), progress=False)
    assert fit.converged
    assert_allclose((fit.params - pd.Series(truth)) / fit.se, 0, atol=3.5)


def test_laplace_equals_tmb_and_the_default_is_exact():
    large = cd.fit_mle(bandit_model(CASES["bandit_large_laplace"].data(1)), integration="laplace")
    assert abs(large.loglik - REFERENCE["bandit_large_laplace"]["loglik"]) < 0.01
    assert_allclose(
        large.se.iloc[:2], list(REFERENCE["bandit_large_laplace"]["se"].values()), rtol=0.01
    )
    fit, exact = cd.fit_mle(bandit_model(data.bandit(1))), REFERENCE["bandit_exact"]
    posterior_sds = [0.0956, 0.0432, 0.0822, 0.0362, 0.1138]  # From CmdStan 2.39.
    assert abs(fit.loglik - exact["loglik"]) < 0.1
    assert_allclose((fit.params - pd.Series(exact["params"])) / posterior_sds, 0, atol=0.15)
    assert_allclose(
        np.log(value_trace(fit)["p"]).sum(), log_likelihoods(fit)["conditional"], rtol=1e-12
    )


SMALL = data.bandit(2, 24, 80).reset_index(drop=True)
SMALL = SMALL.assign(group=np.where(SMALL["id"] % 2, "a", "b"), late=SMALL["trial"] > 40)


@pytest.fixture(scope="module")
def grouped():
    formulas = {"alpha": "group + (1 | id)", "tau": "late + (1 | id)"}
    return cd.fit_map(
        cd.LearningModel("delta", SMALL, formulas=formulas, sd_by="group"), integration="laplace"
    )


def test_covariates_and_group_sds_equal_a_hand_written_model(grouped):
    choice, reward, group, late = (
        SMALL[x].to_numpy().reshape(24, 80) for x in ("choice", "reward", "group", "late")
    )
    second = (group[:, 0] == "b").astype(int)

    def by_hand():
        beta = numpyro.sample("beta", dist.Normal().expand([4]))
        sd = numpyro.sample("sd", dist.HalfNormal().expand([2, 2]))
        with numpyro.plate("subject", 24):
            u = numpyro.sample("u", dist.Normal(0, sd[second]).to_event(1))
            alpha = jax.nn.sigmoid(beta[0] + beta[1] * second + u[:, 0])
            tau = jax.numpy.exp(beta[2] + beta[3] * late + u[:, 1:])
            numpyro.sample(
                "y",
                cd.LearnerSequence("delta", {"alpha": alpha}, reward, trial_params={"tau": tau}),
                obs=choice - 1,
            )

    assert grouped.params.index[-1] == "sd(tau.Intercept|id:b)"
    density = cd.marginal_log_density(by_hand, integrate="subject", priors=False)
    values = {
        "beta": grouped.params.to_numpy()[:4],
        "sd": grouped.params.to_numpy()[4:].reshape(2, 2),
    }
    with jax.enable_x64(True):
        assert_allclose(jax.jit(density)(density.unconstrain(values)), grouped.loglik, rtol=1e-9)


def test_natural_parameters(grouped):
    b, cov = grouped.params.to_numpy()[:2], grouped.cov.to_numpy()[:2, :2]
    table = natural_parameters(grouped, "group").loc["alpha"]
    assert_allclose(
        table.loc["b"],
        special.expit(b.sum() + 1.959964 * np.sqrt(cov.sum()) * np.array([0, -1, 1])),
    )
    slope = optimize.approx_fprime(b, lambda x: special.expit(x.sum()) - special.expit(x[0]))
    gap = special.expit(b.sum()) - special.expit(b[0])
    assert_allclose(
        table.loc["b - a", ["estimate", "upper"]],
        [gap, gap + 1.959964 * np.sqrt(slope @ cov @ slope)],
        rtol=1e-5,
    )
    mode, sd = grouped.random_effects().loc["id", 3, "alpha.Intercept"]
    expected = special.expit(b[0] + mode + 1.959964 * sd * np.array([0, -1, 1]))
    assert_allclose(natural_parameters(grouped, "id").loc["alpha", 3], expected)


def test_predictions_simulations_and_the_plot(grouped):
    predicted = grouped.predict()
    assert_allclose(
        predicted.to_numpy()[np.arange(1920), SMALL["choice"] - 1], value_trace(grouped)["p"]
    )
    ahead = np.mean(
        [grouped.simulate(ahead=True, seed=k)["choice"] == 2 for k in range(100)], axis=0
    )
    assert abs(ahead - predicted[2]).mean() < 0.04
    stranger = SMALL[SMALL["id"] == 1].assign(id=99)
    assert_allclose(grouped.predict(stranger), grouped.predict(conditional=False).head(80))
    with pytest.raises(cd.ModelError, match="value_trace"):
        grouped.residuals()
    with pytest.raises(cd.DataError, match="options not chosen"):
        grouped.simulate()
    matplotlib.use("agg")
    figure = cd.diagnostics.plot_value_trace(grouped, [2])
    assert_allclose(
        figure.axes[0].lines[1].get_ydata(), value_trace(grouped)["q2"][SMALL["id"] == 2]
    )


def test_separate_fits_match_a_plain_optimiser():
    frame = SMALL[SMALL["id"] <= 3].assign(block=1)
    table = cd.fit_each(cd.LearningModel("delta", frame), cd.fit_mle)
    rows = [
        {"choice": x.choice - 1, "reward": x.reward} for x in frame[frame["id"] == 2].itertuples()
    ]

    def loss(x):
        p = {"alpha": special.expit(x[0]), "tau": np.exp(x[1])}
        return -sum(np.log(chance) for *_, chance in learners.play("delta", p, rows, 2))

    best = optimize.minimize(loss, [0, 1])
    assert_allclose(
        table.loc[2, ["alpha.Intercept", "tau.Intercept", "loglik"]].astype(float),
        [*best.x, -best.fun],
        atol=1e-3,
    )


class Forgetful(cd.Rule):
    parameters: ClassVar = {
        "alpha": cd.Parameter(0, 1),
        "tau": cd.Parameter(0, np.inf),
        "decay": cd.Parameter(0, 1),
    }

    def initial(self, p, zeros):
        return {"q": zeros}

    def utility(self, p, state):
        return p["tau"] * state["q"]

    def update(self, p, state, trial):
        pe = trial.reward - (trial.chosen * state["q"]).sum(0)
        kept = 1 - p["decay"] * (1 - trial.chosen)
        return {"q": kept * state["q"] + p["alpha"] * trial.chosen * pe}, {"pe": pe}


def test_a_users_rule_and_any_labels_equal_the_rule_they_reduce_to():
    relabelled = SMALL.assign(
        choice=SMALL["choice"].map({1: "left", 2: "right"}), id=SMALL["id"].astype(str)
    )
    own = cd.fit_mle(
        cd.LearningModel(Forgetful(), relabelled, fixed={"decay": 0}), integration="laplace"
    )
    delta = cd.fit_mle(
        cd.LearningModel("delta", SMALL.assign(reward=SMALL["reward"] * 1e3)), integration="laplace"
    )
    assert_allclose(own.loglik, delta.loglik)
    assert_allclose(own.params - [0, np.log(1e3), 0, 0], delta.params, atol=1e-3)


def test_labelled_options_find_their_columns_and_a_task_has_no_trace():
    make, frame, truth = simulated("delta", 3, 20, 0.0)
    named = frame.rename(columns={"pay1": "pay_safe", "pay2": "pay_risky"})
    named["choice"] = np.where(frame["choice"] == 1, "safe", "risky")
    assert_allclose(
        make(named, reward=["pay_safe", "pay_risky"]).trace(truth)["p"],
        make(frame).trace(truth)["p"],
    )
    with pytest.raises(cd.DataError, match="no column 'choice'"):
        make(frame).predict(truth, frame.drop(columns="choice"))
    forced = make(frame.assign(f=frame["trial"] < 15), forced="f").simulate(
        truth, ahead=True, seed=5
    )
    assert (forced["choice"] == frame["choice"])[forced["f"]].all()


def test_subjects_who_never_switch_or_have_one_trial():
    frame = SMALL[(SMALL["id"] != 1) | (SMALL["trial"] == 1)].copy()
    frame.loc[frame["id"] == 2, ["choice", "reward"]] = 1
    assert cd.fit_map(cd.LearningModel("delta", frame)).converged


def test_extreme_payoffs_stay_finite_in_float32_and_predictive_draws():
    payoffs = np.random.default_rng(0).choice([-1250.0, 0.0, 100.0], (5, 30, 4))

    def model(y=None):
        params = learners.TRUTH["pvl_delta"] | {"tau": 20.0, "shape": numpyro.param("shape", 1.0)}
        with numpyro.plate("subject", 5):
            return numpyro.sample(
                "y", cd.LearnerSequence("pvl_delta", params, payoffs=payoffs), obs=y
            )

    assert Predictive(model, num_samples=2)(jax.random.key(0))["y"].shape == (2, 5, 30)
    y = np.arange(150).reshape(5, 30) % 4
    total = jax.value_and_grad(
        lambda x: numpyro.infer.util.log_density(model, (y,), {}, {"shape": x})[0]
    )
    assert np.isfinite(total(1.0)).all()


POOLED = {"alpha": "1", "tau": "1"}
FAULTS = [
    ("delta", SMALL.assign(trial=SMALL["trial"] // 2), {"trial": "trial"}, "same 'trial' twice"),
    (
        "delta",
        SMALL.assign(choice=SMALL["choice"].where(SMALL.index != 5, -1)),
        {},
        "missed trial as NaN",
    ),
    (
        "delta",
        SMALL.assign(choice=SMALL["choice"] * (SMALL["reward"] + SMALL["late"] > 0)),
        {},
        "0 with no payoff",
    ),
    ("fictitious", SMALL.assign(choice=SMALL["choice"] * SMALL["reward"]), {}, "not 2 options"),
    ("fictitious", SMALL, {}, "negative payoffs"),
    ("rlddm", SMALL.assign(rt=650), {}, "milliseconds"),
    ("rlddm", SMALL.assign(rt=np.arange(1920) / 1e3), {}, "not positive in row 0"),
    ("delta", SMALL.assign(a=1, b=0), {"offered": ["a", "b"]}, "not offered"),
    (cd.rules.Delta(full_feedback=True), SMALL, {}, "one column for each option"),
    (
        "delta",
        SMALL.assign(choice=SMALL["choice"].where(SMALL["reward"] == 1, 3)),
        {},
        "3 with no payoff",
    ),
    ("delta", SMALL.assign(choice=SMALL["group"]), {"reward": ["reward", "late"]}, "is unclear"),
    ("two_step", SMALL.assign(state=3 - SMALL["choice"], choice2=1), {}, "usually lead"),
    ("orl", SMALL.assign(reward=SMALL["reward"] * 150 - 50), {}, "by 100"),
    ("deltas", SMALL, {}, "must be one of"),
    ("delta", SMALL, {"formulas": {"alpah": "1"}}, "Did you mean 'alpha'"),
    ("delta", SMALL, {"formulas": {"alpha": "(1 | group)"}}, "only vary by 'id'"),
    ("delta", SMALL, {"formulas": {"alpha": "late + I(2 * late)"}}, "collinear"),
    ("delta", SMALL, {"fixed": {"alpha": 2}}, "between 0 and 1"),
    ("delta", SMALL, {"sd_by": "late"}, "same throughout each subject"),
    ("delta", SMALL, {"sd_by": "group", "formulas": POOLED}, "needs random effects"),
    ("delta", SMALL, {"formulas": "1 + (1 | id)"}, "a formula for each parameter"),
]


@pytest.mark.parametrize(
    ("rule", "frame", "options", "message"), FAULTS, ids=[x[3] for x in FAULTS]
)
def test_faults_are_named_before_anything_compiles(rule, frame, options, message, compilations):
    with compilations() as names, pytest.raises(cd.ChoiceDistsError, match=message):
        cd.LearningModel(rule, frame, **options)
    assert names == []


def updating(update):
    rule = type("Own", (cd.rules.Delta,), {"update": lambda self, p, state, trial: update(state)})
    return cd.LearnerSequence(rule(), {"alpha": 0.3, "tau": 1}, np.ones(5))


MISUSES = {
    "True or False": lambda: cd.rules.Delta(lapse=0.1),
    "is a probability": lambda: cd.rules.TwoStep(common=70),
    "strictly inside": lambda: cd.Parameter(0, 1, start=1),
    "a dict of errors": lambda: updating(lambda state: state).log_prob(np.zeros(5)),
    "for each subject": lambda: updating(lambda state: (state, state)).log_prob(np.zeros(5)),
    "shape must end": lambda: updating(None).log_prob(np.zeros(4)),
    "fixed one too": lambda: cd.fit_each(
        cd.LearningModel("delta", SMALL, formulas={"alpha": "1 + (late | id)"})
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misused_rules_are_named(message):
    with pytest.raises(cd.ModelError, match=message):
        MISUSES[message]()


@pytest.mark.slow
def test_effects_far_from_normal_match_brute_force():
    make, frame, truth = simulated("pvl_delta", 16, 80, 1.6)
    names = list(learners.TRUTH["pvl_delta"])
    model = make(frame, fixed={k: x for k, x in truth.items() if k.startswith("sd(")})
    fit = cd.fit_mle(model)
    standard = special.ndtri(qmc.Sobol(4, seed=0).random(2**15))
    sds = [truth[f"sd({x}.Intercept|id)"] for x in names]
    alpha, shape, aversion, tau = np.exp(fit.params.to_numpy() + sds * standard).T
    alpha, shape, total = alpha / (1 + alpha), 2 * shape / (1 + shape), 0
    for _, own in frame.groupby("id"):
        q, logs = np.zeros((4, len(tau))), 0
        for c, payoffs in zip(own["choice"].cat.codes, own.filter(like="pay").values, strict=True):
            logs += special.log_softmax(tau * q, 0)[c]
            utility = abs(payoffs[c]) ** shape * (1 if payoffs[c] > 0 else -aversion)
            q[c] += alpha * (utility - q[c])
        total += special.logsumexp(logs) - np.log(len(tau))
    assert fit.checked_with != "importance sampling on 256 points"
    assert_allclose(fit.loglik, total, atol=0.15)


@pytest.mark.parametrize("integration", ["auto", "importance"])
def test_with_every_sd_at_zero_the_rest_is_the_pooled_fit(integration):
    one = SMALL[SMALL["id"] == 1]
    twins = pd.concat([one, one.assign(id=4)])
    pooled = cd.fit_mle(cd.LearningModel("delta", twins, formulas=POOLED))
    with pytest.warns(cd.FitWarning, match="boundary of 'sd.alpha.*'sd.tau"):
        fit = cd.fit_mle(cd.LearningModel("delta", twins), integration=integration)
    assert_allclose(fit.loglik, pooled.loglik, atol=0.01)
    assert_allclose(fit.se.dropna(), pooled.se, rtol=0.01)
