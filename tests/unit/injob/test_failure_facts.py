"""What the probe reads from an exception."""

import errno

import pytest

from mapdoctor.injob.probe import failures

pytestmark = pytest.mark.core


def refuse(value):
    raise ValueError(f"this value is not allowed here: {value}, so use another")


def test_a_template_keeps_only_what_the_code_spells_out():
    with pytest.raises(ValueError) as raised:
        refuse("a secret")
    template = failures.template_of(str(raised.value), refuse.__code__)
    assert template == "this value is not allowed here: …, so use another"


def test_a_message_that_the_code_did_not_write_gives_no_template():
    assert failures.template_of("all of this came from the user's data", refuse.__code__) == ""


@pytest.mark.parametrize(("number", "folder"), [(errno.ENOSPC, "/data"), (errno.EDQUOT, "/data"), (errno.EIO, None)])
def test_a_full_disk_is_known_by_its_number(number, folder):
    assert failures.failure_of(OSError(number, "", "/data/part.arrow"), show_data=False).full_folder == folder
