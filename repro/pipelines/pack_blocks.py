"""Tokenize in batches, then pack the tokens into blocks for causal language modelling."""

import random

from datasets import load_dataset
from sample_data import digest, excerpt, parse_options, write_file
from transformers import AutoTokenizer

BLOCK_SIZE = 128


def main():
    args = parse_options(__doc__, rows=20_000, num_proc=1)
    rng = random.Random(2)
    files = {
        split: write_file(args.work / f"{split}.txt", (excerpt(rng, 100, 900) for _ in range(rows)))
        for split, rows in [("train", args.rows), ("validation", args.rows // 10)]
    }
    raw = load_dataset("text", data_files=files, cache_dir=args.cache)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    def tokenize(batch):
        return tokenizer(batch["text"])

    def pack(batch):
        joined = {name: sum(batch[name], []) for name in batch}
        usable = len(joined["input_ids"]) // BLOCK_SIZE * BLOCK_SIZE  # the remainder is dropped
        blocks = {name: [ids[i : i + BLOCK_SIZE] for i in range(0, usable, BLOCK_SIZE)] for name, ids in joined.items()}
        blocks["labels"] = blocks["input_ids"].copy()
        return blocks

    tokenized = raw.map(tokenize, batched=True, num_proc=args.num_proc, remove_columns=["text"])
    packed = tokenized.map(pack, batched=True, num_proc=args.num_proc)
    for split, blocks in packed.items():
        print(split, digest(blocks))


if __name__ == "__main__":
    main()
