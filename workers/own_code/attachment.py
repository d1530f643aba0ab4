"""How a job's own code reaches its agent, also from a program that the launcher has started."""

import contextlib
import faulthandler
import functools
import math
import mmap
import numbers
import os
import pickle
import signal
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from everstep.workers.contract.link import TrainerSetup
from everstep.workers.contract.reports import StepRecord
from everstep.workers.kernels.torch_private import count_collectives
from everstep.workers.processes.progress import Progress, show_collectives
from everstep.workers.state.slots import map_shared
from everstep.workers.trainer.agent_link import AgentLink

_DESCRIPTORS = "EVERSTEP_LINK"
_COUNTING_SECONDS = 0.2


class Attachment:
    def __init__(self, setup: TrainerSetup, connection: Connection) -> None:
        self.setup, self.link = setup, AgentLink(connection)
        memory = map_shared(setup.progress_path)
        self.progress = Progress(memory)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1, os.open(setup.stacks_path, os.O_WRONLY | os.O_APPEND))
        threading.Thread(target=_keep_counting, args=[memory], name="everstep", daemon=True).start()

    def report_step(self, step: int, seconds: float, reported: Mapping[str, Any]) -> None:
        self.link.send(self.record_of(step, seconds, reported))

    def record_of(self, step: int, seconds: float, reported: Mapping[str, Any]) -> StepRecord:
        """Of `reported`, only finite numbers are kept."""
        values = {
            str(name): float(value)
            for name, value in reported.items()
            if isinstance(value, numbers.Real) and math.isfinite(value)
        }
        loss, grad_norm, lr, tokens = (values.pop(name, None) for name in ("loss", "grad_norm", "lr", "tokens"))
        generation, metrics = self.setup.launch.generation, values or None
        figures = loss, grad_norm, lr, int(tokens or 0)
        return StepRecord(step, step, time.time(), *figures, generation, seconds, step, metrics=metrics)


def hand_over(setup: TrainerSetup, connection: Connection) -> None:
    """To this process, and to those that it starts."""
    descriptors = os.dup(connection.fileno()), os.memfd_create("assignment")
    with open(descriptors[1], "wb", closefd=False) as file:
        pickle.dump(setup, file)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.environ[_DESCRIPTORS] = " ".join(map(str, descriptors))


@functools.cache
def attach() -> Attachment | None:
    """None outside Everstep."""
    if _DESCRIPTORS not in os.environ:
        return None
    line, stored = map(int, os.environ[_DESCRIPTORS].split())
    if not os.path.realpath(f"/proc/self/fd/{stored}").startswith("/memfd:assignment"):
        raise RuntimeError("the program that started this one closed its line to Everstep. Run the script directly.")
    return Attachment(pickle.loads(os.pread(stored, os.fstat(stored).st_size, 0)), Connection(os.dup(line)))


def _keep_counting(memory: mmap.mmap) -> None:
    """A rank that hangs has begun fewer collectives than those that wait for it."""
    shown = 0
    while True:
        time.sleep(_COUNTING_SECONDS)
        with contextlib.suppress(RuntimeError):  # a group that is being made or destroyed
            if (count := count_collectives()) != shown:
                show_collectives(memory, shown := count)
