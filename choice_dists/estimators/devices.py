"""Shard a block's rows over this process's devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_ROWS = "rows"


def _along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _ROWS)


@dataclass(frozen=True)
class Devices:
    """A mesh of several devices, or None for JAX's default one."""

    mesh: Mesh | None

    @classmethod
    def local(cls, sharded: bool) -> Devices:
        """Take all of this process's devices if the fit is to be ``sharded``."""
        several = sharded and jax.local_device_count() > 1
        return cls(Mesh(jax.local_devices(), (_ROWS,)) if several else None)

    def place(self, data: Any) -> Any:
        """Put a block's data on the devices, with rows repeated until they divide evenly."""
        if self.mesh is None:
            return jax.device_put(data)
        size = self.mesh.size
        padded = jax.tree.map(lambda x: np.resize(x, (len(x) + -len(x) % size, *x.shape[1:])), data)
        return jax.device_put(padded, NamedSharding(self.mesh, _along(0)))

    def by_rows(self, function: Callable, axes: Sequence[int | None], result: int) -> Callable:
        """Run a function on each device's rows, which lie along ``axes`` of its arguments."""
        if self.mesh is None:
            return function
        specs: dict[str, Any] = {"in_specs": tuple(map(_along, axes)), "out_specs": _along(result)}
        return jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs)
