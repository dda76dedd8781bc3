"""Ten TPC-H queries, written with dgpuread's DataFrame.

    tpchgen-cli parquet -s 1 -p 4 -o /tmp/tpch
    python examples/tpch/queries.py /tmp/tpch 1 6

Each query takes `read`, which gives the lazy frame of a table, and returns a lazy result. They name no columns to
read and put their filters where SQL would, since the optimizer moves both into the scans.
"""

import argparse
from datetime import date
from decimal import Decimal
from pathlib import Path

import dgpuread as dgr


def reader(folder, **options):
    """`read` for a folder that holds a folder of Parquet files for each table."""
    return lambda table: dgr.read_parquet(str(Path(folder) / table), **options)


def discounted(items):
    return items.l_extendedprice * (1 - items.l_discount)


def during(dates, first, end):
    return dates.between(first, end, inclusive="left")


def q1(read):
    """Pricing summary."""
    items = read("lineitem")
    items = items[items.l_shipdate <= date(1998, 9, 2)]
    items["disc_price"] = discounted(items)
    items["charge"] = items.disc_price * (1 + items.l_tax)
    summary = items.groupby(["l_returnflag", "l_linestatus"]).agg(
        sum_qty=("l_quantity", "sum"),
        sum_base_price=("l_extendedprice", "sum"),
        sum_disc_price=("disc_price", "sum"),
        sum_charge=("charge", "sum"),
        avg_qty=("l_quantity", "mean"),
        avg_price=("l_extendedprice", "mean"),
        avg_disc=("l_discount", "mean"),
        count_order=("l_quantity", "size"),
    )
    return summary.sort_values(["l_returnflag", "l_linestatus"])


def q3(read):
    """Shipping priority."""
    day = date(1995, 3, 15)
    orders = read("customer").merge(read("orders"), left_on="c_custkey", right_on="o_custkey")
    items = orders.merge(read("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
    items = items[(items.c_mktsegment == "BUILDING") & (items.o_orderdate < day) & (items.l_shipdate > day)]
    items["revenue"] = discounted(items)
    totals = items.groupby(["l_orderkey", "o_orderdate", "o_shippriority"]).agg({"revenue": "sum"})
    totals = totals[["l_orderkey", "revenue", "o_orderdate", "o_shippriority"]]
    return totals.sort_values(["revenue", "o_orderdate"], ascending=[False, True]).head(10, compute=False)


def q4(read):
    """Order priority checking."""
    late = read("lineitem").query("l_commitdate < l_receiptdate")
    orders = read("orders").merge(late, left_on="o_orderkey", right_on="l_orderkey", how="leftsemi")
    orders = orders[during(orders.o_orderdate, date(1993, 7, 1), date(1993, 10, 1))]
    return orders.groupby("o_orderpriority").agg(order_count=("o_orderkey", "size")).sort_values("o_orderpriority")


def q5(read):
    """Local supplier volume."""
    items = (
        read("region")
        .merge(read("nation"), left_on="r_regionkey", right_on="n_regionkey")
        .merge(read("customer"), left_on="n_nationkey", right_on="c_nationkey")
        .merge(read("orders"), left_on="c_custkey", right_on="o_custkey")
        .merge(read("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
        .merge(read("supplier"), left_on=["l_suppkey", "n_nationkey"], right_on=["s_suppkey", "s_nationkey"])
    )
    items = items[(items.r_name == "ASIA") & during(items.o_orderdate, date(1994, 1, 1), date(1995, 1, 1))]
    totals = items.assign(revenue=discounted).groupby("n_name").agg({"revenue": "sum"})
    return totals.sort_values("revenue", ascending=False)


def q6(read):
    """Forecasting revenue change."""
    items = read("lineitem")
    items = items[
        during(items.l_shipdate, date(1994, 1, 1), date(1995, 1, 1))
        & items.l_discount.between(Decimal("0.05"), Decimal("0.07"))
        & (items.l_quantity < 24)
    ]
    return (items.l_extendedprice * items.l_discount).sum().to_frame("revenue")


def q10(read):
    """Returned item reporting."""
    items = (
        read("orders")
        .merge(read("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
        .merge(read("customer"), left_on="o_custkey", right_on="c_custkey")
        .merge(read("nation"), left_on="c_nationkey", right_on="n_nationkey")
    )
    items = items[during(items.o_orderdate, date(1993, 10, 1), date(1994, 1, 1)) & (items.l_returnflag == "R")]
    customer = ["c_custkey", "c_name", "c_acctbal", "n_name", "c_address", "c_phone", "c_comment"]
    totals = items.assign(revenue=discounted).groupby(customer).agg({"revenue": "sum"})
    return totals.nlargest(20, "revenue")[[*customer[:2], "revenue", *customer[2:]]]


def q12(read):
    """Shipping modes and order priority."""
    items = read("orders").merge(read("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
    items = items.query("l_shipmode in ('MAIL', 'SHIP') and l_shipdate < l_commitdate < l_receiptdate")
    items = items[during(items.l_receiptdate, date(1994, 1, 1), date(1995, 1, 1))]
    high = items.o_orderpriority.isin(["1-URGENT", "2-HIGH"])
    items = items.assign(high_line_count=high.astype("int64"), low_line_count=(~high).astype("int64"))
    return items.groupby("l_shipmode")[["high_line_count", "low_line_count"]].sum().sort_values("l_shipmode")


def q14(read):
    """Promotion effect."""
    items = read("lineitem").merge(read("part"), left_on="l_partkey", right_on="p_partkey")
    items = items[during(items.l_shipdate, date(1995, 9, 1), date(1995, 10, 1))]
    revenue = discounted(items)
    promoted = revenue.where(items.p_type.str.startswith("PROMO"), 0)
    return (100.0 * promoted.sum() / revenue.sum()).to_frame("promo_revenue")


def q18(read):
    """Large volume customer."""
    items = read("lineitem")
    large = items.groupby("l_orderkey").agg(total=("l_quantity", "sum")).query("total > 300")
    orders = read("orders").merge(large, left_on="o_orderkey", right_on="l_orderkey", how="leftsemi")
    orders = orders.merge(read("customer"), left_on="o_custkey", right_on="c_custkey")
    items = orders.merge(items, left_on="o_orderkey", right_on="l_orderkey")
    order = ["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice"]
    totals = items.groupby(order).agg(quantity=("l_quantity", "sum"))
    return totals.sort_values(["o_totalprice", "o_orderdate"], ascending=[False, True]).head(100, compute=False)


def q19(read):
    """Discounted revenue."""
    items = read("lineitem").merge(read("part"), left_on="l_partkey", right_on="p_partkey")

    def offer(brand, containers, quantity, size):
        return (
            (items.p_brand == brand)
            & items.p_container.isin(containers)
            & items.l_quantity.between(quantity, quantity + 10)
            & items.p_size.between(1, size)
        )

    offers = (
        offer("Brand#12", ["SM CASE", "SM BOX", "SM PACK", "SM PKG"], 1, 5)
        | offer("Brand#23", ["MED BAG", "MED BOX", "MED PKG", "MED PACK"], 10, 10)
        | offer("Brand#34", ["LG CASE", "LG BOX", "LG PACK", "LG PKG"], 20, 15)
    )
    by_air = items.l_shipmode.isin(["AIR", "AIR REG"]) & (items.l_shipinstruct == "DELIVER IN PERSON")
    return discounted(items[offers & by_air]).sum().to_frame("revenue")


QUERIES = {1: q1, 3: q3, 4: q4, 5: q5, 6: q6, 10: q10, 12: q12, 14: q14, 18: q18, 19: q19}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="holds lineitem/, orders/ and the other tables")
    parser.add_argument("queries", nargs="*", type=int, help=f"any of {list(QUERIES)}; all by default")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "gpu"])
    parser.add_argument("--explain", action="store_true", help="print each plan too")
    arguments = parser.parse_args()
    if unknown := set(arguments.queries) - set(QUERIES):
        parser.error(f"there is no query {min(unknown)}; choose from {list(QUERIES)}")
    for number in arguments.queries or QUERIES:
        result = QUERIES[number](reader(arguments.folder, device=arguments.device))
        print(f"Q{number}: {QUERIES[number].__doc__}")
        if arguments.explain:
            result.explain()
        print(result.compute(), end="\n\n")


if __name__ == "__main__":
    main()
