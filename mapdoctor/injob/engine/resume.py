"""The checks of a checkpoint that its key cannot make: what the function read, and whether saved rows still hold."""

from collections.abc import Callable, Sequence

from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.engine.plan.messages import Done, Ended, Lost, Sample, Task
from mapdoctor.injob.engine.store import journal, samples
from mapdoctor.injob.engine.store.journal import Span
from mapdoctor.injob.engine.store.samples import SavedCall
from mapdoctor.injob.usercode import inputs
from mapdoctor.wire import debug
from mapdoctor.wire.state import INITIAL

Pieces = dict[str, list[Span]]
_SAMPLED_CALLS, _SAMPLED_CALLS_OF_FORMAT_1 = 4, 8
_MAX_REPEATS = 6  # of a call, to see whether a column is random


def changed_input(folder: str, saved: Sequence[Pieces]) -> str:
    extents = (span.inputs for pieces in saved for spans in pieces.values() for span in spans if span.inputs)
    name = inputs.first_change(line for extent in extents for line in journal.content(folder, extent).splitlines())
    return f"{name} changed" if name else ""


def choose(shapes: Sequence[Shape], saved: Sequence[Pieces], version: int, in_process: bool) -> list[SavedCall]:
    """Spread over all that is saved, and a shard's first call first, since that is where a model is loaded."""
    calls = [each for shape, pieces in zip(shapes, saved) for each in samples.saved_calls(shape, pieces)]
    if in_process and any(span.ended for pieces in saved for spans in pieces.values() for span in spans):
        return []  # the calls would change the state from which the map starts
    calls.sort(key=lambda each: each.call.state != INITIAL)
    count = min(len(calls), _SAMPLED_CALLS_OF_FORMAT_1 if version == 1 else _SAMPLED_CALLS)
    return [calls[number * (len(calls) - 1) // max(1, count - 1)] for number in range(count)]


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
