"""Prepare preference pairs for a reward model, with chains of lambda filters and maps over a DatasetDict.

With `--misspell 1` the last filter is given `num_procs`, and the script ends in the TypeError of `datasets`.
"""

import random

from datasets import load_dataset
from sample_data import digest, excerpt, parse_options, write_jsonl
from transformers import AutoTokenizer

MAX_LENGTH = 192


def make_pair(rng, number):
    chosen = excerpt(rng, 50, 500)
    rejected = chosen if number % 10 == 0 else excerpt(rng, 50, 500)
    return {"prompt": "" if number % 25 == 1 else excerpt(rng, 30, 200), "chosen": chosen, "rejected": rejected}


def main():
    args = parse_options(__doc__, rows=3000, num_proc=None, misspell=0)
    rng = random.Random(4)
    files = {
        split: write_jsonl(args.work / f"{split}.jsonl", (make_pair(rng, number) for number in range(rows)))
        for split, rows in [("train", args.rows), ("test", args.rows // 4)]
    }
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    pairs = (
        load_dataset("json", data_files=files, cache_dir=args.cache)
        .filter(lambda x: x["chosen"] != x["rejected"], num_proc=args.num_proc)
        .filter(lambda x: len(x["prompt"]) > 0, num_proc=args.num_proc)
        .map(lambda x: {"prompt": f"Question: {x['prompt']}\n\nAnswer: "}, num_proc=args.num_proc)
        .map(
            lambda x: {f"{side}_ids": tokenizer(x["prompt"] + x[side])["input_ids"] for side in ("chosen", "rejected")},
            num_proc=args.num_proc,
        )
    )
    workers = {"num_procs" if args.misspell else "num_proc": args.num_proc}
    pairs = pairs.filter(lambda x: max(len(x["chosen_ids"]), len(x["rejected_ids"])) <= MAX_LENGTH, **workers)
    for split, rows in pairs.items():
        print(split, digest(rows))


if __name__ == "__main__":
    main()
