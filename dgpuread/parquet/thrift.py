"""Many Thrift messages at once as flat tables, from a declaration of the fields that are wanted.

A struct is declared as a dict from field id to a field. A field is a column's name, for an integer or a boolean; a
dict, for a struct whose fields join the same row; or one of the classes below. What is absent reads as ABSENT.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dgpuread.errors import CorruptFileError
from dgpuread.parquet import _thrift
from dgpuread.parquet._thrift import Kind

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

    It makes up a whole message, holds no Rows, and ends quietly at a struct that is cut off or damaged.
    """

    item: Field
    body: str


Field = str | dict[int, "Field"] | Binary | Raw | Choice | Bits | Rows | Chain | None


class Message:
    """A declared struct. Its own table, "message", has a row for each, with its extent in message_at and _size."""

    def __init__(self, title: str, fields: dict[int, Field] | Chain) -> None:
        self._title = title
        self._blanks: dict[str, dict[str, int]] = {"message": {}}
        self._steps: list[tuple[int, int, int, int]] = []
        self._add_steps([fields if isinstance(fields, Chain) else Raw("message", fields)], "message")
        self._program = np.array(self._steps, np.int32)
        self._rows = [list(blank.values()) for blank in self._blanks.values()]
        self._dtypes = [np.dtype([(column, "i8") for column in blank]) for blank in self._blanks.values()]

    def parse(
        self, data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, file_name: Callable[[int], str]
    ) -> dict[str, np.ndarray]:
        """Structured arrays by table name. A message may end before its size does."""
        try:
            tables = _thrift.run(self._program, self._rows, data, _dense(starts), _dense(sizes))
        except _thrift.Malformed as error:
            index, reason = error.args
            raise CorruptFileError(f"{file_name(index)}: {self._title} is damaged: {reason}") from None
        return {name: cells.view(dtype) for name, cells, dtype in zip(self._blanks, tables, self._dtypes, strict=True)}

    def _add_steps(self, fields: list[Field], table: str) -> int:
        first = len(self._steps)
        self._steps += [(Kind.SKIP, 0, 0, 0)] * len(fields)
        for index, field in enumerate(fields, first):
            if field is not None:
                self._steps[index] = self._step(field, table)
        return first

    def _step(self, field: Field, table: str) -> tuple[int, int, int, int]:
        blank = self._blanks[table]
        column = len(blank)
        match field:
            case dict():
                return Kind.STRUCT, 0, self._add_steps([field.get(i) for i in range(_thrift.FIELD_IDS)], table), 0
            case Binary(name) | Raw(name):
                blank[f"{name}_at"] = blank[f"{name}_size"] = 0
                if isinstance(field, Raw):
                    return Kind.RAW, column, self._add_steps([field.inner], table), 0
                return Kind.BINARY, column, 0, 0
            case Rows(name, item) | Chain(name, item):
                blank[name], self._blanks[name] = 0, {}
                items = len(self._blanks) - 1
                child = self._add_steps([item], name)
                if isinstance(field, Chain):
                    return Kind.CHAIN, list(self._blanks[name]).index(field.body), child, items
                return Kind.LIST, column, child, items
            case Choice(name) | Bits(name):
                blank[name] = ABSENT
                return Kind.UNION if isinstance(field, Choice) else Kind.BITS, column, 0, 0
        blank[str(field)] = ABSENT
        return Kind.INTEGER, column, 0, 0


def _dense(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64)


def bytes_of(data: np.ndarray, row: np.void, name: str) -> bytes:
    """One row's Binary or Raw field."""
    start = row[f"{name}_at"]
    return data[start : start + row[f"{name}_size"]].tobytes()


def changes(data: np.ndarray, rows: np.ndarray, name: str) -> np.ndarray:
    """Which rows' Binary or Raw field differs from that of the row before."""
    return _thrift.differs_from_previous(data, _dense(rows[f"{name}_at"]), _dense(rows[f"{name}_size"]))
