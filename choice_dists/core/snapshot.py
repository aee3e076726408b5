"""Copy a hand-written model together with the data that it can reach.

A model reads its arguments, its closure, globals and its objects' attributes whenever it runs. A
result runs it again for each diagnostic, by which time the caller may have edited any of them.
"""

import copy
import dis
import sys
import sysconfig
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial, update_wrapper
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform
from numpyro.primitives import Messenger

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
#: Library classes whose attributes hold a model or its data.
_LIBRARY_CONTAINERS = (Messenger, Distribution, Transform, SimpleNamespace, UserDict)
#: The packages whose tables are copied whole.
_TABLE_PACKAGES = ("xarray", "polars")
_COMPARISONS = ("IS_OP", "CONTAINS_OP", "COMPARE_OP")


def _is_library_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package != "__main__" and path.startswith(_LIBRARY_DIRECTORIES)
    return is_installed or package in (*sys.builtin_module_names, "choice_dists")


def _list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of ``code``, and of the functions defined in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_instructions(constant)


def _list_global_names(code: CodeType) -> set[str]:
    return {x.argval for x in _list_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _copy_shallow(value: Any) -> Any:
    """Return a shallow copy, or an empty instance if the class's hooks break ``copy.copy``."""
    try:
        return copy.copy(value)
    except AttributeError, KeyError, RecursionError, TypeError:
        cls: Any = type(value)
        with suppress(TypeError):
            return cls.__new__(cls)
        return value


class _Copier:
    """A deep copy that enters the user's functions, and passes each array to ``copy_array``.

    Classes, dictionary keys and sets are not copied. The functions and objects that they compare
    are pinned: they keep their identity everywhere, so that ``is`` and lookups mean what they did.
    """

    def __init__(self, model: Any, copy_array: Callable[[np.ndarray], np.ndarray]) -> None:
        self._copy_array = copy_array
        # A model may be installed as a library, and its own module is copied all the same.
        self._model_module = getattr(model, "__module__", None) or ""
        # The originals are kept, so that no other object takes their ids.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._pinned: dict[int, Any] = {}

    def copy_root(self, value: Any) -> Any:
        """Copy ``value``, and again if an object was pinned only after it had been copied."""
        duplicate = self.copy(value)
        if self._pinned.keys().isdisjoint(self._copies):
            return duplicate
        self._copies.clear()
        return self.copy(value)

    def _pin(self, values: Iterable[Any]) -> None:
        for value in values:
            if value is None or isinstance(value, int | float | str) or id(value) in self._pinned:
                continue
            if isinstance(value, tuple | dict | set | frozenset):
                self._pin(value)
            elif isinstance(value, type):
                self._pinned[id(value)] = value
                for base in filter(self._is_user_code, value.__mro__):
                    self._pin_class_references(base)
            elif type(value).__eq__ is object.__eq__:
                self._pinned[id(value)] = value

    def _pin_class_references(self, cls: type) -> None:
        for member in vars(cls).values():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, classmethod | staticmethod):
                function = function.__func__
            if not isinstance(function, FunctionType):
                self._pin([member])
                continue
            code = function.__code__
            has_comparison = any(x.opname in _COMPARISONS for x in _list_instructions(code))
            values = map(function.__globals__.get, _list_global_names(code))
            self._pin(x for x in values if has_comparison or isinstance(x, dict | type))

    def _is_user_code(self, definition: Any) -> bool:
        return self._is_user_module(definition.__module__)

    def _is_user_module(self, name: str | None) -> bool:
        is_own = name == self._model_module and not self._model_module.startswith("choice_dists.")
        return is_own or not _is_library_module(name)

    def _reaches_user_code(self, function: FunctionType) -> bool:
        """Return whether ``function`` is the user's, or wraps one as ``jax.vmap`` does."""
        contents = (x.cell_contents for x in function.__closure__ or () if x != CellType())
        return any(
            isinstance(x, FunctionType) and self._is_user_code(x) for x in (function, *contents)
        )

    def _register[Value](self, original: Any, duplicate: Value) -> Value:
        self._copies[id(original)] = original, duplicate
        return duplicate

    def copy(self, value: Any) -> Any:
        """Return a copy of ``value``, or the value itself if it is immutable or a library's."""
        if value is None or isinstance(value, int | float | str | ModuleType | jax.Array):
            return value
        if isinstance(value, type | set | frozenset):
            self._pin([value] if isinstance(value, type) else value)
            return value
        if id(value) in self._pinned:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, np.ndarray):
            return self._register(value, self._copy_array(value))
        if isinstance(value, pd.Series | pd.DataFrame):
            # pandas copies the data on the first write to either object.
            return self._register(value, value.copy(deep=False))
        if isinstance(value, dict | list):
            return self._copy_collection(value)
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", tuple)(map(self.copy, value))
        if isinstance(value, FunctionType):
            return self._copy_function(value) if self._reaches_user_code(value) else value
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if type(value) is partial:
            function = partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
            vars(function).update(self.copy(vars(value)))
            return function
        return self._copy_object(value)

    def _copy_collection(self, value: dict | list) -> Any:
        duplicate = self._register(value, _copy_shallow(value))
        if duplicate is value:
            return value
        # A subclass may be read-only, so its own methods are bypassed.
        if isinstance(value, dict):
            self._pin(value)
            base = OrderedDict if isinstance(value, OrderedDict) else dict
            for key, item in base.items(value):  # type: ignore[arg-type]
                base.__setitem__(duplicate, key, self.copy(item))
        else:
            list.__setitem__(duplicate, slice(None), [self.copy(item) for item in value])
        self._copy_attributes(value, duplicate)
        return duplicate

    def _copy_attributes(self, value: Any, duplicate: Any) -> None:
        if type(value).__dictoffset__:
            vars(duplicate).update({name: self.copy(x) for name, x in vars(value).items()})
        for base in type(value).__mro__:
            members = vars(base).values() if "__slots__" in vars(base) else ()
            for slot in (x for x in members if isinstance(x, MemberDescriptorType)):
                with suppress(AttributeError):  # A slot may be unset.
                    slot.__set__(duplicate, self.copy(slot.__get__(value)))

    def _copy_object(self, value: Any) -> Any:
        cls = type(value)
        is_table = hasattr(cls, "shape") or hasattr(cls, "dims")
        if is_table and cls.__module__.partition(".")[0] in _TABLE_PACKAGES:
            return self._register(value, copy.deepcopy(value))
        is_container = isinstance(value, _LIBRARY_CONTAINERS) or self._is_user_code(cls)
        if not is_container or not (cls.__dictoffset__ or hasattr(cls, "__slots__")):
            return value
        self._pin([cls])
        duplicate = self._register(value, _copy_shallow(value))
        if duplicate is not value:
            self._copy_attributes(value, duplicate)
        return duplicate

    def _copy_function(self, function: FunctionType) -> FunctionType:
        # Functions that shared a namespace or a cell still do.
        namespace = function.__globals__
        # A library's wrapper keeps its globals, which may hold the state of the process.
        has_user_globals = self._is_user_module(namespace.get("__name__"))
        if id(namespace) not in self._copies:
            self._register(namespace, dict(namespace) if has_user_globals else namespace)
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._register(cell, CellType())
        closure = tuple(self._copies[id(cell)][1] for cell in cells)
        duplicate = FunctionType(function.__code__, self.copy(namespace), closure=closure)
        self._register(function, duplicate)
        duplicate.__defaults__ = self.copy(function.__defaults__)
        duplicate.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(duplicate).update(self.copy(vars(function)))
        for cell in new_cells:
            if cell != CellType():
                self._copies[id(cell)][1].cell_contents = self.copy(cell.cell_contents)
        if has_user_globals:
            for name in _list_global_names(function.__code__) & namespace.keys():
                duplicate.__globals__[name] = self.copy(namespace[name])
        return duplicate


class FunctionSnapshot:
    """A copy of a model function that, unlike the bare copy, can be pickled."""

    def __init__(self, original: FunctionType, duplicate: FunctionType) -> None:
        update_wrapper(self, duplicate)
        self.original, self.duplicate = original, duplicate

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model."""
        return self.duplicate(*args, **kwargs)

    def __reduce__(self) -> tuple:
        """Pickle the original function."""
        return _snapshot_function, (self.original,)


def _snapshot_function(function: FunctionType) -> Callable:
    return snapshot_model(function, (), {})[0]


def copy_model(
    model: Callable,
    args: tuple,
    kwargs: Mapping[str, Any],
    copy_array: Callable[[np.ndarray], np.ndarray],
) -> tuple[Callable, tuple, dict[str, Any]]:
    """Copy a model and its arguments, with ``copy_array`` applied to each array that they reach."""
    model = model.duplicate if isinstance(model, FunctionSnapshot) else model
    return _Copier(model, copy_array).copy_root((model, args, dict(kwargs)))


def snapshot_model(
    model: Callable, args: tuple, kwargs: Mapping[str, Any]
) -> tuple[Callable, tuple, dict[str, Any]]:
    """Return a model and its arguments as they are now, out of reach of later edits.

    A formula model already holds its own data, and is returned as it is.
    """
    duplicate, args, kwargs = copy_model(model, args, kwargs, lambda array: array.copy())
    if isinstance(duplicate, FunctionType):
        original = model.original if isinstance(model, FunctionSnapshot) else model
        duplicate = FunctionSnapshot(original, duplicate)  # type: ignore[arg-type]
    return duplicate, args, kwargs
