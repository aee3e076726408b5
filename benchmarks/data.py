"""Seeded benchmark data. The reference estimates belong to seed 1."""

import string

import numpy as np
import pandas as pd

_ROOT3 = np.sqrt(3)
# Equicorrelated errors have a repeated eigenvalue, so an SVD's axes, and with them the data,
# would depend on the BLAS build. These are the axes that the reference estimates were made with.
_AXES = {
    3: [[-1, -1, -1], [2, -1, -1], [0, -1, 1]],
    4: [
        [-1, -1, -1, -1],
        [3, -1, -1, -1],
        [0, -2 * _ROOT3, _ROOT3 - 3, _ROOT3 + 3],
        [0, -2 * _ROOT3, _ROOT3 + 3, _ROOT3 - 3],
    ],
}


def _equicorrelated(rng: np.random.Generator, rows: int, size: int) -> np.ndarray:
    """Draw standard normals with correlation ½."""
    covariance = (np.eye(size) + 1) / 2
    if size not in _AXES:
        return rng.normal(size=(rows, size)) @ np.linalg.cholesky(covariance).T
    axes = _AXES[size] / np.linalg.norm(_AXES[size], axis=1, keepdims=True)
    return rng.normal(size=(rows, size)) * np.sqrt(np.diag(axes @ covariance @ axes.T)) @ axes


def probit(
    seed: int, deciders: int, occasions: int, alternatives: int, random: int
) -> pd.DataFrame:
    """Return wide probit data with constants, correlated errors and ``random`` coefficients."""
    rng, rows, attributes = np.random.default_rng(seed), deciders * occasions, max(4, random)
    x = rng.normal(size=(rows, alternatives, attributes))
    beta = np.tile(np.resize([-1.0, 0.8, 0.5, -0.4], attributes), (deciders, 1))
    if random == 2:
        beta[:, :2] += rng.multivariate_normal([0, 0], [[0.5, 0.15], [0.15, 0.3]], deciders)
    elif random:
        root = np.linalg.cholesky(0.2 * np.eye(random) + 0.1)
        beta[:, :random] += rng.normal(size=(deciders, random)) @ root.T
    utility = np.einsum("rjk,rk->rj", x, np.repeat(beta, occasions, axis=0))
    rivals = alternatives - 1
    utility[:, 1:] += np.linspace(0.3, -0.3, rivals)
    utility[:, 1:] += _equicorrelated(rng, rows, rivals) * np.linspace(1.0, 1.3, rivals)
    names = np.array(list(string.ascii_uppercase[:alternatives]))
    frame = {
        "id": np.repeat(np.arange(deciders) + 1, occasions),
        "choice": names[utility.argmax(1)],
    }
    for k in range(attributes):
        frame |= {f"x{k + 1}_{name}": x[:, j, k].round(5) for j, name in enumerate(names)}
    return pd.DataFrame(frame)


def probit_cross(seed: int) -> pd.DataFrame:
    """Return 10,000 choices among 5 alternatives."""
    return probit(seed, 10_000, 1, 5, random=0)


def probit_panel(seed: int) -> pd.DataFrame:
    """Return 1,000 deciders' 5 choices among 4 alternatives, with 2 random coefficients."""
    return probit(seed, 1_000, 5, 4, random=2)


def ordered(seed: int, groups: int, size: int, sd: float) -> pd.DataFrame:
    """Return five ordered categories with ten covariates, logistic errors and group intercepts."""
    rng, rows = np.random.default_rng(seed), groups * size
    x = rng.normal(size=(rows, 10)).round(5)
    latent = x @ np.linspace(-0.6, 0.6, 10) + rng.logistic(size=rows)
    latent += np.repeat(rng.normal(0, sd, groups), size)
    frame = {
        "id": np.repeat(np.arange(groups) + 1, size),
        "y": np.searchsorted([-2.0, -0.6, 0.5, 1.9], latent) + 1,
    }
    return pd.DataFrame(frame | {f"x{k + 1}": x[:, k] for k in range(10)})


def ordered_large(seed: int) -> pd.DataFrame:
    """Return a million independent rows."""
    return ordered(seed, 1_000_000, 1, 0.0)


def ordered_mixed(seed: int) -> pd.DataFrame:
    """Return 1,000 groups of 20 rows."""
    return ordered(seed, 1_000, 20, 1.0)


def bandit(seed: int, subjects: int = 100, trials: int = 200) -> pd.DataFrame:
    """Return delta-rule learners on a 70/30 two-armed task that reverses halfway."""
    rng = np.random.default_rng(seed)
    effects = rng.multivariate_normal([0, 0], [[0.64, 0.1], [0.1, 0.16]], subjects)
    alpha, tau = 1 / (1 + np.exp(0.6 - effects[:, 0])), 3 * np.exp(effects[:, 1])
    q, who, frames = np.zeros((subjects, 2)), np.arange(subjects), []
    for t in range(trials):
        pay = rng.random((subjects, 2)) < ([0.7, 0.3] if t < trials / 2 else [0.3, 0.7])
        arm = (rng.logistic(size=subjects) < tau * (q[:, 1] - q[:, 0])).astype(int)
        reward = pay[who, arm].astype(int)
        q[who, arm] += alpha * (reward - q[who, arm])
        frames.append(
            pd.DataFrame({"id": who + 1, "trial": t + 1, "choice": arm + 1, "reward": reward})
        )
    return pd.concat(frames).sort_values(["id", "trial"])
