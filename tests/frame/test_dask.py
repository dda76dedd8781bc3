"""Frames as Dask collections, on the local schedulers."""

import pickle
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.diagnostics import ProgressBar
from dask.tokenize import tokenize

import dgpuread as dgr
from dgpuread.execute import admission, lower
from dgpuread.expr.expressions import Operators
from tests.frame.helpers import ROWS, task_names
from tests.support import assert_same


def test_several_collections_come_back_in_their_order(df, sales):
    table, total, other, column, again = dask.compute(df, df.id.sum(), dask.delayed(abs)(-3), df.qty, df)
    assert_same(table, sales)
    assert_same(again, sales)
    assert (total, other, column.to_arrow()) == (sum(range(ROWS)), 3, sales["qty"])


def test_a_delayed_function_is_given_the_computed_frame(cpu_df):
    assert dask.delayed(lambda table, top: (len(table), top))(cpu_df, cpu_df.id.max()).compute() == (ROWS, ROWS - 1)


def test_persisted_frames_read_nothing_again(df, sales, device, monkeypatch):
    frame, column, total = dask.persist(df[df.id >= 100], df.qty, df.id.sum())
    monkeypatch.delattr(lower, "read_piece")
    assert (len(frame), frame.npartitions, frame.compute().device) == (ROWS - 100, 3, device)
    assert_same(frame, sales[100:])
    assert (column.to_arrow(), total.compute()) == (sales["qty"], sum(range(ROWS)))
    assert (frame.id + total).min().compute() == 100 + sum(range(ROWS))


def test_optimize_and_pickle_give_frames_that_still_compute(cpu_df, sales):
    [optimized] = dask.optimize(cpu_df[["id"]])
    assert_same(optimized[optimized.id < 3], sales.select(["id"])[:3])
    assert_same(pickle.loads(pickle.dumps(dgr.from_arrow(sales, 2, device="cpu"))), sales)
    kept = pickle.loads(pickle.dumps(cpu_df.persist()))
    assert len(kept.groupby("item").size()) == 5


def test_a_token_follows_the_files_and_the_query(tmp_path, cpu_df):
    def token():
        return tokenize(dgr.read_parquet(tmp_path))

    cpu_df.to_parquet(tmp_path)
    before = token()
    assert token() == before
    cpu_df[cpu_df.id > 0].to_parquet(tmp_path, overwrite=True)
    assert token() != before
    assert len({tokenize(cpu_df.id + n) for n in (1, 1, 1.0, 2)}) == 3


def test_dask_tokenizes_a_graph_without_reading_its_tables(sales, monkeypatch):
    frame = dgr.from_arrow(sales, 2, device="cpu")
    monkeypatch.delattr(dgr.Table, "__dask_tokenize__")
    monkeypatch.setattr(dgr.Table, "__reduce__", lambda table: pytest.fail("a table was read"))
    tokens = [dask.tokenize.tokenize(frame[frame.id > limit].__dask_graph__()) for limit in (1, 1, 2)]
    assert tokens[0] == tokens[1] != tokens[2]


def test_tasks_have_readable_names(cpu_df):
    result = cpu_df.merge(cpu_df[["id"]], broadcast=False).groupby("shop").size()
    assert {"read-parquet", "hot-keys", "shuffle-barrier", "shuffle-merge-aggregate"} <= set(task_names(result))
    assert all(name.replace("-", "").isalpha() and len(name) < 50 for name in task_names(result))


def test_the_progress_bar_works(cpu_df, capsys):
    with ProgressBar():
        cpu_df.compute()
    assert "100%" in capsys.readouterr().out


def test_visualize_draws_the_tasks(cpu_df, monkeypatch):
    drawn = []
    monkeypatch.setattr("dask.base.visualize_dsk", lambda dsk, **options: drawn.extend(dsk))
    cpu_df.visualize()
    assert drawn == cpu_df.__dask_keys__()


@pytest.mark.parametrize("memory", ["8GiB", "7GiB"])
def test_few_tasks_hold_tables_at_once_however_many_threads_there_are(df, device, memory, monkeypatch):
    inside, most, read_piece = set(), [], lower.read_piece

    def slow(*arguments):
        inside.add(threading.get_ident())
        time.sleep(0.05)
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return read_piece(*arguments)

    monkeypatch.setattr(lower, "read_piece", slow)
    with dask.config.set({"dgpuread.device-memory": memory}):
        dgr.concat([df] * 3).compute(num_workers=12)
    assert max(most) == (2 if (device, memory) == ("gpu", "7GiB") else admission.CONCURRENT_TASKS)


def test_a_task_that_runs_out_of_memory_beside_others_is_tried_again_alone(cpu_df, sales, monkeypatch):
    inside, read_piece = [], lower.read_piece

    def crowded(*arguments):
        inside.append(None)
        time.sleep(0.05)
        try:
            if len(inside) > 1:
                raise dgr.OutOfMemoryError("no room for two")
            return read_piece(*arguments)
        finally:
            inside.pop()

    monkeypatch.setattr(lower, "read_piece", crowded)
    assert_same(cpu_df.compute(num_workers=4), sales)


def test_a_users_function_may_compute_in_turn(cpu_df):
    def with_total(table):
        return table.to_arrow().append_column("total", pa.repeat(cpu_df.id.sum().compute(), len(table)))

    result = dgr.concat([cpu_df] * 2).map_partitions(with_total)
    assert set(result.total.to_arrow(num_workers=8).to_pylist()) == {sum(range(ROWS))}


def test_importing_the_package_does_not_import_dask():
    script = "import sys, dgpuread; assert 'dask' not in sys.modules; dgpuread.DataFrame"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'distributed' not in sys.modules"], check=True)


def test_planning_a_join_does_not_import_pandas(tmp_path):
    pq.write_table(pa.table({"key": range(100)}), tmp_path / "keys.parquet", row_group_size=1)
    script = (
        "import sys, dgpuread as dgr; keys = dgr.read_parquet(sys.argv[1], blocksize=100);"
        " assert keys.merge(keys, on='key').npartitions > 1; assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_the_reference_has_every_public_name():
    text = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    inherited = {*dir(Operators), "from_columns", "columns"}  # docs/expressions.md has the first, and the rest are ours
    members = [name for cls in (dgr.DataFrame, dgr.Series, dgr.Table, dgr.Column) for name in dir(cls)]
    names = {*dgr.__all__, *(name for name in members if not name.startswith("_") and name not in inherited)}
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
    assert all(getattr(dgr, name) is not None for name in dgr.__all__)
    with pytest.raises(AttributeError, match="nope"):
        dgr.nope  # noqa: B018
