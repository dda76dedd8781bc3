"""How many shuffles a plan has, and how many tasks each takes."""

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from dgpuread.execute import join_steps, tasks
from dgpuread.frame.collection import calls_on, chosen_plan
from dgpuread.ops.join.plan import HOWS
from dgpuread.plan import strategy
from tests.frame.helpers import plan_of, task_names
from tests.support import assert_same


def frame_of(npartitions, device="cpu", **columns):
    return dgr.from_arrow(pa.table(columns), npartitions, device=device)


def shuffles(frame):
    return task_names(frame).count("shuffle-barrier")


def test_a_join_of_250_partitions_with_250_takes_a_few_tasks_for_each():
    left, right = frame_of(250, k=np.arange(500)), frame_of(250, k=np.arange(500))
    merged = left.merge(right, broadcast=False)
    own = [task for key, task in merged.__dask_graph__().items() if not key[0].startswith("from-arrow")]
    assert 750 < len(own) < 800
    assert sum(len(task.dependencies) for task in own) < 4 * len(own)


@pytest.mark.parametrize(
    ("prepare", "blocksize", "pieces"),
    [
        (lambda frame: frame[["k"]], "auto", 4),
        (lambda frame: frame, 8000, 8),
        (lambda frame: frame.assign(j=frame.k + 1), "auto", 8),
    ],
)
def test_small_pieces_are_doubled_if_a_join_only_shuffles_them(tmp_path, prepare, blocksize, pieces):
    table = pa.table({"k": np.arange(8000)}, pa.schema([pa.field("k", pa.int64(), nullable=False)]))
    pq.write_table(table, tmp_path / "k.parquet", row_group_size=1000)
    with dask.config.set({strategy.MEMORY_SETTING: 8400 * strategy.PARTITIONS_IN_MEMORY}):
        frame = dgr.read_parquet(tmp_path / "k.parquet", blocksize=blocksize, device="cpu")
        merged = prepare(frame).merge(frame_of(2, k=np.arange(8000)), broadcast=False)
        assert (frame.npartitions, merged.npartitions) == (8, pieces)
        assert f"k.parquet  ({pieces} partitions)" in plan_of(merged)
        assert sorted(merged.k.to_arrow().to_pylist()) == list(range(8000))


def test_a_task_makes_several_partitions_where_there_are_very_many(cpu_df, monkeypatch):
    def lengths():
        merged = dgr.concat([cpu_df] * 8).merge(cpu_df[["id"]], broadcast=False)
        calls = calls_on(chosen_plan(merged), "count", "", lambda table, position: (position, len(table))).bundled()
        return len(calls.graph), [result for results in calls.get() for result in results], merged.to_arrow()

    many_tasks, *expected = lengths()
    monkeypatch.setattr(tasks, "FEWEST_BUNDLES", 4)
    few_tasks, *found = lengths()
    assert found == expected
    assert few_tasks < many_tasks - 45


def test_a_bucket_has_its_rows_in_the_order_of_the_inputs(cpu_df, pdf):
    result = cpu_df.repartition(npartitions=9).sort_values("qty", npartitions=7)
    assert shuffles(result) == 1
    assert result.id.to_arrow().to_pylist() == pdf.sort_values("qty", kind="stable").id.tolist()


@pytest.fixture
def sides(device):
    keys = [None, *range(30)]
    return [frame_of(3, device, k=keys[i:] * 2, **{name: range(2 * len(keys[i:]))}) for i, name in enumerate("abc")]


@pytest.mark.parametrize("how", HOWS)
def test_a_join_and_a_groupby_on_its_key_shuffle_once(sides, how):
    def totals(broadcast, split_out):
        merged = sides[0].merge(sides[1], how, broadcast=broadcast).rename(columns={"k": "key"})
        return merged.groupby("key", dropna=False).a.sum(split_out=split_out)

    assert shuffles(totals(False, 3)) == 2
    assert "already partitioned" in plan_of(totals(False, 3))
    assert_same(totals(False, 3), totals(True, 1).to_arrow(), ordered=False)


def test_a_join_takes_a_multiple_of_the_partitions_that_the_groups_need():
    left, right = frame_of(5, k=np.arange(60) % 20, a=range(60)), frame_of(5, k=range(20))
    totals = left.merge(right, broadcast=False).groupby("k").a.sum(split_out=2)
    assert (shuffles(totals), totals.npartitions) == (2, 2)
    assert "(6 partitions)" in plan_of(totals)
    assert_same(totals, left.groupby("k").a.sum(split_out=2).to_arrow())


def test_groups_of_further_keys_stay_where_the_join_left_them_if_their_order_cannot_be_seen():
    left, right = frame_of(3, k=np.arange(60) % 20, a=range(60)), frame_of(3, k=range(20))
    largest = left.merge(right, broadcast=False).groupby(["a", "k"]).size(split_out=3).max()
    assert (shuffles(largest), largest.compute()) == (2, 1)


@pytest.mark.parametrize("how", ["inner", "outer"])
def test_a_second_join_on_the_key_shuffles_only_its_new_side(sides, how):
    def merged(broadcast):
        return sides[2].merge(sides[0].merge(sides[1], how, broadcast=broadcast), how, broadcast=broadcast)

    assert shuffles(merged(False)) == 3
    assert_same(merged(False), merged(True).to_arrow(), ordered=False)


def test_groups_are_joined_where_they_are_even_on_more_keys():
    frame = frame_of(3, k=np.arange(60) % 20, j=np.arange(60) % 2, a=np.arange(60))
    totals = frame.groupby("k").j.max(split_out=3)
    assert shuffles(totals.merge(frame.groupby("k").a.sum(split_out=3), broadcast=False)) == 2
    merged = frame.merge(totals, on=["j", "k"], broadcast=False)
    assert (shuffles(merged), len(merged)) == (2, 60)


@pytest.mark.parametrize(
    "case",
    [
        lambda a, b: a.merge(b, "left", left_on="k", right_on="j", broadcast=False).groupby("j", dropna=False),
        lambda a, b: a.merge(b, left_on=["k", "a"], right_on=["j", "b"], broadcast=False).groupby("k"),
        lambda a, b: a.merge(b, left_on="k", right_on="j", broadcast=False).assign(k=lambda d: d.k % 2).groupby("k"),
        lambda a, b: a.merge(b.astype("float64"), left_on="k", right_on="j", broadcast=False).groupby("k"),
    ],
)
def test_rows_are_shuffled_again_where_equal_keys_may_be_apart(case):
    a, b = frame_of(3, k=np.arange(60) % 20, a=range(60)), frame_of(3, j=np.arange(60) % 10, b=range(60))
    assert shuffles(case(a, b).size(split_out=3)) == 3
    assert_same(case(a, b).size(split_out=3), case(a, b).size(split_out=1).to_arrow(), ordered=False)


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("rows", [(400, 20), (20, 400)])
def test_a_large_bucket_is_probed_in_morsels_with_the_same_result(how, rows, monkeypatch):
    left, right = (frame_of(4, k=np.arange(n) % 25 + i * 10, **{"ab"[i]: range(n)}) for i, n in enumerate(rows))
    expected = left.merge(right, how, broadcast=False).to_arrow()
    calls, join_morsels = [], join_steps._join_morsels
    monkeypatch.setattr(join_steps, "_join_morsels", lambda *call: calls.append(1) or join_morsels(*call))
    with dask.config.set({strategy.MEMORY_SETTING: 100 * strategy.PARTITIONS_IN_MEMORY // 2}):
        assert_same(left.merge(right, how, broadcast=False), expected)
    assert calls


@pytest.mark.filterwarnings("error")
def test_a_shuffled_frame_may_be_an_argument_of_a_delayed_function(cpu_df):
    frame = cpu_df.drop_duplicates("shop", split_out=2)
    assert dask.delayed(len)(frame).compute() == dask.delayed([frame])[0].num_rows.compute() == 8
