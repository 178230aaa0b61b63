"""Stops and continues a job through the process that it started, as `kill -TSTP` and `kill -CONT` do."""

import os
import signal
import subprocess
import sys
import time

import psutil

JOB = "import os; print(os.getpid(), flush=True); print(input())"
command = [*sys.argv[1:], sys.executable, "-c", JOB]
started = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, preexec_fn=os.setpgrp)
job = psutil.Process(int(started.stdout.readline()))
os.kill(started.pid, signal.SIGTSTP)
print(signal.Signals(os.WSTOPSIG(os.waitpid(started.pid, os.WUNTRACED)[1])).name)
while job.status() != psutil.STATUS_STOPPED:
    time.sleep(0.02)
os.kill(started.pid, signal.SIGCONT)
print(started.communicate("continued\n")[0], started.returncode)
