"""Whom the supervisor and the launcher signal. Every process here is a stand-in that the test started."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

from mapdoctor.cli import launcher
from mapdoctor.supervisor.collect.tree import Tree
from mapdoctor.supervisor.enforcer import Enforcer
from mapdoctor.wire import kernel
from mapdoctor.wire.enums import EntryPoint
from mapdoctor.wire.mailbox import INTERRUPT_SIGNAL, Abort, Mailbox, Settings


@pytest.fixture
def stand_ins():
    command = [sys.executable, "-ISc", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE) as one,
        subprocess.Popen(command, stdin=subprocess.PIPE) as two,
    ):
        yield one, two


def status_once_released(process):
    process.stdin.close()
    return process.wait(20)


def test_a_reported_pid_that_does_not_descend_from_the_job_is_neither_followed_nor_signalled(stand_ins):
    job, stranger = stand_ins
    tree = Tree(job.pid, True, [])
    assert tree.add(stranger.pid) is None and tree.add(job.pid)
    assert list(tree) == [job.pid]
    for each in stand_ins:
        tree.send(each.pid, signal.SIGKILL)
    assert [status_once_released(each) for each in stand_ins] == [-signal.SIGKILL, 0]


def test_the_launcher_and_its_helpers_are_no_part_of_the_job(stand_ins):
    job, helper = stand_ins
    tree = Tree(os.getpid(), False, [helper.pid])
    assert [bool(tree.add(pid)) for pid in (os.getpid(), helper.pid, job.pid)] == [False, False, True]


@pytest.mark.parametrize(("shown", "sent"), [(set(), True), ({2}, False), ({2, INTERRUPT_SIGNAL}, True)])
def test_a_block_is_interrupted_unless_the_kernel_shows_that_it_has_no_handler(tmp_path, monkeypatch, shown, sent):
    monkeypatch.setattr(kernel, "caught_signals", lambda _: shown)
    tree = mock.Mock(Tree)
    enforcer = Enforcer(Settings(EntryPoint.WATCH, 100, str(tmp_path)), Mailbox(str(tmp_path)), tree, lambda: None)
    enforcer.interrupt(None, Abort("it hangs", ""), 0)
    assert tree.send.call_args_list == [mock.call(100, INTERRUPT_SIGNAL)] * sent


def test_the_launcher_survives_a_job_that_has_no_group_any_more(stand_ins, monkeypatch):
    monkeypatch.setattr(os, "getpgid", mock.Mock(side_effect=ProcessLookupError))
    launcher._pass_on(stand_ins[0].pid, signal.SIGTERM, sent_to_group=True)
    assert status_once_released(stand_ins[0]) == 0
