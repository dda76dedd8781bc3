from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread.decode import allocation, batching, dictionaries, nesting
from dgpuread.parquet.runs import groups_within
from dgpuread.scan import chunk_source
from tests.format.checks import assert_reads_as_pyarrow, read
from tests.format.writer import written
from tests.scan.files import events, write
from tests.support import assert_same


@pytest.mark.parametrize(("others", "batches"), [(0, 4), (1, 4), (2, 2)])
def test_a_read_among_others_takes_fewer_batches(tmp_path, monkeypatch, others, batches):
    path, fetch, fetches = write(tmp_path / "x.parquet", events(), row_group_size=100), chunk_source.fetch, []
    monkeypatch.setattr(batching, "MIN_BATCH_BYTES", 1)
    monkeypatch.setattr(chunk_source, "fetch", lambda *arguments: fetches.append(None) or fetch(*arguments))
    with ExitStack() as stack:
        for _ in range(others):
            stack.enter_context(batching.read_in_progress())
        table = dgr.read_table(path, events().column_names, device="gpu")  # With columns named, no copy starts early.
        assert_same(table, dgr.read_table(path, device="cpu").to_arrow())
    assert len(fetches) == batches


def file_of(columns, **options):
    return written(pa.table(columns), **options)


@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize("entries_at_once", [1, 10**6])
def test_each_dictionary_has_its_values_once_in_order_of_first_use(monkeypatch, use_dictionary, entries_at_once):
    monkeypatch.setattr(batching, "MIN_BATCH_BYTES", 1)
    monkeypatch.setattr(dictionaries, "MAX_ENTRIES_AT_ONCE", entries_at_once)
    draws = np.random.default_rng(0).integers(0, 90, 2500).tolist()
    columns = {
        "short": [str(n) if n % 7 else None for n in draws],
        "same_as_short": [str(n) if n % 7 else None for n in draws],
        "empty_and_long": ["x" * 3 * n for n in draws],
        "unique": [f"row {row}" for row in range(len(draws))],
        "all_null": pa.nulls(len(draws), pa.string()),
    }
    file = file_of(columns, row_group_size=300, use_dictionary=use_dictionary)
    found = read(file, "gpu", read_dictionary=list(columns))
    for name, expected in zip(columns, pa.table(columns).columns, strict=True):
        assert found[name].to_pylist() == expected.to_pylist()
        assert found[name].chunk(0).dictionary == expected.drop_null().unique()


@pytest.mark.parametrize("bytes_at_once", [1, 10**6])
def test_lists_of_items_of_every_width_lose_the_entries_of_empty_lists(monkeypatch, bytes_at_once):
    monkeypatch.setattr(nesting, "MAX_COMPACTED_BYTES", bytes_at_once)
    rng = np.random.default_rng(0)

    def lists(item, dtype):
        rows = [[item() if rng.random() < 0.9 else None for _ in range(n)] for n in rng.integers(0, 4, 700)]
        return pa.array([row if rng.random() < 0.9 else None for row in rows], pa.list_(dtype))

    columns = {f"bytes{n}": lists(lambda n=n: rng.bytes(n), pa.binary(n)) for n in (1, 2, 3, 4, 8, 9, 12, 16, 328)}
    columns["strings"] = lists(lambda: rng.bytes(rng.integers(5)), pa.binary())
    columns["nulls"] = lists(lambda: None, pa.null())
    assert_reads_as_pyarrow(file_of(columns, row_group_size=400), "gpu")


def test_the_small_columns_of_a_wide_read_share_allocations_of_bounded_size(monkeypatch):
    monkeypatch.setattr(allocation, "SHARED_ALLOCATION_BYTES", 16 * allocation.ALIGNMENT_BYTES)
    columns = {f"c{i}": [str(i) * 3, None, ""] if i % 2 else [i, None, -i] for i in range(64)}
    table = dgr.read_table(file_of(columns), device="gpu")
    assert_same(table, pa.table(columns))
    assert len({id((column.offsets or column.data).owner) for column in table.column_data}) == 4


@pytest.mark.parametrize(
    ("sizes", "groups"),
    [([], []), ([3, 3, 9, 1], [[3, 3], [9], [1]]), ([9, 9, 2, 4], [[9], [9], [2, 4]])],
)
def test_groups_stay_within_their_limit_or_have_one_member(sizes, groups):
    assert [sizes[group] for group in groups_within(sizes, 6)] == groups
