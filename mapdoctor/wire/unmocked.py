"""`os`, `time` and `open` as they were when the process started, for code that runs inside the job.

The job may be a test that mocks them. The probe must not get a mock's answers, use them up, or be counted as a caller.
"""

import builtins
import sys

__all__ = ["open", "os", "time"]


def _copy(name: str) -> "ModuleType":
    """The copy is not in `sys.modules`, where tools such as freezegun look for names to replace."""
    copy = type(sys)(name)
    vars(copy).update(vars(__import__(name)))
    return copy


open = builtins.open
TYPE_CHECKING = False  # This module is loaded at start-up, so it does not import `typing`.
if TYPE_CHECKING:
    import os
    import time
    from types import ModuleType
else:
    os, time = _copy("os"), _copy("time")
    os.path = _copy(os.path.__name__)
