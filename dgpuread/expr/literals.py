"""Literals, restated exactly in the type of the column that they meet. Row filters and pruning share this."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import sys
import uuid
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError
from dgpuread.expr.zones import zone_named
from dgpuread.parquet.calendars import TICKS_PER_SECOND
from dgpuread.table import types
from dgpuread.table.column import storage_type
from dgpuread.table.types import BOOL, BYTES, INSTANTS, NUMBERS, TEMPORAL, TEXT, family, machine_type, ticks, zone_of

Raw = bool | int | float | bytes  # a value as its machine type holds it
# Arrow converts a list of any one of these classes without loss. Datetimes are left out: it would merge their zones.
_ALIKE_IN_ARROW = {int, float, str, bytes, Decimal, datetime.date, np.int32, np.int64, np.float64, np.str_}
_FRACTION = re.compile(r"(?<=:[0-9]{2}:[0-9]{2})[.,]([0-9]+)|(?<=^[0-9]{6})[.,]([0-9]+)|(?<=^T[0-9]{6})[.,]([0-9]+)")
_DATE_LENGTH = len("YYYY-MM-DD")


def is_null(value: Any) -> bool:
    if isinstance(value, pa.Scalar):
        return not value.is_valid
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return value is None or value is getattr(pandas, "NA", None) or value is getattr(pandas, "NaT", None)


def is_nan(value: Any) -> bool:
    if isinstance(value, pa.Scalar):
        return pa.types.is_floating(value.type) and is_nan(value.as_py())
    return isinstance(value, float | np.floating | Decimal) and math.isnan(value)


def is_missing(value: Any) -> bool:
    return is_null(value) or is_nan(value)


def _float_class(dtype: pa.DataType) -> Any:
    return np.dtype(f"f{storage_type(dtype).byte_width}").type


def largest_float(dtype: pa.DataType) -> float:
    return float(np.finfo(_float_class(dtype)).max)


def rounded_beside(value: Any, dtype: pa.DataType) -> Any:
    """A Python float rounded to the float type of the column beside it, as NumPy does, if it is in that range.

    Any other value is returned as it is. NumPy and Arrow scalars have a type of their own, and keep it.
    """
    if type(value) is not float or family(dtype) != "float":
        return value
    with np.errstate(over="ignore"):
        rounded = float(_float_class(dtype)(value))
    return rounded if math.isfinite(rounded) else value


def _in_arrow_unit(value: np.datetime64 | np.timedelta64) -> np.datetime64 | np.timedelta64:
    """The same time in one of Arrow's four units. As in pandas, a count without a unit is one of nanoseconds."""
    unit = np.datetime_data(value.dtype)[0]
    if unit in ("Y", "M") and isinstance(value, np.timedelta64):
        raise SchemaError(f"{value!r} is no duration, because years and months have no fixed length")
    if unit not in TICKS_PER_SECOND:
        unit = "s" if unit in ("Y", "M", "W", "D", "h", "m") else "ns"
    if (result := value.astype(f"{value.dtype.kind}8[{unit}]")) != value:
        raise SchemaError(f"{value!r} is finer than a nanosecond")
    return result


def natural(value: Any) -> pa.Scalar:
    """`value` as an Arrow scalar, of the type that it has when no column suggests another."""
    if isinstance(value, pa.Scalar):
        return value.value if isinstance(value, pa.DictionaryScalar) and value.is_valid else value
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if is_null(value):
        return pa.scalar(None)
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = _in_arrow_unit(value)
    if hasattr(value, "asm8"):  # pandas' Timestamp and Timedelta, whose nanoseconds pyarrow would drop
        zone = pa.scalar(value).type.tz if getattr(value, "tzinfo", None) else None
        return pa.scalar(value.asm8).cast(pa.timestamp(value.unit, zone)) if zone else pa.scalar(value.asm8)
    try:
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return pa.scalar(value, pa.uint64()) if 0 < value < 2**64 else pa.scalar(Decimal(value))
        return pa.scalar(value)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        raise SchemaError(f"{value!r:.80} is not a value of any column type") from None


def raw_value(scalar: pa.Scalar) -> Raw:
    """The machine value of a flat scalar that is not null."""
    scalar = scalar.value if isinstance(scalar, pa.ExtensionScalar) else scalar
    type_family = family(scalar.type)
    if type_family == "decimal":
        return int(Fraction(scalar.as_py()) * ticks(scalar.type))
    if type_family in TEMPORAL:
        return scalar.value
    return scalar.as_buffer().to_pybytes() if type_family in TEXT else scalar.as_py()


def raw_array(values: Sequence[Raw], dtype: pa.DataType) -> pa.Array:
    """An array of type `dtype` from machine values."""
    if isinstance(dtype, pa.BaseExtensionType):
        return dtype.wrap_array(raw_array(values, dtype.storage_type))
    if family(dtype) == "decimal":
        data = b"".join(int(value).to_bytes(dtype.byte_width, "little", signed=True) for value in values)
        return pa.Array.from_buffers(dtype, len(values), [None, pa.py_buffer(data)])
    return pa.array(values, machine_type(dtype)).cast(dtype)


def _parsed(text: str, dtype: pa.DataType) -> tuple[pa.Scalar, Fraction]:
    """An ISO 8601 date or time to the second, and the fraction of a second with all its digits."""
    whole, fraction = text, Fraction(0)
    if found := _FRACTION.search(text):
        digits = found[0][1:]
        whole, fraction = text[: found.start()] + text[found.end() :], Fraction(Decimal(f"0.{digits}"))
    with contextlib.suppress(ValueError):
        if family(dtype) == "time" and (time := datetime.time.fromisoformat(whole)).tzinfo is None:
            return pa.scalar(time), fraction
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.scalar(whole).cast(pa.timestamp("s", zone)), fraction
    raise SchemaError(f"{text!r:.80} is not an ISO 8601 value of type {dtype}")


def _seconds(value: Any, dtype: pa.DataType) -> Fraction | None:
    """A date or time as seconds on the clock of `dtype`. A date, or text without an offset, is read in its zone."""
    scalar, fraction = natural(value), Fraction(0)
    is_text, is_date = family(scalar.type) == "string", family(scalar.type) == "date"
    if is_text:
        is_date = len(scalar.as_py()) == _DATE_LENGTH
        scalar, fraction = _parsed(scalar.as_py(), dtype)
    families = {family(scalar.type), family(dtype)}
    if len(families) > 1 and families != INSTANTS:
        return None
    seconds, zone = scalar.value / ticks(scalar.type) + fraction, zone_of(dtype)
    if bool(zone_of(scalar.type)) == bool(zone):
        return seconds
    if not zone or not (is_text or is_date):
        raise SchemaError(f"{value} cannot be compared with {dtype}: only one of them has a time zone")
    before, after, change = zone_named(zone).readings(math.floor(seconds))
    if before != after and not is_date:
        problem = "occurs twice" if before > after else "is skipped"
        raise SchemaError(f"{value} is not one instant in {zone}, where it {problem}; give its offset")
    return Fraction(change) if before < after else seconds - before  # A date stands for its first instant.


def _position(value: Any, dtype: pa.DataType) -> Fraction | float | bytes:
    """Where `value` lies among the machine values of `dtype`. It may be between two, or beyond them all."""
    type_family = family(dtype)
    if type_family == "integer" and types.is_period(dtype) and natural(value).type != dtype:
        raise SchemaError(f"{value!r:.80} is not a period of the column's frequency")
    if type_family in TEMPORAL:
        if (seconds := _seconds(value, dtype)) is not None:
            return seconds * ticks(dtype)
    elif type_family in TEXT:
        if family((scalar := natural(value)).type) == "string" and isinstance(dtype, pa.UuidType):
            with contextlib.suppress(ValueError):
                return uuid.UUID(scalar.as_py()).bytes
        if family(scalar.type) in TEXT:
            return bytes(raw_value(scalar))  # type: ignore[arg-type]
    elif type_family in NUMBERS:
        value = rounded_beside(value, dtype)
        number = value if type(value) in (int, float, Decimal) else natural(value).as_py()
        if isinstance(number, int):
            return number * ticks(dtype)
        if isinstance(number, float | Decimal):
            if type_family == "float" or not math.isfinite(number):
                return float(number)
            # Beside a decimal, the float 0.1 means the 0.1 that it prints as, and not its binary value.
            as_printed = type_family == "decimal" and isinstance(number, float)
            return Fraction(repr(number) if as_printed else number) * ticks(dtype)
    raise SchemaError(f"{value!r:.80} is not comparable with a column of type {dtype}")


def is_related(value: Any, dtype: pa.DataType) -> bool:
    """Whether `value` is missing, or can be compared with a column of this type."""
    with contextlib.suppress(SchemaError):
        return is_missing(value) or _position(value, dtype) is not None
    return False


def _floor(position: Fraction | float, dtype: pa.DataType) -> int | float | None:
    """The greatest machine value of `dtype` that is not above `position`, if any is."""
    if family(dtype) == "float":
        scalar, largest = _float_class(dtype), largest_float(dtype)
        if position == math.inf:
            return math.inf
        if not -largest <= position <= largest:
            return largest if position > 0 else -math.inf
        near = scalar(float(position))
        return float(near if float(near) <= position else np.nextafter(near, scalar(-math.inf)))
    low, high = types.bounds(dtype)
    if position < low:
        return None
    floor = high if position > high else math.floor(position)
    return bool(floor) if dtype == BOOL else floor


def raw_comparison(op: str, value: Any, dtype: pa.DataType) -> tuple[str, Raw] | bool:
    """`x op value` restated with a machine value of `dtype`, or its result if every x but null gives the same."""
    position = _position(value, dtype)
    if isinstance(position, bytes):
        return op, position
    if position != position:  # NaN
        return op == "ne"
    floor = _floor(position, dtype)
    if floor is not None and floor == position:
        return op, floor
    if op in ("eq", "ne"):
        return op == "ne"
    below = op in ("lt", "le")
    if floor is None:  # Every x is above the value.
        return not below
    return "le" if below else "gt", floor


def comparison_in(op: str, value: Any, dtype: pa.DataType) -> tuple[str, pa.Scalar] | bool | None:
    """`x op value`, for x of type `dtype`, restated with a scalar of that type. Text gets a large_binary scalar.

    True or False is the result for every x that is not null, and None says that the result is always null.
    """
    dtype = types.value_type(dtype)
    if is_null(value) or pa.types.is_null(dtype):
        return None
    if isinstance(result := raw_comparison(op, value, dtype), bool):
        return result
    return result[0], raw_array([result[1]], BYTES if family(dtype) in TEXT else dtype)[0]


def exact_raw(value: Any, dtype: pa.DataType) -> Raw | None:
    """The machine value of `dtype` that equals `value`, or None when there is none. NaN counts as equal to NaN."""
    position = _position(value, dtype)
    if isinstance(position, bytes):
        if pa.types.is_fixed_size_binary(storage_type(dtype)):
            return position if len(position) == storage_type(dtype).byte_width else None
        return position if family(dtype) == "binary" or position.decode(errors="ignore").encode() == position else None
    if position != position:  # NaN
        return math.nan if family(dtype) == "float" else None
    if family(dtype) == "date" and position % (ticks(dtype) * types.SECONDS_A_DAY):
        return None
    return floor if (floor := _floor(position, dtype)) == position else None


def _exact_array(values: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    """`exact_values` at Arrow's speed, for the usual pairs of types. It may raise when a value does not fit."""
    if types.is_period(dtype):
        return values if values.type == dtype else None
    source, target = family(values.type), family(dtype)
    if source == "integer" and target in ("integer", "decimal"):
        own, (low, high), unit = types.bounds(values.type), types.bounds(dtype), ticks(dtype)
        low, high = (pa.scalar(end, values.type) for end in (max(own[0], -(-low // unit)), min(own[1], high // unit)))
        fitting = values.filter(pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high)))
        return fitting.cast(types.INT128).cast(dtype)
    if source in ("integer", "float") and target == "float":
        values = values.cast(types.FLOAT64)
        near = values.cast(dtype)
        return near.filter(pc.equal(near.cast(types.FLOAT64), values))
    return values.cast(dtype) if source == target and bool(zone_of(values.type)) == bool(zone_of(dtype)) else None


def exact_values(values: Sequence[Any] | pa.Array, dtype: pa.DataType) -> tuple[pa.Array, bool]:
    """Those of `values` that a column of `dtype` can hold, in its value type, and whether one was null or NaN."""
    dtype = types.value_type(dtype)
    if not isinstance(values, pa.Array):
        if family(dtype) == "float" and storage_type(dtype) != types.FLOAT64:
            values = [rounded_beside(value, dtype) for value in values]
        if len(classes := set(map(type, values)) - {type(None)}) == 1 and classes <= _ALIKE_IN_ARROW:
            with contextlib.suppress(OverflowError, UnicodeError, TypeError, pa.ArrowException):
                values = pa.array(values)
    if isinstance(values, pa.Array):
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        with contextlib.suppress(pa.ArrowException):
            present = values.filter(pc.invert(pc.is_null(values, nan_is_null=True)))
            if (exact := _exact_array(present, dtype)) is not None:
                return exact, len(present) < len(values)
    present = [value for value in values if not is_missing(value)]
    found = () if pa.types.is_null(dtype) else (exact_raw(value, dtype) for value in present)
    return raw_array([raw for raw in found if raw is not None], dtype), len(present) < len(values)
