"""Joins of tables, against pandas."""

import datetime
import decimal
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dgpuread as dgr
from dgpuread.expr.expressions import conjuncts
from dgpuread.ops.evaluate.evaluate import evaluate
from dgpuread.ops.join import multimap
from dgpuread.ops.join.join import BuiltSide, iter_merge, merge
from dgpuread.ops.join.plan import HOWS, other_side, plan_join
from dgpuread.ops.join.runtime_filter import key_filter
from dgpuread.ops.join.shuffle import hot_keys, partition_side, split_hot
from dgpuread.ops.rows.concat import concat
from dgpuread.ops.rows.gather import slice_rows
from dgpuread.ops.rows.mask import filter_rows
from tests.support import FLAT_TYPES, NESTED_TYPES, assert_same, random_array, random_table


def table(device, **columns):
    return dgr.Table.from_arrow(pa.table(columns), device)


def numbered(device, name, **keys):
    return table(device, **keys, **{name: np.arange(len(next(iter(keys.values()))))})


def row_pairs(result, ordered=False):
    """Returns the numbers of the left and right rows, "a" and "b", behind each row of a result, or -1 for none."""
    result = result.to_arrow()
    sides = [result[name].fill_null(-1).to_pylist() for name in "ab" if name in result.column_names]
    pairs = list(zip(*sides, strict=True))
    return pairs if ordered else sorted(pairs)


def pandas_pairs(left, right, how, nulls_equal):
    """Returns pandas' `row_pairs` for keys that are given as arrays of numbers, with -1 for null."""

    def frame(keys, name, sign):
        rows = np.arange(len(keys[0]))
        columns = {
            i: np.where((key < 0) & (not nulls_equal), 10**6 + sign * (rows + 1), key) for i, key in enumerate(keys)
        }
        return pd.DataFrame({**columns, name: rows})

    left, right = frame(left, "a", 1), frame(right, "b", -1)
    if how in ("leftsemi", "leftanti"):
        return [(a,) for a in left.a[left.a.isin(left.merge(right).a) == (how == "leftsemi")]]
    return sorted(map(tuple, left.merge(right, how=how)[["a", "b"]].fillna(-1).astype(int).to_numpy().tolist()))


def distinct_values(dtype):
    values = random_array(dtype, 12, nulls=0)
    seen = list(map(repr, values.to_pylist()))
    return values.take(
        [i for i, value in enumerate(seen) if seen.index(value) == i and value != "None"] or pa.array([], pa.int8())
    )


def broadcast(left, right, plan, side, count):
    built, probe = (left, right) if side == "left" else (right, left)
    built, step = BuiltSide(built, plan, side), len(probe) // count + 1
    probes = [slice_rows(probe, i * step, (i + 1) * step) for i in range(count)]
    rest = [built.rest([built.matched_rows(probe) for probe in probes])] if plan.keeps(side) else []
    return concat([*(morsel for probe in probes for morsel in built.morsels(probe)), *rest])


def shuffled(left, right, plan, count):
    buckets = zip(partition_side(left, plan, "left", count), partition_side(right, plan, "right", count), strict=True)
    return concat([merge(a, b, plan) for a, b in buckets])


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.unsanitized
def test_any_keys_join_as_in_pandas_however_the_work_is_divided(device, how):
    @settings(derandomize=True, database=None, deadline=None, max_examples=15)
    @given(st.randoms(use_true_random=True))
    def check(random):
        values = [distinct_values(dtype) for dtype in random.sample(FLAT_TYPES, random.randint(1, 3))]
        nulls_equal, count, sides, numbers = random.random() < 0.5, random.randint(1, 3), [], []
        for name in "ab":
            rows, low = random.choice([0, 1, 9, 9, 40, 40]), random.choice([-1, 0])
            pools = [range(low if len(v) else -1, min(len(v), 9 // len(values))) for v in values]
            numbers.append([np.array(random.choices(pool, k=rows), int) for pool in pools])
            keys = {f"k{i}": values[i].take(pa.array(n, mask=n < 0)) for i, n in enumerate(numbers[-1])}
            sides.append(numbered(device, name, **keys))
        plan = plan_join(sides[0].schema, sides[1].schema, how, nulls_equal=nulls_equal)
        expected, whole = pandas_pairs(*numbers, how, nulls_equal), merge(*sides, plan)
        assert row_pairs(whole) == expected
        for result in (shuffled(*sides, plan, count), *(broadcast(*sides, plan, s, count) for s in ("left", "right"))):
            assert_same(result, whole.to_arrow(), ordered=False)

    check()


@pytest.mark.parametrize("how", HOWS[:4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on": "k"},
        {"on": ["j", "k"], "suffixes": (None, "_right")},
        {"left_on": "k", "right_on": "j"},
        {"left_on": ["k", "a"], "right_on": ["k", "b"]},
    ],
    ids=str,
)
def test_three_rows_a_side_give_pandas_columns_and_values(device, how, options):
    left = table(device, a=[1, 2, 3], k=[1, 2, None], j=[5, 2, 7], v=["p", "q", None])
    right = table(device, v=["p", "y", None], j=[5, 1, 7], k=[1, 4, None], b=[1, 9, 3])
    expected = pa.Table.from_pandas(left.to_pandas().merge(right.to_pandas(), how, **options), preserve_index=False)
    assert_same(left.merge(right, how, **options), expected, ordered=False)


def test_payloads_of_every_type_are_carried_and_null_where_nothing_matched(device):
    payload = random_table([*FLAT_TYPES, *NESTED_TYPES], 6)
    left = dgr.Table.from_arrow(payload.append_column("k", [[0, 1, 1, 2, 3, 4]]), device)
    for keys, rows in [([1, 9, 3], [1, 2, None, 4, 0, 3, 5]), ([9] * 7, [*[None] * 7, *range(6)])]:
        result = left.merge(table(device, k=keys), "outer").select(payload.column_names)
        assert_same(result, payload.take(rows), ordered=False)


@pytest.mark.parametrize("build", ["left", "right"])
@pytest.mark.parametrize("how", HOWS)
def test_rows_follow_the_probe_and_then_the_built_side_whatever_the_morsels(device, how, build):
    keys = {"left": [3, 1, 9, 3, 1, 8, 3], "right": [1, 7, 3, 1, 6, 3, 3, 1]}
    left, right = numbered(device, "a", k=keys["left"]), numbered(device, "b", k=keys["right"])
    plan = plan_join(left.schema, right.schema, how)
    expected = pandas_pairs([np.array(keys["left"])], [np.array(keys["right"])], how, True)
    if not plan.filters_left:
        probe, built = (1, 0) if build == "left" else (0, 1)
        expected.sort(key=lambda pair: (pair[probe] < 0, pair[probe], pair[built]))
    assert row_pairs(merge(left, right, plan, build), ordered=True) == expected
    assert row_pairs(concat(list(iter_merge(left, right, plan, 200, build))), ordered=True) == expected


@pytest.mark.parametrize("right_keys", [[None, np.nan, 1.0], [None, None, 1]], ids=["floats", "integers"])
def test_a_nan_key_is_missing_and_keeps_its_stored_value(device, right_keys):
    left, right = numbered(device, "a", k=[np.nan, None, 1.0]), numbered(device, "b", k=right_keys)
    plan = plan_join(left.schema, right.schema)
    assert row_pairs(shuffled(left, right, plan, 5)) == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 2)]
    assert str(merge(left, right, plan, "right")["k"].to_arrow().to_pylist()) == "[nan, nan, None, None, 1.0]"
    assert row_pairs(left.merge(right, nulls_equal=False)) == [(2, 2)]


def stamps(values, unit, zone=None):
    return pa.array(values, pa.timestamp(unit, zone))


def coded(codes, entries):
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), entries)


# In each case the first two rows of the sides match crosswise. The third rows look alike, but must not match.
UNLIKE_KEYS = {
    "int32, int64": (pa.array([1, -2, 5], pa.int32()), [-2, 1, 2**32 + 5]),
    "int8, uint8": (pa.array([1, 2, -1], pa.int8()), pa.array([2, 1, 255], pa.uint8())),
    "int64, uint64": ([2**63 - 1, None, -1], pa.array([None, 2**63 - 1, 2**64 - 1], pa.uint64())),
    "int16, float32": (pa.array([0, 3, 4], pa.int16()), pa.array([3, -0.0, 4.5], pa.float32())),
    "int64, float64": ([-(2**63), 0, 2**53 + 1], [-0.0, -(2.0**63), 2.0**53]),
    "uint64, float32": (pa.array([2**63, 7, 2**64 - 1], pa.uint64()), pa.array([7, 2.0**63, 2.0**64], pa.float32())),
    "float32, float64": (pa.array([np.nan, 0.0, 0.1], pa.float32()), [-0.0, -np.nan, 0.1]),
    "two zones": (stamps([1, 2, 3], "ms", "UTC"), stamps([2, 1, 4], "ms", "Asia/Tokyo")),
    "date, timestamp": ([datetime.date(1970, 1, d) for d in (1, 2, 3)], stamps([86_400, 0, 2 * 86_400 + 1], "s")),
    "two scales": (
        [decimal.Decimal(d) for d in ("1.5", "-2.0", "0.3")],
        [decimal.Decimal(d) for d in ("-2", "1.50", "0.31")],
    ),
    "decimal, int": ([decimal.Decimal(d) for d in ("1.0", "-2.0", "3.5")], [-2, 1, 3]),
    "two dictionaries": (coded([0, 1, 2], ["a", "b", "c"]), coded([0, 3, 2], ["b", "a", "d", "a"])),
    "dictionary, large string": (coded([0, None, 1], ["a", "c"]), pa.array([None, "a", "d"], pa.large_string())),
    "dictionary, int": (coded([1, 0, 2], pa.array([2, 1, 3], pa.int32())), [2, 1, 0]),
    "binaries": (pa.array([b"ab", b"cd", b"e\0"], pa.binary(2)), [b"cd", b"ab", b"e"]),
    "seconds, nanoseconds": (stamps([-1, 5, 253_402_300_799], "s"), stamps([5 * 10**9, -(10**9), 5 * 10**9 + 1], "ns")),
}


@pytest.mark.parametrize("name", UNLIKE_KEYS)
def test_keys_of_different_types_match_exactly_by_value(device, name):
    for keys in itertools.permutations(UNLIKE_KEYS[name]):
        left, right = numbered(device, "a", x=keys[0]), numbered(device, "b", y=keys[1])
        plan = plan_join(left.schema, right.schema, left_on="x", right_on="y")
        assert row_pairs(merge(left, right, plan)) == [(0, 1), (1, 0)]
        here = partition_side(left, plan, "left", 5)
        there = partition_side(right.to_device("cpu"), plan, "right", 5)
        assert row_pairs(concat([merge(a, b, plan) for a, b in zip(here, there, strict=True)])) == [(0, 1), (1, 0)]
        kept = filter_rows(left, evaluate(left, [key_filter(right, plan, "right")])[0])
        assert kept["a"].to_arrow().to_pylist()[:2] == [0, 1]


@pytest.mark.parametrize(
    ("how", "dtype"), [("inner", "int32"), ("left", "int32"), ("right", "uint32"), ("outer", "int64")]
)
@pytest.mark.parametrize("padding", [0, 20])
def test_a_shared_key_has_the_type_of_the_sides_whose_rows_it_shows(device, how, dtype, padding):
    left = table(device, k=pa.array([1] + [-1] * (padding + 1), pa.int32()))
    right = table(device, k=pa.array([1] + [2**31] * 9, pa.uint32()))
    keys = [1] + [-1] * (padding + 1) * (how in ("left", "outer")) + [2**31] * 9 * (how in ("right", "outer"))
    assert_same(left.merge(right, how), pa.table({"k": pa.array(keys, dtype)}), ordered=False)


def test_columns_become_nullable_only_where_the_join_can_add_nulls():
    left, right = (pa.schema([pa.field(name, pa.int8(), nullable=False) for name in names]) for names in ("ka", "kb"))
    nullable = {how: [f.name for f in plan_join(left, right, how).schema if f.nullable] for how in HOWS[:4]}
    assert nullable == {"inner": [], "left": ["b"], "right": ["a"], "outer": ["a", "b"]}


def test_a_plan_cut_to_some_outputs_reads_only_what_they_need(device):
    left, right = table(device, k=[1, 2], v=[3, 4], a=[0, 0]), table(device, k=[2, 2], v=[5, 6])
    plan = plan_join(left.schema, right.schema, on="k").select(["v_y"])
    assert (plan.needs("left"), plan.needs("right")) == (["k"], ["k", "v"])
    assert_same(merge(left.select(["k"]), right, plan), pa.table({"v_y": [5, 6]}), ordered=False)
    assert len(merge(left, right, plan.select([]))) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"on": "k", "how": "sideways"}, ValueError, "how must be one of"),
        ({"on": "missing"}, dgr.SchemaError, "no column is named 'missing'"),
        ({"on": "k", "left_on": "k"}, ValueError, "either on="),
        ({"left_on": "k"}, ValueError, "together"),
        ({"left_on": ["k", "s"], "right_on": "k"}, ValueError, "equally many"),
        ({"on": []}, ValueError, "one or more keys"),
        ({"on": 0}, TypeError, "name"),
        ({"left_on": "k", "right_on": "s"}, dgr.SchemaError, r"cannot merge 'k' \(int64\) with 's' \(string\)"),
        ({"on": "nested"}, dgr.SchemaError, "cannot be nested"),
        ({"on": "k", "suffixes": ("", None)}, dgr.SchemaError, "several columns named"),
        ({"on": "k", "suffixes": "xy"}, ValueError, "a pair"),
    ],
)
def test_bad_arguments_are_explained(options, error, message):
    both = table("cpu", k=[1], s=["a"], nested=[[1]])
    with pytest.raises(error, match=message):
        both.merge(both, **options)


def test_sides_must_be_tables_with_a_column_in_common():
    with pytest.raises(dgr.SchemaError, match="share no column"):
        table("cpu", a=[1]).merge(table("cpu", b=[1]))
    with pytest.raises(TypeError, match="from_arrow"):
        table("cpu", a=[1]).merge(pa.table({"a": [1]}))


def test_billions_of_pairs_are_refused_whole_and_given_in_morsels(device):
    both = table(device, k=np.zeros(65_567, np.int8), v=pa.nulls(65_567, pa.binary(256)))
    with pytest.raises(dgr.OutOfMemoryError, match=r"4,299,031,489 rows.*iter_merge"):
        both.merge(both, on="k")
    assert 500_000 < next(both.iter_merge(both, on="k", piece_size="1MB")).nbytes <= 1_000_000


@pytest.mark.parametrize("how", HOWS)
def test_morsels_add_up_to_the_whole(device, how):
    left, right = numbered(device, "a", k=np.arange(60) % 20), numbered(device, "b", k=np.arange(200) % 15 + 9)
    morsels = list(left.iter_merge(right, how, piece_size=500))
    assert len(morsels) > 1
    assert row_pairs(concat(morsels)) == row_pairs(left.merge(right, how))


@pytest.mark.parametrize("repeats", [1, 2])
def test_morsels_stay_within_the_memory_budget_when_the_matching_rows_are_the_long_ones(memory_limit, repeats):
    left = table("gpu", k=[0] * repeats + list(range(1, 99)), text=["x" * 20_000] * repeats + [""] * 98)
    right = table("gpu", k=[0] * 100 + [1] * 20)
    memory_limit(300_000)
    with pytest.raises(dgr.OutOfMemoryError):
        left.merge(right)
    lengths = [len(text) for morsel in left.iter_merge(right) for text in morsel["text"].to_arrow().to_pylist()]
    assert lengths == [20_000] * 100 * repeats + [0] * 20


def test_sides_too_long_for_one_multimap_are_joined_in_buckets(device, monkeypatch):
    monkeypatch.setattr(multimap, "MAX_ROWS", 50)
    left, right = numbered(device, "a", k=np.arange(120)), numbered(device, "b", k=np.arange(1, 131))
    assert row_pairs(left.merge(right, "left")) == [(a, a - 1) for a in range(120)]


@pytest.mark.unsanitized
def test_no_row_is_lost_among_many_partitions(device):
    left, right = numbered(device, "a", k=np.arange(400, dtype=np.int32)), numbered(device, "b", k=np.arange(400))
    plan = plan_join(left.schema, right.schema)
    assert row_pairs(shuffled(left, right, plan, 131)) == [(row, row) for row in range(400)]


@pytest.mark.parametrize(("how", "skewed"), [*((how, "left") for how in HOWS), *((how, "right") for how in HOWS[:4])])
@pytest.mark.parametrize("nulls_equal", [True, False])
def test_hot_keys_are_kept_out_of_the_shuffle_and_joined_in_place(device, how, skewed, nulls_equal):
    keys = {skewed: [7] * 40 + [None] * 20 + [8] * 20 + list(range(20, 40)), other_side(skewed): [7, 7, None, 25, 99]}
    sides = {side: numbered(device, name, k=keys[side]) for side, name in (("left", "a"), ("right", "b"))}
    plan = plan_join(sides["left"].schema, sides["right"].schema, how, nulls_equal=nulls_equal)
    hot = hot_keys(sides[skewed], plan, skewed, 0.1)
    assert set(hot["k"].to_arrow().to_pylist()) == {7, 8, None}
    parts = {side: split_hot(sides[side], plan, side, hot, skewed) for side in sides}
    assert len(parts[skewed][0]) == 20
    built = BuiltSide(parts[other_side(skewed)][1], plan, other_side(skewed))
    result = concat([shuffled(parts["left"][0], parts["right"][0], plan, 2), *built.morsels(parts[skewed][1])])
    assert row_pairs(result) == row_pairs(merge(sides["left"], sides["right"], plan))


def test_a_sample_finds_a_key_that_holds_half_the_rows_and_none_in_even_data(device):
    rows = np.arange(20_000)
    even, skewed = table(device, k=rows), table(device, k=np.where(rows % 2, rows, -5))
    plan = plan_join(even.schema, even.schema)
    assert hot_keys(skewed, plan, "left", 0.1)["k"].to_arrow().to_pylist() == [-5]
    cold, hot = split_hot(even, plan, "left", hot_keys(even, plan, "left", 0.1), "left")
    assert (len(cold), len(hot)) == (20_000, 0)


@pytest.mark.parametrize("nulls_equal", [True, False])
@pytest.mark.parametrize("keys", [[100, 1500, 700, None], [100], [None], []], ids=str)
def test_a_key_filter_drops_no_row_that_matches_and_most_that_do_not(device, keys, nulls_equal):
    built, probe = table(device, k=pa.array(keys, pa.int32())), numbered(device, "a", k=[*range(2000), None])
    plan = plan_join(probe.schema, built.schema, nulls_equal=nulls_equal)
    condition = key_filter(built, plan, "right")
    kept = filter_rows(probe, evaluate(probe, [condition])[0])
    assert row_pairs(merge(kept, built, plan)) == row_pairs(merge(probe, built, plan))
    assert len(kept) < 20
    assert "Bloom filter" in str(conjuncts(condition)[-1])


def periods(freq, *ordinals):
    return pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array)


def test_periods_match_only_periods_of_their_frequency(device):
    probe, built = numbered(device, "a", k=periods("M", 599, 600)), table(device, k=periods("M", 600))
    plan = plan_join(probe.schema, built.schema)
    kept = filter_rows(probe, evaluate(probe, [key_filter(built, plan, "right")])[0])
    assert merge(kept, built, plan)["a"].tolist() == [1]
    for other in (periods("D", 600), [600]):
        with pytest.raises(dgr.SchemaError, match="convert one of them"):
            probe.merge(table(device, k=other))


def test_there_is_no_key_filter_for_a_side_whose_unmatched_rows_count():
    both = table("cpu", k=[1])
    plans = [plan_join(both.schema, both.schema, how) for how in HOWS]
    assert [plan.how for plan in plans if key_filter(both, plan, "right") is None] == ["left", "outer", "leftanti"]
    assert [plan.how for plan in plans if key_filter(both, plan, "left") is None] == ["right", "outer"]
