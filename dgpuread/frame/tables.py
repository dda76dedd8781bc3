"""Frames of Delta Lake and Iceberg tables. docs/tables.md describes them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from dgpuread import arguments
from dgpuread.expr.expressions import Expression
from dgpuread.expr.filters import from_filters
from dgpuread.frame.dataframe import DataFrame
from dgpuread.frame.inputs import scan_blocksize
from dgpuread.plan import nodes as plan
from dgpuread.scan.delta import delta_snapshot
from dgpuread.scan.options import Options
from dgpuread.scan.snapshot import Snapshot, import_library, open_snapshot
from dgpuread.table.dispatch import check_device

_BY_POSITION = "the rows of a table have no numbers; use filters= or head()"
_PARQUET_ARGUMENTS: arguments.Lacking = {
    "row_groups": ((None,), _BY_POSITION),
    "skip_rows": ((None, 0), _BY_POSITION),
    "nrows": ((None,), _BY_POSITION),
    "partitioning": ((None,), "the table's metadata says how it is partitioned"),
    "int96_unit": ((None,), "the table's schema gives the unit"),
    "on_error": (("raise",), "a table without some of its files is not that table"),
}


def read_delta(
    path: str | os.PathLike[str],
    columns: str | Sequence[str] | None = None,
    filters: Any = None,
    version: int | None = None,
    device: str = "auto",
    storage_options: dict[str, Any] | None = None,
    *,
    blocksize: int | str | None = "auto",
    fuse: bool = True,
    **options: Any,
) -> DataFrame:
    """A lazy frame of a Delta Lake table, at its latest `version` unless one is given.

    Only the log and the footers of the files that may pass `filters` are read now. The other arguments are those of
    `read_parquet`.
    """
    if version is not None:
        version = arguments.count(version, "version", least=0)

    def snapshot(predicate: Expression | None, settings: Options) -> Snapshot:
        return delta_snapshot(path, version, predicate, settings, storage_options)

    return _frame("read_delta", snapshot, columns, filters, device, blocksize, fuse, options)


def read_iceberg(
    table: Any,
    columns: str | Sequence[str] | None = None,
    filters: Any = None,
    snapshot_id: int | None = None,
    device: str = "auto",
    storage_options: dict[str, Any] | None = None,
    *,
    filesystem: Any = None,
    blocksize: int | str | None = "auto",
    fuse: bool = True,
    **options: Any,
) -> DataFrame:
    """A lazy frame of an Iceberg table, at its current snapshot unless `snapshot_id` is given.

    `table` is a pyiceberg Table, a metadata.json file or the table's folder. Only the metadata is read now, with the
    deletes and footers of the files that may pass `filters`. The other arguments are those of `read_parquet`.
    """
    import_library("pyiceberg", "iceberg")
    from dgpuread.scan.iceberg import iceberg_snapshot

    def snapshot(predicate: Expression | None, settings: Options) -> Snapshot:
        files = arguments.filesystem_or_none(filesystem)
        return iceberg_snapshot(table, snapshot_id, predicate, settings, storage_options, files)

    return _frame("read_iceberg", snapshot, columns, filters, device, blocksize, fuse, options)


def _frame(
    function: str,
    snapshot: Callable[[Expression | None, Options], Snapshot],
    columns: str | Sequence[str] | None,
    filters: Any,
    device: str,
    blocksize: int | str | None,
    fuse: bool,
    options: dict[str, Any],
) -> DataFrame:
    check_device(device)
    arguments.take_out(function, options, _PARQUET_ARGUMENTS)
    size = scan_blocksize(blocksize)
    names = None if columns is None else tuple(arguments.names(columns, "columns"))
    predicate, settings = from_filters(filters), Options(**options)
    dataset = open_snapshot(snapshot(predicate, settings), settings)
    return DataFrame._of(plan.Scan((), dataset, names, predicate, size, device, fuse))
