"""A builder whose files are handed out leaves the same bytes in the cache as stock, or raises the same error."""

import codecs
import collections
import contextlib
import errno
import gzip
import os
import random
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest
from builder_kit import assert_equals_stock, assert_handed_out, direct, loader, write, write_all
from datasets import Dataset
from rebalance_kit import first_time, rebalanced, wait_until

from mapdoctor.injob.engine import build_survey
from mapdoctor.injob.engine.stock_builders import FileReader
from mapdoctor.injob.engine.store.builds import SpoolWriter
from mapdoctor.wire.errors import MapdoctorError

SUFFIXES = {"json": ".jsonl", "parquet": ".parquet", "csv": ".csv", "text": ".txt", "arrow": ".arrow"}
HAS_JSON_TYPE = hasattr(datasets, "Json")


@pytest.fixture(autouse=True)
def original_shard_lengths(monkeypatch):
    monkeypatch.setattr(datasets.config, "SAVE_ORIGINAL_SHARD_LENGTHS", True, raising=False)


def rows(count, **more):
    return [{"n": n, "text": "word " * (n % 7 + 1), **more} for n in range(count)]


def generated(generate, parts, **options):
    return lambda cache: Dataset.from_generator(
        generate, gen_kwargs={"parts": list(parts)}, num_proc=2, cache_dir=str(cache), **options
    )


def reasons(run):
    return " ".join(each.detail for each in run.did("unsplit"))


@pytest.mark.parametrize("kind", SUFFIXES)
def test_uneven_files_give_stocks_shards(kind, tmp_path):
    files = write_all(tmp_path, SUFFIXES[kind], map(rows, [3, 1, 1, 250, 1, 120, 2]))
    load = loader(kind, files, max_shard_size=1000)
    assert_handed_out(assert_equals_stock(load, tmp_path))
    shards = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*-of-*.arrow")}
    load(tmp_path / "cache")
    assert len(shards) > 2 and shards == {path: path.stat().st_mtime_ns for path in shards}


@pytest.mark.parametrize("cut_at", [None, 1, pytest.param(3, marks=pytest.mark.core)])
def test_a_job_that_is_written_as_it_is_read_may_be_cut_anywhere(cut_at, tmp_path):
    files = write_all(tmp_path, ".parquet", map(rows, [90, 1, 41, 2, 1, 1, 130, 1]))
    with direct(cut_at):
        assert_handed_out(assert_equals_stock(loader("parquet", files, max_shard_size=1500), tmp_path))


def test_an_idle_worker_takes_files_from_a_slow_job_that_is_written_as_it_is_read(tmp_path, monkeypatch):
    begin = FileReader.__init__

    def wait_for_a_thief(reader, builder, job, file, is_packaged):
        (tmp_path / f"began-{job['job_id']}-{file}").touch()
        if (job["job_id"], file) == (0, 1):
            wait_until((tmp_path / "began-0-3").exists)
        begin(reader, builder, job, file, is_packaged)

    monkeypatch.setattr(FileReader, "__init__", wait_for_a_thief)
    with direct(steal_after=0):
        files = write_all(tmp_path, ".csv", map(rows, range(2, 10)))
        assert_handed_out(assert_equals_stock(loader("csv", files), tmp_path))


TYPES = {
    "a later file is cast": ("csv", [rows(2, x=0.5), rows(2, x=1), rows(2, x=2.5), rows(2, x=3)], False),
    "jobs infer different types": ("csv", [rows(2, x=1), rows(2, x=2), rows(2, x=0.5), rows(2, x=3)], False),
    "a later file cannot be cast": ("csv", [rows(2, x=1), rows(2, x="a"), rows(2, x=1), rows(2, x=1)], True),
    "a later file has a new column": ("csv", [rows(2), rows(2), rows(2), rows(2, x=1)], True),
    "empty files come first": ("json", [b"", rows(2), b"", rows(3)], None),
    "a file is not JSON": ("json", [rows(2), rows(2), rows(2), b"{oops"], True),
    "a column is missing": ("json", [rows(2, x=1), rows(2), rows(2, x=2), rows(2, x=3)], None),
    "a job has no rows": ("text", [rows(2), rows(2), b"", b""], None),
    "a job's first file has a BOM": ("json", [rows(1), rows(1), codecs.BOM_UTF8 + b'[{"n": 1}]', rows(1)], None),
    "a later file has a BOM": ("json", [rows(1), codecs.BOM_UTF8 + b'[{"n": 1}]', rows(1), rows(1)], None),
}


@pytest.mark.parametrize("case", TYPES)
def test_types_and_errors_are_stocks(case, tmp_path):
    kind, contents, fails = TYPES[case]
    run = assert_equals_stock(loader(kind, write_all(tmp_path, SUFFIXES[kind], contents)), tmp_path)
    assert fails in (run.failed, None)  # None where it depends on the version
    if not run.failed:
        assert_handed_out(run)


@pytest.mark.skipif(not HAS_JSON_TYPE, reason="this version of datasets refuses mixed types")
def test_a_file_that_makes_a_field_json_keeps_its_job_whole(tmp_path):
    mixed, plain = [{"x": {"a": 1}}, {"x": {"b": "two"}}], [{"x": {"a": 3}}]
    run = assert_equals_stock(loader("json", write_all(tmp_path, ".json", [mixed, plain, plain, plain])), tmp_path)
    assert not run.failed and [each.detail for each in run.did("unsplit")] == [
        "job 0 ran whole, because part-0.json changes `json_field_paths` in the builder for the files after it"
    ]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_nested_and_special_types_keep_their_bytes(kind, tmp_path):
    features = datasets.Features(
        matrix=datasets.Array2D((1, 2), "int8"),
        pair=datasets.Sequence(datasets.Value("int8"), length=2),
        turns=[{"role": datasets.Value("large_string"), "at": datasets.Value("timestamp[ms]")}],
        label=datasets.ClassLabel(names=["a", "b"]),
        nothing=datasets.Value("null"),
    )
    row = {"matrix": [[1, 2]], "pair": [1, 2], "turns": [{"role": "a", "at": 5}] * 2, "label": 1, "nothing": None}
    table = Dataset.from_list([row] * 60 + [row | {"turns": None, "label": None}], features).data.table
    files = write_all(tmp_path, SUFFIXES[kind], [table, table[:1], table[5:50], table[30:]])
    assert_handed_out(assert_equals_stock(loader(kind, files, max_shard_size=500), tmp_path))


def test_compressed_files_and_parquet_output(tmp_path):
    files = write_all(tmp_path, ".jsonl.gz", [gzip.compress(b'{"n": %d}\n' % n * n) for n in range(1, 6)])
    assert_handed_out(assert_equals_stock(loader("json", files, file_format="parquet"), tmp_path))


def test_a_function_among_the_options_is_the_users_code(tmp_path):
    seen = []

    def count(text):
        seen.append(text)
        return len(seen)

    files = write_all(tmp_path, ".csv", map(rows, [2, 3, 4, 5]))
    with rebalanced() as run:
        options = {"converters": {"n": count}, "cache_dir": str(tmp_path / "cache")}
        result = datasets.load_dataset("csv", data_files=files, num_proc=2, split="train", **options)
    assert list(result["n"]) == [*range(1, 6), *range(1, 10)] and "keep state" in reasons(run)


def test_a_generator_stays_whole_without_assume_stateless(tmp_path):
    def generate(parts, total=[0]):  # noqa: B006
        for part in parts:
            total[0] += part
            yield {"total": total[0]}

    run = assert_equals_stock(generated(generate, range(6)), tmp_path)
    assert not run.did("handed-out") and "assume_stateless=True" in run.did("unsplit")[0].remedy


def test_a_generators_parts_move_to_idle_workers(tmp_path):
    """Parts 2 and 3 are one job's, and here neither ends before the other has begun."""

    def generate(parts):
        for part in parts:
            if part >= 2 and os.path.exists(tmp_path / "meet"):
                (tmp_path / f"began-{part}").touch()
                wait_until((tmp_path / f"began-{5 - part}").exists)
            for n in range(700):  # write groups reach across parts, and the first one fixes the types
                yield {"n": n if part % 2 else n / 2, "array": np.arange(n % 3 + 1, dtype="int16"), "raw": b"\0"}

    def load(cache):
        generated(generate, range(4))(cache)
        (tmp_path / "meet").touch()

    assert_handed_out(assert_equals_stock(load, tmp_path, assume_stateless=True))
    assert (tmp_path / "began-2").exists()


def test_files_are_read_in_the_main_process_if_fork_is_refused(tmp_path):
    parent = os.getpid()

    def generate(parts):
        for part in parts:
            if part == 2 and os.getpid() != parent:
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
            yield {"n": part}

    with rebalanced(assume_stateless=True) as run:
        result = generated(generate, range(6), features=datasets.Features(n=datasets.Value("int8")))(tmp_path)
    assert list(result["n"]) == list(range(6)) and run.did("in-process") and not run.did("unsplit")
    assert "encode_example" not in vars(result.features) and not list(tmp_path.glob("mapdoctor*"))


def test_images_are_encoded_as_in_stock(tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.new("RGB", (2, 2)).save(path := tmp_path / "dot.png")

    def generate(parts):
        for part in parts:
            yield {"image": image.open(path) if part % 2 else image.new("L", (part + 1, 1)), "label": "ab"[part % 2]}

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"]))
    load = generated(generate, range(5), features=features)
    assert_handed_out(assert_equals_stock(load, tmp_path, assume_stateless=True))


def reuses_its_example(parts):
    example = {}
    for part in parts:
        for example["n"] in range(part + 2):
            yield example


def changes_an_example_much_later(parts):
    for _ in parts:
        examples = [{"n": 0} for _ in range(1500)]
        yield from examples[:1200]
        examples[900]["n"] = 7
        yield from examples[1200:]


def yields_a_set(parts):
    yield from ({"tags": {part, 8, 16}} for part in parts)


class Text(str):
    pass


def yields_an_object(parts):
    yield from ({"text": Text(part)} for part in parts)


@pytest.mark.parametrize(
    ("generate", "why"),
    [
        (reuses_its_example, "changes an example"),
        (changes_an_example_much_later, "changes an example"),
        (yields_a_set, "type set"),
        (yields_an_object, "type Text"),
    ],
)
def test_examples_that_cannot_be_saved_exactly_keep_their_job_whole(generate, why, tmp_path):
    run = assert_equals_stock(generated(generate, range(4)), tmp_path, assume_stateless=True)
    assert not run.failed and why in reasons(run)


def test_a_long_list_of_rows_is_not_handed_out(tmp_path, monkeypatch):
    def generate(parts):
        yield from ({"n": part} for part in parts)

    monkeypatch.setattr(build_survey, "_MOST_ENTRIES", 5)
    assert "not files" in reasons(assert_equals_stock(generated(generate, range(6)), tmp_path, assume_stateless=True))
    files = write_all(tmp_path, ".txt", [b""] * 6)
    shutil.rmtree(tmp_path / "cache")
    assert_handed_out(assert_equals_stock(generated(generate, files), tmp_path, assume_stateless=True))


class Tables(datasets.ArrowBasedBuilder):
    def _info(self):
        return datasets.DatasetInfo()

    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"starts": [0, 3, 50, 51], "stops": [3, 50, 51, 99], "step": 1})]

    def _generate_tables(self, starts, stops, step):
        table = pa.table({"n": range(99), "text": [None, "a", "bc"] * 33, "odd": [{"x": [1]}, {"x": None}, None] * 33})
        for start, stop in zip(starts, stops):
            yield start, table.slice(start, stop - start)


def test_a_builder_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "SAVE_ORIGINAL_SHARD_LENGTHS", False)

    def load(cache):
        Tables(cache_dir=str(cache)).download_and_prepare(num_proc=2)

    assert_handed_out(assert_equals_stock(load, tmp_path, assume_stateless=True))


def test_a_dead_worker_loses_only_its_file_and_one_that_keeps_dying_is_named(tmp_path):
    def generate(parts):
        for path in parts:
            with open(tmp_path / "reads", "a") as log:
                print(os.path.basename(path), file=log)
            if path.endswith("3.txt") and first_time(tmp_path, "death", times=3):
                os._exit(1)
            yield from [{"path": path}] * 3

    files = write_all(tmp_path, ".txt", [b""] * 4)
    with pytest.raises(MapdoctorError, match=r"worker for part-3\.txt exited"):  # noqa: SIM117
        with rebalanced(assume_stateless=True, retries=1):
            generated(generate, files)(tmp_path / "first")
    (tmp_path / "reads").unlink()
    with rebalanced(assume_stateless=True) as run:
        assert list(generated(generate, files)(tmp_path / "second")["path"])[::3] == files
    reads = collections.Counter((tmp_path / "reads").read_text().split())
    assert [reads[f"part-{n}.txt"] for n in range(4)] == [1, 1, 1, 2] and len(run.did("replaced")) == 1


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_jobs_run_whole_on_a_disk_with_room_for_one_copy(is_foreseen, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = write_all(tmp_path, ".jsonl", map(rows, [5, 6, 7, 8]))
    monkeypatch.setattr(SpoolWriter, "commit", refuse)
    if is_foreseen:
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    run = assert_equals_stock(loader("json", files), tmp_path)
    assert not run.failed and "no room" in reasons(run) and bool(run.did("handed-out")) != is_foreseen


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 6))))
def test_random_files_equal_stock(seed, tmp_path):
    draw = random.Random(seed)
    kind = list(SUFFIXES)[seed % len(SUFFIXES)]
    values = [lambda n: n, lambda n: n / 4, lambda n: n if n % 3 else None, str, lambda n: [n] * (n % 3)]
    values += [lambda n: {"a": n}, lambda n: n if n % 2 else "odd"] * (kind == "json")
    usual = draw.choice(values)

    def content():
        value = usual if draw.random() < 0.85 else draw.choice(values)
        return [{"n": n, "x": value(n)} for n in range(draw.choice([0, 1, 1, 2, 5, 30, 200, 1100]))]

    suffix = draw.choice([".json", ".jsonl"]) if kind == "json" else SUFFIXES[kind]
    contents = [content() for _ in range(draw.randint(3, 9))]
    files = [
        write(tmp_path / f"{n}{suffix}", each or [{"n": 0, "x": usual(1)}] * (n % 2)) for n, each in enumerate(contents)
    ]
    options = {"chunksize": draw.choice([70, 5000])} if kind in ("json", "csv", "text") else {}
    options |= {"sample_by": draw.choice(["line", "paragraph", "document"])} if kind == "text" else {}
    load = loader(kind, files, draw.randint(2, 3), draw.choice([None, 2000]), **options)
    with direct(draw.choice([None, 1, 2, 3])) if seed % 2 else contextlib.nullcontext():
        run = assert_equals_stock(load, tmp_path, any_error=True)
    assert run.failed or all("json_field_paths" in each.detail for each in run.did("unsplit")), reasons(run)
