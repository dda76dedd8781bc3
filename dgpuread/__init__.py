"""A Dask-distributed multi-GPU Parquet reader. The names in `__all__` are public; all else is private."""

from dgpuread.errors import CorruptFileError, DeviceError, Error, OutOfMemoryError, SchemaError, UnsupportedError
from dgpuread.ops.expressions import col, lit
from dgpuread.ops.table import Column, Table
from dgpuread.table.stats import ScanStats

__all__ = [
    "Column",
    "CorruptFileError",
    "DeviceError",
    "Error",
    "OutOfMemoryError",
    "ScanStats",
    "SchemaError",
    "Table",
    "UnsupportedError",
    "col",
    "lit",
]
