"""Turns the `filters=` of a read, which may be pyarrow's lists of tuples, into an expression."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from dgpuread.expr import literals
from dgpuread.expr.expressions import Expression, Formula, as_expression, col, joined
from dgpuread.expr.registry import FUNCTIONS, Pruning

_FILTER_OPS: dict[str, Callable[[Formula, Any], Formula]] = {
    **{each.symbol: getattr(operator, each.name) for each in FUNCTIONS.values() if each.pruning is Pruning.COMPARISON},
    "=": operator.eq,
    "in": lambda column, values: column.isin(values),
    "not in": lambda column, values: ~column.isin(values),
    # As in Dask's filters, these two take NaN for null.
    "is": lambda column, value: column.isna() if literals.is_missing(value) else column == value,
    "is not": lambda column, value: column.notna() if literals.is_missing(value) else column != value,
    "startswith": lambda column, prefix: column.str.startswith(prefix),
}


def _is_condition(item: Any) -> bool:
    """Whether `item` is one `(column, op, value)`, and not a list of them."""
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[1], str)


def _condition(item: Any) -> Expression:
    if isinstance(item, Formula | Expression):
        return as_expression(item)
    if not _is_condition(item):
        raise TypeError(f"a filter is (column, op, value) or an expression built from dgpuread.col, not {item!r}")
    name, op, value = item
    if op not in _FILTER_OPS:
        raise ValueError(f"the filter {item!r} has an unknown op; use one of: {', '.join(_FILTER_OPS)}")
    top, *fields = name if isinstance(name, tuple | list) else [name]
    column = col(top)
    for field in fields:
        column = column.field(field)
    return _FILTER_OPS[op](column, value).expression


def from_filters(filters: Any) -> Expression | None:
    """The predicate of `filters=`: an expression, a list of conditions that all hold, or a list of such lists."""
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return None
    if not isinstance(filters, list | tuple) or _is_condition(filters):
        return _condition(filters)
    groups = filters if isinstance(filters[0], list | tuple) and not _is_condition(filters[0]) else [filters]
    if not all(isinstance(group, list | tuple) and group for group in groups):
        raise ValueError("each alternative in filters must be a list of one or more conditions")
    return joined("or", [joined("and", [_condition(item) for item in group]) for group in groups])
