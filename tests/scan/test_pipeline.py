from contextlib import ExitStack

import pytest

import dgpuread as dgr
from dgpuread.scan import pipeline
from tests.scan.files import events, write
from tests.support import assert_same


@pytest.mark.parametrize(("others", "batches"), [(0, 4), (1, 4), (2, 2)])
def test_a_read_among_others_takes_fewer_batches(tmp_path, monkeypatch, others, batches):
    path, fetch, fetches = write(tmp_path / "x.parquet", events(), row_group_size=100), pipeline.fetch, []
    monkeypatch.setattr(pipeline, "SMALLEST_BATCH", 1)
    monkeypatch.setattr(pipeline, "fetch", lambda *arguments: fetches.append(None) or fetch(*arguments))
    with ExitStack() as stack:
        for _ in range(others):
            stack.enter_context(pipeline.under_way())
        assert_same(dgr.read_table(path, device="gpu"), dgr.read_table(path, device="cpu").to_arrow())
    assert len(fetches) == batches
