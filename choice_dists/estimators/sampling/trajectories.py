"""Transitions of NumPyro's NUTS, for a density that is close to a standard normal."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import hmc_util
from numpyro.infer.util import ParamInfo

DEEPEST = 10
#: Leapfrog can follow a normal only with steps under one SD.
_LONGEST_EXACT = 0.9
#: A trajectory of this length carries a standard normal's draw to a nearly independent one.
_LONG_ENOUGH = 2.4


class Leapfrog(NamedTuple):
    """The length of a step, and the most doublings of a trajectory."""

    step: Any
    depth: Any


def off_resonance(step: float) -> float:
    """Shorten a step with which one doubling goes from under half a circle to over a whole one.

    NUTS would see no U-turn at either length, and go round many times.
    """
    angle = math.asin(min(step, 1))
    for count in (3, 7, 15, 31):
        if (least := 0.97 * 2 * math.pi / (2 * count + 1)) < angle < 1.03 * math.pi / count:
            return math.sin(least)
    return step


def sufficient_depth(counts: np.ndarray, step: float) -> int:
    """Return the most doublings worth making, given the ``counts`` of steps in warm-up.

    A trajectory that falls just short of a U-turn doubles, and comes nearly full circle. If none
    went further than that, the last doubling is spared.
    """
    longest = int(counts.max())
    circles = longest * step < 2.4 * math.pi and longest // 2 * step > _LONG_ENOUGH
    return longest.bit_length() - 1 if circles else DEEPEST


def transitions(
    potential: Callable[[Array], Array], start: ParamInfo, keys: Array, leapfrog: Leapfrog
) -> dict[str, Array]:
    """Make a transition for each key; return the points, their gradients and statistics."""
    # Any force leaves NUTS valid. With this factor on it, leapfrog follows a standard normal
    # exactly, so only departures from one change the energy, and steps can be longer.
    stiffening = 2 / (1 + jnp.sqrt(1 - jnp.minimum(leapfrog.step, _LONGEST_EXACT) ** 2))

    def stiffened(point: Array) -> Array:
        value = potential(point)
        return lax.stop_gradient(value) + stiffening * (value - lax.stop_gradient(value))

    kinetic, mass = hmc_util.euclidean_kinetic_energy, jnp.ones_like(start.z)
    advance = hmc_util.velocity_verlet(stiffened, kinetic)[1]

    def transition(state: ParamInfo, key: Array) -> tuple[ParamInfo, dict[str, Array]]:
        momentum_key, tree_key = jax.random.split(key)
        momentum = jax.random.normal(momentum_key, mass.shape)
        first = hmc_util.IntegratorState(
            state.z, momentum, state.potential_energy, stiffening * state.z_grad
        )
        depths = (leapfrog.depth, DEEPEST)
        tree = hmc_util.build_tree(
            advance, kinetic, first, mass, leapfrog.step, tree_key, max_tree_depth=depths
        )
        state = ParamInfo(tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad / stiffening)
        return state, {
            "point": state.z,
            "gradient": state.z_grad,
            "lp": -state.potential_energy,
            "energy": tree.z_proposal_energy,
            "diverging": tree.diverging,
            "n_steps": tree.num_proposals,
            "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
        }

    return lax.scan(transition, start, keys)[1]
