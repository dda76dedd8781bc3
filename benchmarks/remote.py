"""Reads from a store that takes 30 ms to answer, beside pyarrow's own S3 client with `pre_buffer=True`."""

from __future__ import annotations

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

import dgpuread as dgr
from benchmarks import scan, server
from benchmarks.harness import OURS, Bench

LATENCY = 0.03
FILES = {"tpch/lineitem": 2, "small-files": 24}
SOME_COLUMNS = ["l_orderkey", "l_extendedprice", "l_shipdate"]
REGION = "us-east-1"


@contextmanager
def _serving(root: Path) -> Iterator[str]:
    """In a process of its own, so that it does not share the GIL with one of the two readers."""
    command = [sys.executable, "-P", server.__file__, str(root), str(LATENCY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def _ours(endpoint: str, keys: list[str], columns: list[str] | None, device: str) -> dgr.Table:
    if not importlib.util.find_spec("s3fs"):
        return dgr.read_table([f"{endpoint}/{key}" for key in keys], columns, device=device)
    options = {"anon": True, "endpoint_url": endpoint, "client_kwargs": {"region_name": REGION}}
    return dgr.read_table([f"s3://{key}" for key in keys], columns, device=device, storage_options=options)


def run(bench: Bench) -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with _serving(bench.data) as endpoint:
        for workload in scan.present(bench, list(FILES)):
            files = bench.files(workload)[: FILES[workload]]
            keys = [os.path.relpath(path, bench.data) for path in files]
            for name, columns in ("all columns", None), ("three columns", SOME_COLUMNS):
                with bench.case(name, workload, None if columns else scan.file_bytes(files)) as case:
                    table = case.time(OURS, functools.partial(_ours, endpoint, keys, columns, bench.device))
                    if bench.peer("pyarrow"):
                        store = pa.fs.S3FileSystem(anonymous=True, endpoint_override=endpoint, region=REGION)
                        options = {"columns": columns, "filesystem": store, "pre_buffer": True, "partitioning": None}
                        expected = case.time("pyarrow", functools.partial(pq.read_table, keys, **options))
                        case.speedup("pyarrow", 1)
                        if bench.check != "none":
                            case.check(table, expected)
