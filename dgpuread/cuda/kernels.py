"""Modules of kernels, compiled on first use and launched on the calling thread's stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dgpuread.caching import locked_cache
from dgpuread.cuda import compiler, driver, profile
from dgpuread.cuda.declarations import Declarations, expand_includes, source_file
from dgpuread.cuda.memory import Buffer
from dgpuread.cuda.structs import check_fields, packer

Argument = Buffer | int | float | np.integer | np.ndarray | bytes | None

WARP = 32  # threads, as in common.cuh

_UNSIGNED, _DOUBLE = struct.Struct("Q").pack, struct.Struct("d").pack


def blocks_for(items: int, per_block: int) -> int:
    """How many blocks cover `items`: the quotient, rounded up."""
    return -(-int(items) // per_block)


class Module:
    """The kernels of one `.cu` file, whose `name` is its path within the package, or of generated `source`."""

    def __init__(self, name: str, source: str | None = None) -> None:
        self.name = name
        self._text = source
        self._handle = 0
        self._kernels: dict[str, int] = {}
        self._loading = threading.Lock()
        self._packer = functools.cache(lambda struct_name: packer(struct_name, self.struct(struct_name)))

    @functools.cached_property
    def source(self) -> str:
        return expand_includes(source_file(self.name) if self._text is None else self._text, self.name)

    @functools.cached_property
    def _declarations(self) -> Declarations:
        return Declarations(self.source)

    def constant(self, name: str) -> int:
        """A `constexpr` integer or an enum member of the source."""
        return self._declarations.constant(name)

    def struct(self, name: str) -> np.dtype:
        """A struct of the source, as a NumPy record type."""
        return self._declarations.struct(name)

    def pack(self, name: str, /, **fields: Any) -> bytes:
        """One struct, filled by name: `pack("Move", source=buffer, validity=None, width=8)`.

        A pointer takes a Buffer, an address or None. A nested struct takes what `pack` returned, and an array takes
        a sequence. A misspelt or missing field is a TypeError. Pass the result to `launch`, or to `join`.
        """
        return self._packer(name)(fields)

    def join(self, name: str, packed: Iterable[bytes]) -> np.ndarray:
        """An array of the structs that `pack` returned, ready to upload."""
        return np.frombuffer(bytearray().join(packed), self.struct(name))

    def array(self, name: str, count: int | tuple[int, ...], /, **fields: Any) -> np.ndarray:
        """An array of `count` structs, filled a field at a time: `array("Body", 3, source=addresses, size=64)`.

        `count` may be a shape, to which each field is broadcast. A misspelt or missing field is a TypeError.
        """
        dtype = self.struct(name)
        check_fields(name, dtype, fields)
        structs = np.zeros(count, dtype)
        for field, values in fields.items():
            structs[field] = values
        return structs

    def load(self) -> int:
        """Compile the module, or take it from the cache, and load it. The first launch does this."""
        with self._loading:
            if not self._handle:
                driver.bind()
                self._handle = driver.query("cuModuleLoadData", compiler.image(self.name, self.source))
        return self._handle

    def launch(self, kernel: str, blocks: int | tuple[int, int], threads: int, *arguments: Argument) -> None:
        """Queue `kernel` on this thread's stream. With no blocks, do nothing.

        `blocks` is the grid's width, or its width and height. A Buffer is passed as its address, and None as a null
        pointer. An integer suits a parameter of any integer or pointer type, and a float is passed as a double.
        Bytes and NumPy arrays are passed by value, which is how a struct is passed.
        """
        width, height = blocks if isinstance(blocks, tuple) else (blocks, 1)
        if not width or not height:
            return
        if kernel not in self._kernels:
            self._kernels[kernel] = driver.query("cuModuleGetFunction", self.load(), kernel.encode())
        call = ("cuLaunchKernel", self._kernels[kernel], int(width), int(height), 1, threads, 1, 1, 0, driver.STREAM)
        values = [_as_bytes(argument) for argument in arguments]
        addresses = (ctypes.c_char_p * len(values))(*values)
        if profile.ENABLED:
            with profile.timed(f"{self.name} {kernel}"):
                return driver.call(*call, addresses, None)
        driver.call(*call, addresses, None)


def launch_per_item(module: Module, kernel: str, items: int, *arguments: Argument) -> None:
    """Launch a thread for each item, in blocks of the module's `THREADS`."""
    threads = module.constant("THREADS")
    module.launch(kernel, blocks_for(items, threads), threads, *arguments)


@locked_cache()
def load_together(modules: frozenset[Module]) -> None:
    """Load the modules on a thread each. With no cached kernels, that takes a third of the time of loading in turn."""
    with ThreadPoolExecutor(len(modules)) as pool:
        list(pool.map(Module.load, modules))


def _as_bytes(argument: Any) -> bytes:
    if type(argument) is Buffer:
        return _UNSIGNED(argument.ptr)
    if type(argument) is bytes:
        return argument
    if isinstance(argument, np.ndarray):
        return argument.tobytes()
    if isinstance(argument, float):
        return _DOUBLE(argument)
    # The driver reads only as many bytes as the parameter has, which on a little-endian host are the low ones.
    return _UNSIGNED(int(argument or 0) & 0xFFFF_FFFF_FFFF_FFFF)
