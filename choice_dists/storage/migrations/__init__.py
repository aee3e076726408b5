"""Rewrite the decoded record of an earlier format so that it keeps its meaning in this one."""

from typing import Any

from choice_dists.storage.migrations import covariance, formulas, learning, probit, traced

#: For each earlier format, the steps that change its record in place to the next format.
_STEPS = {
    1: (
        formulas.migrate_format_1,
        probit.migrate_format_1,
        learning.migrate_format_1,
        traced.migrate_format_1,
        covariance.migrate_format_1,
    )
}


def migrate_record(record: dict[str, Any], file_format: int) -> None:
    """Change ``record``, which has the format ``file_format``, in place to the current format."""
    for source_format, steps in _STEPS.items():
        for migrate in steps if source_format >= file_format else ():
            migrate(record)
