"""Structural dependence of a JAX function's outputs on its named inputs."""

from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

_PRODUCT_PRIMITIVES = frozenset({"mul", "div", "dot_general", "triangular_solve"})


class Dependence(NamedTuple):
    """The result of `analyze_dependence`.

    Attributes
    ----------
    parents : dict from output name to set of input names
        The inputs that an output is computed from, except the input of its own name.
    multipliers : dict from input name to set of input names
        The other inputs that may multiply or divide a value computed from an input.
    """

    parents: dict[str, frozenset[str]]
    multipliers: dict[str, set[str]]


def _propagate_sources(
    jaxpr: Any, input_sources: Sequence[frozenset[str]], multipliers: dict[str, set[str]]
) -> list[frozenset[str]]:
    """Return the input names behind each output of ``jaxpr``, and update ``multipliers``."""
    sources = dict(zip(jaxpr.invars, input_sources, strict=True))

    def get_sources(variable: Any) -> frozenset[str]:
        return frozenset() if isinstance(variable, Literal) else sources.get(variable, frozenset())

    for equation in jaxpr.eqns:
        operands = [get_sources(variable) for variable in equation.invars]
        bodies = list(jaxprs_in_params(equation.params))
        if equation.primitive.name == "jit":
            results = _propagate_sources(bodies[0], operands, multipliers)
        else:
            results = [frozenset().union(*operands)] * len(equation.outvars)
            # The body of a loop, a branch or a custom derivative may multiply any two operands.
            if bodies or equation.primitive.name in _PRODUCT_PRIMITIVES:
                for first, second in permutations(set(operands), 2):
                    for name in first - second:
                        multipliers[name] |= second
        sources.update(zip(equation.outvars, results, strict=True))
    return [get_sources(variable) for variable in jaxpr.outvars]


def analyze_dependence(
    function: Callable[[dict[str, Any]], dict[str, Any]], inputs: Mapping[str, Any]
) -> Dependence:
    """Trace ``function``, which maps a dict of pytrees like ``inputs`` to a dict of pytrees.

    Nothing is compiled. Every output of a loop or a branch depends on all of its operands.
    """
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(dict(inputs))
    multipliers: dict[str, set[str]] = {name: set() for name in inputs}
    input_sources = [frozenset({x}) for x in sorted(inputs) for _ in jax.tree.leaves(inputs[x])]
    output_sources = _propagate_sources(jaxpr.jaxpr, input_sources, multipliers)
    by_output = jax.tree.unflatten(jax.tree.structure(outputs), output_sources)
    parents = {
        name: frozenset().union(*jax.tree.leaves(sources)) - {name}
        for name, sources in by_output.items()
    }
    return Dependence(parents, multipliers)
