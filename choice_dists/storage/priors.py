"""NumPyro's own distributions, transforms and constraints, as names and constructor arguments."""

import inspect
from contextlib import suppress
from types import ModuleType
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from choice_dists.core.codec import Kind
from choice_dists.core.errors import FileError

#: The constructor arguments that a class keeps under another name.
_ATTRIBUTE_NAMES = {
    "base_distribution": "base_dist",
    "mask": "_mask",
    "transform": "_inv",
    "initial_value": "_initial_value",
    "forward_shape": "_forward_shape",
    "inverse_shape": "_inverse_shape",
}
#: For each constructor argument, the others that state the same quantity and are left out.
_REDUNDANT_ARGUMENTS = {
    "scale_tril": ("covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix"),
    "correlation_cholesky": ("correlation_matrix",),
    "covariance_rfft": ("covariance_row",),
    "correlation": ("weighted_correlation",),
}


def _get_arguments(value: Any) -> dict[str, Any]:
    """Return the arguments, other than defaults, from which the class of ``value`` builds it."""
    parameters = dict(list(inspect.signature(type(value).__init__).parameters.items())[1:])
    redundant = {x for name in parameters for x in _REDUNDANT_ARGUMENTS.get(name, ())}
    arguments = {}
    for name in (x for x in parameters if x not in {*redundant, "validate_args", "args", "kwargs"}):
        argument = getattr(value, _ATTRIBUTE_NAMES.get(name, name), getattr(value, name, None))
        if argument is not None and argument is not parameters[name].default:
            arguments[name] = argument
    return arguments


def _have_equal_leaves(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    # A class may derive an array from its arguments, in float32 or float64 at different times.
    return all(np.allclose(*pair, atol=1e-6) for pair in pairs)


def _make_kind(module: ModuleType, base: type) -> Kind:
    """Describe the subclasses of ``base`` that ``module`` defines."""

    def join(name: str, arguments: dict[str, Any]) -> Any:
        if not (isinstance(cls := vars(module).get(name), type) and issubclass(cls, base)):
            raise FileError(f"{name} is none of NumPyro's own.")
        return cls(**arguments)

    def split(value: Any) -> list[Any]:
        name = type(value).__name__
        # NumPyro rejects invalid arguments with any of these.
        with suppress(AssertionError, AttributeError, TypeError, ValueError):
            arguments = _get_arguments(value)
            rebuilt = join(name, arguments)
            if type(rebuilt) is type(value) and _have_equal_leaves(rebuilt, value):
                return [name, arguments]
        raise FileError(f"A {name} cannot be rebuilt from its arguments.")

    return Kind(base, split, join)


PRIOR_KINDS = {
    "distribution": _make_kind(dist, dist.Distribution),
    "transform": _make_kind(transforms, transforms.Transform),
    "constraint": _make_kind(constraints, constraints.Constraint),
}
