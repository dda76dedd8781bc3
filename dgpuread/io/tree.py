"""A local disk and a remote store behind one interface: what a folder holds, and each file's size and version."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Protocol

import numpy as np

from dgpuread.errors import UnsupportedError
from dgpuread.io import hub, threads
from dgpuread.io.coalesce import Part
from dgpuread.io.remote import RemoteFile, Store, copy_to, read_remote, retrying, run_all, speaks

LOCAL_CLOCK_SLACK_SECONDS = 2
STORE_CLOCK_SLACK_SECONDS = 300

_FILE_TYPE_BITS = 0o170000
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")


@dataclass
class Listing:
    """The fields of `Sources`, while they are gathered."""

    members: list[Any] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    relative: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    versions: list[Any] = field(default_factory=list)

    def add(self, member: object, name: str, relative: str, size: int, version: object) -> None:
        self.extend(Listing([member], [name], [relative], [size], [version]))

    def extend(self, other: Listing) -> None:
        for name, values in vars(other).items():
            getattr(self, name).extend(values)


class Children(NamedTuple):
    files: list[str]
    folders: list[str]


class Tree(Protocol):
    """A folder's path ends with a slash. No path is taken as a pattern."""

    def children(self, folder: str) -> Children:
        """Returns the names in a folder, or none if it does not exist."""

    def prefetch(self, folder: str) -> None:
        """Says that everything below a folder will be asked for, which a store can list in one request."""

    def forget(self) -> None:
        """Drops what has been listed, so that later answers show the store as it is then."""

    def read(self, path: str) -> bytes | None:
        """Returns a whole small file, or None if it does not exist."""

    def describe(self, paths: list[str], relative: list[str]) -> Listing:
        """Returns the size and the version of files that `children` has named."""

    def may_be_newer(self, listing: Listing, moment: float) -> bool:
        """Whether a file that `describe` gave may have been written or removed after this Unix time."""

    def ends_of(self, paths: list[str], count: int) -> list[tuple[bytes, bytes]]:
        """Returns the first and the last `count` bytes of files that `children` has named."""

    def name(self, path: str) -> str:
        """Returns a path as it is shown to users."""


class LocalTree:
    def children(self, folder: str) -> Children:
        found = Children([], [])
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        found.files.append(entry.name)
                    elif not (entry.is_symlink() and _leads_back(entry.path)):
                        found.folders.append(entry.name)
        except (FileNotFoundError, NotADirectoryError):
            pass
        return found

    def prefetch(self, folder: str) -> None:
        """A local folder is listed when it is asked for."""

    def forget(self) -> None:
        """Nothing is remembered."""

    def read(self, path: str) -> bytes | None:
        try:
            with open(path, "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def describe(self, paths: list[str], relative: list[str]) -> Listing:
        return describe_local(paths, relative, threads.native().stat(paths))

    def may_be_newer(self, listing: Listing, moment: float) -> bool:
        is_recent = max(listing.versions) > (moment - LOCAL_CLOCK_SLACK_SECONDS) * 1e9
        return is_recent or FileNotFoundError in map(type, listing.members)

    def ends_of(self, paths: list[str], count: int) -> list[tuple[bytes, bytes]]:
        def ends(path: str) -> tuple[bytes, bytes]:
            if not os.path.isfile(path):  # Opening a pipe would wait for its writer.
                return b"", b""
            with open(path, "rb") as file:
                head = file.read(count)
                file.seek(-len(head), os.SEEK_END)
                return head, file.read()

        return list(map(ends, paths))

    def name(self, path: str) -> str:
        return path


class CachedLocalTree(LocalTree):
    """Lists each folder once, as a remote tree does."""

    def __init__(self) -> None:
        self._children: dict[str, Children] = {}

    def children(self, folder: str) -> Children:
        if folder not in self._children:
            self._children[folder] = super().children(folder)
        return self._children[folder]

    def forget(self) -> None:
        self._children.clear()


def _leads_back(link: str) -> bool:
    """Whether a link points to a folder above itself, so that following it would never end."""
    parts = link.split("/")
    return any(os.path.samefile(link, "/".join(parts[:depth]) or "/") for depth in range(1, len(parts)))


def is_regular(status: np.ndarray) -> np.ndarray:
    return status["mode"] & _FILE_TYPE_BITS == stat.S_IFREG


def describe_local(paths: list[str], relative: list[str], status: np.ndarray) -> Listing:
    """A file that cannot be examined, such as a dangling link, is listed as its error, which reading it raises."""
    members: list[Any] = list(paths)
    for index in np.flatnonzero(~is_regular(status)).tolist():
        members[index] = why_not_a_file(paths[index], status[index])
        if not isinstance(members[index], OSError):
            raise members[index]
    sizes = np.where(status["error"], 0, status["size"])
    return Listing(members, list(paths), list(relative), sizes.tolist(), status["modified"].tolist())


def why_not_a_file(path: str, status: np.void) -> Exception:
    if code := int(status["error"]):
        return OSError(code, os.strerror(code), path)
    return UnsupportedError(f"{path} is not a regular file; read it into a buffer, and pass that")


class RemoteTree:
    """A file system behind fsspec. A listing gives sizes and versions too, so they are remembered."""

    def __init__(self, store: Store) -> None:
        self.store, self.filesystem = store, store.filesystem
        self.is_web = speaks(store.filesystem, "http")  # Its folders are pages of links, which give no sizes.
        self.is_hub = hub.is_hub(store.filesystem)
        self.is_azure = type(store.filesystem).__module__ == "adlfs.spec"
        self._children: dict[str, Children] = {}
        self._infos: dict[str, Mapping[str, Any]] = {}
        self.forget()

    def _listed(self, folder: str, recursive: bool) -> list[Mapping[str, Any]]:
        """Returns fsspec's description of what is in a folder, or of all the files below it."""
        from fsspec.asyn import sync

        filesystem, path = self.filesystem, folder if self.is_web else folder.rstrip("/") or "/"

        def ask() -> list[Mapping[str, Any]]:
            if self.is_azure and path != "/":
                return sync(filesystem.loop, _list_azure, filesystem, folder, recursive)
            if recursive:
                return list(filesystem.find(path, detail=True).values())
            return filesystem.ls(path, detail=True)

        if self.is_hub and hub.is_above_repositories(folder):
            return []
        try:
            return retrying(self.name(folder), ask)
        except FileNotFoundError:
            return []

    def children(self, folder: str) -> Children:
        if folder not in self._children:
            found = Children([], [])
            for info in self._listed(folder, False):
                name = info["name"].removeprefix(folder).rstrip("/")
                if not info["name"].startswith(folder) or not name or "/" in name:
                    continue  # This is the folder itself, or a web page's link to somewhere else.
                if info["type"] == "directory":
                    found.folders.append(name)
                elif not _stands_for_a_folder(info["name"]):
                    found.files.append(name)
                    self._infos[folder + name] = info
            self._drop_folder_markers(folder, found)
            self._children[folder] = found
        return self._children[folder]

    def prefetch(self, folder: str) -> None:
        """Only for object stores and the Hub. Elsewhere, `find` takes a folder that it cannot list for an empty one."""
        if folder in self._children or not (self.store.holds_objects or self.is_hub):
            return
        below = {folder: Children([], [])}
        for info in self._listed(folder, True):
            path = info["name"]
            if not path.startswith(folder) or info["type"] == "directory" or _stands_for_a_folder(path):
                continue
            *parts, name = path.removeprefix(folder).split("/")
            parent = folder
            for part in parts:
                if f"{parent}{part}/" not in below:
                    below[parent].folders.append(part)
                    below[f"{parent}{part}/"] = Children([], [])
                parent += f"{part}/"
            below[parent].files.append(name)
            self._infos[path] = info
        for parent, found in below.items():
            self._drop_folder_markers(parent, found)
        self._children.update(below)

    def _drop_folder_markers(self, folder: str, found: Children) -> None:
        """Some tools leave an empty object under the name of each folder."""
        namesakes = set(found.folders).intersection(found.files)
        markers = {name for name in namesakes if not self._infos[folder + name].get("size")}
        found.files[:] = [name for name in found.files if name not in markers]

    def forget(self) -> None:
        self.filesystem.invalidate_cache()
        self._children.clear()
        self._infos.clear()

    def read(self, path: str) -> bytes | None:
        try:
            return retrying(self.name(path), lambda: self.filesystem.cat_file(path))
        except FileNotFoundError:
            return None

    def _files(self, paths: list[str]) -> list[RemoteFile]:
        unknown = [path for path in paths if self._infos.get(path, {}).get("size") is None]
        infos = run_all([(self.name(path), functools.partial(self.filesystem.info, path)) for path in unknown])
        self._infos.update(zip(unknown, infos, strict=True))
        return [RemoteFile.of(self.store, path, self._infos[path]) for path in paths]

    def describe(self, paths: list[str], relative: list[str]) -> Listing:
        listing = Listing()
        for file, below_root in zip(self._files(paths), relative, strict=True):
            listing.add(file, file.name, below_root, file.size, file.version)
        return listing

    def may_be_newer(self, listing: Listing, moment: float) -> bool:
        """A store that gives no times has no new files."""
        for file in listing.members:
            info = self._infos[file.path]
            written = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
            seconds = written.timestamp() if isinstance(written, datetime) else written
            if isinstance(seconds, int | float) and seconds > moment - STORE_CLOCK_SLACK_SECONDS:
                return True
        return False

    def ends_of(self, paths: list[str], count: int) -> list[tuple[bytes, bytes]]:
        files = self._files(paths)
        ends = np.zeros((len(files), 2, count), np.uint8)
        sizes = [min(count, file.size) for file in files]
        wanted = {
            file: [Part(0, size, 2 * index * count), Part(file.size - size, size, (2 * index + 1) * count)]
            for index, (file, size) in enumerate(zip(files, sizes, strict=True))
            if size
        }
        read_remote(wanted, copy_to(ends.reshape(-1)))
        return [(head[:size].tobytes(), tail[:size].tobytes()) for (head, tail), size in zip(ends, sizes, strict=True)]

    def name(self, path: str) -> str:
        return self.store.name(path)


async def _list_azure(filesystem: Any, folder: str, recursive: bool) -> list[Mapping[str, Any]]:
    """Lists with adlfs's client, but not with its `ls` or `find`.

    Those strip the slash from a folder marker's name. The marker then passes for an empty file, and hides the folder.
    """
    container, _, prefix = folder.partition("/")
    async with filesystem.service_client.get_container_client(container) as client:
        pages = (client.list_blobs if recursive else client.walk_blobs)(prefix or None, include=["metadata"])
        blobs = [blob async for blob in pages if not (blob.name.endswith("/") and hasattr(blob, "size"))]
    return await filesystem._details(blobs)


def _stands_for_a_folder(path: str) -> bool:
    """Whether this is one of the empty objects that tools leave in the place of a folder."""
    return path.endswith(("/", "_$folder$"))
