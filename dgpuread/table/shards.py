"""A bucket of a shuffle as one range of packed bytes, with no Python object for each of its columns.

A shuffle of n partitions into n buckets has n * n shards. Describing each column of each one in Python would take far
longer than moving its bytes. So a Shard has only a small array of sizes, and `ops/rows/shards.py` cuts and concatenates
shards with NumPy. Its bytes are laid out as `packed.py` lays out a table, so it is also an ordinary Table.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.table.column import DeviceColumn, Layout, child_types, layout_of
from dgpuread.table.packed import ALIGNMENT_BYTES, ColumnSpans, PackedColumns, fields_of, table_of
from dgpuread.table.table import Table

# The columns of a shard's `sizes`, which has a row for each node: its length, and the bytes of its three buffers.
LENGTH, VALIDITY, DATA, OFFSETS = range(4)


def node_types(dtypes: Iterable[pa.DataType]) -> Iterator[pa.DataType]:
    """The type of each column, followed by those of its children. A node is any one of these."""
    for dtype in dtypes:
        yield dtype
        yield from node_types(child_types(dtype))


def buffer_starts(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the stacked `sizes` of some shards, where each buffer starts within its shard, and each shard's bytes.

    The starts have the shape of `sizes`, so that they are indexed by VALIDITY, DATA and OFFSETS too.
    """
    padded = sizes + -sizes % ALIGNMENT_BYTES
    padded[:, :, LENGTH] = 0
    ends = np.cumsum(padded.reshape(len(sizes), -1), axis=1)
    return ends.reshape(sizes.shape) - padded, ends[:, -1]


class ShardSource:
    """The bytes of all the shards that were cut from one table, or that arrived in one message."""

    def __init__(self, buffer: cuda.Buffer) -> None:
        self.buffer = buffer

    def view(self, start: int, nbytes: int) -> cuda.Buffer:
        return self.buffer.view(start, nbytes)

    @cuda.stream_scope()
    def download(self, start: int, nbytes: int) -> np.ndarray:
        return cuda.download(self.view(start, nbytes))


class Shard(Table):
    """A GPU Table whose columns are worked out from `sizes` when they are read. It has no dictionaries."""

    source: ShardSource
    start: int
    packed_bytes: int
    sizes: np.ndarray
    _columns: tuple[DeviceColumn, ...] | None

    def __new__(cls, *arguments: Any, **fields: Any) -> Table:  # type: ignore[misc]
        """`dataclasses.replace` calls this. What is made from a shard is a plain table."""
        return Table(*arguments, **fields)

    @classmethod
    def of(cls, fields: dict[str, Any], **changes: Any) -> Shard:
        """Returns a shard. `fields` and `changes` together hold the `fields_of` a Table and the attributes above."""
        shard = object.__new__(cls)
        vars(shard).update(fields, _columns=None, **changes)
        return shard

    @property
    def column_data(self) -> tuple[DeviceColumn, ...]:
        columns = self._columns or self.columns_in(self.source.view(self.start, self.packed_bytes))
        if type(self.source) is ShardSource:  # a source that can be spilled must not be kept on the device
            vars(self)["_columns"] = columns
        return columns

    def columns_in(self, buffer: cuda.Buffer) -> tuple[DeviceColumn, ...]:
        """The columns, as views of a buffer that holds this shard's bytes."""
        return self._packed().on_device(buffer)

    @property
    def nbytes(self) -> int:
        return self.packed_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        columns = self._packed().on_host(self.source.download(self.start, self.packed_bytes))
        return table_of(columns, fields_of(self)).__reduce__()

    def _packed(self) -> PackedColumns:
        starts, _ = buffer_starts(self.sizes[None])
        nodes = zip(starts[0].tolist(), self.sizes.tolist(), strict=True)
        return PackedColumns(0, self.packed_bytes, tuple(_spans(dtype, nodes) for dtype in self.schema.types))


def _spans(dtype: pa.DataType, nodes: Iterator[tuple[list[int], list[int]]]) -> ColumnSpans:
    """Takes this column's node from `nodes`, and then those of its children."""
    starts, sizes = next(nodes)
    layout = layout_of(dtype)
    validity = (starts[VALIDITY], sizes[VALIDITY]) if sizes[VALIDITY] else None
    data = (starts[DATA], sizes[DATA]) if layout in (Layout.FIXED, Layout.BYTES) else None
    offsets = (starts[OFFSETS], sizes[OFFSETS]) if layout in (Layout.BYTES, Layout.LIST) else None
    return dtype, sizes[LENGTH], validity, data, offsets, tuple(_spans(child, nodes) for child in child_types(dtype))
