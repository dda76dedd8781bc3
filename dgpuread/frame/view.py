"""A view is a set of columns, each an expression over the rows of a base plan. A DataFrame, Series or Scalar has one.

Assigning or selecting columns leaves the base alone. Columns that are taken from a frame at different times therefore
have the same base and can be combined. In pandas the index does that work.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.expr.expressions import Call, ColumnRef, Expression, columns_of
from dgpuread.expr.lowering import result_type
from dgpuread.ops.group.groupby import Aggregate, aggregate_type
from dgpuread.plan import nodes as plan
from dgpuread.plan.nodes import Node, token_of
from dgpuread.table.table import field_index
from dgpuread.table.types import is_unordered, refuse_unordered

# A column whose expression grows deeper than this, by being assigned again and again, is computed in the base instead.
MAX_COLUMN_DEPTH = 24
_DIFFERENT_ROWS = "these columns come from different rows, and frames have no index to align them by; merge them"


def is_unnamed_index(name: str) -> bool:
    """Whether this is what Dask or pandas calls a stored index that has no name."""
    return name.startswith("__") and re.fullmatch(r"__null_dask_index__|__index_level_\d+__", name) is not None


def check_unique(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise SchemaError(f"two columns would be named {max(names, key=names.count)!r}")


@dataclass(frozen=True, eq=False)
class Reduction:
    """A single value, such as a sum, of all the rows of a view that has one column."""

    source: View
    aggregate: Aggregate  # of that column
    type: pa.DataType


@dataclass(frozen=True, eq=False)
class Derived:
    """A column that takes an AddColumn node to compute, such as a running sum."""

    source: View  # of the node's arguments
    add: Callable[..., Node]  # takes the rows, and the `name`, `dtype` and `arguments` of the node
    type: pa.DataType
    is_rowwise: bool  # whether a row's value is the same whichever other rows there are


@dataclass(frozen=True, eq=False)
class View:
    base: Node | None  # None for a Scalar, which has no rows besides its reductions
    columns: Mapping[str, Expression]
    # The expressions refer to these by name, as if they were columns of the base. They are added to it when used.
    hidden: Mapping[str, Reduction | Derived] = field(default_factory=dict)
    # What pandas would have in the index: the keys of a groupby, or an index that pandas stored. They are among
    # `columns` too, unless they were dropped since.
    index: Mapping[str, Expression] = field(default_factory=dict)
    index_is_stored: bool = False

    @classmethod
    def of(cls, node: Node) -> View:
        names = node.schema.names
        if len(set(names)) < len(names):
            for name in names:
                field_index(node.schema, name)  # raises for a name that is repeated
        view = cls(node, {name: ColumnRef(name) for name in names})
        vars(view)["plan"] = node  # saves `plan` a pass over every column
        return view

    @classmethod
    def of_source(cls, node: Node) -> View:
        """Like `of`, for data that may have come from pandas with its index."""
        names = {*_pandas_index(node.schema), *filter(is_unnamed_index, node.schema.names)}
        return cls.of(node).indexed([name for name in node.schema.names if name in names], is_stored=True)

    @property
    def index_columns(self) -> list[str]:
        return [name for name, value in self.index.items() if self.columns.get(name) == value]

    @property
    def columns_without_index(self) -> list[str]:
        """The columns that are neither a stored index nor the keys of a groupby."""
        index = self.index_columns
        return [name for name in self.columns if name not in index and not is_unnamed_index(name)]

    @property
    def data_columns(self) -> list[str]:
        """All columns but a stored index."""
        if self.index_is_stored:
            return self.columns_without_index
        return [name for name in self.columns if not is_unnamed_index(name)]

    def indexed(self, names: Iterable[str], is_stored: bool = False) -> View:
        view = replace(self, index=self.select(names).columns, index_is_stored=is_stored)
        if "plan" in vars(self):
            vars(view)["plan"] = self.plan
        return view

    @functools.cached_property
    def plan(self) -> Node:
        source = self._with_hidden(self.columns.values())
        result = plan.Project((source,), tuple(self.columns.items()))
        return source if result.only_selects and source.schema.names == list(self.columns) else result

    @property
    def only(self) -> Expression:
        """The expression of a view that has one column."""
        [expression] = self.columns.values()
        return expression

    def type_of(self, expression: Expression) -> pa.DataType:
        names = columns_of(expression)
        fields = [
            (name, self.hidden[name].type) if name in self.hidden else self.rows.schema.field(name) for name in names
        ]
        schema = pa.schema(fields)
        if any(map(is_unordered, schema.types)):
            for operand in _ordered_operands(expression):
                refuse_unordered(result_type(operand, schema), operand)
        return result_type(expression, schema)

    @property
    def rows(self) -> Node:
        assert self.base is not None
        return self.base

    def with_columns(self, columns: Mapping[str, Expression]) -> View:
        return View(self.base, columns, self.hidden, self.index, self.index_is_stored)

    def select(self, names: Iterable[str]) -> View:
        columns: dict[str, Expression] = {}
        for name in names:
            if name not in self.columns:
                raise SchemaError(f"no column is named {name!r}; the columns are {list(self.columns)}")
            if name in columns:
                raise SchemaError(f"the column {name!r} is selected twice")
            columns[name] = self.columns[name]
        return self.with_columns(columns)

    def joined_by(self, others: Iterable[View], same_rows: bool) -> View:
        """Returns this view on a base in which the expressions of `others` are valid too.

        Unless `same_rows` is set, this view may be a filtered form of the others.
        """
        base, hidden = self.base, dict(self.hidden)
        for view in others:
            hidden |= view.hidden
            if view.base is None or (base is not None and _extends(base, view.base, not same_rows)):
                continue
            if base is not None and not _extends(view.base, base, False):
                raise UnsupportedError(_DIFFERENT_ROWS)
            base = view.base
        return replace(self, base=base, hidden=hidden)

    def has_rows_of(self, other: View) -> bool:
        return _extends(self.rows, other.rows, False) or _extends(other.rows, self.rows, False)

    def assigned(self, columns: Mapping[str, Expression]) -> View:
        """Returns the view with these columns added or replaced. Their types must have been checked."""
        view = self.with_columns({**self.columns, **columns})
        for name, expression in columns.items():
            if expression.depth > MAX_COLUMN_DEPTH:
                source = view._with_hidden([expression])
                computed = f"{name}#{token_of(view.base, expression)[:8]}"
                kept = [(old, ColumnRef(old)) for old in source.schema.names]
                base = plan.Extend((source,), (*kept, (computed, expression)))
                view = replace(view, base=base, columns={**view.columns, name: ColumnRef(computed)})
        return view

    def filtered(self, condition: Expression) -> View:
        if not pa.types.is_boolean(dtype := self.type_of(condition)):
            raise SchemaError(f"a mask must be boolean, and {condition} is {dtype}")
        # A column such as a running sum has to be computed from the rows as they are before the filter.
        first = [ColumnRef(name) for name in self._hidden_names(self.columns.values()) if self._needs_all_rows(name)]
        return replace(self, base=plan.Filter((self._with_hidden([condition, *first]),), condition))

    def derived(
        self,
        label: str,
        dtype: pa.DataType,
        add: Callable[..., Node],
        *settings: Any,
        is_rowwise: bool = False,
    ) -> View:
        """Returns a view of one column, `label`, that the node from `add` computes from this view's columns.

        `settings` tell that column from all others of these columns.
        """
        name = f"{label}#{token_of(self.base, list(self.columns.items()), settings)[:8]}"
        return View(self.base, {label: ColumnRef(name)}, {**self.hidden, name: Derived(self, add, dtype, is_rowwise)})

    def reduced(self, function: str, ddof: int = 1, q: float = 0.5) -> View:
        """Returns the view of a Scalar: `function` of this view's one column."""
        [name] = self.columns
        aggregate = Aggregate(name, name, function, ddof, q)
        dtype = aggregate_type(aggregate, pa.schema([(name, self.type_of(self.only))]))
        hidden = f"{function}({name})#{token_of(self.base, self.only, ddof, q)[:8]}"
        return View(None, {name: ColumnRef(hidden)}, {hidden: Reduction(self, aggregate, dtype)})

    def _hidden_names(self, expressions: Iterable[Expression]) -> list[str]:
        """Returns the hidden columns that `expressions` use, directly or through others, each after those it uses."""
        used = {name for expression in expressions for name in columns_of(expression)} if self.hidden else set()
        present = set(self.base.schema.names) if self.base and used else set()
        names = []
        for name, column in reversed(list(self.hidden.items())):
            if name in used and name not in present:
                names.append(name)
                if isinstance(column, Derived):
                    used.update(*map(columns_of, column.source.columns.values()))
        return names[::-1]

    def _needs_all_rows(self, name: str) -> bool:
        return isinstance(column := self.hidden[name], Derived) and not column.is_rowwise

    def _with_hidden(self, expressions: Iterable[Expression]) -> Node:
        """Returns the base with the hidden columns that are used. Reductions of the same rows take one pass."""
        node, used = self.base, {name: self.hidden[name] for name in self._hidden_names(expressions)}
        passes: dict[str, dict[str, Reduction]] = {}
        for name, column in used.items():
            if isinstance(column, Reduction):
                has_own_pass = column.aggregate.function == "nunique"
                passes.setdefault(name if has_own_pass else column.source.rows.token, {})[name] = column
        for row in map(_one_row, passes.values()):
            node = row if node is None else plan.Attach((node, row))
        assert node is not None
        for name, column in used.items():
            if isinstance(column, Derived):
                if not _extends(self.rows, column.source.rows, filtered=column.is_rowwise):
                    raise UnsupportedError(f"{_DIFFERENT_ROWS}, or assign the column before the frame is filtered")
                node = column.add(node, name=name, dtype=column.type, arguments=tuple(column.source.columns.items()))
        return node


def _pandas_index(schema: pa.Schema) -> list[str]:
    """Returns the columns that pandas' metadata lists as the index. Metadata of another form is ignored."""
    try:
        return [name for name in schema.pandas_metadata["index_columns"] if isinstance(name, str)]
    except (TypeError, KeyError, ValueError, RecursionError):
        return []


def _ordered_operands(expression: Expression) -> set[Expression]:
    """Returns the operands of every <, <=, > and >= that use a column."""
    calls, seen, found = [expression], set(), set()
    while calls:
        if isinstance(node := calls.pop(), Call) and node not in seen:
            seen.add(node)
            calls += node.args
            found |= {arg for arg in node.args if node.op in ("lt", "le", "gt", "ge") and columns_of(arg)}
    return found


def _one_row(reductions: Mapping[str, Reduction]) -> Node:
    sources = [reduction.source for reduction in reductions.values()]
    names = plan.names_for(column for source in sources for column in source.columns.items())
    rows = sources[0].joined_by(sources, same_rows=True)
    node = rows.with_columns({name: value for value, name in names.items()}).plan
    aggregates = [replace(it.aggregate, name=name, column=names[it.source.only]) for name, it in reductions.items()]
    if aggregates[0].function == "nunique":  # counted as groups, so that many values can go through a shuffle
        node = plan.Group((node,), tuple(names.values()), None, None, ())
        aggregates = [replace(aggregates[0], function="size")]
    return plan.Group((node,), (), None, None, tuple(aggregates))


def _extends(node: Node, ancestor: Node, filtered: bool) -> bool:
    """Whether `node` is `ancestor` with more columns. With `filtered`, it may also have fewer rows."""
    while node is not ancestor and node.token != ancestor.token:
        if not isinstance(node, plan.Extend | plan.Attach | plan.AddColumn) and not (
            filtered and isinstance(node, plan.Filter)
        ):
            return False
        node = node.input
    return True
