"""How a task runs its fused steps.

A partition flows through the steps as a stream of one or more tables, its morsels. Most partitions are a single
morsel. A join makes several, so that its output need not fit in memory at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from dgpuread.errors import OutOfMemoryError
from dgpuread.execute import admission, spill, worker
from dgpuread.ops.rows.concat import concat
from dgpuread.table.dispatch import one_wait
from dgpuread.table.packed import fields_of, table_of
from dgpuread.table.stats import ScanStats, total_stats
from dgpuread.table.table import Table

Call = Sequence[Any]  # a function and its arguments
Morsels = Iterator[Table]


def run(source: Call, device: str, steps: Sequence[Call], last: Call | None, other_stats: Sequence[ScanStats]) -> Any:
    """Passes the morsels that `source` gives through the steps, and the whole result to `last`.

    A step is called with the morsels and its own arguments. It returns a table or morsels, as `source` does.

    No step keeps count of what the scans read. Those statistics are taken from the source's table here, and put on
    the result together with `other_stats`, which belong to other inputs.

    A task that runs out of memory is tried once more, with no other task beside it and every waiting table spilled.
    """
    worker.attach()
    try:
        with admission.permit():
            return _attempt(source, device, steps, last, other_stats)
    except OutOfMemoryError:
        pass  # the second attempt starts once the exception has let go of the first one's tables
    with admission.all_permits():
        spill.spill_all()
        return _attempt(source, device, steps, last, other_stats)


def _attempt(
    source: Call, device: str, steps: Sequence[Call], last: Call | None, other_stats: Sequence[ScanStats]
) -> Any:
    with one_wait(device):
        with admission.room_for_steps(device):
            result = invoke(source)
            stats = sum(other_stats, result.scan_stats if isinstance(result, Table) else ScanStats())
            # A table that arrived while the GPU was full is on the host.
            result = each(_as_morsels(result), Table.to_device, device)
            for step in steps:
                result = _as_morsels(invoke(step, result))
            result = replace(gather(result), scan_stats=stats)
            if last is not None:
                result = invoke(last, result)  # This frees the table before others are spilled, which takes a while.
        return spill.spillable(result)


def take_out(table: Table, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that writes or downloads a partition. Until there is room for that, the partition may spill."""
    if table.device != "gpu":
        return function(table, *arguments)
    with admission.room_to_leave(table.nbytes):
        return function(table_of(table.column_data, fields_of(table)), *arguments)


def invoke(call: Call, *leading: Any) -> Any:
    function, *arguments = call
    return function(*leading, *arguments)


def each(morsels: Morsels, function: Callable[..., Table | Morsels], *arguments: Any) -> Morsels:
    """The step that applies `function` to one morsel at a time."""

    def apply(table: Table) -> Morsels:
        return _as_morsels(function(table, *arguments))

    # A generator would hold each input in a variable while the later steps work on its result.
    return chain.from_iterable(map(apply, morsels))


def _as_morsels(result: Table | Morsels) -> Morsels:
    """A single table is popped from a list, so the iterator lets go of it and the next step can free it."""
    if not isinstance(result, Table):
        return result
    pending = [None, result]
    return iter(pending.pop, None)


def gather(morsels: Morsels) -> Table:
    """The step that makes one table of a partition's morsels."""
    return whole(list(morsels))


def whole(tables: Sequence[Table]) -> Table:
    """Returns one or more tables as one, on the device of the first, with the sum of their scan statistics."""
    if len(tables) == 1:
        return tables[0]
    return replace(concat(tables), scan_stats=total_stats([table.scan_stats for table in tables]))
