import polars as pl

SALES = pl.DataFrame({"item": ["tea", "tea", "jam"], "price": [1, 2, 4]})


def use():
    totals = SALES.lazy().group_by("item").agg(pl.col("price").sum()).sort("item").collect()
    shuffled = pl.int_range(30, eager=True).shuffle()
    return {"totals": totals.to_dicts(), "fresh": [str(shuffled.to_list())]}
