import json

import pytest
import scripts


@pytest.mark.slow
def test_slow_rows_are_traced_through_maps_and_judged_by_pixels(jobs):
    jobs.script(scripts.program("traced_rows"))
    job = jobs.run("job.py").wait()
    assert job.status == 0, job.stderr
    found = {each["where"]["function"]: each for each in job.findings if each["rows"]}
    assert set(found) == {"after_maps", "after_reversal", "measure"}, job.stderr  # not the one behind a lock
    assert f"line 58 of {jobs.folder}/documents.jsonl" in json.dumps(found["after_maps"])
    assert "documents.jsonl" not in json.dumps(found["after_reversal"])
    image = found["measure"]
    assert (image["kind"], image["rows"]) == ("oversized-example", [20])
    assert "4,000 x 4,000 pixels" in image["headline"] and "20.png" in " ".join(image["evidence"])
