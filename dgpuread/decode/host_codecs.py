"""Pages in device memory, decompressed by pyarrow's codecs on host threads. Each Header's `body` is an address."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode.faults import Faults
from dgpuread.parquet.format import Codec

THREADS = pa.cpu_count()
TASK_BYTES = 2 << 20  # of output: enough to outweigh handing a task to a thread

_threads = ThreadPoolExecutor(THREADS, "dgpuread-codec")


def decompress(codec: Codec, pages: np.ndarray, faults: Faults) -> int:
    """Returns the size of the bodies."""
    with decompressing(codec, pages, faults) as nbytes:
        return nbytes


@contextmanager
def decompressing(codec: Codec, pages: np.ndarray, faults: Faults) -> Iterator[int]:
    """A block during which the pages are decompressed, and at whose end they are. Gives the size of the bodies."""
    if not len(pages):
        yield 0
        return
    ends = np.cumsum(pages["body_size"], dtype=np.int64)
    groups = np.split(pages, np.flatnonzero(np.diff(ends // TASK_BYTES)) + 1)
    cuda.synchronize()  # the other threads' streams may then use this one's buffers
    futures: list[Future[np.ndarray]] = []
    try:
        futures.extend(_threads.submit(_expand, codec, group) for group in groups)
        yield int(ends[-1])
        faults.refuse(pages["chunk"][np.concatenate([future.result() for future in futures])], "BAD_COMPRESSION")
    finally:  # the jobs hold bare addresses, so none may outlive this call
        wait([future for future in futures if not future.cancel()])


@cuda.finishing()
def _expand(codec: Codec, pages: np.ndarray) -> np.ndarray:
    """Bring the pages to the host, and send their bodies back. Returns which are damaged."""
    spans = pages[["packed", "packed_size", "body", "body_size"]].tolist()
    inputs = cuda.download_all([cuda.Buffer(packed, size) for packed, size, _, _ in spans])
    output = np.empty(int(pages["body_size"].max()) + 1, np.uint8)  # a byte to spare shows a page that is too long
    damaged = np.zeros(len(pages), bool)
    for number, (packed, (_, _, body, size)) in enumerate(zip(inputs, spans, strict=True)):
        try:
            with pa.CompressedInputStream(pa.BufferReader(packed), codec.name.lower()) as stream:
                damaged[number] = stream.readinto(output[: size + 1]) != size
        except (OSError, pa.ArrowInvalid):
            damaged[number] = True
        if not damaged[number]:
            cuda.upload(output[:size], cuda.Buffer(body, size))
    return damaged
