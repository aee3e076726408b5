"""The observed data, and data replicated at draws."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from choice_dists.core.errors import ModelError
from choice_dists.core.precision import use_standard_config
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.bayes.sources import keys
from choice_dists.estimators.compilation import map_compiled
from choice_dists.estimators.resampling import observed as observed_sites


@use_standard_config()
def observed(program: Program) -> dict[str, np.ndarray]:
    """Return the observations by name. A formula model's are codes, in the order of its rows."""
    if program.description.labels:
        return dict(program.setting.model.observations.responses)
    return observed_sites.values(program.model)


def replicates(
    sample: Sample,
    picked: np.ndarray,
    seed: int,
    conditional: bool | None = None,
    model: Any = None,
    **options: Any,
) -> Iterator[Mapping[str, np.ndarray]]:
    """Yield a formula model's replicates. By default they keep any effects that were sampled."""
    model = model or sample.program.setting.model
    conditional = bool(sample.sampled or model.conditional) if conditional is None else conditional
    seeds = np.random.default_rng(seed).integers(2**31, size=picked.size)
    for (params, given), own in zip(sample.each(picked, conditional), seeds, strict=True):
        yield model.replicate(params, seed=int(own), **given, **options)


@use_standard_config()
def replicated(sample: Sample, picked: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Return replicates (draws, ...) of each of the `observed` arrays."""
    program, names = sample.program, list(observed(sample.program))
    if program.description.labels:
        each = list(replicates(sample, picked, seed))
        return {name: np.stack([x[name] for x in each]) for name in names}
    if not names:
        raise ModelError("The model has only factors, so there are no observations to replicate.")
    if observed_sites.has_scan_with_observed_lags(program.setting):
        warnings.warn(
            "The scan's distributions read lagged outcomes from an argument, so each step is "
            f"drawn given the observed earlier ones. {observed_sites.SCAN_LAG_REMEDY}",
            stacklevel=2,
        )
    values = {x.name: sample.values[x.name][picked.ravel()] for x in program.layout.sites}
    # A prior draw is replicated with its own key, which reproduces the data drawn along with it.
    draw_keys = keys(seed, len(sample.positions))[picked.ravel()]
    return map_compiled(lambda x: observed_sites.redraw(program.model, *x), (values, draw_keys))
