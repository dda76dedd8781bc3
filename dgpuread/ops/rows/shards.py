"""Cuts a GPU table into Shards, and concatenates Shards. The Python work does not grow with shards times columns.

Both directions describe their copies as matrices with a row for each shard and a column for each node, and hand them
to the kernel that `concat` uses. `table/shards.py` explains the format.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.ops.rows import concat
from dgpuread.ops.rows.gather import gather
from dgpuread.table.column import DeviceColumn, Layout, address, bitmap_bytes, child_types, item_width, layout_of
from dgpuread.table.packed import fields_of
from dgpuread.table.shards import DATA, LENGTH, OFFSETS, VALIDITY, Shard, ShardSource, buffer_starts, node_types
from dgpuread.table.table import Table

KERNELS = cuda.Module("ops/rows/shards.cu")
FEWEST_SHARDS = 8  # with fewer, gathering each bucket costs little Python, and saves a copy
COPIES = 3  # So many copies of the table must fit in free memory: a sorted one, the shards, and one to spare.

Node = tuple[DeviceColumn, np.ndarray, np.ndarray]  # a column, and the bounds of the shards in its rows and its items


def should_shard(table: Table, count: int) -> bool:
    """Whether to cut a table into `count` Shards, rather than into plain tables."""
    if table.device != "gpu" or count < FEWEST_SHARDS or not table.column_data or not table.num_rows:
        return False
    has_dictionary = any(layout_of(dtype) is Layout.DICTIONARY for dtype in node_types(table.schema.types))
    return not has_dictionary and COPIES * table.nbytes <= cuda.budget.available()


@cuda.stream_scope()
def cut(table: Table, bounds: Sequence[int]) -> list[Table]:
    """Returns a Shard for the rows between each two `bounds`, which ascend. All of them share one new buffer."""
    columns, rows_by_node, items_by_node = zip(*_nodes(table.column_data, np.asarray(bounds, np.int64)), strict=True)
    row_bounds, item_bounds = np.stack(rows_by_node, axis=1), np.stack(items_by_node, axis=1)
    rows, first_rows, first_items = np.diff(row_bounds, axis=0), row_bounds[:-1], item_bounds[:-1]
    validity, data, offsets = _addresses(columns)

    sizes = np.empty((*rows.shape, 4), np.int64)
    sizes[:, :, LENGTH] = rows
    sizes[:, :, VALIDITY] = _bitmap_bytes(rows) * (validity != 0)
    sizes[:, :, DATA] = np.diff(item_bounds, axis=0) * (data != 0)
    sizes[:, :, OFFSETS] = 8 * (rows + 1) * (offsets != 0)
    starts, shard_bytes = buffer_starts(sizes)
    shard_starts = _before(shard_bytes)
    buffer = cuda.zeros(shard_bytes.sum())  # the padding travels with the shards, so it must be initialised
    targets = buffer.ptr + shard_starts[:, None, None] + starts

    _copy_parts(
        _parts("PLAIN", data + first_items, targets[:, :, DATA], sizes[:, :, DATA]),
        _parts("OFFSETS", offsets + 8 * first_rows, targets[:, :, OFFSETS], sizes[:, :, OFFSETS], shift=-first_items),
    )
    if (has_bits := sizes[:, :, VALIDITY] > 0).any():
        bits = {"source": validity, "target": targets[:, :, VALIDITY], "first_row": first_rows, "rows": rows}
        ranges = KERNELS.array("BitRange", has_bits.shape, **bits)[has_bits]
        KERNELS.launch("cut_bitmaps", len(ranges), KERNELS.constant("THREADS"), cuda.upload(ranges))

    fields = {**fields_of(replace(table)), "source": ShardSource(buffer)}
    places = zip(rows[:, 0].tolist(), shard_starts.tolist(), shard_bytes.tolist(), sizes, strict=True)
    return [Shard.of(fields, num_rows=n, start=start, packed_bytes=size, sizes=own) for n, start, size, own in places]


def _nodes(columns: Sequence[DeviceColumn], rows: np.ndarray) -> Iterator[Node]:
    """Yields each column and then its children. An item is a byte of `data`, or for a list a row of its child."""
    offsets = [DeviceColumn(pa.int64(), len(column) + 1, data=column.offsets) for column in columns if column.offsets]
    picked: Sequence[Any] = []
    if offsets:
        picked = gather(offsets, DeviceColumn(pa.int64(), len(rows), data=cuda.upload(rows)))
    offsets_at_bounds = iter(cuda.download_all([column.data for column in picked]) if picked else ())
    for column in columns:
        if column.offsets:
            items = next(offsets_at_bounds).view(np.int64)
        else:
            items = rows * item_width(column.type) if column.layout is Layout.FIXED else rows
        yield column, rows, items
        yield from _nodes(column.children, items)


@cuda.stream_scope()
def concat_shards(shards: Sequence[Shard], buffers: Sequence[cuda.Buffer]) -> Table:
    """Concatenates shards with the same schema, whose bytes are in `buffers`, one for each."""
    schema, sizes = shards[0].schema, np.stack([shard.sizes for shard in shards])
    sources = np.array([buffer.ptr for buffer in buffers])[:, None, None] + buffer_starts(sizes)[0]
    rows, first_rows = sizes[:, :, LENGTH], _before(sizes[:, :, LENGTH])
    totals = iter(sizes.sum(axis=0).tolist())
    result = tuple(_allocate(dtype, totals) for dtype in schema.types)
    columns = list(_flattened(result))
    validity, data, offsets = _addresses(columns)

    # Offsets count the bytes of the same node, or for a list the rows of the next node, which is its child.
    is_list = np.array([column.layout is Layout.LIST for column in columns])
    first_items = np.where(is_list, np.roll(first_rows, -1, axis=1), _before(sizes[:, :, DATA]))
    offset_counts = rows.copy()
    offset_counts[-1] += 1  # only the last shard brings its closing offset
    offset_bytes = 8 * offset_counts * (offsets != 0)
    bitmaps = np.where(sizes[:, :, VALIDITY] > 0, sources[:, :, VALIDITY], 0)  # null stands for all ones
    _copy_parts(
        _parts("PLAIN", sources[:, :, DATA], data + _before(sizes[:, :, DATA]), sizes[:, :, DATA]),
        _parts("OFFSETS", sources[:, :, OFFSETS], offsets + 8 * first_rows, offset_bytes, shift=first_items),
        _parts("BITS", bitmaps, validity, _bitmap_bytes(rows) * (validity != 0), shift=first_rows, rows=rows),
    )
    return Table(schema, result, len(result[0]), "gpu")


def _allocate(dtype: pa.DataType, totals: Iterator[list[int]]) -> DeviceColumn:
    """A column for the sizes of the next node, with children for those that follow."""
    total, layout = next(totals), layout_of(dtype)
    length = total[LENGTH]
    validity = cuda.zeros(bitmap_bytes(length)) if total[VALIDITY] else None
    data = cuda.empty(total[DATA]) if layout in (Layout.FIXED, Layout.BYTES) else None
    offsets = cuda.empty(8 * (length + 1)) if layout in (Layout.BYTES, Layout.LIST) else None
    children = tuple(_allocate(child, totals) for child in child_types(dtype))
    return DeviceColumn(dtype, length, validity, data, offsets, children)


def _flattened(columns: Sequence[DeviceColumn]) -> Iterator[DeviceColumn]:
    for column in columns:
        yield column
        yield from _flattened(column.children)


def _addresses(columns: Sequence[DeviceColumn]) -> np.ndarray:
    """Three rows: the address of each column's validity, data and offsets, or 0."""
    return np.array([[address(part) for part in (each.validity, each.data, each.offsets)] for each in columns]).T


def _before(values: np.ndarray) -> np.ndarray:
    """The sum of the values of the earlier shards."""
    return np.cumsum(values, axis=0) - values


def _bitmap_bytes(rows: np.ndarray) -> np.ndarray:
    return (rows + 31) // 32 * 4


def _parts(content: str, source: Any, target: Any, size: np.ndarray, shift: Any = 0, rows: Any = 0) -> np.ndarray:
    """The copies of one kind, as the `Part` structs of concat.cu. Those of no bytes are left out."""
    fields = {"source": source, "target": target, "size": size, "shift": shift, "rows": rows}
    return concat.KERNELS.array("Part", size.shape, content=concat.KERNELS.constant(content), **fields)[size > 0]


def _copy_parts(*groups: np.ndarray) -> None:
    concat.copy_parts(np.concatenate(groups))
