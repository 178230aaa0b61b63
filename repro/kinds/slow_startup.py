"""The function captures a large catalogue, which is hashed and then pickled for each worker before the first row.

--fixed has each process load the catalogue from a file, so that the function captures only the path.
"""

import json
import sys
import tempfile

from datasets import Dataset
from datasets.fingerprint import Hasher
from pace import scale_for

loaded = {}


def make_catalogue(items):
    return {f"sku{i}": {"price": i % 50 + 0.99, "tags": [f"aisle{i % 97}"]} for i in range(items)}


def make_pricer(catalogue):
    def add_price(order):
        return {"total": catalogue[order["sku"]]["price"] * order["quantity"]}

    return add_price


def add_price_from_file(order, path):
    if not loaded:
        with open(path) as file:
            loaded.update(json.load(file))
    return {"total": loaded[order["sku"]]["price"] * order["quantity"]}


if __name__ == "__main__":
    catalogue = make_catalogue(round(2000 * scale_for(3, lambda: Hasher.hash(make_catalogue(2000)))))
    orders = Dataset.from_dict({"sku": list(catalogue)[:2000], "quantity": [1, 2, 3, 4] * 500})
    if "--fixed" in sys.argv:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as saved:
            json.dump(catalogue, saved)
            saved.flush()
            print(orders.map(add_price_from_file, fn_kwargs={"path": saved.name}, num_proc=2))
    else:
        print(orders.map(make_pricer(catalogue), num_proc=2))
