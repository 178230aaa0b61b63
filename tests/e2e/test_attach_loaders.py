"""`mapdoctor attach`, on a job whose DataLoaders are stuck."""

import pytest
import scripts
from jobs import ROOT, needs


@pytest.mark.slow
@needs("torch")
def test_attach_names_the_stuck_sample_or_its_batch(jobs):
    script = ROOT / "tests" / "programs" / "attached_loaders.py"
    job = jobs.python(script).wait_for("Samples is stuck").wait_for("Batches is stuck")
    attach = jobs.mapdoctor("attach", "--out", "out", "--stall-after", 1, job.pid).wait()

    found = sorted((each["kind"], each["where"]["line"], each["rows"]) for each in attach.findings)
    line = scripts.marked_line(script)
    assert found == [("blocked-io", line, list(range(1000, 1064))), ("blocked-io", line, [1017])]
    assert [each["kind"] for each in attach.report["operations"]] == ["loader", "loader"]
    assert "other calls take" not in attach.stdout
