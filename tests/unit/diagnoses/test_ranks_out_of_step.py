"""Ranks that wait for each other, and the waits that are healthy."""

import pytest

from mapdoctor.diagnoses import diagnose
from mapdoctor.diagnoses.analysis.collectives import collective_of
from mapdoctor.record import observations as seen
from mapdoctor.record.run import Run
from mapdoctor.wire import events
from mapdoctor.wire.frames import Frame
from mapdoctor.wire.options import Options

C10D = "/site-packages/torch/distributed/distributed_c10d.py"
BARRIER = [Frame("/job.py", 20, "train"), Frame(C10D, 1, "barrier")]
BACKWARD = [
    Frame("/job.py", 15, "train"),
    Frame("/site-packages/torch/autograd/graph.py", 1, "_engine_run_backward"),
]
SAVING = [Frame("/job.py", 18, "save")]
LOST = events.Failure("RuntimeError", BACKWARD, mentions=["by peer"])


def job(*happened, now=40, ranks=(0, 1), world_size=2, **options):
    """Rank n is process 10 + n."""
    run = Run(seen.RunStarted(seen.FORMAT, options=Options(**options), t=0))
    for rank in ranks:
        run.apply(events.CheckedIn(10 + rank, t=0))
    for event in [*(events.JoinedGroup(10 + rank, rank, world_size, t=0) for rank in ranks), *happened]:
        run.apply(event)
    run.now = max(run.now, now)
    return run


def stands(rank, stack, since=1):
    return seen.Standstill(10 + rank, since, stack, t=since + 1)


def read(rank, batches):
    started = events.OperationStarted(f"op{rank}", 10 + rank, "loader", [Frame("/job.py", 14, "train")], t=0)
    return started, events.LoopBeat(started.op, batches, 0.0, t=1)


def kinds(*runs):
    return [finding.kind for finding in diagnose(runs).findings]


def test_each_rank_is_given_with_its_line_and_its_batches():
    (finding,) = diagnose([job(*read(0, 15), *read(1, 16), stands(0, BARRIER), stands(1, BACKWARD))]).findings
    assert finding.headline == "rank 0 waits in barrier at job.py:20, while rank 1 waits in backward at job.py:15"
    assert finding.evidence[:2] == [
        "rank 0: 15 batches read; in barrier at job.py:20",
        "rank 1: 16 batches read; in backward at job.py:15",
    ]
    assert finding.where == BACKWARD[0] and "same number of batches" in finding.fix


@pytest.mark.parametrize(
    ("now", "options", "hangs"),
    [(20, {}, []), (40, {}, [False] * 2), (700, {}, [True] * 2), (7, {"stall_after": 5}, [True] * 2)],
)
def test_it_is_a_hang_after_the_limit(now, options, hangs):
    run = job(stands(0, BARRIER), stands(1, BACKWARD), now=now, **options)
    assert [stall.is_hang for stall in diagnose([run]).stalls] == hangs


@pytest.mark.parametrize(
    "other",
    [[], [stands(1, SAVING)], [stands(1, BACKWARD), seen.Moved(11, t=39.9)], [stands(1, BACKWARD, since=38)]],
)
def test_a_rank_that_may_still_arrive_is_healthy(other):
    assert kinds(job(stands(0, BARRIER), *other)) == []


def test_a_rank_on_another_node_counts_only_once_it_is_seen():
    here = job(stands(0, BARRIER), stands(1, BACKWARD), world_size=3)
    assert kinds(here) == []
    assert kinds(here, job(stands(2, BARRIER), ranks=[2], world_size=3)) == ["ranks-out-of-step"]


def test_ctrl_c_gives_the_finding_early():
    run = job(stands(0, BARRIER), stands(1, BACKWARD), seen.Moved(10, t=4.9), events.Signalled("SIGINT", t=5), now=6)
    assert kinds(run) == ["ranks-out-of-step"]


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (events.LeftGroup(10, t=2), "ranks-out-of-step"),
        (events.Exited(10, 0, t=4), "ranks-out-of-step"),
        (events.Exited(10, -9, t=2), "job-failed"),
        (events.Uncaught(10, events.Failure("ValueError", SAVING), t=2), "job-failed"),
    ],
)
def test_a_lost_connection_is_this_finding_only_if_the_peer_finished(end, expected):
    assert kinds(job(end, events.Uncaught(11, LOST, t=3), events.JobEnded(1, t=5), now=5)) == [expected]


def test_a_rank_of_an_earlier_group_is_not_waited_for():
    earlier = [events.Exited(10, 0, t=1), events.Exited(11, 0, t=1)]
    assert kinds(job(*earlier, events.JoinedGroup(20, 0, 2, t=5), seen.Standstill(20, 5, BARRIER, t=6))) == []


def test_a_rank_that_waits_for_a_stuck_loader_is_evidence_of_that_finding():
    task = events.TaskStarted("task", "op1", 11, t=0)
    stuck = seen.Beat("task", events.Progress(8, 8), 8, quiet=39, t=40)
    (finding,) = diagnose([job(read(1, 2)[0], task, stuck, stands(0, BACKWARD))]).findings
    assert finding.headline.startswith("rank 1: ")
    assert "rank 0 waits for this in backward at job.py:15" in finding.evidence


@pytest.mark.parametrize(
    ("stack", "statement", "name"),
    [
        ([*SAVING, Frame(C10D, 1, "all_gather_object"), Frame(C10D, 2, "all_gather")], "", "all_gather_object"),
        (SAVING, "handle.wait()", "wait()"),
        (SAVING, "time.sleep(60)", None),
        (SAVING, "os.wait()", None),
        ([*BACKWARD, *SAVING], "time.sleep(60)", None),
        ([*SAVING, Frame("/lib/python3.12/threading.py", 1, "wait")], "waiter.acquire()", None),
    ],
)
def test_a_collective_is_named_as_the_user_called_it(stack, statement, name):
    assert collective_of(stack, statement) == name
