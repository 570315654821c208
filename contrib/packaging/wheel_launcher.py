"""This folder is an installed Laneway. Use it through laneway-run: there is no Python interface."""

import os
import signal
import sys
from pathlib import Path


def run() -> None:
    """Becomes the real laneway-run, without what Python changed in the process as it started."""
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    # In the C locale Python has added LC_CTYPE to its environment.
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    environment = dict(entry.split(b"=", 1) for entry in entries if entry.find(b"=") > 0)
    os.execve(Path(__file__).parent / "bin/laneway-run", sys.argv, environment)
