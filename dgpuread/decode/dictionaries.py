"""Gives each column of codes one dictionary with no repeats, for all columns in the same few launches.

Every chunk has a dictionary of its own, so a column's entries repeat. The first of equal entries is kept:

    entries, batch by batch   a b | b c a          codes       1 0 2 3 4
    dictionary                a b c                new codes   1 0 1 2 0
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode.allocation import allocate_all
from dgpuread.decode.ranges import sum_ranges
from dgpuread.parquet.runs import groups_within, offsets_from_counts
from dgpuread.table.column import DeviceColumn, Layout, bitmap_bytes, item_width, layout_of, storage_type

KERNELS = cuda.Module("decode/dictionaries.cu")

MAX_ENTRIES_AT_ONCE = 8 << 20  # Unless one column has more. Each entry takes 36 bytes of scratch.


def with_dictionaries(
    leaves: list[DeviceColumn], dictionaries: dict[int, list[DeviceColumn]], distinct: bool
) -> list[DeviceColumn]:
    """`leaves`, with a dictionary for each one that has parts in `dictionaries`. Its codes are rewritten in place.

    `dictionaries` is emptied on the way, to free the parts. Without `distinct`, the parts are only laid end to end.
    """
    leaves, to_merge = list(leaves), {}
    for leaf in list(dictionaries):
        parts = [part for part in dictionaries[leaf] if len(part)]
        count = sum(map(len, parts))
        if count > 1 and (distinct or len(parts) > 1):
            dictionaries[leaf], to_merge[leaf] = parts, count
        else:
            leaves[leaf] = replace(leaves[leaf], children=(parts[0] if parts else _no_entries(leaves[leaf].type),))
            del dictionaries[leaf]
    for group in groups_within(list(to_merge.values()), MAX_ENTRIES_AT_ONCE):
        numbers = list(to_merge)[group]
        merged = _merge([leaves[leaf] for leaf in numbers], [dictionaries.pop(leaf) for leaf in numbers], distinct)
        for leaf, dictionary in zip(numbers, merged, strict=True):
            leaves[leaf] = replace(leaves[leaf], children=(dictionary,))
    return leaves


def _no_entries(dictionary_type: pa.DataType) -> DeviceColumn:
    dtype = storage_type(dictionary_type).value_type
    return DeviceColumn(dtype, 0, None, cuda.empty(0), cuda.zeros(8) if layout_of(dtype) == Layout.BYTES else None)


def _merge(codes: Sequence[DeviceColumn], parts: Sequence[list[DeviceColumn]], distinct: bool) -> list[DeviceColumn]:
    """The dictionary of each column, from its parts."""
    bounds = offsets_from_counts([sum(map(len, own)) for own in parts])
    total = int(bounds[-1])
    part_table = _upload_parts(parts)
    entries = KERNELS.pack("Entries", parts=part_table, part_count=sum(map(len, parts)), count=total)

    # For each entry, `scratch` holds first its slot, then the first entry that equals it, and at last its new code.
    scratch, counts = cuda.empty(4 * total), cuda.empty(2 * 4 * total)
    slots = cuda.fill(cuda.empty(2 * 4 * total), 0xFF) if distinct else None
    if slots:
        cuda.launch_per_item(KERNELS, "insert_entries", total, entries, slots, scratch)
    cuda.launch_per_item(KERNELS, "count_kept", total, entries, slots, scratch, counts)
    sums, (kept_before, bytes_before) = sum_ranges(counts, bounds)
    del slots, counts

    kept = np.diff(kept_before)
    has_repeats = kept < np.diff(bounds)
    is_written = has_repeats | [len(own) > 1 for own in parts]
    if not is_written.any():
        return [own[0] for own in parts]
    is_string = np.array([own[0].offsets is not None for own in parts])
    data = allocate_all((np.diff(bytes_before) * is_written).tolist())
    offsets = allocate_all((8 * (kept + 1) * (is_string & is_written)).tolist())
    merged = KERNELS.array(
        "Merged",
        len(parts),
        data=[buffer.ptr for buffer in data],
        offsets=[buffer.ptr for buffer in offsets],
        kept_before=kept_before[:-1],
        bytes_before=bytes_before[:-1],
        is_written=is_written,
    )
    cuda.launch_per_item(KERNELS, "write_entries", total, entries, cuda.upload(merged), sums, scratch)
    if has_repeats.any():
        _recode(list(compress(codes, has_repeats)), scratch.ptr + 4 * bounds[:-1][has_repeats])

    dictionaries = [own[0] for own in parts]
    for i in np.flatnonzero(is_written).tolist():
        dtype, length = parts[i][0].type, int(kept[i])
        validity = cuda.zeros(bitmap_bytes(length)) if pa.types.is_null(storage_type(dtype)) else None
        dictionaries[i] = DeviceColumn(dtype, length, validity, data[i], offsets[i] if is_string[i] else None)
    return dictionaries


def _upload_parts(parts: Sequence[list[DeviceColumn]]) -> cuda.Buffer:
    structs, first = [], 0
    for number, own in enumerate(parts):
        width = 0 if own[0].offsets else item_width(own[0].type)
        for part in own:
            structs.append(
                KERNELS.pack("Part", first=first, data=part.data, offsets=part.offsets, width=width, dictionary=number)
            )
            first += len(part)
    return cuda.upload(KERNELS.join("Part", structs))


def _recode(columns: Sequence[DeviceColumn], new_codes: np.ndarray) -> None:
    rows = np.array([len(column) for column in columns])
    first_tiles = offsets_from_counts(-(-rows // KERNELS.constant("RECODE_TILE")))
    codes = [column.data.ptr for column in columns if column.data]
    jobs = KERNELS.array("Recoding", len(columns), first=first_tiles[:-1], codes=codes, rows=rows, new_codes=new_codes)
    KERNELS.launch("recode", int(first_tiles[-1]), KERNELS.constant("THREADS"), cuda.upload(jobs), len(jobs))
