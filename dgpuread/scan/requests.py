"""How a scan gets its bytes. It does no I/O: it is a generator that yields a Request and is sent a Reply."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Generator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dgpuread.io.sources import RANGE, Sources
from dgpuread.parquet.runs import firsts

PORTION_BYTES = 256 << 20  # the most metadata that one request asks for

T = TypeVar("T")


class Stage(enum.StrEnum):
    FOOTERS = "footers"
    BLOOM_FILTERS = "bloom_filters"
    DICTIONARIES = "dictionaries"
    COLUMN_INDEXES = "column_indexes"
    OFFSET_INDEXES = "offset_indexes"
    PAGE_HEADERS = "page_headers"
    COLUMNS = "columns"
    FILTER_COLUMNS = "filter_columns"
    PAYLOAD_COLUMNS = "payload_columns"

    @property
    def holds_rows(self) -> bool:
        return self in (Stage.COLUMNS, Stage.FILTER_COLUMNS, Stage.PAYLOAD_COLUMNS)

    @property
    def optional(self) -> bool:
        """Whether the reply may be None, which only means less pruning."""
        return not self.holds_rows and self != Stage.FOOTERS


class Request(NamedTuple):
    stage: Stage
    ranges: np.ndarray  # of the dataset's files


class Reply(NamedTuple):
    """Where the bytes are: a range of `sources` for each one asked for."""

    sources: Sources
    ranges: np.ndarray

    def read(self) -> np.ndarray:
        return self.sources.read(self.ranges)

    def split(self, parts: list[np.ndarray]) -> list[Reply]:
        """A reply for each of the arrays of ranges that the request was made of."""
        return [
            Reply(self.sources, own) for own in np.split(self.ranges, np.cumsum([len(part) for part in parts]))[:-1]
        ]


Steps = Generator[Request, Reply | None, T]


def byte_ranges(files: np.ndarray, offsets: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    ranges = np.empty(len(files), RANGE)
    ranges["source"], ranges["offset"], ranges["size"] = files, offsets, sizes
    return ranges


def back_to_back(sizes: np.ndarray) -> np.ndarray:
    """Ranges of these sizes that fill one source."""
    return byte_ranges(np.zeros(len(sizes), np.int64), firsts(sizes), sizes)


def host_bytes(stage: Stage, ranges: np.ndarray) -> Steps[np.ndarray | None]:
    """The bytes of `ranges`, back to back. Empty ranges are not asked for."""
    if not len(ranges := ranges[ranges["size"] > 0]):
        return np.empty(0, np.uint8)
    reply = yield Request(stage, ranges)
    return None if reply is None else reply.read()


def counted(steps: Steps[T], counts: Counter[str]) -> Steps[T]:
    """The same steps, with the size of each request that is answered added to "bytes_read"."""
    reply = None
    try:
        while True:
            if (reply := (yield steps.send(reply))) is not None:
                counts["bytes_read"] += int(reply.ranges["size"].sum())
    except StopIteration as finished:
        return finished.value


def run(steps: Steps[T], sources: Sources) -> T:
    """Answer every request from the files themselves."""
    reply = None
    try:
        while True:
            reply = Reply(sources, steps.send(reply).ranges)
    except StopIteration as finished:
        return finished.value
