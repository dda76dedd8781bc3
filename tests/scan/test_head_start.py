"""The copy that begins before the footers are parsed."""

import gc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from dgpuread import cuda
from dgpuread.decode import batching
from dgpuread.io.fetch import Fetch

ROWS = 600


def table_of(first):
    numbers = np.arange(first, first + ROWS)
    return pa.table({"n": numbers, "s": [f"text {n}" if n % 7 else None for n in numbers]})


@pytest.fixture
def files(tmp_path):
    """Bloom filters and page indexes leave gaps between the chunks of one file and those of the next."""
    paths = [tmp_path / f"{number}.parquet" for number in range(6)]
    for number, path in enumerate(paths):
        pq.write_table(table_of(number * ROWS), path, row_group_size=ROWS // 3, write_page_index=True)
    return paths


@pytest.fixture
def fetched(monkeypatch):
    """The size of each copy to the device so far."""
    sizes, start = [], Fetch.__init__

    def counted(self, sources, ranges, padding):
        sizes.append(int(ranges["size"].sum()))
        start(self, sources, ranges, padding)

    monkeypatch.setattr(Fetch, "__init__", counted)
    return sizes


def size_of(files):
    return sum(path.stat().st_size for path in files)


def test_a_small_read_copies_its_files_once(files, fetched):
    assert dgr.read_table(files, device="gpu").to_arrow() == pq.read_table(files)
    assert fetched == [size_of(files)]


@pytest.mark.parametrize("count", [1, 6])
def test_a_read_of_several_batches_goes_on_where_the_early_bytes_end(files, fetched, monkeypatch, count):
    monkeypatch.setattr(batching, "MIN_BATCH_BYTES", first_batch := size_of(files[:count]) * 2 // 5)
    table = dgr.read_table(files[:count], device="gpu")
    assert table.to_arrow() == pq.read_table(files[:count])
    assert fetched[0] == first_batch and 0 < sum(fetched[1:]) < 0.7 * size_of(files[:count])


def test_early_bytes_that_hold_no_whole_chunk_are_left_unused(files, fetched, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", 500)
    assert dgr.read_table(files[0], device="gpu").to_arrow() == pq.read_table(files[0])
    assert fetched[0] == 500 and len(fetched) == 7


def test_files_of_two_schemas_each_get_their_own_bytes(files):
    pq.write_table(table_of(0).select(["s", "n"]), files[1])
    expected = pa.concat_tables([pq.read_table(path, columns=["n", "s"]) for path in files])
    assert dgr.read_table(files, device="gpu").to_arrow() == expected


@pytest.mark.parametrize(
    "options", [{"columns": ["n"]}, {"filters": [("n", "<", 9)]}, {"nrows": 5}, {"row_groups": [1]}]
)
def test_a_read_of_a_part_copies_only_that_part(files, fetched, options):
    dgr.read_table(files, device="gpu", **options)
    assert 0 < sum(fetched) < size_of(files) / 2


def test_a_read_that_fails_while_it_is_planned_keeps_no_memory(files, fetched):
    gc.collect()
    before = cuda.budget.in_use
    with pytest.raises(dgr.SchemaError) as _error:  # Its traceback keeps the frames of the read alive.
        dgr.read_table(files, device="gpu", read_dictionary=["absent"])
    assert fetched and cuda.budget.in_use == before
