"""Remote files. fsspec finds them, and they are read by concurrent range requests with retries."""

from __future__ import annotations

import collections
import errno
import functools
import mmap
import os
import random
import re
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, TypeVar

import numpy as np

from dgpuread.errors import CorruptFileError, Error, UnsupportedError
from dgpuread.io import hub, native, threads
from dgpuread.io.background import in_background
from dgpuread.io.coalesce import LARGEST_REQUEST_BYTES, Part, Span, coalesced
from dgpuread.io.credentials import keep_secret, plain_urls, redacted
from dgpuread.io.direct import DirectFile, direct_file
from dgpuread.io.paths import absolute
from dgpuread.io.serial import SERIAL_PROTOCOLS, Serialized

ATTEMPTS = 8  # If a store fails one request in five, only one in 400,000 fails every attempt.
FIRST_BACKOFF_SECONDS = 0.05  # It doubles each time, so the pauses add up to at most 6.4 s.
RETRY_SECONDS = 15  # After this long a second failure is the last, since some clients retry for long themselves.
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "last_modified", "mtime", "created")
_TRY_LATER = (408, 429)  # The only HTTP statuses below 500 that are worth another attempt.

retried: collections.Counter[str] = collections.Counter()  # Counts this process's retries, for job reports.

T = TypeVar("T")
Deliver = Callable[[Span, np.ndarray], None]  # Takes a request's bytes to their places. Many threads call it at once.


class _ShortRead(OSError):
    pass


def retrying(name: str, action: Callable[[], T]) -> T:
    """Calls `action` with retries. An error names the file, and hides the original, which may quote credentials."""
    deadline = monotonic() + RETRY_SECONDS
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return action()
        except (Error, MemoryError):
            raise
        except Exception as error:
            failure, may_pass = _explain(name, error, attempt)
        if not may_pass or attempt == ATTEMPTS or (attempt > 1 and monotonic() > deadline):
            break
        retried["requests"] += 1
        sleep(FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1))
    raise failure


def _explain(name: str, error: BaseException, attempts: int) -> tuple[Exception, bool]:
    """Returns the error to raise, and whether another attempt may do better."""
    # fsspec reports every failed HTTP request as a missing file, with the real failure as its cause.
    if isinstance(error, FileNotFoundError) and (original := error.__cause__):
        failed_request = isinstance(original, OSError) or type(original).__module__.startswith("aiohttp")
        error = original if failed_request else error
    status = _http_status(error)
    cause = redacted(f"{type(error).__name__}: {error}")
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, "No such file or directory", name), False
    lacks_credentials = re.search("Credential|ClientAuthentication", type(error).__name__)
    if isinstance(error, PermissionError) or status in (401, 403) or lacks_credentials:
        return PermissionError(errno.EACCES, f"Access was refused ({cause})", name), False
    if status == 416 or "InvalidRange" in str(error.__cause__):  # The range lies past the end of the file.
        return native.changed(name), False
    if isinstance(error, _ShortRead):
        return CorruptFileError(f"{name}: a read came back short, {attempts} times: {error}"), True
    refused = status is not None and 400 <= status < 500 and status not in _TRY_LATER
    final = refused or isinstance(error, TypeError | ValueError | NotImplementedError | ImportError)
    return OSError(f"{name}: gave up after {attempts} attempt(s): {cause}"), not final


def _http_status(error: BaseException) -> int | None:
    """aiohttp calls it `status`, Azure `status_code` and gcsfs `code`. The Hub's errors hold their response."""
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # This is all that gcsfs says of a 403.
        return 403
    names = ("code",) if type(error).__module__.startswith("gcsfs") else ("status", "status_code")
    values = (getattr(holder, name, None) for holder in (error, getattr(error, "response", None)) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _version(info: Mapping[str, Any]) -> dict[str, str]:
    """Picks the keys that identify a file's contents, the surest first. A listing and a request may differ in them."""
    if info.get("generation"):  # GCS changes an object's etag and times when only its metadata is edited.
        return {"generation": str(info["generation"])}
    if info.get("blob_id"):  # The Hub's answers name a file in LFS by its SHA-256, and any other by its blob id.
        lfs = info.get("lfs")
        return {"blob_id": info["blob_id"], "hash": lfs["sha256"] if lfs else info["blob_id"]}
    known = {key: info[key] for key in _VERSION_KEYS if info.get(key)}
    return {key: str(value.timestamp() if hasattr(value, "timestamp") else value) for key, value in known.items()}


def speaks(filesystem: Any, *protocols: str) -> bool:
    """Whether the file system serves any of these protocols."""
    own = filesystem.protocol
    return not set(protocols).isdisjoint([own] if isinstance(own, str) else own)


class Store:
    """An fsspec file system. Wherever one arrives, on a worker too, its credentials are masked from then on."""

    def __init__(self, filesystem: Any) -> None:
        keep_secret(filesystem.storage_options)
        self.filesystem = filesystem

    def __reduce__(self) -> tuple:
        filesystem = self.filesystem
        if hub.is_hub(filesystem):  # It would pickle everything that it has listed into each task.
            return _new_store, (type(filesystem), filesystem.storage_args, filesystem.storage_options)
        return Store, (filesystem,)

    @property
    def holds_objects(self) -> bool:
        """Whether this is an object store, which has neither real folders nor a rename."""
        return speaks(self.filesystem, "s3", "gs", "gcs", "abfs")

    def name(self, path: str) -> str:
        """Returns a path as a URL that is safe to print."""
        return plain_urls(path if "://" in path else self.filesystem.unstrip_protocol(path))


def _new_store(filesystem_class: type, arguments: tuple, options: dict[str, Any]) -> Store:
    return Store(filesystem_class(*arguments, **options))


@dataclass(eq=False)
class RemoteFile:
    store: Store = field(repr=False)
    path: str = field(repr=False)
    name: str
    size: int
    version: dict[str, str]
    whole: np.ndarray | None = field(default=None, repr=False)  # The file's bytes, if a server ignored a range.

    @classmethod
    def of(cls, store: Store, path: str, info: Mapping[str, Any]) -> RemoteFile:
        """`info` is what fsspec's `info` or `ls` says of the file."""
        name = store.name(path)
        if info.get("size") is None:
            raise UnsupportedError(f"{name}: the server does not say how large the file is")
        return cls(store, path, name, int(info["size"]), _version(info))

    def __reduce__(self) -> tuple:
        return RemoteFile, (self.store, self.path, self.name, self.size, self.version)

    @property
    def filesystem(self) -> Any:
        return self.store.filesystem

    def has_version(self, version: Mapping[str, str]) -> bool:
        """Compares by the surest key that both sides have. Some stores quote an ETag in answers but not in listings."""
        shared = [key for key in version if key in self.version]
        return not shared or self.version[shared[0]].strip('"') == version[shared[0]].strip('"')

    def compare(self, version: Mapping[str, str], size: int | None) -> None:
        if not self.has_version(version) or size not in (None, self.size):
            raise native.changed(self.name)

    def check_unchanged(self) -> None:
        self.filesystem.invalidate_cache(self.path)
        info = self.filesystem.info(self.path)
        self.compare(_version(info), info["size"])


class _Request:
    """One span of a file. Its first attempt goes through obstore where that is possible, and others through fsspec."""

    def __init__(self, file: RemoteFile, span: Span) -> None:
        self.file, self.span, self.filesystem = file, span, file.filesystem
        self.size = span.stop - span.start
        self.saw_version = False  # Whether the answer showed that the file is unchanged, which saves asking afterwards.
        self._tried: DirectFile | None = None

    def attempt(self, deliver: Deliver) -> None:
        deliver(self.span, self._get())

    def _get(self) -> np.ndarray:
        file = self.file
        if file.whole is None and not self._tried:
            self._tried = direct_file(self.filesystem, file.path, file.name, file.size)
            if self._tried:
                return self._through_obstore(self._tried)
        data = self._through_fsspec() if file.whole is None else file.whole
        if len(data) == file.size > self.size:
            file.whole, data = data, data[self.span.start : self.span.stop]
        if len(data) != self.size:
            file.check_unchanged()
            raise _ShortRead(f"{len(data):,} bytes of {self.size:,}")
        if self._tried:
            self._tried.channel.missed(self._tried.route)
        return data

    def _through_obstore(self, direct: DirectFile) -> np.ndarray:
        """Any failure, even a change of version, is raised as one that may pass, so that fsspec has the last word."""
        try:
            answer = direct.get(self.span.start, self.span.stop)
            self.file.compare(answer.version, answer.file_size)
        except Exception as error:
            raise ConnectionError(type(error).__name__) from None
        if len(answer.data) != self.size:
            raise _ShortRead(f"{len(answer.data):,} bytes of {self.size:,}")
        direct.channel.succeeded()
        self.saw_version = not self.file.version or not self.file.version.keys().isdisjoint(answer.version)
        return answer.data

    def _through_fsspec(self) -> np.ndarray:
        from fsspec.asyn import sync

        filesystem, path, start, stop = self.filesystem, self.file.path, self.span.start, self.span.stop
        module = type(filesystem).__module__
        if get := {"s3fs.core": self._get_s3, "fsspec.implementations.http": self._get_http}.get(module):
            landing = np.empty(self.size, np.uint8)
            landing[:: mmap.PAGESIZE] = 0  # Page faults would be the event loop's largest cost, so they happen here.
            return sync(filesystem.loop, get, f"bytes={start}-{stop - 1}", landing)
        if hub.is_hub(filesystem) and "hash" in self.file.version:
            return self._get_hub()
        if hub.is_hub(filesystem):  # A file in one of the Hub's buckets.
            data = filesystem.cat_file(path, start=start, end=stop, cache_type="none")
        elif module == "fsspec.implementations.arrow":  # Its cat_file fails at offset 0.
            with filesystem.fs.open_input_file(path) as file:
                data = file.read_at(self.size, start)
        else:
            data = filesystem.cat_file(path, start=start, end=stop)
        return np.frombuffer(data, np.uint8)

    def _get_hub(self) -> np.ndarray:
        data, content_range, content_hash = hub.get(self.filesystem, self.file.path, self.span.start, self.span.stop)
        first, file_size = _parse_range(content_range)
        self.file.compare({}, file_size)
        # Another hash leads to a fresh listing, which decides. A mirror of the Hub may have ETags of its own.
        self.saw_version = content_hash in self.file.version.values()
        return self._if_usable(data, first)

    async def _get_s3(self, byte_range: str, landing: np.ndarray) -> np.ndarray:
        bucket, key, version = self.filesystem.split_path(self.file.path)
        options = {**self.filesystem.req_kw, **({"VersionId": version} if version else {})}
        response = await self.filesystem._call_s3("get_object", Bucket=bucket, Key=key, Range=byte_range, **options)
        try:
            body = response["Body"].iter_chunks(LARGEST_REQUEST_BYTES)
            return await self._receive(response, response.get("ContentRange"), body, landing)
        finally:
            response["Body"].close()

    async def _get_http(self, byte_range: str, landing: np.ndarray) -> np.ndarray:
        options = dict(self.filesystem.kwargs)
        options["headers"] = {**options.get("headers", {}), "Range": byte_range, "Accept-Encoding": "identity"}
        session = await self.filesystem.set_session()
        async with session.get(self.filesystem.encode_url(self.file.path), **options) as response:
            response.raise_for_status()
            headers = response.headers
            return await self._receive(headers, headers.get("Content-Range"), response.content.iter_any(), landing)

    async def _receive(
        self, headers: Mapping[str, Any], content_range: str | None, body: AsyncIterable[bytes], landing: np.ndarray
    ) -> np.ndarray:
        """A body that starts at the right place goes into `landing` as it comes. Another may be the whole file."""
        first, file_size = _parse_range(content_range)
        self.file.compare(_version(headers), file_size)
        self.saw_version = True
        if first != self.span.start:
            return self._if_usable(b"".join([segment async for segment in body]), first)
        filled = 0
        async for segment in body:
            if filled + len(segment) > len(landing):
                return landing[:0]
            landing.data[filled : filled + len(segment)] = segment
            filled += len(segment)
        return landing[:filled]

    def _if_usable(self, body: bytes, first: int | None) -> np.ndarray:
        """Returns no bytes in the place of a range that was not asked for."""
        usable = first in (None, self.span.start) or len(body) == self.file.size
        return np.frombuffer(body if usable else b"", np.uint8)


def _parse_range(content_range: str | None) -> tuple[int | None, int | None]:
    """Returns the offset of the first byte and the size of the file, as far as a Content-Range gives them."""
    first, size = re.search(r"\d+", content_range or ""), re.search(r"(?<=/)\d+$", content_range or "")
    return int(first[0]) if first else None, int(size[0]) if size else None


def run_all(actions: Sequence[tuple[str, Callable[[], T]]]) -> list[T]:
    """Runs (file name, action) pairs at once, with retries, and returns their results. None outlives an error."""
    jobs = [functools.partial(retrying, name, action) for name, action in actions]
    with in_background(threads.requests(), jobs) as futures:
        return [future.result() for future in futures]


def read_remote(wanted: Mapping[RemoteFile, list[Part]], deliver: Deliver) -> None:
    """Delivers each request's bytes as soon as they arrive, and raises if a file has changed since it was listed."""
    requests = [_Request(file, span) for file, parts in wanted.items() for span in coalesced(parts)]
    run_all([(request.file.name, functools.partial(request.attempt, deliver)) for request in requests])
    unchecked = dict.fromkeys(request.file for request in requests if not request.saw_version)
    run_all([(file.name, file.check_unchanged) for file in unchecked])


def copy_to(output: np.ndarray) -> Deliver:
    """Returns a way to deliver into host memory. NumPy releases the GIL while it copies."""

    def deliver(span: Span, data: np.ndarray) -> None:
        for offset, size, target in span.parts:
            output[target : target + size] = data[offset - span.start : offset - span.start + size]

    return deliver


def locate(url: str, options: Mapping[str, Any] | None, filesystem: Any) -> tuple[Any, str]:
    """Returns the fsspec file system that serves a URL, and the path on it. The empty path stays empty.

    Any number of threads may use the file system at once.
    """
    filesystem, path = _resolve(url, options, filesystem)
    layers = filesystem, getattr(filesystem, "fs", None)  # A cache has another file system below it.
    is_serial = any(hasattr(layer, "protocol") and speaks(layer, *SERIAL_PROTOCOLS) for layer in layers)
    return Serialized(filesystem) if is_serial else filesystem, path


def _resolve(url: str, options: Mapping[str, Any] | None, filesystem: Any) -> tuple[Any, str]:
    import fsspec

    options = dict(options or {})
    keep_secret(options)  # Making the file system may fail with a message that quotes them.
    if filesystem is None and "://" not in url:
        return fsspec.filesystem("file"), absolute(url, os.getcwd())
    if filesystem is None:
        if url.startswith(("s3://", "s3a://")):  # By default s3fs runs only ten requests at once.
            given = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs") or {}
            options["config_kwargs"] = {"max_pool_connections": threads.REQUESTS, **given}
        return fsspec.url_to_fs(url, **options)
    if isinstance(filesystem, str):
        filesystem = fsspec.filesystem(filesystem, **options)
    elif options:
        raise ValueError("give storage_options or a filesystem object, not both")
    elif not isinstance(filesystem, fsspec.AbstractFileSystem):
        from fsspec.implementations.arrow import ArrowFSWrapper

        filesystem = ArrowFSWrapper(filesystem)
    return filesystem, filesystem._strip_protocol(url) if url else url
