"""Plans for tables that another library holds: in this process's memory, or as a dask.dataframe."""

from __future__ import annotations

import uuid
from itertools import pairwise
from typing import Any

import pyarrow as pa
from dask._task_spec import convert_legacy_graph
from dask.task_spec import TaskRef
from dask.tokenize import tokenize

from dgpuread import arguments
from dgpuread.errors import SchemaError
from dgpuread.execute.tasks import KeyedData, KeyedTask
from dgpuread.frame.rows import Rows
from dgpuread.frame.view import View
from dgpuread.interop.from_pandas import arrow_of_pandas
from dgpuread.ops.rows.even import even_edges
from dgpuread.parquet.pandas_metadata import with_range_columns
from dgpuread.plan import nodes as plan
from dgpuread.plan.sizes import size_of_partitions, size_of_table
from dgpuread.table.table import Table, arrow_table
from dgpuread.table.types import family, value_type

DASK_PARTITION_BYTES = 256 << 20  # what a partition of a dask.dataframe is taken to hold, which is Dask's blocksize


def view_of_table(table: Any, npartitions: int | None, chunksize: int | None, device: str | None) -> View:
    """Takes a Table or anything with an Arrow C stream. With no `device`, it goes to that of the frames it meets."""
    if npartitions is not None and chunksize is not None:
        raise ValueError("give at most one of npartitions and chunksize")
    if isinstance(table, Table):
        table = arrow_table(table)
    else:
        table = with_range_columns(table if isinstance(table, pa.Table) else pa.table(table))
    if chunksize is None:
        count = arguments.count_or_none(npartitions, "npartitions") or 1
        edges = even_edges(len(table), count).tolist()
    else:
        edges = [*range(0, max(1, len(table)), arguments.count(chunksize, "chunksize")), len(table)]
    name = f"from-arrow-{uuid.uuid4().hex}"
    parts = [Table.from_arrow(table[start:stop], "cpu") for start, stop in pairwise(edges)]
    graph = {(name, i): KeyedData((name, i), part) for i, part in enumerate(parts)}
    columns = tuple(table.schema.names)
    node = plan.Stored((), tuple(graph), columns, device, False, graph, table.schema, size_of_table(table))
    return View.of_source(node)


def _arrow_of(data: Any, copy: bool) -> pa.Table:
    """A Series stays one column, so its index is dropped even if it has a name."""
    return arrow_of_pandas(data, copy=copy, levels=data.index.names if data.ndim == 2 else ())


def view_of_pandas(data: Any, npartitions: int | None, chunksize: int | None, device: str | None) -> View:
    return view_of_table(_arrow_of(data, copy=True), npartitions, chunksize, device)


def view_of_dask(ddf: Any, device: str) -> View:
    """Takes a dask.dataframe DataFrame, whose own tasks go on to convert each partition."""
    delayed, meta = ddf.to_delayed(), _arrow_of(ddf._meta, copy=False)
    schema = pa.schema(each.with_type(_type_with_rows(each.type)) for each in meta.schema)
    graph = convert_legacy_graph(dict(delayed[0].dask))
    name = f"from-dask-{tokenize(ddf)}"
    keys = tuple((name, position) for position in range(len(delayed)))
    graph |= {key: KeyedTask(key, _table_of, TaskRef(it.key), schema) for key, it in zip(keys, delayed, strict=True)}
    size = size_of_partitions(schema, len(keys) * DASK_PARTITION_BYTES)
    return View.of(plan.Stored((), keys, tuple(schema.names), device, False, graph, schema, size))


def _type_with_rows(dtype: pa.DataType) -> pa.DataType:
    """Returns the type of a column that has `dtype` in Dask's `meta`, which has no rows and may lack the categories."""
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered)
    # A column of objects has the null type there. As in Dask, it is taken to hold strings.
    return pa.string() if pa.types.is_null(dtype) else dtype


def _table_of(partition: Any, schema: pa.Schema) -> Table:
    table = _arrow_of(partition, copy=False)
    if table.schema.names != schema.names:
        raise SchemaError(f"a partition has the columns {table.schema.names}, but its frame's meta has {schema.names}")
    for found, wanted in zip(table.schema, schema, strict=True):
        if family(value_type(wanted.type)) == "string" and family(value_type(found.type)) not in ("string", "null"):
            advice = "call categorize() first" if pa.types.is_dictionary(wanted.type) else "give it an Arrow dtype"
            raise SchemaError(f"the column {found.name!r} holds objects of type {found.type}; {advice}")
    return Table.from_arrow(table.cast(schema), "cpu")


def view_of(value: Any) -> View:
    """Takes what may stand for a frame in `merge` and `concat`: a DataFrame, a Series or any table in memory."""
    if isinstance(value, Rows):
        return value._view
    in_pandas = hasattr(value, "iloc")
    if hasattr(value, "__dask_graph__") or not (in_pandas or hasattr(value, "__arrow_c_stream__")):
        raise TypeError(f"expected a dgpuread frame or a table in memory, not {type(value)}")
    return (view_of_pandas if in_pandas else view_of_table)(value, None, None, None)
