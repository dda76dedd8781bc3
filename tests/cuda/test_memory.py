import contextlib
import gc
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import dgpuread as dgr
from dgpuread import cuda
from dgpuread.cuda import blocks, driver, memory


@pytest.fixture
def cache(monkeypatch):
    if not blocks.POOLED:
        pytest.skip("needs the memory pool")
    gc.collect()
    cuda.release_unused()
    monkeypatch.setattr(blocks, "CACHED", True)
    yield
    cuda.release_unused()


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@cuda.stream_scope()
def address_of_new(nbytes):
    return cuda.fill(cuda.empty(nbytes), 0).ptr


def test_a_block_is_reused_for_a_size_close_to_its_own(cache):
    first = address_of_new(1_000_000)
    assert on_another_thread(lambda: address_of_new(950_000)) == first
    assert address_of_new(500_000) != first


@pytest.mark.parametrize(
    ("limit_gb", "reserved_gb", "ceiling_gb"), [(None, 0, 11), (None, 15, 15), (None, 40, 20), (12, 40, 12)]
)
def test_cached_blocks_may_double_the_peak_only_in_reserved_memory(monkeypatch, limit_gb, reserved_gb, ceiling_gb):
    monkeypatch.setattr(memory, "SPARE_BYTES", 0)
    budget = memory.Budget()
    budget.peak, budget.limit, budget.reserved_bytes = 10 << 30, limit_gb and limit_gb << 30, reserved_gb << 30
    assert budget.ceiling() == ceiling_gb << 30


def drop_at_work(holder):
    holder.clear()


def drop_as_a_profiler_would(holder):
    on_another_thread(holder.clear)


def drop_in_another_workers_collection(holder):
    cycle = [holder.pop()]
    cycle.append(cycle)
    del cycle
    on_another_thread(cuda.stream_scope()(gc.collect))


@pytest.mark.parametrize("drop", [drop_at_work, drop_as_a_profiler_would, drop_in_another_workers_collection])
def test_memory_that_a_stream_may_be_using_is_not_reused_whoever_drops_it(cache, drop):
    with cuda.stream_scope():
        holder = [cuda.fill(cuda.empty(4096), 7)]
        address, copy = holder[0].ptr, cuda.copy(holder[0])
        drop(holder)
        assert on_another_thread(lambda: address_of_new(4096)) != address
        assert (cuda.download(copy) == 7).all()
        assert cuda.empty(4096).ptr == address


@pytest.mark.parametrize("block", [contextlib.nullcontext, cuda.stream_scope], ids=["operations", "one task"])
def test_what_was_dropped_gives_way_under_a_budget(cache, memory_limit, block):
    cuda.budget.reset_peak()
    before = blocks.usage.in_use
    memory_limit(20 << 20)
    with block():
        for mebibytes in (1, 2, 3, 5, 8, 12, 16):
            address_of_new(mebibytes << 20)
    assert 16 << 20 <= blocks.usage.peak - before <= 20 << 20


def test_a_thread_whose_stream_is_idle_holds_back_no_memory(cache):
    holder = [cuda.stream_scope()(cuda.zeros)(4096)]
    address = holder[0].ptr
    with cuda.stream_scope():
        drop_as_a_profiler_would(holder)
        assert on_another_thread(lambda: address_of_new(4096)) == address


@pytest.mark.parametrize("size", [1, 15, 16, 17, 2049, 3 << 20])
@pytest.mark.parametrize("start", [0, 3])
def test_an_upload_fills_its_place_and_no_more(gpu, size, start):
    data = np.random.default_rng(0).integers(1, 256, size, np.uint8)
    target = cuda.zeros(size + 48 - size % 16)
    cuda.upload(data, target.view(start))
    assert np.array_equal(cuda.download(target), np.pad(data, (start, target.nbytes - start - size)))


def test_memory_past_the_budget_is_refused_and_comes_back_when_dropped(gpu, memory_limit):
    memory_limit(1000)
    view = cuda.empty(600).view(10, 10)
    with pytest.raises(dgr.OutOfMemoryError, match="600 bytes"):
        cuda.empty(600)
    del view
    assert cuda.empty(1000).nbytes == 1000


def test_a_gpu_without_memory_pools_gets_plain_allocations(cache, monkeypatch):
    info, call, calls = replace(driver.device_info(), has_memory_pools=False), driver.call, []
    with monkeypatch.context() as patch:
        patch.setattr(driver, "device_info", lambda: info)
        patch.setattr(driver, "call", lambda name, *arguments: calls.append(name) or call(name, *arguments))
        with cuda.stream_scope():
            assert (cuda.download(cuda.fill(cuda.empty(5000), 7)) == 7).all()
        cuda.release_unused()
    assert {"cuMemAlloc_v2", "cuMemFree_v2"} <= set(calls)
    assert not [name for name in calls if "Pool" in name or name == "cuMemFreeAsync"]


@pytest.mark.unsanitized
def test_a_child_forked_after_planning_is_told_to_use_spawn():
    script = """
import os, pyarrow, dgpuread
dgpuread.cuda.device_info()
if os.fork():
    os.wait()
else:
    dgpuread.Table.from_arrow(pyarrow.table({"a": [1]}), "gpu")
"""
    command = [sys.executable, "-c", f"import dgpuread.cuda{script}"]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "DeviceError" in last_line
    assert 'multiprocessing_context="spawn"' in last_line
