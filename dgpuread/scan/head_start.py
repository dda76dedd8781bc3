"""Starts copying a read's first bytes while its footers are parsed and its batches planned.

A read of every row and column needs nearly every byte of its files, whatever the footers say. So the link need not be
idle until the plan is ready. The chunks that turn out to lie within those bytes become the decoder's first batch.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress

import numpy as np

from dgpuread import cuda
from dgpuread.decode.batching import MIB, batch_bytes_for
from dgpuread.decode.protocol import EarlyBytes
from dgpuread.decode.scratch import TABLES
from dgpuread.errors import OutOfMemoryError
from dgpuread.io.fetch import Fetch, fetch
from dgpuread.io.sources import Sources
from dgpuread.parquet.runs import firsts
from dgpuread.scan.requests import byte_ranges

# A head start is about what the link can copy while the read is planned. Larger footers take longer to plan.
BASE_BYTES, BYTES_PER_FOOTER_BYTE = 48 * MIB, 100
MAX_SHARE_OF_MEMORY = 1 / 32


class HeadStart(AbstractContextManager):
    """The first bytes of some files on their way to the device. Leaving the `with` block cancels an unused copy."""

    _fetch: Fetch | None = None
    _claimed = False

    def begin(self, sources: Sources, footer_bytes: int) -> None:
        if sources.needs_interpreter:
            return
        total = int(sources.sizes.sum())
        if (nbytes := min(total, batch_bytes_for(total))) < total:
            nbytes = min(nbytes, BASE_BYTES + BYTES_PER_FOOTER_BYTE * footer_bytes)
        if nbytes <= MAX_SHARE_OF_MEMORY * cuda.budget.available():
            self._nbytes = nbytes
            self._starts = firsts(sources.sizes)  # Where each file would start in the buffer.
            self._sizes = np.minimum(sources.sizes, nbytes - self._starts)  # How much of it is there, if positive.
            files = np.flatnonzero(self._sizes > 0)
            with suppress(OutOfMemoryError):
                self._fetch = fetch(sources, byte_ranges(files, 0, self._sizes[files]), TABLES.constant("PADDING"))

    def claim(self, chunk_ranges: np.ndarray) -> EarlyBytes | None:
        """Hands over the bytes, once, given the range of each chunk that is to be decoded."""
        if self._fetch is None or self._claimed:
            return None
        self._claimed = True
        files, offsets = chunk_ranges["source"], chunk_ranges["offset"]
        is_covered = offsets + chunk_ranges["size"] <= self._sizes[files]
        count = len(files) if is_covered.all() else int(is_covered.argmin())
        return EarlyBytes(self._fetch, self._nbytes, self._starts[files[:count]] + offsets[:count])

    def __exit__(self, *exception: object) -> None:
        if self._fetch:
            self._fetch.close()
