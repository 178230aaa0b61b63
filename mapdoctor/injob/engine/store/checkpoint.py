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
# In the key of a checkpoint that has rows from before an edit. No run has it in its own key, so none matches exactly.
_MIXED = "the code behind some of its rows"


@dataclass(frozen=True)
class Key:
    job: str  # the name of the first shard's cache file
    call: str  # the same for this call on this input, however the function is edited
    identity: Identity
    sources_changed_at: float  # for format 1, which kept nothing that can be compared with `identity`
    task: str = ""  # a digest of what no edit may change: the command line, the input and the call's arguments


class Checkpoint:
    """`store` starts with the pieces of an earlier run, if one had the same key. Otherwise `refusal` may say why.

    Those pieces are on trial: `accept` or `give_back` must follow before a new piece is saved.
    """

    def __init__(self, parent: str, key: Key, resume: str) -> None:
        self.refusal = ""
        self.is_editable = False  # the checkpoint that was refused would be tried under `resume=edited`
        self.edit = ""  # what has changed since the pieces that were taken over were made
        self.format = FORMAT  # of those pieces
        self.allows_edits = resume == "edited"
        self._parent, self._key = parent, key
        self._job_stem = CHECKPOINT + _digest(key.job)
        self._on_trial: tuple[str, list[str]] | None = None  # the earlier folder, and its files
        folder = pieces.own_name(parent, f"{self._job_stem}-{_digest(key.call)[:8]}")
        self.store = PieceStore(folder, lasting=True)
        candidates = self._earlier() if resume != "off" else []
        if self.allows_edits:  # a short run of the new code must not hide the long one before it
            candidates.sort(key=pieces.size_of, reverse=True)
        self._candidates = iter(candidates)
        if not any(self._take(earlier, folder) for earlier in self._candidates):
            os.mkdir(folder, 0o700)
            self.accept()
        self._remove_unused(keep=1)  # the rerun may have been the mistake

    def accept(self) -> None:
        """From now on the folder's pieces count as this run's."""
        self._on_trial = None
        if self.store.lasting:
            key = self._key.identity | ({_MIXED: ""} if self.edit else {})
            with open(os.path.join(self.store.folder, _MANIFEST), "w") as manifest:
                json.dump({"format": FORMAT, "key": key, "task": self._key.task}, manifest)

    def give_back(self) -> None:
        """Go on without the pieces that were taken over. They are kept for a run that can use them."""
        if self._on_trial:
            earlier, files = self._on_trial
            os.mkdir(kept := pieces.released_name(earlier), 0o700)
            for file in sorted(files, key=lambda each: each == _MANIFEST):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(os.path.join(self.store.folder, file), os.path.join(kept, file))
            PieceStore(kept, lasting=True).close(finished=False)
        self.edit = ""
        self.accept()

    def take_another(self) -> bool:
        """After `give_back`. Each edit may have left a checkpoint, and the largest need not be the one that holds."""
        incoming = pieces.own_name(self._parent, self._job_stem)
        if not (self.allows_edits and any(self._take(earlier, incoming) for earlier in self._candidates)):
            return False
        for file in sorted(os.listdir(incoming), key=lambda each: each != _MANIFEST):  # no piece under our manifest
            os.replace(os.path.join(incoming, file), os.path.join(self.store.folder, file))
        os.rmdir(incoming)
        return True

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
        version, stored, task = _read_manifest(earlier)
        if not stored:
            return False
        change, is_editable = self._change(earlier, stored), bool(task) and task == self._key.task
        if change and not (is_editable and self.allows_edits):
            if not self.refusal or (is_editable and not self.is_editable):
                self.refusal, self.is_editable = change, is_editable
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
        self.refusal, self.edit, self.format, self.is_editable = "", change, version, is_editable
        self._on_trial = (earlier, os.listdir(folder))
        return True

    def _change(self, earlier: str, stored: object) -> str:
        if isinstance(stored, dict):
            names = identity.differences(stored, self._key.identity)
            more = f" and {len(names) - _NAMES_IN_A_NOTE} more" if len(names) > _NAMES_IN_A_NOTE else ""
            return f"{', '.join(names[:_NAMES_IN_A_NOTE])}{more} changed" if names else ""
        is_edited = self._key.sources_changed_at > os.stat(os.path.join(earlier, _MANIFEST)).st_mtime
        return "one of your source files changed" if is_edited else ""

    def _remove_unused(self, keep: int) -> None:
        """Keeps this many of the newest, and as many of the largest."""
        unused = [each for each in self._earlier() if os.path.basename(each).startswith(self._job_stem)]
        largest = sorted(unused, key=pieces.size_of, reverse=True)[:keep]
        for folder in [each for each in unused[keep:] if each not in largest]:
            with contextlib.suppress(OSError, MapdoctorError):  # a newer format is not ours to remove
                _read_manifest(folder)
                if pieces.is_in_use(folder) is False or pieces.age_of(folder) > _SILENT_SECONDS:
                    shutil.rmtree(folder)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def _read_manifest(folder: str) -> tuple[int, object, object]:
    """The format, the key and the task."""
    try:
        with open(os.path.join(folder, _MANIFEST), "rb") as file:
            manifest = json.load(file)
        version, key = manifest["format"], manifest.get("key")
        is_newer = version > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        debug.log_error("reading a checkpoint's manifest", error)
        return 0, None, None
    if is_newer:
        raise MapdoctorError(
            f"the checkpoint {folder} has format {version}, and this mapdoctor reads up to format {FORMAT}",
            "upgrade mapdoctor, or delete that folder to start the map again",
        )
    return version, key if isinstance(key, str if version == 1 else dict) else None, manifest.get("task")


def _is_unlocked(folder: str) -> bool:
    """A run of format 1 holds a lock in its folder."""
    try:
        with open(os.path.join(folder, "lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
