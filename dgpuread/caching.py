"""A cache for results that threads ask for at the same moment."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def locked_cache(size: int | None = None) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Like `functools.lru_cache`, which alone would let each of those threads compute a result of its own."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cached, lock = functools.lru_cache(size)(function), threading.Lock()

        @functools.wraps(function)
        def locked(*arguments: Any) -> T:
            with lock:
                return cached(*arguments)

        return locked

    return decorate
