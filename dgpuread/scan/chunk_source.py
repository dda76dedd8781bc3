"""Supplies a decoder with the bytes of its column chunks, from the ranges that a scan was given."""

from __future__ import annotations

import numpy as np

from dgpuread.io.fetch import Fetch, fetch
from dgpuread.io.sources import Sources
from dgpuread.parquet.runs import offsets_from_counts


class ChunkRanges:
    """A `ChunkSource` in which each chunk is the next `range_counts[chunk]` of the `ranges` of `sources`."""

    def __init__(self, sources: Sources, ranges: np.ndarray, range_counts: np.ndarray) -> None:
        self._sources, self._ranges = sources, ranges
        self._first_ranges = offsets_from_counts(range_counts)
        self.offsets = offsets_from_counts(ranges["size"])[self._first_ranges]

    def _ranges_of(self, first: int, stop: int) -> np.ndarray:
        return self._ranges[self._first_ranges[first] : self._first_ranges[stop]]

    def to_host(self, first: int, stop: int) -> np.ndarray:
        return self._sources.read(self._ranges_of(first, stop))

    def to_device(self, first: int, stop: int, padding: int) -> Fetch:
        return fetch(self._sources, self._ranges_of(first, stop), padding)
