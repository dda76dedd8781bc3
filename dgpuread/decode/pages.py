"""A batch's table of pages, made ready to be read at random: split into streams, indexed, and with deltas unpacked."""

from __future__ import annotations

import numpy as np

from dgpuread import cuda
from dgpuread.decode.faults import Faults
from dgpuread.decode.work import TABLES, carve, ceil_divide, index_streams

SECTIONS = cuda.Module("decode/sections.cu")
DELTA = cuda.Module("decode/delta.cu")

STREAMS = ("repetition", "definition", "values")
PREFIX_BYTES_PER_BLOCK = 1 << 20  # more blocks share a DELTA_BYTE_ARRAY page that decodes to more than this


def find_sections(headers: np.ndarray, leaves: cuda.Buffer, faults: Faults) -> np.ndarray:
    """A Page for each decompressed Header, with its streams found and nothing yet planned."""
    table, threads = cuda.zeros(len(headers) * TABLES.struct("Page").itemsize), SECTIONS.constant("THREADS")
    blocks = cuda.blocks_for(len(headers), threads)
    SECTIONS.launch("find_sections", blocks, threads, cuda.upload(headers), len(headers), leaves, table, faults.buffer)
    return faults.wait(table)[0].view(TABLES.struct("Page"))


def index_pages(pages: np.ndarray, leaves: cuda.Buffer, faults: Faults) -> tuple[cuda.Buffer, list[cuda.Buffer]]:
    """Upload `pages` and index their streams. Returns the table, and the scratch that it points into."""
    stream_type = TABLES.struct("Stream")
    streams = np.ndarray((len(pages), len(STREAMS)), stream_type, pages, strides=(pages.itemsize, stream_type.itemsize))
    forms, wanted = streams["form"].ravel(), streams["wanted"].ravel().astype(np.int64)
    runs, spans = forms == TABLES.constant("RUNS"), forms == TABLES.constant("SPANS")
    deltas, prefixes = forms >= TABLES.constant("DELTAS"), forms == TABLES.constant("DELTA_PREFIXES")
    marks = runs * ceil_divide(wanted, TABLES.constant("MARK_SPACING")) + (spans | deltas) * (wanted + 1)
    scratch, addresses = carve((marks + prefixes * wanted) * TABLES.struct("Mark").itemsize)
    streams["marks"] = addresses.reshape(streams.shape)
    table = cuda.upload(pages)
    for kernel, chosen in (("index_runs", runs), ("index_strings", spans)):
        page, stream = np.divmod(np.flatnonzero(chosen), len(STREAMS))
        places = table.ptr + page * pages.itemsize + stream * stream_type.itemsize
        index_streams(SECTIONS, kernel, places, streams["size"][page, stream])
    if not deltas.any():
        return table, [scratch]
    return table, [
        scratch,
        _unpack_deltas(table, np.flatnonzero(deltas) // len(STREAMS), prefixes.any(), leaves, faults),
    ]


def _unpack_deltas(
    table: cuda.Buffer, page_numbers: np.ndarray, any_prefixes: bool, leaves: cuda.Buffer, faults: Faults
) -> cuda.Buffer:
    """Returns the strings of the DELTA_BYTE_ARRAY pages."""
    count, threads, job_type = len(page_numbers), DELTA.constant("THREADS"), DELTA.struct("Prefixed")
    numbers, prefixed = cuda.upload(page_numbers.astype(np.uint32)), cuda.zeros(count * job_type.itemsize)
    DELTA.launch("unpack_deltas", count, threads, table, numbers, leaves, prefixed, faults.buffer)
    if not any_prefixes:
        return cuda.empty(0)
    jobs = faults.wait(prefixed)[0].view(job_type)
    strings, jobs["strings"] = carve(jobs["size"] + TABLES.constant("PADDING"))
    cuda.fill(strings, 0)
    sharing = 1 + min(int(jobs["size"].max()) // PREFIX_BYTES_PER_BLOCK, 255)
    DELTA.launch("join_prefixes", (count, sharing), threads, table, numbers, cuda.upload(jobs, prefixed))
    return strings
