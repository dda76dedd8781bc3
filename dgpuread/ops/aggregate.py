"""Counts, sums and extremes of the rows in each group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError
from dgpuread.ops.dispatch import or_on_cpu
from dgpuread.ops.distinct import Groups, comparable
from dgpuread.ops.gather import gather
from dgpuread.table.column import AnyColumn, Layout, layout_of


@dataclass(frozen=True, eq=False)
class Reduction:
    """One of "count", "sum", "total", "min" and "max", over the rows of `column` that are not null.

    A total is a sum as a double, which cannot overflow. With no column, the count is of all rows.
    """

    function: str
    column: AnyColumn | None = None
    name: str | None = None  # for errors


def reduced_type(function: str, kind: pa.DataType) -> pa.DataType:
    if function in ("min", "max"):
        return kind
    if function == "count":
        return pa.int64()
    if function != "sum" or pa.types.is_floating(kind):
        return pa.float64()
    if pa.types.is_decimal(kind):
        return pa.decimal256(76, kind.scale) if kind.bit_width == 256 else pa.decimal128(38, kind.scale)
    return kind if pa.types.is_duration(kind) else pa.uint64() if pa.types.is_unsigned_integer(kind) else pa.int64()


def _overflow(name: str | None, kind: pa.DataType) -> SchemaError:
    return SchemaError(f"the sum of column {name!r} overflows {kind}")


def host_ids(groups: Groups) -> np.ndarray:
    return np.zeros(groups.length, np.int64) if groups.ids is None else np.asarray(groups.ids)


def host_doubles(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return (column if pa.types.is_floating(column.type) else comparable(column)).cast(pa.float64(), safe=False)


def _by_group(groups: Groups, values: pa.ChunkedArray, function: str) -> pa.ChunkedArray:
    """pyarrow's `function` of each group's values: null for a group that has none."""
    found = pa.table({"id": host_ids(groups), "x": values}).group_by("id").aggregate([("x", function)])
    places = np.full(groups.count + 1, -1)  # the last is for the rows that are in no group
    places[found["id"].to_numpy()] = np.arange(len(found))
    return found[f"x_{function}"].take(pa.array(places[:-1], mask=places[:-1] < 0))


def _reduce_one_on_cpu(groups: Groups, reduction: Reduction) -> pa.ChunkedArray:
    function, column = reduction.function, reduction.column
    if column is None or function == "count":
        ids = host_ids(groups)
        if column is not None:
            ids = ids[
                np.asarray(pc.is_valid(comparable(column) if layout_of(column.type) is Layout.DICTIONARY else column))
            ]
        return pa.chunked_array([np.bincount(ids + 1, minlength=groups.count + 1)[1:]], pa.int64())
    kind = reduced_type(function, column.type)
    if pa.types.is_float64(kind) and function in ("sum", "total"):
        return _by_group(groups, host_doubles(column), "sum").fill_null(0)
    values = comparable(column)
    if function in ("min", "max"):  # through the first row that has the value, which keeps any type as it is
        ids = host_ids(groups)
        best = _by_group(groups, values, function).take(pa.array(ids, mask=ids < 0))
        found = pc.equal(values, best)
        if pa.types.is_floating(values.type):
            found = pc.or_(found, pc.and_(pc.is_nan(values), pc.invert(pc.is_in(pa.array(ids), pc.filter(ids, found)))))
        rows = pc.if_else(found, pa.array(np.arange(len(ids))), None)
        return gather([column], _by_group(groups, rows, "min"))[0]
    if not pa.types.is_decimal(kind):
        return _by_group(groups, values, "sum").fill_null(0).cast(kind)
    sums = _by_group(groups, values.cast(kind), "sum").fill_null(0)
    if groups.length * 10**values.type.precision > 10**kind.precision:
        # pyarrow's sums wrap at 1.7 times the limit or more, so a total in doubles tells when they have.
        rough = pc.abs(_by_group(groups, host_doubles(column), "sum"))
        if pc.any(pc.greater(rough, 1.5 * 10.0 ** (kind.precision - kind.scale))).as_py():
            raise _overflow(reduction.name, kind)
        try:
            sums.validate(full=True)
        except pa.ArrowInvalid:
            raise _overflow(reduction.name, kind) from None
    return sums


@or_on_cpu(lambda groups, reductions: [_reduce_one_on_cpu(groups, reduction) for reduction in reductions])
def reduce_groups(groups: Groups, reductions: Sequence[Reduction]) -> list[AnyColumn]:
    """A column of `reduced_type` for each reduction, with a row for each group.

    The sum of no values is 0, and their extremes are null. NaN is an extreme only where there is no other value.
    Integer sums wrap, and a decimal sum that overflows is an error.
    """
    raise NotImplementedError
