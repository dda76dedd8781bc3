"""Concatenating, for every type."""

import numpy as np
import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread.ops.rows.concat import concat
from tests.ops.rows.helpers import sample
from tests.support import assert_same


def test_concat_equals_pyarrow_for_every_type(device):
    parts = [sample(5, 0, 1), sample(0), sample(), sample(33, 0.5, 2), sample(5, 0, 1), sample(0)]
    joined = concat([dgr.Table.from_arrow(part, device) for part in parts])
    assert_same(joined, pa.concat_tables(parts))


def test_concat_copies_parts_of_many_tiles_at_any_alignment(device):
    numbers = np.arange(300_003)
    source = pa.table({"a": pa.array(numbers.astype("i1"), mask=numbers % 7 == 0), "b": numbers})
    parts = [source[:3], source, source[:16_384]]
    assert concat([dgr.Table.from_arrow(part, device) for part in parts]).to_arrow() == pa.concat_tables(parts)


def test_concat_refuses_different_types(device):
    with pytest.raises(dgr.SchemaError, match="int64 and string"):
        concat([dgr.Table.from_arrow(pa.table({"a": [value]}), device) for value in (1, "1")])


def test_many_small_dictionaries_still_fit_their_index_type(device):
    part = pa.table({"a": pa.array(map(str, range(100)), pa.dictionary(pa.int8(), pa.string()))})
    assert_same(concat([dgr.Table.from_arrow(part, device) for _ in range(3)]), pa.concat_tables([part] * 3))
