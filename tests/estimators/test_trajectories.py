import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer.util import ParamInfo
from scipy import stats

from choice_dists.estimators.sampling.trajectories import (
    DEEPEST,
    Leapfrog,
    off_resonance,
    sufficient_depth,
    transitions,
)


def run(potential, start, count, leapfrog):
    @jax.jit
    def chain(start, keys):
        state = ParamInfo(start, *jax.value_and_grad(potential)(start))
        return transitions(potential, state, keys, leapfrog)

    return chain(start, jax.random.split(jax.random.key(0), count))


def test_long_steps_conserve_the_energy_of_a_large_normal(float64):
    start = np.random.default_rng(0).normal(size=2000)
    found = run(lambda x: x @ x / 2, start, 20, Leapfrog(0.85, DEEPEST))
    assert found["acceptance_rate"].min() > 1 - 1e-9
    assert np.var(found["point"]) == pytest.approx(1, abs=0.03)


def test_short_trajectories_with_a_changed_force_still_sample_a_skewed_density(float64):
    found = run(lambda x: (jnp.exp(x) - 1.5 * x).sum(), np.zeros(3), 40_000, Leapfrog(0.7, 2))
    assert found["n_steps"].max() == 3
    assert stats.kstest(np.ravel(found["point"]), stats.loggamma(1.5).cdf).statistic < 0.01


@pytest.mark.parametrize(("resonant", "longest"), [(0.42, 15), (0.79, 7)])
def test_a_step_that_would_miss_every_u_turn_is_shortened(float64, resonant, longest):
    start = np.random.default_rng(0).normal(size=5000)
    plain, shortened = (
        run(lambda x: x @ x / 2, start, 5, Leapfrog(step, DEEPEST))["n_steps"]
        for step in (resonant, off_resonance(resonant))
    )
    assert plain.max() > 60 and shortened.max() == longest


def test_only_a_doubling_that_comes_full_circle_is_spared():
    assert sufficient_depth(np.array([7, 15, 15]), 0.38) == 3
    assert sufficient_depth(np.array([7, 15, 31]), 0.38) == DEEPEST
    assert sufficient_depth(np.array([15, 15]), 0.25) == DEEPEST
