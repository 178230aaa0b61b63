"""Row 1637 is a book among short notes, and listing its distinct words takes nearly all the time.

--fixed cuts each text before the work is done.
"""

import sys

from datasets import Dataset
from pace import scale_for

LONGEST = 10_000 if "--fixed" in sys.argv else None


def first_words(row):
    seen = []
    for word in row["text"][:LONGEST].split():
        if word not in seen:
            seen.append(word)
    return {"first_words": seen[:50]}


def document(words):
    return " ".join(f"w{number:07d}" for number in range(words))


if __name__ == "__main__":
    words = [f"w{number:07d}" for number in range(2000)]
    scale = scale_for(8, lambda: [words.index(word) for word in words], power=2)
    texts = [document(40 + i % 80) for i in range(2000)]
    texts[1637] = document(round(len(words) * scale))
    print(Dataset.from_dict({"text": texts}).map(first_words, num_proc=2))
