"""The lazy DataFrame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import pyarrow as pa

from dgpuread import arguments
from dgpuread.errors import UnsupportedError
from dgpuread.expr.expressions import (
    Expression,
    Formula,
    Literal,
    Operators,
    call,
    columns_of,
    joined,
    substitute,
)
from dgpuread.expr.literals import natural
from dgpuread.expr.query import parse_query
from dgpuread.frame import merging, outputs, summaries, training
from dgpuread.frame.collection import Lazy
from dgpuread.frame.in_memory import view_of
from dgpuread.frame.partition_function import PartitionFunction
from dgpuread.frame.rows import Rows
from dgpuread.frame.series import Scalar, Series
from dgpuread.frame.view import View, check_unique, is_unnamed_index
from dgpuread.frame.windows import Windowing, Windows
from dgpuread.interop.display import as_html, as_text
from dgpuread.ops.group.groupby import Aggregate
from dgpuread.ops.join.plan import plan_join
from dgpuread.ops.sort.keys import check_flat
from dgpuread.ops.sort.sort import check_sort
from dgpuread.plan import nodes as plan
from dgpuread.plan.traversal import unique_key
from dgpuread.table.table import Table
from dgpuread.table.types import NUMBERS, family, has_ordered_categories, refuse_unordered

if TYPE_CHECKING:
    from dgpuread.frame.groupby import GroupBy

REDUCTIONS = ("sum", "mean", "median", "min", "max", "count", "var", "std", "nunique")
_NO_INDEX = "frames have no index"
_DASK_ARGUMENTS: arguments.Lacking = {
    "ignore_index": ((False, True), ""),
    "indicator": ((False,), "assign a constant column to each side, and see where it is null"),
    **arguments.OF_SHUFFLES,
    "group_keys": ((False, True), ""),
    "observed": ((None, True), "only groups that have rows are given"),
}


def _of_every_column(function: str) -> Callable[..., DataFrame]:
    def method(self: DataFrame, *, numeric_only: bool = False, ddof: int = 1, **others: Any) -> DataFrame:
        arguments.refuse(function, others, arguments.OF_REDUCTIONS)
        names = self._numbers_and_booleans(self._data_columns()) if numeric_only else self._data_columns()
        aggregates = tuple(Aggregate(name, name, function, ddof) for name in names)
        return self._reduced(aggregates)

    method.__name__, method.__doc__ = function, f"A frame of one row, with the {function} of each column."
    return method


class DataFrame(Rows, Windows):
    """Named columns in partitions, which have not been computed. `compute()` gives a Table."""

    @property
    def schema(self) -> pa.Schema:
        return self._view.plan.schema

    @property
    def columns(self) -> list[str]:
        return list(self._view.columns)

    @columns.setter
    def columns(self, names: Sequence[str]) -> None:
        # As in pandas, the names may leave out the index.
        old = self.columns if len(names) == len(self.columns) else self._view.columns_without_index
        self._become(self.rename(columns=dict(zip(old, names, strict=True)))._view)

    @property
    def dtypes(self) -> Any:
        """A pandas Series of Arrow dtypes."""
        return self._empty().to_pandas().dtypes

    @property
    def shape(self) -> tuple[Scalar, int]:
        return self._row_count(), len(self.columns)

    @property
    def size(self) -> Scalar:
        return self._row_count() * len(self.columns)

    def _row_count(self) -> Scalar:
        return Series(self._view.with_columns({"rows": Literal(True)})).size

    def _data_columns(self) -> list[str]:
        """Returns the columns that most methods of the whole frame act on."""
        return self._view.data_columns

    def _select(self, names: Iterable[str]) -> DataFrame:
        return DataFrame(self._view.select(names))

    def _indexed(self, names: Sequence[str]) -> DataFrame:
        return DataFrame(self._view.indexed(names))

    def _with_view(self, view: View) -> DataFrame:
        """Returns a frame of this class, for a view that has the same columns."""
        return type(self)(view)

    def _rebuilder(self) -> Callable[[plan.Node], Any]:
        return functools.partial(_frame_of, type(self), self._view.index_columns, self._view.index_is_stored)

    def _numbers_and_booleans(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if family(self.schema.field(name).type) in NUMBERS]

    def _number_columns(self) -> list[str]:
        names = self._numbers_and_booleans(self._view.columns_without_index)
        return [name for name in names if not pa.types.is_boolean(self.schema.field(name).type)]

    def _empty(self) -> Table:
        return Table.from_arrow(self.schema.empty_table(), "cpu")

    def __repr__(self) -> str:
        return as_text(self._empty(), summary=self._summary())

    def _repr_html_(self) -> str:
        return as_html(self._empty(), summary=self._summary())

    def _summary(self) -> str:
        return f"dgpuread.DataFrame, not computed, columns={len(self.columns)}, npartitions={self.npartitions}"

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.columns)

    def __contains__(self, name: object) -> bool:
        return name in self._view.columns

    def __bool__(self) -> bool:
        raise TypeError("a DataFrame has no single truth value; len() counts its rows")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError(
            "operators work on columns, not on whole frames; to_dask_dataframe() gives a frame that has them"
        )

    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __sub__ = __mul__ = __truediv__ = __eq__
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __eq__
    __hash__ = object.__hash__

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self.columns)]

    def __getattr__(self, name: str) -> Series:
        # Dask probes a collection for the last three names, and must not be handed a column.
        if name not in ("_view", "dask", "expr", "__dask_exprs__") and name in self._view.columns:
            return self[name]
        self._lacks(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_view" and name in self._view.columns and not hasattr(type(self), name):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        """A Series for a name, a frame for a list of names, and the rows that a boolean Series or `col()` keeps."""
        if isinstance(key, str):
            return Series(self._view.select([key]))
        if isinstance(key, Operators) or callable(key):
            view, condition = self._view_and_expression(key)
            return self._with_view(view.filtered(condition))
        view = self._view.select(arguments.names(key, "a subscript that is no boolean Series"))
        # pandas cannot select an index like this, so whoever does takes it for ordinary columns.
        return DataFrame(view.indexed([]) if view.index_columns else view)

    @property
    def loc(self) -> _Locator:
        """`df.loc[mask]`, `df.loc[mask, columns]` and `df.loc[:, columns]`."""
        return _Locator(self)

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"one column is set at a time, by its name, and not {name!r}; assign() sets several")
        self._become(self.assign(**{name: value})._view)

    def __delitem__(self, name: str) -> None:
        self._become(self.drop(columns=name)._view)

    def _view_and_expression(self, value: Any) -> tuple[View, Expression]:
        """Returns a view of this frame in which `value` can be used, and the expression for it."""
        if callable(value):
            value = value(self)
        if isinstance(value, DataFrame) and isinstance(value, Operators):  # an aggregate that acts as a Series
            value = value[value.columns[-1]]
        if isinstance(value, Series | Scalar):
            return self._view.joined_by([value._view], same_rows=False), value._view.only
        if isinstance(value, Formula):
            return self._view, substitute(value, self._view.select(columns_of(value)).columns)
        if isinstance(value, Lazy) or (hasattr(value, "__len__") and not isinstance(value, str | bytes | pa.Scalar)):
            raise TypeError(
                f"a column is made from a Series of the same frame or one value, not a {type(value).__name__}"
            )
        return self._view, Literal(natural(value))

    def assign(self, /, **columns: Any) -> DataFrame:
        """With these columns added or replaced. Each is a Series, a value, or a function of the frame so far."""
        frame = DataFrame(self._view)
        for name, value in columns.items():
            view, expression = frame._view_and_expression(value)
            view.type_of(expression)
            frame = DataFrame(view.assigned({name: expression}))
        return frame

    def copy(self) -> DataFrame:
        return self._with_view(self._view)

    def query(self, expr: str, local_dict: Mapping[str, Any] | None = None) -> DataFrame:
        """The rows for which `expr` holds. `@name` is a value of `local_dict`. The text is parsed and never run."""
        return self[Formula(parse_query(expr, local_dict))]

    def drop(self, labels: Any = None, axis: int | str = 0, columns: Any = None, errors: str = "raise") -> DataFrame:
        if columns is None and axis not in (1, "columns"):
            raise TypeError(f"{_NO_INDEX}, so only columns can be dropped: use columns= or axis=1")
        dropped = dict.fromkeys(arguments.names(labels if columns is None else columns, "columns"))
        if errors != "ignore":
            self._view.select(dropped)
        return self._select(name for name in self.columns if name not in dropped)

    def rename(self, *, columns: Mapping[Any, str] | Callable[[str], str]) -> DataFrame:
        if isinstance(columns, Mapping):
            # pandas numbers the columns that have no name. Here those are "0", "1" and so on, or a groupby's "size".
            numbered = {str(old): new for old, new in columns.items() if isinstance(old, int)}
            columns = {
                **numbered,
                **({"size": columns[0]} if 0 in columns and "0" not in self.columns else {}),
                **columns,
            }
        names = [columns(name) if callable(columns) else columns.get(name, name) for name in self.columns]
        check_unique(arguments.names(names, "each new name"))
        new_names = dict(zip(self.columns, names, strict=True))
        view = self._view.with_columns({new_names[name]: value for name, value in self._view.columns.items()})
        return DataFrame(replace(view, index={new_names.get(name, name): it for name, it in view.index.items()}))

    def reset_index(self, drop: bool = False) -> DataFrame:
        """Makes the index ordinary columns. `drop` drops a stored index that has no name, and leaves one that has."""
        kept = self._select(name for name in self.columns if not (drop and is_unnamed_index(name)))
        return kept if drop and self._view.index_is_stored else kept._indexed([])

    def _each(self, method: Callable[[Series, Any], Series], values: Any) -> DataFrame:
        """Applies `method` to the columns of a mapping, each with its value, or to all columns with the one value."""
        values = values if isinstance(values, Mapping) else dict.fromkeys(self._data_columns(), values)
        results = {name: method(self[name], value)._view for name, value in values.items()}
        view = self._view.joined_by(results.values(), same_rows=False)
        return self._with_view(view.assigned({name: result.only for name, result in results.items()}))

    def astype(self, dtypes: Any) -> DataFrame:
        """Convert all columns to one type, or those of a mapping each to its own."""
        return self._each(lambda column, dtype: column.astype(dtype), dtypes)

    def fillna(self, value: Any) -> DataFrame:
        """Replace null and NaN in all columns with one value, or in a mapping's columns each with its own."""
        return self._each(lambda column, filler: column.fillna(filler), value)

    def round(self, decimals: int | Mapping[str, int] = 0) -> DataFrame:
        """Rounds the columns of numbers, or those of a mapping each to its own number of digits."""
        if not isinstance(decimals, Mapping):
            decimals = dict.fromkeys(self._number_columns(), decimals)
        return self._each(lambda column, digits: column.round(digits), decimals)

    def replace(self, to_replace: Any, *value: Any, **named_value: Any) -> DataFrame:
        """As for a Series, in every column. `{"x": {old: new}}` and `{"x": old}, new` replace in the columns named."""
        if isinstance(to_replace, Mapping) and (
            value or named_value or all(isinstance(each, Mapping) for each in to_replace.values())
        ):
            by_column = {name: old for name, old in to_replace.items() if name in self.columns}
        else:
            by_column = dict.fromkeys(self._view.columns_without_index, to_replace)
        return self._each(lambda column, old: column.replace(old, *value, **named_value), by_column)

    def select_dtypes(self, include: Any = None, exclude: Any = None) -> DataFrame:
        """The columns that pandas picks, whether by their Arrow dtypes or by the NumPy ones that those convert to."""
        if include is None and exclude is None:
            raise ValueError("give include= or exclude=")
        empty = self._empty()
        metas = [empty.to_pandas(), empty.to_arrow().to_pandas(ignore_metadata=True)]

        def matching(dtypes: Any) -> set[str]:
            return {name for meta in metas for name in meta.select_dtypes(dtypes)}

        kept = set(self.columns) if include is None else matching(include)
        kept -= set() if exclude is None else matching(exclude)
        return self._select(name for name in self.columns if name in kept)

    def isna(self) -> DataFrame:
        return self._each(lambda column, _: column.isna(), None)

    def notna(self) -> DataFrame:
        return self._each(lambda column, _: column.notna(), None)

    isnull, notnull = isna, notna

    def dropna(self, how: str = "any", subset: Any = None, thresh: int | None = None) -> DataFrame:
        """Without the rows in which "any" or "all" of `subset` are null or NaN, or fewer than `thresh` are not."""
        if how not in ("any", "all"):
            raise ValueError(f'how must be "any" or "all", not {how!r}')
        present = [call("not", call("isna", value)) for value in self._subset(subset).values()]
        if not present:
            return self.copy()
        condition = joined("and" if how == "any" else "or", present)
        if thresh is not None:
            condition = call("ge", joined("add", [call("cast", term, pa.int32()) for term in present]), thresh)
        return self._with_view(self._view.filtered(condition))

    def _subset(self, names: Any) -> Mapping[str, Expression]:
        return self._view.select(
            (self._data_columns() or self.columns) if names is None else arguments.names(names, "subset")
        ).columns

    def merge(
        self,
        right: Any,
        how: str = "inner",
        on: Any = None,
        left_on: Any = None,
        right_on: Any = None,
        *,
        left_index: bool = False,
        right_index: bool = False,
        suffixes: Sequence[str] = ("_x", "_y"),
        nulls_equal: bool = True,
        broadcast: bool | None = None,
        npartitions: int | None = None,
        **others: Any,
    ) -> DataFrame:
        """Join with a frame, or a table in memory. `broadcast` overrides the choice that is made from sizes."""
        arguments.refuse("merge", others, _DASK_ARGUMENTS)
        if broadcast is not None and not isinstance(broadcast, bool):
            raise TypeError(f"broadcast must be True, False or None, not {broadcast!r}")
        sides, keys = merging.keyed_sides(self._view, view_of(right), on, left_on, right_on, left_index, right_index)
        inputs = tuple(map(merging.join_input, sides, keys))
        join = plan_join(inputs[0].schema, inputs[1].schema, how, None, keys[0], keys[1], suffixes, nulls_equal)
        merged = View.of(plan.Join(inputs, join, broadcast, arguments.count_or_none(npartitions, "npartitions")))
        if left_index and right_index:
            return DataFrame(merged.indexed(keys[0]))
        return DataFrame(merging.with_index_of_sides(merged, join, sides, keys))

    def groupby(
        self, by: Any, *, as_index: bool = True, sort: bool | None = None, dropna: bool | None = True, **others: Any
    ) -> GroupBy:
        """Groups by columns or Series of this frame. A row with a missing key is in none, unless `dropna=False`."""
        from dgpuread.frame.groupby import grouped

        arguments.refuse("groupby", others, _DASK_ARGUMENTS)
        keys = list(by) if isinstance(by, list | tuple) else [by]
        if not keys:
            raise ValueError("groupby needs at least one key")
        return grouped(self, keys, bool(sort), dropna is not False, as_index)

    def _keyed(self) -> DataFrame:
        from dgpuread.frame.series_results import KeyedColumn

        return KeyedColumn(self._indexed(self.columns[:-1])._view)

    def _reduced(self, aggregates: tuple[Aggregate, ...]) -> DataFrame:
        from dgpuread.frame.series_results import ReducedRow

        return ReducedRow(View.of(plan.Group((self._view.plan,), (), None, None, aggregates)))

    sum, mean, median, min, max, count, var, std, nunique = map(_of_every_column, REDUCTIONS)

    def quantile(self, q: Any = 0.5, *, numeric_only: bool = False, **others: Any) -> DataFrame:
        """One row with each column's exact quantile, or a row for each of a list, after a column "quantile"."""
        arguments.refuse("quantile", others, arguments.OF_QUANTILES)
        names = self._numbers_and_booleans(self._data_columns()) if numeric_only else self._data_columns()
        if isinstance(q, Iterable):
            return DataFrame(summaries.of_quantiles(self._view, names, list(q)))
        return self._reduced(tuple(Aggregate(name, name, "quantile", q=q) for name in names))

    def describe(self, percentiles: Sequence[float] | None = None, **others: Any) -> DataFrame:
        """The count, mean, std, minimum, percentiles and maximum of the numbers, after a column "statistic"."""
        arguments.refuse("describe", others, arguments.OF_QUANTILES)
        return DataFrame(summaries.description(self._view, self._number_columns(), percentiles))

    def agg(self, func: Any) -> DataFrame:
        """Takes a function or a list, for all columns or in a mapping. Lists give rows, after a column "statistic"."""
        functions = func if isinstance(func, Mapping) else dict.fromkeys(self._data_columns(), func)
        if any(isinstance(each, list | tuple) for each in functions.values()):
            return DataFrame(summaries.of_functions(self._view, functions))
        return self._reduced(
            tuple(Aggregate(name, name, summaries.function_name(it)) for name, it in functions.items())
        )

    aggregate = agg

    def _window_source(self) -> tuple[Windowing, Mapping[str, Expression]]:
        return Windowing(self._view), self._view.select(self._view.columns_without_index).columns

    def _window_result(self, view: View) -> DataFrame:
        return self._with_view(view.with_columns({**self._view.columns, **view.columns}))

    def duplicated(self, subset: Any = None, keep: Any = "first") -> Series:
        """Whether each row equals an earlier one in `subset`. With "last" a later one, and with False any other."""
        return Series(Windowing(self._view, list(self._subset(subset).values()), dropna=False).duplicated(keep))

    def explode(self, column: str, ignore_index: bool = False) -> DataFrame:
        """A row for each item of the lists in `column`. An empty or null list gives one row with a null."""
        names = arguments.names(column, "column")
        if len(names) != 1:
            raise UnsupportedError("explode takes one column")
        return self._of_rows(plan.Explode((self._view.plan,), names[0]))

    def value_counts(
        self,
        subset: Any = None,
        *,
        normalize: bool = False,
        sort: bool | None = True,
        ascending: bool = False,
        dropna: bool = True,
        **options: Any,
    ) -> DataFrame:
        """Each distinct row of `subset` and its "count", or with `normalize` its "proportion"."""
        keys = list(self._subset(subset))
        aggregate = {"proportion" if normalize else "count": (keys[0], "size")}
        counts = self.groupby(keys, dropna=dropna).agg(**aggregate, **options)
        name = counts.columns[-1]
        counts = counts.sort_values(name, ascending=ascending) if sort else counts
        if normalize:
            counts = counts.assign(**{name: counts[name] / counts[name].sum()})
        return counts._keyed()

    def drop_duplicates(
        self, subset: Any = None, keep: str = "first", *, split_out: Any = None, split_every: Any = None, **others: Any
    ) -> DataFrame:
        """The "first" or "last" of the rows that are equal in `subset`."""
        arguments.refuse("drop_duplicates", others, _DASK_ARGUMENTS)
        if keep not in ("first", "last"):
            raise ValueError(f'keep must be "first" or "last", not {keep!r}')
        if not (keys := tuple(self._subset(subset))):
            raise ValueError("drop_duplicates needs at least one column")
        check_flat(self.schema, keys, "find duplicates in")
        return self._of_rows(plan.Distinct((self._view.plan,), keys, *arguments.splits(split_out, split_every), keep))

    def sort_values(
        self,
        by: Any,
        *,
        ascending: Any = True,
        na_position: str = "last",
        npartitions: int | None = None,
        **others: Any,
    ) -> DataFrame:
        """A stable sort across all partitions."""
        arguments.refuse("sort_values", others, _DASK_ARGUMENTS)
        names = arguments.names(by, "by")
        flags = check_sort(self.schema, names, ascending, na_position)
        for name in names:
            refuse_unordered(self.schema.field(name).type, f"column {name!r}")
        npartitions = arguments.count_or_none(npartitions, "npartitions")
        # pandas' groups are sorted by key, so their keys break ties. The groupby then need not sort them itself.
        source, key = self._view.plan, unique_key(self._view.plan)
        if any(has_ordered_categories(source.schema.field(name).type) for name in key or ()):
            key = None  # A sort would go by their values, so these ties keep the order of the groups.
        breakers = [name for name in key or () if name not in names]
        by, flags = (*names, *breakers), [*flags, *[True] * len(breakers)]
        return self._of_rows(plan.Sort((source,), by, tuple(flags), na_position, npartitions, has_ties=key is None))

    def nlargest(self, n: int = 5, columns: Any = None) -> DataFrame:
        return self.sort_values(columns, ascending=False).head(n, compute=False)

    def nsmallest(self, n: int = 5, columns: Any = None) -> DataFrame:
        return self.sort_values(columns).head(n, compute=False)

    def map_partitions(self, func: Callable[..., Any], /, *args: Any, meta: Any = None, **kwargs: Any) -> DataFrame:
        """`func(table, *args, **kwargs)` for each partition, which returns a Table, or an Arrow or pandas table.

        `meta` is the result's schema, or a mapping of names to types. Without it `func` is tried on an empty table.
        """
        function, source = PartitionFunction.of(func, args, kwargs), self._view.plan
        schema = function.result_schema(source, meta)
        view = View.of(plan.Map((source,), function.label, function.token, schema, function.call))
        index = [name for name in self._view.index_columns if name in view.columns]
        return DataFrame(view.indexed(index, self._view.index_is_stored))

    def to_arrow(self, **options: Any) -> pa.Table:
        """Compute, and bring the rows to this process's host memory. `options` are those of `compute`."""
        return self._to_host(**options).to_arrow()

    def to_pandas(self, **options: Any) -> Any:
        return self._to_host(**options).to_pandas()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Computes nothing until the first batch is read, and then stays a few partitions ahead of the reader."""
        batches = (batch for table in self.copy()._host_partitions() for batch in table.to_arrow().to_batches())
        schema = self._empty().to_arrow().schema
        return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__(requested_schema)

    iter_batches = training.iter_batches

    def to_dask_dataframe(self) -> Any:
        """A lazy `dask.dataframe` of pandas partitions with Arrow dtypes."""
        return outputs.to_dask_dataframe(self._planned, self._empty().to_pandas())

    def to_parquet(self, path: Any, **options: Any) -> Any:
        """Write a folder with a file for each partition. docs/api.md lists the options."""
        return outputs.to_parquet(self._planned, path, **options)


def _frame_of(cls: type[DataFrame], index: Sequence[str], index_is_stored: bool, node: plan.Node) -> DataFrame:
    return cls(View.of(node).indexed(index, index_is_stored))


@dataclass(frozen=True, eq=False)
class _Locator:
    frame: DataFrame

    def __getitem__(self, key: Any) -> Any:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        if not (_is_all(rows) or isinstance(rows, Operators) or callable(rows)):
            raise TypeError(f"{_NO_INDEX}, so loc takes only a boolean Series or : for the rows")
        frame = self.frame.copy() if _is_all(rows) else self.frame[rows]
        return frame if _is_all(columns) else frame[columns]


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)
