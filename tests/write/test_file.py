import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.spec import AbstractBufferedFile

import dgpuread as dgr
from dgpuread import cuda
from dgpuread.encode import layout
from dgpuread.write import file as write_module
from dgpuread.write.file import check_options, in_several_files, write_file
from tests.encode.checks import footer_of, write
from tests.format import compact
from tests.support import assert_same, random_table

LOCAL = fsspec.filesystem("file")
NUMBERS = pa.table({"a": np.random.default_rng(0).integers(2**60, size=20_000)})


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.fs.uploads[self.path] = []

    def _upload_chunk(self, final=False):
        if len(self.fs.uploads[self.path]) == self.fs.failing_part:
            self.fs.failing_part = None
            raise ConnectionError("lost")
        self.fs.uploads[self.path].append(self.buffer.getvalue())
        if final:
            self.fs.objects[self.path] = b"".join(self.fs.uploads.pop(self.path))

    def discard(self):
        self.fs.uploads.pop(self.path, None)


class Store(fsspec.AbstractFileSystem):
    """An object store with multipart uploads, of which one part can fail."""

    cachable = False

    def __init__(self, failing_part=None):
        super().__init__()
        self.uploads, self.objects, self.failing_part = {}, {}, failing_part

    def _open(self, path, mode, **_):
        return Upload(self, path, mode, block_size=10_000)


def test_an_upload_goes_out_in_segments(device, monkeypatch):
    monkeypatch.setattr(write_module, "UPLOAD_SEGMENT_BYTES", 30_000)
    store = Store()
    size = write_file(dgr.Table.from_arrow(NUMBERS, device), store, "key", {"row_group_size": 8000})
    assert size == len(store.objects["key"])
    assert_same(pq.read_table(pa.BufferReader(store.objects["key"])), NUMBERS)


def test_a_failed_upload_leaves_nothing(device, monkeypatch):
    monkeypatch.setattr(layout, "BATCH_SCRATCH_BYTES", 1)
    store = Store(failing_part=1)
    with pytest.raises(ConnectionError):
        write_file(dgr.Table.from_arrow(NUMBERS, device), store, "key", {"row_group_size": 4000})
    assert not store.objects and not store.uploads


def test_a_write_inside_a_stream_scope_waits_for_its_kernels(gpu, tmp_path):
    assert_same(pq.read_table(write(NUMBERS[:100], tmp_path / "file")), NUMBERS[:100])


def test_a_large_table_on_the_gpu_is_written_as_several_files(device, tmp_path, monkeypatch):
    expected = random_table([pa.string(), pa.list_(pa.int8()), pa.dictionary(pa.int32(), pa.string())], 100)
    table = dgr.Table.from_arrow(expected, device)
    monkeypatch.setattr(write_module, "FILE_BYTES", table.nbytes // 3)

    def write_rows(rows):
        write_file(table, LOCAL, str(tmp_path / str(rows.start)), {"row_group_size": 20}, rows=rows)
        return pq.read_table(tmp_path / str(rows.start))

    parts = in_several_files(table, {}, write_rows)
    assert list(map(len, parts)) == ([33, 33, 34] if device == "gpu" else [100])
    assert pa.concat_tables(parts).to_pylist() == expected.to_pylist()
    assert write_rows(range(7, 9)).to_pylist() == expected[7:9].to_pylist()


def test_files_that_start_together_derive_their_format_once(tmp_path, monkeypatch):
    derived, empty_footer = [], write_module.empty_footer

    def slow_footer(*arguments):
        derived.append(arguments)
        time.sleep(0.05)
        return empty_footer(*arguments)

    monkeypatch.setattr(write_module, "empty_footer", slow_footer)
    table, stamp = dgr.Table.from_arrow(pa.table({"x": [1, 2]}), "gpu"), {b"folder": bytes(tmp_path)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: write_file(table, LOCAL, str(tmp_path / name), {}, stamp), "abcd"))
    assert len(derived) == 1


def test_schemas_that_differ_only_in_field_ids_keep_them(tmp_path):
    for number in (1, 2):
        item = pa.field("element", pa.int8(), metadata={"PARQUET:field_id": str(number)})
        assert footer_of(write(pa.table({"a": pa.array([[1]], pa.list_(item))}), tmp_path / "file"))[2][-1][9] == number


def test_a_failed_write_keeps_the_old_file(device, tmp_path):
    path = write(NUMBERS[:5], tmp_path / "file", device)
    schema = pa.schema([pa.field("a", pa.int64(), nullable=False)])
    with pytest.raises((dgr.SchemaError, pa.ArrowInvalid), match="null"):
        dgr.Table.from_arrow(pa.Table.from_arrays([pa.array([1, None])], schema=schema), device).to_parquet(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(pq.read_table(path), NUMBERS[:5])


@pytest.mark.parametrize(
    "options",
    [
        {"compresion": "zstd"},
        {"compression": "zip"},
        {"row_group_size": 0},
        {"max_rows_per_page": 0},
        {"write_batch_size": 0},
    ],
)
def test_a_mistaken_option_is_refused(options):
    with pytest.raises((TypeError, ValueError, pa.ArrowException)):
        check_options(NUMBERS.schema, options)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("store_schema", [True, False])
def test_extra_metadata_is_a_plain_pair_in_the_footer(device, tmp_path, rows, store_schema):
    table = dgr.Table.from_arrow(NUMBERS[:rows], device)
    write_file(table, LOCAL, str(tmp_path / "file"), {"store_schema": store_schema}, {b"key": b"value"})
    assert pq.read_metadata(tmp_path / "file").metadata[b"key"] == b"value"
    assert pq.read_metadata(tmp_path / "file").num_rows == rows


def test_a_count_of_rows_may_be_a_float(device, tmp_path):
    assert pq.read_metadata(write(NUMBERS[:25], tmp_path / "file", device, row_group_size=1e1)).num_row_groups == 3


def test_the_sources_metadata_is_kept_while_it_is_true(device, tmp_path):
    spark = {
        b"org.apache.spark.sql.parquet.row.metadata": json.dumps({"fields": [{"name": "a"}, {"name": "g"}]}).encode()
    }
    metadata = {b"owner": b"me", b"geo": b'{"columns": {"g": {}}}', **spark}
    pq.write_table(pa.table({"a": [1], "g": [b""]}, metadata=metadata), tmp_path / "source")
    for columns, expected in (None, metadata), (["a"], {b"owner": b"me"}):
        dgr.read_table(tmp_path / "source", columns=columns, device=device).to_parquet(tmp_path / "copy")
        assert pq.read_schema(tmp_path / "copy").metadata == expected


@pytest.mark.parametrize(
    ("declared", "stored", "wider"),
    [
        ("decimal(20,2)", pa.decimal128(20, 2), pa.decimal128(22, 4)),
        (["null", "int"], pa.int32(), pa.int64()),
    ],
)
def test_another_systems_schema_is_dropped_when_a_type_changes(tmp_path, declared, stored, wider):
    key = b"org.apache.spark.sql.parquet.row.metadata"
    fields = [{"name": "a", "type": declared}, {"name": "b", "type": "string"}]
    source = pa.table({"a": pa.array([1], stored), "b": ["2"]}, metadata={key: json.dumps({"fields": fields})})
    pq.write_table(source, tmp_path / "0.parquet")
    pq.write_table(pa.table({"a": pa.array([1], wider), "b": ["2"]}), tmp_path / "1.parquet")
    one = dgr.read_parquet(tmp_path / "0.parquet", device="cpu")
    both = dgr.read_parquet([tmp_path / "0.parquet", tmp_path / "1.parquet"], device="cpu")
    for frame, is_kept in (one, True), (one.astype({"b": "int64"}), False), (both, False):
        frame.to_parquet(tmp_path / "copy", overwrite=True)
        assert (key in pq.read_metadata(tmp_path / "copy" / "part.0.parquet").metadata) == is_kept


# For each schema element, its converted type and its logical type.
ANNOTATIONS = {
    b"interval": (21, None),
    b"enum": (4, {4: {}}),
    b"bson": (20, {13: {}}),
    b"time": (8, {7: {1: True, 2: {2: {}}}}),
    b"shape": (None, {17: {1: b"EPSG:3857"}}),
    b"variant": (None, {16: {1: 1}}),
}


def _annotated_file(path):
    variant = pa.struct([pa.field("metadata", pa.binary(), nullable=False), ("value", pa.binary())])
    inner = {"interval": pa.array([bytes(12)], pa.binary(12)), "enum": pa.array([b"x"]), "bson": pa.array([b"y"])}
    columns = {
        "nested": pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays(inner.values(), list(inner))),
        "time": pa.array([5], pa.time64("us")),
        "shape": [b"\1\1\0\0\0" + bytes(16)],
        "variant": pa.array([{"metadata": b"\1\0\0", "value": b"\0"}], variant),
    }
    pq.write_table(pa.table(columns), path, store_schema=False, write_statistics=False)
    data, footer = path.read_bytes(), footer_of(path)
    for element in footer[2]:
        if element[4] in ANNOTATIONS:
            element[6], element[10] = ANNOTATIONS[element[4]]
    footer[2][-3][10] = {16: {1: compact.I8(1)}}
    encoded = compact.pack(footer)
    path.write_bytes(
        data[: -8 - int.from_bytes(data[-8:-4], "little")] + encoded + len(encoded).to_bytes(4, "little") + b"PAR1"
    )
    return path


def _annotations(path):
    return {each[4]: (each.get(6), each.get(10)) for each in footer_of(path)[2] if each[4] in ANNOTATIONS}


def test_a_column_that_passes_through_keeps_its_annotation(device, tmp_path):
    source = _annotated_file(tmp_path / "source")
    dgr.read_table(source, device=device).to_parquet(tmp_path / "copy")
    dgr.read_table(tmp_path / "copy", device=device).to_parquet(tmp_path / "second copy")
    assert _annotations(tmp_path / "copy") == _annotations(tmp_path / "second copy") == ANNOTATIONS
    assert pq.read_table(tmp_path / "copy").to_pylist() == pq.read_table(source).to_pylist()
    chunks = [chunk[3] for chunk in footer_of(tmp_path / "copy")[4][0][1]]
    assert [chunk[3][-1] for chunk in chunks if 5 not in chunk.get(12, {})] == [b"interval", b"shape"]


def test_an_annotation_that_no_longer_fits_the_type_is_dropped(device, tmp_path):
    field = dgr.read_table(_annotated_file(tmp_path / "source"), device="cpu").schema.field("shape")
    table = pa.table([[1]], schema=pa.schema([field.with_type(pa.int64())]))
    assert _annotations(write(table, tmp_path / "copy", device)) == {b"shape": (None, None)}


def test_an_option_that_only_pyarrow_has_works_and_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "dgpuread"):
        path = write(NUMBERS[:9], tmp_path / "file", use_dictionary=False, column_encoding="DELTA_BINARY_PACKED")
    assert "DELTA_BINARY_PACKED" in pq.read_metadata(path).row_group(0).column(0).encodings
    assert "lacks column_encoding" in caplog.text


def test_the_scratch_memory_follows_the_budget(tmp_path, memory_limit, caplog):
    table = dgr.Table.from_arrow(NUMBERS, "gpu")
    memory_limit(table.nbytes)
    table.to_parquet(tmp_path / "batches", row_group_size=1000)
    assert pq.read_metadata(tmp_path / "batches").created_by.startswith("dgpuread")
    assert not caplog.text
    table.to_parquet(tmp_path / "one chunk")
    assert "pyarrow writes" in caplog.text
    assert_same(pq.read_table(tmp_path / "one chunk"), NUMBERS)


@pytest.mark.unsanitized
def test_threads_write_at_once_and_keep_no_memory(tmp_path):
    table = dgr.Table.from_arrow(NUMBERS[:3000], "gpu")
    in_use, paths = cuda.budget.in_use, [tmp_path / str(number) for number in range(6)]
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(table.to_parquet, paths))
    assert len({path.read_bytes() for path in paths}) == 1
    assert_same(pq.read_table(paths[0]), NUMBERS[:3000])
    assert cuda.budget.in_use <= in_use
