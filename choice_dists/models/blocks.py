"""Group likelihood terms into blocks that pad little, stay in cache and share compiled code."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from choice_dists.core.concurrency import get_core_count
from choice_dists.core.precision import use_standard_config
from choice_dists.estimators.compilation import Workers, get_platform
from choice_dists.numerics.buckets import buckets

#: The cost of a block that fits in a core's cache. One unit takes about 15 ns there.
_BLOCK_COST = 2**16
#: An accelerator needs this much work in a call to outweigh launching it.
_ACCELERATOR_COST = 2**22
#: The nodes or replicates in a typical evaluation, each of which pays for any padding.
_PASSES = 5

Cost = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Ragged:
    """Lists of row numbers, as their ``members`` one list after another and their ``lengths``."""

    members: np.ndarray
    lengths: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each list begins."""
        return np.cumsum(self.lengths) - self.lengths

    def padded(self, lists: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the members (B, T) of some lists, and which of them are not padding."""
        real = np.arange(length) < self.lengths[lists, None]
        return self.members[self.starts[lists, None] + real * np.arange(length)], real


def plan(lengths: np.ndarray, cost: Cost) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield each block's terms, the same repeated to fill its rows, and its padded length.

    ``cost`` gives the work for a term of each length.
    """
    order, on_cpu = np.argsort(lengths, kind="stable"), get_platform() == "cpu"
    room, cores = (_BLOCK_COST, get_core_count()) if on_cpu else (_ACCELERATOR_COST, 1)
    for bucket in buckets(order, _PASSES * cost(lengths[order])):
        longest = lengths[bucket[-1:]]
        size = len(bucket) * cost(longest)[0] / room
        # Sharing out a tiny sum costs more than it saves.
        count = 1 if size < 0.5 else cores * math.ceil(size / cores)
        rows = math.ceil(len(bucket) / count)
        rows = rows if rows < 8 else 8 * math.ceil(rows / 8)
        for first in range(0, len(bucket), rows):
            terms = bucket[first : first + rows]
            yield terms, np.resize(terms, rows), int(longest[0])


def map_rows(function: Callable, *tables: Any, rows: int) -> Any:
    """Apply a compiled function to pytrees of arrays, in float64 and up to ``rows`` at a time."""
    count = len(jax.tree.leaves(tables)[0])
    # A second, small shape spares a few rows the cost of a whole block.
    rows = rows if 8 * count > rows else rows // 8

    def block(first: int) -> Any:
        index = np.minimum(np.arange(first, first + rows), count - 1)
        return jax.tree.map(np.asarray, function(*jax.tree.map(lambda x: x[index], tables)))

    with use_standard_config(), Workers() as workers:
        results = list((workers.map if count > rows else map)(block, range(0, count, rows)))
    return jax.tree.map(lambda *x: np.concatenate(x)[:count], *results)
