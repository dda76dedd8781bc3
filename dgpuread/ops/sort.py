"""Stable sorts by several columns, the first rows of such an order, and ranges of it for a distributed sort.

Strings sort by their bytes and dictionaries by their values. Whichever way a column runs, NaN lies between the other
values and the nulls, and -0.0 ties with 0.0.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.ops.concat import concat
from dgpuread.ops.dispatch import or_on_cpu
from dgpuread.ops.distinct import check_flat, comparable
from dgpuread.ops.gather import take
from dgpuread.ops.table import Table
from dgpuread.table.column import AnyColumn

Ascending = bool | Sequence[bool]


def check_sort(schema: pa.Schema, by: Sequence[str], ascending: Ascending, na_position: str) -> list[bool]:
    """Refuse a sort that cannot be done, and return an ascending flag for each column."""
    if not by:
        raise ValueError("a sort needs at least one column")
    if na_position not in ("first", "last"):
        raise ValueError(f'na_position must be "first" or "last", not {na_position!r}')
    flags = [bool(flag) for flag in ascending] if np.ndim(ascending) else [bool(ascending)] * len(by)  # type: ignore
    if len(flags) != len(by):
        raise ValueError(f"ascending has {len(flags)} flags for {len(by)} columns")
    check_flat(schema, by, "sort by")
    return flags


def _order_on_cpu(
    table: Table, by: Sequence[str], ascending: Ascending = True, na_position: str = "last"
) -> pa.ChunkedArray:
    flags = check_sort(table.schema, by, ascending, na_position)
    keys = pa.table({str(position): comparable(table[name].data) for position, name in enumerate(by)})
    nulls = "at_start" if na_position == "first" else "at_end"
    orders = [(str(position), "ascending" if flag else "descending", nulls) for position, flag in enumerate(flags)]
    return pa.chunked_array([pc.sort_indices(keys, orders).cast(pa.int64())])


@or_on_cpu(_order_on_cpu)
def sort_order(table: Table, by: Sequence[str], ascending: Ascending = True, na_position: str = "last") -> AnyColumn:
    """The int64 row numbers in sorted order. Rows that tie keep their order."""
    raise NotImplementedError


def sort_table(table: Table, by: Sequence[str], ascending: Ascending = True, na_position: str = "last") -> Table:
    return take(table, sort_order(table, by, ascending, na_position))


def _top_on_cpu(
    table: Table, k: int, by: Sequence[str], ascending: Ascending = True, na_position: str = "last"
) -> Table:
    return take(table, _order_on_cpu(table, by, ascending, na_position)[: max(0, k)])


@or_on_cpu(_top_on_cpu)
def top_k(table: Table, k: int, by: Sequence[str], ascending: Ascending = True, na_position: str = "last") -> Table:
    """The first `k` rows of `sort_table`. It may be applied again to its own results, concatenated in order."""
    raise NotImplementedError


def _on(device: str, rows: np.ndarray) -> AnyColumn:
    return Table.from_arrow(pa.table({"rows": rows}), device).columns[0]


def _keys(table: Table, by: Sequence[str]) -> Table:
    return Table.from_columns({str(position): table[name].data for position, name in enumerate(by)})


def sample_keys(table: Table, by: Sequence[str], count: int = 1024) -> Table:
    """Up to `count` rows' keys for `choose_splitters`, in host memory, each with the number of rows it stands for."""
    count = min(count, table.num_rows)
    edges = np.arange(count + 1) * table.num_rows // max(1, count)
    rows = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    sample = take(_keys(table, by), _on(table.device, rows)).to_arrow()
    return Table.from_arrow(sample.append_column("weight", pa.array(np.diff(edges))), "cpu")


def choose_splitters(
    samples: Sequence[Table], parts: int, ascending: Ascending = True, na_position: str = "last"
) -> Table:
    """The keys that cut the sampled tables' rows into `parts` ranges of about one size. None if there are no rows."""
    sample = concat(samples)
    keys = sample.column_names[:-1]
    sample = sort_table(sample, keys, ascending, na_position)
    reached = np.cumsum(np.asarray(sample["weight"].data))
    rows = np.searchsorted(reached, np.arange(1, parts) * reached[-1] / parts) if len(reached) else reached
    return take(sample.select(keys), _on("cpu", rows))


def partition_by_range(
    table: Table,
    by: Sequence[str],
    splitters: Table,
    parts: int,
    ascending: Ascending = True,
    na_position: str = "last",
) -> list[Table]:
    """`parts` tables: the rows up to and including the first splitter, those up to the second, and so on.

    Rows that tie land in one part and keep their order, so sorting each range's concatenated parts is stable.
    """
    keys = concat([_keys(table, by), splitters.to_device(table.device)])
    order = np.asarray(sort_order(keys, keys.column_names, ascending, na_position))
    cuts = [-1, *np.flatnonzero(order >= table.num_rows), *[len(order)] * (parts - splitters.num_rows)]
    return [take(table, _on("cpu", order[start + 1 : stop])) for start, stop in pairwise(cuts)]
