"""The 22 TPC-H queries, written with dgpuread's DataFrame.

    tpchgen-cli parquet -s 1 -p 4 -o /tmp/tpch
    python examples/tpch/queries.py /tmp/tpch 1 6

Each query takes `read`, which gives the lazy frame of a table, and returns a lazy result. They name no columns to
read, since the optimizer finds those, and it moves filters into the scans. Joins run in the order in which they are
written, so each query starts with its most selective table.
"""

import argparse
import functools
from datetime import date
from decimal import Decimal
from pathlib import Path

import dgpuread as dgr


def reader(folder, **options):
    """`read` for a folder that holds a folder of Parquet files for each table. It opens each table once."""
    opened = functools.cache(lambda table: dgr.read_parquet(str(Path(folder) / table), **options))
    return lambda table: opened(table).copy()


def discounted(items):
    return items.l_extendedprice * (1 - items.l_discount)


def during(dates, first, end):
    return dates.between(first, end, inclusive="left")


def nations_in(read, region):
    regions = read("region")
    return regions[regions.r_name == region].merge(read("nation"), left_on="r_regionkey", right_on="n_regionkey")


def suppliers_in(read, *names):
    nations = read("nation")
    return nations[nations.n_name.isin(names)].merge(read("supplier"), left_on="n_nationkey", right_on="s_nationkey")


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


def q2(read):
    """Minimum cost supplier."""
    parts = read("part")
    parts = parts[(parts.p_size == 15) & parts.p_type.str.endswith("BRASS")]
    suppliers = nations_in(read, "EUROPE").merge(read("supplier"), left_on="n_nationkey", right_on="s_nationkey")
    offers = parts.merge(read("partsupp"), left_on="p_partkey", right_on="ps_partkey")
    offers = offers.merge(suppliers, left_on="ps_suppkey", right_on="s_suppkey")
    best = offers.merge(offers.groupby("p_partkey").ps_supplycost.min(), "leftsemi")
    best = best.sort_values(["s_acctbal", "n_name", "s_name", "p_partkey"], ascending=[False, True, True, True])
    shown = ["s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", "s_address", "s_phone", "s_comment"]
    return best.head(100, compute=False)[shown]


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


def q7(read):
    """Volume shipping."""
    names = ["FRANCE", "GERMANY"]
    items = suppliers_in(read, *names).merge(read("lineitem"), left_on="s_suppkey", right_on="l_suppkey")
    items = items[during(items.l_shipdate, date(1995, 1, 1), date(1997, 1, 1))]
    customers = read("nation").merge(read("customer"), left_on="n_nationkey", right_on="c_nationkey")
    orders = customers[customers.n_name.isin(names)].merge(read("orders"), left_on="c_custkey", right_on="o_custkey")
    items = items.rename(columns={"n_name": "supp_nation"}).merge(
        orders.rename(columns={"n_name": "cust_nation"}), left_on="l_orderkey", right_on="o_orderkey"
    )
    items = items[items.supp_nation != items.cust_nation].assign(l_year=items.l_shipdate.dt.year, revenue=discounted)
    keys = ["supp_nation", "cust_nation", "l_year"]
    return items.groupby(keys).agg({"revenue": "sum"}).sort_values(keys)


def q8(read):
    """National market share."""
    customers = nations_in(read, "AMERICA").merge(read("customer"), left_on="n_nationkey", right_on="c_nationkey")
    items = (
        read("part")
        .query("p_type == 'ECONOMY ANODIZED STEEL'")
        .merge(read("lineitem"), left_on="p_partkey", right_on="l_partkey")
        .merge(read("orders"), left_on="l_orderkey", right_on="o_orderkey")
        .merge(customers, "leftsemi", left_on="o_custkey", right_on="c_custkey")
        .merge(read("supplier"), left_on="l_suppkey", right_on="s_suppkey")
        .merge(read("nation"), left_on="s_nationkey", right_on="n_nationkey")
    )
    items = items[during(items.o_orderdate, date(1995, 1, 1), date(1997, 1, 1))]
    volume = discounted(items)
    items = items.assign(o_year=items.o_orderdate.dt.year, total=volume, own=volume.where(items.n_name == "BRAZIL", 0))
    years = items.groupby("o_year", sort=True)[["own", "total"]].sum()
    return years.assign(mkt_share=years.own / years.total)[["o_year", "mkt_share"]]


def q9(read):
    """Product type profit measure."""
    parts = read("part")
    items = (
        parts[parts.p_name.str.contains("green")]
        .merge(read("partsupp"), left_on="p_partkey", right_on="ps_partkey")
        .merge(read("supplier"), left_on="ps_suppkey", right_on="s_suppkey")
        .merge(read("lineitem"), left_on=["ps_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .merge(read("orders"), left_on="l_orderkey", right_on="o_orderkey")
        .merge(read("nation"), left_on="s_nationkey", right_on="n_nationkey")
    )
    profit = discounted(items) - items.ps_supplycost * items.l_quantity
    items = items.assign(nation=items.n_name, o_year=items.o_orderdate.dt.year, sum_profit=profit)
    totals = items.groupby(["nation", "o_year"]).agg({"sum_profit": "sum"})
    return totals.sort_values(["nation", "o_year"], ascending=[True, False])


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


def q11(read):
    """Important stock identification."""
    stock = read("partsupp").merge(suppliers_in(read, "GERMANY"), left_on="ps_suppkey", right_on="s_suppkey")
    values = stock.assign(value=stock.ps_supplycost * stock.ps_availqty).groupby("ps_partkey").value.sum()
    # The share that counts as important is 0.0001 over the scale factor, which is one over the number of suppliers.
    important = values[values * len(read("supplier")) > values.sum()]
    return important.sort_values(["value", "ps_partkey"], ascending=[False, True])


def q12(read):
    """Shipping modes and order priority."""
    items = read("orders").merge(read("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
    items = items.query("l_shipmode in ('MAIL', 'SHIP') and l_shipdate < l_commitdate < l_receiptdate")
    items = items[during(items.l_receiptdate, date(1994, 1, 1), date(1995, 1, 1))]
    high = items.o_orderpriority.isin(["1-URGENT", "2-HIGH"])
    items = items.assign(high_line_count=high.astype("int64"), low_line_count=(~high).astype("int64"))
    return items.groupby("l_shipmode")[["high_line_count", "low_line_count"]].sum().sort_values("l_shipmode")


def q13(read):
    """Customer distribution."""
    orders = read("orders")
    counts = orders[~orders.o_comment.str.contains("special.*requests")].groupby("o_custkey").size().rename("c_count")
    customers = read("customer").merge(counts, "left", left_on="c_custkey", right_index=True).fillna({"c_count": 0})
    return customers.groupby("c_count").size().rename("custdist").sort_values(["custdist", "c_count"], ascending=False)


def q14(read):
    """Promotion effect."""
    items = read("lineitem").merge(read("part"), left_on="l_partkey", right_on="p_partkey")
    items = items[during(items.l_shipdate, date(1995, 9, 1), date(1995, 10, 1))]
    revenue = discounted(items)
    promoted = revenue.where(items.p_type.str.startswith("PROMO"), 0)
    return (100.0 * promoted.sum() / revenue.sum()).to_frame("promo_revenue")


def q15(read):
    """Top supplier."""
    items = read("lineitem")
    items = items[during(items.l_shipdate, date(1996, 1, 1), date(1996, 4, 1))]
    revenue = items.assign(total_revenue=discounted).groupby("l_suppkey").total_revenue.sum()
    best = read("supplier").merge(revenue[revenue == revenue.max()], left_on="s_suppkey", right_index=True)
    return best.sort_values("s_suppkey")[["s_suppkey", "s_name", "s_address", "s_phone", "total_revenue"]]


def q16(read):
    """Parts and supplier relationship."""
    parts, suppliers = read("part"), read("supplier")
    parts = parts[
        (parts.p_brand != "Brand#45")
        & ~parts.p_type.str.startswith("MEDIUM POLISHED")
        & parts.p_size.isin([49, 14, 23, 45, 19, 3, 36, 9])
    ]
    offers = parts.merge(read("partsupp"), left_on="p_partkey", right_on="ps_partkey")
    criticized = suppliers[suppliers.s_comment.str.contains("Customer.*Complaints")]
    offers = offers[~offers.ps_suppkey.isin(criticized.s_suppkey)]
    kinds = ["p_brand", "p_type", "p_size"]
    counts = offers.groupby(kinds).agg(supplier_cnt=("ps_suppkey", "nunique"))
    return counts.sort_values(["supplier_cnt", *kinds], ascending=[False, True, True, True])


def q17(read):
    """Small-quantity-order revenue."""
    parts = read("part").query("p_brand == 'Brand#23' and p_container == 'MED BOX'")
    items = read("lineitem").merge(parts, left_on="l_partkey", right_on="p_partkey")
    items = items.merge(items.groupby("l_partkey").agg(usual=("l_quantity", "mean")))
    return (items[items.l_quantity < 0.2 * items.usual].l_extendedprice.sum() / 7.0).to_frame("avg_yearly")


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


def q20(read):
    """Potential part promotion."""
    parts, items = read("part"), read("lineitem")
    stock = read("partsupp").merge(suppliers_in(read, "CANADA"), left_on="ps_suppkey", right_on="s_suppkey")
    stock = stock.merge(parts[parts.p_name.str.startswith("forest")], left_on="ps_partkey", right_on="p_partkey")
    items = items[during(items.l_shipdate, date(1994, 1, 1), date(1995, 1, 1))]
    items = stock.merge(items, left_on=["ps_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
    offers = items.groupby(["s_name", "s_address", "ps_partkey", "ps_availqty"]).agg(shipped=("l_quantity", "sum"))
    excess = offers[2 * offers.ps_availqty > offers.shipped]
    return excess.groupby(["s_name", "s_address"]).size().sort_values("s_name")[["s_name", "s_address"]]


def q21(read):
    """Suppliers who kept orders waiting."""
    items = read("lineitem")
    items["late"] = items.l_suppkey.where(items.l_receiptdate > items.l_commitdate)
    orders = items.groupby("l_orderkey").agg(
        low=("l_suppkey", "min"),
        high=("l_suppkey", "max"),
        late_low=("late", "min"),
        late_high=("late", "max"),
        numwait=("late", "count"),
    )
    # These orders have several suppliers, of whom exactly one was late.
    waiting = orders[(orders.low != orders.high) & (orders.late_low == orders.late_high)]
    waiting = waiting.merge(suppliers_in(read, "SAUDI ARABIA"), left_on="late_low", right_on="s_suppkey")
    waiting = waiting.merge(read("orders"), left_on="l_orderkey", right_on="o_orderkey").query("o_orderstatus == 'F'")
    totals = waiting.groupby("s_name").agg({"numwait": "sum"})
    return totals.sort_values(["numwait", "s_name"], ascending=[False, True]).head(100, compute=False)


def q22(read):
    """Global sales opportunity."""
    customers = read("customer")
    customers["cntrycode"] = customers.c_phone.str[:2]
    customers = customers[customers.cntrycode.isin(["13", "31", "23", "29", "30", "18", "17"])]
    balance = customers.c_acctbal
    rich = customers[balance > balance.where(balance > 0).mean()]
    idle = rich.merge(read("orders"), "leftanti", left_on="c_custkey", right_on="o_custkey")
    return idle.groupby("cntrycode", sort=True).agg(numcust=("c_custkey", "size"), totacctbal=("c_acctbal", "sum"))


QUERIES = dict(
    enumerate([q1, q2, q3, q4, q5, q6, q7, q8, q9, q10, q11, q12, q13, q14, q15, q16, q17, q18, q19, q20, q21, q22], 1)
)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="holds lineitem/, orders/ and the other tables")
    parser.add_argument("queries", nargs="*", type=int, help="numbers from 1 to 22; all by default")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "gpu"])
    parser.add_argument("--explain", action="store_true", help="print each plan too")
    arguments = parser.parse_args()
    if unknown := set(arguments.queries) - set(QUERIES):
        parser.error(f"there is no query {min(unknown)}; choose from 1 to {len(QUERIES)}")
    for number in arguments.queries or QUERIES:
        result = QUERIES[number](reader(arguments.folder, device=arguments.device))
        print(f"Q{number}: {QUERIES[number].__doc__}")
        if arguments.explain:
            result.explain()
        print(result.compute(), end="\n\n")


if __name__ == "__main__":
    main()
