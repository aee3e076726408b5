"""Learning tasks: a row for each trial, with ``id``, ``trial`` and every option's payoff.

The payoff columns are ``pay1``, ``pay2``, ... A `LearningModel` of a design simulates its choices.
"""

import numpy as np
import pandas as pd


def _table(payoffs: np.ndarray) -> pd.DataFrame:
    """Lay payoffs (subjects, trials, options) out as rows."""
    subject, trial = np.indices(payoffs.shape[:2]).reshape(2, -1) + 1
    columns = {f"pay{k + 1}": payoffs[..., k].ravel() for k in range(payoffs.shape[-1])}
    return pd.DataFrame({"id": subject, "trial": trial, **columns})


def two_armed(subjects: int, trials: int, *, loss: float = 0.0, seed: int = 0) -> pd.DataFrame:
    """Return two arms that pay 1 with probabilities 0.7 and 0.3, and otherwise ``loss``."""
    wins = np.random.default_rng(seed).random((subjects, trials, 2)) < [0.7, 0.3]
    return _table(np.where(wins, 1.0, loss))


def reversal(subjects: int, trials: int, *, loss: float = 0.0, seed: int = 0) -> pd.DataFrame:
    """Return `two_armed` with the arms swapped halfway, and the column ``half``, 1 or 2."""
    table = two_armed(subjects, trials, loss=loss, seed=seed)
    late = table["trial"] > trials / 2
    table.loc[late, ["pay1", "pay2"]] = table.loc[late, ["pay2", "pay1"]].to_numpy()
    return table.assign(half=1 + late)


def restless(subjects: int, trials: int, *, seed: int = 0) -> pd.DataFrame:
    """Return four arms whose means start between 30 and 70 and drift, with noise of SD 4."""
    rng = np.random.default_rng(seed)
    means = [rng.uniform(30, 70, (subjects, 4))]
    for _ in range(trials - 1):
        means.append(rng.normal(0.9836 * means[-1] + 0.82, 2.8))
    return _table(rng.normal(np.stack(means, axis=1), 4))


def iowa(subjects: int, trials: int = 100, *, seed: int = 0) -> pd.DataFrame:
    """Return the four decks of the Iowa gambling task, as net payoffs in hundreds."""
    lost = np.random.default_rng(seed).random((subjects, trials, 4)) < [0.5, 0.1, 0.5, 0.1]
    return _table(np.array([1, 1, 0.5, 0.5]) - lost * np.array([2.5, 12.5, 0.5, 2.5]))


def two_step(subjects: int, trials: int, *, seed: int = 0) -> pd.DataFrame:
    """Return 0/1 payoffs by state and then second choice, whose rates drift within 0.25 to 0.75."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(0, 0.025, (subjects, trials, 4))
    walk = rng.uniform(0, 0.5, (subjects, 1, 4)) + steps.cumsum(1)
    # Folding a free walk reflects it at both limits.
    rates = 0.75 - np.abs(walk % 1 - 0.5)
    return _table((rng.random(rates.shape) < rates).astype(float))
