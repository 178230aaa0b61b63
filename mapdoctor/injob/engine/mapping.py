"""Drives one map or filter: passes the coordinator's commands to an executor, and its replies back."""

import contextlib
import enum
import functools
import os
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from multiprocess.reduction import ForkingPickler

from mapdoctor.injob import sizes as arrow_sizes
from mapdoctor.injob.engine import resume, stock
from mapdoctor.injob.engine.dropped import Allowance, DroppedRows
from mapdoctor.injob.engine.execute.comparison import Sampler
from mapdoctor.injob.engine.execute.executor import CHECKER, Executor, run_and_wait
from mapdoctor.injob.engine.execute.ladder import Ladder
from mapdoctor.injob.engine.plan import messages
from mapdoctor.injob.engine.plan.book import Rules, why_state_forbids
from mapdoctor.injob.engine.plan.coordinator import Coordinator
from mapdoctor.injob.engine.plan.ledger import Mark, Saved
from mapdoctor.injob.engine.plan.messages import Call, Command, Ended, Fail, Lost, Piece, Raised, Reply, Sample, Task
from mapdoctor.injob.engine.store import journal, pieces, receipts, samples
from mapdoctor.injob.engine.store.checkpoint import Checkpoint
from mapdoctor.injob.engine.store.journal import Span
from mapdoctor.injob.engine.store.publish import publish
from mapdoctor.injob.engine.survey import Survey, for_unpooled, survey
from mapdoctor.injob.engine.worker.raised import rebuilt, type_name
from mapdoctor.injob.engine.worker.tasks import WorkerConfig, Workload
from mapdoctor.injob.engine.worker.tracker import Tracking
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.probe.tracebacks import print_without_traceback
from mapdoctor.injob.usercode import identity
from mapdoctor.wire import limits
from mapdoctor.wire.enums import Action, EntryPoint
from mapdoctor.wire.errors import ClusterError
from mapdoctor.wire.options import Options
from mapdoctor.wire.state import INITIAL, Answer, State

_MAX_ROWS_TO_WEIGH = 50_000_000  # above this the sizes cost more than they can save
_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.02  # between looks at the workers
_LIFE_SIGN_SECONDS = 1.0
_LEAST_GRACE_SECONDS = 10.0  # for a piece that was thrown away to end its call, once the map is done


class Place(enum.Enum):
    """Where the function runs."""

    POOL = enum.auto()
    # For a map with no pool, as long as the function changes none of the job's variables. A cluster gives it many.
    ONE_WORKER = enum.auto()
    MAIN_PROCESS = enum.auto()


class NeedsMainProcess(Exception):
    """A worker cannot stand in for the job's own process. The argument says why, unless a note has."""


def run(
    operation: Operation, workers: int, jobs: list[stock.Job], may_resume: bool, place: Place = Place.POOL
) -> Generator[Any, None, None]:
    """Yields what stock's pool would. How the result differs from stock's is added to `operation.deviations`."""
    target = stock.cache_file(jobs[0])
    parent = os.path.dirname(os.path.abspath(target)) if target else None
    running = None
    try:
        with contextlib.closing(_Map(operation, workers, jobs, parent, may_resume, place)) as running:
            results = yield from running.work()
    except NeedsMainProcess:
        if running:
            operation.closers.append(running.remove_checkpoint)
        raise
    except ClusterError as error:
        operation.note(Action.CLUSTER_FAILED, detail=error.message, remedy=error.remedy)
        if operation.probe.settings.entry_point == EntryPoint.RUN:
            print_without_traceback(error)
        raise error.with_traceback(None) from None
    except OSError as error:
        if error.__cause__ is None and (clear := journal.explained(error, parent)) is not error:
            raise clear from None
        raise
    model = next((result for result in results if result is not None), jobs[0]["shard"])
    for job, result in zip(jobs, results):
        yield job.get("rank"), True, model.select([]) if result is None else result


class _Map:
    def __init__(
        self,
        operation: Operation,
        workers: int,
        jobs: list[stock.Job],
        parent: str | None,
        may_resume: bool,
        place: Place,
    ) -> None:
        self._operation, self._options, self._jobs, self._workers = operation, operation.options, jobs, workers
        self._shapes = [stock.shape_of(index, job) for index, job in enumerate(jobs)]
        code = {name: jobs[0][name] for name in ("function", "fn_kwargs")}
        workload = Workload(code, [{name: each for name, each in job.items() if name not in code} for job in jobs])
        self._survey = survey(operation, workload, workers, wants_key=bool(parent and may_resume))
        self._place = place
        if place is not Place.POOL:
            self._survey.tracker = for_unpooled(self._survey.tracker)
        if place is Place.ONE_WORKER:
            _require_a_copy(self._survey, workload)
        shared = parent or (str(stock.datasets.config.HF_DATASETS_CACHE) if self._options.scheduler else None)
        if shared:
            os.makedirs(shared, exist_ok=True)
        self._checkpoint = None
        if parent and self._survey.key:
            self._checkpoint = Checkpoint(parent, self._survey.key, self._options.resume)
        self._store = self._checkpoint.store if self._checkpoint else pieces.scratch(shared)
        environment = {"TOKENIZERS_PARALLELISM": "false"}
        config = WorkerConfig(operation.operation_ref, self._store.folder, self._survey.tracker, environment)
        self._ladder = Ladder(operation, workload, config, self._sampler(), place is Place.MAIN_PROCESS)
        self._is_checked = self._is_finished = self._has_started_again = False
        self._shown = 0
        self._dropped = DroppedRows(operation)
        self._state_in_process = INITIAL
        self._tasks: dict[int, Task] = {}

    def _sampler(self) -> Sampler:
        shapes = [shape for shape in self._shapes if shape.rows]
        places = [(shapes[0], 0), (shapes[len(shapes) // 2], 0), (shapes[-1], 0)] if shapes else []
        calls = tuple(dict.fromkeys(Call(shape, shape.call_at(row)) for shape, row in places))
        return Sampler(Sample(calls), lambda results: [samples.columns_of(each) for each in results])

    def close(self) -> None:
        if self._checkpoint:
            self._checkpoint.close(self._is_finished)
        else:
            self._store.close()

    def remove_checkpoint(self, finished: bool) -> None:
        """Once the map has been done in another way."""
        if finished and self._checkpoint:
            self._checkpoint.close(finished)

    def work(self) -> Generator[Any, None, list[Any]]:
        if earlier := self._dropped.earlier_result(self._jobs, self._shapes, self._survey.key):
            yield None, False, sum(shape.rows for shape in self._shapes)
            return earlier
        if self._place is Place.MAIN_PROCESS or (self._place is Place.ONE_WORKER and not self._options.scheduler):
            pass  # nobody expects one shard to be split
        elif obstacle := self._survey.obstacle:
            self._operation.note(Action.UNSPLIT, detail=obstacle[0], remedy=obstacle[1])
        elif all(1 < shape.rows <= shape.step for shape in self._shapes):
            why = "each shard is one batch, and a batch is never split"
            self._operation.note(Action.UNSPLIT, detail=why, remedy="pass a smaller batch_size")
        if self._checkpoint and self._checkpoint.refusal:
            resume.refuse(self._operation, self._checkpoint, self._checkpoint.refusal, self._checkpoint.is_editable)
        shards = yield from self._ladder.run(self._drive)
        self._operation.collected()
        own = self._why_not_stocks() or (self._checkpoint and self._checkpoint.edit)
        results = []
        # Only now, so that a rerun with other code finds no cache file of this one.
        for job, shape, spans in zip(self._jobs, self._shapes, shards):
            deviations: list[int | str] = [shape.offset + row for span in spans for row in span.dropped]
            if own:
                deviations.append(identity.digest([part.extent.digest for part in journal.parts_of(spans)]))
            results.append(publish(self._store.folder, job, spans, deviations))
            self._operation.deviations += deviations
            self._dropped.tell_errors(shape, spans)
        if self._operation.deviations and self._survey.key and not own:
            for job, shape, spans in zip(self._jobs, self._shapes, shards):
                receipts.write(self._store.folder, job, self._survey.key, self._options, spans, shape.offset)
        self._is_finished = True
        return results

    def _why_not_stocks(self) -> str:
        state, why = self._state_in_process, ""
        if self._ladder.deviation:
            why = self._ladder.deviation
        elif self._place is Place.MAIN_PROCESS and not self._has_started_again:
            pass  # stock's calls would have changed the same variables
        elif state.answer is Answer.CHANGED:
            why = f"the function changed `{state.differences(INITIAL)[0]}` in the main process, where shards share it"
        elif state.answer is Answer.CANNOT_TELL:
            why = f"the function ran in the main process, where shards share its state, and {state.problem}"
        if why:
            self._operation.note(Action.OWN_FINGERPRINT, detail=why.removesuffix(", and "))
        return why

    def _recover(self, executor: Executor) -> list[resume.Pieces]:
        store, admits = self._store, Allowance(self._options).admits
        saved = [store.recover(shape.rank, shape.rows, functools.partial(admits, shape)) for shape in self._shapes]
        if self._is_checked or self._checkpoint is None:
            return saved
        if not any(saved):
            self._checkpoint.give_back()
            self._is_checked = True
            return saved
        has_state = any(span.ended for found in saved for spans in found.values() for span in spans)
        if executor.in_process and has_state:  # a check would change the state from which the map starts
            is_good = resume.refuse(self._operation, self._checkpoint, "the function keeps state")
        else:
            check = functools.partial(self._check, executor)
            is_good = resume.verify(self._operation, self._checkpoint, self._shapes, saved, check)
        executor.retire(CHECKER)
        self._is_checked = True
        if not is_good and self._checkpoint.take_another():
            self._is_checked = False
            return self._recover(executor)
        if not is_good:
            return [{} for _ in saved]
        for shape, found in zip(self._shapes, saved):
            for spans in found.values():
                self._dropped.tell_earlier(shape, spans)
        return saved

    def _check(self, executor: Executor, task: Task) -> Ended:
        ended = run_and_wait(executor, task)
        self._ladder.screen(executor, CHECKER, ended)
        self._operation.note(Action.DISCARDED, pid=executor.pid_of(CHECKER))
        if executor.in_process and ended.state != INITIAL and self._checkpoint:
            raise resume.spoiled_by_check(self._checkpoint)
        return ended

    def _drive(self, executor: Executor) -> Generator[Any, None, list[list[Span]]]:
        operation, options = self._operation, self._options
        if self._ladder.deviation and self._checkpoint:
            self._checkpoint.withdraw()
        if self._ladder.distrusts_saved_rows:
            self._ladder.distrusts_saved_rows = False
            for shape in self._shapes:
                self._store.keep_only(shape.rank, {})
        is_remote = executor.room() is not None
        if self._place is Place.ONE_WORKER and not (is_remote or needs_a_worker(options)):
            raise NeedsMainProcess("")
        saved = {index: pieces.claims_of(found) for index, found in enumerate(self._recover(executor))}
        workers, rows = 1 if executor.in_process else self._workers, len(operation.dataset)
        splits = (workers > 1 or is_remote) and not self._survey.obstacle
        sizes = arrow_sizes.row_sizes(operation.dataset) if splits and rows <= _MAX_ROWS_TO_WEIGH else None
        skips, look = options.on_bad_row == "skip", self._survey.tracker.look_seconds
        rules = Rules(workers, options.retries, skips, splits, not executor.in_process, look, os.urandom(4).hex())
        rules = replace(rules, skip_errors=options.skip_errors, in_process=executor.in_process, remote=is_remote)
        if room := executor.room():
            rules = replace(rules, workers=room.slots)
        coordinator = Coordinator(self._shapes, rules, rows, sizes, saved)
        results: dict[int, list[Span]] = {}
        started = time.monotonic()
        free_memory, measured = 0, float("-inf")
        while True:
            now = time.monotonic()
            if now - measured > _LIFE_SIGN_SECONDS:
                free_memory, measured = limits.memory().available, now
                self._store.show_life()
                for worker in self._tasks if self._place is Place.ONE_WORKER else ():
                    executor.ask_state(worker)
            if room := executor.room():
                workers, free_memory = room
                coordinator.resize(workers)
            for command in coordinator.step(now, executor.positions(), free_memory):
                self._carry_out(executor, command)
            if operation.shards is None:
                operation.dispatched(len(self._shapes), sizes)
            sizes = None
            self._collect(coordinator, results)
            if (done := coordinator.rows_done) > self._shown:
                yield None, False, done - self._shown
                self._shown = done
            if coordinator.is_done:
                break
            could_steal = coordinator.book.splits and len(coordinator.book.busy) < workers
            for worker, reply in executor.poll(_IDLE_SECONDS if could_steal else _BUSY_SECONDS):
                self._ladder.screen(executor, worker, reply, self._tasks.get(worker))
                reply = self._completed(executor, worker, reply)
                if self._place is Place.ONE_WORKER and not executor.in_process:
                    _require_no_change(reply)
                self._has_started_again |= isinstance(reply, Ended) and isinstance(reply.outcome, messages.Unsplittable)
                coordinator.receive(worker, reply)
        # A call that was thrown away may hold a lock that the job uses later. One that waits for state never ends.
        deadline = time.monotonic() + max(_LEAST_GRACE_SECONDS, time.monotonic() - started)
        while executor.positions() and time.monotonic() < deadline:
            executor.poll(_IDLE_SECONDS)
        return [results[shape.index] for shape in self._shapes]

    def _collect(self, coordinator: Coordinator, results: dict[int, list[Span]]) -> None:
        """Free the disk of a finished shard's pieces."""
        for shard in coordinator.newly_finished():
            results[shard.shape.index] = self._store.free(shard.names(), shard.result or "")

    def _completed(self, executor: Executor, worker: int, reply: Reply) -> Reply:
        """Add what the piece's journal holds."""
        if not isinstance(reply, Ended) or not isinstance(task := self._tasks.pop(worker, None), Piece):
            return replace(reply, state=INITIAL) if executor.in_process and isinstance(reply, Ended) else reply
        # A file server may have got a lost node's journal, and not the bytes that it lists.
        verify = isinstance(reply.outcome, Lost) and reply.outcome.with_node
        saved = reply.saved or self._store.saved(task.name, verify)
        if executor.in_process:  # there is only one state to go on from, and the fingerprint answers for it
            self._state_in_process = reply.state if reply.state != INITIAL else self._state_in_process
            return Ended(reply.outcome, INITIAL, _with_states(saved, lambda state: INITIAL))
        # The journal has only the token of a state, and the reply has the names too.
        return replace(reply, saved=_with_states(saved, lambda state: reply.state if state == reply.state else state))

    def _carry_out(self, executor: Executor, command: Command) -> None:
        match command:
            case messages.Run(worker, task):
                if self._place is Place.ONE_WORKER and isinstance(task, Piece):
                    task = replace(task, reports_state=True)
                self._tasks[worker] = task
                executor.run(worker, task)
            case messages.Cut(worker, stop):
                executor.cut(worker, stop)
            case messages.AskState(worker):
                executor.ask_state(worker)
            case messages.Retire(worker):
                executor.retire(worker)
            case messages.Forget(name, stop):
                self._store.forget(name, stop)
            case messages.Note(action, rows, worker, detail, remedy):
                pid = None if worker is None else executor.pid_of(worker)
                self._operation.note(action, rows, pid=pid, detail=detail, remedy=remedy)
            case messages.Skip():
                self._dropped.check(command, executor, self._ladder)
            case Fail(Raised(error, rows), shape) if shape:
                if rows:
                    self._ladder.confirm(Sample((Call(shape, shape.call_at(rows.start)),)), type_name(error))
                raise rebuilt(error, rows and shape.in_dataset(rows))
            case Fail(Exception() as error):
                raise error


def needs_a_worker(options: Options) -> bool:
    """A call can be ended, and a crash survived, only in another process than the job's."""
    return bool(options.row_timeout) or options.on_bad_row == "skip"


def _require_a_copy(found: Survey, workload: Workload) -> None:
    if found.tracker.tracking is Tracking.NEVER_TELL:
        raise NeedsMainProcess("mapdoctor cannot tell whether the function changes the job's variables")
    try:
        ForkingPickler.dumps(workload.code)
    except Exception as error:
        raise NeedsMainProcess("the function cannot be pickled for a worker") from error


def _require_no_change(reply: Reply) -> None:
    """What a worker changes is lost with it, while stock's calls would have changed the job's own variables."""
    states = [reply.state] if isinstance(reply, Ended | messages.StateSeen) else []
    if isinstance(reply, Ended) and reply.saved:
        states += [mark.state for mark in reply.saved.marks]
    for state in states:
        if state != INITIAL:
            raise NeedsMainProcess(why_not_unchanged(state))


def why_not_unchanged(state: State, before: State = INITIAL) -> str:
    names = state.differences(before)
    return why_state_forbids(state, names)[0] if names or state.problem else "the function may keep state"


def _with_states(saved: Saved, change: Callable[[State], State]) -> Saved:
    return replace(saved, marks=tuple(Mark(row, change(state)) for row, state in saved.marks))
