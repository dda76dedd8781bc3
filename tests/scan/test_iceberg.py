"""read_iceberg gives what pyiceberg's own scan gives."""

import datetime as dt
import json
import math
import uuid
import zlib
from decimal import Decimal

import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread import col, read_iceberg
from tests.scan.files import write
from tests.support import CORPUS, needs_corpus
from tests.write.test_folder import LikeFtp

pytest.importorskip("pyiceberg")
from pyiceberg import types
from pyiceberg.catalog.memory import InMemoryCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import StaticTable
from pyiceberg.typedef import Record

from tests.scan.tables import deletion_vector, rows_of

TABLES = CORPUS / "tables" / "iceberg"


@pytest.fixture
def create(tmp_path):
    with InMemoryCatalog("tests", warehouse=f"file://{tmp_path}") as catalog:
        catalog.create_namespace("db")
        yield lambda schema, **options: catalog.create_table(f"db.t{uuid.uuid4().hex}", schema, **options)


def assert_as_pyiceberg(table, device, snapshot_id=None):
    expected = rows_of(table.scan(snapshot_id=snapshot_id).to_arrow())
    frame = read_iceberg(table, snapshot_id=snapshot_id, device=device)
    assert rows_of(frame) == expected
    assert len(frame) == len(expected)
    return expected


def register(table, path, content, file_format=FileFormat.PARQUET):
    """Commits a file that pyiceberg cannot write itself."""
    described = {"file_path": str(path), "file_size_in_bytes": path.stat().st_size, "record_count": 1}
    file = DataFile.from_args(content=content, file_format=file_format, partition=Record(), **described)
    file.spec_id = 0
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


@needs_corpus
@pytest.mark.parametrize("folder", sorted(TABLES.rglob("metadata")), ids=lambda folder: folder.parent.name)
def test_the_tables_of_other_writers(folder, device, monkeypatch):
    monkeypatch.chdir(TABLES)
    if "equality_deletes" in str(folder):
        with pytest.raises(dgr.UnsupportedError, match="equality deletes"):
            read_iceberg(folder.parent, device=device)
    else:
        latest = max(folder.glob("*.metadata.json"))
        expected = assert_as_pyiceberg(StaticTable.from_metadata(str(latest)), device)
        assert (
            rows_of(read_iceberg(folder.parent, device="cpu"))
            == rows_of(read_iceberg(latest, device="cpu"))
            == expected
        )


def test_every_snapshot_of_a_table_that_changes_and_evolves(create, device):
    nested = {
        "s": [{"x": 1, "y": "a"}] * 3,
        "list": [[{"z": 1}]] * 3,
        "map": pa.array([[("k", {"w": 1})]] * 3, pa.map_("str", pa.struct({"w": "int64"}))),
    }
    first = pa.table({"a": pa.array([1, 2, 3], pa.int32()), "b": ["p", "q", None], **nested})
    table = create(first.schema)
    assert read_iceberg(table, device=device).to_arrow().equals(first[:0])
    table.append(first)
    table.delete("a = 2")
    with table.update_schema() as update:
        update.update_column("a", types.LongType()).delete_column("s.y").rename_column("s.x", "renamed")
        update.rename_column("list.element.z", "zz").rename_column("map.value.w", "ww").delete_column("b")
    with table.update_schema() as update:
        update.rename_column("a", "id").add_column("b", types.DoubleType()).add_column(("s", "y"), types.DateType())
    with table.update_spec() as update:
        update.add_identity("id")
    table.append(pa.Table.from_pylist([{"id": 2**40, "b": 0.5}], table.schema().as_arrow()))
    for snapshot in table.snapshots():
        assert_as_pyiceberg(table, device, snapshot.snapshot_id)
    old = {"b": None, "s": {"renamed": 1, "y": None}, "list": [{"zz": 1}], "map": [("k", {"ww": 1})]}
    assert read_iceberg(table, filters=col("id") == 3, device=device).to_arrow().to_pylist() == [{"id": 3, **old}]
    oldest = table.snapshots()[0].snapshot_id
    assert rows_of(read_iceberg(table.location(), "a", (col("b") == "q") & (col("a") > 1), oldest, device)) == [
        {"a": 2}
    ]


def test_files_are_ruled_out_and_no_passing_row_is_lost(create):
    def row(i):
        instant = dt.datetime(2024, 1, 1 + i, tzinfo=dt.UTC)
        return {"i": i, "f": [0.5, math.nan, -0.0][i], "s": f"v{i}", "t": instant, "d": instant.date(), "m": Decimal(i)}

    data = pa.Table.from_pylist([*map(row, range(3)), {}])
    table = create(data.schema)
    with table.update_spec() as update:
        update.add_identity("s")
    for i in range(len(data)):
        table.append(data[i:][:1])
    for filters, unopened in [
        (col("i") == 1, 3),
        (~(col("i") < 2), 3),
        (col("i") != 1, 1),
        (col("i").isin([0, None]) | (col("s") == "v2"), 1),
        (col("i").isna(), 3),
        (col("i") > 1.5, 3),
        (col("i") == 1.5, 4),
        (col("s").str.startswith("v1"), 3),
        (col("t") >= "2024-01-03", 3),
        (col("d") < dt.date(2024, 1, 2), 3),
        (col("m") > Decimal("0.5"), 2),
        (col("f") > 0.25, 2),
        (~(col("f") > 0.25), 0),
        (col("f") == 0, 0),
        (col("f").isin([math.nan]), 0),
        (col("i") + 1 == 2, 0),
    ]:
        result, whole = read_iceberg(table, ["i"], filters, device="cpu").compute(), dgr.from_arrow(data, device="cpu")
        assert rows_of(result) == rows_of(whole[filters][["i"]]), filters
        assert result.scan_stats.files_unopened == unopened, filters


def test_position_deletes_and_deletion_vectors(create, tmp_path, device):
    table = create(pa.schema({"id": pa.int64()}), properties={"write.parquet.row-group-limit": "40"})
    for start in (0, 100):
        table.append(pa.table({"id": range(start, start + 100)}))
    second, first = (task.file.file_path for task in table.scan().plan_files())
    deletes = {"file_path": [first, first, first, second, "gone"], "pos": [0, 39, 40, 99, 5]}
    register(table, write(tmp_path / "1.parquet", deletes), DataFileContent.POSITION_DELETES)
    register(
        table,
        write(tmp_path / "2.parquet", {"file_path": [first] * 2, "pos": [40, 7]}),
        DataFileContent.POSITION_DELETES,
    )

    vector = deletion_vector([1, 2, 99])
    blob = len(vector).to_bytes(4) + vector + zlib.crc32(vector).to_bytes(4)
    described = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    described |= {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": second}}
    footer = json.dumps({"blobs": [described]}).encode()
    (tmp_path / "3.puffin").write_bytes(b"PFA1" + blob + b"PFA1" + footer + len(footer).to_bytes(8, "little") + b"PFA1")
    register(table, tmp_path / "3.puffin", DataFileContent.POSITION_DELETES, FileFormat.PUFFIN)

    live = set(range(200)) - {0, 7, 39, 40, 101, 102, 199}
    assert {row["id"] for row in assert_as_pyiceberg(table, device)} == live
    frame = read_iceberg(table, filters=(col("id") > 37) & (col("id") < 43), device=device)
    assert frame.to_arrow()["id"].to_pylist() == [38, 41, 42]
    assert len(read_iceberg(table, snapshot_id=table.snapshots()[1].snapshot_id)) == 200

    register(
        table, write(tmp_path / "4.parquet", {"file_path": [first], "pos": [100]}), DataFileContent.POSITION_DELETES
    )
    with pytest.raises(dgr.CorruptFileError, match="beyond the file's 100"):
        read_iceberg(table)


def test_files_without_field_ids_go_by_the_name_mapping_and_get_defaults(create, tmp_path, device):
    table = create(pa.schema({"a": pa.int64()}))
    table.add_files([str(write(tmp_path / "plain.parquet", {"a": [1, 2]}))])
    with table.update_schema() as update:
        update.rename_column("a", "b").add_column("c", types.StringType(), default_value="none")
    table.append(pa.table({"b": [3], "c": pa.nulls(1, pa.string())}))
    assert [row["c"] for row in assert_as_pyiceberg(table, device)] == ["none", "none", None]
    assert rows_of(read_iceberg(table, "b", col("c") == "none", device=device)) == [{"b": 1}, {"b": 2}]
    assert rows_of(read_iceberg(table, "b", col("c").isna(), device=device)) == [{"b": 3}]
    with table.transaction() as transaction:
        transaction.remove_properties("schema.name-mapping.default")
    with pytest.raises(dgr.SchemaError, match=r"plain\.parquet.*no field ids"):
        read_iceberg(table)


def test_what_cannot_be_read_is_named(create, tmp_path):
    table = create(pa.schema({"s": pa.struct({"a": pa.int64()})}))
    with pytest.raises(ValueError, match="no snapshot 7"):
        read_iceberg(table, snapshot_id=7)
    with pytest.raises(FileNotFoundError, match="not an Iceberg table"):
        read_iceberg(tmp_path)
    register(table, write(tmp_path / "0.orc", {"x": [1]}), DataFileContent.DATA, FileFormat.ORC)
    with pytest.raises(dgr.UnsupportedError, match="ORC"):
        read_iceberg(table)
    with table.update_schema() as update:
        update.add_column(("s", "b"), types.LongType(), default_value=1)
    with pytest.raises(dgr.UnsupportedError, match=r"default value.*'s\.b'"):
        read_iceberg(table)
    folder = next(tmp_path.glob("db*/*/metadata"))
    (folder / "00002-uncommitted.metadata.json").write_text("{")
    with pytest.raises(ValueError, match="which of"):
        read_iceberg(folder.parent)
    with pytest.raises(dgr.CorruptFileError, match="uncommitted"):
        read_iceberg(folder / "00002-uncommitted.metadata.json")


@pytest.mark.parametrize("change", ["created again", "created again after expiry", "registered at an older file"])
def test_a_folder_with_two_histories_is_refused(create, change):
    table = create(pa.schema({"x": pa.int64()}))
    files = [table.metadata_location]
    for x in range(3):
        table.append(pa.table({"x": [x]}))
        files.append(table.metadata_location)
    assert len(read_iceberg(table.location(), device="cpu")) == 3
    table.catalog.drop_table(table.name())
    if change == "created again after expiry":
        table.io.delete(files[0])
        table.io.delete(files[1])
    if change == "registered at an older file":
        table = table.catalog.register_table(table.name(), files[0])
    else:
        table = table.catalog.create_table(table.name(), table.schema(), table.location())
    table.append(pa.table({"x": [99]}))
    with pytest.raises(ValueError, match="only the table's catalog knows"):
        read_iceberg(table.location(), device="cpu")
    assert rows_of(read_iceberg(table, device="cpu")) == [{"x": 99}]


def test_old_metadata_without_a_uuid_is_one_history(create, tmp_path):
    table = create(pa.schema({"x": pa.int64()}), properties={"format-version": "1"})
    table.append(pa.table({"x": [1]}))
    for path in tmp_path.rglob("*.metadata.json"):
        document = json.loads(path.read_text())
        del document["table-uuid"]
        path.write_text(json.dumps(document))
    assert rows_of(read_iceberg(table.location(), device="cpu")) == [{"x": 1}]


def test_manifests_are_read_over_one_ftp_connection(create, tmp_path):
    table = create(pa.schema({"x": pa.int64()}))
    for x in range(4):
        table.append(pa.table({"x": [x]}))
    filesystem = LikeFtp()
    filesystem.pipe({str(path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()})
    found = read_iceberg(table.location(), filesystem=filesystem, device="cpu").to_arrow()
    assert sorted(found["x"].to_pylist()) == [0, 1, 2, 3]
