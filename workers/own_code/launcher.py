"""One rank of a job's own code: the module that the warm parent imports and forks.

A Python script runs in this very process, where torch is already imported. Any other command replaces the process.
"""

import atexit
import contextlib
import os
import runpy
import select
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import numpy as np
import torch

from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.link import TrainerSetup
from everstep.workers.contract.reports import Phase, TrainersReady
from everstep.workers.contract.snapshots import Address
from everstep.workers.own_code.attachment import Attachment, attach, hand_over
from everstep.workers.own_code.commands import PYTHON, command_of_rank
from everstep.workers.own_code.evaluation import evaluate
from everstep.workers.own_code.workdir import local_workdir
from everstep.workers.parallel.mesh import open_store
from everstep.workers.processes.environment import THREADS
from everstep.workers.trainer.agent_link import AgentLink
from everstep.workers.trainer.device import claim_device
from everstep.workers.trainer.errors import report_of
from everstep.workers.trainer.forked import warm_up, works_in_fork
from everstep.workers.trainer.resilience.verification import check_device

__all__ = ["main", "warm_up", "works_in_fork"]

_LOST_PEER = ("gloo/transport", "Connection closed by peer", "Connection reset by peer")
_UNLIMITED_RESTARTS = 2**31 - 1
_LAST_TURN_SECONDS = 0.1  # for gloo's threads, which abort the process if they want the GIL once Python is ending


def main(descriptors: Sequence[int]) -> None:
    connection = Connection(descriptors[0])
    setup: TrainerSetup = connection.recv()
    config = setup.launch.config
    assert isinstance(config, CodeConfig)
    _lead_own_group(setup.launch.rendezvous, descriptors[1] if descriptors[1:] else None)
    _test_device(setup, connection)
    hand_over(setup, connection)
    connection.close()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    attachment = attach()
    assert attachment
    try:
        os.chdir(local_workdir(config))
        os.environ.update(torchrun_variables(setup))
        _run(config, attachment)
    except Exception as error:
        traceback.print_exc()
        is_victim = any(sign in str(error) for sign in _LOST_PEER)
        generation, rank = setup.launch.generation, setup.assignment.rank
        attachment.link.send(report_of(error, generation, rank, attachment.progress.step, is_victim))
        attachment.link.wait_for_the_end()
    sys.exit(0)


def torchrun_variables(setup: TrainerSetup) -> dict[str, str]:
    launch, rank = setup.launch, setup.assignment.rank
    nodes = [node for node, (_, devices) in enumerate(launch.devices_by_node) for _ in devices]
    variables = {
        "RANK": rank,
        "LOCAL_RANK": setup.node_devices.index(setup.assignment.device),
        "GROUP_RANK": nodes[rank],
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": len(nodes),
        "LOCAL_WORLD_SIZE": len(setup.node_devices),
        "GROUP_WORLD_SIZE": len(launch.devices_by_node),
        "ROLE_WORLD_SIZE": len(nodes),
        "MASTER_ADDR": launch.rendezvous.host,
        "MASTER_PORT": launch.rendezvous.port,
        "TORCHELASTIC_RESTART_COUNT": launch.restarts,
        "TORCHELASTIC_MAX_RESTARTS": _UNLIMITED_RESTARTS,
        "TORCHELASTIC_RUN_ID": launch.config.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        "OMP_NUM_THREADS": os.environ[THREADS],
        "PYTHONUNBUFFERED": 1,
        "PWD": os.getcwd(),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
        "EVERSTEP_OUTPUT": launch.config.output,
    }
    return {name: str(value) for name, value in variables.items()}


def _run(config: CodeConfig, attachment: Attachment) -> None:
    launch, rank = attachment.setup.launch, attachment.setup.assignment.rank
    attachment.progress.enter(Phase.WORKING)
    if config.ray_train:
        from everstep.workers.own_code.ray_train import drive  # which imports Ray

        if rank == 0:  # the others have only tested their devices
            drive(config, attachment)
        return
    if rank == 0 and launch.source is None:  # or the library says so, once it has the state
        attachment.link.send(TrainersReady(launch.generation, time.time()))
    if config.evaluates:
        _end_with(evaluate(config, _run_as_child))
    program, *arguments = command_of_rank(config.command)
    arguments = arguments[1:] if program == PYTHON and arguments[:1] == ["-u"] else arguments
    if program != PYTHON or not _names_source(arguments):
        _become(_executable(program), arguments)
    torch.set_num_threads(int(os.environ[THREADS].partition(",")[0]))
    np.random.seed()  # or all forks would draw the same numbers
    torch.default_generator.seed()
    atexit.register(time.sleep, _LAST_TURN_SECONDS)
    _run_as_main(arguments)


def _names_source(arguments: list[str]) -> bool:
    """Whether Python would run a module or a source file, and not an option, a folder or an archive."""
    match arguments:
        case ["-m", _, *_]:
            return True
        case [script, *_]:
            return script.endswith(".py") and not script.startswith("-")
    return False


def _run_as_main(arguments: list[str]) -> None:
    """As Python does, and `runpy.run_path` does not, this keeps the code's variables until the process ends.

    A DDP model that is freed at once waits, with the GIL, for a thread of gloo's that needs it.
    """
    module = sys.modules["__main__"] = ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv, sys.path[:0] = arguments[1:], [os.getcwd()]
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]  # what `python -m` calls
    else:
        script = Path(arguments[0]).absolute()
        sys.argv, sys.path[:0], module.__file__ = arguments, [str(script.resolve().parent)], str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(module))


def _become(program: str, arguments: Sequence[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # which asks for a stack
    os.execvp(program, [program, *arguments])


def _executable(program: str) -> str:
    if os.path.isfile(program) and os.sep in program and not os.access(program, os.X_OK):
        os.chmod(program, 0o755)  # an upload keeps no modes
    return sys.executable if program == PYTHON else program


def _run_as_child(command: Sequence[str], variables: Mapping[str, str]) -> int:
    program, *arguments = command_of_rank(command)
    return subprocess.call([_executable(program), *arguments], env={**os.environ, **variables})


def _end_with(status: int) -> NoReturn:
    """A negative one is the signal that ended a child."""
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _lead_own_group(rendezvous: Address, listener: int | None) -> None:
    """Starts a companion, which is no child of the code's, as that may wait for all of its own."""
    os.setsid()
    leader = os.pidfd_open(os.getpid())
    if (between := os.fork()) == 0:
        if os.fork() == 0:
            _accompany(leader, rendezvous, listener)
        os._exit(0)
    os.waitpid(between, 0)
    for descriptor in filter(None, (leader, listener)):
        os.close(descriptor)


def _accompany(leader: int, rendezvous: Address, listener: int | None) -> None:
    """Ends whatever the code has started, however that ends. Rank 0's also hosts the store, as torchrun would."""
    try:
        _store = listener and open_store(rendezvous, listener)
        select.select([leader], [], [])
    finally:
        os.killpg(0, signal.SIGKILL)


def _test_device(setup: TrainerSetup, connection: Connection) -> None:
    """In another process, so that the code finds CUDA untouched."""
    if (tester := os.fork()) == 0:
        try:
            check_device(claim_device(setup.assignment, setup.node_devices))
        except Exception as error:
            with contextlib.suppress(OSError):
                connection.send(report_of(error, setup.launch.generation, setup.assignment.rank, 0, False))
            os._exit(1)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(tester, 0)[1])) < 0:
        os.kill(os.getpid(), -status)
    if status:
        AgentLink(connection).wait_for_the_end()
