"""Ranges of one remote file, gathered into requests, and each request's bytes put in their places as they come."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

LARGEST_GAP = 256 << 10  # takes less time to download than another request takes to answer
LARGEST_REQUEST = 16 << 20  # an object store serves one connection slowly, and many at once well

Wanted = list[tuple[int, np.ndarray]]  # offsets in a file, and the arrays to fill from there


@dataclass(frozen=True)
class Span:
    """One request, and what it fills, in the order of the offsets."""

    start: int
    stop: int
    wanted: Wanted


def coalesced(wanted: Wanted) -> Iterator[Span]:
    pieces = [
        (offset + done, target[done : done + LARGEST_REQUEST])
        for offset, target in wanted
        for done in range(0, len(target), LARGEST_REQUEST)
    ]
    pieces.sort(key=lambda piece: piece[0])
    start = stop = pieces[0][0]
    group: Wanted = []
    for offset, target in pieces:
        if offset > stop + LARGEST_GAP or offset + len(target) > start + LARGEST_REQUEST:
            yield Span(start, stop, group)
            start, stop, group = offset, offset, []
        stop = max(stop, offset + len(target))
        group.append((offset, target))
    yield Span(start, stop, group)


class Landing:
    """Takes a span's bytes in pieces. `at` is the offset in the file that they have reached.

    fsspec's one event loop limits the rate, and fresh memory is what costs it most. So no piece is kept, and the
    thread that makes the Landing touches the pages first.
    """

    def __init__(self, span: Span) -> None:
        self.at = span.start
        self._waiting = deque((offset, target.data) for offset, target in span.wanted)
        self._begun: list[tuple[int, memoryview]] = []
        for _, target in span.wanted:
            target[:: mmap.PAGESIZE] = 0

    def put(self, piece: bytes | memoryview) -> None:
        start, stop, data = self.at, self.at + len(piece), memoryview(piece).cast("B")
        while self._waiting and self._waiting[0][0] < stop:
            self._begun.append(self._waiting.popleft())
        for offset, target in self._begun:
            low, high = max(offset, start), min(offset + len(target), stop)
            target[low - offset : high - offset] = data[low - start : high - start]
        self.at, self._begun = stop, [(offset, target) for offset, target in self._begun if offset + len(target) > stop]
