import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dgpuread.scan.rows import Rows

intervals = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


def both_forms(pairs):
    return Rows.of([a for a, _ in pairs], [b for _, b in pairs]), {row for a, b in pairs for row in range(a, b)}


def members(rows):
    assert (rows.starts < rows.stops).all() and (rows.stops[:-1] < rows.starts[1:]).all()
    return [row for start, stop in zip(rows.starts, rows.stops, strict=True) for row in range(start, stop)]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(intervals, intervals, st.integers(0, 30), st.integers(0, 30))
def test_intervals_behave_as_sets_of_rows_do(first, second, start, count):
    (a, a_set), (b, b_set) = both_forms(first), both_forms(second)
    assert members(a & b) == sorted(a_set & b_set)
    assert members(a | b) == sorted(a_set | b_set)
    assert members(a - b) == sorted(a_set - b_set)
    assert members(a.slice(start, start + count)) == sorted(a_set)[start : start + count]
    assert a.below(np.arange(32)).tolist() == [sum(row < limit for row in a_set) for limit in range(32)]
