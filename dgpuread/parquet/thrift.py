"""Parses many Thrift messages at once into flat tables, given a declaration of the fields that are wanted.

A struct is declared as a dict from field id to a field. A field is a column's name, for an integer or a boolean; a
dict, for a struct whose fields join the same row; or one of the classes below. What is absent reads as ABSENT.

For example, Message("a footer", {3: "rows", 4: Rows("groups", {3: "rows"})}) gives two tables. "message" has a row for
each footer, with the columns rows and groups, which is a count. "groups" has a row for each row group of any footer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dgpuread.errors import CorruptFileError
from dgpuread.parquet import _thrift
from dgpuread.parquet._thrift import Opcode

ABSENT = -1


@dataclass(frozen=True)
class _Named:
    name: str


class Binary(_Named):
    """Where a string lies in the data, as the columns NAME_at and NAME_size. Both are 0 if it is absent."""


@dataclass(frozen=True)
class Raw(_Named):
    """Like Binary, for the encoded bytes of any value. `inner` reads that value too."""

    inner: Field = None


class Choice(_Named):
    """The id of the field that a union has set."""


class Bits(_Named):
    """A list of small integers, as a mask."""


@dataclass(frozen=True)
class Rows(_Named):
    """A list. Its items are the next rows of the table NAME, and the column NAME counts them."""

    item: Field


@dataclass(frozen=True)
class Chain(_Named):
    """Like Rows, for structs that are each followed by as many bytes as their column `body` says.

    Page headers are such a chain. It must be the whole message and hold no Rows. It ends, with no error, at the first
    struct that is cut off or damaged.
    """

    item: Field
    body: str


Field = str | dict[int, "Field"] | Binary | Raw | Choice | Bits | Rows | Chain | None


class Message:
    """A declared struct. The table "message" has a row for each one parsed, which lies at message_at, message_size."""

    def __init__(self, title: str, fields: dict[int, Field] | Chain) -> None:
        self._title = title
        self._blanks: dict[str, dict[str, int]] = {"message": {}}
        self._instructions: list[tuple[int, int, int, int]] = []
        self._compile([fields if isinstance(fields, Chain) else Raw("message", fields)], "message")
        self._program = np.array(self._instructions, np.int32)
        self._rows = [list(blank.values()) for blank in self._blanks.values()]
        self._dtypes = [np.dtype([(column, "i8") for column in blank]) for blank in self._blanks.values()]

    def parse(
        self, data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, file_name: Callable[[int], str]
    ) -> dict[str, np.ndarray]:
        """Returns a structured array for each table, by name. A message may be shorter than the size given for it."""
        try:
            tables = _thrift.run(self._program, self._rows, data, _dense(starts), _dense(sizes))
        except _thrift.Malformed as error:
            index, reason = error.args
            raise CorruptFileError(f"{file_name(index)}: {self._title} is damaged: {reason}") from None
        return {name: cells.view(dtype) for name, cells, dtype in zip(self._blanks, tables, self._dtypes, strict=True)}

    def parse_one(self, data: np.ndarray, file_name: str) -> dict[str, np.ndarray]:
        """Like `parse`, for data that holds a single message."""
        return self.parse(data, np.zeros(1), np.full(1, len(data)), lambda _: file_name)

    def _compile(self, fields: list[Field], table: str) -> int:
        first = len(self._instructions)
        self._instructions += [(Opcode.SKIP, 0, 0, 0)] * len(fields)
        for index, field in enumerate(fields, first):
            if field is not None:
                self._instructions[index] = self._instruction(field, table)
        return first

    def _instruction(self, field: Field, table: str) -> tuple[int, int, int, int]:
        blank = self._blanks[table]
        column = len(blank)
        match field:
            case dict():
                return Opcode.STRUCT, 0, self._compile([field.get(i) for i in range(_thrift.FIELD_IDS)], table), 0
            case Binary(name) | Raw(name):
                blank[f"{name}_at"] = blank[f"{name}_size"] = 0
                if isinstance(field, Raw):
                    return Opcode.RAW, column, self._compile([field.inner], table), 0
                return Opcode.BINARY, column, 0, 0
            case Rows(name, item) | Chain(name, item):
                blank[name], self._blanks[name] = 0, {}
                items = len(self._blanks) - 1
                child = self._compile([item], name)
                if isinstance(field, Chain):
                    return Opcode.CHAIN, list(self._blanks[name]).index(field.body), child, items
                return Opcode.LIST, column, child, items
            case Choice(name) | Bits(name):
                blank[name] = ABSENT
                return Opcode.UNION if isinstance(field, Choice) else Opcode.BITS, column, 0, 0
        blank[str(field)] = ABSENT
        return Opcode.INTEGER, column, 0, 0


def _dense(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64)


def bytes_of(data: np.ndarray, row: np.void, name: str) -> bytes:
    """Returns the bytes of one row's Binary or Raw field."""
    start = row[f"{name}_at"]
    return data[start : start + row[f"{name}_size"]].tobytes()


def changes(data: np.ndarray, rows: np.ndarray, name: str) -> np.ndarray:
    """Returns which rows' Binary or Raw field differs from that of the row before."""
    return _thrift.differs_from_previous(data, _dense(rows[f"{name}_at"]), _dense(rows[f"{name}_size"]))
