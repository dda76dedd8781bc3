"""Sets of a dataset's rows, as intervals. Rows are numbered through its row groups laid end to end."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dgpuread.parquet.runs import expand, offsets_from_counts

_ENDLESS = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Rows:
    """Half-open intervals that ascend, are not empty and do not touch. A row's rank is its position in the set."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, starts: ArrayLike, stops: ArrayLike) -> Rows:
        """Returns the union of intervals that may be empty, overlap or come in any order."""
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        filled = starts < stops
        starts, stops = starts[filled], stops[filled]
        if len(starts) < 2:
            return cls(starts, stops)
        starts.sort(kind="stable")
        stops.sort(kind="stable")
        (gaps,) = (starts[1:] > stops[:-1]).nonzero()
        return cls(np.concatenate([starts[:1], starts[gaps + 1]]), np.concatenate([stops[gaps], stops[-1:]]))

    @classmethod
    def union(cls, sets: Iterable[Rows]) -> Rows:
        if len(sets := [rows for rows in sets if rows]) < 2:
            return sets[0] if sets else NO_ROWS
        starts, stops = zip(*((rows.starts, rows.stops) for rows in sets), strict=True)
        return cls.of(np.concatenate(starts), np.concatenate(stops))

    @functools.cached_property
    def _ranks(self) -> np.ndarray:
        return offsets_from_counts(self.stops - self.starts)

    @functools.cached_property
    def _stops_before(self) -> np.ndarray:
        return np.concatenate([[0], self.stops])

    @functools.cached_property
    def count(self) -> int:
        return int(self._ranks[-1])

    def __bool__(self) -> bool:
        return bool(len(self.starts))

    def __and__(self, other: Rows) -> Rows:
        if other is self or not self or other._covers(self):
            return self
        return other if not other or self._covers(other) else Rows(*self.overlaps(other.starts, other.stops)[1:])

    def _covers(self, other: Rows) -> bool:
        """Whether this is a single interval, as most sets are, that holds all of `other`, which is not empty."""
        return len(self.starts) == 1 and self.starts[0] <= other.starts[0] and other.stops[-1] <= self.stops[0]

    def __or__(self, other: Rows) -> Rows:
        return Rows.union([self, other])

    def __sub__(self, other: Rows) -> Rows:
        if not other:
            return self
        return self & Rows(np.concatenate([[-1], other.stops]), np.concatenate([other.starts, [_ENDLESS]]))

    def overlaps(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the parts of these intervals that lie in this set, as each part's interval, start and stop."""
        firsts = self.stops.searchsorted(starts, "right")
        given, own = expand(firsts, (self.starts.searchsorted(stops) - firsts) * (starts < stops))
        return given, np.maximum(starts[given], self.starts[own]), np.minimum(stops[given], self.stops[own])

    def below(self, limits: np.ndarray) -> np.ndarray:
        """Returns how many rows of this set lie before each limit. For a row in the set, that is its rank."""
        begun = self.starts.searchsorted(limits)
        return self._ranks[begun] - np.maximum(self._stops_before[begun] - limits, 0)

    def within(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns how many rows of this set lie in each interval."""
        if len(self.starts) == 1:
            return np.maximum(np.minimum(stops, self.stops) - np.maximum(starts, self.starts), 0)
        return self.below(stops) - self.below(starts)

    def slice(self, first: int, stop: int) -> Rows:
        """Returns the rows whose ranks are in [first, stop)."""
        ranks = np.clip(self._ranks, min(first, self.count), min(stop, self.count))
        return Rows.of(self.starts + ranks[:-1] - self._ranks[:-1], self.starts + ranks[1:] - self._ranks[:-1])


NO_ROWS = Rows.of([], [])
