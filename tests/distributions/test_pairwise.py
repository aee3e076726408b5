import itertools
from functools import partial

import jax
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from tests import oracles

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
OBSERVED = np.array(
    [[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0] * 5], bool
)
UTILITY, DESIGN = RNG.normal(size=(5, 5, 2)), RNG.normal(size=(5, 5, 2, 1))
CHOICES = RNG.integers(2, size=(5, 5))


def log_probability(n, occasions):
    t = sorted(set(occasions))
    return np.log(
        oracles.panel_probability(
            UTILITY[n, t], DESIGN[n, t], np.eye(1), np.eye(2) / 2, CHOICES[n, t]
        )
    )


def factor(pairs, weights=None, observed=OBSERVED):
    panel = cd.PanelProbit(
        np.where(OBSERVED[..., None], UTILITY, np.nan), DESIGN, np.eye(1), observed=observed
    )
    with numpyro.handlers.trace() as trace, numpyro.plate("deciders", 5):
        cd.pairwise_factor("y", partial(panel.pair_log_prob, CHOICES), observed, pairs, weights)
    return trace["y"]["fn"].log_prob(trace["y"]["value"])


@pytest.mark.parametrize("criterion", ["FP", "AC", "AP"])
def test_criteria_match_a_plain_loop(criterion):
    expected = []
    for n, row in enumerate(OBSERVED):
        t = np.flatnonzero(row).tolist()
        pairs = set(itertools.combinations(t, 2) if criterion == "FP" else itertools.pairwise(t))
        if criterion == "AC" and len(t) > 1:
            pairs.add((t[0], t[-1]))
        total = sum(log_probability(n, pair) for pair in pairs)
        expected.append(len(t) / (2 * len(pairs)) * total if pairs else log_probability(n, t))
    assert_allclose(
        jax.jit(lambda mask: factor(criterion, observed=mask))(OBSERVED), expected, rtol=1e-9
    )


def test_own_pairs_and_weights():
    pairs, weights = [(0, 1), (1, 4)], [2.0, 0.5]
    expected = [
        sum(
            w * log_probability(n, pair)
            for pair, w in zip(pairs, weights, strict=True)
            if row[list(pair)].all()
        )
        for n, row in enumerate(OBSERVED)
    ]
    assert_allclose(factor(pairs, weights), expected, rtol=1e-9)
    with pytest.raises(cd.ModelError, match="from 0 to 4"):
        factor([(0, 5)])
