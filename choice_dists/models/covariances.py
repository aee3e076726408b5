"""Ways to parameterise a covariance matrix. Each ``sample`` returns its SDs and correlations."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from choice_dists.core.errors import ModelError
from choice_dists.models.priors import Correlation, Priors, Vector, fill_lower, get_support, static
from choice_dists.models.restrictions import Restriction

#: Lets a correlation of exactly ±1 be factorised.
ROOT_RIDGE = 1e-13


class Covariance(Protocol):
    """A covariance matrix as NumPyro sites."""

    def sample(self) -> tuple[Array, Array]:
        """Declare the sites; return the SDs (d,) and the correlations (d, d)."""
        ...


def root_of(sds: Array, correlation: Array) -> Array:
    """Return the Cholesky factor of a covariance, which may be singular."""
    if len(sds) == 1:
        return sds[:, None]
    return sds[:, None] * jnp.linalg.cholesky(correlation + ROOT_RIDGE * np.eye(len(sds)))


def split(matrix: Array) -> tuple[Array, Array]:
    """Return a covariance's SDs and correlations, which are zero beside an SD of zero."""
    variances = jnp.diagonal(matrix)
    sds = jnp.sqrt(jnp.where(variances > 0, variances, 1))
    correlation = jnp.where(np.eye(len(matrix), dtype=bool), 1, matrix / sds / sds[:, None])
    return jnp.where(variances > 0, sds, 0), correlation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scaled:
    """SDs and a correlation matrix, with any ``pinned`` covariances (d, d) added."""

    sds: Vector
    correlation: Correlation
    pinned: np.ndarray | None = None

    def sample(self) -> tuple[Array, Array]:
        """Declare the sites; return the SDs and the correlations."""
        sds, correlation = self.sds.sample(), self.correlation.sample()
        if self.pinned is not None:
            correlation = correlation + self.pinned / sds / sds[:, None]
        if self.correlation.entries is not None:
            # NaN rules out what is not a correlation matrix.
            correlation = correlation + 0 * jnp.linalg.cholesky(correlation).sum()
        return sds, correlation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factored:
    """L L', where the entries of the lower triangular L are restricted."""

    entries: Vector
    size: int = static()

    @classmethod
    def build(
        cls, name: str, restriction: Restriction, guess: np.ndarray, priors: Priors
    ) -> tuple[Factored, np.ndarray, np.ndarray]:
        """Centre the free entries near the covariance ``guess`` (d, d).

        Also returns the covariance there and at another point, which shows what is constant.
        """
        size, (rows, columns) = len(guess), np.tril_indices(len(guess))
        sds = np.sqrt(np.diag(guess))[rows]
        matrix, target = restriction.matrix / sds[:, None], np.linalg.cholesky(guess)[rows, columns]
        # The nudge keeps the start off the saddle where a whole column is zero.
        nearest = np.linalg.lstsq(matrix, (target - restriction.offset) / sds + 0.01)[0]
        centre = restriction.offset + restriction.matrix @ nearest
        scales = 1 / np.abs(matrix).max(0, initial=0)
        if not centre.any():
            raise ModelError(f"restrictions[{name!r}] leaves a covariance of zero.")
        centred = Restriction(restriction.labels, restriction.free, restriction.matrix, centre)
        entries = Vector.build(name, "real", centred, scales, Priors(None))
        if restriction.free:
            priors.text[name] = "free Cholesky entries Normal(start, the row's starting SD)"
        factors = np.zeros((2, size, size))
        moved = centre + entries.matrix @ np.random.default_rng(0).uniform(0.1, 0.2, len(scales))
        factors[:, rows, columns] = centre, moved
        here, there = factors @ factors.transpose(0, 2, 1)
        return cls(entries, size), here, there

    def sample(self) -> tuple[Array, Array]:
        """Declare the sites; return the SDs and the correlations."""
        factor = fill_lower(self.entries.sample(), self.size, diagonal=True)
        return split(factor @ factor.T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shaped:
    """A matrix rescaled so that its first SD is ``first_sd``.

    The matrix is ``shapes[0]``, or a mixture of several ``shapes`` (n, d, d) in unknown shares.
    """

    first_sd: Vector
    shapes: np.ndarray
    name: str = static()

    def sample(self) -> tuple[Array, Array]:
        """Declare the sites; return the SDs and the correlations."""
        matrix = jnp.asarray(self.shapes[0])
        if (count := len(self.shapes)) > 1:
            prior = dist.Dirichlet(np.full(count, 2.0), validate_args=False)
            matrix = jnp.tensordot(numpyro.sample(f"raw:{self.name} shares", prior), self.shapes, 1)
        sds, correlation = split(matrix)
        return sds / sds[0] * self.first_sd.sample(), correlation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WishartShaped:
    """A Wishart matrix about ``root root'``, rescaled so that its first SD is ``first_sd``.

    The entries of Bartlett's factor are taken relative to the size of its diagonal, which leaves
    no redundant scale.
    """

    first_sd: Vector
    root: np.ndarray
    name: str = static()

    @staticmethod
    def degrees(size: int) -> int:
        """Return the fewest degrees of freedom at which the density vanishes on the boundary."""
        return size + 2

    def sample(self) -> tuple[Array, Array]:
        """Declare the sites; return the SDs and the correlations."""
        size = len(self.root)
        degrees, count = self.degrees(size) - np.arange(size), size * (size - 1) // 2
        diagonal = dist.Dirichlet(degrees / 2, validate_args=False)
        below = dist.MultivariateStudentT(
            1.0 * degrees.sum(),
            np.zeros(count),
            np.eye(count) / degrees.sum() ** 0.5,
            validate_args=False,
        )
        factor = jnp.diag(jnp.sqrt(numpyro.sample(f"raw:{self.name} diagonal", diagonal)))
        factor += fill_lower(
            jnp.asarray(numpyro.sample(f"raw:{self.name} below", below)), size, diagonal=False
        )
        sds, correlation = split(self.root @ factor @ (self.root @ factor).T)
        return sds / sds[0] * self.first_sd.sample(), correlation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drawn:
    """A matrix from the user's prior, rescaled if its first SD is fixed."""

    prior: dist.Distribution
    first_sd: float | None
    name: str = static()

    def sample(self) -> tuple[Array, Array]:
        """Declare the site; return the SDs and the correlations."""
        matrix = jnp.asarray(numpyro.sample(f"raw:{self.name}", self.prior))
        if get_support(self.prior) == dist.constraints.lower_cholesky:
            matrix = matrix @ matrix.T
        sds, correlation = split(matrix)
        return sds if self.first_sd is None else sds / sds[0] * self.first_sd, correlation
