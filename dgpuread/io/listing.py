"""From paths, folders and globs to files, in the order of their paths, as pyarrow has them."""

from __future__ import annotations

import errno
import glob
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dgpuread.errors import UnsupportedError
from dgpuread.io import threads

HIDDEN = ("_", ".")  # markers, checksums and unfinished output
WILDCARD = re.compile(r"[*?[]")
_FILE_TYPE = 0o170000


@dataclass
class Listing:
    """The fields of `Sources`, while they are gathered."""

    members: list[Any] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    relative: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    versions: list[Any] = field(default_factory=list)

    def add(self, member: object, name: str, relative: str, size: int, version: object) -> None:
        self.extend([member], [name], [relative], [size], [version])

    def extend(self, members: list, names: list[str], relative: list[str], sizes: list[int], versions: list) -> None:
        self.members += members
        self.names += names
        self.relative += relative
        self.sizes += sizes
        self.versions += versions


def glob_root(pattern: str) -> str:
    """The folders before the first wildcard, with their last slash."""
    fixed = WILDCARD.split(pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def is_visible(relative: str, pattern: str = "") -> bool:
    """Whether no part of the path is hidden. A pattern that spells out a hidden prefix asks for such names."""
    hidden = tuple(prefix for prefix in HIDDEN if f"/{prefix}" not in f"/{pattern}")
    return not any(part.startswith(hidden) for part in relative.split("/"))


def nothing_found(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No files found", name)


def list_local(given: list[str], listing: Listing) -> None:
    """Add the files that local paths, folders and globs name."""
    here = "" if all(path.startswith("/") for path in given) else os.getcwd()  # workers may run in another folder
    paths = [
        path if path[:1] in "/" else os.path.normpath(os.path.join(here, os.path.expanduser(path))) for path in given
    ]
    status = threads.native().stat(paths)
    done = 0
    for index in np.flatnonzero(status["mode"] & _FILE_TYPE != stat.S_IFREG).tolist():
        _add_files(paths[done:index], given[done:index], status[done:index], listing)
        done, path = index + 1, paths[index]
        if stat.S_ISDIR(int(status["mode"][index])):
            root = os.path.join(path, "")
            relative = sorted(_walk(root, ""))
        elif status["error"][index] and WILDCARD.search(given[index]):
            pattern = os.path.expanduser(given[index])
            root = os.path.join(os.path.abspath(glob_root(pattern)), "")
            relative = sorted(set(_matches(root, pattern.removeprefix(glob_root(pattern)))))
        else:
            raise _not_a_file(path, status[index])
        if not relative:
            raise nothing_found(path)
        found = [root + name for name in relative]
        _add_files(found, relative, threads.native().stat(found), listing)
    _add_files(paths[done:], given[done:], status[done:], listing)


def _add_files(paths: list[str], relative: list[str], status: np.ndarray, listing: Listing) -> None:
    """One that cannot be examined, such as a dangling link, fails when it is read, where it may be skipped."""
    for index in np.flatnonzero((status["mode"] & _FILE_TYPE != stat.S_IFREG) & (status["error"] == 0)):
        raise _not_a_file(paths[index], status[index])
    sizes = np.where(status["error"], 1, status["size"])
    listing.extend(paths, paths, relative, sizes.tolist(), status["modified"].tolist())


def _not_a_file(path: str, status: np.void) -> Exception:
    if code := int(status["error"]):
        return OSError(code, os.strerror(code), path)
    return UnsupportedError(f"{path} is not a regular file; read it into a buffer, and pass that")


def _walk(root: str, folder: str) -> list[str]:
    """The visible files below `root + folder`, from `root`. A link that leads back up is not followed."""
    found = []
    with os.scandir(root + folder) as entries:
        for entry in entries:
            if entry.name.startswith(HIDDEN):
                continue
            if not entry.is_dir():
                found.append(folder + entry.name)
            elif not (entry.is_symlink() and _leads_back(entry.path)):
                found += _walk(root, f"{folder}{entry.name}/")
    return found


def _leads_back(link: str) -> bool:
    parts = link.split("/")
    return any(os.path.samefile(link, "/".join(parts[:depth]) or "/") for depth in range(1, len(parts)))


def _matches(root: str, pattern: str) -> Iterator[str]:
    matches = [match for match in glob.glob(pattern, root_dir=root, recursive=True) if is_visible(match, pattern)]
    modes = threads.native().stat([root + match for match in matches])["mode"].tolist()
    for match, mode in zip(matches, modes, strict=True):
        yield from _walk(root, os.path.join(match, "")) if stat.S_ISDIR(mode) else [match]
