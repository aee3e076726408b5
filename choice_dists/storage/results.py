"""Save and load a fit or a posterior."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from choice_dists.core import codec
from choice_dists.core.errors import ChoiceDistsError, FileError, ModelError
from choice_dists.core.plausibility import skip_plausibility_checks
from choice_dists.core.precision import use_standard_config
from choice_dists.core.snapshot import snapshot_model
from choice_dists.estimators.bayes import idata
from choice_dists.estimators.bayes.posterior import Posterior
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.preparation import Setting, describe, prepared
from choice_dists.storage import file, settings
from choice_dists.storage.migrations import migrate_record
from choice_dists.storage.records import KINDS, fields_of

if TYPE_CHECKING:
    import xarray as xr


def _for_arviz(result: Fit | Posterior) -> xr.DataTree:
    """Return the draws, or a fit's estimates as one draw if it has no normal approximation."""
    import xarray as xr  # noqa: PLC0415 (slow to import)

    posterior = result if isinstance(result, Posterior) else None
    with suppress(ModelError):
        posterior = result.to_posterior(1000) if isinstance(result, Fit) else posterior
        return posterior.idata  # type: ignore[union-attr]
    table = result.params.to_frame().T if posterior is None else posterior.sample.table
    chains = 1 if posterior is None else posterior.sample.chains
    draws = {str(label): x.to_numpy() for label, x in table.items()}
    return xr.DataTree.from_dict({"posterior": idata.dataset(draws, (chains, -1), {}, {})})


@use_standard_config()
def save(result: Fit | Posterior, path: Any, *, columns: Any = ()) -> None:
    """Keep a fit or a posterior in one netCDF file, which ArviZ can open too.

    The file holds the data that the model uses. An interrupted save leaves any earlier file whole.

    Parameters
    ----------
    result : Fit or Posterior
    path : str or path
    columns : str or sequence of str
        Further columns of a formula model's data to keep, such as for ``by=`` or ``cluster=``.
    """
    if isinstance(result, Fit):
        setting = Setting(result.model, result.args, result.kwargs, result.request)
        record = {"fit": fields_of(result, "model", "args", "kwargs")}
    elif isinstance(result, Posterior):
        sample, program = result.sample, result.sample.program
        setting = program.setting
        in_blocks = program.description.terms is not None
        draws = {
            "request": program.given,
            "positions": sample.positions,
            "chains": sample.chains,
            "effects": next(iter(sample.sampled.values()), None) if in_blocks else None,
            "table": sample.table,
        }
        record = {"posterior": fields_of(result, "sample"), "draws": draws}
    else:
        raise ModelError(
            f"cd.save takes a Fit or a Posterior first, not a {type(result).__name__}."
        )
    record["model"] = settings.describe(setting, columns)
    arrays: list[np.ndarray] = []
    encoded = codec.encode(record, arrays, KINDS)
    codec.decode(encoded, arrays, KINDS)  # What cannot be read must not replace what can.
    file.write(path, _for_arviz(result), encoded, arrays)


def _require_same(found: pd.DataFrame, saved: pd.DataFrame) -> None:
    """Check that the saved positions still stand for the saved values."""
    if not found.columns.equals(saved.columns) or not np.allclose(
        found, saved, 1e-6, 1e-6 * saved.std().fillna(0).to_numpy()
    ):
        raise FileError("The model no longer reports the parameters that were saved.")


def _posterior(record: Mapping[str, Any], source: settings.Source) -> Posterior:
    draws = record["draws"]
    request = draws["request"]
    if draws.get("allows_joint_mode") and not describe(source[0], priors=True).groups:
        request = replace(request, integrate=())
    program = Program(*source, request)
    sample = Sample(program, draws["positions"], draws["chains"], draws["effects"])
    _require_same(sample.table, draws["table"])
    return Posterior(sample, **record["posterior"])


def _fit(record: Mapping[str, Any], source: settings.Source) -> Fit:
    fit = Fit(*source, **record["fit"])
    if fit.partial:
        return fit
    with prepared(*fit.setting) as problem:
        found = problem.labelled(fit.point.position)
    _require_same(pd.DataFrame([found]), fit.params.to_frame().T)
    return fit


@use_standard_config()
def load(path: Any, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Open what `save` wrote. No code from the file is run.

    Parameters
    ----------
    path : str or path
    model : callable or Rule, optional
        A hand-written model or rule, given again. It is checked against the saved log density.
    *args, **kwargs
        That model's arguments, if they were not plain data.

    Returns
    -------
    Fit or Posterior

    Raises
    ------
    FileError
        If the file is damaged, foreign, or from a newer release.
    """
    encoded, arrays, file_format = file.read(path)
    try:
        record = codec.decode(encoded, arrays, KINDS)
        with skip_plausibility_checks():
            migrate_record(record, file_format)
            source = settings.rebuild(record["model"], (model, args, kwargs))
            source = snapshot_model(*source)
            return (_fit if "fit" in record else _posterior)(record, source)
    except ChoiceDistsError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise FileError(f"{str(path)!r} holds a record that cannot be read: {error!r}") from error
