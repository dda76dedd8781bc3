"""The Table that users hold: named columns of one length, on the GPU or in pyarrow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from dgpuread.errors import SchemaError
from dgpuread.ops.dispatch import Device, device_of, resolve_device
from dgpuread.ops.serialize import Packed, allow_spilling, pack, token, unpack
from dgpuread.table.arrow import to_device, to_host
from dgpuread.table.column import AnyColumn, DeviceColumn
from dgpuread.table.stats import ScanStats


def _moved(column: AnyColumn, device: Device) -> AnyColumn:
    if device_of(column) == device:
        return column
    return to_host(column) if isinstance(column, DeviceColumn) else to_device(column)


def field_index(schema: pa.Schema, name: str) -> int:
    """The position of the one column called `name`."""
    positions = schema.get_all_field_indices(name)
    if len(positions) > 1:
        raise SchemaError(f"{len(positions)} columns are named {name!r}")
    if not positions:
        raise SchemaError(f"no column is named {name!r}; the columns are {schema.names}")
    return positions[0]


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a Table."""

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

    def to_arrow(self) -> pa.ChunkedArray:
        return _moved(self.data, "cpu")


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Columns in Arrow layout, all in device memory or all in host memory. A Table never changes."""

    schema: pa.Schema
    columns: tuple[AnyColumn, ...]
    num_rows: int
    device: Device
    scan_stats: ScanStats = field(default_factory=ScanStats)

    def __post_init__(self) -> None:
        allow_spilling(Table)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_table, (self.schema, [*map(pack, self.columns)], self.num_rows, self.device, self.scan_stats)

    def __sizeof__(self) -> int:
        return self.nbytes

    def __dask_tokenize__(self) -> str:
        return token(self)

    @classmethod
    def from_arrow(cls, table: pa.Table, device: str = "auto") -> Table:
        return cls(table.schema, tuple(table.columns), table.num_rows, "cpu").to_device(device)

    @classmethod
    def from_columns(cls, columns: Mapping[str, AnyColumn]) -> Table:
        """A table of one or more columns that are equally long and on one device."""
        data = tuple(columns.values())
        schema = pa.schema([(name, column.type) for name, column in columns.items()])
        return cls(schema, data, len(data[0]), device_of(data))

    def __len__(self) -> int:
        return self.num_rows

    def __getitem__(self, name: str) -> Column:
        return Column(name, self.columns[field_index(self.schema, name)])

    @property
    def column_names(self) -> list[str]:
        return self.schema.names

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def select(self, names: Sequence[str]) -> Table:
        """These columns, in this order. Nothing is copied."""
        positions = [field_index(self.schema, name) for name in names]
        schema = pa.schema([self.schema.field(i) for i in positions], self.schema.metadata)
        return replace(self, schema=schema, columns=tuple(self.columns[i] for i in positions))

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
        """Join as pandas does, with the rows in no set order. `how` may also be "leftsemi" or "leftanti".

        Null keys match each other, unless `nulls_equal` is False, which is SQL's rule.
        """
        from dgpuread.ops.join import merge, plan_tables

        return merge(self, right, plan_tables(self, right, how, on, left_on, right_on, suffixes, nulls_equal))

    def iter_merge(self, right: Table, *args: Any, piece_size: int | str = "1GiB", **options: Any) -> Iterator[Table]:
        """`merge`, as tables of about `piece_size` bytes, or smaller ones when less memory is free."""
        from dask.utils import parse_bytes

        from dgpuread.ops.join import iter_merge, plan_tables

        return iter_merge(self, right, plan_tables(self, right, *args, **options), parse_bytes(piece_size))

    def to_device(self, device: str) -> Table:
        """The same table on "gpu" or "cpu"."""
        target = resolve_device(device)
        return replace(self, columns=tuple(_moved(column, target) for column in self.columns), device=target)

    def to_arrow(self) -> pa.Table:
        if not self.columns:
            return pa.table([pa.nulls(self.num_rows)], ["rows"]).select([])
        return pa.Table.from_arrays(self.to_device("cpu").columns, schema=self.schema)

    def to_pandas(self) -> Any:
        """A pandas DataFrame with Arrow dtypes and a default index."""
        import pandas as pd

        return self.to_arrow().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def _unpickle_column(name: str, column: Packed, device: Device) -> Column:
    return Column(name, unpack([column], device)[0][0])


def _unpickle_table(schema: pa.Schema, packed: list[Packed], num_rows: int, device: Device, stats: ScanStats) -> Table:
    columns, device = unpack(packed, device)
    return Table(schema, columns, num_rows, device, stats)
