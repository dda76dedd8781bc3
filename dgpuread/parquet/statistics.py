"""What a file's statistics prove about its column chunks, as Arrow arrays. Whatever may be wrong is left out.

docs/reading.md lists the statistics that are ignored.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.parquet.calendars import corrected_bounds
from dgpuread.parquet.footer import Footers
from dgpuread.parquet.format import WIDTHS, Physical
from dgpuread.parquet.runs import offsets_from_counts, positions
from dgpuread.parquet.schema import FileSchema, Order
from dgpuread.parquet.thrift import ABSENT, Binary, Field, Message
from dgpuread.parquet.tree import Leaf, Node

_STATISTICS: dict[int, Field] = {
    1: Binary("deprecated_max"),
    2: Binary("deprecated_min"),
    3: "nulls",
    4: "distinct",
    5: Binary("max"),
    6: Binary("min"),
    7: "max_exact",
    8: "min_exact",
}
_CHUNK = Message("the footer", {3: {12: _STATISTICS}})
_COMPARABLE = {pa.float16(): pa.float32(), pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}


@dataclass(frozen=True)
class Bounds:
    """Limits on the values of each chunk or page. A limit need not be one of the values, and any may hold NaN."""

    min: pa.Array  # of `bound_type`, and null where nothing is known
    max: pa.Array
    may_have_nulls: np.ndarray
    all_null: np.ndarray


@dataclass(frozen=True)
class Claims:
    """What a writer says about each chunk or page of one leaf, before it is decided what to believe."""

    min: pa.Array  # of `bound_type`, and null where it is absent or cannot be used
    max: pa.Array
    nulls: np.ndarray  # or ABSENT
    rows: np.ndarray

    def contradictions(self, node: Node) -> np.ndarray:
        """Returns which chunks or pages have figures that cannot all be true."""
        impossible = (self.nulls < ABSENT) | (self.nulls > (self.rows if node.definition else 0))
        if self.min.null_count < len(self.min):
            impossible |= is_true(pc.greater(self.min, self.max))
            if (all_null := self.nulls == self.rows).any():
                impossible |= all_null & is_true(self.min.is_valid())
        return impossible


def is_true(mask: pa.Array) -> np.ndarray:
    """Converts a boolean array to NumPy, with False for null.

    pyarrow's `to_numpy` and `fill_null` would import pandas, which takes far longer than planning a join.
    """
    known = pc.and_kleene(mask, mask.is_valid()) if mask.null_count else mask
    bits = np.frombuffer(known.buffers()[1] or b"", np.uint8)
    return np.unpackbits(bits, count=known.offset + len(known), bitorder="little")[known.offset :].view(bool)


def leaf_type(node: Node) -> pa.DataType:
    """Returns a leaf's logical type, without an extension or a dictionary around it."""
    dtype = node.field.type if node.logical_type is None else node.logical_type
    dtype = getattr(dtype, "storage_type", dtype)
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def bound_type(node: Node) -> pa.DataType:
    """Returns a type that holds a leaf's values, and that pyarrow can compare."""
    dtype = leaf_type(node)
    return _COMPARABLE.get(dtype, dtype)


def leaf_of(node: Node) -> Leaf:
    if node.leaf is None or node.repetition:
        raise ValueError(f"{node.field.name!r} is not a leaf outside every list")
    return node.leaf


def chunk_bounds(footers: Footers, chunks: np.ndarray, node: Node) -> Bounds:
    """Returns the Bounds of some chunks of one leaf, in files that share a FileSchema."""
    claims, contradictory = chunk_claims(footers, chunks, node)
    return believed(claims, contradictory, footers, chunks, node)


def chunk_claims(footers: Footers, chunks: np.ndarray, node: Node) -> tuple[Claims, np.ndarray]:
    """Returns what the footers say of these chunks, and for which chunks they contradict themselves."""
    found = footers.parse_entries(_CHUNK, chunks)["message"]
    # An absent Binary lies at offset 0, where no value can.
    present = (found["min_at"] > 0) & (found["max_at"] > 0)
    disagree = np.zeros(len(chunks), bool)
    if _has_signed_order(node):  # the one order in which the deprecated bounds were computed
        has_deprecated = (found["deprecated_min_at"] > 0) & (found["deprecated_max_at"] > 0)
        if (has_both := present & has_deprecated).any():
            disagree[has_both] = _deprecated_bounds_differ(
                footers.data, found[has_both], WIDTHS[leaf_of(node).physical]
            )
        for name in ("min_at", "min_size", "max_at", "max_size"):
            found[name][~present] = found[f"deprecated_{name}"][~present]
        present |= has_deprecated
    elif pa.types.is_decimal(leaf_type(node)):  # a decimal that was truncated is another number
        present &= (found["min_exact"] != 0) & (found["max_exact"] != 0)
    low, high = parse_limits(footers, chunks, node, footers.data, found, present)
    claims = Claims(low, high, found["nulls"], footers.rows_of(chunks))
    if (has_several := found["distinct"] > 2).any():  # A writer may count null or NaN as a value.
        disagree |= has_several & is_true(pc.equal(low, high))
    return claims, disagree | claims.contradictions(node)


def _deprecated_bounds_differ(data: np.ndarray, found: np.ndarray, width: int) -> np.ndarray:
    def value(name: str) -> np.ndarray:
        return data.take(found[f"{name}_at"][:, None] + np.arange(width), mode="clip")

    return ((value("min") != value("deprecated_min")) | (value("max") != value("deprecated_max"))).any(axis=1)


def parse_limits(
    footers: Footers, chunks: np.ndarray, node: Node, data: np.ndarray, found: np.ndarray, present: np.ndarray
) -> tuple[pa.Array, pa.Array]:
    """Returns the Binary fields "min" and "max" of `found` as values, or nulls if the writer gets them wrong."""
    if not present.any() or not _has_sound_limits(footers.schema_of(chunks[0]), node):
        unknown = pa.nulls(len(found), bound_type(node))
        return unknown, unknown
    low, high = (_values(data, found[f"{end}_at"], found[f"{end}_size"], present, node) for end in ("min", "max"))
    if pa.types.is_floating(low.type):
        # Either zero may stand for both. Adding 0.0 turns -0.0 into 0.0.
        zero, negative_zero = (pa.scalar(value, low.type) for value in (0.0, -0.0))
        low, high = pc.if_else(pc.equal(low, zero), negative_zero, low), pc.add(high, zero)
    return low, high


def believed(claims: Claims, ignored: np.ndarray, footers: Footers, chunks: np.ndarray, node: Node) -> Bounds:
    """Returns the Bounds that follow from the claims that are not `ignored`."""
    low, high = claims.min, claims.max
    if low.null_count < len(low):
        # The comparison fails if either limit is unknown, or is a NaN, which may have spoilt the other limit too.
        usable = is_true(pc.less_equal(low, high)) & ~ignored
        if not usable.all():
            kept = pa.array(np.arange(len(low)), mask=~usable)
            low, high = low.take(kept), high.take(kept)
        if node.calendar:
            low, high = corrected_bounds(low, high, node.calendar)
    if not node.definition or not len(chunks):
        never = np.zeros(len(low), bool)
        return Bounds(low, high, never, never)
    schema = footers.schema_of(chunks[0])
    counted = ~ignored & (not _is_arrow2(schema))
    # Before version 6, Arrow did not count the nulls of a dictionary array.
    no_nulls = counted & (claims.nulls == 0) & (not schema.written_before("parquet-cpp(?:-arrow)?", (6, 0, 0)))
    return Bounds(low, high, ~no_nulls, counted & (claims.nulls == claims.rows) & (claims.rows > 0))


def _is_arrow2(schema: FileSchema) -> bool:
    """Arrow2, the writer of early Polars, gives maxima that are too low, and counts no nulls in categoricals."""
    return schema.created_by.startswith("Arrow2")


def _has_signed_order(node: Node) -> bool:
    physical = leaf_of(node).physical
    return physical in WIDTHS and physical != Physical.INT96 and not pa.types.is_unsigned_integer(leaf_type(node))


def _has_sound_limits(schema: FileSchema, node: Node) -> bool:
    """Whether this file's writer computes minima and maxima of this leaf rightly, in an order that is known here."""
    leaf, dtype = leaf_of(node), leaf_type(node)
    order = schema.order_of(leaf)
    if not schema.is_sortable(leaf) or pa.types.is_null(dtype) or order is Order.UNKNOWN or _is_arrow2(schema):
        return False
    # The versions of Polars that give only this name leave out every page that holds a NaN.
    if schema.created_by == "Polars" and pa.types.is_floating(dtype):
        return False
    if _has_signed_order(node):
        return True
    # Until it was renamed parquet-cpp-arrow, this writer compared the bytes of decimals wrongly.
    if pa.types.is_decimal(dtype) and schema.written_before("parquet-cpp", (4, 0, 0)):
        return False
    return order is Order.KNOWN


def _values(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, usable: np.ndarray, node: Node) -> pa.Array:
    """Decodes values as `bound_type`. They are in the PLAIN encoding, but for strings, which have no length prefix."""
    leaf, dtype = leaf_of(node), leaf_type(node)
    width = WIDTHS.get(leaf.physical, leaf.type_length)
    if width:
        usable = usable & (sizes == width)
    if pa.types.is_decimal(dtype):
        usable = usable & (sizes > 0) & (sizes <= max(dtype.byte_width, WIDTHS.get(leaf.physical, 0)))
        if leaf.physical not in WIDTHS:
            return _array(dtype, usable, _from_big_endian(data, starts, sizes * usable, dtype.byte_width))
    elif not width:
        sizes = sizes * usable
        plain = _array(pa.large_binary(), usable, offsets_from_counts(sizes), data[positions(starts, sizes)])
        return plain.cast(bound_type(node), safe=False)  # a truncated string may end inside a character

    raw = np.zeros((len(starts), width), np.uint8)
    raw[usable] = data[starts[usable, None] + np.arange(width)]
    if pa.types.is_boolean(dtype):
        return pa.array(raw[:, 0] != 0, mask=~usable)
    if pa.types.is_float16(dtype):
        return pa.array(raw.view(np.float16)[:, 0].astype(np.float32), mask=~usable)
    if dtype.byte_width < width:  # int8, int16, and a decimal that is stored wider than it need be
        stored = raw.view(f"i{width}")
        raw = stored.astype(f"{'u' if pa.types.is_unsigned_integer(dtype) else 'i'}{dtype.byte_width}")
        usable = usable & (raw == stored)[:, 0]
    elif dtype.byte_width > width:
        if not pa.types.is_decimal(dtype):
            return pa.nulls(len(starts), dtype)
        sign_bytes = (raw[:, -1:].view(np.int8) >> 7).view(np.uint8)
        raw = np.hstack([raw, np.repeat(sign_bytes, dtype.byte_width - width, axis=1)])
    return _array(dtype, usable, raw)


def _from_big_endian(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, width: int) -> np.ndarray:
    """Converts big-endian two's complement integers of any size to little-endian ones of `width` bytes."""
    source_bytes = sizes[:, None] - 1 - np.arange(width)  # negative where the result needs sign extension
    signs = data.take(starts, mode="clip").view(np.int8)[:, None] >> 7
    return np.where(source_bytes >= 0, data.take(starts[:, None] + source_bytes, mode="clip"), signs.view(np.uint8))


def _array(dtype: pa.DataType, valid: np.ndarray, *buffers: np.ndarray) -> pa.Array:
    parts = [np.packbits(valid, bitorder="little"), *buffers]
    return pa.Array.from_buffers(dtype, len(valid), [pa.py_buffer(part.reshape(-1)) for part in parts])
