"""Decodes one batch of column chunks, all columns in the same few launches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from dgpuread import cuda
from dgpuread.decode import headers as page_headers
from dgpuread.decode.codecs import decompress_pages
from dgpuread.decode.faults import Faults
from dgpuread.decode.options import DecodeOptions
from dgpuread.decode.outputs import Outputs
from dgpuread.decode.pages import find_sections, index_pages
from dgpuread.decode.strips import Strips
from dgpuread.decode.work import starts_of

CHUNK = np.dtype([("leaf", "i8"), ("codec", "i8"), ("size", "i8"), ("rows", "i8"), ("slots", "i8"), ("at_most", "?")])


class Turns:
    """A batch's place in the queue for each kind of claim: it claims after the batch before it has."""

    KINDS = ("slots", "codes", "bytes")

    def __init__(self, previous: Turns | None = None) -> None:
        self._before = previous._taken if previous else None
        self._taken: dict[str, threading.Event] = {kind: threading.Event() for kind in self.KINDS}

    @contextmanager
    def take(self, kind: str) -> Iterator[None]:
        if self._before:
            self._before[kind].wait()
        try:
            yield
        finally:
            self._taken[kind].set()

    def give_up(self) -> None:
        """Pass any turn not yet taken, so that later batches do not wait for ever."""
        for kind in self.KINDS:
            with self.take(kind):
                pass


@dataclass(frozen=True)
class Decoded:
    host_decompressed_bytes: int
    dictionary_sizes: np.ndarray  # of each chunk


def decode_batch(
    data: cuda.Buffer,
    chunks: np.ndarray,
    outputs: Outputs,
    turns: Turns,
    options: DecodeOptions,
    place: Callable[[int], str],
) -> Decoded:
    """Decode `chunks`, which lie end to end in `data` before PADDING bytes, into `outputs`. `place` names a chunk."""
    order = np.argsort(chunks["leaf"], kind="stable")
    faults = Faults(lambda chunk: place(int(order[chunk])))
    with cuda.traced("headers"):
        headers = page_headers.read_headers(_describe(data, chunks, order, outputs), faults)
        if options.verify_checksums:
            page_headers.verify_checksums(headers, faults)
    with cuda.traced("decompress"):
        _bodies, on_host = decompress_pages(headers, faults, options)
    with cuda.traced("index"):
        pages = find_sections(headers, outputs.table, faults)
        with turns.take("slots"):
            pages["first_slot"] = outputs.slots.claim(pages["leaf"], pages["count"] * ~pages["is_dictionary"])
        strips = Strips(pages, outputs, faults)
        table, _scratch = index_pages(pages, outputs.table, faults)
    with cuda.traced("values"):
        rows = cuda.zeros(8 * len(chunks))
        strips.decode_levels(table, rows)
        if outputs.converts("CODES").any():
            _decode_entries(table, pages.dtype, strips, turns.take("codes"))
        strips.write(table, turns.take("bytes"))
        found_rows = faults.wait(rows)[0].view(np.int64)
    repeated = outputs.leaves["max_repetition"][chunks["leaf"][order]] > 0
    faults.refuse(np.flatnonzero(repeated & (found_rows != chunks["rows"][order])), "WRONG_ROW_COUNT")
    sizes = np.bincount(order[pages["chunk"]], pages["count"] * pages["is_dictionary"], len(chunks))
    return Decoded(on_host, sizes.astype(np.int64))


def _describe(data: cuda.Buffer, chunks: np.ndarray, order: np.ndarray, outputs: Outputs) -> np.ndarray:
    table = np.zeros(len(chunks), page_headers.KERNELS.struct("Chunk"))
    table["data"] = data.ptr + starts_of(chunks["size"])[order]
    table["values"] = chunks["slots"][order]
    for field in ("size", "leaf", "codec", "at_most"):
        table[field] = chunks[field][order]
    table["always_compressed"] = outputs.always_compressed[table["leaf"]]
    return table


def _decode_entries(
    table: cuda.Buffer, page_type: np.dtype, strips: Strips, turn: AbstractContextManager[None]
) -> None:
    """Number and decode the dictionary entries of leaves that are read as codes.

    Their entries are those of the dictionary pages, and every value of the pages that use no dictionary.
    """
    outputs, faults = strips.outputs, strips.faults
    pages = faults.wait(table)[0].view(page_type)
    coded = np.flatnonzero(outputs.converts("CODES")).tolist()
    chosen = np.flatnonzero(np.isin(pages["leaf"], coded) & (pages["dictionary"] < 0))
    entries = pages[chosen]
    entries["count"] = strips.value_counts(pages)[chosen]
    entries["is_dictionary"] = entries["has_nulls"] = False
    entries["leaf"] = np.searchsorted(coded, entries["leaf"])
    totals = np.bincount(entries["leaf"], entries["count"], len(coded)).astype(np.int64)
    parts = Outputs([outputs.value_node(leaf) for leaf in coded], totals)
    entries["first_slot"] = parts.slots.claim(entries["leaf"], entries["count"])
    Strips(entries, parts, faults).write(cuda.upload(entries), nullcontext())
    with turn:
        pages["first_code"][chosen] = outputs.claim_codes(pages["leaf"][chosen], entries["count"])
        for leaf, part in zip(coded, parts.finish(), strict=True):
            outputs.entries[leaf].append(part.column)
    cuda.upload(pages, table)
