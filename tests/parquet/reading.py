"""Metadata parsed straight from files held as bytes."""

import numpy as np

from dgpuread.parquet.footer import HEAD_BYTES, TAIL_BYTES, footer_lengths, parse_footers
from dgpuread.parquet.runs import firsts


def footers_of(*files):
    sizes, names = np.array([len(file) for file in files]), [f"file{i}" for i in range(len(files))]
    tails = np.frombuffer(b"".join(file[-TAIL_BYTES:].rjust(TAIL_BYTES) for file in files), np.uint8)
    lengths = footer_lengths(tails, sizes, names, lambda i: files[i][:HEAD_BYTES])
    data = b"".join(file[-TAIL_BYTES - length : -TAIL_BYTES] for file, length in zip(files, lengths, strict=True))
    return parse_footers(np.frombuffer(data, np.uint8), firsts(lengths), lengths, sizes, names)


class Column:
    """One flat column of one file, with the arguments that the pruning functions take."""

    def __init__(self, file, name=None):
        self.file, self.footers = file, footers_of(file)
        self.node = self.footers.schemas[0].nodes(name and [name])[0]
        self.chunks = self.footers.row_groups["first_chunk"] + self.node.leaf.index
        self.extras = self.footers.extras(self.chunks)

    def read(self, extra):
        starts, sizes = self.extras[f"{extra}_start"], self.extras[f"{extra}_size"]
        data = b"".join(self.file[start : start + size] for start, size in zip(starts, sizes, strict=True))
        return np.frombuffer(data, np.uint8), sizes
