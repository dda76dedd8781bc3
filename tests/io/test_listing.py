"""Which files belong to a folder's dataset, and in what order."""

import itertools
import random
import tarfile
import time
import zipfile
from unittest import mock

import fsspec
import pytest

import dgpuread as dgr
from dgpuread.io import listing, tree
from dgpuread.io.paths import in_natural_order
from dgpuread.io.sources import open_sources
from tests.support import CORPUS, needs_corpus


@pytest.fixture(params=["path", "fsspec"])
def folder_of(request, tmp_path):
    """A function that makes a folder of files, given their names or their contents by name, and returns its URL."""
    url = ("memory://" if request.param == "fsspec" else "") + str(tmp_path)

    def make(files):
        filesystem, path = fsspec.url_to_fs(url, auto_mkdir=True)
        contents = files if isinstance(files, dict) else dict.fromkeys(files, b"x")
        filesystem.pipe({f"{path}/{name}": data for name, data in contents.items()})
        return url

    return make


def test_runs_of_digits_are_compared_as_numbers():
    generator = random.Random(0)
    for _ in range(200):
        numbers = [[generator.randrange(10 ** generator.randint(1, 3)) for _ in "ab"] for _ in range(4)]
        names = {f"k={a}/part.{b:0{generator.randint(1, 3)}}.parquet": (a, b) for a, b in numbers}
        assert [names[name] for name in in_natural_order(names)] == sorted(names.values())


def test_a_file_with_neither_the_suffix_nor_the_magic_is_left_out(folder_of):
    others = {"README.md": b"# A dataset", "info.json": b"{}", "empty": b""}
    kept = {"000001_0": b"PAR1..PAR1", "cut-short": b"PAR1....", "damaged": b"....PAR1", "x.PARQUET": b"text"}
    url = folder_of(others | kept)
    assert open_sources(url).relative == open_sources(f"{url}/*").relative == list(kept)
    with pytest.raises(dgr.CorruptFileError, match=r"info\.json"):
        dgr.read_table(f"{url}/*.json")


def test_a_git_lfs_pointer_with_no_suffix_is_an_error_and_no_missing_rows(folder_of):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 100\n"
    url = folder_of({"000000_0": pointer, "000001_0": b"PAR1..PAR1", "picture.png": pointer})
    assert open_sources(url).relative == ["000000_0", "000001_0"]
    with pytest.raises(dgr.Error, match=r"000000_0.*LFS"):
        dgr.read_table(url)


@pytest.mark.parametrize(
    ("marker", "data", "name"),
    [
        ("_delta_log/00000000000000000000.json", "", "Delta"),
        ("metadata/v2.metadata.json", "data/", "Iceberg"),
        ("metadata/00001-8c1f.gz.metadata.json", "data/", "Iceberg"),
        (".hoodie/hoodie.properties", "", "Hudi"),
    ],
)
def test_a_table_format_is_not_read_as_a_folder(folder_of, marker, data, name):
    file = f"table/{data}day=1/shop=a/0.parquet"
    url = folder_of([f"table/{marker}", file, "plain/0.parquet"])
    inside = [f"table/{data}", f"table/{data}day=1", f"table/{data}day=1/shop=a", f"table/{data}day=1/*/*.parquet"]
    for source in ["", "table", "**/*.parquet", "t*", *inside]:
        with pytest.raises(dgr.UnsupportedError, match=f"table/ holds an? {name} table.*read it with"):
            open_sources(f"{url}/{source}")
    assert len(open_sources([f"{url}/{file}"])) == len(open_sources(f"{url}/*/0.parquet")) == 1


def test_folders_named_data_and_metadata_alone_are_no_table(folder_of):
    url = folder_of(["data/0.parquet", "metadata/columns.json"])
    assert open_sources(f"{url}/data").relative == ["0.parquet"]


@needs_corpus
@pytest.mark.parametrize("table", sorted(CORPUS.glob("tables/*/*/")), ids=lambda path: path.name)
def test_real_tables_are_refused(table):
    with pytest.raises(dgr.UnsupportedError, match=r"(Delta|Iceberg) table"):
        dgr.read_parquet(table)


@pytest.fixture
def after_each_listing(monkeypatch):
    """Returns a function that has `action(folder)` called after each listing of a local or remote folder."""

    def install(action):
        def wrap(owner, name):
            original = getattr(owner, name)

            def listed(self, folder, *arguments):
                found = original(self, folder, *arguments)
                action(folder)
                return found

            monkeypatch.setattr(owner, name, listed)

        wrap(tree.LocalTree, "children")
        wrap(tree.RemoteTree, "_listed")

    return install


@pytest.mark.parametrize("listings_before", range(4))
def test_a_write_that_begins_and_ends_during_a_listing_is_seen_whole(listings_before, folder_of, after_each_listing):
    url = folder_of([f"k={key}/old.parquet" for key in range(3)])
    new, count = [f"k={key}/new.parquet" for key in range(4)], itertools.count()

    def overwrite(folder):
        if next(count) == listings_before:
            filesystem, path = fsspec.url_to_fs(url)
            filesystem.rm([f"{path}/k={key}/old.parquet" for key in range(3)])
            folder_of(new)

    after_each_listing(overwrite)
    assert open_sources(url).relative == new


def test_a_folder_that_another_program_keeps_adding_to_is_read(folder_of, after_each_listing):
    url, count = folder_of(["0.parquet"]), itertools.count(1)
    after_each_listing(lambda folder: folder_of([f"{next(count)}.parquet"]))
    assert len(open_sources(url)) == listing.GROWING_LISTINGS


@pytest.mark.parametrize(("age_seconds", "listings"), [(0, 2), (3600, 1)])
def test_partition_folders_share_the_listing_of_their_parent(age_seconds, listings, folder_of, after_each_listing):
    url, listed = folder_of([f"k={key}/0.parquet" for key in range(20)]), []
    after_each_listing(listed.append)
    with mock.patch("time.time", return_value=time.time() + age_seconds - 1):
        assert len(open_sources([f"{url}/k={key}" for key in range(10)])) == 10
    assert sum("k=" not in folder for folder in listed) == listings


@pytest.mark.parametrize("protocol", ["zip", "tar"])
@pytest.mark.parametrize("root", ["", "/", "**/*.parquet"])
def test_the_root_of_an_archive_lists_its_files(tmp_path, protocol, root):
    names = ["a.parquet", "k=1/b.parquet"]
    (tmp_path / "data/k=1").mkdir(parents=True)
    for name in names:
        (tmp_path / "data" / name).write_bytes(b"x")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tar", "w") as tarred:
        for name in names:
            zipped.write(tmp_path / "data" / name, name)
            tarred.add(tmp_path / "data" / name, name)
    archive = str(tmp_path / f"a.{protocol}")
    assert open_sources(f"{protocol}://{root}::{archive}").relative == names
    assert open_sources(root, filesystem=fsspec.filesystem(protocol, fo=archive)).relative == names
