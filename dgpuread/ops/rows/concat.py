"""Concatenates tables and columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.ops.rows.dictionary import deduplicate
from dgpuread.parquet.runs import firsts
from dgpuread.table.column import AnyColumn, DeviceColumn, Layout, bitmap_bytes
from dgpuread.table.dispatch import or_on_cpu
from dgpuread.table.table import Table

KERNELS = cuda.Module("ops/rows/concat.cu")
MAX_ENTRIES = 2**31 - 1  # in a dictionary, since its codes are int32


def concat(tables: Sequence[Table]) -> Table:
    """Concatenates one or more tables with the same column types. The first gives the device and the names."""
    first = tables[0]
    if len(tables) == 1:
        return first
    groups = list(zip(*(table.to_device(first.device).column_data for table in tables), strict=True))
    fields_by_column = zip(*(table.schema for table in tables), strict=True)
    nullable = [any(field.nullable for field in fields) for fields in fields_by_column]
    schema = pa.schema(map(pa.Field.with_nullable, first.schema, nullable), first.schema.metadata)
    return Table(schema, tuple(_checked_concat(groups)), sum(map(len, tables)), first.device)


def concat_columns(columns: Sequence[AnyColumn]) -> AnyColumn:
    return _checked_concat([columns])[0]


def _checked_concat(groups: Sequence[Sequence[AnyColumn]]) -> list[AnyColumn]:
    """Each group holds the parts of one output column."""
    for first, *others in groups:
        for other in others:
            if other.type != first.type:
                raise SchemaError(f"columns of types {first.type} and {other.type} cannot be concatenated")
    return _concat_groups(groups)


def _concat_on_cpu(groups: Sequence[Sequence[pa.ChunkedArray]]) -> list[pa.ChunkedArray]:
    return [pa.chunked_array([chunk for part in group for chunk in part.chunks], group[0].type) for group in groups]


@or_on_cpu(_concat_on_cpu)
def _concat_groups(groups: Sequence[Sequence[AnyColumn]]) -> list[AnyColumn]:
    copies = _Copies()
    columns = [copies.column(group) for group in groups]
    copies.launch()
    return [copies.deduplicated(column) for column in columns]


def copy_parts(parts: np.ndarray) -> None:
    """Launches the copies that an array of `Part` structs describes. None of them may be empty."""
    blocks = -(-parts["size"] // KERNELS.constant("TILE_BYTES"))
    first_blocks = firsts(blocks)
    tables = cuda.upload(parts), cuda.upload(first_blocks)
    KERNELS.launch("copy_parts", int(blocks.sum()), KERNELS.constant("THREADS"), *tables, len(parts))


class _Copies:
    """Allocates concatenated columns, and collects the copies that fill them. It never waits for the GPU."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._merged: set[DeviceColumn] = set()  # dictionary columns whose entries may now repeat

    def _add(self, source: cuda.Buffer | None, target: int, size: int, content: str, shift: int, rows: int = 0) -> None:
        if size:
            code = KERNELS.constant(content)
            part = KERNELS.pack("Part", source=source, target=target, size=size, content=code, shift=shift, rows=rows)
            self._parts.append(part)

    def column(self, parts: Sequence[DeviceColumn]) -> DeviceColumn:
        parts = [part for part in parts if part.length] or parts[:1]
        first, length = parts[0], sum(part.length for part in parts)
        if len(parts) == 1:
            return first
        layout = first.layout
        validity = self._bitmap(parts, length) if any(part.validity for part in parts) else None
        if layout is Layout.DICTIONARY and all(part.children[0] is first.children[0] for part in parts):
            return DeviceColumn(first.type, length, validity, self._data(parts), children=first.children)
        children = tuple(map(self.column, zip(*(part.children for part in parts), strict=True)))
        if layout is Layout.DICTIONARY and len(children[0]) > MAX_ENTRIES:
            raise UnsupportedError(f"dictionaries of over {MAX_ENTRIES:,} entries in all cannot be concatenated")
        data = None if layout in (Layout.LIST, Layout.STRUCT) else self._data(parts, layout is Layout.DICTIONARY)
        offsets = self._offsets(parts, length) if first.offsets else None
        column = DeviceColumn(first.type, length, validity, data, offsets, children)
        if layout is Layout.DICTIONARY:
            self._merged.add(column)
        return column

    def _bitmap(self, parts: Sequence[DeviceColumn], length: int) -> cuda.Buffer:
        bitmap, row = cuda.zeros(bitmap_bytes(length)), 0
        for part in parts:
            self._add(part.validity, bitmap.ptr, bitmap_bytes(part.length), "BITS", row, part.length)
            row += part.length
        return bitmap

    def _data(self, parts: Sequence[DeviceColumn], shift_codes: bool = False) -> cuda.Buffer:
        sizes = [part.data.nbytes if part.data else 0 for part in parts]
        data, start, entries = cuda.empty(sum(sizes)), 0, 0
        for part, size in zip(parts, sizes, strict=True):
            self._add(part.data, data.ptr + start, size, "CODES" if entries else "PLAIN", entries)
            start += size
            entries += len(part.children[0]) if shift_codes else 0
        return data

    def _offsets(self, parts: Sequence[DeviceColumn], length: int) -> cuda.Buffer:
        offsets, row, shift = cuda.empty(8 * (length + 1)), 0, 0
        for part in parts:
            is_last = row + part.length == length  # only the last part brings its closing offset
            count = part.length + is_last
            self._add(part.offsets, offsets.ptr + 8 * row, 8 * count, "OFFSETS", shift)
            row += part.length
            if part.children:
                shift += len(part.children[0])
            elif part.data:
                shift += part.data.nbytes
        return offsets

    def launch(self) -> None:
        copy_parts(KERNELS.join("Part", self._parts))

    def deduplicated(self, column: DeviceColumn) -> DeviceColumn:
        """Removes the repeated entries from every dictionary in `column` that was made by concatenation."""
        if column in self._merged:
            return deduplicate(column)
        if column.layout is Layout.DICTIONARY or not column.children:
            return column
        return replace(column, children=tuple(map(self.deduplicated, column.children)))
