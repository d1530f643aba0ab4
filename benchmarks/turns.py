"""Lets two trainers take turns on the same cores, so that the machine's drift meets both alike."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil


def note_step(folder: Path, number: int) -> None:
    with open(folder / "notes", "a") as log:
        print(number, file=log)


class Side:
    def __init__(self, folder: Path, module: str, name: str, launcher: Sequence[str] = ()) -> None:
        folder.mkdir()
        program = [sys.executable, "-m", *launcher] if launcher else [sys.executable]
        self._folder, self.peak_bytes = folder, 0  # the most private memory that one of its processes has had
        with open(folder / "log", "w") as log:
            command = [*program, "-m", module, str(folder), name]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            self._process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        self.send(signal.SIGSTOP)

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *_) -> None:
        self.send(signal.SIGKILL)

    def step(self) -> tuple[int, float]:
        """Lets it run until it next calls `note_step`. Gives that number, and the seconds."""
        done, began = len(self._notes()), time.monotonic()
        self.send(signal.SIGCONT)
        processes = self._process.children(recursive=True)
        while len(notes := self._notes()) == done:
            assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
            with contextlib.suppress(psutil.Error):
                readings = [process.memory_info() for process in processes]
                self.peak_bytes = max([self.peak_bytes, *(found.rss - found.shared for found in readings)])
            time.sleep(0.02)
        self.send(signal.SIGSTOP)
        return notes[-1], time.monotonic() - began

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process):
                process.send_signal(number)

    def _notes(self) -> list[int]:
        return list(map(int, (self._folder / "notes").read_text().split())) if (self._folder / "notes").exists() else []
