"""Writes one Table as one Parquet file: by our encoder if it is on the GPU, and otherwise by pyarrow."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeVar

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from dgpuread import arguments, cuda
from dgpuread.caching import locked_cache
from dgpuread.cuda.transfer import download_to_file
from dgpuread.encode.file import encode_file
from dgpuread.encode.formats import FileFormat
from dgpuread.encode.options import EncodeOptions, options_only_pyarrow_has
from dgpuread.encode.template import Template
from dgpuread.errors import OutOfMemoryError
from dgpuread.io.remote import locate
from dgpuread.ops.rows.even import even_ranges
from dgpuread.ops.rows.gather import slice_rows
from dgpuread.table.table import Table
from dgpuread.write.host import empty_footer, without_unordered_bounds, write_with_pyarrow

FILE_BYTES = 512 << 20  # of device memory, for each file of a table that may be written as several
FILES_AT_ONCE = 8
UPLOAD_SEGMENT_BYTES = 32 << 20  # of a batch that is in host memory at once, on its way to a remote file
_DEFAULTS = {"write_page_index": True, "write_page_checksum": True}  # where ours differ from pyarrow's

T = TypeVar("T")
logger = logging.getLogger("dgpuread")


def check_options(schema: pa.Schema, options: Mapping[str, Any]) -> None:
    """Raises for an option that `write_file` would refuse, or for a column type that Parquet cannot store."""
    empty_footer(schema, _completed(options), {})


def write_file(
    table: Table,
    filesystem: fsspec.AbstractFileSystem,
    path: str,
    options: Mapping[str, Any],
    metadata: Mapping[bytes, bytes] = MappingProxyType({}),
    rows: range | None = None,
) -> int:
    """Writes `table`, or only its `rows`, and returns the file's size in bytes. A failed write leaves no partial file.

    `options` are the keywords of `pyarrow.parquet.write_table`. `metadata` is added to the footer's key-value pairs.
    """
    options, rows = _completed(options), range(len(table)) if rows is None else rows
    if table.device == "gpu" and rows and table.column_data:
        if foreign := options_only_pyarrow_has(options):
            logger.info("pyarrow writes %s on the host, because the GPU encoder lacks %s", path, ", ".join(foreign))
        else:
            file_format = _file_format(_FormatKey.of(table.schema, options, metadata))
            parts = encode_file(table.column_data, rows, file_format)
            try:
                with created(filesystem, path) as file, contextlib.closing(parts):
                    return _write_overlapped(parts, file)
            except OutOfMemoryError as error:
                logger.warning("pyarrow writes %s on the host, because the GPU encoder %s", path, error)
    options, table = without_unordered_bounds(table.schema, options), table.to_device("cpu")
    with created(filesystem, path) as file:
        wanted = table if len(rows) == len(table) else slice_rows(table, rows.start, rows.stop)
        write_with_pyarrow(wanted, file, options, metadata)
        return file.tell()


def in_several_files(table: Table, options: Mapping[str, Any], write: Callable[[range], T]) -> list[T]:
    """Cuts a large table on the GPU into runs of rows, and calls `write` for them on several threads.

    One file takes bytes at a fraction of the encoder's speed, on a local disk as on an object store.
    """
    is_encoded = table.device == "gpu" and not options_only_pyarrow_has(_completed(options))
    count = min(len(table), round(table.nbytes / FILE_BYTES)) if is_encoded else 1
    if count <= 1:
        return [write(range(len(table)))]
    with cuda.stream_scope():
        cuda.synchronize()  # The other threads' streams do not wait for this one.
    with ThreadPoolExecutor(FILES_AT_ONCE, "dgpuread-encode") as threads:
        return list(threads.map(write, even_ranges(len(table), count)))


def to_parquet(
    table: Table,
    path: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    filesystem: Any = None,
    **options: Any,
) -> None:
    """Writes `table` as one file. A local file or an object of that name is replaced only once the new one is whole."""
    check_options(table.schema, options)
    filesystem, path = locate(os.fspath(path), storage_options, arguments.filesystem_or_none(filesystem))
    if not isinstance(filesystem, LocalFileSystem):
        write_file(table, filesystem, path, options)
        return
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileExistsError(f"Table.to_parquet writes one file, and {path} is a folder or a special file")
    os.makedirs(posixpath.dirname(path), exist_ok=True)
    draft = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.draft")
    write_file(table, filesystem, draft, options)
    try:
        os.replace(draft, path)
    except OSError:
        os.remove(draft)
        raise


def _completed(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with our defaults, and with `chunk_size` under its newer name."""
    options = {**_DEFAULTS, **options}
    options["row_group_size"] = options.pop("chunk_size", options.get("row_group_size"))
    for name in ("row_group_size", "max_rows_per_page", "write_batch_size"):  # pyarrow may loop for ever on a 0
        if (rows := options.get(name)) is not None:
            options[name] = arguments.count(int(rows) if isinstance(rows, float) else rows, name)  # pyarrow takes 1e6
    for name in ("use_dictionary", "write_statistics"):
        if isinstance(options.get(name), Iterable):
            options[name] = list(options[name])
    return options


@dataclass(frozen=True)
class _FormatKey:
    """What a FileFormat depends on. Schemas compare equal despite differences that matter here, so bytes stand in."""

    identity: tuple[bytes, bytes]
    schema: pa.Schema = field(compare=False)
    options: Mapping[str, Any] = field(compare=False)
    metadata: Mapping[bytes, bytes] = field(compare=False)

    @classmethod
    def of(cls, schema: pa.Schema, options: Mapping[str, Any], metadata: Mapping[bytes, bytes]) -> _FormatKey:
        return cls(
            (schema.serialize().to_pybytes(), pickle.dumps((options, dict(metadata)))), schema, options, metadata
        )


@locked_cache(8)  # The files of a write start together, and only the first should derive its format.
def _file_format(key: _FormatKey) -> FileFormat:
    template = Template(empty_footer(key.schema, key.options, key.metadata))
    return FileFormat(key.schema.types, template, EncodeOptions.of(key.options))


def _write_overlapped(parts: Iterator[cuda.Buffer | bytes], file: Any) -> int:
    """Writes each part on another thread while the next is encoded, so two batches are in memory at most."""
    size = 0
    pending: Future[None] | None = None
    with ThreadPoolExecutor(1, "dgpuread-write") as writer:
        for part in parts:
            if pending:
                pending.result()
            pending = writer.submit(_write_part, part, file)
            size += len(part) if isinstance(part, bytes) else part.nbytes
            del part
    if pending:
        pending.result()
    return size


def _write_part(part: cuda.Buffer | bytes, file: Any) -> None:
    if isinstance(part, bytes):
        file.write(part)
        return
    with cuda.stream_scope(), cuda.traced("write"):
        if isinstance(file, LocalFileOpener):
            file.flush()
            download_to_file(part, file.fileno())
            return
        for start in range(0, part.nbytes, UPLOAD_SEGMENT_BYTES):
            file.write(cuda.download(part.view(start, min(UPLOAD_SEGMENT_BYTES, part.nbytes - start))).data)


@contextlib.contextmanager
def created(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[Any]:
    """A new file, open for writing, which is discarded if the block or the closing fails."""
    file = filesystem.open(path, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            _discard(file, filesystem, path)
        raise


def _discard(file: Any, filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    if isinstance(file, AbstractBufferedFile):
        file.closed = True  # Otherwise its finalizer would complete the upload.
        file.discard()
        return
    with contextlib.suppress(Exception):  # FTP's errors are not OSErrors.
        file.close()
    filesystem.rm_file(path)
