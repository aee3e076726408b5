"""The NumPyro handler through which the estimators give values to a model's sites.

NumPyro's messages do not record which handler supplied a value, and the bodies of ``scan`` and
``cond`` are hidden from handlers. This module holds the private NumPyro names that both need.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import _PYRO_STACK, Messenger

from choice_dists.core.errors import ModelError
from choice_dists.core.precision import fresh

Message = dict[str, Any]
#: Maps a sample or param site to its new value, or to None to keep the current one.
ValueFunction = Callable[[Message], Any]

#: The key of a site that names the model's own handler that supplied its value.
SUPPLIER = "supplier"
#: The key that marks a site in the body of ``scan`` or ``cond``.
IN_CONTROL_FLOW = "in_control_flow"
_HAS_PACKED_SCALE = "has_packed_scale"


class IgnoreSuppliers(Messenger):
    """Wraps a model so that conditioned sites are data, and substituted ones are estimated.

    Fits in format 1 files were made that way, so their positions and units assume it.
    """


def get_step_value(site: Message, value: Any) -> Any:
    """Return the current step's slice of ``value`` (steps, ...) in a scan, and else ``value``."""
    step_index = site.get("infer", {}).get("_scan_current_index")
    return value if step_index is None else jnp.asarray(value)[step_index]


def _get_handlers[Handler](handler_type: type[Handler]) -> list[Handler]:
    return [handler for handler in _PYRO_STACK if isinstance(handler, handler_type)]


def _find_values(site: Message, data: Mapping[str, Any] | None) -> Iterator[Any]:
    """Yield the entries of a handler's ``data`` that name ``site``, before or after any scope."""
    dividers = {scope.divider for scope in _get_handlers(handlers.scope)}
    for name, value in (data or {}).items():
        is_scoped = any(site["name"].endswith(divider + name) for divider in dividers)
        if value is not None and (site["name"] == name or is_scoped):
            yield value


def _is_centering_param(site: Message) -> bool:
    """Return whether ``site`` is the degree of centering that ``LocScaleReparam()`` declares."""
    is_fraction = site["kwargs"].get("constraint") is constraints.unit_interval
    return is_fraction and site["name"].endswith("_centered")


def _is_conditioned(site: Message) -> bool:
    """Return whether an observed site has its value from ``condition``, and not from ``obs=``."""
    return any(
        handler.condition_fn is not None or list(_find_values(site, handler.data))
        for handler in _get_handlers(handlers.condition)
    )


def _mark_supplier(site: Message) -> None:
    """Record under `SUPPLIER` which of the model's handlers gave ``site`` its value, if any did."""
    if SUPPLIER in site or _get_handlers(IgnoreSuppliers):
        return
    if site.get("is_observed"):
        if _is_conditioned(site):
            site[SUPPLIER] = "condition"
    elif site["type"] == "param" and _is_centering_param(site):
        site[SUPPLIER] = "reparam"
    elif "_intervener_id" in site:
        # `do` hides the intervention, and emits a latent copy on which nothing depends.
        (handler,) = (
            x for x in _get_handlers(handlers.do) if x._intervener_id == site["_intervener_id"]
        )
        site["value"] = next(_find_values(site, handler.data))
        site[SUPPLIER] = "do"
    elif site["value"] is not None:
        site[SUPPLIER] = "substitute"


def _check_finished_site(site: Message) -> None:
    """Refuse a site that leaves a scan if its body could not receive the site's value."""
    if _get_handlers(IgnoreSuppliers):
        return
    if site["type"] == "param" and IN_CONTROL_FLOW not in site:
        if not _is_centering_param(site):
            raise ModelError(
                f"The param {site['name']!r} is declared in the body of a scan, where NumPyro "
                "keeps it at its initial value. Declare it before the scan."
            )
        site[SUPPLIER] = "reparam"
    elif "_intervener_id" in site and not site["is_observed"] and SUPPLIER not in site:
        raise ModelError(
            f"handlers.do does not reach the site {site['name']!r} in the body of a scan or cond. "
            "Apply it inside the body, or use handlers.condition."
        )


def _expand_to_value(site: Message) -> None:
    """Give a distribution the leading axes of its value, so that a scan stacks both alike."""
    distribution = site["fn"]
    shape = jnp.shape(site["value"])
    batch_shape = shape[: max(len(shape) - distribution.event_dim, 0)]
    if len(batch_shape) > len(distribution.batch_shape):
        site["fn"] = distribution.expand(
            jnp.broadcast_shapes(batch_shape, distribution.batch_shape)
        )


def _pack_scale(site: Message) -> None:
    """Move a traced scale to a field that a scan stacks, since it takes ``scale`` as static."""
    if isinstance(site["scale"], jax.core.Tracer) and site["type"] == "sample":
        batch_shape = jnp.broadcast_shapes(site["fn"].batch_shape, site["scale"].shape)
        site["intermediates"] = [jnp.broadcast_to(site["scale"], batch_shape)]
        site.update({"scale": None, "plate_to_scale": {}, _HAS_PACKED_SCALE: True})


def _unpack_scale(site: Message) -> None:
    """Undo `_pack_scale`, and multiply by the scale of any handler around the scan."""
    if site.pop(_HAS_PACKED_SCALE, False):
        (scale,) = site["intermediates"]
        site["scale"] = scale if site["scale"] is None else scale * site["scale"]
        site["intermediates"] = []


def _convert_to_jax(source: Any) -> Any:
    """Convert the arrays of a handler's ``data``, which a scan indexes with a traced step."""
    if not isinstance(source, dict):
        return source
    return {k: jnp.asarray(fresh(x)) if hasattr(x, "shape") else x for k, x in source.items()}


class SiteHandler(Messenger):
    """Calls ``get_value`` once for each sample and param site, after the model's own handlers.

    In the body of a scan, ``get_value`` receives one step's site under its name in the trace.
    """

    def __init__(self, get_value: ValueFunction, model: Callable | None = None) -> None:
        self._get_value = get_value
        super().__init__(model)

    def process_message(self, msg: Message) -> None:
        """Set a site's value, or register this handler with the body of a scan or cond."""
        if msg["type"] == "control_flow":
            inner_handlers = _PYRO_STACK[_PYRO_STACK.index(self) :]
            scopes = [x for x in inner_handlers if isinstance(x, handlers.scope)]
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [(kind, _convert_to_jax(source)) for kind, source in stack]
            stack.append(("substitute", partial(self._process_body_site, scopes)))
        elif msg["type"] in ("sample", "param"):
            if msg.get("_control_flow_done"):
                _check_finished_site(msg)
                _unpack_scale(msg)
            elif (value := self._resolve_value(msg)) is not None:
                msg["value"] = value

    def _resolve_value(self, site: Message) -> Any:
        _mark_supplier(site)
        is_pandas = hasattr(site["value"], "to_numpy")
        if is_pandas or (SUPPLIER in site and isinstance(site["value"], list | tuple)):
            site["value"] = np.asarray(site["value"])
        if SUPPLIER in site:
            site["value"] = fresh(site["value"])
        return self._get_value(site)

    def _process_body_site(self, scopes: Sequence[Any], site: Message) -> Any:
        if site["type"] not in ("sample", "param"):
            return None
        local_name = site["name"]
        for scope in reversed(scopes):
            if site["type"] not in scope.hide_types:
                site["name"] = f"{scope.prefix}{scope.divider}{site['name']}"
        site[IN_CONTROL_FLOW] = True
        value = self._resolve_value(site)
        site["name"] = local_name
        if site["type"] == "sample" and site["value"] is not None:
            _expand_to_value(site)
        if value is not None or site["value"] is not None:
            _pack_scale(site)
        if value is None or site.get("infer", {}).get("_scan_current_index") is None:
            return value
        # NumPyro would slice a returned value again if it had more axes than the distribution.
        site["value"] = value
        return None
