"""Decides when to take a close look: at once where a wait may be provable, and ever more rarely after that."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from mapdoctor.diagnoses.analysis import stacks, stalls, timing
from mapdoctor.record import observations as seen
from mapdoctor.record.roles import FrameRole, has_role
from mapdoctor.record.run import Operation, Process
from mapdoctor.supervisor.collect import procfs, snapshots
from mapdoctor.supervisor.collect.pyspy import PySpy
from mapdoctor.supervisor.recorder import Recorder
from mapdoctor.supervisor.watchdogs import OperationWatchdog, TaskWatchdog, Watchdog
from mapdoctor.wire.enums import Phase
from mapdoctor.wire.events import Limitation
from mapdoctor.wire.frames import Frame
from mapdoctor.wire.mailbox import Mailbox

_SECONDS_PER_IDLE_LOOK = 4.0  # a look costs about 30 ms, so those made out of mere curiosity stay under 1% of a core
_SAVED_LOOKS = 4
_SECONDS_PER_TICK = 0.4
_CHECK_SECONDS = 0.4


@dataclass
class _Stillness:
    """What cheap checks of /proc say of one process."""

    checked: float = 0.0
    main: procfs.ThreadState | None = None
    since: float = 0.0  # from when its main thread has not run
    sealed: object = None  # its threads' waits, if all of them may be for ever
    proof_sought: object = None
    looked: float = 0.0


class SnapshotScheduler:
    def __init__(self, recorder: Recorder, spy: PySpy, mailbox: Mailbox) -> None:
        self._recorder = recorder
        self._run = recorder.run
        self._spy = spy
        self._mailbox = mailbox
        self._stillness: dict[int, _Stillness] = {}
        self._allowance_from = 0.0
        self._deadline = 0.0

    def forget(self, pid: int) -> None:
        self._stillness.pop(pid, None)

    def attend(
        self, tasks: list[TaskWatchdog], lulls: list[OperationWatchdog], others: list[Process], now: float
    ) -> bool:
        """Whether anything new was seen. `others` are the Python processes that have no task."""
        self._deadline = time.monotonic() + _SECONDS_PER_TICK
        looked = False
        quiet = [each for each in tasks if now - each.since > 0.5 and each.held != Phase.STOPPED]
        typical = {operation: timing.typical_call(operation) or 0.0 for operation in {each.operation for each in quiet}}
        for task in sorted(quiet, key=lambda each: self._state(each.pid).looked):
            process, usual = task.task.process, 3 * typical[task.operation]
            if self._may_be_provable(process, now) or self._is_due(task, task.since, process, usual, now):
                looked |= self._look_at_task(task, now)
        for idle_period in lulls:
            # A pool that has lost a thread may spin, so a busy parent gets a look too.
            since = (
                idle_period.unchanged_since
                if idle_period.polling and now - idle_period.since < 1
                else idle_period.since
            )
            if (
                now - since > 1
                and idle_period.held != Phase.STOPPED
                and self._is_due(idle_period, since, idle_period.operation.process, 0, now)
            ):
                looked |= self._look_at_operation(idle_period, now)
        for process in others:
            looked |= self._attend_to_other(process, others, now)
        return looked

    def snapshot(self, tasks: list[TaskWatchdog], lulls: list[OperationWatchdog], now: float) -> None:
        """The last chance to see a job that is about to end."""
        self._deadline = time.monotonic() + 1
        for task in sorted(tasks, key=lambda each: each.since):
            if now - task.since > 1 and now - self._state(task.pid).looked > 1:
                self._look_at_task(task, now)
        for idle_period in lulls:
            if now - idle_period.since > 1:
                self._look_at_operation(idle_period, now)

    def _state(self, pid: int) -> _Stillness:
        return self._stillness.setdefault(pid, _Stillness())

    def _may_be_provable(self, process: Process, now: float, every: float = _CHECK_SECONDS) -> bool:
        """Two checks found the same waits, all without timeout but for a monitor thread or two."""
        state = self._state(process.pid)
        if now - state.checked < every:
            return False
        main = procfs.thread_state(process.pid, process.pid)
        if main is None or main != state.main or main.running:
            state.since = now
        state.checked, state.main = now, main
        threads = procfs.thread_states(process.pid) if main and main.sealed else []
        before = state.sealed
        state.sealed = [thread for thread in threads if thread.sealed]
        provable = threads and all(thread.in_futex for thread in threads) and sum(not t.sealed for t in threads) <= 2
        return bool(provable) and before == state.sealed != state.proof_sought

    def _is_due(self, watchdog: Watchdog, since: float, process: Process, usual: float, now: float) -> bool:
        quiet, looked = now - since, self._state(process.pid).looked
        if looked > since and now - looked < min(600, max(1.0, (looked - since) * 0.6)):
            return False
        if quiet > 0.3 * min(stalls.report_after(self._run, watchdog.operation), 600) and quiet > 1:
            return True
        # Without py-spy a look is a signal, which is kept for processes that have long been quiet.
        return quiet > max(2.0 if self._spy.problem else 1.5, usual) and self._spend(now)

    def _spend(self, now: float) -> bool:
        self._allowance_from = max(self._allowance_from, now - _SAVED_LOOKS * _SECONDS_PER_IDLE_LOOK)
        if now - self._allowance_from < _SECONDS_PER_IDLE_LOOK:
            return False
        self._allowance_from += _SECONDS_PER_IDLE_LOOK
        return True

    def _look(self, process: Process, awaiting: Frame | None = None) -> seen.ProcessSnapshot | None:
        if time.monotonic() > self._deadline:
            return None
        state = self._state(process.pid)
        state.looked, state.proof_sought = time.monotonic(), state.sealed
        snapshot = snapshots.take_look(process, self._spy, self._mailbox)
        if snapshot:
            if process.checked_in and self._spy.problem:  # our signal has just woken its main thread
                state.main = procfs.thread_state(process.pid, process.pid)
                state.sealed = state.proof_sought = [each for each in procfs.thread_states(process.pid) if each.sealed]
            if awaiting and (main := stacks.thread_of(snapshot)) and stacks.has_frame(main.stack[-1:], "/selectors.py"):
                main.stack.append(awaiting)
            self._recorder.keep(snapshot)
            if not any(thread.wait or thread.running for thread in snapshot.threads) and not procfs.shows_waits(
                snapshot.pid
            ):
                what = "/proc does not show what threads wait for, so a deadlock can be likely but not proved"
                if what not in self._run.limitations:
                    self._recorder.keep(Limitation(what))
        return snapshot

    def _look_at_task(self, watchdog: TaskWatchdog, now: float) -> bool:
        function, line = watchdog.operation.started.definition, int(watchdog.reading.line)
        snapshot = self._look(watchdog.task.process, function._replace(line=line) if function and line else None)
        if snapshot is None:
            return False
        stack = stacks.task_stack(watchdog.task, snapshot)
        self._note_debugger(watchdog, snapshot, now)
        if stack and not watchdog.held:
            self._recorder.keep(seen.Profile(watchdog.task.started.task, [(stack, 0.02)], watchdog.row))
        watchdog.sample(time.monotonic(), keep=True)
        return True

    def _look_at_operation(self, watchdog: OperationWatchdog, now: float) -> bool:
        snapshot = self._look(watchdog.operation.process)
        if snapshot:
            self._note_debugger(watchdog, snapshot, now)
            idle = _living_workers(watchdog.operation) if now - watchdog.since > 1 else []
            for worker in self._least_seen(idle)[:8]:
                self._look(worker)
        return snapshot is not None

    def _least_seen(self, processes: Iterable[Process]) -> list[Process]:
        return sorted(processes, key=lambda process: self._state(process.pid).looked)

    def _note_debugger(self, watchdog: Watchdog, snapshot: seen.ProcessSnapshot, now: float) -> None:
        frames = [frame for thread in snapshot.threads for frame in thread.stack[-12:] if thread.tid == snapshot.pid]
        main = stacks.thread_of(snapshot)
        at_prompt = bool(main and main.wait and main.wait.target.startswith(("/dev/pts/", "/dev/tty")))
        in_debugger = at_prompt or has_role(frames, FrameRole.DEBUGGER)
        if in_debugger or watchdog.held == Phase.DEBUGGER:
            watchdog.hold(Phase.DEBUGGER if in_debugger else None, now)

    def _attend_to_other(self, process: Process, others: list[Process], now: float) -> bool:
        """Outside operations, only proofs count, and pools that have nothing to do, and ranks that wait."""
        state = self._state(process.pid)
        provable = self._may_be_provable(process, now, every=0.7)
        if state.checked != now:
            return False
        is_rank = stalls.is_rank(self._run, process)
        # One that is dying has not got over its hang.
        lives = state.main and (state.main.running or state.main.call) and not self._run.signalled
        if lives and process.snapshots and process.snapshots[-1].threads and state.since > state.looked and not is_rank:
            self._recorder.keep(seen.ProcessSnapshot(process.pid, []))
            return True
        pool = [each for each in others if each.parent == process.pid and stalls.is_plain_worker(each)]
        if provable:
            looked = self._look(process)
            parent = self._run.processes.get(process.parent or 0)
            return bool(parent in others and parent and self._look(parent)) or bool(looked)
        if pool and state.main and state.main.sealed:
            settled = max(self._state(each.pid).since for each in (process, *pool))
            if now - settled > 1 and state.looked < settled + 1 and self._spend(now):
                self._deadline += 0.05 * len(pool)
                return all(self._look(each) for each in (*pool, process))
        if is_rank and not self._spy.problem and self._is_rank_due(process, now):
            return bool(self._look(process))
        return False

    def _is_rank_due(self, process: Process, now: float) -> bool:
        """While another rank maps, here or, for all we know, on another node."""
        running = [each for each in self._run.open_operations.values() if each.running]
        if any(each.process is process for each in running):
            return False
        age = min((now - each.started.t for each in running), default=None)
        looked = self._state(process.pid).looked
        if age is None:
            return now - max(looked, self._run.header.t) > min(120, max(4.0, self._run.seconds / 4)) and self._spend(
                now
            )
        return age > 1 and now - looked > min(120, max(1.5, age / 2))


def _living_workers(operation: Operation) -> list[Process]:
    return [worker for worker in operation.workers if worker.alive]
