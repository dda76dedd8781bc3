"""A Dask-distributed multi-GPU Parquet reader. The names in `__all__` are public; all else is private."""

import importlib
from typing import TYPE_CHECKING, Any

from dgpuread.errors import CorruptFileError, DeviceError, Error, OutOfMemoryError, SchemaError, UnsupportedError
from dgpuread.ops.expressions import col, lit
from dgpuread.ops.table import Column, Table
from dgpuread.scan.hybrid import HybridScan
from dgpuread.scan.read import iter_batches, read_table
from dgpuread.table.stats import ScanStats

if TYPE_CHECKING:
    from dgpuread.frame.cluster import cluster
    from dgpuread.frame.dataframe import DataFrame
    from dgpuread.frame.inputs import concat, from_arrow, from_pandas, merge, read_parquet
    from dgpuread.frame.series import Scalar, Series

__version__ = "0.1.0"

# These need Dask, which is slow to import, so their modules are imported on first use.
_IN_FRAME = {
    "cluster": "cluster",
    "DataFrame": "dataframe",
    **dict.fromkeys(["Scalar", "Series"], "series"),
    **dict.fromkeys(["concat", "from_arrow", "from_pandas", "merge", "read_parquet"], "inputs"),
}

__all__ = [
    "Column",
    "CorruptFileError",
    "DataFrame",
    "DeviceError",
    "Error",
    "HybridScan",
    "OutOfMemoryError",
    "Scalar",
    "ScanStats",
    "SchemaError",
    "Series",
    "Table",
    "UnsupportedError",
    "cluster",
    "col",
    "concat",
    "from_arrow",
    "from_pandas",
    "iter_batches",
    "lit",
    "merge",
    "read_parquet",
    "read_table",
]


def __getattr__(name: str) -> Any:
    if name not in _IN_FRAME:
        raise AttributeError(f"module 'dgpuread' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dgpuread.frame.{_IN_FRAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
