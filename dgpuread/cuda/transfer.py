"""Copies between NumPy arrays and device buffers, and pinned host memory.

Small copies go through a pinned arena of the calling thread. Large downloads go through pinned staging buffers on
native threads, which can convert the elements on the way. Large uploads at the link's speed are in `dgpuread.io`.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from dgpuread.cuda import driver
from dgpuread.cuda._download import ConversionKind, Downloader
from dgpuread.cuda.kernels import Module, blocks_for
from dgpuread.cuda.memory import Buffer, empty

KERNELS = Module("cuda/transfer.cu")
ARENA_BYTES = 2 << 20  # of pinned memory for each thread
DOWNLOAD_THREADS = 12  # enough to fill fresh host memory about as fast as it can be filled
STAGING_BYTES = 1 << 20  # small enough to stay in the processor's cache between the copy and the conversion
_PORTABLE = 1  # CU_MEMHOSTALLOC_PORTABLE
_MEMORY_TYPE = 2  # CU_POINTER_ATTRIBUTE_MEMORY_TYPE
_DOWNLOAD_FUNCTIONS = (  # the members of struct DownloadDriver in download.hpp
    "cuCtxSetCurrent",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuMemcpyDtoHAsync_v2",
)


def pinned_empty(nbytes: int) -> np.ndarray:
    """Uninitialised page-locked bytes, which are freed with their last view. Pinning is slow, so reuse them."""
    driver.bind()
    address = driver.query("cuMemHostAlloc", max(1, int(nbytes)), _PORTABLE)
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    weakref.finalize(memory, _free_pinned, address).atexit = False
    return np.ctypeslib.as_array(memory)


def _free_pinned(address: int) -> None:
    driver.bind()
    driver.call("cuMemFreeHost", address)


class _Arena:
    """One thread's pinned scratch space. It is handed out in order, and a wait for the stream frees all of it."""

    def __init__(self) -> None:
        try:
            self.memory = _idle_arenas.pop()
        except IndexError:
            self.memory = pinned_empty(ARENA_BYTES)
        weakref.finalize(self, _idle_arenas.append, self.memory)
        self.address = self.memory.ctypes.data
        self.bytes = self.memory.data.cast("B")  # A copy through this view keeps the GIL, unlike NumPy's.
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


_idle_arenas: list[np.ndarray] = []  # the memory of threads that have ended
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
    if len(data) <= ARENA_BYTES:  # A kernel copies it, since the copy engine may have file bytes queued first.
        start, threads = arena.take(len(data)), KERNELS.constant("THREADS")
        arena.bytes[start : start + len(data)] = data.data
        grid = blocks_for(len(data), threads * KERNELS.constant("THREAD_BYTES"))
        KERNELS.launch("copy_from_host", grid, threads, arena.address + start, destination, len(data))
        return target
    for done in range(0, len(data), ARENA_BYTES):
        segment = data[done : done + ARENA_BYTES]
        start = arena.take(len(segment))
        arena.memory[start : start + len(segment)] = segment
        driver.call("cuMemcpyHtoDAsync_v2", destination + done, arena.address + start, len(segment), driver.STREAM)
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
            convert_into(buffer, Conversion(), result)
        return results
    arena = _arena()
    base = arena.take(starts[-1])
    for buffer, start in zip(buffers, starts, strict=False):
        if buffer.nbytes:
            driver.call("cuMemcpyDtoHAsync_v2", arena.address + base + start, buffer.ptr, buffer.nbytes, driver.STREAM)
    driver.synchronize()
    return [np.frombuffer(bytearray(arena.bytes[base + a : base + b]), np.uint8) for a, b in itertools.pairwise(starts)]


def download_into(buffer: Buffer, target: np.ndarray) -> None:
    """Copy `buffer` to the start of `target` once this thread's stream has finished with it. The GIL is released."""
    _check_target(target, buffer.nbytes)
    driver.bind()
    if buffer.nbytes and _is_pinned(target.ctypes.data) and _is_pinned(target.ctypes.data + buffer.nbytes - 1):
        driver.call("cuMemcpyDtoHAsync_v2", target.ctypes.data, buffer.ptr, buffer.nbytes, driver.STREAM)
        driver.synchronize(long=True)
    elif buffer.nbytes <= ARENA_BYTES:  # This does not wait for the staging buffers that large downloads share.
        target.reshape(-1).view(np.uint8)[: buffer.nbytes] = download(buffer)
    else:
        convert_into(buffer, Conversion(), target)


def download_to_file(buffer: Buffer, descriptor: int) -> None:
    """Write `buffer` at the file's position, once this thread's stream has finished with it. The GIL is released."""
    driver.bind()
    driver.synchronize()
    downloader().write(buffer.ptr, buffer.nbytes, descriptor, native_calls(_DOWNLOAD_FUNCTIONS))


@dataclass(frozen=True)
class Conversion:
    """What to do with each element on its way to the target. conversions.hpp explains the kinds and the fields."""

    kind: ConversionKind = ConversionKind.COPY
    width: int = 1
    new_width: int = 1
    base: int = 0
    text: np.ndarray | None = None

    def count(self, source_bytes: int) -> int:
        return source_bytes // self.width - (self.kind == ConversionKind.STRING_VIEWS)

    def target_bytes(self, source_bytes: int) -> int:
        count = self.count(source_bytes)
        return blocks_for(count, 8) if self.kind == ConversionKind.PACK_BITS else count * self.new_width


def convert_into(source: Buffer | np.ndarray, conversion: Conversion, target: np.ndarray) -> None:
    """Fill `target` with the converted elements of a device buffer or of a contiguous array, on the native threads."""
    _check_target(target, conversion.target_bytes(source.nbytes))
    if (count := conversion.count(source.nbytes)) <= 0:
        return
    if isinstance(source, Buffer):
        driver.bind()
        driver.synchronize()
        downloader().convert(source.ptr, count, conversion, target.ctypes.data, native_calls(_DOWNLOAD_FUNCTIONS))
    else:
        source = np.ascontiguousarray(source)
        downloader().convert(source.ctypes.data, count, conversion, target.ctypes.data, None)


def _check_target(target: np.ndarray, nbytes: int) -> None:
    if target.nbytes < nbytes or not target.flags.c_contiguous or not target.flags.writeable:
        raise ValueError(f"the target of a copy must be a contiguous, writable array of at least {nbytes:,} bytes")


def _is_pinned(address: int) -> bool:
    memory_type = ctypes.c_uint()
    results = (ctypes.c_void_p * 1)(ctypes.addressof(memory_type))
    driver.call("cuPointerGetAttributes", 1, ctypes.byref(ctypes.c_int(_MEMORY_TYPE)), results, address)
    return bool(memory_type.value)


@functools.cache
def native_calls(names: tuple[str, ...]) -> np.ndarray:
    """The context, the stream and these entry points, as native threads take them. One that the driver lacks is 0."""
    addresses = [ctypes.cast(driver.function(name), ctypes.c_void_p).value or 0 for name in names]
    return np.array([driver.context(), driver.STREAM, *addresses], np.uintp)


_downloaders: list[Downloader] = []  # the current one, if there is one yet


def configure_downloads(threads: int, staging_bytes: int = STAGING_BYTES) -> None:
    """Set how many threads download at once. Each pins two staging buffers, whose size is a multiple of 64 KiB."""
    _downloaders[:] = [Downloader(threads, staging_bytes)]


def downloader() -> Downloader:
    if not _downloaders:
        configure_downloads(min(DOWNLOAD_THREADS, max(2, len(os.sched_getaffinity(0)) * 3 // 4)))
    return _downloaders[0]


def _replace_inherited_threads() -> None:
    _downloaders[:] = [Downloader(old.threads, old.staging_bytes) for old in _downloaders]


os.register_at_fork(after_in_child=_replace_inherited_threads)
