import datetime as dt
import math
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread import col
from dgpuread.ops.evaluate.cast import cast
from dgpuread.table.types import arrow_type, common_type
from tests.ops.evaluate.test_evaluate import check, computed, rowwise
from tests.support import FLAT_TYPES, NESTED_TYPES, assert_same, random_array

TEXT_CODES = pa.dictionary(pa.int32(), pa.string())


def assert_cast(array, dtype, expected, device):
    column = dgr.Table.from_arrow(pa.table({"x": array}), device).column_data[0]
    assert_same(dgr.Table.from_columns({"x": cast(column, dtype)}), pa.table({"x": expected}))


def test_flat_values_convert_as_in_pyarrow(device):
    pairs = [
        (pa.bool_(), pa.int16()),
        (pa.bool_(), pa.string()),
        (pa.int8(), pa.bool_()),
        (pa.int8(), pa.float32()),
        (pa.int32(), pa.decimal128(20, 3)),
        (pa.int64(), pa.large_string()),
        (pa.uint64(), pa.string()),
        (pa.uint64(), pa.decimal256(60, 10)),
        (pa.uint32(), pa.int64()),
        (pa.float16(), pa.float64()),
        (pa.float64(), pa.float32()),
        (pa.float32(), pa.float16()),
        (pa.float64(), pa.decimal128(9, 2)),
        (pa.decimal128(7, 2), pa.decimal64(12, 4)),
        (pa.decimal128(30, 5), pa.decimal256(70, 40)),
        (pa.date32(), pa.timestamp("ms")),
        (pa.date32(), pa.date64()),
        (pa.date32(), pa.string()),
        (pa.timestamp("s", "Asia/Tokyo"), pa.date32()),
        (pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("ns", "UTC")),
        (pa.timestamp("ms"), pa.int64()),
        (pa.time32("s"), pa.time64("ns")),
        (pa.string(), pa.large_binary()),
        (pa.binary(), pa.string()),
        (pa.binary(3), pa.binary()),
        (TEXT_CODES, pa.string()),
    ]
    data = {f"{i} {source}": random_array(source, 90) for i, (source, _) in enumerate(pairs)}
    cases = []
    for (name, array), (source, target) in zip(data.items(), pairs, strict=True):
        cases.append((col(name).astype(target), array.cast(target)))
        if source not in (pa.int8(), pa.float32(), pa.float64(), pa.bool_(), TEXT_CODES) and target != pa.date32():
            cases.append((col(name).astype(target).astype(source), array))
    check(data, cases, device)


def test_floats_at_the_edges_convert_alike_on_both_devices(device):
    halves = np.arange(2**16, dtype=np.uint16)[::31].view(np.float16)
    with np.errstate(all="ignore"):
        doubles = halves.astype(np.float64) * (1 + 2.0**-11)
        rounded = doubles.astype(np.float16)
    whole = np.ldexp(np.resize([1.0, -1.7, 1.3], len(halves)), np.arange(len(halves)) % 190 + 53)
    cases = [
        (col("half").astype("float32"), pa.array(halves.astype(np.float32))),
        (col("double").astype("float16"), pa.array(rounded)),
        (col("whole").astype(pa.decimal256(76, 0)), [Decimal(value) for value in whole]),
        (col("whole").astype(pa.decimal256(76, 0)).astype(float), pa.array(whole)),
    ]
    check({"half": halves, "double": doubles, "whole": whole}, cases, device)


DECIMALS = [pa.decimal128(*digits) for digits in [(9, 2), (15, 15), (18, 2), (38, 0), (38, 18), (38, 38)]]
DECIMALS += [pa.decimal256(76, scale) for scale in (0, 23, 76)]


def test_a_decimal_becomes_the_nearest_float(device):
    rng, data = random.Random(0), {}
    for dtype in DECIMALS:
        top = 10**dtype.precision
        counts = [rng.randrange(-top + 1, top) // 10 ** rng.randrange(dtype.precision) for _ in range(200)]
        # These are at a tie between two floats, and just beside it.
        ties = [tie * 10**dtype.scale + step for tie in (2**53 + 1, 2**53 + 3, 2**54 - 1) for step in (-1, 0, 1)]
        counts += [count % top for count in (*ties, 0, 1, top - 1, 12345 * 10**dtype.scale // 10)]
        data[str(dtype)] = pa.array([*(Decimal(f"{count}e-{dtype.scale}") for count in counts), None], dtype)
    check(data, [(col(name).astype(float), rowwise(float, values)) for name, values in data.items()], device)


def test_a_float_becomes_the_nearest_decimal(device):
    rng, data, cases = random.Random(0), {}, []
    for dtype in DECIMALS:
        whole, scale = dtype.precision - dtype.scale, dtype.scale
        values = [rng.uniform(-1, 1) * 10.0 ** rng.randrange(-scale - 2, whole) for _ in range(200)]
        values += [odd / 2 ** (scale + 1) for odd in (1, 3, -5)]  # These are ties.
        values += [value % 10**whole for value in (0.0, 5e-324, 1.115, 1234.5, 1e15 + 1)]
        data[str(dtype)] = [*values, math.nan]
        expected = [Decimal(f"{round(Fraction(value) * 10**scale)}e-{scale}") for value in values]
        cases.append((col(str(dtype)).astype(dtype), [*expected, None]))
    check(data, cases, device)


def test_a_decimal_of_negative_scale_converts_to_and_from_floats(device):
    dtype = pa.decimal128(5, -2)
    data = {"d": pa.array([Decimal(1200), Decimal(-300)], dtype), "f": [1234.5, -260.0]}
    check(data, [(col("d").astype(float), [1200.0, -300.0]), (col("f").astype(dtype), data["d"])], device)


def test_only_numpy_integer_types_drop_fractions(device):
    data = {"f": [1.9, -1.9, None], "d": pa.array([Decimal("1.9"), Decimal("-1.9"), Decimal(-2)])}
    check(data, [(col("f").astype(int), [1, -1, None]), (col("d").astype("int8"), [1, -1, -2])], device)
    with pytest.raises(dgr.SchemaError, match="digits that int64 would lose"):
        computed(data, [col("f").astype("int64[pyarrow]")], "cpu")
    with pytest.raises(dgr.SchemaError, match="digits that int64 would lose"):
        computed(data, [col("f").astype("Int64")], "cpu")


LOSSY = [
    (pa.int64(), pa.int8(), 1, [128, -129]),
    (pa.int8(), pa.uint64(), 1, [-1]),
    (pa.float64(), pa.int64(), 1, [0.5, 2.0**63, -math.inf]),
    (pa.float64(), pa.decimal128(4, 2), 1, [99.996, -99.996, 1e300, math.inf]),
    (pa.float64(), pa.decimal256(76, 2), 1, [1.1e74]),
    (pa.decimal128(30, 3), pa.decimal128(4, 2), 1, [Decimal("0.001"), 100]),
    (pa.timestamp("us"), pa.timestamp("ns"), 1, [dt.datetime(9999, 12, 31)]),
    (pa.timestamp("us"), pa.timestamp("s"), 0, [1]),
    (pa.int64(), pa.date64(), 86_400_000, [1]),
    (pa.string(), pa.int16(), "+007", ["", "-", "1.0", " 1", "0x1", "32768", "9" * 50]),
    (pa.string(), pa.date32(), "2024-02-29", ["2023-02-29", "2023-13-01", "2023-1-01", "2023-01-00", "", "2023-01-0x"]),
    (pa.binary(), pa.string(), "é€😀".encode(), [b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]),
    (pa.binary(), pa.binary(2), b"ab", [b"abc"]),
]


@pytest.mark.parametrize("case", range(len(LOSSY)))
def test_a_value_that_would_change_is_an_error(case, device):
    data = {f"c{i}": pa.array([good, None], source) for i, (source, _, good, _) in enumerate(LOSSY)}
    expressions = [col(f"c{i}").astype(target) for i, (_, target, _, _) in enumerate(LOSSY)]
    assert computed(data, expressions, device)[case].null_count == 1
    for value in LOSSY[case][3]:
        with pytest.raises(dgr.SchemaError, match=rf"cannot compute c{case}\.cast"):
            computed(data | {f"c{case}": pa.array([None, value], LOSSY[case][0])}, expressions, device)


def test_null_becomes_any_type(device):
    for dtype in FLAT_TYPES + NESTED_TYPES:
        assert_cast(pa.nulls(5), dtype, pa.nulls(5, dtype), device)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (pa.list_(pa.int32()), pa.large_list(pa.int64())),
        (pa.list_(pa.int32(), 2), pa.list_(pa.int64(), 2)),
        (pa.list_(pa.int32(), 2), pa.list_(pa.null())),
        (pa.map_(pa.string(), pa.int32()), pa.map_(pa.large_string(), pa.int64())),
        (pa.struct({"a": pa.int32(), "b": pa.string()}), pa.struct({"c": pa.list_(pa.bool_()), "a": pa.int64()})),
        (pa.list_(pa.struct({"a": pa.int32()})), pa.list_(pa.struct({"b": pa.string(), "a": pa.int64()}))),
        (TEXT_CODES, pa.dictionary(pa.int8(), pa.large_string())),
    ],
    ids=str,
)
def test_nested_columns_widen_to_their_common_type(a, b, device):
    dtype = common_type(a, b)
    for source in (a, b):
        array = random_array(source, 60)
        pieces = pa.chunked_array([array[3:20], array[20:]])
        assert_cast(pieces, dtype, pa.array(array[3:].to_pylist(), dtype), device)


def test_a_plain_column_becomes_a_dictionary_without_repeats(device):
    (column,) = computed({"s": ["b", "a", None, "b"]}, [col("s").astype("category")], device)
    assert column.to_pylist() == ["b", "a", None, "b"]
    assert column.chunk(0).dictionary.to_pylist() == ["b", "a"]
    with pytest.raises(dgr.SchemaError, match="200 distinct values"):
        computed({"i": range(200)}, [col("i").astype(pa.dictionary(pa.int8(), pa.int64()))], device)


def test_a_cast_that_changes_only_the_type_shares_the_memory():
    table = dgr.Table.from_arrow(pa.table({"s": ["a"], "d": pa.array([1], pa.decimal128(5, 2))}), "gpu")
    for column, dtype in zip(table.column_data, [pa.large_string(), pa.decimal128(15, 2)], strict=True):
        assert cast(column, dtype).data is column.data


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (pa.int8(), pa.uint8(), pa.int16()),
        (pa.uint8(), pa.uint32(), pa.uint32()),
        (pa.int64(), pa.uint64(), pa.decimal128(20, 0)),
        (pa.int16(), pa.float32(), pa.float32()),
        (pa.int32(), pa.float32(), pa.float64()),
        (pa.decimal128(38, 0), pa.decimal128(5, 4), pa.decimal256(42, 4)),
        (pa.date32(), pa.timestamp("ms"), pa.timestamp("ms")),
        (pa.timestamp("s", "Asia/Tokyo"), pa.timestamp("us", "Europe/Paris"), pa.timestamp("us", "UTC")),
        (TEXT_CODES, pa.large_string(), pa.large_string()),
        (pa.string(), pa.binary(3), pa.binary()),
        (pa.int8(), pa.string(), None),
        (pa.bool_(), pa.int8(), None),
        (pa.timestamp("s"), pa.timestamp("s", "UTC"), None),
        (pa.list_(pa.int8()), pa.struct({"a": pa.int8()}), None),
    ],
    ids=str,
)
def test_the_common_type_holds_both(a, b, expected):
    if expected is None:
        with pytest.raises(dgr.SchemaError, match="no type holds both"):
            common_type(a, b)
    else:
        assert common_type(a, b) == common_type(b, a) == expected


def test_types_may_be_named_as_in_numpy_and_pandas():
    names = {
        pa.int64(): [int, "int", "Int64", np.int64, pd.Int64Dtype(), "int64[pyarrow]", pd.ArrowDtype(pa.int64())],
        pa.float64(): [float, "float", "double", np.dtype("f8")],
        pa.string(): [str, "str", "string", pd.StringDtype()],
        pa.bool_(): [bool, "boolean"],
        pa.timestamp("ns"): ["datetime64[ns]", np.dtype("M8[ns]")],
        pa.timestamp("us", "Asia/Tokyo"): [pd.DatetimeTZDtype("us", "Asia/Tokyo")],
    }
    for dtype, spellings in names.items():
        assert [arrow_type(spelling) for spelling in spellings] == [dtype] * len(spellings)
    with pytest.raises(TypeError, match="names no Arrow type"):
        arrow_type("whole")
