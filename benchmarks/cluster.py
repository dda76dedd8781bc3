"""On a cluster: `persist` beside `read_table`, and the join of lineitem with orders on one worker and on two."""

from __future__ import annotations

import functools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from distributed import Client, wait

import dgpuread as dgr
from benchmarks.harness import OURS, Bench, without_views

KEYS = {"left_on": "l_orderkey", "right_on": "o_orderkey"}
ODD = np.uint64(0x9E3779B97F4A7C15)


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
    row = (_words(batch["l_orderkey"]) * np.uint64(8) + _words(batch["l_linenumber"])) * ODD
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
    """Of pyarrow's join, a file of lineitem at a time."""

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


def _persisted(client: Client, bench: Bench, make: Any) -> tuple[list[float], Any]:
    """The times of warm runs, and the last result. Each starts on empty workers, or Dask would reuse the one before."""
    runs, frame = [], None
    for _ in range(1 + bench.repeats):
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


def _joined(bench: Bench, **options: Any) -> dgr.DataFrame:
    items, orders = (
        dgr.read_parquet(bench.folder(f"tpch/{name}"), device=bench.device) for name in ("lineitem", "orders")
    )
    return items.merge(orders, **KEYS, **options)


def _size(*folders: Path) -> int:
    return sum(path.stat().st_size for folder in folders for path in folder.glob("*.parquet"))


def time_persist(client: Client, bench: Bench, workload: str) -> None:
    folder = bench.folder(workload)
    with bench.case("persist", workload, _size(folder)) as case:
        case.time("read_table", lambda: dgr.read_table(folder, device=bench.device))
        runs, frame = _persisted(client, bench, lambda: dgr.read_parquet(folder, device=bench.device))
        case.add(OURS, runs)
        case.note(partitions=frame.npartitions)
        case.goal("x read_table's time", case.record["ms"][OURS] / case.record["ms"]["read_table"], at_most=1.25)


def time_join(client: Client, bench: Bench, expected: Any, broadcast: bool | None) -> None:
    name = f"{'join' if broadcast is None else 'shuffle'}, {len(client.nthreads())} worker(s)"
    with bench.case(name, "tpch", _size(bench.folder("tpch/lineitem"), bench.folder("tpch/orders"))) as case:
        runs, frame = _persisted(client, bench, lambda: _joined(bench, broadcast=broadcast))
        case.add(OURS, runs)
        case.note(partitions=frame.npartitions, holders=sum(map(bool, client.has_what().values())))
        if bench.check != "none":
            found = _total(client.gather(client.map(_partition_checksums, client.futures_of(frame))))
            if wrong := [name for name, value in expected().items() if found.get(name) != value]:
                raise AssertionError(f"these columns differ from pyarrow's join: {wrong}")
            case.record["checked_rows"] = found["rows"]
            case.note(rows_equal_to_pyarrow=found["rows"])


def run(bench: Bench) -> None:
    expected = functools.cache(lambda: expected_checksums(bench))
    joins = bool(bench.chosen(["tpch"]))
    with dgr.cluster(1, device=bench.device) as client:
        for workload in bench.chosen(["tpch/lineitem", "lineitem-pyarrow", "lineitem-duckdb", "small-files", "weblog"]):
            time_persist(client, bench, workload)
        if joins:
            time_join(client, bench, expected, None)
    if joins:
        with dgr.cluster(2, device=bench.device) as client:
            time_join(client, bench, expected, None)
            time_join(client, bench, expected, False)
