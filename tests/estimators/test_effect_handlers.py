"""Random effects under `scale`, `reparam` and `mask`, against the normal marginal likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import optimize, special, stats

import choice_dists as cd
from choice_dists.estimators.effects.hierarchy import find_random_effects
from tests import oracles

GROUP_COUNT = 20
GENERATOR = np.random.default_rng(0)
Y = GENERATOR.normal(1, 1.2, GROUP_COUNT) + GENERATOR.normal(size=(3, GROUP_COUNT))
X = GENERATOR.normal(size=(3, GROUP_COUNT, 2))
FREQUENCIES = 1.0 + np.arange(GROUP_COUNT) % 3
SAMPLING_WEIGHTS = GENERATOR.lognormal(size=GROUP_COUNT)


def declare_groups(form="centered", effect_scale=None, row_scale=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    sd = numpyro.sample("sd", dist.HalfNormal(2))
    with numpyro.plate("group", GROUP_COUNT), scale_sites(effect_scale):
        if form == "noncentered":
            u = mean + sd * numpyro.sample("u", dist.Normal())
        else:
            affine = dist.transforms.AffineTransform(mean, sd)
            transformed = dist.TransformedDistribution(dist.Normal(), affine)
            u = numpyro.sample("u", transformed if form == "affine" else dist.Normal(mean, sd))
    with scale_sites(row_scale):
        numpyro.sample("y", dist.Normal(u), obs=Y)


def scale_sites(scale):
    return handlers.mask() if scale is None else handlers.scale(scale=scale)


def compute_group_logliks(params):
    mean, sd = params
    return stats.multivariate_normal.logpdf(Y.T - mean, cov=sd**2 + np.eye(3))


def compute_weighted_mle(weights):
    mean = np.average(Y.mean(0), weights=weights)
    return mean, np.sqrt(np.average((Y.mean(0) - mean) ** 2, weights=weights) - 1 / 3)


EQUIVALENT_MODELS = {
    "noncentered": (declare_groups, "noncentered"),
    "LocScaleReparam(0)": (handlers.reparam(declare_groups, {"u": LocScaleReparam(0)}), "centered"),
    "LocScaleReparam()": (handlers.reparam(declare_groups, {"u": LocScaleReparam()}), "centered"),
    "TransformReparam": (handlers.reparam(declare_groups, {"u": TransformReparam()}), "affine"),
}


@pytest.mark.parametrize("name", EQUIVALENT_MODELS)
def test_noncentered_effects_need_integrate(name):
    for estimator in (cd.fit_mle, cd.fit_map):
        with pytest.raises(cd.ModelError, match=r"'u' depends on.*'sd'.*integrate='group'"):
            estimator(*EQUIVALENT_MODELS[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "integrate"), [("LocScaleReparam()", "u"), ("TransformReparam", "group")]
)
def test_reparameterized_effects_have_the_centered_marginal(name, integrate):
    fit = cd.fit_mle(*EQUIVALENT_MODELS[name], integrate=integrate)
    expected = compute_weighted_mle(np.ones(GROUP_COUNT))
    assert_allclose(fit.params, expected, rtol=1e-4)
    assert_allclose(fit.loglik, compute_group_logliks(expected).sum())


def sample_normal(name, *shape):
    return numpyro.sample(name, dist.Normal().expand(shape).to_event())


def sample_sd(name, *shape):
    return numpyro.sample(name, dist.HalfNormal().expand(shape))


def sample_correlated(sd):
    scale_tril = sd * numpyro.sample("correlation", dist.LKJCholesky(2))
    return ((scale_tril @ sample_normal("z", 2, GROUP_COUNT)).T * X).sum(-1)


#: Each maps to a linear predictor, and to whether `z` is a random effect in it.
PREDICTORS = {
    "no plate": (lambda: sample_sd("sd") * sample_normal("z", GROUP_COUNT), True),
    "log scale": (lambda: jnp.exp(sample_normal("log_sd")) * sample_normal("z", GROUP_COUNT), True),
    "precision": (lambda: sample_normal("z", GROUP_COUNT) / sample_sd("tau") ** 0.5, True),
    "positive": (lambda: sample_sd("scale") * sample_sd("z", GROUP_COUNT), True),
    "correlated": (lambda: sample_correlated(sample_sd("sd", 2, 1)), True),
    "correlation only": (lambda: sample_correlated(1), True),
    "one column": (
        lambda: (sample_normal("z", GROUP_COUNT, 2) * jnp.r_[sample_sd("sd"), 1] * X).sum(-1),
        True,
    ),
    "large covariate": (
        lambda: jnp.exp(sample_sd("sd") * sample_normal("z", GROUP_COUNT) * 2020 * X[..., 0]),
        True,
    ),
    "regression": (lambda: sample_normal("intercept") + X @ sample_normal("z", 2), False),
    "dummies": (lambda: sample_normal("intercept") + sample_normal("z", GROUP_COUNT), False),
    "willingness to pay": (lambda: sample_sd("price") * (Y + X @ sample_normal("z", 2)), False),
    "heteroskedastic": (
        lambda: X @ sample_normal("z", 2) / jnp.exp(sample_normal("gamma") * X[..., 0]),
        False,
    ),
    "discrimination": (
        lambda: sample_sd("a", 3, 1) * (sample_normal("z", GROUP_COUNT) - sample_normal("b", 3, 1)),
        False,
    ),
    "monotonic": (
        lambda: X @ (sample_normal("z", 2) * X[0, 0]) * numpyro.sample("p", dist.Beta(2, 2)) ** Y,
        False,
    ),
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_effects_are_told_from_coefficients(name, float64):
    compute_predictor, is_effect = PREDICTORS[name]

    def declare_model():
        numpyro.sample("y", dist.Normal(compute_predictor(), sample_sd("noise")), obs=Y)

    assert find_random_effects(declare_model) == ["z"] * is_effect


@pytest.mark.parametrize("shapes", [[()] * 6, [(3, 1), (GROUP_COUNT,)]], ids=["loop", "crossed"])
def test_sites_that_share_an_sd_are_effects_together(shapes, float64):
    names = [f"z{index}" for index in range(len(shapes))]

    def declare_model():
        sd = sample_sd("sd")
        for name, shape in zip(names, shapes, strict=True):
            numpyro.sample(f"y_{name}", dist.Normal(sd * sample_normal(name, *shape)), obs=Y)

    assert find_random_effects(declare_model) == names


def test_a_regression_is_classified_without_compiling(float64, compilations):
    def declare_model():
        predictor = sample_normal("intercept") + X @ sample_normal("beta", 2)
        numpyro.sample("y", dist.Normal(predictor, sample_sd("noise")), obs=Y)

    with compilations() as names:
        assert find_random_effects(declare_model) == []
    assert names == []


def test_a_scale_around_a_group_weights_its_marginal_density(float64):
    density = cd.marginal_log_density(
        declare_groups, "centered", FREQUENCIES, FREQUENCIES, integrate="group", priors=False
    )
    actual = jax.jit(density)(density.unconstrain({"mean": 0.5, "sd": 0.8}))
    assert_allclose(actual, FREQUENCIES @ compute_group_logliks([0.5, 0.8]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "weights"), [("centered", FREQUENCIES), ("noncentered", SAMPLING_WEIGHTS)]
)
def test_weighted_groups_have_the_right_errors(form, weights):
    fit = cd.fit_mle(declare_groups, form, weights, weights, integrate="group")
    expected = np.array(compute_weighted_mle(weights))
    assert_allclose(fit.params, expected, rtol=1e-4)
    logliks = weights * compute_group_logliks(expected)
    assert_allclose(fit.loglik, logliks.sum())
    table = cd.diagnostics.log_likelihoods(fit, by_unit=True)
    assert_allclose(table["marginal"], logliks, rtol=1e-3)

    def compute_scores(params):
        return oracles.central_difference(compute_group_logliks, params, 1e-4) * weights

    hessian = oracles.central_difference(lambda x: compute_scores(x).sum(1), expected, 1e-4)
    covariance = np.linalg.inv(-hessian)
    if weights is SAMPLING_WEIGHTS:
        assert fit.covariance == "sandwich"
        assert_allclose(fit.scores.T * weights, compute_scores(expected), atol=2e-3)
    else:
        assert fit.n_units == weights.sum()
        with pytest.raises(cd.ModelError, match="depends on the simulated data"):
            cd.diagnostics.monte_carlo(
                fit, 2, simulate=lambda _, rng: (form, *[rng.permutation(weights)] * 2)
            )
        refits = cd.diagnostics.bootstrap(fit, 100)
        assert_allclose(refits.draws["mean"].std(), covariance[0, 0] ** 0.5, rtol=0.2)
    assert_allclose(fit.with_covariance("hessian").cov, covariance, rtol=2e-3, atol=1e-6)


@pytest.mark.slow
def test_weighted_groups_with_a_constrained_effect_match_the_negative_binomial():
    counts = np.arange(8)
    frequencies = np.array([40, 25, 14, 9, 5, 3, 2, 2])

    def declare_model():
        shape, rate = sample_sd("gamma", 2)
        with numpyro.plate("count", len(counts)), handlers.scale(scale=frequencies):
            mean = numpyro.sample("mean", dist.Gamma(shape, rate))
            numpyro.sample("y", dist.Poisson(mean), obs=counts)

    def compute_loss(params):
        return -frequencies @ stats.nbinom.logpmf(counts, params[0], params[1] / (1 + params[1]))

    expected = optimize.minimize(compute_loss, [1, 1], method="Nelder-Mead", tol=1e-9)
    fit = cd.fit_mle(declare_model, integrate="count")
    assert_allclose((fit.params - expected.x) / fit.se, 0, atol=0.1)
    assert_allclose(fit.loglik, -expected.fun, atol=0.05)


@pytest.mark.slow
def test_row_scales_count_relative_to_the_scale_of_their_group(float64):
    within = np.array([[1.0], [2], [4]])
    density = cd.marginal_log_density(
        declare_groups, "centered", FREQUENCIES, within * FREQUENCIES, integrate="u", priors=False
    )
    grid, step = np.linspace(-8, 8, 1601, retstep=True)
    conditional = (within * stats.norm.logpdf(Y, grid[:, None, None])).sum(1)
    log_joint = conditional + stats.norm.logpdf(grid, 0.5, 0.8)[:, None]
    expected = FREQUENCIES @ special.logsumexp(log_joint, 0, b=step)
    assert_allclose(jax.jit(density)(density.unconstrain({"mean": 0.5, "sd": 0.8})), expected)


def declare_two_effects():
    with numpyro.plate("group", GROUP_COUNT), handlers.scale(scale=2.0):
        first = numpyro.sample("first", dist.Normal(numpyro.param("mean", 0.0)))
        with handlers.scale(scale=FREQUENCIES):
            numpyro.sample("y", dist.Normal(first + numpyro.sample("second", dist.Normal())), obs=Y)


def declare_masked_effects():
    with numpyro.plate("group", GROUP_COUNT):
        u = numpyro.sample("u", dist.Normal(numpyro.param("mean", 0.0)).mask(Y[0] > 0))
        numpyro.sample("y", dist.Normal(u), obs=Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (
            declare_groups,
            ("centered", FREQUENCIES),
            "encloses the effects 'u' but not the site 'y'",
        ),
        (declare_two_effects, (), "different scales to effects in 'first', 'second'"),
        (declare_masked_effects, (), "Masked elements of 'u' affect"),
    ],
)
def test_effects_without_a_defined_marginal_are_refused(model, args, message):
    with pytest.raises(cd.ModelError, match=message):
        cd.fit_mle(model, *args, integrate="group")


@pytest.mark.parametrize("form", ["centered", "noncentered"])
def test_nuts_refuses_weights_that_need_the_marginal(form):
    with pytest.raises(cd.ModelError, match=r"handlers\.scale encloses the random effects 'u'"):
        cd.fit_nuts(declare_groups, form, FREQUENCIES, FREQUENCIES, progress=False)
    with pytest.raises(cd.ModelError, match="random effects integrated out"):
        cd.fit_nuts(declare_groups, form, None, SAMPLING_WEIGHTS, progress=False)


@pytest.mark.slow
def test_the_advice_for_weighted_groups_gives_the_weighted_posterior():
    fit = cd.fit_map(declare_groups, "centered", FREQUENCIES, FREQUENCIES, integrate="group")
    mean, sd = compute_weighted_mle(FREQUENCIES)
    standard_error = np.sqrt((sd**2 + 1 / 3) / FREQUENCIES.sum())
    posterior = fit.to_posterior()
    assert_allclose(
        [posterior.params["mean"], posterior.se["mean"]], [mean, standard_error], atol=0.02
    )


@pytest.mark.slow
def test_log_likelihoods_integrate_noncentered_effects_of_a_posterior():
    posterior = cd.fit_nuts(declare_groups, "noncentered", progress=False)
    draws = posterior.draws.sel(parameter=["mean", "sd"]).values[:, 0]
    expected = np.mean([compute_group_logliks(draw).sum() for draw in draws])
    actual = cd.diagnostics.log_likelihoods(posterior, draws=4)["mean"]["marginal"]
    assert_allclose(actual, expected)
