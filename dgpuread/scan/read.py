"""Reads Parquet in this process, with no scheduler."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from dgpuread import cuda
from dgpuread.decode.batching import read_in_progress
from dgpuread.expr.filters import from_filters
from dgpuread.scan.batches import read_all, read_in_parts, row_runs
from dgpuread.scan.dataset import open_dataset
from dgpuread.scan.head_start import HeadStart
from dgpuread.scan.requests import run
from dgpuread.scan.scan import Scan
from dgpuread.table.dispatch import resolve_device
from dgpuread.table.table import Table

# The caller of `iter_batches` still holds one batch while the next is read, so a read may use half of `memory_limit`.
READS_IN_LIMIT = 2
# A batch is smaller still, since its read also needs the file's bytes, scratch, and a copy where rows are dropped.
BATCHES_IN_LIMIT = 8


def _scan(
    source: Any,
    columns: Sequence[str] | None,
    filters: Any,
    device: str,
    options: Mapping[str, Any],
    head_start: HeadStart | None = None,
) -> Scan:
    target, predicate = resolve_device(device), from_filters(filters)
    if target != "gpu" or columns is not None or predicate is not None:
        head_start = None
    with cuda.traced("open"):
        dataset = open_dataset(source, columns=columns, predicate=predicate, head_start=head_start, **options)
        scan = Scan(dataset, columns, predicate, target)
    scan.head_start = head_start
    return scan


@read_in_progress()
def read_table(
    source: Any,
    columns: Sequence[str] | None = None,
    filters: Any = None,
    device: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Table:
    """Read Parquet into one Table, fetching only the bytes that `columns` and `filters` need.

    `source` is a path, folder, glob, fsspec URL, file object or host buffer, or a list of them. `filters` is an
    expression or pyarrow's list of tuples, and is exact for each row. The `options` are filesystem, partitioning,
    include_path_column, row_groups, skip_rows, nrows, read_dictionary, int96_unit, verify_checksums, nvcomp, steps,
    assume_utc_writer and on_error.
    """
    with HeadStart() as head_start:
        scan = _scan(source, columns, filters, device, {"storage_options": storage_options, **options}, head_start)
        with cuda.traced("prune"):
            run(scan.prune(), scan.dataset.sources)
        return scan.as_result(read_all(scan), columns)


def iter_batches(
    source: Any,
    columns: Sequence[str] | None = None,
    filters: Any = None,
    memory_limit: int | str = "2GiB",
    device: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Iterator[Table]:
    """The rows of `read_table` in order, as one or more Tables.

    The batch that is being read and the one before it never take more than `memory_limit` of device memory together.
    """
    from dask.utils import parse_bytes

    if (limit := parse_bytes(memory_limit)) <= 0:
        raise ValueError(f"memory_limit must be positive, not {memory_limit!r}")
    scan = _scan(source, columns, filters, device, {"storage_options": storage_options, **options})
    return _batches(scan, limit, columns)


def _batches(scan: Scan, limit: int, columns: Sequence[str] | None) -> Iterator[Table]:
    limited = functools.partial(cuda.budget.allowing, limit // READS_IN_LIMIT)
    with limited():
        run(scan.prune(), scan.dataset.sources)
    advice = f"Raise memory_limit, which is {limit:,}, or write the file with smaller pages"
    runs = row_runs(scan, max(1, limit // BATCHES_IN_LIMIT)) if scan.rows else [scan.rows]
    # Unlike a loop, `map` keeps no reference to a batch while the next is read.
    yield from map(scan.as_result, read_in_parts(scan, runs, advice, limited), repeat(columns))
