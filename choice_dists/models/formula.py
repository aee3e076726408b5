"""Formula terms to design matrices, the same for the fitted data and for new data."""

import ast
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor, Term

from choice_dists.core.concurrency import GLOBAL_STATE_LOCK
from choice_dists.core.errors import ChoiceDistsError, DataError, ModelError, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.models import expressions, safety, table
from choice_dists.models.formula_syntax import read_formula
from choice_dists.models.labels import match_labels
from choice_dists.models.missing_codes import warn_of_missing_codes
from choice_dists.models.quantities import validate_labels
from choice_dists.models.table import Levels

INTERCEPT = Term([Factor("1", eval_method="literal")])


def parse_terms(formula: str) -> list[Term]:
    """Return the terms of a formula that has one part and no response."""
    parsed = read_formula(formula.strip().removeprefix("~"))
    if not isinstance(parsed, SimpleFormula):
        raise ModelError(f"{formula!r} must be a sum of terms, such as '~ x + z'.")
    return list(parsed)


def parse(formula: str) -> tuple[str, list[list[Term]]]:
    """Return the response's name and the terms of each part between bars."""
    if not isinstance(formula, str):
        raise ModelError(f"The first argument must be a formula, not a {type(formula).__name__}.")
    parsed = read_formula(formula)
    response = [
        factor for term in getattr(parsed, "lhs", ()) for factor in getattr(term, "factors", ())
    ]
    if len(response) != 1 or response[0].eval_method is not Factor.EvalMethod.LOOKUP:
        raise ModelError(
            f"The formula must start with one column and a tilde, unlike {formula!r}. Write the "
            "column's name without a function such as factor() or ordered()."
        )
    parts = [list(part) for part in (parsed.rhs if isinstance(parsed.rhs, tuple) else [parsed.rhs])]
    if any(response[0].expr in variables(part) for part in parts):
        raise ModelError(f"{response[0].expr!r} is on both sides of the formula.")
    return response[0].expr, parts


def _factor_variables(factor: Factor) -> list[str]:
    """List a factor's columns. Formulaic's own list misses those inside ``scale`` and the like."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return [factor.expr] if factor.eval_method is Factor.EvalMethod.LOOKUP else []
    return list(expressions.parse_expression(factor.expr).columns.values())


def variables(terms: Iterable[Term]) -> list[str]:
    """List the columns that terms use."""
    found = (
        name for term in terms for factor in term.factors for name in _factor_variables(factor)
    )
    return list(dict.fromkeys(found))


def _list_factors(terms: Iterable[Term], method: Factor.EvalMethod) -> list[Factor]:
    return [factor for term in terms for factor in term.factors if factor.eval_method is method]


def _declared(terms: Iterable[Term]) -> list[str]:
    """List the columns that ``C()`` or ``factor()`` makes categorical. A comparison does not."""
    names: list[str] = []
    for factor in _list_factors(terms, Factor.EvalMethod.PYTHON):
        tree, columns = expressions.parse_expression(factor.expr)
        match tree.body:
            case ast.Call(
                args=[ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]), *_]
            ):
                pass
            case ast.Call(func=ast.Name(id="C" | "factor")):
                names += columns.values()
    return names


class ColumnType(NamedTuple):
    """How a numeric column of the fitted data was read, which new data of any dtype follow.

    Attributes
    ----------
    is_boolean : bool
    categories : pandas.Index, optional
        The distinct values, if ``C()`` makes the column categorical.
    """

    is_boolean: bool
    categories: pd.Index | None

    @classmethod
    def infer(cls, values: pd.Series, *, is_categorical: bool) -> ColumnType:
        """Describe the fitted column ``values``."""
        categories = pd.factorize(values)[1] if is_categorical else None
        return cls(pd.api.types.infer_dtype(values) == "boolean", categories)

    def convert(self, values: pd.Series) -> np.ndarray:
        """Return ``values`` as floats (n,), or as booleans if the fitted column held those."""
        values = table.parse_numbers(values)
        numbers = table.numbers_in(values)
        if self.categories is not None:  # 0.1 is another number in float32 than in float64.
            codes, distinct = pd.factorize(values)
            indices = match_labels(self.categories, distinct)[codes]
            numbers = np.where(indices < 0, numbers, self.categories.to_numpy(float)[indices])
        return (
            numbers.astype(bool) if self.is_boolean and np.isin(numbers, (0, 1)).all() else numbers
        )


def _uniform(values: pd.Series, kind: Levels | ColumnType) -> Any:
    if isinstance(kind, Levels):
        return pd.Categorical.from_codes(kind.recode(values), kind.values)
    return kind.convert(values)


def _explain_failure(error: Exception, kinds: Mapping[str, Levels | ColumnType]) -> str:
    """Return the likely remedy for an ``error`` in evaluating terms, or an empty string."""
    if re.search(r"bitwise_|invert|'r?(and|or)_'|for [&|]|truth value", str(error)):
        return " Combine comparisons with & and |, each in parentheses: I((a == 1) & (b > 2))."
    if "Unordered Categoricals" in str(error):
        return " Select labels by name, as in I(x.isin(['high', 'very high']))."
    if "unexpected keyword" in str(error) and "factor" in str(error):
        return " factor() takes only levels=. Rename or order the levels in the data."
    labelled = [name for name, kind in kinds.items() if isinstance(kind, Levels)]
    return f" These columns hold labels and not numbers: {listing(labelled)}." if labelled else ""


def _validate_covariates(
    terms: list[Term], columns: Mapping[str, pd.Series], kinds: Mapping[str, Levels | ColumnType]
) -> None:
    """Refuse or warn of terms and ``columns`` that most likely mean something else."""
    dummy_coded = {factor.expr for factor in _list_factors(terms, Factor.EvalMethod.LOOKUP)}
    booleans = []
    for name, kind in kinds.items():
        if isinstance(kind, Levels):
            if name in dummy_coded:
                validate_labels(name, kind.values, is_categorical=kind.declared)
        elif kind.is_boolean:
            booleans.append(name)
        elif kind.categories is None:
            warn_of_missing_codes(name, table.numbers_in(columns[name]))
    for factor in _list_factors(terms, Factor.EvalMethod.PYTHON):
        expressions.validate_operators(factor.expr, booleans)


def _evaluate(
    spec: ModelSpec,
    columns: Mapping[str, pd.Series],
    kinds: Mapping[str, Levels | ColumnType],
    index: pd.Index,
) -> tuple[np.ndarray, ModelSpec]:
    uniform = {name: _uniform(values, kinds[name]) for name, values in columns.items()}
    with GLOBAL_STATE_LOCK, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            frame = pd.DataFrame(uniform, range(len(index)), copy=False)
            result: Any = expressions.Materializer(frame).get_model_matrix(spec)
        except DataMismatchWarning as warning:
            unseen = re.search(r"\{.*\}", str(warning))
            raise DataError(
                f"A categorical term of '{spec.formula}' has levels that the model has not seen: "
                f"{unseen[0] if unseen else warning}. Recode or drop them."
            ) from None
        except (FormulaicError, TypeError, ValueError) as error:
            hint = _explain_failure(error, kinds)
            raise ModelError(f"Cannot evaluate '{spec.formula}': {error}{hint}") from None
    matrix = np.asarray(result, float)
    if not (finite := np.isfinite(matrix)).all():
        first = int(np.argmin(finite.all(0)))
        raise DataError(
            f"The term {result.model_spec.column_names[first]!r} is not finite in "
            f"{table.rows(index, ~finite[:, first])}. Change the term or the data."
        )
    return matrix, result.model_spec


@dataclass(frozen=True)
class Encoding:
    """How terms became columns, with the levels and the state of any transformations.

    Attributes
    ----------
    spec : formulaic.ModelSpec
    kinds : mapping from str to Levels or ColumnType
        The levels of each variable that holds labels, and the type of each other one.
    code : str, optional
        A factor that is not safe to run from a file.
    unstable : str, optional
        A column whose value in one row depends on the other rows, like ``I(x - x.mean())``.
    """

    spec: ModelSpec
    kinds: Mapping[str, Levels | ColumnType]
    code: str | None = None
    unstable: str | None = None

    @classmethod
    def learn(
        cls, terms: list[Term], columns: Mapping[str, pd.Series], index: pd.Index
    ) -> tuple[np.ndarray, Encoding]:
        """Return the design (n, p) of columns with the rows ``index``, and its encoding."""
        code = safety.find_code(terms)
        labelled = {
            name: values for name, values in columns.items() if not table.is_numeric(values)
        }
        declared = _declared(terms)
        for name, values in labelled.items():
            if values.dtype.kind in "Mm" and name not in declared:
                raise DataError(
                    f"{name!r} holds dates or durations. Convert them to numbers, or put it in "
                    "C() if they are categories."
                )
            if name not in declared:
                table.refuse_numbers_as_text(values)
        for name in (x for x in columns if x in labelled or x in declared):
            if (count := columns[name].nunique()) > table.MOST_LEVELS:
                raise ModelError(
                    f"{name!r} has {count:,} levels, each of which would need a coefficient. Merge "
                    f"them into at most {table.MOST_LEVELS:,}, or give them a random effect."
                )
        kinds = {
            name: Levels.encode(values)[1]
            if name in labelled
            else ColumnType.infer(values, is_categorical=name in declared)
            for name, values in columns.items()
        }
        if are_plausibility_checks_enabled():
            _validate_covariates(terms, columns, kinds)
        spec = ModelSpec(Formula(terms), na_action="ignore", output="numpy")  # type: ignore[arg-type]
        matrix, spec = _evaluate(spec, columns, kinds, index)
        for term, found in spec.term_indices.items():
            if not found:
                raise DataError(f"The term '{term}' has a single level. Drop it from the formula.")
        encoding = cls(spec, kinds, code)
        return matrix, replace(encoding, unstable=encoding._find_unstable(matrix, columns, index))

    def _find_unstable(
        self, matrix: np.ndarray, columns: Mapping[str, pd.Series], index: pd.Index
    ) -> str | None:
        """Evaluate each computed column's extreme rows by themselves, and see if they change."""
        computed = [
            found[0]
            for term, found in self.spec.term_indices.items()
            if any(factor.eval_method is Factor.EvalMethod.PYTHON for factor in term.factors)
        ]
        # One row is not enough: the largest has the same x / x.max() by itself.
        for k, pick in product(computed, (np.argmax, np.argmin)):
            row = [int(pick(matrix[:, k]))]
            try:
                alone = self.apply({name: x.iloc[row] for name, x in columns.items()}, index[row])
            except ChoiceDistsError:
                return self.spec.column_names[k]
            if (changed := ~np.isclose(alone[0], matrix[row[0]], 1e-9, 1e-12)).any():
                return self.spec.column_names[int(np.argmax(changed))]
        return None

    def require_stable(self) -> None:
        """Refuse a term that would mean something else in other rows."""
        if self.unstable is not None:
            raise ModelError(
                f"The term {self.unstable!r} depends on the other rows, so it would mean something "
                "else in new data. Use center() or scale(), or compute it as a column."
            )

    def apply(self, columns: Mapping[str, pd.Series], index: pd.Index) -> np.ndarray:
        """Return the design (n, p) of new data."""
        self.require_stable()
        return _evaluate(self.spec, columns, self.kinds, index)[0]

    @property
    def covariates(self) -> dict[str, bool]:
        """The columns that the terms use, and whether each is categorical."""
        return {
            name: isinstance(kind, Levels) or kind.categories is not None
            for name, kind in self.kinds.items()
        }

    def columns(self, term: Term) -> dict[int, str]:
        """Return the positions and labels of a term's columns."""
        names = self.spec.column_names
        # Numbers are evaluated as floats, but the level 2.0 is written 2.
        return {
            k: re.sub(r"(\[(?:[A-Z]\.)?-?\d+)\.0\]", r"\1]", names[k])
            for k in self.spec.term_indices[term]
        }


@dataclass(frozen=True)
class Design:
    """The columns that some terms give each row of a table."""

    encoding: Encoding
    labels: list[str]

    @classmethod
    def learn(
        cls, terms: list[Term], frame: pd.DataFrame, *, intercept: bool = True
    ) -> tuple[np.ndarray, Design]:
        """Return the design (n, p). With no ``intercept``, categories keep a reference level."""
        coded = terms if intercept else [INTERCEPT, *(term for term in terms if term != INTERCEPT)]
        columns = {name: table.column(frame, name) for name in variables(terms)}
        matrix, encoding = Encoding.learn(coded, columns, frame.index)
        shown = [term for term in encoding.spec.terms if intercept or term != INTERCEPT]
        labels = [label for term in shown for label in encoding.columns(term).values()]
        return matrix[:, matrix.shape[1] - len(labels) :], cls(encoding, labels)

    def apply(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the design (n, p) of new data."""
        columns = {name: table.column(frame, name) for name in variables(self.encoding.spec.terms)}
        matrix = self.encoding.apply(columns, frame.index)
        return matrix[:, matrix.shape[1] - len(self.labels) :]
