"""A module calls map at its top level while it is being imported. Sending its function to the workers needs the
import to finish, and the import waits for the map."""

from datasets import Dataset


def add_length(example):
    return {"length": len(example["text"])}


if __name__ == "__main__":
    import import_deadlock as corpus  # this file is both the script and the module

    print(corpus.train)
else:
    raw = Dataset.from_dict({"text": [f"sentence {i}" for i in range(200)]})
    train = raw.map(add_length, num_proc=2)
