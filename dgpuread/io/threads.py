"""How many threads a process reads with, and how much memory it pins for them."""

from __future__ import annotations

import functools
import os
from concurrent.futures import ThreadPoolExecutor

from dgpuread.io.native import Threads

THREADS = 12  # enough to fill a PCIe 5 link from the page cache
SLOTS = 4  # with fewer, threads wait for the copy engine to come round to their streams
SLOT_BYTES = 1 << 20  # stays in the processor's cache between the read and the copy
SMALLEST_SLOT = 64 << 10
REQUESTS = 32  # to remote storage, at once
DOWNLOADS = 4  # fetches from remote storage, at once

_current: list[Threads] = []


def configure(threads: int | None = None, pinned_memory: int | str | None = None, workers: int = 1) -> None:
    """Give this process its share of a host's I/O threads and pinned memory, which `workers` processes divide.

    The host's totals default to DGPUREAD_IO_THREADS and DGPUREAD_PINNED_MEMORY. Without those, three cores in four
    read, at most 12 for a process, and each pins 4 MiB. Fetches under way finish on the threads that they have.
    """
    total = _setting(threads, "DGPUREAD_IO_THREADS")
    budget = _setting(pinned_memory, "DGPUREAD_PINNED_MEMORY")
    cores = len(os.sched_getaffinity(0))
    count = max(1, total // workers) if total else min(THREADS, max(2, cores * 3 // 4 // workers))
    slot_bytes = SLOT_BYTES
    if budget:
        share = budget // workers // SLOTS
        if share < SMALLEST_SLOT:
            raise ValueError(f"pinned memory must be at least {SLOTS * SMALLEST_SLOT:,} bytes for each worker")
        count = min(count, share // SMALLEST_SLOT)
        slot_bytes = min(SLOT_BYTES, share // count // SMALLEST_SLOT * SMALLEST_SLOT)
    _current[:] = [Threads(count, SLOTS, slot_bytes)]


def _setting(given: int | str | None, variable: str) -> int | None:
    value = (os.environ.get(variable) or None) if given is None else given
    if isinstance(value, str):
        from dask.utils import parse_bytes

        try:
            value = parse_bytes(value)
        except ValueError:
            raise ValueError(f"{variable} must be a number, not {value!r}") from None
    if value is not None and value < 1:
        raise ValueError(f"{variable} must be positive, not {value}")
    return value


def native() -> Threads:
    """The threads that read local files and buffers."""
    if not _current:
        configure()
    return _current[0]


@functools.cache
def requests() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS, "dgpuread-request")


@functools.cache
def downloads() -> ThreadPoolExecutor:
    """Apart from `requests`, since a download waits for its requests."""
    return ThreadPoolExecutor(DOWNLOADS, "dgpuread-download")


def _replace_inherited_threads() -> None:
    _current[:] = [Threads(old.count, old.slots, old.slot_bytes) for old in _current]
    requests.cache_clear()
    downloads.cache_clear()


os.register_at_fork(after_in_child=_replace_inherited_threads)
