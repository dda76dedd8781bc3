"""Converts a table in host memory to a pandas frame in which missing values and order mean what they do here."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dgpuread.ops.rows.missing import nan_as_null
from dgpuread.table.types import has_ordered_categories


def _pandas_dtype(dtype: pa.DataType) -> Any:
    """None lets pyarrow choose pandas' own dtype. An Arrow dtype would compare ordered categories by their values."""
    is_pandas_own = has_ordered_categories(dtype) or getattr(dtype, "extension_name", "").startswith("pandas.")
    return None if is_pandas_own else pd.ArrowDtype(dtype)


def _without_nans(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """pandas takes only a null for missing in a column with an Arrow dtype."""
    if pa.types.is_floating(column.type) and not any(map(_has_nan, column.chunks)):
        return column
    return nan_as_null(column)


def _has_nan(chunk: pa.Array) -> bool:
    """The values under nulls count too, which at worst costs a needless pass."""
    if not len(chunk):
        return False
    width = chunk.type.byte_width
    values = np.frombuffer(chunk.buffers()[1], f"f{width}", len(chunk), chunk.offset * width)
    return bool(np.isnan(values).any())


def pandas_frame(table: pa.Table) -> pd.DataFrame:
    if table.num_columns:
        table = pa.Table.from_arrays([_without_nans(column) for column in table.itercolumns()], table.column_names)
    return table.to_pandas(types_mapper=_pandas_dtype, ignore_metadata=True)
