"""The netCDF file: ArviZ's groups, and one more that holds a JSON record and its arrays."""

import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from choice_dists.core.errors import FileError

if TYPE_CHECKING:
    import xarray as xr

#: Raise this, and add a step to `migrations`, whenever the record's meaning changes.
FORMAT = 2
_GROUP, _VERSION = "choice_dists", "choice_dists_format"


def _resolve_target(path: Any) -> Path:
    """Return the file that ``path`` names, which must be absent or a writable regular file."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise FileError(
            f"Cannot save to {str(path)!r}. Give a file's name in a directory that exists."
        )
    if target.exists():
        # A rename ignores the target's permissions. Opening it applies them, and changes nothing.
        try:
            os.close(os.open(target, os.O_WRONLY))
        except PermissionError as error:
            raise FileError(
                f"Cannot save to {str(path)!r}, which is read-only. Make it writable, or give "
                "another path."
            ) from error
    return target


def _replace_file(target: Path, content: memoryview) -> None:
    """Write ``content`` to a temporary file beside ``target``, and then rename that atomically."""
    temporary = target.with_name(f".saving-{uuid4().hex}")
    try:
        with temporary.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, temporary)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Any, tree: xr.DataTree, record: Any, arrays: list[np.ndarray]) -> None:
    """Write a file, or raise and leave any earlier file at ``path`` unchanged."""
    import xarray as xr  # noqa: PLC0415 (slow to import)

    target = _resolve_target(path)
    variables = {"record": np.frombuffer(json.dumps(record).encode(), np.uint8)}
    variables |= {f"array_{k}": x for k, x in enumerate(arrays)}
    tree = tree.copy()
    tree[_GROUP] = xr.Dataset(
        {
            name: xr.Variable(f"{name}_index", x, encoding={"fletcher32": True})
            for name, x in variables.items()
        }
    )
    tree.attrs[_VERSION] = FORMAT
    # HDF5 can crash the interpreter when a write fails, so it only writes to memory.
    _replace_file(target, tree.to_netcdf(engine="h5netcdf"))


def read(path: Any) -> tuple[Any, list[np.ndarray], int]:
    """Return a file's record, its arrays and its format."""
    import h5netcdf  # noqa: PLC0415 (slow to import)

    with Path(path).expanduser().open("rb") as stream:
        try:
            with h5netcdf.File(stream, "r") as file:
                if (version := file.attrs.get(_VERSION)) in range(1, FORMAT + 1):
                    found = file.groups[_GROUP].variables
                    arrays = [found[f"array_{k}"][...] for k in range(len(found) - 1)]
                    return json.loads(found["record"][...].tobytes()), arrays, int(version)
        except (OSError, KeyError, ValueError, RuntimeError) as error:
            raise FileError(
                f"{str(path)!r} is cut short, damaged, or no netCDF file: {error}"
            ) from error
    if version is None:
        raise FileError(f"{str(path)!r} is a netCDF file, but not one that cd.save wrote.")
    raise FileError(
        f"{str(path)!r} has format {version}, and this release reads up to {FORMAT}. "
        "Upgrade choice_dists."
    )
