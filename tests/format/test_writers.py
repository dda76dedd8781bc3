"""Files from other libraries' writers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from tests.format.checks import assert_holds, assert_reads_as_pyarrow
from tests.support import random_table

DUCKDB_QUERY = """
SELECT i, (i % 256)::UTINYINT AS tiny, hash(i) AS unsigned, (hash(i) >> 33)::INT - 2 ** 30 AS real, i / 7 AS double,
    (7 * i)::UINTEGER AS wide, (i * 1.5)::FLOAT AS float, nullif(i % 3, 0) = 1 AS flag,
    nullif(md5(i::TEXT)[:i % 30], '') AS text, 'k' || i % 4 AS codes, encode(i::TEXT) AS blob, md5(i::TEXT)::UUID AS id,
    (i % 999 - 99)::DECIMAL(4, 1) AS d4, (i * -1e9)::DECIMAL(18, 3) AS d18, (i * -1e25)::DECIMAL(38, 5) AS d38,
    DATE '1969-12-01' + i::INT AS date, make_timestamp(i * 1000000000000) AS stamp, to_timestamp(i) AS zoned,
    TIME '01:02:03' + to_seconds(i) AS time, to_days(i::INT) AS interval, NULL AS nothing, range(i % 4) AS list,
    {'a': nullif(i % 5, 0), 'b': [i::TEXT, NULL]} AS struct, MAP {i::TEXT: [i]} AS map,
    ['x', 'y'][i % 3]::ENUM('x', 'y') AS enum
FROM range(5000) t(i)
"""


@pytest.mark.parametrize("codec", ["snappy", "zstd"])
@pytest.mark.parametrize("version", ["V1", "V2"])
def test_what_duckdb_writes_is_read(device, tmp_path, version, codec):
    path = tmp_path / "duckdb.parquet"
    with pytest.importorskip("duckdb").connect() as database:
        options = f"PARQUET_VERSION {version}, COMPRESSION {codec}, ROW_GROUP_SIZE 4096"
        database.execute(f"COPY ({DUCKDB_QUERY}) TO '{path}' ({options})")
    if version == "V2":
        assert "DELTA_BINARY_PACKED" in pq.read_metadata(path).row_group(0).column(0).encodings
    assert_reads_as_pyarrow(path.read_bytes(), device)


def test_duckdbs_deltas_of_33_bits_in_a_column_of_32_wrap(tmp_path):
    path, query = tmp_path / "duckdb.parquet", "SELECT (hash(i) >> 32)::UINTEGER AS x FROM range(5000) t(i)"
    with pytest.importorskip("duckdb").connect() as database:
        database.execute(f"COPY ({query}) TO '{path}' (PARQUET_VERSION V2)")
        assert_holds(path, "gpu", [value for (value,) in database.execute(query).fetchall()])  # pyarrow refuses them


COMMON_TYPES = [pa.bool_(), pa.int8(), pa.uint32(), pa.int64(), pa.float64(), pa.string(), pa.binary()]
COMMON_TYPES += [pa.timestamp("us", "UTC"), pa.duration("us"), pa.dictionary(pa.int32(), pa.string())]


@pytest.mark.parametrize("codec", ["snappy", "zstd", "lz4"])
def test_what_polars_writes_is_read(device, tmp_path, codec):
    nested = [pa.list_(pa.string()), pa.struct([("a", pa.list_(pa.int16())), ("b", pa.bool_())])]
    table = random_table([*COMMON_TYPES, pa.decimal128(9, 2), pa.decimal128(30, 2), pa.date32(), *nested], 500)
    frame = pytest.importorskip("polars").from_arrow(table)
    frame.write_parquet(tmp_path / "polars.parquet", compression=codec, row_group_size=300, data_page_size=500)
    assert_reads_as_pyarrow((tmp_path / "polars.parquet").read_bytes(), device)


def test_the_128_bit_integers_of_polars_are_unsupported_and_not_called_damage(tmp_path):
    polars = pytest.importorskip("polars")
    polars.DataFrame({"x": polars.Series([1], dtype=polars.Int128)}).write_parquet(tmp_path / "polars.parquet")
    with pytest.raises(dgr.UnsupportedError, match="more than 64 bits"):
        dgr.read_table(tmp_path)


@pytest.mark.parametrize("options", [{}, {"compression": "SNAPPY", "times": "int96"}, {"compression": "GZIP"}])
def test_what_fastparquet_writes_is_read(device, tmp_path, options):
    fastparquet = pytest.importorskip("fastparquet")
    frame = random_table(COMMON_TYPES, 500).drop_columns("c7").to_pandas().astype({"c0": "boolean", "c1": "Int8"})
    frame["stamp"] = np.arange(500).astype("datetime64[D]").astype("datetime64[ns]")
    fastparquet.write(str(tmp_path / "fastparquet.parquet"), frame, row_group_offsets=300, **options)
    assert_reads_as_pyarrow((tmp_path / "fastparquet.parquet").read_bytes(), device)
