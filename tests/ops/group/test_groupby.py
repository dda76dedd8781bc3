import math
import pickle
import statistics
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.ops.group import aggregate_cpu
from dgpuread.ops.group.groupby import Aggregate, GroupPlan
from dgpuread.ops.rows.concat import concat
from dgpuread.ops.rows.gather import slice_rows, take_listed
from dgpuread.ops.rows.partition import partition
from dgpuread.table.table import Table
from dgpuread.table.types import INTERVAL
from tests.support import FLAT_TYPES, assert_same, random_array

# test_quantiles.py has the others, which would keep these from being merged as states.
FUNCTIONS = ("sum", "mean", "min", "max", "count", "size", "var", "std", "nunique")
NAN = float("nan")
NUMBERS = [k for k in FLAT_TYPES if pa.types.is_integer(k) or pa.types.is_floating(k) or pa.types.is_decimal(k)]


def group_by(table, keys, aggregates, dropna=True):
    return GroupPlan(table.schema, keys, aggregates, dropna).apply(table)


def of_x(*functions):
    return [Aggregate(function, "x", function) for function in functions]


def in_one_call(plan, table):
    return plan.apply(table)


def in_a_tree(plan, table):
    plan, third = pickle.loads(pickle.dumps(plan)), table.num_rows // 3
    partials = [plan.partial(slice_rows(table, *rows)) for rows in [(0, third), (0, 0), (third, None)]]
    combined = plan.combine(concat(partials[:2]))
    assert [column.type for column in combined.column_data] == plan.partial_schema.types
    return plan.finish(concat([combined, partials[2]]))


@pytest.fixture(params=[in_one_call, in_a_tree])
def aggregated(request, device):
    """Returns a function that aggregates columns, either in one call or through a tree of partial results."""

    def run(columns, keys, aggregates, **options):
        table = Table.from_arrow(pa.table(columns), device)
        plan = GroupPlan(table.schema, keys, aggregates, **options)
        result = request.param(plan, table)
        assert result.device == device
        assert [column.type for column in result.column_data] == plan.schema.types
        return result.to_arrow()

    return run


def by_key(keys, values):
    """Returns the values of each key without the nulls, with the keys in order of first appearance."""
    groups = {}
    for key, value in zip(keys, values.to_pylist(), strict=True):
        groups.setdefault(key, []).extend([] if value is None else [value])
    return list(groups.values())


@pytest.mark.parametrize("dtype", [*NUMBERS, pa.bool_()], ids=str)
def test_sums_means_and_variances_equal_exact_arithmetic(aggregated, dtype):
    keys, values = np.arange(150) % 7, random_array(dtype, 150)
    has_sum = dtype not in (pa.int64(), pa.uint64())  # random values of these types overflow
    result = aggregated({"k": keys, "x": values}, ["k"], of_x(*["sum"] * has_sum, "mean", "var", "std"))
    for row, group in zip(result.to_pylist(), by_key(keys, values), strict=True):
        exact = [Fraction(value) for value in group]
        if pa.types.is_floating(dtype):
            assert row["sum"] == pytest.approx(float(sum(exact)))
        elif has_sum:
            assert Fraction(row["sum"]) == sum(exact)
        variance, tolerance = statistics.variance(exact), 1e-6 if result["var"].type == pa.float32() else 1e-12
        expected = [float(statistics.mean(exact)), float(variance), math.sqrt(variance)]
        assert [row["mean"], row["var"], row["std"]] == pytest.approx(expected, rel=tolerance)
        assert pa.types.is_floating(dtype) or row["mean"] == expected[0]


@pytest.mark.parametrize("dtype", [pa.decimal128(38, 18), pa.decimal256(76, 70)], ids=str)
def test_the_mean_of_equal_decimals_is_their_nearest_float(aggregated, dtype):
    values = [Decimal(cents) / 100 for cents in range(-123450, 123450, 4115)]
    result = aggregated({"k": [*range(len(values))] * 3, "x": pa.array(values * 3, dtype)}, ["k"], of_x("mean"))
    assert result["mean"].to_pylist() == list(map(float, values))


@pytest.mark.parametrize("dtype", [*FLAT_TYPES, pa.string_view(), pa.decimal32(5, 1)], ids=str)
def test_extremes_and_counts_take_any_flat_type(aggregated, dtype):
    keys, values = np.arange(90) % 30, random_array(dtype, 90, nulls=0.4)
    result = aggregated({"k": keys, "x": values}, ["k"], of_x("min", "max", "count", "size", "nunique"))
    expected = [
        (min(group, default=None), max(group, default=None), len(group), 3, len(set(group)))
        for group in by_key(keys, values)
    ]
    assert [tuple(row.values())[1:] for row in result.to_pylist()] == expected
    assert result["min"].type == dtype


@pytest.mark.parametrize("dropna", [True, False])
@pytest.mark.parametrize("dtype", [pa.int16(), pa.uint32(), pa.float32(), pa.float64()], ids=str)
def test_values_types_and_order_are_those_of_pandas(aggregated, dtype, dropna):
    columns = {
        "a": random_array(pa.bool_(), 200, seed=1),
        "b": pa.array(["x", None, "", "y", "x"] * 40),
        "x": random_array(dtype, 200),
    }
    frame = pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)
    expected = frame.groupby(["a", "b"], sort=False, dropna=dropna, as_index=False).x.agg(list(FUNCTIONS))
    expected = expected.astype(dict.fromkeys(["count", "size", "nunique"], "int64[pyarrow]"))
    result = aggregated(columns, ["a", "b"], of_x(*FUNCTIONS), dropna=dropna)
    pd.testing.assert_frame_equal(result.to_pandas(types_mapper=pd.ArrowDtype), expected, rtol=1e-4)


@pytest.mark.parametrize("groups", [1, 5, 200, 1500, 4200])
def test_sums_carry_between_words_with_any_number_of_groups(device, monkeypatch, groups):
    monkeypatch.setattr(aggregate_cpu, "ROWS_PER_CARRY", 500)
    rng = np.random.default_rng(groups)
    keys = rng.permutation(np.append(np.arange(groups), rng.integers(3, size=1200) % groups))
    numbers = rng.choice([-(2**64), -1, 1, 2**64 - 1, 2**63, 10**30], len(keys))
    values = pa.array([Decimal(number) for number in numbers], pa.decimal128(31, 0))
    result = group_by(Table.from_arrow(pa.table({"k": keys, "x": values}), device), ["k"], of_x("sum", "min", "size"))
    expected = [(sum(map(int, group)), min(group), len(group)) for group in by_key(keys, values)]
    assert [tuple(row.values())[1:] for row in result.to_arrow().to_pylist()] == expected


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [
        (pa.int64(), 2**63 - 1),
        (pa.int64(), -(2**63)),
        (pa.uint64(), 2**64 - 1),
        (pa.duration("ns"), 2**63 - 1),
        (pa.decimal128(38, 0), 10**38 - 1),
        (pa.decimal128(38, 0), 1 - 10**38),
        (pa.decimal256(76, 0), 10**76 - 1),
        (pa.decimal256(76, 0), 1 - 10**76),
    ],
    ids=str,
)
def test_a_sum_is_an_error_exactly_when_its_final_value_overflows(aggregated, dtype, limit):
    def reduce(numbers, function="sum"):
        column = aggregated({"x": pa.array(numbers, dtype)}, [], of_x(function))[0]
        return (column.cast(pa.int64()) if pa.types.is_duration(column.type) else column)[0].as_py()

    one = 1 if limit > 0 else -1
    assert reduce([limit - one, 0, one]) == limit
    if dtype != pa.uint64():  # every partial sum overflows
        assert reduce([limit - one] * 12 + [one - limit] * 11) == limit - one
    assert reduce([limit] * 12, "mean") == pytest.approx(limit)
    for numbers in [limit, 0, one], [limit] * 3, [limit] * 12:  # the longer ones would wrap to a valid value
        with pytest.raises(SchemaError, match="sum of column 'x' overflows"):
            reduce(numbers)


def test_float_sums_are_correctly_rounded(aggregated):
    rng = np.random.default_rng(0)
    groups = [
        [0.1, 0.2],
        [1e16, 1.0, -1e16],
        [2.0**53, 1.0, 2.0**-9],  # just above a tie
        [5e-324, 5e-324, 2e-308],
        [1.7e308, 1.7e308, -1.7e308],
        [-3e-200],
        *(list(scale * rng.uniform(1, 200, 40) * rng.choice([-1, 1], 40)) for scale in (1e-6, 1, 2.0**44, 1e250)),
    ]
    keys = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    result = aggregated({"k": keys, "x": np.concatenate(groups)}, ["k"], of_x("sum"))
    assert result["sum"].to_pylist() == [float(sum(map(Fraction, group))) for group in groups]


def test_a_mean_and_a_deviation_stay_finite_where_the_sum_and_the_variance_do_not(aggregated):
    values = [1.5e308, 1.7e308, 1.6e308]
    result = aggregated({"x": values}, [], of_x("sum", "var", "mean", "std")).to_pylist()
    assert list(result[0].values()) == pytest.approx([math.inf, math.inf, 1.6e308, 1e307])


@pytest.mark.parametrize("groups", [1, 9, 2500])
def test_no_aggregate_depends_on_the_order_of_the_rows_on_their_division_or_on_the_device(groups):
    rng = np.random.default_rng(groups)
    length = 300 + groups
    # The largest value grows by many levels from the first partial result to the last.
    floats = rng.standard_normal(length) * 10.0 ** np.sort(rng.uniform(-40, 40, length))
    decimals = pa.array([int(value * 1e30) for value in floats], pa.decimal256(76, 0))
    source = pa.table({"k": np.arange(length) % groups, "x": floats, "d": decimals})
    plan = GroupPlan(source.schema, ["k"], [*of_x("sum", "mean", "var", "std"), Aggregate("d", "d", "var")])
    on_cpu, on_gpu = (Table.from_arrow(source, device) for device in ("cpu", "gpu"))
    expected = plan.apply(on_cpu).to_arrow()
    assert in_a_tree(plan, on_cpu).to_arrow() == expected
    assert in_a_tree(plan, on_gpu).to_arrow() == expected
    assert plan.apply(take_listed(on_gpu, rng.permutation(length))).to_arrow().sort_by("k") == expected
    assert plan.partial(on_gpu).to_arrow() == plan.partial(on_cpu).to_arrow()


@pytest.mark.parametrize(
    "values",
    [
        pa.array([0.1] * 30),
        pa.array([1e200] * 30),
        pa.array([-1.7e308] * 30),
        pa.array(1e12 + np.random.default_rng(0).random(30)),
        pa.array(1e150 * (1 + 2.0**-52 * (np.arange(30) % 3))),
        pa.array(2.0**48 + np.arange(-15, 15)),  # on both sides of the edge of a level
        pa.array(2**62 + np.arange(30)),
        pa.array([2**63 + n for n in range(-15, 15)], pa.uint64()),
        pa.array([n - 10**37 for n in range(30)], pa.decimal128(38, 0)),
    ],
    ids=lambda values: str(values[0]),
)
def test_variance_keeps_its_digits_far_from_zero(aggregated, values):
    exact = list(map(Fraction, values.to_pylist()))
    result = aggregated({"x": values}, [], [*of_x("var"), Aggregate("all", "x", "var", 0)]).to_pylist()[0]
    expected = {"var": float(statistics.variance(exact)), "all": float(statistics.pvariance(exact))}
    assert result == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize("dtype", [pa.float16(), pa.float32(), pa.float64()], ids=str)
def test_aggregates_skip_nan_and_keep_infinities(aggregated, dtype):
    groups = [[NAN, 2, 1], [NAN, None, -NAN], [-math.inf, NAN], [2**-24], [math.inf, 1], [math.inf, -math.inf]]
    keys = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    values = pa.array([value for group in groups for value in group]).cast(dtype)
    result = aggregated({"k": keys, "x": values}, ["k"], of_x(*FUNCTIONS)).to_pydict()
    assert result["min"] == [1, None, -math.inf, 2**-24, 1, -math.inf]
    assert result["max"] == [2, None, -math.inf, 2**-24, math.inf, math.inf]
    assert str(result["sum"]) == str([3.0, 0.0, -math.inf, 2**-24, math.inf, NAN])
    assert str(result["mean"]) == str([1.5, None, -math.inf, 2**-24, math.inf, NAN])
    assert str(result["var"]) == str([0.5, None, None, None, NAN, NAN])
    assert result["count"] == result["nunique"] == [2, 0, 1, 1, 2, 2]
    assert result["size"] == list(map(len, groups))


@pytest.mark.parametrize(
    "encode", [pa.array, lambda values: pa.array(values).dictionary_encode()], ids=["plain", "coded"]
)
def test_a_nan_key_is_dropped_or_joins_the_null_group(aggregated, encode):
    columns, aggregates = {"x": encode([NAN, 1.0, None, NAN, 1.0, 2.0])}, of_x("size", "count")
    present = [{"x": 1, "size": 2, "count": 2}, {"x": 2, "size": 1, "count": 1}]
    assert aggregated(columns, ["x"], aggregates).to_pylist() == present
    missing = {"x": None, "size": 3, "count": 0}
    assert aggregated(columns, ["x"], aggregates, dropna=False).to_pylist() == [missing, *present]


def test_intervals_can_be_grouped_and_counted_but_have_no_extremes(aggregated):
    columns = {"x": INTERVAL.wrap_array(pa.array([b"a" * 12, b"b" * 12, b"a" * 12], pa.binary(12)))}
    assert aggregated(columns, ["x"], of_x("size"))["size"].to_pylist() == [2, 1]
    assert aggregated(columns, [], of_x("nunique"))["nunique"].to_pylist() == [2]
    with pytest.raises(UnsupportedError, match="column 'x' is an INTERVAL"):
        aggregated(columns, [], of_x("min"))


def test_the_mean_of_times_keeps_its_nanoseconds(aggregated):
    moment, dtype = 1_700_000_000_123_456_789, pa.timestamp("ns")
    columns = {"k": [0, 1] * 8, "x": pa.array([moment, -moment, moment + 3, -moment - 3] * 4, dtype)}
    assert aggregated(columns, ["k"], of_x("mean"))["mean"].cast(pa.int64()).to_pylist() == [moment + 1, -moment - 1]


@pytest.mark.parametrize("dtype", [pa.int64(), pa.float32(), pa.decimal128(30, 2), pa.null()], ids=str)
@pytest.mark.parametrize("rows", [0, 3])
def test_no_values_sum_to_zero_and_have_no_mean(aggregated, dtype, rows):
    columns = {"k": pa.array(["a"] * rows, pa.string()), "x": pa.nulls(rows, dtype)}
    expected = dict.fromkeys(FUNCTIONS) | {"sum": 0, "count": 0, "size": rows, "nunique": 0}
    assert aggregated(columns, [], of_x(*FUNCTIONS)).to_pylist() == [expected]
    assert aggregated(columns, ["k"], of_x(*FUNCTIONS)).to_pylist() == [{"k": "a", **expected}][:rows]
    assert aggregated(columns, ["x"], of_x(*FUNCTIONS)).num_rows == 0


def test_times_have_means_and_durations_have_sums(aggregated):
    columns = {str(k): pa.array([-10, None, 31], k) for k in (pa.date32(), pa.timestamp("ms", "UTC"), pa.duration("s"))}
    aggregates = [*(Aggregate(name, name, "mean") for name in columns), Aggregate("sum", "duration[s]", "sum")]
    expected = {name: pa.array([10], column.type) for name, column in columns.items()}
    assert_same(aggregated(columns, [], aggregates), pa.table({**expected, "sum": pa.array([21], pa.duration("s"))}))


def test_counts_see_nulls_in_dictionaries_and_nested_columns(aggregated):
    columns = {"d": pa.DictionaryArray.from_arrays([0, 1, 0, 2], ["a", None, "a"]), "x": [[1], None, None, []]}
    aggregates = [Aggregate("d", "d", "count"), Aggregate("u", "d", "nunique"), *of_x("count")]
    table = Table.from_arrow(pa.table(columns), "cpu")
    assert group_by(table, [], aggregates).to_arrow().to_pylist() == [{"d": 3, "u": 1, "count": 2}]
    columns["d"] = pa.DictionaryArray.from_arrays([0, None, 0, 1], ["a", "a"])
    assert aggregated(columns, [], aggregates).to_pylist() == [{"d": 3, "u": 1, "count": 2}]


def test_partial_results_can_be_shuffled_by_their_keys(device):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(9, size=300) for name in ("size", "x", "y")}
    table = Table.from_arrow(pa.table(columns), device)
    aggregates = [*of_x("nunique", "sum"), Aggregate("y", "y", "nunique"), Aggregate("n", None, "size")]
    plan = GroupPlan(table.schema, ["size"], aggregates)
    sent = [partition(plan.partial(slice_rows(table, start, start + 150)), plan.keys, 3) for start in (0, 150)]
    result = concat([plan.finish(concat(pieces)) for pieces in zip(*sent, strict=True)])
    expected = pa.table(columns).group_by("size")
    expected = expected.aggregate([("x", "count_distinct"), ("x", "sum"), ("y", "count_distinct"), ([], "count_all")])
    assert_same(result, expected.rename_columns(plan.schema.names), ordered=False)


@pytest.mark.parametrize(
    ("keys", "aggregate", "error", "message"),
    [
        (["nope"], Aggregate("n", None, "size"), SchemaError, "no column is named 'nope'"),
        (["items"], Aggregate("n", None, "size"), SchemaError, "cannot group by column 'items'"),
        ([], Aggregate("n", "items", "max"), SchemaError, "cannot take the max of column 'items'"),
        ([], Aggregate("n", "text", "sum"), SchemaError, "cannot take the sum of column 'text'"),
        (["text"], Aggregate("text", None, "size"), SchemaError, "2 columns are named 'text'"),
        ([], Aggregate("n", "text", "mode"), ValueError, "the functions are sum, mean"),
        ([], Aggregate("n", None, "sum"), ValueError, "needs a column"),
    ],
)
def test_a_plan_that_cannot_run_is_refused_without_data(keys, aggregate, error, message):
    with pytest.raises(error, match=message):
        GroupPlan(pa.schema({"text": pa.string(), "items": pa.list_(pa.int8())}), keys, [aggregate])


@pytest.mark.real_gpu
@pytest.mark.parametrize("groups", [1, 4, 100, 3000, 50_000, 3_000_000])
def test_many_threads_reach_the_answer_of_pyarrow(groups):
    rng = np.random.default_rng(0)
    length = max(500_000, 2 * groups)
    keys = rng.integers(groups, size=length) * (rng.random(length) < 0.8)
    values = pa.array(rng.integers(-(10**17), 10**17, length), mask=rng.random(length) < 0.1)
    table = Table.from_arrow(pa.table({"k": keys, "x": values.cast(pa.decimal128(25, 2))}), "cpu")
    aggregates = of_x("sum", "min", "max", "count", "size")
    expected = group_by(table, ["k"], aggregates).to_arrow()
    assert group_by(table.to_device("gpu"), ["k"], aggregates).to_arrow().equals(expected)
