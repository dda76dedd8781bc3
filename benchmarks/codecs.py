"""The decompressors alone, from pages in device memory to their bytes in device memory, beside nvCOMP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import nvcomp_peer
from benchmarks.harness import OURS, Bench, Case
from benchmarks.scan import LARGE_FILES, ZSTD_WORKLOADS, present
from dgpuread import cuda
from dgpuread.decode import headers as page_headers
from dgpuread.decode.codecs.lz77 import upload_pages
from dgpuread.decode.codecs.table import CODECS
from dgpuread.decode.faults import Faults
from dgpuread.decode.scratch import TABLES, size_of
from dgpuread.parquet.format import Codec
from dgpuread.parquet.runs import offsets_from_counts

WORKLOADS = {
    **dict.fromkeys((*LARGE_FILES, "documents", "lineitem-cudf"), Codec.SNAPPY),
    **dict.fromkeys(ZSTD_WORKLOADS, Codec.ZSTD),
    "lineitem-gzip": Codec.GZIP,
}
LARGE_PAGE_BYTES = 100_000_000  # at scale 10
LARGE_PAGE_GOALS = {Codec.SNAPPY: 30, Codec.ZSTD: 5}  # in GB/s
CHECKED_PAGES = 50


@dataclass(frozen=True)
class Streams:
    """Compressed streams that lie within `data`."""

    codec: Codec
    data: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    output_sizes: np.ndarray

    def expected(self, index: int) -> bytes:
        stream = self.data[self.starts[index] :][: self.sizes[index]]
        return pa.decompress(stream, self.output_sizes[index], self.codec.name.lower(), asbytes=True)


def pages_of(files: Sequence[str], codec: Codec) -> Streams:
    """The pages of these files that a read would decompress with `codec`. A writer may leave chunks uncompressed."""
    contents = [np.fromfile(path, np.uint8) for path in files]
    data = np.concatenate(contents)
    source, spans, base = cuda.upload(data), [], 0
    for path, content in zip(files, contents, strict=True):
        footer = pq.read_metadata(path)
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.compression == codec.name:
                    start = base + (chunk.dictionary_page_offset or chunk.data_page_offset)
                    spans.append((start, chunk.total_compressed_size, chunk.num_values))
        base += len(content)
    chunks = np.zeros(len(spans), page_headers.KERNELS.struct("Chunk"))
    chunks["at"], chunks["size"], chunks["values"] = np.array(spans).T
    chunks["codec"] = codec
    leaf = cuda.zeros(size_of("Leaf"))
    headers = page_headers.Headers(cuda.upload(chunks), source.ptr, len(data), leaf, str)
    pages = cuda.download(headers.table, TABLES.struct("Header"))
    pages = pages[pages["codec"] == codec]
    return Streams(
        codec, data, *np.array([pages["packed"] - source.ptr, pages["packed_size"], pages["body_size"]], "i8")
    )


def large_page(files: Sequence[str], codec: Codec, size: int) -> Streams:
    """One stream that holds so many bytes of lineitem's comments."""
    comments = pq.read_table(files, columns=["l_comment"])[0].cast(pa.large_string())
    text = comments.combine_chunks().buffers()[2][:size]
    data = np.frombuffer(pa.compress(text, codec.name.lower()), np.uint8)
    return Streams(codec, data, *np.array([[0], [len(data)], [len(text)]]))


def time_decompression(case: Case, streams: Streams, with_peer: bool) -> None:
    case.record["bytes"] = int(streams.output_sizes.sum())
    places = offsets_from_counts(-(-streams.output_sizes // 32) * 32)
    source, output = cuda.upload(streams.data), cuda.empty(places[-1])
    headers = np.zeros(len(streams.starts), TABLES.struct("Header"))
    headers["packed"], headers["packed_size"] = source.ptr + streams.starts, streams.sizes
    headers["body"], headers["body_size"] = output.ptr + places[:-1], streams.output_sizes
    headers["codec"], headers["chunk"] = streams.codec, range(len(headers))
    pages = upload_pages(headers, Faults(cuda.zeros(8), "page {}".format))

    def ours() -> None:
        CODECS[streams.codec].on_gpu(streams.codec, pages)
        pages.faults.wait()

    contenders = {OURS: ours} | ({nvcomp_peer.NAME: nvcomp_peer.prepare(streams.codec, headers)} if with_peer else {})
    for who, decompress in contenders.items():
        cuda.fill(output, 0)
        if case.time(who, decompress):
            raise AssertionError(f"{who} refused a page")
        for index in range(0, len(headers), -(-len(headers) // CHECKED_PAGES)):
            found = cuda.download(output.view(places[index], int(streams.output_sizes[index])))
            if found.tobytes() != streams.expected(index):
                raise AssertionError(f"{who} gave the wrong bytes for page {index}")


def run(bench: Bench) -> None:
    if bench.device != "gpu":
        return
    with_peer = nvcomp_peer.available() and bench.peer("nvidia.libnvcomp") is not None
    for workload in present(bench, list(WORKLOADS)):
        for name, count, goal in (("one file", 1, 3), ("four files", 4, 1.5)):
            with bench.case(name, workload) as case, cuda.stream_scope():
                time_decompression(case, pages_of(bench.files(workload)[:count], WORKLOADS[workload]), with_peer)
                case.speedup(nvcomp_peer.NAME, goal)
    for workload in present(bench, ["tpch/lineitem"]):
        for codec, goal in LARGE_PAGE_GOALS.items():
            with bench.case(f"one large {codec.name} page", workload) as case, cuda.stream_scope():
                page = large_page(bench.files(workload)[:2], codec, int(LARGE_PAGE_BYTES * bench.scale / 10))
                time_decompression(case, page, with_peer=False)
                case.goal("GB/s", case.record["bytes"] / case.record["ms"][OURS] / 1e6, at_least=goal)
