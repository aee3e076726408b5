"""The compiled code of a model in blocks.

It comes in two stages, which compile side by side: from a position to the model's values, which is
tiny, and from the values to each term's log-likelihood and score.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from choice_dists.core.precision import fresh
from choice_dists.core.protocol import Terms
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import Kernel, Workers, kernel, tracing
from choice_dists.estimators.deadline import check_deadline
from choice_dists.estimators.devices import Devices
from choice_dists.estimators.objective import Request
from choice_dists.estimators.summed import Halves, Origin
from choice_dists.numerics.arrays import at, put, stored
from choice_dists.numerics.normal import log_density


class _Mapped(NamedTuple):
    """What follows from a position without any data."""

    values: Any
    reported: Any
    log_prior: Any


@kernel()
def _survey(parameters: Callable) -> tuple[sites.Static, Any]:
    trace, (values, _) = sites.survey(parameters)
    return sites.Static(sites.Layout.of(trace)), values


@kernel(static=2, quickly=True)
def _map(layout: sites.Layout, prior: sites.Prior, parameters: Callable, position: Array) -> Any:
    def mapped(position: Array) -> tuple[_Mapped, Any]:
        trace, (values, reported) = sites.run(parameters, layout, position)
        result = _Mapped(values, reported, sites.log_prior(trace, layout, position, prior))
        return result, (result, {site.name: trace[site.name]["value"] for site in layout.sites})

    return jax.jacfwd(mapped, has_aux=True)(position)


def count_rows(data: Any) -> int:
    """Return a block's number of rows."""
    return len(jax.tree.leaves(data)[0])


def copied(values: Any, data: Any) -> Any:
    """Give each of a block's rows its own copy of the values."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count_rows(data), *x.shape)), values)


def _scored(function: Callable, values: Any, data: Any) -> tuple[Any, Array]:
    """Return a function's second result, and the slopes (rows, F) of its first in the values."""
    rows = count_rows(data)
    _, pullback, result = jax.vjp(function, copied(values, data), has_aux=True)
    slopes = [x.reshape(rows, -1) for x in jax.tree.leaves(pullback(jnp.ones(rows)))]
    return result, jnp.hstack(stored(slopes))


@kernel(static=2)
def scored_terms(log_prob: Callable, devices: Devices, *arguments: Any) -> Any:
    """Return a block's terms (B,) and their slopes (B, F), given values, data and a replicate."""

    def terms(values: Any, data: Any, replicate: Array) -> Any:
        return _scored(lambda copies: (log_prob(copies, data, replicate),) * 2, values, data)

    return devices.by_rows(terms, (None, 0, None), 0)(*arguments)


@kernel(static=2)
def bare_terms(log_prob: Callable, devices: Devices, *arguments: Any) -> Any:
    """Return `scored_terms` with no slopes (B, 0)."""

    def terms(values: Any, data: Any, replicate: Array) -> Any:
        return log_prob(copied(values, data), data, replicate), jnp.zeros((count_rows(data), 0))

    return devices.by_rows(terms, (None, 0, None), 0)(*arguments)


@kernel(static=2)
def total_hessian(log_prob: Callable, _: Devices, values: Any, data: Any, weights: Array) -> Any:
    """Return the gradient (F,) and the Hessian (F, F) of a block's total, in the values."""
    flat, unflatten = ravel_pytree(values)
    pieces = jax.tree.map(lambda x: x.reshape(8, len(x) // 8, *x.shape[1:]), (data, weights))

    def piece(rows: Any) -> tuple[Array, Array]:
        slope = jax.grad(lambda x: rows[1] @ log_prob(unflatten(x), rows[0], 0))
        return jax.jacfwd(lambda x: (slope(x),) * 2, has_aux=True)(flat)[::-1]

    # The tangents of a whole block would not fit in the cache.
    return tuple(x.sum(0) for x in lax.map(piece, pieces))


def _at_nodes(conditional: Callable, values: Any, data: Any, nodes: Array, count: Array) -> Any:
    """Return the log joint (R G, B) at nodes (R, G, d, B), and its slopes (R G, B, F + d).

    The first ``count`` of the R rounds are made, each with G copies of the rows side by side.
    """
    rounds, abreast, size, rows = nodes.shape
    data = jax.tree.map(lambda x: jnp.concatenate([x] * abreast), data)
    nodes = nodes.swapaxes(1, 2).reshape(rounds, size, -1)

    def probe(node: Array) -> tuple[Array, Array]:
        def joint(copies: Any) -> tuple[Array, Array]:
            effects = node + copies[1].T
            return (conditional(copies[0], data)(effects) + log_density(effects).sum(0),) * 2

        return _scored(joint, (values, jnp.zeros(len(node))), data)

    def fill(k: Array, results: Any) -> Any:
        return jax.tree.map(lambda x, new: put(x, k, new), results, probe(at(nodes, k)))

    width = ravel_pytree(values)[0].size + size
    blank = jnp.zeros(nodes[:, 0].shape), jnp.zeros((*nodes[:, 0].shape, width))
    logs, slopes = lax.fori_loop(0, count, fill, blank)
    return logs.reshape(-1, rows), slopes.reshape(-1, rows, width)


@kernel(static=2)
def probe_nodes(conditional: Callable, devices: Devices, *arguments: Any) -> Any:
    """Run `_at_nodes` on the devices."""
    return devices.by_rows(partial(_at_nodes, conditional), (None, 0, 3, None), 1)(*arguments)


class Stages:
    """Both stages of a described model's code."""

    def __init__(self, terms: Terms, request: Request, workers: Workers) -> None:
        parameters = jax.device_put(fresh(terms.parameters))
        with tracing():
            static, self._values = _survey.bound(parameters).eval_shape(parameters)
        self.layout: sites.Layout = static.value
        self.workers, self.devices = workers, Devices.local(request.sharded)
        self.halves = Halves()
        self._code: dict[Any, Future] = {}
        # This is the quickest to trace, so it can compile while the others are traced.
        lowered = _map.lower(
            self.layout, request.prior, parameters, np.zeros(len(self.layout.bounded))
        )
        code = workers.submit(lowered.compile)
        self._map = lru_cache(maxsize=4)(lambda key: code.result()(parameters, np.frombuffer(key)))
        self._origin = lru_cache(maxsize=4)(self._find_origin)

    def map(self, position: np.ndarray) -> tuple[_Mapped, _Mapped, Any]:
        """Return what follows from a position, its slopes, and the sites' values."""
        slopes, (mapped, site_values) = self._map(position.tobytes())
        return mapped, slopes, site_values

    def spread(self, position: np.ndarray) -> Callable:
        """Return a threaded ``map``, having run the first stage once for all the threads."""
        self.map(position)
        return lambda f, *x: (map if len(x[0]) == 1 else self.workers.map)(f, *x)

    def origin(self, position: np.ndarray) -> Origin:
        """Return the prior and the values' Jacobian."""
        return self._origin(position.tobytes())

    def _find_origin(self, key: bytes) -> Origin:
        mapped, slopes, _ = self.map(position := np.frombuffer(key))
        chain = np.vstack(
            [np.reshape(np.asarray(x), (-1, len(position))) for x in jax.tree.leaves(slopes.values)]
        )
        return Origin(float(mapped.log_prior), np.asarray(slopes.log_prior), chain)

    def report(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reported parameters (k,) and their Jacobian (k, P)."""
        mapped, slopes, _ = self.map(position)
        return np.asarray(mapped.reported), np.asarray(slopes.reported)

    def bind(self, code: Kernel, function: Callable, data: Any, *examples: Any) -> Callable:
        """Start compiling a kernel for a block; return it as a function of the position."""
        key = (code, function, *(x.shape for x in jax.tree.leaves(data)))
        if key not in self._code:
            # Tracing holds the GIL and compiling does not, so only the latter is handed off.
            lowered = code.lower(function, self.devices, self._values, data, *examples)
            self._code[key] = self.workers.submit(lowered.compile)

        def call(position: np.ndarray, *arguments: Any) -> Any:
            check_deadline()
            result = self._code[key].result()(self.map(position)[0].values, data, *arguments)
            return jax.tree.map(np.asarray, result)

        return call
