"""The pandas-like methods of Table and Column, which compute at once on the device that holds the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dgpuread import arguments
from dgpuread.errors import SchemaError
from dgpuread.expr.expressions import ColumnRef, Expression, Formula, Literal, Operators, call
from dgpuread.expr.literals import natural
from dgpuread.expr.registry import FUNCTIONS, UFUNCS
from dgpuread.frame.in_memory import view_of_table
from dgpuread.frame.view import check_unique
from dgpuread.interop.arrays import null_count
from dgpuread.interop.from_arrays import column_of_array, is_array
from dgpuread.ops.evaluate.evaluate import evaluate
from dgpuread.ops.group.groupby import Aggregate, GroupPlan
from dgpuread.ops.rows import gather
from dgpuread.ops.rows.mask import filter_rows
from dgpuread.table.column import AnyColumn, Layout, layout_of
from dgpuread.table.table import Column, Table, field_index, moved
from dgpuread.table.types import NUMBERS, family, is_unordered, python_value


def _evaluated(table: Table, expression: Expression) -> AnyColumn:
    if any(map(is_unordered, table.schema.types)):  # A frame's type check refuses `<` on such columns.
        view_of_table(table.schema.empty_table(), None, None, None).type_of(expression)
    return evaluate(table, [expression])[0]


def _plain(value: Any) -> Any:
    """An array without axes, such as a CuPy or PyTorch reduction gives, stands for its one value."""
    if isinstance(value, np.generic) or getattr(value, "ndim", None) != 0:
        return value
    return value[()] if isinstance(value, np.ndarray) else value.item()


def _is_reordered(value: Any) -> bool:
    """Whether this is a pandas Series whose index has the row numbers in another order, as after `sort_values`."""
    if not hasattr(value, "iloc"):
        return False
    index = value.index
    if index.name is not None or index.dtype.kind != "i" or index.is_monotonic_increasing:
        return False
    return index.is_unique and index.min() == 0 and index.max() == len(index) - 1


def _aligned(value: Any, like: Table | Column, what: str) -> AnyColumn:
    """Returns a Column or an array as column data with the length and the device of `like`."""
    if _is_reordered(value):
        raise ValueError(
            f"{what} is a series whose index is out of order, and rows are matched by position; "
            "call sort_index() to match them by that index, or reset_index(drop=True) to keep their order"
        )
    data = value.data if isinstance(value, Column) else column_of_array(value)
    if len(data) != len(like):
        raise ValueError(f"{what} has {len(data):,} rows where {len(like):,} are needed; rows are matched by position")
    return moved(data, like.device)


def _column_for(table: Table, value: Any, what: str) -> AnyColumn:
    """`value` is a Column, an array, a `col()` expression, one value, or a function of the table that gives one."""
    value = value(table) if callable(value) else value
    if isinstance(value, Column) or is_array(value):
        return _aligned(value, table, what)
    if isinstance(value, Formula):
        return _evaluated(table, value.expression)
    _refuse_lazy(value)
    return _evaluated(table, Literal(natural(_plain(value))))


def _refuse_lazy(value: Any) -> None:
    if isinstance(value, Operators):
        raise TypeError(f"a computed table or column cannot be combined with a lazy {type(value).__name__}")


def apply(column: Column, op: str, operands: Sequence[Any]) -> Column:
    """Computes the registry's function `op`. `column` is among the operands, and gives the result its name."""
    inputs: dict[str, AnyColumn] = {column.name: column.data}
    expressions: list[Any] = []
    for operand in operands:
        operand = operand(column) if callable(operand) else operand
        _refuse_lazy(operand)
        # Beside an operator, a list has a value for each row. For other functions it is a setting, as for `isin`.
        if operand is column:
            expressions.append(ColumnRef(column.name))
        elif isinstance(operand, Column) or (is_array(operand) and (FUNCTIONS[op].symbol or hasattr(operand, "ndim"))):
            name = operand.name if isinstance(operand, Column) else "array"
            while name in inputs:
                name += "'"
            inputs[name] = _aligned(operand, column, "an operand")
            expressions.append(ColumnRef(name))
        else:
            expressions.append(_plain(operand))
    return Column(column.name, _evaluated(Table.from_columns(inputs), call(op, *expressions)))


def apply_ufunc(column: Column, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A plain call of one of the registry's functions gives a Column. NumPy computes any other, from arrays."""
    if ufunc.__name__ in UFUNCS and method == "__call__" and not options and not any(map(_is_matrix, inputs)):
        return apply(column, UFUNCS[ufunc.__name__].name, inputs)
    if any(isinstance(each, Column) for each in options.get("out", ())):
        raise TypeError("a Column cannot be changed, so out= must be an array")

    def as_array(value: Any) -> Any:
        return value.to_numpy() if isinstance(value, Column) else value

    return getattr(ufunc, method)(*map(as_array, inputs), **{name: as_array(it) for name, it in options.items()})


def _is_matrix(value: Any) -> bool:
    return layout_of(value.type) is Layout.LIST if isinstance(value, Column) else getattr(value, "ndim", 0) > 1


def reduce_table(table: Table, function: str, numeric_only: bool = False, ddof: int = 1, **others: Any) -> Table:
    """Returns one row, with `function` of each column."""
    arguments.refuse(function, others, arguments.OF_REDUCTIONS)
    names = [field.name for field in table.schema if not numeric_only or family(field.type) in NUMBERS]
    aggregates = [Aggregate(name, name, function, ddof) for name in names]
    return GroupPlan(table.schema, [], aggregates).apply(table)


def reduce_column(column: Column, function: str, **options: Any) -> Any:
    if "out" in options:  # `np.sum(column)` and the like pass it, and must keep NumPy's rules for axes and NaN
        return getattr(column.to_numpy(), function)(**options)
    if function in ("any", "all"):
        found = reduce_column(column.astype("bool"), "max" if function == "any" else "min", **options)
        return function == "all" if found is None else found
    return python_value(reduce_table(column.to_frame(), function, **options)[column.name].to_arrow()[0])


def subscript(table: Table, key: Any) -> Table:
    """Returns the columns that a list names, or the rows that a slice or a mask keeps."""
    if isinstance(key, list) and all(isinstance(name, str) for name in key):
        check_unique(key)
        return table.select(key)
    if isinstance(key, slice):
        rows = range(table.num_rows)[key]
        if rows.step != 1:
            return take(table, np.arange(rows.start, rows.stop, rows.step))
        return gather.slice_rows(table, rows.start, rows.stop)
    if isinstance(key, Column | Formula) or callable(key) or is_array(key):
        # A mask that keeps every row gives the table back, and `replace` makes it a computed one like any other.
        return replace(filter_rows(table, _column_for(table, key, "the mask")))
    raise TypeError(f"a subscript is a name, a list of names, a slice or a boolean mask, not {key!r:.80}")


def take(table: Table, indices: Any) -> Table:
    if not isinstance(indices, Column) and not is_array(indices):
        raise TypeError(f"take needs a list, an array or a Column of row numbers, not {indices!r:.80}")
    data = indices.data if isinstance(indices, Column) else column_of_array(indices)
    if not len(data):
        return subscript(table, slice(0))
    if family(data.type) != "integer" or null_count(data):
        raise SchemaError(f"row numbers must be integers without nulls, and these are of type {data.type}")
    rows, count = Column("indices", data), table.num_rows
    least, greatest = rows.min(), rows.max()
    if least < -count or greatest >= count:
        raise IndexError(f"row {least if least < -count else greatest:,} is outside a table of {count:,} rows")
    rows = rows.astype("int64")
    if least < 0:
        rows = rows % count
    return gather.take(table, moved(rows.data, table.device))


def assign(table: Table, columns: Mapping[str, Any]) -> Table:
    for name, value in columns.items():
        data = _column_for(table, value, f"column {name!r}")
        fields, kept = list(table.schema), list(table.column_data)
        position = field_index(table.schema, name) if name in table else len(fields)
        fields[position : position + 1], kept[position : position + 1] = [pa.field(name, data.type)], [data]
        table = replace(table, schema=pa.schema(fields), column_data=tuple(kept))
    return table


def rename(table: Table, columns: Mapping[str, str] | Callable[[str], str]) -> Table:
    names = [columns(name) if callable(columns) else columns.get(name, name) for name in table.column_names]
    check_unique(arguments.names(names, "each new name"))
    return replace(table, schema=pa.schema(map(pa.Field.with_name, table.schema, names)))


def drop(table: Table, labels: Any, axis: int | str, columns: Any, errors: str) -> Table:
    if columns is None and axis not in (1, "columns"):
        raise TypeError("a Table has no index, so only columns can be dropped: use columns= or axis=1")
    dropped = arguments.names(labels if columns is None else columns, "columns")
    if errors != "ignore":
        table.select(dropped)
    return table.select([name for name in table.column_names if name not in dropped])
