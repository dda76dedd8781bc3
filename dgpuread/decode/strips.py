"""Launches the kernels that go through pages strip by strip: levels, fixed-width values and strings."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager

from dgpuread import cuda
from dgpuread.decode.faults import Faults
from dgpuread.decode.outputs import Outputs
from dgpuread.decode.scratch import TABLES, Scratch, size_of

LEVELS = cuda.Module("decode/levels.cu")
SHARES = cuda.Module("decode/shares.cu")
VALUES = cuda.Module("decode/values.cu")
STRINGS = cuda.Module("decode/strings.cu")

MOST_WARPS = 1 << 20  # that write strings. It bounds the idle ones when a few strips are very large


class Strips:
    """A batch's strips. `needs` has the numbers of its pages, strips and text_strips."""

    @staticmethod
    def scratch_sizes(outputs: Outputs, needs: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
        """The parts of a Batch, those that start as zeros and the others."""
        strips, with_levels = needs["strips"], needs["strips"] * outputs.any_levels
        present = with_levels * TABLES.constant("STRIP") // 8
        return (
            {"shares": size_of("Share", len(outputs.nodes)), "pages": size_of("Page", needs["pages"])},
            {"owners": 4 * strips, "present": present, "ranks": 8 * with_levels, "starts": 8 * needs["text_strips"]},
        )

    def __init__(self, scratch: Scratch, needs: Mapping[str, int], outputs: Outputs, faults: Faults) -> None:
        self.scratch, self.outputs, self.faults = scratch, outputs, faults
        self.count, self.text_count = needs["strips"], needs["text_strips"]
        self.batch = TABLES.pack("Batch", scratch | {"leaves": outputs.table.ptr, "faults": faults.word.ptr})

    def _launch(self, module: cuda.Module, kernel: str, strips: int, *arguments: int, height: int = 1) -> None:
        blocks = cuda.blocks_for(strips, TABLES.constant("STRIP_WARPS"))
        module.launch(kernel, (blocks, height), TABLES.constant("STRIP_THREADS"), self.batch, *arguments)

    def _sum_by_leaf(self, counts: str, strips: int) -> None:
        arguments = (self.scratch["shares"], self.scratch[counts], strips, counts == "starts")
        SHARES.launch("sum_by_leaf", len(self.outputs.nodes), SHARES.constant("THREADS"), *arguments)

    def decode_levels(self, chunk_rows: int) -> None:
        self._launch(LEVELS, "decode_levels", self.count, self.count, chunk_rows, self.outputs.has_nulls.ptr)
        self._sum_by_leaf("ranks", self.count)

    def write(self, turn: AbstractContextManager[None]) -> None:
        """Write every value to its leaf. Room for strings is claimed inside `turn`."""
        self._launch(VALUES, "write_values", self.count - self.text_count, self.text_count, self.count)
        if not self.text_count:
            return
        self._launch(STRINGS, "measure_strings", self.text_count, self.text_count)
        self._sum_by_leaf("starts", self.text_count)
        shares = self.faults.wait(self.scratch.part("shares"))[0].view(TABLES.struct("Share"))
        with turn:
            self.outputs.claim_bytes(shares)
        cuda.upload(shares, self.scratch.part("shares"))
        parts = max(shares["largest"].tolist()) // STRINGS.constant("PART_BYTES")
        height = 1 + min(parts, MOST_WARPS // self.text_count, 4095)
        self._launch(STRINGS, "write_strings", self.text_count, self.text_count, height=height)
