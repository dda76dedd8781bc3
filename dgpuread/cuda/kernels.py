"""Modules of kernels, compiled on first use and launched on the calling thread's stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from dgpuread.cuda import compiler, driver, profile
from dgpuread.cuda.declarations import PACKAGE, Declarations, expand_includes
from dgpuread.cuda.memory import Buffer

Argument = Buffer | int | float | np.integer | np.ndarray | None


def blocks_for(items: int, per_block: int) -> int:
    return -(-int(items) // per_block)


class Module:
    """The kernels of one `.cu` file, named from the package's root, or of generated `source`."""

    def __init__(self, name: str, source: str | None = None) -> None:
        self.name = name
        self._text = source
        self._handle = 0
        self._kernels: dict[str, int] = {}
        self._loading = threading.Lock()

    @functools.cached_property
    def source(self) -> str:
        return expand_includes(Path(PACKAGE, self.name).read_text() if self._text is None else self._text, self.name)

    @functools.cached_property
    def _declarations(self) -> Declarations:
        return Declarations(self.source)

    def constant(self, name: str) -> int:
        """A `constexpr` integer or an enum member of the source."""
        return self._declarations.constant(name)

    def struct(self, name: str) -> np.dtype:
        """A struct of the source, as a NumPy record type."""
        return self._declarations.struct(name)

    def load(self) -> int:
        """Compile the module, or take it from the cache, and load it. The first launch does this."""
        with self._loading:
            if not self._handle:
                driver.bind()
                self._handle = driver.query("cuModuleLoadData", compiler.image(self.name, self.source))
        return self._handle

    def launch(self, kernel: str, blocks: int | tuple[int, int], threads: int, *arguments: Argument) -> None:
        """Queue `kernel` on this thread's stream. With no blocks, do nothing.

        A Buffer is passed as its address, None as a null pointer, an integer as any integer type or a pointer,
        a float as a double, and a NumPy array by value, which is how a struct is passed.
        """
        across, down = blocks if isinstance(blocks, tuple) else (blocks, 1)
        if not across or not down:
            return
        if kernel not in self._kernels:
            self._kernels[kernel] = driver.query("cuModuleGetFunction", self.load(), kernel.encode())
        values = (ctypes.c_uint64 * len(arguments))()
        base = ctypes.addressof(values)
        addresses = (ctypes.c_uint64 * len(arguments))(*range(base, base + 8 * len(arguments), 8))
        for position, argument in enumerate(arguments):
            if isinstance(argument, Buffer):
                values[position] = argument.ptr
            elif isinstance(argument, np.ndarray):
                addresses[position] = argument.ctypes.data
            elif isinstance(argument, float):
                struct.pack_into("d", values, 8 * position, argument)
            elif argument is not None:
                values[position] = int(argument)
        grid, block = (int(across), int(down), 1), (threads, 1, 1)
        with profile.timed(f"{self.name} {kernel}") if profile.ENABLED else nullcontext():
            driver.call("cuLaunchKernel", self._kernels[kernel], *grid, *block, 0, driver.STREAM, addresses, None)
