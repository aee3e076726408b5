"""Affine restrictions b = H θ + f, and the friendly ways to write them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError, listing, suggestion


@dataclass(frozen=True)
class Restriction:
    """The k ``labels`` as ``matrix`` (k, n) times the n ``free`` parameters plus ``offset``."""

    labels: tuple[str, ...]
    free: tuple[str, ...]
    matrix: np.ndarray
    offset: np.ndarray

    @classmethod
    def none(cls, labels: Sequence[str]) -> Restriction:
        """Leave every parameter free."""
        return cls(tuple(labels), tuple(labels), np.eye(len(labels)), np.zeros(len(labels)))

    @classmethod
    def given(cls, name: str, labels: Sequence[str], pair: Any) -> Restriction:
        """Read the user's (H, f). Pandas objects are aligned by label."""
        expected = (
            f"restrictions[{name!r}] must be (H, f), with a row for each of {listing(labels, 30)}"
        )
        try:
            matrix, offset = (
                np.asarray(
                    x.loc[list(labels)] if isinstance(x, pd.DataFrame | pd.Series) else x, float
                )
                for x in pair
            )
            offset = np.broadcast_to(offset, len(labels))
        except KeyError, TypeError, ValueError:
            raise ModelError(f"{expected}.") from None
        if (
            matrix.ndim != 2
            or len(matrix) != len(labels)
            or not np.isfinite([*matrix.flat, *offset]).all()
        ):
            raise ModelError(f"{expected}.")
        if matrix.size and np.linalg.matrix_rank(matrix) < matrix.shape[1]:
            raise ModelError(f"The columns of H in restrictions[{name!r}] must be independent.")
        return cls(
            tuple(labels), tuple(f"{name}[{k}]" for k in range(matrix.shape[1])), matrix, offset
        )

    def _impose(self, weights: np.ndarray, value: float, wording: str) -> Restriction:
        """Require weights' b = value, by solving for one free parameter."""
        row, gap = weights @ self.matrix, value - weights @ self.offset
        if np.allclose(row, 0, atol=1e-12 * np.abs(weights) @ np.abs(self.matrix)):
            if not np.isclose(weights @ self.offset, value, rtol=1e-9, atol=0):
                raise ModelError(f"{wording} contradicts another restriction.")
            return self
        # Of equal candidates the last goes, so that the first named stays free.
        k = len(row) - 1 - int(np.argmax(np.abs(row)[::-1]))
        slope = self.matrix[:, k] / row[k]
        matrix = np.delete(self.matrix - np.outer(slope, row), k, axis=1)
        return Restriction(
            self.labels, self.free[:k] + self.free[k + 1 :], matrix, self.offset + slope * gap
        )

    def _pick(self, label: str, argument: str) -> np.ndarray:
        if label not in self.labels:
            raise ModelError(
                f"{argument} names {label!r}, which is no coefficient. "
                f"{suggestion(label, self.labels)}"
            )
        return (np.array(self.labels) == label).astype(float)

    def fix(self, values: Mapping[str, float]) -> Restriction:
        """Fix those of the parameters that ``values`` names."""
        result = self
        for label in filter(values.__contains__, self.labels):
            result = result._impose(self._pick(label, "fixed="), values[label], f"Fixing {label!r}")
        return result

    def equate(self, groups: Iterable[Sequence[str]]) -> Restriction:
        """Make the parameters within each group equal."""
        result = self
        for group in groups:
            if isinstance(group, str) or len(group) < 2:
                raise ModelError("equal= takes groups of labels, such as [('time[A]', 'time[B]')].")
            for label in group[1:]:
                weights = self._pick(label, "equal=") - self._pick(group[0], "equal=")
                result = result._impose(weights, 0.0, f"Equating {listing(group)}")
        return result

    @property
    def varies(self) -> np.ndarray:
        """Which parameters (k,) are estimated."""
        return (self.matrix != 0).any(1)

    @property
    def sets_scale(self) -> bool:
        """Whether multiplying every parameter by a constant would break the restriction."""
        nearest = self.matrix @ np.linalg.lstsq(self.matrix, self.offset)[0]
        return not np.allclose(
            nearest, self.offset, rtol=0, atol=1e-10 * np.abs(self.offset).max(initial=0)
        )


def read_fixed(fixed: Mapping[str, Any] | None, labels: Sequence[str]) -> dict[str, float]:
    """Check the user's ``fixed=`` against the model's labels."""
    if fixed is not None and not isinstance(fixed, Mapping | pd.Series):
        raise ModelError("fixed= takes values by label, such as {'price': -1.0}.")
    values = {}
    for name, value in ({} if fixed is None else fixed).items():
        # A covariance or a correlation is the same either way round.
        swapped = re.sub(r"^(Sigma\[|corr\()(.+),(.+?)(\]|\|.*)$", r"\1\3,\2\4", str(name))
        label = name if name in labels else swapped
        if label not in labels:
            raise ModelError(
                f"fixed= names {name!r}, which is no parameter. {suggestion(name, labels)}"
            )
        if not isinstance(value, int | float | np.number) or not np.isfinite(value):
            raise ModelError(f"{label!r} must be fixed at a finite number, not {value!r}.")
        values[label] = float(value)
    return values
