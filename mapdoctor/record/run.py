"""A record folded into the state of its job. Its size follows operations and workers, not time or rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from mapdoctor.record import observations as seen
from mapdoctor.record.owners import FileOwners
from mapdoctor.wire import events
from mapdoctor.wire.enums import Action, OperationKind, ProcessRole
from mapdoctor.wire.frames import Frame

Stack = tuple[Frame, ...]
Samples = dict[Stack, float]  # seconds
MOST_BEATS = 200
MOST_SLOW_CALLS = 24
_MAX_SNAPSHOTS = 6
_MAX_BARRIER_SNAPSHOTS = 100


@dataclass(eq=False)
class Process:
    pid: int
    parent: int | None = None
    python: bool = True
    rank: int | None = None
    checked_in: events.CheckedIn | None = None
    spawned: events.Spawned | None = None
    forked: events.Forked | None = None
    exited: events.Exited | None = None
    gone: seen.ProcessGone | None = None
    snapshots: list[seen.ProcessSnapshot] = field(default_factory=list)
    barrier_snapshots: list[seen.ProcessSnapshot] = field(
        default_factory=list
    )  # those that found it waiting for other ranks

    @property
    def alive(self) -> bool:
        return not (self.exited or self.gone)

    @property
    def hooked(self) -> bool:
        return self.checked_in is not None and self.checked_in.hooked


@dataclass(eq=False)
class Task:
    started: events.TaskStarted
    process: Process
    worker: int  # its number in reports: under stock datasets, the shard's
    beats: list[seen.Beat] = field(default_factory=list)  # thinned evenly; the last is the latest
    ended: events.TaskEnded | None = None
    costs: events.Costs | None = None
    slow_calls: list[seen.SlowCall] = field(default_factory=list)  # slowest first
    snapshots: list[seen.ProcessSnapshot] = field(default_factory=list)
    samples: Samples = field(default_factory=lambda: defaultdict(float))
    samples_by_row: dict[int, Samples] = field(default_factory=dict)
    latest_stack: list[Frame] = field(default_factory=list)  # the commonest of the last burst of samples
    discarded: bool = False  # the engine threw its work away, so its exception or death does not count

    @property
    def last(self) -> seen.Beat | None:
        return self.beats[-1] if self.beats else None

    @property
    def progress(self) -> events.Progress:
        return self.ended.progress if self.ended else self.last.progress if self.last else events.Progress()

    @property
    def until(self) -> float:
        """When it ended, or was last seen."""
        return max(self.started.t, (self.ended or self.last or self.started).t)

    @property
    def seconds(self) -> float:
        return self.until - self.started.t

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.ended.failure is None

    @property
    def running(self) -> bool:
        return self.ended is None and self.process.alive


@dataclass(eq=False)
class Operation:
    started: events.OperationStarted
    process: Process
    number: int  # its place in the run, from 1
    stages: dict[str, events.Stage] = field(default_factory=dict)
    ended: events.OperationEnded | None = None
    sizes: events.Sizes | None = None
    captured: events.Captured | None = None
    fingerprinted: events.Fingerprinted | None = None
    idle_period: seen.IdlePeriod | None = None
    tasks: list[Task] = field(default_factory=list)
    workers: list[Process] = field(default_factory=list)  # every pool worker, with or without a task
    snapshots: list[seen.ProcessSnapshot] = field(default_factory=list)  # at the parent
    rebalanced: list[events.Rebalanced] = field(default_factory=list)
    origins: dict[int, seen.Origin] = field(default_factory=dict)
    repeat: int = 1  # how many operations its line had begun by then
    paused: float = 0.0
    until: float = 0.0  # when it ended, or was last seen

    @property
    def id(self) -> str:
        return self.started.op

    @property
    def kind(self) -> OperationKind:
        return OperationKind(self.started.kind)

    @property
    def site(self) -> Frame | None:
        """The user's line that called it."""
        return self.started.callers[-1] if self.started.callers else None

    @property
    def name(self) -> str:
        started = self.started
        return f"{self.kind.label}({started.function})" if started.function else self.kind.label

    @property
    def split(self) -> str | None:
        return self.started.key or self.started.split

    @property
    def seconds(self) -> float:
        return max(0.0, self.until - self.started.t)

    @property
    def inferred(self) -> bool:
        """Known from stacks alone, so its totals are estimates."""
        return not self.process.hooked

    @property
    def pooled(self) -> bool:
        return bool(self.workers) or any(task.process is not self.process for task in self.tasks)

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.ended.failure is None

    @property
    def running(self) -> bool:
        return self.ended is None and self.process.alive

    def actions(self, *names: str) -> list[events.Rebalanced]:
        return [each for each in self.rebalanced if each.action in names]


@dataclass(eq=False)
class Run:
    """One supervisor's record. A job on several nodes is several runs."""

    header: seen.RunStarted
    now: float = 0.0
    processes: dict[int, Process] = field(default_factory=dict)
    operations: dict[str, Operation] = field(default_factory=dict)
    open_operations: dict[str, Operation] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    limitations: dict[str, events.Limitation] = field(default_factory=dict)
    lines: dict[tuple[str, int], seen.SourceLine] = field(default_factory=dict)
    functions: dict[tuple[str, int], seen.SourceFunction] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    previous: list[events.Fingerprinted] = field(default_factory=list)
    memory: seen.MemoryLeft | None = None
    job: int | None = None
    signalled: events.Signalled | None = None
    ended: events.JobEnded | None = None
    damaged_lines: int = 0
    file_owners: FileOwners = field(default_factory=FileOwners)
    _calls_by_site: Counter[Frame | None] = field(default_factory=Counter)

    @property
    def seconds(self) -> float:
        return max(0.0, self.now - self.header.t)

    def clock(self, t: float) -> float:
        """Seconds since 1970, by which the times of several nodes can be compared."""
        return self.header.clock + t - self.header.t

    def source(self, frame: Frame | None) -> seen.SourceLine | None:
        return self.lines.get((frame.file, frame.line)) if frame else None

    def statement(self, frame: Frame | None) -> str:
        line = self.source(frame)
        return (line.statement or line.text).strip() if line else ""

    def function_at(self, frame: Frame | None) -> seen.SourceFunction | None:
        around = [
            function
            for function in self.functions.values()
            if frame and function.file == frame.file and 0 <= frame.line - function.start < len(function.lines)
        ]
        return max(around, key=lambda function: function.start, default=None)

    def process(self, pid: int) -> Process:
        if pid not in self.processes:
            self.processes[pid] = Process(pid)
        return self.processes[pid]

    def label(self, event: events.Event) -> None:
        """Mark whose files the event's frames are in. A process without the probe may use another Python."""
        process = self._process_of(event)
        if process and process.checked_in:
            self.file_owners.label(event)

    def _process_of(self, event: events.Event) -> Process | None:
        """The process in which the event's frames were seen."""
        if isinstance(event, events.Spawned):
            return self.processes.get(event.parent)
        if hasattr(event, "pid"):
            return self.processes.get(event.pid)
        subject = self.tasks.get(getattr(event, "task", "")) or self.operations.get(getattr(event, "op", ""))
        return subject.process if subject else None

    def apply(self, event: events.Event) -> None:
        """Fold in one line. One that refers to something unknown, as in a damaged record, is passed over."""
        self.now = max(self.now, event.t)
        self.label(event)
        if isinstance(event, events.OperationStarted):
            operation = Operation(event, self.process(event.pid), len(self.operations) + 1, until=event.t)
            self._calls_by_site[operation.site] += 1
            operation.repeat = self._calls_by_site[operation.site]
            self.operations[event.op] = self.open_operations[event.op] = operation
        elif isinstance(event, events.Spawned):
            self._apply_to_process(self._reborn(event.pid), event)
        elif hasattr(event, "op"):
            if found := self.operations.get(event.op):
                self._apply_to_operation(found, event)
        elif hasattr(event, "task"):
            if task := self.tasks.get(event.task):
                _apply_to_task(task, event)
                owner = self.operations[task.started.op]
                owner.until = owner.until if owner.ended else max(owner.until, task.until)
        elif hasattr(event, "pid"):
            is_birth = isinstance(event, events.Forked | events.CheckedIn)
            self._apply_to_process(self._reborn(event.pid) if is_birth else self.process(event.pid), event)
        else:
            self._apply_to_run(event)

    def _reborn(self, pid: int) -> Process:
        """Long jobs see process ids used again."""
        known = self.process(pid)
        if known.gone and self.now - known.gone.t > 5:
            del self.processes[pid]
        return self.process(pid)

    def _apply_to_run(self, event: events.Event) -> None:
        match event:
            case events.Limitation():
                self.limitations.setdefault(event.what, event)
            case events.Signalled():
                self.signalled = event
            case events.JobEnded():
                self.ended = event
            case seen.SourceLine():
                self.lines[event.file, event.line] = event
            case seen.SourceFunction():
                self.functions[event.file, event.start] = event
            case seen.MemoryLeft():
                self.memory = event
            case seen.PreviousRun():
                self.previous = event.fingerprints

    def _apply_to_process(self, process: Process, event: events.Event) -> None:
        match event:
            case events.JobStarted():
                self.job = event.pid
            case events.CheckedIn():
                process.checked_in = event
                self.file_owners.add(event.libraries)
                self.versions |= {"python": event.python, **event.versions}
            case events.Spawned():
                process.spawned, process.parent = event, event.parent
                if event.role == ProcessRole.WORKER and (owner := self.operations.get(event.op or "")):
                    owner.workers.append(process)
            case events.Forked():
                process.forked = event
            case events.Exited():
                process.exited = process.exited or event
            case seen.ProcessSeen():
                process.parent, process.python, process.rank = process.parent or event.parent, event.python, event.rank
            case seen.ProcessGone():
                process.gone = event
            case seen.ProcessSnapshot():
                self._apply_snapshot(process, event)

    def _apply_snapshot(self, process: Process, snapshot: seen.ProcessSnapshot) -> None:
        histories = [process.snapshots]
        if any(
            frame.file.endswith("/distributed_c10d.py") for thread in snapshot.threads for frame in thread.stack[-3:]
        ):
            process.barrier_snapshots = [*process.barrier_snapshots, snapshot][-_MAX_BARRIER_SNAPSHOTS:]
        for operation in self.open_operations.values():
            if operation.process is process and _adds_to(operation.snapshots, snapshot, operation.idle_period):
                histories.append(operation.snapshots)
            tasks = (task for task in operation.tasks if task.process is process and not task.ended)
            histories += [task.snapshots for task in tasks if _adds_to(task.snapshots, snapshot, task.last)]
        for snapshots in histories:
            snapshots[:] = [*snapshots, snapshot][-_MAX_SNAPSHOTS:]

    def _apply_to_operation(self, operation: Operation, event: events.Event) -> None:
        if not operation.ended and not isinstance(event, seen.Origin):
            operation.until = max(operation.until, event.t)
        match event:
            case events.Stage():
                operation.stages[event.name] = event
            case events.OperationEnded():
                operation.ended = event
                operation.snapshots = [snapshot for snapshot in operation.snapshots if snapshot.t <= event.t]
                self.open_operations.pop(event.op, None)
            case events.Sizes() if len(event.edges) == len(event.cumulative) > 1:
                operation.sizes = event
            case events.Captured():
                operation.captured = event
            case events.Fingerprinted():
                operation.fingerprinted = event
            case events.Rebalanced():
                operation.rebalanced.append(event)
                if event.action == Action.DISCARDED:
                    _discard_latest_task(operation, event.pid)
            case seen.IdlePeriod():
                operation.idle_period = event
            case seen.Paused():
                operation.paused += event.seconds
            case seen.Origin():
                operation.origins[event.row] = event
            case events.TaskStarted():
                task = self.tasks[event.task] = Task(event, self.process(event.pid), _worker_number(operation, event))
                operation.tasks.append(task)


def _adds_to(
    earlier: list[seen.ProcessSnapshot], snapshot: seen.ProcessSnapshot, stall: seen.Beat | seen.IdlePeriod | None
) -> bool:
    """A dying process shows neither stacks nor waits, and that must not hide what its stall was seen to be."""
    if any(thread.stack or (thread.wait and thread.tid == snapshot.pid) for thread in snapshot.threads):
        return True
    explained = (
        stall and earlier and earlier[-1].t >= stall.quiet_since and any(thread.stack for thread in earlier[-1].threads)
    )
    return bool(snapshot.threads) and not explained


def _discard_latest_task(operation: Operation, pid: int | None) -> None:
    for task in reversed(operation.tasks):
        if task.started.pid == pid:
            task.discarded = True
            return


def _worker_number(operation: Operation, started: events.TaskStarted) -> int:
    numbers = {task.started.pid: task.worker for task in operation.tasks}
    if started.pid in numbers:
        return numbers[started.pid]
    taken = set(numbers.values())
    return started.shard if started.shard not in taken else max(max(taken) + 1, operation.started.num_proc or 0)


def _apply_to_task(task: Task, event: events.Event) -> None:
    match event:
        case seen.Beat() if not task.beats or event.t > task.beats[-1].t:
            beats = task.beats
            # The latest beat is kept only until the next, unless it lies far enough from the one before it.
            if len(beats) > 1 and beats[-1].t - beats[-2].t < (event.t - task.started.t) / MOST_BEATS:
                beats.pop()
            beats.append(event)
            if len(beats) > MOST_BEATS:
                del beats[1:-1:2]
        case events.TaskEnded():
            task.ended = event
            task.snapshots = [
                snapshot for snapshot in task.snapshots if snapshot.t <= event.t
            ]  # an end is heard of late
        case events.Costs():
            task.costs = event
        case seen.SlowCall():
            task.slow_calls = sorted([*task.slow_calls, event], key=lambda call: -call.seconds)[:MOST_SLOW_CALLS]
        case seen.Profile() if event.stacks:
            task.latest_stack = max(event.stacks, key=lambda sample: sample[1])[0]
            for stack, seconds in event.stacks:
                task.samples[tuple(stack)] += seconds
                if event.row is not None:
                    task.samples_by_row.setdefault(event.row, defaultdict(float))[tuple(stack)] += seconds
