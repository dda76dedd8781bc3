"""Cuts a scan's rows into parts that fit in memory: ahead of time by estimate, and again when one does not fit."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dgpuread.errors import OutOfMemoryError
from dgpuread.ops.rows.concat import concat_columns
from dgpuread.parquet.runs import offsets_from_counts
from dgpuread.scan.estimates import decoded_bytes
from dgpuread.scan.requests import run
from dgpuread.scan.rows import Rows
from dgpuread.scan.scan import Scan
from dgpuread.table.stats import total_stats
from dgpuread.table.table import Table

# A part as large as one that ran out of memory is not tried. That limit grows by this factor with each part that fits.
LIMIT_GROWTH = 1.02


class _Part(NamedTuple):
    rows: Rows
    column_at_a_time: bool = False


def row_group_runs(scan: Scan, target_bytes: int) -> Iterator[tuple[np.ndarray, float]]:
    """Yields the positions of the scan's row groups in runs, each with its decoded size.

    A run has at most `target_bytes`, unless it is a single row group.
    """
    row_groups = scan.row_groups
    positions = row_groups.positions_of(scan.rows)
    sizes = decoded_bytes(row_groups, scan.needed_keys(), positions) * row_groups.share_of(scan.rows, positions)
    offsets = offsets_from_counts(np.ceil(sizes))
    if len(positions) and offsets[-1] <= target_bytes:
        yield positions, offsets[-1]
        return
    starts_file = np.diff(row_groups.files[positions], prepend=-1) != 0
    first_of_file = np.maximum.accumulate(np.where(starts_file, np.arange(len(positions)), 0))
    first = 0
    while first < len(positions):
        limit = min(int(offsets[first]) + target_bytes, offsets[-1])
        stop = max(first + 1, int(np.searchsorted(offsets, limit, "right")) - 1)
        # End between two files if the run is still half full, because a file that is cut has its footer read twice.
        if stop < len(positions) and offsets[first_of_file[stop]] - offsets[first] > target_bytes / 2:
            stop = first_of_file[stop]
        yield positions[first:stop], offsets[stop] - offsets[first]
        first = stop


def row_runs(scan: Scan, target_bytes: int) -> Iterator[Rows]:
    """Yields the scan's rows in parts of at most about `target_bytes` decoded. A large row group is cut up."""
    for positions, size in row_group_runs(scan, target_bytes):
        rows = scan.rows & scan.row_groups.rows_in(positions)
        part_rows = math.ceil(rows.count / max(1, math.ceil(size / target_bytes)))
        yield from (rows.slice(first, first + part_rows) for first in range(0, rows.count, part_rows))


def read_in_parts(
    scan: Scan,
    runs: Iterable[Rows],
    advice: str,
    limited: Callable[[], AbstractContextManager] = contextlib.nullcontext,
) -> Iterator[Table]:
    """Yields a table for each run, or for its halves when memory runs out. Each attempt is made inside `limited()`."""
    too_many_rows = math.inf
    for whole in runs:
        pending = [_Part(whole)]
        while pending:
            rows, column_at_a_time = pending.pop()
            if rows.count < too_many_rows or rows.count <= 1:
                try:
                    with limited():
                        tables = [run(scan.read(rows, column_at_a_time), scan.dataset.sources)]
                except OutOfMemoryError as error:
                    traceback.clear_frames(error.__traceback__)  # they hold the buffers of the attempt
                    cause, too_many_rows = str(error), rows.count
                else:
                    too_many_rows *= LIMIT_GROWTH
                    yield tables.pop()  # this frame keeps no reference, so the caller decides how long it lives
                    continue
                if column_at_a_time and rows.count <= 1:
                    file = scan.row_groups.files[scan.row_groups.positions_of(rows)[0]] if rows else 0
                    name = scan.dataset.names[file]
                    raise OutOfMemoryError(f"{name}: {cause}, even for one row of one column at a time. {advice}")
            pending += reversed(_halves(scan, rows))


def _halves(scan: Scan, rows: Rows) -> list[_Part]:
    """Cuts between row groups if there are several. The halves of one row group are read a column at a time."""
    positions = scan.row_groups.positions_of(rows)
    if within_one := len(positions) <= 1:
        middle = rows.count // 2
    else:
        middle = int(rows.below(scan.row_groups.starts[positions[len(positions) // 2]]))
    halves = [half for half in (rows.slice(0, middle), rows.slice(middle, rows.count)) if half]
    return [_Part(half, within_one) for half in halves or [rows]]


def read_all(scan: Scan) -> Table:
    """Returns the whole result of a scan that has been pruned."""
    advice = "Read fewer columns or rows, use iter_batches, or use read_parquet with a smaller blocksize"
    tables = list(read_in_parts(scan, [scan.rows], advice))
    if len(tables) == 1:
        return tables[0]
    stats = total_stats([table.scan_stats for table in tables])
    empty = replace(tables[0], column_data=(), num_rows=sum(map(len, tables)), scan_stats=stats)
    parts = [list(column) for column in zip(*(table.column_data for table in tables), strict=True)]
    del tables
    try:  # a column at a time, so that only one is held twice
        return replace(empty, column_data=tuple(concat_columns(parts.pop(0)) for _ in scan.keys))
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error}, while joining the parts of the result. {advice}") from None
