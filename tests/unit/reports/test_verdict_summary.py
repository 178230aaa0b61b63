"""The one line that sums up a run."""

from records import CALL, PARENT

from mapdoctor.diagnoses.analysis import units
from mapdoctor.record import observations as seen
from mapdoctor.record.run import Run
from mapdoctor.reports.verdict import Verdict
from mapdoctor.wire import events


def test_time_in_which_operations_overlap_counts_once():
    run = Run(seen.RunStarted(seen.FORMAT, t=0))
    for op, start, stop in (("late", 20, 23), ("outer", 1, 9), ("inner", 2, 4), ("overlapping", 7, 12)):
        run.apply(events.OperationStarted(op, PARENT, "map", [CALL], t=start))
        run.apply(events.OperationEnded(op, t=stop))
    assert Verdict([run], []).summary == f"no problems found in 4 operations (0 rows, {units.duration(14)})"
