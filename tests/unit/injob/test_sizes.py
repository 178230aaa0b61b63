"""Row sizes from Arrow's buffers, against sizes counted from the Python values."""

import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from datasets import Array2D, Dataset, Features, Image, concatenate_datasets

from mapdoctor.injob import sizes

pytestmark = pytest.mark.core

WIDTHS = {pa.bool_(): 1, pa.int8(): 1, pa.int64(): 8, pa.float32(): 4, pa.timestamp("s"): 8, pa.binary(3): 3}
TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()]
LISTS = [pa.list_, pa.large_list, pa.list_view, lambda inner: pa.list_(inner, 2)]


def random_type(rng, depth=3):
    shape = rng.choice(["number", "text", "null", "dictionary", *["list", "list", "struct", "map"] * bool(depth)])
    if shape == "list":
        return rng.choice(LISTS)(random_type(rng, depth - 1))
    if shape == "struct":
        return pa.struct({name: random_type(rng, depth - 1) for name in "abc"[: rng.randint(1, 3)]})
    if shape == "map":
        return pa.map_(pa.string(), random_type(rng, depth - 1))
    choices = {"number": [*WIDTHS], "text": TEXTS, "null": [pa.null()]}
    return rng.choice(choices.get(shape, [pa.dictionary(pa.int32(), pa.string())]))


def random_value(rng, kind):
    if kind == pa.null() or rng.random() < 0.2:
        return None
    if kind in WIDTHS:
        return {pa.bool_(): True, pa.binary(3): b"abc"}.get(kind, 7)
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type) for field in kind}
    if pa.types.is_map(kind):
        return [("k" * (n + 1), random_value(rng, kind.item_type)) for n in range(rng.randrange(3))]
    if kind in TEXTS or pa.types.is_dictionary(kind):
        return "".join(rng.choices("aé漢", k=rng.randrange(20)))
    return [random_value(rng, kind.value_type) for _ in range(getattr(kind, "list_size", rng.randrange(4)))]


def weight(value, kind):
    if kind in WIDTHS:
        return WIDTHS[kind]
    if value is None:
        return 0
    if isinstance(value, str):
        return len(value.encode())
    if pa.types.is_struct(kind):
        return sum(weight(value[field.name], field.type) for field in kind)
    if pa.types.is_map(kind):
        return sum(len(key) + weight(item, kind.item_type) for key, item in value)
    return sum(weight(item, kind.value_type) for item in value)


def random_column(rng, rows):
    """Chunks that are slices of longer arrays, some of them empty, and the weight of each row."""
    kind, chunks, weights = random_type(rng), [], []
    while len(weights) < rows:
        before, length = rng.randrange(10), rng.randint(0, rows - len(weights))
        values = [random_value(rng, kind) for _ in range(before + length + rng.randrange(3))]
        chunks.append(pa.array(values, kind).slice(before, length))
        weights += [weight(value, kind) for value in values[before : before + length]]
    return pa.chunked_array(chunks, kind), weights


@pytest.mark.parametrize("block", [4, sizes._BLOCK])
def test_any_table_weighs_what_its_values_weigh(block, monkeypatch):
    monkeypatch.setattr(sizes, "_BLOCK", block)
    for seed in range(400):
        rng = random.Random(seed)
        rows = rng.randint(1, 25)
        columns, weights = zip(*(random_column(rng, rows) for _ in range(rng.randint(1, 3))))
        table = pa.table(list(columns), names=list("xyz"[: len(columns)]))
        start = rng.randrange(rows)
        expected = np.sum(weights, axis=0)[start:].tolist()
        assert sizes.table_sizes(table.slice(start)).tolist() == expected, (seed, table.schema)
        heaviest = max(range(len(columns)), key=lambda index: weights[index][start])
        assert sizes.largest_column(table, start) == "xyz"[heaviest], (seed, table.schema)


def test_sizes_follow_any_chain_of_mappings():
    for seed in range(30):
        rng = random.Random(seed)
        parts = [Dataset.from_dict({"text": ["x" * rng.randrange(50) for _ in range(1000)]}) for _ in range(4)]
        dataset = concatenate_datasets(parts)
        for _ in range(rng.randint(1, 3)):
            rows = len(dataset)
            step = rng.choice(["shuffle", "range", "few", "repeats", "shard"])
            if step == "shuffle":
                dataset = dataset.shuffle(seed=seed)
            elif step == "range":
                dataset = dataset.select(range(rows // 3, rows))
            elif step == "shard":
                dataset = dataset.shard(2, 0, contiguous=False)
            else:
                dataset = dataset.select(rng.choices(range(rows), k=3 if step == "few" else rows))
        assert sizes.row_sizes(dataset).tolist() == [len(text) for text in dataset[:]["text"]], seed


def test_empty_datasets_have_no_sizes():
    dataset = Dataset.from_dict({"text": ["a", "b"]})
    for empty in (dataset.filter(lambda row: False), dataset.select([]), Dataset.from_dict({})):
        assert sizes.row_sizes(empty).tolist() == []


def test_a_null_weighs_nothing_whatever_it_points_at():
    hidden = pa.array([False, True])
    lists = pa.ListArray.from_arrays([0, 1, 3], pa.array([1, 2, 3]), mask=hidden)
    structs = pa.StructArray.from_arrays([pa.array(["a", "long text"])], ["text"], mask=hidden)
    coded = pa.array(["long text", None]).dictionary_encode()
    assert sizes.table_sizes(pa.table([lists, structs, coded], names=["a", "b", "c"])).tolist() == [8 + 1 + 9, 0]


def test_tensor_columns_weigh_their_numbers():
    features = Features({"grid": Array2D((None, 2), "int32")})
    dataset = Dataset.from_dict({"grid": [[[1, 2]], [[1, 2]] * 5, [[1, 2]] * 2]}, features=features)
    assert sizes.row_sizes(dataset.select([1, 2])).tolist() == [40, 16]


def test_media_weighs_its_file_and_is_not_decoded(tmp_path):
    on_disk, missing = tmp_path / "a.png", tmp_path / "gone.png"
    on_disk.write_bytes(b"not an image" * 100)
    photos = [{"bytes": None, "path": str(on_disk)}, {"bytes": None, "path": str(missing)}, {"bytes": b"12345"}, None]
    dataset = Dataset.from_dict({"photo": photos}, features=Features({"photo": Image()}))
    assert sizes.row_sizes(dataset).tolist() == [1200 + len(str(on_disk)), len(str(missing)), 5, 0]


def test_scattered_rows_take_memory_that_follows_their_number():
    lengths = np.arange(3_000_000) % 7
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    texts = pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(b"a" * int(offsets[-1])))
    chosen = np.random.default_rng(0).integers(len(lengths), size=5000)
    dataset = Dataset(pa.table({"text": texts}), fingerprint="scattered").select(chosen)
    tracemalloc.start()
    try:
        measured = sizes.row_sizes(dataset)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert measured.tolist() == lengths[chosen].tolist()
    assert peak < 3_000_000


def test_media_files_count_in_every_window_or_in_none(tmp_path, monkeypatch):
    (file := tmp_path / "image").write_bytes(bytes(1000))
    monkeypatch.setattr(sizes, "_MOST_FILES", 5)
    monkeypatch.setattr(sizes, "_WINDOW", 6)
    table = pa.table({"image": [{"bytes": None, "path": str(file)}] * 8})
    dataset = Dataset(table, fingerprint="media")
    assert sizes.row_sizes(dataset.select(range(7, -1, -1))).tolist() == [len(str(file))] * 8
    assert sizes.row_sizes(dataset.select([2, 0])).tolist() == [len(str(file)) + 1000] * 2
