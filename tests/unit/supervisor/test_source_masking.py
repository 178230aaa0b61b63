"""Likely secrets are masked in the source that a record holds."""

import pytest

from mapdoctor.supervisor.collect.sources import masked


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
