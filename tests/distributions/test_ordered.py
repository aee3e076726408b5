import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive, log_likelihood
from scipy import stats

import choice_dists as cd

pytestmark = pytest.mark.usefixtures("float64")

CUTS = np.array([-1.0, 0.2, 0.21, 2.0])
# Each link's CDF and survival function.
LINKS = {
    "probit": (mp.ncdf, lambda x: mp.ncdf(-x)),
    "logit": (lambda x: 1 / (1 + mp.exp(-x)), lambda x: 1 / (1 + mp.exp(x))),
    "cloglog": (lambda x: -mp.expm1(-mp.exp(x)), lambda x: mp.exp(-mp.exp(x))),
}


@pytest.mark.parametrize("link", LINKS)
@mp.workdps(50)
def test_values_and_gradients_match_mpmath_far_into_both_tails(link):
    def exact(predictor, k):
        low, high = ((x - predictor) / mp.mpf(0.8) for x in np.r_[-1e9, CUTS, 1e9][k : k + 2])
        cdf, survival = LINKS[link]
        if k in (0, 4):
            return mp.log(survival(low) if k else cdf(high))
        return mp.log(survival(low) - survival(high) if low > 0 else cdf(high) - cdf(low))

    function = jax.jit(
        jax.value_and_grad(lambda x, k: cd.Ordered(x, CUTS, 0.8, cdf=link).log_prob(k))
    )
    for predictor in (-40.0, -7.0, -1.0, 0.205, 3.0, 40.0):
        for k in range(5):
            expected = exact(mp.mpf(predictor), k), mp.diff(lambda x, k=k: exact(x, k), predictor)
            assert_allclose(
                function(predictor, k), np.array(expected, float), rtol=1e-9, atol=1e-11
            )


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("x64", [True, False])
def test_everything_stays_finite(link, x64):
    def log_prob(predictor, cuts, scale):
        return cd.Ordered(predictor[:, None], cuts, scale, cdf=link).log_prob(jnp.arange(5)).sum()

    with jax.enable_x64(x64):
        arguments = (jnp.array([-1e3, -40, -20, 0, 20, 40, 1e3]), jnp.array(CUTS.tolist()), 1.0)
        value, slopes = jax.value_and_grad(log_prob, (0, 1, 2))(*arguments)
    assert all(np.isfinite(x).all() for x in (value, *slopes))


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_probs_keep_the_relative_accuracy_of_log_prob(link, float64):
    ordered = cd.Ordered(np.linspace(-25, 25, 41), np.array([-2, -0.1, 0.0, 3.0]), 1.5, cdf=link)
    logs = ordered.log_prob(np.arange(5)[:, None])
    assert_allclose(ordered.probs.T, np.exp(logs), rtol=1e-10, atol=1e-300)


def test_any_cdf_two_categories_and_labelled_probabilities():
    cauchit = cd.Ordered(np.array([0.3, -2]), [-1, 1], 2.0, cdf=dist.Cauchy().cdf)
    below = stats.cauchy.cdf([[-1], [1]], [0.3, -2], 2)
    probabilities = cauchit.probabilities([-2, 0, 5])
    assert list(probabilities) == [-2, 0, 5]
    assert_allclose(list(probabilities.values()), [below[0], below[1] - below[0], 1 - below[1]])
    assert_allclose(cd.OrderedProbit(0.5, [0.0]).probs, stats.norm.cdf([-0.5, 0.5]))
    assert_allclose(cd.cutpoints([0, 1], [0.5, 2]), [[0, 0.5, 2.5], [1, 1.5, 3.5]])
    assert_allclose(cd.cutpoints(3.0, np.zeros(0)), [3])


@pytest.mark.parametrize("family", [cd.OrderedProbit, cd.OrderedLogit])
def test_as_a_numpyro_distribution(family):
    predictor = np.array([-1.0, 0.0, 2.0])
    distribution = family(predictor, CUTS, 1.5)
    draws = distribution.sample(jax.random.key(0), (50_000,))
    assert_allclose(np.eye(5)[draws].mean(0), distribution.probs, atol=0.01)
    assert_allclose(
        jax.jit(lambda d: d.log_prob(draws[0]))(distribution), distribution.log_prob(draws[0])
    )

    def model(y=None):
        with numpyro.plate("rows", 3):
            numpyro.sample("y", family(numpyro.param("slope", 1.0) * predictor, CUTS, 1.5), obs=y)

    assert Predictive(model, num_samples=4)(jax.random.key(0))["y"].shape == (4, 3)
    pointwise = log_likelihood(model, {"slope": np.ones(1)}, draws[0])["y"]
    assert_allclose(pointwise[0], distribution.log_prob(draws[0]))


def test_bad_cutpoints_are_named():
    with pytest.raises(cd.ModelError, match="must increase"):
        cd.OrderedLogit(0.0, [1.0, 1.0])
    with pytest.raises(cd.ModelError, match="two or more categories"):
        cd.OrderedLogit(0.0, [])
    with pytest.raises(cd.ModelError, match="make 3 categories"):
        cd.OrderedLogit(0.0, [0, 1]).probabilities([1, 2])
