"""A result depends on its model and data alone: not on earlier calls, threads or later edits."""

import gc
import itertools
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from threadpoolctl import threadpool_info

import choice_dists as cd
from choice_dists.estimators.compilation import Workers
from tests.history_tasks import COVARIATE, TASKS, make_ratings, run_task

CASES = list(itertools.product(TASKS, (1, 2)))
GLOBAL_DATA = COVARIATE.copy()


def run_in_fresh_process(name, seed, **environment):
    command = [sys.executable, "-m", "tests.history_tasks", name, str(seed)]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | environment}
    return json.loads(subprocess.check_output(command, timeout=300, **options))


@pytest.fixture(scope="module")
def fresh_results():
    return {case: run_in_fresh_process(*case) for case in CASES}


@pytest.mark.slow
def test_shuffled_tasks_give_the_results_of_fresh_processes(fresh_results):
    rng = np.random.default_rng(0)
    for thread_count in (4, 1):
        cases = [CASES[index % len(CASES)] for index in rng.permutation(2 * len(CASES))]
        with ThreadPoolExecutor(thread_count) as executor:
            results = list(executor.map(run_task, *zip(*cases, strict=True)))
        for case, result in zip(cases, results, strict=True):
            assert_allclose(result, fresh_results[case], rtol=1e-7, err_msg=str(case))


def test_a_second_bootstrap_resamples_its_own_data():
    for slope in (1, 2):
        fit = cd.fit_mle(cd.OrderedModel("y ~ x", make_ratings(slope)))
        mean = cd.diagnostics.bootstrap(fit, 100).draws["x"].mean()
        assert mean == pytest.approx(fit.params["x"], abs=0.5 * fit.se["x"])


def declare_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 9)), 1), obs=y)


def test_threads_get_their_own_fits_and_restore_the_global_state():
    thread_limits = [library["num_threads"] for library in threadpool_info()]
    samples = [COVARIATE + shift for shift in range(12)]
    with ThreadPoolExecutor(4) as executor:
        fits = list(executor.map(partial(cd.fit_mle, declare_mean), samples))
    assert_allclose([fit.params["mean"] for fit in fits], np.mean(samples, 1), atol=1e-6)
    assert gc.isenabled()
    assert [library["num_threads"] for library in threadpool_info()] == thread_limits


def read_global_data():
    return GLOBAL_DATA


class ModelObject:
    def __init__(self, y):
        self.data = {"y": y}

    def __call__(self):
        declare_mean(self.data["y"])


@pytest.mark.parametrize(
    "source", ["argument", "closure", "global", "attribute", "method", "partial", "condition"]
)
def test_later_edits_of_the_data_do_not_reach_a_fit(source, monkeypatch):
    y = COVARIATE.copy()
    monkeypatch.setitem(globals(), "GLOBAL_DATA", y)
    arguments = {
        "argument": (declare_mean, y),
        "closure": (lambda: declare_mean(y),),
        "global": (lambda: declare_mean(read_global_data()),),
        "attribute": (ModelObject(y),),
        "method": (ModelObject(y).__call__,),
        "partial": (partial(declare_mean, y=y),),
        "condition": (numpyro.handlers.condition(declare_mean, {"y": y}), None),
    }[source]
    fit = cd.fit_mle(*arguments)
    y += 5
    interval = cd.diagnostics.profile(fit, "mean")[["lower", "upper"]]
    expected = stats.norm.interval(0.95, COVARIATE.mean(), len(y) ** -0.5)
    assert_allclose(interval.to_numpy()[0], expected, atol=1e-3)
    assert cd.fit_mle(*arguments).params["mean"] == pytest.approx(y.mean())


def test_later_edits_do_not_reach_a_posterior_or_a_formula_model():
    y, data = COVARIATE.copy(), make_ratings(1)
    posterior = cd.fit_nuts(declare_mean, y, chains=2, progress=False)
    model = cd.OrderedModel("y ~ x", data)
    y += 5
    data.loc[:, "x"] *= -1
    assert_allclose(posterior.idata["observed_data"]["y"], COVARIATE)
    assert_allclose(
        cd.fit_mle(model).params, cd.fit_mle(cd.OrderedModel("y ~ x", make_ratings(1))).params
    )


def test_a_fit_of_a_function_can_be_pickled():
    fit = pickle.loads(pickle.dumps(cd.fit_mle(declare_mean, COVARIATE)))
    assert cd.fit_mle(fit.model, *fit.args).params["mean"] == pytest.approx(COVARIATE.mean())


def test_a_prior_of_a_users_class_is_traced_for_each_fit():
    class ShiftedNormal(dist.Normal):
        shift = 0.0

        def log_prob(self, value):
            return super().log_prob(value - self.shift)

    def estimate_slope(prior):
        model = cd.OrderedModel("y ~ x", make_ratings(1), priors={"x": prior})
        return cd.fit_map(model).params["x"]

    for ShiftedNormal.shift in (0.0, 3.0):
        expected = estimate_slope(dist.Normal(ShiftedNormal.shift, 0.1))
        assert estimate_slope(ShiftedNormal(0.0, 0.1)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_jax_settings_do_not_change_results(name):
    settings = {"JAX_DEFAULT_PRNG_IMPL": "rbg", "JAX_NUMPY_RANK_PROMOTION": "raise"}
    assert_allclose(run_in_fresh_process(name, 1, **settings), run_task(name, 1), rtol=1e-7)


def test_workers_use_only_the_cores_that_the_process_may_run_on(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    with Workers() as workers:
        assert workers._max_workers == 3
        assert workers.submit(lambda: jax.numpy.zeros(1).dtype).result() == np.float64
