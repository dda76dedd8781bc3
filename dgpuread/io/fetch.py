"""Copies byte ranges to the device in the background."""

from __future__ import annotations

import concurrent.futures
import functools
from contextlib import ExitStack

import numpy as np

from dgpuread import cuda
from dgpuread.cuda import driver
from dgpuread.cuda.transfer import native_calls
from dgpuread.io import native, threads
from dgpuread.io.coalesce import Part, Span
from dgpuread.io.remote import read_remote
from dgpuread.io.sources import RANGE, Sources, open_sources

DRIVER_FUNCTIONS = (  # the members of struct Driver in staging.hpp
    "cuCtxSetCurrent",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuPointerGetAttributes",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventRecord",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuStreamWaitEvent",
    "cuMemcpyAsync",
    "cuMemcpyBatchAsync_v2",  # from CUDA 13
)
ALIGNMENT = 16


def driver_calls() -> np.ndarray:
    return native_calls(DRIVER_FUNCTIONS)


class Fetch:
    """Ranges on their way to a device buffer. It keeps their sources alive, and may be dropped unclosed."""

    def __init__(self, sources: Sources, ranges: np.ndarray, padding: int) -> None:
        ranges = sources.checked(ranges)
        total = int(ranges["size"].sum())
        driver.bind()
        buffer = cuda.empty(cuda.blocks_for(total + padding, ALIGNMENT) * ALIGNMENT if padding else total)
        cuda.fill(buffer.view(total), 0)
        self._buffer: cuda.Buffer | None = buffer
        self._download: concurrent.futures.Future | None = None
        # Ranges that are read through Python are copied later, by transfers of their own. This one is then empty: it
        # only keeps the buffer alive, and lets other threads order their copies after the buffer's allocation.
        at_once = ranges[:0] if sources.needs_interpreter else ranges
        owners = (sources, buffer)
        self._transfer = native.Transfer(threads.native(), sources.table, at_once, buffer.ptr, driver_calls(), owners)
        self._transfer.start()
        if sources.needs_interpreter:
            self._download = threads.downloads().submit(_download, sources, ranges, self._transfer, buffer.ptr)

    def wait(self) -> cuda.Buffer:
        """Return the buffer, and order the calling thread's stream after the copies. Any thread may call it."""
        if self._download and self._buffer is not None:
            driver.bind()
            cuda.synchronize()  # While this stream has work, memory that other threads drop cannot be reused.
            self._download.result()
        self._transfer.wait()
        buffer = self._buffer
        if buffer is None:
            raise ValueError("the fetch is closed")
        return buffer

    def close(self) -> None:
        """Cancel the copies that have not started, and wait for the others. The sources may then change."""
        self._buffer = None
        if self._download and not self._download.cancel():
            self._download.exception()
        self._transfer.close()

    def __enter__(self) -> Fetch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _download(sources: Sources, ranges: np.ndarray, allocated: native.Transfer, output: int) -> None:
    """Read ranges through Python, and copy them to device address `output`. The copies have ended when it returns."""
    upload = functools.partial(_upload, allocated, output)
    if sources.all_remote:
        read_remote(sources.remote_parts(ranges), upload)
    elif len(data := sources.read(ranges)):
        upload(Span(0, len(data), [Part(0, len(data), 0)]), data)


def _upload(allocated: native.Transfer, output: int, span: Span, data: np.ndarray) -> None:
    """Send the parts of one answer through the pinned ring, while other requests are still under way."""
    allocated.wait()
    answer = open_sources(data)
    parts = np.array(sorted(span.parts, key=lambda part: part.target), np.int64)
    offsets, sizes, targets = parts.T
    ranges = np.zeros(len(parts), RANGE)
    ranges["offset"], ranges["size"] = offsets - span.start, sizes
    # A transfer lays its ranges back to back, so each run of adjacent targets needs one. Usually there is one run.
    run_starts = np.flatnonzero(targets[1:] != (targets + sizes)[:-1]) + 1
    with ExitStack() as closing:
        transfers = []
        for first, run in zip([0, *run_starts], np.split(answer.checked(ranges), run_starts), strict=True):
            target = output + int(targets[first])
            transfers.append(native.Transfer(threads.native(), answer.table, run, target, driver_calls(), answer))
            closing.callback(transfers[-1].close)
            transfers[-1].start()
        for transfer in transfers:
            transfer.wait()


def fetch(sources: Sources, ranges: np.ndarray, padding: int = 0) -> Fetch:
    """Start copying `ranges`, back to back, to a new device buffer. Fetches are served in order.

    With `padding`, at least so many zero bytes follow, and the buffer's size is a multiple of 16. The buffer is
    allocated on this thread's stream, so the copies follow the work already queued there: fetch first, then launch.
    """
    return Fetch(sources, ranges, padding)
