"""Plans the scan of an Iceberg table. pyiceberg reads the manifests, and prunes files by partitions and statistics."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import expressions
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import FileScanTask, StaticTable, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform

from dgpuread.errors import CorruptFileError, UnsupportedError
from dgpuread.expr.expressions import Expression
from dgpuread.io.credentials import keep_secret, redacted
from dgpuread.io.remote import locate
from dgpuread.scan.conditions import Condition, Test
from dgpuread.scan.field_mapping import FieldMapping, Identity
from dgpuread.scan.options import Options
from dgpuread.scan.snapshot import Snapshot, file_condition, plain_schema, without_file_scheme
from dgpuread.table import types
from dgpuread.table.column import storage_type

DELETE_FILE_THREADS = 16

_METADATA_FILE = re.compile(r"(v?)(\d+)\b.*\.metadata\.json(\.gz)?")  # v3.metadata.json, or 00003-UUID.metadata.json
_LIMITS: dict[str, Any] = {
    "lt": expressions.LessThan,
    "le": expressions.LessThanOrEqual,
    "gt": expressions.GreaterThan,
    "ge": expressions.GreaterThanOrEqual,
}
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


class _ReadOnlyFileIO(FileIO):
    """Lets pyiceberg read through fsspec with our `storage_options`, whose names are not its own."""

    def __init__(self, storage_options: Mapping[str, Any] | None, filesystem: Any) -> None:
        super().__init__()
        self._storage_options, self._filesystem = storage_options, filesystem

    def locate(self, location: str) -> tuple[Any, str]:
        return locate(without_file_scheme(location), self._storage_options, self._filesystem)

    def new_input(self, location: str) -> FsspecInputFile:
        filesystem, path = self.locate(location)
        return FsspecInputFile(path, filesystem)

    def new_output(self, location: str) -> Any:
        raise PermissionError("the table is open for reading only")

    def delete(self, location: Any) -> None:
        raise PermissionError("the table is open for reading only")


def iceberg_snapshot(
    source: Table | str | os.PathLike[str],
    snapshot_id: int | None,
    predicate: Expression | None,
    options: Options,
    storage_options: Mapping[str, Any] | None,
    filesystem: Any,
) -> Snapshot:
    table = source if isinstance(source, Table) else _load(os.fspath(source), storage_options, filesystem)
    name = redacted(table.location())
    snapshot = table.current_snapshot() if snapshot_id is None else table.snapshot_by_id(snapshot_id)
    if snapshot is None and snapshot_id is not None:
        raise ValueError(f"{name} has no snapshot {snapshot_id}")
    schema = table.scan(snapshot_id=snapshot_id).projection()
    with_ids = schema_to_pyarrow(schema)
    arrow_schema = plain_schema(with_ids)
    _refuse_nested_defaults(schema, name)

    condition = file_condition(predicate, arrow_schema, options, 1)
    row_filter = expressions.AlwaysTrue() if condition is None else _row_filter(condition, schema, table.schema())
    with _translated_errors(name):
        tasks = list(table.scan(row_filter, snapshot_id=snapshot_id).plan_files())
    for task in tasks:
        if task.file.file_format != FileFormat.PARQUET:
            raise UnsupportedError(f"{name}: data files in {task.file.file_format.name} are not supported")
    paths = [without_file_scheme(task.file.file_path) for task in tasks]
    if isinstance(source, Table) and not storage_options and filesystem is None and paths and "://" in paths[0]:
        keep_secret(table.io.properties)
        filesystem = FsspecFileIO(table.io.properties).get_fs(paths[0].partition("://")[0])  # the catalog's credentials

    stored_names = dict(_mapped_names(table.name_mapping() or ()))

    def identify(field: pa.Field) -> Identity:
        field_id = int((field.metadata or {}).get(b"PARQUET:field_id", -1))  # a map's entries have none
        return Identity(field_id, stored_names.get(field_id, ()))

    total = int(snapshot.summary.get("total-data-files") or 0) if snapshot and snapshot.summary else 0
    return Snapshot(
        identity=f"{name} {table.metadata.table_uuid} {snapshot and snapshot.snapshot_id} {schema.model_dump_json()}",
        version=table.metadata_location.rpartition("/")[2],
        schema=arrow_schema,
        mapping=FieldMapping.of(with_ids, identify),
        paths=paths,
        nbytes=sum(task.file.file_size_in_bytes for task in tasks),
        defaults=_defaults(table, schema, arrow_schema, tasks),
        read_deletes=lambda: _deleted_rows(table.io, tasks, name),
        files_unopened=max(0, total - len(tasks)),
        storage_options=storage_options,
        filesystem=filesystem,
    )


def _load(location: str, storage_options: Mapping[str, Any] | None, filesystem: Any) -> Table:
    io = _ReadOnlyFileIO(storage_options, filesystem)
    if location.endswith((".json", ".json.gz")):
        metadata = _read_metadata(io, location)
    else:
        folder = location.rstrip("/")
        current, rivals = _current_metadata_file(io, folder)
        location = f"{folder}/metadata/{current}"
        metadata = _read_metadata(io, location)
        updated = metadata.last_updated_ms
        for rival in rivals:
            with contextlib.suppress(CorruptFileError, FileNotFoundError):  # never committed, or expired just now
                other = _read_metadata(io, f"{folder}/metadata/{rival}")
                has_uuid = "table_uuid" in other.model_fields_set  # pyiceberg makes one up for a version 1 file without
                if (has_uuid and other.table_uuid != metadata.table_uuid) or other.last_updated_ms > updated:
                    raise _ambiguous(folder, [current, rival])
    return StaticTable(("table", location), metadata, location, io, NoopCatalog("table"))


def _read_metadata(io: _ReadOnlyFileIO, location: str) -> TableMetadata:
    try:
        return FromInputFile.table_metadata(io.new_input(location))
    except OSError:
        raise
    except Exception as error:  # pyiceberg's and pydantic's errors have no common base
        error_type = UnsupportedError if re.search("unsupported|format.version", str(error), re.I) else CorruptFileError
        raise error_type(f"{redacted(location)}: this Iceberg metadata cannot be read: {error!s:.500}") from None


def _ambiguous(folder: str, names: Sequence[str]) -> ValueError:
    return ValueError(
        f"{redacted(folder)}: only the table's catalog knows which of {', '.join(names)} is current."
        " Pass the pyiceberg Table, or the metadata file"
    )


def _current_metadata_file(io: _ReadOnlyFileIO, folder: str) -> tuple[str, list[str]]:
    """Returns the name of the file that version-hint.text names, or else of the one with the highest number.

    The second result lists the files that could show that choice to be wrong, by being newer or of another table.
    """
    filesystem, path = io.locate(f"{folder.rstrip('/')}/metadata")
    names = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        filesystem.invalidate_cache()
        names = [entry.rpartition("/")[2] for entry in filesystem.ls(path, detail=False)]
    numbers = {name: int(match[2]) for name in names if (match := _METADATA_FILE.fullmatch(name))}
    # Creating a file vN is itself the commit, and the hint is written afterwards, so there the hint may be behind.
    if "version-hint.text" in names and not any(name.startswith("v") for name in numbers):
        hint = filesystem.cat_file(f"{path}/version-hint.text").decode(errors="replace").strip()
        if named := [name for name in names if name in (hint, f"{hint}.metadata.json")]:
            return named[0], []
        numbers = {name: number for name, number in numbers.items() if hint.isdecimal() and number == int(hint)}
    if not numbers:
        raise FileNotFoundError(
            f"{redacted(folder)} is not an Iceberg table: it has no current metadata/*.metadata.json"
        )
    highest = max(numbers.values())
    latest = sorted(name for name, number in numbers.items() if number == highest)
    if len(latest) > 1:
        raise _ambiguous(folder, latest)
    return latest[0], _ends_of_other_histories(numbers, highest)


def _ends_of_other_histories(numbers: Mapping[str, int], highest: int) -> list[str]:
    """Returns the files at which another run of numbers may end, so that a long history need not be read.

    A table that is dropped and created again, or registered at an older file, counts anew beside the old files.
    A run ends where a number has more files than the next. One that ends just below another has the lowest number.
    """
    counts = Counter(numbers.values())
    ends = {number for number in counts if counts[number] > counts[number + 1]} | {min(counts)}
    return sorted(name for name, number in numbers.items() if number in ends and number != highest)


@contextlib.contextmanager
def _translated_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        if "equality deletes" in str(error):
            raise UnsupportedError(f"{name}: equality deletes are not supported; compact the table first") from None
        raise


def _refuse_nested_defaults(schema: Schema, name: str) -> None:
    for field_id in schema.field_ids - {field.field_id for field in schema.fields}:
        if schema.find_field(field_id).initial_default is not None:
            path = schema.find_column_name(field_id)
            raise UnsupportedError(f"{name}: a default value for the nested field {path!r} is not supported")


def _mapped_names(fields: Any) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yields each field id of a name mapping, with the names that it has in files without ids."""
    for field in fields:
        yield field.field_id, tuple(field.names)
        yield from _mapped_names(field.fields)


def _row_filter(condition: Condition, schema: Schema, current_schema: Schema) -> expressions.BooleanExpression:
    """Returns a filter that passes at least the rows that `condition` does. It serves only to leave out files.

    pyiceberg takes its names from the table's current schema, also when it scans an older snapshot.
    """
    if not isinstance(condition, Test):
        join = expressions.And if condition.op == "and" else expressions.Or
        parts = [_row_filter(part, schema, current_schema) for part in condition.parts]
        return join(*parts) if len(parts) > 1 else parts[0]
    if condition.op:
        field = schema.find_field(condition.key)
        name = current_schema.find_column_name(field.field_id)
        if name is not None and current_schema.find_field(name).field_id == field.field_id:
            return _test_filter(condition, name, schema_to_pyarrow(field.field_type))
    return expressions.AlwaysTrue()


def _test_filter(test: Test, name: str, dtype: pa.DataType) -> expressions.BooleanExpression:
    build: Any = expressions  # its constructors take a name and Python values, which their annotations do not say
    values = _literals(test.values, dtype)
    if test.nan_passes or values is None:
        return build.AlwaysTrue()
    if test.op in _LIMITS:
        return _LIMITS[_OPPOSITES[test.op] if test.negated else test.op](name, values[0])
    if test.negated:
        return build.AlwaysTrue() if test.null_passes else build.NotNull(name)
    if test.op == "startswith":
        return build.StartsWith(name, values[0])
    if test.op == "isin":
        return build.Or(build.In(name, values), build.IsNull(name)) if test.null_passes else build.In(name, values)
    return build.AlwaysTrue()


def _literals(values: pa.Array, dtype: pa.DataType) -> list[Any] | None:
    """Returns the values as pyiceberg takes them, or None for a type that it may not compare as the scan does."""
    family = types.family(dtype)
    if not len(values) or family in ("bool", "integer", "decimal"):
        return values.to_pylist()
    if family == "float":  # Iceberg tells -0.0 from 0.0
        return None if 0 in values.to_pylist() else values.to_pylist()
    if family == "string":
        with contextlib.suppress(pa.ArrowInvalid):  # bytes that are not UTF-8
            return values.cast(pa.large_string()).to_pylist()
    if family == "date" or (family == "timestamp" and dtype.unit == "us"):
        return values.cast(types.machine_type(dtype)).to_pylist()
    return None


def _defaults(
    table: Table, schema: Schema, arrow_schema: pa.Schema, tasks: Sequence[FileScanTask]
) -> dict[str, pa.ChunkedArray]:
    """Returns what a column is in a file that lacks it: its identity partition value, or else its initial default."""
    identity_positions = {
        spec_id: {
            field.source_id: position
            for position, field in enumerate(spec.fields)
            if isinstance(field.transform, IdentityTransform)
        }
        for spec_id, spec in table.specs().items()
    }

    def value(field: Any, file: DataFile) -> Any:
        position = identity_positions[file.spec_id].get(field.field_id)
        found = field.initial_default if position is None else file.partition[position]
        return getattr(found, "bytes", found)  # of a UUID

    result = {}
    for field, dtype in zip(schema.fields, arrow_schema.types, strict=True):
        if field.initial_default is not None or any(field.field_id in own for own in identity_positions.values()):
            values = pa.array([value(field, task.file) for task in tasks], storage_type(dtype))
            result[field.name] = pa.chunked_array([values.cast(dtype)])
    return result


def _deleted_rows(io: FileIO, tasks: Sequence[FileScanTask], name: str) -> dict[int, np.ndarray]:
    """Returns the deleted rows of each task that has some. A delete file may serve many tasks, and is read once."""
    delete_files = {file.file_path: file for task in tasks for file in task.delete_files}
    with ThreadPoolExecutor(DELETE_FILE_THREADS) as pool:
        read = functools.partial(_read_delete_file, io, name)
        contents = dict(zip(delete_files, pool.map(read, delete_files.values()), strict=True))
    deleted = {}
    for number, task in enumerate(tasks):
        candidates = (contents[file.file_path].get(task.file.file_path) for file in task.delete_files)
        if parts := [part for part in candidates if part is not None]:
            rows = np.sort(np.concatenate(parts), kind="stable")
            deleted[number] = rows[np.diff(rows, prepend=rows[:1] - 1) > 0]
    return deleted


def _read_delete_file(io: FileIO, name: str, file: DataFile) -> dict[str, np.ndarray]:
    """Returns the positions in a position delete file or a Puffin file of deletion vectors, by data file."""
    if file.content != DataFileContent.POSITION_DELETES:
        raise UnsupportedError(f"{name}: equality deletes are not supported; compact the table first")
    if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
        raise UnsupportedError(f"{name}: delete files in {file.file_format.name} are not supported")
    with io.new_input(file.file_path).open() as stream:
        data = stream.read()
    try:
        if file.file_format == FileFormat.PUFFIN:
            vectors = deletion_vectors_from_puffin_file(PuffinFile(data))
            return {vector.referenced_data_file: vector.to_vector().cast("int64").to_numpy() for vector in vectors}
        deletes = pq.read_table(
            pa.BufferReader(data),
            columns=["file_path", "pos"],
            read_dictionary=["file_path"],
            page_checksum_verification=True,
        )
        grouped = deletes.unify_dictionaries().group_by("file_path").aggregate([("pos", "list")])
        lists = zip(grouped["file_path"].to_pylist(), grouped["pos_list"], strict=True)
        return {path: pc.cast(rows.values, "int64").to_numpy() for path, rows in lists}
    except (pa.ArrowException, OSError, ValueError, KeyError, IndexError) as error:
        raise CorruptFileError(f"{redacted(file.file_path)}: this delete file cannot be read: {error}") from None
