"""Starts a child and then becomes the given command, as a shell does for `command > >(tee log)`."""

import os
import subprocess
import sys

COPY = "import sys; sys.stdin.read(); print('the neighbour read to the end')"
neighbour = subprocess.Popen([sys.executable, "-c", COPY], stdin=subprocess.PIPE)
os.dup2(neighbour.stdin.fileno(), 1)
os.execvp(sys.argv[1], sys.argv[1:])
