"""Interrupt a fit between two calls of compiled code once its ``max_seconds`` have passed."""

import math
import time
from contextlib import AbstractContextManager
from contextvars import ContextVar

_DEADLINE = ContextVar("deadline", default=math.inf)


class DeadlineExceededError(Exception):
    """The deadline of the current context has passed."""


def set_deadline(deadline: float) -> AbstractContextManager:
    """Return a context that ends at ``deadline``, on the ``time.perf_counter`` clock."""
    return _DEADLINE.set(deadline)


def check_deadline() -> None:
    """Raise `DeadlineExceededError` if the current context's deadline has passed."""
    if time.perf_counter() > _DEADLINE.get():
        raise DeadlineExceededError
