"""The package's errors and warnings, and help with wording them."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from difflib import get_close_matches
from itertools import islice
from numbers import Integral


class ChoiceDistsError(ValueError):
    """The base of every error that this package raises."""


class DataError(ChoiceDistsError):
    """The data are invalid or ambiguous."""


class ModelError(ChoiceDistsError):
    """The model or the request is invalid, not identified or too large."""


class FileError(ChoiceDistsError):
    """A file is not a saved fit that this release can open, or a fit cannot be saved."""


class FitWarning(UserWarning):
    """A fit did not converge, is not identified or sits on a boundary."""


_FIT_WARNINGS_ENABLED = ContextVar("fit_warnings_enabled", default=True)


def suppress_fit_warnings() -> AbstractContextManager:
    """Return a context in which `warn_of_fit` is silent. Other threads are not affected."""
    return _FIT_WARNINGS_ENABLED.set(False)


def warn_of_fit(message: str, stacklevel: int) -> None:
    """Issue a `FitWarning`, with ``stacklevel`` counted from the caller."""
    if _FIT_WARNINGS_ENABLED.get():
        warnings.warn(message, FitWarning, stacklevel=stacklevel + 1)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Quote the first few items for a message."""
    head = [repr(str(x)) if isinstance(x, str) else str(x) for x in islice(items, limit + 1)]
    return ", ".join(head[:limit]) + (", ..." if len(head) > limit else "")


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the closest known name, or else lists them."""
    names = [str(item) for item in known]
    close = get_close_matches(str(name), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {listing(names, 20)}."


def check_option(name: str, value: object, options: Sequence[str]) -> None:
    """Refuse a value that is not one of ``options``."""
    if not isinstance(value, str) or value not in options:
        raise ModelError(f"{name} must be one of {listing(options, 20)}, not {value!r}.")


def check_level(level: float) -> None:
    """Refuse an interval's level that is not a probability."""
    if not 0 < level < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level}.")


def check_count(name: str, value: object, least: int) -> None:
    """Refuse a value that is not a whole number, or is too small."""
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ModelError(f"{name}= takes a whole number from {least} up, not {value!r}.")
