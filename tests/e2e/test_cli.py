"""The commands as users type them, and the docs that describe them."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest
from jobs import ROOT

from mapdoctor.cli import main
from mapdoctor.diagnoses import explanations as known_kinds
from mapdoctor.reports import explanations
from mapdoctor.wire import limits, options


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "nothing to run"),
        ("run absent.py", "no script 'absent.py'"),
        ("run sleep 1", "put -- before it"),
        ("run -- absent", "'absent' was not found"),
        ("run --stall-after -1 job.py", "--stall-after must be a number of seconds above 0, not '-1'"),
        ("run --on-hang stop job.py", "wait or abort"),
        ("run --row-timeout 5 job.py", "no effect without --rebalance"),
        ("run --out job.py job.py", "it is a file"),
        ("report absent", "absent/record.jsonl"),
        ("explain stragler", "did you mean straggler"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").touch()
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("MAPDOCTOR_STALL_AFTER", "9")
    monkeypatch.setenv("MAPDOCTOR_REBALANCE", "1")
    assert options.resolve({}) == options.Options(stall_after=9, rebalance=True)
    assert options.resolve({"stall_after": "3", "rebalance": False}) == options.Options(stall_after=3)


def test_fail_on_sets_the_status(tmp_path):
    lines = (ROOT / "tests/formats/record-1/record.jsonl").read_text().splitlines(keepends=True)
    second_map = max(number for number, line in enumerate(lines) if "OperationStarted" in line)
    for kept, statuses in [(lines[:3], [0, 0, 0]), (lines[:second_map], [0, 1, 0]), (lines, [0, 1, 1])]:
        (tmp_path / "record.jsonl").write_text("".join(kept))
        flags = [[], ["--fail-on", "warning"], ["--fail-on", "error"]]
        assert [main(["report", str(tmp_path), *each]) for each in flags] == statuses


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal_that_wants_it(jobs, env, coloured):
    jobs.script("import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()")
    screen, terminal = os.openpty()
    jobs.run("--on-hang", "abort", "job.py", stderr=terminal, env={"TERM": "xterm", "NO_COLOR": None, **env}).wait()
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            shown += chunk
    assert b"error[deadlock]" in shown and (b"\x1b[" in shown) == coloured


def test_explain_and_the_docs_come_from_one_source(capsys):
    assert (ROOT / "docs/findings.md").read_text() == explanations.docs_page()
    for kind, explanation in known_kinds().items():
        assert main(["explain", kind]) == 0 and explanation.summary in capsys.readouterr().out


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "repro/README.md"]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_a_containers_limits_count(tmp_path):
    for folder in (tmp_path, tmp_path / "cpu", tmp_path / "memory"):
        folder.mkdir(exist_ok=True)
        (folder / "cpu.max").write_text("50000 100000\n")
        (folder / "memory.max").write_text("1000000\n")
        (folder / "memory.stat").write_text("anon 400000\nfile 500000\n")
    assert (limits.cores(str(tmp_path)), limits.memory(str(tmp_path))) == (0.5, (1_000_000, 600_000, True))


@pytest.mark.timeout(400)
def test_the_demo_runs_from_a_wheel_outside_the_checkout(jobs):
    shutil.copytree(ROOT / "mapdoctor", jobs.folder / "source/mapdoctor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, jobs.folder / "source")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=jobs.folder / "source", check=True)
    (wheel,) = jobs.folder.glob("source/dist/*.whl")
    shutil.unpack_archive(wheel, jobs.folder / "installed", "zip")
    env = {"PYTHONPATH": jobs.folder / "installed", "HF_HUB_OFFLINE": "1"}

    assert "installed" in jobs.python("-c", "import mapdoctor; print(mapdoctor.__file__)", env=env).wait().stdout
    demo = jobs.mapdoctor("demo", env=env).wait(360)
    assert demo.status == 0, demo.stdout + demo.stderr
    stock, cured = re.findall(r"checksum (\w+)", demo.stdout)
    assert stock == cured and "labelled" in demo.stdout
