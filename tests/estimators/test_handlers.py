"""NumPyro's handlers in hand-written models, against closed forms and NumPyro's own density."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from numpyro.primitives import mutable
from scipy import stats

import choice_dists as cd
from choice_dists.estimators import sites
from tests import saved_models

ROW_COUNT = 24
SD = 1.5
PRIOR_SD = 3.0
Y = np.random.default_rng(0).normal(1, SD, ROW_COUNT)
X = np.random.default_rng(1).normal(size=ROW_COUNT)
STANDARD_ERROR = SD / ROW_COUNT**0.5
POSTERIOR_VARIANCE = 1 / (STANDARD_ERROR**-2 + PRIOR_SD**-2)
POSTERIOR_MEAN = POSTERIOR_VARIANCE * Y.mean() / STANDARD_ERROR**2


def declare_normal(y=None):
    mean = numpyro.sample("mean", dist.Normal(0, PRIOR_SD))
    sd = numpyro.sample("sd", dist.HalfNormal(0.2))
    with numpyro.plate("rows", ROW_COUNT):
        numpyro.sample("y", dist.Normal(mean, sd), obs=y)


def declare_scanned_normal(y=None):
    mean = numpyro.sample("mean", dist.Normal(0, PRIOR_SD))
    sd = numpyro.sample("sd", dist.HalfNormal(0.2))

    def sample_step(carry, observation):
        return carry, numpyro.sample("y", dist.Normal(mean, sd), obs=observation)

    scan(sample_step, 0.0, y, length=ROW_COUNT)


def declare_inner_intervention():
    with handlers.do(data={"sd": SD}):
        declare_normal(Y)


def declare_normal_with_param():
    mean = numpyro.sample("mean", dist.Normal(0, PRIOR_SD))
    numpyro.sample("y", dist.Normal(mean, numpyro.param("sd", 1.0)), obs=Y)


def declare_observed_normal():
    declare_normal(Y)


#: Each is the model y ~ Normal(mean, SD), with `sd` fixed.
FIXED_SD_MODELS = {
    "condition": handlers.condition(declare_normal, {"sd": SD, "y": pd.Series(Y)}),
    "substitute": handlers.substitute(declare_normal, {"sd": SD, "y": Y}),
    "do": handlers.do(declare_observed_normal, {"sd": SD}),
    "do inside": declare_inner_intervention,
    "condition_fn": handlers.condition(
        declare_observed_normal, condition_fn=lambda site: {"sd": SD}.get(site["name"])
    ),
    "param": handlers.substitute(declare_normal_with_param, {"sd": SD}),
    "scan": handlers.condition(declare_scanned_normal, {"sd": SD, "y": Y}),
}


def get_site_roles(model):
    def read_roles(trace):
        return {
            name: "data" if sites.is_data(x) else "free" if sites.is_parameter(x) else x["type"]
            for name, x in trace.items()
            if x["type"] != "plate"
        }

    return sites.outline(model, read_roles)[1]


@pytest.mark.parametrize("name", FIXED_SD_MODELS)
def test_a_supplied_parameter_is_fixed_and_supplied_outcomes_are_data(name):
    assert get_site_roles(FIXED_SD_MODELS[name]) == {"mean": "free", "sd": "fixed", "y": "data"}


@pytest.mark.parametrize("name", ["condition", "substitute", "do"])
def test_a_fixed_parameter_is_listed_and_its_prior_is_not_data(name):
    fit = cd.fit_mle(FIXED_SD_MODELS[name])
    assert fit.fixed.to_dict() == {"sd": SD}
    assert fit.params.to_dict() == pytest.approx({"mean": Y.mean()})
    assert_allclose(fit.loglik, stats.norm.logpdf(Y, Y.mean(), SD).sum())
    assert_allclose([fit.n_units, fit.se["mean"]], [ROW_COUNT, STANDARD_ERROR])


def declare_mediation():
    slopes = numpyro.sample("slopes", dist.Normal().expand([2]))
    rate = numpyro.sample("rate", dist.Beta(2, 2))
    numpyro.sample("successes", dist.Binomial(10, rate))
    with numpyro.plate("rows", ROW_COUNT):
        x = numpyro.sample("x", dist.Normal())
        mediator = numpyro.sample("mediator", dist.Normal(numpyro.param("effect", 0.0) * x))
        numpyro.sample("y", dist.Normal(slopes[0] * x + slopes[1] * mediator))


def test_conditioned_covariates_mediators_and_outcomes_remain_data():
    data = {"successes": 3, "x": X, "mediator": X + Y, "y": Y}
    model = handlers.condition(declare_mediation, data | {"slopes": [1.0, 2.0], "rate": 0.5})
    expected = dict.fromkeys(data, "data") | {"slopes": "fixed", "rate": "fixed", "effect": "free"}
    assert get_site_roles(model) == expected


def test_a_site_with_obs_is_data_whatever_its_distribution():
    def declare_model():
        count = numpyro.sample("count", dist.Poisson(5), obs=7)
        numpyro.sample("y", dist.Binomial(count, numpyro.sample("p", dist.Beta(1, 1))), obs=3)

    assert get_site_roles(declare_model) == {"count": "data", "p": "free", "y": "data"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize(
    ("model", "prefix"),
    [(FIXED_SD_MODELS["substitute"], ""), (handlers.scope(FIXED_SD_MODELS["scan"], "a"), "a/")],
    ids=["substitute", "scope around scan"],
)
def test_every_estimator_and_refit_holds_a_parameter_fixed(model, prefix, tmp_path):
    label = f"{prefix}mean"
    fit = cd.fit_mle(model)
    posterior = cd.fit_nuts(model, progress=False)
    assert posterior.fixed.to_dict() == {f"{prefix}sd": SD}
    assert_allclose(
        [posterior.params[label], posterior.se[label]],
        [POSTERIOR_MEAN, POSTERIOR_VARIANCE**0.5],
        atol=0.03,
    )
    assert cd.diagnostics.loo(posterior).n_data_points == ROW_COUNT
    covariance = PRIOR_SD**2 + SD**2 * np.eye(ROW_COUNT)
    evidence = stats.multivariate_normal.logpdf(Y, cov=covariance)
    assert_allclose(cd.diagnostics.log_evidence(cd.fit_map(model)), evidence)
    refits = cd.diagnostics.bootstrap(fit, 500, kind="parametric")
    assert_allclose(refits.draws[label].std(), STANDARD_ERROR, rtol=0.1)
    cd.save(fit, tmp_path / "fit.nc")
    assert cd.load(tmp_path / "fit.nc", model).fixed.equals(fit.fixed)


@pytest.mark.slow
def test_a_numpyro_run_that_overrode_substitute_is_refused():
    model = handlers.substitute(declare_normal, {"sd": jnp.array(SD)})
    mcmc = MCMC(NUTS(model), num_warmup=10, num_samples=10, progress_bar=False)
    with pytest.warns(UserWarning, match="already stores a value"):
        mcmc.run(jax.random.key(0), Y.copy())
    with pytest.raises(cd.ModelError, match=r"sampled 'sd'.*handlers\.condition"):
        cd.Posterior.from_mcmc(mcmc)


@pytest.mark.slow
def test_prior_predictive_noise_is_independent_of_the_parameters():
    draws = cd.prior_predictive(FIXED_SD_MODELS["do"], draws=4000)
    noise = (draws["prior_predictive"]["y"] - draws["prior"]["mean"]).values[0]
    correlations = np.corrcoef(draws["prior"]["mean"].values[0], noise.T)[0, 1:]
    assert_allclose(correlations, 0, atol=0.06)
    assert_allclose(noise.std(), SD, rtol=0.02)


def test_a_handler_around_the_call_is_refused():
    with handlers.condition(data={"sd": SD}), pytest.raises(cd.ModelError, match="sets 'sd'"):
        cd.fit_mle(declare_normal, Y)


def test_conditioned_data_that_a_float32_run_has_seen():
    y = Y.copy()
    earlier_run = jax.jit(lambda factor: factor * y)
    earlier_run(1.0)
    fit = cd.fit_mle(handlers.condition(declare_normal, {"sd": SD, "y": y}))
    assert_allclose(fit.params["mean"], Y.mean(), rtol=1e-12)


def test_the_centering_of_a_reparam_is_not_estimated():
    model = handlers.reparam(declare_observed_normal, {"mean": LocScaleReparam()})
    roles = get_site_roles(model)
    assert (roles["mean_centered"], roles["mean_decentered"]) == ("fixed", "free")


def test_keyword_names_and_mutable_sites_are_accepted():
    def declare_model(data):
        mutable("state", {"count": 0})
        mean = numpyro.sample("fn", dist.Normal(0, PRIOR_SD))
        numpyro.deterministic("self", 2 * mean)
        numpyro.sample("data", dist.Normal(mean, mutable("sd", SD)), obs=data)

    fit = cd.fit_map(declare_model, data=Y)
    expected = {"fn": POSTERIOR_MEAN, "self": 2 * POSTERIOR_MEAN}
    assert fit.params.to_dict() == pytest.approx(expected)
    assert_allclose(fit.to_posterior().se["fn"], POSTERIOR_VARIANCE**0.5, rtol=0.05)


def declare_weighted_mean(y, weights):
    mean = numpyro.sample("mean", dist.Normal(0, 100))
    sd = numpyro.sample("sd", dist.HalfNormal())
    with handlers.scale(scale=weights):
        numpyro.sample("y", dist.Normal(mean, sd), obs=y)


def compute_weighted_mean(y, weights):
    """Return the weighted mean and its sandwich error, with the rows of `y` as units."""
    mean = np.average(y, weights=weights)
    scores = (weights * (y - mean)).reshape(len(y), -1).sum(1)
    return mean, np.linalg.norm(scores) / weights.sum()


def test_sampling_weights_that_differ_within_a_unit_get_sandwich_errors():
    y = Y.reshape(-1, 2)
    weights = np.exp(X).reshape(-1, 2)
    fit = cd.fit_mle(handlers.condition(declare_weighted_mean, {"sd": 1.0}), y, weights)
    mean, standard_error = compute_weighted_mean(y, weights)
    correction = np.sqrt(len(y) / (len(y) - 1))
    assert_allclose([fit.params["mean"], fit.se["mean"]], [mean, correction * standard_error], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("handler", [handlers.substitute, handlers.do])
def test_a_posterior_with_sampling_weights_has_the_sandwich_spread(handler, float64):
    model = handler(declare_weighted_mean, {"sd": 1.0})
    weights = np.exp(X)
    expected = stats.norm(*compute_weighted_mean(Y, weights))
    posterior = cd.fit_nuts(model, Y, weights, progress=False)
    assert_allclose(
        [posterior.params["mean"], posterior.se["mean"]],
        [expected.mean(), expected.std()],
        atol=0.08 * expected.std(),
    )
    adjusted = cd.curvature_adjusted(model, Y, weights)
    log_densities = [log_density(adjusted, (), {}, {"mean": x})[0] for x in (0.0, 0.7)]
    assert_allclose(np.diff(log_densities), np.diff(expected.logpdf([0, 0.7])), rtol=1e-3)


@pytest.mark.slow
def test_a_masked_prior_is_flat_in_nuts_where_the_element_is_used():
    def declare_model():
        prior = dist.Normal(np.zeros(2), 0.1).mask(np.array([False, True]))
        numpyro.sample("y", dist.Normal(numpyro.sample("beta", prior)[0], SD), obs=Y)

    posterior = cd.fit_nuts(declare_model, progress=False)
    assert_allclose(posterior.params, [Y.mean(), 0], atol=0.03)
    assert_allclose(posterior.se, [STANDARD_ERROR, 0.1], rtol=0.08)


def test_a_masked_factor_is_not_taken_for_data_that_can_be_redrawn():
    def declare_model():
        with handlers.mask(mask=X > 0):
            numpyro.factor("terms", dist.Normal(numpyro.param("mean", 0.0)).log_prob(Y))

    fit = cd.fit_mle(declare_model)
    assert_allclose(fit.params["mean"], Y[X > 0].mean())
    with pytest.raises(cd.ModelError, match="it has a factor"):
        cd.diagnostics.monte_carlo(fit, 10)


def declare_regression(x, y, has_plate=False, scale=1.0, mask=True):
    predictor = numpyro.sample("slope", dist.Normal()) * x
    plate = numpyro.plate("rows", ROW_COUNT) if has_plate else handlers.mask()
    with plate, handlers.scale(scale=scale), handlers.mask(mask=mask):
        numpyro.sample("y", dist.Normal(predictor), obs=y)


@pytest.mark.parametrize("has_plate", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"x": X, "y": Y[:, None]},
        {"x": X[:, None], "y": Y},
        {"x": X[:, None] + X, "y": Y},
        {"x": X, "y": Y, "scale": np.ones((ROW_COUNT, 1))},
        {"x": X, "y": Y, "mask": X[:, None] > 0},
    ],
    ids=["outcome", "predictor", "sum", "scale", "mask"],
)
def test_a_column_that_broadcasts_against_a_vector_is_refused(arguments, has_plate):
    for estimator in (cd.fit_mle, cd.fit_map, cd.fit_nuts, cd.prior_predictive):
        with pytest.raises(cd.DataError, match=r"'y' observes.*broadcast to \(24, 24\)"):
            estimator(declare_regression, has_plate=has_plate, **arguments)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X[:, None], Y[:, None]),
        (X, np.add.outer(Y, Y)),
        (X[:, None] * [1, 2], Y[:, None]),
        (X, 0.5),
        (X, np.broadcast_to(Y[:, None], (ROW_COUNT, ROW_COUNT))),
    ],
)
def test_other_broadcasting_is_accepted(x, y):
    full_x, full_y = np.broadcast_arrays(x, y)
    expected = np.vdot(full_x, full_y) / np.vdot(full_x, full_x)
    assert_allclose(cd.fit_mle(declare_regression, x, y).params["slope"], expected, rtol=1e-6)


def test_format_1_files_keep_their_handlers_and_joint_mode(tmp_path):
    directory = Path(__file__).parents[1] / "saved"
    model = saved_models.make_handled_model()
    fit = cd.load(directory / "format1_handlers.nc", model)
    assert_allclose(fit.params[["mean", "sd"]], [1.3099468359559614, 2.2396592708822216])
    y = saved_models.make_outcomes()
    mean = fit.params["mean"] + fit.params["sd"] * fit.sites["z"]
    expected = stats.norm.logpdf(y, mean).sum() + stats.halfnorm.logpdf(1, scale=2)
    assert_allclose([fit.loglik, cd.diagnostics.heldout_loglik(fit, y)], expected)
    cd.save(fit, tmp_path / "fit.nc")
    assert cd.load(tmp_path / "fit.nc", model).params.equals(fit.params)
    posterior = cd.load(directory / "format1_handlers_posterior.nc", model)
    assert_allclose(posterior.params["sd"], 2.0964010070224264)
    assert posterior.setting.request.integrate == ()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_a_frequency_counts_as_so_many_observations_to_leave_out():
    frequencies = 1 + np.arange(ROW_COUNT) % 3
    fit = cd.fit_mle(handlers.condition(declare_weighted_mean, {"sd": SD}), Y, frequencies)
    draws = fit.to_posterior().to_idata(log_likelihood=True, draws=8)
    expected = stats.norm.logpdf(
        Y.repeat(frequencies), draws["posterior"]["mean"].values[..., None], SD
    )
    assert_allclose(draws["log_likelihood"]["y"], expected)
