"""Find the variables in which a formula's terms are not known to be continuous."""

import ast
from collections.abc import Iterable

from formulaic.parser.types import Factor

from choice_dists.models.expressions import parse_expression
from choice_dists.models.formula import Encoding

_CONTINUOUS_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)
#: Functions and methods that are continuous in all their arguments. Any other may have a jump.
_CONTINUOUS_FUNCTIONS = frozenset(
    name
    for names in (
        "I center scale standardize poly bs cc cr cs float float64 asarray array",
        "add subtract sub multiply mul divide div true_divide negative positive reciprocal",
        "pow power float_power square sqrt cbrt hypot logaddexp logaddexp2",
        "exp exp2 exp10 expm1 log log2 log10 log1p",
        "sin cos tan sinc arcsin arccos arctan asin acos atan deg2rad rad2deg radians degrees",
        "sinh cosh tanh arcsinh arccosh arctanh asinh acosh atanh",
        "abs absolute fabs maximum minimum fmax fmin pmax pmin clip interp fillna nan_to_num",
    )
    for name in names.split()
)
_ABSOLUTE_VALUES = ("abs", "absolute", "fabs")


def _get_function_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return None


def _is_step_spline(call: ast.Call) -> bool:
    degrees = (x.value for x in call.keywords if x.arg == "degree")
    return _get_function_name(call) == "bs" and any(ast.unparse(x) == "0" for x in degrees)


def _list_identifiers(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


def _find_identifiers(node: ast.AST) -> set[str]:
    """Return the identifiers in which the expression ``node`` may be discontinuous."""
    name = _get_function_name(node)
    match node:
        case ast.BinOp(op=ast.Div(), right=right) if _get_function_name(right) in _ABSOLUTE_VALUES:
            return _find_identifiers(node.left) | _list_identifiers(right)  # x / abs(x)
        case ast.Call(args=[condition, *values]) if name in ("where", "ifelse"):
            return _list_identifiers(condition).union(*map(_find_identifiers, values))
        case ast.Call(args=[ast.Name(id="float")]) if name == "astype":
            is_continuous = True
        case ast.Call():
            is_continuous = name in _CONTINUOUS_FUNCTIONS and not _is_step_spline(node)
        case ast.BinOp(op=operator):
            is_continuous = isinstance(operator, _CONTINUOUS_OPERATORS)
        case ast.UnaryOp(op=sign):
            is_continuous = isinstance(sign, ast.UAdd | ast.USub)
        case _:
            is_continuous = isinstance(node, ast.Attribute | ast.keyword | ast.Name)
    if not is_continuous:
        return _list_identifiers(node)
    return set().union(*map(_find_identifiers, ast.iter_child_nodes(node)))


def find_discontinuous_terms(encodings: Iterable[Encoding]) -> dict[str, str]:
    """Return, by variable, a term of ``encodings`` that may be discontinuous in it."""
    terms: dict[str, str] = {}
    for term in (term for encoding in encodings for term in encoding.spec.terms):
        for factor in (x for x in term.factors if x.eval_method is Factor.EvalMethod.PYTHON):
            tree, columns = parse_expression(factor.expr)
            terms |= {columns[x]: str(term) for x in _find_identifiers(tree.body) if x in columns}
    return terms
