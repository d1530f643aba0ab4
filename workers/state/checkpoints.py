"""The checkpoints of a run: which of them count, and which may go."""

from collections.abc import Collection, Sequence

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.checkpoint_files import MANIFEST, CheckpointFiles, checkpoint_of
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import read_last_line
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath


def list_checkpoints(output: Output, generations: Generations | None = None) -> list[CheckpointId]:
    """The committed checkpoints that no later generation has set aside: one for each step, oldest first."""
    generations = generations or Generations(output)
    committed = filter(None, map(checkpoint_of, output.checkpoints.glob(f"step-*/*-{MANIFEST}")))
    by_step = {found.step: found for found in sorted(committed) if generations.counts(found.generation, found.step)}
    return list(by_step.values())


def list_uncommitted(output: Output) -> list[CheckpointId]:
    """Those that have files and no manifest: being written or pruned, cut short by a fault, or robbed of it."""
    found = set(filter(None, map(checkpoint_of, output.checkpoints.glob("step-*/*"))))
    return sorted(checkpoint for checkpoint in found if not CheckpointFiles(output, checkpoint).manifest.exists())


def find_checkpoint(output: Output, step: int | None, field: str = "--step") -> CheckpointId:
    """The checkpoint of `step`; by default the newest."""
    return choose_checkpoint(output, list_checkpoints(output), step, field)


def choose_checkpoint(
    output: Output, checkpoints: Sequence[CheckpointId], step: int | None, field: str
) -> CheckpointId:
    if not checkpoints:
        raise InputError(f"{output.root} has no checkpoint yet. Let the job train until it writes one.")
    matching = [checkpoint for checkpoint in checkpoints if step in (None, checkpoint.step)]
    if not matching:
        steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
        nearest = next((found for found in reversed(checkpoints) if found.step < (step or 0)), checkpoints[0])
        raise InputError(
            f"{field} is {step}, but {output.root} has no checkpoint of that step. Use one of {steps}. "
            f"The nearest {'before' if nearest.step < (step or 0) else 'after'} it is {nearest.step}."
        )
    return matching[-1]


def steps_made(output: Output) -> int:
    """The last that was logged or saved, and that no rollback has abandoned."""
    generations, last = Generations(output), read_last_line(output.steps)
    logged = generations.not_rolled_back(last["generation"], last["step"]) if last else 0
    return max([logged, *(checkpoint.step for checkpoint in list_checkpoints(output, generations))])


def surplus_files(output: Output, kept: Collection[CheckpointId], generations: Generations) -> list[StoragePath]:
    """Files of old, abandoned and half-written checkpoints, up to the newest kept step. Manifests come first.

    Files of later generations are never named, so the list is safe to act on however late. Nor are those that a
    rollback has set aside.
    """
    newest_step, generation = max(checkpoint.step for checkpoint in kept), generations.newest
    surplus = [
        path
        for path in output.checkpoints.glob("step-*/*")
        if (owner := checkpoint_of(path))
        and owner not in kept
        and owner.step <= newest_step
        and owner.generation <= generation
        and generations.not_rolled_back(owner.generation, owner.step) == owner.step
    ]
    return sorted(surplus, key=lambda path: not path.name.endswith(MANIFEST))


def remove_files(paths: Collection[StoragePath]) -> None:
    for path in paths:
        path.remove()
    for folder in sorted({path.parent for path in paths}, key=str, reverse=True):  # the innermost first
        folder.remove_if_empty()
