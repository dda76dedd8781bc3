"""Generates one kernel that computes some instructions for every row, and launches it.

The source holds only ops, machine types and positions. Addresses and literals reach the kernel in an array of words,
so one compiled kernel serves every expression of its shape.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread import cuda
from dgpuread.expr.instructions import Instruction, Launch, in_order
from dgpuread.ops.evaluate.copy_text import copied_text, sizes_to_offsets
from dgpuread.ops.evaluate.cpu import WIDE_MARGIN, to_machine
from dgpuread.parquet.runs import offsets_from_counts
from dgpuread.table.arrow import fixed_values, string_bytes
from dgpuread.table.column import DeviceColumn, Layout, address, bitmap_bytes, item_width, layout_of
from dgpuread.table.types import BYTES, INT128, INT256, machine_type

HEADER = cuda.Module("ops/evaluate/evaluate.cuh")
# In a short kernel a thread takes several rows, to keep more loads in flight. A long kernel has enough with one.
SHORT_KERNEL_INSTRUCTIONS, SHORT_KERNEL_ROWS = 40, 4
MAX_ARGUMENT_WORDS = 500  # So many fit in the 4 KiB of a kernel's arguments. More are read from device memory.
ALIGNMENT = 16  # bytes, of the widest load that a kernel makes

_C_TYPES = {
    pa.bool_(): "bool",
    **{pa.type_for_alias(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{pa.type_for_alias(f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    pa.float16(): "u16",
    pa.float32(): "float",
    pa.float64(): "double",
    INT128: "i128",
    INT256: "i256",
    BYTES: "Text",
}
_FLOATS, _WIDE = ("float", "double"), {"i128": INT128, "i256": INT256}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "{0} == {1}", "ne": "!({0} == {1})", "le": "{0} <= {1}", "ge": "{1} <= {0}"}
_COMPARISONS |= {"lt": "!({1} <= {0})", "gt": "!({0} <= {1})"}
_FLOAT_COMPARISONS = _COMPARISONS | {"lt": "{0} < {1}", "gt": "{0} > {1}"}  # NaN is in no order

_SOURCE = """{includes}

struct Arguments {{ {words}; }};

struct Row {{
    {fields}

    // Past the end, `row` is the last row again. `own_row` is never shared, so it picks the room to print in.
    static DEVICE Row compute(const Arguments& words, u64 constants, i64 row, i64 own_row, u32& failure) {{
        {statements}
        return {{{results}}};
    }}

    DEVICE void write(const Arguments& words, i64 row, bool live) const {{
        {stores}
    }}
}};

KERNEL(THREADS) evaluate(Arguments words, u64 constants, i64 rows) {{
    evaluate_tile<Row, {rows}>(words, constants, rows);
}}
"""


@functools.cache
def generated_module(source: str) -> cuda.Module:
    return cuda.Module("ops/expression", source)


def _c_type(dtype: pa.DataType) -> str | None:
    """None for a nested type or a dictionary, of which a kernel can only ask whether it is null."""
    return _C_TYPES.get(machine_type(dtype))


def fixed_width(dtype: pa.DataType) -> int:
    return item_width(dtype) if layout_of(dtype) is Layout.FIXED else 0


@dataclass(frozen=True)
class _Value:
    """How the source refers to the result of an instruction."""

    name: str
    type: str | None
    valid: str  # a C++ condition: that the value is not null
    nullable: bool  # whether that condition may be false with these inputs


class Program:
    """The source and the constants of one kernel. `inputs` says of each input column whether it may hold nulls."""

    def __init__(self, inputs: Mapping[Instruction, bool], outputs: Sequence[Instruction]) -> None:
        self._instructions, self._outputs = in_order(outputs, inputs), outputs
        self._words = [HEADER.constant("NO_FAILURE")]  # The kernel overwrites this one if an instruction fails.
        # One kernel serves any mix of inputs with and without bitmaps, and a leaner one serves those with none.
        self._nulls = any(inputs.get(instruction) for instruction in self._instructions)
        # Each of these three is keyed by the number of the word that holds the address.
        self._arrays: dict[int, np.ndarray] = {}
        self._buffers: dict[int, Callable[[Mapping[Instruction, DeviceColumn]], cuda.Buffer | None]] = {}
        self._room_bytes: dict[int, int] = {}
        self._headers = {"evaluate.cuh": None}
        self._values: dict[Instruction, _Value] = {}
        self._statements: list[str] = []
        self._stores: list[str] = []
        simple = all(_c_type(instruction.type) not in ("Text", "i256") for instruction in self._instructions)
        self._per_thread = SHORT_KERNEL_ROWS if simple and len(self._instructions) <= SHORT_KERNEL_INSTRUCTIONS else 1
        for number, instruction in enumerate(self._instructions):
            self._values[instruction] = self._define(number, instruction, inputs)
        results: list[_Value] = []
        for instruction in outputs:
            self._store(len(results), instruction)
            valid = self._values[instruction].valid
            results += [replace(self._values[part], valid=valid) for part in _parts(instruction)]
        self._can_fail = any(each.failure for each in self._instructions if each not in inputs)
        self._by_value = len(self._words) <= MAX_ARGUMENT_WORDS
        self.source = _SOURCE.format(
            includes="\n".join(f'#include "ops/evaluate/{header}"' for header in self._headers),
            words=f"u64 at[{len(self._words)}]" if self._by_value else "const u64* at",
            rows=self._per_thread,
            fields="\n    ".join(f"{value.type} value{i}; bool valid{i};" for i, value in enumerate(results)),
            statements="\n        ".join(self._statements),
            results=", ".join(f"{value.name}, {value.valid}" for value in results),
            stores="\n        ".join(self._stores),
        )
        self._module = generated_module(self.source)
        self._constants = self._packed()

    def _word(self, value: int) -> str:
        self._words.append(value % 2**64)
        return f"words.at[{len(self._words) - 1}]"

    def _array(self, values: np.ndarray) -> str:
        """The address of an array of constants. The arrays are uploaded in one buffer, after the words."""
        self._arrays[len(self._words)] = values
        return f"constants + {self._word(0)}"

    def _buffer(self, instruction: Instruction, name: str, entries: bool = False) -> str:
        """The address of a buffer of an input or an output, or with `entries`, of its dictionary."""
        self._buffers[len(self._words)] = lambda columns: getattr(
            columns[instruction].children[0] if entries else columns[instruction], name
        )
        return self._word(0)

    def _packed(self) -> np.ndarray:
        """The words and then the arrays, with each array's word set to its offset."""

        def padded(values: np.ndarray) -> np.ndarray:
            data = np.ascontiguousarray(values).view(np.uint8)
            return np.append(data, np.zeros(-len(data) % ALIGNMENT, np.uint8)).view(np.uint64)

        parts = [padded(values) for values in (np.array(self._words, np.uint64), *self._arrays.values())]
        parts[0][list(self._arrays)] = np.cumsum([part.nbytes for part in parts])[:-1]
        return np.concatenate(parts)

    def _literal(self, instruction: Instruction, dtype: str) -> str:
        if dtype == "Text":
            data = self._array(np.frombuffer(instruction.value, np.uint8))
            return f"Text{{reinterpret_cast<const u8*>({data}), i64({self._word(len(instruction.value))})}}"
        bits, width = instruction.value, item_width(machine_type(instruction.type))
        if pa.types.is_floating(machine_type(instruction.type)):
            bits = np.array(bits, f"f{width}").view(f"u{width}")
        words = ", ".join(self._word(int(bits) >> shift) for shift in range(0, 8 * width, 64))
        return f"from_words<{dtype}>({words})"

    def _load(self, instruction: Instruction, entries: bool = False) -> str:
        """An input's value in this row, or with `entries`, the dictionary entry that its code stands for."""
        dtype, row = (instruction.type.value_type, self._code(instruction)) if entries else (instruction.type, "row")
        data = self._buffer(instruction, "data", entries)
        if _c_type(dtype) != "Text":
            return f"load<{_c_type(dtype)}>({data}, {row})"
        offsets = self._buffer(instruction, "offsets", entries)
        return f"load_text({data}, {offsets}, {self._word(fixed_width(dtype))}, {row})"

    def _is_valid(self, instruction: Instruction, entries: bool = False) -> str:
        if not self._nulls:
            return "true"
        row = self._code(instruction) if entries else "row"
        return f"load_valid({self._buffer(instruction, 'validity', entries)}, {row})"

    def _code(self, instruction: Instruction) -> str:
        return f"load<i32>({self._buffer(instruction, 'data')}, row)"

    def _position_in(self, value: _Value, members: pa.Array) -> str:
        """The value's position among sorted, distinct machine values, or -1."""
        if members.type == BYTES:
            sizes, text = string_bytes(members)
            arrays = [text, offsets_from_counts(sizes)]
        else:
            arrays = [fixed_values(members)]
        return f"position_in({', '.join([value.name, *map(self._array, arrays), self._word(len(members))])})"

    def _call(self, instruction: Instruction, args: list[_Value], fails: str) -> str:
        assert instruction.body is not None
        header, _, function = instruction.body.gpu.rpartition(":")
        if header:
            self._headers[header] = None
        arguments = [arg.name for arg in args]
        if instruction.launch in (Launch.SUM, Launch.MIN):  # The whole row is one stretch.
            arguments += ["0", f"{args[0].name}.size"]
        if room_bytes := instruction.body.room_bytes:
            self._room_bytes[len(self._words)] = room_bytes
            arguments.append(f"reinterpret_cast<u8*>({self._word(0)} + own_row * {self._word(room_bytes)})")
        if instruction.failure:
            arguments.append(fails)
        return f"{function}({', '.join(arguments)})"

    def _define(self, number: int, instruction: Instruction, inputs: Mapping[Instruction, bool]) -> _Value:
        """Add the statements that give `v<number>`, its validity `k<number>`, and whether it fails, `f<number>`."""
        name, valid, fails, dtype = f"v{number}", f"k{number}", f"f{number}", _c_type(instruction.type)
        if instruction.op == "literal":
            if dtype:
                initial = "" if instruction.value is None else self._literal(instruction, dtype)
                self._statements.append(f"const {dtype} {name}{{{initial}}};")
            return _Value(name, dtype, "false" if instruction.value is None else "true", instruction.value is None)
        if instruction in inputs:
            self._statements.append(f"const bool {valid} = {self._is_valid(instruction)};")
            if dtype:
                self._statements.append(f"const {dtype} {name} = {self._load(instruction)};")
            return _Value(name, dtype, valid, inputs[instruction])
        args = [self._values[arg] for arg in instruction.args]
        if instruction.op == "view":
            return args[0]
        condition, nullable = self._validity(instruction, args)
        self._statements.append(f"const bool {valid} = {condition};")
        if instruction.failure:
            self._statements.append(f"bool {fails} = false;")
        if dtype and instruction.op != "concat":  # A concatenation is only ever stored, part by part.
            self._statements.append(f"const {dtype} {name} = {self._formula(instruction, args, dtype, valid, fails)};")
        if instruction.failure:
            self._statements.append(f"if ({valid} & {fails}) failure = lesser(failure, {number}u);")
        return _Value(name, dtype, valid, nullable)

    def _validity(self, instruction: Instruction, args: list[_Value]) -> tuple[str, bool]:
        a, b = args[0], args[-1]
        match instruction.op:
            case "is_null":
                return "true", False
            case "require":
                return a.valid, a.nullable
            case "decode":
                return f"{a.valid} && {self._is_valid(instruction.args[0], entries=True)}", a.nullable
            case "choose":
                nullable = args[1].nullable or (b.nullable and not instruction.value)
                return f"{a.valid} & {a.name} ? {args[1].valid} : {b.valid}", nullable
            case "and" | "or":
                sign = "!" if instruction.op == "and" else ""
                decided = f"({a.valid} & {sign}{a.name}) | ({b.valid} & {sign}{b.name})"
                return f"({a.valid} & {b.valid}) | {decided}", a.nullable or b.nullable
        return " & ".join(arg.valid for arg in args), any(arg.nullable for arg in args)

    def _formula(self, instruction: Instruction, args: list[_Value], dtype: str, valid: str, fails: str) -> str:
        op, a, b = instruction.op, args[0], args[-1]
        match op:
            case "decode":
                return f"{valid} ? {self._load(instruction.args[0], entries=True)} : {dtype}{{}}"
            case "convert":
                return _conversion(a, instruction.args[0].type, dtype, instruction.type)
            case "add" | "sub" | "mul" | "div":
                result = f" {_SYMBOLS[op]} ".join
                if not instruction.failure:
                    return result([a.name, b.name])
                if dtype in _WIDE:
                    estimate = result(f"to_double({arg.name})" for arg in args)
                    limit = WIDE_MARGIN * 10 ** _WIDE[dtype].precision
                    return f"({fails} = fabs({estimate}) > {limit}, {result([a.name, b.name])})"
                wide = result(f"widened({arg.name})" for arg in args)
                return f"({fails} = {wide} != widened({dtype}({wide})), {dtype}({wide}))"
            case _ if op in _COMPARISONS:
                return (_FLOAT_COMPARISONS if a.type in _FLOATS else _COMPARISONS)[op].format(a.name, b.name)
            case "and":
                return f"(!{a.valid} | {a.name}) & (!{b.valid} | {b.name})"
            case "or":
                return f"({a.valid} & {a.name}) | ({b.valid} & {b.name})"
            case "not":
                return f"!{a.name}"
            case "is_null":
                return f"!{a.valid}"
            case "choose":
                return f"{a.valid} & {a.name} ? {args[1].name} : {b.name}"
            case "require":
                return f"({fails} = {b.valid} & !{b.name}, {a.name})"
            case "isin":
                return f"{self._position_in(a, pc.unique(to_machine(instruction.value)).sort())} >= 0"
            case "index_in":
                keys, numbers = instruction.value
                order = pc.sort_indices(keys := to_machine(keys)).to_numpy()
                return f"number_at({self._array(numbers[order])}, {self._position_in(a, keys.take(order))})"
            case "floordiv" | "mod":
                return f"{op}({a.name}, {b.name})"
        return self._call(instruction, args, fails)

    def _store(self, field: int, instruction: Instruction) -> None:
        """Store an output from the fields of `Row`, starting with number `field`.

        Text is not copied here. The column's data receives the address of each part, and its offsets the size.
        """
        value, valid, parts = self._values[instruction], f"valid{field}", len(_parts(instruction))
        if self._nulls or value.nullable:
            self._stores.append(f"store_valid({self._buffer(instruction, 'validity')}, row, live, {valid});")
        data = self._buffer(instruction, "data")
        if value.type != "Text":
            self._stores.append(f"if (live) store({data}, row, {valid} ? value{field} : {value.type}{{}});")
            return
        sizes, null_size = self._buffer(instruction, "offsets"), self._word(fixed_width(instruction.type))
        for part in range(parts):
            text, at = f"value{field + part}", f"row * {parts} + {part}"
            self._stores.append(f"if (live) store({data}, {at}, {valid} ? u64({text}.data) : 0);")
            self._stores.append(f"if (live) store({sizes}, {at}, {valid} ? u64({text}.size) : {null_size});")

    def _allocated(self, instruction: Instruction, rows: int) -> DeviceColumn:
        value = self._values[instruction]
        validity = cuda.empty(bitmap_bytes(rows)) if value.nullable else None
        if value.type == "Text":
            parts = rows * len(_parts(instruction))
            return DeviceColumn(instruction.type, rows, validity, cuda.empty(8 * parts), cuda.empty(8 * (parts + 1)))
        return DeviceColumn(instruction.type, rows, validity, cuda.empty(item_width(instruction.type) * rows))

    def run(self, inputs: Mapping[Instruction, DeviceColumn], rows: int) -> dict[Instruction, DeviceColumn]:
        """Waits for the device once, and only if an instruction can fail or an output is text."""
        threads = HEADER.constant("THREADS")
        results = {instruction: self._allocated(instruction, rows) for instruction in self._outputs}
        columns, filled = {**inputs, **results}, self._constants.copy()
        rooms = {word: cuda.empty(size * (rows + threads)) for word, size in self._room_bytes.items()}
        of_columns = {word: find(columns) for word, find in self._buffers.items()}
        for word, buffer in (rooms | of_columns).items():
            filled[word] = address(buffer)
        constants = cuda.upload(filled) if self._arrays or self._can_fail or not self._by_value else cuda.empty(0)
        blocks = cuda.blocks_for(rows, threads * self._per_thread)
        self._module.launch("evaluate", blocks, threads, filled if self._by_value else constants, constants, rows)
        texts = {instruction: column for instruction, column in results.items() if column.offsets}
        totals = [sizes_to_offsets(column.offsets) for column in texts.values()]
        if not totals and not self._can_fail:
            return results
        numbers = np.concatenate(cuda.download_all([*totals, constants.view(0, 8 * self._can_fail)])).view(np.int64)
        if self._can_fail and numbers[-1] != HEADER.constant("NO_FAILURE"):
            raise self._instructions[numbers[-1]].error()
        for (instruction, column), size in zip(texts.items(), numbers.tolist(), strict=False):
            results[instruction] = copied_text(column, size)
        return results


def _parts(output: Instruction) -> Sequence[Instruction]:
    return output.args if output.op == "concat" else [output]


def _conversion(value: _Value, source: pa.DataType, dtype: str, target: pa.DataType) -> str:
    if machine_type(source) == pa.float16():
        return f"from_half({value.name})"
    if machine_type(target) == pa.float16():
        return f"to_half({value.name})"
    return f"{dtype}(i128({value.name}))" if "i256" in (value.type, dtype) else f"{dtype}({value.name})"
