"""Find random effects whose distribution does not show their hyperparameters.

In ``mean + sd * z``, the latent ``z`` has a fixed prior, as a vector of regression coefficients
has. The difference is an invariance of the likelihood: a change of ``sd`` undoes a linear map of
``z``, whatever ``z`` is. A model that maximum likelihood identifies has no such invariance.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.linalg import orth, subspace_angles

from choice_dists.estimators import sites
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.dependence import Dependence

#: How ``LocScaleReparam`` and ``TransformReparam`` name their auxiliary latent sites.
_REPARAM_SUFFIXES = ("_decentered", "_base")
#: An invariance holds to rounding error, and an identified model misses it by far more than this.
_MAX_ANGLE = 1e-8
#: Normalized gradients are linearly dependent if a singular value is below this.
_RANK_TOLERANCE = 1e-10
#: Longer axes index units. Shorter ones may index a unit's effects, which a matrix mixes.
_MAX_EFFECTS_PER_UNIT = 10
#: Each value of a hyperparameter costs two gradient evaluations.
_MAX_HYPERPARAMETER_SIZE = 500
#: Probes beyond the number of unknowns, so that no invariance appears by chance.
_EXTRA_PROBE_COUNT = 8
#: Distances of the probes from the origin. Each serves if the one before it overflows.
_PROBE_SCALES = (0.5, 1e-3, 1e-6)
#: Fewer scalar sites with one multiplier are taken for coefficients, and not for a loop of effects.
_MIN_SCALAR_EFFECT_COUNT = 5

GradientFunction = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


def find_reparameterized_sites(trace: sites.Trace) -> dict[str, str]:
    """Map each auxiliary latent of ``handlers.reparam`` to the site that it replaces."""
    declared = [site for site in trace.values() if site["type"] != "plate"]
    return {
        latent["name"]: original["name"]
        for latent, original in pairwise(declared)
        if sites.is_latent(latent)
        and original["type"] == "deterministic"
        and latent["name"].endswith(tuple(original["name"] + x for x in _REPARAM_SUFFIXES))
    }


def _differentiate_linear_maps(
    site: sites.Site, value: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Return the derivatives along a rescaling of ``site``, and along mixings of its short axes."""
    # The unconstrained value of a positive site is its logarithm, which a rescaling shifts.
    direction = np.where(np.reshape(site.bounded, site.shape), 1.0, value)
    derivatives = [np.ravel(np.vdot(direction, gradient))]
    for axis, length in enumerate(site.shape):
        if length <= _MAX_EFFECTS_PER_UNIT and length < value.size:
            other_axes = [other for other in range(value.ndim) if other != axis]
            derivatives.append(np.tensordot(direction, gradient, (other_axes, other_axes)).ravel())
    return np.concatenate(derivatives)


def _compute_column_basis(matrix: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(matrix, axis=0)
    return orth(matrix / np.where(norms > 0, norms, 1), _RANK_TOLERANCE)


def _has_invariance(
    compute_gradient: GradientFunction,
    center: Mapping[str, np.ndarray],
    group: Sequence[sites.Site],
    hyperparameters: Sequence[str],
    scale: float,
) -> bool | None:
    """Return whether one change of ``hyperparameters`` undoes one linear map of ``group``.

    The test is for a direction that is orthogonal to the gradient at random values of ``group``.
    None means that the gradients overflow or vanish.
    """
    generator = np.random.default_rng(0)
    # Sites of different shapes can share only a rescaling.
    first = group[0]
    map_count = len(_differentiate_linear_maps(first, center[first.name], center[first.name]))
    map_count = map_count if all(site.shape == first.shape for site in group) else 1
    unknown_count = map_count + sum(center[name].size for name in hyperparameters)
    rows = []
    for _ in range(2 * unknown_count + _EXTRA_PROBE_COUNT):
        values = {x.name: center[x.name] + scale * generator.normal(size=x.shape) for x in group}
        gradient = compute_gradient({**center, **values})
        map_derivatives = np.sum(
            [
                _differentiate_linear_maps(x, values[x.name], gradient[x.name])[:map_count]
                for x in group
            ],
            axis=0,
        )
        row = np.concatenate([map_derivatives, *(gradient[x].ravel() for x in hyperparameters)])
        if not np.isfinite(row).all():
            return None
        rows.append(row / (np.abs(row).max() or 1))
    bases = [_compute_column_basis(x) for x in np.split(np.array(rows), [map_count], axis=1)]
    if not all(basis.size for basis in bases):
        return None
    return bool(subspace_angles(*bases).min() < _MAX_ANGLE)


def _group_candidates(
    candidates: Sequence[sites.Site], dependence: Dependence, sizes: Mapping[str, int]
) -> list[list[sites.Site]]:
    """Group the sites that share their multipliers, such as those declared in a Python loop.

    In a product of two arrays, the effects are the larger one, or else the unbounded one, so the
    groups come in that order.
    """
    groups = defaultdict(list)
    for site in candidates:
        multipliers = frozenset(dependence.multipliers[site.name])
        is_scalar_multiple = all(sizes[name] == 1 for name in multipliers)
        groups[multipliers, sizes[site.name] == 1 if is_scalar_multiple else site.shape].append(
            site
        )
    arrays = [
        group
        for group in groups.values()
        if sizes[group[0].name] > 1 or len(group) >= _MIN_SCALAR_EFFECT_COUNT
    ]
    return sorted(arrays, key=lambda x: (-sum(sizes[y.name] for y in x), any(x[0].bounded)))


def find_noncentered_effects(
    model: Callable[[], Any],
    layout: sites.Layout,
    dependence: Dependence,
    latent_names: Collection[str],
) -> dict[str, frozenset[str]]:
    """Map each site of non-centered effects to the parameters that scale it.

    Nothing is compiled unless another parameter multiplies an array among ``latent_names``.
    """
    centered = {name for name in latent_names if dependence.parents[name]}
    sizes = {site.name: math.prod(site.shape) for site in layout.sites}

    def compute_log_density(free: Mapping[str, Array]) -> Array:
        trace = sites.run_at(model, free)[0]
        effect_terms = (sites.log_prob(trace[name]).sum() for name in sorted(centered))
        return sum(effect_terms, sites.log_likelihood(trace))

    @cache
    def compile_gradient() -> tuple[GradientFunction, dict[str, np.ndarray]]:
        origin = compile_closure(lambda: sites.central_values(model, {}, sizes), quickly=True)()
        example = jax.tree.map(lambda x: np.asarray(x, float), origin)
        return compile_closure(jax.grad(compute_log_density), example, quickly=True), example

    def is_noncentered(group: Sequence[sites.Site], hyperparameters: Sequence[str]) -> bool:
        compute_gradient, origin = compile_gradient()
        generator = np.random.default_rng(1)
        for scale in _PROBE_SCALES:
            # A parameter at zero would hide a term, and with it the difference from an invariance.
            center = {k: x + scale * generator.uniform(0.2, 1, x.shape) for k, x in origin.items()}
            is_invariant = _has_invariance(compute_gradient, center, group, hyperparameters, scale)
            if is_invariant is not None:
                return is_invariant
        return False

    effects: dict[str, frozenset[str]] = {}
    candidates = [x for x in layout.sites if x.name in latent_names and x.name not in centered]
    for group in _group_candidates(candidates, dependence, sizes):
        max_size = min(sum(sizes[site.name] for site in group), _MAX_HYPERPARAMETER_SIZE)
        multipliers = dependence.multipliers[group[0].name] - centered - effects.keys()
        hyperparameters = sorted(name for name in multipliers if sizes[name] <= max_size)
        if hyperparameters and is_noncentered(group, hyperparameters):
            effects |= {site.name: frozenset(hyperparameters) for site in group}
    return effects
