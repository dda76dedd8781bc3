"""python -m tests.soak: two workers on one GPU read, join, sort and write, while one of them is killed now and then.

Every result is compared with pyarrow's. The work comes in four periods. After each, the cluster rests until its staging
buffers have timed out, and the client and the worker that is never killed are measured. The soak fails if a figure
ends more than ALLOWED_GROWTH above its peak in the first half, or if files are left behind. Without a GPU it runs on
the emulator.
"""

import argparse
import faulthandler
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

# Arrow's default allocator keeps what other threads freed, which would look like a leak. It is chosen on import.
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"

import dask.config
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dgpuread as dgr
from dgpuread import cuda
from dgpuread.cuda import driver, memory
from dgpuread.execute import exchange, spill, transport
from dgpuread.io import threads
from tests import emulator, resources

CODECS = ["snappy", "zstd", "lz4", "gzip", "brotli", "none"]
STARTED = time.monotonic()
PERIODS = 4
KILL_EVERY_SECONDS = 3  # counted from when the last worker that was killed has been replaced
PAUSE_SECONDS = 0.1  # between operations, which leaves the cores and the GPU to other jobs
IDLE_SECONDS = 2
IO_THREADS = 2  # in each process. So few are all used early, and what they pin is small beside the allowed growth
HANG_SECONDS = 240
BUDGET_BYTES = 2 << 30
# Dask keeps its last 1,000 profiles, one for each second, which would look like a leak until there are that many.
SHORT_HISTORY = {"distributed.admin.low-level-log-length": 20}

# How much a figure may grow. Threads start as they are needed, and each pins 2 MiB, so some figures settle slowly.
ALLOWED_GROWTH = {
    "device MiB": 0.1,
    "cached device MiB": memory.SPARE_BYTES / 2**20,
    "shared device MiB": 0,
    "pinned MiB": 24,
    "host MiB": 64,
    "open files": 8,
    "threads": 12,
    "temporary files": 2,
}


class Workload:
    """The data, and the operations on it. Each operation raises an AssertionError if its result is not pyarrow's."""

    def __init__(self, folder, rows):
        self.folder, self.output, self.random = folder, folder / "output", random.Random(0)
        rng, keys = np.random.default_rng(0), rows // 10
        self.events = pa.table(
            {
                "id": np.arange(rows),
                "key": rng.integers(keys + keys // 10, size=rows),  # some have no match
                "group": rng.integers(4, size=rows),
                "price": pa.array(rng.random(rows), mask=rng.random(rows) < 0.1),
                "note": pa.array(rng.integers(rows, size=rows), mask=rng.random(rows) < 0.1).cast(pa.string()),
            }
        )
        self.labels = pa.table({"key": np.arange(keys), "label": [f"label {key % 97}" for key in range(keys)]})
        self.written = None  # what the output folder should hold
        for name, table in [("events", self.events), ("labels", self.labels)]:
            (folder / name).mkdir()
            length = -(-len(table) // len(CODECS))
            for i, codec in enumerate(CODECS):
                path, part = folder / name / f"{i}.parquet", table.slice(i * length, length)
                pq.write_table(part, path, compression=codec, row_group_size=-(-length // 2), write_page_index=True)
        self.operations = [
            self.read,
            self.read_on_client,
            self.broadcast_join,
            self.shuffled_join,
            self.sort,
            self.overwrite,
            self.append,
        ]

    def frame(self, name, filters=None):
        return dgr.read_parquet(self.folder / name, filters=filters, blocksize=None, device="gpu")

    def some_events(self):
        """A filter with new constants, and the rows that pass it."""
        rows = len(self.events)
        filters = [("id", ">=", self.random.randrange(rows // 2)), ("price", "<", self.random.uniform(0.3, 1))]
        return filters, self.events.filter(pq.filters_to_expression(filters))

    def read(self):
        filters, expected = self.some_events()
        check(self.frame("events", filters).compute().to_arrow(), expected)

    def read_on_client(self):
        filters, expected = self.some_events()
        check(dgr.read_table(self.folder / "events", filters=filters, device="gpu").to_arrow(), expected)

    def join(self, how, join_type, **strategy):
        filters, events = self.some_events()
        joined = self.frame("events", filters).merge(self.frame("labels"), how=how, on="key", **strategy)
        check(joined.to_arrow().sort_by("id"), events.join(self.labels, "key", join_type=join_type).sort_by("id"))

    def broadcast_join(self):
        self.join("left", "left outer", broadcast=True)

    def shuffled_join(self):
        self.join("inner", "inner", npartitions=4)

    def sort(self):
        filters, events = self.some_events()
        check(self.frame("events", filters).sort_values("key", npartitions=4).to_arrow(), events.sort_by("key"))

    def write(self, kept, **mode):
        filters, events = self.some_events()
        codec = self.random.choice(["snappy", "zstd"])
        self.frame("events", filters).to_parquet(self.output, partition_on="group", compression=codec, **mode)
        self.written = pa.concat_tables([*kept, events])
        found = pq.read_table(self.output)
        found = found.set_column(found.num_columns - 1, "group", pc.cast(found["group"], pa.int64()))
        check(found.select(events.column_names).sort_by("id"), self.written.sort_by("id"))
        strays = [path for path in files_under(self.output) if path.suffix != ".parquet"]
        assert not strays, f"the write left {strays}"

    def overwrite(self):
        self.write([], overwrite=True)

    def append(self):
        self.write([self.written], append=True)


def check(found, expected):
    assert found.equals(expected), f"the result is\n{found}\nand pyarrow's is\n{expected}"


def files_under(folder):
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def shorten_idle_time():
    """The worker's own timer then releases staging buffers sooner, so that the rests can be short."""
    transport.Transport.release_idle.__defaults__ = (IDLE_SECONDS,)


def maps_memory_of_peer(dask_worker):
    return bool(exchange._exchanges[dask_worker.address].transport._mapped)


class Soak:
    def __init__(self, client, workload, temporary):
        self.client, self.workload, self.temporary = client, workload, temporary
        self.survivor = min(client.nthreads())  # the address of the worker that is never killed
        self.counts = Counter()
        self.seconds = {}  # how long each operation last took without a kill
        self.targets = itertools.cycle([op for op in workload.operations[::-1] if op != workload.read_on_client])
        self.samples = []
        self.last_kill = time.monotonic()
        self.closing_seconds = 5  # how long the last period took from the end of its work

    def on_survivor(self, function, *args):
        return self.client.run(function, *args, workers=[self.survivor])[self.survivor]

    def victim(self):
        """The process id of the other worker."""
        [pid] = [pid for address, pid in self.client.run(os.getpid).items() if address != self.survivor]
        return pid

    def wait_for_replacement(self, known):
        """Wait until a new worker runs tasks. Dask gives up on a worker that is killed while it is starting."""
        while not (new := self.client.nthreads().keys() - known):
            time.sleep(0.1)
        self.client.submit(os.getpid, workers=list(new), pure=False).result()
        self.last_kill = time.monotonic()

    def run(self, operation):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        start = time.monotonic()
        operation()
        self.counts["operations"] += 1
        return time.monotonic() - start

    def run_and_kill(self, operation):
        known = set(self.client.nthreads())
        delay = self.workload.random.uniform(0.1, 0.7) * self.seconds[operation]
        killer = threading.Timer(delay, os.kill, [self.victim(), signal.SIGKILL])
        killer.start()
        self.counts["kills during an operation"] += self.run(operation) > delay
        killer.join()
        self.wait_for_replacement(known)

    def work(self, end):
        """Run rounds of all the operations until the moment `end`, and at least one."""
        while True:
            for operation in self.workload.operations:
                self.seconds[operation] = self.run(operation)
                time.sleep(PAUSE_SECONDS)
            is_due = self.last_kill + KILL_EVERY_SECONDS < time.monotonic() < end - self.closing_seconds
            if is_due or not self.counts["kills during an operation"]:
                self.run_and_kill(next(self.targets))
            if time.monotonic() > end:
                return

    def kill_an_exporter_and_rest(self):
        """Kill the other worker while the survivor has its device memory mapped, and wait until that has timed out."""
        known, victim = set(self.client.nthreads()), self.victim()
        for _ in range(5):  # Dask does not promise that a shuffle uses both workers.
            self.run(self.workload.shuffled_join)
            if self.on_survivor(maps_memory_of_peer):
                self.counts["kills of a worker whose memory was mapped"] += 1
                break
        os.kill(victim, signal.SIGKILL)
        time.sleep(IDLE_SECONDS + 2 * exchange.RELEASE_EVERY_MS / 1000)
        self.wait_for_replacement(known)

    def measure(self):
        assert len(self.client.nthreads()) == 2, "a worker has gone, and was not replaced"
        temporary = {"temporary files": len(files_under(self.temporary))}
        self.samples.append({"client": resources.measure() | temporary, "worker": self.on_survivor(resources.measure)})

    def period(self, end):
        """Work, kill, rest and measure, so as to finish at about the moment `end`."""
        self.work(end - self.closing_seconds)
        start = time.monotonic()
        self.kill_an_exporter_and_rest()
        self.measure()
        self.closing_seconds = time.monotonic() - start
        print(f"after {time.monotonic() - STARTED:.0f} s, {self.counts['operations']} results were right")
        for process, figures in self.samples[-1].items():
            print(
                f"  {process}:", ", ".join(f"{round(value, 2):g} {name}" for name, value in figures.items()), flush=True
            )

    def report(self):
        """Print what was done, and return what is wrong with the figures."""
        faults = []
        for process, figures in self.samples[-1].items():
            for name, last in figures.items():
                growth = last - max(sample[process][name] for sample in self.samples[: PERIODS // 2])
                if growth > ALLOWED_GROWTH[name]:
                    faults.append(f"the {process}'s {name} grew by {growth:g}")
        if any(sample["worker"]["shared device MiB"] for sample in self.samples):
            faults.append("the worker still had shared device memory after a rest")
        for name in ["kills during an operation", "kills of a worker whose memory was mapped"]:
            print(f"{name}: {self.counts[name]}")
            if not self.counts[name]:
                faults.append(f"there were no {name}")
        print(f"the worker's transfers and spills: {self.on_survivor(exchange.figures)}")
        return faults


def soak(folder, seconds, rows):
    """Returns the faults that it found."""
    workload, temporary = Workload(folder, rows), folder / "temporary"
    temporary.mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    resources.watch_driver()
    threads.configure(IO_THREADS)
    limit = workload.events.nbytes // 4  # so small that shuffles spill, first to the host and then to disk
    options = {"device_budget": BUDGET_BYTES, "device_memory_limit": limit, "io_threads": 2 * IO_THREADS}
    with (
        dask.config.set({spill.HOST_LIMIT_SETTING: limit // 2, **SHORT_HISTORY}),
        dgr.cluster(2, gpus=driver.visible_gpus()[:1], silence_logs=logging.CRITICAL, **options) as client,
    ):
        client.register_plugin(resources.WatchDriver())
        client.run(shorten_idle_time)
        run = Soak(client, workload, temporary)
        for number in range(1, PERIODS + 1):
            run.period(STARTED + seconds * number / PERIODS)
        faults = run.report()
    # Dask keeps two empty lock files in its scratch folder.
    left = [path for path in files_under(temporary) if path.name not in ("global.lock", "purge.lock")]
    return faults + [f"the closed cluster left {path}" for path in left]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="in all, with rests and restarts")
    parser.add_argument("--rows", type=int, help="by default 300,000, or 3,000 on the emulator")
    arguments = parser.parse_args()
    if cuda.unavailable_reason():
        emulator.install()
        cuda.unavailable_reason.cache_clear()
    rows = arguments.rows or (3000 if emulator.active() else 300_000)
    pa.set_cpu_count(2)
    print(f"{cuda.device_info().name}: {rows:,} rows for {arguments.seconds:g} seconds", flush=True)
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        faults = soak(Path(folder), arguments.seconds, rows)
    faulthandler.cancel_dump_traceback_later()
    print("\n".join(f"FAILED: {fault}" for fault in faults) or "passed")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
