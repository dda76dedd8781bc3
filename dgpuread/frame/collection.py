"""The base class that makes a view a Dask collection, and the task graphs that compute one."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.threaded
from dask.base import DaskMethodsMixin, get_scheduler, replace_name_in_key
from dask.task_spec import Alias, DataNode, GraphNode, TaskRef

from dgpuread.execute.graph import Stage
from dgpuread.execute.lower import Lowering
from dgpuread.execute.running import take_out, whole
from dgpuread.execute.stream import IncrementalGraph, Schedule
from dgpuread.execute.tasks import bundled
from dgpuread.frame.together import computed_together
from dgpuread.frame.view import View
from dgpuread.plan import nodes as plan
from dgpuread.plan import sizes
from dgpuread.plan.explain import explained
from dgpuread.plan.nodes import Node
from dgpuread.plan.partitioning import partition_count
from dgpuread.plan.planning import planned, planned_together
from dgpuread.plan.strategy import planned_memory
from dgpuread.plan.traversal import asked_device, within_depth
from dgpuread.table.table import Table


def _schedule(scheduler: Any = None) -> Schedule:
    """Returns the `get` of the scheduler that Dask would choose."""
    return get_scheduler(scheduler=scheduler) or dask.threaded.get


@dataclass(frozen=True)
class Tasks:
    """A graph, and the keys of its results in order."""

    graph: dict[Any, Any]
    keys: list[Any]

    def get(self, scheduler: Any = None, **options: Any) -> list[Any]:
        return list(_schedule(scheduler)(self.graph, list(self.keys), **options))

    def bundled(self) -> Tasks:
        """Returns the same work with each result in a list, which has several of them if there are very many.

        It is for tasks with small results, such as writes, on which no other task depends.
        """
        bundles, replaced = bundled([self.graph[key] for key in self.keys], list), set(self.keys)
        return Tasks({key: task for key, task in self.graph.items() if key not in replaced} | bundles, list(bundles))

    def incremental(self) -> IncrementalGraph:
        return IncrementalGraph(self.graph, self.keys, _schedule())


def on_host(stage: Stage) -> Stage:
    """Each morsel leaves the GPU as it is made, so that a result may be larger than the GPU."""
    return stage.then("", Table.to_device, "cpu")


@within_depth()
def tasks_of(node: Node, ending: Callable[[Stage], Stage] = lambda stage: stage) -> Tasks:
    """Lowers a planned node. `ending` may add steps to its partitions."""
    lowering = Lowering(node)
    return Tasks(lowering.graph, lowering.close(ending(lowering.stage(node))))


@within_depth()
def calls_on(node: Node, label: str, token: str, function: Callable[..., Any], *constants: Any) -> Tasks:
    """Returns tasks that give `function(table, position, *constants)` for each partition of a planned node.

    The table is on the plan's device, and has the scan statistics of its partition. `token` tells these calls from
    others on the same partitions. Any of the keys may be computed without the rest. The function must not wait
    for another such call, since only so many run at a time.
    """
    lowering = Lowering(node)
    stage = lowering.stage(node).named(label, token)
    keys = [(stage.name, position) for position in range(len(stage))]
    for key, chain in zip(keys, stage.chains, strict=True):
        lowering.graph[key] = lowering.call(key, take_out, chain, function, key[1], *constants)
    return Tasks(lowering.graph, keys)


class Unchanged:
    """A graph optimizer that has nothing to do. Dask reorders the results of collections that share one."""

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        return graph


class Lazy(DaskMethodsMixin):
    """A computation that has not run. `compute`, `persist` and `visualize` are Dask's own."""

    __dask_scheduler__ = staticmethod(dask.threaded.get)
    _finish: Callable[[Sequence[Table]], Any] = staticmethod(whole)

    def __init__(self, view: View) -> None:
        self._view = view

    @functools.cached_property
    def _memory(self) -> int:
        return planned_memory(asked_device(self._view.plan))

    @functools.cached_property
    def _planned(self) -> Node:
        return planned(self._view.plan, self._memory)

    @functools.cached_property
    def _tasks(self) -> Tasks:
        return tasks_of(self._planned)

    def _become(self, view: View) -> None:
        """Changes the collection in place, and drops the plan and the tasks that were cached."""
        vars(self).clear()
        vars(self)["_view"] = view

    def __getstate__(self) -> dict[str, Any]:
        return {"_view": self._view}

    def __dask_graph__(self) -> Mapping[Any, Any]:
        """Among collections that are computed together, the first gives the tasks of all."""
        ours = (each for each in computed_together() if isinstance(each, Lazy))
        if next(ours, self) is not self:
            return {}
        others = [each for each in ours if each is not self]
        return _joint_graph([self, *others]) if others else self._tasks.graph

    def __dask_keys__(self) -> list[Any]:
        return self._tasks.keys

    def __dask_tokenize__(self) -> tuple[str, str]:
        return type(self).__name__, self._view.plan.token

    @property
    def __dask_optimize__(self) -> Unchanged:
        return Unchanged()

    def __dask_postcompute__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._finish, ()

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _restored, (self._as_stored(self._tasks.keys, {}), self._rebuilder())

    def _as_stored(self, keys: Sequence[Any], graph: Mapping[Any, Any]) -> plan.Stored:
        node, schema = self._planned, self._view.plan.schema
        size = sizes.size_of(node).detached(len(keys) / partition_count(node))
        return plan.Stored((), tuple(keys), tuple(schema.names), asked_device(node), True, graph, schema, size)

    @classmethod
    def _of(cls, node: Node) -> Self:
        return cls(View.of(node))

    def _rebuilder(self) -> Callable[[Node], Any]:
        """Returns a function that makes a collection like this one of a node that has the same columns."""
        return self._of

    def _of_rows(self, node: Node) -> Self:
        return self._rebuilder()(node)

    def explain(self) -> None:
        """Print the optimized plan."""
        print(explained(self._planned))


def _restored(
    graph: Mapping[Any, Any], node: plan.Stored, rebuild: Callable[[Node], Any], rename: Mapping[str, str] | None = None
) -> Any:
    """Returns the collection that `persist` or `dask.optimize` gives, from the graph that they made."""
    if rename:
        node = replace(node, keys=tuple(replace_name_in_key(key, rename) for key in node.keys))
    if all(isinstance(graph[key], Table) for key in node.keys):
        node = replace(node, size=node.size.counted(sum(graph[key].num_rows for key in node.keys)))
    tasks = {key: it if isinstance(it, GraphNode | TaskRef) else DataNode(key, it) for key, it in graph.items()}
    return rebuild(replace(node, graph=tasks))


@within_depth()
def _joint_graph(collections: Sequence[Lazy]) -> dict[Any, Any]:
    """Returns one graph that has the keys of each collection, and in which they share what work they can."""
    alike: dict[tuple[str | None, int], list[Lazy]] = defaultdict(list)
    for each in collections:
        alike[asked_device(each._view.plan), each._memory].append(each)
    graph: dict[Any, Any] = {}
    aliases: dict[Any, Any] = {}
    for (_, memory), members in alike.items():
        roots = planned_together([each._view.plan for each in members], memory)
        lowering = Lowering(*roots)
        for each, root in zip(members, roots, strict=True):
            pairs = zip(each._tasks.keys, lowering.close(lowering.stage(root)), strict=True)
            aliases |= {own: Alias(own, joint) for own, joint in pairs if own != joint}
        graph |= lowering.graph
    return aliases | graph


def chosen_plan(collection: Lazy) -> Node:
    """Returns its plan with every choice made, under the settings of the first call.

    This is not a method, because a method would hide a column of the same name.
    """
    return collection._planned
