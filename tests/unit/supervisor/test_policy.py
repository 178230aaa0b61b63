"""Whom the supervisor ends: records in, orders out, and no process at all."""

from dataclasses import replace

import pytest
from records import FOREVER, HOLDER, LINE, PARENT, Map, blocked_on_lock, pid_of

from mapdoctor.diagnoses.analysis import worker_memory
from mapdoctor.record import observations as seen
from mapdoctor.supervisor import policy
from mapdoctor.supervisor.policy import AbortJob, EndCall, Interrupt
from mapdoctor.wire import events
from mapdoctor.wire.enums import Action, EndReason, EntryPoint
from mapdoctor.wire.limits import Memory
from mapdoctor.wire.mailbox import Replace, Settings

pytestmark = pytest.mark.core
WORKER, MB = pid_of(0), 10**6
TIMED = replace(FOREVER, timed=True)
TOO_LONG = policy.ENGINE_PATIENCE_SECONDS + 1


def orders(job, ordered=None, entry_point=EntryPoint.RUN):
    settings = Settings(entry_point, PARENT, "", job.run.operations["op"].started.options)
    return policy.for_stalls(settings, job.stalls(), ordered or {})


def kinds_of(found):
    return [type(order) for order in found]


def ends(reason, *details):
    return [EndCall(WORKER, Replace(reason, *details))]


def computing(quiet, peaks=(), **options):
    return Map(1, cores=1, peaks=peaks, **options).beat(0, 1 + quiet, 500, quiet).snapshot(0, 1 + quiet, None)


def test_a_proof_ends_the_call():
    assert orders(blocked_on_lock(["OTHER"], rebalance=True)) == ends(EndReason.DEADLOCK)


def test_an_inherited_lock_comes_with_its_holder_and_only_a_mutex_with_its_address():
    assert orders(blocked_on_lock(["LOCK"], rebalance=True)) == ends(EndReason.FORK_LOCK, 7, 0)
    for owner in (7, 8):  # Thread 8 is a native thread, which Python did not list at the fork.
        job = blocked_on_lock([], wait=replace(FOREVER, owner=owner), rebalance=True)
        assert orders(job) == ends(EndReason.FORK_LOCK, owner, FOREVER.address)


def test_a_librarys_lost_threads_are_told_from_a_thread_of_the_users():
    job = blocked_on_lock([], wait=replace(FOREVER, library="libgomp.so.1"), rebalance=True)
    assert orders(job) == ends(EndReason.FORK_THREADS)
    job = blocked_on_lock([], rebalance=True).source(LINE, "answers.get()").source(HOLDER, "answers.put(1)")
    assert orders(job) == ends(EndReason.FORK_USERS_THREAD)


def test_a_fault_of_fork_needs_no_proof_but_a_guess_at_one_does_not_end_the_call():
    assert orders(blocked_on_lock(["LOCK"], 31, TIMED, rebalance=True)) == ends(EndReason.FORK_LOCK, 7)
    guess = blocked_on_lock([], 9000, replace(TIMED, library="libother.so"), rebalance=True).source(LINE, "solve()")
    assert [each.kind for each in guess.findings()] == ["fork-lost-threads"]
    assert orders(guess) == []


def test_only_a_limit_that_the_user_set_ends_a_slow_call():
    assert orders(computing(9000, rebalance=True)) == []
    assert orders(computing(4, rebalance=True, stall_after=5)) == []
    assert orders(computing(6, rebalance=True, stall_after=5)) == ends(EndReason.STALL_LIMIT)


def test_an_oversized_row_may_take_its_time_under_rebalance():
    giant = [events.Peak(500, 900_000, "text")]
    assert orders(computing(60, giant, rebalance=True, stall_after=5, on_hang="abort")) == []
    assert kinds_of(orders(computing(60, giant, stall_after=5, on_hang="abort"))) == [AbortJob]


@pytest.mark.parametrize("rebalance", [False, True])
def test_on_hang_abort_ends_the_job_at_the_default_limit(rebalance):
    assert orders(computing(599, rebalance=rebalance, on_hang="abort")) == []
    job = computing(601, rebalance=rebalance, on_hang="abort")
    assert kinds_of(orders(job)) == [AbortJob]
    assert kinds_of(orders(job, entry_point=EntryPoint.WATCH)) == [Interrupt]
    assert orders(job, entry_point=EntryPoint.ATTACH) == []


def test_watching_alone_ends_nothing():
    assert orders(blocked_on_lock(["LOCK"])) == []


def test_the_engine_gets_one_order_and_time_to_follow_it_before_an_abort():
    job = blocked_on_lock(["LOCK"], rebalance=True, on_hang="abort")
    assert kinds_of(orders(job)) == [EndCall]
    assert orders(job, {WORKER: 1}) == []
    assert kinds_of(orders(job, {WORKER: TOO_LONG})) == [AbortJob]


def test_stock_pools_and_the_main_process_get_no_order_for_the_engine():
    job = blocked_on_lock(["LOCK"], rebalance=True, on_hang="abort").add(events.Rebalanced("op", Action.STOCK, t=0))
    assert kinds_of(orders(job)) == [AbortJob]
    job = Map(rebalance=True, stall_after=5, on_hang="abort").finish(1)
    job.add(events.TaskStarted("own", "op", PARENT, t=1), seen.Beat("own", events.Progress(500, 500), quiet=9, t=10))
    assert kinds_of(orders(job)) == [AbortJob]


def test_a_deadlock_in_a_discarded_task_ends_that_call_but_never_the_job():
    job = blocked_on_lock(["OTHER"], rebalance=True, on_hang="abort")
    job.add(events.Rebalanced("op", Action.DISCARDED, pid=WORKER, t=1))
    assert (job.findings(), orders(job)) == ([], ends(EndReason.DEADLOCK))
    assert orders(job, {WORKER: TOO_LONG}) == []


def memory_order(available, *workers, ordered=None):
    """Each worker is a list of its megabytes, one a second. The limit is 4,000 MB."""
    job = Map(len(workers), rebalance=True)
    for worker, sizes in enumerate(workers):
        for t, size in enumerate(sizes, 1):
            job.beat(worker, t, t, memory=size * MB)
    running = worker_memory.of_running_workers(job.run.operations["op"])
    return policy.for_memory(Memory(4000 * MB, available * MB, True), running, ordered or {})


GROWING, SMALLER = [100, 800, 1500, 2200], [100, 400, 700, 1000]


def test_the_largest_worker_is_ended_when_growth_is_about_to_use_up_memory():
    assert memory_order(500, SMALLER, GROWING) == EndCall(pid_of(1), Replace(EndReason.MEMORY))
    slow_leak = [100, 1900, 1901, 1902, 1903]
    assert memory_order(200, slow_leak, [100]) is None
    assert memory_order(50, slow_leak, [100]) == EndCall(WORKER, Replace(EndReason.MEMORY))


@pytest.mark.parametrize(
    ("available", "workers"),
    [
        pytest.param(1500, [GROWING, SMALLER], id="there is room"),
        pytest.param(50, [GROWING], id="the only worker"),
        pytest.param(50, [[100, 1900, 1900, 1900]] * 2, id="full but steady"),
        pytest.param(50, [[100, 105, 110, 115]] * 2, id="something else took the memory"),
    ],
)
def test_memory_ends_no_call(available, workers):
    assert memory_order(available, *workers) is None


def test_workers_are_ended_for_memory_one_at_a_time():
    assert memory_order(500, GROWING, SMALLER, SMALLER, ordered={pid_of(1): 0.2}) is None
