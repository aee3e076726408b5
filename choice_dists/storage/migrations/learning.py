"""Migrations of saved fits: a learner's options, and the columns that belong to them."""

import copy
import re
from typing import Any

import numpy as np
import pandas as pd

from choice_dists.distributions.learning.rule import Rule
from choice_dists.distributions.learning.rules import RLDDM
from choice_dists.models import table
from choice_dists.models.table import Levels


def _read_options(choices: pd.Series, count: int | None) -> pd.Index:
    """Return format 1's options: all categories, all labels, or ``count`` codes from 0 or 1."""
    levels = Levels.encode(choices.dropna(), declared=True)[1]
    numbers = table.as_numbers(levels.values)
    if levels.declared or numbers is None or len(numbers) >= (count or 2):
        return levels.values
    return pd.Index(np.arange(count or 2) + int(0 not in numbers))


def _order_columns(names: list[str], options: pd.Index) -> list[str]:
    """Return format 1's column for each option: by a separated text label, else by position."""
    if table.as_numbers(options) is not None:
        return names
    patterns = (rf"(^|[\W_]){re.escape(table.text(x))}($|[\W_])" for x in options)
    matches = [[x for x in names if re.search(pattern, x, re.I)] for pattern in patterns]
    return [x for (x,) in matches] if sorted(matches) == sorted([x] for x in names) else names


def migrate_format_1(record: dict[str, Any]) -> None:
    """Change a decoded format 1 ``record`` in place to format 2.

    Format 1 made every category an option, and matched fewer column names with the options.
    In format 2, ``options=`` and mappings from option to column state that reading.
    """
    model = record["model"]
    if model.get("family") != "learning":
        return
    arguments, data = model["arguments"], model["data"]
    if not table.has(data, arguments["choice"]):
        return
    lists = {
        key: list(arguments[key])
        for key in ("offered", "reward")
        if not isinstance(arguments[key], str | None)
    }
    count = next(map(len, lists.values()), None)
    # A user's rule is not saved, so the second stage's column identifies a two-step task.
    rule = arguments["rule"]
    has_second_stage = table.has(data, arguments["choice2"]) and rule is None
    if rule == "two_step" or "choice2" in getattr(rule, "responses", ()) or has_second_stage:
        count = 2
    options = _read_options(table.column(data, arguments["choice"]), count)
    arguments["options"] = options.tolist()
    for key, names in lists.items():
        if len(names) == len(options):
            arguments[key] = dict(
                zip(options.tolist(), _order_columns(names, options), strict=True)
            )


def ignore_choice_overrides(rule: Rule) -> Rule:
    """Return ``rule`` with format 1's likelihood, which ignored some overridden hooks.

    Those were ``log_probs`` and ``log_softmax`` with two options, and for a diffusion rule also
    ``utility``.
    """
    attributes: dict[str, Any] = {"_has_default_softmax": True}
    if isinstance(rule, RLDDM):
        attributes = {"utility": RLDDM.utility, "log_probs": RLDDM.log_probs}
    former = copy.copy(rule)
    object.__setattr__(former, "__class__", type(type(rule).__name__, (type(rule),), attributes))
    return former
