"""The covariance of the errors' differences from the base alternative."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from choice_dists.core.errors import ModelError, check_option, listing
from choice_dists.models.covariances import Drawn, Factored, Scaled, Shaped, WishartShaped
from choice_dists.models.effects import Part, cholesky_labels
from choice_dists.models.priors import Correlation, Priors, Vector, get_support, lower_triangle
from choice_dists.models.restrictions import Restriction
from choice_dists.models.table import text

NAME = "Sigma"


@dataclass(frozen=True)
class Errors:
    """An error structure.

    Attributes
    ----------
    others : list of str
        The m alternatives other than the base.
    kind : {"full", "diagonal", "iid", "given", "restricted"}
    shapes : array of shape (n, m, m)
        The differenced covariances that the structure mixes, or a typical one.
    restriction : Restriction or None
        On the Cholesky factor.
    """

    others: list[str]
    kind: str
    shapes: np.ndarray
    restriction: Restriction | None = None

    @classmethod
    def read(cls, errors: Any, pair: Any, names: list[str], base: int) -> Errors:
        """Interpret ``errors=``, and ``pair``, the (H, f) of any restriction."""
        others, eye = names[:base] + names[base + 1 :], np.eye(len(names))
        difference = np.delete(eye, base, axis=0) - eye[base]
        if not isinstance(errors, str):
            kind, shape = "given", difference @ _given_matrix(errors, names) @ difference.T
            if np.linalg.eigvalsh(shape)[0] <= 1e-10 * np.trace(shape):
                raise ModelError(
                    "The differences of the given errors must have a positive definite covariance."
                )
        else:
            check_option("errors", errors, ("full", "diagonal", "iid"))
            kind, shape = errors, difference @ difference.T / 2
        if pair is not None:
            if kind != "full":
                raise ModelError(f"restrictions[{NAME!r}] replaces errors=. Give only one of them.")
            return cls(
                others,
                "restricted",
                shape[None],
                Restriction.given(NAME, cholesky_labels(others), pair),
            )
        if kind != "diagonal":
            return cls(others, kind, shape[None])
        if len(names) == 2:
            raise ModelError(
                "errors='diagonal' is not identified with two alternatives. Use 'iid'."
            )
        return cls(others, kind, np.einsum("ij,kj->jik", difference, difference))

    @property
    def _entries(self) -> list[tuple[int, int]]:
        return lower_triangle(len(self.others), diagonal=True)

    @property
    def labels(self) -> list[str]:
        """The labels of the covariance's distinct entries."""
        return [f"{NAME}[{self.others[j]},{self.others[i]}]" for i, j in self._entries]

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The range (lower, upper) of each variance, by label."""
        entries = zip(self.labels, self._entries, strict=True)
        return {label: (0.0, np.inf) for label, (i, j) in entries if i == j}

    @property
    def positions(self) -> list[int]:
        """Where each label lies in the flattened matrix."""
        return [i * len(self.others) + j for i, j in self._entries]

    def _labelled(self, matrix: np.ndarray) -> dict[str, float]:
        return dict(zip(self.labels, matrix.ravel()[self.positions].tolist(), strict=True))

    def _symmetric(self, entries: list[float]) -> np.ndarray:
        matrix = np.zeros((len(self.others),) * 2)
        matrix.flat[self.positions] = entries
        return matrix + np.tril(matrix, -1).T

    def matrix(self, values: Mapping[str, float]) -> np.ndarray:
        """Return the covariance (m, m) that labelled values describe."""
        if self.kind in ("iid", "given"):
            return self.shapes[0] * values[self.labels[0]] / self.shapes[0, 0, 0]
        return self._symmetric([values[label] for label in self.labels])

    def normalised(self, fixed: Mapping[str, float], scale_is_set: bool) -> dict[str, float]:
        """Return the fixed entries, with the first variance unless the scale is already set."""
        own = {label: fixed[label] for label in self.labels if label in fixed}
        allowed = {"full": self.labels, "diagonal": self.labels[:1], "iid": self.labels[:1]}
        if refused := [label for label in own if label not in allowed.get(self.kind, ())]:
            raise ModelError(f"{listing(refused)} cannot be fixed when the errors are {self.kind}.")
        for (i, j), label in zip(self._entries, self.labels, strict=True):
            if i == j and own.get(label, 1) <= 0:
                raise ModelError(f"The variance {label!r} must be fixed at a positive value.")
        if self.kind == "given":
            return {self.labels[0]: self.shapes[0, 0, 0]}
        if self.restriction is not None:
            if not (scale_is_set or self.restriction.sets_scale):
                raise ModelError(
                    f"Nothing fixes the scale. Give restrictions[{NAME!r}] a non-zero f, or "
                    "fix a coefficient."
                )
            return {}
        return own if scale_is_set else {self.labels[0]: 1.0} | own

    def known_sd(self, fixed: Mapping[str, float]) -> float | None:
        """Return roughly the SD of an error difference, unless its scale is estimated."""
        if self.restriction is not None and self.restriction.sets_scale:
            return float(np.abs(self.restriction.offset).max())
        return max(map(abs, fixed.values()), default=0) ** 0.5 or None

    def part(self, sd: float, fixed: Mapping[str, float], priors: Priors, *, drawn: bool) -> Part:
        """Parameterise, starting near ``sd``.

        A prior on the whole matrix is used only if ``drawn``. Maximum likelihood takes SDs and
        correlations, which have no redundant scale and show which of them is on a boundary.
        """
        typical = self.shapes.mean(0) / self.shapes.mean(0)[0, 0] * sd**2
        if self.restriction is not None:
            factor, here, there = Factored.build(NAME, self.restriction, typical, priors)
            if np.linalg.eigvalsh(here)[0] <= 1e-10 * np.trace(here):
                raise ModelError(f"restrictions[{NAME!r}] makes the covariance singular.")
            start, moved = self._labelled(here), self._labelled(there)
            return Part.probed(factor, start, moved)
        if self.kind == "full":
            return self._full_part(sd, fixed, priors, drawn)
        sites = Shaped(self._sds(self.labels[:1], sd, fixed, priors), self.shapes, NAME)
        if self.kind == "diagonal":
            priors.text[f"{NAME}, shares of variance"] = "Dirichlet(2)"
        labels = self.labels if self.kind == "diagonal" else self.labels[:1]
        return Part(
            sites, self._labelled(typical), [label for label in labels if label not in fixed]
        )

    def _sds(
        self, variances: list[str], sd: float, fixed: Mapping[str, float], priors: Priors
    ) -> Vector:
        sds = Restriction.none(variances).fix({x: fixed[x] ** 0.5 for x in variances if x in fixed})
        if sds.free:
            priors.text[f"{NAME}, free SDs"] = f"Gamma(2, {1 / sd:.3g})"
        return Vector.build(
            f"{NAME} SDs", "positive", sds, np.full(len(sds.free), sd), Priors(None)
        )

    def _full_part(
        self, sd: float, fixed: Mapping[str, float], priors: Priors, drawn: bool
    ) -> Part:
        size = len(self.others)
        variances = [x for x, (i, j) in zip(self.labels, self._entries, strict=True) if i == j]
        covariances = [label for label in self.labels if label not in variances]
        pinned = {label: fixed[label] for label in covariances if label in fixed}
        sds = np.array([fixed.get(label, sd**2) for label in variances]) ** 0.5
        for correlation in (0.5, 0.0):
            typical = np.outer(sds, sds) * (correlation + (1 - correlation) * np.eye(size))
            start = self._labelled(typical) | pinned
            if np.linalg.eigvalsh(self.matrix(start))[0] > 0:
                break
        else:
            raise ModelError(f"The fixed {listing(pinned)} are too large for the variances.")
        estimated = [label for label in self.labels if label not in fixed]

        prior = priors.given.get(NAME)
        if prior is None and drawn and size > 1 and set(fixed) <= {self.labels[0]}:
            # This is a prior on undifferenced errors that treats all alternatives alike.
            priors.take(
                NAME,
                (size, size),
                f"Wishart({WishartShaped.degrees(size)}) about iid errors, rescaled",
            )
            first = self._sds(variances[:1], sd, fixed, priors)
            return Part(
                WishartShaped(first, np.linalg.cholesky(1 + np.eye(size)), NAME), start, estimated
            )
        if prior is not None and get_support(prior) in (
            constraints.positive_definite,
            constraints.lower_cholesky,
        ):
            if set(fixed) - {self.labels[0]}:
                raise ModelError(
                    f"With a prior on the matrix {NAME!r}, only its first variance can be fixed."
                )
            priors.take(NAME, (size, size), "")
            if drawn:
                return Part(Drawn(prior, sds[0] if fixed else None, NAME), start, estimated)
            priors = Priors(None)
        entries = Restriction.none(covariances).fix(dict.fromkeys(pinned, 0.0))
        sites = Scaled(
            self._sds(variances, sd, fixed, priors),
            Correlation.build(NAME, size, range(size), entries, priors),
            self._symmetric([pinned.get(label, 0.0) for label in self.labels]) if pinned else None,
        )
        return Part(sites, start, estimated)


def _given_matrix(errors: Any, names: list[str]) -> np.ndarray:
    """Read a covariance of the undifferenced errors. A DataFrame is aligned by label."""
    expected = (
        "errors= takes 'full', 'diagonal', 'iid', or a symmetric matrix with a row and a column "
        f"for each of {listing(names, 20)}."
    )
    try:
        if hasattr(errors, "loc"):
            errors = errors.rename(index=text, columns=text).loc[names, names]
        matrix = np.asarray(errors, float)
    except KeyError, TypeError, ValueError:
        raise ModelError(expected) from None
    if matrix.shape != (len(names),) * 2 or not np.allclose(matrix, matrix.T):
        raise ModelError(expected)
    return matrix
