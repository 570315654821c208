"""A Dask cluster of two workers shuffles a table, through UCXX. README.md says how to run it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

PARTS, ROWS = 8, 250_000


def make_part(part: int) -> pd.DataFrame:
    ids = np.arange(part * ROWS, (part + 1) * ROWS)
    return pd.DataFrame({"customer": ids % 1000, "amount": ids % 7})


if __name__ == "__main__":
    cluster = LocalCluster(protocol="ucx", host="127.0.0.1", n_workers=2, dashboard_address=None)
    with cluster, Client(cluster):
        # After the shuffle, all of a customer's rows are in one part.
        orders = dd.from_map(make_part, range(PARTS)).shuffle("customer")
        totals = orders.map_partitions(lambda part: part.groupby("customer").amount.sum()).compute()
        print(f"{len(totals)} customers spent {totals.sum()}")
