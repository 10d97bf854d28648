import io

import pandas as pd

pd.options.display.precision = 1
SALES = pd.read_csv(io.StringIO("item,price\ntea,1.25\ntea,2\njam,4"))


def use():
    SALES.to_parquet(stored := io.BytesIO())
    means = pd.read_parquet(stored).groupby("item").price.mean()
    return {
        "means": means.to_dict(),
        "printed": means.to_string(),
        "count": SALES.price.count(),
        "fresh": [int(pd.Series(range(10**6)).sample(3).prod())],
    }
