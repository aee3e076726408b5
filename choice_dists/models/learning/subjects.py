"""A learner's data by subject, in blocks that compiled code takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from choice_dists.models import blocks
from choice_dists.models.learning.parameters import Columns
from choice_dists.models.learning.trials import Events, Trials


class Rows(NamedTuple):
    """B subjects' data, padded to T trials.

    Attributes
    ----------
    events : Events of arrays (B, T, ...)
    observed : boolean array of shape (B, T)
    columns : tuple of Columns
        Each is (B, T, ·), or (B, ·) if it does not vary by trial.
    stratum : array of shape (B, G)
        Marks the group whose SDs apply.
    """

    events: Events
    observed: Any
    columns: tuple[Columns, ...]
    stratum: Any


def by_subject(trials: Trials, columns: Columns) -> tuple[Columns, bool]:
    """Keep one row for each subject if the columns allow; say whether they vary by trial."""
    first = trials.sequences.members[trials.sequences.starts]
    varies = any((x != x[first][trials.subject]).any() for x in columns)
    return columns if varies else Columns(*(x[first] for x in columns)), varies


@dataclass(frozen=True)
class Subjects:
    """N subjects' data.

    Attributes
    ----------
    trials : Trials
    columns : sequence of (Columns, bool)
        Each parameter's, as `by_subject` gives them.
    stratum : array of shape (N, G)
    """

    trials: Trials
    columns: Sequence[tuple[Columns, bool]]
    stratum: np.ndarray

    def rows(self, subjects: np.ndarray, length: int) -> tuple[Rows, np.ndarray]:
        """Return some subjects' data, and the input row (B, T) of each trial, or -1."""
        index, real = (trials := self.trials).sequences.padded(subjects, length)
        events = jax.tree.map(lambda x: x[index], trials.events)
        columns = tuple(
            Columns(*(x[index if varies else subjects] for x in own))
            for own, varies in self.columns
        )
        observed = real & (trials.blank | trials.made[index])
        return Rows(events, observed, columns, self.stratum[subjects]), np.where(real, index, -1)

    def blocks(
        self, subjects: np.ndarray, cost: int
    ) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Yield each block's data, its input rows and its positions among ``subjects``."""
        # Rounding lengths up lets similar subjects, fitted one by one, share compiled code.
        lengths = -(-self.trials.sequences.lengths[subjects] // 20) * 20
        for terms, padded, length in blocks.plan(lengths, lambda x: cost * x):
            yield *self.rows(subjects[padded], length), terms

    @cached_property
    def everyone(self) -> list[tuple[Rows, np.ndarray, np.ndarray]]:
        """The blocks of all subjects, for predictions."""
        return list(self.blocks(np.arange(len(self.stratum)), 1))

    @cached_property
    def places(self) -> np.ndarray:
        """Where each input row lies among the flattened trials of `everyone`."""
        rows = np.concatenate([index.ravel() for _, index, _ in self.everyone])
        # The copies that fill a block come after the subjects themselves.
        found, first = np.unique(rows, return_index=True)
        return first[found >= 0]
