"""Decompresses a batch's pages, each codec by whoever can: our kernels, nvCOMP, or pyarrow on the host."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode import lz77
from dgpuread.decode.headers import Headers
from dgpuread.decode.options import DecodeOptions
from dgpuread.parquet.format import Codec

NVCOMP_CODECS = {Codec.ZSTD: "Zstd", Codec.GZIP: "Gzip"}
READABLE = [codec for codec in Codec if codec != Codec.LZO]
HOST_TASK_BYTES = 4 << 20  # of output: enough to outweigh handing a task to a thread

_host_threads = ThreadPoolExecutor(pa.cpu_count(), "dgpuread-codec")


def decompress_pages(headers: Headers, options: DecodeOptions) -> tuple[cuda.Buffer, int]:
    """The bodies of the compressed pages, and how many bytes of them the host decompressed."""
    needs, faults = headers.needs, headers.faults
    bodies, on_host = cuda.empty(needs["body_bytes"]), 0
    for codec in (codec for codec in READABLE[1:] if needs["codecs"] >> codec & 1):
        if codec in (Codec.SNAPPY, Codec.LZ4_RAW):
            lz77.decompress(codec, headers.table, needs, bodies.ptr, faults.word)
            continue
        pages = headers.download()
        pages = pages.compress(pages["codec"] == codec)
        pages["body"] += bodies.ptr
        if codec == Codec.LZ4:
            lz77.decompress_listed(codec, lz77.split_hadoop_frames(pages), faults.word)
            continue
        if options.nvcomp and codec in NVCOMP_CODECS and cuda.nvcomp.available():
            # It gives each page to one block, so the largest go first. What it refuses may yet be sound, such as a
            # page of several gzip members.
            pages = pages.take(np.argsort(pages["body_size"])[::-1])
            spans = (pages[field] for field in ("packed", "packed_size", "body", "body_size"))
            pages = pages.compress(cuda.nvcomp.decompress(NVCOMP_CODECS[codec], *spans))
        if len(pages):
            faults.refuse(pages["chunk"][_decompress_on_host(codec, pages)], "BAD_COMPRESSION")
            on_host += int(pages["body_size"].sum())
    return bodies, on_host


def _decompress_on_host(codec: Codec, pages: np.ndarray) -> np.ndarray:
    """Bring the pages to the host, and send their bodies back. Returns which are damaged."""
    damaged = np.zeros(len(pages), bool)
    tasks = np.cumsum(pages["body_size"], dtype=np.int64) // HOST_TASK_BYTES
    groups = np.split(np.arange(len(pages)), np.flatnonzero(np.diff(tasks)) + 1)

    @cuda.finishing()
    def run(group: np.ndarray) -> None:
        spans = pages[["packed", "packed_size", "body", "body_size"]][group].tolist()
        inputs = cuda.download_all([cuda.Buffer(packed, size) for packed, size, _, _ in spans])
        for number, packed, (_, _, body, size) in zip(group, inputs, spans, strict=True):
            output = np.empty(size + 1, np.uint8)  # a byte to spare shows a page that is too long
            try:
                with pa.CompressedInputStream(pa.BufferReader(packed), codec.name.lower()) as stream:
                    damaged[number] = stream.readinto(output) != size
            except (OSError, pa.ArrowInvalid):
                damaged[number] = True
            if not damaged[number]:
                cuda.upload(output[:size], cuda.Buffer(body, size))

    cuda.synchronize()  # the other threads' streams may then use this one's buffers
    futures: list[Future[None]] = []
    try:
        futures.extend(_host_threads.submit(run, group) for group in groups)
        for future in futures:
            future.result()
    finally:  # the jobs hold bare addresses, so none may outlive this call
        wait([future for future in futures if not future.cancel()])
    return damaged
