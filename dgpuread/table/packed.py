"""The buffers of many GPU tables as one run of bytes, so that they move with one copy.

Each buffer starts at a multiple of 64 bytes. For example, a table with a nullable int32 column of 20 rows and a float64
column packs as [validity: 0-4] [int32 data: 64-144] [float64 data: 192-352], and takes 384 bytes. A table's place in
the run is recorded in a PackedColumns, from which its columns are rebuilt as views of the copy.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.table.arrow import HostColumn
from dgpuread.table.column import DeviceColumn
from dgpuread.table.table import Table

KERNELS = cuda.Module("table/packed.cu")
ALIGNMENT_BYTES = 64

Span = tuple[int, int] | None  # a buffer's start, counted from the start of its table, and its size
# A column's type and length, the spans of its validity, data and offsets, and the same tuples for its children.
# These are plain tuples because a shuffle pickles thousands of them.
ColumnSpans = tuple[pa.DataType, int, Span, Span, Span, tuple[Any, ...]]


class PackedColumns(NamedTuple):
    """Where one table's columns lie in the packed bytes."""

    start: int
    nbytes: int
    columns: tuple[ColumnSpans, ...]

    def on_device(self, buffer: cuda.Buffer) -> tuple[DeviceColumn, ...]:
        """The columns, as views of a buffer that holds this table's `nbytes`."""
        return tuple(_device_column(spans, buffer) for spans in self.columns)

    def on_host(self, array: np.ndarray) -> tuple[HostColumn, ...]:
        """The same for bytes in host memory."""
        return tuple(_host_column(spans, array) for spans in self.columns)


def _device_column(spans: ColumnSpans, buffer: cuda.Buffer) -> DeviceColumn:
    dtype, length, validity, data, offsets, children = spans

    def view(span: Span) -> cuda.Buffer | None:
        return None if span is None else cuda.Buffer(buffer.ptr + span[0], span[1], buffer.owner)

    nested = tuple([_device_column(child, buffer) for child in children])
    return DeviceColumn(dtype, length, view(validity), view(data), view(offsets), nested)


def _host_column(spans: ColumnSpans, array: np.ndarray) -> HostColumn:
    dtype, length, validity, data, offsets, children = spans

    def view(span: Span) -> np.ndarray:
        start, size = span or (0, 0)
        return array[start : start + size]

    nested = [_host_column(child, array) for child in children]
    return HostColumn(dtype, view(validity), view(data), view(offsets).view(np.int64), nested, length)


class Packer:
    """Gives each buffer a place in the packed bytes, and then writes any window of those bytes."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._buffers: list[cuda.Buffer] = []
        self._starts: list[int] = []

    def add(self, columns: Sequence[DeviceColumn]) -> PackedColumns:
        """Place one table's columns. A buffer that several of them share is placed once."""
        first = self.nbytes
        placed: dict[tuple[int, int], Span] = {}

        def place(buffer: cuda.Buffer | None) -> Span:
            if buffer is None:
                return None
            if not buffer.nbytes:
                return 0, 0
            key = buffer.ptr, buffer.nbytes
            if key not in placed:
                placed[key] = self.add_buffer(buffer) - first, buffer.nbytes
            return placed[key]

        spans = tuple(_column_spans(column, place) for column in columns)
        return PackedColumns(first, self.nbytes - first, spans)

    def add_buffer(self, buffer: cuda.Buffer) -> int:
        """Place one buffer, and return its start."""
        start = self.nbytes
        if buffer.nbytes:
            self._buffers.append(buffer)
            self._starts.append(start)
            self.nbytes += buffer.nbytes + -buffer.nbytes % ALIGNMENT_BYTES
        return start

    def on_device(self) -> tuple[bytes, cuda.Buffer]:
        """Returns the `Buffers` struct of packed.cuh, and the memory that it points to, which the caller must hold."""
        count, sources = len(self._buffers), self._buffers
        lists = [[source.ptr for source in sources], [source.nbytes for source in sources], self._starts]
        uploaded = cuda.upload(np.array(lists, np.int64))
        places = {name: uploaded.view(8 * count * row) for row, name in enumerate(["sources", "sizes", "starts"])}
        return KERNELS.pack("Buffers", count=count, **places), uploaded

    @cuda.stream_scope()
    def write(self, start: int, window: cuda.Buffer) -> None:
        """Fill `window` with the packed bytes from `start` on. Both its size and `start` are multiples of 64."""
        buffers, _lists = self.on_device()
        grid = cuda.blocks_for(window.nbytes, KERNELS.constant("TILE_BYTES")), KERNELS.constant("THREADS")
        KERNELS.launch("pack_buffers", *grid, buffers, start, window.nbytes, window)


def _column_spans(column: DeviceColumn, place: Callable[[cuda.Buffer | None], Span]) -> ColumnSpans:
    buffers = place(column.validity), place(column.data), place(column.offsets)
    return column.type, column.length, *buffers, tuple(_column_spans(child, place) for child in column.children)


def fields_of(table: Table) -> dict[str, Any]:
    """Everything that a Table holds, except its columns."""
    return {
        field.name: getattr(table, field.name) for field in dataclasses.fields(table) if field.name != "column_data"
    }


def table_of(columns: tuple[Any, ...], fields: dict[str, Any]) -> Table:
    """The opposite of `fields_of`. It also restores the fields that Table's constructor does not take."""
    table = object.__new__(Table)
    vars(table).update(fields, column_data=columns)
    table.__post_init__()
    return table
