"""Whole jobs under `mapdoctor run --rebalance`, with a real supervisor."""

import signal

import pytest
from jobs import ROOT, wait_until

PIPELINES = {
    "tokenize_slices": 40,
    "pack_blocks": 200,
    "pack_streaming": 200,
    "preference_pairs": 200,
    "build_from_files": 200,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_equals_stock(name, jobs):
    script, size = ROOT / "repro" / "pipelines" / f"{name}.py", ["--rows", PIPELINES[name]]
    plain = jobs.python(script, "work-plain", *size).wait()
    job = jobs.run("--rebalance", script, "work-rebalanced", *size).wait()
    assert (job.status, job.stdout) == (0, plain.stdout) and "sha256" in plain.stdout, job.stderr
    declined = [each for each in job.report["findings"] if each["kind"] == "not-rebalanced"]
    assert all("one batch" in each["evidence"][0] for each in declined), declined


INHERITED_LOCK = """
    import threading
    from datasets import Dataset
    LOCK, held = threading.Lock(), threading.Event()
    def hold():
        with LOCK:
            held.set()
            threading.Event().wait()
    def double(row):
        with LOCK:
            return {"n": row["n"] * 2}
    threading.Thread(target=hold, name="holder", daemon=True).start()
    held.wait()
    print(list(Dataset.from_dict({"n": range(4)}).map(double, num_proc=2)["n"]))
"""


@pytest.mark.core
def test_a_fork_deadlock_is_cured_and_stays_in_the_report(jobs):
    job = jobs.run("--rebalance", "--stall-after", 10, jobs.script(INHERITED_LOCK)).wait()
    assert (job.status, job.stdout) == (0, "[0, 2, 4, 6]\n"), job.stderr
    assert (job.findings[0]["kind"], job.findings[0]["severity"]) == ("fork-inherited-lock", "warning")


WAITS_THEN_DIES = """
    import os, time
    from datasets import Dataset
    def double(row):
        if row["n"] == 3 and not os.path.exists("died"):
            print("waiting")
            while not os.path.exists("go"):
                time.sleep(0.01)
            open("died", "w").close()
            os._exit(1)
        return {"n": row["n"] * 2}
    result = Dataset.from_dict({"n": range(4)}).map(double, num_proc=2)
    print(list(result["n"]))
"""


def test_the_map_finishes_without_its_supervisor(jobs):
    job = jobs.run("--rebalance", jobs.script(WAITS_THEN_DIES)).wait_for("waiting")
    wait_until((job.out / "record.jsonl").exists, "the record")
    job.supervisor().send_signal(signal.SIGKILL)
    (jobs.folder / "go").touch()
    assert (job.wait().status, job.stdout) == (0, "waiting\n[0, 2, 4, 6]\n"), job.stderr
