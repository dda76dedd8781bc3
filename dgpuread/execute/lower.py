"""Turns a plan whose choices are made into Dask tasks."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dask.task_spec import List, Task, TaskRef

from dgpuread.execute import join_steps, sampling, steps, user_functions, windows
from dgpuread.execute.graph import Builder, Chain, Stage
from dgpuread.execute.running import whole
from dgpuread.execute.shuffle import read_bucket
from dgpuread.execute.tasks import refs
from dgpuread.expr.expressions import ColumnRef
from dgpuread.io.turns import giving_way
from dgpuread.ops.group.distinct import distinct
from dgpuread.ops.group.key_order import in_key_order
from dgpuread.ops.join.join import BuiltSide
from dgpuread.ops.join.plan import JoinPlan, Side, other_side
from dgpuread.ops.join.shuffle import partition_side
from dgpuread.ops.rows.even import even_ranges
from dgpuread.ops.rows.explode import explode
from dgpuread.ops.rows.partition import partition
from dgpuread.ops.sort import sort
from dgpuread.plan import nodes as plan
from dgpuread.plan.nodes import SIDES, GroupChoice, JoinChoice, Node, RuntimeFilter, token_of, unknown_node
from dgpuread.plan.partitioning import partition_count
from dgpuread.plan.strategy import MAX_FAN_IN
from dgpuread.plan.traversal import asked_device, bottom_up
from dgpuread.scan.pieces import read_piece
from dgpuread.scan.unfused import copy_bytes, decode_bytes, read_bytes
from dgpuread.table.table import Table

# Hot keys are looked for in so many partitions of a side, spread evenly.
SAMPLED_PARTITIONS = 6
# The scheduler knows this name, and never moves such a task away from its input.
PICK_TASK_NAME = "split-shuffle"


def _used_again(nodes: Sequence[Node], consumers: Counter[str]) -> set[str]:
    """Returns the tokens of the nodes whose rows reach the results by several ways. Inputs come first in `nodes`."""
    stored = [node for node in nodes if isinstance(node, plan.Stored)]
    uses = Counter(key for node in stored for key in node.keys)
    tokens = {node.token for node in stored if any(uses[key] > 1 for key in node.keys)}
    for node in reversed(nodes):
        if consumers[node.token] > 1 or node.token in tokens:
            tokens.update(each.token for each in (node, *node.inputs))
    return tokens


class Lowering(Builder):
    """Steps fuse into the task that makes their input, until one needs rows of other partitions."""

    def __init__(self, *roots: Node) -> None:
        root = Node(roots)
        super().__init__(asked_device(root) or "auto")
        self._stages: dict[str, Stage] = {}
        self._broadcast_sides: dict[str, TaskRef] = {}
        # Tokens and shared results are made from the bottom up, so that a long plan needs no deep recursion.
        nodes = {node.token: node for node in bottom_up(root)}.values()
        self._consumers = Counter(part.token for node in nodes for part in node.inputs)
        self._used_again = _used_again([*nodes], self._consumers)
        ready = [node for node in nodes if isinstance(node, plan.Scan) and not node.runtime_filters]
        self._most_rows = max((scan.pieces[0].num_rows for scan in ready), default=0)
        for node in nodes:
            if isinstance(node, plan.Shared):
                self.stage(node)

    def stage(self, node: Node) -> Stage:
        if node.token not in self._stages:
            self._stages[node.token] = replace(self._lower(node), token=node.token)
        return self._stages[node.token]

    def _input(self, node: Node, position: int = 0) -> Stage:
        """Returns an input of `node`, under a token that covers whatever `node` goes on to do with it.

        If the input is a Shuffle, these are the rows before it, since `node` decides what is sent and how it is read.
        """
        source = node.inputs[position]
        source = source.input if isinstance(source, plan.Shuffle) else source
        return replace(self.stage(source), token=token_of(node, position))

    def _read_ahead(self, node: Node, position: int) -> Stage:
        """Like `_input`, for a node that waits for another input. A scan of one piece is read during that wait.

        The pieces of a larger scan are not, since they would pile up in memory.
        """
        scan = node.inputs[position]
        while isinstance(scan, plan.Project | plan.Filter):
            scan = scan.input
        if not isinstance(scan, plan.Scan) or len(scan.pieces) > 1:
            return self._input(node, position)
        return replace(self.closed(self.stage(node.inputs[position])), token=token_of(node, position))

    def _whole(self, stage: Stage) -> TaskRef:
        return TaskRef(self.close(self.coalesced(stage, 1))[0])

    def _lower(self, node: Node) -> Stage:
        match node:
            case plan.Scan():
                return self._scan(node)
            case plan.Stored():
                return self._stored(node)
            case plan.Shared():
                return self.closed(self.stage(node.input))
            case plan.Project():
                values = [value for _, value in node.columns]
                label = "" if node.only_selects else "assign"
                return self._input(node).then(label, steps.project, values, node.schema)
            case plan.Filter():
                return self._input(node).then("filter", steps.keep_rows, node.predicate)
            case plan.Attach():
                row = self._whole(self.stage(node.inputs[1]))
                return self._read_ahead(node, 0).then("assign", steps.attach, row, node.schema).reporting(row)
            case plan.Join(choice=JoinChoice("broadcast", build)):
                return self._broadcast_join(node, build)
            case plan.Join(choice=JoinChoice("single", build)):
                stages = {side: self.coalesced(self._read_ahead(node, i), 1) for i, side in enumerate(SIDES)}
                return self._join_partitions(node, build, stages[other_side(build)], stages[build])
            case plan.Join(choice=JoinChoice("partitioned", build)):
                return self._partitioned_join(node, build)
            case plan.Group(choice=GroupChoice(sorted_partitions=int(count))):
                return self.coalesced(self._group(node), count).then("", in_key_order, node.keys)
            case plan.Group():
                return self._group(node)
            case plan.Distinct():
                return self._distinct(node)
            case plan.Sort():
                return self._sort(node)
            case plan.Head():
                step = ("tail", steps.last_rows) if node.from_end else ("head", steps.first_rows)
                return self._input(node).gathered().then(*step, node.rows)
            case plan.Sample(method="range"):
                stage = self._input(node)
                return stage.then_with_position("sample", sampling.between, node.start, node.stop, node.seed)
            case plan.Sample():
                stage, with_replacement = self._input(node), node.method == "with replacement"
                return stage.then_with_position("sample", sampling.draw, node.stop, with_replacement, node.seed)
            case plan.Window(choice=bool(few_groups)):
                operands = node.operands
                stage = self._input(node).then("", steps.project, [it for _, it in operands.columns], operands.schema)
                stage = windows.lower_window(self, stage, node.windowing(operands.schema), few_groups)
                return stage.then("", steps.project, list(map(ColumnRef, node.schema.names)), node.schema)
            case plan.Explode():
                return self._input(node).then("explode", explode, node.column)
            case plan.Lookup():
                built = self._built(node.inputs[1], node.join, "right", node.input)
                rows = self._read_ahead(node, 0)
                return rows.then("isin", steps.look_up, node.arguments, built, node.schema).reporting(built)
            case plan.Union():
                chains = [chain for part in node.inputs for chain in self.stage(part).chains]
                return Stage((), node.token, chains).then("concat", steps.with_schema, node.schema)
            case plan.Repartition(keys=[_, *_], choice=int(count)):
                return self.read_buckets(
                    self.shuffle(self._input(node), lambda _: List(partition, node.keys, count)), count
                )
            case plan.Repartition(choice=int(count)):
                return self._repartition(self._input(node), count)
            case plan.Map():
                return self._map(node, node.label, user_functions.apply_function, node.function, node.schema)
            case plan.MapColumn():
                arguments = (node.arguments, node.function, node.schema)
                return self._map(node, node.label, user_functions.apply_to_column, *arguments)
        raise unknown_node(node, "lowering")

    def _map(self, node: Node, label: str, apply: Callable[..., Table], *arguments: Any) -> Stage:
        stage = self._input(node).named(label)
        results = [self.call(None, apply, chain, *arguments) for chain in stage.chains]
        return replace(stage, chains=[Chain(List(steps.itself, result)) for result in results])

    def _scan(self, node: plan.Scan) -> Stage:
        token, several = node.token, len(node.pieces) > 1
        predicate: Any = node.predicate
        if node.runtime_filters:
            conditions = [self._key_condition(each, own_task=several) for each in node.runtime_filters]
            predicate = Task(None, steps.all_of, List(predicate, *conditions))
        if node.fuse:
            pieces: list[Any] = list(node.pieces)
            # A long read starts first, so that the others' work on the host is done while it copies. The short ones
            # are the small tables, and the remainder that is the last piece of a large one.
            if self.device != "cpu" and not node.runtime_filters and pieces[-1].num_rows < self._most_rows:
                pieces[-1] = Task(None, giving_way, pieces[-1])
            sources = [List(read_piece, piece, node.columns, predicate, node.device) for piece in pieces]
            chains = [Chain(self._source(node, source), runs_anywhere=several) for source in sources]
            stage = Stage(("read", "parquet"), token, chains)
            return self.closed(stage) if not several and self._consumers[token] > 1 else stage
        chains = []
        for i, piece in enumerate(node.pieces):
            raw = self.add((f"read-{token}", i), read_bytes, piece, node.columns, predicate)
            copied = self.add((f"copy-{token}", i), copy_bytes, TaskRef(raw), node.device)
            chains.append(Chain(self._source(node, List(decode_bytes, TaskRef(copied)))))
        return self.closed(Stage(("decode",), token, chains))

    def _source(self, node: Node, source: List, key: Any = None) -> List:
        return List(steps.shared_source, source, key) if node.token in self._used_again else source

    def _key_condition(self, each: RuntimeFilter, own_task: bool) -> TaskRef | Task:
        built = self._broadcast_sides.get(token_of(each.source, each.join, each.side))
        source = built or self._whole(self.stage(each.source))
        call = (join_steps.key_condition, source, each.join, each.side, each.columns, each.spans, each.bloom_rows)
        return TaskRef(self.add((f"key-filter-{token_of(each)}", 0), *call)) if own_task else Task(None, *call)

    def _stored(self, node: plan.Stored) -> Stage:
        self.graph.update(node.graph)
        if node.on_device and list(node.columns) == node.stored_schema.names and node.token not in self._used_again:
            return Stage((), node.token, [Chain.of_task(key) for key in node.keys])
        chains = [
            Chain(self._source(node, List(Table.select, TaskRef(key), node.columns), repr(key))) for key in node.keys
        ]
        return Stage(("load",), node.token, chains)

    def _built(self, source: Node, join: JoinPlan, side: Side, probe: Node) -> TaskRef:
        """Returns all of `source` as a BuiltSide, which Dask sends to each worker that probes it.

        A multimap takes memory that cannot be spilled. So it is made early only for a probe side of one partition.
        """
        token = token_of(source, join, side)
        stage = replace(self.coalesced(self.stage(source), 1), token=token)
        build = join_steps.prepared_side if partition_count(probe) == 1 else BuiltSide
        self._broadcast_sides[token] = TaskRef(self.close_with(stage, "build", build, join, side)[0])
        return self._broadcast_sides[token]

    def _broadcast_join(self, node: plan.Join, build: Side) -> Stage:
        built = self._built(node.side(build), node.join, build, node.side(other_side(build)))
        large = self._read_ahead(node, SIDES.index(other_side(build)))
        if not node.join.keeps(build):
            return large.then("probe", join_steps.probe, built, morsels=True).reporting(built)
        # Which built rows come out alone is known only once every partition has said which of them it matches.
        chains: Sequence[Chain] = []
        if not node.join.filters_left:
            large = self.closed(large)
            chains = large.then("probe", join_steps.probe, built, morsels=True).chains
        matches = refs(self.close(large.then("match", join_steps.matched_rows, built)))
        kept = Chain(List(join_steps.kept_rows, built, matches, node.join.filters_left))
        return Stage(("probe",), node.token, [*chains, kept]).reporting(built)

    def _partitioned_join(self, node: plan.Join, build: Side) -> Stage:
        assert node.choice is not None
        stages = {side: self._input(node, position) for position, side in enumerate(SIDES)}
        shuffles = {side: part for side in SIDES if isinstance(part := node.side(side), plan.Shuffle)}
        hot_keys: dict[Side, TaskRef | None] = dict.fromkeys(SIDES)
        for side, shuffle in shuffles.items():
            if shuffle.spreads_hot_keys:
                stages[side], hot_keys[side] = self._find_hot_keys(node, side, shuffle, stages[side])
            elif side == "right" and node.join.filters_left:
                stages[side] = stages[side].then("distinct", join_steps.distinct_keys, node.join.keys(side))
        shuffled = {
            side: self._shuffle_side(node, side, part, stages[side], hot_keys) for side, part in shuffles.items()
        }

        probe = other_side(build)
        probes = stages[probe]
        if probe in shuffles:
            probes = self.read_buckets(shuffled[probe], shuffles[probe].buckets, node.choice.morsel_bytes)
        stage = self._join_partitions(node, build, probes, shuffled.get(build) or stages[build])
        if not any(hot_keys.values()):
            return stage
        sides = List(*(shuffled[side] for side in SIDES))
        chains = [
            chain.then(List(join_steps.append_hot_rows, sides, position, node.join, self.device), in_morsels=True)
            for position, chain in enumerate(stage.chains)
        ]
        return replace(stage, chains=chains)

    def _join_partitions(self, node: plan.Join, build: Side, probes: Stage, built: Stage | TaskRef) -> Stage:
        """Joins each partition of `probes` with the same partition of `built`, or the same bucket of a shuffle."""
        if isinstance(built, Stage):
            tables = [TaskRef(key) for key in self.close(built)]
            loads = [List(steps.itself, table) for table in tables]
            chains: Sequence[Chain] = [chain.reporting(it) for chain, it in zip(probes.chains, tables, strict=True)]
        else:
            loads = [List(read_bucket, built, bucket) for bucket in range(len(probes))]
            chains = probes.reporting(built).chains
        chains = [
            chain.then(List(join_steps.join_partition, load, node.join, build), in_morsels=True)
            for chain, load in zip(chains, loads, strict=True)
        ]
        return replace(probes.named("merge"), chains=chains)

    def _find_hot_keys(self, node: plan.Join, side: Side, shuffle: plan.Shuffle, stage: Stage) -> tuple[Stage, TaskRef]:
        """Returns the stage to shuffle, and the keys that are hot in a sample of its partitions."""
        count = min(SAMPLED_PARTITIONS, len(stage))
        positions = [len(stage) * (2 * i + 1) // (2 * count) for i in range(count)]
        if shuffle.sample is not None:
            sampled = replace(self.stage(shuffle.sample), token=token_of(stage.token, "sample")).picked(positions)
        else:  # the sampled partitions are computed once, and wait in memory until the keys are known
            sampled = self.closed(stage.picked(positions))
            computed = dict(zip(positions, sampled.chains, strict=True))
            stage = replace(stage, chains=[computed.get(i, chain) for i, chain in enumerate(stage.chains)])
        found = self.close_with(sampled, "sample", join_steps.sample_hot_keys, node.join, side, shuffle.buckets)
        return stage, TaskRef(self.add((f"hot-keys-{stage.token}", 0), whole, refs(found)))

    def _shuffle_side(
        self, node: plan.Join, side: Side, shuffle: plan.Shuffle, stage: Stage, hot_keys: dict[Side, TaskRef | None]
    ) -> TaskRef:
        join, count = node.join, shuffle.buckets
        if any(hot_keys.values()):
            hot = List(*hot_keys.values())
            return self.shuffle(stage, lambda i: List(join_steps.split_with_hot_keys, join, side, hot, count, i))
        if shuffle.keys == join.keys(side):
            return self.shuffle(stage, lambda _: List(partition_side, join, side, count))
        return self.shuffle(stage, lambda _: List(partition, shuffle.keys, count))  # as the other side is partitioned

    def _group(self, node: plan.Group) -> Stage:
        stage, grouping = self._input(node), node.grouping
        if grouping.keeps_rows and not node.keys and len(stage) > 1:
            return windows.lower_quantiles(self, stage, grouping)
        if not self._has_whole_groups(node, stage):
            partials = stage.then("aggregate", grouping.partial)
            return self._bring_together(node, partials, "combine", grouping.combine).then("finish", grouping.finish)
        if any(chain.in_morsels for chain in stage.chains):
            return stage.then_on_morsels("aggregate", grouping.apply_to_morsels)
        return stage.then("aggregate", grouping.apply)

    def _distinct(self, node: plan.Distinct) -> Stage:
        step = ("distinct", distinct, node.keys, node.keep)
        if self._has_whole_groups(node, stage := self._input(node)):
            return stage.then_on_morsels("distinct", steps.reduced, *step[1:])
        return self._bring_together(node, stage.then(*step), *step).then(*step)

    def _has_whole_groups(self, node: plan.Grouping, stage: Stage) -> bool:
        """Whether no key of the input is in two partitions, so that each can be finished by itself."""
        assert node.choice is not None
        return not isinstance(node.input, plan.Shuffle) and (node.choice.fan_in is None or len(stage) == 1)

    def _bring_together(self, node: plan.Grouping, stage: Stage, label: str, combine: Any, *arguments: Any) -> Stage:
        """Returns partitions that each have all the partial results for their keys."""
        if isinstance(shuffle := node.input, plan.Shuffle):
            shuffled = self.shuffle(stage, lambda _: List(partition, shuffle.keys, shuffle.buckets))
            return self.read_buckets(shuffled, shuffle.buckets)
        assert node.choice is not None and node.choice.fan_in is not None
        return self.tree(stage, node.choice.fan_in, label, combine, *arguments)

    def _sort(self, node: plan.Sort) -> Stage:
        stage, order = self._input(node), (node.ascending, node.na_position)
        if node.limit is not None:
            step = ("top", sort.top_k, node.limit, node.by, *order)
            if len(stage) == 1:
                return stage.then_on_morsels("top", steps.reduced, *step[1:])
            return self.tree(stage.then(*step), MAX_FAN_IN, *step).then(*step)
        if not isinstance(node.input, plan.Shuffle):
            return self.coalesced(stage, 1).then("sort", sort.sort_table, node.by, *order)
        stage, count = self.closed(stage), node.input.buckets
        samples = self.close_with(stage, "sample", sort.sample_keys, node.by)
        cuts = TaskRef(self.add((f"splitters-{node.token}", 0), sort.choose_splitters, refs(samples), count, *order))
        shuffled = self.shuffle(stage, lambda _: List(sort.partition_by_range, node.by, cuts, count, *order))
        return self.read_buckets(shuffled, count).then("sort", sort.sort_table, node.by, *order)

    def _repartition(self, stage: Stage, count: int) -> Stage:
        if count <= len(stage):
            return self.coalesced(stage, count)
        shares = list(map(len, even_ranges(count, len(stage))))
        splits = self.close(stage.named("split"), lambda i: List(steps.split_evenly, shares[i]))
        parts = [(TaskRef(key), part) for key, share in zip(splits, shares, strict=True) for part in range(share)]
        keys = [self.add((f"{PICK_TASK_NAME}-{stage.token}", i), operator.getitem, *it) for i, it in enumerate(parts)]
        return Stage((), stage.token, [Chain.of_task(key) for key in keys])
