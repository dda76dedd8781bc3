"""Carries out instructions on pyarrow, one whole column at a time."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError
from dgpuread.expr.instructions import Instruction, in_order
from dgpuread.expr.literals import raw_array
from dgpuread.expr.twins import by_numpy, concatenated
from dgpuread.table.column import storage_type
from dgpuread.table.types import BYTES, FLOAT64, INT64, INT128, INT256, TEMPORAL, family, machine_type

# Wide integers are checked for overflow by a float estimate. This margin times 10 ** digits exceeds every decimal by
# more than the estimate's error, and still fits the 128 or 256 bits.
WIDE_MARGIN = 1.5

_PYARROW = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "and": "and_kleene",
    "or": "or_kleene",
    "not": "invert",
    "is_null": "is_null",
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
}


def _stored_integer(dtype: pa.DataType) -> pa.DataType | None:
    if family(dtype) == "decimal" or family(dtype) in TEMPORAL:
        return {4: pa.int32(), 8: INT64, 16: INT128, 32: INT256}[dtype.byte_width]
    return None


def to_machine(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if family(array.type) == "other":
        return array
    stored = _stored_integer(array.type)
    return (array.view(stored) if stored else array).cast(machine_type(array.type), safe=False)


def from_machine(array: pa.Array, dtype: pa.DataType) -> pa.ChunkedArray:
    plain = storage_type(dtype)
    if stored := _stored_integer(plain):
        chunks = [array.cast(stored, safe=False).view(plain)]
    else:
        chunks = _narrowed(array, plain)
    return pa.chunked_array(chunks if plain == dtype else [dtype.wrap_array(chunk) for chunk in chunks], dtype)


def _narrowed(array: pa.Array, dtype: pa.DataType) -> list[pa.Array]:
    """`array` as `dtype`, in as many chunks as 32-bit offsets need."""
    if array.type != BYTES or array.nbytes < 2**31 or len(array) < 2:
        return [(pa.concat_arrays([array]) if array.offset else array).cast(dtype)]
    return _narrowed(array[: len(array) // 2], dtype) + _narrowed(array[len(array) // 2 :], dtype)


def _input(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if family(column.type) == "other":
        return column
    return _joined([to_machine(chunk) for chunk in column.chunks], machine_type(column.type))


def _joined(chunks: list[pa.Array], dtype: pa.DataType) -> pa.Array:
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [pa.nulls(0, dtype)])


def _wide_to_float(array: pa.Array) -> pa.Array:
    """Adds up the 64-bit words from the top, as the kernel does, so that both devices estimate alike."""
    magnitude, count = pc.abs(array), array.type.byte_width // 8
    words = np.frombuffer(magnitude.buffers()[1] or b"", np.uint64, len(array) * count).reshape(-1, count)
    total = pa.array(functools.reduce(lambda high, word: high * 2.0**64 + word, words.T[::-1], 0.0))
    return pc.multiply(total, pc.sign(array).cast(FLOAT64))


def _convert(array: pa.Array, dtype: pa.DataType) -> pa.Array:
    if dtype == pa.float16():
        return by_numpy(lambda values: values.astype(np.float16))(array)
    return array.cast(dtype, safe=False)


def _wide(instruction: Instruction, a: pa.Array, b: pa.Array) -> pa.Array:
    dtype = a.type
    if instruction.op in ("floordiv", "mod"):
        pairs = zip(a.to_pylist(), b.to_pylist(), strict=True)
        values = [getattr(operator, instruction.op)(int(x or 0), int(y or 1)) for x, y in pairs]
        return pc.if_else(pc.and_(a.is_valid(), b.is_valid()), raw_array(values, dtype), None)
    function = getattr(pc, _PYARROW[instruction.op])
    if instruction.failure:
        estimate = pc.max(pc.abs(function(_wide_to_float(a), _wide_to_float(b)))).as_py() or 0
        if estimate > WIDE_MARGIN * 10**dtype.precision:
            raise instruction.error()
    # pyarrow refuses operands whose declared digits could overflow, but computes on all their bits.
    short = pa.decimal128(1) if dtype == INT128 else pa.decimal256(1)
    return function(a.view(short), b.view(short)).view(dtype)


def _position(values: pa.Array, members: pa.Array) -> pa.Array:
    """Where each value is among `members`, or null."""
    members = to_machine(members)
    if family(values.type) == "float":  # Adding zero makes -0.0 into 0.0.
        values, members = (pc.add(each, pa.scalar(0, values.type)) for each in (values, members))
    return pc.index_in(values, members)


def _run(instruction: Instruction, args: list[Any], rows: int) -> Any:
    """The instruction's values in its machine type. A literal is a scalar."""
    op, dtype = instruction.op, machine_type(instruction.type)
    if op == "literal":
        if family(dtype) == "other":
            return pa.scalar(None, dtype) if instruction.value is None else instruction.value
        return pa.scalar(None, dtype) if instruction.value is None else raw_array([instruction.value], dtype)[0]

    def whole(values: Any) -> pa.Array:
        return pa.repeat(values, rows) if isinstance(values, pa.Scalar) else values

    first = whole(args[0])
    match op:
        case "view":
            return first
        case "decode":
            return _joined([to_machine(chunk.dictionary).take(chunk.indices) for chunk in first.chunks], dtype)
        case "convert":
            return _convert(first, dtype)
        case "add" | "sub" | "mul" | "floordiv" | "mod" if family(dtype) == "decimal":
            return _wide(instruction, first, whole(args[1]))
        case "floordiv" | "mod":
            return by_numpy(getattr(operator, op))(first, args[1])
        case "choose":
            return pc.if_else(first.fill_null(False), *args[1:])
        case "require":
            if pc.any(pc.and_not(first.is_valid(), args[1])).as_py():
                raise instruction.error()
            return first
        case "isin":
            return pc.if_else(first.is_valid(), _position(first, instruction.value).is_valid(), None)
        case "index_in":
            members, numbers = instruction.value
            return pc.if_else(first.is_valid(), pa.array(numbers).take(_position(first, members)).fill_null(-1), None)
        case "concat":
            return concatenated(first, *args[1:])
        case "call":
            assert instruction.body and instruction.body.twin
            return instruction.body.twin(first, *args[1:])
    return getattr(pc, _PYARROW[op] + ("_checked" if instruction.failure else ""))(first, *args[1:])


def run_on_cpu(
    inputs: Mapping[Instruction, pa.ChunkedArray], outputs: Sequence[Instruction], rows: int
) -> list[pa.ChunkedArray]:
    """The columns of `outputs`. Each intermediate array is freed after its last use."""
    instructions = in_order(outputs, inputs)
    uses = Counter(
        [*outputs, *(arg for instruction in instructions if instruction not in inputs for arg in instruction.args)]
    )
    values: dict[Instruction, Any] = {}
    for instruction in instructions:
        if instruction in inputs:
            values[instruction] = _input(inputs[instruction])
            continue
        try:
            result = _run(instruction, [values[arg] for arg in instruction.args], rows)
        except (pa.ArrowInvalid, UnicodeDecodeError) as error:
            if instruction.failure:
                raise instruction.error() from None
            raise SchemaError(f"cannot compute {instruction.origin}: {error}") from None
        values[instruction] = result.combine_chunks() if isinstance(result, pa.ChunkedArray) else result
        for arg in instruction.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return [from_machine(values[instruction], instruction.type) for instruction in outputs]
