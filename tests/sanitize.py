"""Run the kernel tests under each of compute-sanitizer's tools, with no pool and with allocations of exact size.

It fails on any report, on a kernel that a tool never saw, and on a planted fault that goes unnoticed.
This file is also the pytest plugin that picks each process's share of the tests.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import launches

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# The fault in planted.py that each tool must find.
PLANTED = {"memcheck": "overread", "racecheck": "race", "initcheck": "unwritten"}
PACKAGES = ("cuda", "table", "decode", "format", "expr", "ops", "encode", "interop", "scan")
FOLDERS = [f"tests/{name}" for name in PACKAGES if (Path(__file__).parent / name).is_dir()]
# These tests run with all their parameter sets, whatever --cases says.
EVERY_CASE = re.compile("tests/decode/codecs/|three_rows_a_side|heavy_duplicates|medians_of_each_type")
REPORT_EXIT_STATUS = 86


def pytest_addoption(parser):
    parser.addoption("--share", nargs=3, type=int, help="this process's number, how many there are, and --cases")
    parser.addoption("--tool")


def pytest_configure(config):
    from dgpuread.io import fetch

    if config.getoption("tool") == "initcheck":  # It does not see batched copies, so copy as on an older driver.
        fetch.driver_calls()[-1] = 0


def pytest_collection_modifyitems(config, items):
    number, processes, cases = config.getoption("share")
    on_gpu = [
        item
        for item in items
        if getattr(getattr(item, "callspec", None), "params", {}).get("device") != "cpu"
        and "memory_limit" not in item.fixturenames
        and not (item.get_closest_marker("real_gpu") or item.get_closest_marker("unsanitized"))
    ]
    tests = [list(group) for _, group in itertools.groupby(on_gpu, lambda item: (item.path, item.originalname))]
    strides = [1 if EVERY_CASE.search(test[0].nodeid) else -(-len(test) // cases) for test in tests]
    chosen = [item for test, stride in zip(tests, strides, strict=True) for item in test[::-1][::stride]]
    items[:] = chosen[number::processes]


def sanitize(tool, arguments, log_folder=""):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", str(REPORT_EXIT_STATUS), "--print-limit", "50"]
    command += ["--show-backtrace", "device"]  # Host backtraces would keep Python's frames and buffers alive.
    if tool == "initcheck":  # While several threads have kernels queued, it misses writes to new allocations.
        command += ["--force-blocking-launches"]
    command += ["--target-processes", "application-only", sys.executable, "-m", *arguments]
    environment = {**os.environ, "DGPUREAD_POOL": "0", launches.VARIABLE: str(log_folder)}
    return subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def main():
    parser = argparse.ArgumentParser("python -m tests.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--cases", type=int, default=1, help="at most this many parameter sets of most tests")
    parser.add_argument("--processes", type=int, default=max(1, os.cpu_count() // len(TOOLS)), help="for each tool")
    options, pytest_options = parser.parse_known_args()
    start = time.monotonic()

    def check_share(tool, number, folder):
        share = [f"--tool={tool}", "--share", str(number), str(options.processes), str(options.cases)]
        # With a line for each test, a report appears beside the test that caused it.
        result = sanitize(tool, ["pytest", *FOLDERS, "-v", "-p", "tests.sanitize", *share, *pytest_options], folder)
        summary = result.stdout if result.returncode else " ".join(result.stdout.splitlines()[-2:])
        print(f"{tool}, share {number}, after {time.monotonic() - start:.0f} s: {summary}", flush=True)
        return f"{tool} failed" if result.returncode else None

    def check_planted(tool):
        noticed = sanitize(tool, ["tests.planted", PLANTED[tool]])
        found = "planted.cu" in noticed.stdout and noticed.returncode
        print(f"{tool} {'found' if found else 'missed'} the planted fault", flush=True)
        return None if found else f"{tool} missed the planted fault:\n{noticed.stdout}"

    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(len(TOOLS) * (options.processes + 1)) as pool:
        folders = {tool: Path(tempfile.mkdtemp(dir=root)) for tool in options.tools}
        checks = [pool.submit(check_planted, tool) for tool in options.tools if tool in PLANTED]
        checks += [pool.submit(check_share, t, n, folders[t]) for t in folders for n in range(options.processes)]
        failures = {check.result() for check in checks} - {None}
        for tool, folder in folders.items():
            if missed := launches.never_launched(folder):
                failures.add(f"{tool} never saw {', '.join(missed)}")
    if failures:
        sys.exit("\n".join(sorted(failures)))
    print(f"{', '.join(options.tools)}: no report, and every kernel was launched")


if __name__ == "__main__":
    main()
