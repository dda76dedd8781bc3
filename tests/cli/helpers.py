import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import assert_same

FILES, FILE_ROWS = 8, 500
BY_FILE = ("--blocksize", "1")  # a part for each row group, and so for each file
PATIENCE = 90


@dataclass
class Result:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def failed(self, *phrases, status=1):
        """With one line of error, which comes last, and no line that is not ours."""
        *before, last = self.err.splitlines()
        assert self.status == status, self.err
        assert all(line.startswith("dgpuread: ") and "error:" not in line for line in before), self.err
        assert last.startswith("dgpuread: error: ")
        for phrase in phrases:
            assert str(phrase) in last, last
        return self


def items_table():
    ids = np.arange(FILES * FILE_ROWS)
    return pa.table({"id": ids, "key": ids * 7 % 300, "text": [f"item {i}" for i in ids]})


def names_table():
    return pa.table({"key": np.arange(100, 400), "name": [f"name {i}" for i in range(100, 400)]})


def damage_pages(path):
    """The footer stays sound."""
    data = bytearray(path.read_bytes())
    data[4:200] = b"\xff" * 196
    path.write_bytes(data)


def load(path):
    return json.loads(path.read_text())


def snapshot(folder, pattern="**/*"):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.glob(pattern) if path.is_file()}


def assert_output(folder, expected, ordered=True):
    """The rows, a true manifest, and nothing else."""
    parts = load(folder / "_manifest.json")["parts"]
    assert sorted(os.listdir(folder)) == ["_SUCCESS", "_manifest.json", *(part["path"] for part in parts)]
    for part in parts:
        path = folder / part["path"]
        assert (part["rows"], part["bytes"]) == (pq.read_metadata(path).num_rows, path.stat().st_size)
    assert_same(pq.read_table(folder), expected, ordered)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class Command:
    """`python -m dgpuread` in a process group of its own, as a shell would start it."""

    def __init__(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "dgpuread", *map(str, arguments)],
            env={**os.environ, **(env or {})},
            process_group=0,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def result(self):
        """The pipes close only once the workers have gone too."""
        out, err = self.process.communicate(timeout=PATIENCE)
        return Result(self.process.returncode, out, err)
