"""Time in `datasets` that no operation accounts for, from stack samples."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mapdoctor.record.observations import Access, DatasetsCall, OutsideProfile
from mapdoctor.record.roles import FrameRole, has_role, role_of, user_frame
from mapdoctor.record.run import Run
from mapdoctor.wire.frames import Frame

_OPERATIONS = ("map", "filter", "save_to_disk", "download_and_prepare")
# Functions of `datasets` that show what a call is doing. The first entry that a stack has counts.
_ACCESSES = (
    (Access.DECODING, ("decode_example",)),
    (Access.LAZY_COLUMN, ("_fast_select_column",)),
    (Access.ROW_VALUES, ("extract_row",)),
    (Access.ROW, ("format_row",)),
    (Access.COLUMN, ("format_column",)),
    (Access.BATCH, ("format_batch", "__getitems__")),
)


class HotLine(NamedTuple):
    line: Frame  # the user's
    entry: Frame  # the function of `datasets` that the line reached
    library_line: Frame  # the hottest line beneath it
    seconds: float


def call_into_datasets(stack: Sequence[Frame]) -> DatasetsCall | None:
    """The call by which the user's innermost line is in `datasets`, directly or through another library."""
    line = user_frame(stack)
    if line is None:
        return None
    depth = max(index for index, frame in enumerate(stack) if role_of(frame) is FrameRole.USER)
    below = [frame for frame in stack[depth + 1 :] if not role_of(frame).is_mapdoctor]
    inside = [frame for frame in below if role_of(frame).is_datasets and frame.function != "wrapper"]
    if not inside or inside[0].function == "<module>":  # importing it is no use of it
        return None
    names = {frame.function for frame in inside}
    access = next((access for access, functions in _ACCESSES if names.intersection(functions)), Access.OTHER)
    return DatasetsCall(line, inside[0]._replace(line=0), inside[-1], access)


def call_outside_operations(stack: Sequence[Frame]) -> DatasetsCall | None:
    """Of an operation only the hashing is kept, since its tasks are sampled by themselves."""
    call = call_into_datasets(stack)
    if call is None or has_role(stack, FrameRole.SHARD_LOOP, FrameRole.ENGINE):
        return None
    names = {frame.function for frame in stack if role_of(frame).is_datasets}
    if names.isdisjoint(_OPERATIONS):
        return call
    return call._replace(access=Access.HASHING) if "update_fingerprint" in names else None


def seconds_in_datasets(run: Run) -> float:
    """Sampled seconds in `datasets` outside operations, in the process that has the most of them."""
    return max(map(_seconds_of, run.outside.values()), default=0.0)


def _seconds_of(profile: OutsideProfile) -> float:
    return min(profile.seconds, sum(seconds for call, seconds in profile.calls if call.access != Access.HASHING))


def calls_by_line(calls: Sequence[tuple[DatasetsCall, float]]) -> dict[Frame, list[tuple[DatasetsCall, float]]]:
    found = defaultdict(list)
    for call, seconds in calls:
        found[call.line].append((call, seconds))
    return found


def hot_line(calls: Sequence[tuple[DatasetsCall, float]]) -> HotLine:
    """Sums up the calls of one line."""
    by_entry: dict[Frame, float] = defaultdict(float)
    for call, seconds in calls:
        by_entry[call.entry] += seconds
    entry = max(by_entry, key=lambda each: by_entry[each])
    hottest, _ = max((pair for pair in calls if pair[0].entry == entry), key=lambda pair: pair[1])
    return HotLine(hottest.line, entry, hottest.hot, sum(by_entry.values()))


def hot_lines(run: Run) -> list[HotLine]:
    """The user's lines that were in `datasets` with no task running, hottest first. Hashing counts here."""
    found: dict[Frame, HotLine] = {}
    lines = [hot_line(calls) for profile in run.outside.values() for calls in calls_by_line(profile.calls).values()]
    for each in sorted(lines, key=lambda each: -each.seconds):
        found.setdefault(each.line, each)
    return list(found.values())
