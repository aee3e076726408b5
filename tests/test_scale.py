import gc
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from choice_dists.estimators import compilation
from tests import sharded_host

ROOT = Path(__file__).parents[1]


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # Hosts cannot share one GPU, and its driver does not load under a cap on memory.
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes)


def test_two_processes_give_the_single_process_fits(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hosts = [start("-m", "tests.sharded_host", port, rank, tmp_path) for rank in range(2)]
    try:
        whole = {name: fit(rows) for name, (fit, rows) in sharded_host.cases().items()}
        errors = [host.communicate(timeout=300)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], errors
    for name, expected in whole.items():
        first, second = (cd.load(tmp_path / f"{name}{rank}.nc") for rank in range(2))
        assert first.params.equals(second.params) and first.cov.equals(second.cov)
        assert len(first.model.data) + len(second.model.data) == len(expected.model.data)
        assert_allclose((first.params - expected.params) / expected.se, 0, atol=2e-3)
        assert_allclose(first.se, expected.se, rtol=2e-3)
        assert_allclose([first.loglik, first.clbic], [expected.loglik, expected.clbic], rtol=1e-4)
        own = expected.predict(second.model.data)
        assert_allclose(second.predict(), own, atol=1e-3)
        with pytest.raises(cd.ModelError, match="spanned hosts"):
            cd.diagnostics.profile(first)
    effects = cd.load(tmp_path / "learner0.nc").random_effects().sort_index()
    assert_allclose(effects, whole["learner"].random_effects(), atol=2e-3)


def test_code_that_is_long_unused_is_dropped():
    double = compilation.kernel()(lambda x: 2 * x)
    assert double(np.ones(1)) == 2
    first = weakref.ref(double.bound(np.ones(1)))
    for size in range(2, 200):
        double.bound(np.ones(size))
    gc.collect()
    assert first() is None


def test_problems_past_the_limits_are_refused_within_a_cap_on_memory_and_time():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import numpy as np, pandas as pd, pytest, choice_dists as cd
from benchmarks import data

def probit(deciders, occasions, **options):
    frame = data.probit(0, deciders, occasions, 3, 2)
    return cd.ProbitModel("choice ~ x1 + x2", frame, id="id", random="x1", **options)

rows = data.ordered(0, 4000, 10, 1.0).assign(item=np.arange(40_000) % 3001)
slopes = cd.OrderedModel("y ~ x1 + (x1 + x2 + x3 | id)", rows[:1000])
for remedy, call in {
    "approximation='auto'": lambda: probit(5, 200, approximation="sj"),
    "criterion='AC'": lambda: probit(2, 11_000),
    "FP would need": lambda: probit(20, 10_000, criterion="FP"),
    "points must be": lambda: probit(20, 3, points=10**6),
    "integration='importance'": lambda: cd.fit_mle(slopes, nodes=20),
    "fit_nuts": lambda: cd.fit_mle(cd.OrderedModel("y ~ x1 + (1 | id) + (1 | item)", rows)),
    "qcut": lambda: cd.OrderedModel("x2 ~ x1", rows),
    "random effect": lambda: cd.OrderedModel("y ~ C(id)", rows),
    "errors='diagonal'": lambda: cd.ProbitModel(
        "chosen ~ x1 | 0",
        rows.assign(item=rows.index % 200, trip=rows.index // 200).eval("chosen = item == 0"),
        occasion="trip",
        alternative="item",
    ),
}.items():
    with pytest.raises(cd.ModelError, match=remedy):
        call()
"""
    errors = (process := start("-c", code)).communicate()[1]
    assert process.returncode == 0, errors


@pytest.mark.slow
def test_memory_levels_off_over_two_hundred_models():
    code = """
import choice_dists as cd
from benchmarks import data
from benchmarks.timing import peak_memory
import numpyro
choices, rows = data.probit(0, 600, 1, 3, 0), data.ordered(0, 100, 10, 1.0)
for k in range(200):
    terms, size = " + ".join(f"x{j + 1}" for j in range(k % 4 + 1)), 300 + k
    if k % 5 == 0:
        cd.fit_mle(cd.ProbitModel(f"choice ~ {terms}", choices[:size], errors="iid")).predict()
    elif k % 5 == 1:
        y, normal = rows["x1"][:size].to_numpy(), numpyro.distributions.Normal
        cd.fit_mle(lambda: numpyro.sample("y", normal(numpyro.param("mean", 0.0), size), obs=y))
    else:
        model = cd.OrderedModel(f"y ~ {terms}" + " + (1 | id)" * (k % 5 == 2), rows[: 2 * size])
        cd.fit_mle(model).predict()
    print(peak_memory())
"""
    memory = np.array(start("-c", code).communicate()[0].split(), float)
    print(memory[::20], memory[-1])
    assert memory[199] - memory[99] < 0.1 and memory[199] < 2


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["fit_mle", "fit_nuts"])
def test_an_interrupt_stops_a_long_fit(estimator):
    code = f"""
import choice_dists as cd
from benchmarks.cases import CASES
model = CASES["ten_alternatives"].model(CASES["ten_alternatives"].data(1))
print(flush=True)
cd.{estimator}(model)
"""
    process = start("-c", code)
    process.stdout.readline()
    time.sleep(15)
    os.kill(process.pid, signal.SIGINT)
    began = time.perf_counter()
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    print(f"It stopped in {time.perf_counter() - began:.1f} s")
