"""Page headers read on the host, to find the pages of a chunk that has no offset index."""

from __future__ import annotations

import numpy as np

from dgpuread.parquet.thrift import ABSENT, Chain, Field, Message, Raw

_AS_FOUND = ("header_size", "compressed", "uncompressed", "type", "rows", "definition_encoding", "repetition_encoding")
PAGE_HEADER = np.dtype([(name, "i8") for name in ("window", "offset", "values", *_AS_FOUND)])

_HEADER: Field = {
    1: "type",
    2: "uncompressed",
    3: "compressed",
    5: {1: "v1_values", 3: "definition_encoding", 4: "repetition_encoding"},
    7: {1: "entries"},
    8: {1: "v2_values", 3: "rows"},
}
_PAGES = Message("a page header", Chain("pages", Raw("header", _HEADER), body="compressed"))


def parse_page_headers(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The headers that lie whole in these windows of `data`, each of which starts at a page, as PAGE_HEADER.

    A page's body may run past its window. The walk stops at a header that is cut off or damaged. `offset` counts from
    the window's start. Only V2 pages have `rows`, and only V1 pages the encodings of their levels; others are ABSENT.
    """
    tables = _PAGES.parse(data, starts, lengths, str)
    found = tables["pages"]
    headers = np.empty(len(found), PAGE_HEADER)
    headers["window"] = np.repeat(np.arange(len(starts)), tables["message"]["pages"])
    headers["offset"] = found["header_at"] - np.asarray(starts)[headers["window"]]
    headers["values"] = np.max([found[name] for name in ("v1_values", "entries", "v2_values")], 0, initial=ABSENT)
    for name in _AS_FOUND:
        headers[name] = found[name]
    return headers
