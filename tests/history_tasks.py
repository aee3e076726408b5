"""Seeded tasks whose results must not depend on what the process computed before.

``python -m tests.history_tasks NAME SEED`` prints one task's result from a fresh process. A task
has the same shapes for every seed, and its data are above JAX's 1,024-byte hoisting threshold.
"""

import json
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import choice_dists as cd

ROW_COUNT = 300
COVARIATE = np.random.default_rng(0).normal(size=ROW_COUNT)


def make_ratings(seed):
    noise = np.random.default_rng(seed).logistic(size=ROW_COUNT)
    return pd.DataFrame({"x": COVARIATE, "y": np.digitize(seed * COVARIATE + noise, [-1, 1])})


def run_bootstrap(seed):
    fit = cd.fit_mle(cd.OrderedModel("y ~ x", make_ratings(seed)))
    return cd.diagnostics.bootstrap(fit, 20).draws.mean()


def run_jitted_helper(seed):
    offsets = np.random.default_rng(seed).normal(seed, 1, ROW_COUNT)

    def declare_model(y):
        mean = jax.jit(lambda value: value + offsets)(numpyro.sample("mean", dist.Normal(0, 9)))
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    fit = cd.fit_mle(declare_model, COVARIATE)
    return [*fit.params, *cd.diagnostics.bootstrap(fit, 20, kind="parametric").draws.mean()]


def run_probit(seed):
    noise = np.random.default_rng(seed).normal(size=ROW_COUNT)
    choices = np.where(COVARIATE / seed + noise > 0, "B", "A")
    data = pd.DataFrame({"choice": choices, "x_A": 0.0, "x_B": COVARIATE})
    fit = cd.fit_map(cd.ProbitModel("choice ~ x", data))
    return [*fit.params, *fit.predict().mean()]


def run_user_rule(seed):
    class DecayRule(cd.rules.Delta):
        def update(self, params, state, trial):
            state, extras = super().update(params, state, trial)
            return jax.tree.map(lambda value: value * (1 - 0.1 * seed), state), extras

    options = {"reward": ["pay1", "pay2"], "formulas": {"alpha": "1", "tau": "1"}}
    model = cd.LearningModel(DecayRule(), cd.tasks.reversal(4, 80), **options)
    data = model.simulate({"alpha.Intercept": 0.0, "tau.Intercept": 1.0}, seed=0)
    return cd.fit_map(cd.LearningModel(DecayRule(), data, **options)).params


TASKS = {
    "bootstrap": run_bootstrap,
    "jitted helper": run_jitted_helper,
    "probit": run_probit,
    "user rule": run_user_rule,
}


def run_task(name, seed):
    return [float(value) for value in TASKS[name](int(seed))]


if __name__ == "__main__":
    print(json.dumps(run_task(*sys.argv[1:])))
