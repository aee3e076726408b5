"""A model and its arguments as data, as far as they are data."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from choice_dists.core import codec
from choice_dists.core.errors import FileError, FitWarning, ModelError
from choice_dists.core.precision import bind, use_standard_config
from choice_dists.distributions.learning.rule import Rule
from choice_dists.estimators import sites
from choice_dists.estimators.compilation import compile_closure
from choice_dists.estimators.preparation import Setting
from choice_dists.estimators.site_handler import IgnoreSuppliers
from choice_dists.models import safety, table
from choice_dists.models.base import FormulaModel
from choice_dists.models.learning.model import LearningModel
from choice_dists.models.ordered.model import OrderedModel
from choice_dists.models.probit.model import ProbitModel
from choice_dists.storage.migrations.learning import ignore_choice_overrides
from choice_dists.storage.records import KINDS

_FAMILIES = {"probit": ProbitModel, "ordered": OrderedModel, "learning": LearningModel}
_REQUESTS = {
    "rule": "a rule of your own. Give it again: cd.load(path, rule)",
    "model": "a model that is code. Give it again: cd.load(path, model)",
    "model and arguments": "a model and arguments that are code. Give them again: "
    "cd.load(path, model, *args, **kwargs)",
}
_IGNORED_OVERRIDES = (
    "The saved fit's likelihood ignored the rule's own choice probabilities (log_probs, "
    "log_softmax, or a diffusion's utility). It opens as it was saved. Fit the rule again."
)

Source = tuple[Any, tuple, Mapping[str, Any]]


def _obstacle(value: Any) -> str | None:
    try:
        codec.encode(value, [], KINDS)
    except (FileError, TypeError) as error:
        return str(error)
    return None


@use_standard_config()
def _fingerprint(model: Any, args: tuple, kwargs: Mapping[str, Any], priors: bool) -> np.ndarray:
    """Return the number of sites' values, and the log densities at an arbitrary position."""
    bound = bind(model, args, dict(kwargs))
    layout, _ = sites.outline(bound, len)

    def densities(position: Array) -> Array:
        trace = sites.run(bound, layout, position)[0]
        prior = sites.log_prior(trace, layout, position, "declared" if priors else "none")
        return jnp.array([len(position), sites.log_likelihood(trace), prior])

    position = 0.3 * np.sin(1 + np.arange(len(layout.bounded)))
    return compile_closure(densities, position, quickly=True)(position)


def _has_supplied_sites(model: Any, args: tuple, kwargs: Mapping[str, Any]) -> bool:
    """Return whether the model's own handlers give a value to any of its sites."""

    def read(trace: sites.Trace) -> bool:
        return any(sites.SUPPLIER in site for site in trace.values())

    return sites.outline(bind(model, args, dict(kwargs)), read)[1]


def _of_formula(model: FormulaModel, columns: Any) -> dict[str, Any]:
    family = next((name for name, cls in _FAMILIES.items() if type(model) is cls), None)
    arguments, lacks = dict(model.arguments or {}), None
    if _obstacle(arguments.get("rule")):
        arguments["rule"], lacks = None, "rule"
    reasons = [f"The term {x.code!r} is code." for x in model.encodings if x.code]
    reasons += ["It was derived from another model."] * (family is None or not arguments)
    if reason := next(iter(reasons), None) or _obstacle(arguments):
        message = f"The model is not saved, and cd.load will need it again. {reason}"
        warnings.warn(message, stacklevel=5)
        return {"lacks": "model", "args": (), "kwargs": {}}
    extra = [columns] if isinstance(columns, str) else list(columns)
    kept = [*model.columns, *(table.column(model.data, name).name for name in extra)]
    data = model.data.loc[:, model.data.columns.isin(kept)]
    # A categorical remembers the people who were filtered out.
    groups = (x for group in model.describe(priors=True).groups for x in group.name.split(":"))  # type: ignore[attr-defined]
    people = {*groups, arguments.get("id"), *set(kept) - set(model.columns)}
    for name in people.intersection(data.select_dtypes("category")):
        data[name] = data[name].cat.remove_unused_categories()
    return {"lacks": lacks, "family": family, "arguments": arguments, "data": data}


def describe(setting: Setting, columns: Any) -> dict[str, Any]:
    """Return what can be saved of a model and its arguments, and what that ``lacks``."""
    (model, args, kwargs, _), priors = setting, setting.request.prior != "none"
    if isinstance(model, FormulaModel):
        record = _of_formula(model, columns)
    elif _obstacle([args, kwargs]):
        record = {"lacks": "model and arguments"}
    else:
        record = {"lacks": "model", "args": args, "kwargs": kwargs}
    if record["lacks"]:
        record |= {"priors": priors, "fingerprint": _fingerprint(model, args, kwargs, priors)}
        record["ignores_suppliers"] = isinstance(model, IgnoreSuppliers)
    return record


def _build_formula_model(record: Mapping[str, Any], rule: Rule | None) -> FormulaModel:
    arguments = record["arguments"] | ({} if rule is None else {"rule": rule})
    with safety.untrusted():
        return _FAMILIES[record["family"]](data=record["data"], **arguments)


def _has_saved_density(
    record: Mapping[str, Any], model: Any, args: tuple, kwargs: Mapping[str, Any]
) -> bool:
    fingerprint = _fingerprint(model, args, kwargs, record["priors"])
    return np.allclose(fingerprint, record["fingerprint"], 1e-6, 1e-9, equal_nan=True)


def rebuild(record: Mapping[str, Any], given: Source) -> Source:
    """Undo `describe`, with what the user has ``given`` again."""
    (model, args, kwargs), lacks = given, record["lacks"]
    if lacks is None and (model is not None or args or kwargs):
        raise ModelError("The file holds its own model. Give cd.load the path alone.")
    fits = isinstance(model, Rule) if lacks == "rule" else callable(model)
    if lacks and not (fits and (args or kwargs or lacks != "model and arguments")):
        raise ModelError(f"The file was saved with {_REQUESTS[lacks]}.")
    if "family" in record:
        rule, model = model, _build_formula_model(record, model)
        if lacks and not _has_saved_density(record, model, args, kwargs):
            model = _build_formula_model(record, ignore_choice_overrides(rule))
            if _has_saved_density(record, model, args, kwargs):
                warnings.warn(_IGNORED_OVERRIDES, FitWarning, stacklevel=4)
    elif not (args or kwargs):
        args, kwargs = record["args"], record["kwargs"]
    if lacks:
        if record["ignores_suppliers"] and _has_supplied_sites(model, args, kwargs):
            model = IgnoreSuppliers(model)
        if not _has_saved_density(record, model, args, kwargs):
            raise ModelError(
                f"This is not the {lacks} that the file was saved with: its log density differs."
            )
    return model, args, kwargs
