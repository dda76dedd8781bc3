import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

import dgpuread as dgr
from tests.frame.helpers import ROWS
from tests.support import write_files


@pytest.fixture(scope="session")
def sales():
    """One table with the kinds of column that queries use. `id` counts up."""
    rng = np.random.default_rng(0)

    def with_nulls(values, kind=None):
        return pa.array(values, kind, mask=rng.random(ROWS) < 0.15)

    first = datetime.date(2020, 1, 1)
    return pa.table(
        {
            "id": np.arange(ROWS),
            "shop": with_nulls(rng.integers(7, size=ROWS), pa.int32()),
            "item": with_nulls(rng.choice(["apple", "apricot", "fig", "pear", "plum"], ROWS)),
            "qty": with_nulls(rng.integers(1, 10, ROWS)),
            "weight": with_nulls(rng.integers(400, size=ROWS) / 4),
            "price": pa.array(
                [decimal.Decimal(int(n)).scaleb(-2) for n in rng.integers(9999, size=ROWS)], pa.decimal128(9, 2)
            ),
            "day": pa.array([first + datetime.timedelta(int(n)) for n in rng.integers(900, size=ROWS)]),
        }
    )


@pytest.fixture(scope="session")
def sales_folder(sales, tmp_path_factory):
    return write_files(sales, tmp_path_factory.mktemp("sales"), 4)


@pytest.fixture
def df(sales_folder, device):
    """`sales` in four partitions."""
    return dgr.read_parquet(sales_folder, blocksize=1, device=device)


@pytest.fixture
def cpu_df(sales_folder):
    """The same, for tests of planning, which is the same for both devices."""
    return dgr.read_parquet(sales_folder, blocksize=1, device="cpu")


@pytest.fixture
def pdf(sales):
    return dgr.Table.from_arrow(sales, "cpu").to_pandas()
