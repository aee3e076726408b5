"""The distribution of a learner's responses over a sequence of trials."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from choice_dists.core.errors import ModelError, listing
from choice_dists.distributions.learning.cache_key import make_keyed_rule
from choice_dists.distributions.learning.rule import Rule, Trial, Values, one_hot
from choice_dists.distributions.learning.rules import as_rule
from choice_dists.numerics.arrays import batch_last


class _Task(NamedTuple):
    """Parameters (B,), and what varies by trial, as (T, B) or (T, A, B)."""

    constant: Values
    varying: Values
    reward: Array | None
    payoffs: Array | None
    offered: Array | None
    reset: Array | None


def _trial(rule: Rule, options: int, task: _Task, responses: Values) -> tuple[Trial, Array]:
    """Assemble a trial from arrays with options first; also say if it had feedback."""
    chosen = one_hot(responses["choice"], options)
    offered = jnp.ones(chosen.shape, bool) if task.offered is None else task.offered
    earned = one_hot(rule.outcome(responses), rule.outcomes(options)) > 0
    payoffs = jnp.where(earned, task.reward, jnp.nan) if task.payoffs is None else task.payoffs  # type: ignore[arg-type]
    known = ~jnp.isnan(payoffs)
    payoffs, shown = (
        jnp.where(known, payoffs, 0),
        known & offered if len(known) == options else known,
    )
    trial = Trial(
        chosen, (earned * payoffs).sum(0), offered, payoffs, shown.astype(float), responses
    )
    return trial, (earned & known).any(0)


def _get_event_ndim(name: str) -> int:
    """Return the number of trailing axes of ``LearnerSequence.arrays[name]`` that are not batch."""
    if name.startswith("p "):
        return 0
    return 2 if name in ("payoffs", "offered") else 1


def _options_first(tree: Any) -> Any:
    """Swap the axes of trials and options, in the arrays that have both."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1) if x.ndim == 3 else x, tree)


def _scan(
    rule: Rule, options: int, task: _Task, responses: Values, keys: Array | None
) -> tuple[Values, Values, Values]:
    """Return each trial's prior state, errors and responses, which are drawn if there are keys.

    Choices are scored afterwards, for all trials at once, which keeps the loop short.
    """
    zeros = jnp.zeros((options, responses["choice"].shape[-1]))
    by_trial = task._replace(constant={})

    def initial(p: Values) -> dict[str, Array]:
        return {**rule.initial(p, zeros), **({"previous": zeros} if rule.perseveration else {})}

    def step(state: Values, inputs: Any) -> tuple[Values, tuple[Values, Values, Values]]:
        now, (trial, taught), key = inputs
        p = {**task.constant, **now.varying}
        if now.reset is not None:
            state = jax.tree.map(lambda new, old: jnp.where(now.reset, new, old), initial(p), state)
        if key is not None:
            drawn, planned = (
                rule._draw_responses(key, p, state, trial.offered),
                trial.responses["choice"] >= 0,
            )
            trial, taught = _trial(
                rule, options, now, {k: jnp.where(planned, x, -1) for k, x in drawn.items()}
            )
        result = rule.update(p, state, trial)
        if not isinstance(result, tuple) or not set(result[0]) <= set(state):
            raise ModelError(
                f"update must return new values of {listing(state)}, and then a dict of errors."
            )
        learned, errors = result
        if any(jnp.shape(x) != taught.shape for x in errors.values()):
            raise ModelError(
                "update's errors need one value for each subject. Sum options with .sum(0)."
            )
        after = {
            **state,
            **{name: jnp.where(taught, x, state[name]) for name, x in learned.items()},
        }
        elapsed = rule.elapse(p, after, trial)
        if not isinstance(elapsed, Mapping) or not set(elapsed) <= set(state):
            raise ModelError(f"elapse must return a dict of new values of {listing(state)}.")
        after |= elapsed
        if rule.perseveration:
            after["previous"] = jnp.where(
                trial.responses["choice"] >= 0, trial.chosen, state["previous"]
            )
        return after, (
            state,
            {name: jnp.where(taught, x, jnp.nan) for name, x in errors.items()},
            trial.responses,
        )

    trials = _options_first(_trial(rule, options, _options_first(by_trial), responses))
    first: Values = initial({**task.constant, **{name: x[0] for name, x in task.varying.items()}})
    states, errors, responses = lax.scan(step, first, (by_trial, trials, keys))[1]
    return {name: _options_first(states[name]) for name in first}, errors, responses


class LearnerSequence(Distribution):
    """A subject's responses on T trials under a learning rule.

    A value holds choices (..., T), coded from 0, with -1 for a missed or padded trial. If the
    rule has several ``responses`` it is (..., T, R): choice and time for ``rlddm``, and choice,
    state and second choice for ``two_step``.

    Parameters
    ----------
    rule : str or Rule
    params : mapping from str to array of shape (...)
        On their natural scale.
    reward : array of shape (..., T), optional
        The payoff received. NaN means that there was no feedback.
    payoffs : array of shape (..., T, A), optional
        Every option's payoff instead, which sampling and full feedback need.
    options : int, optional
        A, if neither the rule nor the other arguments tell it. By default 2.
    trial_params : mapping from str to array of shape (..., T), optional
        The parameters that vary by trial.
    offered : boolean array of shape (..., T, A), optional
    reset : boolean array of shape (..., T), optional
        The trials that start a new session.
    forced : boolean array of shape (..., T), optional
        The trials that teach but are not scored.
    observed : boolean array of shape (..., T), optional
        False for padding and missed trials, which are sampled as -1.
    validate_args : bool, optional
    """

    pytree_data_fields = ("arrays",)
    pytree_aux_fields = ("options",)
    has_rsample = False

    def __init__(
        self,
        rule: str | Rule,
        params: Mapping[str, ArrayLike],
        reward: ArrayLike | None = None,
        *,
        payoffs: ArrayLike | None = None,
        options: int | None = None,
        trial_params: Mapping[str, ArrayLike] | None = None,
        offered: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        forced: ArrayLike | None = None,
        observed: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.rule, varying = as_rule(rule), dict(trial_params or {})
        declared = self.rule.all_parameters()
        constant = {
            k: x.typical for k, x in declared.items() if x.optional and k not in varying
        } | dict(params)
        if sorted([*constant, *varying]) != sorted(declared):
            raise ModelError(
                f"Give each of {listing(declared, 20)} once, not "
                f"{listing([*params, *varying], 20)}."
            )
        if (reward is None) == (payoffs is None) or (
            payoffs is None and getattr(self.rule, "full_feedback", False)
        ):
            raise ModelError("Give either reward= or payoffs=. Full feedback needs payoffs=.")
        floats = {"reward": reward, "payoffs": payoffs}
        masks = {"offered": offered, "reset": reset, "forced": forced, "observed": observed}
        arrays: dict[str, Any] = {
            k: jnp.asarray(x, float) for k, x in floats.items() if x is not None
        }
        arrays |= {k: jnp.asarray(x).astype(bool) for k, x in masks.items() if x is not None}
        arrays |= {f"p {k}": jnp.asarray(x, float) for k, x in constant.items()}
        arrays |= {f"t {k}": jnp.asarray(x, float) for k, x in varying.items()}
        widths = [arrays[name].shape[-1] for name in ("offered", "payoffs") if name in arrays]
        self.options = self.rule.options or options or next(iter(widths), 2)
        length = arrays["reward"].shape[-1:] if payoffs is None else arrays["payoffs"].shape[-2:-1]
        events = {
            "payoffs": (*length, self.rule.outcomes(self.options)),
            "offered": (*length, self.options),
        }
        ranks = {}
        for name, x in arrays.items():
            event = () if name.startswith("p ") else events.get(name, length)
            ranks[name] = x.ndim - len(event)
            if not length or x.shape[max(ranks[name], 0) :] != event:
                raise ModelError(
                    f"The shape of {name.split()[-1]!r} must end in {event or '(T,)'}, unlike "
                    f"{x.shape}."
                )
        batch = jnp.broadcast_shapes(*(x.shape[: ranks[name]] for name, x in arrays.items()))
        self.arrays = {
            k: x.reshape((1,) * (len(batch) - ranks[k]) + x.shape) for k, x in arrays.items()
        }
        count = len(self.rule.responses)
        super().__init__(batch, length + (count,) * (count > 1), validate_args=validate_args)
        for name, x in {**constant, **varying}.items() if self._validate_args else ():
            limits = declared[name]
            if not isinstance(x, jax.core.Tracer) and not np.all(
                (np.asarray(x) >= limits.low) & (np.asarray(x) <= limits.high)
            ):
                raise ModelError(f"{name!r} must lie between {limits.low:g} and {limits.high:g}.")

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Flatten with the rule's current key, so that ``jax.jit`` retraces a changed rule."""
        children, metadata = super().tree_flatten()
        return children, (make_keyed_rule(self.rule, self.options), metadata)

    @classmethod
    def tree_unflatten(cls, aux_data: tuple[Any, ...], params: tuple[Any, ...]) -> Distribution:
        """Invert `tree_flatten`."""
        keyed_rule, metadata = aux_data
        sequence: Any = super().tree_unflatten(metadata, params)
        sequence.rule = keyed_rule.rule
        return sequence

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        """Codes from -1 to A - 1, and any response times."""
        each = (
            constraints.integer_interval(-1, self.options - 1)
            if self.rule._has_integer_responses
            else constraints.greater_than_eq(-1)
        )
        return constraints.independent(each, len(self.event_shape))

    @property
    def observed(self) -> Array | None:
        """The trials that took place, if they were given."""
        return self.arrays.get("observed")

    def _lay_out(self, value: ArrayLike) -> tuple[tuple[int, ...], _Task, Values, Array]:
        """Return the batch shape and, batch last, the task, the responses and what is scored."""
        value, names = jnp.asarray(value), self.rule.responses
        if value.shape[-len(self.event_shape) :] != self.event_shape:
            raise ModelError(
                f"The responses' shape must end in {self.event_shape}, unlike {value.shape}. "
                "Every option's payoffs go in payoffs=, not reward=."
            )
        value = value[..., None] if len(names) == 1 else value
        batch = jnp.broadcast_shapes(self.batch_shape, value.shape[:-2])
        arrays = {k: batch_last(x, batch, _get_event_ndim(k)) for k, x in self.arrays.items()}
        value = batch_last(value, batch, 2)
        made = arrays.get("observed", True) & (value[:, 0] >= 0)
        responses = {
            name: jnp.where(made & (value[:, k] >= 0), value[:, k], -1)
            for k, name in enumerate(names)
        }
        constant, varying = (
            {k[2:]: x for k, x in arrays.items() if k.startswith(kind)} for kind in ("p ", "t ")
        )
        task = _Task(constant, varying, *map(arrays.get, ("reward", "payoffs", "offered", "reset")))
        return batch, task, responses, made & ~arrays.get("forced", jnp.array(False))

    def _as_value(self, responses: Values, batch: tuple[int, ...]) -> Array:
        stacked = jnp.stack([responses[name] for name in self.rule.responses], axis=1)
        return jnp.moveaxis(stacked, -1, 0).reshape(batch + self.event_shape)

    def _replay(
        self, value: ArrayLike
    ) -> tuple[tuple[int, ...], Values, Values, Trial, Values, Array]:
        """Return the batch shape, parameters, states, trials, errors and log probabilities."""
        batch, task, responses, scored = self._lay_out(value)
        states, errors, _ = _scan(self.rule, self.options, task, responses, None)
        p, (trial, _) = (
            {**task.constant, **task.varying},
            _trial(self.rule, self.options, _options_first(task), responses),
        )
        logs = jnp.where(trial.chosen.any(0), self.rule.log_prob(p, states, trial), -jnp.inf)
        return batch, p, states, trial, errors, jnp.where(scored, logs, 0)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """Return the log probability (...) of whole sequences.

        As in NumPyro, with ``validate_args`` a value outside the support gives -inf and a warning.
        """
        batch, *_, logs = self._replay(value)
        total = logs.sum(0).reshape(batch)
        if not self._validate_args:
            return total
        return jnp.where(self._validate_sample(self._mask_ignored(value)), total, -jnp.inf)

    def _mask_ignored(self, value: ArrayLike) -> Array:
        """Return ``value`` with -1 in unobserved trials, and in all responses of missed ones."""
        value = jnp.asarray(value)
        is_observed = self.arrays.get("observed", jnp.array(True))
        if len(self.rule.responses) > 1:
            is_observed = (is_observed & (value[..., 0] != -1))[..., None]
        return jnp.where(is_observed, value, -1)

    def trace(self, value: ArrayLike) -> dict[str, Array]:
        """Return what happened on each trial of the sequences ``value``.

        Returns
        -------
        dict of arrays
            Each part of the state (..., T, n) on which the choice was made, the errors such as
            ``pe`` (..., T), ``log_p`` (..., T), which is 0 where nothing is scored, and every
            option's ``probs`` (..., T, A).
        """
        batch, p, states, trial, errors, logs = self._replay(value)
        probs = jnp.exp(self.rule._compute_choice_log_probs(p, states, trial.offered))
        found = {**states, **self.rule.derived(p, states), **errors, "log_p": logs, "probs": probs}
        return {name: x.T.reshape(batch + x.T.shape[1:]) for name, x in found.items()}

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw free-running sequences, in which each choice earns its own payoff."""
        if "payoffs" not in self.arrays:
            raise ModelError(
                "Free-running simulation needs every option's payoffs=, not only reward=."
            )
        batch, task, planned, _ = self._lay_out(jnp.zeros(self.shape(sample_shape), int))
        keys = jax.random.split(key, self.event_shape[0])
        return self._as_value(_scan(self.rule, self.options, task, planned, keys)[2], batch)

    def sample_ahead(self, key: Array, value: ArrayLike) -> Array:
        """Draw each trial's responses given the earlier ones in ``value``."""
        batch, p, states, trial, *_ = self._replay(value)

        def respond(key: Array, t: Array) -> Values:
            now = {name: x[t] if x.ndim == 2 else x for name, x in p.items()}
            drawn = self.rule._draw_responses(
                key, now, {k: x[:, t] for k, x in states.items()}, trial.offered[:, t]
            )
            return {
                name: jnp.where(trial.responses["choice"][t] >= 0, x, -1)
                for name, x in drawn.items()
            }

        times = jnp.arange(self.event_shape[0])
        return self._as_value(
            lax.map(lambda x: respond(*x), (jax.random.split(key, len(times)), times)), batch
        )


@promote_batch_shape.register
def _promote_batch_shape(sequence: LearnerSequence) -> LearnerSequence:
    """Add the leading axes that NumPyro's ``scan`` gave the arrays to the batch shape."""
    promoted = copy.copy(sequence)
    promoted._batch_shape = jnp.broadcast_shapes(
        *(x.shape[: x.ndim - _get_event_ndim(name)] for name, x in sequence.arrays.items())
    )
    return promoted
