"""Pages that are legal, or that real writers make, and that readers have got wrong."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from dgpuread.parquet.format import Codec, Encoding, PageType, Physical
from tests.format import encoders
from tests.format.checks import assert_holds, read
from tests.format.compact import I64
from tests.format.encoders import packed_run, plain, plain_strings, repeated_run
from tests.format.writer import (
    OPTIONAL,
    Chunk,
    Page,
    compress,
    data_page,
    dictionary_page,
    leaf,
    list_of,
    one_column,
    page_of,
    parquet_file,
    written,
)
from tests.support import assert_same, random_table

NUMBERS = leaf("x", repetition=OPTIONAL)
STRINGS = leaf("x", Physical.BYTE_ARRAY, OPTIONAL)
versions = pytest.mark.parametrize("version", [1, 2])


def codes_page(codes, width, **options):
    return page_of(codes, lambda kept: bytes([width]) + packed_run(kept, width), Encoding.RLE_DICTIONARY, **options)


@pytest.mark.parametrize("codec", [Codec.SNAPPY, Codec.ZSTD, Codec.GZIP, Codec.LZ4_RAW, Codec.BROTLI])
def test_each_v2_page_says_whether_it_is_compressed(device, codec):
    parts = [[7] * 50, [1, None, 2], [8] * 60, [3]]
    flags = [True, False, None, False]
    pages = [page_of(part, version=2, compressed=flag) for part, flag in zip(parts, flags, strict=True)]
    assert_holds(one_column(NUMBERS, *pages, codec=codec), device, [value for part in parts for value in part])


def test_early_arrow_compressed_the_v2_pages_that_it_marked_as_not(device):
    page = page_of([7] * 50, version=2, compressed=False)
    page.stored = compress(page.body, Codec.SNAPPY)
    file = one_column(NUMBERS, page, codec=Codec.SNAPPY, footer={6: "parquet-cpp version 1.5.1-SNAPSHOT"})
    assert_holds(file, device, [7] * 50)


@pytest.mark.parametrize("codec", [Codec.UNCOMPRESSED, Codec.SNAPPY, Codec.ZSTD])
@pytest.mark.parametrize("stored", [b"", None], ids=["no bytes", "an empty stream"])
def test_an_all_null_v2_page_needs_no_values(device, codec, stored):
    nulls = page_of([None] * 9, version=2)
    nulls.stored = stored
    assert_holds(one_column(NUMBERS, nulls, page_of([5], version=2), codec=codec), device, [None] * 9 + [5])


@pytest.mark.parametrize("codec", [Codec.UNCOMPRESSED, Codec.SNAPPY])
@pytest.mark.parametrize("column", [NUMBERS, STRINGS], ids=["numbers", "strings"])
def test_a_dictionary_may_be_empty(device, column, codec):
    file = one_column(column, dictionary_page(b"", 0), codes_page([None] * 3, 0), codec=codec)
    assert_holds(file, device, [None] * 3)


def test_a_row_group_of_no_rows_may_lie_at_offset_0(device):
    empty = (0, Chunk([], metadata={9: I64(0)}))
    assert_holds(parquet_file([NUMBERS], empty, (2, Chunk([page_of([1, None])])), empty), device, [1, None])
    assert_holds(parquet_file([NUMBERS], empty), device, [])
    assert_holds(parquet_file([NUMBERS]), device, [])


@versions
def test_pages_of_no_values_and_index_pages_are_passed_over(device, version):
    empty, index = page_of([], version=version), Page({1: PageType.INDEX_PAGE, 6: {}}, b"index")
    file = one_column(NUMBERS, empty, page_of([1], version=version), index, empty, page_of([2], version=version))
    assert_holds(file, device, [1, 2])


def test_a_page_header_may_be_long_and_have_unknown_fields(device):
    page = page_of([b"a", None], plain_strings)
    page.header[5][5] = {5: b"z" * 70_000, 6: b"a" * 70_000}
    page.header[40] = [{1: [True, False], 2: {3: "new"}}] * 20
    assert_holds(one_column(STRINGS, page, page), device, [b"a", None] * 2)


@pytest.mark.parametrize("offset", [I64(0), None])
def test_a_dictionary_page_is_found_without_its_offset(device, offset):
    pages = dictionary_page(plain([10, 20]), 2), codes_page([1, None, 0], 1)
    assert_holds(one_column(NUMBERS, *pages, metadata={9: I64(4), 11: offset}), device, [20, None, 10])


def test_old_parquet_mr_leaves_the_dictionary_header_out_of_a_chunks_size(device):
    pages = dictionary_page(plain([10, 20]), 2), codes_page([1, 0], 1)
    size = len(pages[0].body) + len(pages[1].encode(Codec.UNCOMPRESSED))
    row_group = (2, Chunk(pages, metadata={7: I64(size)}))
    file = parquet_file([NUMBERS], row_group, row_group, footer={6: "parquet-mr version 1.2.8 (build 1)"})
    assert_holds(file, device, [20, 10] * 2)


@versions
def test_a_chunk_may_change_its_encoding_from_page_to_page(device, version):
    pages = [
        dictionary_page(plain_strings([b"a", b"bc"]), 2),
        codes_page([1, None, 0], 1, version=version),
        page_of([b"def", None], plain_strings, version=version),
        page_of([b"gh", b"gi"], encoders.delta_strings, Encoding.DELTA_BYTE_ARRAY, version=version),
        codes_page([1], 1, version=version),
        page_of([None, b"j"], encoders.delta_lengths, Encoding.DELTA_LENGTH_BYTE_ARRAY, version=3 - version),
    ]
    expected = [b"bc", None, b"a", b"def", None, b"gh", b"gi", b"bc", None, b"j"]
    assert_holds(one_column(STRINGS, *pages, codec=Codec.SNAPPY), device, expected)


def test_every_chunk_has_its_own_codec(device):
    codecs = [codec for codec in Codec if codec != Codec.LZO]
    row_groups = [(300, Chunk([page_of([int(codec), None, 9] * 100)], codec)) for codec in codecs]
    expected = [value for codec in codecs for value in [codec, None, 9] * 100]
    assert_holds(parquet_file([NUMBERS], *row_groups), device, expected)


@versions
@pytest.mark.parametrize("last", [b"z", b""])
def test_zeros_after_a_pages_strings_belong_to_none(device, version, last):
    padded = page_of([b"a", None, last], lambda kept: plain_strings(kept) + bytes(8), version=version)
    exact = page_of([b"b", last], plain_strings, version=version)
    assert_holds(one_column(STRINGS, padded, exact), device, [b"a", None, last, b"b", last])


def test_strings_that_look_like_lengths_are_not_taken_for_them(device):
    values = [encoders.with_length(bytes(size % 5)) * (size % 7) for size in range(3000)]
    assert_holds(one_column(STRINGS, page_of(values, plain_strings)), device, values)


@versions
def test_rle_booleans_start_with_their_length(device, version):
    values = [True] * 20 + [None, False, True, None, False]
    runs = encoders.with_length(repeated_run(1, 20, 1) + packed_run([0, 1, 0], 1))
    page = page_of(values, lambda _: runs, Encoding.RLE, version=version)
    assert_holds(one_column(leaf("x", Physical.BOOLEAN, OPTIONAL), page, page), device, values * 2)


def test_a_required_columns_v2_page_may_hold_levels_of_width_0(device):
    levels = repeated_run(0, 3, 0)
    page = data_page(plain([1, 2, 3]), 3, definition=levels, repetition=levels, version=2)
    assert_holds(one_column(leaf("x"), page, codec=Codec.SNAPPY), device, [1, 2, 3])


def test_dictionary_codes_may_have_any_width_from_0_to_32(device):
    pages, expected = [dictionary_page(plain(range(100, 400)), 300)], []
    for width in range(33):
        codes = [7 * i % min(1 << width, 300) for i in range(43)]
        runs = packed_run(codes[:40], width) + repeated_run(codes[40], 70, width) + packed_run(codes[41:], width)
        pages.append(data_page(bytes([width]) + runs, 112, Encoding.RLE_DICTIONARY))
        expected += [100 + code for code in codes[:40] + [codes[40]] * 70 + codes[41:]]
    assert_holds(one_column(leaf("x"), *pages), device, expected)


def test_runs_may_be_very_short_very_long_or_longer_than_their_page(device):
    codes = [i * i % 4 for i in range(20_000)]
    short = b"".join(repeated_run(code, 1, 2) for code in codes[:5000])
    runs = b"\2" + short + packed_run(codes, 2) + repeated_run(3, 50_000, 2)
    page = data_page(runs, 55_000, Encoding.RLE_DICTIONARY)
    file = one_column(leaf("x"), dictionary_page(plain(range(4)), 4), page)
    assert_holds(file, device, codes[:5000] + codes + [3] * 30_000)


@pytest.mark.parametrize("type_bits", [32, 64])
def test_delta_blocks_may_have_any_legal_size_and_their_differences_wrap(device, type_bits):
    rng, top = np.random.default_rng(0), 1 << type_bits - 1
    pages, expected = [], []
    for block, miniblocks in [(128, 4), (128, 1), (256, 1), (1024, 4), (384, 4), (2048, 8), (4096, 128), (8192, 1)]:
        for count in (1, 2, block // miniblocks + 1, block + 1, block + 35):
            values = (rng.integers(-top, top, count) >> rng.integers(type_bits)).tolist()
            values[: count // 30 * 3] = [top - 1, -top, top - 1] * (count // 30)
            body = encoders.delta(values, type_bits, block, miniblocks, unused_width=0xEE)
            pages.append(data_page(body, count, Encoding.DELTA_BINARY_PACKED))
            expected += values
    assert_holds(one_column(leaf("x", Physical[f"INT{type_bits}"]), *pages), device, expected)


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [(Encoding.DELTA_LENGTH_BYTE_ARRAY, encoders.delta_lengths), (Encoding.DELTA_BYTE_ARRAY, encoders.delta_strings)],
)
def test_delta_strings_follow_their_last_used_miniblock(device, encoding, encode):
    growing = [b"ab" * size for size in range(300)]
    parts = [[b"one"], [None], [b"", b""], growing + growing[::-1], [b"x" * 5000 + b"%d" % i for i in range(40)]]
    options = {"block": 512, "miniblocks": 2, "unused_width": 99}
    pages = [page_of(part, lambda kept: encode(kept, **options), encoding) for part in parts]
    assert_holds(one_column(STRINGS, *pages), device, [value for part in parts for value in part])


def test_bit_packed_levels_start_at_a_bytes_highest_bit():
    repetition, definition = [0, 1, 1, 0, 0, 0, 1, 0, 0], [3, 2, 3, 0, 1, 3, 3, 2, 3]
    levels = encoders.bits_from_the_top(repetition, 1) + encoders.bits_from_the_top(definition, 2)
    page = data_page(levels + plain([1, 2, 3, 4, 5]), 9)
    page.header[5] |= {3: Encoding.BIT_PACKED, 4: Encoding.BIT_PACKED}
    file = one_column(list_of("x", leaf("element", repetition=OPTIONAL)), page, rows=6)
    assert_holds(file, "gpu", [[1, None, 2], None, [], [3, 4], [None], [5]])
    with pytest.raises(dgr.UnsupportedError, match="BIT_PACKED"):  # pyarrow starts at the lowest
        read(file, "cpu")


def test_one_list_may_fill_whole_pages(device):
    def page(first, repetition):
        levels = {"definition": repeated_run(2, 4000, 2), "repetition": packed_run(repetition, 1)}
        return data_page(plain(range(first, first + 4000)), 4000, **levels)

    inside = [1] * 4000
    pages = page(0, [0, 0, *inside[2:]]), page(4000, inside), page(8000, inside), page(12_000, [*inside[1:], 0])
    file = one_column(list_of("x", leaf("element")), *pages, rows=3)
    assert_holds(file, device, [[0], list(range(1, 15_999)), [15_999]])


@pytest.mark.parametrize("page_index", [False, True])
@pytest.mark.parametrize(("skip", "count"), [(0, 1), (37, 100), (199, 202), (599, 5)])
def test_a_row_range_is_a_slice_of_the_whole(device, page_index, skip, count):
    table = random_table([pa.int32(), pa.string(), pa.list_(pa.string())], 600, nulls=0.5)
    options = {"row_group_size": 400, "max_rows_per_page": 50, "use_dictionary": ["c0"], "write_page_index": page_index}
    file = written(table, **options)
    assert_same(read(file, device, skip_rows=skip, nrows=count), read(file, "cpu").slice(skip, count))
    assert read(file, "cpu").to_pylist() == table.to_pylist()


@versions
@pytest.mark.parametrize("codec", ["none", "snappy", "zstd"])
def test_checksums_are_verified_unless_turned_off(device, version, codec):
    """The page of x is over 64 KiB, so that more than one warp checks it."""
    table = pa.table({"x": np.random.default_rng(0).integers(2**62, size=9000), "y": ["a", None, "b"] * 3000})
    options = {"compression": codec, "data_page_version": f"{version}.0", "use_dictionary": ["y"]}
    file = bytearray(written(table, write_page_checksum=True, **options))
    assert_same(read(bytes(file), device), table)
    assert_same(read(written(table, **options), device), table)
    file[file.index(table["x"].to_numpy()[5000].tobytes())] ^= 1
    assert_same(read(bytes(file), device, verify_checksums=False), pq.read_table(pa.BufferReader(bytes(file))))
    with pytest.raises(dgr.CorruptFileError, match=r"checksum|CRC"):
        read(bytes(file), device)


def test_the_checksum_of_a_page_of_any_length_matches_pyarrows(device):
    """The lengths lie around those at which a warp loads rows together, and at which a second warp starts."""
    lengths = [*range(9), *range(1016, 1030), *range(1140, 1285, 3), *range(65526, 65540), 66700]
    rng = np.random.default_rng(0)
    schema = pa.schema([pa.field("x", pa.binary(), nullable=False)])
    table = pa.table([[rng.bytes(length) for length in lengths]], schema=schema)
    options = {"compression": "none", "use_dictionary": False, "row_group_size": 1}
    assert_same(read(written(table, write_page_checksum=True, **options), device), table)
