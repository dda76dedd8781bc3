"""A column as a tree of Arrow fields, with the levels that say how to build it from its leaves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from dgpuread.parquet.format import Physical


@dataclass(frozen=True)
class Leaf:
    """One column of the file, as its chunks store it."""

    index: int  # among a row group's chunks
    name: str  # the dotted path
    physical: Physical
    type_length: int  # of a FIXED_LEN_BYTE_ARRAY
    always_compressed: bool = False  # early Arrow compressed the V2 pages that it marked as not compressed


@dataclass(frozen=True)
class Node:
    """A field and what lies under it: a struct's fields, a list's item, a map's struct of key and value, or a leaf.

    A value is not null where the definition level reaches `definition`, and a list has an item where it passes it.
    `repetition` counts the lists above this node. For a leaf, these two are the column's highest levels.
    """

    field: pa.Field
    definition: int
    repetition: int
    children: tuple[Node, ...] = ()
    leaf: Leaf | None = None

    def leaves(self) -> Iterator[Node]:
        """The nodes that have a `leaf`, depth first."""
        if self.leaf:
            yield self
        for child in self.children:
            yield from child.leaves()
