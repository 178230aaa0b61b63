"""Notes where a rank stands still, and when it moves again. A collective has no heartbeat, so /proc has to tell."""

import time
from dataclasses import dataclass

from mapdoctor.diagnoses.analysis import stacks, stalls
from mapdoctor.record import observations as seen
from mapdoctor.record.run import Process
from mapdoctor.supervisor.collect import procfs, snapshots
from mapdoctor.supervisor.collect.pyspy import PySpy
from mapdoctor.supervisor.collect.tree import Tree
from mapdoctor.supervisor.recorder import Recorder
from mapdoctor.supervisor.watchdogs import Activity
from mapdoctor.wire.mailbox import Mailbox

_CHECK_SECONDS = 0.5
_ALL_QUIET_SECONDS = 1.0  # before stacks are read, if every rank stands still
_STALL_SHARE = 0.3  # of the stall threshold, after which a rank's stack is read whatever the others do
_PAUSE_SHARE = 0.1  # of the job's age, between two early reads of a rank


@dataclass
class _Checks:
    activity: Activity
    since: float  # from when it stands still
    main: procfs.ThreadState | None = None
    read: float = 0.0  # when its stack was last read


class RankWatcher:
    def __init__(self, recorder: Recorder, spy: PySpy, mailbox: Mailbox, tree: Tree) -> None:
        self._recorder = recorder
        self._run = recorder.run
        self._spy = spy
        self._mailbox = mailbox
        self._tree = tree
        self._checks: dict[Process, _Checks] = {}
        self._due = 0.0

    def update(self, now: float) -> bool:
        """Whether anything new was seen."""
        if now < self._due or self._run.signalled:
            return False
        self._due = now + _CHECK_SECONDS
        ranks = [each for pid in self._tree if stalls.is_rank(self._run, each := self._run.process(pid))]
        self._checks = {each: self._checks.get(each) or _Checks(Activity(self._tree), now) for each in ranks}
        news = False
        for process, checks in self._checks.items():
            news |= self._check(process, checks, now)
        all_are_quiet = all(now - each.since >= _ALL_QUIET_SECONDS for each in self._checks.values())
        threshold = self._run.header.options.stall_after or stalls.REPORTED_AFTER
        for process, checks in self._checks.items():
            is_long = now - checks.since >= max(_ALL_QUIET_SECONDS, _STALL_SHARE * threshold)
            is_early_due = all_are_quiet and now - checks.read > _PAUSE_SHARE * self._run.seconds
            if checks.read <= checks.since and (is_long or is_early_due):
                news |= self._read(process, checks)
        return news

    def _check(self, process: Process, checks: _Checks, now: float) -> bool:
        """The main thread also sleeps while other threads compute gradients or send a large tensor."""
        main = procfs.thread_state(process.pid, process.pid)
        is_busy = checks.activity.seen([process.pid], now, count_io=False) or checks.activity.stopped
        if main and not main.running and main == checks.main and not is_busy:
            return False
        checks.main, checks.since = main, now
        if process.standstill and not process.moved:
            self._recorder.keep(seen.Moved(process.pid))
            return True
        return False

    def _read(self, process: Process, checks: _Checks) -> bool:
        if not self._tree.is_alive(process.pid):
            return False
        checks.read = time.monotonic()
        thread = stacks.thread_of(snapshots.take_position(process, self._spy, self._mailbox))
        if self._spy.problem:  # Our signal has just woken its main thread.
            checks.main = procfs.thread_state(process.pid, process.pid)
        self._recorder.keep(seen.Standstill(process.pid, checks.since, thread.stack if thread else []))
        return True
