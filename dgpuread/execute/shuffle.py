"""An all-to-all exchange of rows that takes at most one task for each input, one for each output, and a barrier.

1. The task that makes an input partition cuts it into buckets, leaves them in its process, and says where they are.
2. The barrier combines what the inputs said into one Shuffled.
3. The task that makes output i collects bucket i of every input, with one request to each worker that holds some,
   and concatenates them in the order of the inputs.

On Dask's local schedulers the Shuffled holds the buckets themselves. On a cluster `shuffle_runs.py` keeps them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dgpuread import cuda
from dgpuread.cuda import driver
from dgpuread.execute import spill
from dgpuread.execute.admission import CONCURRENT_TASKS
from dgpuread.execute.running import Call, Morsels, invoke
from dgpuread.ops.rows.concat import concat
from dgpuread.ops.rows.even import even_ranges
from dgpuread.ops.rows.shards import concat_shards
from dgpuread.table.packed import fields_of, table_of
from dgpuread.table.shards import Shard
from dgpuread.table.stats import ScanStats, total_stats
from dgpuread.table.table import Table

SPLIT_COPIES = 2  # Cutting a table into shards makes a sorted copy of it, and then the shards.

# Takes a bucket and the numbers of the inputs that each worker holds, and returns the bucket's tables by input.
Fetch = Callable[[int, Mapping[str, Sequence[int]]], Mapping[int, Table]]


class Shuffled(NamedTuple):
    """Where the buckets of one or more inputs are."""

    # For each input, the address of the worker that holds its buckets, or else those that are not empty, by number.
    places: list[str | dict[int, Table]]
    nbytes: np.ndarray  # of each bucket, over all these inputs
    schema: pa.Schema
    scan_stats: ScanStats
    run_ids: frozenset[int] = frozenset()  # on a cluster, the attempts at the shuffle from which the inputs are
    fetch: Fetch | None = None  # set by the barrier


def make_buckets(table: Table, split: Call) -> Shuffled:
    """`split` gives a list of the same length for every input, in which None stands for an empty bucket."""
    if table.device == "gpu":  # The tasks beside this one are likely to need as much room, unless it is very large.
        spill.free_up(min(CONCURRENT_TASKS * SPLIT_COPIES * table.nbytes, cuda.budget.capacity() // 2))
    parts: list[Table | None] = invoke(split, table)
    tables = {bucket: part for bucket, part in enumerate(parts) if part is not None and part.num_rows}
    nbytes = np.zeros(len(parts), np.int64)
    # Rows of a column of the null type take no bytes, and must still count as present.
    nbytes[list(tables)] = [max(1, part.nbytes) for part in tables.values()]
    return Shuffled([tables], nbytes, table.schema, table.scan_stats)


def combined(parts: Sequence[Shuffled]) -> Shuffled:
    """Takes those of consecutive inputs."""
    return Shuffled(
        places=[place for part in parts for place in part.places],
        nbytes=np.sum([part.nbytes for part in parts], axis=0),
        schema=parts[0].schema,
        scan_stats=total_stats([part.scan_stats for part in parts]),
        run_ids=frozenset().union(*(part.run_ids for part in parts)),
    )


def read_bucket(shuffled: Shuffled, bucket: int, inputs: range | None = None) -> Table:
    """Returns the rows that all the inputs, or these, sent to `bucket`."""
    inputs = range(len(shuffled.places)) if inputs is None else inputs
    found: dict[int, Table] = {}
    inputs_at: dict[str, list[int]] = defaultdict(list)
    for position in inputs if shuffled.nbytes[bucket] else ():
        place = shuffled.places[position]
        if isinstance(place, str):
            inputs_at[place].append(position)
        elif bucket in place:
            found[position] = place[bucket]
    if inputs_at:
        assert shuffled.fetch is not None
        found |= shuffled.fetch(bucket, inputs_at)
    if not found:
        return Table.from_arrow(shuffled.schema.empty_table(), "cpu")
    return concatenated([found[position] for position in sorted(found)])


def read_morsels(shuffled: Shuffled, bucket: int, morsel_bytes: int | None) -> Morsels:
    """Returns `bucket` in one table, or in ones of about `morsel_bytes` that are fetched as they are needed."""
    inputs = len(shuffled.places)
    count = min(inputs, max(1, math.ceil(shuffled.nbytes[bucket] / morsel_bytes))) if morsel_bytes else 1
    return (read_bucket(shuffled, bucket, run) for run in even_ranges(inputs, count))


def concatenated(tables: Sequence[Table]) -> Table:
    """Concatenates tables that may be spilled. Unlike `concat`, it lets them be spilled again before the task ends."""
    if len(tables) == 1 or tables[0].device != "gpu":
        return concat(tables)
    with cuda.stream_scope():
        held = driver.thread.held
        held_before = len(held)
        shards = [table for table in tables if isinstance(table, Shard)]
        buffers = spill.shard_buffers(shards)
        if len(shards) == len(tables) and all(shard.schema.equals(tables[0].schema) for shard in shards):
            result = concat_shards(shards, buffers)
            cuda.synchronize()
            del held[held_before:]
            return result
        spill.restore(tables)
        unpacked = map(Shard.columns_in, shards, buffers)
        # These tables cannot be spilled.
        plain = [table_of(next(unpacked) if isinstance(it, Shard) else it.column_data, fields_of(it)) for it in tables]
        result = concat(plain)
        cuda.synchronize()
        # The result may still share memory with the inputs, such as a dictionary, and that has to stay held.
        inputs = spill.owners_of(column for table in plain for column in table.column_data)
        held[held_before:] = spill.owners_of(result.column_data) & inputs
    return result
