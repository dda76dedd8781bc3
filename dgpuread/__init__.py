"""A Dask-distributed multi-GPU Parquet reader. The names in `__all__` are public; all else is private."""

from dgpuread.errors import CorruptFileError, DeviceError, Error, OutOfMemoryError, SchemaError, UnsupportedError
from dgpuread.ops.expressions import col, lit
from dgpuread.ops.table import Column, Table
from dgpuread.scan.hybrid import HybridScan
from dgpuread.scan.read import iter_batches, read_table
from dgpuread.table.stats import ScanStats

__all__ = [
    "Column",
    "CorruptFileError",
    "DeviceError",
    "Error",
    "HybridScan",
    "OutOfMemoryError",
    "ScanStats",
    "SchemaError",
    "Table",
    "UnsupportedError",
    "col",
    "iter_batches",
    "lit",
    "read_table",
]
