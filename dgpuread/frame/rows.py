"""What a DataFrame and a Series share: rows in partitions, which can be counted, cut, sampled and moved."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NoReturn, Self

import numpy as np
from dask.optimization import cull

from dgpuread import arguments
from dgpuread.execute.running import whole
from dgpuread.execute.steps import first_rows, last_rows
from dgpuread.execute.stream import prefetched
from dgpuread.frame.collection import Lazy, on_host, tasks_of
from dgpuread.ops.group.groupby import Aggregate
from dgpuread.ops.sort.keys import check_flat
from dgpuread.plan import nodes as plan
from dgpuread.plan import sizes
from dgpuread.plan.partitioning import partition_count
from dgpuread.plan.planning import planned
from dgpuread.table.table import Table

HEAD_GROWTH = 4  # `head` reads one partition, and goes on to so many times as many whenever it still lacks rows
PARTITIONS_AHEAD = 4  # that an Arrow stream computes while its reader works on the ones before
SEED_BITS = 63


class Rows(Lazy):
    """What a DataFrame and a Series share: rows in partitions."""

    @property
    def npartitions(self) -> int:
        return partition_count(self._planned)

    def pipe(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    def __len__(self) -> int:
        node = self._view.select([]).plan
        if (count := sizes.exact_rows(node)) is not None:
            return count
        counted = plan.Group((node,), (), None, None, (Aggregate("rows", None, "size"),))
        return tasks_of(planned(counted, self._memory), on_host).get()[0].column_data[0][0].as_py()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Without this, NumPy and pandas would iterate over a frame, and take its column names for its values."""
        raise TypeError(f"a lazy {type(self).__name__} is not an array; call to_pandas() or to_arrow() first")

    def _to_host(self, **options: Any) -> Table:
        return whole(tasks_of(self._planned, on_host).get(**options))

    def _host_partitions(self) -> Iterator[Table]:
        yield from prefetched(tasks_of(self._planned, on_host).incremental(), PARTITIONS_AHEAD)

    def head(self, n: int = 5, npartitions: int = -1, compute: bool = True) -> Any:
        """The first `n` rows, of all partitions or of the first `npartitions`. Reads only as many as it needs."""
        source = self if npartitions < 0 else self.partitions[:npartitions]
        return source._end(arguments.count(n, "n", least=0), False, compute)

    def tail(self, n: int = 5, compute: bool = True) -> Any:
        """The last `n` rows. Reads only as many partitions as it needs."""
        return self._end(arguments.count(n, "n", least=0), True, compute)

    def _end(self, n: int, from_end: bool, compute: bool) -> Any:
        ends = plan.Head((self._view.plan,), n, from_end)
        if not compute:
            return self._of_rows(plan.Head((plan.Repartition((ends,), 1),), n, from_end))
        tasks, direction = tasks_of(planned(ends, self._memory)), -1 if from_end else 1
        graph = replace(tasks, keys=tasks.keys[::direction]).incremental()
        found = graph.compute_next(1)
        while not graph.is_finished and sum(map(len, found)) < n:
            found += graph.compute_next((HEAD_GROWTH - 1) * len(found))
        table = whole(found[::direction])
        rows = last_rows(table, n) if from_end else first_rows(table, n)
        return self._finish([replace(rows, scan_stats=table.scan_stats)])

    def sample(
        self, n: None = None, frac: float | None = None, replace: bool = False, random_state: Any = None
    ) -> Self:
        """The share `frac` of each partition's rows, in random order."""
        if n is not None or frac is None:
            raise ValueError("as in Dask, a sample is given by frac=; sample(frac=...).head(n) takes a number of rows")
        if not 0 <= frac < math.inf or (frac > 1 and not replace):
            raise ValueError(f"frac must be from 0 to 1, or more with replace=True, not {frac!r}")
        method: Any = "with replacement" if replace else "without replacement"
        return self._of_rows(plan.Sample((self._view.plan,), method, 0, float(frac), _seed_of(random_state)))

    def random_split(self, frac: Sequence[float], random_state: Any = None, shuffle: bool = False) -> list[Self]:
        """Parts that have each row once, with about these shares of the rows. `shuffle` mixes each partition too."""
        if min(frac, default=0) < 0 or not math.isclose(sum(frac), 1):
            raise ValueError(f"frac must be shares that add up to 1, not {frac!r}")
        seed, edges = _seed_of(random_state), [0.0, *(min(1.0, float(edge)) for edge in accumulate(frac[:-1])), 1.0]
        parts = [self._of_rows(plan.Sample((self._view.plan,), "range", *ends, seed)) for ends in pairwise(edges)]
        return [part.sample(frac=1, random_state=seed + 1) for part in parts] if shuffle else parts

    def shuffle(
        self, on: Any = None, ignore_index: bool = False, npartitions: int | None = None, **others: Any
    ) -> Self:
        """The same rows, with those that are equal in the columns `on` in one partition."""
        arguments.refuse("shuffle", others, arguments.OF_SHUFFLES)
        if on is None and len(self._view.columns) > 1:
            raise TypeError("shuffle needs on=, the columns by which rows are brought together")
        keys = tuple(self._view.columns if on is None else self._view.select(arguments.names(on, "on")).columns)
        if not keys:
            raise ValueError("shuffle needs at least one column")
        check_flat(self._view.plan.schema, keys, "shuffle by")
        npartitions = arguments.count_or_none(npartitions, "npartitions")
        return self._of_rows(plan.Repartition((self._view.plan,), npartitions, keys=keys))

    @property
    def partitions(self) -> _Partitions:
        """`df.partitions[0]`, `df.partitions[::2]` or `df.partitions[[1, 3]]`."""
        return _Partitions(self)

    def get_partition(self, n: int) -> Self:
        return self.partitions[n]

    def repartition(self, npartitions: int | None = None, partition_size: int | str | None = None) -> Self:
        """The same rows in `npartitions` partitions, or in ones of about `partition_size` bytes."""
        if (npartitions is None) == (partition_size is None):
            raise ValueError("give one of npartitions and partition_size")
        npartitions = arguments.count_or_none(npartitions, "npartitions")
        nbytes = arguments.bytes_or_none(partition_size, "partition_size")
        return self._of_rows(plan.Repartition((self._view.plan,), npartitions, nbytes))

    def _lacks(self, name: str) -> NoReturn:
        raise AttributeError(
            f"dgpuread's {type(self).__name__} has no {name!r}; to_dask_dataframe() gives one with more methods"
        )


@dataclass(frozen=True, eq=False)
class _Partitions:
    frame: Rows

    def __len__(self) -> int:
        return self.frame.npartitions

    def __getitem__(self, which: int | slice | Sequence[int]) -> Any:
        tasks = self.frame._tasks
        keys = tasks.keys[which] if isinstance(which, slice) else [tasks.keys[i] for i in np.atleast_1d(which)]
        if not keys:
            raise IndexError("no partition is selected")
        return self.frame._of_rows(self.frame._as_stored(keys, cull(tasks.graph, keys)[0]))


def _seed_of(random_state: Any) -> int:
    """Without a `random_state` the seed is random, but it is chosen now, so the frame has the same rows each time."""
    if random_state is None:
        return secrets.randbits(SEED_BITS)
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(8))
    return arguments.count(random_state, "random_state", least=0)
