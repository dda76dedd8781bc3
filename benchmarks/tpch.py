"""Ten TPC-H queries, from the Parquet files to the answer in host memory, beside DuckDB on all the cores."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import dask
import pyarrow as pa

import dgpuread as dgr
from benchmarks.harness import OURS, Bench
from examples.tpch import queries

DUCKDB = "DuckDB"
TARGET = 3


def answer(number: int, folder: Path, device: str) -> pa.Table:
    """Lists the files, reads the footers and plans anew, so that nothing is kept from one run to the next."""
    return queries.QUERIES[number](queries.reader(folder, device=device)).to_arrow()


def run(bench: Bench) -> None:
    folder = bench.folder("tpch")
    names = {f"Q{number}": number for number in queries.QUERIES}
    chosen = bench.chosen(names) or (list(names) if bench.chosen(["tpch"]) else [])
    peer: dict[str, Any] = {}  # DuckDB's times and answer for each query, taken once

    def measure(scheduler: str) -> None:
        for name in chosen:
            with bench.case(f"{scheduler} {name}", "tpch") as case:
                found = case.time(OURS, functools.partial(answer, names[name], folder, bench.device))
                if not bench.peer("duckdb"):
                    continue
                from examples.tpch import reference

                if name not in peer:
                    query = functools.partial(reference.answer, reference.connect(folder), names[name])
                    peer[name] = case.time(DUCKDB, query), case.record["runs"][DUCKDB]["ms"]
                wanted, times = peer[name]
                case.add(DUCKDB, [ms / 1e3 for ms in times])
                reference.check(found, wanted)
        bench.mean_speedup(scheduler, DUCKDB, at_least=TARGET)

    if chosen:
        with dask.config.set(scheduler="threads"):
            measure("threads")
        with dgr.cluster(1, device=bench.device):
            measure("cluster")
