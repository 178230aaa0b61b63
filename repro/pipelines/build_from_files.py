"""Build a tokenized dataset from six files of uneven size, in the files' order. The fifth holds most of the rows."""

import json
import random
from pathlib import Path

from datasets import Dataset
from sample_data import digest, excerpt, parse_options, write_jsonl
from transformers import AutoTokenizer

PERCENT_OF_ROWS = [2, 3, 1, 4, 85, 5]


def read_articles(paths, tokenizer):
    for path in paths:
        with open(path, encoding="utf-8") as lines:
            for number, line in enumerate(lines):
                input_ids = tokenizer(json.loads(line)["text"], verbose=False)["input_ids"]
                yield {"file": Path(path).name, "line": number, "input_ids": input_ids}


def main():
    args = parse_options(__doc__, rows=6000, num_proc=2)
    rng = random.Random(5)
    paths = []
    for part, percent in enumerate(PERCENT_OF_ROWS):
        articles = ({"text": excerpt(rng, 1000, 3000)} for _ in range(args.rows * percent // 100))
        paths.append(write_jsonl(args.work / f"articles-{part}.jsonl", articles))

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    articles = Dataset.from_generator(
        read_articles, gen_kwargs={"paths": paths, "tokenizer": tokenizer}, num_proc=args.num_proc, cache_dir=args.cache
    )
    print("files", *dict.fromkeys(articles["file"]))
    print("train", digest(articles))


if __name__ == "__main__":
    main()
