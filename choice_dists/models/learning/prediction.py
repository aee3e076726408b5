"""Traces, probabilities and simulated responses, trial by trial."""

import re
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import ndtri
from scipy.stats import qmc

from choice_dists.core.errors import DataError
from choice_dists.core.precision import use_standard_config
from choice_dists.estimators import compilation
from choice_dists.models.learning.likelihood import Kernel
from choice_dists.models.learning.parameters import Values
from choice_dists.models.learning.subjects import Rows, Subjects
from choice_dists.models.table import Levels

#: Predictions for a subject who was not seen average over this many draws of the effects.
_POPULATION_DRAWS = 128


class Scenario(NamedTuple):
    """What is known of N subjects: their effects (N, d), or else those effects' roots (N, d, d)."""

    kernel: Kernel
    data: Subjects
    values: Values
    known: np.ndarray
    roots: np.ndarray


@compilation.kernel(static=2)
def _run(
    kernel: Kernel, action: str, values: Values, rows: Rows, effects: Array, seed: Array
) -> Any:
    distribution, key = kernel.distribution(values, rows, effects), jax.random.key(seed)
    if action == "trace":
        return OrderedDict(distribution.trace(rows.events.value))
    if action == "ahead":
        return distribution.sample_ahead(key, rows.events.value)
    return distribution.sample(key)


@use_standard_config()
def _replay(action: str, scenario: Scenario, standard: np.ndarray, seed: int = 0) -> Any:
    """Return by input row the "trace", or responses drawn one step "ahead" or running "free"."""
    kernel, data, values, known, roots = scenario
    if action != "free" and (action != "trace" or (data.trials.history[1] >= 0).any()):
        data.trials.require_choices()
    effects, generator = known + (roots @ standard[..., None])[..., 0], np.random.default_rng(seed)
    results = []
    for rows, index, terms in data.everyone:
        own = effects[np.resize(terms, len(index))]
        found = _run(kernel, action, values, rows, own, generator.integers(2**31))
        results.append(jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), found))
    return jax.tree.map(lambda *x: np.concatenate(x)[data.places], *results)


def make_column_suffixes(options: Levels, count: int) -> list[str]:
    """Return the suffixes of the trace's columns for a part of the state with ``count`` entries.

    They are the positions from 1, or "[label]" where a position could be read as another label.
    """
    is_ambiguous = options.values.dtype.kind == "b" or any(
        re.findall(r"-?\d+", name) not in ([], [str(position)])
        for position, name in enumerate(options.names, 1)
    )
    if is_ambiguous and count == len(options.values):
        return [f"[{name}]" for name in options.names]
    return [str(position) for position in range(1, count + 1)]


def trace(scenario: Scenario) -> dict[str, np.ndarray]:
    """Return the states, the errors and ``p`` (rows,), with unknown effects at zero."""
    found = _replay("trace", scenario, 0 * scenario.known)
    columns: dict[str, np.ndarray] = {}
    p, _ = np.exp(found.pop("log_p")), found.pop("probs")
    for name, x in sorted(found.items(), key=lambda item: -item[1].ndim):
        if x.ndim == 1:
            columns[name] = x
        else:
            suffixes = make_column_suffixes(scenario.data.trials.levels["choice"], x.shape[1])
            columns |= {name + suffix: y for suffix, y in zip(suffixes, x.T, strict=True)}
    return columns | {"p": np.where(scenario.data.trials.scored, p, np.nan)}


def probabilities(scenario: Scenario) -> np.ndarray:
    """Return the options' probabilities (rows, A), averaged over the effects that are not known."""
    size = scenario.known.shape[1]
    draws = np.zeros((1, size))
    if scenario.roots.any():
        draws = ndtri(qmc.Sobol(size, seed=0).random(_POPULATION_DRAWS))
    total: Any = sum(_replay("trace", scenario, x)["probs"] for x in draws)
    return total / len(draws)


def simulate(scenario: Scenario, ahead: bool, seed: int) -> dict[str, np.ndarray]:
    """Draw the effects that are not known, and then each column of responses (rows,)."""
    trials = scenario.data.trials
    if not ahead and (obstacle := trials.obstacle_to_running_freely):
        raise DataError(f"Free-running simulation {obstacle} ahead=True.")
    standard = np.random.default_rng([seed, 1]).normal(size=scenario.known.shape)
    drawn = _replay("ahead" if ahead else "free", scenario, standard, seed)
    if ahead:
        drawn[~trials.scored] = np.nan_to_num(trials.events.value[~trials.scored], nan=-1)
    return trials.by_column(drawn)
