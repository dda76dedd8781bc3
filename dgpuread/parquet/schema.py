"""A file's schema as trees of Nodes. pyarrow says which Arrow types they have; the levels are worked out here."""

from __future__ import annotations

import base64
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dgpuread.errors import CorruptFileError, SchemaError, UnsupportedError
from dgpuread.parquet import compact
from dgpuread.parquet.compact import BINARY, I32, I64, LIST
from dgpuread.parquet.format import Physical, Repetition
from dgpuread.parquet.runs import firsts
from dgpuread.parquet.thrift import ABSENT, Binary, Choice, Field, Message, Rows, bytes_of, changes
from dgpuread.parquet.tree import Leaf, Node

MAX_DEPTH = 99  # groups and the leaf below the root, of which a list takes two. Levels then fit in a byte
MAX_FIXED_BYTES = 1 << 24  # of one fixed-length value, which a null takes too

_INTERVAL = 21  # the one converted type that has no order
_LAST_ORDERED_TYPE = 15  # FLOAT16. Later logical types have no order, or none that is known here
_KNOWN_ORDERS = (1, 2)  # the type's own, and IEEE 754's total order
_PARTS = ("elements", "metadata", "writer", "orders")  # the fields of a footer that a FileSchema is made from

_ELEMENT: Field = {
    1: "type",
    2: "length",
    3: "repetition",
    4: Binary("name"),
    5: "children",
    6: "converted",
    10: Choice("as"),
}
_SCHEMA = Message("the schema", {2: Rows("elements", _ELEMENT), 7: Rows("orders", Choice("order"))})


@dataclass(slots=True)
class _Element:
    name: str
    repetition: int
    leaf: Leaf | None = None
    children: list[_Element] = field(default_factory=list)


class FileSchema:
    """What files share when they store the same columns in the same way. `name` is the first such file."""

    def __init__(self, name: str, parts: Sequence[bytes], created_by: str, by_spark: bool) -> None:
        self.name, self.created_by = name, created_by
        self.int96_unit = "us" if by_spark else "ns"
        self.leaves: list[Leaf] = []
        self.footer = _footer_without_rows(*parts)
        self._nodes: dict[tuple[tuple[int, ...], str], list[Node]] = {}
        data = np.frombuffer(self.footer, np.uint8)
        tables = _SCHEMA.parse(data, np.zeros(1), np.full(1, len(data)), lambda _: name)
        self._orders = tables["orders"]["order"]
        self._sortable: list[bool] = []
        self._roots = self._build_tree(tables["elements"].tolist())
        self.names = [root.name for root in self._roots]

    def _damaged(self, cause: object) -> CorruptFileError:
        return CorruptFileError(f"{self.name}: the schema is not valid: {cause}")

    def _build_tree(self, rows: list[tuple[int, ...]]) -> list[_Element]:
        """The root's children, from the elements in depth-first order."""
        remaining, always_compressed = iter(rows), self.written_before("parquet-cpp", (2, 0, 0))

        def read(prefix: str, depth: int) -> _Element:
            if (row := next(remaining, None)) is None:
                raise self._damaged("a group lacks some of its fields")
            physical, length, repetition, at, size, children, converted, logical = row
            try:
                element = _Element(self.footer[at : at + size].decode(), repetition)
            except UnicodeDecodeError:
                raise self._damaged("a column's name is not UTF-8") from None
            path = prefix + element.name
            if depth > MAX_DEPTH:
                raise UnsupportedError(f"{self.name}: the schema nests deeper than the limit of {MAX_DEPTH}")
            if depth and not ABSENT <= repetition <= Repetition.REPEATED:
                raise self._damaged(f"column {path!r} has an unknown repetition")
            if children > 0 or physical == ABSENT or not depth:
                element.children = [read(f"{path}." if depth else "", depth + 1) for _ in range(children)]
                return element
            fixed = physical == Physical.FIXED_LEN_BYTE_ARRAY
            if not 0 <= physical <= Physical.FIXED_LEN_BYTE_ARRAY or (fixed and not 0 < length <= MAX_FIXED_BYTES):
                raise self._damaged(
                    f"column {path!r} has an unknown type, or a length outside 1 to {MAX_FIXED_BYTES:,}"
                )
            element.leaf = Leaf(len(self.leaves), path, Physical(physical), length * fixed, always_compressed)
            self.leaves.append(element.leaf)
            self._sortable.append(
                converted != _INTERVAL and logical <= _LAST_ORDERED_TYPE and physical != Physical.INT96
            )
            return element

        return read("", 0).children

    def written_before(self, writer: str, version: tuple[int, ...]) -> bool:
        """Whether the writer (a regular expression) at an earlier version made the file, or at one not stated."""
        match = re.match(rf"{writer}(?:$| version (?:(\d{{1,9}})\.(\d{{1,9}})\.(\d{{1,9}}))?)", self.created_by)
        return match is not None and tuple(map(int, match.groups("0"))) < version

    def is_sortable(self, leaf: Leaf) -> bool:
        """Whether this leaf's values have an order that is known here."""
        return self._sortable[leaf.index]

    def declares_order(self, leaf: Leaf) -> bool:
        """Whether the file says that the leaf's bounds follow that order."""
        return len(self._orders) == len(self.leaves) and self._orders[leaf.index] in _KNOWN_ORDERS

    @cached_property
    def metadata(self) -> dict[bytes, bytes] | None:
        self.nodes(())
        return self._metadata

    @cached_property
    def _positions(self) -> dict[str, int | None]:
        """Of each top-level name; None for one that is there twice."""
        positions: dict[str, int | None] = {}
        for position, name in enumerate(self.names):
            positions[name] = None if name in positions else position
        return positions

    def dictionary_leaves(self, read_dictionary: Collection[str]) -> list[int]:
        """The string and binary leaves that have one of these dotted paths."""
        wanted = set(read_dictionary)
        return [leaf.index for leaf in self.leaves if leaf.name in wanted and leaf.physical == Physical.BYTE_ARRAY]

    def nodes(
        self, columns: Sequence[str] | None = None, read_dictionary: Collection[str] = (), int96_unit: str | None = None
    ) -> list[Node]:
        """A Node for each column. "a.b" is the field b of the struct a: it is named b, and is null where a is.

        A Node with no leaves is a struct of nothing, for which the file stores nothing. It reads as nulls.
        """
        key = (tuple(self.dictionary_leaves(read_dictionary)) if read_dictionary else (), int96_unit or self.int96_unit)
        if key not in self._nodes:
            self._nodes[key] = self._derive(*key)
        nodes = self._nodes[key]
        if columns is not None:
            nodes = [self._select(nodes, column) for column in columns]
        for node in nodes:
            if _has_empty_struct(node) and any(node.leaves()):
                raise UnsupportedError(f"{self.name}: column {node.field.name!r} has a struct with no fields")
        return list(nodes)

    def path(self, column: str) -> tuple[str, ...] | None:
        """The names from the top down to a column, or None if the file lacks it."""
        if column in self._positions:
            return (column,)
        top, *below = column.split(".")
        if top not in self._positions:
            return None
        return (top, *below) if _descend(self.nodes([top])[0], below) else None

    def _select(self, nodes: list[Node], column: str) -> Node:
        top, *below = [column] if column in self._positions else column.split(".")
        if top in self._positions:
            if (position := self._positions[top]) is None:
                raise SchemaError(f"{self.name}: more than one column is named {top!r}")
            if node := _descend(nodes[position], below):
                return node
        raise SchemaError(f"{self.name}: there is no column {column!r}")

    def _derive(self, read_dictionary: tuple[int, ...], int96_unit: str) -> list[Node]:
        file = pa.BufferReader(compact.as_file(self.footer))
        try:
            reader = pq.ParquetReader()
            reader.open(
                file,
                read_dictionary=read_dictionary,
                coerce_int96_timestamp_unit=int96_unit,
                arrow_extensions_enabled=True,
            )
            schema = reader.schema_arrow
            self._metadata = schema.metadata
            return [_node(root, arrow, 0, 0) for root, arrow in zip(self._roots, schema, strict=True)]
        except pa.ArrowNotImplementedError as error:
            raise UnsupportedError(f"{self.name}: pyarrow has no type for one of the columns: {error}") from None
        except (pa.ArrowException, OSError, ValueError, IndexError) as error:
            raise self._damaged(error) from None


def _footer_without_rows(elements: bytes, metadata: bytes, writer: bytes, orders: bytes) -> bytes:
    """A FileMetaData of these encoded fields, with version 1 and no row groups."""
    fields: list[tuple[int, int, int | bytes]] = [(1, I32, 1), (3, I64, 0), (4, LIST, compact.NO_STRUCTS)]
    given = [(2, LIST, elements), (5, LIST, metadata), (6, BINARY, writer), (7, LIST, orders)]
    return compact.struct(*(compact.field(*each) for each in (*fields, *given) if each[2] != b""))


def _node(element: _Element, arrow: pa.Field, definition: int, repetition: int) -> Node:
    """An element's Node, given the levels of its parent."""
    if element.repetition == Repetition.REPEATED:  # with no list around it, it is a list of itself
        item = _value(element, _item_field(arrow), definition + 1, repetition + 1)
        return Node(arrow, definition, repetition, (item,))
    return _value(element, arrow, definition + (element.repetition == Repetition.OPTIONAL), repetition)


def _value(element: _Element, arrow: pa.Field, definition: int, repetition: int) -> Node:
    """The Node for one occurrence of an element, given its own levels."""
    kind = _storage(arrow)
    if element.leaf:
        if kind.num_fields:
            raise ValueError(f"column {element.leaf.name!r} cannot have the type {kind}")
        return Node(arrow, definition, repetition, (), element.leaf)
    if pa.types.is_struct(kind):
        pairs = zip(element.children, kind, strict=True)
        return Node(arrow, definition, repetition, tuple(_node(*pair, definition, repetition) for pair in pairs))
    (repeated,), item = element.children, _item_field(arrow)
    if _only_wraps_item(repeated, element.name, item.name):
        return Node(arrow, definition, repetition, (_node(repeated.children[0], item, definition + 1, repetition + 1),))
    return Node(arrow, definition, repetition, (_value(repeated, item, definition + 1, repetition + 1),))


def _only_wraps_item(repeated: _Element, list_name: str, item_name: str) -> bool:
    """Whether a list has three levels. In the older shapes, the repeated element is itself the item."""
    if len(repeated.children) != 1:
        return False
    inner = repeated.children[0]
    if (inner.name == item_name) != (repeated.name == item_name):  # pyarrow names the item after the one it took
        return inner.name == item_name
    return inner.repetition != Repetition.REPEATED and repeated.name not in ("array", f"{list_name}_tuple")


def _storage(arrow: pa.Field) -> pa.DataType:
    return getattr(arrow.type, "storage_type", arrow.type)


def _item_field(arrow: pa.Field) -> pa.Field:
    return _storage(arrow).field(0)


def _has_empty_struct(node: Node) -> bool:
    return not node.leaf and (not node.children or any(map(_has_empty_struct, node.children)))


def _descend(node: Node, names: Sequence[str]) -> Node | None:
    for name in names:
        if not pa.types.is_struct(node.field.type) or (index := node.field.type.get_field_index(name)) < 0:
            return None
        node = node.children[index]
    return replace(node, field=node.field.with_nullable(node.definition > 0)) if names else node


def distinct_schemas(
    data: np.ndarray, footers: np.ndarray, pairs: np.ndarray, names: Sequence[str]
) -> tuple[list[FileSchema], np.ndarray]:
    """The schemas of these parsed footers, and which each has. Metadata that has no bearing on types may differ."""
    starts_run = np.logical_or.reduce([changes(data, footers, part) for part in _PARTS])
    first_pair = firsts(footers["pairs"])
    schemas: list[FileSchema] = []
    known: dict[tuple[object, ...], int] = {}
    runs = []
    for file in np.flatnonzero(starts_run).tolist():
        footer = footers[file]
        elements, _, writer, orders = parts = [bytes_of(data, footer, part) for part in _PARTS]
        own = pairs[first_pair[file] : first_pair[file] + footer["pairs"]]
        metadata = {bytes_of(data, pair, "key"): pair for pair in own}
        by_spark = any(key.startswith(b"org.apache.spark.") for key in metadata)
        stored = metadata.get(b"ARROW:schema")
        key = (elements, writer, orders, by_spark, None if stored is None else _types(bytes_of(data, stored, "value")))
        if key not in known:
            known[key] = len(schemas)
            created_by = bytes_of(data, footer, "created_by").decode(errors="replace")
            schemas.append(FileSchema(names[file], parts, created_by, by_spark))
        runs.append(known[key])
    return schemas, np.array(runs, np.int64)[np.cumsum(starts_run) - 1]


def _types(stored: bytes) -> bytes:
    """A stored Arrow schema without its metadata, in which pandas notes each file's row count."""
    try:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))).remove_metadata().serialize().to_pybytes()
    except (pa.ArrowException, OSError, ValueError):
        return stored  # deriving the types reports it
