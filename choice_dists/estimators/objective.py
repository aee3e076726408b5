"""The one form in which the optimiser sees any model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from choice_dists.core.protocol import Description, Units
from choice_dists.estimators.sites import Layout, Prior


@dataclass(frozen=True)
class Request:
    """What changes an estimator's objective.

    ``conditional`` asks for Laplace on a model's conditional likelihood, in place of its own.
    ``sharded`` spreads the units over all of JAX's devices, in every process.
    """

    prior: Prior
    integrate: Any = None
    integration: str = "auto"
    nodes: int | None = None
    conditional: bool = False
    sharded: bool = False

    @property
    def spans_hosts(self) -> bool:
        """Whether other processes hold some of the units."""
        return self.sharded and jax.process_count() > 1


@dataclass(frozen=True)
class Precision:
    """How far an objective's numbers can be trusted.

    Attributes
    ----------
    tolerance : float
        The shortest step worth taking, in standard errors.
    roughness : float
        Gains below this are judged from the gradients, since the values may not show them.
    allowance : float
        The error that is acceptable in its log-likelihood, if it is numerical integration.
    step : float
        Of a finite difference, in standard errors.
    has_modes : bool
        Whether it searches for the modes of random effects.
    kinked : bool
        Whether the values jump so much that only the gradient can be followed.
    """

    tolerance: float = 0.0
    roughness: float = 0.0
    allowance: float = 0.0
    step: float = 1e-5
    has_modes: bool = False
    kinked: bool = False


EXACT = Precision()
SIMULATED = Precision(tolerance=0.01, allowance=0.3)


@dataclass(frozen=True)
class Point:
    """The objective at one position.

    Attributes
    ----------
    position, gradient : arrays of shape (P,)
    value : float
        The log-likelihood, plus the log prior for a MAP fit.
    loglik : float
    score : array of shape (P,)
        The gradient of the log-likelihood alone.
    by_unit : array of shape (N,), optional
        Each unit's log-likelihood, unweighted.
    outer : array of shape (P, P), optional
        The outer product of the scores, where it comes at no cost.
    error : float, optional
        The numerical error of ``loglik``, if it is known.
    noise : array of shape (P,), optional
        A typical simulation error of ``gradient``: half the gap between two half samples.
    """

    position: np.ndarray
    value: float
    gradient: np.ndarray
    loglik: float
    score: np.ndarray
    by_unit: np.ndarray | None
    outer: np.ndarray | None = None
    error: float | None = 0.0
    noise: np.ndarray | None = None

    @property
    def finite(self) -> bool:
        """Whether the value and the gradient are usable."""
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


class Curvature(NamedTuple):
    """Second-order information at one position.

    Attributes
    ----------
    hessian : array of shape (P, P)
        The negative Hessian of the objective.
    prior : array of shape (P, P)
        The prior's part of it.
    scores : array of shape (N, P), optional
        Each unit's score, unweighted. A likelihood written as one sum has none, and a
        very large sample leaves them to its objective's ``scores`` method.
    """

    hessian: np.ndarray
    prior: np.ndarray
    scores: np.ndarray | None


class Evaluation(NamedTuple):
    """Units' weighted log-likelihoods (N,) or their sum (1,), the log prior and the report (k,)."""

    logliks: Any
    log_prior: Any
    reported: Any


class Objective(Protocol):
    """A function to maximise.

    Attributes
    ----------
    name : str
    precision : Precision
    patience : int
        How many iterations cost about as much as a Hessian is worth.
    """

    name: str
    precision: Precision
    patience: int

    def evaluate(self, position: np.ndarray) -> Point:
        """Return the value and the gradient."""
        ...

    def curvature(self, point: Point, guess: np.ndarray | None) -> Curvature:
        """Return the true curvature, given a guess (P, P) at the negative Hessian."""
        ...

    def scores(self, position: np.ndarray) -> np.ndarray:
        """Return each unit's score (N, P), as accurately as curvature needs it."""
        scores = self.curvature(self.evaluate(position), None).scores
        assert scores is not None
        return scores

    def without_slopes(self) -> Objective:
        """Return an objective with the same values, whose gradient may be left at zero."""
        return self

    def explain(self, position: np.ndarray) -> str:
        """Say why the objective is not finite."""
        ...


@dataclass(frozen=True)
class Problem:
    """A model made ready to optimise.

    Attributes
    ----------
    description : Description
    layout : Layout
    labels : sequence of str
        Of the k reported parameters.
    report : callable
        Maps a position (P,) to the reported parameters (k,) and their Jacobian (k, P).
    site_values : callable
        Maps a position to the value of each site.
    origin : array of shape (P,)
        A feasible position.
    objectives : sequence of Objective
        From fast to accurate.
    units : Units, optional
    find_modes : callable, optional
        Maps the name of the most accurate objective, and its point, to the `Modes` there.
    expand_effects : callable, optional
        Maps a position to the modes (N, d) and precisions (N, d, d) of a block model's standard
        normal effects. They are NaN where no mode was found.
    effect_moments : callable, optional
        Maps a position to those effects' conditional means (N, d) and covariances (N, d, d).
    vary : callable, optional
        For a traced model. It takes a function from data to a model, and example data, and
        returns a function from such data to objectives that have each unit's score.
    pure : callable, optional
        Where one formula is the whole likelihood, a JAX function from a position to an
        `Evaluation`. It also takes a stand-in: a traced model, or the data of the blocks.
    spare : sequence of Objective
        Those that a fit leaves out, though a saved one may have used them.
    """

    description: Description
    layout: Layout
    labels: Sequence[str]
    report: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    site_values: Callable[[np.ndarray], dict[str, np.ndarray]]
    origin: np.ndarray
    objectives: Sequence[Objective]
    units: Units | None
    find_modes: Callable[[str, Point], Any] | None = None
    expand_effects: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    effect_moments: Callable[[np.ndarray], list[np.ndarray]] | None = None
    vary: Callable[[Callable, Any], Callable[[Any], Sequence[Objective]]] | None = None
    pure: Callable[..., Evaluation] | None = None
    spare: Sequence[Objective] = ()

    def labelled(self, position: np.ndarray) -> dict[str, float]:
        """Return the reported parameters by label."""
        return dict(zip(self.labels, self.report(position)[0], strict=True))

    def bends(self, position: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return how the report's Jacobian changes (k, P, n) over small ``steps`` (n, P)."""
        changes = [self.report(position + x)[1] - self.report(position - x)[1] for x in steps]
        return np.stack(changes, -1) / 2

    def objective(self, name: str) -> Objective:
        """Return the objective that has a name."""
        return next(x for x in (*self.objectives, *self.spare) if x.name == name)
