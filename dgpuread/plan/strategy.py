"""Choices that are made from sizes: how scans are cut, what is broadcast, and what is shuffled.

They depend on the plan, the footers and `planned_memory()`, and never on the workers, so a job's partitions hold the
same rows on any cluster.
"""

from __future__ import annotations

import math

import dask.config
from dask.utils import parse_bytes

from dgpuread import cuda
from dgpuread.ops.join.join import KEPT_SIDE_COST
from dgpuread.ops.join.plan import Side, other_side
from dgpuread.plan import nodes as plan
from dgpuread.plan.nodes import SIDES, GroupChoice, JoinChoice, Node, ScanChoice, unknown_node
from dgpuread.plan.partitioning import Partitioning, partition_count, partitioned_on
from dgpuread.plan.sizes import least_bytes, size_of
from dgpuread.scan.pieces import split

MEMORY_SETTING = "dgpuread.device-memory"
DEFAULT_MEMORY_BYTES = 16 << 30  # of the smallest data centre card, for a plan that is made where there is no GPU
PARTITIONS_IN_MEMORY = 32  # four tasks at a time, each with its input, its output and scratch space, and room to spare
SMALL_PIECE_BYTES = 256 << 20  # a scan task for fewer bytes takes longer in Python than it does to copy them
SMALL_MEMORY_BYTES = PARTITIONS_IN_MEMORY * SMALL_PIECE_BYTES  # below this, the usual partitions are small pieces
WHOLE_TABLES_IN_MEMORY = 8  # a table that one task holds whole, such as a broadcast one, may take an eighth
TREE_RESULT_PARTITIONS = 4  # groups are combined in a tree while they take no more bytes than so many partitions
SMALLEST_SHUFFLE_BYTES = 1 << 20
MAX_FAN_IN = 16
CARRIES_IN_PARTITION = 16  # a window passes a summary from partition to partition if so many of those fit in one


def planned_memory(device: str | None) -> int:
    """Returns the device memory that a plan may count on in each worker. Makes no CUDA context."""
    if setting := dask.config.get(MEMORY_SETTING, None):
        return parse_bytes(setting)
    if device == "cpu" or cuda.unavailable_reason():
        return DEFAULT_MEMORY_BYTES
    return cuda.budget.limit or cuda.device_info().memory


def choose(node: Node, memory: int) -> Node:
    """Returns an optimized plan with every open choice made. Choices that were made before stay as they are."""
    return _Chooser(memory).choose(node)


class _Chooser:
    def __init__(self, memory: int) -> None:
        self.partition_bytes = max(1, memory // PARTITIONS_IN_MEMORY)
        self.whole_table_bytes = memory // WHOLE_TABLES_IN_MEMORY
        self.has_small_memory = memory < SMALL_MEMORY_BYTES
        self.own_joins: set[Node] = set()  # the shuffled joins that this pass chose, and so may still change
        self.own_scans: set[Node] = set()  # likewise the scans that it cut into partitions of the usual size

    def choose(self, node: Node) -> Node:
        if isinstance(node, plan.Shared):
            return node
        node = node.with_inputs([self.choose(part) for part in node.inputs])
        if node.is_chosen:
            return node
        match node:
            case plan.Scan():
                return self._scan(node)
            case plan.Join():
                return self._join(node)
            case plan.Grouping():
                return self._grouping(node)
            case plan.Sort():
                return self._sort(node)
            case plan.Window():
                return node.updated(choice=self._has_few_groups(node))
            case plan.Repartition(partition_bytes=int(nbytes)):
                return node.updated(choice=max(1, math.ceil(size_of(node.input).cautious_bytes / nbytes)))
            case plan.Repartition(keys=[_, *_]):
                count = node.npartitions or partition_count(node.input)
                return node.updated(inputs=(plan.Shuffle(node.inputs, node.keys, count),), choice=count)
            case plan.Repartition():
                return node.updated(choice=node.npartitions)
            case plan.Stored() | plan.Project() | plan.Filter() | plan.Attach() | plan.Shuffle() | plan.Explode():
                return node
            case plan.Head() | plan.Union() | plan.Map() | plan.Sample() | plan.Lookup() | plan.MapColumn():
                return node
        raise unknown_node(node, "choose")

    def _scan(self, scan: plan.Scan) -> Node:
        if scan.blocksize is not None:
            return _cut(scan, scan.blocksize)
        # A scan that would make two partitions stays whole: the second would cost more on the host than it overlaps.
        if least_bytes(scan) <= 2 * self.partition_bytes:
            whole = _cut(scan, 2 * self.partition_bytes)
            if len(whole.pieces) == 1:
                return whole
        scan = _cut(scan, self.partition_bytes)
        self.own_scans.add(scan)
        return scan

    def _in_larger_pieces(self, node: Node) -> Node:
        """Takes the input of a join's shuffle. If it is a scan of small pieces, they become up to twice as large.

        So do the buckets. That is safe because fewer tasks run at a time in so small a memory (execute/admission.py).
        """
        if node in self.own_scans and isinstance(node, plan.Scan) and self.has_small_memory:
            return _cut(node, min(2 * self.partition_bytes, SMALL_PIECE_BYTES))
        if isinstance(node, plan.Filter) or (isinstance(node, plan.Project) and node.only_selects):
            return node.with_inputs([self._in_larger_pieces(node.input)])
        return node

    def _join(self, node: plan.Join) -> Node:
        if side := self._side_to_broadcast(node):
            return node.updated(choice=JoinChoice("broadcast", side))

        def cost(side: Side) -> tuple[float, bool]:
            rows = size_of(node.side(side)).likely_rows
            return rows * (KEPT_SIDE_COST if node.join.keeps(side) else 1), side == "left"

        build = min(SIDES, key=cost)
        buckets = node.npartitions or max(map(partition_count, node.inputs))
        if buckets == 1:
            return node.updated(choice=JoinChoice("single", build))
        inputs = self._aligned_sides(node, buckets, other_side(build)) or self._aligned_sides(node, buckets, build)
        if inputs is None:
            # The right side of a semi or anti join sends each key once, so it has no hot keys.
            spreads = {"left": True, "right": not node.join.filters_left}
            rows = {side: self._in_larger_pieces(node.side(side)) for side in SIDES}
            buckets = node.npartitions or max(map(partition_count, rows.values()))
            inputs = {
                side: plan.Shuffle((rows[side],), node.join.keys(side), buckets, spreads_hot_keys=spreads[side])
                for side in SIDES
            }
        choice = JoinChoice("partitioned", build, morsel_bytes=2 * self.partition_bytes)
        node = node.updated(inputs=(inputs["left"], inputs["right"]), choice=choice)
        self.own_joins.add(node)
        return node

    def _side_to_broadcast(self, node: plan.Join) -> Side | None:
        if node.broadcast is False or (node.broadcast is None and node.npartitions):
            return None
        sizes = {side: size_of(node.side(side)) for side in SIDES}
        counts = {side: partition_count(node.side(side)) for side in SIDES}
        for side in sorted(SIDES, key=lambda side: (sizes[side].likely_bytes, side == "left")):
            if node.join.keeps(side) and max(counts.values()) == 1:
                continue  # one task finds the kept rows with less work than a broadcast does
            if node.broadcast or counts[side] == 1 or sizes[side].cautious_bytes <= self.whole_table_bytes:
                return side
        return None

    def _aligned_sides(self, node: plan.Join, buckets: int, side: Side) -> dict[Side, Node] | None:
        """If `side` is already partitioned on keys of the join, returns both sides, with at most the other shuffled."""
        join, other = node.join, other_side(side)
        in_place, partitioning = self._if_partitioned(node.side(side))
        positions = partitioning and partitioning.positions_in(join.keys(side))
        if not partitioning or not positions:
            return None
        if any(join.left_keys[i].type != join.right_keys[i].type for i in positions):
            return None
        # Half as many buckets as a new shuffle would make are enough, unless the user gave the number.
        if partitioning.buckets != buckets and (node.npartitions or 2 * partitioning.buckets < buckets):
            return None
        keys = tuple(join.keys(other)[i] for i in positions)
        partner, its_partitioning = self._if_partitioned(node.side(other))
        if not (
            its_partitioning
            and its_partitioning.buckets == partitioning.buckets
            and len(its_partitioning.keys) == len(keys)
            and all(key in names for key, names in zip(keys, its_partitioning.keys, strict=True))
        ):
            partner = plan.Shuffle((node.side(other),), keys, partitioning.buckets)
        return {side: in_place, other: partner}

    def _if_partitioned(self, node: Node, multiple: int = 1) -> tuple[Node, Partitioning | None]:
        """Returns `node` as it must be for its partitioning to be used, and that partitioning.

        A join that spreads hot keys is not partitioned on its keys, so the join that made these rows gives that up.
        If it is free to, it also rounds its number of buckets up to a multiple of `multiple`.
        """
        node = self._without_spreading(node, multiple)
        return node, partitioned_on(node)

    def _without_spreading(self, node: Node, multiple: int) -> Node:
        """Follows the rows of `node` down to their last shuffle. Stopping early only forgoes the partitioning."""
        if isinstance(node, plan.Join) and node in self.own_joins:
            shuffles = [part for part in node.inputs if isinstance(part, plan.Shuffle)]
            if len(shuffles) < len(SIDES):
                return node
            buckets = node.npartitions or _round_up(shuffles[0].buckets, multiple)
            return node.with_inputs(part.updated(buckets=buckets, spreads_hot_keys=False) for part in shuffles)
        if isinstance(node, plan.Join) and node.choice and node.choice.method == "broadcast":
            position = SIDES.index(other_side(node.choice.build))
        elif isinstance(node, plan.Project | plan.Filter | plan.Attach | plan.Lookup):
            position = 0
        else:
            return node
        inputs = list(node.inputs)
        inputs[position] = self._without_spreading(inputs[position], multiple)
        return node.with_inputs(inputs)

    def _grouping(self, node: plan.Grouping) -> Node:
        final = self._sorted_partitions(node)
        needed, fan_in = self._needed_buckets(node)
        # Buckets nest: with m times as many, each m neighbours together have the keys of one final partition.
        multiple = final or 1
        buckets = _round_up(needed, multiple)
        if buckets == 1:
            return node.updated(choice=GroupChoice(node.split_every or fan_in, final))
        source, partitioning = self._if_partitioned(node.input, multiple)
        positions = partitioning and partitioning.positions_in(node.keys)
        if not partitioning or not positions:
            in_place = False
        elif multiple > 1:
            in_place = positions == list(range(len(node.keys))) and partitioning.buckets % multiple == 0
        else:
            in_place = node.split_out in (None, partitioning.buckets)
        if not in_place:
            source = plan.Shuffle((node.input,), node.keys, buckets)
        return node.updated(inputs=(source,), choice=GroupChoice(None, final))

    def _sorted_partitions(self, node: plan.Grouping) -> int | None:
        """Returns the number of partitions of groups whose order can be seen. No aggregate has a say in it."""
        if not isinstance(node, plan.Group) or node.frame_width is None:
            return None
        if node.split_out:
            return node.split_out
        size = size_of(node.input)
        if size.cautious_rows * node.frame_width <= self.whole_table_bytes:
            return 1  # without asking the footers for distinct counts
        nbytes = min(size.cautious_rows, size.groups(node.keys)) * node.frame_width
        return 1 if nbytes <= self.whole_table_bytes else math.ceil(nbytes / (2 * self.partition_bytes))

    def _needed_buckets(self, node: plan.Grouping) -> tuple[int, int]:
        """Returns how many buckets the partial results need, and the fan-in for a tree if one is enough."""
        count = partition_count(node.input)
        if count == 1:
            return (node.split_out or 1) if node.keys else 1, MAX_FAN_IN
        size = size_of(node.input)
        # The columns of a distinct count travel as further keys until the last step.
        aggregates = node.aggregates if isinstance(node, plan.Group) else ()
        counted = [str(aggregate.column) for aggregate in aggregates if aggregate.function == "nunique"]
        groups = min(size.cautious_rows, size.groups(dict.fromkeys([*node.keys, *counted])))
        result_bytes = groups * size_of(node).width
        if isinstance(node, plan.Group) and node.grouping.keeps_rows:  # a median needs every value of its group
            result_bytes = size.cautious_bytes
        partition_bytes = max(1, size.rows * size.width / count)
        tree_bytes = min(self.whole_table_bytes, max(SMALLEST_SHUFFLE_BYTES, TREE_RESULT_PARTITIONS * partition_bytes))
        needed = 1 if result_bytes <= tree_bytes else min(count, math.ceil(result_bytes / partition_bytes))
        fan_in = min(MAX_FAN_IN, max(2, int(2 * self.whole_table_bytes // (result_bytes + 1))))
        return (node.split_out or needed) if node.keys else 1, fan_in

    def _has_few_groups(self, node: plan.Window) -> bool:
        if partition_count(node.input) == 1 or not node.key_count:
            return True
        size, names = size_of(node.operands), node.argument_columns
        summary_rows = size.groups(names[: node.key_count]) * max(1, abs(node.window.periods))
        summary_bytes = summary_rows * sum(size.columns[name].width() for name in names)
        return summary_bytes <= self.partition_bytes / CARRIES_IN_PARTITION

    def _sort(self, node: plan.Sort) -> Node:
        count = partition_count(node.input)
        if node.limit is not None:
            count = 1
        elif node.npartitions:
            count = node.npartitions
        elif _sorts_groups_by_key(node):  # keeps their number of partitions, so that the aggregates have no say in it
            if count == 1:
                return node.input
        elif count > 1 and size_of(node.input).cautious_bytes <= self.partition_bytes:
            count = 1
        source = node.input if count == 1 else plan.Shuffle((node.input,), node.by, count, by_range=True)
        return node.updated(inputs=(source,), choice=count)


def _cut(scan: plan.Scan, blocksize: int) -> plan.Scan:
    pieces = split(scan.dataset, scan.columns, scan.predicate, blocksize)
    return scan.updated(choice=ScanChoice(scan.columns, scan.predicate, blocksize, pieces))


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _sorts_groups_by_key(node: plan.Sort) -> bool:
    """Whether this is the sort of `groupby(sort=True)`, over groups that are sorted within each partition."""
    groups = node.input
    is_sorted = isinstance(groups, plan.Group) and groups.frame_width is not None and groups.keys == node.by
    return is_sorted and all(node.ascending) and node.na_position == "last"
