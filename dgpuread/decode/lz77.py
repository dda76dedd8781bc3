"""Snappy and LZ4 by our own kernels."""

from __future__ import annotations

import numpy as np

from dgpuread import cuda
from dgpuread.decode.work import TABLES, Work, carve, ceil_divide, index_streams, starts_of

KERNELS = cuda.Module("decode/lz77.cu")
HADOOP = cuda.Module("decode/hadoop.cu")


def decompress(grammar: str, pages: np.ndarray) -> np.ndarray:
    """Expand each Header's `packed` bytes, of "snappy" or "lz4", into its `body`. Returns which are damaged."""
    streams = np.zeros(len(pages), TABLES.struct("Stream"))
    streams["data"], streams["size"], streams["wanted"] = pages["packed"], pages["packed_size"], pages["body_size"]
    marks = ceil_divide(pages["body_size"], TABLES.constant("MARK_SPACING"))
    _scratch, streams["marks"] = carve(marks * TABLES.struct("Mark").itemsize)
    table, flaws = cuda.upload(streams), cuda.zeros(4 * len(pages))
    addresses = table.ptr + streams.itemsize * np.arange(len(pages))
    index_streams(KERNELS, f"index_{grammar}", addresses, streams["size"], flaws)
    fragments = Work(ceil_divide(pages["body_size"], KERNELS.constant("FRAGMENT")))
    if fragments.total:
        outputs = cuda.upload(pages["body"])
        KERNELS.launch(f"expand_{grammar}", fragments.total, 32, table, outputs, flaws, fragments.argument)
    return cuda.download(flaws, np.uint32) & KERNELS.constant("BROKEN") != 0


def split_hadoop_frames(pages: np.ndarray) -> np.ndarray:
    """A Header for each LZ4 block of pages in the deprecated LZ4 codec."""
    table, counts = cuda.upload(pages), cuda.empty(4 * len(pages))
    HADOOP.launch("split_frames", len(pages), 1, table, counts, None, None)
    starts = starts_of(cuda.download(counts, np.uint32))
    blocks = cuda.zeros(starts[-1] * pages.itemsize)
    HADOOP.launch("split_frames", len(pages), 1, table, None, cuda.upload(starts), blocks)
    return cuda.download(blocks, pages.dtype)
