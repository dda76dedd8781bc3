"""Joins tables in one process. One side is built into a multimap, and the other side's rows probe it.

The output is in the order of the probe rows, and the matches of each are in the order of the built rows. Built rows
that come out alone follow, in their own order. A large output is cut into morsels, which does not change that order.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dgpuread import cuda
from dgpuread.errors import OutOfMemoryError
from dgpuread.ops.evaluate.cast import cast
from dgpuread.ops.join import multimap
from dgpuread.ops.join.keys import join_keys
from dgpuread.ops.join.pairs import Pairs, count_pairs, keep_found, rows_where
from dgpuread.ops.join.plan import JoinPlan, Output, Side, other_side, plan_join
from dgpuread.ops.rows.concat import concat
from dgpuread.ops.rows.gather import gather, null_column
from dgpuread.ops.rows.keys import reading_of
from dgpuread.ops.rows.partition import partition_by
from dgpuread.table.column import AnyColumn, Layout, item_width, layout_of
from dgpuread.table.dispatch import Device, or_on_cpu
from dgpuread.table.serialize import allow_spilling
from dgpuread.table.table import Table

MORSEL_BYTES = 1 << 30
MORSELS_IN_MEMORY = 4  # a morsel takes at most a quarter of the free memory, which leaves room to work on it
PAIR_BYTES = 8  # two int32 indices
KEPT_SIDE_COST = 4  # building a side whose rows are kept costs further passes, so it must be this much smaller


class _Rows(NamedTuple):
    """The rows of one side that go into the output."""

    table: Table
    indices: AnyColumn | None  # None takes all the rows, in order
    has_gaps: bool = False  # whether an index can be -1, which gives nulls


class _Built(NamedTuple):
    table: Table
    keys: list[AnyColumn]
    map: multimap.Multimap


class BuiltSide:
    """One side of a join, which any number of tables can probe from any number of threads.

    Its multimap is made on first use, on the probe's device. Only its table is sent to other workers or spilled.
    """

    def __init__(self, table: Table, plan: JoinPlan, side: Side) -> None:
        self.table, self.plan, self.side = table.select(plan.needs(side)), plan, side
        self.device = table.device
        self._probe_side = other_side(side)
        self._built: dict[Device, _Built] = {}
        self._building = threading.Lock()
        allow_spilling(BuiltSide)

    def __reduce__(self) -> tuple[Any, ...]:
        return BuiltSide, (self.table, self.plan, self.side)

    def __sizeof__(self) -> int:
        return self.table.nbytes + len(self.table) * multimap.SLOTS_PER_ROW * multimap.SLOT_BYTES["wide"]

    def prepare(self) -> None:
        """Makes the multimap on the table's device, ahead of its first use."""
        self._on(self.device)

    def morsels(self, probe: Table, morsel_bytes: int | None = None) -> Iterator[Table]:
        """Yields the output for this probe, as one or more tables of about `morsel_bytes` that fit in memory.

        If the plan keeps the built side, `rest` gives the rows that depend on all the probes.
        """
        return self._run(probe, morsel_bytes or MORSEL_BYTES, complete=False)

    def matched_rows(self, probe: Table) -> Table:
        """Returns the built rows that this probe matches, for `rest`. They are numbered alike on every worker."""
        built = self._on(probe.device)
        firsts = keep_found(built.map.find(built.keys), [self._find(probe)])
        return Table.from_columns({"row": rows_where(firsts, matched=True)})

    def rest(self, matched: Sequence[Table]) -> Table:
        """Returns the built rows that come out alone, given the `matched_rows` of every probe."""
        device = matched[0].device if matched else self.device
        founds = [table.to_device(device).column_data[0] for table in matched]
        return concat(list(self._rest(self._on(device), founds, None)))

    def _on(self, device: Device) -> _Built:
        with self._building:
            if device not in self._built:
                table = self.table.to_device(device)
                keys = join_keys(table, self.plan, self.side)
                self._built[device] = _Built(table, keys, multimap.build_multimap(keys, self.plan.nulls_equal))
        return self._built[device]

    def _find(self, probe: Table) -> AnyColumn:
        return self._on(probe.device).map.find(join_keys(probe, self.plan, self._probe_side))

    def _run(self, probe: Table, morsel_bytes: int | None, complete: bool) -> Iterator[Table]:
        """Yields at least one table. `complete` says that this is the only probe, so that the rest follows it."""
        plan, built, found = self.plan, self._on(probe.device), self._find(probe)
        probe = probe.select(plan.needs(self._probe_side))
        unmatched = plan.keeps_unmatched(self._probe_side)
        groups = None if plan.filters_left else built.map.groups()
        # A semi join with the left side built gives all its rows in `_rest`, and an anti join gives no matched row.
        matched = not plan.filters_left or (plan.how, self.side) == ("leftsemi", "right")
        pairs = count_pairs(found, groups, matched, unmatched)
        one_each = found if not groups and pairs.count == len(probe) else None
        yield from self._morsels(pairs, built.table, probe, morsel_bytes, one_each)
        if complete and plan.keeps(self.side):
            yield from self._rest(built, [found], morsel_bytes)

    def _rest(self, built: _Built, founds: Sequence[AnyColumn], morsel_bytes: int | None) -> Iterator[Table]:
        firsts = keep_found(built.map.find(built.keys), founds)
        pairs = count_pairs(firsts, None, self.plan.how == f"{self.side}semi", self.plan.keeps_unmatched(self.side))
        return self._morsels(pairs, built.table, None, morsel_bytes)

    def _morsels(
        self,
        pairs: Pairs,
        built: Table,
        probe: Table | None,
        morsel_bytes: int | None,
        one_each: AnyColumn | None = None,
    ) -> Iterator[Table]:
        """Yields the output for `pairs`, in one table if `morsel_bytes` is None. With no probe, they are built rows.

        If every probe row makes exactly one pair, `one_each` holds their built rows, and the probe needs no copy.
        """

        def morsel(start: int, stop: int) -> Table:
            as_they_are = one_each is not None and stop - start == pairs.count
            rows, partners = (None, one_each) if as_they_are else pairs.take(start, stop)
            if probe is None:
                return self._assemble(_Rows(built, rows), None, stop - start)
            gaps = self.plan.keeps_unmatched(self._probe_side)
            return self._assemble(_Rows(built, partners, gaps), _Rows(probe, rows), stop - start)

        if not morsel_bytes or not pairs.count:
            if one_each is None:
                _check_room(pairs.count, self.plan.schema, built.device)
            yield morsel(0, pairs.count)
            return
        start, morsel_rows = 0, _morsel_rows([built] if probe is None else [built, probe], morsel_bytes)
        while start < pairs.count:
            stop = min(start + morsel_rows, pairs.count)
            try:
                yield morsel(start, stop)
                start = stop
            except OutOfMemoryError:  # these rows are longer than most, or the caller holds on to memory
                morsel_rows = (stop - start) // 2
                if not morsel_rows:
                    raise

    def _assemble(self, built: _Rows, probe: _Rows | None, length: int) -> Table:
        outputs, device = self.plan.outputs, built.table.device
        sides = [self._source_side(output, probe) for output in outputs]
        columns: dict[Output, AnyColumn] = {}
        for side, rows in ((self.side, built), (self._probe_side, probe)):
            wanted = [output for output, source in zip(outputs, sides, strict=True) if source == side]
            if rows is None:
                data = [null_column(output.field.type, length, device) for output in wanted]
            else:
                data = [rows.table[str(output.source(side))].data for output in wanted]
                data = data if rows.indices is None or not data else gather(data, rows.indices, rows.has_gaps)
            columns.update(zip(wanted, data, strict=True))
        for output, column in columns.items():
            if column.type != output.field.type:  # the shared key of an outer join
                columns[output] = cast(column, output.field.type)
        return Table(self.plan.schema, tuple(columns[output] for output in outputs), length, device)

    def _source_side(self, output: Output, probe: _Rows | None) -> Side:
        """Chooses the side that an output is copied from.

        A shared key comes from the probe if that gives the same values, since the probe's rows are read in order.
        """
        if output.left is None or output.right is None:
            return "right" if output.left is None else "left"
        if probe is None:
            return self.side
        if self.plan.keeps_unmatched(self._probe_side):
            return self._probe_side
        dtype = probe.table[output.left].type
        if dtype == output.field.type and reading_of(dtype) != "FLOATING":  # equal floats can differ: -0.0, NaN
            return self._probe_side
        return "right" if self.plan.how == "right" else "left"


def _free_memory(device: Device) -> int:
    return cuda.budget.available() if device == "gpu" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _morsel_rows(tables: Sequence[Table], morsel_bytes: int) -> int:
    row_bytes = PAIR_BYTES + sum(table.nbytes / len(table) for table in tables if len(table))
    return max(1, int(min(morsel_bytes, _free_memory(tables[0].device) / MORSELS_IN_MEMORY) / row_bytes))


def _check_room(rows: int, schema: pa.Schema, device: Device) -> None:
    """Refuses an output whose fixed-width columns alone would not fit in memory."""
    widths = (item_width(dtype) for dtype in schema.types if layout_of(dtype) is Layout.FIXED)
    least, free = rows * (PAIR_BYTES + sum(widths)), _free_memory(device)
    if least > free:
        raise OutOfMemoryError(
            f"the merge makes {rows:,} rows, which need at least {least:,} bytes, and there is room for {free:,}: "
            "check that the keys are right, or take the result in parts with Table.iter_merge"
        )


def _side_to_build(left: Table, right: Table, plan: JoinPlan) -> Side:
    def cost(table: Table, side: Side) -> tuple[bool, int]:
        return len(table) > multimap.MAX_ROWS, len(table) * (KEPT_SIDE_COST if plan.keeps(side) else 1)

    return "left" if cost(left, "left") < cost(right, "right") else "right"


def _merge(left: Table, right: Table, plan: JoinPlan, morsel_bytes: int | None, build: Side | None) -> Iterator[Table]:
    if left.device != right.device:
        left, right = left.to_device("gpu"), right.to_device("gpu")
    built_rows = {"left": len(left), "right": len(right), None: min(len(left), len(right))}[build]
    count = 2 * (built_rows // (multimap.MAX_ROWS + 1)) + 1  # buckets small enough to build
    parts = [[left], [right]]
    if count > 1:
        # These rows may be one bucket of a shuffle, whose seed would keep them together. No shuffle uses -1.
        parts = [partition_by(left, join_keys(left, plan, "left"), count, -1)]
        parts += [partition_by(right, join_keys(right, plan, "right"), count, -1)]
    for left_part, right_part in zip(*parts, strict=True):
        side = build or _side_to_build(left_part, right_part, plan)
        built, probe = (left_part, right_part) if side == "left" else (right_part, left_part)
        yield from BuiltSide(built, plan, side)._run(probe, morsel_bytes, complete=True)


def plan_tables(left: Table, right: Table, *args: Any, **options: Any) -> JoinPlan:
    """`plan_join` for the schemas of two tables."""
    if not isinstance(right, Table):
        raise TypeError(f"a Table merges with another Table, not a {type(right).__name__}: see Table.from_arrow")
    return plan_join(left.schema, right.schema, *args, **options)


def _merge_whole(left: Table, right: Table, plan: JoinPlan, build: Side | None = None) -> Table:
    return concat(list(_merge(left, right, plan, None, build)))


@or_on_cpu(_merge_whole)
def merge(left: Table, right: Table, plan: JoinPlan, build: Side | None = None) -> Table:
    """Returns the whole join. It runs on the GPU if either side is there.

    `build` names the side to build, which decides the order of the rows. By default the sides' lengths choose it.
    """
    return _merge_whole(left, right, plan, build)


def iter_merge(
    left: Table, right: Table, plan: JoinPlan, morsel_bytes: int | None = None, build: Side | None = None
) -> Iterator[Table]:
    """Like `merge`, but yields one or more tables of about `morsel_bytes` that fit in the free memory."""
    if morsel_bytes is not None and morsel_bytes < 1:
        raise ValueError(f"a morsel cannot be {morsel_bytes} bytes")
    return _merge(left, right, plan, morsel_bytes or MORSEL_BYTES, build)
