"""A table of trials, checked and ordered into one sequence for each subject."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, suggestion
from choice_dists.core.protocol import Observations
from choice_dists.distributions.learning.rule import CODED_RESPONSES, Rule, Scales
from choice_dists.distributions.learning.rules import RLDDM
from choice_dists.models import table
from choice_dists.models.blocks import Ragged
from choice_dists.models.learning.options import (
    OptionColumns,
    declare_options,
    list_column_names,
    order_columns,
    read_options,
)
from choice_dists.models.table import Levels


@dataclass(frozen=True)
class Columns:
    """The names of the columns that give the data their structure."""

    id: str
    trial: str | None
    session: str | None
    reward: str | OptionColumns
    offered: OptionColumns | None
    forced: str | None
    responses: Mapping[str, str]
    options: Sequence[Any] | None

    @property
    def keys(self) -> list[str]:
        """The columns that tell the trials apart."""
        return [name for name in (self.id, self.session, self.trial) if name is not None]


class Events(NamedTuple):
    """The responses (n,) or (n, R), and the arguments of `LearnerSequence` that vary by trial."""

    value: Any
    reward: Any
    payoffs: Any
    offered: Any
    reset: Any
    forced: Any


def _sparse_numbers(values: pd.Series) -> np.ndarray:
    """Read numbers, of which some may be missing."""
    result, present = np.full(len(values), np.nan), values.notna().to_numpy()
    result[present] = table.numbers_in(values[present]) if present.any() else 0
    return result


def _codes(values: pd.Series, levels: Levels) -> np.ndarray:
    codes, present = np.full(len(values), -1), values.notna().to_numpy()
    if present.any():
        codes[present] = levels.recode(values[present])
    return codes


class Trials:
    """Trials in the order of the input, and each subject's sequence of them.

    Attributes
    ----------
    frame : pandas.DataFrame
    subject : integer array of shape (n,)
    subjects : Levels
    sequences : Ragged
        Each subject's rows, session by session.
    levels : dict from response to Levels
    events : Events
    infers_option_count : bool
        Whether only the choice column tells how many options there are.
    """

    def __init__(
        self, data: Any, rule: Rule, columns: Columns, levels: Mapping[str, Levels] | None = None
    ) -> None:
        self.frame = frame = table.as_frame(data)
        self.columns, self._responses = columns, rule.responses
        self.subject, self.subjects = Levels.encode(table.column(frame, columns.id))
        reset = self._order()

        choice, planned = columns.responses["choice"], not isinstance(columns.reward, str)
        self.blank = not table.has(frame, choice) or bool(table.column(frame, choice).isna().all())
        if self.blank and not planned and levels is None:
            table.column(frame, choice)  # This raises if the column is absent.
            raise DataError(
                f"{choice!r} is empty: all {len(frame)} choices are missing. Check the column's "
                "name and recoding. To simulate a task, give reward= a column for each option."
            )
        by_option = [x for x in (columns.offered, columns.reward) if not isinstance(x, str | None)]
        count = rule.options or next(map(len, by_option), None)
        self.infers_option_count = count is None and columns.options is None
        option_columns = next((x for x in by_option if len(x) == count), ())
        responses = self._read_responses(rule, count, option_columns, levels)
        option_count = len(self.levels["choice"].values)
        if rule.options not in (None, option_count):
            raise ModelError(f"This rule takes {rule.options} options=, not {option_count}.")
        reward = payoffs = offered = None
        if isinstance(columns.reward, str):
            blank = np.full(len(frame), np.nan)
            reward = blank if self.blank else _sparse_numbers(table.column(frame, columns.reward))
        else:
            selected = self._select_columns("reward=", columns.reward, rule.outcomes(option_count))
            payoffs = np.column_stack([_sparse_numbers(x) for x in selected])
        if columns.offered is not None:
            selected = self._select_columns("offered=", columns.offered, option_count)
            offered = np.column_stack([table.flags(x) for x in selected])
        forced = (
            None if columns.forced is None else table.flags(table.column(frame, columns.forced))
        )
        value = responses[0] if len(responses) == 1 else np.column_stack(responses)
        self.events = Events(value, reward, payoffs, offered, reset, forced)
        self._check(rule, dict(zip(rule.responses, responses, strict=True)))

    def _order(self) -> np.ndarray | None:
        """Sort the rows into sequences; return those that start a session, if any do."""
        frame, columns = self.frame, self.columns
        session, time = np.zeros(len(frame), int), np.arange(len(frame))
        if columns.session is not None:
            session = Levels.encode(table.column(frame, columns.session))[0]
        if columns.trial is not None:
            time = table.sequence(table.column(frame, columns.trial), strict=True)
        order = np.lexsort((time, session, self.subject))
        self.sequences = Ragged(order, np.bincount(self.subject))
        first, repeated = np.zeros((2, len(frame)), bool)
        first[order[1:]] = (np.diff(self.subject[order]) != 0) | (np.diff(session[order]) != 0)
        repeated[order[1:]] = ~first[order[1:]] & (np.diff(time[order]) == 0)
        if repeated.any():
            raise DataError(
                f"A subject has the same {columns.trial!r} twice in "
                f"{table.rows(frame.index, repeated)}. "
                "If the numbers restart, give session=; if subjects share ids, make those distinct."
            )
        return None if columns.session is None else first

    def _read_responses(
        self,
        rule: Rule,
        count: int | None,
        option_columns: OptionColumns,
        known: Mapping[str, Levels] | None,
    ) -> list[np.ndarray]:
        """Read each response. A task that nobody has done yet has none."""
        self.levels, responses = dict(known or {}), []
        for response in rule.responses:
            name = self.columns.responses[response]
            if self.blank and not (response == "choice" and table.has(self.frame, name)):
                values = pd.Series(np.nan, self.frame.index, name=name)
            else:
                values = table.column(self.frame, name)
            if response not in CODED_RESPONSES:
                responses.append(_sparse_numbers(values))
                continue
            if response not in self.levels:
                if response != "choice":
                    self.levels[response] = read_options(values, 2)
                elif self.columns.options is None:
                    self.levels[response] = read_options(values, count, option_columns)
                else:
                    self.levels[response] = declare_options(self.columns.options, name)
            responses.append(_codes(values, self.levels[response]))
        return responses

    def _select_columns(self, argument: str, columns: OptionColumns, count: int) -> list[pd.Series]:
        """Return the ``count`` columns that ``argument`` names, in the options' order."""
        names, levels = list_column_names(columns), self.levels["choice"]
        if len(names) != count:
            raise ModelError(f"{argument} needs {count} columns for this rule, not {len(names)}.")
        by_name = {name: table.column(self.frame, name) for name in names}
        if count == len(levels.values):
            names = order_columns(columns, levels, argument)
        elif isinstance(columns, Mapping):
            raise ModelError(f"{argument} takes a list for this rule, with {count} payoffs.")
        return [by_name[name] for name in names]

    def _refuse(self, wrong: Any, message: str) -> None:
        if wrong.any():
            raise DataError(message.replace("ROWS", table.rows(self.frame.index, wrong)))

    def _check(self, rule: Rule, responses: Mapping[str, np.ndarray]) -> None:
        events, names, choice = self.events, self.columns.responses, responses["choice"]
        made, options = choice >= 0, self.levels["choice"].names
        offered = (
            np.ones((len(made), len(options)), bool) if events.offered is None else events.offered
        )
        self._refuse(
            made & ~offered[np.arange(len(made)), choice],
            "The chosen option was not offered in ROWS.",
        )
        self._refuse(~offered.any(1), "No option is offered in ROWS. Drop them.")
        if getattr(rule, "full_feedback", False) and events.payoffs is None:
            raise ModelError("Full feedback needs reward= with one column for each option.")
        if isinstance(rule, RLDDM):
            self._refuse(
                offered.sum(1) != 2,
                "A diffusion needs exactly two offered options, unlike ROWS. Give offered=.",
            )
        if "rt" in responses:
            self._refuse(
                made & ~(responses["rt"] > 0),
                f"{names['rt']!r} is missing or not positive in ROWS. Set their choice to NaN.",
            )
        for response in responses.keys() - {"rt", *CODED_RESPONSES}:
            self._refuse(
                made & (responses[response] < 0),
                f"{response!r} is negative in ROWS, which a rule reads as missed. Shift its "
                "values to be non-negative, and write a missed response as NaN.",
            )
        if {"state", "choice2"} <= responses.keys():
            usual = (responses["state"] == choice)[made & (responses["state"] >= 0)]
            if (
                np.sum(usual - 0.5) * np.sign(getattr(rule, "common", 0.5) - 0.5)
                < -1.5 * len(usual) ** 0.5
            ):
                raise DataError(
                    f"The first of {names['choice']!r} must usually lead to the first of "
                    f"{names['state']!r}, but it does not. Make one a categorical in the other "
                    "order."
                )
            self._refuse(
                (responses["choice2"] >= 0) & (responses["state"] < 0),
                f"{names['state']!r} is missing in ROWS.",
            )

    def check_payoffs(self, rule: Rule) -> None:
        """Refuse payoffs whose signs or size the rule cannot take."""
        paid = self.known_payoffs
        if rule.signed and len(paid) and not (paid < 0).any():
            raise DataError(
                f"{type(rule).__name__} needs losses as negative payoffs, but reward= has none. "
                "Recode 0/1 outcomes as -1/1, or subtract the losses from the gains."
            )
        if len(paid) and np.median(np.abs(paid)) > rule.largest_payoff:
            raise DataError(f"{type(rule).__name__} has no temperature. Divide the payoffs by 100.")

    def require_choices(self) -> None:
        """Refuse a task that nobody has done."""
        if self.blank:
            name = self.columns.responses["choice"]
            raise DataError(
                f"The data have no column {name!r} with choices in it, and later trials depend on "
                f"them, so they can only be simulated. {suggestion(name, self.frame.columns)}"
            )

    @property
    def choices(self) -> np.ndarray:
        """The index (n,) of each row's chosen option, or -1."""
        return self.events.value.reshape(len(self.subject), -1)[:, 0]

    @property
    def times(self) -> np.ndarray:
        """The response times (n,) of a rule that has them, with NaN in rows that are not scored."""
        return np.where(self.scored, self.events.value[:, self._responses.index("rt")], np.nan)

    @property
    def made(self) -> np.ndarray:
        """The rows (n,) that were not missed."""
        return self.choices >= 0

    @property
    def scored(self) -> np.ndarray:
        """The rows (n,) that enter the likelihood."""
        return self.made if self.events.forced is None else self.made & ~self.events.forced

    @property
    def obstacle_to_running_freely(self) -> str | None:
        """Why subjects cannot be simulated running freely, if they cannot."""
        if self.events.payoffs is None:
            return (
                "needs the payoffs of the options not chosen. Give reward= a column for each "
                "option, as cd.tasks do, or use"
            )
        forced = self.events.forced is not None and self.events.forced.any()
        return "cannot keep forced choices. Use" if forced else None

    def by_column(self, value: np.ndarray) -> dict[str, np.ndarray]:
        """Split responses (n,) or (n, R) into columns of codes, and of times with NaN for none."""
        columns = zip(self._responses, value.reshape(len(self.subject), -1).T, strict=True)
        return {
            self.columns.responses[name]: x.astype(int)
            if name in self.levels
            else np.where(x > 0 if name == "rt" else x >= 0, x, np.nan)
            for name, x in columns
        }

    def answered(self, responses: Mapping[str, np.ndarray]) -> Trials:
        """Return the same trials with other responses, as `by_column` gives them."""
        twin, columns = copy.copy(self), list(responses.values())
        value = columns[0] if len(columns) == 1 else np.column_stack(columns)
        twin.events, twin.blank = self.events._replace(value=value), False
        vars(twin).pop("observations", None)
        return twin

    @cached_property
    def observations(self) -> Observations:
        """The responses. Only those that are scored have any weight."""
        levels = {self.columns.responses[name]: x.values for name, x in self.levels.items()}
        rows, responses = np.arange(len(self.subject)), self.by_column(self.events.value)
        return Observations(
            rows, 1.0 * (self.scored | self.blank), self.frame.index, responses, levels
        )

    @cached_property
    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number (n,) within its session from 1, and the row before it or -1."""
        order, steps = self.sequences.members, np.arange(len(self.subject))
        first = np.isin(steps, self.sequences.starts)
        first |= False if self.events.reset is None else self.events.reset[order]
        number, before = np.empty((2, len(order)), int)
        number[order] = 1 + steps - np.maximum.accumulate(first * steps)
        before[order] = np.where(first, -1, np.roll(order, 1))
        return number, before

    @property
    def known_payoffs(self) -> np.ndarray:
        """The payoffs that are not missing, as one flat array."""
        paid = self.events.reward[self.made] if self.events.payoffs is None else self.events.payoffs
        return paid[~np.isnan(paid)]

    def scales(self, rule: Rule) -> Scales:
        """Return the units that the data are in."""
        paid, fastest = self.known_payoffs, 0.4
        if not len(paid):
            raise DataError("reward= holds no payoffs.")
        if "rt" in rule.responses and self.made.any():
            times = pd.Series(self.events.value[self.made, rule.responses.index("rt")])
            fastest = float(times.groupby(self.subject[self.made]).min().median())
        return Scales(float(paid.mean()), float(paid.std() or abs(paid[0]) or 1), fastest)
