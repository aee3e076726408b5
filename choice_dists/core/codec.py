"""Plain values, arrays and tables as JSON and a list of arrays, with no code in either.

Whatever JSON lacks is written ``{kind: parts}``. Saved fits depend on the kinds' names and parts.
"""

import datetime
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import jax
import numpy as np
import pandas as pd
from pandas.api import types

from choice_dists.core.errors import FileError

#: An array with fewer values than this is written into the JSON.
_SMALL = 64


class Kind(NamedTuple):
    """A ``type``, a way to ``split`` its values into parts, and one to ``join`` those again."""

    type: Any
    split: Callable[[Any], Sequence]
    join: Callable[..., Any]


class _Labels(NamedTuple):
    codes: np.ndarray
    distinct: list


def _values(column: Any) -> Any:
    """Return a Series' or an Index's values, without their nullable or Arrow container."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    numeric = types.is_numeric_dtype(column.dtype) or types.is_bool_dtype(column.dtype)
    if numeric and not column.hasnans:
        return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))
    if types.is_float_dtype(column.dtype):
        return column.to_numpy(float, na_value=np.nan)
    codes, distinct = pd.factorize(column)
    return _Labels(codes.astype(np.int32), list(distinct))


def _index(values: Any, name: Any = None) -> pd.Index:
    return pd.Index(values, name=name, tupleize_cols=False)


def _labels(codes: np.ndarray, distinct: list) -> Any:
    values: Any = _index(distinct)
    # Whole numbers with gaps must not become floats.
    whole = values.dtype.kind in "biu" and (codes < 0).any()
    return (pd.array(distinct) if whole else values.array).take(codes, allow_fill=True)


# An index remembers the labels of rows that it no longer has, which must not be written.
def _split_index(index: Any) -> list[Any]:
    categorical = isinstance(index, pd.CategoricalIndex)
    return [index.array.remove_unused_categories() if categorical else _values(index), index.name]


def _split_levels(index: pd.MultiIndex) -> list[Any]:
    index = index.remove_unused_levels()
    return [list(index.levels), list(index.codes), list(index.names)]


def _plain_tuple(value: tuple) -> tuple:
    if type(value) is not tuple:
        raise FileError(f"A {type(value).__name__} cannot be written as data.")
    return value


def _frame(columns: list, index: pd.Index, names: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(columns)), index).set_axis(names, axis=1)


def _time(text: str, zone: str | None, unit: Any) -> pd.Timestamp:
    time = pd.Timestamp(text).as_unit(unit)
    return time if zone is None else time.tz_convert(zone)


KINDS = {
    "labels": Kind(_Labels, list, _labels),
    "tuple": Kind(tuple, _plain_tuple, lambda *parts: parts),
    "set": Kind(set | frozenset, list, lambda *parts: set(parts)),
    "dict": Kind(
        Mapping, lambda x: [list(x), list(x.values())], lambda *x: dict(zip(*x, strict=True))
    ),
    "range": Kind(
        pd.RangeIndex,
        lambda x: [x.start, x.stop, x.step, x.name],
        lambda *x: pd.RangeIndex(*x[:3], name=x[3]),
    ),
    "levels": Kind(
        pd.MultiIndex,
        _split_levels,
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "index": Kind(pd.Index, _split_index, _index),
    "series": Kind(
        pd.Series, lambda x: [_values(x), x.index, x.name], lambda *x: pd.Series(*x[:2], name=x[2])
    ),
    "frame": Kind(
        pd.DataFrame, lambda x: [[_values(y) for _, y in x.items()], x.index, x.columns], _frame
    ),
    "categorical": Kind(
        pd.Categorical, lambda x: [x.codes, x.categories, x.ordered], pd.Categorical.from_codes
    ),
    "interval": Kind(pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
    "period": Kind(pd.Period, lambda x: [x.start_time, x.freqstr], pd.Period),
    "time": Kind(
        datetime.datetime,
        lambda x: [x.isoformat(), getattr(x.tzinfo, "key", None), pd.Timestamp(x).unit],
        _time,
    ),
    "date": Kind(datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "duration": Kind(datetime.timedelta, lambda x: [pd.Timedelta(x).isoformat()], pd.Timedelta),
    "clock": Kind(datetime.time, lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "bytes": Kind(bytes, lambda x: [x.hex()], bytes.fromhex),
    "uuid": Kind(UUID, lambda x: [str(x)], UUID),
    "jax": Kind(jax.Array, lambda x: [np.asarray(x)], jax.device_put),
    "decimal": Kind(Decimal, lambda x: [str(x)], Decimal),
}


def encode(value: Any, arrays: list[np.ndarray], kinds: Mapping[str, Kind] = KINDS) -> Any:
    """Return a value as what JSON can hold. Its larger arrays are appended to ``arrays``."""
    if isinstance(value, np.bool_ | np.number | np.str_):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [encode(x, arrays, kinds) for x in value]
    if type(value) is np.ndarray and value.dtype.kind in "biufUO":
        flat = value.ravel()
        if flat.size < _SMALL or flat.dtype.kind in "UO":
            return {
                "array": [flat.dtype.str, list(value.shape), encode(flat.tolist(), arrays, kinds)]
            }
        arrays.append(flat.view(np.uint8) if flat.dtype == bool else flat)
        return {"array": [flat.dtype.str, list(value.shape), len(arrays) - 1]}
    for name, kind in kinds.items():
        if isinstance(value, kind.type):
            return {name: encode(list(kind.split(value)), arrays, kinds)}
    raise FileError(f"A {type(value).__name__} cannot be written as data.")


def decode(node: Any, arrays: Sequence[np.ndarray], kinds: Mapping[str, Kind] = KINDS) -> Any:
    """Undo `encode`."""
    if isinstance(node, list):
        return [decode(x, arrays, kinds) for x in node]
    if not isinstance(node, dict):
        return node
    ((name, parts),) = node.items()
    parts = decode(parts, arrays, kinds)
    if name != "array":
        return kinds[name].join(*parts)
    dtype, shape, values = parts
    return np.array(arrays[values] if isinstance(values, int) else values, dtype).reshape(shape)
