"""Prepares a Dask worker for dgpuread's tasks: its memory limits, and the exchange."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

from dgpuread import cuda
from dgpuread.cuda import blocks, driver
from dgpuread.execute import spill

if TYPE_CHECKING:
    from distributed import Worker

MESSAGE_SHARE, INCOMING_SHARE = 1 / 8, 1 / 2  # of the spill limit: for one message, and for all that are arriving

# The workers that have been prepared, each with the two limits on transfers that Dask had given it.
_attached: weakref.WeakKeyDictionary[Worker, tuple[float, float]] = weakref.WeakKeyDictionary()
_attaching = threading.Lock()


def attach(worker: Worker | None = None) -> None:
    """Prepare this worker, or the one that runs the calling task, unless that has been done. Off a cluster, do nothing.

    `dgr.cluster` and jobs prepare their workers with a plugin. Tasks call this for clusters that a plain Client joined.
    """
    if worker is None:
        try:
            worker = sys.modules["distributed.worker"].get_worker()
        except (KeyError, AttributeError, ValueError):  # not imported, being imported, or not in a worker
            return
    with _attaching:
        if worker not in _attached:
            prepare(worker, cuda.budget.limit)


def prepare(
    worker: Worker, budget: int | None, device_memory_limit: int | None = None, workers_per_gpu: int | None = None
) -> None:
    """Set the worker's budget and the limit above which it spills, and install the exchange. Makes no CUDA context.

    `workers_per_gpu` is None on a cluster that we did not start.
    """
    from dgpuread.execute import exchange  # imports distributed, which Dask's threads do not need

    state = worker.state
    current_limits = state.transfer_message_bytes_limit, state.transfer_incoming_bytes_limit
    message_limit, incoming_limit = _attached.setdefault(worker, current_limits)
    cuda.budget.limit = min(filter(None, [budget, _left_by_rmm()]), default=None)
    spill.limits.host_bytes = int((worker.memory_manager.memory_limit or 0) * spill.HOST_SHARE) or None
    spill.limits.folder = os.fspath(worker.local_directory)
    if not cuda.unavailable_reason():
        limit = spill.limits.device_bytes = device_memory_limit or _default_limit(worker, workers_per_gpu)
        cuda.budget.reserved_bytes = limit if workers_per_gpu else 0
        if workers_per_gpu and (store := _dask_cuda_store(worker)) is not None:
            store.n = limit  # for the objects on the GPU that are not our tables
        # Tables that are on their way here cannot be spilled yet, so Dask must not ask for too many at once.
        state.transfer_message_bytes_limit = min(message_limit, limit * MESSAGE_SHARE)
        state.transfer_incoming_bytes_limit = min(incoming_limit, limit * INCOMING_SHARE)
    exchange.install(worker)


def _dask_cuda_store(worker: Worker) -> Any:
    """The mapping in which dask-cuda keeps results on the GPU, if it spills them. Its `n` is its limit."""
    store = getattr(worker.data, "device_buffer", None)
    return store if hasattr(store, "n") else None


def _default_limit(worker: Worker, workers_per_gpu: int | None) -> int:
    """It comes from this worker's own device, which may be a MIG slice or differ from the others."""
    of_budget = cuda.budget.limit and int(cuda.budget.limit * spill.BUDGET_SHARE)
    if workers_per_gpu is None and (store := _dask_cuda_store(worker)) is not None:
        return min(store.n, of_budget or store.n)  # the --device-memory-limit of `dask cuda worker`
    of_gpu = int(cuda.device_info().memory * spill.GPU_SHARE / (workers_per_gpu or 1))
    return spill.setting(spill.DEVICE_LIMIT_SETTING) or of_budget or of_gpu


def _left_by_rmm() -> int | None:
    """The device memory that an RMM pool has left for us, or None if the worker was not started with one."""
    rmm = sys.modules.get("rmm")
    if rmm is None or cuda.unavailable_reason():
        return None
    if type(rmm.mr.get_current_device_resource()) is rmm.mr.CudaMemoryResource:  # the default, which holds nothing
        return None
    return driver.free_memory() + blocks.usage.in_use
