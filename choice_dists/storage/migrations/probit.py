"""Migrations of saved fits: probit."""

from typing import Any

from choice_dists.models.formula import INTERCEPT, parse


def migrate_format_1(record: dict[str, Any]) -> None:
    """Change a decoded format 1 ``record`` in place to format 2.

    In format 1, a formula with one part has constants even if that part holds ``- 1`` or ``0 +``.
    """
    if record["model"].get("family") == "probit":
        arguments = record["model"]["arguments"]
        _, parts = parse(arguments["formula"])
        if len(parts) == 1 and parts[0] and INTERCEPT not in parts[0]:
            arguments["formula"] += " | 1"
