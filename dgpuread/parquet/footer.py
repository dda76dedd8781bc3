"""The footers of many files as flat arrays of files, row groups and column chunks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dgpuread.errors import CorruptFileError, Error, UnsupportedError
from dgpuread.parquet.distinct import distinct_schemas
from dgpuread.parquet.format import MAGIC, Encoding, PageType
from dgpuread.parquet.runs import firsts, offsets_from_counts
from dgpuread.parquet.schema import FileSchema
from dgpuread.parquet.thrift import ABSENT, Binary, Bits, Field, Message, Raw, Rows, bytes_of, changes

TAIL_BYTES = 8  # the footer's length, and MAGIC
HEAD_BYTES = 64  # enough to tell what a file is when it is not Parquet
MAX_FOOTER_BYTES = 256 << 20
MAX_CLAIM = 1 << 40  # rows, values or uncompressed bytes in one column chunk
ENCRYPTED_MAGIC = b"PARE"
DICTIONARY_HEADER_BYTES = 100  # an upper bound on the size of a dictionary page's header
# How much to read of a Bloom filter whose length is not stated. parquet-mr wrote those, of up to 1 MiB by default.
UNSIZED_BLOOM_BYTES = (1 << 20) + 64


def _table(*columns: str) -> np.dtype:
    return np.dtype([(column, "i8") for column in columns])


FILE = _table("schema", "first_row_group", "row_groups", "num_rows", "footer_start")
ROW_GROUP = _table("file", "num_rows", "first_chunk")
CHUNK = _table("entry_at", "entry_size", "codec", "values", "uncompressed", "size", "start", "row_group")
_EXTRA_RANGES = ("dictionary", "offset_index", "column_index", "bloom")
EXTRAS = _table(*(f"{name}_{part}" for name in _EXTRA_RANGES for part in ("start", "size")))

# What every read needs of a column chunk. The rest is parsed from the chunk's entry in the footer when it is needed.
# The parsed table is reused as the CHUNK table, once its last two columns have been overwritten.
_CHUNK: Field = {3: {4: "codec", 5: "values", 6: "uncompressed", 7: "size", 9: "data_page", 11: "dictionary_page"}}
_FOOTER = Message(
    "the footer",
    {
        2: Raw("elements"),
        3: "num_rows",
        4: Rows("row_groups", {1: Rows("chunks", Raw("entry", _CHUNK)), 3: "num_rows"}),
        5: Raw("metadata", Rows("pairs", {1: Binary("key"), 2: Binary("value")})),
        6: Raw("writer", Binary("created_by")),
        7: Raw("orders"),
        8: Raw("encryption"),
    },
)
_FILE_PATH = Message("the footer", {1: Binary("path")})
_EXTRAS = Message(
    "the footer",
    {
        3: {
            2: Bits("encodings"),
            9: "data_page",
            13: Rows("encoding_stats", {1: "type", 2: "encoding", 3: "count"}),
            14: "bloom_start",
            15: "bloom_size",
        },
        4: "offset_index_start",
        5: "offset_index_size",
        6: "column_index_start",
        7: "column_index_size",
    },
)


@dataclass(frozen=True)
class Footers:
    """Tables of FILE, ROW_GROUP and CHUNK, which refer to each other's rows by number.

    A leaf's chunk in a row group is number `first_chunk + leaf.index`. The chunks of an empty row group have no bytes.
    """

    data: np.ndarray  # the encoded footers
    names: Sequence[str]
    schemas: list[FileSchema]
    files: np.ndarray
    row_groups: np.ndarray
    chunks: np.ndarray
    pairs: np.ndarray  # where the keys and values of all the files' metadata lie in `data`
    range_indexes: dict[str, np.ndarray]  # pandas' named range indexes, with a RANGE_INDEX for each file

    def file_of(self, chunks: np.ndarray) -> np.ndarray:
        return self.row_groups["file"][self.chunks["row_group"][chunks]]

    def values_of(self, key: bytes) -> list[bytes]:
        """Returns the distinct values that the files' key-value metadata has for `key`, in the files' order."""
        pairs = self.pairs[self.pairs["key_size"] == len(key)]
        pairs = pairs[changes(self.data, pairs, "key") | changes(self.data, pairs, "value")]
        values = (bytes_of(self.data, pair, "value") for pair in pairs if bytes_of(self.data, pair, "key") == key)
        return list(dict.fromkeys(values))

    def schema_of(self, chunk: np.ndarray) -> FileSchema:
        return self.schemas[self.files["schema"][self.file_of(chunk)]]

    def rows_of(self, chunks: np.ndarray) -> np.ndarray:
        return self.row_groups["num_rows"][self.chunks["row_group"][chunks]]

    def namer(self, chunks: np.ndarray) -> Callable[[int], str]:
        """Returns a function from a position in `chunks` to the name of that chunk's file."""
        return lambda position: self.names[int(self.file_of(chunks[position]))]

    def parse_entries(self, message: Message, chunks: np.ndarray) -> dict[str, np.ndarray]:
        """Parses the fields that `message` declares from the footers' entries for these chunks."""
        starts, sizes = self.chunks["entry_at"][chunks], self.chunks["entry_size"][chunks]
        return message.parse(self.data, starts, sizes, self.namer(chunks))

    def parse_ranges(
        self, message: Message, chunks: np.ndarray, data: np.ndarray, sizes: np.ndarray, chosen: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Parses the `chosen` ones of the messages that were read for these chunks and lie back to back in `data`."""
        return message.parse(data, firsts(sizes)[chosen], sizes[chosen], self.namer(chunks[chosen]))

    def extras(self, chunks: np.ndarray, names: Sequence[str] = _EXTRA_RANGES) -> np.ndarray:
        """Returns where each chunk's dictionary, indexes and Bloom filter lie, as EXTRAS, for those in `names`.

        A size is 0 where there is none, or it lies outside the file. A dictionary page is given only if it holds every
        value of its chunk.
        """
        tables = self.parse_entries(_EXTRAS, chunks)
        found, extras = tables["message"], np.zeros(len(chunks), EXTRAS)
        limit = self.files["footer_start"][self.file_of(chunks)]
        for name in names:
            if name == "dictionary":
                start = self.chunks["start"][chunks]
                size = (found["data_page"] - start) * _all_dictionary(tables)
            else:
                start, size = found[f"{name}_start"], found[f"{name}_size"]
            if name == "bloom":
                size = np.where(size == ABSENT, np.minimum(limit - start, UNSIZED_BLOOM_BYTES), size)
            usable = (start >= len(MAGIC)) & (size > 0) & (size <= limit - start)
            extras[f"{name}_start"], extras[f"{name}_size"] = start * usable, size * usable
        return extras


def _all_dictionary(tables: dict[str, np.ndarray]) -> np.ndarray:
    """Returns which chunks have only dictionary-encoded data pages."""
    chunks, stats = tables["message"], tables["encoding_stats"]
    is_data = ((stats["type"] == PageType.DATA_PAGE) | (stats["type"] == PageType.DATA_PAGE_V2)) & (stats["count"] != 0)
    is_codes = (stats["encoding"] == Encoding.PLAIN_DICTIONARY) | (stats["encoding"] == Encoding.RLE_DICTIONARY)
    owner = np.repeat(np.arange(len(chunks)), chunks["encoding_stats"])
    coded = np.bincount(owner[is_data & is_codes], minlength=len(chunks)) > 0
    other = np.bincount(owner[is_data & ~is_codes], minlength=len(chunks)) > 0
    # Without page counts there is only the list of encodings. PLAIN there may be the dictionary page's encoding or a
    # data page's, so a chunk that lists it does not qualify.
    values = chunks["encodings"] & ~(1 << Encoding.RLE | 1 << Encoding.BIT_PACKED)
    return np.where(chunks["encoding_stats"] > 0, coded & ~other, values == 1 << Encoding.PLAIN_DICTIONARY)


def footer_lengths(
    tails: np.ndarray, file_sizes: np.ndarray, names: Sequence[str], head: Callable[[int], bytes]
) -> np.ndarray:
    """Returns the size of each file's footer. `tails` has a row for each file, with its last TAIL_BYTES.

    `head(i)` gives the first HEAD_BYTES of a file, and is called only to say what is wrong with it.
    """
    words = np.ascontiguousarray(tails).reshape(-1, TAIL_BYTES).view("<u4")
    lengths, room = words[:, 0].astype(np.int64), np.asarray(file_sizes) - TAIL_BYTES - len(MAGIC)
    is_parquet = (room >= 0) & (words[:, 1] == int.from_bytes(MAGIC, "little"))
    if (file := _first(~is_parquet | (lengths > np.minimum(room, MAX_FOOTER_BYTES)))) is not None:
        name, length = names[file], lengths[file]
        if not is_parquet[file]:
            raise _not_parquet(name, bytes(head(file)) if file_sizes[file] else b"")
        if length > room[file]:
            raise CorruptFileError(f"{name}: the footer claims {length:,} bytes, in a file of {file_sizes[file]:,}")
        raise UnsupportedError(f"{name}: the footer has {length:,} bytes, over the limit of {MAX_FOOTER_BYTES:,}")
    return lengths


def _first(mask: np.ndarray) -> int | None:
    """Returns the position of the first value that is true, if there is one."""
    return int(mask.argmax()) if mask.any() else None


def _encrypted(name: str) -> Error:
    return UnsupportedError(f"{name}: the file is encrypted, and Parquet encryption is not supported")


def _not_parquet(name: str, head: bytes) -> Error:
    if head.startswith(ENCRYPTED_MAGIC):
        return _encrypted(name)
    if not head:
        cause = "the file is empty"
    elif head.startswith(MAGIC):
        cause = "the file starts as Parquet but has no footer: it was cut short, or is still being written"
    elif head.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the Parquet file itself: run `git lfs pull`"
    elif not re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        cause = f"not a Parquet file: it looks like text, such as CSV or JSON, and starts with {head[:32]!r}"
    else:
        cause = f"not a Parquet file: it starts with {head[:8]!r} and does not end with {MAGIC!r}"
    return CorruptFileError(f"{name}: {cause}")


def parse_footers(
    data: np.ndarray, starts: np.ndarray, lengths: np.ndarray, file_sizes: np.ndarray, names: Sequence[str]
) -> Footers:
    """Parses the footers that lie at `starts` in `data`, and checks each against itself and its file's size."""
    tables = _FOOTER.parse(data, starts, lengths, names.__getitem__)
    found, groups = tables["message"], tables["row_groups"]
    if (file := _first(found["encryption_size"] > 0)) is not None:
        raise _encrypted(names[file])
    if (file := _first((found["elements_size"] == 0) | (found["num_rows"] < 0))) is not None:
        raise CorruptFileError(f"{names[file]}: the footer is damaged: it lacks a schema or a row count")

    files = np.empty(len(found), FILE)
    files["first_row_group"], files["row_groups"] = firsts(found["row_groups"]), found["row_groups"]
    files["footer_start"] = np.asarray(file_sizes) - TAIL_BYTES - lengths
    # The rows are added up from the row groups, because some writers leave the file's own count at 0.
    before = offsets_from_counts(groups["num_rows"])
    files["num_rows"] = before[files["first_row_group"] + files["row_groups"]] - before[files["first_row_group"]]
    schemas, files["schema"], range_indexes = distinct_schemas(data, found, tables["pairs"], names, files["num_rows"])

    row_groups = np.empty(len(groups), ROW_GROUP)
    row_groups["file"] = owner = np.repeat(np.arange(len(files)), found["row_groups"])
    row_groups["num_rows"], row_groups["first_chunk"] = groups["num_rows"], firsts(groups["chunks"])
    leaves = np.array([len(schema.leaves) for schema in schemas], np.int64)[files["schema"][owner]]
    if (group := _first((groups["chunks"] != leaves) | _outside(groups["num_rows"], MAX_CLAIM))) is not None:
        raise CorruptFileError(
            f"{names[owner[group]]}: a row group claims {groups['num_rows'][group]:,} rows"
            f" and {groups['chunks'][group]} of the schema's {leaves[group]} columns"
        )

    footers = Footers(
        data, names, schemas, files, row_groups, tables["chunks"].view(CHUNK), tables["pairs"], range_indexes
    )
    _locate_chunks(footers, tables["chunks"], leaves)
    return footers


def _outside(values: np.ndarray, limit: int) -> np.ndarray:
    return values.view(np.uint64) > limit  # as an unsigned number, a negative one is very large


def _locate_chunks(footers: Footers, found: np.ndarray, per_group: np.ndarray) -> None:
    """Fills in each chunk's start and row group, and checks that it lies within its file."""
    chunks, groups = footers.chunks, footers.row_groups
    # A dictionary offset of 0 means none. Some writers omit that offset, and point `data_page` at the dictionary page.
    dictionary, first_data = found["dictionary_page"], found["data_page"]
    start = np.where((dictionary > 0) & (dictionary < first_data), dictionary, first_data)
    chunks["start"], chunks["row_group"] = start, np.repeat(np.arange(len(groups)), per_group)
    rows = np.repeat(groups["num_rows"], per_group)
    has_rows = rows > 0
    size, room = found["size"], np.repeat(footers.files["footer_start"][groups["file"]], per_group) - start
    faults = {
        "lies outside the file's data": (start < len(MAGIC)) | (size <= 0) | (size > room),
        "claims fewer values than rows": found["values"] < rows,
        f"claims a size outside 0 to {MAX_CLAIM:,}": _outside(found["values"] | found["uncompressed"], MAX_CLAIM),
        "has no valid codec": _outside(found["codec"], 2**31 - 1),
    }
    for cause, faulty in faults.items():
        if (chunk := _first(faulty & has_rows)) is not None:
            raise _chunk_error(footers, chunk, cause)

    # Old versions of parquet-mr left the dictionary page's header out of the size.
    short = np.array([schema.written_before("parquet-mr", (1, 2, 9)) for schema in footers.schemas], bool)
    if short.any():
        padding = DICTIONARY_HEADER_BYTES * np.repeat(short[footers.files["schema"][groups["file"]]], per_group)
        gap = np.roll(start, -1) - start
        chunks["size"] = np.minimum(size + padding, np.where((gap >= size) & (gap < room), gap, room))
    if not groups["num_rows"].all():
        for column in ("start", "size", "uncompressed", "values", "codec"):
            chunks[column][~has_rows] = 0


def _chunk_error(footers: Footers, chunk: int, cause: str) -> Error:
    group = footers.chunks["row_group"][chunk]
    file = footers.row_groups["file"][group]
    name = footers.names[file]
    (entry,) = footers.parse_entries(_FILE_PATH, np.array([chunk]))["message"]
    path = bytes_of(footers.data, entry, "path").decode(errors="replace")
    # Some writers give a data file its own name as file_path.
    if path and (footers.files["footer_start"][file] <= len(MAGIC) or not name.endswith(path.rpartition("/")[2])):
        return UnsupportedError(
            f"{name}: its column chunks lie in other files (file_path is {path!r:.200}), as those of a _metadata"
            " summary do. Read the folder or the data files themselves"
        )
    leaf = footers.schemas[footers.files["schema"][file]].leaves[chunk - footers.row_groups["first_chunk"][group]]
    number = group - footers.files["first_row_group"][file]
    return CorruptFileError(f"{name}: column {leaf.name!r} of row group {number} {cause}")
