import ftplib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from fsspec.implementations.memory import MemoryFileSystem

import dgpuread as dgr


class FtpFile:
    """Its reads and writes use the connection too."""

    def __init__(self, filesystem, file):
        self.filesystem, self.file = filesystem, file

    def __getattr__(self, name):
        member = getattr(self.file, name)

        def over_the_connection(*args):
            self.filesystem.use_connection()
            return member(*args)

        return over_the_connection if name in ("read", "write", "close") else member

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


class LikeFtp(MemoryFileSystem):
    """It has one connection, it can rename but not copy, and it answers 550 for a missing file."""

    protocol, cachable = "ftp", False

    def __init__(self):
        super().__init__()
        self.connection, self.store, self.pseudo_dirs = threading.Lock(), {}, [""]

    def use_connection(self):
        assert self.connection.acquire(blocking=False), "two threads used the connection at once"
        time.sleep(0.002)
        self.connection.release()

    def _open(self, *args, **options):
        self.use_connection()
        return FtpFile(self, super()._open(*args, **options))

    def info(self, *args, **options):
        self.use_connection()
        return super().info(*args, **options)

    def cp_file(self, source, target):
        raise NotImplementedError

    def mv(self, source, target):
        super().cp_file(source, target)
        self.rm_file(source)

    def rm_file(self, path):
        if not self.exists(path):
            raise ftplib.error_perm("550 No such file or directory.")
        super().rm_file(path)


def test_a_dataset_is_written_and_replaced_over_ftp(monkeypatch):
    monkeypatch.setattr("dgpuread.io.remote.ATTEMPTS", 1)
    filesystem = LikeFtp()
    for rows in 8, 12:
        table = pa.table({"x": range(rows)})
        dgr.from_arrow(table, npartitions=4, device="cpu").to_parquet("/ftp-out", overwrite=True, filesystem=filesystem)
        assert dgr.read_table("/ftp-out", filesystem=filesystem, device="cpu").to_arrow() == table


def test_threads_write_single_files_over_one_ftp_connection():
    filesystem, table = LikeFtp(), dgr.Table.from_arrow(pa.table({"x": [1, 2]}), "cpu")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: table.to_parquet(f"/{name}.parquet", filesystem=filesystem), "abcd"))
    assert len(dgr.read_table("/*.parquet", filesystem=filesystem, device="cpu")) == 8
