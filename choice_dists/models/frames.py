"""Conversion of tables to pandas. The ``to_pandas`` of polars needs pyarrow, so it is not used."""

from typing import Any

import narwhals as nw
import pandas as pd
from narwhals.dependencies import is_polars_dataframe


def _encode_labels(values: nw.Series, labels: list[str]) -> pd.Categorical:
    """Return text ``values`` as a categorical of ``labels``, with no Python object for each row."""
    codes = values.replace_strict(
        labels, list(range(len(labels))), default=-1, return_dtype=nw.Int32
    )
    return pd.Categorical.from_codes(codes.fill_null(-1).to_numpy(), pd.Index(labels, dtype="str"))


def _convert_column(values: nw.Series) -> Any:
    """Return ``values`` as an array. Only an Enum declares an order, and gives a categorical."""
    dtype = values.dtype
    if isinstance(dtype, nw.Enum):
        return _encode_labels(values.cast(nw.String), list(dtype.categories)).as_ordered()
    if dtype in (nw.String, nw.Categorical):
        strings = values.cast(nw.String)
        labels = _encode_labels(strings, strings.unique().drop_nulls().to_list())
        return labels.categories.array.take(labels.codes, allow_fill=True)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        naive = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.DatetimeIndex(naive, tz="UTC").tz_convert(dtype.time_zone)
    has_numpy_dtype = dtype.is_numeric() or dtype.is_temporal() or dtype == nw.Boolean
    if has_numpy_dtype and dtype not in (nw.Int128, nw.UInt128):
        return values.to_numpy()
    return pd.Series(values.to_list()).array


def convert_to_pandas(data: Any) -> Any:
    """Return a table of another library as a pandas DataFrame, and any other ``data`` as it is."""
    if not is_polars_dataframe(data):
        return data.to_pandas() if hasattr(data, "to_pandas") else data
    frame = nw.from_native(data, eager_only=True)
    return pd.DataFrame({values.name: _convert_column(values) for values in frame.iter_columns()})
