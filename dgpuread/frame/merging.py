"""Decides what a merge does with each side's index: when it gives the keys, and what is left of it in the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dgpuread import arguments
from dgpuread.expr.expressions import Expression
from dgpuread.frame.view import View, check_unique, is_unnamed_index
from dgpuread.ops.join.plan import JoinPlan, key_names
from dgpuread.plan.nodes import Node

Sides = tuple[View, View]
Keys = Sequence[Sequence[str]]  # the names on the left, and those on the right


def keyed_sides(
    left: View, right: View, on: Any, left_on: Any, right_on: Any, left_index: bool, right_index: bool
) -> tuple[Sides, Keys]:
    """Takes the arguments of `merge`. An index that is to be joined on becomes columns, named as the other keys."""
    if left_index or right_index:
        if on is not None or (left_index and left_on is not None) or (right_index and right_on is not None):
            raise ValueError("a side's keys are either columns or its index")
        left_names = list(_index_of(left, "left_index")) if left_index else left_on
        names = left_names if right_index else right_on
        if left_index and right_index:
            right = _with_index_ordered_as(right, names)
        on, left_on, right_on = arguments.names(names, "the other side's keys"), None, None
        left = _with_index_as(left, on, "left_index") if left_index else left
        right = _with_index_as(right, on, "right_index") if right_index else right
    # As in pandas, a stored index is no key unless it is named as one.
    left_schema, right_schema = (side.select(side.data_columns).plan.schema for side in (left, right))
    return (left, right), key_names(left_schema, right_schema, on, left_on, right_on)


def join_input(side: View, keys: Sequence[str]) -> Node:
    """A stored index that has no name is dropped, unless it is a key."""
    return side.select(name for name in side.columns if name in keys or not is_unnamed_index(name)).plan


def with_index_of_sides(merged: View, join: JoinPlan, sides: Sides, keys: Keys) -> View:
    """A key that is in the index of both sides stays in the index, as in pandas. So does any other stored index."""
    left, right = (set(side.columns) - {*side.data_columns, *own} for side, own in zip(sides, keys, strict=True))
    stored = [output.field.name for output in join.outputs if output.left in left or output.right in right]
    in_both = set(sides[0].index_columns) & set(sides[1].index_columns)
    shared = [name for name, other in zip(*keys, strict=True) if name == other and name in in_both]
    is_stored = bool(stored) or not shared or all(side.index_is_stored for side in sides)
    return merged.indexed(dict.fromkeys([*shared, *stored]), is_stored)


def _index_of(side: View, argument: str) -> Mapping[str, Expression]:
    if not side.index:
        raise TypeError(f"merge() takes {argument}= only for the keys of a groupby or an index that pandas stored")
    return side.index


def _with_index_ordered_as(right: View, names: Sequence[str]) -> View:
    """As in pandas, two indexes of several keys are matched by name."""
    index = _index_of(right, "right_index")
    if len(names) == len(index) == 1:
        return right
    if set(names) != set(index):
        raise ValueError(f"the keys {list(names)} cannot be aligned with {list(index)}; merge with on= instead")
    return replace(right, index={name: index[name] for name in names})


def _with_index_as(side: View, names: Sequence[str], argument: str) -> View:
    """Returns the side with its index first, under the names of the keys that it is to be joined with."""
    keys = list(_index_of(side, argument).values())
    if len(keys) != len(names):
        raise ValueError(f"{argument}= stands for {len(keys)} keys, and the other side has {len(names)}")
    data = side.select(side.columns_without_index).columns
    check_unique([*names, *data])
    return side.with_columns({**dict(zip(names, keys, strict=True)), **data})
