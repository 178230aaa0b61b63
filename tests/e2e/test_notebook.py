"""A real Jupyter kernel."""

import html
import time

import pytest
import scripts

jupyter_client = pytest.importorskip("jupyter_client", reason="needs the `integration` extra")


class Notebook:
    def __init__(self, jobs):
        connection = str(jobs.temporary / "kernel.json")
        jupyter_client.write_connection_file(connection, ip=str(jobs.temporary / "k"), transport="ipc", key=b"test")
        # Under pytest, ipykernel leaves file descriptors alone, which it does nowhere else.
        self.kernel = jobs.python("-m", "ipykernel_launcher", "-f", connection, env={"PYTEST_CURRENT_TEST": None})
        self.client = jupyter_client.BlockingKernelClient(connection_file=connection)
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(120)
        self.output, self._cell = "", None

    def start(self, code):
        self.output, self._cell = "", self.client.execute(code, stop_on_error=False)
        return self

    def read(self, until=None):
        """The cell's output: up to this text, or to its end."""
        deadline = time.monotonic() + 120
        while until is None or until not in self.output:
            message = self.client.get_iopub_msg(timeout=max(0.1, deadline - time.monotonic()))
            content = message["content"]
            if message["parent_header"].get("msg_id") == self._cell:
                data = content.get("data", {})
                self.output += (
                    content.get("text") or content.get("ename") or data.get("text/html") or data.get("text/plain", "")
                )
                if content.get("execution_state") == "idle":
                    break
        return self.output


@pytest.fixture
def notebook(jobs):
    opened = Notebook(jobs)
    opened.start(scripts.INHERITED_LOCK + "\nimport mapdoctor").read()
    yield opened
    opened.client.stop_channels()


def test_a_finding_appears_in_the_hanging_cell_and_interrupting_shows_the_report(notebook):
    early = notebook.start("with mapdoctor.watch() as run:\n    hang()").read(until="fix: ")
    assert "error[fork-inherited-lock]" in early and "with LOCK:" in early and "keeper" in early

    notebook.kernel.process.send_signal(2)
    shown = html.unescape(notebook.read())
    assert "<iframe" in shown and "fork-inherited-lock" in shown.partition("<iframe")[2]
    assert notebook.start("print(run.report.findings[0].kind)").read() == "fork-inherited-lock\n"


def test_abort_spares_the_kernel_and_rebalance_cures_the_cell(notebook):
    assert "HangError" in notebook.start("with mapdoctor.watch(on_hang='abort'):\n    hang()").read()
    cure = "with mapdoctor.watch(rebalance=True):\n    ds = Dataset.from_dict({'n': range(40)}).map(label, num_proc=2)"
    assert "labels 20" in notebook.start(cure + "\nprint('labels', sum(ds['label']))").read()
