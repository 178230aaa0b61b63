"""Row 2718 is of ordinary size, but makes a pattern with nested quantifiers backtrack for seconds.

--fixed uses a pattern that accepts the same titles and can match each in only one way.
"""

import math
import re
import sys

from datasets import Dataset
from pace import scale_for

BACKTRACKING = re.compile(r"(\w+ ?)+")
PLAIN_WORDS = re.compile(r"\w+( \w+)* ?") if "--fixed" in sys.argv else BACKTRACKING


def check_title(row):
    return {"plain": PLAIN_WORDS.fullmatch(row["title"]) is not None}


if __name__ == "__main__":
    doublings = math.ceil(math.log2(scale_for(6, lambda: BACKTRACKING.fullmatch("a" * 19 + "!"))))
    titles = [f"folding garden chair model {i}" for i in range(4000)]
    titles[2718] = "a" * (19 + doublings) + "!"  # each letter doubles the cost
    print(Dataset.from_dict({"title": titles}).map(check_title, num_proc=2))
