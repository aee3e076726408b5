"""Maximum likelihood and maximum a posteriori estimation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from choice_dists.core.errors import ModelError, warn_of_fit
from choice_dists.core.snapshot import snapshot_model
from choice_dists.estimators import covariance, hosts
from choice_dists.estimators.deadline import DeadlineExceededError, set_deadline
from choice_dists.estimators.effects.integration import check_integration
from choice_dists.estimators.fit import Fit, unit_clusters
from choice_dists.estimators.maximising import starts
from choice_dists.estimators.maximising.multistart import (
    SCREENED_START_COUNTS,
    StartResult,
    select_best,
    solve_from_starts,
)
from choice_dists.estimators.maximising.optimiser import Optimiser
from choice_dists.estimators.maximising.progress import FitProgress
from choice_dists.estimators.maximising.refinement import Refiner
from choice_dists.estimators.maximising.starts import Start
from choice_dists.estimators.maximising.step_limits import compute_max_steps
from choice_dists.estimators.objective import Objective, Point, Problem, Request
from choice_dists.estimators.preparation import prepared
from choice_dists.estimators.sites import Prior


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `fit_mle` and `fit_map`."""

    integrate: Any = None
    integration: str = "auto"
    nodes: int | None = None
    covariance: str = "auto"
    cluster: Any = None
    start: Start | Sequence[Start] | None = None
    starts: int | None = None
    seed: int = 0
    tolerance: float = 1e-5
    max_iterations: int = 500
    max_seconds: float | None = None
    progress: bool | None = None
    sharded: bool = False

    def __post_init__(self) -> None:
        """Refuse impossible options."""
        check_integration(self.integration, self.nodes)
        covariance.check_kind(self.covariance)
        is_count = isinstance(self.starts, int | np.integer) and self.starts >= 1
        if self.starts is not None and not is_count:
            raise ModelError("starts= is a number of starts, 1 or more. Give values with start=.")
        if self.sharded and self.max_seconds is not None:
            raise ModelError(
                "max_seconds is not supported with sharded=True: processes would stop at "
                "different iterations. Use max_iterations."
            )
        if self.max_seconds is not None and not self.max_seconds > 0:
            raise ModelError(
                f"max_seconds must be positive, or None for no limit, not {self.max_seconds}."
            )
        if not (self.tolerance > 0 and self.max_iterations >= 0):
            raise ModelError("tolerance and max_iterations must be positive.")


def _count_screened_starts(problem: Problem, prior: Prior, options: Options) -> int:
    """Return the number of starts that a default fit of a pooled learner tries besides its own."""
    description = problem.description
    is_default = options.start is None and options.starts is None
    is_pooled_learner = description.max_steps and not description.groups
    return SCREENED_START_COUNTS[prior != "none"] if is_default and is_pooled_learner else 0


def estimate(prior: Prior, model: Callable, args: tuple, keywords: dict) -> Fit:
    """Maximise a model's likelihood times ``prior``. ``keywords`` holds the options too."""
    method = "MLE" if prior == "none" else "MAP"
    began = time.perf_counter()
    names = [field.name for field in fields(Options)]
    options = Options(**{name: keywords.pop(name) for name in names if name in keywords})
    model, args, keywords = snapshot_model(model, args, keywords)
    display = tqdm(
        desc=method,
        unit=" steps",
        disable=options.progress is False,
        delay=0 if options.progress else 10,
    )

    def watch(objective: Objective, point: Point) -> None:
        progress.record_point(objective, point)
        display.set_postfix_str(
            f"{objective.name}, log-likelihood {point.loglik:.3f}", refresh=False
        )
        display.update()

    request = Request(
        prior, options.integrate, options.integration, options.nodes, sharded=options.sharded
    )
    with display, prepared(model, args, keywords, request) as problem:
        description, units = problem.description, problem.units
        join = hosts.joined if request.spans_hosts else lambda x: x
        clusters = unit_clusters(model, options.cluster, units, join)
        kind = covariance.resolve(options.covariance, units, description.composite, clusters)
        points = starts.given(problem, options.start)
        progress = FitProgress(problem.objectives[0], max(points, key=lambda x: x.value))
        max_steps = compute_max_steps(problem, points[0].position)
        optimiser = Optimiser(
            problem.layout.bounded, options.tolerance, options.max_iterations, watch, max_steps
        )
        errors = partial(covariance.covariance, kind, units=units, clusters=clusters)
        refiner = Refiner(problem, optimiser, errors, points[0].position, progress.record_solution)
        max_seconds = options.max_seconds or math.inf
        start, results, interrupted = points[0], [], False
        try:
            with set_deadline(began + max_seconds):
                screened_count = _count_screened_starts(problem, prior, options)
                results = solve_from_starts(
                    refiner, points, options.starts or 1, screened_count, options.seed
                )
                start, solution = select_best(results)
                solution = refiner.refine(solution)
        except DeadlineExceededError:
            solution = progress.make_interrupted_solution(max_seconds, len(problem.labels))
            results, interrupted = results or [StartResult(start, solution)], True
        assert solution.verdict is not None
        unchecked = math.isinf(solution.shift)

        position = solution.point.position
        estimates, jacobian = problem.report(position)
        labels = pd.Index(problem.labels, name="parameter")
        # Where the modes are a by-product, keep them. A probit finds its own on request.
        integrated = problem.find_modes is not None and solution.objective.precision.has_modes
        modes = problem.find_modes(solution.checker.name, solution.checked) if integrated else None  # type: ignore[misc]
        curvature = solution.curvature
        if curvature.scores is None and units is not None and kind != "hessian" and not interrupted:
            curvature = curvature._replace(scores=solution.objective.scores(position))
        fit = Fit(
            model=model,
            args=args,
            kwargs=keywords,
            request=replace(request, sharded=False),
            title=description.title,
            facts=dict(description.facts),
            params=pd.Series(estimates, labels, name="estimate"),
            fixed=pd.Series(description.fixed, dtype=float, name="fixed"),
            sites=problem.site_values(position) | dict(modes.sites if modes else {}),
            modes=modes,
            start=pd.Series(problem.report(start.position)[0], labels, name="start"),
            starts=pd.DataFrame(
                [(x.point.value, x.verdict is None or x.converged) for _, x in results],
                columns=["objective", "converged"],
            ),
            converged=solution.converged,
            findings=solution.verdict.problems + ((solution.doubt,) if solution.doubt else ()),
            irregular=solution.verdict.irregular,
            approximation=solution.objective.name,
            checked_with=None if unchecked else solution.checker.name,
            shift=None if unchecked else solution.shift,
            point=replace(solution.checked, by_unit=join(solution.checked.by_unit)),
            gradient=solution.point.score,
            jacobian=jacobian,
            curvature=curvature,
            units=units,
            composite=description.composite,
            null_loglik=description.null_loglik,
            covariance=kind,
            clusters=clusters,
            iterations=optimiser.iterations,
            seconds=time.perf_counter() - began,
            partial=request.spans_hosts,
        )
    for message in fit.problems:
        warn_of_fit(message, stacklevel=3)
    return fit


def fit_mle(model: Callable, /, *args: Any, **kwargs: Any) -> Fit:
    """Fit any NumPyro model by maximum likelihood.

    Latent sample sites and ``numpyro.param`` sites are estimated within their supports.
    Priors are ignored; observed sites and factors make up the likelihood.

    Parameters
    ----------
    model : callable
        A formula model, or a NumPyro model.
    *args, **kwargs
        The model's arguments, as in ``MCMC.run``, apart from the options below.

    Other Parameters
    ----------------
    integrate : str or sequence of str, optional
        The plates or latent sites of a hand-written model to integrate out. ``()`` asks for
        the joint mode of a model that has random effects.
    integration : {"auto", "laplace", "quadrature", "importance"}
        ``"auto"`` starts with Laplace, and goes on with adaptive quadrature or importance
        sampling wherever that would move an estimate by more than 0.1 standard errors.
    nodes : int, optional
        Use quadrature with this many nodes for each effect, and no check.
    covariance : {"auto", "hessian", "opg", "robust", "cluster", "sandwich", "cr0"}
        By default the sandwich for a composite or sampling-weighted likelihood, clustered
        errors for repeated choices without random coefficients, and otherwise the Hessian.
        Clustered and sandwich errors have a small-sample correction and a t reference, which
        ``"cr0"`` omits.
    cluster : str or array of shape (N,), optional
        A formula model's column, or each unit's group.
    start : mapping or list of mappings, optional
        Starting values by label, on the reported scale. They replace the model's own.
    starts : int, optional
        The number of starts in all. Those not given are drawn about the first. By default there
        is one, but a learner without random effects tries 16, or 4 in `fit_map`.
    seed : int, default 0
        For those draws.
    tolerance : float, default 1e-5
        The remaining Newton step, in standard errors, at which the fit has converged.
    max_iterations : int, default 500
        For each start and each approximation.
    max_seconds : float, optional
        Stop after this long, compilation included, and return the best point so far.
    progress : bool, optional
        By default, progress shows once a fit has run for ten seconds.
    sharded : bool, default False
        Spread a formula model's units over all devices. Under ``jax.distributed``, every process
        makes this call with a model of its own rows, and gets the fit of them all.

    Returns
    -------
    Fit

    Warns
    -----
    FitWarning
        If the fit did not converge, is not identified or sits on a boundary.
    """
    return estimate("none", model, args, kwargs)


def fit_map(model: Callable, /, *args: Any, **kwargs: Any) -> Fit:
    """Fit any NumPyro model by maximising likelihood × prior.

    Each prior counts on the scale where it is declared, with no Jacobian.

    Parameters
    ----------
    model : callable
    *args, **kwargs
        The model's arguments and the options of `fit_mle`.

    Returns
    -------
    Fit
    """
    return estimate("declared", model, args, kwargs)
