"""lineitem as a Delta and as an Iceberg table, beside the same files as a folder, and with a tenth of its rows deleted.

The tables only refer to the workload's files. Opening a frame, which is where their libraries plan, is timed apart.
"""

from __future__ import annotations

import base64
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dgpuread as dgr
from benchmarks.harness import CLOSE_RACE_REPEATS, OURS, Bench, without_views

WORKLOAD = "lineitem-pyarrow"
DELETED_SHARE = 0.1
CHECKED_COLUMN = "l_partkey"

_DELETION_VECTOR_MAGIC = (1681511377).to_bytes(4, "little")
_BASE85_TO_Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)

Deletes = Mapping[str, np.ndarray]  # the ascending numbers of the deleted rows, by file


def run(bench: Bench) -> None:
    if not bench.chosen([WORKLOAD]):
        return
    files, random = bench.files(WORKLOAD), np.random.default_rng(0)
    scattered = {file: np.flatnonzero(random.random(pq.read_metadata(file).num_rows) < DELETED_SHARE) for file in files}
    for name, write, read in (("Delta", write_delta, dgr.read_delta), ("Iceberg", write_iceberg, dgr.read_iceberg)):
        for label, deletes, at_most in ((name, {}, 1.15), (f"{name}, 10% deleted", scattered, 1.4)):
            with tempfile.TemporaryDirectory() as folder, bench.case(label, WORKLOAD) as case:
                table = write(Path(folder), files, deletes)
                frame = case.time("opening", lambda: read(table, device=bench.device))  # noqa: B023
                plain = dgr.read_parquet(files, device=bench.device)
                # They do not alternate, because each would evict the cached device memory of the other.
                for who, timed in ("folder", plain), (OURS, frame):
                    case.time(who, timed.compute, CLOSE_RACE_REPEATS * bench.repeats)
                case.goal("x folder", case.record["ms"][OURS] / case.record["ms"]["folder"], at_most=at_most)
                if bench.check != "none":
                    found = frame[[CHECKED_COLUMN]].to_arrow()
                    case.check(_totals(found[0]), _totals(_live_values(files, deletes)))


def _live_values(files: list[str], deletes: Deletes) -> pa.ChunkedArray:
    columns = (pq.read_table(file, columns=[CHECKED_COLUMN])[0].to_numpy() for file in files)
    nothing = np.empty(0, np.int64)
    return pa.chunked_array(
        [np.delete(own, deletes.get(file, nothing)) for own, file in zip(columns, files, strict=True)]
    )


def _totals(values: pa.ChunkedArray) -> pa.Table:
    """A summary that does not depend on the order of the files."""
    return pa.table({"rows": [len(values)], "sum": [pc.sum(values).as_py()]})


def _schema_of(files: list[str]) -> pa.Schema:
    return without_views(pq.read_schema(files[0]))


def write_delta(folder: Path, files: list[str], deletes: Deletes) -> Path:
    """Writes one commit by hand, since deltalake cannot add existing files with deletion vectors."""
    from deltalake import Schema
    from pyroaring import BitMap

    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    described = {"id": "lineitem", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    actions: list[dict[str, Any]] = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {
            "metaData": {
                **described,
                "configuration": {},
                "schemaString": Schema.from_arrow(_schema_of(files)).to_json(),
            }
        },
    ]
    for number, file in enumerate(files):
        link = folder / f"{number}.parquet"
        link.symlink_to(Path(file).resolve())
        add = {"path": link.name, "size": link.stat().st_size, "modificationTime": number, "dataChange": True}
        add |= {"partitionValues": {}, "stats": json.dumps({"numRecords": pq.read_metadata(file).num_rows})}
        if file in deletes:
            one_bitmap = (1).to_bytes(8, "little") + bytes(4)  # their count, and the key of this one
            vector = _DELETION_VECTOR_MAGIC + one_bitmap + BitMap(deletes[file].tolist()).serialize()
            inline = base64.b85encode(vector, pad=True).translate(_BASE85_TO_Z85).decode()
            sizes = {"sizeInBytes": len(vector), "cardinality": len(deletes[file])}
            add["deletionVector"] = {"storageType": "i", "pathOrInlineDv": inline, **sizes}
        actions.append({"add": add})
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    return folder


def write_iceberg(folder: Path, files: list[str], deletes: Deletes) -> Path:
    """Registers the files, and a position delete file for each, which pyiceberg cannot write itself."""
    from pyiceberg.catalog.memory import InMemoryCatalog
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
    from pyiceberg.typedef import Record

    def entry(path: str, content: DataFileContent) -> DataFile:
        sizes = {"file_size_in_bytes": Path(path).stat().st_size, "record_count": pq.read_metadata(path).num_rows}
        file = DataFile.from_args(
            content=content, file_path=path, file_format=FileFormat.PARQUET, partition=Record(), **sizes
        )
        file.spec_id = 0
        return file

    entries = [entry(str(Path(file).resolve()), DataFileContent.DATA) for file in files]
    for number, (file, rows) in enumerate(deletes.items()):
        path = str(folder / f"deletes-{number}.parquet")
        pq.write_table(pa.table({"file_path": pa.repeat(str(Path(file).resolve()), len(rows)), "pos": rows}), path)
        entries.append(entry(path, DataFileContent.POSITION_DELETES))
    with InMemoryCatalog("benchmark", warehouse=f"file://{folder}") as catalog:
        catalog.create_namespace("tpch")
        table = catalog.create_table("tpch.lineitem", _schema_of(files), location=f"file://{folder}/table")
        with table.transaction() as transaction:
            transaction.set_properties({"schema.name-mapping.default": table.schema().name_mapping.model_dump_json()})
            with transaction.update_snapshot().fast_append() as append:
                for each in entries:
                    append.append_data_file(each)
    return folder / "table"
