import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr

DATA = pa.table({"a": [3, 1, 4, 1, 5], "b": [0.5, None, 2.0, -1.0, 8.0], "s": ["x-1", "Y-2", None, "z-3", "x-1"]})


@pytest.fixture
def table(device):
    return dgr.Table.from_arrow(DATA, device)


def values(series):
    return [None if pd.isna(value) else value for value in series]


@pytest.mark.parametrize(
    "function",
    [
        lambda t: 1 - t["a"] * t.b / 2,
        lambda t: (t.a > 1) & ~(t.a == 4),
        lambda t: np.sqrt(t.a - 1).round(2),
        lambda t: np.arange(5) + t.a,
        lambda t: t.b.fillna(0).where(t.a > 1, t.a).astype("float32"),
        lambda t: t.s.str.upper(),
        lambda t: t.a.isin([1, 5]),
        lambda t: t.a.isin(t.a + 1),
        lambda t: t.a - t.a.mean(),
        lambda t: t.a[t.a > 1],
        lambda t: t.s.take([4, -2]),
        lambda t: t.a.head(2).rename("z"),
    ],
)
def test_a_column_computes_as_pandas_does(table, function):
    found = function(table)
    assert (found.tolist(), found.device) == (values(function(DATA.to_pandas())), table.device)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.head(2),
        lambda t: t.head(-1),
        lambda t: t[3:1],
        lambda t: t[::-2],
        lambda t: t[["s", "a"]],
        lambda t: t[t.b > 0],
        lambda t: t[[True, False, False, True, True]],
        lambda t: t.take(np.array([4, 0, 0, -1])),
        lambda t: t.take([]),
        lambda t: t.assign(a=t.a * 2, c=lambda u: u.a + 1, d="k", e=np.arange(5.0), f=list("vwxyz"), g=np.array(7)),
        lambda t: t.rename(columns={"a": "b", "b": "a"}),
        lambda t: t.drop(columns="b").drop(["q"], axis=1, errors="ignore"),
    ],
)
def test_a_table_changes_as_a_pandas_frame_does(table, function):
    found, expected = function(table), function(DATA.to_pandas())
    assert (found.shape, found.columns, found.device) == (expected.shape, list(expected), table.device)
    assert found.to_arrow().to_pydict() == {name: values(expected[name]) for name in expected}


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "count", "var", "std", "nunique"])
def test_reductions_equal_pandas(table, name):
    expected = getattr(DATA.to_pandas()[["a", "b"]], name)().to_dict()
    assert getattr(table.b, name)() == pytest.approx(expected["b"])
    assert getattr(table, name)(numeric_only=True).to_arrow().to_pylist() == [pytest.approx(expected)]


@pytest.mark.parametrize(
    "function",
    [
        lambda t: np.maximum(t["n"], 2),
        lambda t: np.isfinite(t["x"]),
        lambda t: np.prod(t["n"]),
        lambda t: np.add(t["n"], 1, out=np.zeros(3), where=t["flag"]),
        lambda t: np.ones(3) @ t["n"],
        lambda t: np.ones((3, 3)) * t["n"],
        lambda t: np.sqrt(t["m"]),
        lambda t: np.mean(t["m"], axis=0),
        lambda t: np.sum(t["x"]),
        lambda t: np.std(t["n"]),
    ],
)
def test_numpy_computes_from_arrays_what_a_column_does_not(device, function):
    data = {"n": [1, 2, 3], "x": [1.0, np.nan, 2.0], "flag": [True, False, True], "m": [[1.0, 4.0]] * 3}
    found = function(dgr.Table.from_arrow(pa.table(data), device))
    assert isinstance(found, np.ndarray | np.generic)
    np.testing.assert_array_equal(found, function({name: np.array(it) for name, it in data.items()}), strict=True)


def test_the_members_that_pandas_lacks_or_spells_otherwise(table):
    assert table.slice(3, 9).a.tolist() == list(table.a.slice(3)) == [1, 5]
    assert (table.a[-1], table.a.shape, "a" in table, "z" in table) == (5, (5,), True, False)
    assert [(table.a > 4).any(), (table.a > 4).all(), table.a[:0].any(), table.a[:0].all()] == [
        True,
        False,
        False,
        True,
    ]
    assert table[dgr.col("a") > 3].take(table.a[1:2]).assign(c=dgr.col("a") + 1).c.tolist() == [6]
    assert table.s.str.split("-", n=1, expand=True)["1"].tolist() == ["1", "2", None, "3", "1"]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda t: t.take([5]), IndexError, "row 5 is outside"),
        (lambda t: t.take([-6]), IndexError, "row -6 is outside"),
        (lambda t: t.take([0, None]), dgr.SchemaError, "without nulls"),
        (lambda t: t.take(t.b), dgr.SchemaError, "integers"),
        (lambda t: t.assign(c=[1, 2]), ValueError, "'c' has 2 rows where 5"),
        (lambda t: t.a + t.a[:2], ValueError, "2 rows where 5"),
        (lambda t: t[t.a], dgr.SchemaError, "boolean"),
        (lambda t: t[0], TypeError, "subscript"),
        (lambda t: t.rename(columns={"a": "b"}), dgr.SchemaError, "'b'"),
        (lambda t: t.drop(columns="q"), dgr.SchemaError, "'q'"),
        (lambda t: bool(t.a > 1), TypeError, "truth value"),
        (lambda t: t.a + dgr.from_arrow(DATA).a, TypeError, "lazy Series"),
        (lambda t: np.add(t.a, 1, out=t.a), TypeError, "out="),
        (lambda t: t.a.rolling, AttributeError, "to_pandas"),
        (lambda t: t.__setitem__("c", 1), TypeError, "assign"),
        (lambda t: t.assign(c=pd.Series(pd.Categorical(list("abcab"), ordered=True))).c < "b", dgr.Error, "ordered"),
    ],
)
def test_misuse_is_named(table, function, error, message):
    with pytest.raises(error, match=message):
        function(table)


def test_an_assigned_array_is_copied_and_keeps_its_axes_when_empty(table):
    array = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
    expected, table = array.copy(), table.assign(m=array)
    array[:] = 0
    np.testing.assert_array_equal(table.m.to_numpy(), expected, strict=True)
    assert table[table.a > 9].m.to_numpy().shape == (0, 2, 3)


def test_a_device_array_is_assigned_without_leaving_the_gpu():
    table = dgr.Table.from_arrow(DATA, "gpu").assign(m=np.arange(10, dtype=np.int16).reshape(5, 2))
    source = table.m

    class Foreign:
        ndim, __cuda_array_interface__ = 2, source.__cuda_array_interface__

    copy = table.assign(c=Foreign()).c
    assert (copy.type, copy.tolist()) == (source.type, source.tolist())
    assert copy.__cuda_array_interface__["data"] != source.__cuda_array_interface__["data"]


@pytest.mark.real_gpu
@pytest.mark.unsanitized
def test_cupy_arrays_go_in_and_out_of_map_partitions():
    cupy = pytest.importorskip("cupy")

    def extend(table):
        doubled = (table.a * 2).to_cupy()
        return table.assign(c=doubled + 1, m=cupy.stack([doubled, -doubled]).T, k=cupy.asarray(7))

    result = dgr.from_arrow(DATA, npartitions=2, device="gpu").map_partitions(extend).to_arrow().to_pydict()
    assert (result["c"], result["m"][4], result["k"]) == ([7, 3, 9, 3, 11], [10, -10], [7] * 5)


def test_the_methods_work_inside_map_partitions(device):
    def centred(table):
        table = table[table.a > 1]
        return table.assign(c=table.a * table.b, n=table.shape[0]).drop(columns=["s", "b"]).rename(columns=str.upper)

    result = dgr.from_arrow(DATA, npartitions=2, device=device).map_partitions(centred).to_arrow()
    assert result.to_pydict() == {"A": [3, 4, 5], "C": [1.5, 8.0, 40.0], "N": [1, 2, 2]}


def test_a_reordered_pandas_series_is_refused():
    table = dgr.Table.from_arrow(DATA, "cpu")
    running = table.to_pandas().a.sort_values().cumsum()
    with pytest.raises(ValueError, match="sort_index"):
        table.assign(running=running)
    column = dgr.from_arrow(DATA, device="cpu").a.map_partitions(lambda column: column.to_pandas().sort_values())
    with pytest.raises(ValueError, match="sort_index"):
        column.compute()
    assert table.assign(running=running.sort_index()).running.tolist() == [5, 1, 9, 2, 14]
