"""Detection of numbers that stand for a missing value, such as 99, -99 and 999."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from choice_dists.core.plausibility import are_plausibility_checks_enabled

#: 99, 98, 97, 88, 77 and 66 with two to eight digits, as in SPSS, the ESS and the WVS.
_LONG_CODES = frozenset(
    sign * float(code)
    for digit_count in range(2, 9)
    for code in (
        *(10**digit_count - offset for offset in (1, 2, 3, 0.1)),
        *(digit * digit_count for digit in "678"),
    )
    for sign in (1, -1)
)
_CODES = _LONG_CODES | {-9.0, -8.0, -7.0, -1.0}
#: A code this many times the largest other magnitude is distant: 99 beside a scale from 0 to 10.
_DISTANT_RATIO = 9
#: From this ratio up a code must also be rare, unlike the top price among 10, 20, 30 and 99.
_RARE_RATIO = 3
#: Less than the share of one level in a balanced design with six levels.
_RARE_SHARE = 0.15
#: With fewer other values, a one-digit negative code counts only beside consecutive integers.
_MIN_SCALE_LENGTH = 5
#: The longest rating scale whose codes for a non-response have one digit.
_MAX_SINGLE_DIGIT_SCALE = 7
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def _is_separated(code: float, is_rare: bool, others: np.ndarray) -> bool:
    """Return whether ``code`` is far from the sorted, distinct values ``others``."""
    if code not in _LONG_CODES:
        # A few payoffs such as -7, 0 and 7, or effects coded -1, 0 and 1, are real values.
        is_scale = len(others) >= _MIN_SCALE_LENGTH or (np.diff(others) == 1).all()
        is_below = others[0] >= 1 and len(others) > 2 if code == -1 else others[0] >= 0
        return bool(is_scale and is_below)
    if code < 0 <= others[0]:
        return True
    ratio = abs(code) / np.abs(others).max()
    if others[0] > 0 and (np.floor(others) % 10 == 9).all():  # Prices such as 9, 19 and 99.
        return False
    return ratio >= _DISTANT_RATIO or (ratio >= _RARE_RATIO and is_rare)


def find_missing_codes(numbers: np.ndarray, *, max_share: float = _RARE_SHARE) -> list[float]:
    """Return the missing-value codes at either end of ``numbers``, in increasing order.

    A code counts only if it is far from all other values, so an age or a price of 99 does not.
    One that is only moderately far must also be in less than ``max_share`` of the values.
    NaN is ignored. The result is empty while plausibility checks are disabled.
    """
    if not are_plausibility_checks_enabled() or not numbers.size:
        return []
    extremes = (np.fmin.reduce(numbers, axis=None), np.fmax.reduce(numbers, axis=None))
    if _CODES.isdisjoint(map(float, extremes)):
        return []
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    is_code = np.isin(values, list(_CODES))
    if len(others := values[~is_code]) < 2:
        return []
    is_candidate = is_code & ((values < others[0]) | (values > others[-1]))
    shares = counts / counts.sum()
    return [
        float(code)
        for code, share in zip(values[is_candidate], shares[is_candidate], strict=True)
        if _is_separated(code, share < max_share, others)
    ]


def find_rating_codes(categories: np.ndarray) -> list[float]:
    """Return the missing-value codes among the sorted, distinct ``categories`` of a rating.

    Besides the codes of `find_missing_codes`, these are 8 and 9 after a gap in a short scale.
    """
    # The categories' frequencies do not matter, so each code is given a negligible share.
    is_code = np.isin(categories, list(_CODES))
    codes = find_missing_codes(np.repeat(categories, np.where(is_code, 1, 100)))
    remaining = categories[~np.isin(categories, codes)]
    scale, tail = remaining[remaining <= _MAX_SINGLE_DIGIT_SCALE], remaining[remaining >= 8]
    is_short_scale = len(scale) > 1 and scale[0] in (0, 1) and (np.diff(scale) == 1).all()
    if are_plausibility_checks_enabled() and is_short_scale and set(tail) in ({8}, {9}, {8, 9}):
        # 8 after 6 is more likely a longer scale on which nobody chose 7.
        is_separated = tail[0] - scale[-1] >= (2 if 9 in tail else 3)
        codes += tail.tolist() if is_separated else []
    return sorted(codes)


def format_codes(codes: Sequence[float]) -> str:
    """Join ``codes`` for a message."""
    return " and ".join(f"{code:.10g}" for code in codes)


def warn_of_missing_codes(name: object, numbers: np.ndarray) -> None:
    """Warn if the column ``name`` has missing-value codes, which may also be real values."""
    if codes := find_missing_codes(numbers):
        warnings.warn(
            f"{name!r} is {format_codes(codes)} in {np.isin(numbers, codes).sum():,} of "
            f"{numbers.size:,} values, far from all the others. It is used as a number. If it is "
            "a missing-value code, drop those rows or replace the code.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
