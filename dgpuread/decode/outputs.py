"""The columns that a read fills, batch by batch and from several threads.

A batch learns where its part of a leaf goes by claiming space. Claims are made in batch order, one at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode.work import TABLES, starts_of
from dgpuread.errors import OutOfMemoryError, UnsupportedError
from dgpuread.parquet.format import Physical
from dgpuread.parquet.tree import Node
from dgpuread.table.column import DeviceColumn, Layout, bitmap_bytes, item_width, layout_of, storage_type

SPARE_BYTES = 1.04  # times the estimate: what a string column is given before its size is known
MOST_WASTE = 1.1  # times its size: a string column that was given more is moved to a buffer that fits

_STORED_WIDTHS = {Physical.INT32: 4, Physical.INT64: 8, Physical.INT96: 12, Physical.FLOAT: 4, Physical.DOUBLE: 8}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class Slots:
    """A decoded leaf, with a row for each level entry, and its levels if it is nested."""

    column: DeviceColumn
    definitions: cuda.Buffer | None
    repetitions: cuda.Buffer | None


def _conversion(kind: pa.DataType, physical: Physical) -> str:
    layout, kind = layout_of(kind), storage_type(kind)
    if layout != Layout.FIXED:
        return "STRINGS" if layout == Layout.BYTES else "CODES"
    if pa.types.is_null(kind):
        return "NOTHING"
    if physical == Physical.INT96:
        return "JULIAN_TIME"
    if physical in _STORED_WIDTHS:
        return "LITTLE_ENDIAN_INTEGER"  # floats too: their bits are copied
    return "BIG_ENDIAN_INTEGER" if pa.types.is_decimal(kind) else "SAME_BYTES"


class Tally:
    """How much of something each leaf has been given so far."""

    def __init__(self, leaves: int) -> None:
        self.used = np.zeros(leaves, np.int64)

    def claim(self, leaves: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Where each of `amounts` starts in its leaf. `leaves` is sorted."""
        starts = starts_of(amounts)
        bounds = starts[np.searchsorted(leaves, np.arange(len(self.used) + 1))]
        result = starts[:-1] + (self.used - bounds[:-1])[leaves]
        self.used += np.diff(bounds)
        return result


class Outputs:
    """Room for the leaves of `nodes`, with `capacities` slots. Other threads may use it once it is made."""

    def __init__(self, nodes: Sequence[Node], capacities: np.ndarray) -> None:
        self.nodes = [leaf for node in nodes for leaf in node.leaves()]
        self.capacities = capacities
        self.always_compressed = np.array([node.leaf and node.leaf.always_compressed for node in self.nodes], bool)
        nested = [leaf is not node for node in nodes for leaf in node.leaves()]
        self._buffers: list[list[cuda.Buffer | None]] = []
        described = map(self._allocate, self.nodes, capacities.tolist(), nested)
        self.leaves = np.array(list(described), TABLES.struct("Leaf"))
        self.table = cuda.upload(self.leaves)
        self.has_nulls = cuda.zeros(4 * len(self.nodes))
        self.slots, self.bytes, self.codes = (Tally(len(self.nodes)) for _ in range(3))
        self.entries: list[list[DeviceColumn]] = [[] for _ in self.nodes]  # of leaves read as codes, batch by batch
        # A string leaf's bytes lie in segments, each with the offset at which it starts. One is usually enough.
        self._segments: list[list[tuple[int, cuda.Buffer]]] = [[] for _ in self.nodes]
        self._origins, self._limits, self._measured = np.zeros((3, len(self.nodes)), np.int64)
        cuda.synchronize()

    def _allocate(self, node: Node, slots: int, nested: bool) -> tuple[int, ...]:
        assert node.leaf
        kind, physical = node.field.type, node.leaf.physical
        conversion = _conversion(kind, physical)
        width = 8 if conversion == "STRINGS" else item_width(kind)
        data = cuda.empty(width * (slots + (conversion == "STRINGS")))
        if conversion == "STRINGS":
            cuda.fill(data.view(0, 8), 0)
        validity = None
        if node.definition or conversion == "NOTHING":
            validity = cuda.fill(cuda.empty(bitmap_bytes(slots)), 0 if conversion == "NOTHING" else 0xFF)
        levels = [cuda.empty(slots) if nested and highest else None for highest in (node.definition, node.repetition)]
        self._buffers.append([data, validity, *levels])
        return (
            *(buffer.ptr if buffer else 0 for buffer in self._buffers[-1]),
            86_400 * _TICKS_PER_SECOND[storage_type(kind).unit] if conversion == "JULIAN_TIME" else 0,
            node.leaf.type_length if physical == Physical.FIXED_LEN_BYTE_ARRAY else _STORED_WIDTHS.get(physical, 0),
            width,
            physical,
            TABLES.constant(conversion),
            node.definition,
            node.repetition,
        )

    def converts(self, conversion: str) -> np.ndarray:
        """Which leaves have this Conversion."""
        return self.leaves["conversion"] == TABLES.constant(conversion)

    def claim_bytes(self, leaves: np.ndarray, sizes: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offset and the address for each page's strings, which have `sizes` bytes in `slots` slots."""
        before = self.bytes.used.copy()
        offsets = self.bytes.claim(leaves, sizes)
        self._measured += np.bincount(leaves, slots, len(self.nodes)).astype(np.int64)
        overflowing = np.flatnonzero(self.bytes.used > self._limits).tolist()
        for leaf in overflowing:
            start, end = int(before[leaf]), int(self.bytes.used[leaf])
            to_come = int(SPARE_BYTES * end * (self.capacities[leaf] / self._measured[leaf] - 1))
            segment = None
            with contextlib.suppress(OutOfMemoryError):
                segment = cuda.empty(end - start + min(to_come, cuda.budget.available() // 4))
            segment = segment or cuda.empty(end - start)
            self._segments[leaf].append((start, segment))
            self._origins[leaf], self._limits[leaf] = segment.ptr - start, start + segment.nbytes
        if overflowing:
            cuda.synchronize()  # later batches write to these segments from their own streams
        return offsets, offsets + self._origins[leaves]

    def claim_codes(self, leaves: np.ndarray, counts: np.ndarray) -> np.ndarray:
        codes = self.codes.claim(leaves, counts)
        for leaf in np.flatnonzero(self.codes.used >> 31):
            raise UnsupportedError(f"column {self.nodes[leaf].field.name!r} has over 2^31 dictionary entries")
        return codes

    def value_node(self, leaf: int) -> Node:
        """What the dictionary entries of a leaf that is read as codes are, as a column of their own."""
        node = self.nodes[leaf]
        return replace(
            node, field=node.field.with_type(storage_type(node.field.type).value_type), definition=0, repetition=0
        )

    def finish(
        self, join_entries: Callable[[pa.DataType, list[DeviceColumn]], DeviceColumn] | None = None
    ) -> list[Slots]:
        """The leaves, once every batch has finished. `join_entries` makes a dictionary from its batches' parts."""
        has_nulls = cuda.download(self.has_nulls, np.uint32).astype(bool) | self.converts("NOTHING")
        results = []
        for leaf, (node, (data, validity, *levels)) in enumerate(zip(self.nodes, self._buffers, strict=True)):
            assert data
            kind, length, width = node.field.type, int(self.slots.used[leaf]), int(self.leaves["width"][leaf])
            validity = validity.view(0, bitmap_bytes(length)) if validity and has_nulls[leaf] else None
            layout = layout_of(kind)
            if layout == Layout.BYTES:
                column = DeviceColumn(kind, length, validity, self._take_bytes(leaf), data.view(0, 8 * (length + 1)))
            else:
                column = DeviceColumn(kind, length, validity, data.view(0, width * length))
            if layout == Layout.DICTIONARY and join_entries:
                column = replace(column, children=(join_entries(self.value_node(leaf).field.type, self.entries[leaf]),))
            results.append(Slots(column, *levels))
        self._buffers.clear()
        return results

    def _take_bytes(self, leaf: int) -> cuda.Buffer:
        segments, self._segments[leaf] = self._segments[leaf], []
        end = int(self.bytes.used[leaf])
        if len(segments) == 1 and segments[0][1].nbytes <= MOST_WASTE * end:
            return segments[0][1].view(0, end)
        joined = cuda.empty(end)
        for start, segment in reversed(segments):
            cuda.copy(segment.view(0, end - start), joined.view(start))
            end = start
        return joined
