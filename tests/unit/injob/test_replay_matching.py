import pytest

from mapdoctor.injob.replay.matching import Replay
from mapdoctor.wire.enums import OperationKind
from mapdoctor.wire.events import OperationStarted
from mapdoctor.wire.replay import Target


@pytest.mark.parametrize(("worker", "matches"), [(0, False), (1, True), (None, True)])
def test_of_a_loaders_workers_only_the_blamed_one_replays(worker, matches):
    replay = Replay(Target(OperationKind.STREAM, "clean", loader_worker=1), mailbox=None)
    started = OperationStarted("op", 1, OperationKind.STREAM, function="clean", loader_worker=worker)
    assert replay.matches(started) is matches
