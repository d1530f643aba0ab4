"""Makes the spec of a new job from that of another, so that the user who asks can submit it as it stands."""

import itertools
import json
from pathlib import Path
from typing import Any

from everstep.service.domain.job_state import NotFoundError, WrongStateError
from everstep.service.domain.privacy import public_spec
from everstep.service.domain.users import User
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import OwnResults
from everstep.service.spec.changes import with_change
from everstep.service.spec.schema import JobSpec
from everstep.service.store.store import Job
from everstep.workers.state import pins
from everstep.workers.storage.output import Output

_MOST_NAME_CHARACTERS = 100


def draft_of(
    jobs: Jobs, job: Job, caller: User, is_fork: bool, step: int | None, generation: int | None = None
) -> dict[str, Any]:
    plain, ending = (_fork_of(jobs, job, step, generation) if is_fork else job.spec.plain()), "copy"
    if is_fork:
        ending = f"fork-{plain['fork_from']['step']}"
    if not caller.sees_all_of(job.owner):
        plain = public_spec(plain) | {"env": {}, "milestone_job": None}
    secrets = [name for name in plain["secrets"] if name in jobs.vault.names(caller.name)]
    priority = plain["priority"] if caller.max_priority is None else min(plain["priority"], caller.max_priority)
    name, output = _free_place(jobs, job, caller, ending)
    return plain | {"name": name, "output": output, "secrets": secrets, "priority": priority}


def parent_of(jobs: Jobs, job: Job) -> Job:
    """The last job that had the parent's output when the fork was submitted."""
    origin = job.spec.fork_from
    earlier = [other for other in jobs.store.jobs_in(origin.output) if other.number < job.number] if origin else []
    if not earlier:
        raise NotFoundError(f"job {job.id} was forked from no job of this service.")
    return earlier[-1]


def _fork_of(jobs: Jobs, job: Job, step: int | None, generation: int | None) -> dict[str, Any]:
    spec, output = job.spec, Output(str(job.spec.output))
    own = OwnResults(jobs.store, job, output)
    abandoned = next((one for one in own.abandoned_pins() if (one.step, one.generation) == (step, generation)), None)
    if spec.brings_code or not (abandoned or own.checkpoints()):
        raise WrongStateError(f"job {job.id} has no checkpoint of a model to fork from.")
    if abandoned and (copy := pins.record_at_pin(output, abandoned)):  # as the run was before its rollback
        spec = JobSpec.model_validate(json.loads(copy)["spec"] | {"output": spec.output})
    step = (abandoned or own.checkpoint(step, "step")).step
    if job.total_steps and step >= job.total_steps:  # the fork would have nothing to train
        spec = with_change(spec, step + 1, {"train.steps": 2 * step}, Path.cwd())
    origin = {"output": spec.output, "step": step} | ({"generation": generation} if abandoned else {})
    return spec.plain() | {"wait_for": [], "fork_from": origin}


def _free_place(jobs: Jobs, job: Job, caller: User, ending: str) -> tuple[str, str]:
    """Beside the job's own output, if that is the caller's and they may write there."""
    roots, beside = jobs.settings.roots, str(job.spec.output).rstrip("/").rpartition("/")[0]
    is_open = caller.name == job.owner and roots.allows(caller, f"{beside}/{job.spec.name}", to_write=True)
    folder = beside if is_open else f"{roots.own_folder(caller)}/runs"
    endings = (f"-{ending}" + f"-{number}" * (number > 1) for number in itertools.count(1))
    names = (job.spec.name[: _MOST_NAME_CHARACTERS - len(one)] + one for one in endings)
    places = ((name, f"{folder}/{name}") for name in names)
    return next(place for place in places if not (jobs.store.first_job_in(place[1]) or Output(place[1]).root.exists()))
