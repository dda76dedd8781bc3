"""Lets threads share a file system that does all its work through one connection or one open file."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

SERIAL_PROTOCOLS = ("ftp", "sftp", "tar", "libarchive")

# One lock serves them all, because a cache or an archive may share its connection with another file system.
_calls = threading.RLock()


@dataclass(frozen=True)
class Serialized:
    """Stands for a file system, or for a file that it opened. Calls to its methods run one at a time."""

    _wrapped: Any

    def __reduce__(self) -> tuple:
        return Serialized, (self._wrapped,)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._wrapped, name)
        if not callable(member):
            return member

        def locked(*arguments: Any, **options: Any) -> Any:
            with _calls:
                result = member(*arguments, **options)
            return Serialized(result) if name == "open" else result

        return locked

    def __enter__(self) -> Serialized:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
