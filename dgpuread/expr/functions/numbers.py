"""Records: numbers."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import pyarrow as pa

from dgpuread.expr import arithmetic, literals
from dgpuread.expr.conversions import CEIL, FLOOR, RINT, TRUNC, computable, holding, machine_cast, rescaled
from dgpuread.expr.functions.operators import SQRT, numbers_of
from dgpuread.expr.instructions import Body, Instruction, choose, compute, literal, test
from dgpuread.expr.registry import Operand, function
from dgpuread.expr.twins import by_numpy
from dgpuread.table import types
from dgpuread.table.types import NUMBERS, bounds, family, scale_of, ticks

_MAX_DECIMALS = 308  # of the largest power of ten that a float64 holds


def _round_float(value: Instruction, decimals: int) -> Instruction:
    """Scale, round and scale back in the value's own precision, which gives the results of NumPy."""
    if not decimals:
        return RINT(value.type, value)
    scale = 10.0 ** min(abs(decimals), _MAX_DECIMALS)
    if scale > literals.largest_float(value.type):
        return machine_cast(_round_float(machine_cast(value, types.FLOAT64), decimals), value.type)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    scaled = compute(there, value, scale)
    finite = test("eq", compute("sub", scaled, scaled), 0.0)
    return choose(finite, compute(back, RINT(value.type, scaled), scale), value)


@function("round", ufuncs=(np.rint,))
def _round(x: Operand, decimals: int = 0) -> Instruction:
    """The value rounded to so many digits after the point, in its own type. A tie goes to the even digit."""
    value = x.value(NUMBERS)
    if family(value.type) == "float":
        return _round_float(computable(value), decimals)
    dropped = scale_of(value.type) - decimals
    if dropped <= 0 or family(value.type) == "bool":
        return value
    greatest = bounds(value.type)[1]
    if dropped > len(str(greatest)):
        return compute("mul", value, 0)
    count = machine_cast(value, holding(max(greatest, 10**dropped)))
    return rescaled(arithmetic.to_multiple(count, 10**dropped, "round"), Fraction(1), value.type)


def _whole(body: Body, value: Instruction) -> Instruction:
    """Floats and decimals rounded to whole numbers, in the direction of `body`. Other types are left as they are."""
    if family(value.type) == "float":
        return body(computable(value).type, computable(value))
    if family(value.type) != "decimal" or (unit := int(ticks(value.type))) <= 1:
        return value
    count = machine_cast(value, holding(max(bounds(value.type)[1], unit)))
    result = compute("floordiv", count, unit)
    if body is not FLOOR:
        up = test("ne", compute("mod", count, unit), 0)
        up = up if body is CEIL else test("and", up, test("lt", count, 0))
        result = choose(up, compute("add", result, literal(1, count.type)), result)
    return machine_cast(result, types.decimal_type(value.type.precision, 0))


@function("floor", FLOOR, ufuncs=(np.floor,), can_fail=False)
def _floor(body: Body, x: Operand) -> Instruction:
    """The greatest whole number that is not above the value. A float stays a float, and a decimal loses its scale."""
    return _whole(body, x.value(NUMBERS))


@function("ceil", CEIL, ufuncs=(np.ceil,), can_fail=False)
def _ceil(body: Body, x: Operand) -> Instruction:
    """The least whole number that is not below the value."""
    return _whole(body, x.value(NUMBERS))


@function("trunc", TRUNC, ufuncs=(np.trunc,), can_fail=False)
def _trunc(body: Body, x: Operand) -> Instruction:
    """The value without its fraction."""
    return _whole(body, x.value(NUMBERS))


@function("drop_fraction", TRUNC, method=False, can_fail=False)
def _drop_fraction(body: Body, x: Operand) -> Instruction:
    """What `astype` does before it converts to a NumPy integer type. Other types than numbers are left as they are."""
    is_number = family(types.value_type(x.stored.type)) in NUMBERS
    return _whole(body, x.value()) if is_number else x.stored


def _register_float_function(ufunc: np.ufunc, doc: str, body: Body | None = None) -> None:
    name = ufunc.__name__
    body = body or Body(name.replace("arc", "a"), by_numpy(ufunc))

    @function(name, body, doc=doc, ufuncs=(ufunc,), can_fail=False)
    def rule(body: Body, x: Operand) -> Instruction:
        return arithmetic.float_function(body, x.value(NUMBERS))


_register_float_function(np.sqrt, "The square root.", SQRT)
_register_float_function(np.exp, "`e ** x`.")
_register_float_function(np.expm1, "`e ** x - 1`, accurate near zero.")
_register_float_function(np.log, "The natural logarithm.")
_register_float_function(np.log1p, "`log(1 + x)`, accurate near zero.")
_register_float_function(np.log2, "The logarithm to base 2.")
_register_float_function(np.log10, "The logarithm to base 10.")
_register_float_function(np.sin, "The sine of an angle in radians.")
_register_float_function(np.cos, "The cosine.")
_register_float_function(np.tan, "The tangent.")
_register_float_function(np.arcsin, "The inverse sine.")
_register_float_function(np.arccos, "The inverse cosine.")
_register_float_function(np.arctan, "The inverse tangent.")
_register_float_function(np.sinh, "The hyperbolic sine.")
_register_float_function(np.cosh, "The hyperbolic cosine.")
_register_float_function(np.tanh, "The hyperbolic tangent.")


@function("arctan2", Body("atan2", by_numpy(np.arctan2)), ufuncs=(np.arctan2,), can_fail=False)
def _arctan2(body: Body, x: Operand, other: Operand) -> Instruction:
    """The angle of the point (`other`, x)."""
    for operand in (x, other):
        operand.value(NUMBERS)
    return arithmetic.float_function(body, *numbers_of(x, other))


def _scaled(x: Operand, factor: float) -> Instruction:
    value = computable(x.value(NUMBERS))
    dtype = pa.float32() if value.type == pa.float32() else types.FLOAT64
    return arithmetic.arithmetic("mul", value, literal(factor, dtype))


@function("radians", ufuncs=(np.radians, np.deg2rad), can_fail=False)
def _radians(x: Operand) -> Instruction:
    """An angle in degrees, as radians."""
    return _scaled(x, np.pi / 180)


@function("degrees", ufuncs=(np.degrees, np.rad2deg), can_fail=False)
def _degrees(x: Operand) -> Instruction:
    """An angle in radians, as degrees."""
    return _scaled(x, 180 / np.pi)
