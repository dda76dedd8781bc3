"""Aggregates for which pandas gives a Series, and the index that it gives a groupby, against pandas."""

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr
from tests.frame.helpers import assert_like_pandas


def totals(d, column="qty"):
    return d.groupby("item", sort=True)[column].sum()


SAME_AS_PANDAS = {
    "arithmetic": lambda d: (100 - totals(d) * 2) / 7,
    "a ufunc": lambda d: np.sqrt(totals(d)).round(2),
    "its own reduction": lambda d: totals(d) / totals(d).sum(),
    "a reduction first": lambda d: d.qty.max() * totals(d),
    "a mask": lambda d: (lambda sums: sums[sums > sums.mean()])(totals(d)).round(-1),
    "where": lambda d: totals(d).where(lambda sums: sums > 170, 0),
    "where, with more groups": lambda d: totals(d[d.item != "fig"]).where(totals(d) > 170, 0),
    "clip, with more groups": lambda d: totals(d[d.item != "fig"]).clip(upper=totals(d, "id")),
    "another aggregate": lambda d: totals(d) / d.groupby("item", sort=True).size(),
    "other groups": lambda d: totals(d[d.item != "fig"]) - totals(d[d.item != "pear"], "id"),
    "size by number": lambda d: d.groupby("item", sort=True).size().to_frame().rename(columns={0: "n"}),
    "first rows": lambda d: totals(d).nlargest(3) + 1,
    "rounding spares the keys": lambda d: d.groupby("weight", sort=True)[["qty"]].mean().round(),
}


@pytest.mark.parametrize("case", SAME_AS_PANDAS)
def test_one_aggregate_acts_as_a_series(cpu_df, pdf, case):
    expected = SAME_AS_PANDAS[case](pdf)
    if expected.ndim == 1:
        expected = expected.rename(expected.name or "qty")
    found = SAME_AS_PANDAS[case](cpu_df).reset_index()
    assert_like_pandas(found, expected.reset_index().astype(dict(found.dtypes)))


@pytest.mark.parametrize(
    "case",
    [
        lambda d, how: d[["id", "item"]].merge(totals(d[d.id < 3]), how, left_on="item", right_index=True),
        lambda d, how: d[d.id < 3][["id", "item"]].merge(
            totals(d).to_frame("n"), how, left_on="item", right_index=True
        ),
        lambda d, how: (
            totals(d[d.id < 3])
            .to_frame()
            .merge(d.groupby("item")[["id", "shop"]].max()[["id"]], how, left_index=True, right_index=True)
            .reset_index()
        ),
    ],
)
@pytest.mark.parametrize("how", ["inner", "left", "outer"])
def test_the_keys_of_a_groupby_serve_as_its_index_in_a_merge(cpu_df, pdf, case, how):
    def with_item(d):
        return d[d.item.notna()]

    assert_like_pandas(case(with_item(cpu_df), how), case(with_item(pdf), how), ordered=False)


def test_there_is_no_index_once_it_is_reset(cpu_df):
    for right in (totals(cpu_df).reset_index(), cpu_df.groupby("item", as_index=False).qty.sum()):
        with pytest.raises(TypeError, match="right_index"):
            cpu_df.merge(right, left_on="item", right_index=True)


def test_columns_may_be_named_without_the_keys(cpu_df):
    result = cpu_df.groupby("item").agg({"qty": ["min", "max"]})
    result.columns = ["low", "high"]
    assert result.columns == ["item", "low", "high"]


@pytest.mark.parametrize(
    "case",
    [
        lambda d: (d[["qty", "id"]].sum() / 7.0).round(2),
        lambda d: d[["qty", "id"]].max() - d[["qty", "id"]].min(),
        lambda d: 100 * d[["qty"]].sum().reset_index(drop=True) / d[["id"]].sum().reset_index(drop=True),
        lambda d: d[["qty", "weight"]].count() / len(d),
    ],
)
def test_the_reductions_of_a_frame_act_as_a_series(cpu_df, pdf, case):
    assert_like_pandas(case(cpu_df).to_frame("x"), pd.DataFrame({"x": list(case(pdf))}))


def test_reductions_of_different_columns_are_not_combined(cpu_df):
    with pytest.raises(TypeError, match="same columns"):
        cpu_df[["qty"]].sum() / cpu_df[["id"]].sum()


@pytest.mark.parametrize(
    "same_columns",
    [
        lambda s: s.dropna(),
        lambda s: s.persist(),
        lambda s: s.repartition(npartitions=2),
        lambda s: s.partitions[:],
        lambda s: s[s > 0].copy(),
        lambda s: s.query("qty > 0").drop_duplicates(),
        lambda s: s.sort_values().head(9, compute=False),
    ],
)
def test_an_aggregate_stays_a_series_while_it_has_its_columns(cpu_df, pdf, same_columns):
    assert same_columns(totals(cpu_df)).max().compute() == totals(pdf).max()


@pytest.mark.parametrize(
    "case",
    [
        lambda d: d.dropna(),
        lambda d: d.fillna(-1),
        lambda d: d.astype("float64"),
        lambda d: d.isna(),
        lambda d: d.max(),
        lambda d: d.drop(columns="id").drop_duplicates(),
        lambda d: d.groupby("qty").max(),
    ],
)
def test_the_keys_in_a_frame_of_aggregates_count_as_columns(cpu_df, case):
    groups = cpu_df.groupby("shop", dropna=False)[["qty", "id"]].max()
    assert case(groups).to_arrow() == case(dgr.from_arrow(groups.to_arrow(), device="cpu")).to_arrow()


def test_methods_of_one_aggregate_leave_out_its_keys(cpu_df, pdf):
    ours, theirs = (d.groupby("shop", dropna=False).qty.max() for d in (cpu_df, pdf))
    assert ours.astype("float64").schema.field("shop") == ours.schema.field("shop")
    assert len(ours.drop_duplicates()) == len(theirs.drop_duplicates())


def test_an_overflow_names_the_column():
    frame = dgr.from_arrow(pa.table({"big": [2**62] * 2}), device="cpu")
    for compute in (
        frame.big.sum().compute,
        frame.big.cumsum().compute,
        lambda: dask.compute(frame.big.sum(), frame.big.max()),
    ):
        with pytest.raises(dgr.SchemaError, match="'big'"):
            compute()


@pytest.mark.parametrize(
    "case",
    [
        lambda d: d.isna().sum().sum(),
        lambda d: d.max().median(),
        lambda d: (d.isna().sum() > 0).any(),
        lambda d: d.qty.value_counts().size,
    ],
)
def test_a_reduction_of_reductions_goes_across_the_columns(cpu_df, pdf, case):
    assert case(cpu_df[["qty", "id", "weight"]]).compute() == case(pdf[["qty", "id", "weight"]])


@pytest.mark.parametrize("case", [lambda row: row[row > 0], lambda row: row.cumsum(), lambda row: row.dropna()])
def test_masks_and_windows_of_reductions_are_refused(cpu_df, case):
    with pytest.raises(dgr.UnsupportedError, match="across the columns"):
        case(cpu_df[["qty", "id"]].sum())


def test_the_values_of_reductions_are_counted_across_the_columns():
    row = dgr.from_arrow(pa.table({"a": [3], "b": [5], "c": [3]}), device="cpu").max()
    assert row.value_counts().to_arrow().to_pydict() == {"value": [3, 5], "count": [2, 1]}


def test_several_keys_are_aligned_by_name():
    frame = dgr.from_arrow(pa.table({"a": [1, 2], "b": [2, 1], "x": [10, 30]}), device="cpu")
    sums = frame.groupby(["a", "b"]).x.sum()
    assert (sums - frame.groupby(["b", "a"]).x.sum()).x.to_arrow().to_pylist() == [0, 0]
    with pytest.raises(ValueError, match="cannot be aligned"):
        sums - frame.groupby(["b", "x"]).size()


def test_proportions_leave_a_key_of_that_name_alone():
    frame = dgr.from_arrow(pa.table({"proportion": [7, 7], "x": [1, 1]}), device="cpu")
    for counted in (frame, frame.groupby("proportion").x):
        found = counted.value_counts(normalize=True).to_arrow().to_pylist()
        assert found == [{"proportion": 7, "x": 1, "proportion_size": 1.0}]


def falling(d, column="qty"):
    return totals(d, column).sort_values(ascending=False)


@pytest.mark.parametrize(
    "case",
    [
        lambda d: (falling(d) + (totals(d) * 2).sort_values(ascending=False)).cumsum(),
        lambda d: (falling(d) + totals(d).sort_values()).cumsum(),
        lambda d: (falling(d) + falling(d).nlargest(2)).cumsum(),
        lambda d: falling(d).where(totals(d, "id") > 0).cumsum(),
        lambda d: falling(d[d.item != "fig"]).where(lambda sums: sums > sums.mean()).fillna(totals(d, "id")),
    ],
)
def test_aligned_aggregates_have_the_order_of_pandas(cpu_df, pdf, case):
    assert_like_pandas(case(cpu_df).reset_index(name="n"), case(pdf).reset_index(name="n"))


def test_keys_of_both_sides_of_a_merge_stay_keys(cpu_df, pdf):
    def case(d):
        groups = d.groupby("weight")
        return groups[["qty"]].sum().merge(groups[["id"]].max(), on="weight").sort_values("weight").round().cumsum()

    assert_like_pandas(case(cpu_df).reset_index(), case(pdf).reset_index())


def test_a_stored_index_of_both_sides_of_a_merge_stays_the_index(tmp_path):
    stored = pd.DataFrame({"k": [1, 2, 3], "j": [4, 5, 6], "a": [7, 7, 8]}).set_index(["k", "j"])
    stored.to_parquet(tmp_path / "a.parquet")
    frame = dgr.read_parquet(tmp_path / "a.parquet", device="cpu")
    assert frame.merge(frame, on="k").sum().to_arrow().to_pylist() == [stored.merge(stored, on="k").sum().to_dict()]


@pytest.mark.parametrize("step", [1, -1])
def test_a_stored_index_stays_the_index_beside_a_frame_that_has_none(tmp_path, step):
    plain = pd.DataFrame({"a": [7, 7, 8]})
    plain.set_axis(pd.Index([4, 1, 2], name="k")).to_parquet(tmp_path / "a.parquet")
    frames = [dgr.read_parquet(tmp_path / "a.parquet", device="cpu"), plain][::step]
    assert dgr.concat(frames).drop_duplicates().a.to_arrow().to_pylist() == [7, 8]
    assert dgr.concat(frames, join="inner").columns == ["a"]


def test_isin_takes_every_value_of_a_row(cpu_df, pdf):
    def case(d):
        return d.id.isin(d[["qty", "shop"]].max())

    assert_like_pandas(case(cpu_df), case(pdf))


@pytest.mark.parametrize(
    "case",
    [
        lambda d: max(totals(d)),
        lambda d: list(d[["qty"]].sum()),
        lambda d: "fig" in totals(d),
        lambda d: np.where(totals(d) > 5, 1, 0),
        lambda d: np.array(d),
        lambda d: pd.DataFrame(d),
    ],
)
def test_column_names_are_not_taken_for_values(cpu_df, case):
    with pytest.raises(TypeError):
        case(cpu_df)


def test_an_aggregate_with_a_new_column_is_no_series(cpu_df, pdf):
    sums = totals(cpu_df)
    sums["one"] = 1
    for case in (sums.max, lambda: sums * 2):
        with pytest.raises(TypeError, match="to_frame"):
            case()
    assert sums.to_frame().max().to_arrow().to_pylist() == [{"item": "plum", "qty": totals(pdf).max(), "one": 1}]


def test_persisted_rows_without_labels_are_combined_by_position(cpu_df, pdf):
    left, right = dask.persist(
        *(cpu_df[names].max().reset_index(drop=True) for names in (["id", "qty"], ["qty", "id"]))
    )
    total = pdf.id.max() + pdf.qty.max()
    assert (left + right).to_arrow().to_pylist() == [{"id": total, "qty": total}]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_persisted_scalar_keeps_nan_apart_from_null(df, dtype):
    zero = (df.weight.min() * 0).astype(dtype)
    nan, null, number = dask.persist(zero / zero, df[df.id < 0].weight.min().astype(dtype), zero)
    assert np.isnan(nan.compute())
    assert (null.compute(), number.compute()) == (None, 0)
    assert nan.type == zero.type


def test_groups_outlast_assignments_as_in_pandas(cpu_df, pdf):
    def case(d):
        groups = d.groupby("shop")
        before = groups.qty
        d["qty"] = d.qty * 2
        d["shop"] = 0
        return d.assign(before=before.transform("max"), after=groups.qty.transform("max"))[["before", "after"]]

    assert_like_pandas(case(cpu_df), case(pdf))
