"""A likelihood's blocks as one differentiable sum, which runs inside the sampler's loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from choice_dists.core.protocol import Block, Likelihood
from choice_dists.estimators.stages import copied, count_rows


class Stack(NamedTuple):
    """Blocks of one shape: their data (K, rows, ...), and rows' terms and weights (K, rows)."""

    data: Any
    terms: np.ndarray
    weights: np.ndarray


def _stack(blocks: Sequence[Block], weights: np.ndarray) -> Stack:
    kept = [np.flatnonzero(weights[block.terms]) for block in blocks]
    size = sum(map(len, kept))
    count = -(-size // count_rows(blocks[0].data))
    slots = np.arange(count * -(-size // count)).reshape(count, -1)

    def gather(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate([x[own] for x, own in zip(leaves, kept, strict=True)])[slots % size]

    data, terms = jax.tree.map(gather, *blocks)
    return Stack(data, terms, weights[terms] * (slots < size))


def stacks(blocks: Sequence[Block], weights: np.ndarray) -> list[Stack]:
    """Stack blocks by shape, and keep only the terms whose ``weights`` are not zero."""
    by_shape: dict[tuple, list[Block]] = {}
    for block in blocks:
        by_shape.setdefault(tuple(x.shape for x in jax.tree.leaves(block.data)), []).append(block)
    used = [[x for x in similar if weights[x.terms].any()] for similar in by_shape.values()]
    return [_stack(similar, weights) for similar in used if similar]


def total(log_prob: Callable, stack: Stack, values: Any, own: Any = None) -> Array:
    """Sum ``log_prob(values, data, own)`` over a stack, where ``own`` (K, ...) differs by block.

    Each block is differentiated while it is in the cache.
    """

    def block(values: Any, own: Any, data: Any, weights: Array) -> Array:
        return weights @ log_prob(copied(values, data), data, own)

    def forward(values: Any, own: Any, *rows: Any) -> tuple[Array, Any]:
        both = jax.value_and_grad(block, (0, 1))
        logs, (shared, local) = lax.map(lambda x: both(values, *x), (own, *rows))
        return logs.sum(), (jax.tree.map(lambda x: x.sum(0), shared), local)

    summed = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    summed.defvjp(forward, lambda slopes, x: (*jax.tree.map(lambda y: x * y, slopes), None, None))
    return summed(values, own, stack.data, stack.weights)


def marginal_total(likelihood: Likelihood, stacked: Sequence[Stack], values: Any) -> Array:
    """Sum a likelihood that has no effects to sample, with all of its replicates."""

    def log_prob(values: Any, data: Any, _: None) -> Array:
        if likelihood.replicates < 2:
            return likelihood.log_prob(values, data, np.int32(0))  # type: ignore[arg-type]
        each = jax.checkpoint(lambda k: likelihood.log_prob(values, data, k))
        logs = lax.map(each, np.arange(likelihood.replicates, dtype=np.int32))
        return jax.nn.logsumexp(logs, 0) - np.log(likelihood.replicates)

    return sum((total(log_prob, stack, values) for stack in stacked), jnp.zeros(()))
