"""Say in one message whether chains can be trusted."""

from collections.abc import Mapping

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from choice_dists.core.errors import listing
from choice_dists.estimators.bayes.sample import Sample

_R_HAT, _LEAST_ESS = 1.01, 400
#: Among hundreds of random effects, some would exceed the usual limit by chance.
_EFFECTS_R_HAT = 1.05


def _divergences(sample: Sample, diverging: np.ndarray) -> str:
    ranks = sample.table.rank(pct=True)[diverging.ravel()].mean()
    name = (ranks - 0.5).abs().idxmax()
    return (
        f"{diverging.sum()} of {diverging.size} transitions diverged, most tellingly at "
        f"{'high' if ranks[name] > 0.5 else 'low'} values of {name!r}."
    )


@np.errstate(all="ignore")
def _unmixed_levels(sample: Sample) -> list[str]:
    found = []
    for group in sample.program.description.groups if sample.sampled else ():
        effects = sample.sampled[group.name]
        r_hat = split_gelman_rubin(effects.reshape(sample.chains, -1, *effects.shape[1:]))
        found += [f"{group.name} {x}" for x in group.levels[(r_hat > _EFFECTS_R_HAT).any(1)]]
    return found


def _r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Diagnose draws (C, S, k). A single chain is judged by its halves."""
    from arviz_stats.base import array_stats  # noqa: PLC0415 (slow to import)

    chains = np.moveaxis(draws, -1, 0)
    halves = chains[..., : draws.shape[1] // 2 * 2].reshape(len(chains), 2, -1)
    with np.errstate(all="ignore"):
        return array_stats.rhat(chains if len(draws) > 1 else halves), array_stats.ess(chains)


def has_mixed(draws: np.ndarray) -> bool:
    """Judge draws (C, S, k) a little more strictly than `complaint` will."""
    r_hat, ess = _r_hat_and_ess(draws)
    return bool((r_hat < _R_HAT - 0.001).all() and (ess > 1.1 * _LEAST_ESS).all())


def complaint(sample: Sample, statistics: Mapping[str, np.ndarray]) -> str | None:
    """Name the parameters with divergences, a high R-hat or a low ESS, and a remedy."""
    labels, findings, levels = sample.table.columns, [], _unmixed_levels(sample)
    r_hat, ess = _r_hat_and_ess(sample.table.to_numpy().reshape(sample.chains, -1, len(labels)))
    if diverged := "diverging" in statistics and statistics["diverging"].any():
        findings.append(_divergences(sample, statistics["diverging"]))
    if (apart := ~(r_hat <= _R_HAT)).any():
        findings.append(
            f"The chains disagree on {listing(labels[apart])} "
            f"({'' if sample.chains > 1 else 'split '}R-hat up to {r_hat.max():.3f})."
        )
    if levels:
        findings.append(f"They disagree on the effects of {listing(levels)}.")
    if (few := ess < _LEAST_ESS).any():
        findings.append(
            f"There are too few effective draws of {listing(labels[few])} (down to "
            f"{ess.min():.0f})."
        )
    if not findings:
        return None
    remedy = "Raise target_accept= toward 1" if diverged else "Raise draws= and warmup="
    return (
        f"{' '.join(findings)} {remedy}; if that fails, tighten the priors or simplify the model."
    )
