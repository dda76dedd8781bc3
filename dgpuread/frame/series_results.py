"""The frames that stand in for the pandas Series which aggregates give, since a Series here has no index."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from dgpuread.errors import UnsupportedError
from dgpuread.expr.expressions import Operators
from dgpuread.frame.dataframe import REDUCTIONS, DataFrame
from dgpuread.frame.series import Scalar, Series
from dgpuread.frame.view import View
from dgpuread.frame.windows import Windowing
from dgpuread.ops.window.window import Window
from dgpuread.plan import nodes as plan
from dgpuread.table.types import common_type

_ACROSS_COLUMNS = "cannot go across the columns of df.sum() and the like; to_pandas().iloc[0] gives a Series"


def _of_values(function: str) -> Callable[..., Any]:
    def method(self: _ActsAsSeries, *args: Any, numeric_only: bool = False, **options: Any) -> Any:
        return getattr(self._as_one_column(), function)(*args, **options)

    method.__name__, method.__doc__ = function, f"`Series.{function}` of the values, without the keys."
    return method


def _refused(function: str) -> Callable[..., Any]:
    def method(self: ReducedRow, *args: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(f"{function}() {_ACROSS_COLUMNS}")

    return method


class _ActsAsSeries(Operators, DataFrame):
    """A frame that also has the operators and the functions of a Series."""

    __hash__ = object.__hash__
    astype, replace, round = DataFrame.astype, DataFrame.replace, DataFrame.round

    def fillna(self, value: Any) -> DataFrame:
        return self._apply("fillna", self, value) if isinstance(value, DataFrame) else DataFrame.fillna(self, value)

    def __iter__(self) -> NoReturn:
        raise TypeError("a lazy aggregate cannot be iterated over; columns has its names, and to_pandas() its values")

    @classmethod
    def _of(cls, node: plan.Node) -> Any:
        return DataFrame(View.of(node))

    def _as_one_column(self) -> Series:
        """Returns the values that pandas' Series would have."""
        raise NotImplementedError

    sum, mean, median, min, max, count, var, std, nunique = map(_of_values, REDUCTIONS)
    any, all = map(_of_values, ("any", "all"))
    quantile, describe, agg = map(_of_values, ("quantile", "describe", "agg"))
    aggregate = agg


def _aligned(left: DataFrame, right: DataFrame, how: str) -> DataFrame:
    """Joins two frames on their keys, with the rows in the order that pandas gives two aligned Series.

    That is the left side's order in a left join, or if both have the same keys in the same order. Otherwise it is
    the order of the keys.
    """
    keys = left._view.index_columns
    left = left.assign(**{"#left": _row_numbers(left)})
    if how == "left":
        both = left.merge(right, how, left_index=True, right_index=True)
        return both.sort_values("#left").drop(columns="#left")
    both = left.merge(right.assign(**{"#right": _row_numbers(right)}), how, left_index=True, right_index=True)
    has_same_order = (both["#left"] == both["#right"]).fillna(False).all()
    both["#left"] = both["#left"].where(has_same_order, 0)
    return both.drop(columns="#right").sort_values(["#left", *keys]).drop(columns="#left")


def _row_numbers(frame: DataFrame) -> Series:
    return Series(Windowing(frame._view).compute(Window("cumcount"), {"row": None}))


class KeyedColumn(_ActsAsSeries):
    """A frame of keys and a last column of values, where pandas gives a Series with the keys in its index.

    It also takes the calls of such a Series, and methods of the whole frame act on the values alone.
    """

    def _data_columns(self) -> list[str]:
        return self._view.columns_without_index

    def __contains__(self, name: object) -> bool:
        if name not in self.columns:
            raise TypeError(f"{name!r} is not a column, and `in` cannot search the keys; use isin() on a key column")
        return True

    def _apply(self, op: str, *operands: Any) -> Any:
        """As in pandas, aggregates of different groupbys are aligned on their keys."""
        how = "left" if op in ("where", "mask", "fillna") else "outer"  # These replace values, and add no group.
        operands = tuple(operand(self) if callable(operand) else operand for operand in operands)
        keys, name = self.columns[:-1], self._as_one_column().name
        frame = self.to_frame()
        values = list(operands)
        for position, operand in enumerate(operands):
            if not isinstance(operand, KeyedColumn):
                continue
            values[position] = hidden = f"{name}#{position}"
            if frame._view.has_rows_of(operand._view):
                frame[hidden] = operand
            else:
                frame = _aligned(frame, operand.to_frame(hidden), how)
        if any(isinstance(each, DataFrame) for each in values):
            raise TypeError("an operand must be an aggregate with the same keys, a Scalar or a plain value")
        values = [frame[it] if isinstance(own, KeyedColumn) else it for it, own in zip(values, operands, strict=True)]
        return frame.assign(**{name: frame[name]._apply(op, *values)})._select([*keys, name])._keyed()

    @property
    def name(self) -> Any:
        """The name of the values, unless a column is called "name"."""
        return self["name"] if "name" in self.columns else self.columns[-1]

    @property
    def size(self) -> Scalar:
        """The number of values, which leaves out the keys."""
        return self._row_count()

    def _as_one_column(self) -> Series:
        if len(names := self._view.columns_without_index) != 1:
            raise TypeError(f"this aggregate now has the columns {names}; pick one, or call to_frame() first")
        return self[names[0]]

    def to_frame(self, name: str | None = None) -> DataFrame:
        return DataFrame(self._view) if name is None else super().rename(columns={self.columns[-1]: name})

    def reset_index(self, drop: bool = False, *, name: str | None = None) -> Any:
        return self.to_frame(name)[name or self.columns[-1]] if drop else self.to_frame(name).reset_index()

    def rename(self, name: str | None = None, *, columns: Any = None) -> DataFrame:
        return self.to_frame(name)._keyed() if columns is None else super().rename(columns=columns)

    def sort_index(self, ascending: bool = True) -> DataFrame:
        return super().sort_values(self.columns[:-1], ascending=ascending)

    def sort_values(self, by: Any = None, **options: Any) -> DataFrame:
        return super().sort_values(self.columns[-1] if by is None else by, **options)

    def nlargest(self, n: int = 5, columns: Any = None) -> DataFrame:
        return super().nlargest(n, columns)

    def nsmallest(self, n: int = 5, columns: Any = None) -> DataFrame:
        return super().nsmallest(n, columns)


class ReducedRow(_ActsAsSeries):
    """The one row of `df.sum()` and the like, where pandas gives a Series with the columns' names in its index."""

    def _apply(self, op: str, *operands: Any) -> Any:
        def value(operand: Any, position: int, name: str) -> Any:
            if not isinstance(operand, DataFrame):
                return operand
            by_name = not isinstance(self, _UnlabelledRow) and not isinstance(operand, _UnlabelledRow)
            names = operand.columns
            if (
                not isinstance(operand, ReducedRow)
                or len(names) != len(self.columns)
                or (by_name and name not in names)
            ):
                raise TypeError("an operand must be a reduction of the same columns, a Scalar or a plain value")
            column = operand[name if by_name else names[position]]
            return column if self._view.has_rows_of(column._view) else column._only_value()

        results = {
            name: self[name]._apply(op, *(value(operand, position, name) for operand in operands))
            for position, name in enumerate(self.columns)
        }
        return self._with_view(self.assign(**results)._view)

    value_counts = _of_values("value_counts")
    dropna, drop_duplicates, duplicated = map(_refused, ("dropna", "drop_duplicates", "duplicated"))

    def _as_one_column(self) -> Series:
        return self.to_frame("value")["value"]

    def __getitem__(self, key: Any) -> Any:
        key = key(self) if callable(key) else key
        if isinstance(key, ReducedRow):
            raise UnsupportedError(f"a mask {_ACROSS_COLUMNS}")
        return super().__getitem__(key)

    def _window_source(self) -> NoReturn:
        raise UnsupportedError(f"a window function {_ACROSS_COLUMNS}")

    def reset_index(self, drop: bool = False) -> DataFrame:
        return _UnlabelledRow(self._view) if drop else self.copy()

    def to_frame(self, name: str = "0") -> DataFrame:
        """A frame of one column, in which each value is a row."""
        columns = [self[old] for old in self.columns]
        dtype = functools.reduce(common_type, (column.type for column in columns))
        frames = [(column if column.type == dtype else column.astype(dtype)).to_frame(name) for column in columns]
        return frames[0] if len(frames) == 1 else self._of(plan.Union(tuple(frame._view.plan for frame in frames)))


class _UnlabelledRow(ReducedRow):
    """A row after `reset_index(drop=True)`, which is combined with another row by position and not by name."""
