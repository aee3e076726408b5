"""Migrations of saved fits of hand-written models."""

from dataclasses import replace
from typing import Any


def migrate_format_1(record: dict[str, Any]) -> None:
    """Change a decoded format 1 ``record`` in place to format 2.

    In format 1, ``condition``, ``substitute`` and ``do`` fixed no parameter, and non-centered
    effects without ``integrate=`` got the joint mode, which is now ``integrate=()``.
    """
    is_code = "family" not in record["model"]
    record["model"]["ignores_suppliers"] = is_code
    if not is_code:
        return
    if "draws" in record:
        # Only the model, which is given later, shows whether it names its own random effects.
        request = record["draws"]["request"]
        record["draws"]["allows_joint_mode"] = request is not None and request.integrate is None
        return
    fit = record["fit"]
    is_hand_written = "Estimated" in fit["facts"]
    if is_hand_written and fit["modes"] is None and fit["request"].integrate is None:
        fit["request"] = replace(fit["request"], integrate=())
