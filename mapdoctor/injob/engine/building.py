"""Drives a builder's jobs. They are never split, since a generator cannot start in the middle: a retry starts again."""

import itertools
from collections import Counter
from collections.abc import Generator
from typing import Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.execute.executor import Executor
from mapdoctor.injob.engine.execute.ladder import Ladder, Sampler
from mapdoctor.injob.engine.plan import failures
from mapdoctor.injob.engine.plan.builds import Build, Progress
from mapdoctor.injob.engine.plan.messages import Done, Ended, Lost, Raised
from mapdoctor.injob.engine.worker.raised import rebuilt
from mapdoctor.injob.engine.worker.tasks import WorkerConfig, Workload
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.wire.enums import Action

_POLL_SECONDS = 0.1


def run(operation: Operation, workers: int, generate: Any, jobs: list[stock.Job]) -> Generator[Any, None, None]:
    """Yields what stock's pool would."""
    config = WorkerConfig(operation.operation_ref, "")
    sampler = Sampler(Build(0, sample=True), lambda examples: examples)
    ladder = Ladder(operation, Workload({"generate": generate, "jobs": jobs}, []), config, sampler)
    unfinished = set(range(len(jobs)))
    losses, shown = Counter[int](), Counter[int]()

    def drive(executor: Executor) -> Generator[Any, None, None]:
        running: dict[int, int] = {}  # jobs by worker
        written, numbers = Counter[int](), itertools.count()
        while unfinished:
            free = (1 if executor.in_process else workers) - len(running)
            for index in sorted(unfinished - {*running.values()})[:free]:
                running[worker := next(numbers)], written[index] = index, 0
                executor.run(worker, Build(index))
            if operation.shards is None:
                operation.dispatched(len(jobs))
            for worker, reply in executor.poll(_POLL_SECONDS):
                ladder.screen(executor, worker, reply, Build(running[worker]) if worker in running else None)
                if (index := running.get(worker, -1)) < 0:
                    continue
                if isinstance(reply, Progress):
                    written[index] += reply.rows
                    yield index, False, max(0, written[index] - shown[index])
                    shown[index] = max(shown[index], written[index])
                elif isinstance(reply, Ended):
                    del running[worker]
                    executor.retire(worker)  # the next job must not see what this one changed
                    yield from finish(index, reply, executor.pid_of(worker))

    def finish(index: int, ended: Ended, pid: int | None) -> Generator[Any, None, None]:
        if isinstance(outcome := ended.outcome, Raised):
            raise rebuilt(outcome.error)
        if isinstance(outcome, Lost):
            losses[index] += 1
            if losses[index] > operation.options.retries:
                raise failures.out_of_retries(outcome, f"job {index}", losses[index])
            operation.note(Action.REPLACED, pid=pid, detail=failures.replacement(outcome, None))
        elif isinstance(outcome, Done):
            unfinished.remove(index)
            yield outcome.result

    yield from ladder.run(drive)
    operation.collected()
