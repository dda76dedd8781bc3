"""Grouped aggregates in a tree and through a shuffle, against pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr
from tests.frame.helpers import assert_like_pandas, plan_of, task_names
from tests.support import write_files

NAMED = {
    **{name: ("weight", name) for name in ("sum", "mean", "min", "max", "count", "size", "var", "std")},
    "kinds": ("qty", "nunique"),
    "paid": ("price", "sum"),
    "latest": ("day", "max"),
}


@pytest.mark.parametrize("dropna", [True, False])
@pytest.mark.parametrize("spread", [{}, {"split_every": 2}, {"split_out": 3}])
def test_every_function_gives_what_pandas_gives(df, pdf, dropna, spread):
    result = df.groupby(["item", "shop"], dropna=dropna).agg(**NAMED, **spread)
    assert result.npartitions == spread.get("split_out", 1)
    assert_like_pandas(result, pdf.groupby(["item", "shop"], dropna=dropna).agg(**NAMED).reset_index(), ordered=False)


@pytest.mark.parametrize(
    "case",
    [
        lambda d: d.groupby("shop", sort=True).qty.sum(),
        lambda d: d.groupby("shop", sort=True)[["qty", "weight"]].std(ddof=0),
        lambda d: d[["shop", "item", "id"]].groupby("shop", sort=True).count(),
        lambda d: d[["shop", "item", "id"]].groupby("shop", sort=True).mean(numeric_only=True),
        lambda d: d.groupby("shop", sort=True).agg({"qty": "max", "id": "sum"}),
        lambda d: d.groupby("shop", sort=True)["qty"].agg(["min", "mean"]),
        lambda d: d.groupby("shop", sort=True)["qty"].agg(low="min"),
        lambda d: d.groupby("shop", sort=True).agg(n=pd.NamedAgg("item", "nunique")),
        lambda d: d.groupby([d.day.dt.year, "item"], sort=True).id.max(),
        lambda d: d.qty.groupby(d.item, sort=True).sum(),
    ],
)
def test_each_way_of_naming_aggregates_gives_the_keys_as_columns(cpu_df, pdf, case):
    assert_like_pandas(case(cpu_df).reset_index(), case(pdf).reset_index())


@pytest.mark.parametrize(
    "case",
    [
        lambda d: d.groupby(d.id > 100, sort=True).agg(total=("id", "sum")),
        lambda d: d.id.groupby(d.id % 3, sort=True).sum().rename("total"),
        lambda d: d.groupby([d.shop, d.day.dt.year], sort=True).agg(last=("day", "max")),
    ],
)
def test_a_computed_key_leaves_the_column_of_its_name_alone(cpu_df, sales, case):
    expected = case(sales.to_pandas(types_mapper={pa.date32(): pd.ArrowDtype(pa.date32())}.get))
    assert_like_pandas(case(cpu_df).reset_index(), expected.reset_index())


@pytest.mark.parametrize(
    "case",
    [
        lambda d: d.groupby("item", sort=True).size().reset_index(name="n"),
        lambda d: d.groupby("item").id.sum().nlargest(2).rename("total").reset_index(),
        lambda d: d.groupby("item").id.agg("sum").sort_values(ascending=False).to_frame("total").reset_index(),
        lambda d: d.item.value_counts().sort_index().reset_index(),
    ],
)
def test_one_aggregate_takes_the_calls_of_a_pandas_series(cpu_df, pdf, case):
    assert_like_pandas(case(cpu_df), case(pdf))


def test_results_that_pandas_would_name_by_an_index_get_flat_names(cpu_df):
    groups = cpu_df.groupby("shop")
    assert groups.agg({"qty": ["min", "max"], "shop": "count"}).columns == ["shop", "qty_min", "qty_max", "shop_count"]
    assert groups.size().columns == groups.qty.size().columns == ["shop", "size"]
    assert cpu_df.groupby([cpu_df.day.dt.year, cpu_df.day.dt.month]).day.max().columns == ["day", "day_1", "day_max"]


def test_few_groups_reduce_in_a_tree_and_many_go_through_a_shuffle(tmp_path):
    rows = 200_000
    table = pa.table({"many": np.arange(rows), "few": np.arange(rows) % 3, "text": np.array(["a", "b"] * (rows // 2))})
    frame = dgr.read_parquet(write_files(table, tmp_path, 8), blocksize=1, device="cpu")
    few, many = frame.groupby(["few", "text"]).many.sum(), frame.groupby("many").few.sum()
    assert ": tree" in plan_of(few) and len(task_names(few)) == 9
    assert ": shuffle" in plan_of(many) and many.npartitions == 1
    assert (len(few), len(many), many.few.sum().compute()) == (6, rows, rows - 1)
    assert ": shuffle" in plan_of(frame.many.nunique()) and frame.many.nunique().compute() == rows


def test_duplicates_are_found_through_a_shuffle(df, pdf):
    for keep in ("first", "last"):
        result = df.drop_duplicates(["shop", "qty"], keep, split_out=3)
        assert_like_pandas(result, pdf.drop_duplicates(["shop", "qty"], keep=keep), ordered=False)


def test_keys_of_which_the_footers_know_nothing_can_be_grouped_by(cpu_df, sales, tmp_path):
    empty = dgr.read_parquet(write_files(sales[:0], tmp_path, 1), device="cpu")[["id"]]
    unknown = cpu_df[["qty"]].map_partitions(lambda table: pa.table({"n": table["qty"]}), meta={"n": "int64"})
    merged = empty.merge(unknown, "right", left_on="id", right_on="n")
    assert merged.groupby(["id", "n"]).size().npartitions == 1


BY_GRADE = {
    "sum": lambda df, **options: df.groupby("grade").x.sum(**options),
    "two keys": lambda df, **options: df.groupby(["k", "grade"], dropna=False).x.median(**options),
    "running sum": lambda df, **options: df.groupby("grade").x.sum(**options).cumsum(),
    "head": lambda df, **options: df.groupby("grade").x.max(**options).head(2),
    "ties": lambda df, **options: df.groupby("grade").k.max(**options).nlargest(2),
    "no rows": lambda df, **options: df[df.x < 0].groupby("grade").x.sum(**options),
}


@pytest.mark.parametrize("case", BY_GRADE)
@pytest.mark.parametrize("is_stored", [False, True])
def test_the_groups_of_ordered_categories_come_in_their_order(tmp_path, device, case, is_stored):
    grades = pd.Categorical(["mid", "hi", None, "lo", "hi", "lo"] * 2, ["lo", "unused", "mid", "hi"], ordered=True)
    frame = pd.DataFrame({"grade": grades, "k": [0] * 6 + [1] * 6, "x": range(12)})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    if is_stored:
        df = dgr.read_parquet(tmp_path / "a.parquet", blocksize=1, device=device)
    else:
        df = dgr.from_pandas(frame, npartitions=5, device=device)
    expected = BY_GRADE[case](frame).reset_index()
    found = BY_GRADE[case](df, split_every=2).to_pandas()
    pd.testing.assert_frame_equal(found.astype("string"), expected.astype("string"), check_column_type=False)


def test_shuffled_groups_of_ordered_categories_are_in_their_order_in_each_partition(device):
    levels = list(range(20, 0, -1))
    frame = pd.DataFrame({"level": pd.Categorical(sorted(levels), levels, ordered=True), "x": 1})
    sums = dgr.from_pandas(frame, npartitions=4, device=device).groupby("level").x.sum(split_out=2)
    for position in range(2):
        found = sums.partitions[position].to_arrow()["level"].to_pylist()
        assert found == sorted(found, reverse=True) != []
