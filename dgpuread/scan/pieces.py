"""A dataset cut into pieces, each of which is the row groups that one scan task reads.

A piece names its files and row groups. A worker in another process reads their footers again, and a thread of the
planning process uses those that the planner has parsed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dgpuread.decode.batching import read_in_progress
from dgpuread.expr.expressions import Expression
from dgpuread.io.sources import Sources
from dgpuread.io.turns import turn_to_start
from dgpuread.scan.batches import read_all, row_group_runs
from dgpuread.scan.catalog import Catalog, Key
from dgpuread.scan.dataset import Dataset, Renaming, renamed
from dgpuread.scan.deletes import DeletedRows
from dgpuread.scan.footers import read_footers
from dgpuread.scan.options import Options
from dgpuread.scan.requests import IoCoroutine, run
from dgpuread.scan.row_groups import RowGroupSet
from dgpuread.scan.scan import Scan
from dgpuread.scan.unreadable import failing_files
from dgpuread.table.dispatch import Device, resolve_device
from dgpuread.table.stats import ScanStats
from dgpuread.table.table import Table

WHOLE_FILES = 0  # the blocksize that gives a piece for each file
# With more pieces than this, each parses its own footers, because sharing the planner's costs time for every file.
MAX_SHARING_PIECES = 32
# A local read of fewer bytes is pruned only by its footers. The GPU reads them faster than the later stages run.
QUICK_READ_BYTES = 48 << 20


@dataclass(frozen=True, eq=False)
class Settings:
    """What all the pieces of a dataset share."""

    options: Options
    renaming: Renaming | None
    declared: pa.Schema | None
    # The dataset's columns. They are sent only where its files differ, so that a piece cannot tell from its own.
    all_keys: list[Key] | None
    fields: dict[Key, pa.Field]


class Planned(NamedTuple):
    """What a piece knows in the process that planned it."""

    dataset: Dataset
    positions: np.ndarray  # of the piece's row groups in the dataset
    whole_of: Expression | None  # the predicate, if these are all the row groups that the footers leave for it


@dataclass(frozen=True, eq=False)
class Piece:
    settings: Settings
    sources: Sources
    tail_bytes: list[int]  # of each file: its footer and what follows
    constants: dict[str, pa.ChunkedArray]  # these two as in the Catalog, for this piece's files
    defaults: dict[str, pa.ChunkedArray]
    files: list[int]  # for each row group, its file's position in `sources`
    row_groups: list[int]  # and its number within that file
    deleted: list[DeletedRows | None]  # and its deleted rows
    skip_rows: int
    stored_rows: int  # how many rows follow those
    num_rows: int  # and how many of them are not deleted. The filter has not been applied
    stats: ScanStats  # of planning, which the first piece reports
    planned: Planned | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The dataset holds the footers of all its files, which are too many to send with a task."""
        return {**vars(self), "planned": None}

    @property
    def names(self) -> list[str]:
        return self.sources.names


def split(dataset: Dataset, columns: Sequence[str] | None, predicate: Expression | None, blocksize: int) -> list[Piece]:
    """Cuts the row groups that may hold a passing row into one or more pieces of about `blocksize` bytes decoded."""
    scan, row_groups = Scan.for_planning(dataset, columns, predicate), dataset.row_groups
    catalog, settings = row_groups.catalog, _settings_of(dataset)
    tails = dataset.sources.sizes - row_groups.footers.files["footer_start"]
    counts = scan.rows.within(row_groups.starts, row_groups.stops)
    if blocksize == WHOLE_FILES:
        kept = row_groups.positions_of(scan.rows)
        runs = np.split(kept, np.flatnonzero(np.diff(row_groups.files[kept])) + 1)
    else:
        runs = [positions for positions, _ in row_group_runs(scan, blocksize)] or [np.empty(0, np.int64)]
    pieces: list[Piece] = []
    whole_of = predicate if len(runs) == 1 else None
    for positions in runs:
        members, files = np.unique(row_groups.files[positions], return_inverse=True)
        if not len(positions):
            members = np.zeros(1, np.int64)  # a piece with no rows still needs a file for its schema
        piece = Piece(
            settings=settings,
            sources=dataset.sources if len(members) == len(dataset.sources) else dataset.sources.take(members),
            tail_bytes=tails[members].tolist(),
            constants={name: column.take(members) for name, column in catalog.constants.items()},
            defaults={name: column.take(members) for name, column in catalog.defaults.items()},
            files=files.tolist(),
            row_groups=row_groups.numbers[positions].tolist(),
            deleted=row_groups.deleted_in(positions),
            skip_rows=max(0, row_groups.skip_rows - int(row_groups.starts[positions[0]])) if len(positions) else 0,
            stored_rows=int(counts[positions].sum()),
            num_rows=int(row_groups.live_counts[positions].sum()),
            stats=ScanStats() if pieces else scan.stats,
            planned=Planned(dataset, positions, whole_of) if len(runs) <= MAX_SHARING_PIECES else None,
        )
        pieces.append(piece)
    return pieces


def _settings_of(dataset: Dataset) -> Settings:
    catalog, options = dataset.row_groups.catalog, replace(dataset.options, row_groups=None)
    files_tell_all = len(catalog.schemas) == 1 and not catalog.range_indexes and not options.key_types
    if files_tell_all or catalog.declared is not None:
        return Settings(options, dataset.renaming, catalog.declared, None, {})
    catalog.resolve_all()
    return Settings(options, dataset.renaming, None, catalog.all_keys, dict(catalog.fields))


def _as_planned(piece: Piece, dataset: Dataset, positions: np.ndarray) -> Dataset:
    """Returns the piece as a dataset that shares the planner's footers, and what it has worked out from them."""
    row_groups = dataset.row_groups
    if len(positions) < len(row_groups.groups):
        groups = row_groups.groups[positions]
        row_groups = replace(row_groups, groups=groups, skip_rows=piece.skip_rows, nrows=piece.stored_rows)
    return Dataset(dataset.sources, row_groups, piece.settings.options, piece.stats)


def _opened(piece: Piece) -> IoCoroutine[Dataset]:
    """Returns the piece as a dataset of its own files."""
    settings, options = piece.settings, piece.settings.options
    footers, stats = yield from read_footers(piece.sources, np.array(piece.tail_bytes))
    footers = renamed(footers, settings.renaming)
    catalog = Catalog(
        schemas=footers.schemas,
        constants=piece.constants,
        defaults=piece.defaults,
        range_indexes=footers.range_indexes,
        read_dictionary=options.dictionaries,
        int96_unit=options.int96_unit,
        fields=dict(settings.fields),
        declared=settings.declared,
    )
    groups = footers.files["first_row_group"][piece.files] + np.array(piece.row_groups, np.int64)
    deleted = {group: own for group, own in zip(groups.tolist(), piece.deleted, strict=True) if own}
    row_groups = RowGroupSet(footers, catalog, groups, piece.skip_rows, piece.stored_rows, deleted)
    return Dataset(piece.sources, row_groups, options, stats + piece.stats)


def pruned_scan(
    piece: Piece, columns: Sequence[str] | None, predicate: Expression | None, device: Device
) -> IoCoroutine[Scan]:
    """Returns the scan of a piece, ready to be read."""
    keys, planned = piece.settings.all_keys if columns is None else columns, piece.planned
    if planned and predicate is not None and predicate == planned.whole_of:
        scan = Scan.for_planning(planned.dataset, keys, predicate, device)
        if not _is_quick_to_read(scan):
            yield from scan.prune_further()
        return scan
    dataset = _as_planned(piece, planned.dataset, planned.positions) if planned else (yield from _opened(piece))
    scan = Scan(dataset, keys, predicate, device)
    yield from scan.prune()
    return scan


def _is_quick_to_read(scan: Scan) -> bool:
    if scan.device != "gpu" or scan.dataset.sources.remote or scan.dataset.options.steps == 2:
        return False
    row_groups = scan.row_groups
    return row_groups.stored_bytes(scan.needed_keys(), row_groups.positions_of(scan.rows)).sum() < QUICK_READ_BYTES


def read_piece(piece: Piece, columns: Sequence[str] | None, predicate: Expression | None, device: str) -> Table:
    sources, target = piece.planned.dataset.sources if piece.planned else piece.sources, resolve_device(device)
    with turn_to_start() if target == "gpu" and not sources.remote else nullcontext(), read_in_progress():
        return read_all(run(pruned_scan(piece, columns, predicate, target), sources))


def unreadable_pages(piece: Piece, columns: Sequence[str] | None, device: str) -> dict[str, Exception]:
    """Reads these columns of the piece, and returns the error of each file that fails, by its name."""

    def read_files(members: np.ndarray) -> None:
        files = np.array(piece.files, np.int64)
        kept = np.isin(files, members)
        part = replace(
            piece,
            sources=piece.sources.take(members),
            tail_bytes=np.array(piece.tail_bytes)[members].tolist(),
            constants={name: column.take(members) for name, column in piece.constants.items()},
            defaults={name: column.take(members) for name, column in piece.defaults.items()},
            files=np.searchsorted(members, files[kept]).tolist(),
            row_groups=np.array(piece.row_groups, np.int64)[kept].tolist(),
            deleted=list(itertools.compress(piece.deleted, kept)),
            planned=None,
        )
        read_piece(part, columns, None, device)

    return {piece.names[file]: error for file, error in failing_files(np.arange(len(piece.names)), read_files).items()}
