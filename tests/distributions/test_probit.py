import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide, log_likelihood
from numpyro.infer.util import log_density
from scipy import special

import choice_dists as cd
from tests import oracles

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
UTILITY, DESIGN = 0.7 * RNG.normal(size=(6, 3, 4)), RNG.normal(size=(6, 3, 4, 2))
SIGMA, OMEGA = oracles.random_covariance(RNG, 4), oracles.random_covariance(RNG, 2) / 2
CHOICES = RNG.integers(4, size=(6, 3))
AVAILABLE = (RNG.random((6, 3, 4)) < 0.7) | (np.arange(4) == CHOICES[..., None])

# Each family as a function of a slope, with choices for its batch of six.
FAMILIES = {
    "single": (lambda b, **kw: cd.MultinomialProbit(b * UTILITY[:, 0], SIGMA, **kw), CHOICES[:, 0]),
    "panel": (lambda b, **kw: cd.PanelProbit(b * UTILITY, DESIGN, OMEGA, SIGMA, **kw), CHOICES),
}
each_family = pytest.mark.parametrize(("make", "value"), FAMILIES.values(), ids=FAMILIES)
each_method = pytest.mark.parametrize(
    ("method", "cdf", "tolerance"),
    [("sj", oracles.solow_joe, 1e-8), ("ghk", oracles.normal_cdf, 4e-3)],
)


@each_method
def test_single_choices_match_the_stacked_cdf(method, cdf, tolerance):
    utility = np.where(AVAILABLE, UTILITY, np.nan)[:, 0]
    probit = cd.MultinomialProbit(utility, SIGMA, AVAILABLE[:, 0], approximation=method)
    expected = [
        oracles.panel_probability(u[:1], 0 * z[:1], OMEGA, SIGMA, y[:1], a[:1], cdf)
        for u, z, y, a in zip(UTILITY, DESIGN, CHOICES, AVAILABLE, strict=True)
    ]
    assert_allclose(np.exp(probit.log_prob(CHOICES[:, 0])), expected, rtol=tolerance)
    assert_allclose(probit.probs.sum(-1), 1)
    assert (probit.probs[~AVAILABLE[:, 0]] == 0).all()


@each_method
def test_unbalanced_panels_match_the_stacked_cdf(method, cdf, tolerance):
    observed = np.arange(3) < np.array([3, 3, 2, 1, 2, 3])[:, None]
    real = AVAILABLE & observed[..., None]

    def log_prob(utility, design, omega):
        options = {"approximation": method, "points": 4096}
        return cd.PanelProbit(
            utility, design, omega, SIGMA, AVAILABLE, observed, **options
        ).log_prob(CHOICES)

    padded = (np.where(real, UTILITY, np.nan), np.where(real[..., None], DESIGN, np.nan), OMEGA)
    expected = [
        oracles.panel_probability(u, z, OMEGA, SIGMA, y, a, cdf)
        for u, z, y, a in zip(
            UTILITY, DESIGN, np.where(observed, CHOICES, -1), AVAILABLE, strict=True
        )
    ]
    assert_allclose(np.exp(log_prob(*padded)), expected, rtol=tolerance)
    slopes = jax.grad(lambda *x: log_prob(*x).sum(), (0, 1, 2))(*padded)
    assert all(np.isfinite(slope).all() for slope in slopes)


def test_a_long_binary_panel_matches_quadrature():
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    y = (1.4 * x + rng.normal(size=300) > 0).astype(int)
    design = np.c_[0 * x, x][..., None]
    grid = np.linspace(-6, 6, 4001)
    logs = special.log_ndtr((2 * y - 1) * x * (0.5 + grid[:, None])).sum(1) - grid**2 / 2
    expected = special.logsumexp(logs) + np.log(0.003 / np.sqrt(2 * np.pi))
    assert_allclose(
        cd.PanelProbit(0.5 * design[..., 0], design, np.eye(1)).log_prob(y), expected, atol=2e-3
    )


def test_the_default_and_differenced_covariances():
    assert_allclose(cd.MultinomialProbit([0, 0.7]).log_prob(1), special.log_ndtr(0.7))
    difference = np.eye(4)[1:] - np.eye(4)[0]
    full, differenced = (
        cd.MultinomialProbit(UTILITY, s) for s in (SIGMA, difference @ SIGMA @ difference.T)
    )
    assert_allclose(differenced.log_prob(CHOICES), full.log_prob(CHOICES))


@pytest.mark.slow
def test_samples_have_the_stated_probabilities():
    available, observed = AVAILABLE[0], np.array([True, False, True])
    panel = cd.PanelProbit(UTILITY[0], DESIGN[0], OMEGA, SIGMA, available, observed)
    single = cd.MultinomialProbit(UTILITY[0, 0], SIGMA, available[0])
    outcomes = np.array([(i, -1, j) for i, j in itertools.product(range(4), repeat=2)])
    for probit, values in ((panel, outcomes), (single, np.arange(4))):
        draws = probit.sample(jax.random.key(0), (100_000,))
        shares = [(draws == value).reshape(len(draws), -1).all(1).mean() for value in values]
        assert_allclose(shares, np.exp(probit.log_prob(values)), atol=6e-3)


def test_replicates_average_to_more_points():
    make, value = FAMILIES["panel"]
    parts = [make(1.0, points=32, replicate=k).log_prob(value) for k in range(4)]
    assert_allclose(
        np.log(np.exp(parts).mean(0)), make(1.0, points=128).log_prob(value), rtol=1e-12
    )


def test_named_units_keep_their_scramble_when_reordered():
    forward, backward = (
        cd.MultinomialProbit(UTILITY[::s, 0], SIGMA, units=np.arange(6)[::s]).log_prob(
            CHOICES[::s, 0]
        )
        for s in (1, -1)
    )
    assert_allclose(forward, backward[::-1], rtol=1e-13)


@each_family
def test_shapes_jit_and_gradients(make, value):
    probit = make(1.0, points=32)
    assert probit.batch_shape == (6,)
    draws = probit.expand((2, 6)).sample(jax.random.key(0), (5,))
    assert draws.shape == (5, 2, *value.shape)
    assert probit.support(draws).all()
    assert probit.log_prob(draws).shape == (5, 2, 6)
    assert_allclose(jax.jit(lambda d: d.log_prob(value))(probit), probit.log_prob(value))
    total = jax.jit(lambda b: make(b[0], points=32).log_prob(value).sum())
    assert_allclose(
        jax.grad(total)(np.ones(1)), oracles.central_difference(total, np.ones(1)), rtol=1e-6
    )


@each_family
def test_two_derivatives_pooled_over_chunks_are_those_of_the_values(make, value):
    def logs(b):
        return make(b[0], points=64).log_prob(value)

    slopes = jax.value_and_grad(lambda b: logs(b) @ np.arange(1, 7))
    both = jax.jit(lambda b: jax.jvp(slopes, (b,), (np.ones(1),)))
    (_, first), (_, second) = both(np.ones(1))
    expected = oracles.central_difference(lambda b: np.hstack(both(b)[0]), np.ones(1))
    assert_allclose([np.hstack([first, second])], expected, rtol=1e-6)


@each_family
@pytest.mark.parametrize("method", ["sj", "ghk"])
def test_float32_stays_finite(make, value, method):
    with jax.enable_x64(False):
        total = jax.value_and_grad(
            lambda b: make(b, approximation=method, points=32).log_prob(value).sum()
        )
        results = jax.jit(jax.vmap(total))(jnp.array([0.0, 1.0, 10.0, 100.0]))
    assert all(x.dtype == np.float32 and np.isfinite(x).all() for x in results)


@pytest.mark.slow
@each_family
def test_plates_masks_predictive_log_likelihood_and_svi(make, value):
    mask = np.arange(6) != 2

    def model(y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        with numpyro.plate("deciders", 6), numpyro.handlers.mask(mask=mask):
            numpyro.sample("y", make(slope, approximation="sj"), obs=y)

    key, slopes = jax.random.key(0), np.linspace(-3, 3, 121)
    assert Predictive(model, num_samples=3)(key)["y"].shape == (3, *value.shape)
    pointwise = log_likelihood(model, {"slope": slopes}, value)["y"]
    assert_allclose(pointwise[80], mask * make(1.0, approximation="sj").log_prob(value))
    svi = SVI(model, autoguide.AutoDelta(model), numpyro.optim.Adam(0.05), Trace_ELBO())
    mode = svi.run(key, 300, value, progress_bar=False).params["slope_auto_loc"]
    assert_allclose(mode, slopes[np.argmax(pointwise.sum(1) - slopes**2 / 2)], atol=0.05)


def test_a_very_uneven_panel_is_split_by_length_with_the_same_values():
    rng = np.random.default_rng(0)
    x, lengths = rng.normal(size=(60, 40, 3)), rng.permutation(40 // np.arange(1, 61))
    choices = np.where(np.arange(40) < lengths[:, None], rng.integers(3, size=(60, 40)), -1)
    panel = cd.PanelProbit(x, x[..., None], np.eye(1), points=512)
    assert len(panel._by_length(choices, (60,))) > 1
    split, padded = jax.jit(lambda: panel.log_prob(choices))(), jax.jit(panel.log_prob)(choices)
    assert_allclose(split, padded, rtol=1e-10, atol=1e-12)


def test_inside_scan():
    def model():
        def step(carry, data):
            numpyro.sample(
                "y", cd.MultinomialProbit(data[0], SIGMA, approximation="sj"), obs=data[1]
            )
            return carry, None

        scan(step, 0, (UTILITY, CHOICES))

    expected = cd.MultinomialProbit(UTILITY, SIGMA, approximation="sj").log_prob(CHOICES).sum()
    assert_allclose(log_density(model, (), {}, {})[0], expected)


def test_invalid_arguments_and_values():
    with pytest.raises(ValueError, match="covariance"):
        cd.MultinomialProbit(np.zeros(2), [[1, 2], [2, 1]])
    with pytest.raises(cd.ModelError, match="covariance must have shape"):
        cd.MultinomialProbit(np.zeros(4), np.eye(2))
    with pytest.raises(cd.ModelError, match="must have shapes"):
        cd.PanelProbit(UTILITY, DESIGN, np.eye(3))
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert (cd.MultinomialProbit(np.zeros(3)).log_prob(np.array([-1, 3])) == -np.inf).all()


@pytest.mark.parametrize("alternatives", [2, 4, 12, 60])
def test_quadrature_matches_a_fine_grid(alternatives):
    rng = np.random.default_rng(alternatives)
    utility = rng.normal(size=(8, alternatives)) * np.repeat([0.01, 0.5, 2, 8], 2)[:, None]
    choices = np.where(np.arange(8) % 2, utility.argmax(1), utility.argmin(1))
    available = (rng.random(utility.shape) < 0.8) | (np.arange(alternatives) == choices[:, None])

    def log_prob(utility):
        masked = jnp.where(available, utility, jnp.nan)
        probit = cd.MultinomialProbit(masked, available=available, approximation="quadrature")
        return probit.log_prob(choices)

    def expected(utility):
        return np.array(
            list(map(oracles.iid_log_probability, utility, choices, available, strict=True))
        )

    assert_allclose(log_prob(utility), expected(utility), atol=2e-7, rtol=0)
    step = 1e-4 * rng.normal(size=utility.shape)
    slopes = (expected(utility + step) - expected(utility - step)) / 2
    found = jax.grad(lambda x: log_prob(x).sum())(utility)
    assert_allclose((found * step).sum(1), slopes, rtol=1e-5, atol=1e-10)


@pytest.mark.parametrize("family", ["single", "panel", "quadrature", "three alternatives"])
def test_float32_gradients_match_float64_at_huge_utilities(family):
    def by_quadrature(b):
        return cd.MultinomialProbit(b * UTILITY[:, 0], approximation="quadrature")

    def among_three(b):
        return cd.MultinomialProbit(b * UTILITY[:, 0, :3], np.eye(3) + 0.3 * np.diag([0, 1, 2]))

    others = {
        "quadrature": (by_quadrature, CHOICES[:, 0]),
        "three alternatives": (among_three, CHOICES[:, 0] % 3),
    }
    make, value = (FAMILIES | others)[family]

    def slopes():
        slope = jax.jit(jax.grad(lambda b: make(b).log_prob(value.copy()).sum()))
        return [float(slope(size)) for size in (1e2, 1e4)]

    expected = slopes()
    with jax.enable_x64(False):
        assert_allclose(slopes(), expected, rtol=1e-3)


def test_quadrature_is_refused_where_it_would_be_wrong():
    with pytest.raises(cd.ModelError, match="independent errors"):
        cd.MultinomialProbit(UTILITY[:, 0], SIGMA, approximation="quadrature")
    with pytest.raises(cd.ModelError, match="approximation"):
        cd.PanelProbit(UTILITY, DESIGN, OMEGA, approximation="quadrature")
    model = cd.ProbitModel("choice ~ price | 0", cd.datasets.load_train(), id="id", random="price")
    with pytest.raises(cd.ModelError, match="no random coefficients"):
        model(approximation="quadrature")


def test_singular_errors_match_simulated_choices_and_indefinite_ones_give_nan():
    rng = np.random.default_rng(0)
    loadings, utility = rng.normal(size=(30, 5, 1)), rng.normal(size=(30, 5)) / 2
    best = (utility[..., None] + loadings * rng.normal(size=100_000)).argmax(1)
    shares = (best[:, None] == np.arange(5)[:, None]).mean(-1)
    make = partial(cd.MultinomialProbit, utility, points=1024, validate_args=False)
    assert_allclose(make(loadings @ loadings.mT).probs, shares, atol=0.01)
    assert np.isnan(make(loadings @ loadings.mT - 0.01 * np.eye(5)).probs).all()
