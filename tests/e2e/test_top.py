import contextlib
import os
import pty
import re
import select
import signal
import socket
import subprocess
import termios
import time
from dataclasses import replace

import day_long as synthetic
import pytest
from jobs import MAPDOCTOR, wait_until
from rich.cells import cell_len

from mapdoctor.diagnoses.finding import Finding
from mapdoctor.record import folder as folders
from mapdoctor.record import observations as seen
from mapdoctor.reports.live import frame
from mapdoctor.reports.verdict import Verdict
from mapdoctor.wire import codec, events
from mapdoctor.wire.frames import Frame

TOP = [*MAPDOCTOR, "top"]
DEADLINE = 60
LEAVE_SCREEN = "\x1b[?1049l"


def skewed(**opening):
    """After 10 s, three workers are done and the fourth, whose rows are ten times as large, has done a tenth."""
    yield from synthetic.opening(**opening)
    yield from synthetic.operation([100, 100, 100, 1000])
    for worker in range(3):
        yield events.TaskEnded(f"a{worker}", synthetic.progress(1000, 10), t=10)
    yield synthetic.beat(3, 5, 50)
    yield synthetic.beat(3, 10, 100)
    yield seen.Profile("a3", [(synthetic.stack_at(12), 1.0)], t=10)


def crowded(stuck=77):
    yield from synthetic.opening()
    yield from synthetic.operation([100] * 128, rows=5_000_000)
    for worker in range(128):
        yield synthetic.beat(worker, 600, 1_000_000 + worker, rows=5_000_000, quiet=60 * (worker == stuck))
        yield seen.Profile(f"a{worker}", [(synthetic.stack_at(12), 1.0)], t=600)


def hang(run, pid, headline="a worker waits for a lock"):
    where, evidence = Frame(synthetic.SCRIPT, 12, "tokenize"), ["some evidence " * 12] * 3
    found = Finding("deadlock", "error", "proved", headline, where, evidence, "release it")
    return replace(found, operations=list(run.operations.values()), hang=True, pids=[pid])


def screen(runs, findings=(), width=80, height=24):
    return frame(Verdict(runs, list(findings)), width, height).plain


def row_of(label, text):
    (row,) = (line.split() for line in text.splitlines() if re.match(rf" *{label} +[\d.]+[kM]?-", line))
    return [cell for cell in row if not set(cell) <= set("━─")]


def test_a_worker_has_all_its_figures_in_80_columns():
    row = row_of(3, screen([synthetic.folded(skewed())]))
    assert row == ["3", "3000-3999", "10%", "10%", "10", "90s", "function", "100%", "200MB", "tokenize:12"]


def test_time_left_goes_by_the_slowest_worker():
    text = screen([synthetic.folded(skewed())])
    assert "77%  3,100 of 4,000" in text  # from which a progress bar would promise 3 s
    assert "30%  400 kB of 1.3 MB" in text
    assert "about 90 s left" in text


def test_of_128_workers_the_stuck_one_comes_first_and_none_is_lost():
    run = synthetic.folded(crowded())
    text = screen([run], [hang(run, 1077)])
    listed = re.findall(r"^ *(\d+) +[\d.]+M?-", text, re.M)
    assert listed[:3] == ["77", "0", "1"]
    assert row_of(77, text)[-5:] == ["stuck", "60s", "100%", "200MB", "tokenize:12"]
    assert f"not listed: {128 - len(listed)} working" in text
    assert (text.count("▂"), text.count("!")) == (127, 1)
    assert "fix: release it" in text
    assert "about" not in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (60, 15), (20, 5), (1, 1)])
def test_it_fits_the_screen(width, height):
    run = synthetic.folded(crowded())
    lines = screen([run], [hang(run, 1077, "漢字 " * 40)] * 30, width, height).split("\n")
    assert len(lines) <= height
    assert max(map(cell_len, lines)) <= width
    assert height < 15 or any("error[deadlock]" in line for line in lines)


def test_a_quiet_worker_is_not_called_stuck_without_a_finding():
    text = screen([synthetic.folded(crowded())])
    assert "quiet" in row_of(77, text)
    assert "stuck" not in text


def test_ranks_are_told_apart():
    text = screen([synthetic.folded(skewed(host=f"node-{rank}", rank=rank)) for rank in range(2)])
    assert "on 2 nodes" in text
    assert "6,200 of 8,000" in text
    assert row_of("r0/3", text)[1:] == row_of("r1/3", text)[1:]


def test_every_moment_of_a_record_can_be_shown():
    record = list(skewed())
    for length in range(1, len(record)):
        assert screen([synthetic.folded(record[:length])]).startswith("mapdoctor  job.py")


def test_users_text_stays_text():
    hostile = "[red]x[/red]\x1b]0;title\x07\x9b2J\r"
    header, *rest = skewed()
    run = synthetic.folded(
        [replace(header, program=hostile), *rest, seen.SourceFunction(synthetic.SCRIPT, 12, [hostile])]
    )
    run.operations["a"].started.function = hostile
    text = screen([run], [hang(run, 1003, hostile)], width=200)
    assert text.count("[red]x[/red]") == 4
    assert all(line.isprintable() for line in text.split("\n"))


def write_live(folder, record):
    """A record whose supervisor is this process, so that it counts as running."""
    header, *rest = record
    header = replace(header, host=socket.gethostname(), supervisor=os.getpid())
    (folder / folders.RECORD).write_bytes(b"".join(map(codec.encode, [header, *rest])))


def piped(*arguments):
    return subprocess.run([*TOP, *arguments], capture_output=True, encoding="utf-8", timeout=DEADLINE)


def test_a_pipe_gets_one_plain_frame_of_the_latest_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_live(folders.claim(None), crowded())
    result = piped()
    assert result.returncode == 0
    assert "\x1b" not in result.stdout
    assert all(row_of(worker, result.stdout) for worker in range(128))


def test_a_folder_without_a_record_is_an_error_with_a_remedy(tmp_path):
    result = piped(str(tmp_path))
    assert result.returncode != 0
    assert "name the folder" in result.stderr
    assert "Traceback" not in result.stderr


class Terminal:
    def __init__(self, folder, cleanup):
        self.near, self.far = pty.openpty()
        cleanup.callback(os.close, self.near)
        cleanup.callback(os.close, self.far)
        self.settings, self.output = termios.tcgetattr(self.far), b""
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.far)
        self.top = cleanup.enter_context(subprocess.Popen([*TOP, str(folder)], env=environment, **streams))
        cleanup.callback(self.top.kill)

    def wait_for(self, text):
        deadline = time.monotonic() + DEADLINE
        while text.encode() not in self.output:
            assert select.select([self.near], [], [], max(0, deadline - time.monotonic()))[0], self.output
            self.output += os.read(self.near, 65536)


@pytest.fixture
def terminal(tmp_path):
    write_live(tmp_path, skewed())
    with contextlib.ExitStack() as cleanup:
        terminal = Terminal(tmp_path, cleanup)
        terminal.wait_for("about 90 s left")
        yield terminal


@pytest.mark.parametrize(("way", "status"), [("q", 0), (signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_leaving_puts_the_terminal_back(terminal, way, status):
    if way == "q":
        os.write(terminal.near, b"q")
    else:
        terminal.top.send_signal(way)
    terminal.wait_for(LEAVE_SCREEN)
    assert terminal.top.wait(DEADLINE) == status
    assert termios.tcgetattr(terminal.far) == terminal.settings


def test_it_follows_the_record_and_ends_with_the_job(terminal, tmp_path):
    writer = folders.Writer(tmp_path)
    writer.set_latest([synthetic.beat(3, 50, 500)])
    terminal.wait_for("about 50 s left")
    writer.add(events.TaskEnded("a3", synthetic.progress(1000, 100), t=100))
    writer.add(events.OperationEnded("a", t=100))
    writer.add(events.JobEnded(0, t=101))
    writer.flush()
    terminal.wait_for("finished in 101 s")
    assert terminal.top.wait(DEADLINE) == 0


def test_it_shows_the_line_of_each_worker_of_a_real_job(jobs):
    script = """
        import time

        from datasets import Dataset

        def nap(row):
            time.sleep(0.05)

        Dataset.from_dict({"n": range(40_000)}).map(nap, num_proc=2)
    """
    job = jobs.run(jobs.script(script))

    def frame_with_both_lines():
        text = piped(str(job.out)).stdout
        return text if text.count("nap:6") == 2 and " left\n" in text else None

    text = wait_until(frame_with_both_lines, "a frame with both workers' lines")
    assert [row_of(worker, text)[1] for worker in range(2)] == ["0-19999", "20000-39999"]
