"""Lets the scan tasks of a process start one at a time, and the longest first.

A scan does a few milliseconds of Python before its first copy to the GPU. Scans that start together share the GIL, so
none of them would copy anything until all were ready. In turn, each one's copies run while the next one prepares.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

MAX_WAIT_SECONDS = 0.02  # a scan that takes longer to start is waiting for a disk or the compiler, not for the GIL
GIVE_WAY_SECONDS = 0.001

T = TypeVar("T")

_turn = threading.Lock()
_thread = threading.local()


def giving_way(piece: T) -> T:
    """Returns `piece` once a longer scan that Dask handed out at the same time has had the chance to take the turn.

    A priority among the scans that wait would not do. The first one to arrive finds the turn free, and the next few
    take all the places for running tasks, so that the longest could not even begin to wait.
    """
    time.sleep(GIVE_WAY_SECONDS)
    return piece


@contextmanager
def turn_to_start() -> Iterator[None]:
    """Waits for this thread's turn, which lasts until `end_turn` or the end of the block."""
    _thread.has_turn = _turn.acquire(timeout=MAX_WAIT_SECONDS)
    try:
        yield
    finally:
        end_turn()


def end_turn() -> None:
    """Lets the next scan start, if it is this thread's turn."""
    if vars(_thread).pop("has_turn", False):
        _turn.release()
