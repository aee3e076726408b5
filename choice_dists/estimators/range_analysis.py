"""Interval arithmetic on a jaxpr, for the ranges of deterministic sites such as ``exp(log_sd)``.

One range holds for all of an array's elements. An unknown operation gives the real line, so a
range may be too wide but is never too narrow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core
from scipy.special import erf, expit


class Range(NamedTuple):
    """An array's bounds, and the non-negative variables of which it is a sum."""

    lower: float = -np.inf
    upper: float = np.inf
    summands: frozenset[Any] = frozenset()


_INCREASING: dict[str, Callable] = {
    "exp": np.exp,
    "logistic": expit,
    "tanh": np.tanh,
    "erf": erf,
    "sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
}
_COPYING = {"broadcast_in_dim", "convert_element_type", "copy"}
_SELECTING = {"reshape", "slice", "dynamic_slice", "squeeze", "transpose", "rev"}
#: The primitives that call a function, and the parameter that holds its jaxpr.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
#: Functions whose own operations do not show their range.
_NAMED = {"softplus": Range(0.0, np.inf), "ndtr": Range(0.0, 1.0)}


def _enclose(values: Any) -> Range:
    """Return the smallest range that holds ``values``."""
    array = np.asarray(values, float)
    return Range() if not array.size or np.isnan(array).any() else Range(array.min(), array.max())


def _multiply(first: Range, second: Range) -> Range:
    products = np.outer(first[:2], second[:2])
    return _enclose(np.where(np.isnan(products), 0, products))


def _raise_to_power(base: Range, exponent: int) -> Range:
    if exponent < 0:
        base = _enclose(1 / np.abs(base[:2])) if base.lower >= 0 else Range()
    ends = np.power(base[:2], abs(exponent))
    return _enclose([*ends, 0] if base.lower < 0 < base.upper else ends)


def _apply_equation(equation: Any, inputs: Sequence[Range]) -> Range:
    """Return the range of an equation's one output."""
    name = equation.primitive.name
    variables = frozenset(x for x in equation.invars if isinstance(x, core.Var))
    is_nonnegative = all(x.lower >= 0 for x in inputs)
    match name, inputs:
        case _, [value] if name in _INCREASING:
            return _enclose(_INCREASING[name](np.array(value[:2])))
        case _, [value] if name in _COPYING and equation.outvars[0].aval.dtype.kind == "f":
            return value
        case _, [value, *_] if name in _SELECTING:
            return Range(value.lower, value.upper)
        case "select_n", [_, *branches]:
            return _enclose([x[:2] for x in branches])
        case "concatenate" | "stack", _:
            return _enclose([x[:2] for x in inputs])
        case "neg", [value]:
            return Range(-value.upper, -value.lower)
        case "abs", _:
            return Range(0.0, np.inf)
        case "square" | "integer_pow", [value]:
            return _raise_to_power(value, equation.params.get("y", 2))
        case "add", [first, second]:
            summands = variables | first.summands | second.summands if is_nonnegative else ()
            return Range(
                first.lower + second.lower, first.upper + second.upper, frozenset(summands)
            )
        case "sub", [first, second]:
            return Range(first.lower - second.upper, first.upper - second.lower)
        case "reduce_sum", _ if is_nonnegative:
            return Range(0.0, np.inf, variables)
        case "mul", [first, second]:
            return _multiply(first, second)
        case "div", [first, second]:
            is_share = any(x is equation.invars[0] for x in second.summands)
            return Range(0.0, 1.0) if is_share else _multiply(first, _raise_to_power(second, -1))
    return Range()


def propagate_ranges(closed_jaxpr: Any, inputs: Sequence[Range]) -> list[Range]:
    """Return the range of each output of ``closed_jaxpr``, given that of each of its ``inputs``."""
    ranges = dict(zip(closed_jaxpr.invars, inputs, strict=True))

    def read_range(variable: Any) -> Range:
        if isinstance(variable, core.Literal):
            return _enclose(variable.val) if np.size(variable.val) == 1 else Range()
        return ranges.get(variable, Range())

    with np.errstate(all="ignore"):
        for equation in closed_jaxpr.eqns:
            operands = list(map(read_range, equation.invars))
            if (key := _CALLS.get(equation.primitive.name)) is None:
                outputs = [_apply_equation(equation, operands)]
            elif equation.params.get("name") in _NAMED:
                outputs = [_NAMED[equation.params["name"]]]
            else:
                outputs = propagate_ranges(equation.params[key], operands)
            ranges |= zip(equation.outvars, outputs, strict=False)
    return list(map(read_range, closed_jaxpr.outvars))
