"""Write the API reference from the docstrings: ``python docs/write_api.py``."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import choice_dists as cd

PAGE = Path(__file__).with_name("api.md")


def _signature(value: Any) -> str:
    """Write a callable's parameters without their annotations, which the docstring gives."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return ""
    if value in (cd.Fit, cd.Posterior, cd.MarginalDensity, cd.diagnostics.Refits):
        return ""  # Only the package makes these.
    given = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters
    plain = [
        x.replace(
            annotation=x.empty, default=_Name(x.default) if callable(x.default) else x.default
        )
        if x.default is not x.empty
        else x.replace(annotation=x.empty)
        for name, x in given.items()
        if name != "self"
    ]
    return str(inspect.Signature(plain))


class _Name:
    def __init__(self, function: Any) -> None:
        self._name = function.__name__

    def __repr__(self) -> str:
        return self._name


def _entry(title: str, name: str, value: Any) -> str:
    text = f"{name}{_signature(value)}\n\n{inspect.getdoc(value)}"
    return f"{title}\n\n```text\n{text}\n```\n"


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield a rule's hooks, or the methods and properties that the manual names."""
    manual = "".join(x.read_text("utf-8") for x in PAGE.parent.glob("*.md") if x != PAGE)
    for name, value in sorted(vars(cls).items()):
        named = re.search(
            rf"(fit|post|model|refits|Posterior)\.{name}\b|`{name}[`(]|\.{name}\(", manual
        )
        shown = cls is cd.Rule if issubclass(cls, cd.Rule) else named
        is_code = isinstance(value, property | cached_property | classmethod | FunctionType)
        if shown and is_code and name[0] != "_" and value.__doc__:
            yield name, getattr(cls, name)


def _section(prefix: str, module: ModuleType) -> Iterator[str]:
    yield f"## `{prefix}`\n"
    own = (k for k, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    for name in getattr(
        module, "__all__", sorted(x for x in own if x[0] != "_" and x != "as_rule")
    ):
        if not inspect.ismodule(value := getattr(module, name)):
            yield _entry(f"### `{name}`", f"{prefix}.{name}", value)
            for member, x in _members(value) if inspect.isclass(value) else ():
                yield _entry(f"#### `{name}.{member}`", member, x)


def page() -> str:
    """Return the reference."""
    parts = [
        "# API reference\n\n`python docs/write_api.py` writes this page from the docstrings.\n"
    ]
    parts += _section("cd", cd)
    for name in ("diagnostics", "rules", "tasks", "datasets"):
        parts += _section(f"cd.{name}", getattr(cd, name))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
