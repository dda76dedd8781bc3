"""Decides what a dataset's hive keys contribute to it. A folder's name never replaces a stored value."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dgpuread.errors import SchemaError
from dgpuread.parquet.footer import Footers
from dgpuread.scan.catalog import Catalog
from dgpuread.scan.hive import in_written_order, keys_by_file, partition_columns, written_key_types
from dgpuread.scan.options import Options
from dgpuread.table.types import has_ordered_categories


class Partitions(NamedTuple):
    """Columns with a value for each file, and types, as the Catalog takes them."""

    constants: dict[str, pa.ChunkedArray]  # keys that no file stores
    defaults: dict[str, pa.ChunkedArray]  # keys that only some files store
    types: dict[str, pa.DataType]  # of stored keys whose type is not the stored one


def key_columns(paths: Sequence[str], options: Options, footers: Footers | None = None) -> dict[str, pa.ChunkedArray]:
    """Returns the keys that none of the `footers` stores, with their value for each of the `paths`.

    A key has the type that `partitioning=` gives it, or else the one that its writer recorded, or else an inferred one.
    """
    if options.partitioning is None:
        return {}
    stated = options.key_types
    if not stated and "=" not in "".join(paths):
        return {}
    columns = partition_columns(paths, stated if footers is None else written_key_types(footers) | stated)
    if missing := [name for name in stated if name not in columns]:
        raise SchemaError(f"partitioning= names {missing[0]!r}, and the folders have only the keys {[*columns]}")
    stored = set() if footers is None else {name for schema in footers.schemas for name in schema.names}
    columns = {name: values for name, values in columns.items() if name not in stored}
    if footers is not None and (misfits := {n: t for n, t in stated.items() if n in columns and columns[n].type != t}):
        partition_columns(paths, misfits, strict=True)  # raises the error that names the value
    for name, values in columns.items():
        if footers is not None and name not in stated and has_ordered_categories(values.type):
            columns[name] = in_written_order(name, values, footers)
    return columns


def _refuse_two_spellings(footers: Footers, keys: Collection[str]) -> None:
    """A column that only some files store, under another case than the folders' key, would be null in the others."""
    spelling_of = {key.lower(): key for key in keys}
    for name in {name for schema in footers.schemas for name in schema.names if name.lower() in spelling_of}:
        if lacking := [schema for schema in footers.schemas if name not in schema.names]:
            raise SchemaError(
                f"some files store {name!r}, and {lacking[0].name} has only the key {spelling_of[name.lower()]!r} of"
                " its folders; read them apart, or pass partitioning=None"
            )


def partitions_of(footers: Footers, paths: Sequence[str], unopened: Sequence[str], options: Options) -> Partitions:
    """`paths` are those of the footers' files. Those of the `unopened` files also count when a type is inferred."""
    columns = key_columns([*paths, *unopened], options, footers)
    result = Partitions({name: values[: len(paths)] for name, values in columns.items()}, {}, {})
    if options.partitioning is None or "=" not in "".join(paths):
        return result
    _refuse_two_spellings(footers, columns)
    stored = Catalog(footers.schemas, {}, read_dictionary=options.dictionaries, int96_unit=options.int96_unit)
    for name in {name for keys in keys_by_file(paths) for name in keys} - columns.keys():
        if name in options.key_types:
            result.types[name] = options.key_types[name]
        stores = np.array([name in schema.names for schema in footers.schemas])[footers.files["schema"]]
        if stores.all():
            continue
        dtype = result.types.get(name)
        with contextlib.suppress(SchemaError):  # a conflict between the files is reported if the column is used
            dtype = stored.type(name) if dtype is None else dtype
        is_typed = dtype is not None and not pa.types.is_null(dtype)
        lacking = ["" if own else path for path, own in zip(paths, stores, strict=True)]
        if (values := partition_columns(lacking, {name: dtype} if is_typed else {}, strict=True).get(name)) is not None:
            result.defaults[name] = values
            if dtype is not None and not is_typed:
                result.types[name] = values.type
    return result
