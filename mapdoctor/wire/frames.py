"""Stack frames, and which of them are the user's own. Stacks run from the outermost frame to the innermost."""

import functools
import os
import re
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import NamedTuple

# Not by where this copy lies, since a record may have been made by another.
_OWN = re.compile(r"/mapdoctor/((injob|boot|probe|rebalance|wire)/|(api|sizes|watching)\.py$)")
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|/src/(datasets|transformers)/|^<frozen |\.p(xi|yx)$"
)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_DEEPEST = 200


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def is_user_file(file: str) -> bool:
    if owner := getattr(file, "owner", None):
        return owner == "user"
    return not (is_probe_file(file) or _LIBRARY.search(file))


@functools.lru_cache(maxsize=4096)
def is_probe_file(file: str) -> bool:
    return bool(_OWN.search(file))


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame in the user's own code. A comprehension goes by the name of its function."""
    own = [frame for frame in stack if is_user_file(frame.file)]
    names = [frame.function for frame in own if frame.function not in _COMPREHENSIONS]
    return own[-1]._replace(function=names[-1] if names else own[-1].function) if own else None


def stack_of(frame: FrameType | None) -> list[Frame]:
    stack: list[Frame] = []
    while frame is not None and len(stack) < _DEEPEST:
        stack.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack[::-1]


def stack_of_traceback(traceback: TracebackType | None) -> list[Frame]:
    stack = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        stack.append(Frame(code.co_filename, traceback.tb_lineno or 0, code.co_name))
        traceback = traceback.tb_next
    return stack[-_DEEPEST:]
