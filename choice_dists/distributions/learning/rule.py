"""The interface of a learning rule."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core.errors import ModelError, listing
from choice_dists.numerics import links

Values = Mapping[str, Array]

#: The responses that are integer codes. All others are non-negative numbers.
CODED_RESPONSES = ("choice", "state", "choice2")


@dataclass(frozen=True)
class Parameter:
    """A rule's parameter. Its link is the logit, the log or the identity, as its range asks.

    Attributes
    ----------
    low, high : float
    start : float, optional
        A typical value, where fits start and the default prior is centred. By default the
        middle of the link scale.
    unit : float
        A typical difference on the link scale, which sets the priors' width.
    weak : bool
        Whether one subject's data say so little that it has no random effect by default.
    optional : bool
        Whether it stays at ``start`` unless the user gives it a formula or a value.
    initial : float, optional
        Where fits start instead, such as where ``start`` leaves another parameter without effect.
        All are ignored if a parameter that has one also has a random effect.
    """

    low: float = -math.inf
    high: float = math.inf
    start: float | None = None
    unit: float = 1.0
    weak: bool = False
    optional: bool = False
    initial: float | None = None

    def __post_init__(self) -> None:
        """Refuse a range that has no link."""
        if not self.low < self.high or (math.isinf(self.low) and math.isfinite(self.high)):
            raise ModelError("A parameter's range is (low, high), (low, inf) or all real numbers.")
        if not all(x is None or self.low < x < self.high for x in (self.start, self.initial)):
            raise ModelError("A parameter's start and initial must lie strictly inside its range.")

    def natural(self, linked: Any) -> Any:
        """Map the link scale to the parameter's range."""
        xp = jnp if isinstance(linked, jax.Array) else np
        if math.isfinite(self.high):
            return self.low + (self.high - self.low) * (1 + xp.tanh(linked / 2)) / 2
        return self.low + xp.exp(linked) if math.isfinite(self.low) else linked

    def slope(self, linked: np.ndarray) -> np.ndarray:
        """Return the derivative of `natural`."""
        value = self.natural(linked)
        if math.isfinite(self.high):
            return (value - self.low) * (self.high - value) / (self.high - self.low)
        return value - self.low if math.isfinite(self.low) else np.ones_like(value)

    def link_of(self, name: str) -> str:
        """Write a parameter's name under its link."""
        shifted = f"{name} - {self.low:g}" if self.low else name
        if math.isfinite(self.high):
            width = self.high - self.low
            return (
                f"logit({shifted})"
                if width == 1
                else f"logit({f'({shifted})' if self.low else name} / {width:g})"
            )
        return f"log({shifted})" if math.isfinite(self.low) else name

    def linked(self, value: float) -> float:
        """Undo `natural`."""
        if math.isfinite(self.high):
            return math.log((value - self.low) / (self.high - value))
        return math.log(value - self.low) if math.isfinite(self.low) else value

    @property
    def typical(self) -> float:
        """The starting value."""
        return float(self.natural(0.0)) if self.start is None else self.start


class Trial(NamedTuple):
    """What happened on a trial. Options lie along the first axis; later axes broadcast.

    Attributes
    ----------
    chosen : array of shape (A, ...)
        1 for the chosen option, and otherwise 0.
    reward : array of shape (...)
        The payoff that was received.
    offered : boolean array of shape (A, ...)
    payoffs, shown : arrays of shape (A, ...)
        Every option's payoff, and 1 where it is known and the option was offered.
    responses : mapping of arrays of shape (...)
        The rule's ``responses`` as recorded, with -1 where they were missed.
    """

    chosen: Array
    reward: Array
    offered: Array
    payoffs: Array
    shown: Array
    responses: Values


class Scales(NamedTuple):
    """The payoffs' mean and SD, and a typical subject's fastest response."""

    mean: float
    sd: float
    fastest: float


def one_hot(codes: Array, count: int) -> Array:
    """Mark codes along a new first axis. A code of -1 marks nothing."""
    return (np.arange(count).reshape(-1, *[1] * codes.ndim) == codes).astype(float)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A learning rule. Subclass it with ``parameters``, `initial`, `utility` and `update`.

    Methods take dicts of parameters ``p`` and of ``state``. Every array in a state has a first
    axis, usually of options. Later axes hold subjects or trials and broadcast with the
    parameters, so sum with ``.sum(0)``.

    Choice probabilities come from `utility`, `log_softmax`, `log_probs` and `log_prob`, each of
    which calls the previous ones. An override of any of them applies to the likelihood, the trace
    and simulation. `respond` only simulates, and must agree with `log_prob`.

    Parameters
    ----------
    lapse : bool
        Add the parameter ``lapse``, the probability of choosing at random.
    perseveration : bool
        Add the parameter ``perseveration`` to the utility of the previous choice.

    Attributes
    ----------
    parameters : mapping from str to Parameter
    options : int or None
        The number of options, if the rule needs a particular one.
    responses : tuple of str
        What a subject records on a trial, starting with ``"choice"``. ``"state"`` and
        ``"choice2"`` are codes 0 or 1. Any other name is a non-negative number, which
        `LearningModel` reads from the column of that name. Score further responses in
        `log_prob`, and draw them in `respond`.
    signed : bool
        Whether losses must be negative payoffs.
    largest_payoff : float
        The largest median payoff that makes sense, if nothing rescales payoffs.
    """

    lapse: bool = False
    perseveration: bool = False

    parameters: ClassVar[Mapping[str, Parameter]]
    options: ClassVar[int | None] = None
    responses: ClassVar[tuple[str, ...]] = ("choice",)
    signed: ClassVar[bool] = False
    largest_payoff: ClassVar[float] = math.inf

    def __post_init__(self) -> None:
        """Refuse a rate where a switch is meant."""
        if not isinstance(self.lapse, bool) or not isinstance(self.perseveration, bool):
            raise ModelError(
                "lapse= and perseveration= are True or False. Set a value with fixed=."
            )

    @property
    def kinked(self) -> bool:
        """Whether a maximum or a sign puts kinks in the likelihood, as the parameters vary."""
        return False

    def initial(self, p: Values, zeros: Array) -> Values:
        """Return the state at the start of a session, given ``zeros`` (A, ...)."""
        raise ModelError(f"{type(self).__name__} must define initial.")

    def utility(self, p: Values, state: Values) -> Array:
        """Return the utilities (A, ...), whose softmax gives the choice probabilities."""
        raise ModelError(f"{type(self).__name__} must define utility or log_probs.")

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Learn from feedback; return the parts of the state that change, and ``{"pe": ...}``."""
        raise ModelError(f"{type(self).__name__} must define update.")

    def elapse(self, p: Values, state: Values, trial: Trial) -> Values:
        """Return what changes after every trial, even one that was missed or had no feedback."""
        return {}

    def derived(self, p: Values, state: Values) -> Values:
        """Return further arrays for the value trace."""
        return {}

    def scaled(self, scales: Scales) -> Mapping[str, Parameter]:
        """Return those parameters whose typical values depend on the data's units."""
        return {}

    def all_parameters(self, scales: Scales | None = None) -> dict[str, Parameter]:
        """Return the parameters, with any lapse rate and perseveration."""
        found = {**self.parameters, **({} if scales is None else self.scaled(scales))}
        if self.lapse:
            found["lapse"] = Parameter(0, 1, 0.05, weak=True)
        if self.perseveration:
            found["perseveration"] = Parameter(unit=0.5)
        return found

    def outcomes(self, options: int) -> int:
        """Return how many payoffs a trial has."""
        return options

    def outcome(self, responses: Values) -> Array:
        """Return which payoff the responses earn, or a negative code for none."""
        return responses["choice"]

    def log_softmax(self, p: Values, utility: Array, offered: Array) -> Array:
        """Turn utilities (A, ...) into log probabilities, with any lapses; -inf if not offered."""
        utility = jnp.where(offered, utility, -jnp.inf)
        utility -= jax.lax.stop_gradient(utility.max(0))
        logs = jnp.where(offered, utility, 0) - jnp.log(jnp.exp(utility).sum(0))
        if self.lapse:
            logs = jnp.log((1 - p["lapse"]) * jnp.exp(logs * offered) + p["lapse"] / offered.sum(0))
        return jnp.where(offered, logs, -jnp.inf)

    def _utilities(self, p: Values, state: Values) -> Array:
        utility = self.utility(p, state)
        return utility + p["perseveration"] * state["previous"] if self.perseveration else utility

    def log_probs(self, p: Values, state: Values, offered: Array) -> Array:
        """Return every option's log probability (A, ...)."""
        return self.log_softmax(p, self._utilities(p, state), offered)

    def log_prob(self, p: Values, state: Values, trial: Trial) -> Array:
        """Return the log probability (...) of a trial's responses."""
        chosen = trial.chosen > 0
        if len(chosen) > 2 or self.lapse or not self._has_default_softmax:
            return jnp.where(chosen, self.log_probs(p, state, trial.offered), 0).sum(0)
        # A logistic has far shorter derivatives than a softmax.
        lead = ((2 * trial.chosen - 1) * self._utilities(p, state)).sum(0)
        alone = jnp.where((chosen & trial.offered).any(0), 0, -jnp.inf)
        return jnp.where(trial.offered.all(0), links.log_sigmoid(lead), alone)

    def respond(self, key: Array, p: Values, state: Values, offered: Array) -> Values:
        """Draw the ``responses``."""
        log_probs = self._compute_choice_log_probs(p, state, offered)
        return {"choice": jax.random.categorical(key, log_probs, axis=0)}

    def _uses_method(self, name: str, function: Callable) -> bool:
        """Return whether the hook ``name`` is ``function``, and not an override of it."""
        return getattr(getattr(self, name), "__func__", None) is function

    @property
    def _has_default_softmax(self) -> bool:
        return all(self._uses_method(x, _DEFAULT_HOOKS[x]) for x in ("log_probs", "log_softmax"))

    @property
    def _has_integer_responses(self) -> bool:
        return set(self.responses) <= set(CODED_RESPONSES)

    def _compute_choice_log_probs(self, p: Values, state: Values, offered: Array) -> Array:
        """Return the options' log probabilities (A, ...) that the likelihood implies."""
        if len(self.responses) > 1 or self._uses_method("log_prob", _DEFAULT_HOOKS["log_prob"]):
            return self.log_probs(p, state, offered)
        option_count = len(offered)
        reward = jnp.zeros(offered.shape[1:])
        payoffs = jnp.zeros((self.outcomes(option_count), *reward.shape))
        logs = []
        for option in range(option_count):
            choice = jnp.full(reward.shape, option)
            chosen = one_hot(choice, option_count)
            trial = Trial(chosen, reward, offered, payoffs, payoffs, {"choice": choice})
            logs.append(self.log_prob(p, state, trial))
        return jax.nn.log_softmax(jnp.where(offered, jnp.stack(logs), -jnp.inf), axis=0)

    def _draw_responses(self, key: Array, p: Values, state: Values, offered: Array) -> Values:
        """Call `respond`, and check that it draws the responses that `log_prob` scores."""
        class_name = type(self).__name__
        log_prob_depth, respond_depth = (
            next(k for k, x in enumerate((self, *type(self).__mro__)) if name in vars(x))
            for name in ("log_prob", "respond")
        )
        if len(self.responses) > 1 and log_prob_depth < respond_depth:
            raise ModelError(
                f"{class_name} overrides log_prob for the responses {listing(self.responses)}, "
                "but not respond. To simulate it, override respond to draw from that distribution."
            )
        responses = self.respond(key, p, state, offered)
        if set(responses) != set(self.responses):
            raise ModelError(
                f"{class_name}.respond must return {listing(self.responses)}, not "
                f"{listing(responses)}."
            )
        return responses


_DEFAULT_HOOKS = dict(vars(Rule))
