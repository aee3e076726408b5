"""The eight learning rules. docs/learning.md gives their equations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from choice_dists.core.errors import ModelError, check_option
from choice_dists.distributions.learning.rule import Parameter, Rule, Scales, Trial, Values, one_hot
from choice_dists.numerics import wiener

Parameters = Mapping[str, Parameter]

_RATE = Parameter(0, 1, 0.3)
_POSITIVE = Parameter(0, math.inf, unit=0.7)


def _per_payoff(scales: Scales) -> Parameter:
    """A positive parameter that multiplies values."""
    return Parameter(0, math.inf, 1 / scales.sd, unit=0.7)


def _chosen(values: Array, trial: Trial) -> Array:
    return (trial.chosen * values).sum(0)


@dataclass(frozen=True, kw_only=True)
class Delta(Rule):
    """Values move a share ``alpha`` of the way to each payoff, from the optional ``q0``.

    Parameters
    ----------
    full_feedback : bool
        Whether every shown payoff teaches, and not only the chosen one.
    """

    full_feedback: bool = False

    parameters: ClassVar[Parameters] = {
        "alpha": _RATE,
        "tau": _POSITIVE,
        "q0": Parameter(optional=True),
    }

    def scaled(self, scales: Scales) -> Parameters:
        """Scale ``tau`` and ``q0`` to the payoffs."""
        return {
            "tau": _per_payoff(scales),
            "q0": Parameter(unit=math.hypot(*scales[:2]), optional=True),
        }

    def initial(self, p: Values, zeros: Array) -> Values:
        """Start every value at ``q0``."""
        return {"q": zeros + p["q0"]}

    def utility(self, p: Values, state: Values) -> Array:
        """Multiply the values by ``tau``."""
        return p["tau"] * state["q"]

    def _rate(self, p: Values, errors: Array, payoffs: Array) -> Array:
        return p["alpha"]

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Apply the delta rule."""
        taught, payoffs = (
            (trial.shown, trial.payoffs) if self.full_feedback else (trial.chosen, trial.reward)
        )
        errors = payoffs - state["q"]
        learned = state["q"] + self._rate(p, errors, payoffs) * (taught * errors)
        return {"q": learned}, {"pe": _chosen(errors, trial)}


@dataclass(frozen=True, kw_only=True)
class DualRate(Delta):
    """`Delta` with one rate for gains and one for losses.

    Parameters
    ----------
    split : {"error", "payoff"}
        Whose sign makes a gain.
    full_feedback : bool
    """

    split: Literal["error", "payoff"] = "error"

    parameters: ClassVar[Parameters] = {
        "alpha_gain": _RATE,
        "alpha_loss": _RATE,
        "tau": _POSITIVE,
        "q0": Parameter(optional=True),
    }

    def __post_init__(self) -> None:
        """Check the split."""
        super().__post_init__()
        check_option("split", self.split, ("error", "payoff"))

    @property
    def kinked(self) -> bool:
        """The sign of an error depends on the parameters."""
        return self.split == "error"

    def _rate(self, p: Values, errors: Array, payoffs: Array) -> Array:
        return jnp.where(
            (errors if self.split == "error" else payoffs) > 0, p["alpha_gain"], p["alpha_loss"]
        )


class Fictitious(Rule):
    """Of two options, the one not chosen learns the opposite payoff."""

    parameters: ClassVar[Parameters] = {
        "alpha": _RATE,
        "tau": _POSITIVE,
        "bias": Parameter(unit=0.5),
    }
    options, signed = 2, True

    def scaled(self, scales: Scales) -> Parameters:
        """Scale ``tau`` to the payoffs."""
        return {"tau": _per_payoff(scales)}

    def initial(self, p: Values, zeros: Array) -> Values:
        """Start at zero."""
        return {"e": zeros}

    def utility(self, p: Values, state: Values) -> Array:
        """Favour the first option by ``bias``."""
        return jnp.stack([p["tau"] * state["e"][0] + p["bias"], p["tau"] * state["e"][1]])

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Move both values."""
        errors = (2 * trial.chosen - 1) * trial.reward - state["e"]
        return {"e": state["e"] + p["alpha"] * errors}, {"pe": _chosen(errors, trial)}


@dataclass(frozen=True, kw_only=True)
class Kalman(Rule):
    """A Kalman filter for each option's drifting mean, with an optional bonus ``phi``.

    Parameters
    ----------
    sigma_o : float
        The SD of a payoff about its mean.
    """

    sigma_o: float = 4.0

    parameters: ClassVar[Parameters] = {
        "tau": _POSITIVE,
        "decay": Parameter(0, 1, 0.9),
        "center": Parameter(weak=True),
        "mu0": Parameter(weak=True),
        "sigma0": Parameter(0, math.inf, weak=True),
        "sigma_d": _POSITIVE,
        "phi": Parameter(optional=True),
    }

    def scaled(self, scales: Scales) -> Parameters:
        """Put the means and SDs on the payoffs' scale."""
        level = Parameter(start=scales.mean, unit=scales.sd, weak=True)
        return {
            "tau": _per_payoff(scales),
            "center": level,
            "mu0": level,
            "sigma0": Parameter(0, math.inf, scales.sd / 2, weak=True),
            "sigma_d": Parameter(0, math.inf, self.sigma_o, unit=0.7),
        }

    def initial(self, p: Values, zeros: Array) -> Values:
        """Start the means ``mu`` and the variances ``s``."""
        return {"mu": zeros + p["mu0"], "s": zeros + p["sigma0"] ** 2}

    def utility(self, p: Values, state: Values) -> Array:
        """Add the bonus for uncertainty."""
        return p["tau"] * (state["mu"] + p["phi"] * jnp.sqrt(state["s"]))

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Observe the chosen option."""
        gain, errors = (
            trial.chosen * state["s"] / (state["s"] + self.sigma_o**2),
            trial.reward - state["mu"],
        )
        return {"mu": state["mu"] + gain * errors, "s": state["s"] * (1 - gain)}, {
            "pe": _chosen(errors, trial)
        }

    def elapse(self, p: Values, state: Values, trial: Trial) -> Values:
        """Let every option diffuse."""
        mean = p["decay"] * state["mu"] + (1 - p["decay"]) * p["center"]
        return {"mu": mean, "s": p["decay"] ** 2 * state["s"] + p["sigma_d"] ** 2}


@dataclass(frozen=True, kw_only=True)
class TwoStep(Rule):
    """A mixture of model-based and model-free learning in the two-step task.

    Parameters
    ----------
    common : float
        The probability that action j leads to state j.
    """

    common: float = 0.7

    parameters: ClassVar[Parameters] = {
        "w": Parameter(0, 1),
        "alpha1": Parameter(0, 1),
        "alpha2": Parameter(0, 1),
        "lambda": Parameter(0, 1, weak=True),
        "tau1": _POSITIVE,
        "tau2": _POSITIVE,
        "pers": Parameter(unit=0.2),
    }
    options, responses = 2, ("choice", "state", "choice2")

    def __post_init__(self) -> None:
        """Check the options."""
        super().__post_init__()
        if not 0 < self.common < 1:
            raise ModelError("common= is a probability, such as 0.7.")
        if self.perseveration:
            raise ModelError("two_step has its own perseveration, the parameter 'pers'.")

    def scaled(self, scales: Scales) -> Parameters:
        """Scale the temperatures and the perseveration to the payoffs."""
        tau = Parameter(0, math.inf, 1.5 / scales.sd, unit=0.7)
        return {"tau1": tau, "tau2": tau, "pers": Parameter(unit=0.4 * scales.sd)}

    @property
    def kinked(self) -> bool:
        """The model-based values take a maximum."""
        return True

    def outcomes(self, options: int) -> int:
        """Each second choice in each state has a payoff."""
        return 4

    def outcome(self, responses: Values) -> Array:
        """Number the payoffs by state, and then by second choice."""
        complete = (
            (responses["choice"] >= 0) & (responses["state"] >= 0) & (responses["choice2"] >= 0)
        )
        return jnp.where(complete, 2 * responses["state"] + responses["choice2"], -1)

    def initial(self, p: Values, zeros: Array) -> Values:
        """Start the first stage's values, the second's ``q`` and the last first choice at zero."""
        return {"qmf": zeros, "q": jnp.concatenate([zeros, zeros]), "last": zeros}

    def derived(self, p: Values, state: Values) -> Values:
        """Return the model-based values."""
        best = jnp.maximum(state["q"][::2], state["q"][1::2])
        return {"qmb": self.common * best + (1 - self.common) * best[::-1]}

    def utility(self, p: Values, state: Values) -> Array:
        """Return the first stage's utilities."""
        mixed = p["w"] * self.derived(p, state)["qmb"] + (1 - p["w"]) * state["qmf"]
        return p["tau1"] * (mixed + p["pers"] * state["last"])

    def _second_stage(self, p: Values, state: Values, reached: Array) -> Array:
        utility = p["tau2"] * jnp.where(reached == 1, state["q"][2:], state["q"][:2])
        return self.log_softmax(p, utility, jnp.ones(utility.shape, bool))

    def log_prob(self, p: Values, state: Values, trial: Trial) -> Array:
        """Score both choices."""
        second = self._second_stage(p, state, trial.responses["state"])
        return super().log_prob(p, state, trial) + (
            one_hot(trial.responses["choice2"], 2) * second
        ).sum(0)

    def respond(self, key: Array, p: Values, state: Values, offered: Array) -> Values:
        """Draw the first choice, the transition and the second choice."""
        keys = jax.random.split(key, 3)
        choice = super().respond(keys[0], p, state, offered)["choice"]
        reached = jnp.where(
            jax.random.bernoulli(keys[1], self.common, choice.shape), choice, 1 - choice
        )
        second = jax.random.categorical(keys[2], self._second_stage(p, state, reached), axis=0)
        return {"choice": choice, "state": reached, "choice2": second}

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Learn from both stages' errors."""
        visited = one_hot(self.outcome(trial.responses), 4)
        value = (visited * state["q"]).sum(0)
        first, second = value - _chosen(state["qmf"], trial), trial.reward - value
        learned = {
            "qmf": state["qmf"] + trial.chosen * (p["alpha1"] * (first + p["lambda"] * second)),
            "q": state["q"] + visited * (p["alpha2"] * second),
        }
        return learned, {"pe": second, "pe1": first}

    def elapse(self, p: Values, state: Values, trial: Trial) -> Values:
        """Remember the last first choice."""
        return {"last": jnp.where(trial.responses["choice"] >= 0, trial.chosen, state["last"])}


class PVLDelta(Rule):
    """Delta learning of a prospect-theory utility."""

    parameters: ClassVar[Parameters] = {
        "alpha": Parameter(0, 1, 0.2),
        "shape": Parameter(0, 2, 0.5),
        "loss_aversion": _POSITIVE,
        "tau": _POSITIVE,
    }

    def scaled(self, scales: Scales) -> Parameters:
        """Scale ``tau`` to the payoffs' utilities at the starting shape."""
        return {"tau": Parameter(0, math.inf, scales.sd**-0.5, unit=0.7)}

    def initial(self, p: Values, zeros: Array) -> Values:
        """Start at zero."""
        return {"q": zeros}

    def utility(self, p: Values, state: Values) -> Array:
        """Multiply the values by ``tau``."""
        return p["tau"] * state["q"]

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Move the chosen value toward the payoff's utility."""
        reward = trial.reward
        size = jnp.exp(p["shape"] * jnp.log(jnp.where(reward == 0, 1, jnp.abs(reward))))
        errors = size * jnp.where(reward < 0, -p["loss_aversion"], jnp.sign(reward)) - state["q"]
        return {"q": state["q"] + p["alpha"] * trial.chosen * errors}, {
            "pe": _chosen(errors, trial)
        }


class ORL(Rule):
    """Outcome-representation learning, for net payoffs in hundreds."""

    parameters: ClassVar[Parameters] = {
        "alpha_gain": Parameter(0, 1, 0.2),
        "alpha_loss": Parameter(0, 1, 0.1),
        # Real data often have a local maximum at a fast decay, and a higher one at a slow decay.
        "k": Parameter(0, math.inf, 0.5, weak=True, initial=0.05),
        "beta_f": Parameter(start=1.0, unit=2.0),
        # At beta_p = 0, k has no effect.
        "beta_p": Parameter(unit=2.0, initial=-1.0),
    }
    signed, largest_payoff = True, 20

    def initial(self, p: Values, zeros: Array) -> Values:
        """Start the values ``v``, the win frequencies ``f`` and the perseverance ``s`` at zero."""
        return {"v": zeros, "f": zeros, "s": zeros}

    def utility(self, p: Values, state: Values) -> Array:
        """Add the three signals."""
        return state["v"] + p["beta_f"] * state["f"] + p["beta_p"] * state["s"]

    def update(self, p: Values, state: Values, trial: Trial) -> tuple[Values, Values]:
        """Learn values and frequencies, the latter also for the options not chosen."""
        won, sign, chosen = trial.reward >= 0, jnp.sign(trial.reward), trial.chosen > 0
        own, other = (
            jnp.where(won, p["alpha_gain"], p["alpha_loss"]),
            jnp.where(won, p["alpha_loss"], p["alpha_gain"]),
        )
        errors, target = (
            trial.reward - state["v"],
            jnp.where(chosen, sign, -sign / (len(chosen) - 1)),
        )
        learned = {
            "v": state["v"] + own * trial.chosen * errors,
            "f": state["f"] + jnp.where(chosen, own, other) * (target - state["f"]),
            "s": jnp.where(chosen, 1, state["s"] * jnp.exp(-math.log(3) * p["k"])),
        }
        return learned, {"pe": _chosen(errors, trial)}


class RLDDM(Delta):
    """`Delta` learning drives a diffusion between the two options on offer.

    The lower-coded option is the lower boundary. Times are in seconds.
    """

    parameters: ClassVar[Parameters] = {
        "alpha": Parameter(0, 1, 0.2),
        "drift": _POSITIVE,
        "boundary": Parameter(0, math.inf, 1.5, unit=0.4),
        "bias": Parameter(0, 1, unit=0.4, weak=True),
        "ndt": Parameter(0, math.inf, unit=0.4),
        "q0": Parameter(optional=True),
    }
    responses = ("choice", "rt")

    def __post_init__(self) -> None:
        """Refuse what only a softmax can take."""
        if self.lapse or self.perseveration:
            raise ModelError("rlddm has no softmax, so it takes no lapse rate or perseveration.")
        if type(self).log_softmax is not Rule.log_softmax:
            raise ModelError(
                "rlddm has no softmax, so it never calls log_softmax. Override utility, whose "
                "difference is the drift rate, or log_probs."
            )

    def scaled(self, scales: Scales) -> Parameters:
        """Scale ``drift`` to the payoffs and ``ndt`` to the response times."""
        found = super().scaled(scales)
        return {
            "drift": found["tau"],
            "q0": found["q0"],
            "ndt": Parameter(0, math.inf, 0.8 * scales.fastest, unit=0.4),
        }

    def utility(self, p: Values, state: Values) -> Array:
        """Return ``drift`` times the values. The offered pair's difference is the drift rate."""
        return p["drift"] * state["q"]

    def _diffusion(
        self, p: Values, state: Values, offered: Array
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return which option is the upper boundary, and the drift, the distance and the start."""
        upper = offered & (offered.cumsum(0) == 2)
        drift_rate = (jnp.where(upper, 1, -1 * offered) * self.utility(p, state)).sum(0)
        return upper, (drift_rate, p["boundary"], p["bias"])

    def log_probs(self, p: Values, state: Values, offered: Array) -> Array:
        """Return the log probability of reaching each boundary."""
        return self._compute_boundary_log_probs(p, state, offered)

    def _compute_boundary_log_probs(self, p: Values, state: Values, offered: Array) -> Array:
        upper, diffusion = self._diffusion(p, state, offered)
        share = wiener.upper_probability(*diffusion)
        return jnp.where(offered, jnp.log(jnp.where(upper, share, 1 - share)), -jnp.inf)

    def log_prob(self, p: Values, state: Values, trial: Trial) -> Array:
        """Return the joint log density of the choice and its time."""
        upper, diffusion = self._diffusion(p, state, trial.offered)
        has_time = trial.responses["rt"] > 0
        time = jnp.where(has_time, trial.responses["rt"] - p["ndt"], 1)
        density = wiener.log_density(time, _chosen(upper, trial) > 0, *diffusion)
        if not self._uses_method("log_probs", _DIFFUSION_LOG_PROBS):
            # As in `respond`, only the time given the choice follows the diffusion.
            default = self._compute_boundary_log_probs(p, state, trial.offered)
            log_ratio = self.log_probs(p, state, trial.offered) - default
            density += jnp.where(trial.chosen > 0, log_ratio, 0).sum(0)
        return jnp.where(has_time & (_chosen(trial.offered, trial) > 0), density, -jnp.inf)

    def respond(self, key: Array, p: Values, state: Values, offered: Array) -> Values:
        """Draw a boundary, and the time taken to reach it."""
        choice_key, time_key = jax.random.split(key)
        choice = super().respond(choice_key, p, state, offered)["choice"]
        upper, diffusion = self._diffusion(p, state, offered)
        reached = (one_hot(choice, len(upper)) * upper).sum(0) > 0
        time = wiener.quantile(jax.random.uniform(time_key, choice.shape), reached, *diffusion)
        return {"choice": choice, "rt": p["ndt"] + time}


_DIFFUSION_LOG_PROBS = RLDDM.log_probs

RULES: dict[str, type[Rule]] = {
    "delta": Delta,
    "dual_rate": DualRate,
    "fictitious": Fictitious,
    "kalman": Kalman,
    "two_step": TwoStep,
    "pvl_delta": PVLDelta,
    "orl": ORL,
    "rlddm": RLDDM,
}


def as_rule(rule: str | Rule) -> Rule:
    """Return a rule, given itself or its name."""
    if isinstance(rule, Rule):
        if tuple(rule.responses[:1]) != ("choice",):
            raise ModelError(
                f"{type(rule).__name__}.responses must be a tuple that starts with 'choice', not "
                f"{rule.responses!r}."
            )
        return rule
    check_option("The rule, unless it is a Rule object,", rule, list(RULES))
    return RULES[rule]()
