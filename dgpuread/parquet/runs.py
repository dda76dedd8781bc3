"""Arithmetic on runs that lie back to back, such as the pages of chunks or the rows of row groups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike


def firsts(counts: np.ndarray) -> np.ndarray:
    """Returns where each run starts: counts [2, 1, 3] give [0, 2, 3]."""
    return counts.cumsum() - counts


def offsets_from_counts(counts: ArrayLike) -> np.ndarray:
    """Returns where each run starts, and where the last one stops: counts [2, 1, 3] give [0, 2, 3, 6]."""
    counts = np.asarray(counts).ravel()
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=offsets[1:])
    return offsets


def groups_within(sizes: Sequence[int] | np.ndarray, limit: int) -> Iterator[slice]:
    """Consecutive groups that each total at most `limit`, or have one member: 3, 3, 9, 1 within 6 is 3 3 | 9 | 1."""
    starts, first = offsets_from_counts(np.asarray(sizes, np.int64)), 0
    while first < len(sizes):
        stop = max(first + 1, int(starts.searchsorted(starts[first] + limit, "right")) - 1)
        yield slice(first, stop)
        first = stop


def positions(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the integers of all the runs: starts [10, 20] and counts [2, 1] give [10, 11, 20]."""
    return (starts - firsts(counts)).repeat(counts) + np.arange(counts.sum())


def expand(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (run, position) for each element: starts [10, 20] and counts [2, 1] give [0, 0, 1] and [10, 11, 20]."""
    return np.repeat(np.arange(len(counts)), counts), positions(starts, counts)
