"""Real worker processes: two of them, which share the GPU or each have the emulator."""

import contextlib
import gc
import importlib.util
import json
import os
import signal
import ssl
import subprocess
import sys
import time
from collections import Counter
from unittest import mock

import dask
import numpy as np
import psutil
import pyarrow as pa
import pytest
from dask.utils import key_split, parse_timedelta
from distributed import Client, Security, get_task_stream, progress, wait
from distributed.comm import connect

import dgpuread as dgr
from dgpuread.cli import main
from dgpuread.cuda import driver, staging
from dgpuread.execute import exchange, security, spill, transport
from dgpuread.execute.cluster import set_up_workers
from tests import emulator
from tests.frame.helpers import ROWS, plan_of
from tests.support import assert_same, write_files

LIMIT = 1 << 18 if emulator.active() else 64 << 20  # above which a worker spills


@pytest.fixture(scope="module")
def client():
    options = {
        "gpus": driver.visible_gpus()[:1],
        "device_memory_limit": LIMIT,
        "io_threads": 4,
        "threads_per_worker": 2,
    }
    with dgr.cluster(2, device="gpu", **options) as client:
        yield client


def set_budget(client, nbytes):
    set_up_workers(client, nbytes, io_threads=4, device_memory_limit=LIMIT)


def received_by_path(client):
    return sum((Counter(figures["received_bytes"]) for figures in on_workers(client, exchange.figures)), Counter())


def on_workers(client, function):
    return list(client.run(function).values())


def test_gpu_workers_keep_freed_host_memory_for_the_next_read():
    clean = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}
    with mock.patch.dict(os.environ, clean, clear=True), dgr.cluster(1, gpus=driver.visible_gpus()[:1]) as client:
        assert list(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) == [None]


def test_workers_listen_on_loopback_and_start_with_no_cuda_context(client):
    def state():
        return driver.context.cache_info().currsize

    addresses = [client.scheduler.address, client.dashboard_link, *client.nthreads()]
    assert all("//127.0.0.1:" in address for address in addresses)
    processes = [psutil.Process(), *map(psutil.Process, on_workers(client, os.getpid))]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert on_workers(client, state) == [0, 0]


@pytest.mark.parametrize("fuse", [True, False])
def test_compute_persist_and_futures(client, sales_folder, sales, device, fuse):
    df = dgr.read_parquet(sales_folder, blocksize=1, device=device, fuse=fuse)
    stored = df.persist()
    assert len(wait(stored).done) == 4
    progress(stored)
    table, column, total = client.gather(client.compute([stored, stored.qty, df.id.sum()]))
    assert_same(table, sales)
    assert (table.device, column.to_arrow(), total) == (device, sales["qty"], sum(range(ROWS)))
    assert (len(stored), stored.head(2).num_rows, len(stored.partitions[1:])) == (ROWS, 2, ROWS * 3 // 4)


@pytest.mark.parametrize("broadcast", [True, False])
def test_tables_travel_between_workers(client, sales_folder, device, broadcast):
    df = dgr.read_parquet(sales_folder, blocksize=1, device=device)
    merged = df.merge(df[df.id % 9 == 0][["shop", "id"]].head(20, compute=False), on="shop", broadcast=broadcast)
    result = merged.groupby(["item", "id_y"]).qty.sum(split_out=2).sort_values(["item", "id_y"], npartitions=2)
    client.run(exchange.reset_figures)
    with get_task_stream(client) as stream:
        assert_same(result.to_arrow(), result.to_arrow(scheduler="sync"))
    assert len({task["worker"] for task in stream.data}) == 2
    assert any(step["action"] == "transfer" for task in stream.data for step in task["startstops"])
    assert list(received_by_path(client)) == (["cuda-ipc"] if device == "gpu" else [])
    assert "shuffle-finish" in {key_split(task["key"]) for task in stream.data}


def test_a_broadcast_side_is_built_once_in_each_worker(client, sales_folder):
    def count_builds():
        from dgpuread.ops.join import multimap

        def counted(*arguments, build=multimap.build_multimap):
            multimap.builds += 1
            return build(*arguments)

        multimap.builds, multimap.build_multimap = 0, counted

    client.run(count_builds)
    df = dgr.read_parquet(sales_folder, blocksize=1, device="gpu")
    assert len(dgr.concat([df] * 4).merge(pa.table({"shop": [1]}), "left", broadcast=True)) == 4 * ROWS
    builds = on_workers(client, lambda: sys.modules["dgpuread.ops.join.multimap"].builds)
    assert max(builds) == 1


def test_a_few_probes_of_a_large_broadcast_side_do_not_all_go_to_its_worker(client, tmp_path):
    rows = 1_000_000
    facts = write_files(pa.table({"k": np.arange(2 * rows)}), tmp_path / "facts", 4)
    keys = write_files(pa.table({"k": np.arange(rows)}), tmp_path / "keys", 1)
    left, right = dgr.read_parquet(facts, blocksize=1, device="cpu"), dgr.read_parquet(keys, device="cpu")
    joined = left.merge(right).persist()
    assert joined.npartitions == 4
    wait(joined)
    assert len({worker for workers in client.who_has(client.futures_of(joined)).values() for worker in workers}) == 2


def test_an_error_on_a_worker_reaches_the_client(client, sales_folder):
    with pytest.raises(dgr.SchemaError, match="int8"):
        dgr.read_parquet(sales_folder).id.astype("int8").compute()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two sides that together decode to eight times LIMIT, four for each worker. One key has half of the facts."""
    rows, folder = LIMIT // 4, tmp_path_factory.mktemp("large")
    numbers = np.random.default_rng(0).permutation(rows)
    facts = pa.table({"k": np.where(numbers % 2, 0, numbers), "a": numbers})
    keys = pa.table({"k": np.arange(rows), "b": np.arange(rows) * 3})
    return write_files(facts, folder / "facts", 16), write_files(keys, folder / "keys", 16), rows


def skewed_join(large):
    facts, keys = (dgr.read_parquet(folder, blocksize=1, device="gpu") for folder in large[:2])
    return facts.merge(keys, how="outer", broadcast=False)


def check_skewed_join(joined, rows):
    totals = joined.assign(ok=joined.b == 3 * joined.k)
    [found] = totals[["a", "ok"]].sum().to_arrow().to_pylist()
    assert found == {"a": rows * (rows - 1) // 2, "ok": rows + rows // 2}


def test_a_hot_key_sinks_neither_worker(client, large):
    joined = skewed_join(large).persist()
    sizes = client.gather(client.map(len, client.futures_of(joined)))
    assert max(sizes) < 2 * sum(sizes) / len(sizes)
    check_skewed_join(joined, large[2])


def test_a_join_of_four_times_the_memory_limit_spills_and_stays_within_its_budget(client, large):
    client.run(exchange.reset_figures)
    set_budget(client, 3 * LIMIT)
    client.run(lambda dask_worker: exchange._exchanges[dask_worker.address].transport.release_idle(0))
    client.run(lambda: dgr.cuda.budget.reset_peak())
    try:
        facts, keys = (dgr.read_parquet(folder, device="gpu") for folder in large[:2])
        joined = facts.merge(keys, how="outer")
        assert "shuffle" in plan_of(joined)
        check_skewed_join(joined, large[2])
    finally:
        set_budget(client, None)
    assert all(figures["spilled_bytes"]["host"] for figures in on_workers(client, exchange.figures))
    assert max(on_workers(client, lambda: dgr.cuda.budget.peak)) <= 3 * LIMIT


def test_a_client_with_no_gpu_drives_gpu_workers(client, sales_folder):
    script = f"""
import distributed, dgpuread as dgr
pem = {client.credentials_file!r}
security = distributed.Security(tls_ca_file=pem, tls_client_cert=pem)
with distributed.Client({client.scheduler.address!r}, security=security):
    df = dgr.read_parquet({str(sales_folder)!r}, device="gpu")
    where = df.map_partitions(lambda table: pa.table({{"on": [table.device]}})).to_arrow()["on"].to_pylist()
    table = df.merge(df[["id"]]).compute()
    print(bool(dgr.cuda.unavailable_reason()), where, table.device, table.num_rows)
"""
    command = [sys.executable, "-c", f"import pyarrow as pa{script}"]
    result = subprocess.run(command, env=emulator.environment_without_gpu(), capture_output=True, text=True)
    assert result.stdout == f"True ['gpu'] cpu {ROWS}\n", result.stderr


def test_a_dead_worker_has_time_to_restart(client):
    assert parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout")) > 3600


def test_a_worker_killed_during_a_shuffle_loses_no_row_and_comes_back_set_up(client, large, tmp_path):
    def die_once(table, marker=tmp_path / "died"):
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return table
        os.kill(os.getpid(), signal.SIGKILL)

    set_budget(client, 1 << 34)
    joined = skewed_join(large)
    check_skewed_join(joined.map_partitions(die_once, meta=joined.schema), large[2])
    assert (tmp_path / "died").exists()
    client.wait_for_workers(2)
    assert on_workers(client, lambda: dgr.cuda.budget.limit) == [1 << 34] * 2


def arm_trap(victim, path, marker, sender_pid, dask_worker):
    """Make this worker, as a receiver, kill itself or its sender at the moment when it would copy a window."""
    cls = staging.PeerStaging if path == "cuda-ipc" else staging.PinnedStaging
    copy_to, setting = cls.copy_to, dask.config.set({transport.IPC_SETTING: path == "cuda-ipc"})

    def deadly(self, target):
        cls.copy_to = copy_to
        marker.touch()
        process = psutil.Process(sender_pid if victim == "sender" else os.getpid())
        process.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)
        copy_to(self, target)

    if os.getpid() != sender_pid:
        cls.copy_to = deadly
    dask_worker.disarm = lambda: setting.__exit__(None, None, None)


@pytest.mark.parametrize("victim", ["sender", "receiver"])
@pytest.mark.parametrize("path", ["cuda-ipc", pytest.param("pinned", marks=pytest.mark.real_gpu)])
def test_a_death_during_a_transfer_costs_a_retry_and_nothing_else(client, large, tmp_path, victim, path):
    def state(dask_worker):
        exchange._exchanges[dask_worker.address].transport.release_idle(0)
        gc.collect()
        return dgr.cuda.budget.in_use, len(dask_worker.data)

    client.wait_for_workers(2)
    sender_pid, receiver_pid = on_workers(client, os.getpid)
    client.run(arm_trap, victim, path, tmp_path / "died", sender_pid)
    check_skewed_join(skewed_join(large), large[2])
    assert (tmp_path / "died").exists()
    client.wait_for_workers(2)
    client.run(lambda dask_worker: getattr(dask_worker, "disarm", tuple)())
    survivor = receiver_pid if victim == "sender" else sender_pid
    assert set(on_workers(client, os.getpid)) & {sender_pid, receiver_pid} == {survivor}

    client.run(exchange.reset_figures)
    check_skewed_join(skewed_join(large), large[2])  # the survivor's context works, also with the new worker
    assert list(received_by_path(client)) == ["cuda-ipc"]
    deadline = time.monotonic() + 10
    while (left := on_workers(client, state)) != [(0, 0)] * 2:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def test_a_job_of_the_same_user_joins_and_reports_how_its_tables_travelled(client, sales_folder, tmp_path):
    folder, report = str(sales_folder), tmp_path / "report.json"
    options = ["--on", "id", "--blocksize", "1", "--device", "gpu", "--columns", "id", "--output", tmp_path / "out"]
    command = ["merge", folder, folder, *options, "--scheduler", client.scheduler.address, "--report", report]
    try:
        assert main(list(map(str, command))) == 0
    finally:
        set_budget(client, None)
    workers = json.loads(report.read_text())["workers"].values()
    assert {path for worker in workers for path in worker["received_bytes"]} == {"cuda-ipc"}
    assert [worker["ipc_failures"] for worker in workers] == [{}, {}]


def test_only_the_holder_of_the_credentials_can_join(client, sales_folder):
    address, pem = client.scheduler.address, client.credentials_file
    assert (address[:6], os.stat(pem).st_mode & 0o777) == ("tls://", 0o600)
    ours = Security(tls_ca_file=pem, tls_client_cert=pem)
    for credentials in (ours, security.credentials_for(address)):
        with Client(address, security=credentials, set_as_default=False) as second:
            assert second.submit(abs, -3).result() == 3

    async def ask(target, **connection):
        comm = await connect(target, timeout=0.3, **connection)
        await comm.close()

    anonymous = ssl.create_default_context(cafile=pem)  # it trusts the cluster, and has no certificate of its own
    anonymous.check_hostname = False
    anonymous.verify_flags &= ~ssl.VERIFY_X509_STRICT
    nannies = [worker["nanny"] for worker in client.scheduler_info()["workers"].values()]
    for target in (address, *client.nthreads(), *nannies):
        with pytest.raises(OSError):
            client.sync(ask, target, ssl_context=anonymous)
    with pytest.raises(OSError):
        client.sync(ask, address.replace("tls", "tcp"))


def test_closing_the_client_closes_its_cluster_and_restores_the_settings(sales_folder):
    before = dask.config.get("dgpuread.device-memory", None)
    client = dgr.cluster(1, device="cpu", device_budget="96KiB")
    workers, pem = client.cluster, client.credentials_file
    try:
        assert dgr.read_parquet(sales_folder, device="cpu").npartitions == 4
    finally:
        client.close()
    assert (workers.status.name, dask.config.get("dgpuread.device-memory", None)) == ("closed", before)
    assert not os.path.exists(pem)


@pytest.mark.real_gpu
def test_the_default_cluster_has_a_dask_cuda_worker_for_each_gpu(sales_folder, sales):
    dask_cuda = pytest.importorskip("dask_cuda")
    with dgr.cluster(env={"GREETING": "hello"}) as client:
        assert set(on_workers(client, lambda: os.environ.get("GREETING"))) == {"hello"}
        assert set(on_workers(client, spill.device_limit)) == {dgr.cuda.device_info().memory // 2}
        assert isinstance(client.cluster, dask_cuda.LocalCUDACluster)
        table = dgr.read_parquet(sales_folder, blocksize=1).compute()
    assert table.device == "gpu"
    assert_same(table, sales)


def test_the_ucx_protocol_moves_tables_between_devices_in_a_network_namespace(large):
    """UCX listens on every interface, so this runs only where loopback is the only one."""
    if emulator.active() or not importlib.util.find_spec("distributed_ucxx"):
        pytest.skip("needs a real GPU and distributed-ucxx")
    if subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    script = f"""
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS brings loopback up
from tests.execute.test_cluster import *
large = {tuple(map(str, large[:2]))} + ({large[2]},)
dask.config.set({{transport.IPC_SETTING: False}})
with dgr.cluster(2, gpus=driver.visible_gpus()[:1], protocol="ucx") as client:
    check_skewed_join(skewed_join(large), large[2])
    print(*received_by_path(client))
"""
    command = ["unshare", "-n", sys.executable, "-c", script]
    result = subprocess.run(command, cwd=emulator.ROOT, capture_output=True, text=True, timeout=120)
    assert "ucx" in result.stdout.splitlines(), result.stdout + result.stderr
