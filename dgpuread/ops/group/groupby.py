"""Grouped aggregation, either in one call or as partial results that a tree or a shuffle brings together.

Each function is computed from states that can be merged, such as a mean's sum and count. A partial result is a table
of the keys and those states. Distinct counts cannot be merged, so their columns travel as further keys until the end.
Quantiles need every value, so with one of them the partial result is simply the rows.

NaN is a missing value, as in pandas: aggregates skip it, and as a key it is the same as null.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from dgpuread.errors import SchemaError
from dgpuread.ops.group.aggregate import reduce_groups
from dgpuread.ops.group.distinct import Groups, number_groups
from dgpuread.ops.group.first_last import first_or_last
from dgpuread.ops.group.quantiles import group_quantiles
from dgpuread.ops.group.results import Result, compute_results
from dgpuread.ops.group.states import Reduction, state_type
from dgpuread.ops.names import unused_name
from dgpuread.ops.rows.concat import concat
from dgpuread.ops.rows.gather import gather
from dgpuread.ops.rows.missing import nan_as_null
from dgpuread.ops.sort.keys import check_flat
from dgpuread.table.column import AnyColumn
from dgpuread.table.dispatch import one_wait
from dgpuread.table.table import Table, field_index
from dgpuread.table.types import refuse_unordered

FIRST_AND_LAST, QUANTILES = ("first", "last"), ("median", "quantile")
AGGREGATES = ("sum", "mean", "min", "max", "count", "size", "var", "std", "nunique", *FIRST_AND_LAST, *QUANTILES)


@dataclass(frozen=True)
class Aggregate:
    """The result column `name` is `function` of `column`. "size" needs no column."""

    name: str
    column: str | None
    function: str
    ddof: int = 1  # of var and std
    q: float = 0.5  # of quantile

    @property
    def fraction(self) -> float:
        """The share of the values that lie below this median or quantile."""
        return 0.5 if self.function == "median" else float(self.q)


class _State(NamedTuple):
    """A reduction of states.py, "first" or "last", and the column that it reads. A count with no column counts rows."""

    function: str
    column: str | None


def _states_for(aggregate: Aggregate, schema: pa.Schema) -> list[_State]:
    """The states that an aggregate is computed from."""
    function, column = aggregate.function, aggregate.column
    if function in ("nunique", *QUANTILES):
        return []
    if function == "size":
        return [_State("count", None)]
    if function in ("min", "max", "count", *FIRST_AND_LAST):
        return [_State(function, column)]
    if function in ("var", "std"):
        return [_State("moments", column), _State("count", column)]
    total = _State("float_sum" if pa.types.is_floating(schema.field(column).type) else "integer_sum", column)
    return [total] if function == "sum" else [total, _State("count", column)]


def _exact_sum_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_decimal(dtype):
        return pa.decimal256(76, dtype.scale) if dtype.bit_width == 256 else pa.decimal128(38, dtype.scale)
    return pa.uint64() if pa.types.is_unsigned_integer(dtype) else pa.int64()


def aggregate_type(aggregate: Aggregate, schema: pa.Schema) -> pa.DataType:
    """Returns the type of the result, or raises a SchemaError if the function does not apply to its column."""
    function, types = aggregate.function, pa.types
    if function not in AGGREGATES:
        raise ValueError(f"cannot aggregate by {function!r}; the functions are {', '.join(AGGREGATES)}")
    if aggregate.column is None:
        if function != "size":
            raise ValueError(f"{function} needs a column")
        return pa.int64()
    dtype = schema.field(field_index(schema, aggregate.column)).type
    if function == "quantile" and not (isinstance(aggregate.q, numbers.Real) and 0 <= float(aggregate.q) <= 1):
        raise ValueError(f"q must be a number from 0 to 1, not {aggregate.q!r}")
    if function in FIRST_AND_LAST:
        return dtype
    if function in ("min", "max", "nunique"):
        check_flat(schema, [aggregate.column], f"take the {function} of")
    if function in ("min", "max"):
        refuse_unordered(dtype, f"column {aggregate.column!r}")
        return dtype
    if function in ("count", "size", "nunique"):
        return pa.int64()
    if types.is_floating(dtype):
        return pa.float64() if types.is_float64(dtype) else pa.float32()
    if types.is_integer(dtype) or types.is_decimal(dtype) or types.is_boolean(dtype) or types.is_null(dtype):
        return _exact_sum_type(dtype) if function == "sum" else pa.float64()
    if function == "sum" and types.is_duration(dtype):
        return dtype
    if function == "mean" and types.is_temporal(dtype) and not types.is_interval(dtype):
        return dtype
    if function in QUANTILES and (types.is_timestamp(dtype) or types.is_duration(dtype)):
        return dtype
    raise SchemaError(f"cannot take the {function} of column {aggregate.column!r}, of type {dtype}")


class GroupPlan:
    """A checked groupby for tables of one schema. It holds no data, and can be pickled.

    Groups come in order of first appearance, with the keys as the first columns. With no keys there is one row. No
    aggregate depends on how the rows are divided among partial results. Only "first" and "last" depend on their order:
    with one of those `needs_order` is set, and partial results must be concatenated in the order of their rows.
    """

    def __init__(
        self, schema: pa.Schema, keys: Sequence[str], aggregates: Sequence[Aggregate], dropna: bool = True
    ) -> None:
        self.keys, self.aggregates, self.dropna = tuple(keys), tuple(aggregates), dropna
        check_flat(schema, keys, "group by")
        results = [(aggregate.name, aggregate_type(aggregate, schema)) for aggregate in aggregates]
        self.schema = pa.schema([*((key, schema.field(key).type) for key in keys), *results])
        for name in self.schema.names:
            field_index(self.schema, name)  # raises if the name repeats

        self._states = {aggregate: _states_for(aggregate, schema) for aggregate in aggregates}
        self._sources = {each.column: schema.field(each.column) for each in aggregates if each.column is not None}
        self.needs_order = any(aggregate.function in FIRST_AND_LAST for aggregate in aggregates)
        self.quantiles: dict[str, list[Aggregate]] = {}  # by the column that they read
        for aggregate in aggregates:
            if aggregate.function in QUANTILES:
                self.quantiles.setdefault(str(aggregate.column), []).append(aggregate)
        counted = [str(aggregate.column) for aggregate in aggregates if aggregate.function == "nunique"]
        # Whether a partial result is the rows themselves. Grouping by a counted column too would lose their order.
        self.keeps_rows = bool(self.quantiles or (counted and self.needs_order))
        self._partial_keys = tuple(dict.fromkeys([*keys, *counted]))
        fields = {key: schema.field(key).type for key in self._partial_keys}
        self._state_names: dict[_State, str] = {}
        for state in dict.fromkeys(itertools.chain(*self._states.values())):
            name = unused_name("size" if state.column is None else f"{state.function}({state.column})", fields)
            self._state_names[state] = name
            source_type = pa.null() if state.column is None else self._sources[state.column].type
            fields[name] = source_type if state.function in FIRST_AND_LAST else state_type(state.function, source_type)
        if self.keeps_rows:
            fields = {name: schema.field(name).type for name in (*keys, *self._sources)}
        self.partial_schema = pa.schema(fields)

    def apply(self, table: Table) -> Table:
        """Returns the result for one table."""
        return self._aggregate(table, merges=False, final=True)

    def apply_to_morsels(self, morsels: Iterator[Table]) -> Table:
        """Returns the result for a table that comes in one or more morsels. At most two are held at a time."""
        held = list(itertools.islice(morsels, 2))
        if len(held) == 1:
            return self.apply(held[0])
        partials = [self.partial(held.pop(0)), self.partial(held.pop())]
        return self.finish(concat([*partials, *map(self.partial, morsels)]))

    def partial(self, table: Table) -> Table:
        """Returns one table's partial result, which has `partial_schema` and may be split by a hash of `keys`."""
        if self.keeps_rows:
            columns = table.select(self.partial_schema.names).column_data
            return Table(self.partial_schema, columns, table.num_rows, table.device)
        return self._aggregate(table, merges=False, final=False)

    def combine(self, partials: Table) -> Table:
        """Merges concatenated partial results into one."""
        return partials if self.keeps_rows else self._aggregate(partials, merges=True, final=False)

    def finish(self, partials: Table) -> Table:
        """Returns the result for one or more concatenated partial results. They need not have been combined."""
        return self._aggregate(partials, merges=not self.keeps_rows, final=True)

    def for_groups(self, table: Table, groups: Groups) -> dict[str, AnyColumn]:
        """Returns each aggregate of a table whose groups are numbered already."""
        return self._results(table, groups, self._reduce(table, groups, merges=False))

    def _aggregate(self, table: Table, merges: bool, final: bool) -> Table:
        """`merges` says that the input is partial results, and `final` that the output is not."""
        with one_wait(table.device):
            keys = [nan_as_null(table[key].data) for key in (self.keys if final else self._partial_keys)]
            if keys:
                groups = number_groups(keys, required=len(self.keys) if self.dropna else 0)
                keys = gather(keys, groups.rows)
            else:
                groups = Groups.whole(table.num_rows, table.device)
            states = self._reduce(table, groups, merges)
            columns = self._results(table, groups, states).values() if final else states.values()
        return Table(self.schema if final else self.partial_schema, (*keys, *columns), groups.count, table.device)

    def _reduce(self, table: Table, groups: Groups, merges: bool) -> dict[_State, AnyColumn]:
        states: dict[_State, AnyColumn] = {}
        reductions: dict[_State, Reduction] = {}
        for state, state_name in self._state_names.items():
            name = state_name if merges else state.column
            column = None if name is None else table[name].data
            if state.function in FIRST_AND_LAST:
                states[state] = first_or_last(groups, column, state.function)
            else:
                reductions[state] = Reduction(state.function, column, merges)
        states |= zip(reductions, reduce_groups(groups, list(reductions.values())), strict=True)
        return {state: states[state] for state in self._state_names}

    def _results(self, table: Table, groups: Groups, states: dict[_State, AnyColumn]) -> dict[str, AnyColumn]:
        columns: dict[str, AnyColumn] = {}
        for column, quantiles in self.quantiles.items():
            names, fractions = [each.name for each in quantiles], [each.fraction for each in quantiles]
            found = group_quantiles(groups, table[column].data, fractions, self.schema.field(names[0]).type)
            columns |= zip(names, found, strict=True)
        computed: dict[str, Result] = {}
        for aggregate in self.aggregates:
            name, function = aggregate.name, aggregate.function
            inputs = [states[state] for state in self._states[aggregate]]
            if function == "nunique":
                columns[name] = _count_distinct(groups, table[str(aggregate.column)].data)
            elif function in ("min", "max", "count", "size", *FIRST_AND_LAST):
                columns[name] = inputs[0]
            elif function not in QUANTILES:
                source, dtype = self._sources[str(aggregate.column)], self.schema.field(name).type
                counts = None if function == "sum" else inputs[1]
                ddof = aggregate.ddof if function in ("var", "std") else 0
                computed[name] = Result(function, source, dtype, inputs[0], counts, ddof)
        columns |= zip(computed, compute_results(groups, list(computed.values())), strict=True)
        return {aggregate.name: columns[aggregate.name] for aggregate in self.aggregates}


def _count_distinct(groups: Groups, column: AnyColumn) -> AnyColumn:
    """Keeps one row for each pair of a value and a group, and counts the rows that each group has left."""
    column = nan_as_null(column)
    pairs = number_groups([column] if groups.ids is None else [column, groups.ids], required=1)
    ids = None if groups.ids is None else gather([groups.ids], pairs.rows)[0]
    return reduce_groups(Groups(groups.device, pairs.count, groups.count, ids), [Reduction("count")])[0]
