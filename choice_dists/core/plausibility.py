"""Refusals of data that are valid but most likely not what the user meant.

Such a check rests on a heuristic, which a later release may tighten. A saved fit's data were
accepted when it was fitted, so loading it skips these checks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CHECKS_ENABLED = ContextVar("plausibility_checks_enabled", default=True)


def are_plausibility_checks_enabled() -> bool:
    """Return whether implausible data are refused in the current context."""
    return _CHECKS_ENABLED.get()


@contextmanager
def skip_plausibility_checks() -> Iterator[None]:
    """Accept implausible data within the context."""
    with _CHECKS_ENABLED.set(False):
        yield
