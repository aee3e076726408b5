"""Heuristic checks of trial data: labels that are no options, response times and payoffs."""

import re
import warnings
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import bdtr, ndtr

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.distributions.learning.rule import Rule
from choice_dists.models import table
from choice_dists.models.learning.options import list_column_names, match_names
from choice_dists.models.learning.trials import Trials
from choice_dists.models.missing_codes import find_missing_codes, format_codes

_NON_RESPONSE = re.compile(
    r"no(n|t)?(response|resp|responded|answer|choice|key|press)|none|null|nan?|miss(ed|ing)?"
    r"|timed?out|too(slow|late|fast|early)|omi(ssion|tted)|skip(ped)?|invalid|9{2,}"
)
#: Subjects try all A options about equally in the first trials, this many times A of them.
_OPENING_ROUNDS = 2
#: A label with less than this fraction of a share of 1 / A is rare.
_RARE_FRACTION = 1 / 3
#: A label below this share that is never chosen in the first trials is a stray key.
_STRAY_SHARE = 0.02
#: The probability under which a pattern in a real option's trials counts as impossible.
_SIGNIFICANCE_LEVEL = 1e-3
#: Weaker evidence than that is enough to accept a rare label as an option.
_EXEMPTION_LEVEL = 0.02

#: No task of this kind has a median response this slow, in seconds.
_MAX_MEDIAN_SECONDS = 30
#: A response beyond that, and this many times the subject's median, is a pause or a code.
_PAUSE_RATIO = 10
#: The smallest missing-value code that is also an implausible number of seconds.
_MIN_CODE_SECONDS = 99
#: No motor response is faster than this, in seconds.
_MIN_SECONDS = 0.02
#: A diffusion's fastest responses lie within this factor of its 10% quantile.
_LEADING_EDGE_RATIO = 3
#: The usual cutoffs for anticipations, in seconds. The lower one applies to fast subjects too.
_ANTICIPATION_SECONDS = (0.1, 0.2)
_PACKAGE_DIRECTORY = str(Path(__file__).parents[2])


def _is_more_frequent(is_chosen: np.ndarray, share: float) -> bool:
    """Return whether ``is_chosen`` is true significantly more often than ``share`` of the time."""
    count = is_chosen.sum()
    return bool(count > 1 and 1 - bdtr(count - 1, len(is_chosen), share) < _EXEMPTION_LEVEL)


def _pays_less(trials: Trials, is_chosen: np.ndarray) -> bool:
    """Return whether a label's payoffs vary and are significantly lower than the others'."""
    reward = trials.events.reward
    has_payoff = trials.made & ~np.isnan(reward)
    own, others = reward[has_payoff & is_chosen], reward[has_payoff & ~is_chosen]
    if not len(others) or np.ptp(own) == 0:
        return False
    standard_error = reward[has_payoff].std() / np.sqrt(len(own))
    return bool(ndtr((own.mean() - others.mean()) / standard_error) < _EXEMPTION_LEVEL)


def _is_unexplored(trials: Trials, is_chosen: np.ndarray, option_count: int) -> bool:
    """Return whether a label is rare even before subjects could have learned to avoid it."""
    rare_share = _RARE_FRACTION / option_count
    if (share := is_chosen.sum() / trials.made.sum()) >= rare_share:
        return False
    number, previous = trials.history
    opening = is_chosen[trials.made & (number <= _OPENING_ROUNDS * option_count)]
    # A real option is chosen far more often in the first trials, or again after it was chosen.
    successors = is_chosen[trials.made & (previous >= 0) & is_chosen[previous]]
    if any(_is_more_frequent(x, share) for x in (opening, successors)):
        return False
    if share < _STRAY_SHARE and not opening.any():
        return True
    p_value = bdtr(opening.sum(), len(opening), 1 / option_count)
    return bool(opening.sum() < rare_share * len(opening) and p_value < _SIGNIFICANCE_LEVEL)


def _repeats_payoff(trials: Trials, is_chosen: np.ndarray) -> bool:
    """Return whether a label always has the previous trial's payoff, as a stale variable does."""
    previous, choice, reward = trials.history[1], trials.choices, trials.events.reward
    is_switch = (previous >= 0) & trials.made & (choice != choice[previous])
    is_repeat = reward == reward[previous]
    own, others = is_repeat[is_switch & is_chosen], is_repeat[is_switch & ~is_chosen]
    chance = (others.sum() + 1) / (len(others) + 2)
    # Payoffs of two values can repeat more often after some switches than after others.
    return bool(own.all() and max(chance, 0.5) ** len(own) < _SIGNIFICANCE_LEVEL)


def _explain_non_option(trials: Trials, option: int) -> str | None:
    """Return the evidence that the label with the index ``option`` is no option, if any."""
    levels = trials.levels["choice"]
    is_chosen, option_count = trials.choices == option, len(levels.values)
    payoffs = trials.events.reward[is_chosen]
    filled = np.nan_to_num(payoffs)
    # A categorical may declare a safe option that always pays 0.
    never_pays = not levels.declared and np.ptp(filled) == 0 and filled[0] <= 0
    if never_pays or np.isnan(payoffs).all():
        return "with no payoff"
    if _NON_RESPONSE.fullmatch(re.sub(r"[\W_]", "", levels.names[option].casefold())):
        return "(a label for a non-response)"
    numbers = table.as_numbers(levels.values)
    if numbers is not None and (np.abs(numbers - numbers[option]) == 1).sum() == 2:
        return None  # A code between two consecutive others belongs to the options' numbering.
    if _repeats_payoff(trials, is_chosen):
        return "with the previous trial's payoff"
    if _is_unexplored(trials, is_chosen, option_count) and not _pays_less(trials, is_chosen):
        return "(too rare for an option, even in the first trials)"
    return None


def _validate_options(trials: Trials) -> None:
    """Refuse a non-response or a stray key among options that only the choices define."""
    levels = trials.levels["choice"]
    if not trials.infers_option_count or len(levels.values) <= 2:
        return
    for option, label in enumerate(levels.names):
        if evidence := _explain_non_option(trials, option):
            raise DataError(
                f"{levels.values.name!r} is {label} {evidence} in "
                f"{table.rows(trials.frame.index, trials.choices == option)}, which would make it "
                f"one of {len(levels.values)} options. Write a missed trial as NaN, or, if it is "
                f"an option, give options={levels.values.tolist()}."
            )


def _validate_two_step_columns(trials: Trials) -> None:
    """Refuse payoff columns whose names contradict the order by state and second choice."""
    names = list_column_names(trials.columns.reward)
    if not {"state", "choice2"} <= set(trials.levels) or len(names) != 4:
        return
    pairs = product(trials.levels["state"].names, trials.levels["choice2"].names)
    for labels in (pd.Index([f"{x}:{y}" for x, y in pairs]), pd.RangeIndex(1, 5)):
        if -1 not in (indices := match_names(names, labels)) and indices != sorted(indices):
            raise DataError(
                "reward= goes by state and then second choice, but its names are in another "
                f"order. Give reward={[names[k] for k in np.argsort(indices)]}, or rename them."
            )


def _warn_of_payoff_codes(trials: Trials) -> None:
    """Warn of missing-value codes among the payoffs of all options together."""
    payoffs = trials.known_payoffs
    # Among payoffs of -1 and 1, the loss is a value that a code can be compared with.
    if codes := find_missing_codes(payoffs) or find_missing_codes(payoffs + (payoffs == -1)):
        frame = trials.frame
        columns = (table.column(frame, x) for x in list_column_names(trials.columns.reward))
        has_code = {x.name: x.isin(codes).to_numpy(bool) for x in columns}
        warnings.warn(
            f"{listing(name for name, x in has_code.items() if x.any())} is {format_codes(codes)} "
            f"in {table.rows(frame.index, np.any(list(has_code.values()), 0))}, far from all other "
            "payoffs. It is used as a payoff. If it is a missing-value code, replace it with NaN.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )


def _refuse_times(trials: Trials, is_invalid: np.ndarray, problem: str, remedy: str) -> None:
    if is_invalid.any():
        examples = listing((f"{x:g}" for x in np.unique(trials.times[is_invalid])), 3)
        raise DataError(
            f"The response time {trials.columns.responses['rt']!r} {problem} in "
            f"{table.rows(trials.frame.index, is_invalid)}: {examples}. {remedy} To accept such "
            "times, give the valid seconds as rt_range=(low, high)."
        )


def validate_time_range(trials: Trials, rt_range: Sequence[float]) -> None:
    """Refuse scored response times outside ``rt_range``, in seconds."""
    low, high = rt_range
    _refuse_times(
        trials,
        (trials.times < low) | (trials.times > high),
        f"is outside {low:g} to {high:g} seconds",
        "Divide milliseconds by 1000, and set the choice of an invalid trial to NaN.",
    )


def _compute_time_range(trials: Trials) -> tuple[float, float]:
    """Return the valid seconds for new data, which include all times of the fitted ``trials``."""
    return (
        float(np.fmin.reduce(trials.times, initial=_MIN_SECONDS)),
        float(np.fmax.reduce(trials.times, initial=_MIN_CODE_SECONDS - 1)),
    )


def _validate_response_times(trials: Trials) -> None:
    """Refuse scored times that are codes, milliseconds, pauses or anticipations."""
    times, subject = trials.times, trials.subject
    if np.isnan(times).all():
        return
    remedy = "Set the choice of those trials to NaN."
    if np.nanmax(times) > _MAX_MEDIAN_SECONDS:
        medians = pd.Series(times).groupby(subject).median().to_numpy()
        # A subject who mostly timed out has the code as median.
        is_code = np.isin(times, [10**k - 1 for k in range(2, 8)])
        is_slow = (medians > _MAX_MEDIAN_SECONDS) & ~np.isin(medians, times[is_code])
        _refuse_times(
            trials,
            is_slow[subject] & (times > _MAX_MEDIAN_SECONDS),
            f"of {trials.columns.id!r} {listing(trials.subjects.values[is_slow], 4)} looks like "
            "milliseconds",
            "Divide those times by 1000.",
        )
        is_pause = times > np.maximum(_MAX_MEDIAN_SECONDS, _PAUSE_RATIO * medians[subject])
        _refuse_times(
            trials, is_code | is_pause, "is a missing-value code, a pause or milliseconds", remedy
        )
    if np.nanmin(times) < max(_ANTICIPATION_SECONDS):
        edges = pd.Series(times).groupby(subject).quantile(0.1).to_numpy() / _LEADING_EDGE_RATIO
        pooled_edge = np.nanquantile(times, 0.1) / _LEADING_EDGE_RATIO
        floor = np.clip(pooled_edge, _MIN_SECONDS, min(_ANTICIPATION_SECONDS))
        _refuse_times(
            trials,
            times < np.clip(edges, floor, max(_ANTICIPATION_SECONDS))[subject],
            "is an anticipation, which would bound the non-decision time,",
            remedy,
        )


def validate_trials(
    trials: Trials, rule: Rule, rt_range: Sequence[float] | None
) -> tuple[float, float] | None:
    """Run all checks on a model's own data; return the valid response times of new data."""
    has_times = "rt" in rule.responses
    if rt_range is not None and not (
        has_times and np.shape(rt_range) == (2,) and rt_range[0] < rt_range[1]
    ):
        raise ModelError(
            f"rt_range= takes (low, high) in seconds for a rule with times, not {rt_range!r}."
        )
    if are_plausibility_checks_enabled():
        _validate_options(trials)
        _validate_two_step_columns(trials)
        _warn_of_payoff_codes(trials)
        if has_times and rt_range is None:
            _validate_response_times(trials)
    if rt_range is None:
        return _compute_time_range(trials) if has_times else None
    validate_time_range(trials, rt_range)
    return rt_range[0], rt_range[1]
