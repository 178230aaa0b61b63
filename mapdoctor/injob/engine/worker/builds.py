"""Does a builder's tasks."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.plan.builds import Build, Progress
from mapdoctor.injob.engine.plan.messages import Activity, Reply
from mapdoctor.injob.engine.worker.channel import ACTIVITY, Slots
from mapdoctor.injob.engine.worker.tracker import Tracker
from mapdoctor.injob.probe.tasks import Assigned
from mapdoctor.injob.usercode import identity

if TYPE_CHECKING:
    from mapdoctor.injob.engine.worker.tasks import WorkerConfig

_SAMPLED_EXAMPLES = 3


def perform(
    task: Build,
    code: dict[str, Any],
    config: "WorkerConfig",
    slots: Slots,
    send: Callable[[Reply], None],
    track: Callable[[], Tracker],
) -> Generator[None, None, Any]:
    generate, job = code["generate"], code["jobs"][task.index]
    if task.sample:
        tracker = track()
        slots[ACTIVITY] = Activity.CALLING
        examples = stock.first_examples(generate, job, _SAMPLED_EXAMPLES)
        tracker.look()
        return [identity.of_fields(example) for example in examples]
    slots[ACTIVITY] = Activity.CALLING
    result = None
    for item in Assigned(config.operation, generate)(**job):
        if item[1]:
            result = item
        else:
            send(Progress(item[2]))
            yield
    return result
