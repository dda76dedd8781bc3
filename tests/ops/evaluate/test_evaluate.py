"""Expressions against Python's exact numbers, pandas and pyarrow. Many share a kernel, since each is compiled."""

import contextlib
import datetime as dt
import itertools
import math
import operator
import random
import uuid
from decimal import Decimal, localcontext
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dgpuread as dgr
from dgpuread import col, cuda, lit
from dgpuread.expr.expressions import call
from dgpuread.expr.filters import from_filters
from dgpuread.expr.lowering import result_type
from dgpuread.ops.evaluate.evaluate import evaluate
from dgpuread.ops.evaluate.program import generated_module
from dgpuread.table.types import INTERVAL
from tests.support import FLAT_TYPES, NESTED_TYPES, assert_same, random_array, random_table

NAN, INF = math.nan, math.inf
ORDERINGS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def computed(data, expressions, device):
    """Arrow columns, each of the type that was promised."""
    table = dgr.Table.from_arrow(pa.table(data), device)
    columns = [dgr.Column("", column).to_arrow() for column in evaluate(table, expressions)]
    for expression, column in zip(expressions, columns, strict=True):
        column.validate(full=True)
        assert column.type == result_type(expression, table.schema)
    return columns


def check(data, cases, device):
    """`cases` pairs an expression with an Arrow array, or with a list where the type does not matter."""
    for (expression, expected), column in zip(cases, computed(data, [e for e, _ in cases], device), strict=True):
        if isinstance(expected, list):
            assert [v if v == v else "NaN" for v in column.to_pylist()] == [v if v == v else "NaN" for v in expected], (
                expression
            )
        else:
            assert_same(pa.table({repr(expression): column}), pa.table({repr(expression): expected}))


def rowwise(function, *columns):
    rows = zip(*(column if isinstance(column, list) else column.to_pylist() for column in columns), strict=True)
    return [None if None in row else function(*row) for row in rows]


def crossed(columns):
    """Columns in which every two of the given ones meet in each pair of their values, as a0, b0, a1, b1 and so on."""
    size = max(map(len, columns))
    left, right = np.divmod(np.arange(size * size), size)
    sides = {"a": left, "b": right}
    return {f"{s}{i}": c.take(rows % len(c)) for i, c in enumerate(columns) for s, rows in sides.items()}


def decimals(values, precision, scale):
    dtype = (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    return pa.array([None if value is None else Decimal(value) for value in values], dtype)


EXACT = [
    pa.array([-128, -1, 0, 3, 127, None], pa.int8()),
    pa.array([-(2**63), -1, 0, 3, 2**53 + 1, 2**63 - 1, None]),
    pa.array([0, 3, 2**63 - 1, 2**63, 2**64 - 1, None], pa.uint64()),
    decimals(["-1", "0", "0.05", "3", "-99999.99", None], 7, 2),
    decimals(["-1", "0.05", "0.050000000000000000000000000001", "3", None], 38, 30),
    decimals(["-1", "3", "9" * 76, "-" + "9" * 76, 2**63, "1000000", None], 76, 0),
    decimals(["-1", "3", "0.05", "999999." + "9" * 70, "-999999." + "9" * 70, None], 76, 70),
]
FLOATS = [
    pa.array([-INF, -(2.0**63), -1, -0.0, 0.1, 3, 2.0**53, 2.0**63, 2.0**64, NAN, None]),
    pa.array([-1, 0.1, 3, 2.0**63, INF, NAN, None], pa.float32()),
    pa.array(np.array([-1, 0.1, 3, 6e-8, INF, NAN], np.float16)),
]


def test_numbers_of_any_two_types_compare_exactly(device):
    data = crossed(EXACT + FLOATS)
    pairs = [*itertools.combinations(range(len(EXACT)), 2), *itertools.product([0, 1, 2, 7], [7, 8, 9])]
    names = [(f"a{i}", f"b{j}") for i, j in pairs]
    ops = itertools.cycle([(operator.eq, operator.lt), (operator.ne, operator.ge), (operator.le, operator.gt)])
    cases = [(op(col(a), col(b)), rowwise(op, data[a], data[b])) for a, b in names for op in next(ops)]
    check(data, cases, device)


@pytest.mark.parametrize("value", [-1, 3, 2.5, 2**53 + 1, 2**63, -(10**80), Decimal("0.5"), INF, NAN, np.int8(3), True])
def test_a_literal_compares_exactly_with_numbers_of_any_type(value):
    data = {name: column for name, column in crossed(EXACT + FLOATS).items() if name[0] == "a"}
    plain = value.item() if isinstance(value, np.generic) else Fraction(value) if type(value) is Decimal else value

    def exactly(op):
        return lambda x: op(Fraction(x) if isinstance(x, Decimal) else x, plain)

    cases = [(op(col(name), value), rowwise(exactly(op), data[name])) for name in data for op in ORDERINGS]
    check(data, cases, "cpu")


def test_literals_of_every_type_reach_the_kernel_whole(device):
    table = random_table([dtype for dtype in FLAT_TYPES if dtype != pa.null()], 70)
    cases = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        scalar, values = column.drop_null()[0], column.to_pylist()
        value, members = scalar.as_py(), column.drop_null()[1:9]
        cases += [
            (col(name) >= value, [None if v is None else v >= value for v in values]),
            (col(name).isin(members), [v in members.to_pylist() for v in values]),
            (col(name).fillna(scalar), [value if v is None else v for v in values]),
        ]
    check(table, cases, device)


def test_a_float_literal_means_its_digits_to_a_decimal_and_is_rounded_beside_a_float32(device):
    data = {"d": decimals(["0.05", "0.07", "0.08"], 15, 2), "f": pa.array([0.05, 0.07, 0.08], pa.float32())}
    cases = [
        (col("d").between(0.05, 0.07), [True, True, False]),
        (col("d").between(0.05, 0.07, inclusive="right"), [False, True, False]),
        (col("d") == 0.055, [False] * 3),
        (col("d").astype(float), [0.05, 0.07, 0.08]),
        (col("f") == 0.07, [False, True, False]),
        (col("f") > 0.05, [False, True, True]),
        (col("f").between(0.05, 0.07), [True, True, False]),
        (col("f").isin([0.07, 1]), [False, True, False]),
        (col("f").replace(0.07, 0.1) == 0.1, [False, True, False]),
        (col("f") == np.float64(0.07), [False] * 3),
        (col("f") < 1e300, [True] * 3),
        (col("f") * 0.1, pa.array(data["f"].to_numpy() * 0.1)),
        (col("f") * 1e300, pa.array(data["f"].to_numpy().astype(float) * 1e300)),
        (col("f").astype("float16") == 0.07, [False, True, False]),
        (np.float32(0.07) == col("f"), [False, True, False]),
        (col("d") < col("f"), [True, True, False]),
    ]
    check(data, cases, device)


def test_logic_is_three_valued(device):
    data = crossed([pa.array([True, False, None])])
    a, b = data["a0"], data["b0"]
    cases = [
        (col("a0") & col("b0"), pc.and_kleene(a, b)),
        (col("a0") | col("b0"), pc.or_kleene(a, b)),
        (col("a0") ^ col("b0"), pc.xor(a, b)),
        (~col("a0"), pc.invert(a)),
        (lit(None) | col("a0"), pc.or_kleene(pa.scalar(None, pa.bool_()), a)),
        (col("a0") == None, [None] * 9),  # noqa: E711
        (col("a0") == 1, a),
        (col("a0").isna(), a.is_null()),
        (col("a0").where(col("b0"), False), pc.if_else(b.fill_null(False), a, False)),
    ]
    check(data, cases, device)


def test_arithmetic_has_the_types_and_values_of_pandas(device):
    rng = np.random.default_rng(0)
    dtypes = ["int8", "uint16", "int64", "uint64", "float32", "float64"]
    data = {k: pa.array(rng.integers(1, 11, 2100).astype(k), mask=rng.random(2100) < 0.1) for k in dtypes}
    frame = pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)
    formulas = [
        lambda c: c("int8") + c("int8"),
        lambda c: c("int8") - c("uint16"),
        lambda c: c("uint64") - c("int64"),
        lambda c: c("int8") * 100,
        lambda c: 7 - c("uint16") * c("int64"),
        lambda c: c("int64") / c("int8"),
        lambda c: c("float32") * c("int64"),
        lambda c: c("float64") / 3.0,
        lambda c: c("float64") / 0,
        lambda c: -c("int64") // 3,
        lambda c: -c("float64") // 0.75,
        lambda c: abs(c("int64") - 5) ** 3,
        lambda c: abs(c("float32") - 5),
        lambda c: c("int64") ** 0.5 + c("int8") ** 2.0,
    ]
    check(data, [(formula(col), pa.array(formula(frame.get))) for formula in formulas], device)


def test_floor_division_and_modulo_follow_python(device):
    values = [-7, -3, -1, 2, 3, 7, None]
    columns = [pa.array(values, dtype) for dtype in (pa.int8(), pa.int64(), pa.float64())]
    columns += [decimals([v and f"{v}.25" for v in values], p, 2) for p in (9, 30)]
    columns += [decimals([v and f"{v * 10 ** (20 * abs(v))}"[:62] for v in values], 70, 0)]
    data = crossed(columns)
    cases = []
    for i, op in itertools.product(range(len(columns)), [operator.floordiv, operator.mod]):
        expected = rowwise(lambda a, b, op=op: op(Fraction(a), Fraction(b)), data[f"a{i}"], data[f"b{i}"])
        cases.append((op(col(f"a{i}"), col(f"b{i}")), expected))
    check(data, cases, device)


@np.errstate(all="ignore")
def test_floor_division_of_floats_agrees_with_their_remainder(device):
    values = [1, -1, 0.1, -0.1, 6, 0.3, 0, 1e-30, 1e30, INF, -INF, NAN]
    data = crossed([pa.array(np.array(values, dtype)) for dtype in ("f4", "f8")])
    cases = [
        (op(col(f"a{i}"), col(f"b{i}")), op(data[f"a{i}"].to_numpy(), data[f"b{i}"].to_numpy()).tolist())
        for i, op in itertools.product(range(2), [operator.floordiv, operator.mod])
    ]
    check(data, cases, device)


def test_a_numpy_duration_keeps_its_length_in_any_unit():
    data = {"t": pa.array([0], pa.duration("ns"))}
    lengths = [((2, "h"), 7200 * 10**9), ((3, "10ms"), 30 * 10**6), ((2000, "ps"), 2), ((3,), 3)]
    check(data, [((col("t") + np.timedelta64(*given)).astype(int), [count]) for given, count in lengths], "cpu")
    for unit, cause in [("M", "no fixed length"), ("Y", "no fixed length"), ("ps", "finer than a nanosecond")]:
        with pytest.raises(dgr.SchemaError, match=cause):
            computed(data, [col("t") + np.timedelta64(1, unit)], "cpu")


def test_clip_takes_its_limits_as_pandas_does():
    values = pd.Series([2**53 + 1, None, -5, 15, 25], dtype="int64[pyarrow]")
    limits = [(0, INF), (-INF, 20), (-INF, INF), (20, 10), (NAN, 20)]
    check({"x": values}, [(col("x").clip(*pair), pa.array(values.clip(*pair))) for pair in limits], "cpu")


def test_decimal_arithmetic_is_exact(device):
    dtypes = [pa.decimal128(7, 2), pa.decimal128(15, 2), pa.decimal128(18, 9), pa.decimal256(50, 10), pa.int32()]
    table = random_table([*dtypes, pa.decimal32(5, 1)], 200).rename_columns(list("abcdef"))
    formulas = [
        lambda a, b: a * a - b,
        lambda a, b: b * (1 - a) * (1 + a),
        lambda b, c: b * c + Decimal("0.5"),
        lambda c, d: d * c - d,
        lambda d, e, f: -abs(d) + e * f,
        lambda a: a**3,
    ]
    with localcontext(prec=100):
        cases = []
        for formula in formulas:
            names = formula.__code__.co_varnames
            cases.append((formula(*map(col, names)), rowwise(formula, *table.select(names).columns)))
    check(table, cases, device)
    assert result_type(col("a") * col("b"), table.schema) == pc.multiply(table["a"], table["b"]).type
    assert result_type(col("a") / col("b"), table.schema) == pa.float64()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-310, -2, -1, 4, 5, 1000])
def test_a_constant_power_of_a_float_is_off_by_a_few_last_bits_at_most(device, dtype, exponent):
    values = np.array([1.01, -1.003, 0.999, 10 if exponent < 6 else 1], dtype)
    [result] = computed({"x": values}, [(col("x") ** exponent).expression], device)
    assert result.type == (pa.float64() if exponent < 0 else pa.from_numpy_dtype(dtype))
    expected = (values.astype(np.longdouble) ** exponent).astype(result.to_numpy().dtype)
    np.testing.assert_array_max_ulp(result.to_numpy(), expected, 4)


FAILURES = [
    (col("small") + col("small"), "small", 64, "overflows int8"),
    (-col("small"), "small", -128, "overflows int8"),
    (col("big") * 3, "big", 2**62, "overflows int64"),
    (abs(col("big")), "big", -(2**63), "overflows int64"),
    (col("unsigned") - col("unsigned") * col("unsigned").fillna(1) ** 0, "unsigned", 2**63, "range of int64"),
    (5 // col("divisor"), "divisor", 0, "division by zero"),
    (col("least") // -1, "least", -(2**63), "overflows int64"),
    (col("money") + col("money"), "money", Decimal(5 * 10**37), r"overflows decimal128\(38, 0\)"),
    (col("price") * col("price"), "price", Decimal(2**64), r"overflows decimal128\(38, 0\)"),
    (col("huge") * col("huge"), "huge", Decimal(2**128), r"overflows decimal256\(76, 0\)"),
    (col("time") + dt.timedelta(days=1), "time", 2**63 - 9, r"overflows timestamp\[ns\]"),
]


@pytest.mark.parametrize("failure", range(len(FAILURES)))
def test_overflow_is_an_error_that_names_the_expression_unless_the_row_is_null(failure, device):
    dtypes = {"small": pa.int8(), "unsigned": pa.uint64(), "money": pa.decimal128(38), "price": pa.decimal128(38)}
    dtypes |= {"huge": pa.decimal256(76), "time": pa.timestamp("ns")}
    data = {name: pa.array([1] * 40, dtypes.get(name, pa.int64())) for _, name, _, _ in FAILURES}
    _, name, value, message = FAILURES[failure]
    expressions = [case[0] for case in FAILURES]
    data[name] = pa.array([1] * 39 + [value], data[name].type)
    with pytest.raises(dgr.SchemaError, match=f"cannot compute .*{name}.*"):
        computed(data, expressions, device)
    with pytest.raises(dgr.SchemaError, match=message):
        computed(data, [expressions[failure]], "cpu")
    hidden = [pa.py_buffer(b"\xff" * 4 + b"\x7f"), data[name].buffers()[1]]
    data[name] = pa.Array.from_buffers(data[name].type, 40, hidden)
    assert computed(data, expressions, device)[failure].null_count == 1


def test_instants_compare_across_units_zones_and_spellings(device):
    paris = ZoneInfo("Europe/Paris")
    moments = [dt.datetime(1, 1, 2), dt.datetime(2020, 7, 1), dt.datetime(2020, 7, 1, 0, 0, 1), dt.datetime(9999, 1, 1)]
    data = {
        "s": pa.array(moments, pa.timestamp("s")),
        "ns": pa.array([0, 1593561600 * 10**9 + 1, 1593561601 * 10**9, None], pa.timestamp("ns")),
        "day": pa.array([moment.date() for moment in moments]),
        "paris": pa.array(moments, pa.timestamp("ms")).cast(pa.timestamp("ms", "Europe/Paris")),
        "tokyo": pa.array(moments, pa.timestamp("us")).cast(pa.timestamp("us", "Asia/Tokyo")),
        "clock": pa.array([0, 1, 3_600_000, None], pa.time32("ms")),
    }
    second = [False, True, False, False]
    cases = [
        (col("s") < col("ns"), [True, True, False, None]),
        (col("s") == col("day"), [True, True, False, True]),
        (col("paris") == col("tokyo"), [True] * 4),
        (col("day") == "2020-07-01", [False, True, True, False]),
        (col("day") < "2020-07-01 00:00:00.5", [True, True, True, False]),
        (col("s") == dt.date(2020, 7, 1), second),
        (col("s") == np.datetime64("2020-07-01"), second),
        (col("ns") == pd.Timestamp("2020-07-01 00:00:00.000000001"), [False, True, False, None]),
        (col("ns") < dt.datetime(9999, 1, 1), [True, True, True, None]),
        (col("paris") == "2020-07-01 02:00", second),
        (col("paris") == "2020-07-01T00:00:00Z", second),
        (col("tokyo") == dt.datetime(2020, 7, 1, 2, tzinfo=paris), second),
        (col("tokyo").isin([pd.Timestamp("2020-07-01 02:00", tz=paris)]), second),
        (col("clock") >= "01:00", [False, False, True, None]),
        (col("s") - col("day"), pa.array([0, 0, 1, 0], pa.duration("s"))),
        (col("day") - dt.timedelta(hours=1) < col("s"), [True] * 4),
        ((col("s") - col("day")) * 3 / dt.timedelta(seconds=2), [0, 0, 1.5, 0]),
    ]
    check(data, cases, device)


def test_parts_of_a_date_are_those_of_its_own_zone(device):
    rng = np.random.default_rng(0)
    seconds = np.append(rng.integers(-(10**10), 10**11, 1500), 1585443600 + 1800 * np.arange(-60, 60))
    zones = [None, "Europe/Paris", "America/Sao_Paulo", "+05:45"]
    data = {str(zone): pa.array(seconds * 1000 - 1, pa.timestamp("ms", zone)) for zone in zones}
    data["date"] = pa.array(
        np.append(rng.integers(-(10**6), 10**6, len(seconds) - 3), [11016, 11017, -1]).astype("i4")
    ).view(pa.date32())
    parts = ("year", "month", "day")
    tzinfo = {"+05:45": dt.timezone(dt.timedelta(minutes=345)), "None": dt.UTC}
    cases = [(getattr(col("date").dt, part), getattr(pc, part)(data["date"])) for part in parts]
    for name in map(str, zones):
        local = [
            dt.datetime.fromtimestamp(second - 1, tzinfo.get(name) or ZoneInfo(name)) for second in seconds.tolist()
        ]
        cases += [(getattr(col(name).dt, part), [getattr(moment, part) for moment in local]) for part in parts]
    check(data, cases, device)


def test_text_is_compared_and_searched_by_its_bytes(device):
    words = pa.array(["", "a", "ab", "abc", "b", "é", "aé" * 50, "a\0", None])
    data = crossed([words, words.dictionary_encode(), words.cast(pa.large_binary())])
    text, other = data["a0"], data["b0"]
    cases = [(op(col("a0"), col("b1")), rowwise(op, text, other)) for op in ORDERINGS]
    cases += [
        (col("a2") > "ab", pc.greater(text, "ab")),
        (col("a1").str.len(), pc.utf8_length(text)),
        (col("a2").str.len(), pc.binary_length(data["a2"])),
        (col("a0").str.startswith(("ab", "é")), rowwise(lambda s: s.startswith(("ab", "é")), text)),
        (col("a1").str.endswith("é", na=False), pc.ends_with(text, "é").fill_null(False)),
        (col("a0").str.contains("éa"), pc.match_substring(text, "éa")),
        (col("a0").str.contains(""), pc.match_substring(text, "")),
        (col("a0").str.contains("a.", regex=False), pc.match_substring(text, "a.")),
        (col("a1").fillna("none"), text.fill_null("none")),
        (
            col("a0").where(col("a0") > col("b0"), col("b1")),
            pc.if_else(pc.greater(text, other).fill_null(False), text, other),
        ),
        (col("a0").where(col("b0") == "a"), pc.if_else(pc.equal(other, "a"), text, None)),
    ]
    check(data, cases, device)


def test_isin_matches_by_value_and_is_never_null(device):
    key = uuid.UUID(int=7)
    data = {
        "i": pa.array([1, 2, 100, None], pa.int8()),
        "f": pa.array([-0.0, NAN, 0.5, None], pa.float32()),
        "s": pa.DictionaryArray.from_arrays([0, 1, None, 2], ["b", None, "é"]),
        "u": pa.array([key.bytes, bytes(16), None, None], pa.uuid()),
        "n": pa.nulls(4),
    }
    cases = [
        (col("i").isin([2.0, 1.5, 356, Decimal(100)]), [False, True, True, False]),
        (col("i").isin(np.arange(2, 300_000, 7)), [False, True, True, False]),
        (col("i").isin({1, None}), [True, False, False, True]),
        (~col("i").isin([]), [True] * 4),
        (col("f").isin([0, 0.1]), [True, False, False, False]),
        (col("f").isin([NAN, 0.5]), [False, True, True, True]),
        (col("f").isin([None]), [False, True, False, True]),
        (col("s").isin([NAN]), [False, True, True, False]),
        (col("s").isin(["é", *map(str, range(3000))]), [False, False, False, True]),
        (col("s").isin([None]), [False, True, True, False]),
        (col("s").isna(), [False, True, True, False]),
        (col("u").isin([str(key)]), [True, False, False, False]),
        (col("n").isin([1]), [False] * 4),
        (col("n").fillna(1) + 1, [2] * 4),
        (col("n") > "a", [None] * 4),
        (col("i").isin(dgr.Table.from_arrow(pa.table({"k": [2]}), device)["k"]), [False, True, False, False]),
        (col("i").where(col("i") > np.array(1), NAN), pa.array([None, 2, 100, None], pa.int8())),
        (col("i").fillna(0), pa.array([1, 2, 100, 0], pa.int8())),
        (col("i").fillna(1000), pa.array([1, 2, 100, 1000])),
        (col("i").fillna(0.5), pa.array([1, 2, 100, 0.5])),
    ]
    check(data, cases, device)


def test_nan_is_missing_and_is_stored_as_it_is(device):
    floats = pa.array([1.5, NAN, None])
    data = {"d": floats, "h": floats.cast(pa.float16()), "coded": floats.dictionary_encode()}
    cases = [(col("d").where(col("d") != 0), floats), (col("d").clip(2, 3), [2, NAN, None])]
    for column in map(col, data):
        cases += [
            (column.isna(), [False, True, True]),
            (column.is_null(), [False, False, True]),
            (column.fillna(7), [1.5, 7, 7]),
            (column.astype(int), [1, None, None]),
            (column.astype(bool), [True, None, None]),
            (column.mask(column > 1, NAN).notna(), [False] * 3),
        ]
    check(data, cases, device)


def test_a_field_is_null_where_its_struct_is(device):
    table = random_table(NESTED_TYPES, 100)
    struct = table["c4"]
    cases = [(col(name).isna(), table[name].is_null()) for name in table.column_names]
    cases += [
        (col("c4").field("b"), pc.struct_field(struct, "b")),
        (col("c4").field("b").field("c") > "b", pc.greater(pc.struct_field(struct, ["b", "c"]), "b")),
    ]
    check(table, cases, device)


@pytest.mark.parametrize("rows", [0, 33])
@pytest.mark.unsanitized
def test_a_constant_of_any_type_needs_no_kernel_of_its_own(rows, device):
    values = [random_array(dtype, 1, nulls=0) for dtype in FLAT_TYPES + NESTED_TYPES]
    values += [pa.nulls(1, dtype) for dtype in FLAT_TYPES + NESTED_TYPES]
    kernels = generated_module.cache_info().currsize
    check({"x": pa.nulls(rows)}, [(lit(one[0]), one.take(np.zeros(rows, int))) for one in values], device)
    assert generated_module.cache_info().currsize == kernels


@pytest.mark.parametrize("rows", [0, 1, 31, 32, 1024, 1025])
def test_expressions_of_one_shape_share_one_launch_and_one_wait(rows, monkeypatch):
    data = pa.table({"first column": random_array(pa.int32(), rows), "text": random_array(pa.string(), rows)})
    table, launches = dgr.Table.from_arrow(data, "gpu"), []
    launch = cuda.Module.launch
    monkeypatch.setattr(cuda.Module, "launch", lambda self, *args: (launches.append(self), launch(self, *args)))
    for number in (5, 123456):
        with cuda.stream_scope():
            waits = cuda.driver.thread.waits
            results = evaluate(table, [col("first column") + number, col("first column") > number])
            assert cuda.driver.thread.waits == waits + 1
        assert dgr.Column("", results[0]).to_arrow() == pc.add(data["first column"], number)
    launches = [module for module in launches if module is not cuda.transfer.KERNELS]
    assert launches == [launches[0]] * 2
    assert "123456" not in launches[0].source
    assert "first column" not in launches[0].source


def test_a_remembered_kernel_serves_columns_with_and_without_nulls(device):
    for values in (["a", "b"], ["a", None], ["b", "a"]):
        for array in (pa.array(values).dictionary_encode(null_encoding=way) for way in ("encode", "mask")):
            check({"s": array}, [(col("s") == "a", pc.equal(pa.array(values), "a"))], device)


def test_a_long_filter_is_cut_into_parts_that_share_a_kernel():
    data = {"s": [str(i) for i in range(600)], "i": [None, *range(599)]}
    wanted = from_filters([[("s", "==", str(i)), ("i", "<", i + i % 2 - 1)] for i in range(512)])
    kernels = generated_module.cache_info().currsize
    check(data, [(wanted, [None] + [i < 512 and i % 2 == 1 for i in range(1, 600)])], "gpu")
    assert generated_module.cache_info().currsize == kernels + 2


def test_member_asks_its_object_about_whole_columns(device):
    class Evens:
        def __reduce__(self):
            return str, ("evens",)

        def contains(self, columns):
            return evaluate(dgr.Table.from_columns({"k": columns[0]}), [col("k") % 2 == 0])[0]

    check({"x": [1, 2, 3]}, [(call("not", call("member", col("x") + 1, Evens())), [False, True, False])], device)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (col("missing") > 1, "no column is named 'missing'"),
        (col("i") == "1", r"in \(i == '1'\): '1' is not comparable with a column of type int64"),
        (col("s").isin([1]), "not comparable"),
        (col("i") < col("s"), "cannot compare int64 with string"),
        (col("i") & True, "i is of type int64, and must be bool"),
        (col("s") + 1, r"string \+ int64 is not defined"),
        (col("t") > dt.datetime(2020, 1, 1), "only one of them has a time zone"),
        (col("t") > "2020-03-29 02:30", "not one instant"),
        (col("t") > "soon", "not an ISO 8601"),
        (col("i").dt.year, "must be date or timestamp"),
        (col("i").field("x"), "no field named 'x'"),
        (col("s") ** 2, "must be bool or decimal"),
        (col("span") < col("span"), "INTERVAL"),
        (col("span").clip(b"a"), "INTERVAL"),
        (col("i") + object(), "not a value"),
    ],
)
def test_operands_that_do_not_fit_are_refused_before_any_row_is_read(expression, message):
    schema = pa.schema({"i": pa.int64(), "s": pa.string(), "t": pa.timestamp("s", "Europe/Paris"), "span": INTERVAL})
    with pytest.raises(dgr.Error, match=message):
        result_type(expression, schema)


MORE_TYPES = [
    pa.date64(),
    pa.string_view(),
    pa.decimal32(4, 4),
    pa.decimal256(9, 1),
    pa.dictionary(pa.int8(), pa.int16()),
]
LITERALS = [None, True, 0, -3, 10**19, 0.25, -0.0, NAN, Decimal("1.50"), Decimal("1E+3"), "b", "2001-02-03", b"a"]
LITERALS += [dt.date(1999, 1, 1), dt.datetime(1970, 2, 3, 4), dt.timedelta(hours=5), dt.time(0, 0, 1)]


def random_expression(rng, names, depth):
    if not depth:
        return col(rng.choice(names))
    first = random_expression(rng, names, depth - 1)
    other = rng.choice(LITERALS) if rng.random() < 0.4 else random_expression(rng, names, rng.randrange(depth))
    binary = rng.choice(["add", "sub", "mul", "div", "floordiv", "mod", "eq", "lt", "ge", "and", "or", "fillna"])
    return rng.choice(
        [
            call(binary, first, other),
            call(binary, other, first),
            call(
                rng.choice(["neg", "abs", "trunc", "not", "isna", "floor", "ceil", "str.len", "dt.month", "dt.hour"]),
                first,
            ),
            call("cast", first, rng.choice(FLAT_TYPES + MORE_TYPES)),
            call("isin", first, tuple(rng.sample(LITERALS, 2))),
            call("where", first, col("c0"), other),
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_random_expressions_give_the_same_on_both_devices(seed):
    rng, table = random.Random(seed), random_table(FLAT_TYPES + MORE_TYPES, 12, seed=seed)
    table, cases = pa.concat_tables([table[5:], table[1:5]]), []
    while len(cases) < 100:
        expression = random_expression(rng, table.column_names, rng.randint(1, 3))
        with contextlib.suppress(dgr.SchemaError, dgr.UnsupportedError):
            cases.append((expression, *computed(table, [expression], "cpu")))
    check(table, cases, "gpu")
