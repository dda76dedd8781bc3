"""Makes a condition from a join's built keys, with which the other side's scan drops rows that cannot match."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from dgpuread.expr.expressions import Call, ColumnRef, Expression, Formula, Literal, col, joined
from dgpuread.expr.literals import raw_value
from dgpuread.ops.group.aggregate import reduce_groups
from dgpuread.ops.group.distinct import Groups
from dgpuread.ops.group.states import Reduction
from dgpuread.ops.join.bloom import bloom_filter, might_contain
from dgpuread.ops.join.keys import comparable_keys, join_keys
from dgpuread.ops.join.plan import JoinPlan, Side, other_side
from dgpuread.ops.rows.dictionary import decode_dictionary
from dgpuread.table.column import AnyColumn
from dgpuread.table.dispatch import device_of
from dgpuread.table.table import Column, Table
from dgpuread.table.types import family, is_period, plain_type, ticks, value_type

MAX_BLOOM_ROWS = 1 << 22  # a filter of 8 MiB, which each scan task uploads and which stays in the L2 cache
MAX_RANGE_SHARE = 7 / 8  # of the other side's span. A wider range would skip too little to pay for testing every row
_RANGE_FAMILIES = {"integer", "decimal", "date", "timestamp", "time", "duration", "string"}

Span = tuple[float, float] | None  # the least and the greatest stored value of a column, if they are known


@dataclass(frozen=True, eq=False)
class _Bloom:
    """The set that a `member` expression tests the key columns of `side` against."""

    words: np.ndarray
    plan: JoinPlan
    side: Side
    identity: uuid.UUID = field(default_factory=uuid.uuid4)  # it is hashed in place of all the words

    def contains(self, columns: Sequence[AnyColumn]) -> AnyColumn:
        return might_contain(comparable_keys(columns, self.plan, self.side), self.words)

    def __str__(self) -> str:
        return f"Bloom filter of {self.words.nbytes:,} bytes"


def key_filter(
    table: Table, plan: JoinPlan, side: Side, spans: Sequence[Span] = (), bloom_rows: float = MAX_BLOOM_ROWS
) -> Expression | None:
    """Returns a condition that holds for every row of the other side that matches `table`, which is all of `side`.

    It returns None if the other side's unmatched rows are part of the result, or if no condition is worth testing. A
    key's range is left out if it covers nearly all of that key's `spans` on the other side. The Bloom filter is left
    out if `table` has more than `bloom_rows` rows.
    """
    other = other_side(side)
    if plan.keeps_unmatched(other):
        return None
    terms: list[Expression | Formula] = []
    for own, key, span in zip_longest(plan.key_fields(side), plan.key_fields(other), spans):
        dtypes = plain_type(own.type), plain_type(key.type)
        if family(dtypes[0]) == family(dtypes[1]) in _RANGE_FAMILIES and not is_period(value_type(key.type)):
            span = span if ticks(dtypes[0]) == ticks(dtypes[1]) else None
            terms += _within_range(table[own.name].data, col(key.name), plan.nulls_equal, span)
    if len(table) <= min(bloom_rows, MAX_BLOOM_ROWS):
        bloom = _Bloom(bloom_filter(join_keys(table, plan, side)), plan.select([]), other)
        terms.append(Call("member", (*map(ColumnRef, plan.keys(other)), Literal(bloom))))
    return joined("and", terms) if terms else None


def _within_range(column: AnyColumn, key: Formula, nulls_equal: bool, span: Span) -> list[Formula]:
    column, groups = decode_dictionary(column), Groups.whole(len(column), device_of(column))
    summary = reduce_groups(groups, [Reduction(function, column) for function in ("min", "max", "count")])
    low, high, count = (Column("key", values).to_arrow()[0] for values in summary)
    if not count.as_py():  # only a null can match
        return [key.isna()]
    if span and _covers(raw_value(low), raw_value(high), *span):
        return []
    within = key.between(low, high)
    return [within | key.isna() if nulls_equal and count.as_py() < len(column) else within]


def _covers(low: Any, high: Any, first: float, last: float) -> bool:
    """Whether the range from `low` to `high` covers nearly all of the span from `first` to `last`."""
    return min(high, last) - max(low, first) + 1 > MAX_RANGE_SHARE * (last - first + 1)
