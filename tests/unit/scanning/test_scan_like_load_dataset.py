"""`mapdoctor scan` gives the rows that `load_dataset` gives, and fails where it fails."""

import argparse
import json
import socket
import wave
import zipfile
from pathlib import Path

import datasets
import pytest

import mapdoctor
from mapdoctor import MapdoctorError
from mapdoctor.cli import scan as command
from mapdoctor.scanning.reading import scan_paths

pytestmark = pytest.mark.core

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/a*.csv}
  - {split: test, path: en/b.csv}
- config_name: de
  data_files: de/*.csv
  sep: ";"
---
"""
HUB = {
    "README.md": CARD,
    "en/a1.csv": "id,text\n1,a\n\n2,bb\n",
    "en/a2.csv": 'id,text\n3,"c\ncccc"\n',
    "en/b.csv": "id,text\n4,d\n",
    "de/a.csv": "id;text\n5,5;e\n6,5;ffffff\n",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for owner, name in [(socket.socket, "connect"), (socket, "getaddrinfo")]:
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: pytest.fail("the network was used"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def stock(tmp_path, folder):
    return lambda *args: mapdoctor.scan(datasets.load_dataset(str(folder), *args, cache_dir=str(tmp_path / "hf")), 2)


@pytest.fixture
def as_json(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        command.configure(parser)
        capsys.readouterr()
        assert command.main(parser.parse_args([*map(str, arguments), "--json", "--num-proc=2"])) == 0
        return json.loads(capsys.readouterr().out)["scans"]

    return run


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def scan(path, **options):
    return scan_paths([str(path)], 2, False, **options)


def test_configs_stay_apart(folder, stock):
    write(folder, HUB)
    before = sorted(folder.rglob("*"))
    assert scan(folder) == {f"{name}/{split}": found for name in ("en", "de") for split, found in stock(name).items()}
    assert sorted(folder.rglob("*")) == before
    assert list(scan(folder, config="de")) == ["de/train"]
    with pytest.raises(MapdoctorError, match="one of: en, de"):
        scan(folder, config="fr")


def test_json_has_the_fields_and_no_content(folder, as_json):
    write(folder, HUB)
    train, test, german = as_json(folder)
    assert [(each["config"], each["split"], each["num_rows"]) for each in (train, test, german)] == [
        ("en", "train", 3),
        ("en", "test", 1),
        ("de", "train", 2),
    ]
    remarks = [f"row 0 of {folder / 'en/a2.csv'}"]
    assert train["largest"][0] == {"index": 2, "bytes": 14, "column": "id", "remarks": remarks}
    assert train["shards"] == [{"start": 0, "stop": 2, "bytes": 19}, {"start": 2, "stop": 3, "bytes": 14}]
    assert (train["oversized"], train["skewed"], train["notes"]) == (False, False, [])
    assert "ffffff" not in json.dumps(german)


def test_loader_and_its_options_can_be_given(folder, as_json):
    write(folder, {"a.dat": "id;text\n1;abcdefghijk\n", "b.tsv": "id\ttext\n1\tabcdefghi,k\n"})
    [one_column] = as_json(folder / "a.dat", "--format=csv")
    assert 'sep=";"' in one_column["notes"][0]
    for [found] in (as_json(folder / "a.dat", "--format=csv", "--option=sep=;"), as_json(folder / "b.tsv")):
        assert (found["total_bytes"], found["largest"][0]["column"], found["notes"]) == (19, "text", [])
    with pytest.raises(MapdoctorError, match="separator"):
        scan(folder / "b.tsv", options={"separator": ";"})


def test_files_of_two_formats_follow_each_other(folder):
    write(folder, {"a.jsonl": '{"text": "a"}\n', "b.txt": "b\nlong\n"})
    found = scan(folder / "*")[""]
    assert (found.num_rows, found.largest[0].index) == (3, 2)
    assert f"row 1 of {folder / 'b.txt'}" in repr(found)
    assert "differ in format" in repr(found)


@pytest.mark.parametrize("metadata", [None, "file_name,text\ndog/1.png,b\ncat/0.png,a\n"])
def test_image_folder(folder, stock, metadata):
    image = pytest.importorskip("PIL.Image")
    for name, side in [("cat/0.png", 4), ("dog/1.png", 64)]:
        (folder / name).parent.mkdir(parents=True)
        image.effect_noise((side, side), 50).save(folder / name)
    if metadata:
        write(folder, {"metadata.csv": metadata})
    scans = scan(folder)
    assert scans == stock()
    assert scans["train"].largest[0].bytes > (folder / "dog/1.png").stat().st_size
    assert f"file {folder / 'dog/1.png'}" in repr(scans)


def test_audio_folder_is_read_or_the_missing_package_is_named(folder, stock):
    folder.mkdir()
    for number in range(2):
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(2000 * (number + 1)))
    try:
        expected = stock()
    except (ImportError, datasets.exceptions.DatasetGenerationError):
        with pytest.raises(MapdoctorError, match=r"load_dataset will fail: .*(torchcodec|soundfile)"):
            scan(folder)
    else:
        assert scan(folder) == expected


STALE_CARD = """---
dataset_info:
  features: [{name: a, dtype: int64}]
  splits: [{name: train, num_bytes: 80, num_examples: 10}]
---
"""
REFUSED = {
    "b.csv has other columns": {"a.csv": "a\n1\n2\n", "b.csv": "b\n1\n2\n"},
    "b.csv has other col": {"a.csv": "a\n1\n", "b.csv": "b\n1\n"},
    "b.csv changes its type": {"a.csv": "a\n1\n2\n", "b.csv": "a\nSECRET\nSECRET\n"},
    "line 2 of .*b.jsonl": {"a.jsonl": '{"a": 1}\n', "b.jsonl": '{"a": 1}\n{"a": SECRET\n'},
    "number of rows": {"README.md": STALE_CARD, "a.csv": "a\n1\n"},
    'config "de"': {name: content for name, content in HUB.items() if name != "de/a.csv"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_load_dataset_refuses_is_explained(cause, folder, stock):
    write(folder, REFUSED[cause])
    with pytest.raises(Exception):  # noqa: B017 - the class differs between versions
        stock(*["de"] * ("config" in cause))
    with pytest.raises(MapdoctorError, match=f"load_dataset will fail: .*{cause}") as raised:
        scan(folder)
    assert "SECRET" not in str(raised.value)


def test_a_header_alone_is_no_dataset(folder, stock):
    write(folder, {"a.csv": "a,b\n"})
    with pytest.raises(ValueError, match="no data"):
        stock()
    assert "no rows\nnote: load_dataset will fail" in repr(scan(folder))


def test_a_pointer_that_loads_as_csv_is_noted(folder, caplog):
    write(folder, {"README.md": "about", "a.csv": "version https://git-lfs.github.com/spec/v1\nsize 3\n"})
    assert "Git LFS pointer" in repr(scan(folder))
    assert not caplog.records


@pytest.mark.parametrize("title", ["Sales", "Sales,", "sep=,"])
def test_a_title_that_loads_as_the_header_is_noted(title, folder):
    write(folder, {"a.csv": f"{title}\nid,text\n1,a\n"})
    assert "skiprows" in repr(scan(folder))
    assert "note:" not in repr(scan(folder, options={"skiprows": 1}))


def test_a_script_is_not_run(folder):
    write(folder, {"data.py": f"open({str(folder / 'ran')!r}, 'w')", "a.csv": "a\n1\n"})
    with pytest.raises(MapdoctorError, match="dataset script"):
        scan(folder)
    assert not (folder / "ran").exists()


def test_files_that_a_card_lists_by_url_are_not_fetched(folder):
    card = "---\nconfigs:\n- {config_name: default, data_files: 'memory://a.csv'}\n---\n"
    write(folder, {"README.md": card})
    with pytest.raises(MapdoctorError, match="not on this machine"):
        scan(folder)


def test_odd_folder_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("json", "my data", "v1.0"):
        write(Path(name), {"a.csv": "a\n1\n"})
        assert scan(name)["train"].num_rows == 1, name
    write(Path("copy [1]"), {"a.csv": "a\n1\n"})
    assert scan("copy [1]/a.csv")[""].num_rows == 1
    with pytest.raises(MapdoctorError, match="for a pattern"):
        scan("copy [1]")


def test_an_archive_leaves_nothing_in_the_cache_or_beside_it(folder, tmp_path, monkeypatch):
    for name in ("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / "cache")
    folder.mkdir()
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a.csv", "a\n1\n2\n")
    assert scan(folder)["train"].num_rows == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zip", "data"]
