"""Rewrites that need no sizes: filters and row limits move towards the scans, and unused columns are dropped.

They also run on parts of a plan whose choices are already made. There they must not change the order of the rows,
and dropping columns must not move a partition's boundaries either. `planning.py` says why.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dgpuread.expr.expressions import (
    MAX_DEPTH,
    Call,
    ColumnRef,
    Expression,
    columns_of,
    conjuncts,
    joined,
    substitute,
)
from dgpuread.ops.join.plan import Side, other_side
from dgpuread.plan import nodes as plan
from dgpuread.plan.nodes import SIDES, Node, is_identical_when_equal, select, unknown_node

Terms = Sequence[Expression]  # conditions that must all hold


def optimize(node: Node) -> Node:
    names = node.schema.names
    return select(prune_columns(push_down_filters(node, []), set(names)), names)


def push_down_filters(node: Node, terms: Terms) -> Node:
    """Returns a plan for the rows of `node` that satisfy all `terms`, with every filter as far down as it may go.

    A term that can fail, such as a cast, never moves to where it would see rows that an earlier operation drops.
    """
    if node.is_chosen and not terms:
        return node
    safe = [term for term in terms if not term.can_fail]
    moved: Terms
    match node:
        case plan.Scan():
            allowed = terms if node.predicate is None else safe
            moved = [term for term in allowed if node.can_filter(columns_of(term))]
            node = _with_predicate(node, moved)
        case plan.Stored() | plan.Shared():
            moved = []
        case plan.Filter():
            moved = safe
            node = push_down_filters(node.input, _unique([*conjuncts(node.predicate), *moved]))
        case plan.Project():
            values = dict(node.columns)
            moved = [term for term in terms if _substituted_depth(term, values) < MAX_DEPTH // 2]
            node = _push_into_input(node, [substitute(term, values) for term in moved])
        case plan.Join():
            node, moved = _push_into_join(node, terms)
        case plan.Union() | plan.Shuffle():
            moved = terms
            node = node.with_inputs(push_down_filters(part, terms) for part in node.inputs)
        case plan.Head():
            moved = []
            source = push_down_filters(node.input, [])
            node = node.with_inputs([source if node.from_end else push_down_limit(source, node.rows)])
        case plan.Grouping():
            # A condition on the keys keeps or drops whole groups.
            keys = {key for key in node.keys if is_identical_when_equal(node.schema.field(key).type)}
            moved = [term for term in safe if keys and columns_of(term) <= keys]
            node = _push_into_input(node, moved)
        case plan.Sort(limit=None) | plan.Repartition() | plan.Attach() | plan.Lookup():
            names = set(node.input.schema.names)
            moved = [term for term in safe if columns_of(term) <= names]
            node = _push_into_input(node, moved)
        case plan.Explode():
            moved = [term for term in terms if node.column not in columns_of(term)]
            node = _push_into_input(node, moved)
        case plan.Sort() | plan.Map() | plan.Sample() | plan.AddColumn():
            moved = []
            node = _push_into_input(node, moved)
        case _:
            raise unknown_node(node, "push_down_filters")
    done = set(moved)
    remaining = [term for term in terms if term not in done]
    return plan.Filter((node,), joined("and", remaining)) if remaining else node


def _unique(terms: Terms) -> Terms:
    return list(dict.fromkeys(terms))


def _push_into_input(node: Node, terms: Terms) -> Node:
    """Pushes `terms` into the first input. Any other input has only its own filters to push."""
    others = [push_down_filters(part, []) for part in node.inputs[1:]]
    return node.with_inputs([push_down_filters(node.input, terms), *others])


def _with_predicate(scan: plan.Scan, terms: Terms) -> plan.Scan:
    """The scan is cut into pieces again, since the footers may now rule out more row groups, unless it is pinned."""
    present = conjuncts(scan.predicate)
    if set(terms) <= set(present):
        return scan
    choice = scan.choice if scan.choice and scan.choice.pinned else None
    return scan.updated(predicate=joined("and", _unique([*present, *terms])), choice=choice)


def _substituted_depth(term: Expression, values: Mapping[str, Expression]) -> int:
    return term.depth + max((values[name].depth for name in columns_of(term)), default=0)


def _renamed(term: Expression, names: Mapping[str, str]) -> Expression:
    return substitute(term, {name: ColumnRef(names[name]) for name in columns_of(term)})


def _implied(term: Expression, names: Collection[str]) -> Expression | None:
    """Returns a condition on `names` alone that holds wherever `term` does: `term` itself, a weaker one, or None.

    For the names a and b, `(a & x) | (b & y)` implies `a | b`.
    """
    if all(name in names for name in columns_of(term)) and not term.can_fail:
        return term
    if not isinstance(term, Call) or term.op not in ("and", "or"):
        return None
    parts = [part for arg in term.args if (part := _implied(arg, names)) is not None]
    required = 1 if term.op == "and" else len(term.args)
    return joined(term.op, parts) if len(parts) >= required else None


def _push_into_join(node: plan.Join, terms: Terms) -> tuple[Node, Terms]:
    """Returns the join with filtered inputs, and the terms that need not be tested again above it."""
    opened = {side: open_to_filters(node.side(side)) for side in SIDES}
    below: dict[Side, list[Expression]] = {side: [] for side in SIDES}
    moved = []
    for side in SIDES:
        sources = node.sources(side) if terms and opened[side] else {}
        if not sources:
            continue
        partners = _partner_keys(node, side) if opened[other_side(side)] else {}
        for term in terms:
            if (weaker := _implied(term, sources)) is None:
                continue
            if weaker is term:
                moved.append(term)
            condition = _renamed(weaker, sources)
            below[side].append(condition)
            # Rows that match have equal keys, so a condition on one side's keys holds for the other's too.
            if partners and (on_keys := _implied(condition, partners)) is not None:
                below[other_side(side)].append(_renamed(on_keys, partners))
    inputs = []
    for side in SIDES:
        source = opened[side] if below[side] else node.side(side)
        assert source is not None
        inputs.append(push_down_filters(source, _unique(below[side])))
    return node.with_inputs(inputs), moved


def _partner_keys(node: plan.Join, side: Side) -> dict[str, str]:
    """Maps the keys of `side` to those of the other side, where a match means that the two values are identical."""
    pairs = zip(node.join.key_fields(side), node.join.key_fields(other_side(side)), strict=True)
    return {
        own.name: other.name for own, other in pairs if own.type == other.type and is_identical_when_equal(own.type)
    }


def open_to_filters(side: Node) -> Node | None:
    """Returns a side of a join in a form that may be filtered without reordering the join, or None if there is none.

    Only a shuffle that spreads hot keys needs care. Where a row goes depends on which keys the sample finds, and for
    a hot key on the number of the row's partition. So the sample gets a plan of its own, which reads the keys without
    the new filter, and the scans keep their pieces. That is refused if the sample would repeat more than a scan.
    """
    if not isinstance(side, plan.Shuffle) or not side.spreads_hot_keys or side.sample is not None:
        return side
    pinned = _with_pinned_scans(side.input)
    return pinned and side.updated(inputs=(pinned,), sample=_exactly(side.input, side.keys))


def _with_pinned_scans(node: Node) -> Node | None:
    """Returns None unless `node` only reads rows, filters them and computes columns."""
    if isinstance(node, plan.Scan):
        assert node.choice is not None
        return node.updated(choice=replace(node.choice, pinned=True))
    if not isinstance(node, plan.Stored | plan.Project | plan.Filter | plan.Union):
        return None
    inputs = [pinned for pinned in map(_with_pinned_scans, node.inputs) if pinned is not None]
    return node.with_inputs(inputs) if len(inputs) == len(node.inputs) else None


def push_down_limit(node: Node, rows: int) -> Node:
    """Returns a plan that starts with the same `rows` rows as `node`, and may do less work."""
    match node:
        case plan.Scan(predicate=None) if rows < node.dataset.num_rows:
            return node.updated(dataset=node.dataset.head(rows), choice=None)
        case plan.Sort(choice=None):
            return node.updated(limit=rows if node.limit is None else min(rows, node.limit))
        case plan.Project() | plan.Attach() | plan.Lookup() | plan.Explode() | plan.Head(from_end=False):
            return node.with_inputs([push_down_limit(node.input, rows), *node.inputs[1:]])
        case plan.Union():
            return node.with_inputs(push_down_limit(part, rows) for part in node.inputs)
        case plan.Scan() | plan.Stored() | plan.Shared() | plan.Filter() | plan.Join() | plan.Grouping():
            return node
        case plan.Sort() | plan.Head() | plan.Repartition() | plan.Map() | plan.Sample() | plan.AddColumn():
            return node
    raise unknown_node(node, "push_down_limit")


def prune_columns(node: Node, needed: set[str]) -> Node:
    """Returns `node` with the `needed` columns, and as few others as it can have."""
    kept = [name for name in node.schema.names if name in needed]
    keeps_all = len(kept) == len(node.schema)
    if keeps_all and node.is_chosen:
        return node
    match node:
        case plan.Scan():
            return node if keeps_all else replace(node, columns=tuple(node.paths[name] for name in kept))
        case plan.Shared():
            return select(node, kept)
        case plan.Stored():
            return replace(node, columns=tuple(kept))
        case plan.Project():
            columns = tuple((name, value) for name, value in node.columns if name in needed)
            source = prune_columns(node.input, {name for _, value in columns for name in columns_of(value)})
            narrowed = node if keeps_all and source is node.input else plan.Project((source,), columns)
            return source if narrowed.only_selects and source.schema.names == kept else narrowed
        case plan.Filter():
            return replace(node, inputs=(prune_columns(node.input, needed | columns_of(node.predicate)),))
        case plan.Attach():
            source = prune_columns(node.input, needed)
            if needed.isdisjoint(node.inputs[1].schema.names):
                return source
            return replace(node, inputs=(source, prune_columns(node.inputs[1], needed)))
        case plan.AddColumn() if node.name not in needed:
            return prune_columns(node.input, needed)
        case plan.AddColumn():
            used = {name for _, value in node.arguments for name in columns_of(value)}
            others = [_exactly(part, part.schema.names) for part in node.inputs[1:]]
            return replace(node, inputs=(prune_columns(node.input, needed | used), *others))
        case plan.Join():
            join = node.join.select(kept)
            return replace(node, join=join, inputs=tuple(_exactly(node.side(side), join.needs(side)) for side in SIDES))
        case plan.Group():
            aggregates = tuple(
                replace(aggregate, column=None) if aggregate.function == "size" else aggregate
                for aggregate in node.aggregates
                if aggregate.name in needed
            )
            used = {*node.keys, *(aggregate.column for aggregate in aggregates if aggregate.column is not None)}
            return replace(node, inputs=(prune_columns(node.input, used),), aggregates=aggregates)
        case plan.Distinct() | plan.Shuffle() | plan.Repartition():
            return replace(node, inputs=(_exactly(node.input, {*kept, *node.keys}),))
        case plan.Explode():
            return replace(node, inputs=(_exactly(node.input, {*kept, node.column}),))
        case plan.Sort():
            return replace(node, inputs=(_exactly(node.input, {*kept, *node.by}),))
        case plan.Union() | plan.Head() | plan.Sample():
            return replace(node, inputs=tuple(_exactly(part, kept) for part in node.inputs))
        case plan.Map():
            return replace(node, inputs=(_exactly(node.input, node.input.schema.names),))
    raise unknown_node(node, "prune_columns")


def _exactly(node: Node, needed: Collection[str]) -> Node:
    """Returns `node` with just these columns, for an operation that moves or holds all that it is given."""
    wanted = set(needed)
    return select(prune_columns(node, wanted), [name for name in node.schema.names if name in wanted])
