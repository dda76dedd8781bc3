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

    def __add__(self, other: ScanStats) -> ScanStats:
        return ScanStats(**{f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)})
