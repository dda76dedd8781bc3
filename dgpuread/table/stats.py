"""What a scan read and what it skipped."""

from __future__ import annotations

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class ScanStats:
    """Counts from the scan that made a table. Those of several scans add up with `+`."""

    bytes_read: int = 0
    row_groups_read: int = 0
    row_groups_skipped: int = 0
    pages_skipped: int = 0
    host_decompressed_bytes: int = 0
    files_unopened: int = 0  # remote ones that partition keys ruled out. Their row groups are not counted

    # The row groups that each stage ruled out, which add up to `row_groups_skipped`.
    skipped_by_partitions: int = 0
    skipped_by_statistics: int = 0
    skipped_by_bloom_filters: int = 0
    skipped_by_dictionaries: int = 0
    skipped_by_page_index: int = 0

    # What the second of two steps left out because no row in it passed the filter.
    pages_skipped_by_mask: int = 0  # among `pages_skipped`
    payloads_skipped: int = 0  # among `row_groups_read`: only their filter columns were read

    def __add__(self, other: ScanStats) -> ScanStats:
        return ScanStats(**{f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)})
