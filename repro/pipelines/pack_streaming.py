"""Tokenize with padding and pack into blocks, in very large batches. The train split is streamed."""

import logging
import random

from datasets import load_dataset
from sample_data import digest, excerpt, parse_options, write_jsonl
from transformers import AutoTokenizer

BLOCK_SIZE = 256


def make_tokenize(tokenizer, logger):
    def tokenize(batch):
        logger.info("tokenizing %d texts", len(batch["text"]))
        return tokenizer(batch["text"], padding="max_length", truncation=True, max_length=128)

    return tokenize


def pack(batch):
    joined = {name: sum(batch[name], []) for name in batch}
    usable = len(joined["input_ids"]) // BLOCK_SIZE * BLOCK_SIZE  # the remainder is dropped
    return {name: [ids[i : i + BLOCK_SIZE] for i in range(0, usable, BLOCK_SIZE)] for name, ids in joined.items()}


def main():
    args = parse_options(__doc__, rows=4000, batch_size=100_000, num_proc=1)
    logger = logging.getLogger("pretraining")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)

    rng = random.Random(3)
    files = {
        split: write_jsonl(args.work / f"{split}.jsonl", ({"text": excerpt(rng, 100, 600)} for _ in range(rows)))
        for split, rows in [("train", args.rows), ("validation", args.rows // 2)]
    }
    tokenize = make_tokenize(AutoTokenizer.from_pretrained("google-bert/bert-base-cased"), logger)
    batches = {"batched": True, "batch_size": args.batch_size}

    validation = load_dataset("json", data_files=files, split="validation", cache_dir=args.cache)
    validation = validation.map(tokenize, num_proc=args.num_proc, remove_columns=["text"], **batches)
    validation = validation.map(pack, num_proc=args.num_proc, **batches)
    print("validation", digest(validation))

    train = load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=args.cache)
    train = train.map(tokenize, remove_columns=["text"], **batches).map(pack, **batches)
    print("train", digest(train))


if __name__ == "__main__":
    main()
