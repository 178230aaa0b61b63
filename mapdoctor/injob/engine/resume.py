"""The checks of a checkpoint that its key cannot make: what the function read, and whether saved rows still hold."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.engine.plan.messages import Done, Ended, Lost, Sample, Task
from mapdoctor.injob.engine.store import journal, samples
from mapdoctor.injob.engine.store.checkpoint import Checkpoint
from mapdoctor.injob.engine.store.journal import Span
from mapdoctor.injob.engine.store.samples import SavedCall
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.usercode import inputs
from mapdoctor.wire import debug
from mapdoctor.wire.enums import Action
from mapdoctor.wire.errors import MapdoctorError
from mapdoctor.wire.state import INITIAL, State

T = TypeVar("T")
Pieces = dict[str, list[Span]]
_SAMPLED_CALLS, _SAMPLED_CALLS_OF_FORMAT_1, _SAMPLED_CALLS_AFTER_EDIT = 4, 8, 16
_MAX_REPEATS = 6  # of a call, to see whether a column is random


def changed_input(folder: str, saved: Sequence[Pieces]) -> str:
    extents = (span.inputs for pieces in saved for spans in pieces.values() for span in spans if span.inputs)
    name = inputs.first_change(line for extent in extents for line in journal.content(folder, extent).splitlines())
    return f"{name} changed" if name else ""


def verify(
    operation: Operation,
    checkpoint: Checkpoint,
    shapes: Sequence[Shape],
    saved: Sequence[Pieces],
    run: Callable[[Task], Ended],
    state: State | None = None,
) -> bool:
    """Accept the saved rows or give them back, and tell which. With `state`, only calls made in it are tried."""
    folder = checkpoint.store.folder
    why = changed_input(folder, saved)
    if checkpoint.allows_edits and checkpoint.is_editable:
        checkpoint.edit, why = checkpoint.edit or why, ""
    if why:
        return refuse(operation, checkpoint, why, checkpoint.is_editable)
    chosen = _choose(checkpoint, shapes, saved, operation.kind == "filter", state)
    if why := changed_rows(folder, chosen, run):
        return refuse(operation, checkpoint, why)
    checkpoint.accept()
    kept = []
    for shape, found in zip(shapes, saved):
        for spans in found.values():
            kept.append(shape.in_dataset(range(spans[0].start, spans[-1].stop)))
            operation.note(Action.RESUMED, kept[-1])
    if checkpoint.edit:
        operation.note(Action.OWN_FINGERPRINT, detail=f"{checkpoint.edit}, and the old code made {_listed(kept)}")
    return True


def refuse(operation: Operation, checkpoint: Checkpoint, why: str, is_editable: bool = False) -> bool:
    checkpoint.give_back()
    option = 'resume="edited"' if operation.probe.blocks else "--resume edited"
    remedy = f"if the change does not affect the finished rows, stop the map and pass {option} to keep them"
    operation.note(Action.NOT_RESUMED, detail=why, remedy=remedy if is_editable else "")
    return False


def spoiled_by_check(checkpoint: Checkpoint) -> MapdoctorError:
    """The calls of a check have changed the job's variables, so the map can neither go on nor start again."""
    remedy = (
        "run again without --resume edited" if checkpoint.edit else "run again, and the map starts at its first row"
    )
    if not checkpoint.edit:
        checkpoint.withdraw()
    return MapdoctorError("the function changed the job's variables while its checkpoint was checked", remedy)


def _listed(ranges: list[range]) -> str:
    merged: list[range] = []
    for each in ranges:
        is_adjacent = merged and merged[-1].stop == each.start
        merged.append(range(merged.pop().start, each.stop) if is_adjacent else each)
    return "rows " + ", ".join(f"{each.start} to {each.stop - 1}" for each in merged)


def _choose(
    checkpoint: Checkpoint, shapes: Sequence[Shape], saved: Sequence[Pieces], is_filter: bool, state: State | None
) -> list[SavedCall]:
    """Spread over all that is saved, and a shard's first call first, since that is where a model is loaded."""
    firsts = [each for shape, pieces in zip(shapes, saved) for each in samples.saved_calls(shape, pieces, is_filter)]
    firsts = [(call, span) for call, span in firsts if state is None or call.call.state == state]
    firsts.sort(key=lambda each: each[0].call.state != INITIAL)
    count = _SAMPLED_CALLS_OF_FORMAT_1 if checkpoint.format == 1 else _SAMPLED_CALLS
    if not checkpoint.edit or not firsts:
        return [call for call, _ in _spread(firsts, count)]
    # After an edit the sample is the only evidence, so it is larger and reaches into the spans.
    firsts = _spread(firsts, _SAMPLED_CALLS_AFTER_EDIT // 2)
    inner = _SAMPLED_CALLS_AFTER_EDIT // len(firsts) - 1
    folder = checkpoint.store.folder
    calls = [each for call, span in firsts for each in (call, *samples.inner_calls(folder, call, span, inner))]
    return [each for each in calls if state is None or each.call.state == state]


def _spread(items: list[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[number * (len(items) - 1) // max(1, count - 1)] for number in range(count)]


def changed_rows(folder: str, chosen: list[SavedCall], run: Callable[[Task], Ended]) -> str:
    """Why the saved rows cannot be trusted, or nothing."""
    if not chosen:
        return "none of its rows can be computed again to check it"
    outcome = run(Sample(tuple(each.call for each in chosen))).outcome
    if not isinstance(outcome, Done):
        return f"a worker {outcome.how} on a saved row" if isinstance(outcome, Lost) else "a saved row fails now"
    fresh = [(saved, result) for saved, result in zip(chosen, outcome.result) if result is not None]
    random_columns: set[str] = set()
    # The last call first: a call can only be repeated in the state that the worker is in now.
    for saved, result in reversed(fresh):
        try:
            before, now = samples.compare(folder, saved, result)
            unexplained = samples.differing(before, now) - random_columns
            if unexplained:
                random_columns |= _random_columns(saved, result, unexplained, run)
        except Exception as error:
            debug.log_error("comparing a saved row", error)
            unexplained = {""}
        if unexplained - random_columns:
            return f"row {saved.call.shape.offset + saved.call.rows.start} comes out differently now"
    return "" if fresh else "none of its rows can be computed again to check it"


def _random_columns(saved: SavedCall, result: bytes, suspects: set[str], run: Callable[[Task], Ended]) -> set[str]:
    """The columns in which two fresh calls differ from each other, although they began in the same state."""
    first, found = samples.columns_of(result), set[str]()
    for _ in range(_MAX_REPEATS):
        outcome = run(Sample((saved.call,))).outcome
        if not isinstance(outcome, Done) or outcome.result[0] is None:
            break
        found |= samples.differing(first, samples.columns_of(outcome.result[0]))
        if suspects <= found:
            break
    return found
