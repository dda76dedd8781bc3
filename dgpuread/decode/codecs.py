"""Decompresses a batch's pages, each codec by whoever can: our kernels, nvCOMP, or pyarrow on the host."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode import lz77
from dgpuread.decode.faults import Faults
from dgpuread.decode.options import DecodeOptions
from dgpuread.decode.work import TABLES, carve
from dgpuread.parquet.format import Codec

NVCOMP_CODECS = {Codec.ZSTD: "Zstd", Codec.GZIP: "Gzip"}
READABLE = [codec for codec in Codec if codec != Codec.LZO]
HOST_TASK_BYTES = 4 << 20  # of output: enough to outweigh handing a task to a thread

_host_threads = ThreadPoolExecutor(pa.cpu_count(), "dgpuread-codec")


def decompress_pages(headers: np.ndarray, faults: Faults, options: DecodeOptions) -> tuple[cuda.Buffer, int]:
    """Give each compressed page its `body`. Returns the bodies' buffer, and how many bytes the host decompressed."""
    codecs = np.ascontiguousarray(headers["codec"])
    compressed = codecs != Codec.UNCOMPRESSED
    bodies, addresses = carve(np.where(compressed, headers["body_size"] + TABLES.constant("PADDING"), 0))
    headers["body"][compressed] = addresses[compressed]
    on_host = 0
    for codec in map(Codec, (np.flatnonzero(np.bincount(codecs)[1:]) + 1).tolist()):
        pages = headers.compress(codecs == codec)
        if codec == Codec.LZ4:
            pages = lz77.split_hadoop_frames(pages)
        if codec in (Codec.SNAPPY, Codec.LZ4, Codec.LZ4_RAW):
            damaged = lz77.decompress("snappy" if codec == Codec.SNAPPY else "lz4", pages)
        else:
            if options.nvcomp and codec in NVCOMP_CODECS and cuda.nvcomp.available():
                # What nvCOMP refuses may yet be sound, such as a page of several gzip members.
                spans = (pages[field] for field in ("packed", "packed_size", "body", "body_size"))
                pages = pages[cuda.nvcomp.decompress(NVCOMP_CODECS[codec], *spans)]
            damaged = _decompress_on_host(codec, pages)
            on_host += int(pages["body_size"].sum())
        faults.refuse(pages["chunk"][damaged], "BAD_COMPRESSION")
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
    futures = [_host_threads.submit(run, group) for group in groups if len(group)]
    for error in [future.exception() for future in futures]:
        if error:
            raise error
    return damaged
