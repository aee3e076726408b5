"""Columns of a wide table that are named like those of a further alternative."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from choice_dists.models import table
from choice_dists.models.layouts.alternatives import Alternatives
from choice_dists.models.layouts.wide import SEPARATORS, ColumnMap, fold_name

_SEPARATOR_CHARACTERS = "".join(SEPARATORS)
_TOKEN = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
#: Words that mark a transformation, a summary or a survey's metadata, and not an alternative.
_DERIVED_WORDS = frozenset(
    word
    for words in (
        "scaled rescaled centered centred standardized standardised normalized normalised",
        "log ln sq squared sqrt orig lag lagged prev imputed rounded",
        "total sum mean avg average median sd diff difference ratio chosen unit units",
        "taken spent elapsed stamp response reaction survey interview",
    )
    for word in words.split()
)
#: Words that may mark such a column, but also name products.
_AMBIGUOUS_WORDS = frozenset(
    (
        "budget",
        "end",
        "last",
        "limit",
        "max",
        "min",
        "norm",
        "original",
        "range",
        "raw",
        "start",
        "std",
    )
)
#: As a whole label this may be the status quo of a choice experiment, and not a square.
_STATUS_QUO = "sq"
#: Alternatives are numbered with at most this many digits. A longer number is a year or an id.
_MAX_DIGIT_COUNT = 3


class _Template(NamedTuple):
    """The folded text before and after the label in the column names of ``variable``."""

    variable: str
    prefix: str
    suffix: str

    def extract_label(self, name: str) -> str:
        """Return the label in the column ``name``, or "" if it does not fit."""
        folded = fold_name(name)
        if not (folded.startswith(self.prefix) and folded.endswith(self.suffix)):
            return ""
        source = name if len(name) == len(folded) else folded
        return source[len(self.prefix) : len(source) - len(self.suffix)].strip(
            _SEPARATOR_CHARACTERS
        )


@dataclass(frozen=True)
class Candidate:
    """A label that is no known alternative, but that some columns are named after.

    Attributes
    ----------
    label : str or int
    columns : dict
        The column of each variable that has one for it.
    is_similar : bool
        Whether the label has the form of a known one (number, letter or word), and contains none.
    is_unrelated : bool
        Whether the columns are plainly no alternative's, such as ``time_car_scaled``.
    is_ambiguous : bool
        Whether the label, such as "max" or "budget", may name a product as well as a summary.
    is_misnamed : bool
        Whether the columns follow another pattern than the model's, as ``D_price`` for ``price_A``.
    """

    label: Any
    columns: dict[str, str]
    is_similar: bool
    is_unrelated: bool
    is_ambiguous: bool
    is_misnamed: bool


def _tokenize(name: str) -> list[str]:
    """Split ``name`` at separators, capitals and digits, and fold the parts."""
    return [fold_name(token) for token in _TOKEN.findall(name)]


def _classify_label(label: str) -> str:
    if label.isdigit():
        return "number" if len(label) <= _MAX_DIGIT_COUNT else "long number"
    return "letter" if len(label) == 1 else "word"


def _infer_templates(resolved: ColumnMap, alternatives: Alternatives) -> list[_Template]:
    """Return the naming patterns that most of each variable's columns follow."""
    templates = []
    for variable, columns in resolved.items():
        counts: Counter[_Template] = Counter()
        for labels in alternatives.spellings:
            for index, column in columns.items():
                name = fold_name(str(column))
                for match in re.finditer(re.escape(fold_name(labels[index])), name):
                    prefix = name[: match.start()].rstrip(_SEPARATOR_CHARACTERS)
                    suffix = name[match.end() :].lstrip(_SEPARATOR_CHARACTERS)
                    counts[_Template(variable, prefix, suffix)] += bool(prefix or suffix)
        templates += [x for x, count in counts.items() if 0 < count == max(counts.values())]
    # The longest first, so that time_wait_tram belongs to time_wait and not to time.
    return sorted(templates, key=lambda x: -len(x.prefix + x.suffix))


def _is_delimited(name: str, label: str) -> bool:
    """Return whether ``label`` is whole tokens of ``name``, unlike "stamp" in "timestamp"."""
    return set(_tokenize(label)) <= set(_tokenize(name))


def _join_tokens(label: str) -> str:
    return f" {' '.join(_tokenize(label))} "


def _is_per_alternative(label: str, known: Sequence[str], labels: set[str]) -> bool:
    """Return whether ``label`` is like "car x", and ``labels`` has that for all ``known`` ones.

    All three hold results of `_join_tokens`.
    """
    pieces = [label.partition(x) for x in (*known, *labels) if x != label and x in label]
    return len(known) > 1 and any(
        all(before + x + after in labels for x in known) for before, _, after in pieces
    )


def _convert_label(label: str, resolved: ColumnMap, alternatives: Alternatives) -> Any:
    """Give ``label`` the type and the case of the known labels."""
    if label.isdecimal() and alternatives.codes.dtype.kind in "iuf":
        return int(label)
    names = alternatives.names
    pairs = (pair for columns in resolved.values() for pair in columns.items())
    if any(names[index] not in str(column) for index, column in pairs):
        for convert in (str.lower, str.upper, str.title):
            if all(name == convert(name) for name in names):
                return convert(label)
    return label


def _group_columns(
    names: Iterable[str],
    templates: Sequence[_Template],
    resolved: ColumnMap,
    alternatives: Alternatives,
) -> dict[str, dict[str, str]]:
    """Return the columns ``names`` that fit one of ``templates``, by label and variable."""
    delimited_variables = {
        variable
        for variable, columns in resolved.items()
        for labels in alternatives.spellings
        if all(_is_delimited(str(name), labels[j]) for j, name in columns.items())
    }
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    first_spellings: dict[str, str] = {}
    for name in names:
        for template in templates:
            label = template.extract_label(name)
            if label and (
                template.variable not in delimited_variables or _is_delimited(name, label)
            ):
                label = first_spellings.setdefault(fold_name(label), label)
                groups[label].setdefault(template.variable, name)
                break
    return groups


def _group_misnamed_columns(
    names: Iterable[str], resolved: ColumnMap, alternatives: Alternatives
) -> dict[str, dict[str, str]]:
    """Return the labels that precede or follow several variables in the columns ``names``."""
    templates = [
        _Template(variable, *affixes)
        for variable in sorted(resolved, key=len, reverse=True)
        for affixes in ((fold_name(variable), ""), ("", fold_name(variable)))
    ]
    groups = _group_columns(names, templates, resolved, alternatives)
    return {label: columns for label, columns in groups.items() if len(columns) > 1}


def find_candidates(
    frame: pd.DataFrame,
    resolved: ColumnMap,
    alternatives: Alternatives,
    used: Collection[Any],
    fitted_frame: pd.DataFrame,
) -> list[Candidate]:
    """Group the columns of ``frame`` that follow the names of ``resolved`` by their label.

    Parameters
    ----------
    frame : DataFrame
    resolved : mapping
        The columns of ``fitted_frame`` by variable and index among ``alternatives``.
    alternatives : Alternatives
    used : collection
        The columns that have another role.
    fitted_frame : DataFrame
    """
    known = [label for labels in alternatives.spellings for label in labels]
    known_keys, known_forms = set(map(fold_name, known)), set(map(_classify_label, known))
    max_token_count = max(len(_tokenize(label)) for label in known)
    indices = sorted({index for columns in resolved.values() for index in columns})
    spellings = [[_join_tokens(labels[j]) for j in indices] for labels in alternatives.spellings]
    names = [x for x in frame.columns.unique() if isinstance(x, str) and x not in used]
    groups = _group_columns(names, _infer_templates(resolved, alternatives), resolved, alternatives)
    grouped = {name for columns in groups.values() for name in columns.values()}
    remaining = [name for name in names if name not in grouped]
    misnamed = _group_misnamed_columns(remaining, resolved, alternatives) if remaining else {}
    joined_labels = set(map(_join_tokens, groups | misnamed))

    candidates = []
    for label, columns in (misnamed | groups).items():
        if fold_name(label) in known_keys:
            continue
        tokens, form = _tokenize(label), _classify_label(label)
        contains_known = not known_keys.isdisjoint(tokens)
        is_status_quo = tokens == [_STATUS_QUO]
        is_unrelated = (
            not (is_status_quo or _DERIVED_WORDS.isdisjoint(tokens))
            or (form == "long number" and form not in known_forms)
            or any(_is_per_alternative(_join_tokens(label), x, joined_labels) for x in spellings)
        )
        if len(columns) == 1 and not is_unrelated:
            ((variable, name),) = columns.items()
            sibling = next(iter(resolved[variable].values()))
            is_unrelated = (
                (contains_known and len(resolved) > 1)
                or len(tokens) > max_token_count + contains_known
                or (_is_numeric(fitted_frame, sibling) and not _is_numeric(frame, name))
            )
        converted = _convert_label(label, resolved, alternatives)
        is_misnamed = label not in groups
        is_ambiguous = is_misnamed or is_status_quo or not _AMBIGUOUS_WORDS.isdisjoint(tokens)
        is_similar = form in known_forms and not contains_known and not is_ambiguous
        candidates.append(
            Candidate(converted, columns, is_similar, is_unrelated, is_ambiguous, is_misnamed)
        )
    return candidates


def _is_numeric(frame: pd.DataFrame, name: Any) -> bool:
    return table.is_numeric(table.column(frame, name))


def is_corroborated(candidate: Candidate, names: Iterable[Any], alternatives: Alternatives) -> bool:
    """Return whether ``candidate`` has more evidence than a single column with a word for a label.

    That is a second column, a number or a letter for a label, or a variable outside the model
    that the table's column ``names`` have for both it and the known ``alternatives``.
    """
    label = fold_name(table.text(candidate.label))
    if len(candidate.columns) > 1 or _classify_label(label) != "word":
        return True
    folded = {fold_name(str(name)) for name in names}
    others = folded - set(map(fold_name, candidate.columns.values()))
    return any(
        all(before + fold_name(x) + after in folded for x in alternatives.names)
        for before, match, after in (name.partition(label) for name in others)
        if match
    )
