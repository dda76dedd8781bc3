"""What tasks do to tables. Each function here is a source or a step of `running.run`, or ends a task."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dgpuread.execute.running import Call, Morsels, each, gather, invoke, whole
from dgpuread.execute.shuffle import Shuffled
from dgpuread.expr.expressions import ColumnRef, Expression, Literal, col, joined
from dgpuread.expr.lowering import result_type
from dgpuread.ops.evaluate.evaluate import evaluate
from dgpuread.ops.join.join import BuiltSide
from dgpuread.ops.rows.even import even_ranges
from dgpuread.ops.rows.gather import slice_rows
from dgpuread.ops.rows.mask import filter_rows
from dgpuread.table.column import AnyColumn
from dgpuread.table.stats import ScanStats, counted_once
from dgpuread.table.table import Table


def itself(value: Any) -> Any:
    return value


def all_of(conditions: Sequence[Expression | None]) -> Expression | None:
    terms = [condition for condition in conditions if condition is not None]
    return joined("and", terms) if terms else None


def shared_source(source: Call, key: Any = None) -> Table:
    """Returns the source's table, for a plan in which its scan statistics may reach a result by several ways.

    `key` is that of a stored partition. Without one, each call is a read of its own.
    """
    table = invoke(source)
    return replace(table, scan_stats=counted_once(table.scan_stats, uuid.uuid4().int if key is None else key))


def stats_of(result: Table | BuiltSide | Shuffled) -> ScanStats:
    """Returns the scan statistics of another task's result."""
    return (result.table if isinstance(result, BuiltSide) else result).scan_stats


def project(table: Table, values: Sequence[Expression], schema: pa.Schema) -> Table:
    computed = [value for value in values if not isinstance(value, ColumnRef)]
    results = iter(evaluate(table, computed) if computed else ())
    columns = [table[value.name].data if isinstance(value, ColumnRef) else next(results) for value in values]
    return replace(table, schema=schema, column_data=tuple(columns))


def keep_rows(table: Table, predicate: Expression) -> Table:
    return filter_rows(table, evaluate(table, [predicate])[0])


def attach(table: Table, row: Table, schema: pa.Schema) -> Table:
    constants = [Literal(column[0]) for column in row.to_device("cpu").column_data]
    return replace(table, schema=schema, column_data=(*table.column_data, *evaluate(table, constants)))


def with_schema(table: Table, schema: pa.Schema) -> Table:
    return replace(table, schema=schema)


def reduced(morsels: Morsels, reduce: Callable[..., Table], *arguments: Any) -> Table:
    """Applies `reduce` to each morsel and, if there are several, to their results together."""
    results = list(each(morsels, reduce, *arguments))
    return results[0] if len(results) == 1 else reduce(whole(results), *arguments)


def first_rows(table: Table, rows: int) -> Table:
    return slice_rows(table, 0, rows)


def last_rows(table: Table, rows: int) -> Table:
    return slice_rows(table, max(0, table.num_rows - rows), None)


def arguments_of(table: Table, arguments: Sequence[tuple[str, Expression]]) -> Table:
    """Returns the columns from which an AddColumn node computes its own."""
    schema = pa.schema([(name, result_type(value, table.schema)) for name, value in arguments])
    return project(table, [value for _, value in arguments], schema)


def with_column(table: Table, column: AnyColumn, schema: pa.Schema) -> Table:
    return replace(table, schema=schema, column_data=(*table.column_data, column))


def look_up(table: Table, arguments: Sequence[tuple[str, Expression]], built: BuiltSide, schema: pa.Schema) -> Table:
    flags = gather(built.morsels(arguments_of(table, arguments)))
    return with_column(table, evaluate(flags, [col(flags.column_names[0]).notna().expression])[0], schema)


def split_evenly(table: Table, count: int) -> list[Table]:
    """Returns `count` runs of rows. The first has the scan statistics, so that they count once."""
    runs = even_ranges(table.num_rows, count)
    parts = [replace(slice_rows(table, run.start, run.stop), scan_stats=ScanStats()) for run in runs]
    return [replace(parts[0], scan_stats=table.scan_stats), *parts[1:]]
