import ctypes

import pytest

from dgpuread.io import fetch, threads
from dgpuread.io.native import Threads

ARGUMENTS = {"cuEventSynchronize": 1, "cuStreamWaitEvent": 3, "cuMemcpyAsync": 4, "cuMemcpyBatchAsync_v2": 8}
_callbacks = []  # never freed: a thread may keep a function's address for as long as it lives


@pytest.fixture
def use_threads(monkeypatch):
    """A function that gives this test I/O threads of its own."""

    def use(count, slots=2, slot_bytes=1 << 20):
        monkeypatch.setattr(threads, "_current", [Threads(count, slots, slot_bytes)])

    return use


@pytest.fixture
def intercept(monkeypatch, use_threads):
    """A function that sends fetches' calls of a driver function to `stand_in(real, *arguments)`, or takes it away."""
    calls = fetch.driver_calls().copy()
    monkeypatch.setattr(fetch, "driver_calls", lambda: calls)
    use_threads(4)

    def replace(name, stand_in):
        place = fetch.DRIVER_FUNCTIONS.index(name) - len(fetch.DRIVER_FUNCTIONS)
        if stand_in is None:
            calls[place] = 0
            return
        if not calls[place]:
            pytest.skip(f"this driver has no {name}")
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * ARGUMENTS[name])
        real = signature(int(calls[place]))
        _callbacks.append(signature(lambda *arguments: stand_in(real, *arguments)))
        calls[place] = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value

    return replace
