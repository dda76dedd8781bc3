"""Puts the groups of one partition in the order of their keys. Ordered categories keep their own order."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.ops.rows.dictionary import decode_dictionary
from dgpuread.ops.rows.gather import take
from dgpuread.ops.sort.keys import comparable
from dgpuread.ops.sort.sort import sort_order
from dgpuread.table.column import AnyColumn, DeviceColumn
from dgpuread.table.dispatch import or_on_cpu
from dgpuread.table.table import Table
from dgpuread.table.types import has_ordered_categories


def _positions_on_cpu(column: pa.ChunkedArray) -> pa.ChunkedArray:
    categories = pa.chunked_array([chunk.dictionary for chunk in column.chunks], column.type.value_type)
    return pc.index_in(comparable(column), comparable(categories), skip_nulls=True)


@or_on_cpu(_positions_on_cpu)
def _positions(column: DeviceColumn) -> AnyColumn:
    """Returns where each value stands among the categories. A dictionary entry may itself be null."""
    values = decode_dictionary(column) if column.children[0].validity else column
    return DeviceColumn(pa.int32(), column.length, values.validity, column.data)


def in_key_order(groups: Table, keys: Sequence[str]) -> Table:
    """Where the input partitions had different categories, those of an earlier partition come first."""
    columns = {key: groups[key].data for key in keys}
    columns |= {key: _positions(column) for key, column in columns.items() if has_ordered_categories(column.type)}
    return take(groups, sort_order(Table.from_columns(columns), keys))
