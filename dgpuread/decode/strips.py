"""Launches the kernels that go through pages strip by strip: levels, fixed-width values and strings."""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np

from dgpuread import cuda
from dgpuread.decode.faults import Faults
from dgpuread.decode.outputs import Outputs
from dgpuread.decode.work import TABLES, Work, ceil_divide, record

LEVELS = cuda.Module("decode/levels.cu")
VALUES = cuda.Module("decode/values.cu")
STRINGS = cuda.Module("decode/strings.cu")


class Strips:
    """The strips of `pages`, whose slots have been claimed. Making it plans the levels, so upload the pages after."""

    def __init__(self, pages: np.ndarray, outputs: Outputs, faults: Faults) -> None:
        self.outputs, self.faults = outputs, faults
        self.leaves = pages["leaf"].astype(np.intp)
        self.slots = np.where(pages["is_dictionary"], 0, pages["count"])
        self.counts = (self.slots > 0) * ceil_divide(pages["first_slot"] % 32 + self.slots, TABLES.constant("STRIP"))
        self.levels = Work(self.counts * (pages["has_nulls"] | (outputs.leaves["definitions"] != 0)[self.leaves]))
        pages["first_strip"] = self.levels.starts[:-1]
        self.present = cuda.empty(self.levels.total * TABLES.constant("STRIP") // 8)
        self.ranks = cuda.empty(8 * (self.levels.total + 1))

    def _launch(self, module: cuda.Module, kernel: str, table: cuda.Buffer, work: Work, *more: object) -> None:
        tables = record(
            "Tables",
            pages=table,
            leaves=self.outputs.table,
            present=self.present,
            ranks=self.ranks,
            faults=self.faults.buffer,
        )
        blocks = cuda.blocks_for(work.total, TABLES.constant("STRIP_WARPS"))
        module.launch(kernel, blocks, TABLES.constant("STRIP_THREADS"), tables, work.argument, *more)  # type: ignore[arg-type]

    def decode_levels(self, table: cuda.Buffer, chunk_rows: cuda.Buffer) -> None:
        """Also adds to `chunk_rows` the rows of each chunk that is under a list."""
        if self.levels.total:
            counts = cuda.empty(4 * self.levels.total)
            self._launch(LEVELS, "decode_levels", table, self.levels, counts, chunk_rows, self.outputs.has_nulls)
            cuda.prefix_sum(counts, self.levels.total, 4, self.ranks)

    def value_counts(self, pages: np.ndarray) -> np.ndarray:
        """How many slots of each page are not null."""
        if not self.levels.total:
            return pages["count"]
        ranks = cuda.download(self.ranks, np.int64)
        return np.where(pages["has_nulls"], np.diff(ranks[self.levels.starts]), pages["count"])

    def write(self, table: cuda.Buffer, turn: AbstractContextManager[None]) -> None:
        """Write every value to its leaf. Space for strings is claimed inside `turn`."""
        is_text = self.outputs.converts("STRINGS")[self.leaves]
        text, fixed = Work(self.counts * is_text), Work(self.counts * ~is_text)
        sizes = np.zeros(len(is_text), np.int64)
        if text.total:
            strip_bytes, page_bytes = cuda.empty(8 * (text.total + 1)), cuda.zeros(sizes.nbytes)
            self._launch(STRINGS, "measure_strings", table, text, strip_bytes, page_bytes)
            sizes = self.faults.wait(page_bytes)[0].view(np.int64)
        with turn:
            offsets, addresses = self.outputs.claim_bytes(self.leaves, sizes, self.slots)
        if fixed.total:
            self._launch(VALUES, "write_values", table, fixed)
        if text.total:
            cuda.prefix_sum(strip_bytes, text.total, out=strip_bytes)
            places = np.empty(len(sizes), STRINGS.struct("Placement"))
            parts = 1 + sizes // (np.maximum(self.counts, 1) * STRINGS.constant("PART_BYTES"))
            places["bytes"], places["offset"], places["parts"] = addresses, offsets, parts
            work = Work(self.counts * is_text * parts)
            self._launch(STRINGS, "write_strings", table, work, text.argument, strip_bytes, cuda.upload(places))
