"""Plans a join from two schemas: its keys, and its output columns under the names that pandas gives them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from dgpuread.errors import SchemaError
from dgpuread.table.table import field_index
from dgpuread.table.types import common_type, is_flat, is_period, plain_type, value_type

Side = Literal["left", "right"]
Names = str | Sequence[str] | None

HOWS = ("inner", "left", "right", "outer", "leftsemi", "leftanti")
_SYNONYMS = {"left_anti": "leftanti"}  # pandas' spelling; the others are Dask's and cuDF's


def other_side(side: Side) -> Side:
    return "right" if side == "left" else "left"


@dataclass(frozen=True)
class Output:
    """An output column and the input column that it comes from. A key with one name on both sides has two."""

    field: pa.Field
    left: str | None
    right: str | None

    def source(self, side: Side) -> str | None:
        return self.left if side == "left" else self.right


@dataclass(frozen=True)
class JoinPlan:
    """A checked join. It refers to columns by name, so a table may have more or fewer than the planned schema."""

    how: str
    nulls_equal: bool
    left_keys: tuple[pa.Field, ...]
    right_keys: tuple[pa.Field, ...]
    outputs: tuple[Output, ...]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([output.field for output in self.outputs])

    @functools.cached_property
    def description(self) -> str:
        """A text that is the same for equal plans, in any process."""
        fields = [(f.name, str(f.type), f.nullable) for f in (*self.left_keys, *self.right_keys, *self.schema)]
        sources = [(output.left, output.right) for output in self.outputs]
        return repr((self.how, self.nulls_equal, fields, sources))

    @property
    def filters_left(self) -> bool:
        """Whether the result is rows of the left side alone, each at most once."""
        return self.how in ("leftsemi", "leftanti")

    def key_fields(self, side: Side) -> tuple[pa.Field, ...]:
        return self.left_keys if side == "left" else self.right_keys

    def keys(self, side: Side) -> tuple[str, ...]:
        return tuple(field.name for field in self.key_fields(side))

    def keeps_unmatched(self, side: Side) -> bool:
        return self.how in (side, "outer", f"{side}anti")

    def keeps(self, side: Side) -> bool:
        """Whether some rows of this side come out alone, depending on whether anything matched them."""
        return self.keeps_unmatched(side) or self.how == f"{side}semi"

    def needs(self, side: Side) -> list[str]:
        """The columns that are read from this side."""
        sources = (output.source(side) for output in self.outputs)
        return [name for name in dict.fromkeys([*self.keys(side), *sources]) if name is not None]

    def select(self, names: Sequence[str]) -> JoinPlan:
        """The same join, making only these output columns."""
        return replace(self, outputs=tuple(self.outputs[field_index(self.schema, name)] for name in names))


def plan_join(
    left: pa.Schema,
    right: pa.Schema,
    how: str = "inner",
    on: Names = None,
    left_on: Names = None,
    right_on: Names = None,
    suffixes: Sequence[str | None] = ("_x", "_y"),
    nulls_equal: bool = True,
) -> JoinPlan:
    """Checks the arguments of a merge, and plans it."""
    how = _SYNONYMS.get(how, how)
    if how not in HOWS:
        raise ValueError(f"how must be one of {', '.join(HOWS)}, not {how!r}")
    if isinstance(suffixes, str) or len(suffixes) != 2:
        raise ValueError(f"suffixes must be a pair, such as ('_x', '_y'), not {suffixes!r}")
    left_names, right_names = key_names(left, right, on, left_on, right_on)
    left_keys = tuple(left.field(field_index(left, name)) for name in left_names)
    right_keys = tuple(right.field(field_index(right, name)) for name in right_names)
    for a, b in zip(left_keys, right_keys, strict=True):
        _check_comparable(a, b)
    plan = JoinPlan(how, bool(nulls_equal), left_keys, right_keys, ())
    plan = replace(plan, outputs=_outputs(plan, left, right, suffixes))
    if repeated := [name for name, count in Counter(plan.schema.names).items() if count > 1]:
        raise SchemaError(f"the merge would have several columns named {repeated}: rename them or change suffixes=")
    return plan


def key_names(left: pa.Schema, right: pa.Schema, on: Names, left_on: Names, right_on: Names) -> list[list[str]]:
    """Returns the names of the left keys and of the right keys, from the arguments of a merge."""
    if on is not None and (left_on is not None or right_on is not None):
        raise ValueError("give either on=, or left_on= and right_on=")
    if left_on is None and right_on is None:
        left_on = right_on = [name for name in left.names if name in right.names] if on is None else on
        if on is None and not left_on:
            raise SchemaError("the two sides share no column to merge on: give left_on= and right_on=")
    if left_on is None or right_on is None:
        raise ValueError("left_on= and right_on= must be given together")
    names = [list(keys) if isinstance(keys, list | tuple) else [keys] for keys in (left_on, right_on)]
    if not all(isinstance(name, str) for name in names[0] + names[1]):
        raise TypeError("a merge's keys are given as a column's name or a list of names")
    if len(names[0]) != len(names[1]) or not names[0]:
        raise ValueError(f"both sides need one or more keys, and equally many, not {names[0]} and {names[1]}")
    return names  # type: ignore[return-value]


def _check_comparable(a: pa.Field, b: pa.Field) -> None:
    problem = f"cannot merge {a.name!r} ({a.type}) with {b.name!r} ({b.type})"
    if not is_flat(a.type) or not is_flat(b.type):
        raise SchemaError(f"{problem}: a key cannot be nested")
    # Periods keep their type here, since their integers mean other times at another frequency.
    dtypes = (value_type(key.type) if is_period(value_type(key.type)) else plain_type(key.type) for key in (a, b))
    try:
        common_type(*dtypes)
    except SchemaError:
        raise SchemaError(f"{problem}: convert one of them first") from None


def _outputs(plan: JoinPlan, left: pa.Schema, right: pa.Schema, suffixes: Sequence[str | None]) -> tuple[Output, ...]:
    if plan.filters_left:
        return tuple(Output(field, field.name, None) for field in left)
    shared = {
        a.name: _shared_key(plan.how, a, b)
        for a, b in zip(plan.left_keys, plan.right_keys, strict=True)
        if a.name == b.name
    }
    overlap = set(left.names) & set(right.names)

    def output_field(field: pa.Field, suffix: str | None, gets_nulls: bool) -> pa.Field:
        name = f"{field.name}{suffix or ''}" if field.name in overlap else field.name
        return field.with_name(name).with_nullable(field.nullable or gets_nulls)

    outputs = []
    for field in left:
        own = Output(output_field(field, suffixes[0], plan.keeps("right")), field.name, None)
        outputs.append(shared.get(field.name, own))
    for field in right:
        if field.name not in shared:
            outputs.append(Output(output_field(field, suffixes[1], plan.keeps("left")), None, field.name))
    return tuple(outputs)


def _shared_key(how: str, left: pa.Field, right: pa.Field) -> Output:
    field = right if how == "right" else left
    if how == "outer":
        field = left.with_type(common_type(left.type, right.type)).with_nullable(left.nullable or right.nullable)
    return Output(field, left.name, right.name)
