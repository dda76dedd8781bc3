"""Turns paths, folders and globs into the files that they stand for, in the order in which they are read."""

from __future__ import annotations

import errno
import fnmatch
import functools
import itertools
import os
import stat
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dgpuread.errors import Error
from dgpuread.io import journal, threads
from dgpuread.io.committed import CommittedView
from dgpuread.io.paths import WILDCARD, absolute, has_parquet_suffix, is_hidden, split_pattern
from dgpuread.io.remote import RemoteFile, Store, locate, run_all, speaks
from dgpuread.io.table_formats import enclosing_folders, refuse_table
from dgpuread.io.tree import CachedLocalTree, Listing, RemoteTree, Tree, describe_local, is_regular, why_not_a_file

MAGICS = {b"PAR1", b"PARE"}  # A Parquet file starts and ends with one of these.
LFS_POINTER = b"version https://git-lfs"  # Git leaves this in the place of a file that it has not downloaded.
LISTING_ATTEMPTS = 50  # For a folder that keeps changing.
GROWING_LISTINGS = 3  # For a folder to which another program keeps adding files.
COMMIT_PAUSE_SECONDS = 0.05  # Gives a live writer time to move its files, so that they do not move under the read.


def list_local(given: list[str], listing: Listing) -> None:
    """Adds the files that local paths, folders and globs name."""
    paths = written_as = given
    joined = "\0" + "\0".join(given)
    if "/../" in joined or joined.count("\0/") != joined.count("\0"):
        working_folder = "" if all(path.startswith("/") for path in given) else os.getcwd()
        paths = [path if path[:1] == "/" and "/../" not in path else absolute(path, working_folder) for path in given]
        # Partition keys are taken from these, and `k=1/../x.parquet` has none.
        written_as = [os.path.normpath(text) if "=" in text.rpartition("/../")[0] else text for text in given]
    status = threads.native().stat(paths)
    others = np.flatnonzero(~is_regular(status)).tolist()
    roots = []
    for index in others:
        path = paths[index]
        if stat.S_ISDIR(int(status["mode"][index])):
            roots.append((os.path.join(absolute(path, ""), ""), ""))
        elif status["error"][index] and WILDCARD.search(given[index]):
            roots.append(split_pattern(path, os.path.isdir))
        else:
            raise why_not_a_file(path, status[index])
    done = 0
    for index, found in zip(others, _list_folders(CachedLocalTree(), roots, time.time()), strict=True):
        listing.extend(describe_local(paths[done:index], written_as[done:index], status[done:index]))
        listing.extend(found)
        done = index + 1
    listing.extend(describe_local(paths[done:], written_as[done:], status[done:]))


def list_remote(urls: list[str], options: Mapping[str, Any] | None, filesystem: Any, listing: Listing) -> None:
    """Adds the files that URLs, or paths on `filesystem`, name."""
    located = [locate(url, options, filesystem) for url in urls]
    for own_filesystem, places in itertools.groupby(located, lambda place: place[0]):
        paths = [path for _, path in places]
        if speaks(own_filesystem, "local"):
            list_local(paths, listing)
            continue
        tree, started = RemoteTree(Store(own_filesystem)), time.time()
        look_ups = {path: (tree.name(path), functools.partial(_look_up, tree, path)) for path in paths}
        if tree.is_hub:  # A look-up lists the file's folder. If one goes first, the others find that listing cached.
            run_all(list({path.rpartition("/")[0]: look_ups[path] for path in paths}.values()))
        places_found = run_all([look_ups[path] for path in paths])
        folders = iter(_list_folders(tree, [found for found in places_found if isinstance(found, tuple)], started))
        for found in places_found:
            if isinstance(found, RemoteFile):
                listing.add(found, found.name, found.name, found.size, found.version)
            else:
                listing.extend(next(folders))


def _look_up(tree: RemoteTree, path: str) -> RemoteFile | tuple[str, str]:
    """Returns the file that a remote path names, or else its root folder and the pattern below that."""
    filesystem = tree.filesystem
    if tree.is_web:  # Here "?" starts a query, and only a page of links can be listed.
        if "*" in path.partition("?")[0]:
            return split_pattern(path, lambda folder: False)
    elif WILDCARD.search(path) and not filesystem.exists(path):
        return split_pattern(path, filesystem.isdir)
    if not (tree.is_web and path.endswith("/")) and (info := filesystem.info(path))["type"] != "directory":
        may_be_marker = tree.is_azure and not info["size"]  # Some tools leave an empty blob under a folder's name.
        if not (may_be_marker and any(tree.children(path.rstrip("/") + "/"))):
            return RemoteFile.of(tree.store, path, info)
    # The root of an archive is "", and the names in it do not start with a slash.
    root = path.rstrip("/") + "/" if path or tree.store.holds_objects else filesystem.root_marker
    tree.prefetch(root)
    return root, ""


def _list_folders(tree: Tree, roots: list[tuple[str, str]], started: float) -> list[Listing]:
    """Lists the dataset in each (folder, pattern). `started` is the Unix time before which `tree` had listed nothing.

    A listing is not atomic, so it is repeated until two in a row agree wherever a writer may have been at work. A write
    that both began and ended during a listing has left no marker, but it has left new files.
    """
    settled: dict[int, Listing] = {}
    previous: dict[int, Any] = {}
    for attempt in range(1, LISTING_ATTEMPTS + 1):
        quiet: set[str] = set()
        saw_commit = False
        for index, (root, pattern) in enumerate(roots):
            if index in settled:
                continue
            view = CommittedView(tree)
            walk = _Walk(view, root, quiet)
            try:
                listing = walk.listing(pattern)
            except FileNotFoundError as error:
                if previous.get(index) == error.filename:
                    raise
                previous[index] = error.filename
            else:
                current = (listing.relative, listing.sizes, listing.versions, view.staged)
                before, previous[index] = previous.get(index), current
                if view.saw_writer or walk.unfinished:
                    is_settled = current == before
                elif attempt >= GROWING_LISTINGS and isinstance(before, tuple) and {*before[0]} <= {*listing.relative}:
                    is_settled = True
                else:
                    is_settled = current == before or not tree.may_be_newer(listing, started)
                if is_settled:
                    settled[index] = listing
            saw_commit |= view.saw_commit
        if len(settled) == len(roots):
            return [settled[index] for index in range(len(roots))]
        time.sleep(COMMIT_PAUSE_SECONDS if saw_commit else 0)
        tree.forget()
    restless = next(root for index, (root, _) in enumerate(roots) if index not in settled)
    raise Error(f"{tree.name(restless)} kept changing while it was listed")


class _Walk:
    """One pass over the folders below a root. The names that it collects are relative to that root."""

    def __init__(self, view: CommittedView, root: str, quiet: set[str]) -> None:
        self.view, self.root = view, root
        self.quiet = quiet  # Enclosing folders in which this walk or an earlier one found no table and no write.
        self.markers: list[str] = []
        self.unfinished: list[str] = []  # Folders in which a write has begun.

    def listing(self, pattern: str) -> Listing:
        view, root = self.view, self.root
        on_the_web = isinstance(view.tree, RemoteTree) and view.tree.is_web
        for folder in [] if on_the_web else enclosing_folders(view, root):
            if folder not in self.quiet:
                refuse_table(view, folder)
                self._note_writes(folder)
                if folder not in self.unfinished:
                    self.quiet.add(folder)
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        files = self._matches("", [*parts, "**"] if pattern.endswith("/") else parts)
        files = self._parquet_files(list(dict.fromkeys(files))) or ([] if self.unfinished else files)
        if files:
            return view.describe(root, journal.in_reading_order(files, self.markers))
        if self.unfinished:
            raise _unfinished(view.tree.name(self.unfinished[0]))
        raise FileNotFoundError(errno.ENOENT, "No files found", view.tree.name(root + pattern).rstrip("/"))

    def _matches(self, below: str, parts: Sequence[str]) -> list[str]:
        """Returns the files in the folder `below` that match a glob's parts. With no parts left, all files match."""
        folder = self.root + below
        # The Hub limits the rate of listings, so there one for all subfolders is better than one for each.
        on_the_hub = isinstance(self.view.tree, RemoteTree) and self.view.tree.is_hub
        if not parts or parts[0] == "**" or (on_the_hub and parts[0] == "*" and len(parts) > 1):
            self.view.tree.prefetch(folder)
        files, folders = self.view.children(folder)
        part, rest = (parts[0], parts[1:]) if parts else ("*", parts)

        def matching(names: list[str], is_folder: bool) -> list[str]:
            """A hidden name matches only a part that spells out its first character."""
            visible = [name for name in names if name[0] == part[0] or not is_hidden(name, is_folder)]
            return visible if part in ("*", "**") else fnmatch.filter(visible, part)

        if part == "**" and rest:
            found, rest = self._matches(below, rest), parts
        else:
            found = [] if rest else [below + name for name in matching(files, is_folder=False)]
        for name in matching(folders, is_folder=True):
            found += self._matches(f"{below}{name}/", rest)
        if found:
            refuse_table(self.view, folder)
        self.markers += [below + name for name in files if name[0] == "_"]
        self._note_writes(folder)
        return found

    def _note_writes(self, folder: str) -> None:
        files, folders = self.view.children(folder)
        if journal.WORK in folders or any(name.startswith(journal.UNFINISHED) for name in files):
            self.unfinished.append(folder)
        if journal.WORK in folders:
            work_files = self.view.children(f"{folder}{journal.WORK}/").files
            if journal.holds_unpublished_parts(files, work_files):
                raise _unfinished(self.view.tree.name(folder))

    def _parquet_files(self, files: list[str]) -> list[str]:
        """Leaves out files, such as a README, that have neither a Parquet suffix nor Parquet's magic at either end."""
        doubtful = [name for name in files if not has_parquet_suffix(name)]
        if not doubtful:
            return files
        try:
            ends = self.view.tree.ends_of(self.view.places([self.root + name for name in doubtful]), len(LFS_POINTER))
        except PermissionError:
            return files  # The read then names the file, or skips it if it was told to.
        others = {name for name, both in zip(doubtful, ends, strict=True) if not _may_be_parquet(name, *both)}
        return [name for name in files if name not in others]


def _may_be_parquet(name: str, head: bytes, tail: bytes) -> bool:
    """A pointer with no suffix may stand for a Parquet file. It is kept, so that the read fails and says why."""
    has_suffix = "." in name.rpartition("/")[2]
    return head[:4] in MAGICS or tail[-4:] in MAGICS or (head == LFS_POINTER and not has_suffix)


def _unfinished(folder: str) -> Error:
    return Error(
        f"the write to {folder.rstrip('/')} is unfinished: it is still running, or it stopped."
        " Repeat it, or finish a job with --resume"
    )
