"""The scan request by request, for callers who do their own I/O."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dgpuread.expr.filters import from_filters
from dgpuread.io.sources import Sources, open_sources
from dgpuread.scan.dataset import for_source, opening
from dgpuread.scan.options import Options
from dgpuread.scan.requests import IoCoroutine, Reply, Request, back_to_back, byte_ranges
from dgpuread.scan.scan import Scan
from dgpuread.table.dispatch import resolve_device
from dgpuread.table.stats import ScanStats
from dgpuread.table.table import Table


class ByteRange(NamedTuple):
    file: int  # a position in `HybridScan.files`
    offset: int
    size: int


class HybridScan:
    """A read that names the byte ranges it needs, and is handed them.

        scan = HybridScan({"a.parquet": size_a, "b.parquet": size_b}, columns, filters)
        while not scan.done:
            scan.feed([my_read(scan.files[file], offset, size) for file, offset, size in scan.ranges])
        table = scan.result()

    `source` maps each file's name to its size, and then nothing is ever opened. It may also be anything that
    `read_table` takes, as may the other arguments, and then `step` and `result` can do the reading.
    """

    def __init__(
        self,
        source: Any,
        columns: Sequence[str] | None = None,
        filters: Any = None,
        device: str = "auto",
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        **options: Any,
    ) -> None:
        self._device, self._predicate = resolve_device(device), from_filters(filters)
        self._can_read = not isinstance(source, Mapping)
        self._sources = open_sources(source, storage_options, filesystem) if self._can_read else _named(source)
        self._scan: Scan | None = None
        self._table: Table | None = None
        self._request: Request | None = None
        self._coroutine = self._run(columns, for_source(Options(**options), source, self._sources))
        self._send(None)

    def _run(self, columns: Sequence[str] | None, options: Options) -> IoCoroutine[Table]:
        dataset = yield from opening(self._sources, options)
        self._scan = scan = Scan(dataset, columns, self._predicate, self._device)
        yield from scan.prune()
        table = yield from scan.read(scan.rows)
        return scan.as_result(table, columns)

    def _send(self, reply: Reply | None) -> None:
        self._request = None  # it stays None if the scan raises
        try:
            self._request = self._coroutine.send(reply)
        except StopIteration as finished:
            self._table = finished.value

    def _pending(self) -> Request:
        if self._request is None:
            raise RuntimeError("the scan has finished" if self.done else "the scan has failed")
        return self._request

    @property
    def files(self) -> list[str]:
        return self._sources.names

    @property
    def done(self) -> bool:
        return self._table is not None

    @property
    def stage(self) -> str | None:
        """What the bytes in `ranges` are, such as "footers" or "payload_columns". None at the end."""
        return None if self._request is None else self._request.stage.value

    @property
    def ranges(self) -> list[ByteRange]:
        """The bytes that the scan needs next."""
        return [] if self._request is None else list(map(ByteRange._make, self._request.ranges.tolist()))

    @property
    def row_groups(self) -> list[tuple[int, int]] | None:
        """The file and number of each row group that has not been ruled out. None until the footers are in."""
        if self._scan is None:
            return None
        row_groups = self._scan.row_groups
        positions = row_groups.positions_of(self._scan.rows)
        return list(zip(row_groups.files[positions].tolist(), row_groups.numbers[positions].tolist(), strict=True))

    @property
    def scan_stats(self) -> ScanStats:
        """What has been read and skipped so far."""
        if self._table is not None:
            return self._table.scan_stats
        return ScanStats() if self._scan is None else self._scan.stats

    def feed(self, buffers: Any) -> None:
        """Hand over `ranges`: a list of one buffer for each, or one buffer that has them back to back.

        The scan then goes on to its next request, and keeps no reference to the buffers.
        """
        sizes = self._pending().ranges["size"]
        listed = isinstance(buffers, list | tuple)
        if listed and len(buffers) != len(sizes):
            raise ValueError(f"{len(sizes):,} ranges were asked for, and {len(buffers):,} buffers given")
        if any(isinstance(buffer, str | os.PathLike) for buffer in (buffers if listed else [buffers])):
            raise TypeError("feed takes buffers, not paths")
        sources, expected = open_sources(buffers), sizes if listed else sizes.sum(keepdims=True)
        if len(wrong := np.flatnonzero(sources.sizes != expected)):
            i = wrong[0]
            raise ValueError(f"buffer {i} has {sources.sizes[i]:,} bytes, where {expected[i]:,} were asked for")
        self._send(Reply(sources, byte_ranges(np.arange(len(sizes)), 0, sizes) if listed else back_to_back(sizes)))

    def skip(self) -> None:
        """Go on without `ranges`, and so with less pruning. Footers and columns cannot be skipped."""
        if not self._pending().stage.optional:
            raise ValueError(f"the stage {self.stage!r} cannot be skipped")
        self._send(None)

    def step(self) -> None:
        """Let the scan read `ranges` itself."""
        if not self._can_read:
            raise RuntimeError(f"this scan was given only names and sizes: feed it the ranges of stage {self.stage!r}")
        self._send(Reply(self._sources, self._pending().ranges))

    def result(self) -> Table:
        """The table. The scan first reads whatever it still needs."""
        while self._table is None:
            self._pending()  # raises if the scan has failed
            self.step()
        return self._table


def _named(sizes: Mapping[Any, int]) -> Sources:
    """Returns Sources that have names and sizes, and no contents."""
    if not sizes or min(sizes.values()) < 0:
        raise ValueError("the mapping must give one or more files, each with its size in bytes")
    names = list(map(str, sizes))
    return Sources([np.empty(0, np.uint8)] * len(names), names, names, list(sizes.values()), [None] * len(names))
