"""Keep float32 and float64 runs apart.

JAX remembers its conversion of a NumPy array by identity, whatever the precision was. So an
array that a user's float32 sampler has seen would reach our float64 code as float32, and fail.
A view is the same data under a new identity.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from choice_dists.core.snapshot import copy_model


def _view(value: Any) -> Any:
    return value.view() if type(value) is np.ndarray else value


def fresh[Tree](tree: Tree) -> Tree:
    """Replace the NumPy arrays in a pytree by views of them."""
    return jax.tree.map(_view, tree)


def bind(model: Callable, args: tuple, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Give a model its arguments, and views of the arrays that it can reach."""
    model, args, kwargs = copy_model(model, args, kwargs, _view)
    return partial(model, *args, **kwargs)


@contextmanager
def use_standard_config() -> Iterator[None]:
    """Compute in float64, with JAX's default promotion rules and random number generator.

    The settings are local to the thread and restored on exit. It also works as a decorator.
    """
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.legacy_prng_key("allow"),
        jax.transfer_guard("allow"),
    ):
        yield
