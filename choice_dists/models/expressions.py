"""The Python expressions in formula terms: their columns, their checks and their evaluation."""

import ast
import builtins
import keyword
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from formulaic import ModelSpec
from formulaic.materializers import PandasMaterializer
from formulaic.utils.stateful_transforms import stateful_eval

from choice_dists.core.errors import ModelError, listing
from choice_dists.models.formula_functions import FUNCTIONS

NAMESPACES = ("np", "contr")
ALIAS = re.compile(r"\b_column_(?:[0-9a-f]{2})+\b")
_TYPE_NAMES = ("bool", "float", "int", "str")
_STRING_OR_QUOTED_NAME = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]+)`""")
_PREDICATES = {
    *("isin", "between", "eq", "ne", "lt", "le", "gt", "ge", "isclose", "signbit"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_not", "logical_xor"),
}


def make_alias(name: str) -> str:
    """Return a Python identifier that stands for the column ``name`` and for no other."""
    return f"_column_{name.encode().hex()}"


def read_alias(alias: str) -> str:
    """Invert `make_alias`."""
    return bytes.fromhex(alias.removeprefix("_column_")).decode()


class Expression(NamedTuple):
    """A factor's syntax ``tree``, and the ``columns`` that it reads, by their identifiers."""

    tree: ast.Expression
    columns: Mapping[str, str]


class _ColumnRenamer(ast.NodeTransformer):
    """Give each column an identifier that no function, keyword or other column has."""

    def __init__(self) -> None:
        self.columns: dict[str, str] = {}

    def _refer_to(self, name: str) -> ast.Name:
        is_reserved = name in FUNCTIONS or name in vars(builtins) or keyword.iskeyword(name)
        is_usable = name.isascii() and name.isidentifier() and not name.startswith("_")
        identifier = name if is_usable and not is_reserved else make_alias(name)
        self.columns[identifier] = name
        return ast.Name(identifier)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in _TYPE_NAMES:
            return node
        return self._refer_to(read_alias(node.id) if ALIAS.fullmatch(node.id) else node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return node if getattr(node.value, "id", "") in NAMESPACES else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return self._refer_to(name)
        function = node.func if isinstance(node.func, ast.Name) else self.visit(node.func)
        arguments = [self.visit(x) for x in node.args]
        return ast.Call(function, arguments, [self.visit(x) for x in node.keywords])


@lru_cache(maxsize=1024)
def parse_expression(code: str) -> Expression:
    """Parse a factor's ``code``, in which backticks may quote names. Do not modify the result."""
    aliased = _STRING_OR_QUOTED_NAME.sub(
        lambda match: match[0] if match[1] is None else make_alias(match[1]), code
    )
    renamer = _ColumnRenamer()
    tree = renamer.visit(ast.parse(aliased, mode="eval"))
    return Expression(tree, MappingProxyType(renamer.columns))


def _get_function_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return None


def _is_boolean(node: ast.AST, boolean_identifiers: Collection[str]) -> bool:
    match node:
        case ast.Name(id=identifier):
            return identifier in boolean_identifiers
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return _is_boolean(operand, boolean_identifiers)
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr() | ast.Mult(), left=left, right=right):
            return all(_is_boolean(x, boolean_identifiers) for x in (left, right))
    return isinstance(node, ast.Compare) or _get_function_name(node) in _PREDICATES


def _is_misplaced_logic(node: ast.AST, boolean_identifiers: Collection[str]) -> bool:
    """Return whether ``node`` applies & or | to an operand that is not boolean."""
    is_logical = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
    return is_logical and not _is_boolean(node, boolean_identifiers)


def validate_operators(code: str, boolean_columns: Collection[str]) -> None:
    """Refuse a factor's ``code`` if NumPy would compute something else than its arithmetic."""
    tree, columns = parse_expression(code)
    booleans = [identifier for identifier, name in columns.items() if name in boolean_columns]
    for node in ast.walk(tree):
        operands = []
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub(), left=left, right=right):
                operands = [left, right]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                operands = [operand]
            case ast.BinOp(op=ast.BitXor(), left=left, right=right):
                is_operand = _is_boolean(right, booleans) or isinstance(right, ast.Constant)
                if not (_is_boolean(left, booleans) and is_operand):
                    raise ModelError(
                        f"In the term of {listing(columns.values())}, ^ is an exclusive or. Write "
                        "** for a power, as in I(x**(1/2))."
                    )
            case ast.Compare(left=left, comparators=comparators):
                if any(_is_misplaced_logic(x, booleans) for x in (left, *comparators)):
                    raise ModelError(
                        f"In {code!r}, & and | bind more tightly than comparisons. Put each "
                        "comparison in parentheses, as in I((x > 1) & (z == 1))."
                    )
        if operands and all(_is_boolean(x, booleans) for x in operands):
            raise ModelError(
                f"In {code!r}, + and - act on booleans, for which they are logical operators. "
                "Multiply by 1 first, as in I(1 * a + 1 * b), or write | for 'or'."
            )


class Materializer(PandasMaterializer):
    """Formulaic's materializer, with `FUNCTIONS` and the identifiers of `parse_expression`.

    Formulaic's own identifiers replace punctuation by underscores, so two columns could share
    the state of a transformation such as ``scale``.
    """

    @PandasMaterializer.override
    def _evaluate(self, expr: str, metadata: Any, spec: ModelSpec) -> tuple[Any, set]:
        tree, columns = parse_expression(expr)
        names = FUNCTIONS | {identifier: self.data[name] for identifier, name in columns.items()}
        return stateful_eval(ast.unparse(tree), names, {}, spec.transform_state, spec), set()
