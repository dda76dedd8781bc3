"""The emulator can fail, and the product says what to do where there is no GPU."""

import subprocess
import sys

import pytest

from tests import emulator


@pytest.mark.skipif(not emulator.active(), reason="compute-sanitizer does this on a GPU")
def test_the_emulator_stops_at_an_overread():
    def run(fault):
        return subprocess.run([sys.executable, "-m", "tests.planted", fault], cwd=emulator.ROOT).returncode

    assert (run("unwritten"), run("overread")) == (0, -11)


def test_with_no_gpu_auto_takes_the_cpu_and_gpu_says_why_not():
    script = """
import logging, pyarrow, dgpuread
logging.basicConfig(level="INFO")
table = pyarrow.table({"a": [1]})
print([dgpuread.Table.from_arrow(table).device for _ in range(2)])
dgpuread.Table.from_arrow(table, "gpu")
"""
    environment = emulator.environment_without_gpu()
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "['cpu', 'cpu']\n"
    assert result.stderr.count("using the CPU, because") == 1
    assert "DeviceError" in result.stderr.splitlines()[-1]
    assert "NVIDIA driver" in result.stderr.splitlines()[-1]
