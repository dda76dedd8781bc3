"""A column in device memory."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from dgpuread.cuda import Buffer


class Layout(enum.Enum):
    """Which of a column's buffers and children hold its values."""

    FIXED = enum.auto()  # data: `item_width` bytes a row. A boolean is a byte, 0 or 1
    BYTES = enum.auto()  # offsets into data: strings and binary
    LIST = enum.auto()  # offsets into the one child: every kind of list, and maps, whose child is a struct
    STRUCT = enum.auto()  # a child for each field, as long as the column
    DICTIONARY = enum.auto()  # data: int32 codes into the one child. A null row's code is not to be followed


@dataclass(frozen=True, eq=False)
class DeviceColumn:
    """Arrow's layout with fewer cases. `type` is what `to_arrow` gives, and the buffers never change.

    Offsets are `length + 1` int64 values, from 0 to the size of what they index. The validity bitmap is whole 32-bit
    words, whose bits past the last row mean nothing, and is None only when there are no nulls. A null row's value is
    initialised and means nothing. The null type is a byte a row under a bitmap of zeros.
    """

    type: pa.DataType
    length: int
    validity: Buffer | None = None
    data: Buffer | None = None
    offsets: Buffer | None = None
    children: tuple[DeviceColumn, ...] = ()

    def __len__(self) -> int:
        return self.length

    @functools.cached_property
    def layout(self) -> Layout:
        return layout_of(self.type)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def buffers(self) -> Iterator[Buffer]:
        """The buffers that are present, and then the children's."""
        yield from (buffer for buffer in (self.validity, self.data, self.offsets) if buffer is not None)
        for child in self.children:
            yield from child.buffers()


AnyColumn = DeviceColumn | pa.ChunkedArray

_BYTES_TYPES = frozenset(
    kind().id for kind in (pa.string, pa.large_string, pa.string_view, pa.binary, pa.large_binary, pa.binary_view)
)


def storage_type(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def layout_of(kind: pa.DataType) -> Layout:
    kind = storage_type(kind)
    if kind.id in _BYTES_TYPES:
        return Layout.BYTES
    if pa.types.is_struct(kind):
        return Layout.STRUCT
    if pa.types.is_dictionary(kind):
        return Layout.DICTIONARY
    return Layout.LIST if kind.num_fields else Layout.FIXED


def child_types(kind: pa.DataType) -> list[pa.DataType]:
    kind = storage_type(kind)
    return [kind.value_type] if pa.types.is_dictionary(kind) else [kind.field(i).type for i in range(kind.num_fields)]


def item_width(kind: pa.DataType) -> int:
    """Bytes a row in `data`, for the FIXED and DICTIONARY layouts. A decimal takes 8, 16 or 32, by its precision."""
    kind = storage_type(kind)
    if pa.types.is_decimal(kind):
        return 8 if kind.precision <= 18 else 16 if kind.precision <= 38 else 32
    if pa.types.is_dictionary(kind):
        return 4
    return 1 if pa.types.is_boolean(kind) or pa.types.is_null(kind) else kind.byte_width


def bitmap_bytes(rows: int) -> int:
    return -(-int(rows) // 32) * 4


def address(buffer: Buffer | None) -> int:
    """What a struct's pointer field holds for `buffer`."""
    return 0 if buffer is None else buffer.ptr
