"""Runs one embedded Ray node, and leaves none of its processes behind, however the node or its owner ends.

Usage: python -m everstep.service.cluster.keeper [--tied] [--remove FOLDER] -- COMMAND...
"""

import argparse
import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys

import psutil

from everstep.workers.processes import linux


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tied", action="store_true", help="end when standard input closes, as the owner dies")
    parser.add_argument("--remove", help="a folder to remove at the end")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    signalled, signalling = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signalling)
    signal.signal(signal.SIGTERM, lambda *_: None)
    linux.adopt_orphans()
    node = subprocess.Popen(options.command, stdin=subprocess.DEVNULL)
    endings = [os.pidfd_open(node.pid), signalled, *([sys.stdin.fileno()] if options.tied else [])]
    while not select.select(endings, [], [], 1)[0]:
        _reap()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.1)
        _reap()
    if options.remove:
        shutil.rmtree(options.remove, ignore_errors=True)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    main()
