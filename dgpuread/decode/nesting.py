"""Assembles lists, structs and maps from their decoded leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode.outputs import Slots
from dgpuread.errors import CorruptFileError
from dgpuread.parquet.tree import Node
from dgpuread.table.column import DeviceColumn, Layout, bitmap_bytes, layout_of, storage_type

KERNELS = cuda.Module("decode/nesting.cu")

Gather = Callable[[DeviceColumn, DeviceColumn], DeviceColumn]


def assemble(
    node: Node, leaves: Sequence[Slots], rows: int, gather: Gather, place: str, exists: int = 0
) -> DeviceColumn:
    """The column for `node`, of `rows` rows, from the leaves below it.

    `gather` takes a column's rows by index, `place` names the column in errors, and `exists` is the definition level
    from which a slot has a row in this node.
    """
    kind, nullable = node.field.type, node.definition > exists
    if node.leaf:
        column = leaves[0].column
        if column.length != rows:
            slots = cuda.empty(8 * rows)
            _Rows(node, leaves[0], rows, exists, place).write(slots=slots)
            column = gather(column, DeviceColumn(pa.int64(), rows, data=slots))
        return column if nullable or pa.types.is_null(kind) else replace(column, validity=None)

    if layout_of(kind) == Layout.STRUCT:
        validity = _Rows(node, leaves[0], rows, exists, place).write() if nullable else None
        children = []
        for child in node.children:
            count = len(list(child.leaves()))
            children.append(assemble(child, leaves[:count], rows, gather, place, exists))
            leaves = leaves[count:]
        return DeviceColumn(kind, rows, validity, children=tuple(children))

    found = _Rows(node, leaves[0], rows, exists, place)
    offsets = cuda.empty(8 * (rows + 1)) if rows else cuda.zeros(8)
    validity = found.write(offsets=offsets)
    if pa.types.is_fixed_size_list(storage_type(kind)):
        wrong, threads = cuda.zeros(4), KERNELS.constant("THREADS")
        size = storage_type(kind).list_size
        KERNELS.launch("check_sizes", cuda.blocks_for(rows, threads), threads, offsets, validity, rows, size, wrong)
        if cuda.download(wrong).any():
            raise CorruptFileError(f"{place}: a list does not have the {size} items that its type gives")
    items = assemble(node.children[0], leaves, found.items, gather, place, node.definition + 1)
    return DeviceColumn(kind, rows, validity, offsets=offsets, children=(items,))


class _Rows:
    """Where a node's rows start among the slots of one of its leaves, which must agree that there are `rows`."""

    def __init__(self, node: Node, leaf: Slots, rows: int, exists: int, place: str) -> None:
        strips = cuda.blocks_for(leaf.column.length, KERNELS.constant("STRIP"))
        addresses = (levels.ptr if levels else 0 for levels in (leaf.definitions, leaf.repetitions))
        fields = (*addresses, leaf.column.length, strips, node.repetition, exists, node.definition)
        self.levels = np.array([fields], KERNELS.struct("Levels"))
        self.rows, self.nullable = rows, node.definition > exists and not node.leaf
        self.threads = KERNELS.constant("THREADS")
        self.blocks = cuda.blocks_for(32 * strips, self.threads)
        counts = cuda.empty(8 * strips)
        KERNELS.launch("count_rows", self.blocks, self.threads, self.levels, counts)
        self.starts = cuda.prefix_sum(counts, 2 * strips, 4)
        totals = cuda.download_all([self.starts.view(8 * strips * half, 8) for half in (1, 2)])
        found, both = np.concatenate(totals).view(np.int64).tolist()
        self.items = both - found
        if found != rows:
            raise CorruptFileError(f"{place}: the levels of its parts disagree")

    def write(self, offsets: cuda.Buffer | None = None, slots: cuda.Buffer | None = None) -> cuda.Buffer | None:
        """Fill the buffers given, and return the validity bitmap if a row is null."""
        validity = cuda.fill(cuda.empty(bitmap_bytes(self.rows)), 0xFF) if self.nullable else None
        has_nulls = cuda.zeros(4)
        KERNELS.launch(
            "write_rows", self.blocks, self.threads, self.levels, self.starts, validity, offsets, slots, has_nulls
        )
        return validity if validity and cuda.download(has_nulls).any() else None
