"""The GPU decoder. It cuts a request into batches, so that reading, copying and decoding overlap.

With six batches and three in flight, three threads each take a batch, wait for its bytes, decode it (batch.py) and
take the next:

    caller    fetch 0 | decode 0 | fetch 3 | decode 3 |            merge dictionaries | assemble nested columns
    thread 1  fetch 1 ....| decode 1 | fetch 4 | decode 4 |
    thread 2  fetch 2 ........| decode 2 | fetch 5 | decode 5 |

All batches write into the same columns (outputs.py), so nothing is concatenated afterwards.
"""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.decode import headers
from dgpuread.decode.batch import ClaimOrder, decode_batch, load_kernels
from dgpuread.decode.batching import plan_batches
from dgpuread.decode.codecs.table import CODECS
from dgpuread.decode.dictionaries import with_dictionaries
from dgpuread.decode.faults import page_error
from dgpuread.decode.leaves import Leaves
from dgpuread.decode.nesting import assemble
from dgpuread.decode.outputs import Levels, Outputs
from dgpuread.decode.protocol import DecodedColumns, DecodedDictionaries, DecodeRequest, DeviceBytes
from dgpuread.decode.scratch import TABLES
from dgpuread.errors import CorruptFileError
from dgpuread.io.background import in_background
from dgpuread.io.turns import end_turn
from dgpuread.parquet.footer import MAX_CLAIM
from dgpuread.parquet.projection import Projection
from dgpuread.parquet.runs import offsets_from_counts
from dgpuread.table.column import DeviceColumn

_threads = ThreadPoolExecutor(32, "dgpuread-decode")


@cuda.stream_scope()
def read_columns(request: DecodeRequest) -> DecodedColumns:
    nodes, names = list(request.columns.values()), request.file_names
    read = _Read(request)
    leaves, levels = read.run()
    with cuda.traced("assemble"):
        leaves = with_dictionaries(leaves, read.outputs.dictionaries, distinct=True)
        if not levels:
            return DecodedColumns(leaves, read.host_decompressed_bytes)
        rows = np.bincount(request.chunks["leaf"], request.chunks["rows"], len(leaves)).astype(np.int64).tolist()
        files = names[0] if len(names) == 1 else f"one of {len(names)} files"
        return DecodedColumns(assemble(nodes, leaves, levels, rows, files), read.host_decompressed_bytes)


@cuda.stream_scope()
def read_dictionaries(request: DecodeRequest) -> DecodedDictionaries:
    """Reads the column as dictionary codes with no rows, which leaves just its dictionary entries."""
    (key,), (node,) = request.columns, request.leaves
    if not pa.types.is_dictionary(node.field.type):
        node = replace(node, field=node.field.with_type(pa.dictionary(pa.int32(), node.field.type)))
    chunks = request.chunks.copy()
    chunks["rows"] = 0
    read = _Read(replace(request, projection=Projection({key: node}), chunks=chunks))
    (column,) = with_dictionaries(read.run()[0], read.outputs.dictionaries, distinct=False)
    counts = np.zeros(len(chunks), np.int64)
    for (first, _), (chunks_in_batch, own_counts) in zip(read.batches, read.outputs.dictionary_pages, strict=True):
        counts[read.order[first + chunks_in_batch]] = own_counts
    return DecodedDictionaries(column.children[0], counts)


def _leaves(projection: Projection) -> Leaves:
    return Leaves(projection.leaves)


def _nested_leaves(projection: Projection) -> list[int]:
    """The numbers of the leaves that are not columns by themselves."""
    if projection.is_flat:
        return []
    nodes = projection.nodes.values()
    is_nested = [not node.leaf for node in nodes for _ in ((node,) if node.leaf else node.leaves())]
    return [leaf for leaf, nested in enumerate(is_nested) if nested]


class _Read:
    """One request on its way through the batches."""

    def __init__(self, request: DecodeRequest) -> None:
        self.request, self.leaves = request, request.projection.derived(_leaves)
        chunks = request.chunks
        self.is_repeated = self.leaves.structs["max_repetition"][chunks["leaf"]] > 0
        self.chunk_entries = np.where(self.is_repeated, chunks["values"], chunks["rows"])
        impossible = (self.chunk_entries < chunks["rows"]) | (self.chunk_entries > MAX_CLAIM)
        if impossible.any():
            place = request.place(impossible.argmax())
            raise CorruptFileError(f"{place}: the footer claims an impossible number of values")

        output_bytes = int((self.leaves.structs["width"][chunks["leaf"]] * self.chunk_entries.astype(float)).sum())
        self.batch_numbers, self.in_flight, starts_early = plan_batches(request, self.chunk_entries, output_bytes)
        self.early = request.early if starts_early else None
        if request.early and not starts_early:
            request.early.data.close()
        starts = np.flatnonzero(np.diff(self.batch_numbers, prepend=-1)).tolist()
        self.batches = list(pairwise([*starts, len(chunks)]))  # The first chunk of each, and the one after its last.

        self._lock = threading.Lock()  # Guards the three fields below.
        self._waiting = deque(self.batches)
        self._prefetched: deque[DeviceBytes] = deque()  # The bytes of the first few waiting batches.
        self._last_claims: ClaimOrder | None = None

    def run(self) -> tuple[list[DeviceColumn], dict[int, Levels]]:
        """Decode every batch, and return what `Outputs.finish` gives."""
        try:
            # The copies start first, and run while the kernels are loaded and the columns allocated.
            self._prefetched.extend(self._fetch(*batch) for batch in self.batches[: self.in_flight])
            load_kernels(self.request.codecs, self.request.options)
            with cuda.traced("allocate"):
                self._allocate()
            end_turn()
            helpers = [self._decode_batches] * (len(self._prefetched) - 1)
            if helpers:
                cuda.synchronize()  # After this, the other threads' streams may use the outputs.
            with in_background(_threads, helpers) as futures:
                try:
                    self.host_decompressed_bytes = self._decode_batches()
                finally:
                    self._stop()
                # A helper that has not started by now has nothing left to do.
                self.host_decompressed_bytes += sum(future.result() for future in futures if not future.cancel())
        finally:
            self._stop()
            while self._prefetched:
                self._prefetched.pop().close()
        return self._finish()

    def _allocate(self) -> None:
        leaf_entries = self._upload_chunks()
        self.outputs = Outputs(self.leaves, leaf_entries, self.request.projection.derived(_nested_leaves))
        # The kernels count the rows of each chunk under a list, so that the footer's figure can be checked.
        self.rows_found = cuda.zeros(8 * len(self.order) if self.is_repeated.any() else 0)

    def _upload_chunks(self) -> np.ndarray:
        """Make the table of `Chunk` structs (headers.cu), and return the number of entries in each leaf.

        The table is sorted by batch, and within a batch by leaf, with string leaves first. That makes a leaf's strips
        consecutive, and lets the string kernels run on a prefix of the strips. `order` maps it back to the request.
        """
        chunks, offsets, leaf_count = self.request.chunks, self.request.source.offsets, len(self.leaves)
        leaf_keys = np.arange(leaf_count) + leaf_count * ~self.leaves.is_string
        keys = leaf_keys.astype(np.min_scalar_type(2 * leaf_count))[chunks["leaf"]]  # NumPy radix-sorts narrow keys.
        by_leaf = np.argsort(keys, kind="stable")
        keys = keys[by_leaf]
        entries_before_chunk = offsets_from_counts(self.chunk_entries[by_leaf])
        entries_before_key = entries_before_chunk[np.searchsorted(keys, np.arange(2 * leaf_count + 1))]
        first_entries = entries_before_chunk[:-1] - entries_before_key[keys]

        by_batch = np.argsort(self.batch_numbers[by_leaf], kind="stable")
        self.order = order = by_leaf[by_batch]
        codecs = chunks["codec"][order]
        max_expansions = np.zeros(max(CODECS) + 1, np.uint32)
        for codec in self.request.codecs:
            max_expansions[codec] = CODECS[codec].max_expansion
        positions = offsets[:-1].copy()
        if self.early:
            _, stop = self.batches[0]
            positions[:stop] = self.early.positions[:stop]
        structs = headers.KERNELS.array(
            "Chunk",
            len(order),
            at=positions[order],
            size=offsets[order + 1] - offsets[order],
            values=self.chunk_entries[order],
            first_entry=first_entries[by_batch],
            leaf=chunks["leaf"][order],
            max_expansion=max_expansions[codecs],
            codec=codecs,
            needs_filler=(self.is_repeated & chunks["partial"])[order],
        )
        self.chunk_table = cuda.upload(structs)
        return np.diff(entries_before_key)[leaf_keys]

    def _fetch(self, first: int, stop: int) -> DeviceBytes:
        if self.early and not first:
            return self.early.data
        return self.request.source.to_device(first, stop, TABLES.constant("PADDING"))

    def _stop(self) -> None:
        """Let no thread take another batch."""
        with self._lock:
            self._waiting.clear()

    @cuda.stream_scope()
    def _decode_batches(self) -> int:
        """Take and decode batches until none is left. Returns how many bytes the host decompressed."""
        host_bytes = 0
        try:
            while True:
                with self._lock:
                    if not self._waiting:
                        return host_bytes
                    fetched = self._prefetched.popleft() if self._prefetched else self._fetch(*self._waiting[0])
                    first, stop = self._waiting.popleft()
                    claims = self._last_claims = ClaimOrder(self._last_claims)
                try:
                    host_bytes += self._decode_batch(fetched, first, stop, claims)
                finally:
                    claims.give_up()
        finally:
            self._stop()

    def _decode_batch(self, fetched: DeviceBytes, first: int, stop: int, claims: ClaimOrder) -> int:
        def place(chunk_in_batch: int) -> str:
            return self.request.place(self.order[first + chunk_in_batch])

        with closing(fetched):
            with cuda.traced("fetch"):
                data = fetched.wait()
            with cuda.traced("headers"):
                chunk_bytes = headers.KERNELS.struct("Chunk").itemsize
                chunks = self.chunk_table.view(first * chunk_bytes, (stop - first) * chunk_bytes)
                origin = data.ptr - int(self.request.source.offsets[first])
                found = headers.Headers(chunks, origin, data.nbytes, self.outputs.table, place)
            return decode_batch(found, self.outputs, self.rows_found.ptr + 8 * first, claims, self.request.options)

    def _finish(self) -> tuple[list[DeviceColumn], dict[int, Levels]]:
        if not self.outputs.has_levels:
            return self.outputs.finish([0] * len(self.leaves))
        has_nulls, rows_found = cuda.download_all([self.outputs.has_nulls, self.rows_found])
        if len(rows_found):
            wrong = self.is_repeated[self.order] & (
                rows_found.view(np.int64) != self.request.chunks["rows"][self.order]
            )
            if wrong.any():
                raise page_error(self.request.place(self.order[wrong.argmax()]), "WRONG_ROW_COUNT")
        return self.outputs.finish(has_nulls.view(np.uint32).tolist())
