"""Assembles lists, structs and maps from their decoded leaves, all columns in the same few launches.

The batches leave each leaf with one value for each entry, and with its levels. For a nullable list of nullable
integers that holds [7, null], [], null and [8]:

    repetition level   0    1     0     0     0
    definition level   3    2     1     0     3
    leaf as decoded    7    null  null  null  8

    list offsets       0 2 2 2 3        an entry starts a row at repetition 0, and an item from definition 2 up
    list validity      1 1 0 1          a row is null below definition 1
    leaf, compacted    7 null 8         the entries of the empty list and of the null list are dropped
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode.allocation import Bitmaps, allocate_all
from dgpuread.decode.leaves import OFFSET_BYTES
from dgpuread.decode.outputs import Levels
from dgpuread.decode.ranges import sum_ranges
from dgpuread.errors import CorruptFileError
from dgpuread.parquet.runs import groups_within, offsets_from_counts
from dgpuread.parquet.tree import Node
from dgpuread.table.column import DeviceColumn, Layout, bitmap_bytes, item_width, layout_of, storage_type

KERNELS = cuda.Module("decode/nesting.cu")

MAX_COMPACTED_BYTES = 256 << 20  # Leaves are compacted in groups of this size, since each is held twice meanwhile.


@dataclass(eq=False)
class _Draft:
    """A node of a nested column, and what is known of its buffers so far."""

    node: Node
    leaf: int  # The first leaf at or below it, whose levels describe it.
    exists: int  # The lowest definition level at which an entry is a row of this node.
    is_list: bool
    children: list[_Draft]
    place: str  # Names the column in errors.
    rows: int = 0
    items: int = 0  # Of a list.
    validity: cuda.Buffer | None = None
    offsets: cuda.Buffer | None = None

    @property
    def is_nullable(self) -> bool:
        return self.node.definition > self.exists

    def descendants(self) -> Iterator[_Draft]:
        """Itself and all below it, each before its children."""
        yield self
        for child in self.children:
            yield from child.descendants()


def assemble(
    nodes: Sequence[Node], leaves: list[DeviceColumn], levels: dict[int, Levels], leaf_rows: Sequence[int], files: str
) -> list[DeviceColumn]:
    """A column for each of `nodes`. `leaf_rows` gives, for each leaf, the number of rows in its column.

    Leaves are replaced in `leaves` as they are compacted, which frees their memory. `files` names the input in errors.
    """
    leaf_numbers = itertools.count()
    roots = [_draft(node, leaf_numbers, 0, f"{files}, column {node.field.name!r}") for node in nodes]
    for root in roots:
        root.rows = leaf_rows[root.leaf]
    drafts = [draft for root in roots if root.children for draft in root.descendants()]

    containers = [draft for draft in drafts if draft.is_list or (draft.children and draft.is_nullable)]
    counted = _CountedNodes(containers, leaves, levels) if containers else None
    for draft in drafts:
        for child in draft.children:
            child.rows = draft.items if draft.is_list else draft.rows
    if counted:
        counted.write_containers()

    padded = [draft for draft in drafts if draft.node.leaf and len(leaves[draft.leaf]) != draft.rows]
    if padded:
        sizes = [draft.rows * _value_width(leaves[draft.leaf]) for draft in padded]
        for group in groups_within(sizes, min(MAX_COMPACTED_BYTES, cuda.budget.available() // 4)):
            _CountedNodes(padded[group], leaves, levels).compact(leaves)
    return [_column(root, leaves) for root in roots]


def _draft(node: Node, leaf_numbers: Iterator[int], exists: int, place: str) -> _Draft:
    if node.leaf:
        return _Draft(node, next(leaf_numbers), exists, False, [], place)
    is_list = layout_of(node.field.type) == Layout.LIST
    children_exist = node.definition + 1 if is_list else exists
    children = [_draft(child, leaf_numbers, children_exist, place) for child in node.children]
    return _Draft(node, children[0].leaf, exists, is_list, children, place)


def _column(draft: _Draft, leaves: Sequence[DeviceColumn]) -> DeviceColumn:
    if not draft.node.leaf:
        children = tuple(_column(child, leaves) for child in draft.children)
        return DeviceColumn(draft.node.field.type, draft.rows, draft.validity, None, draft.offsets, children)
    column = leaves[draft.leaf]
    if column.validity is None or draft.is_nullable or pa.types.is_null(storage_type(column.type)):
        return column
    return replace(column, validity=None)


def _value_width(leaf: DeviceColumn) -> int:
    return OFFSET_BYTES if leaf.offsets else item_width(leaf.type)


class _CountedNodes:
    """Some nodes, after one pass over their levels has counted their rows and items. That sets each draft's `items`."""

    def __init__(self, drafts: Sequence[_Draft], leaves: Sequence[DeviceColumn], levels: dict[int, Levels]) -> None:
        self._drafts = drafts
        entries = np.array([len(leaves[draft.leaf]) for draft in drafts])
        bounds = offsets_from_counts(-(-entries // KERNELS.constant("STRIP")))
        self._strips = int(bounds[-1])
        structs = [
            KERNELS.pack(
                "NodeLevels",
                first=first,
                definitions=levels[draft.leaf].definitions,
                repetitions=levels[draft.leaf].repetitions,
                entries=count,
                repetition=draft.node.repetition,
                exists=draft.exists,
                valid=draft.node.definition,
            )
            for draft, first, count in zip(drafts, bounds[:-1].tolist(), entries.tolist(), strict=True)
        ]
        self._table = cuda.upload(KERNELS.join("NodeLevels", structs))
        self._nodes = KERNELS.pack("Nodes", levels=self._table, count=len(drafts), strips=self._strips)
        counts = cuda.empty(3 * 4 * self._strips)
        self._launch("count_rows", counts)
        self._sums: cuda.Buffer | None = None
        sums = np.zeros((3, len(bounds)), np.int64)
        if self._strips:
            self._sums, sums = sum_ranges(counts, bounds)
        self._rows, items, strips_with_nulls = np.diff(sums)
        self._has_nulls = strips_with_nulls > 0
        for draft, count in zip(drafts, items.tolist(), strict=True):
            draft.items = count

    def _launch(self, kernel: str, *arguments: cuda.Buffer | None) -> None:
        cuda.launch_per_item(KERNELS, kernel, cuda.WARP * self._strips, self._nodes, *arguments)

    def _refuse(self, is_wrong: np.ndarray, cause: str) -> None:
        if is_wrong.any():
            raise CorruptFileError(f"{self._drafts[int(is_wrong.argmax())].place}: {cause}")

    def _allocate_bitmaps(self) -> Bitmaps:
        """First checks that the levels give each node the rows that its parent has for it."""
        self._refuse(self._rows != [draft.rows for draft in self._drafts], "the levels of its parts disagree")
        return Bitmaps(self._rows * self._has_nulls)

    def write_containers(self) -> None:
        """Give each of these lists and structs its `validity` and `offsets`."""
        drafts, bitmaps = self._drafts, self._allocate_bitmaps()
        offsets = allocate_all([OFFSET_BYTES * (draft.rows + 1) if draft.is_list else 0 for draft in drafts])
        for i, draft in enumerate(drafts):
            draft.validity, draft.offsets = bitmaps[i], offsets[i] if draft.is_list else None
            if not draft.rows:
                cuda.fill(offsets[i], 0)
        list_sizes = [getattr(storage_type(draft.node.field.type), "list_size", -1) for draft in drafts]
        addresses = [buffer.ptr for buffer in offsets]
        containers = cuda.upload(
            KERNELS.array("Container", len(drafts), validity=bitmaps.addresses, offsets=addresses, list_size=list_sizes)
        )
        self._launch("write_containers", self._sums, containers)
        if max(list_sizes) >= 0:
            flags = cuda.zeros(4 * len(drafts))
            self._launch("check_list_sizes", self._sums, containers, flags)
            is_wrong = cuda.download(flags, np.uint32) > 0
            self._refuse(
                is_wrong, f"a list does not have the {list_sizes[is_wrong.argmax()]} items that its type gives"
            )

    def compact(self, leaves: list[DeviceColumn]) -> None:
        """Replace each of these leaves by one that has a value for each of its rows."""
        drafts, bitmaps = self._drafts, self._allocate_bitmaps()
        sources = [leaves[draft.leaf] for draft in drafts]
        widths = np.array([_value_width(source) for source in sources])
        is_string = np.array([source.offsets is not None for source in sources])
        targets = allocate_all((widths * (self._rows + is_string)).tolist())
        compactions = KERNELS.array(
            "Compaction",
            len(drafts),
            source=[values.ptr for source in sources if (values := source.offsets or source.data)],
            target=[target.ptr for target in targets],
            validity=bitmaps.addresses,
            width=widths,
            has_end=is_string,
        )
        self._launch("compact_leaves", self._sums, cuda.upload(compactions))
        for i, (draft, source) in enumerate(zip(drafts, sources, strict=True)):
            is_null_type = pa.types.is_null(storage_type(source.type))
            validity = cuda.zeros(bitmap_bytes(draft.rows)) if is_null_type else bitmaps[i]
            data, offsets = (source.data, targets[i]) if is_string[i] else (targets[i], None)
            leaves[draft.leaf] = DeviceColumn(source.type, draft.rows, validity, data, offsets, source.children)
