"""Which checkpoints an export is made from."""

import json
import re
from collections.abc import Callable

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import IDENTITY
from everstep.workers.records.run_record import require_config
from everstep.workers.state.checkpoints import remove_files
from everstep.workers.storage.hub import CONFIG
from everstep.workers.storage.output import Output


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


def exported_checkpoint(output: Output) -> CheckpointId | None:
    """That of the output's model. None unless it names one of this run, which an earlier release's does not."""
    try:
        export = json.loads((output.model / IDENTITY).read_bytes())
        found, run_id = CheckpointId(export["step"], export["generation"]), export["run_id"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return found if run_id == require_config(output).run_id else None


def remove_abandoned_model(output: Output, back_to: int) -> None:
    """One that does not say which step it holds goes too. The run's end writes another."""
    export = exported_checkpoint(output)
    if (export is None or export.step > back_to) and (files := output.model.files()):
        remove_files(sorted(files, key=lambda file: file.name != CONFIG))  # nothing loads it once that has gone
        output.model.remove_if_empty()
