"""Frames of Parquet files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dgpuread import arguments
from dgpuread.expr.filters import from_filters
from dgpuread.frame.dataframe import DataFrame
from dgpuread.frame.view import View, is_unnamed_index
from dgpuread.plan import nodes as plan
from dgpuread.scan.conditions import check_predicate
from dgpuread.scan.dataset import open_dataset
from dgpuread.scan.pieces import WHOLE_FILES
from dgpuread.table.dispatch import check_device

_BY_BLOCKSIZE = "blocksize= alone sets how files are split and grouped"
_DASK_ARGUMENTS: arguments.Lacking = {
    "index": ((None, False), "frames have no index"),
    "calculate_divisions": ((None, False), "frames have no index, and so no divisions"),
    "engine": ((None, "auto", "pyarrow"), "device= chooses between our kernels and pyarrow"),
    "dtype_backend": ((None, "pyarrow"), "columns always have Arrow types"),
    "categories": ((None,), "read_dictionary= names the columns to keep as dictionaries"),
    "split_row_groups": ((None, "infer", "adaptive"), _BY_BLOCKSIZE),
    "aggregate_files": ((None, True), _BY_BLOCKSIZE),
    "ignore_metadata_file": ((None, False, True), ""),
    "metadata_task_size": ((None,), "the client reads the footers"),
    "parquet_file_extension": ((None,), "give a glob, such as folder/*.parquet"),
    "arrow_to_pandas": ((None,), "partitions are not pandas frames"),
    "open_file_options": ((None,), "storage_options= configures the file system"),
    "dataset": ((None,), "partitioning= says whether folder names are columns"),
    "read": ((None,), "pyarrow's reader is not what reads the files"),
}


def scan_blocksize(blocksize: int | str | None) -> int | None:
    """Returns the `blocksize` of a Scan node for what the user passed."""
    if blocksize is None:
        return WHOLE_FILES
    return None if blocksize in ("auto", "default") else arguments.bytes_or_none(blocksize, "blocksize")


def read_parquet(
    path: Any,
    columns: str | Sequence[str] | None = None,
    filters: Any = None,
    blocksize: int | str | None = "auto",
    device: str = "auto",
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    *,
    fuse: bool = True,
    **options: Any,
) -> DataFrame:
    """A lazy frame of Parquet files, of which only the footers are read now. `options` are those of `read_table`.

    A partition has about `blocksize` bytes once it is decoded, and with None it is one file. With `fuse=False` its
    read, copy and decode are separate tasks.
    """
    check_device(device)
    has_index = options.get("index") is not False
    arguments.take_out("read_parquet", options, _DASK_ARGUMENTS)
    size = scan_blocksize(blocksize)
    filesystem = arguments.filesystem_or_none(filesystem)
    names = None if columns is None else tuple(arguments.names(columns, "columns"))
    predicate = from_filters(filters)
    dataset = open_dataset(
        path, storage_options=storage_options, filesystem=filesystem, columns=names, predicate=predicate, **options
    )
    if predicate is not None:
        check_predicate(predicate, dataset.row_groups.catalog)
    scan = plan.Scan((), dataset, names, predicate, size, device, fuse)
    if names is not None:  # a column that is asked for by name is an ordinary one
        return DataFrame._of(scan)
    if has_index:
        return DataFrame(View.of_source(scan))
    # As in Dask, a stored index that has a name becomes an ordinary column. A range index is not stored.
    ranges = dataset.row_groups.catalog.range_indexes
    return DataFrame._of(scan)[
        [name for name in scan.schema.names if name not in ranges and not is_unnamed_index(name)]
    ]
