"""Files and habits that scripts written for dask.dataframe bring along."""

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.fs
import pytest

import dgpuread as dgr
from tests.frame.helpers import ROWS, assert_like_pandas, plan_of

WITH_AN_INDEX = {
    "drop_duplicates": lambda d: d.drop_duplicates()[["k", "v"]],
    "merge on what is common": lambda d: d.merge(d),
    "merge": lambda d: d.merge(d, on="k"),
    "groupby": lambda d: d.groupby("k").sum().reset_index(),
    "value_counts": lambda d: d.value_counts().reset_index(),
    "reset_index": lambda d: d.reset_index(drop=True),
}


@pytest.mark.parametrize("name", WITH_AN_INDEX)
@pytest.mark.parametrize("writer", [lambda frame: frame, lambda frame: dd.from_pandas(frame, 2)])
def test_a_stored_index_with_no_name_changes_no_result(tmp_path, writer, name):
    frame = pd.DataFrame({"k": [1, 1, 2, 2], "v": [5, 5, 6, 7]}, index=[3, 4, 8, 9])
    writer(frame).to_parquet(tmp_path / "data")
    found = dgr.read_parquet(tmp_path / "data", device="cpu")
    assert len(found.columns) == 3
    assert_like_pandas(WITH_AN_INDEX[name](found), WITH_AN_INDEX[name](frame), ordered=False)
    assert dgr.read_parquet(tmp_path / "data", index=False).columns == ["k", "v"]


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 9, name="id"), pd.Index([3, 4, 8, 9], name="id")])
@pytest.mark.parametrize(
    "case",
    [
        lambda d: d.drop_duplicates(),
        lambda d: d.sort_values("v")[d.columns[:2]].drop_duplicates(),
        lambda d: d.merge(d),
        lambda d: d.merge(d, on="k").drop_duplicates(),
        lambda d: d.groupby("k").sum().reset_index(),
        lambda d: d.sum().to_frame("total"),
        lambda d: d.reset_index(drop=True).drop_duplicates(),
        lambda d: d[["k"]].merge(d[["v"]], left_index=True, right_index=True),
    ],
)
def test_a_named_index_is_left_out_wherever_pandas_leaves_it_out(tmp_path, index, case):
    frame = pd.DataFrame({"k": [1, 1, 2, 2], "v": [5, 5, 6, 7]}, index=index)
    frame.to_parquet(tmp_path / "data")
    found = case(dgr.read_parquet(tmp_path / "data", device="cpu"))
    assert_like_pandas(found.drop(columns=["id", "id_x", "id_y"], errors="ignore"), case(frame), ordered=False)
    assert "id" in dgr.read_parquet(tmp_path / "data").reset_index(drop=True)
    assert ("id" in dgr.read_parquet(tmp_path / "data", index=False)) != isinstance(index, pd.RangeIndex)


def test_results_keep_their_order_among_delayed_writes(cpu_df, tmp_path):
    first, second = (cpu_df.to_parquet(tmp_path / name, compute=False) for name in "ab")
    assert dask.compute(first, cpu_df.id.max(), second, cpu_df.id.min()) == (None, ROWS - 1, None, 0)


@pytest.mark.parametrize(
    "action",
    [
        lambda d: d.sort_values("c"),
        lambda d: d.c.max(),
        lambda d: d.groupby("k").c.min().to_arrow(),
        lambda d: d[d.c > "lo"],
        lambda d: d.query("k == 1 and 'lo' <= c"),
    ],
)
def test_ordered_categories_are_never_put_in_the_order_of_their_values(action):
    grades = pd.Categorical(["lo", "hi", "mid"], ["lo", "mid", "hi"], ordered=True)
    frame = dgr.from_pandas(pd.DataFrame({"k": 1, "c": grades}), device="cpu")
    with pytest.raises(dgr.UnsupportedError, match="ordered categories"):
        action(frame)
    action(frame.astype({"c": "string"}))
    assert len(frame[frame.c == "lo"].merge(frame, on="c")) == 1


def test_the_methods_of_a_grouped_series_leave_its_keys_alone():
    frame = dgr.from_arrow(pa.table({"k": [0, None], "v": [1.0, 2.0]}), device="cpu")
    spread = frame.groupby("k", dropna=False).v.var().fillna(0)
    assert spread.sort_index().to_arrow().to_pydict() == {"k": [0, None], "v": [0, 0]}
    assert spread.reset_index(drop=True).to_arrow().to_pylist() == [0, 0]


def test_arguments_and_callables_that_dask_takes_are_taken(cpu_df, pdf):
    groups, expected = cpu_df.groupby("shop"), pdf.groupby("shop").qty.sum().reset_index()
    assert_like_pandas(groups.agg({"qty": "sum"}, split_out=2, shuffle_method="tasks"), expected, ordered=False)
    assert_like_pandas(groups.qty.sum(shuffle_method="tasks"), expected, ordered=False)
    assert_like_pandas(cpu_df.id.where(lambda s: s > 9, 0), pdf.id.where(lambda s: s > 9, 0))
    assert_like_pandas(cpu_df.id.mask(lambda s: s > 9, lambda s: -s), pdf.id.mask(lambda s: s > 9, lambda s: -s))
    assert_like_pandas(cpu_df.map_partitions(lambda table: table, enforce_metadata=False), pdf)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda d: d.__setitem__(["a", "b"], d[["id", "qty"]]), "assign"),
        (lambda d: d.item.astype(object), "names no Arrow type"),
    ],
)
def test_what_is_lacking_says_what_to_use(cpu_df, action, message):
    with pytest.raises(TypeError, match=message):
        action(cpu_df)


@pytest.mark.parametrize("filesystem", ["arrow", pa.fs.LocalFileSystem()])
def test_to_parquet_takes_pyarrows_file_systems_and_writes_nothing_for_a_wrong_option(cpu_df, tmp_path, filesystem):
    for option in "custom_metadata", "no_such_option":
        with pytest.raises(TypeError, match=option):
            cpu_df.to_parquet(tmp_path, **{option: {"a": "b"}})
    for options in {}, {"overwrite": True}, {"overwrite": True, "partition_on": "shop"}:
        cpu_df.to_parquet(tmp_path, filesystem=filesystem, **options)
        assert len(dgr.read_parquet(tmp_path)) == ROWS


def test_a_kept_side_that_comes_out_of_a_join_can_be_broadcast(cpu_df):
    joined = cpu_df[["id"]].merge(cpu_df[["id"]])
    merged = joined.merge(joined, how="outer", broadcast=True)
    assert "broadcast" in plan_of(merged).splitlines()[0]
    assert len(merged) == ROWS


def test_the_reductions_of_a_grouped_series_leave_its_keys_out(cpu_df, pdf):
    ours, theirs = (frame.groupby("item").qty.sum() for frame in (cpu_df, pdf))
    assert (ours.max().compute(), ours.sum().compute()) == (theirs.max(), theirs.sum())
    sizes = cpu_df.groupby(cpu_df.id // 100).size().value_counts()
    assert sizes.to_arrow().to_pydict() == {"size": [100, 40], "count": [2, 1]}


def test_nan_is_missing_as_in_pandas(device):
    data = pd.DataFrame({"k": [0.0, 1.0, float("nan"), 1.0], "x": [1.0, float("nan"), 3.0, 4.0]})
    frame = dgr.from_arrow(pa.table({name: data[name].to_numpy() for name in data}), 2, device=device)
    assert frame.to_arrow()["x"].null_count == 0
    for case in (
        lambda d: d.isna(),
        lambda d: d.fillna(0),
        lambda d: d.dropna(),
        lambda d: d.dropna(thresh=2),
        lambda d: d.groupby("k", sort=True).x.agg(["sum", "count"]).reset_index(),
        lambda d: d.groupby("k", sort=True, dropna=False).size().reset_index(name="n"),
    ):
        assert_like_pandas(case(frame), case(data))
    assert frame.mean().to_arrow().to_pylist() == [data.mean().to_dict()]
    assert (frame.k.nunique().compute(), frame.x.count().compute()) == (2, 3)


@pytest.mark.parametrize("how", ["inner", "left", "right"])
def test_a_condition_on_a_float_key_is_not_applied_to_keys_that_only_match_it(how):
    left, right = (dgr.from_arrow(pa.table({"k": [key, 1.0]}), device="cpu") for key in (float("nan"), None))
    merged = right.merge(left, how) if how == "right" else left.merge(right.assign(found=True), how)
    assert merged[merged.k != 1].to_arrow().drop_null().num_rows == 1


def test_categories_that_dask_does_not_know_keep_their_values():
    def converted(values):
        return dgr.from_dask_dataframe(dd.from_pandas(pd.DataFrame({"x": values}), 2).astype("category"), "cpu")

    words = [f"word {i}" for i in range(600)]
    assert converted(words).to_arrow()["x"].to_pylist() == words
    with pytest.raises(dgr.SchemaError, match="categorize"):
        converted([1, 2, 3]).compute()


def test_map_partitions_keeps_a_named_index_unless_meta_leaves_it_out():
    def sums(table):
        return table.to_pandas().groupby("k").sum()

    frame = dgr.from_arrow(pa.table({"k": [1, 1, 2], "v": [5, 6, 7]}), device="cpu")
    assert frame.map_partitions(sums).to_arrow().to_pydict() == {"k": [1, 2], "v": [11, 7]}
    assert frame.map_partitions(sums, meta={"v": "int64"}).to_arrow().to_pydict() == {"v": [11, 7]}
