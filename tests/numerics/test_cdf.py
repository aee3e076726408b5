from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import choice_dists as cd
from choice_dists.numerics import arrays, links, normal
from tests import oracles

pytestmark = pytest.mark.usefixtures("float64")
METHODS = pytest.mark.parametrize("method", ["sj", "ghk"])


@mp.workdps(30)
def exact_bvn(h, k, r):
    h, k, r = map(mp.mpf, (h, k, r))

    def density(x):
        return mp.npdf(x) * mp.ncdf((k - r * x) / mp.sqrt(1 - r * r))

    centres = (h, k / r if r else h, k * r)
    knots = {c + s * w for c in centres for w in (0, 1e-3, 0.01, 0.1, 1, 4) for s in (-1, 1)}
    knots = [*sorted(x for x in knots if h - 45 < x < h), h]
    peak = max(map(density, knots))
    return peak * mp.quad(lambda x: density(x) / peak, [-mp.inf, *knots], method="gauss-legendre")


def test_univariate_functions_match_scipy_in_both_tails():
    x = np.r_[-np.logspace(-3, 3, 200), 0, np.logspace(-3, 1.5, 200)]
    assert_allclose(normal.log_cdf(x), special.log_ndtr(x), rtol=1e-12)
    expected = np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))
    assert_allclose(jax.vmap(jax.grad(normal.log_cdf))(x), expected, rtol=1e-12)


def test_truncated_quantiles_match_scipy():
    rng = np.random.default_rng(0)
    upper = rng.uniform(-35, 8, 3000)
    share = rng.permutation(np.r_[2.0**-24, 1 - 2.0**-24, rng.uniform(size=2998)])
    expected = special.ndtri(share * special.ndtr(upper))
    assert_allclose(normal.truncated_quantile(upper, share), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_cholesky_and_its_slopes_match_lapack(size):
    rng = np.random.default_rng(size)
    pair = np.array([[oracles.random_covariance(rng, size) for _ in range(3)] for _ in range(2)])
    found = jax.jit(partial(jax.jvp, arrays.cholesky))(*zip(np.moveaxis(pair, 1, -1)))
    expected = jax.jit(partial(jax.jvp, jnp.linalg.cholesky))(*zip(pair))
    assert_allclose(np.moveaxis(np.array(found), -1, 1), expected, rtol=1e-9, atol=1e-12)


def test_bivariate_matches_mpmath():
    rng = np.random.default_rng(0)
    limits = rng.normal(size=(2, 70)) * rng.choice([0.01, 1, 3, 8], 70)
    random = np.c_[limits.T, np.clip(np.tanh(2.5 * rng.normal(size=70)), -0.9999, 0.9999)]
    awkward = [
        (0, 0, 0.9999), (0, 0, -0.9999), (0, 1, 0.5), (-1, 0, 0), (2, 2.001, 0.9999),
        (-2, 2.001, -0.9999), (-21, -21, 0.9999), (-15, -15, 0), (-3, -3, -0.95), (-21, 5, -0.3),
        (-3.5, -3.5, 0), (-3.6, -3.5, 0), (7, 7, 0.3), (-12, 11.9, -0.9999), (-20, 3, 0.9),
    ]  # fmt: skip
    cases = np.r_[random, awkward]
    exact = [exact_bvn(*case) for case in cases]
    assert_allclose(cd.bvn_cdf(*cases.T), np.array(exact, float), rtol=0, atol=1e-13)
    logs = np.array([mp.log(x) for x in exact], float)
    assert logs.min() < -231
    assert_allclose(cd.log_bvn_cdf(*cases.T), logs, rtol=1e-6, atol=1e-25)


def test_bivariate_edges():
    inf, cdf = np.inf, special.ndtr
    cases = [
        (inf, 0.3, 0.8),
        (-1, inf, -0.9),
        (inf, inf, 0.5),
        (-inf, 1, 0.2),
        (0.2, 1, 1),
        (1, 1, -1),
    ]
    expected = [cdf(0.3), cdf(-1), 1, 0, cdf(0.2), 2 * cdf(1) - 1]
    assert_allclose(cd.bvn_cdf(*np.transpose(cases)), expected, atol=1e-14)
    assert np.isnan(cd.bvn_cdf(np.array([np.nan, 0]), 0, np.array([0.5, 1.5]))).all()


def test_bivariate_derivatives_to_third_order():
    points = np.array([(0.3, -0.7, 0.6), (0.0, 0.0, 0.0), (-5.0, -4.0, 0.3)])
    assert_derivatives(lambda x: cd.log_bvn_cdf(*x), *points)


def assert_derivatives(function, *points):
    for differentiate in (jax.grad, jax.jacrev, jax.jacfwd):
        lower, function = jax.jit(function), differentiate(function)
        for x in points:
            expected = oracles.central_difference(lower, x)
            actual = np.moveaxis(jax.jit(function)(x), -1, 0)
            assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("link", links.LINKS.values(), ids=links.LINKS)
def test_a_links_second_derivatives_inside_a_scan(link):
    def term(lower):
        return links.log_interval(link, lower, lower + 0.7, jnp.array(False), jnp.array(False))

    slope = jax.jit(jax.grad(lambda x: jax.lax.map(term, x * np.array([-3, -0.2, 0, 2])).sum()))
    expected = oracles.central_difference(slope, np.ones(1))
    assert_allclose(jax.jit(jax.jacfwd(slope))(np.ones(1)), expected, rtol=1e-6)


def test_ghks_gradient_in_each_entry_of_a_covariance():
    shape = oracles.random_covariance(np.random.default_rng(1), 3).ravel()
    function = jax.jit(lambda x: cd.log_mvn_cdf(np.array([0.1, 0.5, -0.2]), x.reshape(3, 3)))
    expected = oracles.central_difference(function, shape)
    assert_allclose(jax.jit(jax.grad(function))(shape), expected, rtol=1e-5)


@pytest.mark.slow
@METHODS
def test_multivariate_derivatives_to_third_order_with_a_dropped_dimension(method):
    shape = oracles.random_covariance(np.random.default_rng(1), 5)

    def function(x):
        upper = jnp.array([x[0], jnp.inf, 0.0, -0.4, x[1]])
        return cd.log_mvn_cdf(upper, shape + x[2], approximation=method, points=64)

    assert_derivatives(function, np.array([0.3, 0.9, 0.4]))


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_each_method_matches_its_definition(size):
    rng = np.random.default_rng(size)
    upper = rng.normal(0.5, 0.7, (3, size))
    covariance = np.array([oracles.random_covariance(rng, size) + 0.3 for _ in upper])
    cases = list(zip(upper, covariance, strict=True))
    solow_joe = cd.mvn_cdf(upper, covariance, approximation="sj")
    assert_allclose(solow_joe, [oracles.solow_joe(*case) for case in cases], rtol=1e-9)
    ghk = cd.mvn_cdf(upper, covariance)
    assert_allclose(ghk, [oracles.normal_cdf(*case) for case in cases], rtol=1e-3)
    assert_allclose(jax.vmap(cd.mvn_cdf)(upper, covariance), ghk, rtol=1e-12)


@METHODS
def test_infinite_limits_drop_dimensions(method):
    cdf = partial(cd.mvn_cdf, approximation=method)
    covariance = oracles.random_covariance(np.random.default_rng(2), 4)
    covariance[1, 3] = covariance[3, 1] = -0.8 * np.sqrt(covariance[1, 1] * covariance[3, 3])
    expected = oracles.normal_cdf([-1, -0.8], covariance[1::2, 1::2])
    tolerance = 1e-8 if method == "sj" else 1e-3
    assert_allclose(cdf([np.inf, -1, np.inf, -0.8], covariance), expected, rtol=tolerance)
    assert_allclose(cdf([np.inf] * 4, covariance), 1)
    assert cdf([0, -np.inf, 0, 0], covariance) == 0


def test_solow_joe_has_no_cliff_where_a_factor_turns_negative():
    correlation = np.where(np.eye(3), 1, -0.45)
    path = np.linspace(1, -2, 3001)
    assert oracles.solow_joe(np.full(3, -1.0), correlation) < 0
    value, slope = jax.vmap(
        jax.value_and_grad(
            lambda x: cd.log_mvn_cdf(x * jnp.ones(3), correlation, approximation="sj")
        )
    )(path)
    assert (slope > 0).all()
    assert_allclose(np.diff(value), np.diff(path) * (slope[1:] + slope[:-1]) / 2, rtol=1e-2)


@METHODS
@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("size", [2, 6])
def test_values_and_gradients_stay_finite_far_out(method, x64, size):
    rng = np.random.default_rng(3)
    upper = rng.normal(size=(400, size)) * rng.choice([1, 5, 30], (400, 1))
    covariance = np.array([oracles.random_covariance(rng, size) for _ in upper])
    with jax.enable_x64(x64):
        function = partial(cd.log_mvn_cdf, approximation=method, points=32)
        value, slopes = jax.vmap(jax.value_and_grad(function, (0, 1)))(upper, covariance)
    assert value.dtype == (np.float64 if x64 else np.float32)
    assert all(np.isfinite(x).all() for x in (value, *slopes))


def test_bad_arguments_are_named():
    with pytest.raises(cd.ModelError, match="shape"):
        cd.mvn_cdf(np.zeros(3), np.eye(2))
    with pytest.raises(cd.ModelError, match="approximation"):
        cd.mvn_cdf(np.zeros(3), np.eye(3), approximation="genz")


@pytest.mark.parametrize("scale", [1, 100, 10_000])
def test_float32_bivariate_gradients_match_float64(scale):
    rng = np.random.default_rng(0)
    arguments = np.float32([*rng.normal(0, scale, (2, 500)), rng.uniform(-0.9, 0.9, 500)])
    compute_gradient = jax.jit(jax.grad(lambda x: cd.log_bvn_cdf(*x).sum()))
    with jax.enable_x64(True):
        expected = np.asarray(compute_gradient(np.float64(arguments)))
    with jax.enable_x64(False):
        errors = np.abs(np.asarray(compute_gradient(arguments)) - expected)
    assert (errors < 1e-4 * (1 + np.abs(expected).max(0))).all()
