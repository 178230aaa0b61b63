"""Stands still, with no operation running."""

import time


def wait():
    time.sleep(print("ready", flush=True) or 1000)  # one line, so that a signal after "ready" always finds it here


wait()
