"""Filtered reads of all of lineitem's columns, beside cuDF's, on a sorted column and on a scattered one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dgpuread as dgr
from benchmarks import cudf_peer
from benchmarks.harness import OURS, Bench, Case, without_views

WORKLOADS = ("tpch/lineitem", "lineitem-pyarrow")  # with a page index, and without
COLUMNS = {"sorted": "l_orderkey", "scattered": "l_partkey"}  # both are spread evenly from 1 up
SHARES = (0.001, 0.02, 0.5)


def run(bench: Bench) -> None:
    for workload in bench.chosen(WORKLOADS):
        files = bench.files(workload)
        for order, column in COLUMNS.items():
            highest = _highest(files, column)
            for share in SHARES:
                with bench.case(f"keep {100 * share:g}% {order}", workload) as case:
                    _below(bench, case, files, column, 1 + round(share * highest))
        _keeping_everything(bench, workload, files)
    bench.mean_speedup("keep", cudf_peer.NAME, at_least=2)


def _highest(files: list[str], column: str) -> int:
    footers = [pq.read_metadata(file) for file in files]
    index = footers[0].schema.names.index(column)
    return max(f.row_group(group).column(index).statistics.max for f in footers for group in range(f.num_row_groups))


def _below(bench: Bench, case: Case, files: list[str], column: str, limit: int) -> None:
    filters = [(column, "<", limit)]
    table = case.time(OURS, lambda: dgr.read_table(files, filters=filters, device=bench.device))
    rows, stats = table.num_rows, table.scan_stats
    case.note(rows=rows, MB=stats.bytes_read / 1e6, groups_skipped=stats.row_groups_skipped, pages=stats.pages_skipped)
    del table
    if plc := cudf_peer.load(bench):
        peer_rows = cudf_peer.time_read(case, files, _cudf_filter(plc, column, limit))
        if peer_rows != rows:
            raise AssertionError(f"cuDF kept {peer_rows:,} rows, and dgpuread {rows:,}")
    for file in {"none": [], "sample": files[:1], "all": files}[bench.check]:
        expected = _whole(file).filter(pc.field(column) < limit)
        found = dgr.read_table(file, filters=filters, device=bench.device).to_arrow()
        case.check(found.cast(without_views(found.schema)), expected)


@functools.lru_cache(maxsize=1)
def _whole(file: str) -> pa.Table:
    return pq.read_table(file, schema=without_views(pq.read_schema(file)))


def _cudf_filter(plc: Any, column: str, limit: int) -> Callable[[Any], None]:
    tree = plc.expressions
    value = plc.Scalar.from_py(limit, plc.DataType(plc.TypeId.INT64))
    operands = tree.ColumnNameReference(column), tree.Literal(value)
    less = tree.Operation(tree.ASTOperator.LESS, *operands)
    return lambda options: options.set_filter(less)


def _keeping_everything(bench: Bench, workload: str, files: list[str]) -> None:
    """Statistics can prove the first filter. The second has to be evaluated on every row."""
    key = dgr.col(COLUMNS["scattered"])
    for name, filters in {"all, by statistics": key > 0, "all, row by row": key * 2 > 0}.items():
        with bench.case(name, workload) as case:
            case.time("plain", lambda: len(dgr.read_table(files, device=bench.device)))
            case.time(OURS, lambda filters=filters: len(dgr.read_table(files, filters=filters, device=bench.device)))
            case.goal("x plain", case.record["ms"][OURS] / case.record["ms"]["plain"], at_most=1.15)
