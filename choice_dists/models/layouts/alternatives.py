"""The alternatives of a choice model, and the codes that stand for them in the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.plausibility import skip_plausibility_checks
from choice_dists.models import table
from choice_dists.models.labels import match_labels, normalize_label
from choice_dists.models.table import Levels


def fold_label(label: Any) -> str:
    """Return ``label`` as text without case, surrounding space or Unicode variants."""
    return normalize_label(table.text(label)).strip().casefold()


def _make_index(labels: Sequence[Any]) -> pd.Index:
    return pd.Index(labels, tupleize_cols=False)


@dataclass(frozen=True)
class Alternatives(Levels):
    """The labels of J alternatives.

    Attributes
    ----------
    codes : pandas.Index of length J
        The value that stands for each alternative in the data; by default its label.
    """

    codes: pd.Index = field(kw_only=True)

    @classmethod
    def infer(cls, values: pd.Series, *, keep_unused: bool) -> Alternatives:
        """Return the distinct ``values``, with unused categories if ``keep_unused``."""
        levels = Levels.encode(values, declared=keep_unused)[1]
        return cls(levels.values, declared=levels.declared, codes=levels.values)

    @classmethod
    def parse(cls, argument: Any, column_name: str) -> Alternatives:
        """Read ``alternatives=``: a mapping from codes to labels, or a sequence of labels."""
        if not pd.api.types.is_list_like(argument, allow_sets=False):
            raise ModelError(
                "alternatives= takes a mapping from codes to labels, such as {1: 'train', "
                f"2: 'car'}}, or a list of labels, not {argument!r}. The column that names each "
                "row's alternative in long data is alternative=."
            )
        is_mapping = isinstance(argument, Mapping | pd.Series)
        pairs = list(argument.items()) if is_mapping else [(x, x) for x in argument]
        codes, labels = (_make_index([pair[k] for pair in pairs]) for k in range(2))
        for index in (codes, labels):
            names = pd.Index([fold_label(x) for x in index])
            if (is_invalid := names.duplicated(keep=False) | index.isna() | (names == "")).any():
                raise ModelError(
                    f"alternatives= has repeated or missing values: {listing(index[is_invalid])}. "
                    "Give each alternative one code and one label."
                )
        return cls(labels.rename(column_name), declared=True, codes=codes)

    @property
    def has_distinct_codes(self) -> bool:
        """Whether no code is another alternative's label, so that either can name one."""
        indices = match_labels(self.values, self.codes)
        return bool(((indices < 0) | (indices == np.arange(len(indices)))).all())

    @property
    def spellings(self) -> list[list[str]]:
        """The ways to write all alternatives in column names: as labels, and else as codes."""
        codes = [table.text(code) for code in self.codes]
        return [self.names, codes] if codes != self.names else [self.names]

    def find_indices(self, values: pd.Index) -> np.ndarray:
        """Return the alternative of each of the data's distinct ``values``, or -1."""
        indices = match_labels(self.codes, values)
        if (indices < 0).any() and self.has_distinct_codes:
            return np.where(indices < 0, match_labels(self.values, values), indices)
        return indices

    def position(self, label: Any, argument: str) -> int:
        """Return the alternative that ``argument`` names by its label, or else by its code."""
        if self.has_distinct_codes and (index := self.find_indices(_make_index([label]))[0]) >= 0:
            return int(index)
        return super().position(label, argument)

    def recode(self, values: pd.Series) -> np.ndarray:
        """Return the alternative (rows,) of each of the data's ``values``."""
        # Each label is matched with a known one, whatever its Unicode form.
        with skip_plausibility_checks():
            value_codes, levels = Levels.encode(values)
        indices = self.find_indices(levels.values)
        if (is_unknown := indices < 0).any():
            raise DataError(
                f"{values.name!r} has {listing(levels.values[is_unknown])} in "
                f"{table.rows(values.index, is_unknown[value_codes])}, but the alternatives are "
                f"{listing(self.codes, 20)}. Drop the rows of a non-response, or recode them."
            )
        return indices[value_codes]

    def extend(self, labels: Sequence[Any]) -> Alternatives:
        """Append the alternatives ``labels``, each of which is its own code."""
        if not labels:
            return self
        values = _make_index([*self.values, *labels]).rename(self.values.name)
        return replace(self, values=values, codes=_make_index([*self.codes, *labels]))
