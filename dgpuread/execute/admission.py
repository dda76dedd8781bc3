"""Lets only as many tasks of a process work at a time as its device memory is planned for.

Dask's thread pool has a thread for each core, however large the partitions are. Everything here belongs to one process,
so a worker that dies takes no permit with it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from dgpuread import cuda
from dgpuread.plan.strategy import SMALL_MEMORY_BYTES, planned_memory
from dgpuread.table.dispatch import resolve_device

# More tasks than this at once only take memory: each keeps the GPU, or pyarrow's own threads, busy.
CONCURRENT_TASKS = 4
LEAVING_SHARE = 1 / 4  # of the device memory, for the partitions that are being written or downloaded

_permits = threading.Semaphore(CONCURRENT_TASKS)
_taking_all_permits = threading.Lock()
_small_memory_permits = threading.Semaphore(CONCURRENT_TASKS // 2)
_leaving_sizes: list[int] = []
_has_left = threading.Condition()


def _memory() -> int:
    return min(cuda.budget.capacity(), planned_memory("gpu"))


def permit() -> AbstractContextManager[object]:
    """A task holds one from its first step until it has made room for its result."""
    return _permits


@contextmanager
def all_permits() -> Iterator[None]:
    with _taking_all_permits, ExitStack() as held:
        for _ in range(CONCURRENT_TASKS):
            held.enter_context(_permits)
        yield


def room_for_steps(device: str) -> AbstractContextManager[object]:
    """In a small memory a join's partitions are twice as large, so half as many tasks run their steps at a time.

    The others meanwhile spill, which takes little memory and does not need the GIL.
    """
    is_small = resolve_device(device) == "gpu" and _memory() < SMALL_MEMORY_BYTES
    return _small_memory_permits if is_small else nullcontext()


@contextmanager
def room_to_leave(nbytes: int) -> Iterator[None]:
    """Waits until a partition of this size may be kept on the GPU while it is written or downloaded. One always may."""
    limit = _memory() * LEAVING_SHARE
    with _has_left:
        _has_left.wait_for(lambda: not _leaving_sizes or sum(_leaving_sizes) + nbytes <= limit)
        _leaving_sizes.append(nbytes)
    try:
        yield
    finally:
        with _has_left:
            _leaving_sizes.remove(nbytes)
            _has_left.notify_all()
