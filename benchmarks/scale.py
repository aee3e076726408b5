"""Time each workload at ten times its size: ``python -m benchmarks.scale [CASE ...]``."""

import sys
import time

import pandas as pd

import choice_dists as cd
from benchmarks import sampling
from benchmarks.cases import CASES
from benchmarks.timing import in_fresh_process, peak_memory

WORKLOADS = {name: case for name, case in CASES.items() if case.peer} | sampling.CASES
MOST_GROWTH = 12


def measure(name: str, times: int) -> dict[str, float]:
    """Time a first fit, and a refit unless it is a posterior, of ``times`` samples together."""
    case, result = WORKLOADS[name], {}
    for stage, first_seed in (("first", 1), ("refit", 101))[: 1 + (name in CASES)]:
        samples = (case.data(first_seed + k) for k in range(times))
        frame = pd.concat(x.assign(id=x["id"] * times + k) for k, x in enumerate(samples))
        began = time.perf_counter()
        if name in CASES:
            fit = cd.fit_mle(case.model(frame), integration=case.integration, progress=False)
        else:
            fit = cd.fit_nuts(case.model(frame), progress=False)
        if fit.se.hasnans or fit.problems:
            raise RuntimeError(f"{name} did not converge:\n{fit}")
        result |= {stage: time.perf_counter() - began, "data": frame.memory_usage(deep=True).sum()}
        del frame, fit
    return result | {"memory": peak_memory()}


def main() -> int:
    """Print the table; return 1 if time or memory grew too much."""
    print(f"| Case | First fit | Refit | Memory (limit) | Met |\n{'|---' * 5}|")
    failed = False
    for name in sys.argv[1:] or WORKLOADS:
        small, large = (in_fresh_process(measure, name, times) for times in (1, 10))
        growth = {x: large[x] / small[x] for x in ("first", "refit") if x in large}
        cells = [f"{large[x]:.3g} s, {ratio:.1f}×" for x, ratio in growth.items()]
        limit = 2 + 3 * large["data"] / 1e9
        met = max(growth.values()) <= MOST_GROWTH and large["memory"] < limit
        cells = [
            *[*cells, ""][:2],
            f"{large['memory']:.1f} GB ({limit:.1f})",
            "yes" if met else "NO",
        ]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        failed |= not met
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
