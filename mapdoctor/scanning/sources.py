"""From the paths on a command line to the files of each split, and the loader for each file."""

import contextlib
import glob
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mapdoctor.wire.errors import MapdoctorError

_LOADERS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet", ".arrow": "arrow"}
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\x03\x04": "zip",
}
_COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}
_CODEC_PACKAGES = {"zstd": "zstandard", "lz4": "lz4"}
_WHAT_IS_READ = "give a save_to_disk folder, or Arrow, Parquet or JSON Lines files"
_IN_PYTHON = "or load the data yourself and call mapdoctor.scan(dataset)"


def expand(arguments: list[str]) -> list[Path]:
    paths: list[Path] = []
    for argument in arguments:
        name = os.path.expanduser(argument)
        found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not found:
            raise MapdoctorError(
                f"{argument}: no such file or folder", f"{_WHAT_IS_READ} on this machine, {_IN_PYTHON}"
            )
        paths += map(Path, found)
    return paths


def is_saved(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def split_files(paths: list[Path]) -> dict[str, list[Path]]:
    """Files form one dataset, in the order given. A folder has the splits that `load_dataset` would find in it."""
    folders = [path for path in paths if path.is_dir()]
    if not folders:
        return {"": paths}
    if len(paths) > 1:
        raise MapdoctorError(f"{folders[0]} is a folder, and other paths were given", "scan one folder at a time")
    from datasets import data_files

    base, splits = str(paths[0].resolve()), {}
    with contextlib.suppress(FileNotFoundError):
        for split, patterns in data_files.get_data_patterns(glob.escape(base)).items():
            found = map(Path, data_files.DataFilesList.from_patterns(patterns, glob.escape(base)))
            if files := [path for path in found if _suffix(path) in _LOADERS]:
                splits[str(split)] = _commonest_format(files)
    if not splits:
        raise MapdoctorError(f"{paths[0]} holds no data files that scan can read", f"{_WHAT_IS_READ}, {_IN_PYTHON}")
    return splits


def _commonest_format(files: list[Path]) -> list[Path]:
    """Folders of data also hold the odd file of metadata."""
    suffixes = [_suffix(path) for path in files]
    chosen = max(set(suffixes), key=lambda suffix: (suffix != ".json", suffixes.count(suffix), suffix))
    return [path for path, suffix in zip(files, suffixes) if _LOADERS[suffix] == _LOADERS[chosen]]


def _suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED_SUFFIXES else suffix


def compression_of(path: Path) -> str | None:
    with open(path, "rb") as file:
        head = file.read(8)
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, decompressed. For a zip archive, that of its largest member."""
    from fsspec.compression import compr  # type: ignore[import-untyped]

    compression = compression_of(path)
    if compression == "zip":
        with zipfile.ZipFile(path) as archive:
            yield archive.open(max(archive.infolist(), key=lambda member: member.file_size))
        return
    if compression not in compr:
        package = _CODEC_PACKAGES.get(str(compression), compression)
        raise MapdoctorError(
            f"{path} is compressed with {compression}, which this Python cannot read", f"pip install {package}"
        )
    with open(path, "rb") as file, compr[compression](file, mode="rb") as content:
        yield content


def loader_of(path: Path) -> str:
    """The name of the `datasets` loader for a file, going by its content: names often mislead."""
    if not path.is_file():
        raise MapdoctorError(f"{path} is not a regular file", "save its content to a file, and scan that")
    with opened(path) as file:
        head = file.read(4096)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.startswith(b"version https://git-lfs"):
        raise MapdoctorError(f"{path} is a Git LFS pointer, not the data", "run `git lfs pull`")
    if _suffix(path) in _LOADERS:
        return _LOADERS[_suffix(path)]
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return "json"
    raise MapdoctorError(f"{path} is not an Arrow, Parquet or JSON Lines file", f"convert it, {_IN_PYTHON}")


def usual_suffix(path: Path) -> str:
    """The suffix that tells `datasets` how a file is compressed."""
    compression = compression_of(path)
    return "" if compression is None else "." + {"gzip": "gz", "zstd": "zst"}.get(compression, compression)
