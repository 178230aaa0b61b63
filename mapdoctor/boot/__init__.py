"""Starts the probe, and `rebalance` where it is wanted, in a process of the job.

Until the job imports `datasets` or starts a process, only this module and its import hook are loaded.
"""

import os
import sys

from mapdoctor.probe.imports import when_imported

SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
EXCHANGE_VARIABLE = "_MAPDOCTOR_EXCHANGE"
_TRIGGERS = ("datasets", "multiprocessing.popen_fork", "multiprocess.popen_fork")


def environment_for(exchange: str) -> dict[str, str]:
    """The variables that make a new Python process report to this exchange."""
    others = os.environ.get("PYTHONPATH")
    return {EXCHANGE_VARIABLE: exchange, "PYTHONPATH": SITE_FOLDER + (os.pathsep + others if others else "")}


def start_from_environment() -> None:
    exchange = os.environ.get(EXCHANGE_VARIABLE, "")
    if not exchange:
        return
    try:  # tells the supervisor that hooks will follow
        os.close(os.open(os.path.join(exchange, f"started-{os.getpid()}"), os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError:
        return
    for name in _TRIGGERS:
        when_imported(name, start_now)


def start_now() -> None:
    """Join the run that this process belongs to, if any."""
    from mapdoctor.probe import session, state

    exchange = os.environ.get(EXCHANGE_VARIABLE)
    if exchange and state.active is None and (started := session.start(exchange)) and started.options.rebalance:
        add_rebalancing()


def add_rebalancing() -> None:
    """Put `rebalance` on top of the active probe's hooks, once `datasets` is there."""
    from mapdoctor.probe import state

    active = state.active
    if active is None or active.rebalancing:
        return
    active.rebalancing = True

    def install() -> None:
        if "datasets.arrow_dataset" in sys.modules:
            from mapdoctor import rebalance

            if hasattr(rebalance, "install"):  # not in the fork server, where `rebalance` is what imports datasets
                rebalance.install(active.patches)

    active.when_imported("datasets", install)
