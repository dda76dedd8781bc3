"""Ten times the files, or ten times the columns, should take at most eleven times as long."""

from __future__ import annotations

import dgpuread as dgr
from benchmarks import scan
from benchmarks.harness import Bench


def _compare(bench: Bench, name: str, workload: str, small: list[str], large: list[str]) -> None:
    with bench.case(name, workload) as case:
        case.time("1x", lambda: dgr.read_table(small, device=bench.device))
        scan.check(bench, case, case.time("10x", lambda: dgr.read_table(large, device=bench.device)), large)
        case.goal("x the time", case.record["ms"]["10x"] / case.record["ms"]["1x"], at_most=11)


def run(bench: Bench) -> None:
    for workload in scan.present(bench, ["small-files"]):
        files = bench.files(workload)
        tenth = len(files) // 10
        _compare(bench, "ten times the files", workload, files[:tenth], files[: 10 * tenth])
    for workload in scan.present(bench, ["columns-1000"]):
        _compare(bench, "ten times the columns", workload, bench.files("columns-100"), bench.files(workload))
