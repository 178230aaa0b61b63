"""Starts the probe in a process of the job.

Until the job imports `datasets` or starts a process, only this module and its import hook are loaded.
"""

import os

from mapdoctor.injob.probe.imports import when_imported

SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
MAILBOX_VARIABLE = "_MAPDOCTOR_MAILBOX"
_TRIGGERS = ("datasets", "multiprocessing.popen_fork", "multiprocess.popen_fork")


def environment_for(mailbox: str) -> dict[str, str]:
    """The variables that make a new Python process report to this mailbox."""
    others = os.environ.get("PYTHONPATH")
    return {MAILBOX_VARIABLE: mailbox, "PYTHONPATH": SITE_FOLDER + (os.pathsep + others if others else "")}


def start_from_environment() -> None:
    mailbox = os.environ.get(MAILBOX_VARIABLE, "")
    if not mailbox:
        return
    try:  # tells the supervisor that hooks will follow
        os.close(os.open(os.path.join(mailbox, f"started-{os.getpid()}"), os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError:
        return
    for name in _TRIGGERS:
        when_imported(name, start_now)


def start_now() -> None:
    """Join the run that this process belongs to, if any."""
    from mapdoctor.injob.probe import session, state

    mailbox = os.environ.get(MAILBOX_VARIABLE)
    if mailbox and state.active is None:
        session.start(mailbox)
