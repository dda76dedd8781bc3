"""Prepares columns to be put in order: by keys.cuh on the GPU, and by pyarrow on the CPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread import cuda
from dgpuread.errors import SchemaError
from dgpuread.ops.rows.dictionary import decode_dictionary
from dgpuread.ops.rows.keys import column_view
from dgpuread.table.column import DeviceColumn, Layout, layout_of, storage_type
from dgpuread.table.table import field_index
from dgpuread.table.types import TEXT, family, is_flat, plain_type

DECLARATIONS = cuda.Module("ops/sort/keys.cuh")


def check_flat(schema: pa.Schema, names: Sequence[str], action: str) -> None:
    """Raises a SchemaError that says "cannot `action` column ..." if one of the columns cannot be a key."""
    for name in names:
        dtype = schema.field(field_index(schema, name)).type
        if not is_flat(dtype) or pa.types.is_interval(dtype):
            raise SchemaError(f"cannot {action} column {name!r}, of type {dtype}")


def is_text(dtype: pa.DataType) -> bool:
    """Whether values sort byte by byte, as all strings and binary values do."""
    return family(plain_type(dtype)) in TEXT


def _is_signed(dtype: pa.DataType) -> bool:
    tests = (pa.types.is_signed_integer, pa.types.is_decimal, pa.types.is_floating, pa.types.is_temporal)
    dtype = plain_type(dtype)
    return any(test(dtype) for test in tests)


def sort_key(column: DeviceColumn, ascending: bool = True, nulls_first: bool = False) -> bytes:
    """The `SortKey` of a flat column. It holds bare addresses, so the caller must keep the column alive."""
    return DECLARATIONS.pack(
        "SortKey",
        column=column_view(column, "BYTES" if is_text(column.type) else None),
        is_signed=_is_signed(column.type),
        descending=not ascending,
        nulls_first=nulls_first,
    )


def sort_keys(columns: Sequence[DeviceColumn], ascending: Sequence[bool], nulls_first: bool = False) -> np.ndarray:
    """An array of `sort_key`s, ready to upload."""
    keys = (sort_key(column, flag, nulls_first) for column, flag in zip(columns, ascending, strict=True))
    return DECLARATIONS.join("SortKey", keys)


def comparable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the same values in a type that pyarrow hashes and sorts, with a single form of zero and of NaN."""
    types, dtype = pa.types, storage_type(column.type)
    if dtype != column.type:
        return comparable(pa.chunked_array([chunk.storage for chunk in column.chunks], dtype))
    if types.is_dictionary(dtype):
        return comparable(decode_dictionary(column))
    if types.is_floating(dtype):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_nan(column), np.nan, pc.add(column, 0.0))
    if types.is_decimal(dtype) and dtype.bit_width < 128:
        return column.cast(pa.decimal128(dtype.precision, dtype.scale))
    if types.is_temporal(dtype):
        return column.cast(pa.type_for_alias(f"int{dtype.bit_width}"))
    if layout_of(dtype) is Layout.BYTES:
        return column.cast(pa.large_binary())
    return column.cast(pa.int8()) if types.is_null(dtype) else column
