"""Windows, quantiles and explode on frames of several partitions, against pandas."""

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr
from tests.frame.helpers import task_names
from tests.support import write_files

NUMBERS = ["qty", "weight"]


@pytest.fixture
def pdf(sales):
    """With NumPy's types, for which pandas has every function."""
    return sales.to_pandas()


def assert_equal(lazy, expected):
    """The same values in the same order. A null equals NaN, and the index is ignored."""
    found = lazy.to_arrow()
    found = pa.table({"x": found}) if isinstance(found, pa.ChunkedArray) else found
    if isinstance(expected, pd.DataFrame):
        assert found.column_names == list(expected.columns)
    expected = pd.DataFrame(expected)
    assert found.shape == expected.shape
    for position, column in enumerate(found.columns):
        wanted = pa.array(expected.iloc[:, position], from_pandas=True)
        is_float = pa.types.is_floating(wanted.type)
        assert column.to_pylist() == (pytest.approx(wanted.to_pylist()) if is_float else wanted.to_pylist())


WHOLE = {
    "cumsum": lambda d: d[NUMBERS].cumsum(),
    "cummin": lambda d: d.weight.cummin(),
    "cummax": lambda d: d[NUMBERS].cummax(),
    "lag": lambda d: d[["item", "qty"]].shift(70),
    "lead": lambda d: d.weight.shift(-2),
    "fill": lambda d: d.qty.shift(65, fill_value=-1),
    "diff": lambda d: d[NUMBERS].diff(2),
    "rank": lambda d: d.weight.rank(method="min", ascending=False),
    "duplicated": lambda d: d.duplicated(["shop", "item"]),
    "duplicated last": lambda d: d.item.duplicated(keep="last"),
    "duplicated all": lambda d: d.duplicated(["shop", "item", "qty"], keep=False),
    "of an expression": lambda d: (d.qty * 2).cumsum() - d.qty.shift(),
    "after a filter": lambda d: d[d.qty > 4].weight.cumsum(),
    "after a sort": lambda d: d.sort_values("id", ascending=False).qty.cumsum(),
    "over the median": lambda d: d[d.weight > d.weight.median()].id,
}
GROUPED = {
    "cumsum": lambda g: g[NUMBERS].cumsum(),
    "cummin": lambda g: g.weight.cummin(),
    "cummax": lambda g: g.qty.cummax(),
    "cumcount": lambda g: g.cumcount(),
    "count down": lambda g: g.cumcount(ascending=False),
    "shift": lambda g: g[["item", "qty"]].shift(-1),
    "diff": lambda g: g.weight.diff(),
    "rank": lambda g: g.qty.rank(method="dense", pct=True),
    "transform": lambda g: g.weight.transform("mean"),
    "transform first": lambda g: g.item.transform("first"),
    "transform median": lambda g: g[NUMBERS].transform("median"),
    "head": lambda g: g.head(12)[["id", "qty"]],
    "tail": lambda g: g.tail(2)[["id", "qty"]],
}


@pytest.mark.parametrize("case", WHOLE)
def test_windows_of_whole_columns(df, pdf, case):
    assert_equal(WHOLE[case](df), WHOLE[case](pdf))


@pytest.mark.parametrize("case", GROUPED)
def test_windows_of_groups(df, pdf, case):
    assert_equal(GROUPED[case](df.groupby("shop")), GROUPED[case](pdf.groupby("shop")))


@pytest.mark.parametrize("case", GROUPED)
def test_many_groups_go_through_a_shuffle(cpu_df, pdf, case):
    keys = ["shop", "day"] if case == "tail" else ["shop", "qty"]
    with dask.config.set({"dgpuread.device-memory": "1kB"}):
        result = GROUPED[case](cpu_df.groupby(keys, dropna=False))
        assert any("split" in name for name in task_names(result))
        assert_equal(result, GROUPED[case](pdf.groupby(keys, dropna=False)))


def test_few_groups_move_no_rows(cpu_df):
    assert not any("split" in name for name in task_names(cpu_df.groupby("shop").qty.cumsum()))


def test_no_rows(cpu_df):
    empty = cpu_df[cpu_df.id * 2 < 0]
    for lazy in (
        *(case(empty) for case in WHOLE.values()),
        *(case(empty.groupby("shop")) for case in GROUPED.values()),
    ):
        assert len(lazy.to_arrow()) == 0
    assert empty.weight.median().compute() is None


def test_filters_and_limits_stay_above_windows(df, pdf):
    def query(d):
        d = d.assign(total=d.qty.cumsum(), later=d.groupby("item").weight.shift(-1))
        return d[(d.id > 100) & (d.later > 20)][["id", "total", "later"]]

    assert_equal(query(df), query(pdf))
    assert_equal(df.weight.shift(-3).head(5), pdf.weight.shift(-3).head(5))


def test_a_join_does_not_filter_the_rows_below_a_window(cpu_df, pdf):
    few = pd.DataFrame({"id": [130, 200]})
    result = cpu_df.assign(top=cpu_df.id.cumsum()).merge(dgr.from_pandas(few, device="cpu"), on="id")
    assert_equal(result[["id", "top"]].sort_values("id"), pdf.assign(top=pdf.id.cumsum()).merge(few)[["id", "top"]])


@pytest.mark.parametrize("spread", [{}, {"split_every": 2}, {"split_out": 3}])
def test_grouped_aggregates(df, pdf, spread):
    for named in ({"a": ("item", "first"), "b": ("weight", "last")}, {"m": ("weight", "median"), "s": ("qty", "sum")}):
        expected = pdf.groupby("shop").agg(**named).reset_index()
        assert_equal(df.groupby("shop").agg(**named, **spread).sort_values("shop"), expected)


def test_grouped_methods(cpu_df, pdf):
    for case in (lambda g: g.first(), lambda g: g.last(), lambda g: g.median(), lambda g: g.quantile(0.9)):
        result = case(cpu_df.groupby("item")[NUMBERS]).sort_values("item")
        assert_equal(result, case(pdf.groupby("item")[NUMBERS]).reset_index())
    by_value = ["shop", "item"]
    counts = cpu_df.groupby("shop").item.value_counts().to_frame().sort_values(by_value)
    assert_equal(counts, pdf.groupby("shop").item.value_counts().reset_index().sort_values(by_value))


def test_first_and_last_follow_a_sort(cpu_df, pdf):
    def query(d):
        return d.sort_values(["weight", "id"]).groupby("shop").agg(a=("id", "first"), b=("id", "last"))

    assert_equal(query(cpu_df).sort_values("shop"), query(pdf).reset_index())


def test_quantiles_of_whole_columns(df, pdf):
    assert df.weight.median().compute() == pdf.weight.median()
    assert df.weight.quantile(0.37).compute() == pytest.approx(pdf.weight.quantile(0.37))
    assert_equal(df[NUMBERS].quantile([0.1, 0.9]), pdf[NUMBERS].quantile([0.1, 0.9]).reset_index(names="quantile"))
    assert_equal(df[NUMBERS].describe(), pdf[NUMBERS].describe().reset_index(names="statistic"))


def test_agg_of_a_frame(cpu_df, pdf):
    for functions in (["min", "median"], {"qty": ["sum", "max"], "weight": ["sum"]}):
        assert_equal(cpu_df[NUMBERS].agg(functions), pdf[NUMBERS].agg(functions).reset_index(names="statistic"))
    assert cpu_df.qty.agg("sum").compute() == pdf.qty.sum()


def test_explode(device, tmp_path):
    table = pa.table({"id": np.arange(9), "tags": [["a", "b"], [], None, ["c", None, "a"]] * 2 + [["b"]]})
    df, pdf = dgr.read_parquet(write_files(table, tmp_path, 3), blocksize=1, device=device), table.to_pandas()
    for case in (
        lambda d: d.explode("tags"),
        lambda d: d.tags.explode(),
        lambda d: d.explode("tags").id,
        lambda d: d.explode("tags").query("tags == 'a' and id > 0"),
    ):
        assert_equal(case(df), case(pdf))


def test_a_shift_fills_the_rows_whose_key_is_missing(df, pdf):
    expected = pdf.groupby("shop")["id"].shift(1, fill_value=-1)
    assert df.groupby("shop")["id"].shift(1, fill_value=-1).compute().tolist() == expected.tolist()


def test_diff_of_booleans_tells_whether_they_changed(df, pdf):
    found, expected = ((d.id % 3 == 0).diff() for d in (df, pdf))
    assert found.type == pa.bool_()
    assert_equal(found, expected)
