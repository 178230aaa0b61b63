"""How long the job's side waits for the supervisor."""

import itertools

import pytest

from mapdoctor.supervisor import process


@pytest.mark.parametrize(
    ("name", "cpu_per_wait", "answers", "waits", "answered"),
    [
        ("end", 5, [False, True], 2, True),
        ("end", 0, [False, True], 1, False),
        ("end", 5, [False] * 9, 4, False),
        ("snapshot", 5, [False, True], 1, False),
    ],
)
def test_the_wait_for_the_last_report_goes_on_only_while_the_supervisor_works(
    monkeypatch, name, cpu_per_wait, answers, waits, answered
):
    supervisor, left = object.__new__(process.SupervisorProcess), list(answers)
    supervisor.wake = lambda: None
    supervisor._cpu_seconds = itertools.count(0, cpu_per_wait).__next__
    monkeypatch.setattr(process, "wait_for", lambda *_: left.pop(0))
    assert supervisor.wait_for(None, name) is answered
    assert len(answers) - len(left) == waits
