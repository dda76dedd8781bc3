"""A window function over partitions by two shuffles, for when groups are many or the function has no summary.

Only the columns that the function reads travel, each row with its origin: its partition and its row number there.
The first shuffle brings each group together, with its rows in order. The second returns the results to their origins.
"""

from __future__ import annotations

from dataclasses import replace

from dgpuread.ops.names import unused_name
from dgpuread.ops.rows.gather import gather
from dgpuread.ops.rows.partition import split
from dgpuread.ops.rows.sequence import sequence
from dgpuread.ops.sort.sort import sort_order
from dgpuread.ops.window.window import WindowPlan
from dgpuread.table.table import Table


def _origin_names(plan: WindowPlan) -> tuple[str, str]:
    return unused_name("partition", plan.schema.names), unused_name("row", plan.schema.names)


def with_origins(table: Table, plan: WindowPlan, position: int) -> Table:
    """Returns what the partition at `position` sends into the first shuffle, which is by the plan's keys."""
    columns = {name: table[name].data for name in plan.inputs}
    partition_name, row_name = _origin_names(plan)
    columns[partition_name] = sequence(table.num_rows, table.device, position, increment=0)
    columns[row_name] = sequence(table.num_rows, table.device)
    return Table.from_columns(columns)


def compute_bucket(bucket: Table, plan: WindowPlan) -> Table:
    """Returns the results and their origins, for one bucket of all the partitions in their order."""
    results = dict(zip(plan.results.names, plan.compute(bucket), strict=True))
    return Table.from_columns(results | {name: bucket[name].data for name in _origin_names(plan)})


def split_by_origin(results: Table, plan: WindowPlan, partitions: int) -> list[Table]:
    partition_name, _ = _origin_names(plan)
    return split(results, results[partition_name].data, partitions)


def attach_results(table: Table, plan: WindowPlan, results: Table) -> Table:
    """Returns a partition with the results that all the buckets sent back to it."""
    results, (_, row_name) = results.to_device(table.device), _origin_names(plan)
    columns = gather(results.select(plan.results.names).column_data, sort_order(results, [row_name]))
    return replace(table, schema=plan.schema, column_data=(*table.column_data, *columns))
