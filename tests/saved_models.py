"""The hand-written models of the files in tests/saved. Their densities must never change."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

import choice_dists as cd


def declare_noncentered(y):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    sd = numpyro.sample("sd", dist.HalfNormal(2))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    with numpyro.plate("group", y.shape[1]):
        z = numpyro.sample("z", dist.Normal())
    numpyro.sample("y", dist.Normal(mean + sd * z, noise), obs=y)


def make_handled_model():
    return handlers.substitute(
        handlers.condition(declare_noncentered, {"noise": 1.0}), {"mean": np.float64(2)}
    )


def make_outcomes():
    generator = np.random.default_rng(0)
    return generator.normal(size=(4, 5)) + generator.normal(1, 1.5, 5)


class HalvedUtilityRule(cd.rules.Delta):
    def log_probs(self, p, state, offered):
        return self.log_softmax(p, self.utility(p, state) / 2, offered)
