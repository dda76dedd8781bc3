"""A scan's predicate as a tree of `and` and `or` over tests, for pruning.

Each test keeps two sets of rows: those that may pass it, and those that are certain to. Statistics shrink the first and
grow the second. `not` is pushed down to the tests, which De Morgan's laws allow in three-valued logic too.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgpuread.errors import SchemaError
from dgpuread.expr.arithmetic import MIRRORED
from dgpuread.expr.expressions import Call, ColumnRef, Expression, Literal, columns_of
from dgpuread.expr.literals import comparison_in, exact_values, is_null, natural, raw_value
from dgpuread.expr.lowering import result_type
from dgpuread.expr.registry import FUNCTIONS, Pruning
from dgpuread.parquet.statistics import Bounds
from dgpuread.scan.catalog import Catalog
from dgpuread.scan.rows import NO_ROWS, Rows
from dgpuread.table import types
from dgpuread.table.column import storage_type


@dataclass(eq=False)
class Test:
    """A condition that is not made of others. `op` is empty unless it tests the stored, flat column `key`."""

    expression: Expression
    negated: bool  # whether `expression` is the opposite of `op`
    possible: Rows
    certain: Rows = NO_ROWS
    # Rows whose minimum or maximum passes. A Bloom filter or a dictionary cannot rule those out, so is not read.
    witnessed: Rows = NO_ROWS
    key: str = ""
    # "lt", "le", "gt", "ge", "isin" or "startswith" with `values`, or "entries" for what only a dictionary can decide.
    # Equality and tests for null become "isin".
    op: str = ""
    values: pa.Array = None  # of the column's value type, except that a single text value is large_binary
    on_null: bool | None = None  # the op's result for a null, before it is negated
    on_nan: bool | None = None  # its result for NaN, which bounds do not cover. None if the column cannot hold one

    def tests(self) -> Iterator[Test]:
        yield self

    def copy(self) -> Test:
        return replace(self)

    @property
    def null_passes(self) -> bool:
        """Whether the condition, with its negation, is true of a null."""
        return self.on_null is not None and self.on_null != self.negated

    @property
    def nan_passes(self) -> bool:
        return self.on_nan is not None and self.on_nan != self.negated

    @property
    def seeks_values(self) -> bool:
        """Whether only some particular values pass, and no null does."""
        return self.op in ("isin", "startswith", "entries") and not self.negated and not self.on_null

    @property
    def uses_bounds(self) -> bool:
        """Whether a minimum, a maximum and a null count can say more than that all values are null."""
        return self.op not in ("", "entries")

    def verdicts(self, bounds: Bounds, dtype: pa.DataType) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair of bounds: whether its rows are possible, certain and witnessed. `dtype` is the column's."""
        may_hold, may_fail, witnessed = self._outcomes(bounds, dtype)
        may_hold, may_fail = may_hold | (self.on_nan is True), may_fail | (self.on_nan is False)
        if self.negated:
            may_hold, may_fail = may_fail, may_hold
        possible = (may_hold & ~bounds.all_null) | (bounds.may_have_nulls & self.null_passes)
        certain = ~(may_fail & ~bounds.all_null) & ~(bounds.may_have_nulls & (not self.null_passes))
        return possible, certain, witnessed

    def apply_bounds(self, bounds: Bounds, dtype: pa.DataType, starts: np.ndarray, stops: np.ndarray) -> None:
        """Learn from the bounds of these intervals of rows."""
        possible, certain, witnessed = self.verdicts(bounds, dtype)
        self.rule_out(starts[~possible], stops[~possible])
        if certain.any():
            self.certain |= Rows.of(starts[certain], stops[certain])
        if witnessed.any():
            self.witnessed |= Rows.of(starts[witnessed], stops[witnessed])

    def rule_out(self, starts: np.ndarray, stops: np.ndarray) -> None:
        if len(starts):
            self.possible -= Rows.of(starts, stops)

    def _outcomes(self, bounds: Bounds, dtype: pa.DataType) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair of bounds: whether the op may be true within it, may be false, and is true of a bound."""
        maybe, never = np.ones(len(bounds.min), bool), np.zeros(len(bounds.min), bool)
        if self.uses_bounds and not len(self.values):
            return never, maybe, never
        if not self.uses_bounds or bounds.min.null_count == len(maybe):
            return maybe, maybe, never
        values = _prefix_range(self.values[0].as_py()) if self.op == "startswith" else self.values
        try:
            low, high, ranks = _ranked(bounds.min, bounds.max, values, dtype)
        except pa.ArrowException:  # a bound does not fit the dataset's finer unit
            return maybe, maybe, never
        match self.op:
            case "isin":
                ranks.sort()
                below_low, up_to_high = ranks.searchsorted(low), ranks.searchsorted(high, "right")
                hit = (ranks.searchsorted(low, "right") > below_low) | (ranks.searchsorted(high) < up_to_high)
                return up_to_high > below_low, ~(hit & (low == high)), hit
            case "startswith":
                first, after = (*ranks, np.inf)[:2]
                hit_low, hit_high = ((end >= first) & (end < after) for end in (low, high))
                return (high >= first) & (low < after), ~(hit_low & hit_high), hit_low | hit_high
        at_low, at_high = (getattr(operator, self.op)(end, ranks[0]) for end in (low, high))
        return at_low | at_high, ~(at_low & at_high), never


@dataclass(eq=False)
class Junction:
    op: str  # "and" or "or"
    parts: list[Condition]

    def tests(self) -> Iterator[Test]:
        for part in self.parts:
            yield from part.tests()

    def copy(self) -> Junction:
        return Junction(self.op, [part.copy() for part in self.parts])

    def _joined(self, rows: list[Rows]) -> Rows:
        return functools.reduce(operator.and_, rows) if self.op == "and" else Rows.union(rows)

    @property
    def possible(self) -> Rows:
        return self._joined([part.possible for part in self.parts])

    @property
    def certain(self) -> Rows:
        return self._joined([part.certain for part in self.parts])


Condition = Test | Junction


def _prefix_range(prefix: bytes) -> pa.Array:
    """The prefix, and the first string after all that start with it, if there is one."""
    stem = prefix.rstrip(b"\xff")
    return pa.array([prefix, stem[:-1] + bytes([stem[-1] + 1])] if stem else [prefix], types.BYTES)


def _ranked(
    low: pa.Array, high: pa.Array, values: pa.Array, dtype: pa.DataType
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bounds and values as ranks in their common order, so that NumPy can compare any type.

    An unknown minimum ranks below everything, and an unknown maximum above.
    """
    family, plain = types.family(dtype), storage_type(dtype)
    if family == "decimal":
        plain = types.decimal_type(plain.precision, plain.scale)
    shared = types.BYTES if family in types.TEXT else types.FLOAT64 if family == "float" else plain
    arrays = (getattr(array, "storage", array) for array in (low, high, values))
    every = pa.concat_arrays([array if array.type == shared else array.cast(shared) for array in arrays])
    ranks, count = pc.rank(every, tiebreaker="dense").to_numpy().astype(np.int64), len(low)
    if every.null_count:
        unknown = every.is_null().to_numpy(zero_copy_only=False)
        ranks[:count][unknown[:count]] = 0
        ranks[count:][unknown[count:]] = len(every) + 1
    return ranks[:count], ranks[count : 2 * count], ranks[2 * count :]


def with_leaf_columns(expression: Expression, catalog: Catalog) -> Expression:
    """`expression` with each field of a struct column named by its dotted path, so that it is read alone."""

    @functools.cache
    def rewritten(node: Expression) -> Expression:
        if not isinstance(node, Call):
            return node
        match node := Call(node.op, tuple(map(rewritten, node.args))):
            case Call("field", (ColumnRef(parent), Literal(str(name)))) if "." not in name:
                path = f"{parent}.{name}"
                if catalog.has(path) and path not in catalog.all_keys and not _is_dotted_top(parent, catalog):
                    return ColumnRef(path)
        return node

    return rewritten(expression)


def _is_dotted_top(name: str, catalog: Catalog) -> bool:
    return "." in name and name in catalog.all_keys


def check_predicate(predicate: Expression, catalog: Catalog) -> None:
    names = sorted(columns_of(predicate))
    dtype = result_type(predicate, pa.schema([(name, catalog.type(name)) for name in names]))
    if dtype not in (types.BOOL, pa.null()):
        raise SchemaError(f"a filter must be boolean, and {predicate} is {dtype}")


def condition_of(expression: Expression, catalog: Catalog, rows: Rows, negated: bool = False) -> Condition:
    """The tree for a predicate that has been checked. At first all of `rows` are possible, and none is certain."""
    match expression:
        case Call("not", (inner,)):
            return condition_of(inner, catalog, rows, not negated)
        case Call(op, args) if op in ("and", "or"):
            op = "and" if (op == "and") != negated else "or"
            parts = [condition_of(arg, catalog, rows, negated) for arg in args]
            nested = (part.parts if isinstance(part, Junction) and part.op == op else [part] for part in parts)
            return Junction(op, [part for own in nested for part in own])
    test = Test(Call("not", (expression,)) if negated else expression, negated, rows)
    match expression:
        case ColumnRef(key):
            _describe(test, catalog, key, "eq", [True])
        case Call(op, (Literal(value), ColumnRef(key))) if FUNCTIONS[op].pruning is Pruning.COMPARISON:
            _describe(test, catalog, key, MIRRORED[op], [value])
        case Call(op, (ColumnRef(key), *others)):
            settings = [other.value for other in others if isinstance(other, Literal)]
            if len(settings) == len(others):
                _describe(test, catalog, key, op, settings)
    return test


def _describe(test: Test, catalog: Catalog, key: str, function: str, settings: list[Any]) -> None:
    """Fill in what `function(key, *settings)` asks of the column, by the function's pruning rule."""
    dtype, rule = types.value_type(catalog.type(key)), FUNCTIONS[function].pruning
    if rule is Pruning.NONE or key in catalog.constants or types.family(dtype) in ("other", "null"):
        return
    if rule in (Pruning.COMPARISON, Pruning.PREFIX) and is_null(settings[0]):
        test.possible = NO_ROWS
        return
    test.key, test.op, test.values, on_nan = key, "isin", pa.nulls(0, dtype), False
    match rule:
        case Pruning.NULL:
            test.on_null = True
        case Pruning.MISSING:
            test.on_null = on_nan = True
        case Pruning.MEMBERSHIP:
            test.values, on_nan = exact_values(settings[0], dtype)
            test.on_null = on_nan
        case Pruning.ENTRIES:
            test.op = "entries"
        case Pruning.PREFIX:
            test.op, test.values = "startswith", pa.array([raw_value(natural(settings[0]))], types.BYTES)
        case Pruning.COMPARISON:
            restated = comparison_in(function, settings[0], dtype)
            if isinstance(restated, tuple):
                op, test.values = restated[0], pa.repeat(restated[1], 1)
            else:  # Every value gives the same result, as it does in a test against an empty set.
                op = "ne" if restated else "eq"
            test.op = "isin" if op in ("eq", "ne") else op
            test.negated ^= op == "ne"
    test.on_nan = on_nan if types.family(dtype) == "float" else None
