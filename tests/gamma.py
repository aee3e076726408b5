"""The Gamma model, whose MLE has a known skewness and bias."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln

SAMPLE = np.random.default_rng(0).gamma(3, 0.5, 200)
STATISTICS = (200, np.log(SAMPLE).sum(), SAMPLE.sum())
TRUTH = {"shape": 3.0, "rate": 2.0}


def model(y):
    shape = numpyro.sample("shape", dist.HalfNormal(10))
    rate = numpyro.sample("rate", dist.HalfNormal(10))
    numpyro.deterministic("scale", 1 / rate)
    numpyro.deterministic("log_shape", jnp.log(shape))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Gamma(shape, rate), obs=y)


def loglik(theta, n, logs, total):
    shape, rate = theta
    return n * (shape * jnp.log(rate) - gammaln(shape)) + (shape - 1) * logs - rate * total


def summed(*statistics):
    theta = [numpyro.sample(name, dist.HalfNormal(10)) for name in TRUTH]
    numpyro.deterministic("scale", 1 / theta[1])
    numpyro.deterministic("log_shape", jnp.log(theta[0]))
    numpyro.factor("loglik", loglik(theta, *statistics))


def simulate(point, rng):
    shape, rate = (point["shape"], point["rate"]) if isinstance(point, dict) else point
    y = rng.gamma(shape, 1 / rate, 200)
    return 200, np.log(y).sum(), y.sum()
