"""Migrations of saved fits: covariance."""

from typing import Any


def migrate_format_1(record: dict[str, Any]) -> None:
    """Change a decoded format 1 ``record`` in place to format 2.

    Its clustered and sandwich covariances had no small-sample correction.
    """
    if "fit" in record and record["fit"]["covariance"] in ("cluster", "sandwich"):
        record["fit"]["covariance"] = "cr0"
