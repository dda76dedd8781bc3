"""The tasks of window functions and of whole columns' quantiles, which both read each partition twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from dask.task_spec import List, TaskRef

from dgpuread.execute.graph import Builder, Chain, Stage
from dgpuread.execute.running import each, whole
from dgpuread.execute.shuffle import Shuffled, read_bucket
from dgpuread.execute.tasks import refs
from dgpuread.ops.group import brackets
from dgpuread.ops.group.groupby import QUANTILES, GroupPlan
from dgpuread.ops.rows.partition import partition
from dgpuread.ops.window.shuffle import attach_results, compute_bucket, split_by_origin, with_origins
from dgpuread.ops.window.window import WindowPlan
from dgpuread.plan.strategy import MAX_FAN_IN
from dgpuread.table.table import Table


def lower_window(builder: Builder, stage: Stage, plan: WindowPlan, few_groups: bool) -> Stage:
    """Returns the same partitions with the new columns. The token of `stage` must cover the other arguments.

    With `few_groups`, or without keys, summaries are carried between the partitions and no row moves.
    """
    if len(stage) == 1:
        return stage.gathered().then("window", plan.apply)
    stage = builder.closed(stage)
    if not plan.carry or (plan.keys and not few_groups):
        return stage.then_with_position("window", _attach_bucket, plan, _shuffled_results(builder, stage, plan))
    carries = zip(stage.chains, _carries(builder, stage, plan), strict=True)
    chains = [chain.then(List(each, plan.apply, carry), False) for chain, carry in carries]
    return replace(stage.named("window"), chains=chains)


def _carries(builder: Builder, stage: Stage, plan: WindowPlan) -> Sequence[TaskRef | None]:
    """Returns each partition's carry."""
    summaries = stage.then("summarize", plan.summarize)
    if plan.carry == "all":
        total = builder.tree(summaries, MAX_FAN_IN, "combine", plan.combine).then("total", plan.combine)
        return [TaskRef(builder.close(total)[0])] * len(stage)
    direction = 1 if plan.carry == "earlier" else -1
    first, *others = builder.close(summaries)[::direction][:-1]
    carries, name = [first], stage.named("carry").name
    for position, summary in enumerate(others):
        chain = Chain(List(whole, refs([carries[-1], summary][::direction])), (List(each, plan.combine),))
        carries.append((name, position))
        builder.graph[name, position] = chain.task((name, position), builder.device)
    return [None, *map(TaskRef, carries)][::direction]


def _shuffled_results(builder: Builder, stage: Stage, plan: WindowPlan) -> TaskRef:
    buckets = len(stage) if plan.keys else 1
    operands = stage.then_with_position("operands", with_origins, plan)
    shuffled = builder.shuffle(operands, lambda _: List(partition, plan.keys, buckets))
    results = builder.read_buckets(shuffled, buckets).then("window", compute_bucket, plan)
    return builder.shuffle(results, lambda _: List(split_by_origin, plan, len(stage)))


def _attach_bucket(table: Table, plan: WindowPlan, results: Shuffled, position: int) -> Table:
    return attach_results(table, plan, read_bucket(results, position))


def lower_quantiles(builder: Builder, stage: Stage, grouping: GroupPlan) -> Stage:
    """Returns the one row of a grouping that has no keys and some quantiles. The token of `stage` must cover it."""
    stage, rows = builder.closed(stage.then("", grouping.partial)), []
    for name, aggregates in grouping.quantiles.items():
        column, dtype = stage.named("quantile", name), grouping.schema.field(aggregates[0].name).type
        samples = refs(builder.close_with(column, "sample", brackets.sample_evenly, name))
        fractions = [aggregate.fraction for aggregate in aggregates]
        bounds = builder.add((f"brackets-{column.token}", 0), brackets.choose_brackets, samples, fractions)
        weighed = builder.coalesced(column.then("weigh", brackets.weigh_values, name, TaskRef(bounds)), 1)
        rows += builder.close(weighed.then("select", brackets.select_quantiles, tuple(aggregates), dtype))
    mergeable = [aggregate for aggregate in grouping.aggregates if aggregate.function not in QUANTILES]
    others = GroupPlan(grouping.partial_schema, (), mergeable)
    partials = builder.tree(stage.then("aggregate", others.partial), MAX_FAN_IN, "combine", others.combine)
    return partials.then("finish", others.finish).then("quantile", _side_by_side, refs(rows), grouping.schema)


def _side_by_side(row: Table, others: Sequence[Table], schema: pa.Schema) -> Table:
    tables = [row, *(other.to_device(row.device) for other in others)]
    columns = {name: table[name].data for table in tables for name in table.column_names}
    return replace(row, schema=schema, column_data=tuple(columns[name] for name in schema.names))
