"""Names for the columns that an operation adds for its own use."""

from __future__ import annotations

from collections.abc import Container


def unused_name(name: str, taken: Container[str]) -> str:
    """Returns `name`, with as many underscores after it as make it differ from all that are `taken`."""
    while name in taken:
        name += "_"
    return name
