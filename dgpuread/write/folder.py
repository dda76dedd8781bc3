"""The file operations that a write needs, on a local disk and on a remote store.

Names are relative to the folder and are never patterns, so nothing here uses fsspec's `rm`, `mv` or `copy` on a store
where those expand globs. Every operation may be repeated, and a file that is already gone is no error.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import ftplib
import functools
import os
import posixpath
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fsspec.implementations.local import LocalFileSystem

from dgpuread.io.remote import RemoteFile, Store, locate, retrying, run_all, speaks
from dgpuread.io.tree import LocalTree, RemoteTree, Tree
from dgpuread.write.file import created

COPY_BYTES = 16 << 20  # What a copy through this process holds at a time.

T = TypeVar("T")


@dataclass(frozen=True)
class Folder(abc.ABC):
    path: str = field(repr=False)

    def __str__(self) -> str:
        return self.tree().name(self.path)

    def __truediv__(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def read(self, name: str) -> bytes | None:
        return self.tree().read(self / name)

    def write(self, name: str, data: bytes) -> None:
        self.write_with(name, lambda filesystem, path: filesystem.pipe_file(path, data))

    @abc.abstractmethod
    def tree(self) -> Tree:
        """Returns a way to list the folder that has nothing cached."""

    @abc.abstractmethod
    def is_file(self) -> bool:
        """Whether a file stands where the folder should be."""

    @abc.abstractmethod
    def write_with(self, name: str, write: Callable[[Any, str], T]) -> T:
        """Has `write(filesystem, path)` make a file, which is durable when this returns."""

    @abc.abstractmethod
    def create(self, name: str, data: bytes, scratch: str) -> None:
        """Makes a whole file in one step, unless one of that name exists. Data needs the subfolder `scratch`."""

    @abc.abstractmethod
    def check_possible(self, finals: Collection[str], removals: Collection[str]) -> None:
        """Raises if these names could not be given or removed. A commit that cannot be carried out blocks others."""

    @abc.abstractmethod
    def move(self, moves: Mapping[str, str]) -> None:
        """Gives each final name, a key, to a staged file, its value. The staged name may remain as well."""

    @abc.abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """For names that are never used again."""

    @abc.abstractmethod
    def remove_unchanged(self, versions: Mapping[str, Any], scratch: str) -> None:
        """Removes files, but no newer file that has taken one of their names, even if this call was delayed."""

    @abc.abstractmethod
    def take(self, name: str) -> bool:
        """Removes a file. Of all who try at once, only one is told True."""

    @abc.abstractmethod
    def make_scratch(self, name: str) -> None:
        """Makes the subfolder that `create` and `remove_unchanged` work through, where they need one."""

    @abc.abstractmethod
    def remove_scratch(self, name: str) -> None:
        """After this, `create` and `remove_unchanged` do nothing through that subfolder."""

    @abc.abstractmethod
    def prune(self, names: Iterable[str]) -> None:
        """Removes the subfolders that held these files, if they are now empty."""


def folder_at(url: str, options: Mapping[str, Any] | None = None, filesystem: Any = None) -> Folder:
    filesystem, path = locate(url, options, filesystem)
    if not path:
        raise ValueError('the output must name a folder, and the path is ""')
    path = path.rstrip("/") or "/"
    return LocalFolder(path) if speaks(filesystem, "local") else RemoteFolder(path, Store(filesystem))


def _subfolders(names: Iterable[str]) -> list[str]:
    """Returns every subfolder on the way to these files, each before its parent."""
    found = set()
    for name in names:
        while (name := posixpath.dirname(name)) and name not in found:
            found.add(name)
    return sorted(found, reverse=True)


def _sync(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another writer has removed it.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class LocalFolder(Folder):
    def tree(self) -> Tree:
        return LocalTree()

    def is_file(self) -> bool:
        return os.path.exists(self.path) and not os.path.isdir(self.path)

    def _in_its_folder(self, name: str, make: Callable[[], T]) -> T:
        """Runs `make` once the file's folder exists. Another writer may prune that folder at any moment."""
        parent = posixpath.dirname(self / name)
        while True:
            try:
                return make()
            except FileNotFoundError:
                if os.path.lexists(parent):
                    return make()
            with contextlib.suppress(FileExistsError):
                os.makedirs(parent)

    def write_with(self, name: str, write: Callable[[Any, str], T]) -> T:
        try:
            result = self._in_its_folder(name, lambda: write(LocalFileSystem(), self / name))
            _sync(self / name)
        except OSError as error:
            if error.errno and not error.filename:
                raise OSError(error.errno, error.strerror, self / name) from None
            raise
        return result

    def create(self, name: str, data: bytes, scratch: str) -> None:
        def write_new(path: str) -> None:
            with open(path, "xb") as file:
                file.write(data)
            _sync(path)

        with contextlib.suppress(FileExistsError, FileNotFoundError):
            if not data:
                return write_new(self / name)
            write_new(draft := self / f"{scratch}/draft")
            try:
                os.link(draft, self / name)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                write_new(self / name)  # The file system has no hard links.
            _sync(posixpath.dirname(self / name))

    def check_possible(self, finals: Collection[str], removals: Collection[str]) -> None:
        def refuse(code: int, name: str) -> OSError:
            return OSError(code, os.strerror(code), self / name)

        for name in finals:
            if os.path.isdir(self / name):
                raise refuse(errno.EISDIR, name)
        for name in _subfolders([*finals, *removals]):
            if os.path.isdir(self / name):
                if not os.access(self / name, os.W_OK | os.X_OK):
                    raise refuse(errno.EACCES, name)
            elif os.path.lexists(self / name):
                raise refuse(errno.ENOTDIR, name)

    def move(self, moves: Mapping[str, str]) -> None:
        def rename(staged: str, final: str) -> None:
            try:
                os.replace(staged, final)
            except OSError as error:
                if error.errno == errno.EXDEV:  # A partition's folder is on another disk.
                    shutil.move(staged, final)
                elif os.path.lexists(staged):
                    raise

        for final, staged in moves.items():
            self._in_its_folder(final, functools.partial(rename, self / staged, self / final))
        for name in [*_subfolders(moves), ""] if moves else []:
            _sync(self / name)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self.take(name)

    def remove_unchanged(self, versions: Mapping[str, Any], scratch: str) -> None:
        """Each file is renamed into `scratch`, which fails once the commit is over and its name is free for reuse."""
        for name, version in versions.items():
            with contextlib.suppress(FileNotFoundError):
                if os.stat(self / name).st_mtime_ns == version:
                    os.replace(self / name, self / f"{scratch}/removed")

    def take(self, name: str) -> bool:
        try:
            os.remove(self / name)
        except FileNotFoundError:
            return False
        return True

    def make_scratch(self, name: str) -> None:
        self._in_its_folder(name, lambda: os.mkdir(self / name))

    def remove_scratch(self, name: str) -> None:
        self.remove(f"{name}/{file}" for file in self.tree().children(self / name).files)
        try:
            os.rmdir(self / name)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or self.tree().children(self / name).folders:
                raise
            self.remove_scratch(name)  # Another writer has just put a file there.

    def prune(self, names: Iterable[str]) -> None:
        for name in _subfolders(names):
            with contextlib.suppress(OSError):
                os.rmdir(self / name)


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """Requests are tried again, and those for many files run at once."""

    store: Store = field(repr=False)

    @property
    def _filesystem(self) -> Any:
        return self.store.filesystem

    def _request(self, name: str, action: Callable[[], T]) -> T:
        return retrying(self.store.name(self / name), action)

    def _for_each(self, names: Iterable[str], action: Callable[[str], object]) -> None:
        def unless_gone(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                action(name)

        run_all([(self.store.name(self / name), functools.partial(unless_gone, name)) for name in names])

    def _make_parent(self, name: str) -> None:
        if not self.store.holds_objects:
            self._filesystem.makedirs(posixpath.dirname(self / name), exist_ok=True)

    def _now(self, name: str) -> RemoteFile:
        self._filesystem.invalidate_cache(self / name)
        return RemoteFile.of(self.store, self / name, self._filesystem.info(self / name))

    def tree(self) -> Tree:
        return RemoteTree(self.store)

    def is_file(self) -> bool:
        try:
            return self._request("", lambda: self._filesystem.info(self.path))["type"] == "file"
        except FileNotFoundError:
            return False

    def write_with(self, name: str, write: Callable[[Any, str], T]) -> T:
        self._request(name, lambda: self._make_parent(name))
        return self._request(name, lambda: write(self._filesystem, self / name))

    def create(self, name: str, data: bytes, scratch: str) -> None:
        def put_if_absent(filesystem: Any, path: str) -> None:
            try:
                filesystem.pipe_file(path, data, mode="create")
            except Exception as error:
                if self.read(name) is not None:  # Stores differ in how they say that the file exists.
                    return
                if getattr(error, "errno", None) != errno.ENOSYS:
                    raise
                filesystem.pipe_file(path, data)  # The store has no conditional writes.

        self.write_with(name, put_if_absent)

    def move(self, moves: Mapping[str, str]) -> None:
        def copy(final: str) -> None:
            filesystem, source, target = self._filesystem, self / moves[final], self / final
            self._make_parent(final)
            if speaks(filesystem, "abfs"):
                # adlfs only starts a copy, which empties the blob and may fail later. An upload is atomic.
                with filesystem.open(source) as staged, created(filesystem, target) as file:
                    shutil.copyfileobj(staged, file, COPY_BYTES)
                return
            try:
                filesystem.cp_file(source, target)
            except NotImplementedError:  # SFTP and the like cannot copy, and their `mv` is a plain rename.
                filesystem.mv(source, target)

        self._for_each(moves, copy)

    def check_possible(self, finals: Collection[str], removals: Collection[str]) -> None:
        """A store cannot be asked beforehand."""

    def remove(self, names: Iterable[str]) -> None:
        def remove_one(name: str) -> None:
            try:
                self._filesystem.rm_file(self / name)
            except ftplib.error_perm:  # FTP gives one answer for a refusal and for a file that is already gone.
                self._filesystem.invalidate_cache()
                if self._filesystem.exists(self / name):
                    raise

        self._for_each(names, remove_one)

    def _remove_version(self, name: str, version: Mapping[str, str]) -> bool:
        """S3 compares the version as it deletes. Other stores are asked just before."""
        if type(self._filesystem).__module__ == "s3fs.core" and "ETag" in version:
            bucket, key, _ = self._filesystem.split_path(self / name)
            try:
                self._filesystem.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=version["ETag"])
                return True
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS):  # These are a mismatch, or a lack of the feature.
                    raise
        if not self._now(name).has_version(version):
            return False
        self._filesystem.rm_file(self / name)
        return True

    def remove_unchanged(self, versions: Mapping[str, Any], scratch: str) -> None:
        self._for_each(versions, lambda name: self._remove_version(name, versions[name]))

    def take(self, name: str) -> bool:
        try:
            return self._request(name, lambda: self._remove_version(name, self._now(name).version))
        except FileNotFoundError:
            return False

    def make_scratch(self, name: str) -> None:
        """A store needs none."""

    def remove_scratch(self, name: str) -> None:
        """A store needs none."""

    def prune(self, names: Iterable[str]) -> None:
        """A folder is listed first, since the `rmdir` of some file systems would remove its files too."""
        for name in [] if self.store.holds_objects else _subfolders(names):
            with contextlib.suppress(OSError):
                if not any(self.tree().children(self / f"{name}/")):
                    self._filesystem.rmdir(self / name)
