"""The target of any NumPyro model, read from its trace.

A latent whose location or scale is estimated starts out non-centred. During warm-up, each of its
elements' likelihoods is summarised as a normal one, and then used as in `pooling`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from choice_dists.estimators import sites
from choice_dists.estimators.compilation import compile_closure, map_compiled
from choice_dists.estimators.effects import hierarchy
from choice_dists.estimators.sampling.target import Retuned, Target

#: The most coordinates whose correlations the preconditioner learns.
MOST_DENSE = 64
#: The draws of each chain from which likelihoods are summarised.
_PROBES = 25
_FAMILIES = (dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic)


class _Frame(NamedTuple):
    """A latent's location and scale in unconstrained space, and its distribution without them."""

    location: Any
    scale: Any
    standard: Any = None


def _frame(site: sites.Message) -> _Frame | None:
    layers = sites.layers(hierarchy.unmasked(site["fn"]))
    inner = next(
        x for x in layers if not isinstance(x, dist.Independent | dist.ExpandedDistribution)
    )
    if site["scale"] is not None:
        return None
    if isinstance(inner, dist.MultivariateNormal):
        sds = jnp.linalg.norm(inner.scale_tril, axis=-1)
        return _Frame(
            inner.loc, sds, dist.MultivariateNormal(scale_tril=inner.scale_tril / sds[..., None])
        )
    if isinstance(inner, dist.StudentT):
        return _Frame(inner.loc, inner.scale, dist.StudentT(inner.df))
    if isinstance(inner, dist.LogNormal):
        return _Frame(inner.loc, inner.scale, dist.Normal())
    return _Frame(inner.loc, inner.scale, type(inner)()) if type(inner) in _FAMILIES else None


def pooled_sites(model: Callable[[], Any]) -> list[str]:
    """Return the latents whose location or scale depends on other parameters."""
    layout, framed = sites.outline(
        model, lambda trace: [k for k, x in trace.items() if sites.is_latent(x) and _frame(x)]
    )
    depends = hierarchy.analyze_model(model, layout).parents
    return [name for name in framed if depends[name]]


class _Summaries(NamedTuple):
    """Log-likelihoods u pull - u² information / 2 of each coordinate (P,) of the position."""

    information: Any
    pull: Any

    def predict(self, location: Any, scale: Any) -> tuple[Any, Any]:
        """Return the posterior mean and SD of (u - location) / scale."""
        shrink = 1 / (1 + self.information * scale**2)
        return shrink * scale * (self.pull - self.information * location), shrink**0.5


@dataclass(frozen=True)
class _Coordinates:
    """Points are positions, sorted by ``order``, with the ``pooled`` sites standardised.

    Masked elements of latents keep their priors, except in ``flat_sites``.
    """

    model: Callable[[], Any]
    layout: sites.Layout
    pooled: list[str]
    flat_sites: list[str]
    order: np.ndarray

    def _joined(self, parts: Mapping[str, Any], layout: sites.Layout) -> Array:
        return jnp.concatenate([parts[site.name].ravel() for site in layout.sites])

    def run(self, point: Array, summaries: _Summaries) -> tuple[Array, list[Array]]:
        """Return the log density; and the position, with its coordinates' locations and scales."""
        layout, coordinates = self.layout, self.layout.split(point[np.argsort(self.order)])
        site_summaries = list(map(layout.split, summaries))

        def unstandardize(site: sites.Message) -> tuple[Array, _Frame, Any]:
            """Return a site's unconstrained value, its frame and, if pooled, its log density."""
            name = site["name"]
            coordinate = sites.get_step_value(site, coordinates[name])
            if name not in self.pooled or (frame := _frame(site)) is None:
                return coordinate, _Frame(0.0, 1.0), 0.0
            summary = _Summaries(*(sites.get_step_value(site, x[name]) for x in site_summaries))
            mean, sd = summary.predict(frame.location, frame.scale)
            # The site's own density would lose the deviation to rounding at a tiny scale.
            deviation = mean + sd * coordinate
            log_density = frame.standard.log_prob(deviation).sum() + jnp.log(sd).sum()
            return frame.location + frame.scale * deviation, frame, log_density

        def choose(site: sites.Message) -> Array:
            return dist.biject_to(sites.support(site))(unstandardize(site)[0])

        trace = sites.run_with(self.model, choose)[0]
        # Values computed in the body of a scan cannot leave it, so the trace gives them again.
        free, locations, scales = {}, {}, {}
        total = sites.log_likelihood(trace)
        for name in coordinates:
            value, frame, log_density = unstandardize(trace[name])
            free[name], locations[name], scales[name] = jnp.broadcast_arrays(value, *frame[:2])
            total += log_density
        proper = {
            name: x | {"fn": hierarchy.unmasked(x["fn"])}
            if sites.is_latent(x) and name not in self.flat_sites
            else x
            for name, x in trace.items()
        }
        if unpooled := tuple(site for site in layout.sites if site.name not in self.pooled):
            others = sites.Layout(unpooled)
            total += sites.log_prior(proper, others, self._joined(free, others), "unconstrained")
        return total, [self._joined(x, layout) for x in (free, locations, scales)]

    def locate(self, points: np.ndarray, summaries: _Summaries) -> tuple[np.ndarray, None]:
        if not self.pooled:
            return points[:, np.argsort(self.order)], None
        return map_compiled(lambda point: self.run(point, summaries)[1][0], points), None

    @cached_property
    def _probe(self) -> Callable:
        def loglik(position: Array) -> Array:
            return sites.log_likelihood(sites.run(self.model, self.layout, position)[0])

        def probe(point: Array, summaries: _Summaries) -> list[Array]:
            arrays = self.run(point, summaries)[1]
            return [*arrays, jax.grad(loglik)(arrays[0])]

        zeros = np.zeros(len(self.order))
        return compile_closure(probe, zeros, _Summaries(zeros, zeros), quickly=True)

    def retune(self, window: np.ndarray, summaries: _Summaries) -> Retuned:
        """Regress the likelihood's slope on each pooled coordinate, over draws (C, n, D)."""
        probed = np.array(
            [[self._probe(x, summaries) for x in chain] for chain in window[:, -_PROBES:]]
        )
        positions, locations, scales, slopes = np.moveaxis(probed, 2, 0)
        gaps = positions - positions.mean((0, 1))
        bend = np.nan_to_num(-(gaps * slopes).sum((0, 1)) / ((gaps**2).sum((0, 1)) + 1e-300))
        is_pooled = np.concatenate(
            [[x.name in self.pooled] * len(x.bounded) for x in self.layout.sites]
        )
        information = is_pooled * np.maximum(bend, 0)
        new = _Summaries(
            information, (information > 0) * np.mean(slopes + information * positions, (0, 1))
        )
        mean, sd = new.predict(locations[:, -1], scales[:, -1])
        points = ((positions - locations)[:, -1] / scales[:, -1] - mean) / sd
        return Retuned(new, points[:, self.order], is_pooled[self.order])


def target(
    model: Callable[[], Any],
    layout: sites.Layout,
    pooled: list[str],
    flat_sites: list[str],
    centre: np.ndarray,
    root: np.ndarray | None,
) -> Target:
    """Start at the position ``centre``, with the root (P, P) of a covariance if one is known."""
    places = layout.split(np.arange(len(centre)))
    ranked = sorted(places, key=lambda name: (name in pooled, places[name].size))
    order = np.concatenate([places[name].ravel() for name in ranked])
    ends = np.cumsum([0, *(places[name].size for name in ranked if name not in pooled)])
    coordinates = _Coordinates(model, layout, pooled, flat_sites, order)
    return Target(
        lambda point, summaries: coordinates.run(point, summaries)[0],
        coordinates.locate,
        np.where(np.arange(len(order)) < ends[-1], centre[order], 0),
        np.eye(ends[ends <= MOST_DENSE].max()) if root is None else root[order],
        warmup=500,
        accept=0.85,
        approximation="as written",
        watched=4 * MOST_DENSE,
        tuning=_Summaries(*np.zeros((2, len(order)))),
        retune=coordinates.retune if pooled else None,
    )
