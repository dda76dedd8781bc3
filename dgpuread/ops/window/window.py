"""A window function of some columns, within the groups of some keys, on one table or partition by partition.

Over several partitions, most functions need only a summary of the other ones, with a row or a few for each group:

    function                 summary of a partition              partitions whose summaries it needs
    cumsum, cummin, cummax   each group's sum, minimum, maximum  the earlier ones
    cumcount                 each group's size                   the earlier ones, or the later if not ascending
    shift                    each group's last or first rows     the earlier ones, or the later for negative periods
    transform                the partial result of a groupby     all

Those summaries are combined into the partition's carry, whose rows are put beside its own and cut off the result.
Ranks and quantiles have no summary, and many groups make a large one. shuffle.py is for those cases.

NaN is missing, except that `shift` moves it like any value. A row whose key is dropped as null gets a null.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from dgpuread.expr.expressions import ColumnRef, call
from dgpuread.ops.evaluate.cast import cast
from dgpuread.ops.evaluate.evaluate import evaluate
from dgpuread.ops.group.distinct import Groups, number_groups
from dgpuread.ops.group.groupby import QUANTILES, Aggregate, GroupPlan, aggregate_type
from dgpuread.ops.group.sorted_groups import sort_groups
from dgpuread.ops.names import unused_name
from dgpuread.ops.rows.concat import concat
from dgpuread.ops.rows.gather import gather, slice_columns, slice_rows
from dgpuread.ops.rows.mask import filter_rows
from dgpuread.ops.rows.missing import nan_as_null
from dgpuread.ops.rows.sequence import sequence
from dgpuread.ops.sort.keys import check_flat
from dgpuread.ops.window.places import RANK_METHODS, count_rows, rank, shifted_rows
from dgpuread.ops.window.running import running_extreme, running_sum
from dgpuread.table.column import AnyColumn
from dgpuread.table.dispatch import one_wait
from dgpuread.table.table import Table, field_index
from dgpuread.table.types import refuse_unordered

# The aggregate that summarizes a partition for each cumulative function.
_TOTALS = {"cumsum": "sum", "cummin": "min", "cummax": "max", "cumcount": "size"}
FUNCTIONS = (*_TOTALS, "shift", "rank", "transform")
MAX_PERIODS = 2**62  # a longer shift means the same as this one, which is safe to subtract from a row number


@dataclass(frozen=True)
class Window:
    """A function and its options, which have the names and meanings that they have in pandas."""

    function: str
    periods: int = 1  # of shift
    aggregate: str = "sum"  # of transform, as are the next two
    ddof: int = 1
    q: float = 0.5
    ascending: bool = True  # of cumcount and rank
    method: str = "average"  # of rank, as are the next two
    na_option: str = "keep"
    pct: bool = False

    def __post_init__(self) -> None:
        for name, choices in (
            ("function", FUNCTIONS),
            ("method", RANK_METHODS),
            ("na_option", ("keep", "top", "bottom")),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not hasattr(self.periods, "__index__"):
            raise TypeError(f"periods must be an integer, not {self.periods!r}")
        object.__setattr__(self, "periods", max(-MAX_PERIODS, min(operator.index(self.periods), MAX_PERIODS)))
        object.__setattr__(self, "ascending", bool(self.ascending))

    def aggregate_of(self, name: str, column: str | None) -> Aggregate:
        """The aggregate that summarizes a column, for a cumulative function or a transform."""
        return Aggregate(name, column, _TOTALS.get(self.function, self.aggregate), self.ddof, self.q)

    def result_type(self, schema: pa.Schema, column: str | None) -> pa.DataType:
        if self.function not in ("shift", "rank"):
            return aggregate_type(self.aggregate_of("", column), schema)
        if column is None:
            raise ValueError(f"{self.function} needs a column")
        dtype = schema.field(field_index(schema, column)).type
        if self.function == "shift":
            return dtype
        check_flat(schema, [column], "rank")
        refuse_unordered(dtype, f"column {column!r}")
        return pa.float64()


class WindowPlan:
    """A checked window function for tables of one schema. It holds no data, and can be pickled.

    `columns` pairs the name of each new column with the column that it reads, which is None for a count of rows.
    """

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[str],
        window: Window,
        columns: Sequence[tuple[str, str | None]],
        dropna: bool = True,
    ) -> None:
        self.keys, self.window, self.dropna = tuple(keys), window, dropna
        check_flat(schema, keys, "group by")
        self.results = pa.schema([(name, window.result_type(schema, column)) for name, column in columns])
        self.schema = pa.schema([*schema, *self.results])
        for name in self.results.names:
            field_index(self.schema, name)  # raises if the name repeats
        sources = [None if window.function == "cumcount" else column for _, column in columns]
        values = [column for column in dict.fromkeys(sources) if column is not None]
        self.inputs = tuple(dict.fromkeys([*keys, *values]))

        # The function reads "operands": the keys, under names of their own, and the values in the type it computes in.
        self._key_names = [unused_name(f"key {position}", schema.names) for position in range(len(keys))]
        self._value_types = {column: self._working_type(schema, column) for column in values}
        key_types = [schema.field(key).type for key in keys]
        self._operands = pa.schema([*zip(self._key_names, key_types, strict=True), *self._value_types.items()])
        names = {column: unused_name("size", schema.names) if column is None else column for column in sources}
        self._sources = [names[column] for column in sources]  # of each result, among the operands or the totals
        if window.function not in ("shift", "rank"):
            totals = [window.aggregate_of(name, column) for column, name in names.items()]
            self._totals = GroupPlan(self._operands, self._key_names, totals, dropna)

    def _working_type(self, schema: pa.Schema, column: str) -> pa.DataType:
        if self.window.function != "cumsum":
            return schema.field(column).type
        dtype = self.window.result_type(schema, column)
        return pa.float64() if pa.types.is_floating(dtype) else dtype

    @property
    def carry(self) -> Literal["earlier", "later", "all"] | None:
        """Which partitions' summaries a partition needs. None if the function has no small summary."""
        window = self.window
        if window.function == "transform":
            return None if window.aggregate in (*QUANTILES, "nunique") else "all"
        if window.function == "rank":
            return None
        backwards = {"shift": window.periods < 0, "cumcount": not window.ascending}
        return "later" if backwards.get(window.function) else "earlier"

    def summarize(self, table: Table) -> Table:
        """Returns what other partitions need to know of this one."""
        with one_wait(table.device):
            operands = self._operands_of(table)
            return self._edge_rows(operands) if self.window.function == "shift" else self._totals.partial(operands)

    def combine(self, summaries: Table) -> Table:
        """Makes one summary of those of neighbouring partitions, concatenated in the order of the partitions."""
        with one_wait(summaries.device):
            return self._edge_rows(summaries) if self.window.function == "shift" else self._totals.combine(summaries)

    def apply(self, table: Table, carry: Table | None = None) -> Table:
        """Returns the table with the new columns. `carry` is the summary of the partitions that `self.carry` names."""
        return replace(table, schema=self.schema, column_data=(*table.column_data, *self.compute(table, carry)))

    def compute(self, table: Table, carry: Table | None = None) -> list[AnyColumn]:
        """Returns only the new columns. The table need only have the columns `inputs`."""
        function = self.window.function
        with one_wait(table.device):
            operands = self._operands_of(table)
            if carry is not None:
                carry = carry.to_device(table.device)
                carry = carry if function == "shift" else self._totals.finish(carry)
            if function == "shift":
                return self._shift(operands, carry)
            if function == "rank":
                return self._rank(operands)
            return self._transform(operands, carry) if function == "transform" else self._accumulate(operands, carry)

    def _operands_of(self, table: Table) -> Table:
        keys = [nan_as_null(table[key].data) for key in self.keys]
        values = [cast(table[name].data, dtype, name) for name, dtype in self._value_types.items()]
        if self.window.function != "shift":
            values = list(map(nan_as_null, values))
        return Table(self._operands, (*keys, *values), table.num_rows, table.device)

    def _groups(self, operands: Table) -> Groups:
        if not self.keys:
            return Groups.whole(operands.num_rows, operands.device)
        return number_groups(operands.select(self._key_names).column_data, len(self.keys) if self.dropna else 0)

    def _accumulate(self, operands: Table, totals: Table | None) -> list[AnyColumn]:
        function, length = self.window.function, operands.num_rows
        rows = operands if totals is None else concat([totals.select(operands.column_names), operands])
        ordered, results = sort_groups(self._groups(rows)), []
        for name, dtype in zip(self._sources, self.results.types, strict=True):
            if function == "cumcount":
                result = count_rows(ordered, self.window.ascending, None if totals is None else totals[name].data)
            elif function == "cumsum":
                result = cast(running_sum(ordered, rows[name].data, name), dtype, name)
            else:
                result = running_extreme(ordered, rows[name].data, function == "cummin")
            results.append(result)
        return slice_columns(results, rows.num_rows - length, length)

    def _edge_rows(self, operands: Table) -> Table:
        """Returns the rows of each group that a shift moves into other partitions."""
        periods = self.window.periods
        if not self.keys:
            return slice_rows(operands, -periods, None) if periods > 0 else slice_rows(operands, 0, -periods)
        counts = Table.from_columns({"count": count_rows(sort_groups(self._groups(operands)), periods < 0)})
        return filter_rows(operands, evaluate(counts, [call("lt", ColumnRef("count"), abs(periods))])[0])

    def _shift(self, operands: Table, edge: Table | None) -> list[AnyColumn]:
        periods, length = self.window.periods, operands.num_rows
        rows = operands if edge is None else concat([operands, edge] if periods < 0 else [edge, operands])
        sources = shifted_rows(sort_groups(self._groups(rows)), periods)
        (sources,) = slice_columns([sources], 0 if periods < 0 else rows.num_rows - length, length)
        return gather([rows[name].data for name in self._sources], sources, negative_is_null=True)

    def _rank(self, operands: Table) -> list[AnyColumn]:
        groups, window = self._groups(operands), self.window
        options = (window.method, window.ascending, window.na_option, window.pct)
        return [rank(groups, operands[name].data, *options) for name in self._sources]

    def _transform(self, operands: Table, totals: Table | None) -> list[AnyColumn]:
        length = operands.num_rows
        if totals is None:
            groups = self._groups(operands)
            results = self._totals.for_groups(operands, groups)
        else:  # the totals have every key once and come first, so a row's group number is the row of its total
            groups = self._groups(concat([totals.select(self._key_names), operands.select(self._key_names)]))
            results = {name: totals[name].data for name in self._sources}
        if groups.ids is None:
            ids = sequence(length, operands.device, increment=0)
        else:
            (ids,) = slice_columns([groups.ids], groups.length - length, length)
        return gather([results[name] for name in self._sources], ids, negative_is_null=True)
