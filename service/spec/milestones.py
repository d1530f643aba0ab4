"""The spec of the job that evaluates one milestone of a run."""

import contextlib
from collections.abc import Iterator

from everstep.service.spec.explain import validated
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.storage.output import Output

_ANY = CheckpointId(1, 0)


def milestone_spec(run: JobSpec, checkpoint: CheckpointId = _ANY) -> JobSpec:
    """Without a checkpoint, one that stands for all of them."""
    given, step, generation = run.milestone_job, checkpoint.step, checkpoint.generation
    assert given
    return validated(
        {
            "name": f"{run.name[:78]} step {step}",
            "output": str(Output(str(run.output)).milestones / f"step-{step:08d}-g{generation:06d}"),
            "evaluates": {"output": run.output, "step": step, "generation": generation},
            "command": given.command,
            "resume_command": "same",
            "workdir": given.workdir,
            "env": run.env | given.env,
            "secrets": run.secrets,
            "priority": run.priority,
            "resources": {"devices": given.devices, "gpu": given.gpu, "labels": given.labels},
            "tracking": {"tensorboard": False},
        }
    )


@contextlib.contextmanager
def about_milestone_job() -> Iterator[None]:
    """Says whose fields an error names."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"milestone_job: {str(error).replace('resources.', '')}") from None
