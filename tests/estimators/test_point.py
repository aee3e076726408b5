import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import optimize, stats

import choice_dists as cd

RNG = np.random.default_rng(0)
X = np.c_[np.ones(300), RNG.normal(size=(300, 2))]
COUNTS = RNG.negative_binomial(3, 3 / (3 + np.exp(X @ [0.5, 0.4, -0.3])))
GROUPS = RNG.integers(40, size=300)
Y = RNG.normal(3, 2, 50)


def poisson(x, y):
    beta = numpyro.sample("beta", dist.Normal(5, 0.01).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(y)):
        rate = numpyro.deterministic("rate", jnp.exp(x @ beta))
        numpyro.sample("y", dist.Poisson(rate), obs=y)


def normal(y):
    mean = numpyro.param("mean", 0.0)
    sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
    numpyro.deterministic("variance", sd**2)
    numpyro.sample("y", dist.Normal(mean, sd), obs=y)


def logit(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


@pytest.fixture(scope="module")
def fit():
    return cd.fit_mle(poisson, X, y=COUNTS, start={"beta": 0})


def test_mle_ignores_priors_and_matches_statsmodels(fit):
    peer = sm.Poisson(COUNTS, X).fit(disp=False)
    assert fit.converged
    assert list(fit.params.index) == ["beta[0]", "beta[1]", "beta[2]"]
    assert_allclose(fit.params, peer.params, atol=1e-6)
    assert_allclose(fit.cov, peer.cov_params(), rtol=1e-5)
    assert_allclose([fit.loglik, fit.aic, fit.bic], [peer.llf, peer.aic, peer.bic])
    assert_allclose(fit.confint(0.9), peer.conf_int(0.1), atol=1e-6)
    assert_allclose(fit.summary().table["p"], peer.pvalues, rtol=1e-3)
    assert_allclose(fit.scores, peer.model.score_obs(fit.params.to_numpy()), atol=1e-9)
    assert_allclose(fit.information, -peer.model.hessian(fit.params.to_numpy()))
    assert_allclose(fit.score, 0, atol=1e-3)
    assert not jax.config.jax_enable_x64


def test_every_covariance_matches_statsmodels(fit):
    peer = sm.Poisson(COUNTS, X)
    robust = peer.fit(disp=False, cov_type="HC0")
    clustered = peer.fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": GROUPS, "use_correction": False}
    )
    scores = peer.score_obs(robust.params)
    assert_allclose(fit.with_covariance("robust").se, robust.bse, rtol=1e-5)
    assert_allclose(fit.with_covariance("sandwich").se, robust.bse, rtol=1e-5)
    assert_allclose(fit.with_covariance("cr0", cluster=GROUPS).se, clustered.bse, rtol=1e-5)
    assert_allclose(fit.with_covariance("opg").cov, np.linalg.inv(scores.T @ scores), rtol=1e-4)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (2020, 1), (0, 1e6), (0, 1e-6)])
def test_params_supports_and_deterministic_sites_in_any_units(shift, scale):
    y = shift + scale * Y
    fit, sd = cd.fit_mle(normal, y), y.std()
    assert_allclose(fit.params[["mean", "sd", "variance"]], [y.mean(), sd, sd**2], rtol=1e-5)
    assert_allclose(fit.se, [sd / 50**0.5, sd / 10, sd**2 / 5], rtol=1e-5)
    assert fit.n_params == 2
    assert_allclose(np.diag(fit.information), [50 / sd**2, 100 / sd**2], rtol=1e-4)


def test_map_has_no_jacobian():
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3, 2))), obs=y)

    fit, shape = cd.fit_map(model, COUNTS[:5]), 3 + COUNTS[:5].sum()
    assert_allclose(fit.params["rate"], (shape - 1) / 7, rtol=1e-5)
    assert_allclose(fit.se["rate"], np.sqrt(shape - 1) / 7, rtol=1e-5)
    assert_allclose(fit.loglik, stats.poisson.logpmf(COUNTS[:5], fit.params["rate"]).sum())
    with pytest.raises(cd.ModelError, match="fit_mle"):
        _ = fit.aic


def test_simplex_and_matrix_supports():
    codes, points = RNG.integers(3, size=200), RNG.normal(size=(200, 2)) @ [[2, 1], [0, 1]]

    def model():
        numpyro.sample(
            "c", dist.Categorical(numpyro.sample("p", dist.Dirichlet(np.ones(3)))), obs=codes
        )
        root = numpyro.param("L", np.eye(2), constraint=constraints.lower_cholesky)
        numpyro.sample("x", dist.MultivariateNormal(0, scale_tril=root), obs=points)

    fit, shares = cd.fit_mle(model), np.bincount(codes) / 200
    assert list(fit.params.index[3:]) == ["L[0,0]", "L[1,0]", "L[1,1]"]
    assert_allclose(fit.sites["p"], shares, atol=1e-6)
    assert_allclose(fit.se.iloc[:3], np.sqrt(shares * (1 - shares) / 200), rtol=1e-4)
    assert_allclose(fit.sites["L"], np.linalg.cholesky(points.T @ points / 200), atol=1e-5)


def test_a_model_with_scan():
    def model(y):
        slope = numpyro.sample("slope", dist.Uniform(-2, 2))
        scan(
            lambda last, now: (numpyro.sample("y", dist.Normal(slope * last), obs=now), None),
            y[0],
            y[1:],
        )

    assert_allclose(
        cd.fit_mle(model, Y).params["slope"], Y[1:] @ Y[:-1] / (Y[:-1] @ Y[:-1]), rtol=1e-5
    )


def test_masks_and_whole_scales_equal_dropped_and_repeated_rows():
    repeats = np.arange(300) % 3

    def model(x, y, repeats):
        rate = jnp.exp(x @ numpyro.param("beta", np.zeros(3)))
        with numpyro.handlers.scale(scale=np.maximum(repeats, 1)):
            numpyro.sample("y", dist.Poisson(rate).mask(repeats > 0), obs=y)

    fit, peer = (
        cd.fit_mle(model, X, COUNTS, repeats),
        sm.Poisson(COUNTS.repeat(repeats), X.repeat(repeats, 0)),
    )
    robust = peer.fit(disp=False, cov_type="HC0")
    assert_allclose(fit.bic, robust.bic)
    assert_allclose(fit.with_covariance("robust").se, robust.bse, rtol=1e-5)
    assert cd.fit_mle(model, X, COUNTS, 1.5 * repeats).covariance == "sandwich"


def test_sites_in_a_loop_keep_their_own_units():
    def model(y):
        mean = numpyro.param("mean", 0.0)
        for k, pair in enumerate(y.reshape(-1, 2)):
            numpyro.sample(f"y{k}", dist.Normal(mean), obs=pair)

    fit = cd.fit_mle(model, Y[:20], covariance="robust")
    assert_allclose([fit.n_units, fit.se.item()], [20, Y[:20].std() / 20**0.5])


def test_too_few_clusters_are_reported(fit):
    with pytest.warns(cd.FitWarning, match="2 independent groups are too few"):
        fit.with_covariance("cr0", cluster=GROUPS % 2)


def test_a_mixture_leaves_its_symmetric_start():
    y = np.r_[Y / 2, Y / 2 + 20]

    def model():
        means, sd = numpyro.param("means", np.zeros(2)), numpyro.sample("sd", dist.HalfNormal(1))
        numpyro.sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(logits=np.zeros(2)), dist.Normal(means, sd)),
            obs=y,
        )

    assert_allclose(
        np.sort(cd.fit_mle(model).sites["means"]), Y.mean() / 2 + np.array([0, 20]), atol=1e-4
    )


def test_a_single_sum_has_no_robust_errors():
    def model(y):
        numpyro.factor("sum", dist.Normal(numpyro.param("mean", 0.0)).log_prob(y).sum())

    assert_allclose(cd.fit_mle(model, Y).summary().table["se"], 50**-0.5)
    with pytest.raises(cd.ModelError, match="single sum"):
        cd.fit_mle(model, Y, covariance="robust")


def test_new_data_compile_nothing_and_a_changed_closure_is_not_stale(compilations):
    settings = {"shift": 0.0}

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0) + settings["shift"]), obs=y)

    cd.fit_mle(model, Y)
    with compilations() as names:
        assert_allclose(cd.fit_mle(model, 2 * Y).params, 2 * Y.mean())
    assert names == []
    settings["shift"] = 1.0
    assert_allclose(cd.fit_mle(model, Y).params, Y.mean() - 1)


def test_data_that_a_float32_run_has_seen():
    x, y = X[:, 1].copy(), X[:, 2].copy()

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("slope", 0.0) * x), obs=y)

    earlier = jax.jit(lambda slope: slope * x - slope * y)
    earlier(1.0)
    assert_allclose(cd.fit_mle(model, y).params, x @ y / (x @ x), rtol=1e-12)


def test_several_starts_find_the_higher_of_two_maxima():
    y = np.r_[-4, -4.1, 3, 3.1, 3.2]

    def model():
        numpyro.sample("y", dist.Cauchy(numpyro.param("centre", -4.0)), obs=y)

    best = optimize.minimize_scalar(lambda x: -stats.cauchy.logpdf(y, x).sum(), (2, 3, 4)).x
    assert cd.fit_mle(model).params["centre"] < 0
    fit = cd.fit_mle(model, start=[{}, {"centre": 2}])
    assert_allclose([fit.params["centre"], fit.start["centre"]], [best, 2], atol=1e-4)
    drawn = cd.fit_mle(model, starts=200)
    assert len(drawn.starts) == 200
    assert_allclose(drawn.params["centre"], best, atol=1e-4)


def test_a_saddle_is_not_taken_for_a_maximum():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("root", 0.0) ** 2), obs=y)

    assert_allclose(cd.fit_mle(model, Y).params ** 2, Y.mean(), rtol=1e-5)


def test_limits_and_progress(capsys):
    with pytest.warns(cd.FitWarning, match="max_iterations.*Furthest"):
        fit = cd.fit_mle(normal, 100 * Y, max_iterations=1, progress=True)
    assert not fit.converged
    assert "log-likelihood" in capsys.readouterr().err
    assert "NO" in str(fit.summary())


@pytest.mark.parametrize("combine", [lambda a, b: a + b, lambda a, b: a * b])
def test_unidentified_parameters_are_named_and_the_others_keep_their_errors(combine):
    def model(y):
        mean = combine(numpyro.param("a", 1.0), numpyro.param("b", 0.5))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal(1))), obs=y)

    with pytest.warns(cd.FitWarning, match="flat in 'a', 'b'"):
        fit = cd.fit_mle(model, Y)
    assert not fit.converged
    assert_allclose(fit.se, [np.nan, np.nan, Y.std() / 10], rtol=1e-4)


def test_a_boundary_is_reported_with_the_other_errors_intact():
    def model(y):
        extra = numpyro.sample("extra", dist.HalfNormal(1))
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0), jnp.hypot(extra, 3)), obs=y)

    with pytest.warns(cd.FitWarning, match="boundary of 'extra'"):
        fit = cd.fit_mle(model, Y)
    assert fit.converged
    assert_allclose(fit.params, [0, Y.mean()], atol=1e-3)
    assert_allclose(fit.se, [np.nan, 3 / 50**0.5], rtol=1e-5)


def test_separation_is_named_and_map_cures_it():
    x = np.c_[X[:, :2], np.arange(300) < 10]
    y = (COUNTS > 1) | (x[:, 2] == 1)
    with pytest.warns(cd.FitWarning, match=r"'beta\[2\]'.*separated"):
        fit = cd.fit_mle(logit, x, y)
    assert not fit.converged
    assert_allclose(fit.se.iloc[:2], sm.Logit(y[10:], x[10:, :2]).fit(disp=False).bse, rtol=1e-4)
    assert cd.fit_map(logit, x, y).converged


def test_text_stays_text_in_html():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("<b>x</b>", 0.0)), obs=y)

    assert "&lt;b&gt;x" in cd.fit_mle(model, Y)._repr_html_()


def discrete(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Bernoulli(0.5))), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (discrete, Y, {}, "'z' is discrete"),
        (normal, None, {}, "observes nothing"),
        (normal, Y, {"start": {"men": 1}}, "Did you mean 'mean'"),
        (normal, Y, {"start": {"sd": -1}}, "'sd' are outside"),
        (normal, Y, {"covariance": "HC3"}, "covariance must be one of"),
        (normal, Y, {"cluster": [1, 2]}, "each of the 50 units"),
        (normal, np.r_[Y, np.nan], {}, "'y'.*NaN"),
    ],
)
def test_bad_requests_are_named(model, y, options, message):
    with pytest.raises(cd.ChoiceDistsError, match=message):
        cd.fit_mle(model, y, **options)
