"""Draws from the prior, from a normal approximation and from the user's own sampler."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
from jax import Array

from choice_dists.core.errors import ModelError, check_count, listing
from choice_dists.core.precision import use_standard_config
from choice_dists.estimators import sites, units
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.compilation import map_compiled
from choice_dists.estimators.covariance import SamplingDistribution
from choice_dists.estimators.resampling import observed

#: NumPyro's extra fields under ArviZ's names.
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}
#: Draws that a constraint cuts off are taken from this many times as many.
_SURPLUS = 20


def keys(seed: int, count: int) -> np.ndarray:
    """Return JAX keys (count, 2)."""
    return np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)


def _valid(program: Program, draw: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """Draw positions (count, P), and leave out those that only the likelihood rules out."""
    model: Any = program.setting.model
    if not getattr(model, "is_constrained", False):
        return draw(count)
    positions = draw(count * _SURPLUS)
    table = Sample(program, positions, 1).table
    rows = (dict(zip(table.columns, x, strict=True)) for x in table.to_numpy())
    valid = (x for x, row in zip(positions, rows, strict=True) if model.allows(row))
    if len(kept := np.array(list(islice(valid, count)))) < count:
        raise ModelError(
            "Too few draws give increasing thresholds and valid covariances. Narrow the priors."
        )
    return kept


@use_standard_config()
def from_prior(
    model: Callable, args: tuple, kwargs: Mapping[str, Any], draws: int, seed: int
) -> Sample:
    """Draw the parameters and the random effects from their priors."""
    check_count("draws", draws, 4)
    check_count("seed", seed, 0)
    program = Program(model, args, kwargs)
    if improper := sites.outline(program.model, units.improper)[1]:
        raise ModelError(f"Prior draws need a proper prior for {listing(improper)}.")
    if not program.description.labels and observed.has_scan_with_observed_lags(program.setting):
        raise ModelError(
            "The scan's distributions read lagged outcomes from an argument, so prior draws would "
            f"depend on the observed data. {observed.SCAN_LAG_REMEDY}"
        )

    def draw(key: Array) -> Array:
        return sites.position_of(sites.simulate(program.model, {}, key), program.layout)

    positions = _valid(program, lambda count: map_compiled(draw, keys(seed, count)), draws)
    effects = None
    if program.description.terms is not None:
        for group in program.description.groups:
            shape = (draws, len(group.levels), len(group.effects))
            effects = np.random.default_rng([seed, 1]).normal(size=shape)
    return Sample(program, positions, 1, effects)


@use_standard_config()
def from_normal(
    program: Program, centre: np.ndarray, distribution: SamplingDistribution, draws: int, seed: int
) -> Sample:
    """Draw unconstrained positions from a normal or t, as four chains so that ArviZ takes them."""
    check_count("draws", draws, 4)
    check_count("seed", seed, 0)

    def draw(count: int) -> np.ndarray:
        return centre + distribution.sample_errors(count, seed)

    return Sample(program, _valid(program, draw, 4 * -(-draws // 4)), 4)


def _find_substituted_sites(trace: sites.Trace) -> list[str]:
    return [name for name, site in trace.items() if site.get(sites.SUPPLIER) == "substitute"]


@use_standard_config()
def from_mcmc(program: Program, mcmc: Any) -> tuple[Sample, dict[str, np.ndarray]]:
    """Read the draws and the statistics of a finished NumPyro run."""
    drawn, groups = mcmc.get_samples(), program.description.groups
    if lacking := [site.name for site in program.layout.sites if site.name not in drawn]:
        raise ModelError(f"The run has no draws of {listing(lacking)}. Give the arguments it had.")
    supplied = sites.outline(program.model, _find_substituted_sites)[1]
    if overridden := [name for name in supplied if name in drawn]:
        raise ModelError(
            f"The run sampled {listing(overridden)}, because NumPyro's samplers override "
            "handlers.substitute. Use handlers.condition, or fit_nuts."
        )
    effects = None
    if program.description.terms is not None and groups and groups[0].site:
        effects = np.asarray(drawn[groups[0].site], float)
    fields = mcmc.get_extra_fields(group_by_chain=True)
    statistics = {new: np.asarray(fields[old]) for old, new in _STATISTICS.items() if old in fields}
    return Sample(program, program.positions(drawn), mcmc.num_chains, effects), statistics
