"""Runs each page's ```python examples in order, in a folder of sample files. A ```py example is a fragment.

A page may take `dgr` for granted, and `path`, which names a file of sales.
"""

import datetime
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dgpuread as dgr

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text())]

KEYS = [1, 2, 3, 4]
DATES = [datetime.date(year, 6, 1) for year in (1994, 1995, 1998, 1999)]
MODES = ["AIR", "RAIL", "AIR", "ROAD"]
PRICES = [9.5, 20.0, 3.25, 100.0]
DISCOUNTS = [0.0, 0.05, 0.1, 0.0]
QUANTITIES = [1, 4, 10, 25]
SALES = {
    "qty": QUANTITIES,
    "price": PRICES,
    "discount": DISCOUNTS,
    "mode": MODES,
    "ship mode": MODES,
    "shipped": DATES,
    "note": ["late", None, "", None],
}
EVENTS = {"id": KEYS, "user": [{"name": name} for name in "wxyz"], "kind": list("abca"), "qty": QUANTITIES}
SAMPLES = {
    "sales.parquet": SALES,
    "events/day=2024-05-31/0.parquet": EVENTS,
    "events/day=2024-06-01/0.parquet": EVENTS,
    "orders/0.parquet": {"o_orderkey": KEYS, "o_orderdate": DATES},
    "lineitem/0.parquet": {
        "l_orderkey": [1, 3, 3, 4],
        "l_quantity": QUANTITIES,
        "l_extendedprice": PRICES,
        "l_discount": DISCOUNTS,
        "l_shipmode": MODES,
        "l_shipdate": DATES,
    },
    "train/0.parquet": {"embedding": [[0.5, 1.5]] * 4, "label": KEYS},
}


@pytest.mark.unsanitized
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, columns in SAMPLES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), name)
    text, names = page.read_text(), {"__name__": "__main__", "dgr": dgr, "path": "sales.parquet"}
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback shows the page's own line
        exec(compile(lines_above + example[1], page, "exec"), names)
