"""Fetches column chunks and decodes them on the GPU in batches, so that reading, copying and decoding overlap."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode import batch, codecs
from dgpuread.decode.nesting import assemble
from dgpuread.decode.options import DecodeOptions
from dgpuread.decode.outputs import Outputs, Slots
from dgpuread.decode.work import TABLES, starts_of
from dgpuread.errors import CorruptFileError, UnsupportedError
from dgpuread.io.fetch import Fetch, fetch
from dgpuread.io.sources import Sources
from dgpuread.ops.concat import concat_columns
from dgpuread.ops.gather import gather
from dgpuread.parquet.format import Codec
from dgpuread.parquet.tree import Node
from dgpuread.table.arrow import to_device
from dgpuread.table.column import DeviceColumn

# `leaf` counts through the leaves of all nodes, `values` and `uncompressed` are the footer's for the whole chunk,
# `partial` says that some data pages are left out, and `ranges` is how many ranges hold the bytes.
CHUNK = np.dtype(
    [(name, "i8") for name in ("file", "leaf", "codec", "rows", "values", "uncompressed")]
    + [("partial", "?"), ("ranges", "i8")]
)

WINDOW = 7 << 28  # of device memory, for the bytes and scratch of the batches in flight
NVCOMP_WINDOW = 8 << 30  # nvCOMP takes tens of milliseconds over any batch, so many more must be in flight
IN_FLIGHT = 5
SMALLEST_BATCH, LARGEST_BATCH = 32 << 20, 128 << 20  # file bytes. Small ones cost more Python, large ones overlap less
MAX_SLOTS = 2**40

_decoders = ThreadPoolExecutor(32, "dgpuread-decode")


def read_columns(
    nodes: Sequence[Node],
    chunks: np.ndarray,
    sources: Sources,
    ranges: np.ndarray,
    names: Sequence[str],
    options: DecodeOptions,
    window: int | None = None,
) -> tuple[list[DeviceColumn], int]:
    """The columns for `nodes`, and how many bytes the host decompressed.

    A leaf is its `chunks` in order, and their bytes are `ranges` in order. A node of dictionary type has codes into
    its chunks' dictionaries laid end to end. `window` bounds the scratch memory, down to what one chunk needs.
    """
    if not (kept := chunks["rows"] > 0).all():
        chunks, ranges = chunks[kept], ranges[np.repeat(kept, chunks["ranges"])]
    with cuda.finishing():
        leaves, decoded = _Read(nodes, chunks, sources, ranges, names, options).run(window)
        rows = np.bincount(chunks["leaf"], chunks["rows"], len(leaves))
        columns, first = [], 0
        with cuda.traced("assemble"):
            for node in nodes:
                count = len(list(node.leaves()))
                files = names[0] if len(names) == 1 else f"one of {len(names)} files"
                place = f"{files}, column {node.field.name!r}"
                columns.append(assemble(node, leaves[:count], int(rows[first]), _gather_one, place))
                del leaves[:count]
                first += count
    return columns, sum(part.host_decompressed_bytes for part in decoded)


def read_dictionaries(
    nodes: Sequence[Node],
    chunks: np.ndarray,
    sources: Sources,
    ranges: np.ndarray,
    names: Sequence[str],
    options: DecodeOptions,
    window: int | None = None,
) -> list[tuple[DeviceColumn, np.ndarray]]:
    """For each flat node, its chunks' dictionaries end to end and the size of each. `ranges` hold only those pages."""
    kinds = [node.field.type for node in nodes]
    kinds = [kind if pa.types.is_dictionary(kind) else pa.dictionary(pa.int32(), kind) for kind in kinds]
    coded = [replace(node, field=node.field.with_type(kind)) for node, kind in zip(nodes, kinds, strict=True)]
    chunks = chunks.copy()
    chunks["rows"] = 0
    with cuda.finishing():
        leaves, decoded = _Read(coded, chunks, sources, ranges, names, options).run(window)
    sizes = np.concatenate([np.zeros(0, np.int64), *(part.dictionary_sizes for part in decoded)])
    return [(leaf.column.children[0], sizes[chunks["leaf"] == number]) for number, leaf in enumerate(leaves)]


def _in_background(function: Callable[..., batch.Decoded], *arguments: object) -> Future[batch.Decoded]:
    """In the caller's context, which holds its memory allowance."""
    context = copy_context()
    return _decoders.submit(lambda: context.run(function, *arguments))


def _gather_one(column: DeviceColumn, indices: DeviceColumn) -> DeviceColumn:
    return gather([column], indices)[0]


def _join_entries(kind: pa.DataType, parts: list[DeviceColumn]) -> DeviceColumn:
    return concat_columns(parts) if parts else to_device(pa.chunked_array([], kind))


@dataclass
class _Read:
    nodes: Sequence[Node]
    chunks: np.ndarray
    sources: Sources
    ranges: np.ndarray
    names: Sequence[str]
    options: DecodeOptions

    def __post_init__(self) -> None:
        self.leaves = [leaf for node in self.nodes for leaf in node.leaves()]
        chunks = self.chunks
        repeated = np.array([leaf.repetition > 0 for leaf in self.leaves], bool)[chunks["leaf"]]
        self.first_range = starts_of(chunks["ranges"])
        self.plan = np.empty(len(chunks), batch.CHUNK)
        for field in ("leaf", "codec", "rows"):
            self.plan[field] = chunks[field]
        self.plan["size"] = np.diff(starts_of(self.ranges["size"])[self.first_range])
        self.plan["slots"] = np.where(repeated, chunks["values"], chunks["rows"])
        self.plan["at_most"] = repeated & chunks["partial"]
        for chunk in np.flatnonzero((self.plan["slots"] < chunks["rows"]) | (self.plan["slots"] > MAX_SLOTS)):
            raise CorruptFileError(f"{self.place(chunk)}: the footer claims an impossible number of values")
        for chunk in np.flatnonzero(~np.isin(chunks["codec"], codecs.READABLE)):
            codec = "LZO" if chunks["codec"][chunk] == Codec.LZO else f"codec number {chunks['codec'][chunk]}"
            raise UnsupportedError(f"{self.place(chunk)}: compression by {codec} is not supported")

    def place(self, chunk: int | np.integer) -> str:
        leaf = self.leaves[self.chunks["leaf"][chunk]].leaf
        assert leaf
        return f"{self.names[self.chunks['file'][chunk]]}, column {leaf.name!r}"

    def split(self, window: int | None) -> tuple[list[tuple[int, int]], int]:
        """Batches as ranges of chunks, and how many to have in flight."""
        sizes, chunks = self.plan["size"], self.chunks
        by_nvcomp = self.options.nvcomp and np.isin(chunks["codec"], list(codecs.NVCOMP_CODECS)).any()
        in_flight = IN_FLIGHT * (3 if by_nvcomp else 1)
        window = window or min(NVCOMP_WINDOW if by_nvcomp else WINDOW, cuda.budget.available() // 4)
        # Beside its bytes a chunk needs their decompressed form, Marks for that, and Marks and ranks for its slots.
        unpacked = np.where(chunks["partial"], np.minimum(chunks["uncompressed"], 4 * sizes), chunks["uncompressed"])
        scratch = sizes + 1.5 * np.maximum(unpacked, 0) + self.plan["slots"]
        batch_bytes = min(max(sizes.sum() / 4, SMALLEST_BATCH), LARGEST_BATCH)
        shares = np.maximum(sizes / batch_bytes, scratch * in_flight / max(window, 1))
        ends = np.cumsum(shares)
        numbers = ((ends - shares / 2) * np.ceil(ends[-1:]) / np.maximum(ends[-1:], 1)).astype(np.int64)
        bounds = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(chunks)]
        largest = np.add.reduceat(scratch, bounds[:-1]).max(initial=1)
        return list(pairwise(bounds)), int(np.clip(1.2 * window // largest, 1, in_flight))

    def run(self, window: int | None) -> tuple[list[Slots], list[batch.Decoded]]:
        """Fetch each batch as soon as there is room for it, and decode it on a thread of its own."""
        batches, in_flight = self.split(window)
        fetches: deque[Fetch] = deque()
        futures: list[Future[batch.Decoded]] = []
        try:
            fetches.extend(self.fetch(*bounds) for bounds in batches[:in_flight])
            capacities = np.bincount(self.plan["leaf"], self.plan["slots"], len(self.leaves)).astype(np.int64)
            with cuda.traced("allocate"):
                outputs = Outputs(self.nodes, capacities)
            turns = None
            for number, bounds in enumerate(batches):
                if number >= in_flight:
                    futures[number - in_flight].result()
                    fetches.append(self.fetch(*bounds))
                turns = batch.Turns(turns)
                futures.append(_in_background(self.decode, fetches.popleft(), *bounds, outputs, turns))
            decoded = [future.result() for future in futures]
        finally:
            for unused in fetches:
                unused.close()
            wait(futures)
            futures.clear()  # a failed one holds its exception, whose traceback holds this frame
        return outputs.finish(_join_entries), decoded

    def fetch(self, first: int, stop: int) -> Fetch:
        ranges = self.ranges[self.first_range[first] : self.first_range[stop]]
        return fetch(self.sources, ranges, TABLES.constant("PADDING"))

    def decode(self, fetched: Fetch, first: int, stop: int, outputs: Outputs, turns: batch.Turns) -> batch.Decoded:
        try:
            with fetched, cuda.finishing():
                with cuda.traced("fetch"):
                    data = fetched.wait()
                chunks = self.plan[first:stop]
                return batch.decode_batch(data, chunks, outputs, turns, self.options, lambda i: self.place(first + i))
        finally:
            turns.give_up()
