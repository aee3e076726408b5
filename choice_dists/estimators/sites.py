"""Read a NumPyro model's sites, and run it at a point of unconstrained space."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import Unit, biject_to, constraints

from choice_dists.core.concurrency import GLOBAL_STATE_LOCK
from choice_dists.core.errors import ChoiceDistsError, ModelError, listing
from choice_dists.core.precision import fresh, use_standard_config
from choice_dists.estimators.fixed_sites import Trace, find_fixed_sites
from choice_dists.estimators.site_handler import (
    IN_CONTROL_FLOW,
    SUPPLIER,
    Message,
    SiteHandler,
    ValueFunction,
    get_step_value,
)

#: The type, in a trace, of a parameter that one of the model's own handlers holds fixed.
FIXED = "fixed"
#: Whether priors count, and if so on the scale where they are declared or with their Jacobians.
#: "flat" drops them as "none" does, but keeps the sites with which a formula model declares them.
Prior = Literal["none", "flat", "declared", "unconstrained"]


def element_labels(name: str, shape: tuple[int, ...]) -> list[str]:
    """Label the elements of a site: ``beta``, ``beta[0]`` or ``beta[0,1]``."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


def is_latent(site: Message) -> bool:
    """Tell whether a site is a random variable that was not observed."""
    return site["type"] == "sample" and not site["is_observed"]


def is_parameter(site: Message) -> bool:
    """Tell whether a site has to be estimated."""
    return site["type"] == "param" or is_latent(site)


def is_observed(site: Message) -> bool:
    """Tell whether a site is an observation or a factor."""
    return site["type"] == "sample" and site["is_observed"]


def is_data(site: Message) -> bool:
    """Tell whether a site is an observation, and not a factor."""
    return is_observed(site) and not any(isinstance(x, Unit) for x in layers(site["fn"]))


def layers(distribution: Any) -> Iterator[Any]:
    """Yield a distribution, and those that it wraps."""
    while distribution is not None:
        yield distribution
        distribution = getattr(distribution, "base_dist", None)


def support(site: Message) -> constraints.Constraint:
    """Return the set in which a parameter's value lies."""
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    if site["fn"].support.is_discrete:
        raise ModelError(
            f"The site {site['name']!r} is discrete and not observed, so it cannot be estimated. "
            "Observe it, or sum it out, for instance with a mixture distribution."
        )
    return site["fn"].support


def log_prob(site: Message) -> Array:
    """Return a sample site's log density, with the shape of its batch."""
    value = site["fn"].log_prob(site["value"])
    return value if site["scale"] is None else site["scale"] * value


def _bounded(constraint: constraints.Constraint, shape: tuple[int, ...]) -> tuple[bool, ...]:
    """Mark the unconstrained coordinates that reach an edge of the support at infinity."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    mask = np.full(
        shape, constraint != constraints.real and not isinstance(constraint, constraints.zero_sum)
    )
    if constraint == constraints.ordered_vector:
        mask[..., 0] = False
    elif constraint in (constraints.lower_cholesky, constraints.positive_definite):
        mask[..., : -math.isqrt(2 * shape[-1])] = False
    return tuple(mask.ravel().tolist())


@dataclass(frozen=True)
class Site:
    """A parameter's name and the shape of its unconstrained value."""

    name: str
    shape: tuple[int, ...]
    bounded: tuple[bool, ...]


@dataclass(frozen=True)
class Layout:
    """How a flat unconstrained position divides among the sites, sorted as NumPyro sorts them."""

    sites: tuple[Site, ...]

    @classmethod
    def of(cls, trace: Trace) -> Layout:
        """Read the parameters of a trace."""
        sites = []
        for name, site in sorted(trace.items()):
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ModelError(f"The plate {name!r} is subsampled. Fits need all of the data.")
            if is_parameter(site):
                shape = biject_to(support(site)).inverse_shape(jnp.shape(site["value"]))
                sites.append(Site(name, shape, _bounded(support(site), shape)))
        return cls(tuple(sites)).without(())

    def without(self, names: Collection[str]) -> Layout:
        """Leave some sites out."""
        kept = tuple(site for site in self.sites if site.name not in names)
        if not any(site.bounded for site in kept):
            raise ModelError("The model has no parameter to estimate.")
        return Layout(kept)

    @property
    def bounded(self) -> np.ndarray:
        """Which coordinates (P,) reach an edge of their support at infinity."""
        return np.array([flag for site in self.sites for flag in site.bounded])

    def split(self, position: Any) -> dict[str, Any]:
        """Divide a position (P,) among the sites."""
        ends = np.cumsum([len(site.bounded) for site in self.sites])
        return {
            site.name: position[end - len(site.bounded) : end].reshape(site.shape)
            for site, end in zip(self.sites, ends, strict=True)
        }


def _trace_model(model: Callable[[], Any], get_value: ValueFunction) -> tuple[dict, Any]:
    """Run a model under a `SiteHandler`; return NumPyro's trace and the model's result."""
    with GLOBAL_STATE_LOCK, handlers.trace() as trace, SiteHandler(get_value):
        result = model()
    return trace, result


def run_with(model: Callable[[], Any], choose: ValueFunction) -> tuple[Trace, Any]:
    """Run a model with each free parameter's value chosen from its site.

    In the trace, a site whose value came from ``condition``, ``substitute`` or ``do`` is either
    observed or has the type `FIXED`. ``mutable`` sites keep their initial values, and are omitted.
    In the body of a scan, ``choose`` receives one step's site; see `get_step_value`.
    """
    chosen = {}

    def get_value(site: Message) -> Any:
        value = choose(site) if is_parameter(site) and SUPPLIER not in site else None
        if value is not None and IN_CONTROL_FLOW not in site:
            chosen[site["name"]] = value
        return value

    trace, result = _trace_model(model, get_value)
    if overridden := [k for k, x in trace.items() if chosen.get(k, x["value"]) is not x["value"]]:
        raise ModelError(
            f"A handler that is active around this call sets {listing(overridden)}. Wrap the "
            "model instead, as in handlers.condition(model, data), so that the result keeps it."
        )
    fixed = find_fixed_sites(lambda function: _trace_model(model, function)[0], trace)
    for name, site in trace.items():
        if name in fixed:
            site["type"] = FIXED
        elif SUPPLIER in site:
            site["is_observed"] = True
    return {name: site for name, site in trace.items() if site["type"] != "mutable"}, result


def run_at(model: Callable[[], Any], free: Mapping[str, Any]) -> tuple[Trace, Any]:
    """Run a model at some sites' unconstrained values, and the others' central ones."""

    def choose(site: Message) -> Array:
        if site["name"] in free:
            return biject_to(support(site))(get_step_value(site, free[site["name"]]))
        return _central_value(site)

    return run_with(model, choose)


def run_at_values(model: Callable[[], Any], values: Mapping[str, Any]) -> Trace:
    """Return a model's trace at some sites' constrained values, and the others' central ones."""

    def choose(site: Message) -> Any:
        name = site["name"]
        return get_step_value(site, values[name]) if name in values else _central_value(site)

    return run_with(model, choose)[0]


def replace_values(model: Callable[[], Any], values: Mapping[str, Any]) -> Callable[[], Any]:
    """Return the model with other ``values`` at some of its observed sites."""

    def get_value(site: Message) -> Any:
        return get_step_value(site, values[site["name"]]) if site["name"] in values else None

    return SiteHandler(get_value, model)


def _draw_value(site: Message, key: Array) -> Array:
    """Draw a site's value, in the shape of any observations that it has."""
    distribution = site["fn"]
    if site["value"] is None:
        return distribution(rng_key=key, sample_shape=site["kwargs"]["sample_shape"])
    shape = jnp.shape(site["value"])
    batch_shape = shape[: len(shape) - distribution.event_dim]
    expanded = distribution.expand(jnp.broadcast_shapes(batch_shape, distribution.batch_shape))
    value = expanded(rng_key=key)
    # The carry of a scan must keep its dtype, unless that would truncate the draw.
    dtype = jnp.result_type(site["value"])
    keeps_dtype = IN_CONTROL_FLOW in site and (dtype.kind == "f" or value.dtype.kind != "f")
    return value.astype(dtype) if keeps_dtype else value


def simulate(model: Callable[[], Any], given: Mapping[str, Any], key: Array) -> Trace:
    """Run a model forward, drawing its data and the latent sites that are not ``given``.

    Later sites and later steps of a scan see the drawn values. Each sample site consumes one key
    even if it is given, so a run that is given another's latents reproduces that run's data.
    """
    surveyed = survey(model)[0]
    drawn = {name for name, site in surveyed.items() if is_data(site) or is_latent(site)}
    remaining_key = key

    def get_value(site: Message) -> Any:
        nonlocal remaining_key
        name = site["name"]
        if name not in drawn:
            return get_step_value(site, given[name]) if name in given else None
        if IN_CONTROL_FLOW in site:
            site_key = jax.random.fold_in(key, jax.random.bits(numpyro.prng_key(), dtype="uint32"))
        else:
            remaining_key, site_key = jax.random.split(remaining_key)
        return get_step_value(site, given[name]) if name in given else _draw_value(site, site_key)

    trace = _trace_model(handlers.seed(model, key), get_value)[0]
    return {name: site | {"value": trace[name]["value"]} for name, site in surveyed.items()}


def declare_parameters(model: Callable[[], Any], layout: Layout) -> Trace:
    """Run a model under the caller's handlers, which see only the parameters in ``layout``."""
    names = {site.name for site in layout.sites}

    def is_hidden(site: Message) -> bool:
        return site["type"] in ("sample", "param") and site["name"] not in names

    with (
        GLOBAL_STATE_LOCK,
        handlers.trace() as trace,
        handlers.block(hide_fn=is_hidden),
        SiteHandler(lambda _: None),
    ):
        model()
    return trace


def run(model: Callable[[], Any], layout: Layout, position: Array) -> tuple[Trace, Any]:
    """Run a model at an unconstrained position; return its trace and its result."""
    return run_at(model, layout.split(position))


def _central_value(site: Message) -> Array:
    """Return a ``param``'s initial value, or a prior's mean where it has a usable one."""
    if site["type"] == "param":
        with handlers.seed(rng_seed=0):
            value = site["fn"](*site["args"], **site["kwargs"])
        if isinstance(value, Mapping):
            raise ModelError(f"The param {site['name']!r} must be an array to be estimated.")
        return jnp.asarray(value, float)
    transform = biject_to(support(site))
    shape = site["fn"].shape(site["kwargs"].get("sample_shape") or ())
    free = jnp.zeros(transform.inverse_shape(shape))
    with suppress(NotImplementedError):
        mean = transform.inv(jnp.broadcast_to(site["fn"].mean, shape))
        free = jnp.where(jnp.isfinite(mean), mean, free)
    return transform(free)


def _feasible_value(site: Message) -> Array:
    if site["type"] == "param":
        return _central_value(site)
    return support(site).feasible_like(
        jnp.zeros(site["fn"].shape(site["kwargs"].get("sample_shape") or ()))
    )


def survey(model: Callable[[], Any]) -> tuple[Trace, Any]:
    """Run a model at any feasible values, to learn its sites and shapes."""
    return run_with(model, _feasible_value)


def central_values(
    model: Callable[[], Any], free: Mapping[str, Any], names: Collection[str]
) -> dict[str, Array]:
    """Return some sites' unconstrained prior means or initial values, given the ``free`` ones."""
    trace, _ = run_at(model, free)
    return {name: biject_to(support(trace[name])).inv(trace[name]["value"]) for name in names}


def log_prior(trace: Trace, layout: Layout, position: Array, prior: Prior) -> Array:
    """Return the log prior density of the sites in a layout."""
    total = jnp.zeros((), position.dtype)
    for name, free in layout.split(position).items() if prior not in ("none", "flat") else ():
        if is_latent(site := trace[name]):
            total += log_prob(site).sum()
        if prior == "unconstrained":
            total += jnp.sum(biject_to(support(site)).log_abs_det_jacobian(free, site["value"]))
    return total


def log_likelihood(trace: Trace) -> Array:
    """Return the total log density of the observations and factors."""
    return sum((log_prob(x).sum() for x in trace.values() if is_observed(x)), jnp.zeros(()))


def position_of(trace: Trace, layout: Layout) -> Array:
    """Return the unconstrained position (P,) at which a model was run."""
    found = [trace[site.name] for site in layout.sites]
    return jnp.concatenate([jnp.ravel(biject_to(support(x)).inv(x["value"])) for x in found])


def unconstrain(model: Callable[[], Any], layout: Layout, values: Mapping[str, Any]) -> Array:
    """Return the position (P,) of a layout's sites' values."""
    return position_of(run_at_values(model, values), layout)


def run_labelled(parameters: Callable[[], tuple[Any, Array]], labels: Sequence[str]) -> Any:
    """Declare a formula model's parameters, and a deterministic site for each label without one."""
    with handlers.trace() as declared:
        values, reported = fresh(parameters)()
    for k, label in enumerate(labels):
        if label not in declared:
            numpyro.deterministic(label, reported[k])
    return values


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """Carries a hashable value out of a traced function."""

    value: Any


@contextmanager
def faults_named() -> Iterator[None]:
    """Explain what goes wrong while a model is first traced."""
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ModelError(
            "The model mixes a parameter with pandas, NumPy or plain Python. Pass data as arrays, "
            "such as df['x'].to_numpy(), and use jax.numpy on anything that depends on a parameter."
        ) from error
    except (AssertionError, NotImplementedError) as error:
        raise ModelError(
            f"NumPyro cannot run the model: {error!r}. If it has a scan, put plate and "
            "handlers.reparam inside the body."
        ) from error
    except (TypeError, ValueError) as error:
        if isinstance(error, ChoiceDistsError):
            raise
        raise ModelError(
            f"The model fails with these arguments: {str(error).partition(chr(10))[0]} Check "
            "their number and shapes, and pass data as arrays, such as df['x'].to_numpy()."
        ) from error


def outline[Facts](
    model: Callable[[], Any], read: Callable[[Trace], Facts]
) -> tuple[Layout, Facts]:
    """Return a model's layout and what ``read`` makes of its trace, without computing anything."""
    found = []

    def trace_once() -> None:
        trace, _ = survey(model)
        facts = read(trace)
        found.append((Layout.of(trace), facts))

    with use_standard_config(), faults_named():
        jax.eval_shape(trace_once)
    return found[0]
