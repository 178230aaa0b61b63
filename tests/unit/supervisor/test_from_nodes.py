"""What nodes send, as it enters the job's record."""

import pytest

from mapdoctor.record import observations as seen
from mapdoctor.supervisor.from_nodes import Clock, FromNodes
from mapdoctor.supervisor.recorder import Recorder
from mapdoctor.wire import codec, events, nodes
from mapdoctor.wire.mailbox import Settings


@pytest.fixture
def recorder(tmp_path):
    made = Recorder(Settings("run", 1, str(tmp_path)))
    made.keep(events.OperationStarted("op", 7, "map", t=100))
    for node in (1, 2):
        made.keep(events.NodeJoined("op", node, f"host{node}", f"host{node}/a", 4, 8, t=100))
    return made


def message(node, *sent, at=5.0, arrived=105.0):
    return events.FromNode("op", node, at, b"".join(map(codec.encode, sent)).decode(), t=arrived)


def test_the_same_pid_on_two_nodes_and_on_this_machine_is_three_processes(recorder):
    taking = FromNodes(recorder)
    for node in (1, 2):
        thread = seen.ThreadSnapshot(7, wait=seen.Wait("futex", owner=8))
        started = events.TaskStarted(f"task{node}", "op", 7, thread=7, t=4)
        taking.take(message(node, started, seen.ProcessSnapshot(7, [thread], t=4.5)))
    first, second = recorder.run.operations["op"].tasks
    assert [each.name for each in recorder.run.processes.values()] == [
        "process 7",
        "process 7 on host1/a",
        "process 7 on host2/a",
    ]
    assert (first.worker, second.worker, first.started.t) == (0, 1, 104)
    [snapshot] = second.snapshots
    assert snapshot.threads[0].tid == snapshot.pid == second.started.thread == snapshot.threads[0].wait.owner - 1


def test_the_agents_copy_of_the_operation_does_not_replace_or_end_the_jobs(recorder):
    copy = events.OperationStarted("op", 9, "map", t=1), events.OperationEnded("op", t=2), seen.IdlePeriod("op", 0, t=3)
    taking, operation = FromNodes(recorder), recorder.run.operations["op"]
    taking.take(message(1, *copy))
    assert recorder.run.operations["op"] is operation and operation.running
    assert taking.is_at_work(operation, 106) and not taking.is_at_work(operation, 110)


def test_a_death_counts_once_its_place_is_known_or_its_node_has_left(recorder):
    taking = FromNodes(recorder)
    taking.take(message(1, events.Exited(7, -11), events.Exited(8, -11)))
    first, second = (recorder.run.process(nodes.job_wide(1, pid)) for pid in (7, 8))
    assert first.alive and second.alive
    taking.take(message(1, seen.ProcessGone(7)))
    assert first.exited.status == -11 and second.alive
    taking.left(events.NodeLeft("op", 1))
    assert second.exited.status == -11


def test_a_nodes_memory_is_not_this_machines(recorder):
    FromNodes(recorder).take(message(2, seen.MemoryLeft(64, 1)))
    assert (
        recorder.run.memory is None and recorder.run.memory_of(recorder.run.process(nodes.job_wide(2, 7))).limit == 64
    )


def test_a_clock_goes_by_the_quickest_message_and_follows_a_drift():
    clock = Clock()
    assert clock.offset(0, 100.5) == 100.5
    assert clock.offset(1, 101.1) == pytest.approx(100.1)
    assert clock.offset(2, 109) == pytest.approx(100.1, abs=0.01)
    assert clock.offset(86_400, 86_502) == 102
