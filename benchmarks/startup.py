"""From the start of a process to its first table: on the first run ever, and with the kernels cached."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

from benchmarks import scan
from benchmarks.harness import OURS, Bench

SCRIPT = "import sys, time, dgpuread; dgpuread.read_table(sys.argv[1], device=sys.argv[2]); print(time.time())"


def _first_table(path: str, device: str, cache: str) -> float:
    environment = {**os.environ, "DGPUREAD_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache too
    start = time.time()
    return float(subprocess.check_output([sys.executable, "-c", SCRIPT, path, device], env=environment)) - start


def run(bench: Bench) -> None:
    for workload in scan.present(bench, ["tpch/lineitem"]):
        path = bench.files(workload)[0]
        with tempfile.TemporaryDirectory() as cache:
            for name, limit in ("first run ever", 10), ("kernels cached", 2):
                with bench.case(name, workload) as case:
                    elapsed = _first_table(path, bench.device, cache)
                    case.add(OURS, [elapsed])
                    case.goal("s", elapsed, at_most=limit)
