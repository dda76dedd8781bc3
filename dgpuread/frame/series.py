"""One lazy column, and one lazy value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import pyarrow as pa

from dgpuread import arguments
from dgpuread.execute.running import whole
from dgpuread.expr.expressions import Expression, Operators, call
from dgpuread.frame import summaries
from dgpuread.frame.collection import Lazy
from dgpuread.frame.partition_function import PartitionFunction
from dgpuread.frame.rows import Rows
from dgpuread.frame.view import View
from dgpuread.frame.windows import Windowing, Windows
from dgpuread.interop.display import printable
from dgpuread.ops.join.plan import plan_join
from dgpuread.plan import nodes as plan
from dgpuread.table.table import Column, Table
from dgpuread.table.types import python_value

if TYPE_CHECKING:
    from dgpuread.frame.dataframe import DataFrame
    from dgpuread.frame.groupby import SeriesGroupBy


def _column(tables: Sequence[Table]) -> Column:
    table = whole(tables)
    return table[table.column_names[0]]


def _value(tables: Sequence[Table]) -> Any:
    return python_value(_column(tables).to_arrow()[0])


def _reduction(function: str) -> Callable[..., Scalar]:
    def method(self: Series, **others: Any) -> Scalar:
        return self._reduced(function, others)

    method.__name__, method.__doc__ = function, f"The {function} of the values that are not missing."
    return method


class _OneColumn(Operators, Lazy):
    """What a Series and a Scalar share. An operator gives a Series if any of its operands is one."""

    __hash__ = object.__hash__

    def _apply(self, op: str, *operands: Any) -> Any:
        # As in pandas, `where` and `mask` accept a function of the column.
        operands = tuple(operand(self) if callable(operand) else operand for operand in operands)
        for operand in operands:
            if isinstance(operand, Lazy) and not isinstance(operand, _OneColumn):
                if isinstance(operand, Operators):  # the result of an aggregate, which acts as a pandas Series
                    return operand._apply(op, *operands)
                raise TypeError("an operand must be a Series, a Scalar or a plain value")
        lazy = [operand for operand in operands if isinstance(operand, _OneColumn)]
        first = next((operand for operand in lazy if isinstance(operand, Series)), lazy[0])
        view = first._view.joined_by((operand._view for operand in lazy), same_rows=True)
        expression = call(op, *(it._view.only if isinstance(it, _OneColumn) else it for it in operands))
        view.type_of(expression)
        return type(first)(view.with_columns({first.name: expression}))

    @property
    def name(self) -> str:
        [name] = self._view.columns
        return name

    @property
    def type(self) -> pa.DataType:
        return self._view.type_of(self._view.only)

    @property
    def dtype(self) -> Any:
        import pandas as pd

        return pd.ArrowDtype(self.type)

    def rename(self, name: str) -> Self:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        return type(self)(self._view.with_columns({name: self._view.only}))

    def to_frame(self, name: str | None = None) -> DataFrame:
        from dgpuread.frame.dataframe import DataFrame

        view = (self if name is None else self.rename(name))._view
        return DataFrame(view if view.base is not None else View.of(view.plan))

    def __repr__(self) -> str:
        return printable(f"<dgpuread.{type(self).__name__} {self.name!r}: {self.type}, not computed>")


class Scalar(_OneColumn):
    """One value that has not been computed, such as a column's sum. `compute()` gives a Python value, or None."""

    _finish = staticmethod(_value)

    @classmethod
    def _of(cls, node: Any) -> Self:
        return cls(Series._of(node)._only_value()._view)

    def __bool__(self) -> NoReturn:
        raise TypeError("a lazy value is neither true nor false until compute() is called")


class Series(_OneColumn, Rows, Windows):
    """One column that has not been computed. `compute()` gives a Column."""

    _finish = staticmethod(_column)

    def __getattr__(self, name: str) -> Any:
        self._lacks(name)

    def _frame(self, columns: Mapping[str, Self]) -> DataFrame:
        from dgpuread.frame.dataframe import DataFrame

        return DataFrame(self._view.with_columns({name: column._view.only for name, column in columns.items()}))

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a lazy Series cannot be iterated over; call to_arrow() or to_pandas() first")

    def __getitem__(self, mask: Series) -> Series:
        if not isinstance(mask, Series):
            raise TypeError("a Series has no index, and can be subscripted only by a boolean Series")
        return self.to_frame()[mask][self.name]

    sum, mean, median, min, max, count = map(_reduction, ("sum", "mean", "median", "min", "max", "count"))

    def quantile(self, q: Any = 0.5, **others: Any) -> Any:
        """The exact quantile, by linear interpolation. For a list of them it is a frame of "quantile" and value."""
        if isinstance(q, Iterable):
            return self.to_frame().quantile(q, **others)._keyed()
        arguments.refuse("quantile", others, arguments.OF_QUANTILES)
        return Scalar(self._view.reduced("quantile", q=q))

    def describe(self, percentiles: Sequence[float] | None = None, **others: Any) -> DataFrame:
        return self.to_frame().describe(percentiles, **others)._keyed()

    def agg(self, func: Any) -> Any:
        """A Scalar for one function, and for a list a frame of "statistic" and value."""
        if isinstance(func, list | tuple):
            return self.to_frame().agg(func)._keyed()
        name = summaries.function_name(func)
        return self.nunique() if name == "nunique" else self._reduced(name, {})

    aggregate = agg

    def _window_source(self) -> tuple[Windowing, Mapping[str, Expression]]:
        return Windowing(self._view), self._view.columns

    def _window_result(self, view: View) -> Series:
        return Series(view)

    def duplicated(self, keep: Any = "first") -> Series:
        return self.to_frame().duplicated(keep=keep).rename(self.name)

    def explode(self, ignore_index: bool = False) -> Series:
        return self.to_frame().explode(self.name)[self.name]

    def var(self, ddof: int = 1, **others: Any) -> Scalar:
        return self._reduced("var", others, ddof)

    def std(self, ddof: int = 1, **others: Any) -> Scalar:
        return self._reduced("std", others, ddof)

    def nunique(self, dropna: bool = True, **others: Any) -> Scalar:
        return (self if dropna else self.drop_duplicates())._reduced("nunique" if dropna else "size", others)

    @property
    def size(self) -> Scalar:
        return self._reduced("size", {})

    @property
    def shape(self) -> tuple[Scalar]:
        return (self.size,)

    def _reduced(self, function: str, others: Mapping[str, Any], ddof: int = 1) -> Scalar:
        arguments.refuse(function, others, arguments.OF_REDUCTIONS)
        return Scalar(self._view.reduced(function, ddof))

    def _only_value(self) -> Scalar:
        """Returns the value of a Series that has one row. That is its minimum, except that a minimum skips NaN."""
        value = self.min()
        return value.mask((self != self).max(), math.nan) if pa.types.is_floating(self.type) else value

    def any(self) -> Scalar:
        return self.astype("bool").max().fillna(False)

    def all(self) -> Scalar:
        return self.astype("bool").min().fillna(True)

    def isin(self, values: Any) -> Series:
        """Whether each value is one of `values`, which may be a lazy Series of other rows. That is then broadcast."""
        if not isinstance(values, Rows):
            return Operators.isin(self, values)  # type: ignore[attr-defined]
        if not isinstance(values, Operators):
            raise TypeError("isin takes one column of a frame")
        column = values if isinstance(values, Series) else values._as_one_column()
        keys = column.rename("key").drop_duplicates().to_frame()
        source, own = keys.assign(found=True)._view.plan, self.rename("key")._view
        join = plan_join(pa.schema([("key", self.type)]), source.schema, "left", "key").select(["found"])

        def add(rows: plan.Node, **fields: Any) -> plan.Lookup:
            return plan.Lookup((rows, source), join=join, **fields)

        return Series(own.derived(self.name, pa.bool_(), add, "isin", source, is_rowwise=True))

    def map_partitions(self, func: Callable[..., Any], /, *args: Any, meta: Any = None, **kwargs: Any) -> Series:
        """`func(column, *args, **kwargs)` for each partition, which returns a value for each of its rows.

        `meta` is the result's type, or a pair of its name and type. Without it `func` is tried on an empty column.
        """
        function = PartitionFunction.of(func, args, kwargs)
        name, dtype = function.result_column(self._view.plan, meta)

        def add(rows: plan.Node, **fields: Any) -> plan.MapColumn:
            return plan.MapColumn((rows,), label=function.label, function_token=token, function=function.call, **fields)

        token = plan.token_of(function.token, str(dtype))
        return Series(self._view.derived(name, dtype, add, "map", token))

    def reset_index(self, drop: bool = False) -> Any:
        """There is no index, so this is the Series itself, or without `drop` a frame of it."""
        return Series(self._view) if drop else self.to_frame()

    def dropna(self) -> Series:
        return self[self.notna()]

    def drop_duplicates(self, **options: Any) -> Series:
        return self.to_frame().drop_duplicates(**options)[self.name]

    unique = drop_duplicates

    def value_counts(self, **options: Any) -> DataFrame:
        """A frame of each value and its "count", the most frequent first."""
        return self.to_frame().value_counts(**options)

    def sort_values(self, ascending: bool = True, na_position: str = "last") -> Series:
        return self.to_frame().sort_values(self.name, ascending=ascending, na_position=na_position)[self.name]

    def nlargest(self, n: int = 5) -> Series:
        return self.to_frame().nlargest(n, self.name)[self.name]

    def nsmallest(self, n: int = 5) -> Series:
        return self.to_frame().nsmallest(n, self.name)[self.name]

    def groupby(self, by: Series | Sequence[Series], **options: Any) -> SeriesGroupBy:
        return self.to_frame().groupby(by, **options)[self.name]

    def to_arrow(self, **options: Any) -> pa.ChunkedArray:
        return self._to_host(**options).column_data[0]

    def to_pandas(self, **options: Any) -> Any:
        return self._to_host(**options).to_pandas()[self.name]

    def to_dask_dataframe(self) -> Any:
        """A `dask.dataframe` Series."""
        return self.to_frame().to_dask_dataframe()[self.name]
