"""Which checkpoints an export is made from."""

import re
from collections.abc import Callable

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId


def chosen_checkpoints(
    step: int | None, average: str | None, find: Callable[[int | None, str], CheckpointId]
) -> list[CheckpointId]:
    """Oldest first. `find` takes a step, and the option to blame for it."""
    if average is None:
        return [find(step, "--step")]
    if step is not None:
        raise InputError("--step and --average are both given, and each says what to export. Remove one.")
    if not re.fullmatch(r" *[0-9]{1,16} *(, *[0-9]{1,16} *)*", average):
        raise InputError(f"--average is {average!r}. Give steps with commas between them, such as 10,20,30.")
    steps = sorted(map(int, average.split(",")))
    if len(set(steps)) < len(steps):
        raise InputError(f"--average is {average}, which has a step twice. Give each once.")
    return [find(one, "a step of --average") for one in steps]
