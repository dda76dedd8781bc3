"""What becomes of a pandas frame's index and memory, on each way in."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dgpuread as dgr


def test_only_the_named_levels_of_an_index_become_columns():
    frame = pd.DataFrame({0: [1, 2]}, pd.MultiIndex.from_arrays([[3, 4], [5, 6]], names=["k", None]))
    df = dgr.from_pandas(frame, device="cpu")
    assert df.to_arrow().to_pydict() == {"k": [3, 4], "0": [1, 2]}
    assert df.map_partitions(lambda _: frame).to_arrow().to_pydict() == {"k": [3, 4], "0": [1, 2]}
    assert df.map_partitions(lambda _: frame, meta={"0": "int64"}).to_arrow().to_pydict() == {"0": [1, 2]}
    assert dgr.Table.from_pandas(frame, "cpu").columns == ["0"]
    assert dgr.from_pandas(frame[0], device="cpu").compute().tolist() == [1, 2]
    assert (frame.columns.tolist(), frame.index.names) == ([0], ["k", None])


def test_an_index_with_the_name_of_a_column_is_not_dropped_silently():
    with pytest.raises(ValueError, match="cannot insert k"):
        dgr.from_pandas(pd.DataFrame({"k": [1]}, pd.Index([2], name="k")))


@pytest.mark.parametrize("convert", [dgr.from_pandas, dgr.Table.from_pandas])
def test_a_later_change_to_the_pandas_frame_is_not_seen(convert):
    frame = pd.DataFrame({"x": [1, 2]})
    converted = convert(frame, device="cpu")
    frame.loc[0, "x"] = 9
    assert converted.to_arrow()["x"].to_pylist() == [1, 2]


def test_the_partitions_of_a_dask_frame_are_not_copied():
    frame = pd.DataFrame({"x": [1, 2]})
    ddf = dd.from_delayed([dask.delayed(lambda: frame, pure=False)()], meta=frame[:0])
    [chunk] = dgr.from_dask_dataframe(ddf, "cpu").compute()["x"].data.chunks
    assert np.shares_memory(chunk.to_numpy(), frame["x"].to_numpy())
