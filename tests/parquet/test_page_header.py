import numpy as np

from dgpuread.parquet.format import Codec, PageType
from dgpuread.parquet.page_header import parse_page_headers
from dgpuread.parquet.thrift import ABSENT
from tests.format.writer import data_page, dictionary_page

PAGES = [dictionary_page(bytes(8), 2), data_page(bytes(30), 5), data_page(bytes(40), 7, version=2, rows=3)]
ENCODED = [page.encode(Codec.UNCOMPRESSED) for page in PAGES]
CHUNK = np.frombuffer(b"".join(ENCODED), np.uint8)


def test_a_walk_gives_each_page():
    headers = parse_page_headers(CHUNK, np.array([0]), np.array([len(CHUNK)]))
    assert headers[["type", "offset", "compressed", "values", "rows"]].tolist() == [
        (PageType.DICTIONARY_PAGE, 0, 8, 2, ABSENT),
        (PageType.DATA_PAGE, len(ENCODED[0]), 30, 5, ABSENT),
        (PageType.DATA_PAGE_V2, len(ENCODED[0] + ENCODED[1]), 40, 7, 3),
    ]


def test_a_window_gives_the_headers_that_lie_whole_in_it():
    lengths = np.arange(len(CHUNK))
    headers = parse_page_headers(CHUNK, np.zeros_like(lengths), lengths)
    header_ends = np.cumsum([len(page) for page in ENCODED]) - [len(page.body) for page in PAGES]
    expected = np.searchsorted(header_ends, lengths, "right")
    assert np.bincount(headers["window"]).tolist() == expected.tolist()
