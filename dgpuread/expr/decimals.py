"""The instructions that convert between decimals and float64, with the CPU twins of those in decimals.cuh.

Multiplying or dividing by a float power of ten would round twice, and turn 1234.5 into 1234.499999999999868928.
"""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.expr.instructions import Body, Instruction, compute, literal
from dgpuread.table.types import FLOAT64, INT256, bounds, scale_of

_EXACT_BELOW = 2**53  # A float64 holds every smaller integer.
_EXACT_POWERS = range(23)  # It also holds these powers of ten.


def exact_scale(dtype: pa.DataType) -> int:
    """As much of a type's scale as is applied exactly. That is all of it, for any decimal that Parquet can store."""
    return min(max(scale_of(dtype), 0), INT256.precision)


def _type_with(unit: pa.Scalar) -> pa.DataType:
    return pa.decimal256(INT256.precision, unit.as_py().adjusted())


def _to_float_twin(counts: pa.Array, unit: pa.Scalar) -> pa.Array:
    dtype = _type_with(unit)
    largest = pc.max(pc.abs(counts)).as_py() or 0
    if largest < _EXACT_BELOW and dtype.scale in _EXACT_POWERS:
        return pc.divide(counts.cast(pa.int64()).cast(FLOAT64), float(unit.as_py()))
    # pyarrow's own cast may miss the nearest float, and its parser does not.
    return counts.cast(INT256).view(dtype).cast(pa.large_string()).cast(FLOAT64)


def _from_float_twin(values: pa.Array, unit: pa.Scalar) -> pa.Array:
    return values.cast(_type_with(unit)).view(INT256)


_TO_FLOAT = Body("decimals.cuh:decimal_to_float", _to_float_twin)
_FROM_FLOAT = Body("decimals.cuh:float_to_decimal", _from_float_twin)


def nearest_float(decimal: Instruction) -> Instruction:
    """The float64 that is nearest to a decimal."""
    scale, exact = scale_of(decimal.type), exact_scale(decimal.type)
    if bounds(decimal.type)[1] < _EXACT_BELOW and scale in _EXACT_POWERS:  # Only the division can round.
        return compute("div", Instruction("convert", FLOAT64, (decimal,)), 10.0**scale)
    result = _TO_FLOAT(FLOAT64, decimal, literal(10**exact, INT256))
    return result if scale == exact else compute("div", result, 10.0 ** (scale - exact))


def nearest_count(number: Instruction, dtype: pa.DataType, failure: str) -> Instruction:
    """The integer, as an INT256, of the decimal of `dtype` that is nearest to a float64. Its range is not checked."""
    scale, exact = scale_of(dtype), exact_scale(dtype)
    number = number if scale == exact else compute("mul", number, 10.0 ** (scale - exact))
    return _FROM_FLOAT(INT256, number, literal(10**exact, INT256), failure=failure)
