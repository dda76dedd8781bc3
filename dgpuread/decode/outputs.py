"""The columns that a read fills, batch by batch and from several threads.

The footers say where each chunk's slots go. Room for strings and dictionary entries is claimed, in batch order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode.scratch import TABLES
from dgpuread.errors import OutOfMemoryError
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


def is_text(node: Node) -> bool:
    return layout_of(node.field.type) == Layout.BYTES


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


class _Text:
    """A string leaf's bytes, in segments. The first is sized by estimate for the whole column, and usually suffices."""

    def __init__(self, slots: int) -> None:
        self.slots, self.size = slots, 0
        self.segments: list[tuple[int, cuda.Buffer]] = []  # each with the offset at which it starts

    def claim(self, size: int, end_slot: int) -> tuple[int, int, bool]:
        """The address and offset for the strings up to `end_slot`, and whether their memory is newly allocated."""
        offset, self.size = self.size, self.size + size
        start, segment = self.segments[-1] if self.segments else (0, cuda.empty(0))
        if self.size <= start + segment.nbytes:
            return segment.ptr + offset - start, offset, False
        to_come = int(SPARE_BYTES * self.size * (self.slots / end_slot - 1))
        try:
            segment = cuda.empty(size + min(to_come, cuda.budget.available() // 4))
        except OutOfMemoryError:
            segment = cuda.empty(size)
        self.segments.append((offset, segment))
        return segment.ptr, offset, True

    def finish(self) -> cuda.Buffer:
        segments, self.segments, end = self.segments, [], self.size
        if len(segments) == 1 and segments[0][1].nbytes <= MOST_WASTE * end:
            return segments[0][1].view(0, end)
        joined = cuda.empty(end)
        for start, segment in reversed(segments):
            cuda.copy(segment.view(0, end - start), joined.view(start))
            end = start
        return joined


class Outputs:
    """Room for the leaves of `nodes`, with so many `slots` each. Other threads may use it after this one has waited."""

    def __init__(self, nodes: Sequence[Node], slots: Sequence[int]) -> None:
        self.nodes = [leaf for node in nodes for leaf in node.leaves()]
        self.slots = slots
        nested = [leaf is not node for node in nodes for leaf in node.leaves()]
        # One allocation holds every bitmap, since most turn out not to be needed.
        sizes = [bitmap_bytes(count) if node.definition else 0 for node, count in zip(self.nodes, slots, strict=True)]
        bitmaps = cuda.fill(cuda.empty(sum(sizes)), 0xFF)
        self._validity = [*map(bitmaps.view, itertools.accumulate(sizes, initial=0), sizes)]
        self._buffers: list[list[cuda.Buffer | None]] = []
        self.texts: dict[int, _Text] = {}
        self.entries: dict[int, list[DeviceColumn]] = {}  # of leaves that are read as codes, batch by batch
        self.entry_counts: list[tuple[np.ndarray, np.ndarray]] = []  # for each batch, its pages' chunks and entries
        self.table = cuda.upload(np.array([*map(self._allocate, range(len(nested)), nested)], TABLES.struct("Leaf")))
        self.has_nulls = cuda.zeros(4 * len(self.nodes))
        self.any_levels = any(node.definition for node in self.nodes)

    def _allocate(self, number: int, nested: bool) -> tuple[int, ...]:
        node, slots = self.nodes[number], self.slots[number]
        assert node.leaf
        kind, physical = node.field.type, node.leaf.physical
        conversion = _conversion(kind, physical)
        if conversion == "STRINGS":
            self.texts[number], width = _Text(slots), 8
            data = cuda.empty(8 * (slots + 1)) if slots else cuda.zeros(8)
        else:
            width = item_width(kind)
            data = cuda.empty(width * slots)
        if conversion == "CODES":
            self.entries[number] = []
        levels = [cuda.empty(slots) if nested and highest else None for highest in (node.definition, node.repetition)]
        self._buffers.append([data, *levels])
        return (
            data.ptr,
            self._validity[number].ptr if node.definition else 0,
            *[buffer.ptr if buffer else 0 for buffer in levels],
            86_400 * _TICKS_PER_SECOND[storage_type(kind).unit] if conversion == "JULIAN_TIME" else 0,
            node.leaf.type_length if physical == Physical.FIXED_LEN_BYTE_ARRAY else _STORED_WIDTHS.get(physical, 0),
            width,
            physical,
            TABLES.constant(conversion),
            node.definition,
            node.repetition,
            node.leaf.always_compressed,
        )

    def claim_bytes(self, shares: np.ndarray) -> None:
        """Tell each string leaf's Share where its bytes go."""
        leaves, sizes, end_slots = [*self.texts], shares["size"].tolist(), shares["end_slot"].tolist()
        claims = [text.claim(sizes[leaf], end_slots[leaf]) for leaf, text in self.texts.items()]
        shares["bytes"][leaves], shares["offset"][leaves], allocated = zip(*claims, strict=True)
        if any(allocated):
            cuda.synchronize()  # later batches write to the new segments from their own streams

    def value_node(self, leaf: int) -> Node:
        """What the dictionary entries of a leaf that is read as codes are, as a column of their own."""
        node = self.nodes[leaf]
        field = node.field.with_type(storage_type(node.field.type).value_type)
        return replace(node, field=field, definition=0, repetition=0)

    def finish(
        self, join_entries: Callable[[pa.DataType, list[DeviceColumn]], DeviceColumn] | None = None
    ) -> list[Slots]:
        """The leaves, once every batch has finished. `join_entries` makes a dictionary from its batches' parts."""
        has_nulls = cuda.download(self.has_nulls, np.uint32).tolist() if self.any_levels else [0] * len(self.nodes)
        results = []
        for leaf, (node, length, (data, *levels)) in enumerate(zip(self.nodes, self.slots, self._buffers, strict=True)):
            kind, validity = node.field.type, self._validity[leaf] if has_nulls[leaf] else None
            if leaf in self.texts:
                column = DeviceColumn(kind, length, validity, self.texts[leaf].finish(), data)
            elif leaf in self.entries and join_entries:
                entries = join_entries(self.value_node(leaf).field.type, self.entries[leaf])
                column = DeviceColumn(kind, length, validity, data, children=(entries,))
            elif pa.types.is_null(storage_type(kind)):
                column = DeviceColumn(kind, length, cuda.zeros(bitmap_bytes(length)), data)
            else:
                column = DeviceColumn(kind, length, validity, data)
            results.append(Slots(column, *levels))
        self._buffers.clear()
        return results
