"""Folding events into a run."""

import pytest
from records import Map, pid_of

from mapdoctor.wire import events
from mapdoctor.wire.enums import Action


@pytest.mark.parametrize("order", [1, -1])
def test_only_the_workers_latest_task_is_discarded(order):
    job = Map().finish(1).add(events.TaskStarted("later", "op", pid_of(0), t=2))
    ended = events.TaskEnded("later", events.Progress(), events.Failure("KeyError"), t=3)
    job.add(*[ended, events.Rebalanced("op", Action.DISCARDED, pid=pid_of(0), t=3)][::order])
    assert [name for name, task in job.run.tasks.items() if task.discarded] == ["later"]
