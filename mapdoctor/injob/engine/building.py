"""Runs a builder's jobs. They are never split, since a generator cannot start in the middle: a retry starts again."""

import contextlib
from collections import deque
from collections.abc import Generator
from typing import Any

from mapdoctor.injob.engine import faults
from mapdoctor.injob.engine.crew import Crew
from mapdoctor.injob.engine.messages import PHASE, Job, Lost, Progress
from mapdoctor.injob.engine.raised import Raised
from mapdoctor.injob.probe.operations import Operation


def run(operation: Operation, workers: int, generate: Any, jobs: list[dict[str, Any]]) -> Generator[Any, None, None]:
    waiting = deque(range(len(jobs)))
    losses, written, shown = ([0] * len(jobs) for _ in range(3))
    roots = {"the builder": generate, "the generator's arguments": jobs}
    with contextlib.closing(Crew(operation, workers, (generate, jobs), None, roots)) as crew:
        while waiting or crew.busy:
            while waiting and len(crew.busy) < crew.size:
                crew.assign(Job(waiting.popleft()))
            if operation.shards is None:
                operation.dispatched(len(jobs))
            for worker, message in crew.listen(0.1):
                index = worker.task.index
                if isinstance(message, Progress):
                    written[index] += message.rows
                    yield index, False, max(0, written[index] - shown[index])
                    shown[index] = max(shown[index], written[index])
                elif isinstance(message, Lost):
                    losses[index] += not message.blameless
                    if losses[index] > operation.options.retries:
                        raise faults.hopeless(message, worker.slots[PHASE], f"job {index}", losses[index])
                    crew.note("replaced", pid=worker.pid, detail=faults.replacement(message, worker.slots[PHASE], None))
                    written[index] = 0
                    waiting.append(index)
                else:
                    worker.spent = True  # the next job must not see what this one changed
                    crew.release(worker)
                    if isinstance(message, Raised):
                        raise message.rebuild()
                    yield message.result
        operation.collected()
