"""Builds a task graph from chains of steps that fuse into one task, reduction trees and shuffles. Knows no plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.task_spec import GraphNode, List, Task, TaskRef

from dgpuread.execute import shuffle, steps
from dgpuread.execute.running import each, gather, run, whole
from dgpuread.execute.tasks import KeyedTask, bundled, refs
from dgpuread.ops.rows.even import even_ranges
from dgpuread.plan.nodes import token_of


@dataclass(frozen=True)
class Chain:
    """How one partition is made: the arguments of `running.run`. They may refer to the results of other tasks."""

    source: List
    steps: tuple[List, ...] = ()
    other_stats: tuple[GraphNode, ...] = ()  # scan statistics of other inputs, which this partition reports
    key: Any = None  # of the task that has made the partition, if nothing is left to do
    in_morsels: bool = False  # whether the last step may give several morsels
    runs_anywhere: bool = False  # whether it is one of several that load their own data, as a scan's pieces do

    @classmethod
    def of_task(cls, key: Any) -> Chain:
        return cls(List(steps.itself, TaskRef(key)), key=key)

    def then(self, step: List, in_morsels: bool) -> Chain:
        return Chain(self.source, (*self.steps, step), self.other_stats, None, in_morsels, self.runs_anywhere)

    def reporting(self, *inputs: TaskRef) -> Chain:
        """Returns the chain with the scan statistics of `inputs` added to its own."""
        added = (Task(None, steps.stats_of, value) for value in inputs)
        return replace(self, other_stats=(*self.other_stats, *added), key=None)

    def task(self, key: Any, device: str, last: List | None = None) -> Task:
        return self.as_task(key, run, self.source, device, List(*self.steps), last, List(*self.other_stats))

    def as_task(self, key: Any, function: Callable[..., Any], *arguments: Any) -> Task:
        """Returns a task for this partition. Without a key, it is one to nest inside another task.

        Dask would leave a few tasks on the worker that has their one input, unless they are marked as data producers.
        """
        if key is None:
            return Task(None, function, *arguments)
        has_input = any(isinstance(argument, GraphNode) and argument.dependencies for argument in arguments)
        return KeyedTask(key, function, *arguments, _data_producer=self.runs_anywhere and has_input)


@dataclass(frozen=True)
class Stage:
    """Partitions that are still open to further steps. `labels` name their tasks, and `token` is unique to them."""

    labels: tuple[str, ...]
    token: str
    chains: Sequence[Chain]

    def __len__(self) -> int:
        return len(self.chains)

    @property
    def name(self) -> str:
        return f"{'-'.join(self.labels) or 'select'}-{self.token}"

    def named(self, label: str, *settings: Any) -> Stage:
        labels = self.labels if label in self.labels or not label else (*self.labels, label)
        return Stage(labels, token_of(self.token, label, settings), self.chains)

    def then(self, label: str, function: Callable[..., Any], *arguments: Any, morsels: bool = False) -> Stage:
        """Adds a step that is applied to each morsel, and with `morsels` may make several of it.

        The caller sees to it that the token covers the arguments.
        """
        step = List(each, function, *arguments)
        chains = [chain.then(step, morsels or chain.in_morsels) for chain in self.chains]
        return replace(self.named(label, function.__name__), chains=chains)

    def then_with_position(self, label: str, function: Callable[..., Any], *arguments: Any) -> Stage:
        """Adds a step on the whole of each partition, which gets the partition's position as its last argument."""
        chains = self.gathered().chains
        chains = [chain.then(List(each, function, *arguments, i), False) for i, chain in enumerate(chains)]
        return replace(self.named(label, function.__name__), chains=chains)

    def then_on_morsels(self, label: str, function: Callable[..., Any], *arguments: Any) -> Stage:
        """Adds a step that takes all the morsels of a partition, and makes one table of them."""
        step = List(function, *arguments)
        return replace(self.named(label), chains=[chain.then(step, False) for chain in self.chains])

    def gathered(self) -> Stage:
        """Makes one table of each partition, for a step that needs the whole of it."""
        step = List(gather)
        return replace(self, chains=[chain.then(step, False) if chain.in_morsels else chain for chain in self.chains])

    def reporting(self, *inputs: TaskRef) -> Stage:
        """Adds the scan statistics of inputs that all the partitions use to the first, so that they count once."""
        return replace(self, chains=[self.chains[0].reporting(*inputs), *self.chains[1:]])

    def picked(self, positions: Sequence[int]) -> Stage:
        return Stage(self.labels, token_of(self.token, list(positions)), [self.chains[i] for i in positions])


class Builder:
    """A graph that grows as stages are closed."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.graph: dict[Any, Any] = {}

    def add(self, key: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        self.graph[key] = KeyedTask(key, function, *arguments)
        return key

    def close(self, stage: Stage, last: Callable[[int], List] | None = None) -> list[Any]:
        """Adds a task for each partition, which ends with the call `last(position)` on all of it. Returns the keys."""
        if last is None and all(chain.key is not None for chain in stage.chains):
            return [chain.key for chain in stage.chains]
        keys = [(stage.name, position) for position in range(len(stage))]
        for position, (key, chain) in enumerate(zip(keys, stage.chains, strict=True)):
            self.graph[key] = chain.task(key, self.device, None if last is None else last(position))
        return keys

    def close_with(self, stage: Stage, label: str, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        last = List(function, *arguments)
        return self.close(stage.named(label, function.__name__), lambda _: last)

    def call(self, key: Any, function: Callable[..., Any], chain: Chain, *arguments: Any) -> Task:
        """Returns a task that gives a whole partition to a function from outside.

        Unlike a step, that function does not count among the concurrent tasks and is not tried again, so it may
        wait, write files, or compute a frame itself.
        """
        return chain.as_task(key, function, chain.task(None, self.device), *arguments)

    def closed(self, stage: Stage) -> Stage:
        """Returns the same partitions, computed once however many stages go on from them."""
        return Stage((), stage.token, [Chain.of_task(key) for key in self.close(stage)])

    def coalesced(self, stage: Stage, count: int) -> Stage:
        """Returns `count` partitions, each made of neighbouring ones."""
        if count >= len(stage):
            return stage.gathered()
        keys = self.close(stage)
        groups = [keys[run.start : run.stop] for run in even_ranges(len(keys), count)]
        return Stage(("concat",), token_of(stage.token, count), [Chain(List(whole, refs(group))) for group in groups])

    def tree(self, stage: Stage, fan_in: int, label: str, combine: Callable[..., Any], *arguments: Any) -> Stage:
        """Returns one partition of at most `fan_in` partial results, to which `combine` has still to be applied."""
        while len(stage) > fan_in:
            stage = self.coalesced(stage, math.ceil(len(stage) / fan_in)).then(label, combine, *arguments)
        return self.coalesced(stage, 1)

    def shuffle(self, stage: Stage, split: Callable[[int], List]) -> TaskRef:
        """Cuts each partition into buckets with the call `split(position)`. Returns the `shuffle.Shuffled` of them."""
        # This imports distributed, which takes longer than a small query.
        from dgpuread.execute.shuffle_runs import BarrierRef, barrier_call, keep_buckets

        stage = stage.named("split")
        tasks = []
        for position, chain in enumerate(stage.chains):
            buckets = chain.task(None, self.device, List(shuffle.make_buckets, split(position)))
            tasks.append(
                chain.as_task((stage.name, position), keep_buckets, buckets, stage.token, stage.name, position)
            )
        inputs = bundled(tasks, shuffle.combined)
        self.graph |= inputs
        return BarrierRef(self.add(*barrier_call(stage.token, refs(list(inputs)))))

    def read_buckets(self, shuffled: TaskRef, count: int, morsel_bytes: int | None = None) -> Stage:
        """Returns a partition for each bucket. With `morsel_bytes`, a larger bucket is read in several morsels."""
        sources = [List(shuffle.read_morsels, shuffled, bucket, morsel_bytes) for bucket in range(count)]
        chains = [Chain(source, in_morsels=morsel_bytes is not None, runs_anywhere=True) for source in sources]
        return Stage(("shuffle",), token_of(shuffled.key, morsel_bytes), chains).reporting(shuffled)
