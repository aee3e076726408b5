"""Slow, plain calculations that share no code with the package."""

import numpy as np
import pandas as pd
from scipy import special, stats


def normal_cdf(upper, covariance):
    upper = np.asarray(upper, float)
    if len(upper) < 2:
        return np.prod(stats.norm.cdf(upper / np.sqrt(np.diag(covariance))))
    tight = {"abseps": 1e-6, "releps": 1e-6} if len(upper) > 2 else {"abseps": 1e-12}
    return stats.multivariate_normal.cdf(upper, cov=covariance, **tight)


def solow_joe(upper, covariance):
    sd = np.sqrt(np.diag(covariance))
    x, r = upper / sd, covariance / np.outer(sd, sd)
    p = stats.norm.cdf(x)
    joint = np.diag(p)
    for i, j in zip(*np.tril_indices(len(x), -1), strict=True):
        joint[i, j] = joint[j, i] = normal_cdf(x[[i, j]], [[1, r[i, j]], [r[i, j], 1]])
    c = joint - np.outer(p, p)
    return np.prod([p[k] + c[k, :k] @ np.linalg.solve(c[:k, :k], 1 - p[:k]) for k in range(len(x))])


def panel_probability(utility, design, omega, sigma, choices, available=None, cdf=normal_cdf):
    """The probability of one decider's choices, by stacking the differences one at a time."""
    occasions, size = utility.shape
    available = np.ones(utility.shape, bool) if available is None else available
    contrasts = []
    for t, chosen in enumerate(choices):
        for j in range(size):
            if chosen >= 0 and j != chosen and available[t, j]:
                row = np.zeros((occasions, size))
                row[t, j], row[t, chosen] = 1, -1
                contrasts.append(row.ravel())
    contrasts = np.reshape(contrasts, (len(contrasts), utility.size))
    loadings = design.reshape(utility.size, len(omega))
    total = np.kron(np.eye(occasions), sigma) + loadings @ omega @ loadings.T
    return cdf(-contrasts @ utility.ravel(), contrasts @ total @ contrasts.T)


def random_covariance(rng, size):
    factor = rng.normal(size=(size, size + 3))
    return factor @ factor.T / (size + 3)


def central_difference(function, x, step=1e-5):
    return np.array(
        [(function(x + h) - function(x - h)) / (2 * step) for h in step * np.eye(len(x))]
    )


def binary_mixed_loglik(gain, decider, mean, sd):
    """A binary probit with one random slope on ``gain``, the chosen less the other attribute."""
    grid = np.linspace(-8, 8, 801)
    logs = (
        pd.DataFrame(stats.norm.logcdf(np.outer(gain, mean + sd * grid)))
        .groupby(np.array(decider))
        .sum()
    )
    return special.logsumexp(logs + stats.norm.logpdf(grid), b=0.02, axis=1).sum()


def iid_log_probability(utility, choice, available):
    """Integrate over the chosen alternative's error, where every error has variance 1/2."""
    gaps = np.sqrt(2) * np.delete(utility[choice] - np.where(available, utility, -np.inf), choice)
    z, spacing = np.linspace(-12, 60, 2401, retstep=True)
    logs = stats.norm.logpdf(z) + special.log_ndtr(gaps[:, None] + z).sum(0)
    return special.logsumexp(logs) + np.log(spacing)
