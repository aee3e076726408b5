"""Hand-written models with `scan`, against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import signal, special, stats

import choice_dists as cd

STEP_COUNT = 200
SERIES = signal.lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=STEP_COUNT))
WALK = np.cumsum(SERIES[:20]) / 2 + np.random.default_rng(1).normal(0, 0.5, 20)


def declare_autoregression(y=None, start=0.0, carries_input=False, length=None):
    phi = numpyro.sample("phi", dist.Uniform(0.5, 0.9))

    def sample_step(previous, observation):
        current = numpyro.sample("y", dist.Normal(phi * previous), obs=observation)
        return observation if carries_input else current, None

    scan(sample_step, start, y, length=length)


def declare_with_initial_value(y):
    declare_autoregression(y[1:], y[0])


def compute_slopes(series):
    """Return the least-squares autoregression of each row of `series`."""
    return (series[..., 1:] * series[..., :-1]).sum(-1) / (series[..., :-1] ** 2).sum(-1)


FREE_RUNNING_MODELS = {
    "obs": (declare_autoregression, (SERIES,)),
    "initial value": (declare_with_initial_value, (SERIES,)),
    "condition": (
        handlers.condition(declare_autoregression, {"y": SERIES.astype(np.float32)}),
        (None, 0.0, False, STEP_COUNT),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FREE_RUNNING_MODELS)
def test_prior_draws_of_a_scan_run_freely(name):
    model, args = FREE_RUNNING_MODELS[name]
    draws = cd.prior_predictive(model, *args, draws=200)
    errors = compute_slopes(draws["prior_predictive"]["y"].values) - draws["prior"]["phi"].values
    # Least squares has a bias of -2 phi / n, and a variance of (1 - phi²) / n.
    assert_allclose([errors.mean(), errors.std()], [-0.007, 0.05], atol=0.012)


@pytest.mark.slow
@pytest.mark.parametrize("name", FREE_RUNNING_MODELS)
def test_replicates_of_a_scan_run_freely(name):
    model, args = FREE_RUNNING_MODELS[name]
    fit = cd.fit_mle(model, *args)
    estimate = compute_slopes(SERIES)
    refits = cd.diagnostics.bootstrap(fit, 200, kind="parametric")
    assert_allclose(refits.draws["phi"].mean(), estimate, atol=0.02)
    replicates = fit.to_posterior().to_idata(predictive=True)["posterior_predictive"]["y"].values
    assert_allclose(compute_slopes(replicates).mean(), estimate, atol=0.02)


@pytest.mark.slow
def test_a_markov_chain_runs_freely_from_its_first_state():
    def declare_model(states):
        stay = numpyro.sample("stay", dist.Uniform(0.89, 0.91))
        transitions = jnp.where(np.eye(2), stay, 1 - stay)

        def sample_step(previous, state):
            return numpyro.sample("state", dist.Categorical(transitions[previous]), obs=state), None

        scan(sample_step, states[0], states[1:])

    states = (SERIES > 0).astype(np.int32)
    draws = cd.prior_predictive(declare_model, states)["prior_predictive"]["state"].values
    assert_allclose((np.diff(draws) == 0).mean(), 0.9, atol=0.005)


@pytest.mark.slow
def test_a_scan_that_carries_its_input_does_not_pass_for_free_running():
    with pytest.raises(cd.ModelError, match=r"carry the value that numpyro\.sample returns"):
        cd.prior_predictive(declare_autoregression, np.zeros(STEP_COUNT), carries_input=True)
    fit = cd.fit_mle(declare_autoregression, SERIES, carries_input=True)
    with pytest.raises(cd.ModelError, match="simulate="):
        cd.diagnostics.monte_carlo(fit, 10)
    with pytest.warns(UserWarning, match="given the observed earlier ones"):
        fit.to_posterior().to_idata(predictive=True)


@pytest.mark.slow
def test_a_prior_draw_of_a_latent_follows_the_drawn_observations():
    def declare_model(y):
        def sample_step(previous, observation):
            state = numpyro.sample("state", dist.Normal(0.6 * previous, 0.1))
            return numpyro.sample("y", dist.Normal(state), obs=observation), None

        scan(sample_step, 0.0, y)

    draws = cd.prior_predictive(declare_model, SERIES[:20])
    y = draws["prior_predictive"]["y"].values
    innovations = draws["prior"]["state"].values[..., 1:] - 0.6 * y[..., :-1]
    assert_allclose(innovations.std(), 0.1, rtol=0.03)


def declare_random_walk(y, form="centered"):
    sd = numpyro.sample("sd", dist.HalfNormal(1))

    def sample_step(previous, observation):
        if form == "noncentered":
            state = previous + sd * numpyro.sample("state", dist.Normal())
        else:
            with handlers.reparam(
                config={"state": LocScaleReparam(0)} if form == "reparam" else {}
            ):
                state = numpyro.sample("state", dist.Normal(previous, sd))
        numpyro.sample("y", dist.Normal(state, 0.5), obs=observation)
        return state, None

    scan(sample_step, 0.0, y)


def compute_walk_loglik(sd):
    steps = np.arange(1, len(WALK) + 1)
    covariance = sd**2 * np.minimum.outer(steps, steps) + 0.25 * np.eye(len(WALK))
    return stats.multivariate_normal.logpdf(WALK, cov=covariance)


@pytest.mark.slow
def test_latents_in_a_scan_are_sampled():
    grid = np.linspace(0.005, 3, 300)
    density = special.softmax([compute_walk_loglik(sd) - sd**2 / 2 for sd in grid])
    mean = density @ grid
    sd = np.sqrt(density @ grid**2 - mean**2)
    posterior = cd.fit_nuts(declare_random_walk, WALK, progress=False)
    assert_allclose([posterior.params["sd"], posterior.se["sd"]], [mean, sd], atol=0.15 * sd)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["centered", "noncentered", "reparam"])
def test_latents_in_a_scan_are_random_effects(form, float64):
    with pytest.raises(cd.ModelError, match="integrate='state'"):
        cd.fit_mle(declare_random_walk, WALK, form)
    density = cd.marginal_log_density(
        declare_random_walk, WALK, form, integrate="state", priors=False
    )
    assert_allclose(density(density.unconstrain({"sd": 0.7})), compute_walk_loglik(0.7))


def declare_param_in_scan(y):
    scan(lambda _, x: (0, numpyro.sample("y", dist.Normal(numpyro.param("m", 0.0)), obs=x)), 0, y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (declare_param_in_scan, "'m' is declared in the body of a scan"),
        (handlers.do(declare_random_walk, {"state": 0.0}), "does not reach the site 'state'"),
        (handlers.reparam(declare_random_walk, {"state": LocScaleReparam(0)}), "inside the body"),
    ],
)
def test_what_numpyro_cannot_do_in_a_scan_is_refused_by_name(model, message):
    with pytest.raises(cd.ModelError, match=message):
        cd.fit_mle(model, WALK)


def test_a_step_may_observe_a_vector_with_one_distribution():
    y = SERIES[:16].reshape(4, 4)

    def declare_model():
        mean = numpyro.param("mean", 0.0)
        scan(lambda t, x: (t + 1, numpyro.sample("y", dist.Normal(mean + t), obs=x)), 0.0, y)

    residuals = y - np.arange(4)[:, None]
    expected = stats.norm.logpdf(residuals, residuals.mean()).sum()
    assert_allclose(cd.fit_mle(declare_model).loglik, expected)


def test_scales_in_and_around_a_scan_weight_its_steps():
    inner_weights = 1 + np.arange(STEP_COUNT) % 3
    outer_weights = 1 + np.arange(STEP_COUNT) % 2

    def declare_model():
        mean = numpyro.param("mean", 0.0)

        def sample_step(carry, inputs):
            with handlers.scale(scale=inputs[1]):
                return carry, numpyro.sample("y", dist.Normal(mean), obs=inputs[0])

        with handlers.scale(scale=outer_weights):
            scan(sample_step, 0, (SERIES, inner_weights))

    fit = cd.fit_mle(declare_model)
    weights = inner_weights * outer_weights
    assert_allclose(fit.params["mean"], np.average(SERIES, weights=weights))
    assert_allclose([fit.n_units, fit.se["mean"]], [weights.sum(), weights.sum() ** -0.5])
