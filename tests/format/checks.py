"""Reading a file that is held as bytes, and comparing the result."""

import pyarrow as pa
import pyarrow.parquet as pq

import dgpuread as dgr
from tests.support import assert_same


def read(file, device, **options):
    return dgr.read_table(file, device=device, **options).to_arrow()


def assert_reads_as_pyarrow(file, device, **options):
    assert_same(read(file, device, **options), pq.read_table(pa.BufferReader(file), **options))


def assert_holds(file, device, values, **options):
    """The file's only column has these Python values."""
    (column,) = read(file, device, **options).columns
    column.validate(full=True)
    assert column.to_pylist() == values
