"""Lets the supervisor see this process's stacks: through ptrace, on a signal, and after a crash."""

import contextlib
import faulthandler
import os
import signal

from mapdoctor.injob.probe.state import Probe
from mapdoctor.wire import kernel
from mapdoctor.wire.mailbox import STACK_SIGNAL

_file: tuple[int, int] | None = None  # the stack file's descriptor, and the process that opened it
_catching_crashes = False


def open_to(probe: Probe) -> int | None:
    """Returns the descriptor to which stacks are written, if there is one."""
    global _file, _catching_crashes
    pid = os.getpid()
    if _file and _file[1] == pid:
        return _file[0]
    if probe.settings.helpers:
        kernel.allow_tracing_by(probe.settings.helpers[0])
    if not _file and signal.getsignal(STACK_SIGNAL) != signal.SIG_DFL:
        return None
    try:
        descriptor = os.open(probe.mailbox.path("stacks", pid), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        return None
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
    # A JVM needs its own SIGSEGV handler, and a user who enabled faulthandler wants the stack on stderr.
    if _catching_crashes or not (faulthandler.is_enabled() or signal.SIGSEGV in kernel.caught_signals("self")):
        faulthandler.enable(descriptor, all_threads=False)
        _catching_crashes = True
    _file = (descriptor, pid)
    return descriptor


def close() -> None:
    global _file, _catching_crashes
    if _file:
        faulthandler.unregister(STACK_SIGNAL)
        if _catching_crashes:
            faulthandler.disable()
        with contextlib.suppress(OSError):
            os.close(_file[0])
    _file, _catching_crashes = None, False
