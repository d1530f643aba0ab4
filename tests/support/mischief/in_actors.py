"""Files in MISCHIEF_FOLDER hold agents and controllers up, just before a file operation.

`commit` and `prune` each stop the next controller that does so, by SIGSTOP. While `lag` exists, no checkpoint is
written and no snapshot is copied. `slow-storage` holds the seconds that it takes to open a checkpoint's file.
"""

import contextlib
import os
import signal
import sys
import threading
import time

FOLDER = os.environ["MISCHIEF_FOLDER"]


def watch(event, arguments):
    if event not in ("open", "os.link", "os.remove"):
        return
    path, thread = str(arguments[event == "os.link"]), threading.current_thread().name
    if event != "open" and thread.startswith("committer") and path.endswith("manifest.json"):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{FOLDER}/{'commit' if event == 'os.link' else 'prune'}", f"{FOLDER}/stopped")
            os.kill(os.getpid(), signal.SIGSTOP)
    if event == "open" and thread.startswith(("checkpoint", "peer copy")) and not path.startswith(FOLDER):
        while os.path.exists(f"{FOLDER}/lag"):
            time.sleep(0.05)
    if event == "open" and "/checkpoints/" in path:
        with contextlib.suppress(FileNotFoundError), open(f"{FOLDER}/slow-storage") as file:
            time.sleep(float(file.read()))


sys.addaudithook(watch)
