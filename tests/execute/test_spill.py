"""Tables that leave device memory for the host and the disk, with no cluster."""

import dataclasses
import errno
import gc
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed.diskutils import WorkSpace

import dgpuread as dgr
from dgpuread import cuda
from dgpuread.cuda import blocks
from dgpuread.execute import spill
from dgpuread.execute.shuffle import concatenated, make_buckets
from dgpuread.ops.rows.partition import partition
from dgpuread.table.shards import Shard
from dgpuread.write import parts as write_parts
from tests.support import FLAT_TYPES, NESTED_TYPES, assert_same, random_table

TABLE_BYTES, SPILLED_BYTES = 20 * 4096, 20 * (48 + 4096)


def numbers(seed):
    """Random bits, which do not compress."""
    return pa.table({"k": np.frombuffer(np.random.default_rng(seed).bytes(TABLE_BYTES), np.int64)})


def waiting(count):
    return [spill.spillable(dgr.Table.from_arrow(numbers(start), "gpu")) for start in range(count)]


@pytest.fixture(autouse=True)
def limits(tmp_path, monkeypatch):
    """Room for two tables on the device and three on the host. Returns a function that lists the spill files."""
    gc.collect()
    monkeypatch.setattr(spill, "limits", spill.Limits())
    monkeypatch.setattr(spill, "_on_device", spill.Tier())
    monkeypatch.setattr(spill, "_on_host", spill.Tier())
    spill.spilled_bytes.clear()
    settings = {spill.DEVICE_LIMIT_SETTING: "200kB", spill.HOST_LIMIT_SETTING: "250kB", "temporary-directory": tmp_path}
    with dask.config.set(settings):
        yield lambda: list(tmp_path.glob("*/dgpuread-spill-*/*"))


def test_a_worker_spills_straight_into_its_folder(tmp_path):
    """A folder of ours inside it would be gone by exit, when Dask logs an error for each that it cannot remove."""
    spill.limits.folder = str(tmp_path)
    tables = waiting(8)
    assert [path.is_file() for path in tmp_path.iterdir()] == [True] * 3
    assert_same(tables[0], numbers(0))
    tables.clear()
    assert not list(tmp_path.iterdir())


def test_tables_go_to_the_host_and_then_to_disk_and_leave_nothing_behind(limits):
    before = cuda.budget.in_use
    tables = waiting(8)
    assert cuda.budget.in_use - before == 2 * TABLE_BYTES
    assert spill.spilled_bytes == {"host": 6 * SPILLED_BYTES, "disk": 3 * SPILLED_BYTES}
    assert [path.stat().st_mode & 0o077 for path in limits()] == [0] * 3
    for start in [*range(8)] * 2:
        assert_same(tables[start], numbers(start))
        assert cuda.budget.in_use - before <= 2 * TABLE_BYTES
    assert spill.spilled_bytes["host"] == 8 * SPILLED_BYTES  # each was copied out only once
    tables.clear()
    assert (cuda.budget.in_use, spill._on_host.usage.in_use, limits()) == (before, 0, [])


@pytest.mark.parametrize("is_full", [False, True])
def test_every_type_survives_even_when_the_device_has_no_room_to_pack(memory_limit, is_full):
    source = random_table([*FLAT_TYPES, *NESTED_TYPES], 40)
    value = spill.spillable({"parts": [(dgr.Table.from_arrow(source[:rows], "gpu"), None) for rows in (40, 0, 3)]})
    if is_full:
        memory_limit(20_000)  # enough for the list of buffers
    spill.spill_all()
    cuda.budget.limit = None
    spill.restore(value)
    for (table, _), rows in zip(value["parts"], (40, 0, 3), strict=True):
        assert_same(table, source[:rows])


def test_a_table_comes_back_with_little_more_room_than_its_own(memory_limit):
    [table] = waiting(1)
    spill.spill_all()
    memory_limit(TABLE_BYTES + 10_000)
    assert_same(table, numbers(0))


def test_a_table_comes_back_when_another_library_holds_the_rest_of_the_gpu(monkeypatch):
    def take_what_is_left(nbytes, ceiling):
        if cuda.budget.in_use - before > 1.5 * TABLE_BYTES:
            raise dgr.OutOfMemoryError("the driver has no more")
        return take(nbytes, ceiling)

    [table] = waiting(1)
    spill.spill_all()
    before, take = cuda.budget.in_use, blocks.take
    monkeypatch.setattr(blocks, "take", take_what_is_left)
    assert_same(table, numbers(0))


def test_waiting_tables_make_way_for_a_table_that_is_cut_into_shards(memory_limit):
    tables = waiting(2)
    table = dgr.Table.from_arrow(numbers(2), "gpu")
    memory_limit(5 * TABLE_BYTES // 2)
    [buckets] = make_buckets(table, [partition, ["k"], 8]).places
    assert [type(bucket) for bucket in buckets.values()] == [Shard] * 8
    assert list(map(spill.has_spilled, tables)) == [True, False]


def test_spilled_shards_come_back_together_when_a_plain_table_is_among_them(monkeypatch):
    table = dgr.Table.from_arrow(numbers(0), "gpu")
    parts = partition(table, ["k"], 8)
    expected = pa.concat_tables(part.to_arrow() for part in [*parts[:3], table, *parts[3:]])
    parts = spill.spillable(parts)
    spill.spill_all()
    uploads, upload = [], spill._upload
    monkeypatch.setattr(spill, "_upload", lambda arrays: uploads.append(len(arrays)) or upload(arrays))
    assert_same(concatenated([*parts[:3], table, *parts[3:]]), expected)
    assert uploads == [8]


def test_tables_that_share_an_allocation_count_for_all_of_it_until_the_last_has_gone():
    whole = dgr.Table.from_arrow(pa.table({"k": np.arange(20_000)}), "gpu")
    [column] = whole.column_data
    part = dgr.Table.from_columns({"k": dataclasses.replace(column, length=10, data=column.data.view(0, 80))})
    whole, part = spill.spillable([whole, part])
    assert spill._on_device.usage.in_use == 160_000
    del whole, column
    waiting(1)
    assert spill.has_spilled(part)
    assert part["k"].to_arrow().to_pylist() == list(range(10))


def test_a_spilled_table_is_described_and_pickled_without_device_memory():
    [table] = waiting(1)
    spill.spill_all()
    cuda.budget.reset_peak()
    assert (len(table), table.nbytes, table.column_names, table.device) == (10_240, TABLE_BYTES, ["k"], "gpu")
    pickled = pickle.dumps(table)
    assert cuda.budget.peak == cuda.budget.in_use
    assert_same(pickle.loads(pickled), numbers(0))
    assert type(dataclasses.replace(table, schema=table.schema)) is type(pickle.loads(pickled)) is dgr.Table


def test_a_table_that_another_thread_spills_stays_alive_for_kernels_already_queued():
    [table] = waiting(1)
    with cuda.stream_scope():
        copy = cuda.copy(table.column_data[0].data)
        other = threading.Thread(target=cuda.stream_scope()(spill.spill_all))
        other.start()
        other.join()
        assert np.array_equal(cuda.download(copy, np.int64), numbers(0)["k"])


def test_tables_that_were_concatenated_can_be_spilled_again_within_the_same_task():
    tables = waiting(4)
    with cuda.stream_scope():
        result = concatenated(tables)
        before = cuda.budget.in_use
        spill.spill_all()
        assert before - cuda.budget.in_use >= 2 * TABLE_BYTES
    assert_same(result, pa.concat_tables(map(numbers, range(4))))


def test_a_full_disk_is_an_error_that_names_the_setting_and_loses_no_table(limits, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    tables = waiting(5)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="temporary-directory"):
        patch.setattr(spill.SpilledBytes, "_stored", full)
        spill.spill_all()
    assert not limits()
    for start, table in enumerate(tables):
        assert_same(table, numbers(start))


def test_threads_that_are_first_to_reach_the_disk_together_lose_no_table(monkeypatch):
    def slowly(*arguments, **options):
        time.sleep(0.1)
        return new_work_dir(*arguments, **options)

    new_work_dir = WorkSpace.new_work_dir
    monkeypatch.setattr(WorkSpace, "new_work_dir", slowly)
    with dask.config.set({spill.HOST_LIMIT_SETTING: 1, spill.DEVICE_LIMIT_SETTING: 1}), ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(waiting, [1] * 3))
    for [table] in tables:
        assert_same(table, numbers(0))


def test_a_spill_file_that_was_cut_short_is_an_error(limits):
    tables = waiting(6)
    limits()[0].write_bytes(b"short")
    with pytest.raises(OSError, match="cut short"):
        tables[0].to_arrow()


def test_a_slow_write_on_many_threads_keeps_few_partitions_on_the_device(tmp_path, monkeypatch):
    def slowly(table, *arguments):
        writing.append(table.nbytes)
        time.sleep(0.2)
        most.append(sum(writing))
        writing.pop()
        return write_file(table, *arguments)

    writing, most, write_file, source = [], [], write_parts.write_file, pa.concat_tables(map(numbers, range(16)))
    pq.write_table(source, tmp_path / "k.parquet", row_group_size=len(source) // 16, use_dictionary=False)
    monkeypatch.setattr(write_parts, "write_file", slowly)
    frame = dgr.read_parquet(tmp_path / "k.parquet", blocksize=1, device="gpu")
    with dask.config.set({"num_workers": 16, spill.MEMORY_SETTING: 14 * TABLE_BYTES}):
        frame.to_parquet(tmp_path / "out")
    assert 2 * TABLE_BYTES <= max(most) <= 14 * TABLE_BYTES / 4
    assert dgr.read_table(tmp_path / "out", device="cpu").to_arrow().equals(source)
