"""Turns the exact states of groups into sums, means and variances. This is the only step that rounds or overflows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.errors import SchemaError
from dgpuread.expr.decimals import exact_scale
from dgpuread.ops.group.distinct import Groups
from dgpuread.ops.group.states import DIGITS, host_words, sum_words, top_levels
from dgpuread.table.column import AnyColumn, DeviceColumn, bitmap_bytes, item_width
from dgpuread.table.dispatch import or_on_cpu
from dgpuread.table.types import bounds, scale_of

KERNELS = cuda.Module("ops/group/results.cu")


@dataclass(frozen=True, eq=False)
class Result:
    """The "sum", "mean", "var" or "std" of the column `source`, to be made from its groups' states and counts."""

    function: str
    source: pa.Field
    dtype: pa.DataType
    states: AnyColumn
    counts: AnyColumn | None = None  # a sum needs none
    ddof: int = 0

    @property
    def of_floats(self) -> bool:
        return pa.types.is_floating(self.source.type)

    @property
    def formula(self) -> str:
        """The name of its `Formula` in results.cu."""
        if self.function == "sum":
            return "FLOAT_SUM" if self.of_floats else "INTEGER_SUM"
        if self.function == "mean" and pa.types.is_temporal(self.dtype):
            return "TIME_MEAN"
        if self.function == "mean":
            return "FLOAT_MEAN" if self.of_floats else "INTEGER_MEAN"
        return "VARIANCE" if self.function == "var" else "STANDARD_DEVIATION"

    @property
    def divisor(self) -> float:
        """What a stored integer of the source is divided by to give its value."""
        return float(10 ** scale_of(self.source.type))

    @property
    def unit(self) -> int:
        """The part of `divisor` by which a mean is divided exactly."""
        return 10 ** exact_scale(self.source.type)


def overflow_error(name: str, dtype: pa.DataType) -> SchemaError:
    return SchemaError(f"the sum of column {name!r} overflows {dtype}: convert the column to a wider type first")


def python_integers(words: np.ndarray) -> np.ndarray:
    """Rows of two's complement words, as an array of Python's unbounded integers."""
    values = words[:, -1].view(np.int64).astype(object)
    for word in words.T[-2::-1]:
        values = values << 64 | word.astype(object)
    return values


def _integer_sums_on_cpu(result: Result) -> pa.Array:
    words, (lowest, highest) = host_words(result.states), bounds(result.dtype)
    sums = python_integers(words)
    if len(sums) and not lowest <= sums.min() <= sums.max() <= highest:
        raise overflow_error(result.source.name, result.dtype)
    wanted, signs = result.dtype.byte_width // 8, (words[:, -1:].view(np.int64) >> 63).view(np.uint64)
    data = np.hstack([words, *[signs] * (wanted - words.shape[1])])[:, :wanted]
    return pa.Array.from_buffers(result.dtype, len(sums), [None, pa.py_buffer(data.flatten())])


def _digit_results_on_cpu(result: Result, counts: np.ndarray) -> np.ndarray:
    """`float_mean` and `spread` of results.cu, operation for operation, so that both devices round alike."""
    states = host_words(result.states)
    digit_bits = DIGITS.constant("FLOAT_DIGIT_BITS" if result.of_floats else "INTEGER_DIGIT_BITS")
    exponents = digit_bits * (top_levels(states[:, 0]) - 1) + result.of_floats * DIGITS.constant("LEVEL_0_EXPONENT")
    positive, negative = (
        states[:, 0] & np.uint64(1 << DIGITS.constant(f"{sign}_INFINITY_BIT")) != 0 for sign in ("POSITIVE", "NEGATIVE")
    )

    def sums(name: str) -> np.ndarray:
        return python_integers(states[:, sum_words(name)])

    totals = (sums("HIGH") << digit_bits) + sums("LOW")
    if result.function in ("sum", "mean"):
        means = np.ldexp(totals.astype(np.float64) / counts, exponents)
        return np.select([positive & negative, positive, negative], [np.nan, np.inf, -np.inf], means)
    squares = (sums("HIGH_HIGH") << 2 * digit_bits) + (sums("HIGH_LOW") << digit_bits + 1) + sums("LOW_LOW")
    numerators = counts.astype(object) * squares - totals * totals
    variances = numerators.astype(np.float64) / (counts.astype(np.float64) * (counts - result.ddof))
    variances[positive | negative] = np.nan
    if result.function == "var":
        return np.ldexp(variances, 2 * exponents) / (result.divisor * result.divisor)
    return np.ldexp(np.sqrt(variances), exponents) / result.divisor


@np.errstate(all="ignore")
def _result_on_cpu(result: Result) -> pa.Array:
    if result.formula == "INTEGER_SUM":
        return _integer_sums_on_cpu(result)
    counts = np.ones(len(result.states), np.int64) if result.counts is None else np.asarray(result.counts)
    if result.formula == "TIME_MEAN":
        sums = python_integers(host_words(result.states))
        values = np.sign(sums) * (abs(sums) // np.maximum(counts, 1).astype(object))
    elif result.formula == "INTEGER_MEAN":
        means = python_integers(host_words(result.states)) / (np.maximum(counts, 1).astype(object) * result.unit)
        values = means.astype(np.float64) / (result.divisor / float(result.unit))
    else:
        values = _digit_results_on_cpu(result, counts)
    storage = f"{'f' if pa.types.is_floating(result.dtype) else 'i'}{result.dtype.byte_width}"
    return pa.array(values.astype(storage), mask=counts <= max(0, result.ddof)).view(result.dtype)


def _results_on_cpu(groups: Groups, results: Sequence[Result]) -> list[pa.ChunkedArray]:
    return [pa.chunked_array([_result_on_cpu(result)]) for result in results]


def limit_bytes(value: int) -> bytes:
    return value.to_bytes(8 * KERNELS.constant("MAX_SUM_WORDS"), "little", signed=True)


def _pack_result(result: Result, output: DeviceColumn) -> bytes:
    lowest, highest = bounds(result.dtype) if result.formula == "INTEGER_SUM" else (0, 0)
    return KERNELS.pack(
        "Result",
        states=result.states.data,
        counts=None if result.counts is None else result.counts.data,
        data=output.data,
        validity=output.validity,
        lowest=limit_bytes(lowest),
        highest=limit_bytes(highest),
        divisor=result.divisor,
        unit=limit_bytes(result.unit),
        ddof=result.ddof,
        formula=KERNELS.constant(result.formula),
        state_words=result.states.type.byte_width // 8,
        width=item_width(result.dtype),
        of_floats=result.of_floats,
    )


@or_on_cpu(_results_on_cpu)
def compute_results(groups: Groups, results: Sequence[Result]) -> list[AnyColumn]:
    """Returns each result as a column with a row for each group.

    The sum of no values is 0, and an integer or decimal sum that does not fit its type is a SchemaError. A mean or
    variance is null where the count is zero or not above `ddof`. The mean of times is rounded toward zero.
    """
    if not results:
        return []
    outputs = []
    for result in results:
        validity = None if result.counts is None else cuda.empty(bitmap_bytes(groups.count))
        data = cuda.empty(item_width(result.dtype) * groups.count)
        outputs.append(DeviceColumn(result.dtype, groups.count, validity, data))
    table = cuda.upload(KERNELS.join("Result", map(_pack_result, results, outputs)))
    can_overflow = any(result.formula == "INTEGER_SUM" for result in results)
    overflows = cuda.zeros(4 * len(results)) if can_overflow else None
    threads = KERNELS.constant("THREADS")
    grid = (cuda.blocks_for(groups.count, threads), len(results))
    KERNELS.launch("write_results", grid, threads, table, groups.count, overflows)
    if overflows is not None:
        flags = cuda.download(overflows, np.uint32)
        if flags.any():
            result = results[int(flags.argmax())]
            raise overflow_error(result.source.name, result.dtype)
    return list(outputs)
