"""From column chunks in device memory to a table of their page headers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dgpuread import cuda
from dgpuread.decode.faults import Faults
from dgpuread.decode.scratch import Scratch, size_of

KERNELS = cuda.Module("decode/headers.cu")
CHECKSUM = cuda.Module("decode/checksum.cu")

# These give a first guess at the number of pages. If it is too low, the headers are walked a second time.
PAGES_PER_CHUNK, BYTES_PER_PAGE = 4, 4096


class Headers:
    """The page headers of a batch.

    `chunks` is a table of `Chunk` structs (headers.cu), whose pages take `nbytes` in all and whose positions count
    from the address `origin`. `leaves` is the table of `Leaf` structs, and `place` names a chunk in an error.
    """

    table: cuda.Buffer  # A `Header` for each page, in no particular order.
    sizes: dict[str, int]  # The `BatchSizes`.
    first_strips: cuda.Buffer  # The number of each chunk's first strip, as int64.
    faults: Faults

    def __init__(
        self, chunks: cuda.Buffer, origin: int, nbytes: int, leaves: cuda.Buffer, place: Callable[[int], str]
    ) -> None:
        count, sizes_type = chunks.nbytes // KERNELS.struct("Chunk").itemsize, KERNELS.struct("BatchSizes")
        capacity = PAGES_PER_CHUNK * count + nbytes // BYTES_PER_PAGE
        while True:
            scratch = Scratch(
                {"faults": 8, "sizes": sizes_type.itemsize, "strips": 4 * count, "table": size_of("Header", capacity)}
            )
            self.faults = Faults(scratch.part("faults"), place)
            outputs = (scratch["table"], capacity, scratch["strips"], scratch["sizes"], scratch["faults"])
            KERNELS.launch("walk_headers", count, 1, chunks, origin, leaves, *outputs)
            self.first_strips = cuda.prefix_sum(scratch.part("strips"), count, 4)
            totals = self.faults.wait(scratch.part("sizes"))[0].view(np.uint64).tolist()
            self.sizes = dict(zip(sizes_type.names or (), totals, strict=True))
            if self.sizes["pages"] <= capacity:
                break
            capacity = self.sizes["pages"]
        self.table = scratch.part("table", size_of("Header", self.sizes["pages"]))

    def verify_checksums(self) -> None:
        """Queue the check of each page that has a CRC. The next wait raises a mismatch. With no CRCs, do nothing."""
        pages, tiles = self.sizes["pages"], self.sizes["checksum_tiles"]
        if not tiles:
            return
        tile_counts, remainders = cuda.empty(4 * pages), cuda.zeros(4 * pages)
        cuda.launch_per_item(CHECKSUM, "count_tiles", pages, self.table, pages, tile_counts)
        first_tiles = cuda.prefix_sum(tile_counts, pages, 4)
        cuda.launch_per_item(CHECKSUM, "checksum_tiles", cuda.WARP * tiles, self.table, pages, first_tiles, remainders)
        cuda.launch_per_item(CHECKSUM, "compare_checksums", pages, self.table, pages, remainders, self.faults.word)
