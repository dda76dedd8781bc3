"""Where device memory comes from: the driver's stream-ordered pool, behind a cache of free blocks.

When several streams share the pool, it often remaps memory to serve an allocation. That takes a millisecond or two,
during which no other thread can queue a copy. So a freed block is cached here, and reused for a request of about its
size. On a GPU without memory pools, such as a vGPU, the blocks are plain allocations.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections import deque
from contextlib import suppress
from ctypes import byref, c_uint64

from dgpuread.caching import locked_cache
from dgpuread.cuda import driver
from dgpuread.errors import OutOfMemoryError

# For checking kernels: "driver" turns off the cache and the rounding of sizes, and "0" turns off the pool as well.
POOLED = os.environ.get("DGPUREAD_POOL") != "0"
CACHED = POOLED and os.environ.get("DGPUREAD_POOL") != "driver"

SMALLEST_BLOCK_BYTES = 512
SIZE_BITS = 5  # a size is rounded up to this many significant bits, which wastes 3% on average
SIZES_TRIED = 3  # a request may take a cached block of its own rounded size, or of one of the next two

_PINNED_ALLOCATION, _ON_DEVICE, _RELEASE_THRESHOLD = 1, 1, 4

# The addresses of cached blocks, by size. Each access is atomic under the GIL: a lock could deadlock a finalizer.
_free: dict[int, deque[int]] = {}


class ByteCounter:
    """A number of bytes in use, and the highest that it has been."""

    def __init__(self) -> None:
        self.in_use = self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may free memory while this thread holds it

    def change(self, nbytes: int) -> None:
        with self._lock:
            self.in_use += nbytes
            self.peak = max(self.peak, self.in_use)


usage = ByteCounter()  # all the memory that the driver has given us, cached blocks included


class _FreedBlock:
    """A block that a stream may still be using. When this object is dropped, any stream may reuse the block."""

    __slots__ = ("ptr", "size")

    def __init__(self, ptr: int, size: int) -> None:
        self.ptr, self.size = ptr, size

    def __del__(self, exiting=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if exiting():
            return
        if CACHED:
            if self.size not in _free:
                _free.setdefault(self.size, deque())
            _free[self.size].append(self.ptr)
        else:
            _release(self.ptr, self.size)


def give_back(ptr: int, size: int) -> None:
    """Free a block from `take`. It is reused only once every stream that may be using it has been waited for."""
    driver.keep_until_idle(_FreedBlock(ptr, size))


def take(nbytes: int, ceiling: int) -> tuple[int, int]:
    """The address and size of a block for this thread's stream. Evicts cached blocks to stay within `ceiling`."""
    if not CACHED:
        return _new(nbytes)
    size = wanted = _rounded(nbytes)
    for _ in range(SIZES_TRIED):
        if addresses := _free.get(size):
            try:
                return addresses.pop(), size
            except IndexError:  # Another thread took the last one.
                pass
        size = _rounded(size + 1)
    excess = usage.in_use + wanted - ceiling
    if excess > 0 and driver.thread.kept:
        driver.synchronize()  # this moves the blocks that this thread has dropped into the cache
        return take(nbytes, ceiling)
    evict(excess)
    try:
        return _new(wanted)
    except OutOfMemoryError:
        release_unused()
        return _new(wanted)


@driver.stream_scope()
def release_unused() -> None:
    """Give all free memory back to the driver, for other libraries and processes."""
    driver.synchronize()
    evict(sys.maxsize)
    if _uses_pool():
        driver.synchronize()
        driver.call("cuMemPoolTrimTo", _pool(), 0)


def _uses_pool() -> bool:
    return POOLED and driver.device_info().has_memory_pools


def _rounded(nbytes: int) -> int:
    unit = max(SMALLEST_BLOCK_BYTES, (1 << nbytes.bit_length()) >> SIZE_BITS)
    return nbytes + -nbytes % unit


def _new(size: int) -> tuple[int, int]:
    driver.bind()
    if _uses_pool():
        ptr = driver.query("cuMemAllocFromPoolAsync", size, _pool(), driver.STREAM)
    else:
        ptr = driver.query("cuMemAlloc_v2", size)
    usage.change(size)
    return ptr, size


def _release(ptr: int, size: int) -> None:
    usage.change(-size)
    driver.bind()
    if _uses_pool():
        driver.call("cuMemFreeAsync", ptr, driver.STREAM)
    else:
        driver.call("cuMemFree_v2", ptr)


def evict(nbytes: int) -> None:
    """Give back at least `nbytes` of cached blocks, if there are so many. The largest go first, to save calls."""
    if nbytes <= 0:
        return
    for size in sorted(_free, reverse=True):
        with suppress(IndexError):
            while nbytes > 0:
                _release(_free[size].popleft(), size)
                nbytes -= size


@locked_cache()
def _pool() -> int:
    """A pool that keeps what is freed, since memory fresh from the driver costs milliseconds per gigabyte."""
    properties = (ctypes.c_int * 22)(_PINNED_ALLOCATION, 0, _ON_DEVICE, 0)  # CUmemPoolProps
    pool = driver.query("cuMemPoolCreate", properties)
    driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
    return pool
