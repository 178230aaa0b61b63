"""Prints each signal that arrives, until the one whose number is its argument."""

import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready")
number = None
while number != int(sys.argv[1]):
    number = int(signal.sigwait(signal.valid_signals()))
    print(f"<{number}>")
