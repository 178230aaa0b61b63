"""The heartbeat of whoever fetches a DataLoader's batches: a worker, or without workers the loop's own thread."""

from collections.abc import Iterator
from typing import Any

from mapdoctor.injob.probe import state
from mapdoctor.injob.probe.operations import OperationRef
from mapdoctor.injob.probe.tasks import Task
from mapdoctor.injob.probe.tracebacks import hide_own_frames
from mapdoctor.wire.heartbeat import (
    ASIDE,
    CALLS,
    DONE,
    ENTERED,
    FUNCTION_SECONDS,
    INDEX,
    WRITE_SECONDS,
    WRITING,
    YIELDED,
)
from mapdoctor.wire.unmocked import time

# Marking each sample costs 0.4 us. After this many samples, that is kept up only for those that take much longer.
_ALWAYS_MARKED = 20_000
_QUICK_SAMPLE_SECONDS = 15e-6
_REVIEW_SAMPLES = 5_000


class Fetches:
    """A sample's `__getitem__` is a call, and so is a batch that is fetched at once. Collating counts as writing."""

    def __init__(self, probe: state.Probe, operation_ref: OperationRef, worker: int) -> None:
        self.task = Task(probe, operation_ref, scattered=True, shard=worker, step=0)
        self.slots, self.name_batch = self.task.slots, self.task.heartbeat.name_batch
        self.is_indexed = self.is_by_sample = False
        self.marks_samples = self.is_open = True
        self.review_at, self._reviewed = float(_ALWAYS_MARKED), (0.0, 0.0)
        self.on_error: Any = None
        self.slots[ENTERED] = time.monotonic()  # worker_init_fn and the dataset's `__iter__` may hang too
        self.task.start()

    def adopt(self, fetcher: Any) -> None:
        self.is_indexed = not hasattr(fetcher, "dataset_iter")
        is_at_once = bool(getattr(type(fetcher.dataset), "__getitems__", None))
        self.is_by_sample = bool(fetcher.auto_collation) and not (self.is_indexed and is_at_once)
        self.slots[ENTERED], self.slots[ASIDE] = 0.0, YIELDED
        fetcher._mapdoctor = self

    def review(self) -> None:
        done, seconds = self.slots[DONE], self.slots[FUNCTION_SECONDS]
        self.marks_samples = seconds - self._reviewed[1] > _QUICK_SAMPLE_SECONDS * (done - self._reviewed[0])
        self.review_at, self._reviewed = done + _REVIEW_SAMPLES, (done, seconds)

    def marked(self, indices: Any) -> Iterator[Any]:
        """torch fetches a sample between two steps of this, and collates after the last."""
        slots, clock, is_indexed = self.slots, time.monotonic, self.is_indexed
        entered = slots[ENTERED]
        for index in indices:
            if is_indexed:
                slots[INDEX] = index + 1 if type(index) is int and index >= 0 else _index_slot(index)
            yield index
            slots[ENTERED] = now = clock()
            slots[FUNCTION_SECONDS] += now - entered
            slots[CALLS] += 1.0
            slots[DONE] += 1.0
            entered = now
        slots[INDEX], slots[ASIDE] = 0.0, WRITING

    def end(self, error: BaseException | None = None) -> None:
        if self.is_open:
            self.is_open = False
            self.task.end(error)
            if error is not None and self.on_error:
                self.on_error(error)
            self.on_error = None


class _Marked:
    """Stands in for a batch's indices. torch only iterates over them, and asks for their number."""

    def __init__(self, fetches: Fetches, indices: Any) -> None:
        self._fetches, self._indices = fetches, indices

    def __iter__(self) -> Iterator[Any]:
        return self._fetches.marked(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


def _index_slot(index: Any) -> float:
    """NumPy's integers count too. A key of any other kind leaves the row unknown."""
    return float(index) + 1 if type(index).__module__ == "numpy" and index.ndim == 0 and index >= 0 else 0.0


def watched_fetch(original: Any) -> Any:
    clock = time.monotonic

    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        fetches = self.__dict__.get("_mapdoctor")
        try:
            if fetches is None or not fetches.is_open:
                return original(self, possibly_batched_index)
            slots, indices = fetches.slots, possibly_batched_index
            is_list = self.auto_collation and type(indices) is list
            if fetches.is_indexed:
                fetches.name_batch(indices if is_list else (indices,))
            is_marked = is_list and fetches.marks_samples and fetches.is_by_sample
            # A dataset that only forwards its attributes may still take the whole list.
            if is_marked and not (fetches.is_indexed and hasattr(self.dataset, "__getitems__")):
                indices = _Marked(fetches, indices)
            slots[ENTERED] = clock()
            slots[ASIDE] = 0.0
            batch = original(self, indices)
            if slots[ASIDE]:
                slots[WRITE_SECONDS] += clock() - slots[ENTERED]
            else:
                slots[FUNCTION_SECONDS] += clock() - slots[ENTERED]
                slots[CALLS] += 1.0
                if indices is possibly_batched_index:
                    slots[DONE] += len(indices) if is_list else 1
            slots[ASIDE] = YIELDED
            slots[ENTERED] = 0.0
            if slots[DONE] > fetches.review_at:
                fetches.review()
            return batch
        except BaseException as error:
            hide_own_frames()
            if fetches and isinstance(error, StopIteration) and not fetches.is_indexed:
                fetches.slots[ASIDE], fetches.slots[ENTERED] = YIELDED, 0.0
            elif fetches:
                fetches.end(error)
            raise

    return fetch
