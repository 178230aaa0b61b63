"""The one place that decides whom to end. Facts go in and orders come out; `enforcer` carries them out.

Under `rebalance`, a running call is ended only for a proof, a fault of fork, a limit that the user set, or memory
that is about to run out. A call that is merely slow may be the job's real work, so the default limit never ends it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mapdoctor.diagnoses.analysis.stalls import runs_in_engine
from mapdoctor.diagnoses.analysis.worker_memory import WorkerMemory
from mapdoctor.diagnoses.stall import Limit, Stall
from mapdoctor.wire.enums import EndReason, EntryPoint
from mapdoctor.wire.limits import Memory
from mapdoctor.wire.mailbox import Replace, Settings

ENGINE_PATIENCE_SECONDS = 15.0  # how long the engine has to follow an order

_SCARCE_SHARE = 0.2  # of the limit; with more than this available, a burst of growth is no danger yet
_RESERVE_SHARE = 0.02  # of the limit
_LARGEST_RESERVE = 250e6
_REACTION_SECONDS = 2.0  # from a worker's growth to its end: a sample, a tick, and the engine's check


@dataclass(frozen=True)
class EndCall:
    """Have the engine end one worker's call."""

    pid: int
    message: Replace


@dataclass(frozen=True)
class Interrupt:
    """Raise `HangError` in the watch() block, and let the program go on."""

    stall: Stall


@dataclass(frozen=True)
class AbortJob:
    stall: Stall


Order = EndCall | Interrupt | AbortJob
Ordered = Mapping[int, float]  # for each living worker that has had an order: the seconds since then


def for_stalls(settings: Settings, stalls: Sequence[Stall], ordered: Ordered) -> list[Order]:
    if settings.entry_point == EntryPoint.ATTACH:
        return []
    orders: list[Order] = []
    for stall in stalls:
        message = _replacement(stall)
        if message and stall.pid not in ordered:
            orders.append(EndCall(stall.pid, message))
            continue
        if message and ordered[stall.pid] < ENGINE_PATIENCE_SECONDS:
            continue
        options = stall.operation.started.options if stall.operation else settings.options
        is_discarded = stall.kind is None
        if stall.is_hang and options.on_hang == "abort" and not is_discarded:
            whole_job = settings.entry_point == EntryPoint.RUN and settings.options.on_hang == "abort"
            return [*orders, AbortJob(stall) if whole_job else Interrupt(stall)]
    return orders


def _replacement(stall: Stall) -> Replace | None:
    """The order for the engine, if the stalled process is one of its workers and its call may be ended."""
    operation, fault = stall.operation, stall.fork_fault
    if operation is None or not runs_in_engine(operation) or stall.pid == operation.process.pid:
        return None
    if not (stall.proved or stall.is_fault_of_fork or stall.limit is Limit.USER):
        return None
    if fault:
        return Replace(fault.reason, fault.holder, fault.mutex)
    return Replace(EndReason.DEADLOCK if stall.proved else EndReason.STALL_LIMIT)


def memory_is_scarce(memory: Memory) -> bool:
    return memory.available < _SCARCE_SHARE * memory.limit


def for_memory(memory: Memory, workers: Sequence[WorkerMemory], ordered: Ordered) -> EndCall | None:
    """End the largest of an operation's running workers before the kernel ends some process of its own choice.

    The engine runs that call again alone, so ending the only worker would gain nothing.
    """
    if len(workers) < 2 or not memory_is_scarce(memory):
        return None
    if any(seconds < ENGINE_PATIENCE_SECONDS for seconds in ordered.values()):
        return None  # A worker is about to end, and its memory may be enough.
    reserve = min(_LARGEST_RESERVE, _RESERVE_SHARE * memory.limit)
    pace = sum(worker.pace for worker in workers)
    is_running_out = pace > 0 and memory.available - pace * _REACTION_SECONDS < reserve
    workers_are_the_cause = sum(worker.growth for worker in workers) > max(memory.available, reserve)
    largest = max(workers, key=lambda worker: worker.size)
    if is_running_out and workers_are_the_cause and largest.pid not in ordered:
        return EndCall(largest.pid, Replace(EndReason.MEMORY))
    return None
