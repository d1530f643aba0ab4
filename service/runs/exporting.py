"""Which checkpoints an export is made from."""

import json
import re
from collections.abc import Callable
from typing import Literal

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import IDENTITY
from everstep.workers.records.run_record import require_config, require_record
from everstep.workers.state.checkpoints import remove_files
from everstep.workers.state.evaluations import history_at
from everstep.workers.storage.hub import CONFIG
from everstep.workers.storage.output import Output

_WHEN_KEPT = "That step is kept only if checkpoint.keep_best was in force when it was made, and its save succeeded."
ChosenStep = int | Literal["best"] | None
Find = Callable[[int | None, str], CheckpointId]  # takes a step, and the option to blame for it


def chosen_checkpoints(output: Output, step: ChosenStep, average: str | None, find: Find) -> list[CheckpointId]:
    """Oldest first."""
    if average is None:
        return [_best_checkpoint(output, find) if step == "best" else find(step, "--step")]
    if step is not None:
        raise InputError("--step and --average are both given, and each says what to export. Remove one.")
    if not re.fullmatch(r" *[0-9]{1,16} *(, *[0-9]{1,16} *)*", average):
        raise InputError(f"--average is {average!r}. Give steps with commas between them, such as 10,20,30.")
    steps = sorted(map(int, average.split(",")))
    if len(set(steps)) < len(steps):
        raise InputError(f"--average is {average}, which has a step twice. Give each once.")
    return [find(one, "a step of --average") for one in steps]


def _best_checkpoint(output: Output, find: Find) -> CheckpointId:
    """The best up to the newest checkpoint. No later step is committed before a best one."""
    config, newest = require_record(output).config, find(None, "--step")
    if not config.train.eval_every_steps:
        raise InputError(f"--step is best, but the run in {output.root} has no data.eval to judge by. Give a step.")
    step = history_at(output, newest).best_step
    if step <= (config.fork.step if config.fork else 0):
        raise InputError(f"--step is best, but no step up to the checkpoint of step {newest.step} has an eval loss.")
    try:
        return find(step, "the step with the lowest eval loss")
    except InputError as error:
        raise InputError(f"{error} {_WHEN_KEPT}") from None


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
