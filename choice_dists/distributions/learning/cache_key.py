"""Cache keys for code that was compiled from a rule.

A rule's methods can read globals, closures, attributes and arrays, so neither its identity nor
its dataclass fields determine its code. Unless it is an unmodified built-in rule, its key is the
jaxpr of all its hooks, traced anew for each use, with the values of all constants.
"""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from choice_dists.core.errors import ModelError
from choice_dists.core.precision import use_standard_config
from choice_dists.distributions.learning.rule import Rule, Trial, Values
from choice_dists.distributions.learning.rules import RULES

#: The number of keys that stay interned. It equals the number of cached compiled kernels.
_CACHE_SIZE = 64
#: Parameters of custom_jvp and custom_vjp equations that are new closures in each trace.
#: Tracing the hooks' derivatives covers what they compute.
_DERIVATIVE_CLOSURES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})

#: NumPy arrays that a trace refers to without a copy, each with the digest of its values then.
type _ArrayDigests = list[tuple[np.ndarray, bytes]]


def _list_class_attributes(rule_class: type) -> list[tuple[str, int]]:
    return [
        (name, id(value))
        for base in rule_class.__mro__[:-1]
        for name, value in vars(base).items()
        if not name.startswith("__")
    ]


_BUILTIN_ATTRIBUTES = {x: _list_class_attributes(x) for x in RULES.values()}
# These references keep the ids above from being reused.
_BUILTIN_NAMESPACES = [dict(vars(x)) for x in (Rule, *RULES.values())]


def _is_unmodified_builtin(rule: Rule) -> bool:
    """Return whether the class and the dataclass fields of ``rule`` determine its code."""
    return (
        _BUILTIN_ATTRIBUTES.get(type(rule)) == _list_class_attributes(type(rule))
        and vars(rule).keys() == {x.name for x in fields(rule)}
        and all(isinstance(x, int | float | str) for x in vars(rule).values())
    )


def _digest_array(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _encode_constant(value: Any, array_digests: _ArrayDigests) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    digest = _digest_array(array)
    if isinstance(value, np.ndarray):
        array_digests.append((array, digest))
    return digest


def _encode_parameter(value: Any, array_digests: _ArrayDigests) -> Hashable:
    """Encode an equation's parameter. A callback equals only the same function object."""
    if isinstance(value, Jaxpr):
        return _encode_jaxpr(value, array_digests)
    if isinstance(value, tuple | list):
        return tuple(_encode_parameter(x, array_digests) for x in value)
    return value if isinstance(value, Hashable) else object()


def _encode_jaxpr(jaxpr: Jaxpr, array_digests: _ArrayDigests) -> Hashable:
    """Return nested tuples that are equal only for equal programs with equal constants."""
    indices: dict[Any, int] = {}

    def encode_variables(variables: Any) -> Hashable:
        return tuple(
            (x.aval, _encode_constant(x.val, array_digests))
            if isinstance(x, Literal)
            else (x.aval, indices.setdefault(x, len(indices)))
            for x in variables
        )

    inputs = encode_variables([*jaxpr.constvars, *jaxpr.invars])
    constants = tuple(_encode_constant(x, array_digests) for x in jaxpr.consts)
    equations = tuple(
        (
            equation.primitive,
            encode_variables([*equation.invars, *equation.outvars]),
            tuple(
                (name, _encode_parameter(value, array_digests))
                for name, value in equation.params.items()
                if name not in _DERIVATIVE_CLOSURES
            ),
        )
        for equation in jaxpr.eqns
    )
    return inputs, constants, equations, encode_variables(jaxpr.outvars)


def _call_hooks(rule: Rule, params: Values, trial: Trial, key: jax.Array) -> list[Any]:
    """Return the result of each hook, or None for one that the rule does not support."""
    zeros = trial.chosen
    state = {**rule.initial(params, zeros), **({"previous": zeros} if rule.perseveration else {})}
    calls = (
        lambda: rule.outcome(trial.responses),
        lambda: rule.update(params, state, trial),
        lambda: rule.elapse(params, state, trial),
        lambda: rule.derived(params, state),
        lambda: rule.log_prob(params, state, trial),
        lambda: rule._compute_choice_log_probs(params, state, trial.offered),
        lambda: rule._draw_responses(key, params, state, trial.offered),
    )
    results: list[Any] = [state]
    for call in calls:
        try:
            results.append(call())
        except ModelError:
            results.append(None)
    return results


@use_standard_config()
def _trace_hooks(rule: Rule, option_count: int, differentiate: bool) -> tuple[Jaxpr, Any]:
    """Return the jaxpr of the hooks for one subject, and the structure of their results."""
    scalar: Any = np.zeros(1)
    by_option: Any = np.zeros((option_count, 1))
    payoffs: Any = np.zeros((rule.outcomes(option_count), 1))
    responses = dict.fromkeys(rule.responses, scalar)
    if rule._has_integer_responses:
        responses = dict.fromkeys(rule.responses, scalar.astype(int))
    trial = Trial(by_option, scalar, by_option > 0, payoffs, payoffs, responses)

    def evaluate(params: Values, trial: Trial) -> Any:
        key = jax.random.key(0)
        if not differentiate:
            return _call_hooks(rule, params, trial, key)

        def sum_results(params: Values, chosen: jax.Array) -> tuple[Any, Any]:
            results = _call_hooks(rule, params, trial._replace(chosen=chosen), key)
            # The drawn responses, which come last, are never differentiated.
            return sum(jnp.sum(x) for x in jax.tree.leaves(results[:-1])), results

        # The state is a function of ``chosen``, so this differentiates in the state too.
        return jax.grad(sum_results, (0, 1), has_aux=True)(params, trial.chosen)

    params = dict.fromkeys(rule.all_parameters(), scalar)
    jaxpr, shapes = jax.make_jaxpr(evaluate, return_shape=True)(params, trial)
    return jaxpr, jax.tree.structure(shapes)


@dataclass(frozen=True)
class KeyedRule:
    """A rule that compares and hashes by what its hooks computed when it was keyed."""

    key: Hashable
    rule: Rule = field(compare=False)
    array_digests: _ArrayDigests = field(compare=False)


def make_keyed_rule(rule: Rule, option_count: int, *, differentiate: bool = True) -> KeyedRule:
    """Return ``rule`` with its current key, which covers derivatives if ``differentiate``."""
    array_digests: _ArrayDigests = []
    if _is_unmodified_builtin(rule):
        return KeyedRule(rule, rule, array_digests)
    try:
        jaxpr, structure = _trace_hooks(rule, option_count, differentiate)
    except Exception:
        # This key equals no other, so the caller traces the rule and gets any error itself.
        return KeyedRule(object(), rule, array_digests)
    settings = (type(rule), rule.options, tuple(rule.responses), tuple(rule.all_parameters()))
    key: Any = (settings, structure, _encode_jaxpr(jaxpr, array_digests))
    return KeyedRule(key, rule, array_digests)


@dataclass(eq=False)
class RuleHandle:
    """A static argument of compiled code, which is shared by all rules with one key.

    A cache keeps its first static argument and may trace with it again. So ``rule`` is the rule
    that had the key most recently, and not the first one, which may have changed since.
    """

    rule: Rule
    array_digests: _ArrayDigests = field(default_factory=list)


@lru_cache(maxsize=_CACHE_SIZE)
def _get_handles(key: Hashable) -> list[RuleHandle]:
    """Return the list that holds the current handle of ``key``, if it has one."""
    return []


def get_rule_handle(rule: Rule, option_count: int, *, differentiate: bool = True) -> RuleHandle:
    """Return the handle for what ``rule`` computes now. Call this for each use of the rule."""
    keyed = make_keyed_rule(rule, option_count, differentiate=differentiate)
    handles = _get_handles(keyed.key)
    # Cached traces read NumPy arrays in place, so a write to one of them invalidates the handle.
    if not handles or any(_digest_array(x) != old for x, old in handles[0].array_digests):
        handles[:] = [RuleHandle(rule, keyed.array_digests)]
    handle = handles[0]
    if handle.rule is not rule:
        handle.rule = rule
        handle.array_digests += keyed.array_digests
    return handle
