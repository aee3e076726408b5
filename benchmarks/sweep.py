"""Time every public call on many shapes: ``python -m benchmarks.sweep [SHAPE ...]``.

Each shape has a fresh process. A call is timed twice, unless it is slow or does not apply.
"""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import matplotlib
import pandas as pd
from numpyro.infer import MCMC, NUTS

import choice_dists as cd
from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import in_fresh_process
from choice_dists import diagnostics

#: A call that takes longer than this is not repeated.
SLOW = 3
OF_BOTH = [
    *(diagnostics.summary, diagnostics.log_likelihoods, diagnostics.loo),
    *(diagnostics.predictive_check, diagnostics.individual_coefficients),
    *(diagnostics.shares, diagnostics.marginal_effects, diagnostics.elasticities),
    *(diagnostics.value_trace, diagnostics.natural_parameters),
]
PLOTS = [diagnostics.plot_calibration, diagnostics.plot_residuals, diagnostics.plot_value_trace]

Calls = Iterator[tuple[str, Callable[[], Any]]]


def _of_result(result: cd.Fit | cd.Posterior, shape: Shape, path: Path) -> Calls:
    """Yield the calls that take a fit or a posterior."""
    formula, first = not shape.args, result.params.index[0]
    newdata = (result.model.data,) if formula else shape.args
    yield "print", partial(repr, result)
    for name in ("predict", "simulate", "random_effects"):
        yield name, getattr(result, name)
    if formula:
        yield "predict 100 new rows", partial(result.predict, result.model.data.head(100))
    for function in OF_BOTH:
        yield function.__name__, partial(function, result)
    for plot in PLOTS:
        yield plot.__name__, lambda plot=plot: plot(result).canvas.draw()
    yield "willingness_to_pay", partial(diagnostics.willingness_to_pay, result, first)
    yield "derived", partial(diagnostics.derived, result, lambda params: params[first] ** 2)
    yield "heldout_loglik", partial(diagnostics.heldout_loglik, result, *newdata, conditional=False)
    yield "save", partial(cd.save, result, path)
    yield "load", partial(cd.load, path, None if formula else result.model)


def calls(shape: Shape, path: Path, results: dict[str, Any]) -> Calls:
    """Yield each call's name and function, given the ``results`` of those before it."""
    own = {"progress": False, "integrate": shape.integrate}
    yield "fit_mle", lambda: cd.fit_mle(shape.build(), *shape.args, **own)
    yield "fit_map", partial(cd.fit_map, model := shape.build(), *shape.args, **own)
    if fit := results.get("fit_mle"):
        yield from _of_result(fit, shape, path)
        yield "compare", partial(diagnostics.compare, [fit, fit])
        yield "wald_test", partial(diagnostics.wald_test, fit, fit.params.index[0])
        yield "derivatives", partial(diagnostics.derivatives, fit, order=2)
        for function in (diagnostics.skewness, diagnostics.profile):
            yield function.__name__, partial(function, fit)
        for study in (diagnostics.monte_carlo, diagnostics.bootstrap):
            yield f"{study.__name__} of 100", partial(study, fit, 100)
    yield "log_evidence", partial(diagnostics.log_evidence, results.get("fit_map"))
    yield "fit_each", partial(cd.fit_each, model)
    yield "prior_predictive", partial(cd.prior_predictive, model, *shape.args)
    yield "fit_nuts", partial(cd.fit_nuts, model, *shape.args, progress=False)
    if post := results.get("fit_nuts"):
        yield from ((f"posterior {name}", x) for name, x in _of_result(post, shape, path))
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=200)

    def run() -> Any:
        mcmc.run(jax.random.key(0), *shape.args)
        return jax.block_until_ready(mcmc.get_samples())

    yield "NumPyro's NUTS", run


def _timed(call: Callable[[], Any], limit: int) -> tuple[Any, float]:
    """Return a call's result and its seconds, which are infinite past the limit."""
    began = time.perf_counter()
    signal.alarm(limit)
    try:
        return call(), time.perf_counter() - began
    except KeyboardInterrupt:
        return None, float("inf")
    finally:
        signal.alarm(0)


def measure(name: str, only: str, limit: int) -> dict[str, str]:
    """Return the seconds of each call that applies to a shape, at first and then repeated."""
    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    cells, results = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for label, call in calls(SHAPES[name](), Path(folder, "fit.nc"), results):
            if re.search(only, label):
                with suppress(cd.ModelError):
                    results[label], first = _timed(call, limit)
                    times = [first, *([_timed(call, limit)[1]] if first < SLOW else [])]
                    cells[label] = " / ".join(
                        f"{x:.2f}" if x < limit else f"> {limit}" for x in times
                    )
    return cells


def main() -> None:
    """Print the time to import the package, and a table of the calls."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--only", default="", help="a pattern of the calls to time")
    parser.add_argument("--limit", type=int, default=60, help="seconds after which a call stops")
    options = parser.parse_args()
    for module in ("numpyro", "choice_dists"):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        print(f"Starting Python and importing {module}: {time.perf_counter() - began:.1f} s")
    columns = {}
    for name in options.shapes or SHAPES:
        columns[name] = in_fresh_process(measure, name, options.only, options.limit)
        print(name, columns[name], file=sys.stderr)
    table = pd.DataFrame(columns)
    table = table.fillna("") if len(table) > len(table.columns) else table.fillna("").T
    rows = [["", *table], ["---"] * (1 + table.shape[1]), *table.itertuples()]
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
