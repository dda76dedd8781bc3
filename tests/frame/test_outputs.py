"""Frames to Parquet, to pandas and to other libraries."""

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr
from tests.frame.helpers import ROWS
from tests.support import assert_same


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_to_parquet_writes_a_file_for_each_partition_in_order(df, sales, tmp_path):
    df.repartition(npartitions=11).to_parquet(tmp_path / "out", compression="zstd", write_index=False)
    assert names_in(tmp_path / "out") == [f"part.{i:02}.parquet" for i in range(11)]
    assert pq.read_metadata(tmp_path / "out" / "part.00.parquet").row_group(0).column(0).compression == "ZSTD"
    assert_same(pq.read_table(tmp_path / "out"), sales)


def test_partition_on_writes_hive_folders_that_read_back(df, sales, tmp_path):
    df.assign(item=df.item.where(df.id > 0, "a/b")).to_parquet(tmp_path, partition_on="item")
    assert {"item=fig", "item=a%2Fb", "item=__HIVE_DEFAULT_PARTITION__"} < set(names_in(tmp_path))
    back = dgr.read_parquet(tmp_path, device="cpu").sort_values("id")[sales.column_names].to_arrow()
    assert_same(back[1:], sales[1:])
    assert back["item"][0].as_py() == "a/b"


def test_existing_files_are_refused_appended_to_or_replaced(cpu_df, tmp_path):
    cpu_df.to_parquet(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cpu_df.to_parquet(tmp_path)
    cpu_df.to_parquet(tmp_path, append=True)
    written = dgr.read_parquet(tmp_path, device="cpu")
    assert len(written) == 2 * ROWS
    written[written.id < 5].to_parquet(tmp_path, overwrite=True)
    assert names_in(tmp_path) == ["part.0.parquet"]
    assert pq.read_table(tmp_path).num_rows == 10


def test_a_failed_overwrite_leaves_the_old_rows(cpu_df, sales, tmp_path):
    cpu_df.to_parquet(tmp_path)
    with pytest.raises(dgr.SchemaError):
        cpu_df.astype({"id": "int8"}).to_parquet(tmp_path, overwrite=True)
    assert_same(pq.read_table(tmp_path), sales)
    assert_same(dgr.read_parquet(tmp_path, device="cpu"), sales)


def test_overwrite_removes_nothing_but_parquet(cpu_df, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        cpu_df.to_parquet(tmp_path, overwrite=True)
    assert names_in(tmp_path) == ["thesis.tex"]


def test_writing_may_wait_and_go_to_any_file_system(cpu_df, sales, tmp_path):
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    writing = cpu_df.to_parquet(url, compute=False, name_function=lambda i: f"{i}.pq")
    assert not memory.exists(url)
    writing.compute()
    cpu_df.to_parquet(url, overwrite=True)
    assert_same(dgr.read_parquet(url, device="cpu"), sales)
    memory.rm(url, recursive=True)


def test_a_frame_of_no_rows_is_written_with_its_schema(cpu_df, sales, tmp_path):
    cpu_df[cpu_df.id < 0].to_parquet(tmp_path)
    assert_same(pq.read_table(tmp_path), sales[:0])


def test_to_pandas_and_from_pandas(df, pdf, device):
    pd.testing.assert_frame_equal(df.to_pandas(), pdf)
    pd.testing.assert_series_equal(df.qty.to_pandas(), pdf.qty)
    frame = dgr.from_pandas(pdf.set_index("id"), chunksize=100, device=device)
    assert (frame.npartitions, frame.compute().device) == (3, device)
    pd.testing.assert_frame_equal(frame.to_pandas(), pdf)
    assert dgr.from_pandas(pdf.qty, device=device).sum().compute() == pdf.qty.sum()


def test_to_dask_dataframe_has_the_methods_that_we_lack(df, pdf):
    result = df.to_dask_dataframe()
    assert (result.npartitions, result.id.cumsum().compute().tolist()) == (4, pdf.id.cumsum().tolist())
    assert df.qty.to_dask_dataframe().compute().dtype == pd.ArrowDtype(pa.int64())


def test_duckdb_reads_a_frame_as_an_arrow_stream(cpu_df):
    duckdb = pytest.importorskip("duckdb")
    assert duckdb.from_arrow(cpu_df).sum("id").fetchall() == [(sum(range(ROWS)),)]
