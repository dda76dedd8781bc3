"""Allocates the buffers of many columns at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from dgpuread import cuda
from dgpuread.parquet.runs import groups_within, offsets_from_counts

# An allocation costs more host time than decoding a small column does, so a wide read puts its small buffers side by
# side. The price is that one buffer keeps its neighbours' memory alive, which SHARED_ALLOCATION_BYTES bounds.
MIN_BUFFERS_TO_SHARE = 32
SMALL_BUFFER_BYTES = 1 << 20
SHARED_ALLOCATION_BYTES = 16 << 20
ALIGNMENT_BYTES = 256


def allocate_all(sizes: Sequence[int]) -> list[cuda.Buffer]:
    """An uninitialised buffer of each size."""
    small = [size for size in sizes if 0 < size <= SMALL_BUFFER_BYTES]
    if len(small) < MIN_BUFFERS_TO_SHARE:
        return list(map(cuda.empty, sizes))
    if len(small) == len(sizes):
        return _side_by_side(small)
    shared = iter(_side_by_side(small))
    return [next(shared) if 0 < size <= SMALL_BUFFER_BYTES else cuda.empty(size) for size in sizes]


def _side_by_side(sizes: list[int]) -> list[cuda.Buffer]:
    aligned = -(-np.array(sizes) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    buffers: list[cuda.Buffer] = []
    for group in groups_within(aligned, SHARED_ALLOCATION_BYTES):
        starts = offsets_from_counts(aligned[group])
        whole = cuda.empty(starts[-1])
        buffers += map(cuda.Buffer, (whole.ptr + starts[:-1]).tolist(), sizes[group], repeat(whole.owner))
    return buffers


class Bitmaps:
    """Validity bitmaps for these numbers of rows, in one allocation and with every bit set. 0 rows get no bitmap."""

    def __init__(self, rows: Sequence[int] | np.ndarray) -> None:
        self._sizes = 4 * -(-np.asarray(rows, np.int64) // 32)
        self._starts = offsets_from_counts(self._sizes)
        self._buffer = cuda.fill(cuda.empty(int(self._starts[-1])), 0xFF)
        self.addresses = np.where(self._sizes > 0, self._buffer.ptr + self._starts[:-1], 0)

    def __getitem__(self, number: int) -> cuda.Buffer | None:
        size = int(self._sizes[number])
        return self._buffer.view(int(self._starts[number]), size) if size else None
