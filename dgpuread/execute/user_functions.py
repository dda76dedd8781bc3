"""Calls a user's function on a partition, and checks and converts what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dgpuread.errors import SchemaError
from dgpuread.execute.steps import arguments_of, with_column
from dgpuread.expr.expressions import Expression
from dgpuread.interop.from_pandas import arrow_of_pandas
from dgpuread.ops.evaluate.cast import cast
from dgpuread.table.column import AnyColumn
from dgpuread.table.dispatch import resolve_device
from dgpuread.table.table import Column, Table


def as_table(result: Any, device: str, names: Sequence[str] | None = None) -> Table:
    """Converts what a user's function returned. Anything but a Table or a Column goes to `device`.

    The named levels of a pandas index become columns, unless `names`, the expected columns, leaves them out.
    """
    if isinstance(result, Table):
        return result
    if isinstance(result, Column):
        return Table.from_columns({result.name: result.data})
    if hasattr(result, "iloc"):
        own = result.columns if result.ndim == 2 else [result.name]
        levels = [name for name in result.index.names if name not in own and (names is None or name in names)]
        result = arrow_of_pandas(result, copy=False, levels=levels)
    if not hasattr(result, "__arrow_c_stream__"):
        raise TypeError(f"the function must return a Table, or an Arrow or pandas table, not {type(result).__name__}")
    return Table.from_arrow(pa.table(result), device)


def apply_function(table: Table, function: Callable[[Table], Any], schema: pa.Schema) -> Table:
    result = as_table(function(table), table.device, schema.names)
    if result.column_names != schema.names:
        raise SchemaError(f"map_partitions gave the columns {result.column_names}, but its meta has {schema.names}")
    if result.schema.types != schema.types:
        try:
            result = replace(result, column_data=tuple(map(cast, result.column_data, schema.types, schema.names)))
        except SchemaError as error:
            raise SchemaError(f"map_partitions gave other types than its meta has; pass meta=: {error}") from None
    return replace(result, schema=schema, scan_stats=table.scan_stats)


def as_column(result: Any, device: str) -> AnyColumn:
    """Converts what a user's function of a Column returned."""
    is_single = isinstance(result, str | bytes | pa.Scalar) or not hasattr(result, "__len__")
    if is_single or isinstance(result, Table | pa.Table) or hasattr(result, "columns"):
        raise TypeError(f"the function must return a Column, an array or a series, not {type(result).__name__}")
    no_columns = Table(pa.schema([]), (), len(result), resolve_device(device))
    return no_columns.assign(values=result)["values"].data


def apply_to_column(
    table: Table, arguments: Sequence[tuple[str, Expression]], function: Callable[[Column], Any], schema: pa.Schema
) -> Table:
    [(name, _)] = arguments
    column = as_column(function(arguments_of(table, arguments)[name]), table.device)
    if len(column) != table.num_rows:
        raise SchemaError(
            f"map_partitions of a Series gave {len(column)} values for {table.num_rows} rows; "
            "to_frame().map_partitions() may change their number"
        )
    dtype = schema.types[-1]
    return with_column(table, column if column.type == dtype else cast(column, dtype, name), schema)


def call_with(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], partition: Any) -> Any:
    return function(partition, *args, **kwargs)
