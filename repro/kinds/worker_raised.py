"""Row 3 raises at once, but `datasets` shows the exception only when the other worker has finished its whole shard."""

import time

from datasets import Dataset


def parse_price(row):
    time.sleep(0.02)  # stands in for the currency service
    return {"cents": round(float(row["price"]) * 100)}


if __name__ == "__main__":
    prices = [f"{i}.99" for i in range(800)]
    prices[3] = "on request"
    print(Dataset.from_dict({"price": prices}).map(parse_price, num_proc=2))
