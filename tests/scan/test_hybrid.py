import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import dgpuread as dgr
from dgpuread import col
from tests.scan.files import events, write_events
from tests.support import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "multifile_hybrid_scan.py"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("hybrid") / "x.parquet")


def test_the_caller_can_watch_each_step_and_reuse_one_buffer(path, device):
    data = np.fromfile(path, np.uint8)
    scan = dgr.HybridScan({"x": len(data)}, None, (col("id") < 650) & (col("tag") == "m1"), device, steps=2)
    buffer, seen = np.empty_like(data), []
    while not scan.done:
        seen.append((scan.stage, scan.row_groups))
        parts = [data[offset : offset + size] for _, offset, size in scan.ranges]
        scan.feed(np.concatenate(parts, out=buffer[: sum(map(len, parts))]))
        buffer[:] = 0
    assert seen[:3] == [("footers", None), ("footers", None), ("dictionaries", [(0, 0), (0, 1)])]
    assert seen[-1] == ("payload_columns", [(0, 1)])
    assert (scan.stage, scan.ranges, scan.scan_stats.row_groups_skipped) == (None, [], 2)
    assert_same(scan.result(), events().take(np.arange(400, 650, 3)))


def test_skipping_a_stage_only_means_less_pruning(path, device):
    scan = dgr.HybridScan(path, None, (col("id") < 650) & (col("tag") == "m1"), device)
    while not scan.done:
        scan.step() if scan.stage.endswith(("footers", "columns")) else scan.skip()
    assert (scan.scan_stats.row_groups_read, scan.scan_stats.pages_skipped) == (2, 0)
    assert_same(scan.result(), events().take(np.arange(400, 650, 3)))


def test_the_wrong_buffers_are_refused_and_the_step_can_be_taken_again(path):
    scan = dgr.HybridScan(path, device="cpu")
    with pytest.raises(ValueError, match="1 ranges were asked for, and 2 buffers"):
        scan.feed([b"", b""])
    with pytest.raises(ValueError, match="has 3 bytes, where 8"):
        scan.feed([b"abc"])
    with pytest.raises(TypeError, match="not paths"):
        scan.feed([str(path)])
    with pytest.raises(ValueError, match="cannot be skipped"):
        scan.skip()
    assert_same(scan.result(), events())
    with pytest.raises(RuntimeError, match="has finished"):
        scan.step()


def test_a_scan_that_has_only_sizes_opens_nothing(path):
    with pytest.raises(RuntimeError, match="only names and sizes"):
        dgr.HybridScan({path: path.stat().st_size}).result()


def test_a_scan_stays_failed(path):
    scan = dgr.HybridScan(path, ["nope"])
    with pytest.raises(dgr.SchemaError):
        scan.result()
    with pytest.raises(RuntimeError, match="has failed"):
        scan.result()


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ("--device cpu", "8,000"),
        ("--device gpu --input buffers --steps 1 --where id<100", "100"),
        ("--device gpu --input pinned --steps 2 --where id%1000==7", "8"),
    ],
)
def test_the_example_reads_its_own_sample_files(monkeypatch, capsys, arguments, rows):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--sample-rows", "1000", "--repeats", "1", *arguments.split()])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert f" {rows} from 8 files" in capsys.readouterr().out
