"""Which rows have equal keys: the first step of a groupby, and all of drop_duplicates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError
from dgpuread.ops.dispatch import Device, or_on_cpu
from dgpuread.ops.gather import take
from dgpuread.ops.table import Table, field_index
from dgpuread.table.column import AnyColumn, Layout, child_types, layout_of, storage_type


@dataclass(frozen=True, eq=False)
class Groups:
    """`length` rows in `count` groups."""

    device: Device
    length: int
    count: int
    ids: AnyColumn | None = None  # each row's group, or -1 for none. Without them, every row is in group 0
    rows: AnyColumn | None = None  # a row of each group, ascending

    @classmethod
    def whole(cls, length: int, device: Device) -> Groups:
        return cls(device, length, 1)


def check_flat(schema: pa.Schema, names: Sequence[str], action: str) -> None:
    for name in names:
        kind = schema.field(field_index(schema, name)).type
        values = child_types(kind)[0] if layout_of(kind) is Layout.DICTIONARY else kind
        if layout_of(values) not in (Layout.FIXED, Layout.BYTES):
            raise SchemaError(f"cannot {action} column {name!r}, of the nested type {kind}")


def comparable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values in a type that pyarrow hashes and sorts, with one zero and one NaN."""
    types, kind = pa.types, storage_type(column.type)
    if kind != column.type:
        return comparable(pa.chunked_array([chunk.storage for chunk in column.chunks], kind))
    if types.is_dictionary(kind):
        values = [comparable(pa.chunked_array([chunk.dictionary])).take(chunk.indices) for chunk in column.chunks]
        none = comparable(pa.chunked_array([], kind.value_type))
        return pa.chunked_array([part for chunk in values for part in chunk.chunks], none.type)
    if types.is_floating(kind):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_nan(column), np.nan, pc.add(column, 0.0))
    if types.is_decimal(kind) and kind.bit_width < 128:
        return column.cast(pa.decimal128(kind.precision, kind.scale))
    if types.is_temporal(kind) and not types.is_interval(kind):
        return column.cast(pa.type_for_alias(f"int{kind.bit_width}"))
    if layout_of(kind) is Layout.BYTES:
        return column.cast(pa.large_binary())
    return column.cast(pa.int8()) if types.is_null(kind) else column


def _number_on_cpu(keys: Sequence[pa.ChunkedArray], required: int = 0, last: bool = False) -> Groups:
    length, step = len(keys[0]), -1 if last else 1
    codes, dropped = np.zeros(length, np.int64), np.zeros(length, bool)
    for position, key in enumerate(keys):
        values = comparable(key).combine_chunks()
        if position < required:
            dropped |= values.is_null().to_numpy(zero_copy_only=False)
        encoded = values.dictionary_encode("encode")
        codes = codes * len(encoded.dictionary) + encoded.indices.to_numpy()
        if 0 < position < len(keys) - 1:
            codes = pa.array(codes).dictionary_encode().indices.to_numpy().astype(np.int64)
    ids = pa.array(codes[::step], mask=dropped[::step]).dictionary_encode().indices.fill_null(-1).to_numpy()
    rows = np.flatnonzero(np.diff(np.maximum.accumulate(ids), prepend=-1))
    if last:
        ids, rows = np.where(ids < 0, -1, len(rows) - 1 - ids)[::-1], length - 1 - rows[::-1]
    return Groups("cpu", length, len(rows), pa.chunked_array([ids]), pa.chunked_array([rows]))


@or_on_cpu(_number_on_cpu)
def number_groups(keys: Sequence[AnyColumn], required: int = 0, last: bool = False) -> Groups:
    """Groups of rows with equal keys, numbered in the order of their first rows, or of their `last`.

    A row with a null among the first `required` keys is in no group. Other nulls equal each other.
    """
    raise NotImplementedError


def distinct(table: Table, subset: Sequence[str] | None = None, keep: str = "first") -> Table:
    """The "first" or "last" of the rows that are equal in `subset`, by default in all columns, in their order."""
    if keep not in ("first", "last"):
        raise ValueError(f'keep must be "first" or "last", not {keep!r}')
    subset = table.column_names if subset is None else subset
    if not subset:
        raise ValueError("rows cannot be told apart by no columns")
    check_flat(table.schema, subset, "find duplicates in")
    groups = number_groups(table.select(subset).columns, last=keep == "last")
    return table if groups.count == table.num_rows else take(table, groups.rows)
