"""`df.groupby(...)`. Every way of naming aggregates gives a frame whose first columns are the keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgpuread import arguments
from dgpuread.expr.expressions import Expression
from dgpuread.frame.dataframe import REDUCTIONS, DataFrame
from dgpuread.frame.series import Series
from dgpuread.frame.summaries import function_name
from dgpuread.frame.view import View
from dgpuread.frame.windows import Windowing, Windows
from dgpuread.ops.group.groupby import Aggregate
from dgpuread.ops.window.window import Window
from dgpuread.plan import nodes as plan
from dgpuread.table.types import refuse_unordered


def _aggregates(column: str, functions: Any, prefix: str) -> list[Aggregate]:
    """One function keeps the column's name, and a list of them gives a column each, named `prefix` + function."""
    if isinstance(functions, list | tuple):
        return [Aggregate(prefix + name, column, name) for name in map(function_name, functions)]
    return [Aggregate(column, column, function_name(functions))]


def _of_every_column(function: str) -> Callable[..., DataFrame]:
    def method(self: GroupBy, *, numeric_only: bool = False, ddof: int = 1, **options: Any) -> DataFrame:
        names = self._source._numbers_and_booleans(self._values) if numeric_only else self._values
        return self._shaped(self._result([Aggregate(name, name, function, ddof) for name in names], **options))

    method.__name__ = function
    return method


@dataclass(frozen=True, eq=False, repr=False)
class GroupBy(Windows):
    """The rows of a frame, in groups."""

    _source: DataFrame  # As in pandas, a later assignment to this frame is seen, until columns are selected.
    _key_columns: Mapping[str, Series]  # as they were when the groups were made
    _keys: Mapping[str, str]  # maps each key column of the frame to its name in the result
    _values: Sequence[str]
    _columns: Sequence[str]  # that `head` gives: all those of the frame, or the selected ones
    _sort: bool
    _dropna: bool
    _as_index: bool

    def _with_keys(self) -> DataFrame:
        """Returns the source as it is now, with the keys as they were."""
        return self._source.assign(**self._key_columns)

    def __getitem__(self, names: str | Sequence[str]) -> Any:
        frame = self._with_keys()
        values = frame[arguments.names(names, "the selection")].columns
        cls = SeriesGroupBy if isinstance(names, str) else GroupBy
        return cls(frame, {}, self._keys, values, values, self._sort, self._dropna, self._as_index)

    def __getattr__(self, name: str) -> SeriesGroupBy:
        if not name.startswith("_") and name in self._source.columns:
            return self[name]
        raise AttributeError(f"dgpuread's groupby has no {name!r}; to_dask_dataframe() gives a frame whose groupby may")

    def _result(
        self, aggregates: Sequence[Aggregate], split_out: Any = None, split_every: Any = None, **others: Any
    ) -> DataFrame:
        arguments.refuse("groupby", others, arguments.OF_SHUFFLES)
        splits = arguments.splits(split_out, split_every)
        # A key that is aggregated too needs another name.
        taken = self._keys.values()
        named = [replace(it, name=f"{it.name}_{it.function}") if it.name in taken else it for it in aggregates]
        node = plan.Group((self._with_keys()._view.plan,), tuple(self._keys), *splits, tuple(named), self._dropna)
        if self._sort:
            for key in self._keys:
                refuse_unordered(node.schema.field(key).type, f"column {self._keys[key]!r}")
        source = plan.Sort((node,), node.keys, (True,) * len(node.keys), "last") if self._sort else node
        result = DataFrame._of(source).rename(columns=self._keys)
        return result._indexed(list(taken)) if self._as_index else result

    def _as_series(self, result: DataFrame) -> DataFrame:
        return result._keyed() if self._as_index else result

    def agg(self, arg: Any = None, **named: Any) -> DataFrame:
        """Takes `total=("qty", "sum")`, `{"qty": "sum"}`, `{"qty": ["min", "max"]}`, a function's name or a list."""
        options = {
            name: named.pop(name) for name in ("split_out", "split_every", *arguments.OF_SHUFFLES) if name in named
        }
        if (arg is None) == (not named):
            raise TypeError('give either functions, or named aggregates such as total=("qty", "sum")')
        aggregates = [self._named(name, how) for name, how in named.items()]
        if arg is not None:
            by_column = arg if isinstance(arg, Mapping) else dict.fromkeys(self._values, arg)
            for column, functions in by_column.items():
                aggregates += _aggregates(column, functions, self._prefix(column))
        result = self._result(aggregates, **options)
        return result if named or isinstance(arg, Mapping | list | tuple) else self._shaped(result)

    aggregate = agg

    def _named(self, name: str, how: Any) -> Aggregate:
        if hasattr(how, "aggfunc"):  # pandas.NamedAgg
            how = how.column, how.aggfunc
        if not isinstance(how, tuple) or len(how) != 2:
            raise TypeError(f"{name}= must be a pair of a column and a function, not {how!r}")
        return Aggregate(name, how[0], function_name(how[1]))

    def _prefix(self, column: str) -> str:
        return f"{column}_"

    def _shaped(self, result: DataFrame) -> DataFrame:
        """Returns the result of one function in the class that suits what pandas would give."""
        return result

    def size(self, **options: Any) -> DataFrame:
        """The keys, and each group's number of rows as "size"."""
        return self._as_series(self._result([Aggregate("size", None, "size")], **options))

    sum, mean, median, min, max, count, var, std, nunique = map(_of_every_column, REDUCTIONS)
    first, last = map(_of_every_column, ("first", "last"))

    def quantile(self, q: float = 0.5, *, numeric_only: bool = False, **options: Any) -> DataFrame:
        """The exact quantile of each group, by linear interpolation."""
        names = self._source._numbers_and_booleans(self._values) if numeric_only else self._values
        return self._shaped(self._result([Aggregate(name, name, "quantile", q=q) for name in names], **options))

    def value_counts(
        self,
        *,
        normalize: bool = False,
        sort: bool = True,
        ascending: bool = False,
        dropna: bool = True,
        **options: Any,
    ) -> DataFrame:
        """The keys, each distinct value in their group, and its "count", or with `normalize` its "proportion"."""
        required = [*(self._keys if self._dropna else ()), *(self._values if dropna else ())]
        finer = replace(
            self,
            _source=self._with_keys().dropna(subset=required),
            _key_columns={},
            _keys={**self._keys, **{name: name for name in self._values}},
            _sort=False,
            _dropna=False,
        )
        counts = finer._result([Aggregate("proportion" if normalize else "count", None, "size")], **options)
        keys, (*values, name) = list(self._keys.values()), counts.columns[len(self._keys) :]
        if sort:
            flags = [*[True] * len(keys), ascending, *[True] * len(values)]
            counts = counts.sort_values([*keys, name, *values], ascending=flags)
        if normalize:
            totals = counts.groupby(keys, dropna=False)[name].transform("sum")
            counts = counts.assign(**{name: counts[name] / totals})
        return self._as_series(counts)

    def _window_source(self) -> tuple[Windowing, Mapping[str, Expression]]:
        view = self._with_keys()._view
        keys = list(view.select(self._keys).columns.values())
        return Windowing(view, keys, self._dropna), view.select(self._values).columns

    def _window_result(self, view: View) -> Any:
        return DataFrame(view)

    def transform(self, func: Any, *, ddof: int = 1, q: float = 0.5, **others: Any) -> Any:
        """For each row, an aggregate of its group, such as "mean"."""
        return self._windowed(Window("transform", aggregate=function_name(func), ddof=ddof, q=q), others)

    def cumcount(self, ascending: bool = True) -> Series:
        """The number of each row in its group, from 0."""
        windowing, _ = self._window_source()
        return Series(windowing.compute(Window("cumcount", ascending=ascending), {"cumcount": None}))

    def head(self, n: int = 5) -> Any:
        """The first `n` rows of each group, in the frame's order."""
        return self._rows_where(self.cumcount() < arguments.count(n, "n", least=0))

    def tail(self, n: int = 5) -> Any:
        return self._rows_where(self.cumcount(ascending=False) < arguments.count(n, "n", least=0))

    def _rows_where(self, mask: Series) -> Any:
        return self._window_result(self._with_keys()._select(self._columns)[mask]._view)


def _is_column(key: Series, frame: DataFrame) -> bool:
    return frame._view.columns.get(key.name) == frame._view_and_expression(key)[1]


def grouped(frame: DataFrame, by: Sequence[str | Series], sort: bool, dropna: bool, as_index: bool) -> GroupBy:
    """A Series that is a key becomes a hidden column, so that it does not replace the column whose name it has."""
    keys: dict[str, str] = {}
    key_columns: dict[str, Series] = {}
    by = [key.name if isinstance(key, Series) and _is_column(key, frame) else key for key in by]
    columns = frame[[key for key in by if not isinstance(key, Series)]].columns
    for position, key in enumerate(by):
        if isinstance(key, Series):
            name = f"{key.name}_{position}" if key.name in (*keys.values(), *columns) else key.name
            hidden = f"{name}#key"
            keys[hidden], key_columns[hidden] = name, key
        else:
            keys[key], key_columns[key] = key, frame[key]
    values = [name for name in frame._data_columns() if name not in keys]
    return GroupBy(frame, key_columns, keys, values, frame.columns, sort, dropna, as_index)


class SeriesGroupBy(GroupBy):
    """The rows of one column, in groups. `agg` takes `total="sum"`, and names a list's results after the functions."""

    def _named(self, name: str, how: Any) -> Aggregate:
        return Aggregate(name, self._values[0], function_name(how))

    def _prefix(self, column: str) -> str:
        return ""

    def _window_result(self, view: View) -> Series:
        return Series(view)

    def _shaped(self, result: DataFrame) -> DataFrame:
        return self._as_series(result)
