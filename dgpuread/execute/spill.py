"""Moves tables that wait between tasks out of device memory: to host memory first, and from there to disk.

`spillable` turns a Table into a SpillableTable. When those of a process hold more device memory than the limit, the
oldest are packed and compressed into one host array, a SpilledBytes. Reading its data brings a table back. The host
copy is kept, so spilling the same table again costs nothing. This works the same on Dask's threads and in a worker.
"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dask.config
import numpy as np
import pyarrow as pa

from dgpuread import arguments, cuda
from dgpuread.caching import locked_cache
from dgpuread.cuda import driver
from dgpuread.errors import OutOfMemoryError
from dgpuread.execute.tiers import Item, Tier
from dgpuread.io.fetch import fetch
from dgpuread.io.sources import RANGE, Sources
from dgpuread.parquet.runs import groups_within
from dgpuread.plan.strategy import MEMORY_SETTING
from dgpuread.table import compressed
from dgpuread.table.column import DeviceColumn
from dgpuread.table.compressed import SHEET_BYTES, Excerpt
from dgpuread.table.message import members_of
from dgpuread.table.packed import PackedColumns, Packer, fields_of, table_of
from dgpuread.table.shards import Shard, ShardSource
from dgpuread.table.table import Table

DEVICE_LIMIT_SETTING = "dgpuread.device-memory-limit"
HOST_LIMIT_SETTING = "dgpuread.host-memory-limit"
BUDGET_SHARE = 1 / 3  # of a budget, for tables between tasks. The rest is for the tasks that are running
GPU_SHARE = 1 / 2  # the same for a GPU that has no budget
HOST_SHARE = 0.4  # of host memory. Dask pauses a worker at 0.8, and running tasks need some as well
BATCH_SHARE = 1 / 16  # of the device limit is spilled at once, so that small tables share a copy


@dataclass
class Limits:
    """What a worker has been told. A None follows Dask's settings, and then the defaults."""

    device_bytes: int | None = None
    host_bytes: int | None = None
    folder: str | None = None


limits = Limits()
spilled_bytes: Counter[str] = Counter()  # how much has gone to "host" and to "disk", once compressed


def setting(name: str) -> int | None:
    return arguments.bytes_or_none(dask.config.get(name, None) or None, name)


def device_limit() -> int:
    """The device memory that waiting tables may hold."""
    if given := limits.device_bytes or setting(DEVICE_LIMIT_SETTING):
        return given
    budget = cuda.budget.limit or setting(MEMORY_SETTING)
    return int(budget * BUDGET_SHARE if budget else cuda.device_info().memory * GPU_SHARE)


def _host_limit() -> int:
    from distributed.system import MEMORY_LIMIT  # imported late, because it takes longer than a small query

    return setting(HOST_LIMIT_SETTING) or limits.host_bytes or int(MEMORY_LIMIT * HOST_SHARE)


@locked_cache()  # If two threads each made a folder, the one that the cache drops would be removed, with its files.
def _scratch_folder(parent: str) -> Any:
    """A private folder, removed at exit. If the process is killed, the next one that spills there removes it."""
    from distributed.diskutils import WorkSpace

    return WorkSpace(os.path.join(parent, "dask-scratch-space")).new_work_dir(prefix="dgpuread-spill-")


class SpilledBytes(Item):
    """The packed bytes of some tables, compressed, in host memory or a file. They last as long as any of the tables."""

    def __init__(self, array: np.ndarray, offsets: np.ndarray) -> None:
        self._place: np.ndarray | str = array
        self._offsets = offsets  # of the sheets. They stay in memory, where they take 1/512 of the tables' size
        self.nbytes = array.nbytes

    def allocations(self) -> Iterable[tuple[object, int]]:
        return [(self._place, self.nbytes)]

    def excerpt(self, start: int, nbytes: int) -> Excerpt:
        """Takes a range of the packed bytes."""
        first, skip = divmod(start, SHEET_BYTES)
        offsets = self._offsets[first : cuda.blocks_for(start + nbytes, SHEET_BYTES) + 1]
        begin, end = offsets.item(0), offsets.item(-1)
        return Excerpt(self._stored(begin, end - begin), offsets, skip, nbytes)

    def read(self, start: int, nbytes: int) -> np.ndarray:
        """A range of the packed bytes, decompressed without the GPU."""
        return compressed.decompress_on_host(self.excerpt(start, nbytes))

    def _stored(self, start: int, nbytes: int) -> np.ndarray:
        place = self._place
        if isinstance(place, np.ndarray):
            return place[start : start + nbytes]
        array = np.fromfile(place, np.uint8, nbytes, offset=start)
        if len(array) != nbytes:
            raise OSError(f"the spill file {place} was cut short")
        return array

    def move_to_disk(self) -> None:
        parent = limits.folder or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        folder = limits.folder or _scratch_folder(parent).dir_path  # A worker's folder is its own, and Dask removes it.
        descriptor, path = tempfile.mkstemp(prefix="dgpuread-spill-", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(self._stored(0, self.nbytes).data)
        except OSError as error:
            os.unlink(path)
            error.add_note(f"tables were being spilled to {parent}; Dask's temporary-directory chooses another folder")
            raise
        weakref.finalize(self, _remove, path, os.getpid()).atexit = False
        self._place = path
        spilled_bytes["disk"] += self.nbytes


SpilledRange = tuple[SpilledBytes, int, int]  # with the start and the size of a range of its packed bytes


def _remove(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid and os.path.exists(path):  # a forked child must leave its parent's files alone
        os.unlink(path)


class _Storage(Item):
    """Where a SpillableTable's columns are: on the device, spilled, or both."""

    def __init__(self, columns: tuple[DeviceColumn, ...], nbytes: int) -> None:
        self.columns: tuple[DeviceColumn, ...] | None = columns
        self.spilled: tuple[SpilledBytes, PackedColumns] | None = None
        self.nbytes = nbytes

    def allocations(self) -> Iterable[tuple[object, int]]:
        """Memory that another library lent us is left out, because spilling would not free it."""
        return [(owner, owner.nbytes) for owner in owners_of(self.columns or ())]  # type: ignore[attr-defined]


_on_device: Tier[_Storage] = Tier()
_on_host: Tier[SpilledBytes] = Tier()
_restoring = threading.Lock()


class SpillableTable(Table):
    """A GPU Table whose columns may be spilled. Only reading its data brings them back."""

    _storage: _Storage

    def __new__(cls, *arguments: Any, **fields: Any) -> Table:  # type: ignore[misc]
        """`dataclasses.replace` calls this. What is made from a spillable table is a plain one."""
        return Table(*arguments, **fields)

    @classmethod
    def of(cls, table: Table) -> SpillableTable:
        self = object.__new__(cls)
        vars(self).update(fields_of(table), _storage=_Storage(table.column_data, table.nbytes))
        cuda.hold_for_scope(table.column_data)
        _on_device.add(self._storage)
        return self

    @property
    def column_data(self) -> tuple[DeviceColumn, ...]:
        columns = self._storage.columns
        if columns is None:
            return _bring_back([self._storage])[0]
        cuda.hold_for_scope(columns)  # another thread may spill the table while this one's kernels read it
        return columns

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        """A spilled table is pickled from where it is, and needs no device memory for that."""
        if self._storage.spilled is None:
            return super().__reduce__()
        spilled, packed = self._storage.spilled
        columns = packed.on_host(spilled.read(packed.start, packed.nbytes))
        return table_of(columns, fields_of(self)).__reduce__()


class _SpillableSource(ShardSource):
    """The bytes of many shards, which are spilled together. A read uploads only the range that it needs."""

    def __init__(self, buffer: cuda.Buffer) -> None:
        column = DeviceColumn(pa.uint8(), buffer.nbytes, data=buffer)
        self._storage = SpillableTable.of(Table.from_columns({"bytes": column}))._storage

    def on_device(self, start: int, nbytes: int) -> cuda.Buffer | None:
        """None if the bytes have been spilled."""
        columns = self._storage.columns
        if columns is None or columns[0].data is None:
            return None
        cuda.hold_for_scope(columns)
        return columns[0].data.view(start, nbytes)

    def view(self, start: int, nbytes: int) -> cuda.Buffer:
        return self.on_device(start, nbytes) or _upload_making_room([self.spilled_range(start, nbytes)])

    def spilled_range(self, start: int, nbytes: int) -> SpilledRange:
        assert self._storage.spilled is not None
        spilled, packed = self._storage.spilled
        return spilled, packed.start + start, nbytes

    def download(self, start: int, nbytes: int) -> np.ndarray:
        if self._storage.spilled is None:
            return super().download(start, nbytes)
        return SpilledBytes.read(*self.spilled_range(start, nbytes))


def spillable(value: Any) -> Any:
    """`value`, with each GPU Table in it made spillable. Lists, tuples and dicts are searched, and rebuilt."""
    if driver.thread.depth:
        cuda.synchronize()  # another thread may start to spill the tables at once
    result = _wrapped(value, {})
    _tell_dask_cuda()
    if _on_device.usage.in_use:
        _make_room(0)
    return result


def _wrapped(value: Any, sources: dict[ShardSource, ShardSource]) -> Any:
    """`sources` has the spillable replacement of each source of shards that has been met."""
    if type(value) is Shard and type(value.source) is ShardSource:
        if value.source not in sources:
            sources[value.source] = _SpillableSource(value.source.buffer)
        return Shard.of(vars(value), source=sources[value.source])
    if type(value) is Table:
        return SpillableTable.of(value) if value.device == "gpu" and value.column_data else value
    if type(value) is dict:
        return {key: _wrapped(member, sources) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_wrapped(member, sources) for member in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([_wrapped(member, sources) for member in value])
    return value


def _tell_dask_cuda() -> None:
    """dask-cuda leaves alone the objects that say they spill by themselves."""
    if registry := getattr(sys.modules.get("dask_cuda.is_spillable_object"), "is_spillable_object", None):
        registry.register(SpillableTable, lambda table: True)
        registry.register(Shard, lambda shard: isinstance(shard.source, _SpillableSource))


def has_spilled(value: Any) -> bool:
    holders = (member.source if isinstance(member, Shard) else member for member in members_of(value))
    return any(isinstance(it, SpillableTable | _SpillableSource) and it._storage.columns is None for it in holders)


def restore(value: Any) -> None:
    """Bring back all the spilled tables in `value` with one copy, and keep them until the `stream_scope` ends."""
    storages = {member._storage: None for member in members_of(value) if isinstance(member, SpillableTable)}
    columns = [storage.columns for storage in storages]
    cuda.hold_for_scope(columns)
    if missing := [storage for storage, present in zip(storages, columns, strict=True) if present is None]:
        _bring_back(missing)


def shard_buffers(shards: Sequence[Shard]) -> list[cuda.Buffer]:
    """The bytes of each shard on the device. Those that were spilled are uploaded together."""
    found, missing = {}, {}
    for position, shard in enumerate(shards):
        source, place = shard.source, (shard.start, shard.packed_bytes)
        if not isinstance(source, _SpillableSource):
            found[position] = source.view(*place)
        elif buffer := source.on_device(*place):
            found[position] = buffer
        else:
            missing[position] = source.spilled_range(*place)
    uploaded = _upload_making_room(list(missing.values())) if missing else cuda.empty(0)
    start = 0
    for position, (_, _, nbytes) in missing.items():
        found[position] = uploaded.view(start, nbytes)
        start += nbytes
    return [found[position] for position in range(len(shards))]


def owners_of(columns: Iterable[Any]) -> set[object]:
    """The allocations of ours that these columns keep alive."""
    on_device = (column for column in columns if isinstance(column, DeviceColumn))
    return {buffer.owner for column in on_device for buffer in column.buffers() if buffer.is_ours}


def spill_all() -> None:
    """Free all the device memory that waiting tables hold."""
    _spill_down_to(0)


def free_up(nbytes: int) -> None:
    """Spill waiting tables until `nbytes` of the budget are free, or none is left."""
    if (lacking := nbytes - cuda.budget.available()) > 0:
        _spill_down_to(max(0, _on_device.usage.in_use - lacking))


def allocate(nbytes: int) -> cuda.Buffer:
    """A buffer for tables that are about to arrive. Others are spilled to make room for it."""
    return _with_room(nbytes, lambda: cuda.empty(nbytes))


def _with_room(nbytes: int, make: Callable[[], cuda.Buffer]) -> cuda.Buffer:
    """Spill enough tables for `nbytes`, and call `make`. If memory still runs out, spill them all and call it again."""
    _make_room(nbytes)
    with suppress(OutOfMemoryError):  # The second call starts once the exception has let go of the first one's memory.
        return make()
    spill_all()
    return make()


def _make_room(nbytes: int) -> None:
    limit = device_limit()
    if _on_device.usage.in_use + nbytes > limit:
        _spill_down_to(max(0, int(limit * (1 - BATCH_SHARE)) - nbytes))


def _spill_down_to(keep_bytes: int) -> None:
    while _on_device.usage.in_use > keep_bytes:
        storages = _on_device.take_oldest(keep_bytes, max(1, int(device_limit() * BATCH_SHARE)))
        if not storages:
            return
        try:
            _copy_to_host([storage for storage in storages if storage.spilled is None])
        except BaseException:
            for storage in storages:
                _on_device.add(storage)
            raise
        for storage in storages:
            storage.columns = None
        _trim_host()


@cuda.stream_scope()
def _copy_to_host(storages: Sequence[_Storage]) -> None:
    if not storages:
        return
    packer = Packer()
    places = [packer.add(storage.columns or ()) for storage in storages]
    spilled = SpilledBytes(*compressed.compress(packer))
    for storage, packed in zip(storages, places, strict=True):
        storage.spilled = spilled, packed
    _on_host.add(spilled)
    spilled_bytes["host"] += spilled.nbytes


def _trim_host() -> None:
    while oldest := _on_host.take_oldest(_host_limit(), 1):
        for position, spilled in enumerate(oldest):
            try:
                spilled.move_to_disk()
            except BaseException:
                for rest in oldest[position:]:
                    _on_host.add(rest)
                raise


@cuda.stream_scope()
def _bring_back(storages: Iterable[_Storage]) -> list[tuple[DeviceColumn, ...]]:
    """The columns of spilled tables, in one new buffer. Two threads may both restore a table, and both get columns."""
    places = [(storage, *storage.spilled) for storage in storages if storage.spilled]
    buffer = _upload_making_room([(spilled, packed.start, packed.nbytes) for _, spilled, packed in places])
    cuda.synchronize()  # other threads can use the columns as soon as they are stored below
    restored, start = [], 0
    for storage, _, packed in places:
        restored.append(packed.on_device(buffer.view(start, packed.nbytes)))
        start += packed.nbytes
        with _restoring:
            if storage.columns is None:
                storage.columns = restored[-1]
                _on_device.add(storage)
    cuda.hold_for_scope(restored)
    return restored


@cuda.stream_scope()
def _upload_making_room(ranges: list[SpilledRange]) -> cuda.Buffer:
    total = sum(nbytes for _, _, nbytes in ranges)
    return _with_room(total, lambda: _decompress_into(cuda.empty(total), ranges))


def _decompress_into(target: cuda.Buffer, ranges: list[SpilledRange]) -> cuda.Buffer:
    """Fill `target` with the ranges, end to end. Their compressed bytes are on the device a window at a time."""
    sheets = min(compressed.WINDOW_BYTES, cuda.budget.available() // 2) // SHEET_BYTES
    while sheets > 1:
        with suppress(OutOfMemoryError):  # The budget does not know what other libraries and processes hold.
            return _decompress_through(sheets * SHEET_BYTES, target, ranges)
        sheets //= 4
    return _decompress_through(SHEET_BYTES, target, ranges)


def _decompress_through(window: int, target: cuda.Buffer, ranges: list[SpilledRange]) -> cuda.Buffer:
    parts = [
        (spilled, start + done, min(window, nbytes - done))
        for spilled, start, nbytes in ranges
        for done in range(0, nbytes, window)
    ]
    filled = 0
    # A part may need a further sheet at each end.
    for group in groups_within([nbytes + 2 * SHEET_BYTES for _, _, nbytes in parts], window):
        excerpts = [spilled.excerpt(start, nbytes) for spilled, start, nbytes in parts[group]]
        compressed.decompress(excerpts, _upload([excerpt.sheets for excerpt in excerpts]), target.view(filled))
        filled += sum(excerpt.nbytes for excerpt in excerpts)
    return target


def _upload(arrays: list[np.ndarray]) -> cuda.Buffer:
    """The arrays end to end in a new buffer. They go through the I/O threads' pinned staging buffers."""
    ranges = np.array([(source, 0, len(array)) for source, array in enumerate(arrays)], RANGE)
    names = ["<spilled table>"] * len(arrays)
    sources = Sources(list(arrays), names, names, ranges["size"].tolist(), [None] * len(arrays))
    with fetch(sources, ranges) as transfer:
        return transfer.wait()
