"""The instructions of arithmetic, comparison and rounding, for any types that go together."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.expr.conversions import computable, converted, holding, machine_cast
from dgpuread.expr.instructions import Body, Instruction, choose, compute, literal, require, test, view, within
from dgpuread.expr.twins import by_numpy
from dgpuread.table import types
from dgpuread.table.types import (
    BOOL,
    FLOAT64,
    INSTANTS,
    INT64,
    INT128,
    INT256,
    NUMBERS,
    TEMPORAL,
    TEXT,
    bounds,
    family,
    machine_type,
    ticks,
)

MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # with the operands swapped
MAX_SQUARED_FLOAT_EXPONENT = 4  # Each squaring doubles the rounding error so far.
SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_MAX_PARTS = 16  # of one concatenation. Each part takes 16 bytes of scratch memory a row
_FLOAT_POWER = Body("pow", by_numpy(np.power))
_INTEGER_POWER = Body("numbers.cuh:integer_power", pc.power_checked)


def compare(op: str, a: Instruction, b: Instruction) -> Instruction:
    """The comparison is exact for every pair of types, except that a decimal is rounded to meet a float."""
    a, b = computable(a), computable(b)
    families = {family(a.type), family(b.type)}
    if "null" in families:
        return literal(None, BOOL)
    if families <= TEXT:
        return test(op, a, b)
    if families <= NUMBERS and "float" in families:
        if family(b.type) != "float":
            return compare(MIRRORED[op], b, a)
        near, b = converted(a, FLOAT64), converted(b, FLOAT64)
        if family(a.type) != "integer" or machine_type(a.type).bit_width < 64:
            return test(op, near, b)
        # A 64-bit integer may have been rounded. That matters only if it was rounded to `b` itself.
        exact = test(op, machine_cast(a, INT128), machine_cast(near, INT128))
        return choose(test("eq", near, b), exact, test(op, near, b))
    alike = families <= NUMBERS or families <= INSTANTS or (len(families) == 1 and families <= TEMPORAL)
    if not alike or bool(types.zone_of(a.type)) != bool(types.zone_of(b.type)):
        raise SchemaError(f"cannot compare {a.type} with {b.type}")
    if ticks(a.type) > ticks(b.type):
        return compare(MIRRORED[op], b, a)
    factor = int(ticks(b.type) / ticks(a.type))
    if factor == 1 and machine_type(a.type) == machine_type(b.type):
        return test(op, a, b)
    limit = bounds(b.type)[1] + 2
    work = holding(max(-bounds(a.type)[0] * factor, bounds(a.type)[1] * factor, limit - 2))
    a, b = machine_cast(a, work), machine_cast(b, work)
    if work == INT256 and factor > 1:
        # Clamp `a` to just beyond the range of `b`, so that scaling it cannot overflow.
        edge = limit // factor + 1
        a = choose(test("gt", a, edge), literal(edge, work), choose(test("lt", a, -edge), literal(-edge, work), a))
    return test(op, compute("mul", a, factor) if factor > 1 else a, b)


def checked(op: str, a: Instruction, b: Instruction) -> Instruction:
    """Arithmetic on the integers of two values of one type. It fails where the result does not fit that type."""
    overflow = f"the result overflows {a.type}"
    if op not in ("floordiv", "mod"):
        return compute(op, a, b, failure=overflow)
    a = require(a, test("ne", b, 0), "division by zero")
    if op == "floordiv" and family(a.type) != "decimal" and (least := bounds(a.type)[0]):
        a = require(a, test("or", test("ne", b, -1), test("ne", a, least)), overflow)
    return compute(op, a, b)


def _decimal(op: str, a: Instruction, b: Instruction) -> Instruction:
    """The result has Arrow's type for it. Where that would have too many digits, it is capped and checked."""
    (whole_a, scale_a), (whole_b, scale_b) = _digits(a), _digits(b)
    if op == "mul":
        whole, scale = whole_a + whole_b + 1, scale_a + scale_b
    else:
        whole, scale = max(whole_a, whole_b) + (op in ("add", "sub")), max(scale_a, scale_b)
    wide = pa.types.is_decimal256(a.type) or pa.types.is_decimal256(b.type) or scale > INT128.precision
    precision = min(whole + scale, (INT256 if wide else INT128).precision)
    if scale > INT256.precision:
        raise UnsupportedError(f"the result would have {scale} digits after the point")
    dtype = (pa.decimal256 if wide else pa.decimal128)(precision, scale)
    a, b = (machine_cast(each, dtype) if op == "mul" else converted(each, dtype) for each in (a, b))
    if op in ("floordiv", "mod"):
        result = checked(op, a, b)
        return result if op == "mod" else view(result, types.decimal_type(precision, 0))
    if precision == whole + scale:
        return compute(op, a, b)
    return within(checked(op, a, b), *bounds(dtype), f"the result overflows {dtype}")


def _digits(number: Instruction) -> tuple[int, int]:
    """An integer literal counts only the digits that it has, which keeps `1 - discount` in 64 bits."""
    if number.op == "literal" and family(number.type) == "integer":
        return len(str(abs(number.value or 0))), 0
    return types.digits(number.type)


def _temporal(op: str, a: Instruction, b: Instruction) -> Instruction | None:
    first, second = family(a.type), family(b.type)
    if op in ("add", "mul") and (first == "integer" or (first == "duration" and second in INSTANTS)):
        return _temporal(op, b, a) if second != "integer" else None
    if (first, second) == ("duration", "integer") and op in ("mul", "floordiv"):
        return checked(op, a, converted(b, a.type))
    if not {first, second} <= INSTANTS | {"duration"}:
        return None
    span = pa.duration(types.finer_unit(a.type, b.type))
    if first == second == "duration" and op != "mul":
        a, b = converted(a, span), converted(b, span)
        if op in ("div", "floordiv"):
            return arithmetic(op, view(a, INT64), view(b, INT64))
        return checked(op, a, b)
    if first in INSTANTS and second == "duration" and op in ("add", "sub"):
        instant = pa.timestamp(span.unit, types.zone_of(a.type))
        return checked(op, converted(a, instant), view(converted(b, span), instant))
    if {first, second} <= INSTANTS and op == "sub" and bool(types.zone_of(a.type)) == bool(types.zone_of(b.type)):
        return checked(op, *(view(converted(each, pa.timestamp(span.unit)), span) for each in (a, b)))
    return None


def _numeric(value: Instruction) -> Instruction:
    return converted(value, INT64) if family(value.type) == "bool" else computable(value)


def float_type(*numbers: Instruction) -> pa.DataType:
    """float32 if the numbers are float32 or integers, with at least one float32, and otherwise float64."""
    floats = {machine_type(number.type) for number in numbers if family(number.type) != "integer"}
    return pa.float32() if floats == {pa.float32()} else FLOAT64


def _integer_type(a: Instruction, b: Instruction) -> pa.DataType:
    dtype = types.common_type(a.type, b.type)
    return dtype if family(dtype) == "integer" else INT64


def text_type(text: Instruction) -> pa.DataType:
    """The type of new text that is made from `text`: its own, without a fixed width or an extension type."""
    dtype = types.plain_type(text.type)
    return pa.binary() if pa.types.is_fixed_size_binary(dtype) else dtype


def _concatenated(a: Instruction, b: Instruction) -> Instruction:
    """A chain of `+` becomes one instruction, so that each byte is copied once."""
    parts = tuple(part for each in (a, b) for part in (each.args if each.op == "concat" else [each]))
    dtype = types.common_type(text_type(a), text_type(b))
    return Instruction("concat", dtype, parts if len(parts) <= _MAX_PARTS else (a, b))


def arithmetic(op: str, a: Instruction, b: Instruction) -> Instruction:
    if "null" in (family(a.type), family(b.type)):
        other = b if family(a.type) == "null" else a
        return literal(None, FLOAT64 if op == "div" else other.type)
    a, b = _numeric(a), _numeric(b)
    families = {family(a.type), family(b.type)}
    if families <= TEXT and op == "add":
        return _concatenated(a, b)
    if not families <= NUMBERS:
        if result := _temporal(op, a, b):
            return result
        raise SchemaError(f"{a.type} {SYMBOLS[op]} {b.type} is not defined")
    if "float" in families or op == "div":
        dtype = float_type(a, b)
        return compute(op, converted(a, dtype), converted(b, dtype))
    if "decimal" in families:
        return _decimal(op, a, b)
    divides_unsigned = op in ("floordiv", "mod") and a.type == pa.uint64() and b.op == "literal" and (b.value or 0) > 0
    dtype = a.type if divides_unsigned else _integer_type(a, b)
    return checked(op, converted(a, dtype), converted(b, dtype))


def float_function(body: Body, *numbers: Instruction) -> Instruction:
    """A function of floats. It is computed in float64, and rounded to float32 for float32 operands."""
    numbers = tuple(map(_numeric, numbers))
    return converted(body(FLOAT64, *(converted(number, FLOAT64) for number in numbers)), float_type(*numbers))


def power(base: Instruction, exponent: Instruction) -> Instruction:
    """Any power. That of two integers is an integer, and fails for a negative exponent."""
    base, exponent = _numeric(base), _numeric(exponent)
    if not family(base.type) == family(exponent.type) == "integer":
        return float_function(_FLOAT_POWER, base, exponent)
    failure = "the result overflows int64, or an integer's exponent is negative"
    result = _INTEGER_POWER(INT64, converted(base, INT64), converted(exponent, INT64), failure=failure)
    return converted(result, _integer_type(base, exponent))


def power_by_squaring(base: Instruction, exponent: int) -> Instruction:
    """A power with a constant whole exponent. It keeps decimals exact, and is quick for the usual powers of floats."""
    if exponent < 0:
        base = converted(base, FLOAT64)
    if exponent == -1:
        return arithmetic("div", literal(1, INT64), base)
    if family(base.type) == "float" and not 0 <= exponent <= MAX_SQUARED_FLOAT_EXPONENT:
        return power(base, literal(exponent, INT64))
    if exponent < 2:
        base = arithmetic("mul", base, literal(1, INT64))
        one = converted(literal(1, INT64), base.type)
        return base if exponent else choose(test("is_null", base), literal(None, base.type), one)
    root = power_by_squaring(base, exponent // 2)
    square = arithmetic("mul", root, root)
    return arithmetic("mul", square, base) if exponent % 2 else square


def to_multiple(count: Instruction, multiple: int, direction: str) -> Instruction:
    """A signed integer moved to a multiple: by "floor", by "ceil", or by "round", whose ties go to the even one."""
    below = compute("mod", count, multiple)
    above = compute("sub", literal(multiple, count.type), below)
    change = compute("sub", literal(0, count.type), below)
    if direction == "ceil":
        change = compute("mod", above, multiple)
    elif direction == "round":
        odd = test("eq", compute("mod", compute("floordiv", count, multiple), 2), 1)
        up = test("or", test("gt", below, above), test("and", test("eq", below, above), odd))
        change = choose(up, above, change)
    return checked("add", count, change)
