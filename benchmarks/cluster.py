"""On a cluster with one GPU: `persist` beside `read_table`, and joins and a sort on one worker and on two.

With `--all-gpus` it gives the scaling table instead: a scan, the joins and the sort on 1, 2, 4, ... of the host's GPUs.
Choose a `--scale` of about 10 for each GPU then, within what one GPU and the host's memory can hold.
"""

from __future__ import annotations

import functools
import importlib.util
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from distributed import Client, wait

import dgpuread as dgr
from benchmarks.harness import CLOSE_RACE_REPEATS, OURS, Bench, Case, without_views
from dgpuread.cuda.driver import visible_gpus
from dgpuread.execute import exchange
from dgpuread.execute.transport import IPC_SETTING
from dgpuread.ops.rows.hashing import hash_rows

KEYS = {"left_on": "l_orderkey", "right_on": "o_orderkey"}
SORT_KEY = "l_partkey"
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that it spreads the keys over all 64 bits and loses none
TWO_WORKERS = [  # a label, the protocol, whether CUDA IPC is allowed, and the target against one worker's time
    ("2, default", None, True, 1.15),
    ("2, ucx", "ucx", True, 1.3),
    ("2, ucx, no IPC", "ucx", False, 1.3),
    ("2, tcp, no IPC", "tcp", False, None),
    ("2, tls, no IPC", "tls", False, None),
]
TCP_TARGET_MS = {"broadcast join": 140, "shuffled join": 205, "sort": 220}  # for each unit of the scale


def _words(column: pa.Array) -> np.ndarray:
    """64 bits for each value. Text gives its length and the sum of its bytes, modulo 256."""
    if pa.types.is_decimal(column.type):
        return np.frombuffer(column.buffers()[1], np.uint64)[2 * column.offset :: 2][: len(column)]
    if pa.types.is_primitive(column.type):
        return column.view(pa.type_for_alias(f"uint{column.type.bit_width}")).to_numpy().astype(np.uint64)
    text = column.cast(pa.large_binary())
    offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
    totals = np.add.reduceat(np.frombuffer(text.buffers()[2], np.uint8)[: offsets[-1]], offsets[:-1], dtype=np.uint8)
    return totals.astype(np.uint64) << np.uint64(32) | pc.binary_length(text).to_numpy().astype(np.uint64)


def _batch_checksums(batch: pa.RecordBatch) -> dict[str, int]:
    row = (_words(batch["l_orderkey"]) * np.uint64(8) + _words(batch["l_linenumber"])) * MULTIPLIER
    row = row ^ row >> np.uint64(29) | np.uint64(1)
    return {"rows": len(batch), **{name: int(_words(batch[name]) @ row) for name in batch.column_names}}


def checksums(table: pa.Table) -> dict[str, int]:
    """For each column, a sum over the rows, in any order, that ties each value to its line item."""
    with ThreadPoolExecutor(4) as pool:
        return _total(pool.map(_batch_checksums, filter(len, table.to_batches(1 << 19))))


def _total(parts: Any) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return {name: value % 2**64 for name, value in total.items()}


def expected_checksums(bench: Bench) -> dict[str, int]:
    """The checksums of pyarrow's join, which is done for one file of lineitem at a time."""

    def read(paths: list[str], **options: Any) -> pa.Table:
        return pq.read_table(paths, schema=without_views(pq.read_schema(paths[0])), **options)

    order_files = bench.files("tpch/orders")

    def of_file(path: str) -> dict[str, int]:
        items = read([path])
        low, high = pc.min_max(items["l_orderkey"]).values()
        orders = read(order_files, filters=[("o_orderkey", ">=", low), ("o_orderkey", "<=", high)])
        return checksums(items.join(orders, "l_orderkey", "o_orderkey", "inner", coalesce_keys=False))

    with ThreadPoolExecutor(8) as pool:
        return _total(pool.map(of_file, bench.files("tpch/lineitem")))


def _partition_checksums(table: dgr.Table) -> dict[str, int]:
    return checksums(table.to_arrow())


def _persisted(client: Client, repeats: int, make: Any) -> tuple[list[float], Any]:
    """The times of warm runs, and the last result. Each starts on empty workers, or Dask would reuse the one before."""
    runs, frame = [], None
    for _ in range(1 + repeats):
        frame = None
        while any(client.has_what().values()):
            time.sleep(0.01)
        start = time.perf_counter()
        frame = make().persist()
        futures = wait(frame).done
        runs.append(time.perf_counter() - start)
        for future in futures:
            if future.status == "error":
                raise future.exception()
        del futures, future
    return runs[1:], frame


def _read(bench: Bench, name: str) -> dgr.DataFrame:
    return dgr.read_parquet(bench.folder(f"tpch/{name}"), device=bench.device)


def _joined(bench: Bench, broadcast: bool) -> dgr.DataFrame:
    return _read(bench, "lineitem").merge(_read(bench, "orders"), **KEYS, broadcast=broadcast)


JOBS: dict[str, Callable[[Bench], dgr.DataFrame]] = {
    "broadcast join": functools.partial(_joined, broadcast=True),
    "shuffled join": functools.partial(_joined, broadcast=False),
    "sort": lambda bench: _read(bench, "lineitem").sort_values(SORT_KEY),
}


class Fingerprint(NamedTuple):
    """Enough of a result to compare it with another, however the rows are divided into partitions."""

    rows: int
    row_hashes: int  # the sum of a hash of each whole row
    is_sorted: bool  # by SORT_KEY
    key_range: tuple[int, ...]  # the first and the last key, if there are rows

    @classmethod
    def of(cls, table: dgr.Table) -> Fingerprint:
        hashes = dgr.Column("hash", hash_rows(table.column_data)).to_arrow().to_numpy()
        keys = table[SORT_KEY].to_arrow().to_numpy()
        ends = (int(keys[0]), int(keys[-1])) if len(keys) else ()
        return cls(len(table), int(hashes.sum(dtype=np.uint64)), bool((keys[:-1] <= keys[1:]).all()), ends)

    @classmethod
    def of_all(cls, parts: Sequence[Fingerprint]) -> Fingerprint:
        ends = [key for part in parts for key in part.key_range]
        is_sorted = all(part.is_sorted for part in parts) and ends == sorted(ends)
        return cls(sum(part.rows for part in parts), sum(part.row_hashes for part in parts) % 2**64, is_sorted, ())


def _size(*folders: Path) -> int:
    return sum(path.stat().st_size for folder in folders for path in folder.glob("*.parquet"))


def time_persist(client: Client, bench: Bench, workload: str) -> None:
    folder = bench.folder(workload)
    with bench.case("persist", workload, _size(folder)) as case:
        case.time("read_table", lambda: dgr.read_table(folder, device=bench.device))
        runs, frame = _persisted(client, bench.repeats, lambda: dgr.read_parquet(folder, device=bench.device))
        case.add(OURS, runs)
        case.note(partitions=frame.npartitions)
        case.goal("x read_table's time", case.record["ms"][OURS] / case.record["ms"]["read_table"], at_most=1.3)


class Comparison:
    """Times jobs on one cluster after another. The first, which has one worker, gives the reference for the rest."""

    def __init__(self, bench: Bench, jobs: Mapping[str, Callable[[Bench], dgr.DataFrame]] = JOBS) -> None:
        self.bench, self.jobs = bench, jobs
        self.reference: dict[str, tuple[float, Fingerprint | None]] = {}

    def time(self, client: Client, label: str, at_most: float | None = None, protocol: str | None = None) -> None:
        for job in self.jobs:
            with self.bench.case(job, label) as case:
                self._time(client, job, case, at_most, protocol)

    def _time(self, client: Client, job: str, case: Case, at_most: float | None, protocol: str | None) -> None:
        bench = self.bench
        client.run(exchange.reset_figures)
        # Encrypting the tables takes seconds, while the paths on the device differ by little.
        repeats = {"tls": 1, "tcp": bench.repeats}.get(protocol, CLOSE_RACE_REPEATS * bench.repeats)
        runs, frame = _persisted(client, repeats, lambda: self.jobs[job](bench))
        case.add(OURS, runs)
        moved: Counter[str] = Counter()
        for figures in client.run(exchange.figures).values():
            moved.update({f"{path}_gb": nbytes for path, nbytes in figures["received_bytes"].items()})
            moved.update({f"spilled_to_{place}_gb": nbytes for place, nbytes in figures["spilled_bytes"].items()})
        case.note(partitions=frame.npartitions, **{name: n / (1 + len(runs)) / 1e9 for name, n in moved.items()})
        futures, found = client.futures_of(frame), None
        if bench.check != "none":
            found = Fingerprint.of_all(client.gather(client.map(Fingerprint.of, futures)))
            case.record["checked_rows"] = found.rows
        if job not in self.reference:
            self.reference[job] = case.record["ms"][OURS], found
            if bench.check == "all" and "join" in job:
                sums = _total(client.gather(client.map(_partition_checksums, futures)))
                if wrong := [name for name, value in expected_checksums(bench).items() if sums.get(name) != value]:
                    raise AssertionError(f"these columns differ from pyarrow's join: {wrong}")
        reference_ms, expected = self.reference[job]
        if found and expected and (found[:2] != expected[:2] or (job == "sort" and not found.is_sorted)):
            raise AssertionError(f"the result is {found}, and one worker's is {expected}")
        ratio = case.record["ms"][OURS] / reference_ms
        if at_most:
            case.goal("x one worker's time", ratio, at_most=at_most)
        else:
            case.note(speedup=1 / ratio)
        if protocol == "tcp":
            case.goal("ms", case.record["ms"][OURS], at_most=TCP_TARGET_MS[job] * bench.scale)


def _may_use_ucx() -> bool:
    """UCX listens on every interface, so it is measured only where there is nothing but loopback (`unshare -n`)."""
    interfaces = [name for name, status in psutil.net_if_stats().items() if status.isup]
    return interfaces == ["lo"] and importlib.util.find_spec("distributed_ucxx") is not None


def _print_scaling_table(bench: Bench) -> None:
    gpus = visible_gpus()
    counts = sorted({*(2**power for power in range(len(gpus).bit_length())), len(gpus)})
    comparison = Comparison(bench, {"scan": functools.partial(_read, name="lineitem"), **JOBS})
    for count in counts:
        with dgr.cluster(gpus=gpus[:count]) as client:
            comparison.time(client, f"{count} GPU(s)")
    rows = [row for row in bench.records if row["suite"] == bench.suite and "error" not in row]
    cells = {(row["case"], row["workload"]): f"{row['ms'][OURS]:.0f} ({row['notes']['speedup']:.2f}x)" for row in rows}
    print(f"\n| GPUs | {' | '.join(f'{job}, ms' for job in comparison.jobs)} |")
    print("|---" * (1 + len(comparison.jobs)) + "|")
    for count in counts:
        print(f"| {count} | {' | '.join(cells.get((job, f'{count} GPU(s)'), 'failed') for job in comparison.jobs)} |")


def run(bench: Bench) -> None:
    if bench.all_gpus:
        _print_scaling_table(bench)
        return
    comparison = Comparison(bench, JOBS if bench.chosen(["tpch"]) else {})
    place: dict[str, Any] = {"device": bench.device, "gpus": visible_gpus()[:1] if bench.device == "gpu" else None}
    with dgr.cluster(1, **place) as client:
        for workload in bench.chosen(["tpch/lineitem", "lineitem-pyarrow", "lineitem-duckdb", "small-files", "weblog"]):
            time_persist(client, bench, workload)
        comparison.time(client, "1 worker")
    for label, protocol, use_ipc, at_most in TWO_WORKERS if bench.device == "gpu" else TWO_WORKERS[:1]:
        if comparison.jobs and (protocol != "ucx" or _may_use_ucx()):
            with dask.config.set({IPC_SETTING: use_ipc}), dgr.cluster(2, protocol=protocol, **place) as client:
                comparison.time(client, label, at_most, protocol)
