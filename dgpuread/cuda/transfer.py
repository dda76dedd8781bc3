"""Copies between NumPy arrays and device buffers, and pinned host memory.

These carry page tables, counts and results. File bytes take the faster road in `dgpuread.io`.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dgpuread.cuda import driver
from dgpuread.cuda.kernels import Module, blocks_for
from dgpuread.cuda.memory import Buffer, empty

KERNELS = Module("cuda/transfer.cu")
ARENA_BYTES = 2 << 20
_PORTABLE = 1


def pinned_empty(nbytes: int) -> np.ndarray:
    """Uninitialised page-locked bytes, freed with the last view of them. Pinning is slow, so reuse them."""
    driver.bind()
    address = driver.query("cuMemHostAlloc", max(1, int(nbytes)), _PORTABLE)
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    weakref.finalize(memory, _free_pinned, address).atexit = False
    return np.ctypeslib.as_array(memory)


def _free_pinned(address: int) -> None:
    driver.bind()
    driver.call("cuMemFreeHost", address)


class _Arena:
    """One thread's pinned scratch. Space is handed out in order, and comes back when its stream has drained."""

    def __init__(self) -> None:
        try:
            self.memory = _idle_arenas.pop()
        except IndexError:
            self.memory = pinned_empty(ARENA_BYTES)
        weakref.finalize(self, _idle_arenas.append, self.memory)
        self.address = self.memory.ctypes.data
        self.bytes = self.memory.data.cast("B")  # copying through it keeps the GIL, which NumPy would give up
        self.used = 0
        self.waits = driver.thread.waits

    def take(self, nbytes: int) -> int:
        if self.waits == driver.thread.waits and self.used + nbytes > ARENA_BYTES:
            driver.synchronize()
        if self.waits != driver.thread.waits:
            self.used, self.waits = 0, driver.thread.waits
        start = self.used
        self.used += -(-nbytes // 16) * 16
        return start


_idle_arenas: list[np.ndarray] = []  # of threads that have ended
_local = threading.local()


def _arena() -> _Arena:
    if not hasattr(_local, "arena"):
        _local.arena = _Arena()
    return _local.arena


def upload(array: np.ndarray, target: Buffer | None = None) -> Buffer:
    """Copy `array` to the start of `target`, by default a new buffer. The array may change once this returns."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    target = empty(len(data)) if target is None else target
    destination, arena = target.view(0, len(data)).ptr, _arena()
    if len(data) <= ARENA_BYTES:  # by a kernel: the copy engine would first finish the file bytes that it has queued
        start, threads = arena.take(len(data)), KERNELS.constant("THREADS")
        arena.bytes[start : start + len(data)] = data.data
        grid = blocks_for(len(data), threads * KERNELS.constant("THREAD_BYTES"))
        KERNELS.launch("copy_from_host", grid, threads, arena.address + start, destination, len(data))
        return target
    for done in range(0, len(data), ARENA_BYTES):
        piece = data[done : done + ARENA_BYTES]
        start = arena.take(len(piece))
        arena.memory[start : start + len(piece)] = piece
        driver.call("cuMemcpyHtoDAsync_v2", destination + done, arena.address + start, len(piece), driver.STREAM)
    return target


def download(buffer: Buffer, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """The contents of `buffer`, once this thread's stream has finished with it."""
    return download_all([buffer])[0].view(dtype)


def download_all(buffers: Sequence[Buffer]) -> list[np.ndarray]:
    """The bytes of each buffer. Small ones share a single wait."""
    starts = [0, *itertools.accumulate(buffer.nbytes for buffer in buffers)]
    if starts[-1] > ARENA_BYTES:
        results = [np.empty(buffer.nbytes, np.uint8) for buffer in buffers]
        for buffer, result in zip(buffers, results, strict=True):
            if buffer.nbytes:
                driver.call("cuMemcpyDtoH_v2_ptds", result.ctypes.data, buffer.ptr, buffer.nbytes)
        return results
    arena = _arena()
    base = arena.take(starts[-1])
    for buffer, start in zip(buffers, starts, strict=False):
        if buffer.nbytes:
            driver.call("cuMemcpyDtoHAsync_v2", arena.address + base + start, buffer.ptr, buffer.nbytes, driver.STREAM)
    driver.synchronize()
    return [np.frombuffer(bytearray(arena.bytes[base + a : base + b]), np.uint8) for a, b in itertools.pairwise(starts)]
