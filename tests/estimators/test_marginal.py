"""Hand-written mixed models against closed forms, brute force and lme4 2.0.6."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import optimize, special, stats

import choice_dists as cd
from tests import oracles, simulated

DATA = simulated.grouped()
G, ITEM, X, COUNT, YES = (DATA[name].to_numpy() for name in ("g", "item", "x", "count", "yes"))
RNG = np.random.default_rng(0)
PANEL_X = RNG.normal(size=(5, 30))
PANEL = (
    100 + RNG.normal(size=30) * 2 + (1 + RNG.normal(size=30)) * PANEL_X + RNG.normal(size=(5, 30))
)


def population():
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([2]))
    return (
        beta,
        numpyro.sample("sd", dist.HalfNormal(2).expand([2])),
        numpyro.sample("noise", dist.HalfNormal(2)),
    )


def centred(x, y):
    beta, sd, noise = population()
    with numpyro.plate("subject", 30):
        a = numpyro.sample("a", dist.Normal(beta[0], sd[0]))
        b = numpyro.sample("b", dist.Normal(beta[1], sd[1]))
        with numpyro.plate("trial", 5):
            numpyro.sample("y", dist.Normal(a + b * x, noise), obs=y)


def standardised(x, y):
    beta, sd, noise = population()
    with numpyro.plate("subject", 30):
        z = numpyro.sample("z", dist.Normal().expand([2]).to_event(1))
        a = numpyro.deterministic("a", beta[0] + sd[0] * z[:, 0])
    who = np.tile(np.arange(30), 5)
    numpyro.sample(
        "y", dist.Normal(a[who] + (beta[1] + sd[1] * z[who, 1]) * x.ravel(), noise), obs=y.ravel()
    )


def without_plates(x, y):
    beta, sd, noise = population()
    a, b = beta[:, None] + sd[:, None] * numpyro.sample(
        "z", dist.Normal(np.zeros((2, 30))).to_event(2)
    )
    numpyro.sample("y", dist.Normal(a + b * x, noise).to_event(2), obs=y)


def one_sum(x, y):
    beta, sd, noise = population()
    a, b = beta[:, None] + sd[:, None] * numpyro.sample("z", dist.Normal(np.zeros((2, 30))))
    numpyro.factor("y", dist.Normal(a + b * x, noise).log_prob(y).sum())


def linear_logliks(values):
    mean, slope, sd_a, sd_b, noise = values
    return np.array(
        [
            stats.multivariate_normal.logpdf(
                y, mean + slope * x, sd_a**2 + sd_b**2 * np.outer(x, x) + noise**2 * np.eye(5)
            )
            for x, y in zip(PANEL_X.T, PANEL.T, strict=True)
        ]
    )


@pytest.mark.parametrize(
    ("model", "integrate"),
    [(centred, "subject"), (standardised, "z"), (without_plates, ["z"]), (one_sum, "z")],
)
def test_a_linear_mixed_model_is_exact(model, integrate):
    fit = cd.fit_mle(model, PANEL_X, PANEL, integrate=integrate)
    estimates = fit.params.to_numpy()
    scores = oracles.central_difference(linear_logliks, estimates)
    hessian = oracles.central_difference(
        lambda x: oracles.central_difference(linear_logliks, x, 1e-4).sum(1), estimates, 1e-4
    )
    assert fit.converged
    assert_allclose(fit.loglik, linear_logliks(estimates).sum(), rtol=1e-10)
    assert_allclose(scores.sum(1) * fit.se, 0, atol=1e-3)
    assert_allclose(fit.se, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-3)
    if model is one_sum:
        assert "unchecked" in str(fit)
        return
    assert_allclose(fit.scores, scores.T, atol=1e-3)
    if model is not without_plates:
        mean, slope, *sds, noise = estimates
        design = np.c_[np.ones(5), PANEL_X[:, 3]]
        covariance = np.linalg.inv(design.T @ design / noise**2 + np.diag(np.power(sds, -2.0)))
        mode = mean + covariance[0] @ design.T @ (PANEL[:, 3] - design @ [mean, slope]) / noise**2
        assert_allclose(
            fit.random_effects().loc["subject", 3, "a"], [mode, covariance[0, 0] ** 0.5]
        )


def regression(y, family, items=False):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]))
    predictor = beta[0] + beta[1] * X
    for name, codes in [("item", ITEM)] * items + [("g", G)]:
        sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(1))
        with numpyro.plate(name, codes.max() + 1):
            predictor += numpyro.sample(f"u_{name}", dist.Normal(0, sd))[codes]
    numpyro.deterministic("variance", sd**2)
    numpyro.sample("y", family(predictor), obs=y)


def poisson(predictor):
    return dist.Poisson(jnp.exp(predictor))


def assert_lme4(fit, loglik, params, se):
    assert fit.converged
    assert_allclose(fit.loglik, loglik, atol=1e-3)
    assert_allclose(fit.params.iloc[: len(params)], params, atol=2e-3)
    assert_allclose(fit.se.iloc[:2], se, rtol=2e-3)


def test_poisson_by_laplace_matches_lme4():
    fit = cd.fit_mle(regression, COUNT, poisson, integrate="g", integration="laplace")
    assert_lme4(fit, -1019.87747, [0.441475, 0.311013, 0.452033], [0.0799911, 0.0318920])
    assert_allclose(
        fit.random_effects().head(2), [[-0.432456, 0.249919], [-0.227944, 0.223554]], atol=1e-4
    )
    assert_allclose(fit.se["variance"], 2 * fit.params["sd_g"] * fit.se["sd_g"])
    facts = fit.summary().facts
    assert (facts["Integrated out"], facts["Priors dropped"]) == ("u_g", "beta, sd_g")


@pytest.mark.parametrize("options", [{"nodes": 25}, {"integration": "quadrature"}])
def test_binomial_by_quadrature_matches_lme4(options):
    fit = cd.fit_mle(regression, YES, dist.BernoulliLogits, integrate="g", **options)
    assert_lme4(fit, -358.218526, [0.775338, 0.453787, 0.837819], [0.166482, 0.102930])


def test_crossed_factors_match_lme4():
    fit = cd.fit_mle(regression, COUNT, poisson, True, integrate=["item", "g"])
    assert_lme4(fit, -977.154539, [0.387447, 0.289354, 0.312011, 0.421284], [0.118150, 0.0326013])
    assert "unchecked" in str(fit)
    with pytest.raises(cd.ModelError, match="only integration='laplace'"):
        cd.fit_mle(regression, COUNT, poisson, True, integrate=["item", "g"], nodes=5)


def test_an_exact_laplace_value_is_not_replaced_by_a_noisy_one():
    y = np.cumsum(PANEL_X[0])

    def model():
        walk = numpyro.sample(
            "walk", dist.GaussianRandomWalk(numpyro.sample("sd", dist.HalfNormal()), 30)
        )
        numpyro.sample("y", dist.Normal(walk), obs=y)

    fit, steps = cd.fit_mle(model, integrate="walk"), np.tri(30)
    assert_allclose(
        fit.loglik,
        stats.multivariate_normal.logpdf(
            y, cov=fit.params["sd"] ** 2 * steps @ steps.T + np.eye(30)
        ),
    )


def test_the_default_corrects_laplace_for_a_constrained_skewed_latent():
    y = np.random.default_rng(0).negative_binomial(0.8, 0.5, 1500)

    def model():
        shape, rate = numpyro.sample("gamma", dist.HalfNormal(1).expand([2]))
        with numpyro.plate("rows", len(y)):
            numpyro.sample(
                "y", dist.Poisson(numpyro.sample("mean", dist.Gamma(shape, rate))), obs=y
            )

    def loglik(x):
        return stats.nbinom.logpmf(y, x[0], x[1] / (1 + x[1])).sum()

    exact = optimize.minimize(lambda x: -loglik(x), [1, 1], method="Nelder-Mead", tol=1e-9).x
    fit, laplace = (cd.fit_mle(model, integrate="rows", integration=x) for x in ("auto", "laplace"))
    assert abs((laplace.params - exact) / fit.se).max() > 1
    assert fit.approximation.startswith("quadrature")
    assert_allclose((fit.params - exact) / fit.se, 0, atol=0.1)
    assert_allclose(fit.loglik, loglik(fit.params.to_numpy()), atol=0.05)


def test_many_effects_use_importance_sampling():
    rng = np.random.default_rng(1)
    y = rng.binomial(3, special.expit(rng.normal(0.5, 1.5, (60, 6))))

    def model():
        mean, sd = numpyro.sample("mean", dist.Normal()), numpyro.sample("sd", dist.HalfNormal(1))
        with numpyro.plate("subject", 60):
            u = numpyro.sample("u", dist.Normal(mean, sd).expand([6]).to_event(1))
            numpyro.sample("y", dist.Binomial(3, logits=u).to_event(1), obs=y)

    def loglik(x):
        grid = np.linspace(-8, 8, 201)
        each = stats.binom.pmf(np.arange(4)[:, None], 3, special.expit(x[0] + x[1] * grid))
        return np.log(each @ special.softmax(-(grid**2) / 2))[y].sum()

    exact = optimize.minimize(lambda x: -loglik(x), [0, 1]).x
    fit = cd.fit_mle(model, integrate="subject")
    assert fit.checked_with.startswith("importance")
    assert fit.conditional_modes.tails["pareto_k"].max() < 0.7
    assert_allclose((fit.params - exact) / fit.se, 0, atol=0.1)
    assert abs(fit.loglik - loglik(fit.params.to_numpy())) < 4 * fit.loglik_error + 0.05


@pytest.mark.slow
def test_effects_with_two_modes_are_sampled_from_a_mixture():
    rng = np.random.default_rng(0)
    powers = np.array([2, 1, 1, 1])
    y = rng.normal(rng.normal(0.6, 1, (40, 4)) ** powers, 0.4)

    def model():
        mean, sd = numpyro.param("mean", 0.3), numpyro.sample("sd", dist.HalfNormal(1))
        with numpyro.plate("subject", 40):
            u = numpyro.sample("u", dist.Normal(mean, sd).expand([4]).to_event(1))
            numpyro.sample("y", dist.Normal(u * u.at[:, 1:].set(1), 0.4).to_event(1), obs=y)

    def loglik(x):
        grid = np.linspace(-7, 7, 1001)
        each = stats.norm.pdf(y[..., None], (x[0] + x[1] * grid) ** powers[:, None], 0.4)
        return np.log(each @ special.softmax(-(grid**2) / 2)).sum()

    exact = optimize.minimize(lambda x: -loglik(x), [0.5, 1])
    fit = cd.fit_mle(model, integrate="subject")
    assert_allclose((fit.params - exact.x) / fit.se, 0, atol=0.1)
    assert_allclose(fit.loglik, -exact.fun, atol=0.2)
    assert_allclose(fit.se, np.sqrt(np.diag(exact.hess_inv)), rtol=0.1)


def test_dependent_units_are_noticed_even_behind_a_zero_start():
    y = np.random.default_rng(0).normal(0, 2, 40)

    def model():
        spill = numpyro.param("spill", 0.0)
        with numpyro.plate("time", 40):
            u = numpyro.sample(
                "u", dist.Normal(0, numpyro.param("sd", 2.0, constraint=dist.constraints.positive))
            )
            numpyro.sample("y", dist.Normal(u + spill * jnp.roll(u, 1)), obs=y)

    with numpyro.handlers.block():
        density = cd.marginal_log_density(model, integrate="time", priors=False)
    mixing = np.eye(40) + 0.6 * np.roll(np.eye(40), 1, 0)
    with jax.enable_x64(True):
        value = jax.jit(density)(density.unconstrain({"spill": 0.6, "sd": 1.5}))
    assert_allclose(
        value, stats.multivariate_normal.logpdf(y, cov=2.25 * mixing @ mixing.T + np.eye(40))
    )


@pytest.mark.parametrize("form", ["centred", "standardised"])
def test_an_sd_at_zero_is_a_boundary(form):
    y = PANEL - PANEL.mean(0) + 5

    def model():
        mean, sd = numpyro.param("mean", 0.0), numpyro.sample("sd", dist.HalfNormal(1))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        with numpyro.plate("subject", 30):
            u = numpyro.sample("u", dist.Normal(0, sd if form == "centred" else 1))
            numpyro.sample(
                "y", dist.Normal(mean + u * (1 if form == "centred" else sd), noise), obs=y
            )

    with pytest.warns(cd.FitWarning, match="boundary of 'sd'"):
        fit = cd.fit_mle(model, integrate="subject")
    assert fit.converged
    assert_allclose(fit.params, [5, 0, y.std()], atol=2e-3)
    assert_allclose(fit.se, [y.std() / 150**0.5, np.nan, y.std() / 300**0.5], rtol=2e-3)


def test_heavy_tailed_integrands_go_on_to_a_stretched_grid():
    rng = np.random.default_rng(0)
    y = rng.normal(1, 2, 100) + 0.1 * rng.standard_cauchy(100)

    def model():
        mean, sd = numpyro.param("mean", 0.0), numpyro.sample("sd", dist.HalfNormal(2))
        with numpyro.plate("rows", 100):
            numpyro.sample("y", dist.Cauchy(numpyro.sample("u", dist.Normal(mean, sd)), 0.1), obs=y)

    exact = optimize.minimize(
        lambda x: -np.log(special.voigt_profile(y - x[0], x[1], 0.1)).sum(), [1, 2]
    )
    fit = cd.fit_mle(model, integrate="rows")
    assert_allclose((fit.params - exact.x) / fit.se, 0, atol=0.1)
    assert_allclose(fit.loglik, -exact.fun, atol=0.05)


def test_masked_units_count_for_nothing():
    y = PANEL[0] - 100

    def model(size):
        mean = numpyro.param("mean", 0.0)
        with numpyro.plate("subject", size), numpyro.handlers.mask(mask=np.arange(size) < 28):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("u", dist.Normal(mean, 2))), obs=y[:size]
            )

    exact = stats.norm.logpdf(y[:28], y[:28].mean(), 5**0.5).sum()
    assert_allclose(cd.fit_mle(model, 30, integrate="subject").bic, np.log(28) - 2 * exact)


def test_a_unit_with_no_mode_is_named():
    def model():
        with numpyro.plate("subject", 4):
            u = numpyro.sample("u", dist.Normal(numpyro.param("mean", 0.0)))
            numpyro.factor("tilt", np.array([0, 0, 1, 0]) * u**2 - u)

    with pytest.raises(cd.ModelError, match=r"no mode.*subject 2\."):
        cd.fit_mle(model, integrate="subject")


def test_random_effects_are_not_maximised_by_accident():
    with pytest.raises(cd.ModelError, match=r"'a' depends on 'beta', 'sd'.*integrate='subject'"):
        cd.fit_map(centred, PANEL_X, PANEL)
    with pytest.raises(cd.ModelError, match="Did you mean 'subject'"):
        cd.fit_mle(centred, PANEL_X, PANEL, integrate="subjects")
    with pytest.raises(cd.ModelError, match="'a' depends on 'sd', so it must be integrated"):
        cd.fit_mle(centred, PANEL_X, PANEL, integrate="sd")

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 1e6))
        numpyro.sample(
            "y",
            dist.Normal(numpyro.sample("u", dist.Normal(mean).expand([2]))),
            obs=np.array([0.0, 4]),
        )

    assert_allclose(cd.fit_map(model, integrate=()).params, [2, 1, 3], atol=1e-5)


@pytest.mark.slow
def test_the_density_has_exact_derivatives_to_third_order(float64):
    density = cd.marginal_log_density(regression, COUNT, poisson, integrate="g", priors=False)
    at_mle = density.unconstrain({"beta": np.array([0.441475, 0.311013]), "sd_g": 0.452033})
    assert_allclose(jax.jit(density)(at_mle), -1019.87747, atol=1e-4)

    def function(x):
        return density({"beta": jnp.array([0.2, 0.3]), "sd_g": x[0]})

    for differentiate in (jax.grad, jax.jacfwd, jax.jacfwd):
        lower, function = jax.jit(function), differentiate(function)
        expected = oracles.central_difference(lower, np.zeros(1), 1e-4)
        assert_allclose(jax.jit(function)(np.zeros(1)), expected, rtol=1e-5)


@pytest.mark.slow
def test_the_density_is_a_nuts_potential_in_float32():
    y = PANEL[0, :12] - 100

    def model():
        sd = numpyro.sample("sd", dist.HalfNormal(2))
        with numpyro.plate("subject", 12):
            numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal(0, sd))), obs=y)

    density = cd.marginal_log_density(model, integrate="subject")
    mcmc = MCMC(
        NUTS(potential_fn=lambda x: -density(x)),
        num_warmup=300,
        num_samples=3000,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), init_params=density.init)
    grid = np.linspace(0, 12, 2000)
    weights = special.softmax(
        stats.norm.logpdf(y, 0, np.hypot(1, grid[:, None])).sum(1) - grid**2 / 8
    )
    assert_allclose(
        jax.vmap(density.constrain)(mcmc.get_samples())["sd"].mean(), weights @ grid, rtol=0.03
    )
