"""The instructions that convert a flat value to another type: exactly, to the nearest float, or with a failure."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.expr import decimals, literals, number_text, time_text, twins, zones
from dgpuread.expr.instructions import (
    Body,
    Instruction,
    choose,
    compute,
    fill_where,
    literal,
    null_where,
    require,
    test,
    view,
    within,
)
from dgpuread.table import types
from dgpuread.table.column import layout_of, storage_type
from dgpuread.table.types import (
    BYTES,
    FLOAT64,
    INSTANTS,
    INT64,
    INT128,
    INT256,
    NUMBERS,
    SECONDS_A_DAY,
    TEMPORAL,
    TEXT,
    TICKS_PER_SECOND,
    bounds,
    family,
    machine_type,
    ticks,
)

RINT, TRUNC = Body("rint", pc.round), Body("trunc", pc.trunc)
FLOOR, CEIL = Body("floor", pc.floor), Body("ceil", pc.ceil)
BYTE_COUNT = Body("text.cuh:byte_count", pc.binary_length)
_CHECK_UTF8 = Body("text.cuh:checked_utf8", twins.printed)


def constant(scalar: pa.Scalar) -> Instruction:
    """A literal instruction. For a nested type or a dictionary, its value is the scalar itself."""
    if not scalar.is_valid:
        return literal(None, scalar.type)
    return literal(scalar if family(scalar.type) == "other" else literals.raw_value(scalar), scalar.type)


def decoded(source: Instruction) -> Instruction:
    """The values of a dictionary column. Any other instruction is returned as it is."""
    if not pa.types.is_dictionary(source.type):
        return source
    if source.op == "literal":
        return literal(None, source.type.value_type) if source.value is None else constant(source.value.value)
    if family(source.type.value_type) == "other":
        raise UnsupportedError(f"cannot compute on a column of type {source.type}")
    return Instruction("decode", source.type.value_type, (source,))


def holding(limit: int) -> pa.DataType:
    """The narrowest machine type of 64 bits or more for integers up to `limit`."""
    return INT64 if limit < 2**63 else INT128 if limit <= 10**INT128.precision else INT256


def machine_cast(source: Instruction, dtype: pa.DataType) -> Instruction:
    """The same machine value under another type. The caller knows that it fits."""
    if machine_type(source.type) == machine_type(dtype):
        return view(source, dtype)
    if source.op == "literal" and {family(source.type), family(dtype)} <= {"integer", "decimal"}:
        return literal(source.value, dtype)
    return Instruction("convert", dtype, (source,))


def computable(source: Instruction) -> Instruction:
    """Booleans as uint8 and half floats as float32, since no instruction computes in those types."""
    wider = {types.BOOL: pa.uint8(), pa.float16(): pa.float32()}.get(machine_type(source.type))
    return machine_cast(source, wider) if wider else source


def is_missing(source: Instruction) -> Instruction:
    """Whether each value is null or NaN. The result is never null."""
    null = test("is_null", source)
    if family(source.type) != "float":
        return null
    number = computable(source)
    return fill_where(null, literal(True, types.BOOL), test("ne", number, number))


def rescaled(source: Instruction, ratio: Fraction, dtype: pa.DataType) -> Instruction:
    """The integer of `source` times `ratio`, as `dtype`. A result that is too large, or is not whole, fails."""
    least, greatest = bounds(source.type)
    low, high = bounds(dtype)
    if source.op == "literal" and source.value is not None:
        value = source.value * ratio
        if value.denominator == 1 and low <= value <= high:
            return literal(int(value), dtype)
    if (divisor := ratio.denominator) > 1:
        source = machine_cast(source, holding(max(greatest, divisor)))
        source = require(source, test("eq", compute("mod", source, divisor), 0), _digits_failure(dtype))
        source = compute("floordiv", source, divisor)
        least, greatest = least // divisor, greatest // divisor
    factor = ratio.numerator
    low, high = -(-low // factor), high // factor
    if least < low or greatest > high:
        source = within(source, max(least, low), min(greatest, high), _range_failure(dtype))
    source = machine_cast(source, dtype)
    return compute("mul", source, factor) if factor > 1 and high else source


def _from_float(source: Instruction, dtype: pa.DataType) -> Instruction:
    source, (low, high) = machine_cast(source, FLOAT64), bounds(dtype)
    if family(dtype) == "decimal":
        count = decimals.nearest_count(source, dtype, _range_failure(dtype))
        return machine_cast(within(count, low, high, _range_failure(dtype)), dtype)
    source = require(source, test("eq", TRUNC(FLOAT64, source), source), _digits_failure(dtype))
    top = float(high) if float(high) <= high else math.nextafter(high, 0)
    return machine_cast(within(source, float(low), top, _range_failure(dtype)), dtype)


def _range_failure(dtype: pa.DataType) -> str:
    return f"a value is out of the range of {dtype}"


def _digits_failure(dtype: pa.DataType) -> str:
    return f"a value has digits that {dtype} would lose"


class WallClock(NamedTuple):
    """What a calendar and a clock show in a value's own zone. Each part is an int64."""

    days: Instruction  # since 1970
    second: Instruction  # of the day
    nanosecond: Instruction  # of the second
    offset: Instruction  # from UTC, in seconds


def wall_clock(source: Instruction) -> WallClock:
    """The parts of a date, timestamp, time or duration. No value overflows on the way."""
    zone, rate = types.zone_of(source.type), ticks(source.type)
    count = machine_cast(source, INT64)
    if rate < 1:
        zero = compute("mul", count, 0)
        return WallClock(count, zero, zero, literal(0, INT64))
    seconds = compute("floordiv", count, int(rate))
    nanosecond = compute("mul", compute("mod", count, int(rate)), TICKS_PER_SECOND["ns"] // int(rate))
    offset = zones.utc_offset(seconds, zone)
    days, second = compute("floordiv", count, int(rate) * SECONDS_A_DAY), compute("mod", seconds, SECONDS_A_DAY)
    if zone not in (None, "UTC"):
        shifted = compute("add", second, offset)
        days = compute("add", days, compute("floordiv", shifted, SECONDS_A_DAY))
        second = compute("mod", shifted, SECONDS_A_DAY)
    return WallClock(days, second, nanosecond, offset)


def spelled(flag: Instruction, true: bytes, false: bytes) -> Instruction:
    """A boolean as one of two texts. A null stays null."""
    return choose(flag, literal(true, BYTES), choose(test("not", flag), literal(false, BYTES), None))


def _to_text(source: Instruction, dtype: pa.DataType) -> Instruction | None:
    match family(source.type):
        case "bool":
            text = spelled(source, b"true", b"false")
        case "integer":
            text = number_text.PRINT_INTEGER(BYTES, source)
        case "float":
            text = number_text.printed_float(computable(source))
        case "date":
            text = time_text.formatted(*wall_clock(source), "%Y-%m-%d")
        case "timestamp":
            offset = time_text.PANDAS_OFFSET if types.zone_of(source.type) else ""
            text = time_text.formatted(*wall_clock(source), time_text.PANDAS_FORMAT + offset)
        case "binary" if family(dtype) == "string":
            text = _CHECK_UTF8(BYTES, source, failure="a value is not UTF-8")
        case "string" | "binary":
            text = source
        case _:
            return None
    if pa.types.is_fixed_size_binary(storage_type(dtype)):
        width = storage_type(dtype).byte_width
        text = require(text, test("eq", BYTE_COUNT(INT64, text), width), f"a value is not {width} bytes long")
    return view(text, dtype)


def _from_text(text: Instruction, dtype: pa.DataType) -> Instruction | None:
    match family(dtype):
        case "integer":
            return converted(number_text.PARSE_INTEGER(INT128, text, failure="a value is not an integer"), dtype)
        case "float":
            return converted(number_text.parsed_float(text), dtype)
        case "date":
            return converted(time_text.PARSE_DATE(pa.date32(), text, failure="a value is not a YYYY-MM-DD date"), dtype)
        case "timestamp":
            zoned = bool(types.zone_of(dtype))
            offsets = time_text.OFFSET_REQUIRED if zoned else time_text.OFFSET_FORBIDDEN
            failure = f"a value is not ISO 8601 {'with' if zoned else 'without'} an offset, or does not fit {dtype}"
            return view(time_text.parsed(text, "", storage_type(dtype).unit, offsets, failure), dtype)
    return None


def _between_numbers(source: Instruction, dtype: pa.DataType) -> Instruction:
    source, target = computable(source), family(dtype)
    if target == "bool":
        return test("ne", source, 0)
    if target == "float":
        if family(source.type) == "decimal":
            source = decimals.nearest_float(source)
        if machine_type(dtype) == pa.float16():
            source = machine_cast(source, FLOAT64)
        return machine_cast(source, dtype)
    if family(source.type) == "float":
        return _from_float(source, dtype)
    return rescaled(source, ticks(dtype) / ticks(source.type), dtype)


def converted(source: Instruction, dtype: pa.DataType) -> Instruction:
    """The value of `source`, which is not nested, as the flat type `dtype`. NaN becomes null, except in a float."""
    source = source if source.type == dtype else decoded(source)
    if source.type == dtype:
        return source
    origin, target = family(source.type), family(dtype)
    if origin == "null" or (source.op == "literal" and source.value is None):
        return literal(None, dtype)
    if origin == "float" and target != "float":
        number = computable(source)
        source = null_where(test("ne", number, number), number)
    families = {origin, target}
    if target in TEXT and (text := _to_text(source, dtype)):
        return text
    if origin == "string" and (value := _from_text(source, dtype)):
        return value
    if families <= NUMBERS:
        return _between_numbers(source, dtype)
    if (origin, target) == ("timestamp", "date"):
        return rescaled(wall_clock(source).days, ticks(dtype) * SECONDS_A_DAY, dtype)
    if families <= INSTANTS or (origin == target and origin in TEMPORAL):
        return rescaled(source, ticks(dtype) / ticks(source.type), dtype)
    if "integer" in families and families & TEMPORAL:
        result = rescaled(source, Fraction(1), dtype)
        if storage_type(dtype) == pa.date64():
            whole_days = test("eq", compute("mod", result, SECONDS_A_DAY * TICKS_PER_SECOND["ms"]), 0)
            return require(result, whole_days, _digits_failure(dtype))
        return result
    raise SchemaError(f"cannot convert {source.type} to {dtype}")


def has_children(dtype: pa.DataType) -> bool:
    """Whether it is a list, a map or a struct."""
    return bool(storage_type(dtype).num_fields) or pa.types.is_struct(storage_type(dtype))


def check_same_nesting(source: pa.DataType, target: pa.DataType, name: str) -> None:
    """Refuse a conversion between two types that are not both structs, both maps or both lists of a fitting size."""
    plain, goal = storage_type(source), storage_type(target)
    sized = not pa.types.is_fixed_size_list(goal) or getattr(plain, "list_size", None) == goal.list_size
    if layout_of(plain) is not layout_of(goal) or pa.types.is_map(plain) != pa.types.is_map(goal) or not sized:
        raise SchemaError(f"cannot convert {name!r} from {source} to {target}")


def check_conversion(source: pa.DataType, target: pa.DataType, name: str = "column") -> None:
    """Raise the SchemaError that converting any column of type `source` would, down to its flat values."""
    source, target = (types.value_type(storage_type(dtype)) for dtype in (source, target))
    if source == target or pa.types.is_null(source):
        return
    if not has_children(source) and not has_children(target):
        converted(Instruction("column", source), target)
        return
    check_same_nesting(source, target, name)
    source, target = storage_type(source), storage_type(target)
    if not pa.types.is_struct(target):
        check_conversion(source.field(0).type, target.field(0).type, name)
        return
    old_types = {field.name: field.type for field in source}
    for field in target:
        check_conversion(old_types.get(field.name, pa.null()), field.type, f"{name}.{field.name}")
