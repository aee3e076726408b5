"""Random-effect terms written as in lme4: ``(1 | g)``, ``(1 + x | g)`` and ``(x || g)``."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term
from scipy.linalg import block_diag

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.protocol import Group
from choice_dists.models import table
from choice_dists.models.effects import RandomEffects
from choice_dists.models.formula import Design, parse_terms
from choice_dists.models.labels import match_labels
from choice_dists.models.table import Levels

_TOKEN = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"|\|\||.", re.S)
_PLACEHOLDER = "\0"


class Bar(NamedTuple):
    """One term: what varies, by which columns together, and whether it is correlated."""

    terms: list[Term]
    columns: tuple[str, ...]
    correlated: bool


def _grouping_columns(text: str) -> list[tuple[str, ...]]:
    """Expand ``a:b`` to one factor of both columns, and ``a/b`` to ``a`` and ``a:b``."""
    if not re.fullmatch(r"\s*(`[^`]+`|[\w.]+)(\s*[:/]\s*(`[^`]+`|[\w.]+))*\s*", text):
        raise ModelError(f"After a bar comes a column, a:b or a/b, not {text.strip()!r}.")
    factors = []
    columns: list[str] = []
    for token in re.findall(r"`[^`]+`|[\w.]+|/", f"{text}/"):
        if token == "/":
            factors.append(tuple(columns))
        else:
            columns.append(token.strip("`"))
    return factors


def lift_bars(formula: str) -> tuple[str, list[Bar]]:
    """Take the bar terms out of a formula, which formulaic cannot read."""
    tokens, bars = _TOKEN.findall(formula), []
    kept: list[str] = []
    depth, opened, bar = 0, 0, None
    for token in tokens:
        kept.append(token)
        if token == "(" and (depth := depth + 1) == 1:
            is_call = re.search(r"[\w`]\s*$", "".join(kept[:-1]))
            opened, bar = -1 if is_call else len(kept), None
        elif token in ("|", "||") and depth == 1 and opened >= 0:
            bar = len(kept) - 1
        elif token == ")" and (depth := depth - 1) == 0 and bar is not None:
            if not re.search(r"(^|[+~])\s*$", "".join(kept[: opened - 1])):
                raise ModelError(f"A term with a bar must be added with +, unlike in {formula!r}.")
            terms = parse_terms("".join(kept[opened:bar]))
            factors = _grouping_columns("".join(kept[bar + 1 : -1]))
            bars += [Bar(terms, columns, kept[bar] == "|") for columns in factors]
            kept[opened - 1 :], bar = [_PLACEHOLDER], None
    rest = re.sub(rf"\+\s*{_PLACEHOLDER}", "", "".join(kept))
    return rest.replace(_PLACEHOLDER, "1"), bars


def _encode(
    frame: pd.DataFrame, columns: Sequence[str], known: Sequence[Levels] = ()
) -> tuple[np.ndarray, Levels]:
    """Return each row's level of a factor. Labels that match ``known`` ones are written alike."""
    encoded = [Levels.encode(table.column(frame, name)) for name in columns]
    if len(encoded) == 1:
        return encoded[0]
    combinations, codes = np.unique([x for x, _ in encoded], axis=1, return_inverse=True)
    spellings = [np.array(levels.names) for _, levels in encoded]
    for k, fitted in enumerate(known):
        indices = match_labels(fitted.values, encoded[k][1].values)
        spellings[k] = np.where(indices < 0, spellings[k], np.array(fitted.names)[indices])
    names = [spelling[x] for spelling, x in zip(spellings, combinations, strict=True)]
    labels = pd.Index(map(":".join, zip(*names, strict=True)), name=":".join(columns))
    if labels.has_duplicates:
        raise DataError(
            f"Several levels of {labels.name!r} read {listing(labels[labels.duplicated()])}. "
            "Remove the colons."
        )
    return codes.ravel(), Levels(labels)


class Membership(NamedTuple):
    """Rows' levels (n,) of a factor, and the columns (n, d) that its effects multiply."""

    codes: np.ndarray
    levels: Levels
    design: np.ndarray

    def shift(self, effects: Any) -> Any:
        """Return what the levels' effects (N, d) add to each row."""
        return (self.design * effects[self.codes]).sum(-1)


@dataclass(frozen=True)
class Factor:
    """A grouping factor, with the independent blocks of effects that its terms give it."""

    columns: tuple[str, ...]
    designs: Sequence[Design]
    blocks: Sequence[RandomEffects]
    #: The levels of each of several ``columns`` in the fitted data.
    column_levels: Sequence[Levels]

    @classmethod
    def learn(cls, bars: Sequence[Bar], frame: pd.DataFrame) -> tuple[Membership, Factor]:
        """Read the terms that share one factor."""
        columns, name = bars[0].columns, ":".join(bars[0].columns)
        matrices, designs = zip(*(Design.learn(bar.terms, frame) for bar in bars), strict=True)
        blocks = [
            RandomEffects(tuple(x.labels), name, tuple(range(len(x.labels) * bar.correlated)), k)
            for k, (x, bar) in enumerate(zip(designs, bars, strict=True))
        ]
        crossed = columns if len(columns) > 1 else ()
        column_levels = [Levels.encode(table.column(frame, x))[1] for x in crossed]
        factor = cls(columns, designs, blocks, column_levels)
        if not all(x.labels for x in designs):
            raise ModelError(f"A term for {name!r} has nothing before its bar.")
        if (names := pd.Index(factor.effects)).has_duplicates:
            raise ModelError(
                f"{listing(names[names.duplicated()])} varies by {name!r} twice. Write (0 + x | "
                f"{name}) for a slope without an intercept."
            )
        membership = Membership(*_encode(frame, columns), np.hstack(matrices))
        if len(membership.levels.values) < 2:
            raise DataError(f"{name!r} has a single level, so nothing can vary by it.")
        return membership, factor

    @property
    def name(self) -> str:
        """The factor's name."""
        return ":".join(self.columns)

    @property
    def effects(self) -> list[str]:
        """The names of its d effects."""
        return [name for block in self.blocks for name in block.names]

    def read(self, frame: pd.DataFrame) -> Membership:
        """Read new data. Without the factor's columns, every row is a new level."""
        design = np.hstack([design.apply(frame) for design in self.designs])
        if all(table.has(frame, name) for name in self.columns):
            return Membership(*_encode(frame, self.columns, self.column_levels), design)
        return Membership(*table.strangers(len(frame)), design)

    def root(self, values: Mapping[str, float]) -> np.ndarray:
        """Return the Cholesky factor (d, d) of the effects' covariance."""
        return block_diag(*(block.root(values) for block in self.blocks))

    def group(self, levels: Levels, constants: Mapping[str, float]) -> Group:
        """Describe the factor to the estimators."""
        site = f"raw:effects({self.name})"
        return Group(
            self.name, levels.values, self.effects, lambda x: self.root({**constants, **x}), site
        )


def learn_factors(bars: Sequence[Bar], frame: pd.DataFrame) -> list[tuple[Membership, Factor]]:
    """Gather the terms by factor."""
    factors = dict.fromkeys(frozenset(bar.columns) for bar in bars)
    return [Factor.learn([x for x in bars if set(x.columns) == key], frame) for key in factors]


def known_effects(
    effects: pd.Series | None, group: str, names: Sequence[str], levels: Levels
) -> tuple[np.ndarray, np.ndarray]:
    """Look levels up among a fit's modes; return their effects (N, d), and which were seen."""
    values = np.full((len(levels.values), len(names)), np.nan)
    if effects is None:
        return np.zeros_like(values), np.zeros(len(values), bool)
    if not levels.anonymous:
        modes = effects[effects.index.get_level_values("group") == group]
        codes, fitted = pd.factorize(modes.index.get_level_values("level"))
        columns = pd.Index(names).get_indexer(modes.index.get_level_values("effect"))
        # The last row stays NaN, for the levels that match none.
        by_level = np.full((len(fitted) + 1, len(names)), np.nan)
        by_level[codes[columns >= 0], columns[columns >= 0]] = modes.to_numpy(float)[columns >= 0]
        values = by_level[match_labels(fitted, levels.values)]
    return np.nan_to_num(values), ~np.isnan(values).any(1)
