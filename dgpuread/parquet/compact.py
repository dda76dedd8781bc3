"""Writes Thrift's compact protocol, for the footers and page headers that are made up for pyarrow."""

from __future__ import annotations

from collections.abc import Sequence

from dgpuread.parquet.format import MAGIC

FALSE, I32, I64, BINARY, LIST, STRUCT = 2, 5, 6, 8, 9, 12  # the protocol's types
NO_STRUCTS = bytes([STRUCT])  # an empty list


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(identifier: int, kind: int, value: int | bytes = b"") -> bytes:
    """A Thrift field. Put at the end of a struct, it overrides an earlier one of the same id."""
    return bytes([kind, 2 * identifier]) + (value if isinstance(value, bytes) else varint(2 * value))


def struct(*fields: bytes) -> bytes:
    return b"".join(fields) + b"\0"


def listed(items: Sequence[bytes], kind: int = STRUCT) -> bytes:
    return bytes([0xF0 | kind]) + varint(len(items)) + b"".join(items)


def as_file(footer: bytes) -> bytes:
    """A Parquet file that holds only this footer."""
    return MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC
