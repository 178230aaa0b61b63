"""The folders that hold a map's pieces. One beside the cache files outlives the job, as its checkpoint."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import time

import xxhash

from mapdoctor.injob.engine import journal
from mapdoctor.injob.engine.journal import FORMAT, JOURNAL, Span
from mapdoctor.wire.errors import MapdoctorError

_CHECKPOINT, _SCRATCH = "mapdoctor-checkpoint-", "mapdoctor-scratch-"
_ABANDONED_AFTER = {_CHECKPOINT: 14 * 86400, _SCRATCH: 60}  # seconds, if no job holds the folder
_MANIFEST, _LOCK = "manifest.json", "lock"
_swept: set[str] = set()


class Spool:
    def __init__(self, folder: str, lock: int | None, lasting: bool) -> None:
        self.folder = folder
        self._lock = lock
        self._lasting = lasting

    def new_name(self, rank: int) -> str:
        return f"{rank}-{os.urandom(6).hex()}"

    def recover(self, rank: int, rows: int, with_dropped: bool) -> dict[str, list[Span]]:
        """The pieces of a shard that an earlier run left, as far as they are good and do not overlap."""
        own = [file for file in os.listdir(self.folder) if file.startswith(f"{rank}-")]
        found = {}
        for name in (file.removesuffix(JOURNAL) for file in own if file.endswith(JOURNAL)):
            spans = journal.read(self.folder, name, verify=True)
            unfit = (n for n, span in enumerate(spans) if span.stop > rows or (span.dropped and not with_dropped))
            if spans := spans[: next(unfit, len(spans))]:
                found[name] = spans
        kept, position = {}, 0
        for name, spans in sorted(found.items(), key=lambda each: (each[1][0].start, -each[1][-1].stop)):
            if spans[0].start >= position:
                kept[name], position = spans, spans[-1].stop
                journal.rewrite(self.folder, name, spans)
        self.keep_only(rank, kept)
        return kept

    def keep_only(self, rank: int, pieces: dict[str, list[Span]]) -> None:
        needed = {name + JOURNAL for name in pieces}
        needed.update(part.extent.file for spans in pieces.values() for part in journal.parts_of(spans))
        self._remove([file for file in os.listdir(self.folder) if file.startswith(f"{rank}-") and file not in needed])

    def discard(self, name: str) -> None:
        self._remove([name + suffix for suffix in (JOURNAL, journal.ARROWS, journal.PICKLES)])

    def _remove(self, files: list[str]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self.folder, file))

    def close(self, finished: bool = True) -> None:
        with contextlib.suppress(OSError):
            if finished or not self._lasting or not any(file.endswith(JOURNAL) for file in os.listdir(self.folder)):
                shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing is not enough while a forked child has it open
            os.close(self._lock)


def scratch(parent: str | None = None) -> Spool:
    """A folder for this run alone."""
    parent = os.path.abspath(parent or tempfile.gettempdir())
    _sweep(parent)
    folder = tempfile.mkdtemp(prefix=_SCRATCH, dir=parent)
    return Spool(folder, _lock(folder), lasting=False)


def checkpoint(parent: str, job: str, key: str | None) -> Spool:
    """The folder of the map `job`. What is in it is kept only if it was made under the same `key`."""
    _sweep(parent)
    folder = os.path.join(parent, _CHECKPOINT + xxhash.xxh3_64_hexdigest(os.fsencode(job)))
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    lock = _lock(folder)
    if lock is None:  # another job is running the same map
        return scratch(parent)
    try:
        if _stored_key(folder) != key or key is None:
            for file in set(os.listdir(folder)) - {_LOCK}:
                os.unlink(os.path.join(folder, file))
            with open(os.path.join(folder, _MANIFEST), "w") as manifest:
                json.dump({"format": FORMAT, "key": key}, manifest)
    except BaseException:
        os.close(lock)
        raise
    return Spool(folder, lock, lasting=key is not None)


def _stored_key(folder: str) -> object:
    try:
        with open(os.path.join(folder, _MANIFEST), "rb") as file:
            manifest = json.load(file)
        version, key = manifest["format"], manifest.get("key")
        is_newer = version > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise MapdoctorError(
            f"the checkpoint {folder} has format {version}, and this mapdoctor reads format {FORMAT}",
            "upgrade mapdoctor, or delete that folder to start the map again",
        )
    return key if version == FORMAT else None


def _lock(folder: str) -> int | None:
    """None if the folder is in use, or is somebody else's: its pickles would run as our code."""
    path = os.path.join(folder, _LOCK)
    try:
        if os.lstat(folder).st_uid != os.geteuid():
            return None
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # else its last holder has just removed it
            return descriptor
    os.close(descriptor)
    return None


def _sweep(parent: str) -> None:
    """Remove what killed jobs left, and checkpoints that nobody came back for."""
    if parent in _swept:
        return
    _swept.add(parent)
    for name in os.listdir(parent):
        for prefix, seconds in _ABANDONED_AFTER.items():
            folder = os.path.join(parent, name)
            with contextlib.suppress(OSError):
                is_old = name.startswith(prefix) and time.time() - os.lstat(folder).st_mtime > seconds
                if is_old and os.path.exists(os.path.join(folder, _LOCK)) and (lock := _lock(folder)) is not None:
                    Spool(folder, lock, lasting=False).close()
