"""The one line that sums up a run."""

import pytest
from records import CALL, PARENT, Map

from mapdoctor.record import observations as seen
from mapdoctor.record.run import Run
from mapdoctor.reports import markdown, page
from mapdoctor.reports.verdict import Verdict
from mapdoctor.wire import events


def test_time_in_which_operations_overlap_counts_once():
    run = Run(seen.RunStarted(seen.FORMAT, t=0))
    for op, start, stop in (("late", 20, 23), ("outer", 1, 9), ("inner", 2, 4), ("overlapping", 7, 12)):
        run.apply(events.OperationStarted(op, PARENT, "map", [CALL], t=start))
        run.apply(events.OperationEnded(op, t=stop))
    run.apply(events.JobEnded(0, t=28))
    assert Verdict([run], []).summary == "no problems found in 4 operations (14 s, 50% of the job's 28 s)"


@pytest.mark.parametrize(
    ("ending", "beginning"),
    [
        ([events.JobEnded(3, t=2)], "the job exited with status 3; no cause found"),
        ([events.Signalled("SIGINT", t=2), events.JobEnded(-2, t=2)], "the job was interrupted; no findings"),
        ([events.Signalled("SIGTERM", t=2), events.JobEnded(0, t=2)], "the job was interrupted; no findings"),
        ([], "the job is still running, or was killed; no findings"),
    ],
)
def test_only_a_job_that_succeeded_has_no_problems(ending, beginning):
    verdict = Verdict([Map().finish(1, 1).add(*ending).run], [])
    assert verdict.conclusion.startswith(beginning)
    assert "no problems" not in (markdown.render(verdict) + page.render(verdict)).lower()


def test_a_block_that_raised_outside_its_operations_has_failed():
    verdict = Verdict([Map().finish(1, 1).run], [], block="b", block_failed=True)
    assert verdict.conclusion.startswith("the block did not finish; no cause found")
