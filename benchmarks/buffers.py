"""The same scan from files that the caller holds in host memory, pageable or pinned."""

from __future__ import annotations

import numpy as np

from benchmarks import cudf_peer, scan
from benchmarks.harness import Bench
from dgpuread import cuda
from dgpuread.io.sources import RANGE, Sources, open_sources

GOALS = {"pageable": 5, "pinned": 2}
CUDF_READERS = (16, 4, 1)  # fewer than for files, as it takes half a second over pageable buffers


def whole(sources: Sources) -> np.ndarray:
    """A range for all of each source."""
    ranges = np.zeros(len(sources), RANGE)
    ranges["source"], ranges["size"] = np.arange(len(sources)), sources.sizes
    return ranges


def load(files: list[str], memory: np.ndarray) -> list[np.ndarray]:
    """The files' contents, as views of `memory`."""
    sources = open_sources(files)
    return np.split(sources.read(whole(sources), memory), np.cumsum(sources.sizes)[:-1])


def run(bench: Bench) -> None:
    files = {workload: bench.files(workload) for workload in scan.present(bench, scan.LARGE_FILES)}
    largest = max(map(scan.file_bytes, files.values()), default=0)
    for kind in GOALS if bench.device == "gpu" else ["pageable"]:
        memory = cuda.pinned_empty(largest) if kind == "pinned" else np.empty(largest, np.uint8)
        for workload, paths in files.items():
            with bench.case(f"{kind} buffers", workload, scan.file_bytes(paths)) as case:
                scan.time_readers(bench, case, load(paths, memory), paths, readers=CUDF_READERS)
                case.speedup(cudf_peer.NAME, GOALS[kind])
