"""Write sample Parquet files, then read and join them on a local Dask cluster.

The cluster has a worker for each GPU. With no GPU the same program runs on pyarrow.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import progress, wait

import dgpuread as dgr

FILES = 8
ITEMS_PER_ORDER = 4
REGIONS = pa.array(["Africa", "America", "Asia", "Europe", "Oceania"])


def write_samples(folder, rows):
    """orders/ and items/, with about `rows` items. Returns their size in bytes."""
    rng = np.random.default_rng(0)
    orders = max(1, rows // ITEMS_PER_ORDER // FILES)  # in each file
    for part in range(FILES):
        items = orders * ITEMS_PER_ORDER
        tables = {
            "orders": {
                "order_id": np.arange(orders) + part * orders,
                "region": REGIONS.take(rng.integers(len(REGIONS), size=orders)),
            },
            "items": {
                "order_id": rng.integers(orders * FILES, size=items),
                "quantity": rng.integers(1, 50, items, "int32"),
                "price": rng.integers(100, 10_000, items) / 100,
            },
        }
        for name, columns in tables.items():
            (folder / name).mkdir(exist_ok=True)
            pq.write_table(pa.table(columns), folder / name / f"{part}.parquet")
    return sum(path.stat().st_size for path in folder.rglob("*.parquet"))


def revenue_by_region(folder, device):
    items = dgr.read_parquet(folder / "items", device=device)
    orders = dgr.read_parquet(folder / "orders", device=device)
    sales = items.merge(orders, on="order_id")
    sales["revenue"] = sales.quantity * sales.price
    return sales.groupby("region").agg(items=("revenue", "size"), revenue=("revenue", "sum")).sort_values("region")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000, help="how many items to write (default: 4,000,000)")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "gpu"])
    parser.add_argument("--workers", type=int, help="by default, one for each GPU")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, dgr.cluster(arguments.workers, device=arguments.device) as client:
        folder = Path(name)
        size = write_samples(folder, arguments.rows)
        print(f"Wrote {2 * FILES} files, {size / 1e6:.1f} MB. The plan:\n")
        query = revenue_by_region(folder, arguments.device)
        query.explain()

        print("\nA first run, which on a GPU also compiles the kernels:")
        running = query.persist()
        progress(running)
        wait(running)
        print(f"\n\n{running.compute()}\n")
        client.cancel(running)

        start = time.perf_counter()
        result = revenue_by_region(folder, arguments.device).compute()
        seconds = time.perf_counter() - start
        rows = sum(result["items"].to_arrow().to_pylist())
        print(f"Device: {result.device}. Workers: {len(client.nthreads())}.")
        print(f"A second run took {seconds * 1e3:.0f} ms: {rows / seconds / 1e6:.1f} million rows/s, ", end="")
        print(f"{size / seconds / 1e6:.0f} MB/s of Parquet.")


if __name__ == "__main__":
    main()
