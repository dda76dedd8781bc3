"""The multimap: from a key to the rows that hold it. multimap.cu says how it works and why it has no race."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.errors import UnsupportedError
from dgpuread.ops.dispatch import device_of
from dgpuread.ops.hashing import column_views, reading_of
from dgpuread.ops.multimap_cpu import HostMultimap
from dgpuread.table.column import AnyColumn, DeviceColumn

KERNELS = cuda.Module("ops/multimap.cu")
MAX_ROWS = 2**31 - 1  # so that a row shares a 64-bit slot with 32 bits of its key
SLOTS_PER_ROW = 2
SLOT_BYTES = {"direct": 4, "narrow": 8, "wide": 16, "hashed": 8}
DIRECT_SLOTS_PER_ROW = 8  # at most the memory of the widest slots
SMALL_DIRECT_SLOTS = 1 << 22  # these stay in the L2 cache, however few of them are used
RANGE_BLOCKS = 1024  # enough to fill a GPU, and few enough that their atomics cost nothing


class Multimap(Protocol):
    """Never changes once it is built, so any number of threads may use it."""

    def find(self, keys: Sequence[AnyColumn]) -> AnyColumn:
        """For each row of `keys`, the first built row with an equal key, or -1, as int32."""

    def groups(self) -> tuple[AnyColumn, AnyColumn] | None:
        """None when no key repeats. Else `starts` and `members`: first row r has members[starts[r]:starts[r + 1]]."""


def build_multimap(keys: Sequence[AnyColumn], nulls_equal: bool = True) -> Multimap:
    """The multimap of flat key columns. Those given to `find` must have the same value types."""
    if len(keys[0]) > MAX_ROWS:
        raise UnsupportedError(f"a hash table holds at most {MAX_ROWS:,} rows, not {len(keys[0]):,}")
    return (DeviceMultimap if device_of(keys) == "gpu" else HostMultimap)(keys, nulls_equal)


class Range(NamedTuple):
    """The least and greatest `word_at` of a column, with `low > high` if it has none, and its count of nulls."""

    low: int
    high: int
    nulls: int


def _ranges(views: cuda.Buffer, columns: int, length: int) -> list[Range]:
    kind, limits = KERNELS.struct("Range"), np.iinfo(np.int64)
    ranges = cuda.upload(np.array([(limits.max, limits.min, 0)] * columns, kind))
    blocks = min(RANGE_BLOCKS, cuda.blocks_for(length, KERNELS.constant("TILE")))
    KERNELS.launch("find_ranges", (blocks, columns), KERNELS.constant("THREADS"), views, length, ranges)
    return [Range(low, high, length - values) for low, high, values in cuda.download(ranges, kind).tolist()]


def _packing(ranges: Sequence[Range], nulls_equal: bool) -> tuple[list[tuple], int]:
    """Each column's `Digit`, and how many packed keys there can be."""
    digits, count = [], 1
    for low, high, nulls in ranges:
        last, takes_nulls = max(0, high - low), nulls_equal and nulls > 0
        digits.append((low, last, count, takes_nulls))
        count *= last + 1 + takes_nulls
    return digits, count


def _scheme(possible_keys: int, length: int) -> str:
    if possible_keys <= min(max(DIRECT_SLOTS_PER_ROW * length, SMALL_DIRECT_SLOTS), 2**32 - 1):
        return "direct"
    return "narrow" if possible_keys <= 2**32 else "wide" if possible_keys < 2**64 else "hashed"


class DeviceMultimap:
    @cuda.finishing()
    def __init__(self, keys: Sequence[DeviceColumn], nulls_equal: bool) -> None:
        self._keys, self._length = keys, len(keys[0])
        self._views = cuda.upload(column_views(keys))
        digits: list[tuple] = []
        possible_keys = 2**64
        if all(reading_of(key.type) != "BYTES" for key in keys):
            digits, possible_keys = _packing(_ranges(self._views, len(keys), self._length), nulls_equal)
        self.scheme = _scheme(possible_keys, self._length)
        self._digits = cuda.upload(np.array([] if self.scheme == "hashed" else digits, KERNELS.struct("Digit")))
        capacity = possible_keys if self.scheme == "direct" else SLOTS_PER_ROW * self._length + 1
        self._slots = cuda.fill(cuda.empty(SLOT_BYTES[self.scheme] * capacity), 0xFF)
        fields = (self._slots.ptr, self._views.ptr, self._digits.ptr, capacity, len(keys), nulls_equal)
        self._map = np.array([fields], KERNELS.struct("Map"))
        repeats = cuda.zeros(4)
        self._launch("insert", self._length, self._length, repeats)
        self._repeats = bool(cuda.download(repeats).any())
        self._groups: tuple[DeviceColumn, DeviceColumn] | None = None
        self._grouping = threading.Lock()

    def _launch(self, verb: str, rows: int, *arguments: cuda.Buffer | int) -> None:
        tiles = cuda.blocks_for(rows, KERNELS.constant("TILE"))
        KERNELS.launch(f"{verb}_{self.scheme}", tiles, KERNELS.constant("THREADS"), self._map, *arguments)

    @cuda.finishing()
    def find(self, keys: Sequence[DeviceColumn]) -> DeviceColumn:
        length = len(keys[0])
        found = cuda.empty(4 * length)
        self._launch(
            "find", length, self._views if keys is self._keys else cuda.upload(column_views(keys)), length, found
        )
        return DeviceColumn(pa.int32(), length, data=found)

    def groups(self) -> tuple[DeviceColumn, DeviceColumn] | None:
        with self._grouping:
            if self._repeats and not self._groups:
                self._groups = self._group()
        return self._groups

    @cuda.finishing()
    def _group(self) -> tuple[DeviceColumn, DeviceColumn]:
        length, threads = self._length, KERNELS.constant("THREADS")
        firsts, blocks = self.find(self._keys).data, cuda.blocks_for(length, threads)
        counts, ranks = cuda.zeros(4 * length), cuda.empty(4 * length)
        KERNELS.launch("rank_rows", blocks, threads, firsts, length, counts, ranks)
        starts, members = cuda.prefix_sum(counts, length, 4), counts
        KERNELS.launch("fill_groups", blocks, threads, firsts, ranks, length, starts, members)
        cuda.synchronize()  # other threads use these at once, even if the caller's `finishing` block goes on
        return DeviceColumn(pa.int64(), length + 1, data=starts), DeviceColumn(pa.int32(), length, data=members)
