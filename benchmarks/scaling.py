"""Ten times the files, or ten times the columns, should take at most eleven times as long."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa

import dgpuread as dgr
from benchmarks import scan
from benchmarks.harness import Bench

COLUMNS_FOR_EACH_SCALE, WIDE_ROWS = 100, 100
OPERATIONS = {"dropna": dgr.DataFrame.dropna, "fillna": lambda frame: frame.fillna(0), "sum": dgr.DataFrame.sum}


def _compare(bench: Bench, name: str, workload: str, small: list[str], large: list[str]) -> None:
    with bench.case(name, workload) as case:
        case.time("1x", lambda: dgr.read_table(small, device=bench.device))
        scan.check(bench, case, case.time("10x", lambda: dgr.read_table(large, device=bench.device)), large)
        case.goal("x the time", case.record["ms"]["10x"] / case.record["ms"]["1x"], at_most=11)


def _compare_widths(bench: Bench, name: str, operation: Callable[[dgr.DataFrame], dgr.DataFrame]) -> None:
    """The planner's work grows with the columns, so this runs on the CPU path whatever the benchmark's device."""
    narrow = round(COLUMNS_FOR_EACH_SCALE * bench.scale) or 1
    with bench.case(f"{name} of ten times the columns", f"{narrow} columns") as case:
        for who, count in ("1x", narrow), ("10x", 10 * narrow):
            values = np.random.default_rng(0).random((count, WIDE_ROWS))
            table = pa.table({f"c{number}": column for number, column in enumerate(values)})
            case.time(who, lambda table=table: operation(dgr.from_arrow(table, device="cpu")).compute())
        case.goal("x the time", case.record["ms"]["10x"] / case.record["ms"]["1x"], at_most=11)


def run(bench: Bench) -> None:
    for workload in scan.present(bench, ["small-files"]):
        files = bench.files(workload)
        tenth = len(files) // 10
        _compare(bench, "ten times the files", workload, files[:tenth], files[: 10 * tenth])
    for workload in scan.present(bench, ["columns-1000"]):
        _compare(bench, "ten times the columns", workload, bench.files("columns-100"), bench.files(workload))
    for name in bench.chosen(OPERATIONS):
        _compare_widths(bench, name, OPERATIONS[name])
