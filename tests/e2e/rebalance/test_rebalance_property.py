"""Random functions, options, split points and kills, against stock."""

import os
import random
import signal

import pytest
from datasets import Dataset
from rebalance_kit import assert_equals_stock, first_time, on_disk, probed

VALUES = [
    [None, 1, 300, 2**40],
    [1, 2.5, None],
    ["", "text", None],
    [[], [1], [1, None], [2.5]],
    [{"a": 1}, {"a": None}, {"a": 2, "b": "x"}],
    [[[1]], [], [[]], None],
    [True, False, 0],
]


@pytest.fixture(scope="module", autouse=True)
def one_server():
    with probed():
        yield


def random_transform(draw, rows, folder):
    kills = set(draw.sample(range(rows), draw.randint(0, 2)))
    choices, column = draw.choice(VALUES), draw.choice(["out", "input_ids", "text"])
    spread = draw.choice([1, 1, 6, 20])  # how long a value lasts, so that whole groups may lack a type
    values = [each for _ in range(rows) for each in [draw.choice(choices)] * spread]
    copies = [draw.choice([0, 0, 1, 3]) for _ in range(rows)]
    folder = str(folder)

    def visit(index):
        if index in kills and os.path.exists(f"{folder}/armed") and first_time(folder, index):
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    def by_row(row, index):
        return {column: values[visit(index)]}

    def by_batch(batch, indices):
        return {column: [values[visit(index) - len(indices) + 1] for index in indices]}

    def resized(batch, indices):
        return {column: [values[index] for index in indices for _ in range(copies[visit(index)])]}

    def sometimes_none(row, index):
        return None if copies[visit(index)] == 3 and index % 5 == 4 else {column: values[index]}

    def keep(row, index):
        return copies[visit(index)] > 0

    batches = {"batched": True, "batch_size": draw.randint(1, 9)}
    dropping = {"remove_columns": ["n", "text"], "drop_last_batch": draw.random() < 0.5}
    method, function, options = draw.choice(
        [
            ("map", by_row, {}),
            ("map", by_row, {"remove_columns": "n"}),
            ("map", by_batch, batches),
            ("map", resized, batches | dropping),
            ("map", sometimes_none, {}),
            ("filter", keep, {"batch_size": draw.choice([3, 10, 1000])}),
        ]
    )
    options |= {"num_proc": draw.randint(2, 3), "writer_batch_size": draw.choice([1, 4, 7, 1000]), "with_indices": True}
    return lambda data: getattr(data, method)(function, **options)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.core] * (n < 4)) for n in range(int(os.environ.get("SEEDS", 15)))]
)
def test_any_map_equals_stock(seed, method, tmp_path):
    draw = random.Random(f"{seed} {method}")
    rows, folder = draw.randint(5, 60), draw.choice([tmp_path / "data", None])
    dataset = Dataset.from_dict({"n": range(rows), "text": [draw.choice([None, "a", "b" * 50]) for _ in range(rows)]})
    dataset = on_disk(dataset, folder) if folder else dataset
    dataset = dataset.shuffle(seed=seed, keep_in_memory=True) if draw.random() < 0.3 else dataset
    cuts = draw.sample(range(rows), draw.randint(1, 5))
    transform = random_transform(draw, rows, tmp_path)
    assert_equals_stock(transform, dataset, folder, cuts, (tmp_path / "armed").touch, start_method=method, retries=4)
