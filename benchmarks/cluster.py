"""What Dask adds: `read_parquet(...).persist()` on a warm cluster of one worker, beside `read_table`."""

from __future__ import annotations

import functools
import time
from typing import Any

import distributed

import dgpuread as dgr
from benchmarks import scan
from benchmarks.harness import Bench, seconds
from dgpuread.cuda import memory


def _persist(files: list[str], device: str) -> Any:
    frame = dgr.read_parquet(files, device=device).persist()
    futures = distributed.futures_of(frame)
    distributed.wait(futures)
    for future in futures:
        if future.status != "finished":
            raise future.exception()
    return frame


def _time_once(client: Any, files: list[str], device: str) -> tuple[float, int]:
    """The same frame has the same keys, so a run starts only when the worker has dropped the last one's tables."""
    deadline = time.monotonic() + 10
    while any(client.has_what().values()):
        if time.monotonic() > deadline:
            raise TimeoutError("the worker still holds the last run's tables")
        time.sleep(0.02)
    elapsed, frame = seconds(lambda: _persist(files, device))
    return elapsed, frame.npartitions


def run(bench: Bench) -> None:
    with dgr.cluster(n_workers=1, device=bench.device) as client:
        for workload in scan.present(bench, scan.HEADLINE):
            files = bench.files(workload)
            with bench.case("persist", workload, scan.file_bytes(files)) as case:
                case.time("read_table", functools.partial(dgr.read_table, files, device=bench.device))
                if bench.device == "gpu":
                    memory.release_unused()
                runs = [_time_once(client, files, bench.device) for _ in range(1 + bench.repeats)][1:]
                case.add("persist", [elapsed for elapsed, _ in runs], partitions=runs[0][1])
                case.goal("x the time", case.record["ms"]["persist"] / case.record["ms"]["read_table"], at_most=1.25)
