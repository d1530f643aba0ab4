"""What a job's next controller is told."""

import dataclasses

from everstep.service.controller.messages import ControllerSettings
from everstep.service.domain.job_state import JobState
from everstep.service.domain.users import User
from everstep.service.recovery.cadence import AUTO_REPLAY_EVERY_STEPS
from everstep.service.runs.demand import pinned
from everstep.service.store.store import Job
from everstep.service.trackers.settings import tracking_settings
from everstep.workers.contract.config import AnyConfig


def controller_settings(
    job: Job, owner: User, config: AnyConfig, secrets: dict[str, str], replaces_lost: bool, detached: bool
) -> ControllerSettings:
    state = JobState.RECOVERING if replaces_lost else JobState.STARTING
    verify_every = job.spec.health.verify_every_steps
    return ControllerSettings(
        job_id=job.id,
        epoch=job.epoch + 1,
        config=config,
        secret=job.transfer_secret,
        status=dataclasses.replace(job.status, state=state, reason=None, workers=()),
        replaces_lost_controller=replaces_lost,
        environment=job.spec.env,
        checkpoint_every_steps=pinned(job.spec.checkpoint.every_steps),
        checkpoints_kept=job.spec.checkpoint.keep,
        hang_timeout_seconds=pinned(job.spec.health.hang_timeout),
        verifies_state=verify_every != 0,
        replay_every_steps=AUTO_REPLAY_EVERY_STEPS if verify_every == "auto" else verify_every or None,
        skips_non_finite=job.spec.health.on_non_finite == "skip",
        outlives_service=detached,
        secrets=secrets,
        name=job.spec.name,
        compiles=job.spec.parallel.compile,
        milestone_every_steps=job.spec.checkpoint.keep_every_steps,
        on_spike=job.spec.health.on_spike,
        tracking=tracking_settings(job.spec.tracking, owner.withheld_logins),
        withheld_logins=owner.withheld_logins,
        resume_command=job.spec.restart_command,
        request=f"{job.id} {job.queued_at}",
        has_run=(job.started_at or 0) >= job.queued_at,
    )
