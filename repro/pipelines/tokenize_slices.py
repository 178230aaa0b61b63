"""Tokenize a corpus row by row, a quarter at a time, and save each quarter. The long documents come last."""

import random
from functools import partial

from datasets import load_dataset, load_from_disk
from sample_data import digest, excerpt, parse_options, write_jsonl
from transformers import AutoTokenizer


def tokenize(tokenizer, max_length, example):
    encoded = tokenizer(example["text"], truncation=True, padding="max_length", max_length=max_length)
    return {"input_ids": encoded["input_ids"], "attention_mask": encoded["attention_mask"]}


def main():
    args = parse_options(__doc__, rows=2000, num_proc=2, percent=25)
    rng = random.Random(1)
    books = args.rows // 10
    texts = [excerpt(rng, 200, 1000) for _ in range(args.rows - books)]
    texts += [excerpt(rng, 60_000, 90_000) for _ in range(books)]
    corpus = write_jsonl(args.work / "corpus.jsonl", ({"text": text} for text in texts))

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token

    for start in range(0, 100, args.percent):
        split = f"train[{start}%:{start + args.percent}%]"
        part = load_dataset("json", data_files=corpus, split=split, cache_dir=args.cache)
        part = part.map(partial(tokenize, tokenizer, 128), num_proc=args.num_proc, remove_columns=["text"])
        target = str(args.work / f"tokenized-{start}")
        part.save_to_disk(target)
        print(split, digest(load_from_disk(target)))


if __name__ == "__main__":
    main()
