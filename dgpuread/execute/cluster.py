"""A local Dask cluster, and what each worker of any cluster is told."""

from __future__ import annotations

import gc
import importlib.util
import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import dask.config
from distributed import Client, LocalCluster, Security, Worker, WorkerPlugin
from distributed.comm import get_address_host
from distributed.worker_memory import parse_memory_limit

from dgpuread import arguments, cuda
from dgpuread.cuda import driver
from dgpuread.errors import DeviceError
from dgpuread.execute import security, spill
from dgpuread.execute.admission import CONCURRENT_TASKS
from dgpuread.execute.security import LOOPBACK
from dgpuread.execute.worker import prepare
from dgpuread.io import threads
from dgpuread.plan.strategy import MEMORY_SETTING
from dgpuread.table.dispatch import resolve_device

# Dask closes a worker for good if it is not running this long after it died. Dask's default is too short for a slow
# restart, and it also catches a worker that came back and has just died again.
RESTART_SETTING, DASK_RESTART_TIME, RESTART_TIME = "distributed.deploy.lost-worker-timeout", "15s", "1 day"
# Dask has its workers give freed host memory back at once, so that each NumPy array of a read's plan is mapped anew.
# That doubles the host's time for a read of many files. A GPU worker keeps the C library's default instead.
TRIM_SETTING, DASK_TRIM_BYTES = "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_", 65536

logger = logging.getLogger("dgpuread")


@dataclass
class WorkerSetup(WorkerPlugin):
    """Gives each worker its limits and its share of its host. One that is restarted, or joins later, gets them too."""

    name = "dgpuread"

    cores_by_host: Mapping[str, list[set[int]]]  # for each worker of a host, the cores that it may run on
    device_budget: int | None
    io_threads: int | None
    pinned_memory: int | None
    device_memory_limit: int | None
    workers_per_gpu: int | None  # None on a cluster that we did not start, which has spill limits of its own

    def setup(self, worker: Worker) -> None:
        import dgpuread.execute.lower  # noqa: F401  # so that the first task does not have to

        own_cores = os.sched_getaffinity(0)
        fullest_host = max(self.cores_by_host.values(), key=len, default=[own_cores])  # stands in for a new host
        host = self.cores_by_host.get(get_address_host(worker.address), fullest_host)
        neighbours = sum(1 for cores in host if cores & own_cores)
        threads.configure(self.io_threads, self.pinned_memory, len(host), neighbours)
        prepare(worker, self.device_budget, self.device_memory_limit, self.workers_per_gpu)
        gc.collect()
        gc.freeze()  # a full collection would go through every module's objects, and stop all tasks meanwhile


def set_up_workers(
    client: Client,
    device_budget: int | None = None,
    io_threads: int | None = None,
    pinned_memory: int | None = None,
    device_memory_limit: int | None = None,
    workers_per_gpu: int | None = None,
) -> None:
    """`io_threads` and `pinned_memory` are for a host, and its workers divide them. Makes no CUDA context."""
    hosts = defaultdict(list)
    for address, cores in client.run(os.sched_getaffinity, 0, on_error="ignore").items():
        hosts[get_address_host(address)].append(cores)
    setup = WorkerSetup(dict(hosts), device_budget, io_threads, pinned_memory, device_memory_limit, workers_per_gpu)
    client.register_plugin(setup)


class _OwningClient(Client):
    """Closes its cluster too, and restores the settings that it made."""

    owned: ExitStack | None = None
    credentials_file: str | None = None  # with which a second client joins, if the credentials are throwaway ones

    def close(self, *args: Any, **kwargs: Any) -> Any:
        owned, self.owned = self.owned, None
        with owned or ExitStack():
            return super().close(*args, **kwargs)


def cluster(
    n_workers: int | None = None,
    *,
    device: str = "auto",
    gpus: str | Sequence[int | str] | None = None,
    protocol: str | None = None,
    threads_per_worker: int = CONCURRENT_TASKS,
    device_memory_limit: int | str | None = None,
    device_budget: int | str | None = None,
    io_threads: int | None = None,
    pinned_memory: int | str | None = None,
    **options: Any,
) -> Client:
    """Start a cluster on this host, with a worker for each GPU, or CPU workers where there is none.

    Returns the default Client, and closing it closes the cluster. By default it listens on loopback, and TLS admits
    only this user. `protocol="tcp"` admits anyone on the host, and `protocol="ucx"` anyone on its networks. A worker
    spills tables above `device_memory_limit`, and never allocates more than `device_budget`. `options` go to Dask.
    """
    n_workers = arguments.count_or_none(n_workers, "n_workers")
    limit = arguments.bytes_or_none(device_memory_limit, "device_memory_limit")
    budget = arguments.bytes_or_none(device_budget, "device_budget")
    pinned = arguments.bytes_or_none(pinned_memory, "pinned_memory")
    if not options.get("processes", True):
        raise ValueError("workers are processes; with no cluster at all, frames are computed on this process's threads")
    if budget and limit and limit >= budget:
        raise ValueError("device_memory_limit must be below device_budget, which has to hold running tasks as well")
    on_gpu = resolve_device("gpu" if gpus is not None and device == "auto" else device) == "gpu"
    chosen = chosen_gpus(gpus) if on_gpu else []
    network, is_throwaway = _network_options(protocol, options.pop("security", None))
    options = {"threads_per_worker": threads_per_worker, **network, **options}
    with ExitStack() as stack:
        if dask.config.get(RESTART_SETTING) == DASK_RESTART_TIME:
            stack.enter_context(dask.config.set({RESTART_SETTING: RESTART_TIME}))
        if on_gpu and dask.config.get(TRIM_SETTING, None) == DASK_TRIM_BYTES:
            stack.enter_context(dask.config.set({TRIM_SETTING: None}))
        if not on_gpu:
            workers = LocalCluster(n_workers=n_workers, **_seeing("", options))
        elif len(chosen) == 1 and (n_workers or 1) > 1:
            workers = _sharing_one_gpu(chosen[0], n_workers or 1, options)
        else:
            workers = _worker_for_each(chosen, n_workers, gpus is not None, options)
        stack.enter_context(workers)
        client = _OwningClient(workers)
        stack.callback(Client.close, client)  # for when the set-up fails. A second close does nothing
        if is_throwaway:
            path = security.credentials_file(client.security, workers.scheduler_address)
            client.credentials_file = stack.enter_context(path)
        workers_per_gpu = len(workers.workers) if type(workers) is LocalCluster else 1  # dask-cuda gives each its own
        set_up_workers(client, budget, io_threads, pinned, limit, workers_per_gpu)
        memory = budget or int((limit or 0) / spill.BUDGET_SHARE) or None  # what plans may count on in a worker
        if memory is None and on_gpu:
            memory = _smaller_memory(client)
        if memory:
            stack.enter_context(dask.config.set({MEMORY_SETTING: memory}))
        client.owned = stack.pop_all()
    return client


def _capacity() -> int | None:
    return None if cuda.unavailable_reason() else cuda.budget.capacity()


def _smaller_memory(client: Client) -> int | None:
    """The least memory of any worker, if plans would otherwise count on another amount: that of the client's GPU."""
    least = min(filter(None, client.run(_capacity).values()), default=None)
    return None if dask.config.get(MEMORY_SETTING, None) or least == _capacity() else least


def _network_options(protocol: str | None, given: Security | bool | None) -> tuple[dict[str, Any], bool]:
    """Dask's options for listening, and whether they hold throwaway credentials."""
    options: dict[str, Any] = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"}
    protocol = protocol and protocol.removesuffix("://")
    if protocol == "ucx":
        require_ucx()
    if isinstance(given, Security):
        return {**options, "protocol": protocol, "security": given}, False
    if protocol not in (None, "tls") or (given is False and protocol is None):
        return {**options, "protocol": protocol or "tcp"}, False
    configured = security.configured()
    return {**options, "protocol": "tls", "security": configured or Security.temporary()}, configured is None


def require_ucx() -> None:
    if not importlib.util.find_spec("distributed_ucxx"):
        raise DeviceError(f"the protocol ucx needs distributed-ucxx: {cuda.install.command('ucx-')}")


def chosen_gpus(gpus: str | Sequence[int | str] | None) -> list[str]:
    """The names of these GPUs for CUDA_VISIBLE_DEVICES, once each is known to be visible. By default, all that are."""
    visible = driver.visible_gpus()
    if gpus is None:
        return visible
    chosen = [str(name).strip() for name in (gpus.split(",") if isinstance(gpus, str) else gpus)]
    for name in chosen:
        hidden_slice = name.startswith("MIG-") and "CUDA_VISIBLE_DEVICES" not in os.environ  # CUDA shows only one slice
        if _position(name) is None and not hidden_slice:
            raise ValueError(f"GPU {name} is not visible to this process; the visible GPUs are {', '.join(visible)}")
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError("gpus must name one or more GPUs, each once; n_workers lets several workers share one")
    return chosen


def _position(name: str) -> int | None:
    """Where the GPU with this number or UUID is among the visible ones. A UUID may be cut short, as CUDA allows."""
    for position, visible in enumerate(driver.visible_gpus()):
        is_uuid = name.startswith(("GPU-", "MIG-")) and len(name) > 4
        if name == visible or (is_uuid and cuda.device_info(position).uuid.startswith(name[4:].lower())):
            return position
    return None


def least_memory(gpus: str | None) -> int:
    """The memory of the smallest of these GPUs, for a plan that is made before its cluster has started."""
    return min(cuda.device_info(_position(name) or 0).memory for name in chosen_gpus(gpus))


def _seeing(gpus: str, options: dict[str, Any]) -> dict[str, Any]:
    """Options for worker processes that see only these GPUs."""
    return {**options, "env": {"CUDA_VISIBLE_DEVICES": gpus, **options.get("env", {})}}


def _worker_for_each(gpus: list[str], n_workers: int | None, by_name: bool, options: dict[str, Any]) -> LocalCluster:
    if n_workers is not None and n_workers > len(gpus):
        raise ValueError(f"{n_workers} workers are too many for {len(gpus)} GPUs; only one GPU alone can be shared")
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        if len(gpus) > 1 and by_name:
            raise DeviceError(f"a worker for each GPU needs dask-cuda ({error}): {cuda.install.command()}") from None
        if len(gpus) > 1:
            logger.warning("dask-cuda is not installed, so only the first GPU is used: %s", cuda.install.command())
        return _sharing_one_gpu(gpus[0], n_workers or 1, options)
    environment = options.get("env", {})

    class CUDACluster(LocalCUDACluster):
        def new_worker_spec(self) -> dict[Any, Any]:
            """dask-cuda replaces the whole `env` option with its CUDA_VISIBLE_DEVICES."""
            specs = super().new_worker_spec()
            for spec in specs.values():
                spec["options"]["env"] = {**environment, **spec["options"]["env"]}
            return specs

    # It is given no device_memory_limit, which it would refuse on a GPU without memory of its own. WorkerSetup sets it.
    return CUDACluster(",".join(gpus), n_workers, **options)


def _sharing_one_gpu(gpu: str, n_workers: int, options: dict[str, Any]) -> LocalCluster:
    """dask-cuda's cluster refuses to put several workers on one GPU, but its store of results serves any worker."""
    if options["protocol"] == "ucx":
        options = {"config": {"distributed-ucxx.create-cuda-context": True}, **options}
    try:
        from dask_cuda.device_host_file import DeviceHostFile
    except ImportError:
        pass
    else:
        host_bytes = parse_memory_limit(options.get("memory_limit", "auto"), 1, n_workers, logger=logger)
        limits = {"device_memory_limit": cuda.device_info().memory, "memory_limit": host_bytes}
        options = {"data": (DeviceHostFile, limits), **options}
    return LocalCluster(n_workers=n_workers, **_seeing(gpu, options))
