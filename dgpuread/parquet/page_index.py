"""The page index: where each data page of a chunk lies, and bounds on its values.

`data` holds the indexes of `chunks` back to back, of these `sizes`. A size of 0 stands for a chunk that has none.
An index that does not fit its chunk counts as none: Impala, for one, lists empty pages at offset -1.
"""

from __future__ import annotations

import numpy as np

from dgpuread.parquet.footer import Footers
from dgpuread.parquet.runs import firsts, positions
from dgpuread.parquet.statistics import Bounds, make_bounds
from dgpuread.parquet.thrift import ABSENT, Binary, Message, Rows
from dgpuread.parquet.tree import Node

PAGE = np.dtype([(name, "i8") for name in ("start", "size", "first_row", "rows")])

_OFFSET_INDEX = Message("an offset index", {1: Rows("pages", {1: "start", 2: "size", 3: "first_row"})})
_COLUMN_INDEX = Message(
    "a column index",
    {
        1: Rows("null_pages", "flag"),
        2: Rows("min", Binary("value")),
        3: Rows("max", Binary("value")),
        5: Rows("nulls", "count"),
    },
)
_PAGE_BOUNDS = np.dtype([(name, "i8") for name in ("min_at", "min_size", "max_at", "max_size")])


def page_locations(
    footers: Footers, chunks: np.ndarray, data: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The data pages of all these chunks as PAGE, and how many each chunk has.

    What lies before a chunk's first data page is its dictionary page.
    """
    present = np.flatnonzero((sizes > 0) & (footers.rows_of(chunks) > 0))
    tables = footers.parse_ranges(_OFFSET_INDEX, chunks, data, sizes, present)
    counts = np.zeros(len(chunks), np.int64)
    counts[present] = tables["message"]["pages"]
    pages = np.empty(len(tables["pages"]), PAGE)
    for name in ("start", "size", "first_row"):
        pages[name] = tables["pages"][name]

    listed, first = chunks[counts > 0], firsts(counts)[counts > 0]
    last = first + counts[counts > 0] - 1
    next_row, next_start = np.roll(pages["first_row"], -1), np.roll(pages["start"], -1)
    next_row[last] = footers.rows_of(listed)
    next_start[last] = footers.chunks["start"][listed] + footers.chunks["size"][listed]
    pages["rows"] = next_row - pages["first_row"]
    faulty = (next_row < pages["first_row"]) | (next_start < pages["start"])
    faulty |= (pages["size"] <= 0) | (pages["size"] > next_start - pages["start"])
    faulty[first] |= (pages["first_row"][first] != 0) | (pages["start"][first] < footers.chunks["start"][listed])
    owner = np.repeat(np.arange(len(chunks)), counts)
    counts[owner[faulty]] = 0
    return pages.compress(counts[owner] > 0), counts


def page_bounds(
    footers: Footers, chunks: np.ndarray, node: Node, data: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> Bounds:
    """The Bounds of the pages that `page_locations` counted, for one leaf in files that share a FileSchema."""
    present = np.flatnonzero((sizes > 0) & (counts > 0))
    tables = footers.parse_ranges(_COLUMN_INDEX, chunks, data, sizes, present)
    indexes, expected = tables["message"], counts[present]
    complete = np.all([indexes[name] == expected for name in ("null_pages", "min", "max")], axis=0)
    counted = indexes["nulls"] == expected
    counted &= complete

    def items(name: str, chosen: np.ndarray) -> np.ndarray:
        return tables[name].compress(np.repeat(chosen, indexes[name]))

    pages, with_count = (positions(firsts(counts)[present[chosen]], expected[chosen]) for chosen in (complete, counted))
    total = counts.sum()
    found, usable, all_null = np.zeros(total, _PAGE_BOUNDS), np.zeros(total, bool), np.zeros(total, bool)
    for end in ("min", "max"):
        values = items(end, complete)
        found[f"{end}_at"][pages], found[f"{end}_size"][pages] = values["value_at"], values["value_size"]
    all_null[pages] = items("null_pages", complete)["flag"] == 1
    usable[pages] = ~all_null[pages]
    nulls = np.full(total, ABSENT)
    nulls[with_count] = items("nulls", counted)["count"]
    # With statistics switched off, parquet-mr has marked every page as null, with a count of -1.
    all_null[with_count] &= nulls[with_count] > 0
    return make_bounds(footers, chunks, node, data, found, usable, nulls == 0, all_null)
