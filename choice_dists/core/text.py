"""Plain-text layout."""

from collections.abc import Mapping


def aligned(facts: Mapping[str, str]) -> str:
    """Set names and values in two columns."""
    width = max(map(len, facts)) + 2
    return "\n".join(f"{name:<{width}}{value}" for name, value in facts.items())


def equations(values: Mapping[str, float]) -> str:
    """List names with their values."""
    return ", ".join(f"{name} = {x:g}" for name, x in values.items())
