"""Time each case in fresh processes: ``python -m benchmarks [CASE ...]``."""

import argparse
import sys
from typing import Any

import pandas as pd

from benchmarks import peers, sampling, timing
from benchmarks.cases import CASES

Peers = dict[str, dict[str, Any]]


def _errors(loglik: float, estimates: float) -> str:
    parts = [f"{loglik:.3f}", f"{estimates:.3f} SE"]
    return ", ".join(x for x in parts if not x.startswith("nan"))


def _figures(recorded: tuple[str, float] | None, found: dict[str, float]) -> dict[str, float]:
    """Return the peers' figures from this run, and a recorded one for a peer that did not run."""
    lacking = recorded is not None and recorded[0] not in found
    return ({f"{recorded[0]} (recorded)": recorded[1]} if lacking else {}) | found


def report_fit(name: str, result: pd.Series, others: Peers) -> tuple[list[str], bool]:
    """Return a fit's cells of the table, and whether it met its targets."""
    case, met = CASES[name], True
    seconds = _figures(case.peer, {peer: x["seconds"] for peer, x in others.items()})
    cells = ["; ".join(f"{peer} {x:.3g} s" for peer, x in seconds.items())]
    for stage, target in zip(("first", "refit"), case.targets or (None, None), strict=True):
        cell = f"{result[stage]:.3g} s"
        if target:
            ratio = min(seconds.values()) / result[stage]
            cell, met = f"{cell}, {float(f'{ratio:.3g}'):g}× ({target:g}×)", met and ratio >= target
        cells.append(cell)
    cells += [_errors(result["loglik_gap"], result["gap"]), ""]
    if case.reference:
        cells[-1] = _errors(result["loglik_error"], result["error"])
        met &= result["loglik_error"] <= case.loglik_tolerance and result["error"] <= 0.15
    return cells, met


def report_posterior(name: str, result: pd.Series, others: Peers) -> tuple[list[str], bool]:
    """Return a posterior's cells of the table, and whether it met its targets."""
    case, rate = sampling.CASES[name], result["ess"] / result["seconds"]
    found = {peer: x["ess"] / x["seconds"] for peer, x in others.items()}
    ((peer, theirs),) = _figures(case.peer, found).items()
    cells = [
        f"{peer} {theirs:.3g}",
        f"{result['seconds']:.3g} s",
        f"{rate:.0f}, {rate / theirs:.0f}× ({case.target:g}×)",
        *(_errors(float("nan"), result[x]) for x in ("gap", "error")),
    ]
    return cells, rate / theirs >= case.target and not result["error"] > case.tolerance


TABLES = [
    (CASES, timing.measure, report_fit, "First fit (target) | Refit (target)"),
    (sampling.CASES, sampling.measure, report_posterior, "Time | Least bulk ESS a second (target)"),
]


def main() -> int:
    """Print the tables; return 1 if a target was missed."""
    parser, known = argparse.ArgumentParser(description=__doc__), [*CASES, *sampling.CASES]
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--repeats", type=int, default=3, help="processes to take the median of")
    parser.add_argument("--seed", type=int, default=1, help="of the data that are timed")
    parser.add_argument("--peers", help="a command that runs another in the peers' environment")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    failed = False
    for cases, measure, report, columns in TABLES:
        if names := [name for name in options.cases or known if name in cases]:
            print(f"\n| Case | Peers | {columns} | Gap | Error | Memory | Met |\n{'|---' * 8}|")
        for name in names:
            others: Peers = {}
            if options.peers is not None and name in peers.SCRIPTS:
                others = peers.run(name, cases[name].data(options.seed), options.peers)
            arguments = name, options.seed, next(iter(others.values()), {})
            runs = [timing.in_fresh_process(measure, *arguments) for _ in range(options.repeats)]
            cells, met = report(name, result := pd.DataFrame(runs).median(), others)
            met = met and result["memory"] < 2
            cells = [f"`{name}`", *cells, f"{result['memory']:.1f} GB", "yes" if met else "NO"]
            print(f"| {' | '.join(cells)} |", flush=True)
            failed |= not met
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
