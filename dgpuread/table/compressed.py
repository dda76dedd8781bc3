"""Compresses packed bytes on the device, so that fewer of them cross the link and fill the host's memory.

Columns are wider than most of their values need. So the bytes are cut into sheets of 256 words of 16 bytes. Plane p of
a sheet is bit p of each of its words, and a plane whose bits are all equal is left out. A compressed sheet is:

    a SheetHeader: its first word, and a bit for each plane that varies     48 bytes
    those planes, with a one where a word differs from the first            32 bytes each

Offsets and sorted keys differ little from their neighbours. So if it leaves fewer planes, each 8 bytes of a sheet are
first replaced by their difference from the 8 before.

For example, 512 int64 values below 1,024 take 48 + 20 * 32 bytes, ASCII text loses an eighth, and random bytes grow by
1.2%. The format needs no types, and any range of the bytes can be read from the sheets that it touches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dgpuread import cuda
from dgpuread.cuda.staging import PinnedStaging
from dgpuread.errors import OutOfMemoryError
from dgpuread.parquet.runs import firsts, groups_within, offsets_from_counts
from dgpuread.table.packed import Packer

KERNELS = cuda.Module("table/compressed.cu")
WORD_BYTES, PLANE_BYTES, SHEET_BYTES = map(KERNELS.constant, ["WORD_BYTES", "PLANE_BYTES", "SHEET_BYTES"])
WINDOW_BYTES = 256 << 20  # of device memory, through which the compressed bytes pass
PINNED_WINDOW_BYTES = 16 << 20  # used instead when the device has no room for that
HOST_BATCH_SHEETS = 64  # The host restores so many at a time, which stay in its cache.


class Excerpt(NamedTuple):
    """The compressed sheets that hold a range of the packed bytes. That range is `nbytes` of theirs from `skip` on."""

    sheets: np.ndarray
    offsets: np.ndarray  # where each sheet starts among all the compressed bytes, and where the last one stops
    skip: int
    nbytes: int


class _Scratch:
    """Memory that kernels fill for the host. It is on the device, or else `pinned_bytes` of pinned memory."""

    def __init__(self, nbytes: int, pinned_bytes: int) -> None:
        self._pinned = None
        try:
            self.buffer = cuda.empty(nbytes)
        except OutOfMemoryError:
            self._pinned = PinnedStaging(pinned_bytes)
            self.buffer = self._pinned.buffer

    def read_into(self, target: np.ndarray) -> None:
        if self._pinned:
            cuda.synchronize()
            target[:] = self._pinned.bytes[: len(target)]
        else:
            cuda.download_into(self.buffer.view(0, len(target)), target)


@cuda.stream_scope()
def compress(packer: Packer) -> tuple[np.ndarray, np.ndarray]:
    """Returns the compressed bytes in host memory, and the offsets of their sheets. It works on a full device too."""
    sheets = cuda.blocks_for(packer.nbytes, SHEET_BYTES)
    buffers, _lists = packer.on_device()
    offsets = np.empty(sheets + 1, np.int64)
    measured = _Scratch(offsets.nbytes, offsets.nbytes)
    cuda.launch_per_item(KERNELS, "measure_sheets", sheets * cuda.WARP, buffers, sheets, measured.buffer)
    cuda.prefix_sum(measured.buffer, sheets, out=measured.buffer)
    measured.read_into(offsets.view(np.uint8))

    array = np.empty(offsets[-1], np.uint8)
    window = _Scratch(min(len(array), WINDOW_BYTES), min(len(array), PINNED_WINDOW_BYTES))
    for run in groups_within(np.diff(offsets), window.buffer.nbytes):
        arguments = buffers, run.start, run.stop, measured.buffer, window.buffer
        cuda.launch_per_item(KERNELS, "compress_sheets", (run.stop - run.start) * cuda.WARP, *arguments)
        window.read_into(array[offsets[run.start] : offsets[run.stop]])
    return array, offsets


def decompress(excerpts: Sequence[Excerpt], uploaded: cuda.Buffer, target: cuda.Buffer) -> None:
    """Writes the excerpts' ranges end to end into `target`. `uploaded` has their sheets end to end.

    The ranges start and stop at multiples of 16.
    """
    _, bounds, skips, sizes = zip(*excerpts, strict=True)
    sheet_bytes = np.concatenate([each[1:] for each in bounds]) - np.concatenate([each[:-1] for each in bounds])
    sheets, count = len(sheet_bytes), len(excerpts)
    first_sheets = firsts(np.array([len(each) - 1 for each in bounds]))
    lists = cuda.upload(np.concatenate([first_sheets, skips, offsets_from_counts(sizes), firsts(sheet_bytes)]))
    places = {name: lists.view(8 * count * row) for row, name in enumerate(["first_sheets", "skips", "targets"])}
    arguments = uploaded, sheets, lists.view(8 * (3 * count + 1)), KERNELS.pack("Excerpts", count=count, **places)
    cuda.launch_per_item(KERNELS, "decompress_sheets", sheets * cuda.WARP, *arguments, target)


def decompress_on_host(excerpt: Excerpt) -> np.ndarray:
    """The twin of `decompress`, for one excerpt."""
    offsets = excerpt.offsets - excerpt.offsets[0]
    halves = np.empty((len(offsets) - 1, SHEET_BYTES // 8), np.uint64)
    for first in range(0, len(halves), HOST_BATCH_SHEETS):
        bounds = offsets[first : first + HOST_BATCH_SHEETS + 1]
        sheets = excerpt.sheets[bounds[0] : bounds[-1]]
        halves[first : first + HOST_BATCH_SHEETS] = _restored(sheets, bounds[:-1] - bounds[0])
    return halves.view(np.uint8).reshape(-1)[excerpt.skip : excerpt.skip + excerpt.nbytes]


def _restored(sheets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The twin of `restore_sheet`. Returns a row of uint64 for each of the sheets, which begin at `starts`."""
    count, header_type = len(starts), KERNELS.struct("SheetHeader")
    in_headers = starts[:, None] + np.arange(header_type.itemsize)
    headers = sheets[in_headers].view(header_type)[:, 0]
    planes = np.zeros((count, WORD_BYTES, 8, PLANE_BYTES), np.uint8)  # by byte of the word, bit of that byte, and lane
    varies = np.unpackbits(headers["varying"].view(np.uint8), axis=1, bitorder="little").view(bool)
    planes[varies.reshape(planes.shape[:3])] = np.delete(sheets, in_headers).reshape(-1, PLANE_BYTES)

    bits = np.ascontiguousarray(planes.swapaxes(2, 3)).view(np.uint64)
    for shift, mask in (7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0):  # as `transposed`
        swapped = (bits ^ bits >> shift) & mask
        bits ^= swapped | swapped << shift
    words = np.ascontiguousarray(bits.view(np.uint8).reshape(count, WORD_BYTES, -1).swapaxes(1, 2)).view(np.uint64)
    halves = (words ^ headers["first"][:, None]).reshape(count, -1)
    summed = headers["has_differences"] != 0
    halves[summed] = headers["start"][summed, None] + halves[summed].cumsum(axis=1)
    return halves
