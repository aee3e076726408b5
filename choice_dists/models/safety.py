"""Tell formula terms that only compute columns from those that could run any code.

Formulaic evaluates a term as Python, so the terms of a saved fit are checked first.
"""

import ast
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from formulaic.parser.types import Factor, Term

from choice_dists.core.errors import FileError
from choice_dists.models.expressions import parse_expression
from choice_dists.models.formula_functions import ADDED_FUNCTIONS

_FUNCTIONS = {
    *ADDED_FUNCTIONS,
    *("C", "I", "Q", "Treatment", "Sum", "Helmert", "Diff", "Poly"),
    *("center", "scale", "standardize", "poly", "bs", "cc", "cr", "cs"),
    *(
        "log",
        "log2",
        "log10",
        "exp",
        "exp2",
        "abs",
        "round",
        "bool",
        "int",
        "float",
        "str",
        "range",
    ),
}
_METHODS = {
    "mean",
    "median",
    "std",
    "min",
    "max",
    "abs",
    "round",
    "clip",
    "isin",
    "between",
    "astype",
    "fillna",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
}
_NAMESPACES = {
    "np": _METHODS | {"where", "digitize", "sinc", "float64", "pi", "e", "inf"},
    "contr": {"treatment", "sum", "helmert", "diff", "poly", "SAS", "custom"},
}
_SYNTAX = (
    *(ast.Expression, ast.Load, ast.List, ast.Tuple, ast.Dict),
    *(ast.UnaryOp, ast.Compare, ast.unaryop, ast.operator, ast.cmpop),
)
_untrusted = ContextVar("untrusted", default=False)


def _is_plain(node: ast.AST, columns: Collection[str]) -> bool:
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Attribute(value=ast.Name(id=space), attr=name) if space in _NAMESPACES:
            is_ufunc = space == "np" and isinstance(vars(np).get(name), np.ufunc)
            return is_ufunc or name in _NAMESPACES[space]
        case ast.Name(id=name):
            return name in columns or name in _FUNCTIONS
        case ast.Constant(value=str(text)):
            # Formulaic pastes some calls into a string literal, which a quote could break out of.
            return text.isprintable() and not set(text) & set("\"'`\\")
        case ast.Constant(value=value):
            return value is None or isinstance(value, int | float)
        case ast.Attribute(attr=name):
            allowed = name in _METHODS
        case ast.Call(func=function):
            allowed = (
                isinstance(function, ast.Attribute) or getattr(function, "id", "") in _FUNCTIONS
            )
        case ast.keyword(arg=name):
            allowed = name is not None and not name.startswith("_")
        case _:
            allowed = isinstance(node, (ast.BinOp, *_SYNTAX))
    return allowed and all(_is_plain(x, columns) for x in children)


def find_code(terms: Iterable[Term]) -> str | None:
    """Return a factor that does more than compute a column, or refuse it if it is `untrusted`."""
    for factor in (x for term in terms for x in term.factors):
        is_python = factor.eval_method is Factor.EvalMethod.PYTHON
        if is_python and not _is_plain(*parse_expression(factor.expr)):
            if _untrusted.get():
                raise FileError(f"The file's term {factor.expr!r} is code, and was not run.")
            return factor.expr
    return None


@contextmanager
def untrusted() -> Iterator[None]:
    """Build models whose formulas came from a file."""
    token = _untrusted.set(True)
    try:
        yield
    finally:
        _untrusted.reset(token)
