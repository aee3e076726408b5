"""The text of a formula as formulaic's terms, with R's spellings translated."""

import builtins
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term, Token

from choice_dists.core.errors import ModelError, suggestion
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.models.expressions import ALIAS, NAMESPACES, make_alias, read_alias
from choice_dists.models.formula_functions import FUNCTIONS, R_REMEDIES

_TOKEN = re.compile(
    r"""`[^`]+`|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w)"""
    r"|\w[\w.]*|%in%|%/%|%%|&&|\|\||[=!<>]=|\s+|.",
    re.S,
)
_R_CONSTANTS = {"TRUE": "True", "FALSE": "False"}
_R_ARGUMENT_CONSTANTS = {"T": "True", "F": "False"}
#: After a dot these are attributes of a column. Any other word is part of a name, as in trip.time.
_ACCESSORS = {"cat", "dt", "str", "values", "array"}
_NUMBER = re.compile(r"\.?\d.*")


class _FormulaSyntaxError(Exception):
    """A fault in a formula, whose message does not repeat the formula."""


def _quote_name(name: str) -> str:
    """Return ``name``, or its alias if Python would read it as an attribute or normalize it."""
    is_plain = "." not in name and unicodedata.normalize("NFKC", name) == name
    return name if is_plain else make_alias(name)


def _translate_name(name: str, previous: str, following: str) -> str:
    """Translate a ``name`` in Python code, between the tokens ``previous`` and ``following``."""
    parts = name.split(".")
    if previous == "." or (len(parts) > 1 and parts[0] in NAMESPACES):
        return name
    if following == "(":
        if name == "as.factor":
            return "factor"
        if name in R_REMEDIES:
            raise _FormulaSyntaxError(f"{name}() is not supported. Instead, {R_REMEDIES[name]}.")
        if len(parts) == 1:
            if name not in FUNCTIONS and name not in vars(builtins):
                raise _FormulaSyntaxError(
                    f"{name}() is unknown. Terms can call NumPy's functions, as in np.arctan(x), "
                    f"but not your own. {suggestion(name, FUNCTIONS)}"
                )
            return name
    constants = _R_CONSTANTS | (_R_ARGUMENT_CONSTANTS if previous == "=" else {})
    if name in constants:
        return constants[name]
    accessors = (index for index, part in enumerate(parts) if index and part in _ACCESSORS)
    end = next(accessors, len(parts) - (following == "("))
    return ".".join([_quote_name(".".join(parts[:end])), *parts[end:]])


def _translate_code(token: str, previous: str, following: str) -> str:
    """Translate a ``token`` of Python code, between the tokens ``previous`` and ``following``."""
    if token.startswith("`") and len(token) > 1:
        return f" {make_alias(token[1:-1])} "
    if token in R_REMEDIES and not token[0].isalpha():
        raise _FormulaSyntaxError(f"{token} is not supported. Instead, {R_REMEDIES[token]}.")
    if token == "^":
        # Between two columns, or as in flag ^ 1, this is Python's exclusive or.
        is_number = _NUMBER.fullmatch(previous) or _NUMBER.fullmatch(following)
        return "**" if (is_number or following == "-") and following != "1" else token
    if token[0].isalpha() or token[0] == "_":
        return _translate_name(token, previous, following)
    return token


def _translate_formula(formula: str) -> str:
    """Rewrite the Python code in ``formula``, which is in calls and braces.

    Formulaic confuses quoted names that differ only in punctuation, so they become aliases.
    """
    tokens = _TOKEN.findall(formula)
    indices = [index for index, token in enumerate(tokens) if not token.isspace()]
    padded = ["", *(tokens[index] for index in indices), ""]
    depth = 0
    for index, previous, token, following in zip(
        indices, padded, padded[1:], padded[2:], strict=False
    ):
        starts_call = following == "(" and (token[0].isalpha() or token[0] == "_")
        if depth or (starts_call and token != "in"):
            tokens[index] = _translate_code(token, previous, following)
        elif token == "." and not following[:1].isalpha():
            raise _FormulaSyntaxError("'.' is not supported. Name each column.")
        follows_name = re.fullmatch(r"[^\W\d][\w.]*", previous) and previous != "in"
        if token == "{" or (token in ("(", "[") and (depth or follows_name)):
            depth += 1
        elif token in (")", "]", "}") and depth:
            depth -= 1
    return "".join(tokens)


def _restore_names(code: str) -> str:
    return ALIAS.sub(lambda match: f"`{read_alias(match[0])}`", code)


def _restore_factor(factor: Factor) -> Factor:
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return factor
    return Factor(_restore_names(factor.expr), eval_method="python")


def _restore_terms(terms: SimpleFormula) -> SimpleFormula:
    return SimpleFormula([Term(map(_restore_factor, term.factors)) for term in terms])


def _walk_nodes(node: Any) -> Iterator[ASTNode]:
    if isinstance(node, ASTNode):
        yield node
        for argument in node.args:
            yield from _walk_nodes(argument)


def _list_operand_terms(node: ASTNode | Token) -> list[Term]:
    """Return the terms of an operand, without the intercept and other literals."""
    terms: Any = node.to_terms()
    literal = Factor.EvalMethod.LITERAL
    return [term for term in terms if any(x.eval_method is not literal for x in term.factors)]


def _validate_operation(symbol: str, left: list[Term], right: list[Term]) -> None:
    """Refuse a formula operator that discards a term, because it was meant as arithmetic."""
    if symbol in ("**", "^") and len(left) == 1:
        raise _FormulaSyntaxError(
            f"{symbol} expands interactions, so the power of {left[0]} would be dropped. Write "
            f"{_format_square(left[0])} for a square."
        )
    if symbol in ("*", ":", "/"):
        for single, others in ((left, right), (right, left)):
            if len(single) == 1 and any({*single[0].factors} <= {*x.factors} for x in others):
                raise _FormulaSyntaxError(
                    f"The interaction of {single[0]} with itself would be dropped. Write "
                    f"{_format_square(single[0])} for a square."
                )
    if symbol == "-" and right and not set(right) & set(left):
        raise _FormulaSyntaxError(
            f"- removes a term, but {right[0]} is not among those before it. Write I(a - b) for "
            "a difference, or I(-b) to change a sign."
        )


def _format_square(term: Term) -> str:
    names = [
        x.expr
        if x.eval_method is Factor.EvalMethod.PYTHON or x.expr.isidentifier()
        else f"`{x.expr}`"
        for x in term.factors
    ]
    return f"I({names[0]}**2)" if len(names) == 1 else f"I(({' * '.join(names)})**2)"


def read_formula(formula: str) -> Any:
    """Return ``formula`` as formulaic's `SimpleFormula`, or its `StructuredFormula` of parts."""
    try:
        translated = _translate_formula(formula)
        parsed: Any = Formula(translated)
        if are_plausibility_checks_enabled() and re.search(r"[-*^:/]", translated):
            for node in _walk_nodes(DefaultFormulaParser().get_ast(translated)):
                if node.operator.symbol in ("-", "*", ":", "/", "**", "^") and len(node.args) == 2:
                    _validate_operation(node.operator.symbol, *map(_list_operand_terms, node.args))
    except (_FormulaSyntaxError, FormulaicError, SyntaxError) as error:
        reason = _restore_names(str(error).splitlines()[0])
        if re.match(
            "Numeric literals|Term already|The right-hand argument of|Unknown operator", reason
        ):
            reason = (
                "Arithmetic and comparisons belong inside I(), as in I(x / 100), I(x**0.5) or "
                "I(x > 1), and a name with spaces or symbols inside backticks."
            )
        elif isinstance(error, SyntaxError) or reason.startswith("Missing operator"):
            reason = (
                f"{reason.rstrip('.')}. Put a name with spaces or symbols, or a Python keyword, "
                "in backticks."
            )
        raise ModelError(f"Cannot read the formula {formula!r}: {reason}") from None
    return (
        _restore_terms(parsed) if isinstance(parsed, SimpleFormula) else parsed._map(_restore_terms)
    )
