"""A learner's likelihood, for blocks of subjects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from choice_dists.distributions.learning.cache_key import RuleHandle
from choice_dists.distributions.learning.rule import Parameter
from choice_dists.distributions.learning.sequence import LearnerSequence
from choice_dists.models.learning.parameters import Values
from choice_dists.models.learning.subjects import Rows


@dataclass(frozen=True)
class Kernel:
    """The distribution of subjects' responses, given the links of the parameters with formulas."""

    handle: RuleHandle
    options: int
    links: tuple[tuple[str, Parameter], ...]
    constants: tuple[str, ...]

    def distribution(self, values: Values, rows: Rows, effects: Any) -> LearnerSequence:
        """Return it at effects (B, d) on the link scale."""
        params = {name: values.constants[..., k] for k, name in enumerate(self.constants)}
        varying: dict[str, Array] = {}
        coefficients = values.coefficients
        for (name, link), columns in zip(self.links, rows.columns, strict=True):
            own, coefficients = jnp.split(coefficients, [columns.fixed.shape[-1]], -1)
            deviations, effects = jnp.split(effects, [columns.random.shape[-1]], -1)
            by_trial = columns.fixed.ndim == 3
            linked = sum(
                (x * (b[..., None, :] if by_trial else b)).sum(-1)
                for x, b in zip(columns, (own, deviations), strict=True)
            )
            (varying if by_trial else params)[name] = link.natural(linked)
        task = rows.events._asdict()
        del task["value"]
        return LearnerSequence(
            self.handle.rule,
            params,
            options=self.options,
            trial_params=varying,
            observed=rows.observed,
            validate_args=False,
            **task,
        )

    def __call__(self, values: Values, rows: Rows) -> Callable[[Array], Array]:
        """Return a function from standardised effects (d, B) to each subject's log-likelihood."""
        root = roots(values, rows.stratum)

        def log_prob(standard: Array) -> Array:
            effects = (root * standard.T[:, None]).sum(-1)
            return self.distribution(values, rows, effects).log_prob(rows.events.value)

        return log_prob


def roots(values: Values, stratum: Any) -> Any:
    """Return each subject's Cholesky root (B, d, d)."""
    return (stratum[..., None, None] * values.roots).sum(-3)


@dataclass(frozen=True)
class Pooled:
    """The log-likelihood of subjects who have no random effects."""

    kernel: Kernel

    def __call__(self, values: Values, rows: Rows, replicate: Any) -> Array:
        """Return each subject's log-likelihood."""
        return self.kernel(values, rows)(jnp.zeros((0, len(rows.observed))))
