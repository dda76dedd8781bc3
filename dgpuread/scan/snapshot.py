"""One version of a Delta or Iceberg table as a Dataset. delta.py and iceberg.py ask their libraries what it holds."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgpuread.cuda import install
from dgpuread.errors import CorruptFileError
from dgpuread.expr.expressions import Expression
from dgpuread.io.paths import WILDCARD
from dgpuread.io.remote import locate
from dgpuread.io.sources import open_sources
from dgpuread.parquet.tree import with_child_types
from dgpuread.scan.catalog import Catalog
from dgpuread.scan.conditions import Condition, check_predicate, condition_of, with_leaf_columns
from dgpuread.scan.dataset import Dataset, assemble, renamed
from dgpuread.scan.deletes import by_row_group
from dgpuread.scan.field_mapping import FieldMapping
from dgpuread.scan.footers import read_footers
from dgpuread.scan.options import Options
from dgpuread.scan.partitions import Partitions
from dgpuread.scan.requests import run
from dgpuread.scan.rows import Rows
from dgpuread.table.column import Layout, layout_of

_SMALL_TYPES = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot:
    """The files of one version that may hold a row that passes the filter, and how to make the table of them."""

    identity: str  # differs between any two versions of any two tables
    version: Any  # Delta's version number, or the name of Iceberg's metadata file
    schema: pa.Schema
    mapping: FieldMapping
    paths: list[str]
    nbytes: int  # of those files
    constants: dict[str, pa.ChunkedArray] = field(default_factory=dict)  # these two as in the Catalog
    defaults: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    # Returns the distinct numbers of each file's deleted rows, ascending, by the file's position in `paths`.
    read_deletes: Callable[[], dict[int, np.ndarray]]
    files_unopened: int  # that the table's own metadata ruled out
    storage_options: Mapping[str, Any] | None = None  # for fsspec
    filesystem: Any = None


def import_library(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(f"read_{extra} needs {name}: {install.command_for(extra)}", name=name) from None


def without_file_scheme(location: str) -> str:
    """Returns the local path for a `file:` URL, which writers give with one slash or three. Others are unchanged."""
    return "/" + location.removeprefix("file:").lstrip("/") if location.startswith("file:") else location


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Returns a library's schema without its notes on fields, and with the types that Parquet files are read as."""

    def plain(field: pa.Field) -> pa.Field:
        dtype = _SMALL_TYPES.get(field.type, field.type)
        children = [plain(dtype.field(i)) for i in range(dtype.num_fields)]
        if pa.types.is_struct(dtype):
            dtype = pa.struct(children)
        elif pa.types.is_map(dtype):
            dtype = with_child_types(dtype, [children[0].type])
        elif children:
            dtype = pa.list_(children[0].with_name("element"))
        return pa.field(field.name, dtype, field.nullable)

    return pa.schema(map(plain, schema))


def file_condition(predicate: Expression | None, schema: pa.Schema, options: Options, files: int) -> Condition | None:
    """Checks a filter against a table's schema, and returns it as a Condition in which each file is one row."""
    if predicate is None:
        return None
    paths = {name: pa.chunked_array([], pa.string()) for name in filter(None, [options.path_column])}
    catalog = Catalog(schemas=[], constants=paths, declared=schema)
    predicate = with_leaf_columns(predicate, catalog)
    check_predicate(predicate, catalog)
    return condition_of(predicate, catalog, Rows.of([0], [files]))


def open_snapshot(snapshot: Snapshot, options: Options) -> Dataset:
    """Reads the footers and the deletes of the snapshot's files."""
    options = replace(options, partitioning=None, int96_unit="us")
    schema = pa.schema(_as_asked(field, options) for field in snapshot.schema)
    if snapshot.paths:
        # `open_sources` would take such a path for a pattern if its file were missing.
        for path in filter(WILDCARD.search, snapshot.paths):
            filesystem, within = locate(path, snapshot.storage_options, snapshot.filesystem)
            filesystem.info(within)
        sources = open_sources(snapshot.paths, snapshot.storage_options, snapshot.filesystem)
        if len(sources) != len(snapshot.paths):
            raise CorruptFileError(f"the table lists a folder as a data file, in or near {sources.names[0]}")
    else:  # a Dataset has at least one file
        empty = pa.BufferOutputStream()
        pq.write_table(pa.table({"(no rows)": pa.nulls(0)}), empty)
        sources = open_sources(empty.getvalue())
        snapshot = replace(snapshot, constants={}, defaults={})
    mapping = snapshot.mapping if snapshot.paths else None
    footers, stats = run(read_footers(sources), sources)
    footers = renamed(footers, mapping)
    constants = {name: values.cast(schema.field(name).type) for name, values in snapshot.constants.items()}
    dataset = assemble(sources, footers, options, Partitions(constants, snapshot.defaults, {}), schema)
    return replace(
        dataset,
        row_groups=replace(dataset.row_groups, deleted=by_row_group(footers, snapshot.read_deletes())),
        stats=replace(stats, files_unopened=snapshot.files_unopened),
        renaming=mapping,
        snapshot=snapshot.identity,
    )


def _as_asked(field: pa.Field, options: Options) -> pa.Field:
    if field.name in options.dictionaries and layout_of(field.type) is Layout.BYTES:
        return field.with_type(pa.dictionary(pa.int32(), field.type))
    return field
