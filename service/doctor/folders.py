"""Looks at a folder whose mount may be dead. The command does so before it may import Ray."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from everstep.workers.contract.errors import InputError

T = TypeVar("T")

TIMEOUT_SECONDS = 30.0


def nearest_folder(folder: Path) -> Path:
    """`folder` if it exists, and otherwise the one that it would be made in."""

    def find() -> Path:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not os.path.isdir(nearest):
            raise InputError(f"--output is {folder}, but {nearest} is not a folder. Give the folder for jobs' outputs.")
        return nearest

    return in_time(find)


def in_time(work: Callable[[], T], timeout_seconds: float = TIMEOUT_SECONDS) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="storage check", daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    if thread.is_alive():
        raise TimeoutError(f"it did not answer in {timeout_seconds:g} s")
    return result.result()
