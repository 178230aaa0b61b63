"""Acts on hangs: has `rebalance` replace a worker, interrupts a watch() block, or ends the job."""

import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from mapdoctor.diagnoses.finding import Finding
from mapdoctor.record.run import Operation
from mapdoctor.supervisor.collect.tree import Tree
from mapdoctor.wire import kernel
from mapdoctor.wire.enums import EndReason
from mapdoctor.wire.mailbox import EXIT_SIGNAL, INTERRUPT_SIGNAL, Abort, Done, Mailbox, Replace, Settings

_REPLACING_SECONDS = 15.0
_UNWINDING_SECONDS = 4.0
_TERMINATING_SECONDS = 2.0


@dataclass
class _Interruption:
    pid: int
    operation: Operation | None
    at: float


class Remedies:
    def __init__(self, settings: Settings, mailbox: Mailbox, tree: Tree, conclude: Callable[[], None]) -> None:
        """`conclude` writes and prints the verdict, before the job is ended."""
        self._settings = settings
        self._mailbox = mailbox
        self._tree = tree
        self._conclude = conclude
        self._replacing: dict[int, float] = {}
        self._interruptions: dict[object, _Interruption] = {}

    def apply(self, findings: list[Finding], now: float) -> None:
        for finding in findings:
            if not finding.hang or self._settings.entry_point == "attach":
                continue
            operation = next((each for each in finding.operations if each.running), None)
            options = operation.started.options if operation else self._settings.options
            if operation and options.rebalance and self._replace(finding, operation, now):
                continue
            if options.on_hang != "abort":
                continue
            if self._settings.entry_point == "run" and self._settings.options.on_hang == "abort":
                self._conclude()
                self._mailbox.post(Abort(finding.headline, finding.fix))
                self._end(list(self._tree), rescan=True)
            else:
                self._interrupt(finding, operation, now)
            return

    def _replace(self, finding: Finding, operation: Operation, now: float) -> bool:
        """Whether a cure is under way."""
        workers = [pid for pid in finding.pids if pid != operation.process.pid]
        if operation.actions("stock"):
            return False
        for pid in workers:
            if pid not in self._replacing:
                self._replacing[pid] = now
                reason = EndReason.FORK_THREADS if finding.fork_at_fault else EndReason.DEADLOCK
                self._mailbox.post(Replace(reason if finding.curable else EndReason.FORK_USERS_THREAD), pid)
        return any(now - self._replacing[pid] < _REPLACING_SECONDS for pid in workers)

    def _interrupt(self, finding: Finding, operation: Operation | None, now: float) -> None:
        pid = operation.process.pid if operation else self._settings.root
        if (operation or pid) not in self._interruptions:
            self._interruptions[operation or pid] = _Interruption(pid, operation, now)
            self._mailbox.discard("Done", f"interrupt.{pid}")
            self._mailbox.post(Abort(finding.headline, finding.fix), pid)
            self._signal_if_caught(pid, INTERRUPT_SIGNAL)

    def follow_up(self, now: float) -> None:
        """See an interruption through. A pool's own clean-up can hang too."""
        for interruption in self._interruptions.values():
            operation, waited = interruption.operation, now - interruption.at
            if operation.ended if operation else self._mailbox.fetch(Done, f"interrupt.{interruption.pid}"):
                continue
            workers = [worker.pid for worker in operation.workers if worker.alive] if operation else []
            for pid in workers if waited > 1 else []:
                self._tree.send(pid, signal.SIGKILL)
            if waited > _UNWINDING_SECONDS and not self._settings.notebook and self._tree.is_alive(interruption.pid):
                self._conclude()
                self._tree.scan()
                family = [interruption.pid, *self._tree.descendants(interruption.pid)]
                self._signal_if_caught(interruption.pid, EXIT_SIGNAL)
                self._wait_for_end([interruption.pid])
                self._end(family)

    def _signal_if_caught(self, pid: int, number: int) -> None:
        if sys.platform != "linux" or number in kernel.caught_signals(pid):
            self._tree.send(pid, number)

    def _wait_for_end(self, pids: list[int]) -> None:
        deadline = time.monotonic() + _TERMINATING_SECONDS
        while time.monotonic() < deadline and any(map(self._tree.is_alive, pids)):
            time.sleep(0.02)

    def _end(self, pids: list[int], rescan: bool = False) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
            if rescan:  # a pool replaces the workers that it loses
                self._tree.scan()
                pids = list(self._tree)
            for pid in pids:
                self._tree.send(pid, number)
            self._wait_for_end(pids)
