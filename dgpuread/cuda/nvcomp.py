"""nvCOMP's batched decompression, versions 5.3 and 6, when its optional package is installed."""

from __future__ import annotations

import ctypes
import functools
import importlib
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from dgpuread.cuda import driver
from dgpuread.cuda.memory import empty, zeros
from dgpuread.cuda.transfer import download_all, upload
from dgpuread.errors import DeviceError


class _Options(ctypes.Structure):
    """Every codec's options are 64 bytes, passed by value, and zeros are the defaults."""

    _fields_ = (("bytes", ctypes.c_char * 64),)


@functools.cache
def _library() -> Any:
    try:
        return importlib.import_module("nvidia.libnvcomp").load_library()
    except ImportError:
        return None


def available() -> bool:
    return _library() is not None


def _call(function: Any, *args: Any) -> None:
    if status := function(*[c_void_p(arg) if type(arg) is int else arg for arg in args]):
        raise DeviceError(f"{function.__name__} failed with status {status}")


def _scratch_bytes(codec: str, sizes: np.ndarray) -> int:
    name, result = f"nvcompBatched{codec}DecompressGetTempSize", c_size_t()
    arguments = (len(sizes), int(sizes.max()), _Options(), byref(result), int(sizes.sum()))
    if hasattr(_library(), name):
        _call(getattr(_library(), name), *arguments, driver.STREAM)
    else:  # before version 6
        _call(getattr(_library(), f"{name}Async"), *arguments)
    return result.value


def decompress(
    codec: str, inputs: np.ndarray, input_sizes: np.ndarray, outputs: np.ndarray, output_sizes: np.ndarray
) -> np.ndarray:
    """Expand "Zstd", "Gzip" or "Snappy" streams between these device addresses. Returns which of them failed."""
    count = len(inputs)
    table = upload(np.array([inputs, input_sizes, output_sizes, outputs], np.uint64))
    sources, sizes, room, targets = (table.ptr + 8 * count * row for row in range(4))
    produced, statuses, scratch = zeros(8 * count), zeros(4 * count), empty(_scratch_bytes(codec, output_sizes))
    _call(
        getattr(_library(), f"nvcompBatched{codec}DecompressAsync"),
        *(sources, sizes, room, produced.ptr, count, scratch.ptr, scratch.nbytes, targets),
        *(_Options(), statuses.ptr, driver.STREAM),
    )
    driver.synchronize(long=True)
    produced_sizes, codes = download_all([produced, statuses])
    return (codes.view(np.int32) != 0) | (produced_sizes.view(np.uint64) != output_sizes)
