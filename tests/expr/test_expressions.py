import datetime as dt
import functools
import operator
import pickle
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from dgpuread import col, lit
from dgpuread.expr.expressions import ColumnRef, Literal, columns_of, conjuncts, substitute
from dgpuread.expr.filters import from_filters
from dgpuread.expr.literals import comparison_in, exact_values
from dgpuread.expr.query import parse_query
from tests.ops.evaluate.test_evaluate import computed

TABLE = pa.table(
    {
        "row": range(6),
        "a": [1, 2, 3, None, 5, -6],
        "b c": [1.5, None, 3.0, 4.0, 0.5, 2.0],
        "s": ["x", "a&b", None, "`@y`", "xy", ""],
        "t": [dt.datetime(2020, month, 1) for month in range(1, 7)],
        "p": [{"q": 1}, None, {"q": 3}, {"q": None}, {"q": 5}, {"q": 1}],
    }
)


def rows_kept(predicate):
    return TABLE["row"].filter(computed(TABLE, [predicate], "cpu")[0]).to_pylist()


@pytest.mark.parametrize(
    "filters",
    [
        [("a", ">", 1), ("b c", "<=", 3)],
        [[("a", "=", 1)], [("s", "==", "xy"), ("a", "!=", 0)]],
        [["a", "in", {1, 5}]],
        [("a", "not in", [1, 5])],
        [("s", "in", ["x", None])],
        [[(("p", "q"), ">=", 3)]],
    ],
    ids=str,
)
def test_tuples_keep_the_rows_that_pyarrow_keeps(filters):
    assert rows_kept(from_filters(filters)) == TABLE.filter(pq.filters_to_expression(filters))["row"].to_pylist()


def test_filters_have_more_forms_than_pyarrow_gives_them():
    assert from_filters(None) is from_filters([]) is None
    assert rows_kept(from_filters(("a", "is", None))) == [3]
    assert rows_kept(from_filters([("s", "startswith", "x"), col("a") > 1, ("a", "is not", None)])) == [4]


@pytest.mark.parametrize("filters", ["a > 1", [("a", "~", 1)], [("a", ">")], [[]], [(1, ">", 1)], [("a", "in", "xy")]])
def test_malformed_filters_are_refused(filters):
    with pytest.raises((TypeError, ValueError), match=r"filter|name|list of values"):
        from_filters(filters)


def test_trees_are_values_that_tell_literals_of_different_types_apart():
    fine = pa.scalar(1, pa.time64("ns"))
    trees = [(col("a") + value).expression for value in (1, 1.0, True, Decimal(1), float("nan"), fine, "1")]
    trees += [col("a").isin(values).expression for values in ([1], [1.0], pa.array([1]))]
    copies = pickle.loads(pickle.dumps(trees))
    assert copies == trees
    assert len({*trees, *copies}) == len(trees)
    assert copies[5].args[1].value == fine


def test_trees_can_be_taken_apart_and_rewritten():
    tree = ((col("a") > 1) & ((col("b c") < col("a")) & ~col("s").isin(["x"]))).expression
    assert [str(term) for term in conjuncts(tree)] == ["(a > 1)", "(`b c` < a)", "~s.isin(['x'])"]
    assert columns_of(tree) == {"a", "b c", "s"}
    assert columns_of(substitute(tree, {"a": ColumnRef("z"), "s": Literal("x")})) == {"z", "b c"}


def test_a_condition_has_no_truth_value():
    with pytest.raises(TypeError, match="use & "):
        (col("a") == 1) and (col("s") == "x")


@pytest.mark.unsanitized
def test_long_chains_and_shared_parts_stay_cheap():
    assert rows_kept(functools.reduce(operator.or_, (col("a") == value for value in range(3, 1200)))) == [2, 4]
    doubled = functools.reduce(lambda x, _: x + x, range(55), col("a"))
    assert pickle.loads(pickle.dumps(doubled.expression)) == doubled.expression
    assert rows_kept(doubled == 2**56) == [1]
    with pytest.raises(dgr.UnsupportedError, match="nested"):
        sum(lit(1) for _ in range(200))


@pytest.mark.parametrize(
    ("op", "value", "dtype", "expected"),
    [
        ("lt", 2.5, pa.int8(), ("le", 2)),
        ("ge", -2.5, pa.int8(), ("gt", -3)),
        ("eq", 300, pa.int8(), False),
        ("gt", -1, pa.uint64(), True),
        ("ne", 0.5, pa.int8(), True),
        ("eq", None, pa.int8(), None),
        ("le", 0.07, pa.decimal128(15, 2), ("le", Decimal("0.07"))),
        ("gt", 0.1, pa.float32(), ("gt", 0.10000000149011612)),
        ("gt", pa.scalar(0.1), pa.float32(), ("gt", 0.09999999403953552)),
        ("ge", "00:00:00.000001001", pa.time64("ns"), ("ge", 1001)),
        ("ge", "00:00:00.000001001", pa.time64("us"), ("gt", 1)),
        ("lt", "2500-01-01 00:00:00.000000001", pa.timestamp("s"), ("le", 16725225600)),
        ("eq", "2050-07-01 00:00", pa.timestamp("s", "America/New_York"), ("eq", 2540260800)),
        ("eq", "9999-07-01", pa.timestamp("s", "America/New_York"), ("eq", 253386417600)),
        # Midnight was skipped in Sao Paulo on this day, and occurred twice in Havana.
        ("ge", "2018-11-04", pa.timestamp("s", "America/Sao_Paulo"), ("ge", 1541300400)),
        ("lt", dt.date(2018, 11, 4), pa.timestamp("s", "America/Sao_Paulo"), ("lt", 1541300400)),
        ("ge", "2018-11-04", pa.timestamp("s", "America/Havana"), ("ge", 1541304000)),
        ("eq", "1970-01-01 09:00:01", pa.timestamp("ms", "Asia/Tokyo"), ("eq", 1000)),
        ("ge", dt.datetime(1970, 1, 2, 12), pa.date32(), ("gt", 1)),
    ],
    ids=str,
)
def test_a_comparison_is_restated_in_the_type_of_its_column(op, value, dtype, expected):
    expected = (expected[0], pa.scalar(expected[1], dtype)) if isinstance(expected, tuple) else expected
    assert comparison_in(op, value, dtype) == expected


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-1, 2**63 - 1, None], pa.uint64(), [2**63 - 1]),
        ([99, 100, -99], pa.decimal128(4, 2), [99, -99]),
        ([Decimal("1.001"), Decimal("1.5")], pa.decimal128(4, 2), [Decimal("1.5")]),
        ([2**53, 2**53 + 1], pa.float64(), [2.0**53]),
        ([0.1, 0.5, 1e300], pa.float32(), [0.1, 0.5]),
        (["1970-01-02", "1970-01-03 01:00"], pa.date32(), [1]),
        ([b"ab", b"abc"], pa.binary(2), [b"ab"]),
        ([b"\xff", b"a"], pa.string(), ["a"]),
    ],
    ids=str,
)
def test_values_that_a_column_cannot_hold_leave_a_set(values, dtype, expected):
    assert exact_values(values, dtype) == (pa.array(expected, dtype), None in values)


@pytest.mark.parametrize(
    "text",
    [
        "a > 1 & `b c` < 4 | s == 'x'",
        "not (a > 1 and a != 5)",
        "1 < a <= @limit",
        "a in @wanted or s == ['xy', '']",
        "a not in [1, -6]",
        "s == 'a&b' or s == \"`@y`\"",
        "-a * 2 + 1 > `b c` // 1 - a ** 2",
        "t >= '2020-03-01' and t.dt.month < 6",
        "s.str.startswith('x') | a.isna()",
        "s.str.len() == 2 or a.between(1, 3, inclusive='left')",
        "abs(a) > 5 and `b c` < inf",
        "s != 'x'",
        "(s == 'x') == False",
        "not (s == 'x' or row > 4)",
        "sqrt(`b c`) > 1.5 or floor(`b c`) == 0",
        "s.str.upper().str.contains('^X.?$') and t.dt.quarter < 3",
    ],
)
def test_a_query_keeps_the_rows_that_pandas_keeps(text):
    variables = {"limit": 3, "wanted": [1, 2]}
    frame = TABLE.to_pandas(types_mapper=pd.ArrowDtype)
    assert rows_kept(parse_query(text, variables)) == list(frame.query(text, local_dict=variables, engine="python").row)


def test_a_query_may_write_its_logic_in_capitals():
    assert rows_kept(parse_query("NOT (a > 1) AND s.str[:1] == 'x' OR s == 'AND' OR a == 5")) == [0, 4]
    assert (
        parse_query("OR > 1 and p.AND == p.list")
        == ((col("OR") > 1) & (col("p").field("AND") == col("p").field("list"))).expression
    )


def test_a_query_reaches_struct_fields_and_may_span_lines():
    assert rows_kept(parse_query(" p.q == 1\n or p.`q` is None ")) == [0, 1, 3, 5]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a >",
        "a = 1",
        "a)",
        "print(a)",
        "a.sum() > 1",
        "@limit.real",
        "[x for x in a]",
        "a[0]",
        "@other",
        "s.str",
        "s.str.__class__",
        "s._apply('neg', s)",
        "t.dt.year()",
        "log(a, a)",
        "a AND",
        "a in s",
        "(" * 500 + "a" + ")" * 500,
        "a" + " + 1" * 5000,
    ],
    ids=lambda text: text[:20],
)
def test_a_query_outside_the_syntax_is_refused(text):
    with pytest.raises(dgr.Error):
        parse_query(text, {"limit": 3})
