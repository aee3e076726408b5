"""Posterior sampling with NumPyro's NUTS."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from tqdm import tqdm

from choice_dists.core.concurrency import single_threaded_blas
from choice_dists.core.errors import ModelError, listing
from choice_dists.core.precision import use_standard_config
from choice_dists.core.protocol import Description
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.compilation import Workers
from choice_dists.estimators.covariance import is_pseudo
from choice_dists.estimators.effects.hierarchy import find_random_effects
from choice_dists.estimators.masked_latents import find_flat_masked_sites
from choice_dists.estimators.objective import Request
from choice_dists.estimators.preparation import prepared
from choice_dists.estimators.sampling import blockwise, whole
from choice_dists.estimators.sampling.adjustment import (
    UNADJUSTABLE,
    Adjusted,
    Adjustment,
    composite_maximum,
)
from choice_dists.estimators.sampling.blockwise import Candidate
from choice_dists.estimators.sampling.chains import Chains, Settings
from choice_dists.estimators.sampling.mode import find_mode, only_mode, spread
from choice_dists.estimators.sampling.surrogate import CHECKS


def _in_blocks(model: Callable, description: Description, stand_ins: bool) -> Iterator[Candidate]:
    terms = description.terms
    assert terms is not None
    if is_pseudo(terms.units, description.composite):
        if not terms.likelihoods:
            raise ModelError(UNADJUSTABLE)
        with composite_maximum(model, (), {}) as (problem, solution):
            adjustment = Adjustment.of(problem, solution)
            yield from blockwise.marginal_targets(problem, solution, adjustment, stand_ins)
    elif terms.conditional is not None and terms.conditional.sampled:
        with prepared(model, (), {}, Request("unconstrained", conditional=True)) as problem:
            yield Candidate(blockwise.conditional_target(problem, find_mode(problem)))
    else:
        with prepared(model, (), {}, Request("unconstrained")) as problem:
            yield from blockwise.marginal_targets(problem, find_mode(problem), None, stand_ins)


def _validate_sampled_effects(program: Program) -> None:
    """Refuse random effects whose weights apply only once the effects are integrated out."""
    scaled = [site.name for site in program.layout.sites if site.name in program.outline.scales]
    effects = find_random_effects(program.model) if program.composite or scaled else []
    if scaled_effects := [name for name in scaled if name in effects]:
        raise ModelError(
            f"handlers.scale encloses the random effects {listing(scaled_effects)}. Sampling them "
            "would raise their density to a power, which does not weight their groups. Use "
            "fit_map(..., integrate=...).to_posterior(), or repeat the groups in the data."
        )
    if effects and program.composite:
        raise ModelError(UNADJUSTABLE)


def _as_a_whole(program: Program) -> Iterator[Candidate]:
    _validate_sampled_effects(program)
    model, args, kwargs, _ = program.setting
    bound, layout = program.model, program.layout
    centre, root = program.outline.origin, None
    flat_sites = find_flat_masked_sites(bound, program.outline.masked, layout.split(centre))
    pooled = [name for name in whole.pooled_sites(bound) if name not in flat_sites]
    if program.composite:
        with composite_maximum(model, args, kwargs) as (problem, solution):
            adjustment = Adjustment.of(problem, solution)
            centre = adjustment.centre
            root = np.linalg.solve(adjustment.matrix, spread(problem, solution))
        bound = Adjusted(bound, (), {}, layout, adjustment)
    elif not pooled and not program.description.groups and len(centre) <= whole.MOST_DENSE:
        with prepared(model, args, kwargs, Request("unconstrained", integrate=())) as problem:
            # Chains that all start at one of several modes would agree, and hide the others.
            if (mode := only_mode(problem, np.random.default_rng(0))) is not None:
                centre, root = mode.point.position, spread(problem, mode)
    yield Candidate(whole.target(bound, layout, pooled, flat_sites, centre, root))


def fit_nuts(
    model: Callable,
    /,
    *args: Any,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int = 4,
    seed: int = 0,
    target_accept: float | None = None,
    stand_ins: bool = True,
    progress: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Sample the posterior of any NumPyro model with NUTS, in float64 and on all cores.

    Chains start about the mode, preconditioned by the curvature there. A composite or
    sampling-weighted likelihood gets the adjustment of `curvature_adjusted`.

    Parameters
    ----------
    model : callable
    *args, **kwargs
        The model's arguments, as in ``MCMC.run``.
    draws : int, optional
        For each chain. By default 1,000, and up to 4,000 until the chains have mixed.
    warmup : int, optional
        For each chain. By default 150 to 500, by how much the mode tells.
    chains, seed : int
    target_accept : float, optional
        By default 0.8 or 0.85, and a divergence restarts the draws with shorter steps.
    stand_ins : bool
        Whether a formula model's costly likelihood may give way to a cheaper one, which is
        checked to move no mean by more than 0.1 SDs.
    progress : bool

    Returns
    -------
    Posterior

    Warns
    -----
    FitWarning
        If transitions diverge, the chains disagree or there are too few effective draws.
    """
    began, settings = time.perf_counter(), Settings(draws, warmup, chains, seed, target_accept)
    with (
        use_standard_config(),
        single_threaded_blas(),
        Workers() as workers,
        tqdm(desc="NUTS set-up", unit=" draws", disable=not progress) as display,
    ):
        program = Program(model, args, kwargs)
        whole_model = program.description.terms is None
        candidates = (
            _as_a_whole(program)
            if whole_model
            else _in_blocks(model, program.description, stand_ins)
        )
        with closing(candidates):  # type: ignore[type-var]
            for target, reference, measure in candidates:  # noqa: B007
                sampler = Chains(target, settings, workers, display)
                sampler.warm_up()
                points, statistics = sampler.sample()
                positions, effects = target.locate(np.concatenate(points), sampler.tuning)
                typical = positions[np.linspace(0, len(positions) - 1, CHECKS).astype(int)]
                if (error := measure and measure(typical)) is None or error.is_within(1):
                    break
        sample = Sample(program, positions, chains, effects)
    name = target.approximation + ", curvature-adjusted" * program.composite
    shift, seconds = None if error is None else error.shift, time.perf_counter() - began
    return Posterior(sample, "NUTS", statistics, name, reference, shift, seconds).warned()
