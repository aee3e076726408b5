"""An ordered model's formulas and outcome, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.models import table
from choice_dists.models.formula import Design, parse, parse_terms, variables
from choice_dists.models.groups import Factor, Membership, learn_factors, lift_bars
from choice_dists.models.missing_codes import find_rating_codes, format_codes
from choice_dists.models.table import Levels


class Covariates(NamedTuple):
    """The columns (n, ·) of the location, the log scale and the thresholds, and the groups."""

    location: np.ndarray
    scale: np.ndarray
    nominal: np.ndarray
    groups: Sequence[Membership]

    def take(self, rows: np.ndarray) -> Covariates:
        """Select rows."""
        groups = [Membership(x.codes[rows], x.levels, x.design[rows]) for x in self.groups]
        return Covariates(self.location[rows], self.scale[rows], self.nominal[rows], groups)


def _validate_numeric_categories(
    values: pd.Series, codes: np.ndarray, levels: Levels, numbers: np.ndarray
) -> None:
    """Refuse an outcome whose ``levels``, which equal ``numbers``, are unlikely to be a scale."""
    if getattr(values.dtype, "ordered", False):
        is_text = pd.api.types.is_string_dtype(levels.values)
        if is_text and levels.names == sorted(levels.names) and (np.diff(numbers) < 0).any():
            raise DataError(
                f"The categories of {values.name!r} are numbers in alphabetical order: "
                f"{listing(levels.names)}. Convert them with pd.to_numeric."
            )
        return
    if (is_invalid := ~np.isfinite(numbers) | pd.Index(numbers).duplicated(keep=False)).any():
        raise DataError(
            f"{values.name!r} has {listing(levels.values[is_invalid])}, which are not distinct "
            f"finite numbers, in {table.rows(values.index, is_invalid[codes])}. Convert the column "
            "with pd.to_numeric, and drop the rows that have no outcome."
        )
    is_observed = np.bincount(codes, minlength=len(numbers)) > 0
    if missing_codes := find_rating_codes(np.sort(numbers[is_observed])):
        raise DataError(
            f"{values.name!r} is {format_codes(missing_codes)} in "
            f"{table.rows(values.index, np.isin(numbers, missing_codes)[codes])}, far from its "
            "other categories, like a missing-value code. Drop those rows. If it is a category, "
            "declare that with pd.Categorical(values, ordered=True)."
        )


def read_outcome(values: pd.Series) -> tuple[np.ndarray, Levels]:
    """Return the categories' codes and labels, whose order must be declared or numeric."""
    if values.isna().all():
        raise DataError(
            f"The outcome {values.name!r} is empty. Fitting needs observed outcomes; to predict "
            "these rows, pass them to a fit's predict."
        )
    codes, levels = Levels.encode(values, declared=True)
    if (count := len(levels.values)) > table.MOST_LEVELS:
        raise ModelError(
            f"{values.name!r} has {count:,} distinct values, each of which would need a threshold. "
            f"Bin it into at most {table.MOST_LEVELS:,} categories, such as with pd.qcut."
        )
    numbers = table.as_numbers(levels.values)
    if numbers is not None and are_plausibility_checks_enabled():
        _validate_numeric_categories(values, codes, levels, numbers)
    if not getattr(values.dtype, "ordered", False):
        if numbers is None and len(levels.values) > 1:
            raise DataError(
                f"{values.name!r} holds words with no declared order: {listing(levels.names)}. Use "
                "pd.Categorical(values, categories=[lowest, ..., highest], ordered=True)."
            )
        order = np.argsort(0 if numbers is None else numbers, axis=None)
        codes, levels = np.argsort(order)[codes], Levels(levels.values[order])
    if len(levels.values) < 2:
        raise DataError(
            f"{values.name!r} has the single category {listing(levels.names)}. Two are needed."
        )
    return codes, levels


@dataclass(frozen=True)
class Formulas:
    """How a table becomes `Covariates`."""

    response: str
    designs: tuple[Design, Design, Design]
    factors: Sequence[Factor]

    @classmethod
    def learn(
        cls, formula: str, scale: str | None, nominal: str | None, frame: pd.DataFrame
    ) -> tuple[Covariates, Formulas]:
        """Return the fitted data's covariates, and the way to repeat them."""
        fixed_part, bars = lift_bars(formula) if isinstance(formula, str) else (formula, [])
        response, parts = parse(fixed_part)
        if len(parts) > 1:
            raise ModelError("Put a random-effect term in parentheses, as in (1 | group).")
        terms = [parts[0]]
        for name, text in (("scale", scale), ("nominal", nominal)):
            if text is not None and (not isinstance(text, str) or lift_bars(text)[1]):
                raise ModelError(f"{name}= takes a formula with no random effects, such as '~ x'.")
            terms.append(parse_terms(text or "1"))
        used = variables(x for part in (*terms, *(bar.terms for bar in bars)) for x in part)
        if response in used or any(response in bar.columns for bar in bars):
            raise ModelError(f"{response!r} is the outcome, so it cannot be a covariate too.")
        # The thresholds take the place of every intercept.
        matrices, designs = zip(
            *(Design.learn(x, frame, intercept=False) for x in terms), strict=True
        )
        grouped = learn_factors(bars, frame)
        covariates = Covariates._make([*matrices, [membership for membership, _ in grouped]])
        return covariates, cls(response, designs, [factor for _, factor in grouped])

    def read(self, frame: pd.DataFrame) -> Covariates:
        """Return the covariates of new data."""
        location, scale, nominal = (design.apply(frame) for design in self.designs)
        return Covariates(location, scale, nominal, [factor.read(frame) for factor in self.factors])
