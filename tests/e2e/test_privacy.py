"""Run folders are private, and hold no secrets without --show-data. Users' text stays text."""

import io
import stat

import pytest
from records import LINE, Map

from mapdoctor.record import observations as seen
from mapdoctor.reports import markdown, terminal
from mapdoctor.reports.verdict import Verdict
from mapdoctor.supervisor.collect.sources import masked
from mapdoctor.wire.events import Peak

LEAKY = """
import os, subprocess, sys, time
from datasets import Dataset, load_from_disk

argument, variable = sys.argv[1], os.environ["PLANTED"]

def work(row, captured):
    local = row["text"] + argument + variable
    api_key = "planted-in-source"
    time.sleep(0.03)
    if row["n"] == 150:
        raise ValueError(local)
    if row["n"] == 170:
        subprocess.run(["sh", "-c", "sleep 100", local])

texts = [variable.replace("environment", "row") * (1000 if n == 150 else 1) for n in range(200)]
Dataset.from_dict({"text": texts, "n": range(200)}).save_to_disk("data")
ds = load_from_disk("data")
options = {"fn_kwargs": {"captured": argument}, "num_proc": 2}
ds.select(range(100)).map(work, **options)
try:
    ds.select(range(148, 152)).map(work, **options)
except ValueError:
    ds.select(range(168, 172)).map(work, **options)
"""


@pytest.mark.parametrize("flags", [[], ["--rebalance", "--retries", "0"], ["--show-data"]])
def test_planted_secrets_appear_only_with_show_data(jobs, flags):
    jobs.script(LEAKY)
    env = {"PLANTED": "planted-in-environment", "XDG_CACHE_HOME": jobs.folder / "home"}
    arguments = [*flags, "--stall-after", "2", "--on-hang", "abort", "job.py", "planted-in-argument"]
    job = jobs.run(*arguments, env=env, umask=0).wait()
    assert {"worker-raised", "blocked-io"} <= {finding["kind"] for finding in job.findings}

    paths = [job.out, *job.out.rglob("*"), *(jobs.folder / "home/mapdoctor").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    stored = "".join(path.read_text() for path in paths if path.is_file())
    assert "planted-in-source" not in stored
    assert ("planted-in-" in stored, "planted-in-row" in stored) == ("--show-data" in flags,) * 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('load_dataset("a/b", token="abcdefgh")', 'load_dataset("a/b", token="***")'),
        ('login("hf_' + "x" * 30 + '")', 'login("***")'),
        ('url = "https://me:hunter2@example.org"', 'url = "https://me:***@example.org"'),
        ('{"Authorization": "Bearer abcdefghij"}', '{"Authorization": "***"}'),
        ('tokenizer.pad_token = "<|endoftext|>"', 'tokenizer.pad_token = "<|endoftext|>"'),
    ],
)
def test_likely_secrets_in_source_are_masked(line, expected):
    assert masked(line) == expected


def test_markup_and_control_characters_stay_text():
    column = "<img src=x> [red]*a*|`\x1b[2J\n# b"
    job = Map(peaks=[Peak(1240, 900_000, column)]).source(LINE._replace(line=9), "x = '```'")
    verdict = Verdict.of([job.add(seen.SlowCall("1", 1240, 1, 9, t=9)).finish(1, 10).run])
    screen = io.StringIO()
    terminal.show(terminal.verdict_lines(verdict), screen)
    assert "<img src=x> [red]*a*|`\\x1b[2J\\n# b" in screen.getvalue()
    text = markdown.render(verdict)
    assert r"\<img src=x\> \[red\]\*a\*\|\`\\x1b\[2J\\n\# b" in text and "````python" in text
