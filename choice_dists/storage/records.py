"""The package's own values as records. Saved fits depend on these names and their fields."""

from dataclasses import fields
from typing import Any

from choice_dists.core import codec
from choice_dists.core.codec import Kind
from choice_dists.core.errors import FileError
from choice_dists.core.protocol import Units
from choice_dists.distributions.learning.rule import Rule
from choice_dists.distributions.learning.rules import RULES
from choice_dists.estimators.effects.modes import Modes
from choice_dists.estimators.objective import Curvature, Point, Request
from choice_dists.storage.priors import PRIOR_KINDS


def fields_of(value: Any, *without: str) -> dict[str, Any]:
    """Return a dataclass's fields by name."""
    return {x.name: getattr(value, x.name) for x in fields(value) if x.name not in without}


def _dataclass(cls: type) -> Kind:
    return Kind(cls, lambda x: [fields_of(x)], lambda given: cls(**given))


def _split_rule(rule: Rule) -> list[Any]:
    for name, cls in RULES.items():
        if type(rule) is cls:
            return [name, fields_of(rule)]
    raise FileError(f"The rule {type(rule).__name__} is code.")


KINDS = {
    "request": _dataclass(Request),
    "point": _dataclass(Point),
    "units": _dataclass(Units),
    "modes": _dataclass(Modes),
    "curvature": Kind(Curvature, list, Curvature),
    "rule": Kind(Rule, _split_rule, lambda name, given: RULES[name](**given)),
    **PRIOR_KINDS,
    **codec.KINDS,
}
