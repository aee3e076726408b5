"""Which latent sites to integrate out, and which of them belong to independent units."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import ExpandedDistribution, Independent, MaskedDistribution, biject_to

from choice_dists.core.errors import ModelError, listing, suggestion
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.dependence import Dependence, analyze_dependence
from choice_dists.estimators.effects import noncentered
from choice_dists.numerics.newton import Effects

#: Effects that are not independent have a dense Hessian, whose cost is cubic in their number.
_MAX_DENSE = 2000

Free = Mapping[str, Any]


def _plates(site: sites.Message) -> list[Any]:
    """Return a site's plates, from the outermost in."""
    return site["cond_indep_stack"][::-1]


def analyze_model(model: Callable[[], Any], layout: sites.Layout) -> Dependence:
    """Return how each latent's density and each deterministic site depend on the parameters."""

    def read(free: Free) -> dict[str, Array]:
        trace = sites.run_at(model, free)[0]
        return {
            name: sites.log_prob(site) if sites.is_latent(site) else site["value"]
            for name, site in trace.items()
            if sites.is_latent(site) or site["type"] == "deterministic"
        }

    shapes = {site.name: jax.ShapeDtypeStruct(site.shape, float) for site in layout.sites}
    return analyze_dependence(read, shapes)


@dataclass(frozen=True)
class Latent:
    """A latent site, and the axes along which its values might be independent units.

    Attributes
    ----------
    name : str
    plates : tuple of str
    axes : tuple of (str, int)
        Each one's group name and position, the likeliest first.
    original_name : str
        The site that ``handlers.reparam`` replaced by this one, or else ``name``.
    """

    name: str
    plates: tuple[str, ...]
    axes: tuple[tuple[str, int], ...]
    original_name: str

    @classmethod
    def of(cls, site: sites.Message, original_name: str | None = None) -> Latent:
        """Read a site's plates, and then the other axes of its batch from the longest."""
        rank, shape = jnp.ndim(site["value"]), jnp.shape(site["value"])
        # A deterministic site has no batch, so its plates are taken to lead.
        batch = (
            rank - site["fn"].event_dim
            if "fn" in site
            else max((-x.dim for x in _plates(site)), default=0)
        )
        plated = {batch + plate.dim: plate.name for plate in _plates(site) if batch <= rank}
        loose = range(rank - _elementwise(site).event_dim if "fn" in site else 0)
        loose = sorted(loose, key=lambda axis: -shape[axis])  # type: ignore[assignment]
        axes = [
            (str(plated.get(axis, site["name"])), axis) for axis in dict.fromkeys([*plated, *loose])
        ]
        unit_axes = tuple(x for x in axes if shape[x[1]] > 1)
        return cls(site["name"], tuple(plated.values()), unit_axes, original_name or site["name"])

    @property
    def aliases(self) -> tuple[str, ...]:
        """The names by which ``integrate=`` can select the site, the preferred one first."""
        return (*self.plates, self.original_name, self.name)


def read_latents(trace: sites.Trace) -> list[Latent]:
    """Return the latent sites of a trace."""
    original_names = noncentered.find_reparameterized_sites(trace)
    return [Latent.of(x, original_names.get(k)) for k, x in trace.items() if sites.is_latent(x)]


def _get_parents(latent: Latent, dependence: Dependence) -> frozenset[str]:
    """Return the parameters of a latent's distribution, as it was before any ``reparam``."""
    return dependence.parents[latent.original_name] - {latent.name}


def find_hyperparameters(
    model: Callable[[], Any],
    layout: sites.Layout,
    latents: Sequence[Latent],
    dependence: Dependence,
) -> dict[str, frozenset[str]]:
    """Map each random effect, centered or not, to the parameters of its distribution."""
    declared = {x.name: parents for x in latents if (parents := _get_parents(x, dependence))}
    names = {latent.name for latent in latents}
    return noncentered.find_noncentered_effects(model, layout, dependence, names) | declared


def find_random_effects(model: Callable[[], Any]) -> list[str]:
    """Return the names of a model's random effects, centered or not."""
    layout, latents = sites.outline(model, read_latents)
    return list(find_hyperparameters(model, layout, latents, analyze_model(model, layout)))


def refuse_random_effects(
    latents: Sequence[Latent], hyperparameters: Mapping[str, frozenset[str]]
) -> None:
    """Raise `ModelError` with the ``integrate=`` that the model needs, if it has random effects."""
    if effects := [x for x in latents if x.name in hyperparameters]:
        # A plate that also holds a parameter would integrate that out too.
        shared_plates = {plate for x in latents if x not in effects for plate in x.plates}
        preferred = (next(name for name in x.aliases if name not in shared_plates) for x in effects)
        names = list(dict.fromkeys(preferred))
        raise ModelError(
            f"The distribution of the effects {effects[0].original_name!r} depends on "
            f"{listing(sorted(hyperparameters[effects[0].name]))}, "
            "so the model has random effects. Integrate them out by adding "
            f"integrate={names[0] if len(names) == 1 else names!r} to the call, or ask for the "
            "joint mode with integrate=()."
        )


def select(latents: Sequence[Latent], dependence: Dependence, integrate: Any) -> list[Latent]:
    """Return the sites that ``integrate=`` names, by themselves or by their plates."""
    if integrate is None:
        return []
    names = (
        list(integrate)
        if isinstance(integrate, Iterable) and not isinstance(integrate, str)
        else [integrate]
    )
    known = list(dict.fromkeys(name for x in latents for name in x.aliases))
    for name in names:
        if name not in known:
            raise ModelError(
                f"integrate= names {name!r}, which is neither a latent site nor a plate that holds "
                f"one. {suggestion(name, known)}"
            )
    chosen = [x for x in latents if set(x.aliases) & set(names)]
    for latent in (x for x in latents if x not in chosen):
        if integrated := _get_parents(latent, dependence) & {x.name for x in chosen}:
            raise ModelError(
                f"{latent.name!r} depends on {listing(sorted(integrated))}, so it must be "
                "integrated out too."
            )
    return chosen


def _elementwise(site: sites.Message) -> Any:
    """Return a site's distribution without ``to_event``, whose sum would hide the units."""
    distribution = site["fn"]
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def unmasked(distribution: Any) -> Any:
    """Restore the density of masked effects, so that they integrate to one."""
    if isinstance(distribution, MaskedDistribution) and distribution._mask is not False:
        return unmasked(distribution.base_dist).expand(distribution.batch_shape)
    if isinstance(distribution, Independent):
        return unmasked(distribution.base_dist).to_event(distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, ExpandedDistribution):
        return unmasked(distribution.base_dist).expand(distribution.batch_shape)
    return distribution


def get_term_sites(trace: sites.Trace, integrated: Collection[str]) -> dict[str, sites.Message]:
    """Return the observed and integrated sites, with distributions that give separate terms."""
    term_sites = {}
    for name, found in trace.items():
        if sites.is_observed(found) or name in integrated:
            site = found | {"fn": unmasked(found["fn"])} if name in integrated else found
            distribution = site["fn"] if getattr(site["scale"], "ndim", 0) else _elementwise(site)
            term_sites[name] = site | {"fn": distribution}
    return term_sites


def log_terms(
    model: Callable[[], Any], free: Free, integrated: Collection[str]
) -> dict[str, Array]:
    """Return the scaled terms of the joint density, flat, for each observed or integrated site.

    Integrated sites are in unconstrained space, so they come with their Jacobians.
    """
    terms = {}
    for name, site in get_term_sites(sites.run_at(model, free)[0], integrated).items():
        term = site["fn"].log_prob(site["value"])
        if name in integrated:
            term += biject_to(site["fn"].support).log_abs_det_jacobian(free[name], site["value"])
        terms[name] = (term if site["scale"] is None else site["scale"] * term).ravel()
    return terms


def flat(terms: Mapping[str, Array]) -> Array:
    """Join the terms of all sites."""
    return jnp.concatenate([terms[name] for name in sorted(terms)])


@dataclass(frozen=True)
class Plan:
    """How the integrated sites divide into local and shared effects.

    Attributes
    ----------
    shapes : mapping from site to the shape of its unconstrained value
    local : mapping from site to the axis of its units
        With none, all the effects make up a single unit.
    group : str
    owners : integer array of shape (terms,)
        The unit of each term of the density. Terms that have none go to an extra last unit.
    weights : array with the shape of `by_unit`'s result, optional
        The weight of each marginal log-likelihood, if ``handlers.scale`` encloses the effects.
    """

    shapes: Mapping[str, tuple[int, ...]]
    local: Mapping[str, int]
    group: str
    owners: np.ndarray
    weights: np.ndarray | None = None

    @cached_property
    def count(self) -> int:
        """The number of units, N."""
        return next((self.shapes[name][axis] for name, axis in self.local.items()), 1)

    @cached_property
    def rows(self) -> int:
        """The number of units, with any extra one."""
        return max(self.count, int(self.owners.max()) + 1)

    @property
    def _shared(self) -> list[str]:
        return [name for name in self.shapes if self.local and name not in self.local]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The effects a unit, the rows and the shared effects."""
        shared = sum(math.prod(self.shapes[name]) for name in self._shared)
        return (sum(map(math.prod, self.shapes.values())) - shared) // self.count, self.rows, shared

    def join(self, free: Free) -> Effects:
        """Arrange unconstrained site values as effects."""
        columns = [
            jnp.moveaxis(free[x], axis, -1).reshape(-1, self.count)
            for x, axis in self.local.items()
        ]
        local = jnp.concatenate(columns or [free[name].reshape(-1, 1) for name in self.shapes])
        shared = jnp.concatenate([local[:0, 0], *(free[name].ravel() for name in self._shared)])
        return Effects(jnp.pad(local, [(0, 0), (0, self.rows - self.count)]), shared)

    def split(self, effects: Effects) -> dict[str, Any]:
        """Undo `join`."""
        free, local, shared = {}, effects.local[:, : self.count], effects.shared
        for name in self.local or self.shapes:
            shape, axis = self.shapes[name], self.local.get(name)
            values, local = jnp.split(local, [math.prod(shape) // self.count])
            if axis is not None:
                values = jnp.moveaxis(values.reshape(*np.delete(shape, axis), self.count), -1, axis)
            free[name] = values.reshape(shape)
        for name in self._shared:
            values, shared = jnp.split(shared, [math.prod(self.shapes[name])])
            free[name] = values.reshape(self.shapes[name])
        return free

    @property
    def is_single_sum(self) -> bool:
        """Whether the marginal likelihood is one integral, with no separate units."""
        return bool(self._shared) or self.rows == 1

    def by_unit(self, terms: Array) -> Array:
        """Sum terms within units, or altogether if any effects are shared, less their weights."""
        if self.is_single_sum:
            sums = terms.sum()[None]
        else:
            sums = jax.ops.segment_sum(terms, self.owners.view(), self.rows)
        return sums if self.weights is None else sums / self.weights.view()


class Prober:
    """Finds which unit each term depends on, by moving half of the units at a time.

    Comparing values exactly also sees dependence that has no gradient.
    """

    def __init__(self, model: Callable[[], Any], names: Sequence[str], example: Free) -> None:
        self.terms = compile_closure(lambda free: log_terms(model, free, names), example)
        self._generator = np.random.default_rng(0)

    def _flat(self, free: Free) -> np.ndarray:
        terms = self.terms(free)
        return np.concatenate([terms[name] for name in sorted(terms)])

    def jittered(self, free: Free) -> dict[str, np.ndarray]:
        """Move every value a little, off any zero that would hide a dependence."""
        return {k: x + self._generator.uniform(0.01, 0.1, np.shape(x)) for k, x in free.items()}

    def owners(self, free: Free, local: Mapping[str, int]) -> np.ndarray | None:
        """Return each term's unit, or -1 for none. None means that some term has several."""
        count = next(np.shape(free[name])[axis] for name, axis in local.items())
        base, moved = self._flat(free), self.jittered(free)

        def changed(chosen: np.ndarray) -> np.ndarray:
            mixed = dict(free)
            for name, axis in local.items():
                mask = chosen.reshape(-1, *[1] * (np.ndim(free[name]) - axis - 1))
                mixed[name] = np.where(mask, moved[name], free[name])
            return ((terms := self._flat(mixed)) != base) & ~(np.isnan(terms) & np.isnan(base))

        owners, owned = np.zeros(len(base), np.int32), np.zeros(len(base), bool)
        for bit in range((count - 1).bit_length()):
            chosen = (np.arange(count) >> bit) & 1 == 1
            by_chosen, by_others = changed(chosen), changed(~chosen)
            if (by_chosen & by_others).any():
                return None
            owners, owned = (
                owners + (by_chosen.astype(np.int32) << bit),
                owned | by_chosen | by_others,
            )
        # A masked term is zero whatever happens, so any unit may hold it.
        masked = (base == 0) & (self._flat(moved) == 0)
        return np.where(owned | masked, owners, -1)

    def _local_sets(
        self, free: Free, latents: Sequence[Latent]
    ) -> Iterator[tuple[str, dict[str, int]]]:
        """Yield sets of sites with independent units, each starting from another site."""
        for first in latents:
            for group, axis in first.axes:
                local, count = {first.name: axis}, np.shape(free[first.name])[axis]
                if self.owners(free, local) is None:
                    continue
                for other in (x for x in latents if x is not first):
                    fitting = (k for _, k in other.axes if np.shape(free[other.name])[k] == count)
                    joined = (local | {other.name: k} for k in fitting)
                    local = next((x for x in joined if self.owners(free, x) is not None), local)
                yield group, local
                break

    def plan(self, free: Free, latents: Sequence[Latent]) -> Plan:
        """Make as many effects local as can be, which eliminates the larger factor first."""
        free, shapes = self.jittered(free), {x.name: np.shape(free[x.name]) for x in latents}
        sizes, base = {name: math.prod(shape) for name, shape in shapes.items()}, self.terms(free)
        best: tuple[str, dict[str, int]] = (latents[0].name, {})
        for candidate in self._local_sets(free, latents):
            best = max(best, candidate, key=lambda x: sum(sizes[name] for name in x[1]))
            if len(best[1]) == len(latents):
                break
        group, local = best
        if (dense := sum(size for name, size in sizes.items() if name not in local)) > _MAX_DENSE:
            raise ModelError(
                f"The {dense} effects in {listing(x for x in sizes if x not in local)} are not "
                f"independent units, and at most {_MAX_DENSE} such effects can be integrated out. "
                "Give each factor one term for each unit, or use fit_nuts."
            )
        if not local:
            return Plan(shapes, {}, group, np.zeros(sum(map(len, base.values())), np.int32))
        owners = self.owners(free, local)
        assert owners is not None
        count = shapes[next(iter(local))][next(iter(local.values()))]
        return Plan(shapes, local, group, np.where(owners < 0, count, owners).astype(np.int32))

    def occupied(self, plan: Plan, free: Free) -> np.ndarray:
        """Mark the units (rows,) that have any observation."""
        terms = self.terms(self.jittered(free))
        observed = np.concatenate([(terms[x] != 0) & (x not in plan.shapes) for x in sorted(terms)])
        return np.bincount(plan.owners[observed], minlength=plan.rows) > 0

    def confirm(self, plan: Plan, free: Free) -> None:
        """Check at other values that the units are still independent."""
        if plan.local:
            owners = self.owners(free, plan.local)
            if owners is None or ((owners > 0) & (owners != plan.owners)).any():
                raise ModelError(
                    f"The units of {plan.group!r} are independent at the starting values but not "
                    "at the estimates, so they cannot be integrated out. Use fit_nuts."
                )
