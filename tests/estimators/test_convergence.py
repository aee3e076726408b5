"""Convergence reports name the true cause, and boundaries match independent maxima."""

import itertools
import types

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import choice_dists as cd
from choice_dists.estimators import deadline, point

GROUP_COUNT, GROUP_SIZE = 30, 6
GROUPS = np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
POOLED = {"alpha": "1", "tau": "1"}
ignore_boundaries = pytest.mark.filterwarnings("ignore:The maximum is on a boundary")


def declare_schools(standard_errors, y):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, standard_errors), obs=y)


@pytest.mark.parametrize(("estimator", "prior_precision"), [(cd.fit_mle, 0), (cd.fit_map, 1 / 25)])
def test_centered_eight_schools_are_on_a_boundary(estimator, prior_precision):
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin (1981)
    standard_errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pytest.warns(cd.FitWarning, match="boundary of 'tau'"):
        fit = estimator(declare_schools, standard_errors, y, integrate="school")
    precision = np.sum(standard_errors**-2) + prior_precision
    assert fit.converged
    assert_allclose(fit.params, [standard_errors**-2 @ y / precision, 0], atol=0.01)
    assert_allclose(fit.se, [precision**-0.5, np.nan], rtol=1e-3)


def declare_random_slopes(x, y):
    mean = numpyro.sample("mean", dist.Normal(0, 5).expand([2]).to_event(1))
    sds = numpyro.sample("sds", dist.HalfNormal(1).expand([2]).to_event(1))
    cholesky = numpyro.sample("cholesky", dist.LKJCholesky(2, 1.0))
    with numpyro.plate("group", GROUP_COUNT):
        effects = dist.MultivariateNormal(mean, scale_tril=sds[:, None] * cholesky)
        intercepts, slopes = numpyro.sample("effects", effects)[GROUPS].T
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(intercepts + slopes * x, noise), obs=y)


def maximize_linear_mixed_loglik(x, y):
    """Maximize the closed form over an unconstrained Cholesky factor, which has no boundary."""
    design = np.stack([np.ones_like(x), x], -1).reshape(GROUP_COUNT, GROUP_SIZE, 2)

    def compute_deviance(params):
        loadings = design @ np.array([[params[0], 0], params[1:3]])
        covariances = loadings @ loadings.mT + params[3] ** 2 * np.eye(GROUP_SIZE)
        residuals = y.reshape(GROUP_COUNT, GROUP_SIZE) - design @ params[4:]
        squares = np.einsum("gi,gij,gj", residuals, np.linalg.inv(covariances), residuals)
        return np.linalg.slogdet(covariances)[1].sum() + squares + len(y) * np.log(2 * np.pi)

    starts = ([0.3, sign * 0.3, 0.1, 1, 3, 1] for sign in (1, -1))
    return -min(optimize.minimize(compute_deviance, start).fun for start in starts) / 2


@pytest.mark.slow
@ignore_boundaries
def test_singular_covariances_reach_the_closed_form_maximum():
    for seed in range(6):
        x, noise = np.random.default_rng(seed).normal(size=(2, len(GROUPS)))
        fit = cd.fit_mle(declare_random_slopes, x, y := 3 + x + noise, integrate="group")
        assert fit.converged
        assert fit.loglik == pytest.approx(maximize_linear_mixed_loglik(x, y), abs=1e-3)
        assert np.isfinite(fit.se[["mean[0]", "mean[1]", "noise"]]).all()


def make_ratings(seed, effect_sd=0.0):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(GROUP_COUNT), 8)
    x = rng.normal(size=len(groups))
    effects = effect_sd * rng.normal(size=GROUP_COUNT)[groups]
    latent = x + effects * (1 + 0.7 * x) + rng.logistic(size=len(x))
    return pd.DataFrame({"g": groups, "x": x, "y": np.digitize(latent, [-1, 0, 1])})


def test_two_sds_at_zero_leave_the_errors_of_the_pooled_fit():
    # Every group has the same rows, so none differs from the population.
    rows = make_ratings(0).head(24)
    data = pd.concat([rows.assign(g=group) for group in range(10)])
    expected = cd.fit_mle(cd.OrderedModel("y ~ x", data))
    with pytest.warns(cd.FitWarning, match="boundary of 'sd.Intercept.*'sd.x.*'corr"):
        fit = cd.fit_mle(cd.OrderedModel("y ~ x + (1 + x | g)", data))
    assert fit.converged
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-4)
    assert_allclose(fit.se, [*expected.se, np.nan, np.nan, np.nan], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "effect_sd"), [(0, 0), (1, 0), (0, 1), (2, 1)])
def test_a_correlation_of_one_has_the_errors_of_a_fixed_correlation(seed, effect_sd):
    data, label = make_ratings(seed, effect_sd), "corr(Intercept,x|g)"
    with pytest.warns(cd.FitWarning, match="boundary of .*'corr"):
        fit = cd.fit_mle(cd.OrderedModel("y ~ x + (1 + x | g)", data), nodes=11)
    fixed = {label: np.sign(fit.params[label]) * (1 - 1e-9)}
    expected = cd.fit_mle(cd.OrderedModel("y ~ x + (1 + x | g)", data, fixed=fixed), nodes=11)
    assert fit.converged
    assert fit.loglik == pytest.approx(expected.loglik, abs=2e-3)
    assert_allclose(fit.se.iloc[:4], expected.se.iloc[:4], rtol=0.02)


@pytest.mark.slow
def test_a_learner_with_one_sd_at_zero_stops_at_the_first_quadrature_rule():
    def build_model(data, group_terms="1 + group + (1 | id)"):
        formulas = {"alpha_gain": group_terms, "alpha_loss": "1"}
        rule = cd.rules.DualRate(split="payoff")
        return cd.LearningModel(rule, data, reward=["pay1", "pay2"], formulas=formulas)

    task = cd.tasks.reversal(30, 100, loss=-1.0)
    task["group"] = np.where(task["id"] > 15, "b", "a")
    model = build_model(task)
    truth = dict(zip(model.labels, [-0.5, 0.8, -1.5, 0.7, 0.5, 0.3], strict=True))
    data = model.simulate(truth, seed=2)
    with pytest.warns(cd.FitWarning, match="boundary of 'sd.alpha_gain"):
        fit = cd.fit_mle(build_model(data))
    expected = cd.fit_mle(build_model(data, "1 + group"))
    assert fit.converged and fit.iterations < 60
    assert fit.loglik == pytest.approx(expected.loglik, abs=0.03)
    assert_allclose(fit.se.dropna(), expected.se, rtol=0.03)


def test_a_start_on_a_false_boundary_is_left():
    model = cd.OrderedModel("y ~ x + (1 | g)", make_ratings(1, effect_sd=1))
    expected = cd.fit_mle(model, integration="laplace")
    fit = cd.fit_mle(model, integration="laplace", start={"sd(Intercept|g)": 1e-7})
    assert_allclose(fit.params, expected.params, atol=1e-3)


def test_infinite_degrees_of_freedom_are_a_boundary():
    def declare_model(y):
        df, sd = (numpyro.sample(name, dist.Gamma(2, 0.5)) for name in ("df", "sd"))
        numpyro.sample("y", dist.StudentT(df, numpyro.param("mean", 0.0), sd), obs=y)

    y = np.random.default_rng(0).uniform(-1, 1, 100)
    with pytest.warns(cd.FitWarning, match="boundary of 'df'"):
        fit = cd.fit_mle(declare_model, y)
    assert fit.converged
    assert fit.loglik == pytest.approx(stats.norm(y.mean(), y.std()).logpdf(y).sum(), abs=1e-3)
    assert_allclose(fit.se[["mean", "sd"]], y.std() / np.sqrt([100, 200]), rtol=1e-3)


@pytest.mark.parametrize("successes", [0.5, 0.97, 0.999])
def test_a_weak_finite_maximum_is_converged(successes):
    def declare_model(y):
        # The data hardly determine the probability, whose logit has a finite maximum.
        logit = numpyro.param("logit", 0.3)
        numpyro.sample("y", dist.Normal(1 / (1 + jnp.exp(-logit)), 5.0), obs=y)

    noise = np.random.default_rng(0).normal(size=50)
    fit = cd.fit_mle(declare_model, successes + noise - noise.mean(), tolerance=1e-8)
    assert fit.converged
    assert fit.params["logit"] == pytest.approx(np.log(successes / (1 - successes)), abs=1e-3)


def test_a_learning_rate_of_one_is_a_boundary_and_not_separation():
    task = cd.tasks.reversal(1, 40, seed=0)
    options = {"reward": ["pay1", "pay2"], "formulas": POOLED}
    truth = {"alpha.Intercept": 1.0, "tau.Intercept": 0.0}
    data = cd.LearningModel("delta", task, **options).simulate(truth, seed=0)
    with pytest.warns(cd.FitWarning, match="boundary of 'alpha.Intercept'"):
        fit = cd.fit_mle(cd.LearningModel("delta", data, **options))
    expected = cd.fit_mle(cd.LearningModel("delta", data, fixed={"alpha.Intercept": 30}, **options))
    assert fit.converged and "separated" not in fit.problems[0]
    assert fit.se["tau.Intercept"] == pytest.approx(expected.se["tau.Intercept"], rel=1e-3)


def test_a_continuous_outcome_is_never_called_separated():
    def declare_model(y):
        numpyro.sample("y", dist.Normal(jnp.exp(numpyro.param("log_mean", 0.0))), obs=y)

    with pytest.warns(cd.FitWarning, match="'log_mean': it has no finite maximum"):
        assert not cd.fit_mle(declare_model, np.linspace(-2, 1, 30)).converged


def test_empty_cells_of_a_nominal_term_are_separation_and_not_an_iteration_limit():
    model = cd.OrderedModel("rating ~ contact", cd.datasets.load_wine(), nominal="~ temp")
    with pytest.warns(cd.FitWarning, match=r"'temp\[T.warm\]\[1\|2\]'.*perfectly separated"):
        fit = cd.fit_mle(model)
    assert "not identified" not in fit.problems[0]
    assert np.isfinite(fit.se["contact[T.yes]"])


def test_thresholds_that_meet_are_not_called_separated():
    data = make_ratings(0).astype({"y": float}).assign(z=np.linspace(-1, 1, 240))
    data.loc[data.index[data["y"] == 1][:1], "y"] = 1.5
    with pytest.warns(cd.FitWarning, match="thresholds meet") as warnings:
        assert not cd.fit_mle(cd.OrderedModel("y ~ x", data, nominal="~ z")).converged
    assert "separated" not in str(warnings[0].message)


def test_a_ridge_beside_a_boundary_gets_both_reports():
    def declare_model(y):
        mean = numpyro.param("a", 1.0) + numpyro.param("b", 0.0)
        extra = numpyro.sample("extra", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(mean, jnp.hypot(3, extra)), obs=y)

    with pytest.warns(cd.FitWarning):
        fit = cd.fit_mle(declare_model, np.linspace(-1, 1, 30))
    assert "boundary of 'extra'" in fit.problems[0]
    assert "flat in 'a', 'b': not identified" in fit.problems[1]
    assert "separated" not in fit.problems[1]


@pytest.mark.parametrize("max_seconds", [0, -1, np.nan])
def test_max_seconds_must_be_positive(max_seconds):
    with pytest.raises(cd.ModelError, match="max_seconds must be positive"):
        cd.fit_mle(cd.OrderedModel("y ~ x", make_ratings(0)), max_seconds=max_seconds)


@pytest.mark.parametrize("family", ["formula", "hand-written"])
def test_max_seconds_stops_at_the_next_compiled_call(family, monkeypatch):
    """The clock advances one second for each compiled call, Hessians and checks included."""

    def declare_model(y):
        sd = numpyro.sample("sd", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0), sd), obs=y)

    def fit_with_clock(max_seconds):
        ticks = itertools.count()
        clock = types.SimpleNamespace(perf_counter=lambda: next(ticks))
        monkeypatch.setattr(deadline, "time", clock)
        monkeypatch.setattr(point, "time", clock)
        return cd.fit_mle(*arguments, max_seconds=max_seconds)

    data = make_ratings(1, effect_sd=1)
    arguments = {
        "formula": [cd.OrderedModel("y ~ x + (1 | g)", data)],
        "hand-written": [declare_model, 5 * data["x"].to_numpy()],
    }[family]
    complete = fit_with_clock(1e9)
    logliks = []
    for share in (0.2, 0.5, 0.8):
        max_seconds = int(share * complete.seconds)
        with pytest.warns(cd.FitWarning, match=f"stopped at max_seconds={max_seconds}"):
            fit = fit_with_clock(max_seconds)
        assert not fit.converged and "max_seconds" in repr(fit)
        assert fit.seconds <= max_seconds + 0.2 * complete.seconds
        logliks.append(fit.loglik)
    assert logliks == sorted(logliks)
    resumed = cd.fit_mle(*arguments, start=fit.params)
    assert resumed.loglik == pytest.approx(complete.loglik, abs=0.01)
