"""Compresses packed bytes on the device, so that fewer of them cross the link and fill the host's memory.

Columns are wider than most of their values need, and an offset differs little from its neighbours. So the bytes are
cut into sheets of 512 words of 8 bytes. Plane p of a sheet is byte p of each of its words, and a plane whose bytes are
all equal is left out. A compressed sheet is:

    its first word, which gives the byte of each constant plane             8 bytes
    a bit for each plane that varies, and zeros                             8 bytes
    the planes that vary                                                    512 bytes each

For example, 512 int64 values below 65,536 take 16 + 2 * 512 bytes, and random bytes grow by 0.4%. The format needs no
types, and any range of the bytes can be read from the sheets that it touches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dgpuread import cuda
from dgpuread.cuda.staging import PinnedStaging
from dgpuread.cuda.transfer import ARENA_BYTES
from dgpuread.errors import OutOfMemoryError
from dgpuread.parquet.runs import firsts, offsets_from_counts
from dgpuread.table.packed import Packer

KERNELS = cuda.Module("table/compressed.cu")
PLANES, PLANE_BYTES, SHEET_BYTES, HEADER_BYTES = map(
    KERNELS.constant, ["PLANES", "PLANE_BYTES", "SHEET_BYTES", "HEADER_BYTES"]
)
WINDOW_BYTES = 256 << 20  # of device memory, through which the compressed bytes pass
PINNED_WINDOW_BYTES = 16 << 20  # used instead when the device has no room for that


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
        elif len(target) <= ARENA_BYTES:  # This does not wait for the staging buffers that large downloads share.
            target[:] = cuda.download(self.buffer.view(0, len(target)))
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

    array, first = np.empty(offsets[-1], np.uint8), 0
    window = _Scratch(min(len(array), WINDOW_BYTES), min(len(array), PINNED_WINDOW_BYTES))
    while first < sheets:
        stop = int(offsets.searchsorted(offsets[first] + window.buffer.nbytes, "right")) - 1
        arguments = buffers, first, stop, measured.buffer, window.buffer
        cuda.launch_per_item(KERNELS, "compress_sheets", (stop - first) * cuda.WARP, *arguments)
        window.read_into(array[offsets[first] : offsets[stop]])
        first = stop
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
    if not excerpt.nbytes:
        return np.empty(0, np.uint8)
    starts = excerpt.offsets[:-1] - excerpt.offsets[0]
    headers = sliding_window_view(excerpt.sheets, HEADER_BYTES)[starts]
    result = headers.view(np.uint64)[:, :1].repeat(PLANE_BYTES, axis=1).view(np.uint8)
    starts += HEADER_BYTES
    for plane in range(PLANES):
        if len(varying := np.flatnonzero(headers[:, PLANES] >> plane & 1)):
            result[varying, plane::PLANES] = sliding_window_view(excerpt.sheets, PLANE_BYTES)[starts[varying]]
            starts[varying] += PLANE_BYTES
    return result.reshape(-1)[excerpt.skip : excerpt.skip + excerpt.nbytes]
