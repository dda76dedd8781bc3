"""What many tests share: a column of every type, and one comparison with pyarrow."""

import datetime
import decimal
import os
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CORPUS = Path(os.environ.get("DGPUREAD_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="set DGPUREAD_CORPUS to a folder of sample files")

FLAT_TYPES = [
    pa.bool_(),
    *(pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(pa.float16(), pa.float32(), pa.float64()),
    *(pa.string(), pa.large_string(), pa.binary(), pa.binary(3), pa.uuid()),
    *(pa.date32(), pa.time32("ms"), pa.time64("us"), pa.duration("us")),
    *(pa.timestamp("ms"), pa.timestamp("ns", "Europe/Paris")),
    *(pa.decimal128(7, 2), pa.decimal128(18, 0), pa.decimal128(30, 5), pa.decimal256(60, 10)),
    pa.dictionary(pa.int32(), pa.string()),
    pa.null(),
]
NESTED_TYPES = [
    pa.list_(pa.int32()),
    pa.large_list(pa.string()),
    pa.list_(pa.float32(), 3),
    pa.list_(pa.list_(pa.bool_())),
    pa.struct([("a", pa.int64()), ("b", pa.struct([("c", pa.string())]))]),
    pa.list_(pa.struct([("a", pa.decimal128(9, 2)), ("b", pa.list_(pa.string()))])),
    pa.map_(pa.string(), pa.int16()),
]


def random_array(kind, length, nulls=0.2, seed=0):
    """Seeded values of any type, with about that share of nulls at every level."""
    rng = np.random.default_rng(seed)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(random_array(kind.storage_type, length, nulls, seed))
    return pa.array([_random_value(kind, nulls, rng) for _ in range(length)], kind)


def _random_value(kind, nulls, rng):
    types = pa.types
    if types.is_null(kind) or rng.random() < nulls:
        return None
    if types.is_dictionary(kind):
        return _random_value(kind.value_type, 0, np.random.default_rng(rng.integers(20)))
    if types.is_struct(kind):
        return {field.name: _random_value(field.type, nulls * field.nullable, rng) for field in kind}
    if types.is_map(kind):
        pairs = range(rng.integers(4))
        return [(_random_value(kind.key_type, 0, rng), _random_value(kind.item_type, nulls, rng)) for _ in pairs]
    if kind.num_fields:
        size = kind.list_size if types.is_fixed_size_list(kind) else rng.integers(5)
        return [_random_value(kind.value_type, nulls * kind.value_field.nullable, rng) for _ in range(size)]
    if types.is_boolean(kind):
        return bool(rng.integers(2))
    if types.is_integer(kind):
        return int.from_bytes(rng.bytes(kind.byte_width), "little", signed=types.is_signed_integer(kind))
    if types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}").type(100 * rng.standard_normal())
    if types.is_decimal(kind):
        digits = tuple(rng.integers(10, size=rng.integers(1, kind.precision + 1)).tolist())
        return decimal.Decimal((int(rng.integers(2)), digits, -kind.scale))
    if types.is_fixed_size_binary(kind):
        return rng.bytes(kind.byte_width)
    if types.is_date(kind):
        return datetime.date(1970, 1, 1) + datetime.timedelta(int(rng.integers(-30_000, 30_000)))
    if types.is_temporal(kind):
        return int(rng.integers(86_400) if types.is_time(kind) else rng.integers(-(2**33), 2**33))
    text = "".join(rng.choice(list("abc é"), rng.integers(12)))
    return text if "string" in str(kind) else text.encode()


def random_table(kinds, length, nulls=0.2, seed=0):
    return pa.table({f"c{i}": random_array(kind, length, nulls, seed + i) for i, kind in enumerate(kinds)})


def _comparable(value):
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return repr(value) if isinstance(value, float | uuid.UUID) else value


def _values(column):
    if pa.types.is_temporal(column.type):  # Python's own types hold neither nanoseconds nor every year
        column = column.cast(pa.type_for_alias(f"int{column.type.bit_width}"))
    return _comparable(column.to_pylist())


def assert_same(actual, expected, ordered=True):
    """The same schema and values. NaN equals NaN, and dictionaries are compared by value."""
    actual = actual.to_arrow() if hasattr(actual, "to_arrow") else actual
    actual.validate()
    assert actual.schema == expected.schema
    assert actual.num_rows == expected.num_rows
    if not ordered:
        left, right = (sorted(map(repr, zip(*map(_values, t.columns), strict=True))) for t in (actual, expected))
        assert left == right
        return
    for name, left, right in zip(expected.column_names, actual.columns, expected.columns, strict=True):
        if not left.equals(right):
            for row, (found, wanted) in enumerate(zip(_values(left), _values(right), strict=True)):
                assert found == wanted, f"column {name!r}, row {row}"


def write_files(table, folder, count, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        rows = table[len(table) * i // count : len(table) * (i + 1) // count]
        pq.write_table(rows, folder / f"{i:02}.parquet", **options)
    return folder
