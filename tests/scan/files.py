"""Small files for the scan's tests, and a record of the bytes that a scan asks for."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dgpuread as dgr

ROWS, GROUP_ROWS, PAGE_ROWS = 1200, 400, 100


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), path, **options)
    return path


def events():
    """`id` is sorted, `shuffled` is even and scattered, and each row group has a `tag` that the others lack."""
    rows = np.arange(ROWS)
    return pa.table(
        {
            "id": rows,
            "shuffled": 2 * np.random.default_rng(0).permutation(ROWS),
            "tag": [("a", f"m{row // GROUP_ROWS}", "z")[row % 3] for row in rows],
            "note": [None if row % 7 == 0 else f"note {row}" for row in rows],
        }
    )


def write_events(path, **options):
    """Three row groups of four pages, with a page index. Only `tag` has a dictionary."""
    layout = {"row_group_size": GROUP_ROWS, "max_rows_per_page": PAGE_ROWS, "write_page_index": True}
    return write(path, events(), **{**layout, "use_dictionary": ["tag"], **options})


def recorded(paths, columns=None, filters=None, device="cpu", **options):
    """The result of a scan that is given only sizes, and the ranges that it asked for in each stage."""
    contents = {str(path): Path(path).read_bytes() for path in paths}
    scan = dgr.HybridScan({name: len(data) for name, data in contents.items()}, columns, filters, device, **options)
    requests = {}
    while not scan.done:
        requests.setdefault(scan.stage, []).extend(scan.ranges)
        scan.feed([contents[scan.files[file]][offset : offset + size] for file, offset, size in scan.ranges])
    return scan.result(), requests


def chunk_range(path, group, column, file=0):
    """Where pyarrow says that a column chunk lies."""
    metadata = pq.read_metadata(path)
    chunk = metadata.row_group(group).column(metadata.schema.names.index(column))
    return (file, chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size)


def page_range(path, group, column, page):
    """Where a page lies in a chunk whose pages are all of one size, as those of uncompressed PLAIN integers are."""
    file, start, size = chunk_range(path, group, column)
    size, rest = divmod(size, GROUP_ROWS // PAGE_ROWS)
    assert not rest
    return (file, start + page * size, size)


def total_bytes(requests):
    return sum(size for _, _, size in itertools.chain(*requests.values()))
