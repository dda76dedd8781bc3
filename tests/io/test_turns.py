"""Scans start one at a time, and the longest first."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from dgpuread.execute import lower
from dgpuread.io import turns


def start():
    with turns.turn_to_start():
        return threading.get_ident()


def test_the_next_scan_starts_when_a_turn_ends(monkeypatch):
    monkeypatch.setattr(turns, "MAX_WAIT_SECONDS", 30)
    with ThreadPoolExecutor(1) as thread, turns.turn_to_start():
        following = thread.submit(start)
        with pytest.raises(TimeoutError):
            following.result(0.05)
        turns.end_turn()
        assert following.result(10) != threading.get_ident()


def test_a_slow_start_holds_no_other_scan_up():
    with ThreadPoolExecutor(1) as thread, turns.turn_to_start():
        assert thread.submit(start).result(10) != threading.get_ident()
    assert not turns._turn.locked()


def test_a_small_table_and_the_remainder_of_a_large_one_give_way(tmp_path, monkeypatch, gpu):
    rows = []
    monkeypatch.setattr(lower, "giving_way", lambda piece: rows.append(piece.num_rows) or turns.giving_way(piece))
    for name, count in {"a1": 50, "a2": 50, "a3": 20, "b": 5}.items():
        pq.write_table(pa.table({"k": range(count)}), tmp_path / f"{name}.parquet")
    large, small = (dgr.read_parquet(tmp_path / name, blocksize=None, device="gpu") for name in ("a*", "b*"))
    assert len(dgr.concat([large, small]).compute()) == 125
    assert sorted(rows) == [5, 20]
