"""Small real data sets. Their credits and terms are in README.md beside this file."""

from importlib.resources import files

import pandas as pd


def _read(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file)


def load_train() -> pd.DataFrame:
    """Return 235 Dutch travellers' stated choices between two train trips, A and B.

    From Meijer and Rouwendal (2006), as distributed in the R package mlogit (GPL ≥ 2).

    Returns
    -------
    DataFrame of shape (2929, 11)
        ``id``, ``choiceid``, ``choice``, and for each trip its ``price`` in guilder cents,
        ``time`` in minutes, number of ``change``s, and ``comfort`` class (0 is the best).
    """
    return _read("train.csv")


def load_wine() -> pd.DataFrame:
    """Return nine judges' ratings of the bitterness of eight bottles of white wine.

    From Randall (1989), as distributed in the R package ordinal (GPL ≥ 2).

    Returns
    -------
    DataFrame of shape (72, 6)
        The ``response`` from 0 to 100, the ``rating`` from 1 to 5 that groups it, the ``temp``
        and skin ``contact`` at crushing, the ``bottle`` and the ``judge``.
    """
    return _read("wine.csv")
