"""What a `command` runs on each rank."""

import itertools
import re
from collections.abc import Sequence

from everstep.workers.contract.errors import InputError

PYTHON = "python"  # Everstep's own
_PYTHON_NAMES = re.compile(r"python(3(\.\d+)?)?")
_PYTHON_SWITCH = re.compile(r"-[bBEIOsSu]+")
_LAUNCH = "torch.distributed.launch"
_TORCHRUNS = ("torchrun", "torch.distributed.run", _LAUNCH)
_OTHER_LAUNCHERS = re.compile(r"deepspeed(\.launcher\..*)?|accelerate(-launch|\.commands\..*)?")
_TORCHRUN_SWITCHES = {"--standalone", "--use-env", "--no-python", "-m", "--module"}
_PLACING_OPTIONS = re.compile(
    r"--(nnodes|nproc-per-node|node-rank|max-restarts|monitor-interval|(rdzv|master|local)-.*)"
)


def command_of_rank(command: Sequence[str], field: str = "command") -> list[str]:
    """Everstep takes torchrun's place, so it drops that from the front, with the options that place ranks."""
    words = [PYTHON if _PYTHON_NAMES.fullmatch(command[0]) else command[0], *command[1:]]
    python, launcher, rest = _parts(words)
    if _OTHER_LAUNCHERS.fullmatch(launcher):
        raise InputError(
            f"{field} begins with {launcher}, which would start every rank again on each device. "
            "Give the script alone, such as [python, train.py]: it gets torchrun's variables."
        )
    if launcher not in _TORCHRUNS:
        return words
    switches = set()
    while rest and rest[0].startswith("-"):
        option, equals, _ = rest.pop(0).partition("=")
        if (option := option.replace("_", "-")) in _TORCHRUN_SWITCHES:
            switches.add(option)
        elif not _PLACING_OPTIONS.fullmatch(option):
            raise InputError(f"{field} gives torchrun {option}, which Everstep has no counterpart of. Remove it.")
        elif not equals:
            del rest[:1]
    if not rest:
        raise InputError(f"{field} gives torchrun no script. Write it as [python, train.py].")
    if launcher == _LAUNCH and "--use-env" not in switches:
        raise InputError(
            f"{field} runs {_LAUNCH}, but Everstep passes no --local-rank. "
            "Let the script read LOCAL_RANK, and write it as [python, train.py]."
        )
    return rest if "--no-python" in switches else [*python, *["-m"] * bool(switches & {"-m", "--module"}), *rest]


def _parts(words: list[str]) -> tuple[list[str], str, list[str]]:
    """The Python that the command uses, the name of the program or module that it runs, and that one's arguments."""
    folder, slash, name = words[0].rpartition("/")
    if not _PYTHON_NAMES.fullmatch(name):
        return [f"{folder}{slash}{PYTHON}"], name, words[1:]
    at = 1 + len(list(itertools.takewhile(_PYTHON_SWITCH.fullmatch, words[1:])))
    is_module = words[at : at + 1] == ["-m"] and len(words) > at + 1
    return words[:at], words[at + 1] if is_module else name, words[at + 2 :]
