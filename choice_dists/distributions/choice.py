"""What the distributions of a single choice share."""

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints


class SingleChoice(Distribution):
    """A distribution over the codes 0 to ``categories`` - 1."""

    has_enumerate_support = True

    @property
    def categories(self) -> int:
        """The number of possible values."""
        raise NotImplementedError

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        """The codes."""
        return constraints.integer_interval(0, self.categories - 1)

    def enumerate_support(self, expand: bool = True) -> Array:
        """Return the codes along a new first axis."""
        codes = jnp.arange(self.categories).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(codes, (len(codes), *self.batch_shape)) if expand else codes

    @property
    def probs(self) -> Array:
        """Every value's probability, along a new last axis. They sum to one."""
        log_probs = jax.lax.map(self.log_prob, jnp.arange(self.categories))
        return jax.nn.softmax(jnp.moveaxis(log_probs, 0, -1))
