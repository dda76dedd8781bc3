"""Host-side planning that the decode stages share: the tables' layouts, grids of work, and scratch space."""

from __future__ import annotations

import numpy as np

from dgpuread import cuda

TABLES = cuda.Module("decode/strips.cuh")  # never launched: it declares every shared struct and constant


def record(name: str, **fields: object) -> np.ndarray:
    """One struct, to pass to a kernel by value. A Buffer stands for its address."""
    result = np.zeros(1, TABLES.struct(name))
    for field, value in fields.items():
        result[field] = value.ptr if isinstance(value, cuda.Buffer) else value
    return result


def ceil_divide(sizes: np.ndarray, unit: int) -> np.ndarray:
    return (sizes.astype(np.int64) + (unit - 1)) // unit


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Where each of `counts` begins when they lie end to end, and then their total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


class Work:
    """Items of work, `counts[i]` of them for owner i. Kernels take `argument`, and find an item's owner from it."""

    def __init__(self, counts: np.ndarray) -> None:
        self.starts = starts_of(counts)
        self.total = int(self.starts[-1])
        if self.total:
            self._buffer = cuda.upload(self.starts.astype(np.uint32))
            self.argument = record("Work", starts=self._buffer, owners=len(counts), total=self.total)


def carve(sizes: np.ndarray, alignment: int = 32) -> tuple[cuda.Buffer, np.ndarray]:
    """One allocation with an aligned part of each size, and the parts' addresses."""
    starts = starts_of(ceil_divide(sizes, alignment) * alignment)
    buffer = cuda.empty(starts[-1])
    return buffer, starts[:-1] + buffer.ptr


def index_streams(
    module: cuda.Module, kernel: str, addresses: np.ndarray, sizes: np.ndarray, flaws: cuda.Buffer | None = None
) -> None:
    """Write the Marks of the Streams at `addresses`, which have `sizes` bytes, by a kernel built on index.cuh."""
    tiles = ceil_divide(sizes, TABLES.constant("INDEX_TILE"))
    if not tiles.any():
        return
    order = np.argsort(-tiles)
    jobs = np.empty(len(order), TABLES.struct("IndexJob"))
    jobs["stream"], jobs["first_tile"], jobs["number"] = addresses[order], starts_of(tiles[order])[:-1], order
    rounds = Work(len(tiles) - np.cumsum(np.bincount(tiles)[:-1]))
    table, links = cuda.upload(jobs), cuda.zeros(8 * (2 * rounds.total + 1))
    plan = record("IndexPlan", jobs=table, rounds=rounds.argument, links=links, flaws=flaws or 0)
    module.launch(kernel, rounds.total, TABLES.constant("INDEX_THREADS"), plan)
