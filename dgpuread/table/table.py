"""The Table that users hold, and its Column: named columns of one length, on the GPU or in pyarrow.

Their methods only name the work. The pandas-like ones are in frame/eager.py, and the conversions in interop/.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NoReturn, overload

import pyarrow as pa

from dgpuread import cuda
from dgpuread.errors import SchemaError
from dgpuread.table.arrow import to_device, to_host
from dgpuread.table.column import AnyColumn, DeviceColumn
from dgpuread.table.dispatch import Device, device_of, resolve_device
from dgpuread.table.relabel import for_pandas, relabel, without_intervals
from dgpuread.table.serialize import Packed, allow_spilling, pack, token, unpack
from dgpuread.table.stats import ScanStats
from dgpuread.table.types import is_period, python_value

# What `to_torch` converts: all columns, those of a list, or for each output one column or several that make a matrix.
TensorColumns = Sequence[str] | Mapping[str, str | Sequence[str]] | None

_REDUCTIONS = ("sum", "mean", "min", "max", "count", "var", "std", "nunique")
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "invert", "neg", "abs", "round", "bool")


def moved(column: AnyColumn, device: Device) -> AnyColumn:
    if device_of(column) == device:
        return column
    return to_host(column) if isinstance(column, DeviceColumn) else to_device(column)


def field_index(schema: pa.Schema, name: str) -> int:
    """Returns the position of the one column called `name`."""
    positions = schema.get_all_field_indices(name)
    if len(positions) > 1:
        raise SchemaError(f"{len(positions)} columns are named {name!r}")
    if not positions:
        raise SchemaError(f"no column is named {name!r}; the columns are {schema.names}")
    return positions[0]


def _eager() -> Any:
    from dgpuread.frame import eager

    return eager


def _series_member(column: Column, name: str) -> Any:
    """Returns an operator, method or accessor that the function registry gives a Series, bound to `column`."""
    from dgpuread.expr.expressions import Operators

    if name not in vars(Operators):
        raise AttributeError(f"a Column has no {name!r}; to_pandas() and to_arrow() give columns with more methods")
    return vars(Operators)[name].__get__(column)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *operands, **options: _series_member(self, name)(*operands, **options)


def _column_reduction(function: str) -> Callable[..., Any]:
    return lambda self, **options: _eager().reduce_column(self, function, **options)


def _table_reduction(function: str) -> Callable[..., Table]:
    return lambda self, **options: _eager().reduce_table(self, function, **options)


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """One column of a Table. It has the operators and functions of a Series, and computes them at once."""

    name: str
    data: AnyColumn

    def __post_init__(self) -> None:
        allow_spilling(Column)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_column, (self.name, pack(self.data), self.device)

    def __sizeof__(self) -> int:
        return self.data.nbytes

    def __dask_tokenize__(self) -> str:
        return token(self)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def type(self) -> pa.DataType:
        return self.data.type

    @property
    def device(self) -> Device:
        return device_of(self.data)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"this Column has no {name!r}")
        return _series_member(self, name)

    def _apply(self, op: str, *operands: Any) -> Column:
        return _eager().apply(self, op, operands)

    def _frame(self, columns: Mapping[str, Column]) -> Table:
        return Table.from_columns({name: column.data for name, column in columns.items()})

    sum, mean, min, max, count, var, std, nunique, any, all = map(_column_reduction, (*_REDUCTIONS, "any", "all"))

    def __getitem__(self, key: Any) -> Any:
        """The value in one row, or a Column of the rows that a slice or a boolean mask keeps."""
        if isinstance(key, numbers.Integral):
            return self.take([key]).tolist()[0]
        return self.to_frame()[key(self) if callable(key) else key][self.name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def head(self, n: int = 5) -> Column:
        return self[:n]

    def slice(self, offset: int = 0, length: int | None = None) -> Column:
        return self.to_frame().slice(offset, length)[self.name]

    def take(self, indices: Any) -> Column:
        return self.to_frame().take(indices)[self.name]

    def rename(self, name: str) -> Column:
        return self.to_frame().rename(columns={self.name: name})[name]

    def to_frame(self, name: str | None = None) -> Table:
        return Table.from_columns({self.name if name is None else name: self.data})

    def tolist(self) -> list[Any]:
        """Python values, with None for a null."""
        values = self.to_arrow()
        return list(map(python_value, values)) if is_period(values.type) else values.to_pylist()

    def to_arrow(self) -> pa.ChunkedArray:
        return relabel(moved(self.data, "cpu"), without_intervals(self.type))

    def to_pandas(self) -> Any:
        """A pandas Series with an Arrow dtype and a default index."""
        return self.to_frame().to_pandas()[self.name]

    def to_numpy(self) -> Any:
        """A NumPy array. Lists of equal length become a matrix, and what is not numbers converts as in pyarrow."""
        from dgpuread.interop.arrays import NotAnArrayError, converted_array, host_array

        try:
            return host_array(self.name, self.data)
        except NotAnArrayError:
            return converted_array(self.to_arrow())

    def to_cupy(self) -> Any:
        """A CuPy array of numbers without nulls, with lists of equal length as a matrix. It shares device memory."""
        try:
            import cupy
        except ModuleNotFoundError:
            raise ModuleNotFoundError(f"to_cupy() needs CuPy: {cuda.install.command()}", name="cupy") from None
        return cupy.from_dlpack(Column(self.name, moved(self.data, "gpu")))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False and self.device == "gpu":
            raise ValueError("a column on the GPU cannot become a NumPy array without a copy")
        array = self.to_numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _eager().apply_ufunc(self, ufunc, method, inputs, options)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """The column is complete, so the consumer's `stream` has nothing to wait for."""
        from dgpuread.interop.arrays import to_dlpack

        return to_dlpack(self.name, self.data, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from dgpuread.interop.arrays import DLPACK_DEVICES

        return DLPACK_DEVICES[self.device]

    @functools.cached_property
    def _device_array(self) -> Any:
        """Cached, because a consumer of `__cuda_array_interface__` keeps a reference only to this Column."""
        from dgpuread.interop.arrays import DeviceArray

        return DeviceArray.of(self.name, self.data)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == "cpu":
            raise AttributeError("a column in host memory has no __cuda_array_interface__")
        return self._device_array.__cuda_array_interface__

    def __arrow_array__(self, type: Any = None) -> pa.ChunkedArray:
        return self.to_arrow() if type is None else self.to_arrow().cast(type)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __arrow_c_device_array__(self, requested_schema: object = None, **options: Any) -> tuple[object, object]:
        from dgpuread.interop.arrow_export import export_device_array

        return export_device_array((self.name, self.data), options)

    def __repr__(self) -> str:
        return repr(self.to_frame())

    def _repr_html_(self) -> str:
        return self.to_frame()._repr_html_()


# Python looks for operators on the class, so `__getattr__` cannot supply them.
for _name in (*_BINARY_OPERATORS, *(f"r{name}" for name in _BINARY_OPERATORS), *_OTHER_OPERATORS):
    setattr(Column, f"__{_name}__", _operator(f"__{_name}__"))


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Columns in Arrow layout, all in device memory or all in host memory. A Table never changes."""

    schema: pa.Schema
    column_data: tuple[AnyColumn, ...]
    num_rows: int
    device: Device
    scan_stats: ScanStats = field(default_factory=ScanStats)
    # What pyarrow reads from the same files, where pandas' metadata makes `schema` differ. `to_arrow` gives this one.
    # `replace` does not copy it, so a table that is computed from this one does not inherit it.
    _pyarrow_schema: pa.Schema | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        allow_spilling(Table)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.schema, [*map(pack, self.column_data)], self.num_rows, self.device, self.scan_stats)
        state = None if self._pyarrow_schema is None else {"_pyarrow_schema": self._pyarrow_schema}
        return _unpickle_table, arguments, state

    def __sizeof__(self) -> int:
        return self.nbytes

    def __dask_tokenize__(self) -> str:
        return token(self)

    @classmethod
    def from_arrow(cls, table: Any, device: str = "auto") -> Table:
        """From a pyarrow table, a cuDF DataFrame, or whatever exports an Arrow stream or device array."""
        if not isinstance(table, pa.Table):
            from dgpuread.interop.arrow_import import import_table
            from dgpuread.interop.cudf_frames import from_cudf, is_cudf_frame

            return (from_cudf(table) if is_cudf_frame(table) else import_table(table)).to_device(device)
        return cls(table.schema, tuple(table.columns), table.num_rows, "cpu").to_device(device)

    @classmethod
    def from_pandas(cls, frame: Any, device: str = "auto") -> Table:
        """The columns of a pandas DataFrame, without its index."""
        from dgpuread.interop.from_pandas import arrow_of_pandas

        return cls.from_arrow(arrow_of_pandas(frame, copy=resolve_device(device) == "cpu"), device)

    @classmethod
    def from_columns(cls, columns: Mapping[str, AnyColumn]) -> Table:
        """A table of one or more columns that are equally long and on one device."""
        data = tuple(columns.values())
        schema = pa.schema([(name, column.type) for name, column in columns.items()])
        return cls(schema, data, len(data[0]), device_of(data))

    def __len__(self) -> int:
        return self.num_rows

    @overload
    def __getitem__(self, key: str) -> Column: ...

    @overload
    def __getitem__(self, key: Any) -> Any: ...

    def __getitem__(self, key: Any) -> Any:
        """A Column for a name, a Table for a list of names, and the rows that a slice or a boolean mask keeps."""
        if isinstance(key, str):
            return Column(key, self.column_data[field_index(self.schema, key)])
        return _eager().subscript(self, key)

    def __setitem__(self, name: str, value: Any) -> NoReturn:
        raise TypeError("a Table never changes; assign() returns one with a column added or replaced")

    def __contains__(self, name: object) -> bool:
        return name in self.schema.names

    if not TYPE_CHECKING:  # mypy would otherwise accept any misspelt attribute

        def __getattr__(self, name):
            # Libraries probe objects for `iloc`, `dask` and `expr`, and must not be handed a column.
            if not name.startswith("_") and name not in ("schema", "iloc", "dask", "expr") and name in self:
                return self[name]
            raise AttributeError(f"a Table has no {name!r}; to_pandas() and to_arrow() give tables with more methods")

    @property
    def columns(self) -> list[str]:
        """The names, as in pandas. `column_names` is pyarrow's word for them."""
        return self.schema.names

    @property
    def column_names(self) -> list[str]:
        return self.schema.names

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, len(self.schema)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.column_data)

    def select(self, names: Sequence[str]) -> Table:
        """These columns, in this order. Nothing is copied."""
        positions = [field_index(self.schema, name) for name in names]
        schema = pa.schema([self.schema.field(i) for i in positions], self.schema.metadata)
        return replace(self, schema=schema, column_data=tuple(self.column_data[i] for i in positions))

    def head(self, n: int = 5) -> Table:
        return self[:n]

    def slice(self, offset: int = 0, length: int | None = None) -> Table:
        """Up to `length` rows from row `offset`, as in pyarrow."""
        from dgpuread import arguments

        start = arguments.count(offset, "offset", least=0)
        return self[start : None if length is None else start + arguments.count(length, "length", least=0)]

    def take(self, indices: Any) -> Table:
        """The rows at these positions, given as a list, an array or a Column. A negative one counts from the end."""
        return _eager().take(self, indices)

    def assign(self, /, **columns: Any) -> Table:
        """With these columns added or replaced. Each is a Column, an array, a value, or a function of the table."""
        return _eager().assign(self, columns)

    def rename(self, *, columns: Mapping[str, str] | Callable[[str], str]) -> Table:
        return _eager().rename(self, columns)

    def drop(self, labels: Any = None, axis: int | str = 0, columns: Any = None, errors: str = "raise") -> Table:
        return _eager().drop(self, labels, axis, columns, errors)

    sum, mean, min, max, count, var, std, nunique = map(_table_reduction, _REDUCTIONS)

    def merge(
        self,
        right: Table,
        how: str = "inner",
        on: str | Sequence[str] | None = None,
        left_on: str | Sequence[str] | None = None,
        right_on: str | Sequence[str] | None = None,
        *,
        suffixes: Sequence[str | None] = ("_x", "_y"),
        nulls_equal: bool = True,
    ) -> Table:
        """Join as pandas does. `how` may also be "leftsemi" or "leftanti".

        The order of the rows is not pandas', but is the same on every run.
        Null keys match each other, unless `nulls_equal` is False, which is SQL's rule.
        """
        from dgpuread.ops.join.join import merge, plan_tables

        merged = merge(self, right, plan_tables(self, right, how, on, left_on, right_on, suffixes, nulls_equal))
        return replace(merged, scan_stats=self.scan_stats + right.scan_stats)

    def iter_merge(self, right: Table, *args: Any, piece_size: int | str = "1GiB", **options: Any) -> Iterator[Table]:
        """`merge`, as tables of about `piece_size` bytes, or smaller ones when less memory is free."""
        from dask.utils import parse_bytes

        from dgpuread.ops.join.join import iter_merge, plan_tables

        tables = iter_merge(self, right, plan_tables(self, right, *args, **options), parse_bytes(piece_size))
        stats = chain([self.scan_stats + right.scan_stats], repeat(ScanStats()))  # the first table reports both reads
        return map(lambda table, own: replace(table, scan_stats=own), tables, stats)

    def to_device(self, device: str) -> Table:
        """The same table on "gpu" or "cpu"."""
        target = resolve_device(device)
        result = replace(self, column_data=tuple(moved(column, target) for column in self.column_data), device=target)
        return with_pyarrow_schema(result, self._pyarrow_schema)

    def to_arrow(self) -> pa.Table:
        """A pyarrow table. For the result of `read_table` it is the one that pyarrow reads from the same files."""
        table, schema = self.to_device("cpu"), self._pyarrow_schema
        if schema is None:
            schema = self.schema
        elif schema.names != self.column_names:  # a range index is left out
            table = table.select(schema.names)
        return arrow_table(table, _with_types(schema, without_intervals))

    def to_pandas(self) -> Any:
        """A pandas DataFrame with a default index, in which NaN is null.

        Its dtypes are Arrow's, except for ordered categories, periods and pandas' intervals.
        """
        from dgpuread.interop.to_pandas import pandas_frame

        return pandas_frame(arrow_table(self, _with_types(self.schema, for_pandas)))

    def to_parquet(
        self, path: Any, storage_options: dict[str, Any] | None = None, filesystem: Any = None, **options: Any
    ) -> None:
        """Write one Parquet file. `options` are those of `pyarrow.parquet.write_table`."""
        from dgpuread.write.file import to_parquet

        to_parquet(self, path, storage_options, filesystem, **options)

    def to_torch(
        self, columns: TensorColumns = None, *, dtype: Any = None, ragged: str | Collection[str] = ()
    ) -> dict[str, Any]:
        """A dict of PyTorch tensors on this table's device. docs/training.md has the details.

        `{"x": ["a", "b"], "y": "label"}` as `columns` makes one matrix of two columns. `dtype` is a torch.dtype, or a
        dict of them by output. Text, uneven lists and the outputs in `ragged` become `(values, offsets)`.
        """
        from dgpuread.interop.tensors import Tensors

        return Tensors(self).cut(0, self.num_rows, columns, dtype, ragged)

    def to_cudf(self) -> Any:
        """A cuDF DataFrame that shares this table's device memory where their layouts agree."""
        from dgpuread.interop.cudf_frames import to_cudf

        return to_cudf(self)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The stream has the columns of `schema`, also where `to_arrow` does not. DuckDB relies on that."""
        return arrow_table(self, _with_types(self.schema, without_intervals)).__arrow_c_stream__(requested_schema)

    def __arrow_c_device_array__(self, requested_schema: object = None, **options: Any) -> tuple[object, object]:
        from dgpuread.interop.arrow_export import export_device_array

        return export_device_array(self, options)

    def __repr__(self) -> str:
        from dgpuread.interop.display import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from dgpuread.interop.display import as_html

        return as_html(self)


def with_pyarrow_schema(table: Table, schema: pa.Schema | None) -> Table:
    """Returns a table whose `to_arrow` gives only the columns of `schema`, relabelled with its types."""
    if schema is None:
        return table
    result = replace(table)
    object.__setattr__(result, "_pyarrow_schema", schema)
    return result


def arrow_table(table: Table, schema: pa.Schema | None = None) -> pa.Table:
    """Returns all the table's columns in pyarrow, with the types of its own schema or of `schema`."""
    if not table.column_data:
        return pa.table([pa.nulls(table.num_rows)], ["rows"]).select([])
    schema = table.schema if schema is None else schema
    return pa.Table.from_arrays(list(map(relabel, table.to_device("cpu").column_data, schema.types)), schema=schema)


def _with_types(schema: pa.Schema, function: Callable[[pa.DataType], pa.DataType]) -> pa.Schema:
    dtypes = list(map(function, schema.types))
    return schema if dtypes == schema.types else pa.schema(map(pa.Field.with_type, schema, dtypes), schema.metadata)


def _unpickle_column(name: str, column: Packed, device: Device) -> Column:
    return Column(name, unpack([column], device)[0][0])


def _unpickle_table(schema: pa.Schema, packed: list[Packed], num_rows: int, device: Device, stats: ScanStats) -> Table:
    columns, device = unpack(packed, device)
    return Table(schema, columns, num_rows, device, stats)
