"""The names of signals, of which the real-time ones have none."""

import signal


def name_of(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
