from collections.abc import Sequence
from typing import Any

import numpy as np

from dgpuread.errors import CorruptFileError

STATUS: np.dtype

def changed(name: str) -> CorruptFileError: ...

class SourceTable:
    def __init__(
        self, places: list[str | int | None], sizes: np.ndarray, versions: list[Any], names: Sequence[str]
    ) -> None: ...

class Threads:
    count: int
    staging_buffers: int
    staging_bytes: int
    def __init__(self, count: int, staging_buffers: int, staging_bytes: int) -> None: ...
    def stat(self, paths: list[str]) -> np.ndarray: ...
    def read(self, table: SourceTable, ranges: np.ndarray, output: np.ndarray) -> None: ...

class Transfer:
    def __init__(
        self, threads: Threads, table: SourceTable, ranges: np.ndarray, output: int, calls: np.ndarray, owners: object
    ) -> None: ...
    def start(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...
