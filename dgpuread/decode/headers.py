"""From column chunks in device memory to a table of their page headers."""

from __future__ import annotations

import numpy as np

from dgpuread import cuda
from dgpuread.decode.faults import Faults
from dgpuread.decode.work import TABLES, Work, ceil_divide, starts_of

KERNELS = cuda.Module("decode/headers.cu")
CHECKSUM = cuda.Module("decode/checksum.cu")


def read_headers(chunks: np.ndarray, faults: Faults) -> np.ndarray:
    """The Headers of `chunks`, which are headers.cu's Chunks, in order."""
    table, counts = cuda.upload(chunks), cuda.zeros(4 * len(chunks))
    KERNELS.launch("walk_headers", len(chunks), 1, table, counts, None, faults.buffer)
    starts = starts_of(faults.wait(counts)[0].view(np.uint32))
    chunks["first_page"] = starts[:-1]
    headers = cuda.zeros(starts[-1] * TABLES.struct("Header").itemsize)
    KERNELS.launch("walk_headers", len(chunks), 1, cuda.upload(chunks, table), counts, headers, faults.buffer)
    return cuda.download(headers, TABLES.struct("Header"))


def verify_checksums(headers: np.ndarray, faults: Faults) -> None:
    """Check the CRC of each page that has one."""
    headers = headers[headers["has_checksum"]]
    tiles = Work(ceil_divide(headers["stored_size"], CHECKSUM.constant("TILE")))
    checksums = cuda.zeros(4 * len(headers))
    if tiles.total:
        CHECKSUM.launch("checksum_pages", tiles.total, 32, cuda.upload(headers), tiles.argument, checksums)
    faults.refuse(headers["chunk"][cuda.download(checksums, np.uint32) != headers["checksum"]], "BAD_CHECKSUM")
