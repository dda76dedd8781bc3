"""What a scan read and what it skipped."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import ClassVar


@dataclass(frozen=True)
class ScanStats:
    """Counts from the scans behind a table. Those of several scans add up with `+`.

    A read puts them on its result, and so does each task of a frame. The operations on tables do not track them.
    What a query reads once and uses in several places counts once.
    """

    bytes_read: int = 0
    row_groups_read: int = 0
    row_groups_skipped: int = 0
    pages_skipped: int = 0
    host_decompressed_bytes: int = 0
    files_unopened: int = 0  # remote files that partition keys ruled out. Their row groups are not counted

    # The row groups that each stage ruled out, which add up to `row_groups_skipped`.
    skipped_by_partitions: int = 0
    skipped_by_statistics: int = 0
    skipped_by_bloom_filters: int = 0
    skipped_by_dictionaries: int = 0
    skipped_by_page_index: int = 0

    # What a two-step read did not read of the payload columns, because no row there passed the filter.
    pages_skipped_by_mask: int = 0  # among `pages_skipped`
    payloads_skipped: int = 0  # row groups, among `row_groups_read`, of which only the filter columns were read

    # The part of the counts that each shared read made, by its name. It is not a field, so it is not shown or compared.
    _shared: ClassVar[Mapping[Hashable, list[int]]] = {}

    def __add__(self, other: ScanStats) -> ScanStats:
        return total_stats([self, other])


_counts = attrgetter(*(each.name for each in fields(ScanStats)))


def total_stats(parts: Sequence[ScanStats]) -> ScanStats:
    """Adds up any number of counts in linear time. `sum` would copy the names of the shared reads at each step."""
    if len(parts) == 1:
        return parts[0]
    shared: dict[Hashable, list[int]] = {}
    repeats = []
    for part in parts:
        repeats += [counts for name, counts in part._shared.items() if name in shared]
        shared.update(part._shared)
    totals = list(map(sum, zip(*map(_counts, parts), strict=True)))
    return _with_shared(_without(totals, repeats), shared)


def counted_once(stats: ScanStats, name: Hashable) -> ScanStats:
    """Returns the same counts as those of the shared read `name`, which any sum has only once."""
    if name in stats._shared:
        return stats
    counts = _counts(stats)
    return _with_shared(counts, {**stats._shared, name: _without(counts, stats._shared.values())})


def _without(counts: Sequence[int], parts: Iterable[list[int]]) -> list[int]:
    return [count - sum(taken) for count, *taken in zip(counts, *parts, strict=True)]


def _with_shared(counts: Sequence[int], shared: Mapping[Hashable, list[int]]) -> ScanStats:
    stats = ScanStats(*counts)
    if shared:
        vars(stats)["_shared"] = shared
    return stats
