"""The debug log names errors, and never quotes them."""

from mapdoctor.wire import debug


def test_an_ignored_error_is_logged_without_its_message_until_logging_stops(tmp_path):
    debug.log_to(tmp_path)
    with debug.ignoring("parsing a row", ValueError):
        int("secret")
    debug.log_to(None)
    debug.log("too late")
    (line,) = (tmp_path / debug.FILE).read_text().splitlines()
    assert "ValueError at test_debug.py" in line and line.endswith("while parsing a row") and "secret" not in line
