"""The three-part formula ``choice ~ generic | decider's | per-alternative`` as a design."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from choice_dists.core.errors import ModelError, listing, suggestion
from choice_dists.models.formula import INTERCEPT, Encoding, variables
from choice_dists.models.probit.choices import Choices

_GENERIC, _DECIDER, _SPECIFIC = range(3)


class _Source(NamedTuple):
    """Terms that are evaluated together, on the alternatives that ``have`` their variables."""

    terms: list[Term]
    have: tuple[bool, ...] | None

    def select_cells(self, choices: Choices) -> np.ndarray:
        """Return the cells (N, J) that have the variables. An added alternative has them all."""
        have = np.ones(choices.available.shape[1], bool)
        have[: len(self.have or ())] = self.have or ()
        return choices.available & have

    def columns(self, choices: Choices) -> tuple[dict[str, pd.Series], pd.Index]:
        names = variables(self.terms)
        if self.have is None:
            return {name: choices.trait(name) for name in names}, choices.index
        used = self.select_cells(choices)
        return {name: choices.attribute(name, used) for name in names}, choices.cell_index(used)

    def spread(self, choices: Choices, matrix: np.ndarray) -> np.ndarray:
        """Lay a design's rows out on the grid (N, J, p), with zeros where they do not apply."""
        if self.have is None:
            return matrix[:, None] * choices.available[..., None]
        grid = np.zeros((*choices.available.T.shape, matrix.shape[1]))
        grid[self.select_cells(choices).T] = matrix
        return grid.swapaxes(0, 1)


class Coefficient(NamedTuple):
    """One column of the design.

    Attributes
    ----------
    label : str
    names : tuple of str
        What else selects it: its term, and its label without the alternative.
    source, column : int
    alternative : int or None
        The only alternative that it applies to, if it is not generic.
    """

    label: str
    names: tuple[str, ...]
    source: int
    column: int
    alternative: int | None


def _absences(absent: Mapping[str, Any], known: list[str], choices: Choices) -> dict[str, set[int]]:
    if not isinstance(absent, Mapping):
        raise ModelError("absent= takes alternatives by attribute, such as {'wait': ['car']}.")
    result = {}
    for name, labels in absent.items():
        if name not in known:
            raise ModelError(
                f"absent= names {name!r}, which is in neither part one nor three. "
                f"{suggestion(name, known)}"
            )
        each = labels if pd.api.types.is_list_like(labels) else [labels]
        result[name] = {choices.alternatives.position(x, "absent=") for x in each}
        if len(result[name]) == len(choices.alternatives.values):
            raise ModelError(
                f"{name!r} is absent from every alternative. Drop it from the formula."
            )
    return result


def _sources(
    part: int, terms: list[Term], lacking: Mapping[str, set[int]], size: int
) -> Iterator[tuple[Term, _Source]]:
    """Pair each term with the terms that exist wherever it does, which decide its coding."""
    if part == _DECIDER:
        yield from ((term, _Source(terms, None)) for term in terms)
        return
    # Constants belong to part two, but categories are coded against them in any case.
    terms = [term for term in terms if term != INTERCEPT]
    gaps = {term: set().union(*(lacking.get(x, ()) for x in variables([term]))) for term in terms}
    for term in terms:
        companions = [INTERCEPT, *(other for other in terms if gaps[other] <= gaps[term])]
        yield term, _Source(companions, tuple(j not in gaps[term] for j in range(size)))


@dataclass(frozen=True)
class Utility:
    """How choice data become a design (N, J, P)."""

    sources: Sequence[_Source]
    encodings: Sequence[Encoding]
    coefficients: Sequence[Coefficient]

    @classmethod
    def learn(
        cls, parts: list[list[Term]], choices: Choices, base: int, absent: Mapping[str, Any]
    ) -> tuple[np.ndarray, Utility]:
        """Return the design of the fitted data, and the way to repeat it."""
        if len(parts) > 3:
            raise ModelError(
                "The formula has at most three parts: generic | decider's | per-alternative."
            )
        # As in mlogit, `- 1` drops the constants if it is in the only part. A lone 0 is no part.
        drops_constants = len(parts) == 1 and parts[0] and INTERCEPT not in parts[0]
        parts = parts + [[], [] if drops_constants else [INTERCEPT], []][len(parts) :]
        names = choices.alternatives.names
        lacking = _absences(absent, variables(parts[_GENERIC] + parts[_SPECIFIC]), choices)
        sources: list[_Source] = []
        learned, coefficients = [], []
        for part, terms in enumerate(parts):
            for term, source in _sources(part, terms, lacking, len(names)):
                if source not in sources:
                    sources.append(source)
                    learned.append(Encoding.learn(source.terms, *source.columns(choices)))
                k = sources.index(source)
                have = source.have or [j != base for j in range(len(names))]
                for column, stem in learned[k][1].columns(term).items():
                    stem = "asc" if term == INTERCEPT else stem  # noqa: PLW2901
                    targets = [None] if part == _GENERIC else np.flatnonzero(have).tolist()
                    coefficients += [
                        Coefficient(
                            stem if j is None else f"{stem}[{names[j]}]",
                            (str(term), stem),
                            k,
                            column,
                            j,
                        )
                        for j in targets
                    ]
        utility = cls(sources, [encoding for _, encoding in learned], coefficients)
        labels = pd.Index(utility.labels)
        if labels.empty:
            raise ModelError("The formula has no terms.")
        if labels.has_duplicates:
            raise ModelError(
                f"The formula gives {listing(labels[labels.duplicated()])} twice. Keep it in "
                "one part."
            )
        return utility._assemble(choices, [matrix for matrix, _ in learned]), utility

    @property
    def labels(self) -> list[str]:
        """The coefficients' labels."""
        return [coefficient.label for coefficient in self.coefficients]

    def select(self, names: str | Sequence[str], argument: str) -> list[int]:
        """Return the coefficients that have these labels, or belong to these terms."""
        found: set[int] = set()
        for name in [names] if isinstance(names, str) else names:
            matches = [k for k, x in enumerate(self.coefficients) if name == x.label]
            matches = matches or [k for k, x in enumerate(self.coefficients) if name in x.names]
            if not matches:
                raise ModelError(
                    f"{argument} names {name!r}, which is not in the formula. "
                    f"{suggestion(name, self.labels)}"
                )
            found.update(matches)
        return sorted(found)

    def having(self, name: str, choices: Choices) -> list[int]:
        """Return the alternatives that have a variable, or none if it describes the decider."""
        sources = [x for x in self.sources if x.have and name in variables(x.terms)]
        have = [source.select_cells(choices).any(0) for source in sources]
        return np.flatnonzero(np.any(have, axis=0)).tolist()

    def find_misplaced(self, design: np.ndarray, choices: Choices) -> list[str]:
        """Return the labels in parts one and three whose term is equal for all alternatives."""
        groups: dict[tuple[int, int], list[int]] = {}
        for k, coefficient in enumerate(self.coefficients):
            if self.sources[coefficient.source].have is not None:
                groups.setdefault((coefficient.source, coefficient.column), []).append(k)
        labels = []
        for indices in groups.values():
            values = np.where(choices.available, design[..., indices].sum(-1), np.nan)
            if (np.nanmin(values, 1) == np.nanmax(values, 1)).all():
                labels += [self.coefficients[k].label for k in indices]
        return labels

    def _assemble(self, choices: Choices, matrices: list[np.ndarray]) -> np.ndarray:
        grids = [
            source.spread(choices, x) for source, x in zip(self.sources, matrices, strict=True)
        ]
        design = np.zeros((*choices.available.shape, len(self.coefficients)))
        for k, (_, _, source, column, j) in enumerate(self.coefficients):
            cells = slice(None) if j is None else j
            design[:, cells, k] = grids[source][:, cells, column]
        return design

    def design(self, choices: Choices) -> np.ndarray:
        """Return the design (N, J, P) of new data."""
        matrices = []
        for source, encoding in zip(self.sources, self.encodings, strict=True):
            if source.select_cells(choices).any():
                matrices.append(encoding.apply(*source.columns(choices)))
            else:
                matrices.append(np.zeros((0, len(encoding.spec.column_names))))
        return self._assemble(choices, matrices)
