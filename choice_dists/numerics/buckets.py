"""Group sequences by length, so that few compiled shapes pad them little."""

from collections.abc import Iterator

import numpy as np

#: Padding that costs less than this in each evaluation is cheaper than compiling another shape.
_COMPILE_COST = 1.5e6


def buckets(terms: np.ndarray, costs: np.ndarray) -> Iterator[np.ndarray]:
    """Split terms, in order of rising cost, wherever padding the shorter ones would cost most."""
    savings = np.arange(1, len(terms) + 1) * (costs[-1] - costs)
    cut = int(np.argmax(savings)) + 1
    if savings[cut - 1] <= _COMPILE_COST:
        yield terms
    else:
        yield from buckets(terms[:cut], costs[:cut])
        yield from buckets(terms[cut:], costs[cut:])
