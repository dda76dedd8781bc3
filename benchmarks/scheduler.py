"""What a job costs its scheduler and its client: 10,000 files for each unit of scale, on 64 simulated workers.

The scheduler, the client and the job's graph are real. The workers share a process, and answer that a task is done as
soon as they get it. The figures are processor time, which hardly depends on what else the machine is doing.
"""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask.config
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Scheduler, Status, Worker
from distributed.protocol import to_serialize
from distributed.worker_state_machine import AddKeysMsg, TaskFinishedMsg

from benchmarks.harness import Bench, seconds
from dgpuread.execute.admission import CONCURRENT_TASKS
from dgpuread.frame.collection import calls_on, chosen_plan
from dgpuread.jobs.inputs import Input
from dgpuread.jobs.query import LARGEST_PARTITION, Query
from dgpuread.jobs.report import Report
from dgpuread.jobs.workers import Settings, Workers
from dgpuread.plan.strategy import PARTITIONS_IN_MEMORY
from dgpuread.scan.stamp import Stamp
from dgpuread.write.folder import folder_at
from dgpuread.write.output import write_partition
from dgpuread.write.parts import Part, Stager, Written

FILES_PER_SCALE = 10_000
WORKERS = 64
SHUFFLED_SHARES = (1 / 400, 1 / 25)  # of the files, on each side, which makes 250 and 4,000 at scale 10
# For the estimate of how many GPUs the scheduler can keep busy: an H100, and its rate of decoded bytes in a scan.
GPU_BYTES, GPU_BYTES_PER_SECOND = 80 * 10**9, 100e9
TASK_SECONDS = 0.02  # what a worker claims that a task took
LINKS = 1000  # hard links to each real file
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
# Without these settings, the self-monitoring of 64 workers would keep their one process busy.
QUIET = {"worker.profile.enabled": False, "admin.tick.interval": "1h", "admin.system-monitor.interval": "1h"}


def _files(folder: Path, count: int) -> list[str]:
    table = pa.table({f"c{column}": range(100) for column in range(16)})
    paths = [f"{folder}/{number:07}.parquet" for number in range(count)]
    folder.mkdir()
    for number, path in enumerate(paths):
        if number % LINKS:
            os.link(paths[number - 1], path)
        else:
            pq.write_table(table, path)
    return paths


@contextmanager
def _cluster(folder: Path, workers: int) -> Iterator[tuple[Workers, psutil.Process]]:
    address = folder / "scheduler.json"
    with ExitStack() as stack:
        processes = []
        for count in (0, workers):
            processes.append(
                stack.enter_context(subprocess.Popen([sys.executable, "-m", __name__, address, str(count)]))
            )
            stack.callback(processes[-1].kill)
        settings = Settings(device="cpu", scheduler_file=address, workers=workers, wait=300)
        yield stack.enter_context(Workers(settings, Report("scan"))), psutil.Process(processes[0].pid)


def _measure(bench: Bench, name: str, query: Query, workers: Workers, scheduler: psutil.Process) -> None:
    with bench.case(name, f"{workers.settings.workers} workers") as case:
        start = time.process_time()
        inputs = [Input.of(urls, {}) for urls in query.urls]
        frame = query.frame(inputs, {}, workers.settings.planned_memory())
        stager = Stager(folder_at("unused", {}), Stamp("job", "create", pa.schema([])), {}, may_split=True)
        tasks = calls_on(chosen_plan(frame), "write", name, write_partition, stager)
        planned, connected = time.process_time(), workers.connect()
        before, sent = sum(scheduler.cpu_times()[:2]), time.process_time()
        elapsed, results = seconds(lambda: sum(1 for _ in workers.compute(name, tasks)))
        busy = sum(scheduler.cpu_times()[:2]) - before
        bundled = tasks.bundled()  # as the job runs them. A simulated worker answers with one result for each bundle
        if results != len(bundled.keys) or len(connected.nthreads()) != workers.settings.workers:
            raise AssertionError(
                f"{results} of {len(bundled.keys)} results came from {len(connected.nthreads())} workers"
            )
        case.add("planning", [planned - start])
        case.add("client", [time.process_time() - sent])
        case.add("scheduler", [busy])
        case.add("wall", [elapsed])
        partitions = sum(len(each.sources) for each in inputs)
        case.note(
            files=partitions,
            tasks=len(bundled.graph),
            scheduler_ms_per_task=1e3 * busy / len(bundled.graph),
            scheduler_mib=scheduler.memory_info().rss >> 20,
            client_mib=psutil.Process().memory_info().rss >> 20,
        )
        frames_bytes = GPU_BYTES // PARTITIONS_IN_MEMORY  # the default size of a partition
        for what, nbytes in (("a DataFrame", frames_bytes), ("a job", min(frames_bytes, LARGEST_PARTITION))):
            case.goal(f"GPUs for {what}", partitions * nbytes / busy / GPU_BYTES_PER_SECOND, at_least=32)


def _query(urls: list[list[str]], join: dict[str, Any] | None = None) -> Query:
    """A job in which every file is a partition."""
    return Query(urls, join, columns=None, where=None, limit=None, blocksize=1, device="cpu", read_options={})


def run(bench: Bench) -> None:
    count = max(1, round(FILES_PER_SCALE * bench.scale))
    bench.data.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=bench.data) as scratch,
        _cluster(Path(scratch), min(WORKERS, count)) as cluster,
    ):
        folder = Path(scratch, "files")
        files, join = _files(folder, count), {"on": ["c0"], "broadcast": False}
        for side in sorted({max(4, round(count * share)) for share in SHUFFLED_SHARES}):
            _measure(bench, f"shuffled merge, {side}", _query([files[:side], files[:side][::-1]], join), *cluster)
        _measure(bench, "scan, a task a file", _query([[str(folder)]]), *cluster)


class Simulated(Worker):
    """Tells the scheduler what a real worker would, and neither fetches a task's inputs nor runs it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(memory_limit=0, nthreads=CONCURRENT_TASKS, **options)
        self.stream_handlers["compute-task"] = self.finish

    def finish(self, key: Any, run_id: int, who_has: dict[Any, Any], stimulus_id: str, **_: Any) -> None:
        if fetched := [name for name, holders in who_has.items() if self.address not in holders]:
            self.batched_send(AddKeysMsg(stimulus_id, fetched).to_dict())
        now = time.time()
        span = {"action": "compute", "start": now - TASK_SECONDS, "stop": now}
        done = TaskFinishedMsg(stimulus_id, key, run_id, 1 << 20, pickle.dumps(Written), "Written", {}, None, [span])
        self.batched_send(done.to_dict())

    async def get_data(self, comm: Any, keys: list[Any], **_: Any) -> Status:
        written = Written(0, [Part("staged", "", 0, 0)])
        await comm.write({"status": "OK", "data": {key: to_serialize([written]) for key in keys}})
        await comm.read()
        return Status.dont_reply


async def _serve(address: str, count: int) -> None:
    """Run `count` simulated workers, or the scheduler if `count` is 0."""
    logging.disable(logging.WARNING)
    if not count:
        return await (await Scheduler(port=0, scheduler_file=address, **LOOPBACK)).finished()
    dask.config.set({f"distributed.{name}": value for name, value in QUIET.items()})
    await asyncio.gather(*[(await Simulated(scheduler_file=address, **LOOPBACK)).finished() for _ in range(count)])


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2])))
