"""The emulator can fail."""

import subprocess
import sys

import pytest

from tests import emulator


@pytest.mark.skipif(not emulator.active(), reason="compute-sanitizer does this on a GPU")
def test_the_emulator_stops_at_an_overread():
    def run(fault):
        return subprocess.run([sys.executable, "-m", "tests.planted", fault], cwd=emulator.ROOT).returncode

    assert (run("unwritten"), run("overread")) == (0, -11)
