"""Seeded data sets whose reference fits were made once, in R."""

import numpy as np
import pandas as pd


def grouped():
    """600 rows in 40 uneven groups ``g``, which nest in 8 of ``top`` and cross 12 of ``item``."""
    rng = np.random.default_rng(7)
    g, item, x = rng.integers(40, size=600), rng.integers(12, size=600), rng.normal(size=600)
    a, b = rng.normal(size=(2, 40))
    latent = 0.5 * x + 0.8 * a[g] + (0.3 * a + 0.4 * b)[g] * x
    latent += 0.6 * rng.normal(size=12)[item] + 0.7 * rng.normal(size=8)[g // 5]
    return pd.DataFrame(
        {
            "g": g,
            "top": g // 5,
            "item": item,
            "x": x,
            "count": rng.poisson(np.exp(latent / 2)),
            "yes": (latent + rng.logistic(size=600) > 0).astype(int),
            "y": np.searchsorted([-1.0, 0.3, 1.5], latent + rng.logistic(size=600)) + 1,
        }
    )


def trips(deciders=150, occasions=4, seed=0, sd=0.0):
    """Choices among three modes, by ``cost``, ``time`` (with an ``sd``), ``age`` and ``area``."""
    rng, n = np.random.default_rng(seed), deciders * occasions
    person = np.repeat(np.arange(deciders), occasions)
    cost, time = rng.uniform(1, 4, (2, n, 3))
    age, area = rng.normal(size=deciders)[person], rng.choice(["city", "land", "town"], n)
    utility = -0.8 * cost + rng.normal(-0.5, sd, deciders)[person, None] * time
    utility += (
        np.outer(0.4 * age + 0.5 * (area == "land"), [0, 1, -1]) + rng.normal(size=(n, 3)) * 0.7
    )
    columns = {
        f"{name}_{mode}": x[:, j]
        for name, x in (("cost", cost), ("time", time))
        for j, mode in enumerate(["bus", "car", "rail"])
    }
    choice = np.array(["bus", "car", "rail"])[utility.argmax(1)]
    return pd.DataFrame({"id": person, "choice": choice, "age": age, "area": area, **columns})
