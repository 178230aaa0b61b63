"""Escapes the rows that `scan` and `replay` print."""


def printable(text: str) -> str:
    """Names and rows are the user's data: their control characters must not reach a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
