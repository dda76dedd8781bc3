"""The way out of the GPU: reading Parquet and writing it again, the files that result, and downloads to Arrow."""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import dgpuread as dgr
from benchmarks import cudf_peer
from benchmarks.cluster import KEYS
from benchmarks.harness import OURS, Bench, Case, seconds
from benchmarks.scan import check, file_bytes, present

WORKLOADS = ("tpch/lineitem", "weblog", "documents")
CUDF_THREADS = (16, 8, 4)
TMPFS = Path("/dev/shm")


def _files(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.parquet")))


def _timed_write(write: Callable[[], Any], folder: Path) -> float:
    """The seconds that `write` takes to fill `folder`. Removing the last run's files is off the clock."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return seconds(write)[0]


def _time_writes(case: Case, who: str, write: Callable[[], Any], folder: Path, **settings: Any) -> None:
    case.add(who, [_timed_write(write, folder) for _ in range(1 + case.repeats)][1:], **settings)


def _rewrite_with_cudf(files: Sequence[str], folder: Path, threads: int) -> None:
    """Each thread reads a file and writes it again, on a stream of its own."""
    import pylibcudf
    from rmm.pylibrmm.stream import Stream

    io, schema = pylibcudf.io, pq.read_schema(files[0])

    def rewrite(number: int) -> None:
        stream, sink = Stream(), io.SinkInfo([str(folder / f"{number}.parquet")])
        source = io.parquet.ParquetReaderOptions.builder(io.SourceInfo([files[number]])).build()
        table = io.parquet.read_parquet(source, stream=stream).tbl
        metadata = io.types.TableInputMetadata(table)
        for column, field in zip(metadata.column_metadata, schema, strict=True):
            column.set_name(field.name)
            if pa.types.is_decimal(field.type):
                column.set_decimal_precision(field.type.precision)
        options = io.parquet.ParquetWriterOptions.builder(sink, table).metadata(metadata)
        io.parquet.write_parquet(options.compression(io.types.CompressionType.SNAPPY).build(), stream=stream)
        stream.synchronize()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(rewrite, range(len(files))))


def _time_cudf(case: Case, files: Sequence[str], folder: Path) -> None:
    _timed_write(lambda: _rewrite_with_cudf(files, folder, CUDF_THREADS[0]), folder)
    tried = {
        count: _timed_write(lambda n=count: _rewrite_with_cudf(files, folder, n), folder) for count in CUDF_THREADS
    }
    best = min(tried, key=tried.__getitem__)
    _time_writes(case, cudf_peer.NAME, lambda: _rewrite_with_cudf(files, folder, best), folder, threads=best)


def _rewrite_with_pyarrow(files: Sequence[str], folder: Path) -> None:
    folder.mkdir()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda path: pq.write_table(pq.ParquetFile(path).read(), folder / Path(path).name), files))


def time_rewrite(bench: Bench, workload: str, root: Path) -> None:
    files, ours, theirs = bench.files(workload), root / "ours", root / "pyarrow"
    with bench.case("read and write", workload, file_bytes(files)) as case:
        _time_writes(case, OURS, lambda: dgr.read_parquet(files, device=bench.device).to_parquet(ours), ours)
        check(bench, case, dgr.read_table(_files(ours), device=bench.device), files)
        if cudf_peer.load(bench):
            _time_cudf(case, files, root / "cudf")
            case.speedup(cudf_peer.NAME, at_least=2)
    with bench.case("read back", workload) as case:
        _rewrite_with_pyarrow(_files(ours), theirs)
        read = functools.partial(dgr.read_table, device=bench.device)
        case.time_in_turn({OURS: lambda: read(_files(ours)), "pyarrow's files": lambda: read(_files(theirs))})
        case.speedup("pyarrow's files", at_least=1)
        case.goal("x pyarrow's size", file_bytes(_files(ours)) / file_bytes(_files(theirs)), at_most=1.1)


def time_download(bench: Bench) -> None:
    files = bench.files("tpch/lineitem")
    table = dgr.read_table(files, device=bench.device)
    with bench.case("to_arrow", "tpch/lineitem", table.nbytes) as case:
        result = case.time(OURS, table.to_arrow)
        last = pq.read_table(files[-1])
        case.check(result[len(result) - len(last) :], last)
        case.goal("GB/s", table.nbytes / case.record["ms"][OURS] / 1e6, at_least=15)


def _merge_command(bench: Bench, folder: Path, *options: str) -> dict[str, float]:
    """Run `dgpuread merge` in a new process, and return the seconds of each phase in its report."""
    shutil.rmtree(folder, ignore_errors=True)
    report, sides = folder.with_suffix(".json"), [bench.folder(f"tpch/{name}") for name in ("lineitem", "orders")]
    keys = ["--left-on", KEYS["left_on"], "--right-on", KEYS["right_on"]]
    command = ["merge", *sides, *keys, "--device", bench.device, "--output", folder, "--report", report, *options]
    subprocess.run([sys.executable, "-m", "dgpuread", *command], check=True, capture_output=True)
    return json.loads(report.read_text())["phases"]


def time_merge(bench: Bench, folder: Path) -> None:
    """Merge lineitem with orders into a folder: by a frame on this process's threads, and by the command line.

    The command's time is the sum of its report's phases, without the cluster's start. It runs once with a new worker,
    which has yet to load kernels and to get memory from the driver, and then on a cluster that has done the job before.
    """

    def merge() -> None:
        left, right = (
            dgr.read_parquet(bench.files(f"tpch/{name}"), device=bench.device) for name in ("lineitem", "orders")
        )
        left.merge(right, **KEYS).to_parquet(folder)

    def check_rows() -> None:
        written, wanted = _row_count(_files(folder)), _row_count(bench.files("tpch/lineitem"))
        if written != wanted:
            raise AssertionError(f"wrote {written:,} rows of {wanted:,}")

    def add_command(case: Case, who: str, *options: str) -> None:
        phases = _merge_command(bench, folder, *options)
        case.add(who, [sum(phases.values()) - phases["cluster"]], phases=phases)
        check_rows()

    with bench.case("merge and write", "tpch/lineitem") as case:
        _time_writes(case, "a frame on threads", merge, folder)
        check_rows()
        add_command(case, OURS, "--workers", "1")
        with dgr.cluster(1, device=bench.device) as client:
            _timed_write(merge, folder)
            add_command(case, "on a warm cluster", "--scheduler", client.scheduler.address)
        case.goal("s", case.record["ms"][OURS] / 1e3, at_most=1.5)


def _row_count(files: Sequence[str]) -> int:
    return sum(pq.read_metadata(path).num_rows for path in files)


def run(bench: Bench) -> None:
    workloads, parent = present(bench, WORKLOADS), TMPFS if os.access(TMPFS, os.W_OK) else None
    for workload in workloads:
        with tempfile.TemporaryDirectory(dir=parent) as root:
            time_rewrite(bench, workload, Path(root))
    bench.mean_speedup("read and write", cudf_peer.NAME, at_least=3)
    if "tpch/lineitem" in workloads:
        time_download(bench)
        with tempfile.TemporaryDirectory(dir=parent) as root:
            time_merge(bench, Path(root, "merged"))
