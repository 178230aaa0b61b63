"""Users' text stays text on a terminal and in Markdown."""

import io

from records import CALL, Map

from mapdoctor.record import observations as seen
from mapdoctor.reports import markdown, terminal
from mapdoctor.reports.verdict import Verdict
from mapdoctor.wire.events import Peak


def test_markup_and_control_characters_stay_text():
    column = "<img src=x> [red]*a*|`\x1b[2J\n# b"
    job = Map(peaks=[Peak(1240, 900_000, column)]).source(CALL, "x = '```'")
    verdict = Verdict.of([job.add(seen.SlowCall("1", 1240, 1, 9, t=9)).finish(1, 10).run])
    screen = io.StringIO()
    terminal.show(terminal.verdict_lines(verdict), screen)
    assert "<img src=x> [red]*a*|`\\x1b[2J\\n# b" in screen.getvalue()
    text = markdown.render(verdict)
    assert r"\<img src=x\> \[red\]\*a\*\|\`\\x1b\[2J\\n\# b" in text and "````python" in text
