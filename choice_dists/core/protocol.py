"""What a model can tell the estimators beyond its NumPyro trace.

Any NumPyro model can be fitted as it is. A model that has a ``describe`` method adds
whichever parts of a `Description` it knows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from jax import Array

from choice_dists.core.errors import ModelError

#: The key, in a site's ``infer`` dictionary, that holds a composite likelihood's criterion.
COMPOSITE = "composite"
#: The key that marks one whose curvature has been adjusted.
ADJUSTED = "adjusted"
_MOST_COPIES = 10_000_000


class Block(NamedTuple):
    """The data of some likelihood terms, one term to a row.

    Attributes
    ----------
    data : pytree of arrays of shape (rows, ...)
    terms : integer array of shape (n,)
        Which terms the first n rows are. Later rows are padding, and are ignored.
    """

    data: Any
    terms: np.ndarray


@dataclass(frozen=True)
class Likelihood:
    """One way to compute the log-likelihood, block by block.

    Attributes
    ----------
    name : str
    log_prob : callable
        A pure, hashable function of (values, data, replicate) that returns one log-likelihood
        for each row of a block's data. Every array in ``values`` has a leading axis of rows,
        so that one reverse pass gives every row's score.
    blocks : sequence of Block
        The same for all of a model's likelihoods.
    replicates : int
        0 if nothing is simulated. Otherwise a row's likelihood is its mean over this many
        replicates. A model's simulated likelihoods differ only in this number.
    options : mapping
        The keyword arguments with which the model itself uses this likelihood.
    simple : bool
        Whether ``log_prob`` also takes values with no axis of rows, and is so short that its
        second derivatives are worth compiling for a large sample.
    spare : bool
        Whether a fit leaves it out for a quicker one. A saved fit may still name it.
    """

    name: str
    log_prob: Callable[[Any, Any, Array], Array]
    blocks: Sequence[Block]
    replicates: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    simple: bool = False
    spare: bool = False


@dataclass(frozen=True)
class Units:
    """The units over which scores are summed: rows, or deciders in a panel.

    Attributes
    ----------
    index : pandas.Index of length N
    weights : array of shape (N,)
        Frequencies, unless ``sampling_scale`` is set.
    clusters : integer array of shape (N,), optional
        Groups of dependent units, within which weights are constant.
    sampling_scale : float, optional
        Marks the weights as sampling weights, which were divided by this to average one.
    """

    index: pd.Index
    weights: np.ndarray
    clusters: np.ndarray | None = None
    sampling_scale: float | None = None


class Conditional(NamedTuple):
    """The likelihood of each unit given its own standard normal effects.

    Attributes
    ----------
    log_prob : callable
        A pure, hashable function of (values, data), as in `Likelihood`. It returns a function
        from effects (d, rows) to each row's log-likelihood.
    blocks : callable
        Returns the blocks, with one row for each unit.
    root : callable
        Maps values with no axis of rows to `Group`'s matrix, in JAX.
    kinked : bool
        Whether the likelihood has kinks in the effects.
    sampled : bool
        Whether it is exact and cheap, so that NUTS should sample the effects.
    """

    log_prob: Callable[[Any, Any], Callable[[Array], Array]]
    blocks: Callable[[], Sequence[Block]]
    root: Callable[[Any], Array]
    kinked: bool = False
    sampled: bool = True


@dataclass(frozen=True)
class Group:
    """A grouping factor, whose effects are a matrix times standard normal ones.

    Attributes
    ----------
    name : str
    levels : pandas.Index of length N
    effects : sequence of d str
    root : callable
        Maps labelled estimates to that lower triangular matrix (d, d), or each unit's (N, d, d).
    site : str, optional
        The latent site (N, d) of the standard normal effects, if the model has one.
    """

    name: str
    levels: pd.Index
    effects: Sequence[str]
    root: Callable[[Mapping[str, float]], np.ndarray]
    site: str | None = None


@dataclass(frozen=True)
class Terms:
    """A likelihood as a weighted sum of terms, which lets the estimators work in blocks.

    Attributes
    ----------
    parameters : callable pytree
        A NumPyro model of the parameters alone. It returns the ``values`` that the likelihoods
        take and the vector of reported parameters. Its leaves are traced, and code is compiled
        once for its structure.
    likelihoods : sequence of Likelihood
        From fast to accurate. Each checks the fit made with those before it. With none, the
        estimators integrate the ``conditional`` likelihood themselves.
    units : Units
    unit : integer array of shape (terms,)
        The unit that each term belongs to.
    weights : array of shape (terms,)
        Each term's weight within its unit.
    conditional : Conditional, optional
        For the description's one group.
    """

    parameters: Callable[[], tuple[Any, Array]]
    likelihoods: Sequence[Likelihood]
    units: Units
    unit: np.ndarray
    weights: np.ndarray
    conditional: Conditional | None = None


@dataclass(frozen=True)
class Description:
    """A model's account of itself.

    Attributes
    ----------
    title : str
    terms : Terms, optional
        Without them, the model is traced and evaluated as one block.
    start : mapping from label to float
    fixed : mapping from label to float
        Parameters that are not estimated.
    composite : bool
    null_loglik : float, optional
    facts : mapping from str to str
        Lines for the summary.
    groups : sequence of Group
        Their effects are integrated out.
    labels : sequence of str
        The parameters to report, each of which is a scalar site. A model that gives them
        holds its own data.
    max_steps : mapping from label to float
        The most that one optimizer step may change an unbounded parameter. A coefficient behind
        a logit or log link needs it, since a long step ends where its gradient has vanished.
    divergence : {"separation", "boundary"}, optional
        What a coefficient that tends to infinity means: that a linear predictor separates the
        outcomes, or that the parameter behind a link function reaches an end of its range.
    """

    title: str = "NumPyro model"
    terms: Terms | None = None
    start: Mapping[str, float] = field(default_factory=dict)
    fixed: Mapping[str, float] = field(default_factory=dict)
    composite: bool = False
    null_loglik: float | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[Group] = ()
    labels: Sequence[str] = ()
    max_steps: Mapping[str, float] = field(default_factory=dict)
    divergence: Literal["separation", "boundary"] | None = None


class Observations(NamedTuple):
    """A formula model's n observations, each repeated as often as its frequency says.

    Attributes
    ----------
    rows : integer array of shape (n,)
        The row, or the probit's occasion, that each one is a copy of.
    weights : array of shape (n,)
        What is left of their weights.
    index : pandas.Index of length n
    responses : mapping from column to array of shape (n,)
        Codes from 0, with -1 for a missed trial, or times. The choice comes first.
    levels : mapping from column to pandas.Index
        What the codes stand for.
    """

    rows: np.ndarray
    weights: np.ndarray
    index: pd.Index  # type: ignore[assignment]
    responses: Mapping[str, np.ndarray]
    levels: Mapping[str, pd.Index]


def copies(weights: np.ndarray, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """Repeat rows by their weights if those are ``whole`` frequencies; return rows and weights."""
    if not whole or (weights % 1).any():
        return np.flatnonzero(weights), weights[weights > 0]
    if weights.sum() > max(_MOST_COPIES, len(weights)):
        raise ModelError(
            f"The frequencies stand for {weights.sum():,.0f} rows, too many to repeat."
        )
    rows = np.repeat(np.arange(len(weights)), weights.astype(int))
    return rows, np.ones(len(rows))


@runtime_checkable
class Described(Protocol):
    """A NumPyro model that can describe itself.

    It may also have ``predict``, ``residuals`` and ``simulate`` methods, which take the
    estimates first, and ``by_unit``, which turns a column into one value for each unit.
    A fit passes those calls on.
    """

    def describe(self, *, priors: bool) -> Description:
        """Describe the model, for an estimator that uses its priors or ignores them."""
        ...


def method_of(model: Callable, name: str) -> Callable:
    """Return a model's optional method, or say what to use instead."""
    if not hasattr(model, name):
        raise ModelError(
            f"The model has no {name} method. For a hand-written model, give the result's sites "
            "to numpyro.infer.Predictive: a posterior's as they are, and a fit's through "
            "handlers.substitute."
        )
    return getattr(model, name)


def is_conditional(model: object, conditional: bool | None) -> bool:
    """Tell whether to predict with the levels' own effects, which is a learner's default."""
    return getattr(model, "conditional", False) if conditional is None else conditional
