"""Every prior of NumPyro's own is saved as data, and has the same density when it is loaded."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints, transforms

import choice_dists as cd
from choice_dists.core import codec
from choice_dists.storage.records import KINDS

MATRIX = np.array([[1.0, 0.3], [0.3, 1.0]])
CHOLESKY = np.linalg.cholesky(MATRIX)
WEIGHTS, PAIR = np.array([0.3, 0.7]), np.array([0.5, 2.0])

ARGUMENTS = {
    (1.5,): "Chi2 Exponential HalfCauchy HalfNormal",
    (0.6, 2.5): "Beta BetaProportion Cauchy Gamma Gompertz Gumbel InverseGamma Kumaraswamy Laplace "
    "Levy Logistic LogNormal LogUniform Normal Pareto SoftLaplace Uniform VonMises Weibull "
    "RelaxedBernoulliLogits",
    (0.4, 1.5, 0.7): "AsymmetricLaplace AsymmetricLaplaceQuantile Dagum StudentT HurdleGamma "
    "HurdleLogNormal",
    (3, 2.0): "LKJ LKJCholesky",
    (): "TruncatedPolyaGamma",
}


def transform_normal(*steps, shape=()):
    return dist.TransformedDistribution(dist.Normal(np.zeros(shape), 2.0), list(steps))


COMMON_PRIORS = {
    "masked": lambda: dist.Normal(0, 2).mask(False),
    "improper": lambda: dist.ImproperUniform(constraints.real, (), ()),
    "improper positive": lambda: dist.ImproperUniform(constraints.positive, (), ()),
    "improper ordered": lambda: dist.ImproperUniform(constraints.ordered_vector, (), (4,)),
    "mixture": lambda: dist.Mixture(dist.Categorical(WEIGHTS), dist.Normal(PAIR, 1.0)),
    "general mixture": lambda: dist.Mixture(
        dist.Categorical(logits=PAIR), [dist.Normal(0, 1), dist.StudentT(3, 0, 2)]
    ),
}
OTHER_PRIORS = {
    **{
        name: lambda name=name, arguments=arguments: getattr(dist, name)(*arguments)
        for arguments, names in ARGUMENTS.items()
        for name in names.split()
    },
    **{
        f"{name} by {key}": lambda name=name, key=key: getattr(dist, name)(4.0, **{key: MATRIX})
        for name in ("Wishart", "WishartCholesky", "InverseWishart", "InverseWishartCholesky")
        for key in ("scale_matrix", "rate_matrix")
    },
    "array mask": lambda: dist.Normal(PAIR, 2).mask(np.array([True, False])),
    "improper interval": lambda: dist.ImproperUniform(constraints.interval(-1, 3.0), (), ()),
    "improper bound": lambda: dist.ImproperUniform(constraints.greater_than(-1.0), (), ()),
    "improper correlation": lambda: dist.ImproperUniform(constraints.corr_matrix, (), (3, 3)),
    "improper vector": lambda: dist.ImproperUniform(constraints.positive, (), (3,)),
    "mixture with a support": lambda: dist.MixtureGeneral(
        dist.Categorical(WEIGHTS), [dist.Normal(), dist.Laplace()], support=constraints.real
    ),
    "folded": lambda: dist.FoldedDistribution(dist.StudentT(3, 0, 2)),
    "left truncated": lambda: dist.TruncatedNormal(0.5, 2, low=0),
    "right truncated": lambda: dist.TruncatedCauchy(0.5, 2, high=3),
    "truncated": lambda: dist.TruncatedDistribution(dist.Laplace(0, 1), -1, 2),
    "truncated gamma": lambda: dist.TwoSidedTruncatedGamma(dist.Gamma(2, 1), 0.1, 4),
    "left truncated gamma": lambda: dist.LeftTruncatedGamma(dist.Gamma(2, 1), 0.1),
    "power law": lambda: dist.DoublyTruncatedPowerLaw(-2.0, 0.5, 4.0),
    "lower power law": lambda: dist.LowerTruncatedPowerLaw(-2.0, 0.5),
    "censored": lambda: dist.LeftCensoredDistribution(dist.Normal(), False),
    "interval censored": lambda: dist.IntervalCensoredDistribution(dist.Normal(), False, True),
    "cvine": lambda: dist.LKJ(3, 2.0, "cvine"),
    "expanded": lambda: dist.Normal(0, 2).expand([3]).to_event(1),
    "dirichlet": lambda: dist.Dirichlet(PAIR),
    "multivariate normal": lambda: dist.MultivariateNormal(PAIR, precision_matrix=MATRIX),
    "multivariate t": lambda: dist.MultivariateStudentT(4, PAIR, CHOLESKY),
    "low rank": lambda: dist.LowRankMultivariateNormal(PAIR, CHOLESKY[:, :1], PAIR),
    "matrix normal": lambda: dist.MatrixNormal(MATRIX, CHOLESKY, CHOLESKY),
    "random walk": lambda: dist.GaussianRandomWalk(2.0, 3),
    "state space": lambda: dist.GaussianStateSpace(3, MATRIX / 2, MATRIX),
    "zero sum": lambda: dist.ZeroSumNormal(2.0, (3,)),
    "circulant": lambda: dist.CirculantNormal(np.zeros(3), np.array([1, 0.2, 0.2])),
    "copula": lambda: dist.GaussianCopula(dist.Normal(1, 2), MATRIX),
    "beta copula": lambda: dist.GaussianCopulaBeta(PAIR, PAIR, MATRIX),
    "ordered": lambda: transform_normal(transforms.OrderedTransform(), shape=4),
    "softplus": lambda: transform_normal(transforms.SoftplusTransform()),
    "interval": lambda: transform_normal(transforms.biject_to(constraints.interval(-1, 3))),
    "exponential": lambda: transform_normal(
        transforms.ExpTransform(), transforms.PowerTransform(2)
    ),
    "inverse": lambda: dist.TransformedDistribution(
        dist.Gamma(2, 1), transforms.ExpTransform().inv
    ),
    "negated": lambda: dist.TransformedDistribution(
        dist.LogNormal(), transforms.AffineTransform(0, -1, domain=constraints.positive)
    ),
    "induced dirichlet": lambda: dist.TransformedDistribution(
        dist.Dirichlet(np.ones(4)), transforms.SimplexToOrderedTransform(0.5)
    ),
    "reshaped": lambda: transform_normal(transforms.ReshapeTransform((2, 2), (4,)), shape=4),
}
PRIORS = COMMON_PRIORS | OTHER_PRIORS


@pytest.mark.parametrize(
    "name", [*COMMON_PRIORS, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_PRIORS)]
)
def test_decoded_prior_has_the_same_density(name):
    prior = PRIORS[name]()  # In float32, as a user builds it.
    with jax.enable_x64(True):
        text = json.dumps(codec.encode(prior, arrays := [], KINDS))
        decoded = codec.decode(json.loads(text), arrays, KINDS)
        assert type(decoded) is type(prior) and decoded.shape() == prior.shape()
        assert repr(decoded.support) == repr(prior.support)
        shape = (2,) if name == "interval censored" else prior.shape()
        value = prior.support.feasible_like(jnp.zeros(shape))
        assert_allclose(decoded.log_prob(value), prior.log_prob(value), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_fit_with_masked_improper_and_mixture_priors_is_reloaded(tmp_path):
    priors = {
        "temp[T.warm]": PRIORS["masked"](),
        "contact[T.yes]": PRIORS["general mixture"](),
        "scale.temp[T.warm]": PRIORS["mixture"](),
        "scale.contact[T.yes]": PRIORS["improper"](),
        "threshold": PRIORS["improper ordered"](),
    }
    wine = cd.datasets.load_wine()
    model = cd.OrderedModel("rating ~ temp + contact", wine, scale="temp + contact", priors=priors)
    cd.save(fit := cd.fit_map(model), tmp_path / "fit.nc")
    loaded = cd.load(tmp_path / "fit.nc")
    assert repr(loaded.model) == repr(model)
    assert_allclose(cd.fit_map(loaded.model).params, fit.params, atol=1e-6)
