"""Estimates from the footers alone: decoded sizes, distinct values, passing rows, and whether a second pass pays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.decode.leaves import OFFSET_BYTES
from dgpuread.expr.literals import raw_value
from dgpuread.parquet.projection import Projection
from dgpuread.parquet.statistics import Bounds
from dgpuread.parquet.thrift import Binary, Message
from dgpuread.parquet.tree import Node
from dgpuread.scan.catalog import Key
from dgpuread.scan.conditions import Condition, Junction, Test
from dgpuread.scan.row_groups import RowGroupSet
from dgpuread.scan.rows import Rows
from dgpuread.scan.unstored import unstored_bounds
from dgpuread.table import types
from dgpuread.table.column import Layout, item_width, layout_of

USUAL_PAGE_ROWS = 20_000  # where parquet-mr, Arrow and arrow-rs end a page
USUAL_DICTIONARY_ENTRY_BYTES = 8
SCATTERED_SHARE = 3 / 4  # of a column's range. If each row group spans more, the values count as being in no order
STRING_PREFIX_BYTES = 12  # so many bytes of a string are read as a number, to place it between two others

# A second pass costs about 6 ms, in which the GPU reads 200 MB from the page cache. Remotely it costs two round trips.
LOCAL_PASS_COST_BYTES = 200 << 20
REMOTE_PASS_COST_BYTES = 8 << 20
ALWAYS_WORTH_SKIPPING_SHARE = 0.5  # of the payload, whatever its size, since the file may not be cached
# The share of pages that a second pass is expected to skip when the footers cannot tell. A needless second pass then
# costs no more than this share of the read.
DEFAULT_SKIPPED_SHARE = 0.05

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_LIMITS = ("lt", "le", "gt", "ge")
_STRING_SIZES = Message("the footer", {3: {12: {5: Binary("max"), 6: Binary("min")}, 16: {1: "bytes"}}})


def _remembered(estimate: Callable[[RowGroupSet, K, np.ndarray], T]) -> Callable[[RowGroupSet, K, np.ndarray], T]:
    @functools.wraps(estimate)
    def cached(row_groups: RowGroupSet, key: K, positions: np.ndarray) -> T:
        return row_groups.remembered((estimate, key, positions.tobytes()), lambda: estimate(row_groups, key, positions))

    return cached


def decoded_bytes(row_groups: RowGroupSet, keys: Sequence[Key], positions: np.ndarray) -> np.ndarray:
    """Returns about how much device memory these columns take, in each of these row groups."""
    return _decoded_bytes(row_groups, tuple(keys), positions)


@_remembered
def _decoded_bytes(row_groups: RowGroupSet, keys: tuple[Key, ...], positions: np.ndarray) -> np.ndarray:
    rows, sizes = row_groups.stops - row_groups.starts, np.zeros(len(row_groups.groups))
    for stored in row_groups.stored(keys, positions):
        values = row_groups.footers.chunks["values"][stored.chunks]  # NumPy is much slower to pick whole records
        widths, strings, lists = stored.projection.derived(_shape)
        own = (values * widths).sum(axis=-1)
        if strings.any():
            chunks = stored.chunks[:, strings]
            found = row_groups.footers.parse_entries(_STRING_SIZES, chunks.reshape(-1))["message"].reshape(chunks.shape)
            # Dictionary encoding hides the size of the strings. Unless it is stated, the bounds are the only sample.
            by_bounds = values[:, strings] * (found["min_size"] + found["max_size"]) / 2
            guess = np.maximum(row_groups.footers.chunks["uncompressed"][chunks], by_bounds)
            own += np.where(found["bytes"] >= 0, found["bytes"], guess).sum(axis=1)
        nodes = stored.nodes
        unstored = sum(_unstored_bytes(row_groups, key) for key in keys if key not in nodes)
        sizes[stored.positions] = own + rows[stored.positions] * (unstored + OFFSET_BYTES * lists)
    return sizes[positions]


def _shape(projection: Projection) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns each leaf's bytes for a value, which leaves are strings, and how many lists the columns have."""
    dtypes = [leaf.field.type for leaf in projection.leaves]
    strings = np.array([layout_of(dtype) is Layout.BYTES for dtype in dtypes], bool)
    return np.array(list(map(_fixed_bytes, dtypes)), float), strings, sum(map(_count_lists, projection.nodes.values()))


def _fixed_bytes(dtype: pa.DataType) -> int:
    return item_width(dtype) if layout_of(dtype) in (Layout.FIXED, Layout.DICTIONARY) else OFFSET_BYTES


def _count_lists(node: Node) -> int:
    return 0 if node.leaf else (layout_of(node.field.type) is Layout.LIST) + sum(map(_count_lists, node.children))


def _unstored_bytes(row_groups: RowGroupSet, key: Key) -> float:
    """Returns the bytes that each row takes in a column that its file does not store."""
    dtype, constants = row_groups.catalog.type(key), row_groups.catalog.constants
    if isinstance(key, str) and key in constants and layout_of(dtype) is Layout.BYTES:
        return OFFSET_BYTES + constants[key].nbytes / len(constants[key])
    return _fixed_bytes(dtype)


def _as_number(scalar: pa.Scalar) -> float:
    value = raw_value(scalar)
    if isinstance(value, bytes):
        return int.from_bytes(value[:STRING_PREFIX_BYTES].ljust(STRING_PREFIX_BYTES, b"\0"))
    return value


@_remembered
def value_range(row_groups: RowGroupSet, key: str, positions: np.ndarray) -> tuple[float, float] | None:
    """Returns the least and the greatest bound of a flat column as machine values, or None if it has no bounds."""
    lows, highs = [], []
    for bounds in _bounds_of(row_groups, key, positions):
        lows.append(_as_number(pc.min(_comparable(bounds.min))))
        highs.append(_as_number(pc.max(_comparable(bounds.max))))
    return (min(lows), max(highs)) if lows and math.isfinite(max(highs) - min(lows)) else None


def scattered_width(row_groups: RowGroupSet, key: str) -> float | None:
    """If a column's values seem to be in no order, returns the width of their range in machine values.

    They do if the first, the middle and the last row group each span most of what the three span together.
    """
    if len(positions := row_groups.positions_of(row_groups.rows)) < 3:
        return None
    spans = [
        (_as_number(low), _as_number(high))
        for bounds in _bounds_of(row_groups, key, positions[[0, len(positions) // 2, -1]])
        for low, high in zip(bounds.min, bounds.max, strict=True)
        if low.is_valid and high.is_valid
    ]
    if len(spans) < 3:
        return None
    width = max(high for _, high in spans) - min(low for low, _ in spans)
    return width if all(high - low > SCATTERED_SHARE * width for low, high in spans) else None


def _bounds_of(row_groups: RowGroupSet, key: str, positions: np.ndarray) -> Iterator[Bounds]:
    """Yields a flat column's bounds in each schema that has some, and stores it in the dataset's type or not at all."""
    dtype = types.value_type(row_groups.catalog.type(key))
    for stored in row_groups.stored([key], positions):
        if not stored.leaves:
            bounds = unstored_bounds(row_groups, key, stored.positions)
        elif types.value_type(stored.leaves[0].logical.field.type) == dtype:
            bounds = row_groups.bounds(stored)
        else:
            continue
        if bounds.min.null_count < len(bounds.min):
            yield bounds


def _comparable(array: pa.Array) -> pa.Array:
    """Returns the same machine values in a type of which pyarrow can find the least."""
    own = array.type
    dtype = types.decimal_type(own.precision, own.scale) if pa.types.is_decimal(own) else types.machine_type(own)
    return array if dtype == own else array.cast(dtype)


@_remembered
def distinct_values(row_groups: RowGroupSet, key: str, positions: np.ndarray) -> int:
    """Returns a rough count of a column's distinct values in these row groups."""
    catalog, count = row_groups.catalog, row_groups.count_rows(positions)
    if key in catalog.constants:
        values = catalog.constants[key]
        return len(values.cast(types.plain_type(values.type)).unique())
    family = types.family(types.value_type(catalog.type(key)))
    if family in ("other", "null") or not count:
        return count
    if family not in ("float", *types.TEXT) and (span := value_range(row_groups, key, positions)):
        count = min(count, int(span[1] - span[0]) + 1)
    chunks = np.concatenate([stored.chunks.reshape(-1) for stored in row_groups.stored([key], positions)])
    dictionary_bytes = row_groups.extra_ranges(chunks, "dictionary")["size"]
    # A dictionary that is small beside its rows is likely to be much the same in every row group.
    if len(chunks) and dictionary_bytes.all() and dictionary_bytes.max() < row_groups.footers.rows_of(chunks).max():
        count = min(count, int(dictionary_bytes.max()) // USUAL_DICTIONARY_ENTRY_BYTES + 1)
    return count


def passing_share(
    condition: Condition,
    row_groups: RowGroupSet,
    positions: np.ndarray,
    guess: Callable[[Test], float | None] = lambda test: None,
) -> float | None:
    """Returns the share of these row groups' rows that would pass if values were spread evenly between their bounds.

    `guess` answers for a test about which the footers say nothing. Where it gives None, so may this function.
    """
    if isinstance(condition, Test):
        share = _share_by_footers(condition, row_groups, positions)
        return guess(condition) if share is None else share
    if condition.op == "or":
        shares = [passing_share(part, row_groups, positions, guess) for part in condition.parts]
        return None if None in shares else min(1, sum(filter(None, shares)))

    # The parts of an "and" are taken to be independent, but for limits on one column: each cuts off one of its ends.
    between_limits: dict[str, float] = {}
    others = []
    for part in condition.parts:
        if not isinstance(part, Test) or part.op not in _LIMITS:
            others.append(passing_share(part, row_groups, positions, guess))
        elif (share := _share_by_footers(part, row_groups, positions)) is None:
            others.append(guess(part))
        else:
            between_limits[part.key] = max(0, between_limits.get(part.key, 1) + share - 1)
    known = math.prod([*between_limits.values(), *(share for share in others if share is not None)])
    # Once the known parts leave less than a row in a page, the unknown ones no longer matter.
    return None if None in others and known * USUAL_PAGE_ROWS > 1 else known


def _share_by_footers(test: Test, row_groups: RowGroupSet, positions: np.ndarray) -> float | None:
    if test.op == "isin" and not test.on_null:
        share = min(1, len(test.values) / max(1, distinct_values(row_groups, test.key, positions)))
    elif test.op in _LIMITS and (span := value_range(row_groups, test.key, positions)):
        unit = 0 if types.family(test.values.type) == "float" else 1  # the room that one value takes in the range
        below = _as_number(test.values[0]) - span[0] + (unit if test.op in ("le", "gt") else 0)
        share_below = min(1, max(0, below / (span[1] - span[0] + unit or 1)))
        share = share_below if test.op in ("lt", "le") else 1 - share_below
    else:
        return None
    return 1 - share if test.negated else share


def second_pass_pays(
    row_groups: RowGroupSet, conditions: list[Condition], payload: Sequence[Key], rows: Rows, remote: bool
) -> bool:
    """Whether to read `payload` only after the filter, so as to skip the pages in which no row passes."""
    positions, condition = row_groups.positions_of(rows), Junction("and", conditions)
    chunks = [stored.chunks for stored in row_groups.stored(payload, positions) if stored.leaves]
    if not chunks:
        return False
    total_rows = row_groups.count_rows(positions)
    payload_bytes = sum(int(row_groups.footers.chunks["size"][own].sum()) for own in chunks) * rows.count / total_rows
    cost_bytes = REMOTE_PASS_COST_BYTES if remote else LOCAL_PASS_COST_BYTES

    def pays(skipped_share: float) -> bool:
        return skipped_share >= ALWAYS_WORTH_SKIPPING_SHARE or skipped_share * payload_bytes >= cost_bytes

    if not pays((rows - condition.certain).count / rows.count):  # not even if every row in doubt were to fail
        return False
    if (share := passing_share(condition, row_groups, positions)) is None:
        return pays(DEFAULT_SKIPPED_SHARE)
    # What can be skipped is a page, or without an offset index a row group. The passing rows in one are Poisson.
    unit_rows = total_rows / len(positions)
    if row_groups.extra_ranges(chunks[0][0, :1], "offset_index")["size"].any():
        unit_rows = min(unit_rows, USUAL_PAGE_ROWS)
    return pays(math.exp(-share * total_rows / rows.count * unit_rows))
