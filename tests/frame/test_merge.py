"""Merges of frames: broadcast, shuffled, skewed, and with the small side's keys in the other's scan."""

import random

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread.execute import lower
from dgpuread.ops.join.plan import HOWS
from dgpuread.scan.scan import Scan
from tests.frame.helpers import assert_like_pandas, plan_of
from tests.support import FLAT_TYPES, NESTED_TYPES, assert_same, random_array, random_table, write_files


def frame_of(npartitions, device="cpu", **columns):
    return dgr.from_arrow(pa.table(columns), npartitions, device=device)


def in_one_table(left, right, **options):
    tables = (dgr.Table.from_arrow(frame.to_arrow(), "cpu") for frame in (left, right))
    return next(tables).merge(next(tables), **options).to_arrow()


@pytest.mark.parametrize("how", HOWS[:4])
@pytest.mark.parametrize("broadcast", [None, False])
def test_a_merge_gives_what_pandas_gives(df, pdf, how, broadcast):
    def merged(d, **options):
        shops = d[d.id < 9][["id", "shop", "item"]].assign(shop=lambda e: e.shop + 3)
        return d[["id", "shop", "qty"]].merge(shops, on="shop", how=how, suffixes=("", "_shop"), **options)

    assert_like_pandas(merged(df, broadcast=broadcast), merged(pdf), ordered=False)


@pytest.mark.parametrize("how", HOWS)
def test_any_keys_and_any_partitions_give_the_rows_of_one_table(tmp_path, device, how):
    for seed in range(12 if device == "cpu" else 3):
        rng = random.Random(f"{how}{seed}")
        pools = [random_array(dtype, 6, seed=seed) for dtype in rng.sample(FLAT_TYPES[:-1], rng.randint(1, 2))]
        sides = []
        for name in "ab":
            rows = rng.choice([0, 3, 30, 30])
            keys = {f"k{i}": pool.take(pa.array(rng.choices(range(6), k=rows), "int8")) for i, pool in enumerate(pools)}
            folder = write_files(
                pa.table({**keys, name: np.arange(rows)}), tmp_path / f"{name}{seed}", rng.randint(1, 4)
            )
            sides.append(dgr.read_parquet(folder, blocksize=1, device=device))
        options = {"how": how, "nulls_equal": rng.random() < 0.5}
        for broadcast in (True, False):
            result = sides[0].merge(sides[1], **options, broadcast=broadcast)
            assert result.npartitions == len(result.__dask_keys__())
            assert_same(result, in_one_table(*sides, **options), ordered=False)


@pytest.mark.parametrize(
    ("left", "right"),
    [("int32", "int64"), ("int16", "float64"), ("timestamp[ms]", "timestamp[us]"), ("uint64", "int8")],
)
def test_keys_of_different_types_meet_across_a_shuffle(device, left, right):
    values = pa.array(range(50)).cast(left)
    a, b = frame_of(3, device, k=values), frame_of(4, device, j=values.cast(right))
    assert len(a.merge(b, left_on="k", right_on="j", broadcast=False)) == 50


def test_payloads_of_any_type_survive_a_shuffle(device):
    table = random_table(FLAT_TYPES + NESTED_TYPES, 20).append_column("k", pa.array(range(20)))
    result = dgr.from_arrow(table, 2, device=device).merge(pa.table({"k": range(20)}), broadcast=False)
    assert_same(result.sort_values("k"), table)


def test_no_row_is_lost_among_more_than_128_partitions():
    a, b = frame_of(131, k=np.arange(2000), a=np.arange(2000)), frame_of(2, k=np.arange(1000, 3000))
    result = a.merge(b, how="outer", broadcast=False)
    assert result.npartitions == 131
    table = result.to_arrow().sort_by("k")
    assert table.to_pydict() == {"k": list(range(3000)), "a": [*range(2000), *[None] * 1000]}


@pytest.mark.parametrize("how", ["left", "outer", "leftanti", "leftsemi"])
def test_a_small_side_that_is_kept_is_broadcast_and_each_of_its_rows_comes_once(device, how):
    small, large = frame_of(2, device, k=[1, 2, 7, 7, None]), frame_of(5, device, k=[1, 3] * 20, b=range(40))
    result = small.merge(large, how=how)
    assert "broadcast left" in plan_of(result)
    assert_same(result, in_one_table(small, large, how=how), ordered=False)


def test_footer_sizes_choose_the_strategy_and_broadcast_overrides_them(cpu_df):
    def strategy(**options):
        return plan_of(cpu_df[["id", "qty"]].merge(cpu_df[["id", "item", "day"]], **options)).splitlines()[0]

    assert "broadcast left" in strategy()
    assert "shuffle" in strategy(broadcast=False)
    with dask.config.set({"dgpuread.device-memory": "10KiB"}):
        assert "shuffle" in strategy()
        assert "broadcast left" in strategy(broadcast=True)


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("hot", [7, None])
@pytest.mark.parametrize("skewed", ["left", "right"])
def test_a_key_with_half_the_rows_is_spread_over_the_partitions(how, hot, skewed):
    rows = 4000
    lopsided = frame_of(8, k=[hot if i % 2 else i for i in range(rows)], a=range(rows))
    even = frame_of(8, k=[None, *range(7, rows + 7)], b=range(rows + 1))
    left, right = (lopsided, even) if skewed == "left" else (even, lopsided)
    options = {"how": how, "nulls_equal": how in ("inner", "leftsemi")}
    result = left.merge(right, **options, broadcast=False).persist()
    assert_same(result, in_one_table(left, right, **options), ordered=False)
    assert max(len(part.compute()) for part in result.partitions) < rows / 4


def test_a_key_may_be_hot_on_both_sides(device):
    a, b = (frame_of(2, device, k=[0, 0, 0, 1] * 50 + [n], **{name: range(201)}) for n, name in ((2, "a"), (3, "b")))
    counts = a.merge(b, how="outer", broadcast=False).groupby("k", sort=True).size()
    assert counts.to_arrow()["size"].to_pylist() == [150 * 150, 50 * 50, 1, 1]


@pytest.mark.parametrize("how", ["inner", "leftsemi", "right"])
@pytest.mark.parametrize("broadcast", [None, False])
def test_the_small_sides_keys_prune_the_other_sides_scan(df, tmp_path, device, how, broadcast):
    wanted = dgr.read_parquet(write_files(pa.table({"key": [70, 75]}), tmp_path, 1), device=device)
    renamed = df.rename(columns={"id": "number"})
    result = renamed.merge(wanted, how, left_on="number", right_on="key", broadcast=broadcast)
    assert "[id] passes the range and Bloom filter of [key]" in plan_of(result)
    table = result.compute()
    assert sorted(table["number"].to_arrow().to_pylist()) == [70, 75]
    assert table.scan_stats.row_groups_skipped == 3


@pytest.mark.parametrize(
    ("keys", "options", "parts"),
    [
        ([0, 9999], {}, ["Bloom"]),
        (range(100), {}, [">="]),
        (range(0, 10_000, 100), {}, []),
        (range(0, 10_000, 100), {"steps": 2}, [">=", "Bloom"]),
    ],
)
def test_a_scan_that_is_probed_at_once_gets_only_what_may_skip_pages(tmp_path, monkeypatch, keys, options, parts):
    predicates, read_piece = [], lower.read_piece
    monkeypatch.setattr(lower, "read_piece", lambda *call: predicates.append(str(call[2])) or read_piece(*call))
    large = dgr.read_parquet(write_files(pa.table({"k": range(10_000)}), tmp_path, 2), device="cpu", **options)
    assert len(large.merge(pa.table({"k": keys}))) == len(keys)
    assert [part for part in (">=", "Bloom") if part in predicates[0]] == parts


@pytest.mark.parametrize(
    ("key", "small_rows", "options", "waits"),
    [
        ("sorted", 100, {}, True),
        ("sorted", 20_000, {}, False),
        ("scattered", 100, {}, False),
        ("scattered", 1, {}, True),
        ("scattered", 100, {"steps": 2}, True),
        ("scattered", 100, {"blocksize": None}, True),
    ],
)
def test_a_scan_of_one_piece_waits_only_for_keys_that_may_spare_it_reading(tmp_path, key, small_rows, options, waits):
    rows = np.arange(50_000)
    files = write_files(pa.table({"sorted": rows, "scattered": rows * 7919 % len(rows)}), tmp_path, 4)
    result = dgr.read_parquet(files, device="cpu", **options).merge(pa.table({key: rows[:small_rows]}))
    reads = [task for name, task in result.__dask_graph__().items() if name[0].startswith("read-parquet")]
    assert {bool(task.dependencies) for task in reads} == {waits}
    assert sorted(result[key].to_arrow().to_pylist()) == list(range(small_rows))


@pytest.mark.parametrize("how", ["left", "outer", "leftanti"])
def test_no_keys_filter_a_side_whose_unmatched_rows_are_kept(cpu_df, how):
    result = cpu_df.merge(pd.DataFrame({"id": [70]}), how)
    assert "Bloom" not in plan_of(result)
    assert len(result) == 240 - (how == "leftanti")


@pytest.mark.parametrize("how", ["left", "right", "outer"])
@pytest.mark.parametrize("broadcast", [True, False])
def test_scan_stats_count_each_side_once(cpu_df, how, broadcast):
    left, right = cpu_df[["id", "qty"]].persist(), cpu_df[["id", "item", "day"]].persist()
    result = left.merge(right, how, broadcast=broadcast).groupby("item").qty.sum(split_out=2).sort_values("qty")
    assert result.compute().scan_stats == left.compute().scan_stats + right.compute().scan_stats


SELF_USES = {
    "a self-join": lambda df: df.merge(df, on="id"),
    "a shuffled self-join": lambda df: df.merge(df, on="id", npartitions=3),
    "a concat": lambda df: dgr.concat([df, df, df]),
    "a shared groupby": lambda df: (sums := df.groupby("qty").id.sum(split_out=2).reset_index()).merge(sums, on="id"),
    "one side of two joins": lambda df: dgr.concat([df.merge(df.assign(n=n), on="id") for n in (1, 2)]),
}


@pytest.mark.parametrize("use", SELF_USES)
@pytest.mark.parametrize("options", [{}, {"blocksize": None}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("is_persisted", [False, True])
def test_scan_stats_count_each_read_once_however_often_it_is_used(tmp_path, monkeypatch, use, options, is_persisted):
    reads, read = [], Scan.read

    def counted(*arguments):
        reads.append(table := (yield from read(*arguments)))
        return table

    monkeypatch.setattr(Scan, "read", counted)
    files = write_files(pa.table({"id": range(90), "qty": [1, 2, 3] * 30}), tmp_path, 3)
    df = dgr.read_parquet(files, device="cpu", **options)
    found = SELF_USES[use](df.persist() if is_persisted else df).compute().scan_stats
    assert found.row_groups_read == sum(table.scan_stats.row_groups_read for table in reads) > 0


def test_results_that_are_computed_together_each_report_the_scan_that_they_share(cpu_df):
    stored = cpu_df.persist()
    rows, pairs = dask.compute(stored, stored.merge(stored, on="id"))
    assert rows.scan_stats == pairs.scan_stats == cpu_df.compute().scan_stats


def test_an_output_larger_than_the_gpu_is_reduced_in_morsels(memory_limit):
    frame = frame_of(1, "gpu", k=np.zeros(400, "int64"), x=np.arange(400))
    memory_limit(1 << 20)
    pairs = frame.merge(frame, on="k")
    assert pairs.x_x.sum().compute() == 400 * sum(range(400))
    assert pairs.to_arrow().num_rows == 400 * 400
    with pytest.raises(dgr.OutOfMemoryError):
        pairs.compute()
