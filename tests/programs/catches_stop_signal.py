"""Sends SIGTSTP to a job that takes it as a notice to save its work and end, as some schedulers intend."""

import os
import signal
import subprocess
import sys

JOB = """
import signal, sys, time
signal.signal(signal.SIGTSTP, lambda *_: sys.exit(7))
print(flush=True)
time.sleep(20)
"""
started = subprocess.Popen([*sys.argv[1:], sys.executable, "-c", JOB], stdout=subprocess.PIPE, preexec_fn=os.setpgrp)
started.stdout.readline()
os.kill(started.pid, signal.SIGTSTP)
status = os.waitpid(started.pid, os.WUNTRACED)[1]
if os.WIFSTOPPED(status):
    os.kill(started.pid, signal.SIGCONT)
print("stopped" if os.WIFSTOPPED(status) else os.WEXITSTATUS(status))
