"""The functions that make a frame from tables in memory and from other frames."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from dgpuread import arguments
from dgpuread.errors import SchemaError
from dgpuread.expr.expressions import Expression, Literal, call
from dgpuread.frame.dataframe import DataFrame
from dgpuread.frame.in_memory import view_of, view_of_dask, view_of_pandas, view_of_table
from dgpuread.frame.series import Series
from dgpuread.frame.view import View, check_unique
from dgpuread.plan import nodes as plan
from dgpuread.table.dispatch import check_device
from dgpuread.table.types import common_type

_CONCAT_ARGUMENTS: arguments.Lacking = dict.fromkeys(
    ["ignore_index", "ignore_order", "ignore_unknown_divisions", "interleave_partitions"], (None, "")
)


def from_arrow(
    table: Any, npartitions: int | None = None, chunksize: int | None = None, device: str = "auto"
) -> DataFrame:
    """A frame of a Table, an Arrow table or anything with an Arrow C stream, in one partition unless told otherwise."""
    check_device(device)
    return DataFrame(view_of_table(table, npartitions, chunksize, device))


def from_pandas(data: Any, npartitions: int | None = None, chunksize: int | None = None, device: str = "auto") -> Any:
    """A frame of a pandas DataFrame, or a Series of a Series. A named index becomes columns, and another is dropped."""
    check_device(device)
    frame = DataFrame(view_of_pandas(data, npartitions, chunksize, device))
    return frame[frame.columns[0]] if data.ndim == 1 else frame


def from_dask_dataframe(ddf: Any, device: str = "auto") -> Any:
    """A lazy frame or Series with the partitions of a Dask one. Its index is treated as in `from_pandas`."""
    check_device(device)
    if not hasattr(getattr(ddf, "_meta", None), "iloc"):
        raise TypeError(f"expected a dask.dataframe DataFrame or Series, not {type(ddf)}")
    view = view_of_dask(ddf, device)
    return Series(view) if ddf.ndim == 1 else DataFrame(view)


def merge(left: Any, right: Any, *args: Any, **kwargs: Any) -> DataFrame:
    """`left.merge(right, ...)`, where `left` may be a table in memory too."""
    return DataFrame(view_of(left)).merge(right, *args, **kwargs)


def concat(frames: Iterable[Any], axis: int | str = 0, join: str = "outer", **others: Any) -> Any:
    """The rows of frames, one after another, or with `axis=1` the columns of frames that have the same rows.

    Types widen to hold every frame's values. A column that some frames lack is null there, or with `join="inner"` is
    left out.
    """
    arguments.refuse("concat", others, _CONCAT_ARGUMENTS)
    given = list(frames)
    if not given:
        raise ValueError("concat needs at least one frame")
    if join not in ("inner", "outer") or axis not in (0, 1, "index", "columns"):
        raise ValueError(f'join must be "inner" or "outer" and axis 0 or 1, not {join!r} and {axis!r}')
    if axis in (1, "columns"):
        return _side_by_side(list(map(view_of, given)))
    if all(isinstance(each, Series) for each in given):
        return concat([each.to_frame(given[0].name) for each in given])[given[0].name]
    views = list(map(view_of, given))
    dtypes = _common_types(views, join)
    inputs: list[plan.Node] = []
    for view in views:
        node = view.with_columns({name: _conformed(view, name, dtype) for name, dtype in dtypes.items()}).plan
        inputs += node.inputs if isinstance(node, plan.Union) else [node]  # flat, however often a loop appends
    # An index stays one, also if some frames lack it, unless a frame has an ordinary column of its name.
    first = next((view for view in views if view.index_columns), views[0])
    index = [
        name
        for name in first.index_columns
        if name in dtypes and all(name in view.index_columns for view in views if name in view.columns)
    ]
    return DataFrame(View.of(plan.Union(tuple(inputs))).indexed(index, first.index_is_stored))


def _common_types(views: Sequence[View], join: str) -> dict[str, pa.DataType]:
    dtypes = {}
    for name in dict.fromkeys(name for view in views for name in view.columns):
        found = [view.plan.schema.field(name).type for view in views if name in view.columns]
        if join == "outer" or len(found) == len(views):
            try:
                dtypes[name] = functools.reduce(common_type, dict.fromkeys(found))
            except SchemaError as error:
                raise SchemaError(f"cannot concatenate the column {name!r}: {error}") from None
    return dtypes


def _conformed(view: View, name: str, dtype: pa.DataType) -> Expression:
    if name not in view.columns:
        return Literal(pa.scalar(None, dtype))
    value = view.columns[name]
    return value if view.plan.schema.field(name).type == dtype else call("cast", value, dtype)


def _side_by_side(views: Sequence[View]) -> DataFrame:
    check_unique([name for view in views for name in view.columns])
    columns = {name: value for view in views for name, value in view.columns.items()}
    return DataFrame(views[0].joined_by(views, same_rows=True).with_columns(columns))
