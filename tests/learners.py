"""The eight rules as plain loops over scalars, sharing no code with the package."""

import math

import numpy as np
from scipy.special import softmax

TRUTH = {
    "delta": {"alpha": 0.35, "tau": 3.0},
    "dual_rate": {"alpha_gain": 0.5, "alpha_loss": 0.2, "tau": 4.0},
    "fictitious": {"alpha": 0.3, "tau": 1.5, "bias": 0.3},
    "kalman": {
        "tau": 0.15,
        "decay": 0.92,
        "center": 50.0,
        "mu0": 55.0,
        "sigma0": 6.0,
        "sigma_d": 4.0,
    },
    "two_step": {
        "w": 0.5,
        "alpha1": 0.5,
        "alpha2": 0.4,
        "lambda": 0.6,
        "tau1": 5.0,
        "tau2": 4.0,
        "pers": 0.15,
    },
    "pvl_delta": {"alpha": 0.25, "shape": 0.6, "loss_aversion": 1.2, "tau": 1.8},
    "orl": {"alpha_gain": 0.3, "alpha_loss": 0.1, "k": 0.6, "beta_f": 1.5, "beta_p": 0.8},
    "rlddm": {"alpha": 0.25, "drift": 3.0, "boundary": 1.6, "bias": 0.47, "ndt": 0.25},
}


def wiener(t, v, a, z):
    images = sum(
        (z + 2 * n) * math.exp(-((z + 2 * n) ** 2) * a * a / (2 * t)) for n in range(-60, 61)
    )
    return math.exp(-v * a * z - v * v * t / 2) * a * images / math.sqrt(2 * math.pi * t**3)


def play(name, p, trials, size):
    """Yield (values before the choice, pe, p) for one session's trials, given as dicts."""
    q = np.full(4 if name == "two_step" else size, p.get("mu0", p.get("q0", 0.0)))
    other, habit = np.full(size, p.get("sigma0", 0.0) ** 2), np.zeros(size)
    for trial in trials:
        c, r, before, pe, chance = trial["choice"], trial["reward"], q.copy(), np.nan, np.nan
        offered = trial.get("offered", np.ones(size, bool))
        if c >= 0 and name == "rlddm":
            low, high = np.flatnonzero(offered)
            v, z = p["drift"] * (q[high] - q[low]), p["bias"]
            chance = wiener(
                trial["rt"] - p["ndt"],
                -v if c == high else v,
                p["boundary"],
                1 - z if c == high else z,
            )
        elif c >= 0:
            if name == "two_step":
                best = np.array([max(q[:2]), max(q[2:])])
                u = p["tau1"] * (
                    p["w"] * (0.7 * best + 0.3 * best[::-1])
                    + (1 - p["w"]) * other
                    + p["pers"] * habit
                )
            elif name == "orl":
                u = q + p["beta_f"] * other + p["beta_p"] * habit
            else:
                u = (
                    p["tau"] * (q + p.get("phi", 0) * np.sqrt(other))
                    + p.get("perseveration", 0) * habit
                )
                u[0] += p.get("bias", 0)
            lapse = p.get("lapse", 0)
            chance = (1 - lapse) * softmax(np.where(offered, u, -np.inf))[c] + lapse / offered.sum()
            if name == "two_step":
                chance *= softmax(p["tau2"] * q.reshape(2, 2)[trial["state"]])[trial["choice2"]]
        if c >= 0 and not np.isnan(r):
            pe = learn(name, p, trial, q, other, habit)
        if c >= 0 and name != "orl":
            habit = np.eye(size)[c]
        if name == "kalman":
            q = p["decay"] * q + (1 - p["decay"]) * p["center"]
            other = p["decay"] ** 2 * other + p["sigma_d"] ** 2
        yield before, pe, chance


def learn(name, p, trial, q, other, habit):
    c, r = trial["choice"], trial["reward"]
    if name == "two_step":
        k = 2 * trial["state"] + trial["choice2"]
        pe = r - q[k]
        other[c] += p["alpha1"] * (q[k] - other[c] + p["lambda"] * pe)
        q[k] += p["alpha2"] * pe
        return pe
    if name == "pvl_delta":
        r = r ** p["shape"] if r >= 0 else -p["loss_aversion"] * (-r) ** p["shape"]
    pe, rate = r - q[c], p.get("alpha")
    if name == "dual_rate":
        rate = p["alpha_gain"] if pe > 0 else p["alpha_loss"]
    elif name == "fictitious":
        q[1 - c] += rate * (-r - q[1 - c])
    elif name == "kalman":
        rate = other[c] / (other[c] + 16)
        other[c] *= 1 - rate
    elif name == "orl":
        rate, mirrored = (p["alpha_gain"], p["alpha_loss"])[:: 1 if r >= 0 else -1]
        for j in range(4):
            other[j] += (
                rate * (np.sign(r) - other[j])
                if j == c
                else mirrored * (-np.sign(r) / 3 - other[j])
            )
            habit[j] = 1 if j == c else habit[j] / 3 ** p["k"]
    for j, payoff in trial.get("also shown", {}).items():
        q[j] += rate * (payoff - q[j])
    q[c] += rate * pe
    return pe
