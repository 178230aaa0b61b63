"""Finds the checkpoint that a map may go on from, and says what has changed if there is none."""

import contextlib
import fcntl
import json
import os
import shutil
from dataclasses import dataclass

import xxhash

from mapdoctor.injob.engine.store import pieces
from mapdoctor.injob.engine.store.journal import FORMAT
from mapdoctor.injob.engine.store.pieces import CHECKPOINT, PieceStore
from mapdoctor.injob.usercode import identity
from mapdoctor.injob.usercode.identity import Identity
from mapdoctor.wire import debug
from mapdoctor.wire.errors import MapdoctorError

_MANIFEST = "manifest.json"
_SILENT_SECONDS = 600  # after which another node's run is taken to be dead; a living one shows life every few seconds
_NAMES_IN_A_NOTE = 3


@dataclass(frozen=True)
class Key:
    job: str  # the name of the first shard's cache file
    call: str  # the same for this call on this input, however the function is edited
    identity: Identity
    sources_changed_at: float  # for format 1, which kept nothing that can be compared with `identity`


class Checkpoint:
    """`store` starts with the pieces of an earlier run, if one had the same key. Otherwise `refusal` may say why."""

    def __init__(self, parent: str, key: Key, resumes: bool) -> None:
        self.refusal = ""
        self.format = FORMAT  # of the pieces that were taken over
        self._parent, self._key = parent, key
        self._job_stem = CHECKPOINT + _digest(key.job)
        folder = pieces.own_name(parent, f"{self._job_stem}-{_digest(key.call)[:8]}")
        if not (resumes and any(self._take(earlier, folder) for earlier in self._earlier())):
            os.mkdir(folder, 0o700)
        with open(os.path.join(folder, _MANIFEST), "w") as manifest:
            json.dump({"format": FORMAT, "key": key.identity}, manifest)
        self.store = PieceStore(folder, lasting=True)
        self._remove_unused(keep=1)  # the rerun may have been the mistake

    def withdraw(self) -> None:
        """The rows from now on are not stock's, so no later run may go on from them."""
        self.store.lasting = False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.store.folder, _MANIFEST))

    def close(self, finished: bool) -> None:
        self.store.close(finished)
        if finished:
            self._remove_unused(keep=0)

    def _earlier(self) -> list[str]:
        """Those of this very map first, and then those of the same call. The newest first."""
        call, found = f"-{_digest(self._key.call)[:8]}@", []
        for name in os.listdir(self._parent):
            folder, is_same_job = os.path.join(self._parent, name), name.startswith(self._job_stem)
            with contextlib.suppress(FileNotFoundError):
                if name.startswith(CHECKPOINT) and (is_same_job or call in name) and pieces.is_ours(folder):
                    found += [] if pieces.is_in_use(folder) else [(not is_same_job, pieces.age_of(folder), folder)]
        return [folder for _, _, folder in sorted(found)]

    def _take(self, earlier: str, folder: str) -> bool:
        version, stored = _read_manifest(earlier)
        if not stored:
            return False
        if change := self._change(earlier, stored):
            self.refusal = self.refusal or change
            return False
        try:
            if pieces.is_in_use(earlier) is False or (version == 1 and _is_unlocked(earlier)):
                os.rename(earlier, folder)
            else:  # its owner may still be at work on another node
                shutil.copytree(earlier, folder)
        except OSError as error:  # another job has taken it, or has finished
            debug.log_error("taking over a checkpoint", error)
            shutil.rmtree(folder, ignore_errors=True)
            return False
        self.refusal, self.format = "", version
        return True

    def _change(self, earlier: str, stored: object) -> str:
        if isinstance(stored, dict):
            names = identity.differences(stored, self._key.identity)
            more = f" and {len(names) - _NAMES_IN_A_NOTE} more" if len(names) > _NAMES_IN_A_NOTE else ""
            return f"{', '.join(names[:_NAMES_IN_A_NOTE])}{more} changed" if names else ""
        is_edited = self._key.sources_changed_at > os.stat(os.path.join(earlier, _MANIFEST)).st_mtime
        return "one of your source files changed" if is_edited else ""

    def _remove_unused(self, keep: int) -> None:
        for folder in [each for each in self._earlier() if os.path.basename(each).startswith(self._job_stem)][keep:]:
            with contextlib.suppress(OSError, MapdoctorError):  # a newer format is not ours to remove
                _read_manifest(folder)
                if pieces.is_in_use(folder) is False or pieces.age_of(folder) > _SILENT_SECONDS:
                    shutil.rmtree(folder)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def _read_manifest(folder: str) -> tuple[int, object]:
    try:
        with open(os.path.join(folder, _MANIFEST), "rb") as file:
            manifest = json.load(file)
        version, key = manifest["format"], manifest.get("key")
        is_newer = version > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        debug.log_error("reading a checkpoint's manifest", error)
        return 0, None
    if is_newer:
        raise MapdoctorError(
            f"the checkpoint {folder} has format {version}, and this mapdoctor reads up to format {FORMAT}",
            "upgrade mapdoctor, or delete that folder to start the map again",
        )
    return version, key if isinstance(key, str if version == 1 else dict) else None


def _is_unlocked(folder: str) -> bool:
    """A run of format 1 holds a lock in its folder."""
    try:
        with open(os.path.join(folder, "lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
