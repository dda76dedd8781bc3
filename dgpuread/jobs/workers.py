"""A job's cluster: started or joined, watched while it computes, and asked at the end what it did."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, KilledWorker, as_completed
from distributed.utils import silence_logging_cmgr

from dgpuread import cuda
from dgpuread.errors import Error, OutOfMemoryError
from dgpuread.execute import exchange, security, spill
from dgpuread.execute.admission import CONCURRENT_TASKS
from dgpuread.execute.cluster import RESTART_SETTING, cluster, least_memory, require_ucx, set_up_workers
from dgpuread.frame.collection import Tasks
from dgpuread.interop.display import counted
from dgpuread.jobs import signals, tally
from dgpuread.jobs.messages import say
from dgpuread.jobs.progress import progress
from dgpuread.jobs.report import Report
from dgpuread.plan.strategy import MEMORY_SETTING, planned_memory

POLL_SECONDS = 0.02
STATUS_SECONDS = 0.5
CLOSING_SECONDS = 10  # how long to wait for an answer at the end of a job, when the cluster may be broken
# Dask warns that a large graph may hold data. Ours holds none, and only grows with the number of files.
NO_GRAPH_WARNING = {"distributed.admin.large-graph-warning-threshold": "1TB"}
SILENT = logging.CRITICAL + 1  # Dask logs each failure with a traceback, and the job reports it itself


@dataclass(frozen=True)
class Settings:
    """The command line's options for the cluster."""

    device: str
    wait: float
    scheduler: str | None = None
    scheduler_file: Path | None = None
    gpus: str | None = None
    protocol: str | None = None
    workers: int | None = None
    threads_per_worker: int | None = None
    device_budget: int | None = None
    device_memory_limit: int | None = None
    io_threads: int | None = None
    pinned_memory: int | None = None

    @property
    def joins_cluster(self) -> bool:
        return bool(self.scheduler or self.scheduler_file)

    def planned_memory(self) -> int:
        """What a plan may count on in each worker. Plans are made before the cluster is there."""
        if given := self.device_budget or int((self.device_memory_limit or 0) / spill.BUDGET_SHARE):
            return given
        on_own_gpus = not self.joins_cluster and self.device != "cpu" and not cuda.unavailable_reason()
        if on_own_gpus and not dask.config.get(MEMORY_SETTING, None):
            return least_memory(self.gpus)
        return planned_memory("cpu")  # the setting, or else the default for an unknown GPU


def planning_for(memory: int) -> dask.config.set:
    return dask.config.set({MEMORY_SETTING: memory})


def _address_in(path: Path) -> str | None:
    """The address in a scheduler file, or None until the scheduler has written all of it."""
    data = path.read_bytes() if path.exists() else b""
    if data[:1] not in b"{":
        raise Error(f"{path} is not a Dask scheduler file")
    try:
        return json.loads(data).get("address")
    except ValueError:
        return None


class Workers:
    """Connects when it is first needed. On leaving, it adds the cluster's figures to the report."""

    def __init__(self, settings: Settings, report: Report, retries: int = 0) -> None:
        self.settings, self.report, self.retries = settings, report, retries
        self._stack = ExitStack()
        self._client: Client | None = None

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *exception: Any) -> None:
        with signals.deferred():
            self._stack.close()

    def connect(self) -> Client:
        """Returns the client, which is Dask's default from the first call on."""
        if self._client is None:
            self._client = self._new_client()
        return self._client

    def _new_client(self) -> Client:
        with self.report.timing("cluster"):
            self._stack.enter_context(silence_logging_cmgr(SILENT))
            client = self._join() if self.settings.joins_cluster else self._start()
            client.register_plugin(tally.Tally(client.id))
            client.run(tally.start_counting, on_error="ignore")
            client.run(exchange.reset_figures, on_error="ignore")
            self._stack.callback(self._collect, client)
            say(f"{counted(len(client.nthreads()), 'worker')}, with the scheduler at {client.scheduler.address}")
        return client

    def _start(self) -> Client:
        settings = self.settings
        self._stack.enter_context(dask.config.set({RESTART_SETTING: settings.wait}))
        with signals.deferred(), signals.hidden_from_children():
            client = cluster(
                settings.workers,
                device=settings.device,
                gpus=settings.gpus,
                protocol=settings.protocol,
                threads_per_worker=settings.threads_per_worker or CONCURRENT_TASKS,
                device_memory_limit=settings.device_memory_limit,
                device_budget=settings.device_budget,
                io_threads=settings.io_threads,
                pinned_memory=settings.pinned_memory,
                silence_logs=SILENT,
            )
            self._stack.callback(client.close)
        return client

    def _join(self) -> Client:
        settings, deadline = self.settings, time.monotonic() + self.settings.wait

        def pause(missing: str) -> None:
            if time.monotonic() > deadline:
                raise Error(f"{missing} within {settings.wait:g} s; --wait allows longer")
            time.sleep(POLL_SECONDS)

        address = settings.scheduler
        while settings.scheduler_file and not (address := _address_in(settings.scheduler_file)):
            pause(f"no scheduler wrote {settings.scheduler_file}")  # Dask itself would wait for ever
        assert address is not None
        if address.startswith("ucx://"):
            require_ucx()
        client = Client(address, security=security.credentials_for(address))
        self._stack.callback(client.close)
        while (present := len(client.nthreads())) < (wanted := settings.workers or 1):
            pause(f"only {present} of {counted(wanted, 'worker')} joined")
        set_up_workers(client, settings.device_budget, settings.io_threads, settings.pinned_memory)
        return client

    def _collect(self, client: Client) -> None:
        def ask(method: Any, *arguments: Any, **options: Any) -> Any:
            return client.sync(method, *arguments, callback_timeout=CLOSING_SECONDS, **options)

        with contextlib.suppress(Exception):  # the job's own error matters more, and a script may close its client
            totals = ask(client.run_on_scheduler, tally.totals, client.id)
            self.report.stages, self.report.workers = totals["stages"], totals["workers"]
            self.report.task_retries, self.report.workers_lost = totals["retries"], totals["lost"]
            for question in ([tally.of_worker, self.settings.device], [exchange.figures]):
                for address, figures in ask(client.run, *question, on_error="ignore").items():
                    self.report.workers.setdefault(address, dict.fromkeys(tally.FIGURES, 0)).update(figures)

    def compute(self, phase: str, tasks: Tasks) -> Iterator[Any]:
        """Yield each result when it is ready, and release it, so a worker's death never repeats a finished task."""
        client, tasks = self.connect(), tasks.bundled()
        with self.report.timing(phase), progress(phase) as show:
            watch = self._watch(show, client.run_on_scheduler(tally.status, client.id))
            with dask.config.set(NO_GRAPH_WARNING):
                pending = as_completed(client.get(tasks.graph, tasks.keys, sync=False, retries=self.retries))
            try:
                while not pending.is_empty():
                    time.sleep(POLL_SECONDS)
                    next(watch)
                    for bundle in client.gather(pending.next_batch(block=False)):
                        yield from bundle
            except OutOfMemoryError as error:
                error.add_note("here that means a larger --device-budget, a smaller --blocksize or fewer --columns")
                raise
            except KilledWorker as error:
                raise Error(
                    f"the task {error.task} was on {error.allowed_failures + 1} workers when they died, most often"
                    " for lack of host memory; try a smaller --blocksize or fewer --threads-per-worker"
                ) from None
            finally:
                with contextlib.suppress(Exception):
                    client.sync(client.cancel, list(pending.futures), callback_timeout=CLOSING_SECONDS)

    def _watch(self, show: Callable[[int, int], None], first: tally.Status) -> Iterator[None]:
        """Each `next` shows the progress if that is due, and raises if the cluster has had no worker for too long."""
        client, last = self.connect(), first
        asked = had_workers = time.monotonic()
        while True:
            yield
            if time.monotonic() - asked < STATUS_SECONDS:
                continue
            status, asked = client.run_on_scheduler(tally.status, client.id), time.monotonic()
            show(status.done - first.done, status.tasks - first.done)
            if status.lost > last.lost:
                say(f"warning: {counted(status.lost - last.lost, 'worker')} left; what was lost is computed again")
            last = status
            if status.workers:
                had_workers = asked
            if asked - had_workers > self.settings.wait:
                raise Error(f"the cluster has had no worker for {self.settings.wait:g} s")
