"""The steps of a join: probing a broadcast side, and shuffling and joining buckets.

A shuffle into n partitions that spreads hot keys has 2n + 1 buckets on each side:

- Buckets 0 to n - 1 have the rows with ordinary keys, by hash.
- Buckets n to 2n - 1 have the rows whose keys are hot on this side. Input i puts them all in bucket n + i % n.
- Bucket 2n has the partners of the other side's hot keys. Every output reads it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from dgpuread.execute.running import Call, Morsels, each, invoke
from dgpuread.execute.shuffle import Shuffled, read_bucket
from dgpuread.expr.expressions import ColumnRef, Expression, substitute
from dgpuread.ops.group.distinct import distinct
from dgpuread.ops.join import shuffle as join_shuffle
from dgpuread.ops.join.join import BuiltSide, iter_merge
from dgpuread.ops.join.plan import JoinPlan, Side, other_side
from dgpuread.ops.join.runtime_filter import key_filter
from dgpuread.plan.nodes import SIDES
from dgpuread.table.dispatch import one_wait
from dgpuread.table.stats import ScanStats, total_stats
from dgpuread.table.table import Table

FEWEST_HOT_ROWS = 64  # a key with fewer rows in a partition is no burden, whatever its share


def key_condition(
    source: Table | BuiltSide, join: JoinPlan, side: Side, names: Sequence[str], *limits: Any
) -> Expression | None:
    """Returns what the other side's keys, which are called `names`, must satisfy to match a row of `source`."""
    table = source if isinstance(source, Table) else source.table
    with one_wait(table.device):
        condition = key_filter(table, join, side, *limits)
    pairs = zip(join.keys(other_side(side)), names, strict=True)
    renames = {key: ColumnRef(name) for key, name in pairs if key != name}
    return substitute(condition, renames) if condition is not None and renames else condition


def prepared_side(table: Table, join: JoinPlan, side: Side) -> BuiltSide:
    """Makes the multimap at once, while the probe side may still be being read."""
    built = BuiltSide(table, join, side)
    built.prepare()
    return built


def probe(table: Table, built: BuiltSide) -> Morsels:
    return built.morsels(table)


def matched_rows(table: Table, built: BuiltSide) -> Table:
    return built.matched_rows(table)


def kept_rows(built: BuiltSide, matches: list[Table], reports_probe_side: bool) -> Table:
    """Returns the built rows that come out alone. It reports the probe side's statistics if no other partition does."""
    stats = total_stats([rows.scan_stats for rows in matches]) if reports_probe_side else ScanStats()
    return replace(built.rest(matches), scan_stats=stats)


def distinct_keys(table: Table, keys: Sequence[str]) -> Table:
    return distinct(table, list(dict.fromkeys(keys)))


def sample_hot_keys(table: Table, join: JoinPlan, side: Side, buckets: int) -> Table:
    """Returns the keys that would fill half a bucket or more."""
    share = max(1 / (2 * buckets), FEWEST_HOT_ROWS / max(1, table.num_rows))
    return join_shuffle.hot_keys(table, join, side, share)


def split_with_hot_keys(
    table: Table, join: JoinPlan, side: Side, hot_keys: Sequence[Table | None], count: int, position: int
) -> list[Table | None]:
    """`hot_keys` are those of the left and the right side. A key that is hot on both counts as hot on the left."""
    buckets: list[Table | None] = [None] * (2 * count + 1)
    for skewed, keys in zip(SIDES, hot_keys, strict=True):
        if keys is not None and keys.num_rows:
            bucket = count + position % count if skewed == side else 2 * count
            table, buckets[bucket] = join_shuffle.split_hot(table, join, side, keys, skewed)
    buckets[:count] = join_shuffle.partition_side(table, join, side, count)
    return buckets


def join_partition(probes: Morsels, load_build_side: Call, join: JoinPlan, build: Side) -> Morsels:
    """Joins a partition with the table that `load_build_side` gives. The order does not depend on the morsels."""
    first = list(islice(probes, 2))
    table = invoke(load_build_side).to_device(first[0].device)
    if len(first) == 1:
        left, right = (table, first.pop()) if build == "left" else (first.pop(), table)
        return iter_merge(left, right, join, build=build)
    return _join_morsels(chain((first.pop(0) for _ in range(2)), probes), BuiltSide(table, join, build))


def _join_morsels(probes: Morsels, built: BuiltSide) -> Morsels:
    if not built.plan.keeps(built.side):
        yield from each(probes, probe, built)
        return
    matches = []
    for table in probes:
        matches.append(built.matched_rows(table))
        if not built.plan.filters_left:
            yield from built.morsels(table)
    yield built.rest(matches)


def append_hot_rows(joined: Morsels, sides: Sequence[Shuffled], position: int, join: JoinPlan, device: str) -> Morsels:
    """Follows the join of the ordinary keys with that of this output's share of the hot ones."""
    yield from joined
    shuffled: Mapping[Side, Shuffled] = dict(zip(SIDES, sides, strict=True))
    for skewed in SIDES:
        count = len(shuffled[skewed].nbytes) // 2
        if shuffled[skewed].nbytes[count + position]:
            partners = read_bucket(shuffled[other_side(skewed)], 2 * count)
            rows = read_bucket(shuffled[skewed], count + position).to_device(device)
            yield from BuiltSide(partners, join, other_side(skewed)).morsels(rows)
