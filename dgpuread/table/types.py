"""Which Arrow types go together, and how the values of each are represented in computations."""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.parquet.calendars import TICKS_PER_SECOND
from dgpuread.parquet.tree import INTERVAL
from dgpuread.table.column import Layout, child_types, item_width, layout_of, storage_type

BOOL, INT64, FLOAT64, BYTES = pa.bool_(), pa.int64(), pa.float64(), pa.large_binary()
INT128, INT256 = pa.decimal128(38, 0), pa.decimal256(76, 0)  # Arrow's stand-ins for integers of that many bits
SECONDS_A_DAY = 86_400

_FAMILIES = {
    "null": pa.types.is_null,
    "bool": pa.types.is_boolean,
    "integer": pa.types.is_integer,
    "decimal": pa.types.is_decimal,
    "float": pa.types.is_floating,
    "date": pa.types.is_date,
    "timestamp": pa.types.is_timestamp,
    "time": pa.types.is_time,
    "duration": pa.types.is_duration,
    "string": lambda dtype: dtype in (pa.string(), pa.large_string(), pa.string_view()),
    "binary": lambda dtype: layout_of(dtype) is Layout.BYTES or pa.types.is_fixed_size_binary(dtype),
}
NUMBERS = frozenset({"bool", "integer", "decimal", "float"})
INSTANTS = frozenset({"date", "timestamp"})
TEMPORAL = INSTANTS | {"time", "duration"}
TEXT = frozenset({"string", "binary"})


def value_type(dtype: pa.DataType) -> pa.DataType:
    """Returns the type of a column's values, whether or not a dictionary holds them."""
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def plain_type(dtype: pa.DataType) -> pa.DataType:
    """Like `value_type`, and without any extension type."""
    dtype = storage_type(dtype)
    return storage_type(dtype.value_type) if pa.types.is_dictionary(dtype) else dtype


def has_ordered_categories(dtype: pa.DataType) -> bool:
    return pa.types.is_dictionary(dtype) and dtype.ordered


def is_unordered(dtype: pa.DataType) -> bool:
    """Whether comparing the stored values would give a wrong order, as for intervals and ordered categories."""
    return value_type(dtype) == INTERVAL or has_ordered_categories(dtype)


def refuse_unordered(dtype: pa.DataType, what: object) -> None:
    """Raise if `what`, of this type, cannot be sorted or compared with `<`."""
    if value_type(dtype) == INTERVAL:
        raise UnsupportedError(f"{what} is an INTERVAL, which has no order, because a month has no fixed length")
    if has_ordered_categories(dtype):
        raise UnsupportedError(
            f"{what} has ordered categories, and only values can be put in order; astype({str(dtype.value_type)!r})"
            " gives those, and to_dask_dataframe() a frame that follows the categories"
        )


def is_period(dtype: pa.DataType) -> bool:
    return getattr(dtype, "extension_name", None) == "pandas.period"


def python_value(scalar: pa.Scalar) -> Any:
    """Like `scalar.as_py()`, but a period is pandas' Period and not the integer that stores it."""
    if scalar.type == pa.time64("ns") and scalar.is_valid and scalar.value % 1000:
        return scalar  # A datetime.time would lose the nanoseconds.
    if not is_period(scalar.type) or not scalar.is_valid:
        return scalar.as_py()
    import pandas as pd

    return pd.Period(ordinal=scalar.value.as_py(), freq=scalar.type.freq)


def is_flat(dtype: pa.DataType) -> bool:
    return layout_of(plain_type(dtype)) in (Layout.FIXED, Layout.BYTES)


def family(dtype: pa.DataType) -> str:
    """Returns a key of `_FAMILIES`, such as "integer", or "other" for nested types and dictionaries."""
    return _family(storage_type(dtype))


@functools.lru_cache(1024)
def _family(dtype: pa.DataType) -> str:
    return next((name for name, test in _FAMILIES.items() if test(dtype)), "other")


def machine_type(dtype: pa.DataType) -> pa.DataType:
    """Returns how a value is represented in a computation: an integer for decimals and times, and BYTES for text."""
    group = family(dtype)
    if group == "decimal" or group in TEMPORAL:
        return {4: pa.int32(), 8: INT64, 16: INT128, 32: INT256}[item_width(dtype)]
    return BYTES if group in TEXT else storage_type(dtype)


def scale_of(dtype: pa.DataType) -> int:
    """Returns a decimal's scale, and 0 for any other type."""
    return getattr(storage_type(dtype), "scale", 0)


def ticks(dtype: pa.DataType) -> Fraction:
    """Returns the integer that represents 1, or one second: 100 for decimal(9, 2), and 1000 for timestamp[ms]."""
    dtype = storage_type(dtype)
    if pa.types.is_date(dtype):
        return Fraction(1, SECONDS_A_DAY) if pa.types.is_date32(dtype) else Fraction(TICKS_PER_SECOND["ms"])
    return Fraction(TICKS_PER_SECOND[dtype.unit]) if family(dtype) in TEMPORAL else Fraction(10) ** scale_of(dtype)


def bounds(dtype: pa.DataType) -> tuple[int, int]:
    """Returns the least and the greatest integer that represents a value of a type other than a float."""
    dtype = storage_type(dtype)
    if pa.types.is_decimal(dtype):
        return 1 - 10**dtype.precision, 10**dtype.precision - 1
    if pa.types.is_time(dtype):
        return 0, SECONDS_A_DAY * TICKS_PER_SECOND[dtype.unit] - 1
    if pa.types.is_unsigned_integer(dtype) or dtype == BOOL:
        return 0, 2**dtype.bit_width - 1
    return -(2 ** (dtype.bit_width - 1)), 2 ** (dtype.bit_width - 1) - 1


def digits(dtype: pa.DataType) -> tuple[int, int]:
    """Returns how many digits an integer or decimal type has before the point, and how many after it."""
    scale = scale_of(dtype)
    return len(str(bounds(dtype)[1])) - scale, scale


def decimal_type(precision: int, scale: int) -> pa.DataType:
    """Returns a decimal type of that precision, or of the greatest precision if that is less."""
    wide = precision > INT128.precision
    return pa.decimal256(min(precision, INT256.precision), scale) if wide else pa.decimal128(precision, scale)


def finer_unit(*dtypes: pa.DataType) -> str:
    return next(unit for unit, count in TICKS_PER_SECOND.items() if count >= max(map(ticks, dtypes)))


def zone_of(dtype: pa.DataType) -> str | None:
    return getattr(storage_type(dtype), "tz", None)


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    """Returns the narrowest type for the values of both, or raises a SchemaError.

    It holds every value exactly, unless one type is a float and the other an integer or a decimal.
    """
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if is_period(a) or is_period(b):  # its integers count months, days or whatever its frequency is
        raise SchemaError(f"no type holds both {a} and {b}")
    if pa.types.is_dictionary(a) and pa.types.is_dictionary(b):
        return pa.dictionary(pa.int32(), common_type(a.value_type, b.value_type))
    if (plain := [storage_type(value_type(dtype)) for dtype in (a, b)]) != [a, b]:
        return common_type(*plain)
    if (result := _common_nested(a, b) if a.num_fields and b.num_fields else _common_flat(a, b)) is None:
        raise SchemaError(f"no type holds both {a} and {b}")
    return result


def _common_flat(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    groups = {family(a), family(b)}
    if groups == {"integer"}:
        signed = pa.types.is_signed_integer(a) or pa.types.is_signed_integer(b)
        bits = max(dtype.bit_width * (2 if signed and pa.types.is_unsigned_integer(dtype) else 1) for dtype in (a, b))
        if bits <= 64:
            return pa.type_for_alias(f"{'' if signed else 'u'}int{bits}")
    if groups <= {"integer", "decimal"}:
        whole, scale = map(max, digits(a), digits(b))
        return decimal_type(whole + scale, scale)
    if groups <= {"integer", "decimal", "float"}:
        bits = max(dtype.bit_width * (1 if family(dtype) == "float" else 2) for dtype in (a, b))
        return pa.float32() if bits <= 32 and "decimal" not in groups else FLOAT64
    if groups <= TEXT:
        large = {a, b} & {pa.large_string(), pa.large_binary()}
        return pa.type_for_alias(("large_" if large else "") + ("binary" if "binary" in groups else "string"))
    if groups in ({"date"}, {"time"}, {"duration"}):
        return max(a, b, key=ticks)
    if groups <= INSTANTS and bool(zone_of(a)) == bool(zone_of(b)):
        return pa.timestamp(finer_unit(a, b), zone_of(a) if zone_of(a) == zone_of(b) else "UTC")
    return None


def _common_nested(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if layout_of(a) is not layout_of(b) or pa.types.is_map(a) != pa.types.is_map(b):
        return None
    if pa.types.is_struct(a):
        left, right = ({field.name: field.type for field in dtype} for dtype in (a, b))
        return pa.struct({n: common_type(left.get(n, pa.null()), right.get(n, pa.null())) for n in left | right})
    if pa.types.is_map(a):
        return pa.map_(common_type(a.key_type, b.key_type), common_type(a.item_type, b.item_type))
    item = a.value_field.with_type(common_type(*child_types(a), *child_types(b))).with_nullable(True)
    if pa.types.is_large_list(a) or pa.types.is_large_list(b):
        return pa.large_list(item)
    size = getattr(a, "list_size", -1)
    return pa.list_(item, size if size == getattr(b, "list_size", -1) else -1)


def arrow_type(dtype: Any) -> pa.DataType:
    """Returns the Arrow type for an Arrow, Python, NumPy or pandas type, or for its name."""
    if isinstance(dtype, pa.DataType):
        return dtype
    if isinstance(dtype, type | np.dtype) and np.dtype(dtype) != object:
        return pa.from_numpy_dtype(np.dtype(dtype))
    name = getattr(dtype, "pyarrow_dtype", None) or str(dtype).removesuffix("[pyarrow]")
    if isinstance(name, pa.DataType):
        return name
    if name.startswith(("datetime64[", "timestamp[")) and "," in name:
        unit, zone = name[name.index("[") + 1 : -1].split(",")
        return pa.timestamp(unit, zone.strip().removeprefix("tz="))
    name = name.lower().replace("datetime64", "timestamp").replace("timedelta64", "duration")
    try:
        return pa.type_for_alias({"int": "int64", "float": "float64", "boolean": "bool"}.get(name, name))
    except ValueError:
        raise TypeError(f"{dtype!r} names no Arrow type") from None
